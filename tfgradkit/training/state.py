"""`guard_state`: keeps a batch that is not finite out of what a forward pass assigns."""

import contextlib
import contextvars
from collections.abc import Iterator

import keras

from tfgradkit._types import MODULES, VARIABLES, Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import snapshots
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.optimizers import calls

Owner = object  # A layer, a `tf.Module` or a variable.


class StateGuard:
    """Some models' moving statistics, as they were when one replica's step began."""

    def __init__(self, owners: tuple[Owner, ...]) -> None:
        self._owners = owners
        self.statistics = self._find()
        self.snapshot = Snapshot(self.statistics)
        self.spoiled: Array | None = None  # Known once it is settled.
        self.missed_some = False  # Whether the step has made statistics of its own.

    def _find(self) -> list[Variable]:
        return list(filter(backend.is_statistic, snapshots.variables_of(*self._owners)))

    def settle(self, rejected: Array | None = None) -> None:
        """Puts them all back if any is no longer finite, or if the batch is `rejected`."""
        if self.spoiled is None:
            statistics = self._find()
            self.missed_some = len(statistics) > len(self.statistics)
            self.snapshot.keep_only(statistics)
            self.spoiled = self.snapshot.spoiled()
            self.snapshot.restore(self.spoiled if rejected is None else self.spoiled | rejected)


_active: contextvars.ContextVar[StateGuard | None] = contextvars.ContextVar("guard", default=None)


@contextlib.contextmanager
def begun(*owners: Owner) -> Iterator[tuple[StateGuard, list[keras.Optimizer]]]:
    """A guard for the caller to settle, and the twins that are applied within it."""
    guard = StateGuard(owners)
    token = _active.set(guard)
    try:
        with guard.snapshot.with_new_variables(), calls.noting_twins() as twins:
            yield guard, twins
    finally:
        _active.reset(token)


@contextlib.contextmanager
def for_step(model: keras.Model) -> Iterator[StateGuard]:
    """For a model's own train step: the guard that `fit` has put around it, or else a new one."""
    if guard := _active.get():
        yield guard
    else:
        with begun(model) as (guard, _):
            yield guard


@contextlib.contextmanager
def guard_state(*models: Owner) -> Iterator[None]:
    """Undoes a step's changes to moving statistics, if it leaves any of them NaN or infinite.

    `fit` does this by itself. In a loop of your own, put it around the forward pass and the update.
    It works eagerly, in a `tf.function`, under XLA and in each replica. In a JAX function, put it
    inside a `keras.StatelessScope`.

    Args:
        models: Keras models or layers, `tf.Module`s, or single variables.

    Example:
        >>> layer = keras.layers.BatchNormalization()
        >>> with gk.guard_state(layer):
        ...     _ = layer(np.array([[1.0], [np.nan]]), training=True)
        >>> layer.moving_variance.numpy().tolist()
        [1.0]
    """
    if not models or not all(
        isinstance(model, (keras.Layer, *MODULES, *VARIABLES)) for model in models
    ):
        raise ValueError(
            f"`gk.guard_state` takes one or more models, layers or variables. Received: {models!r}"
        )
    with begun(*models) as (guard, _):
        yield
        guard.settle()
