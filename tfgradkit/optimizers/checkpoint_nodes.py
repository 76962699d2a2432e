"""What a `tf.train.Checkpoint` finds below an optimizer."""

from collections.abc import Sequence

import keras
import numpy as np

from tfgradkit._types import Variable
from tfgradkit.backends import backend
from tfgradkit.core.archive import Archive
from tfgradkit.optimizers import migration
from tfgradkit.optimizers.saving import Saver


class CheckpointNodes:
    def __init__(self, optimizer: keras.Optimizer, saver: Saver) -> None:
        self._optimizer = optimizer
        self._weights: list[Variable] = []
        self._listing = backend.listing([])
        saving = (saver.archive, saver.load, self._companions)
        self._state = backend.Checkpointed(*saving)
        # A restore visits an object once, and a loss scaler's checkpoint has a list as well.
        self._stock_list = backend.Checkpointed(*saving, self._of_list)

    def built(self, weights: list[Variable]) -> None:
        self._weights, self._listing = weights, backend.listing(weights)
        self._state.vouch()
        self._stock_list.vouch()

    def saved(self) -> dict[str, object]:
        return {"tfgradkit": self._state, "_trainable_variables": self._listing}

    def for_state(self) -> dict[str, object]:
        """By the name of its edge, what takes the state of a twin, and of a stock optimizer."""
        return {"tfgradkit": self._state, "_variables": self._stock_list}

    def stand_ins(self) -> dict[str, object]:
        """What a restore is given, in place of the optimizer's children of these names."""
        return {
            **self.for_state(),
            "_trainable_variables": backend.listing([]),  # Restored with the state, if it fits.
            "inner_optimizer": self._optimizer,  # It was saved with a loss scaler.
        }

    def _companions(self) -> list[object]:
        return [self._state, *self._weights]

    def _of_list(self, values: Sequence[np.ndarray], name: str) -> Archive | None:
        """A stock optimizer's variables as an archive. A SavedModel's of this one are assigned."""
        optimizer = self._optimizer
        if optimizer.built and len(values) == len(optimizer.variables):
            return optimizer.set_weights(values)
        return migration.of_stock(values, optimizer, name)
