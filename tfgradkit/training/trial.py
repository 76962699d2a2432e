"""Trying a model on a few examples, whole and in pieces, to see whether a batch can be split."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import slices, snapshots
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.core.checks import listed
from tfgradkit.core.weights import path_of
from tfgradkit.training import loss_terms

_EXAMPLES = 8


class Outcome(NamedTuple):
    objection: str | None = None
    # What each slice must find as the step found it, such as SpectralNormalization's vector.
    rewound: tuple[Variable, ...] = ()


class _Inconclusive(Exception):
    """These examples tell nothing, though others may."""


def run(model: keras.Model, batch: Nest, cuts: bool) -> Outcome | None:
    """`None` if this batch cannot tell. It changes no variable and no random stream."""
    try:
        with backend.seeds_kept():
            trial = _Trial(model, batch)
            try:
                if objection := trial.of_losses():
                    return Outcome(objection)
                return trial.of_state() if cuts else Outcome()
            finally:
                trial.start.restore()
    except Exception:  # The model may need whole batches. A real fault shows in the step itself.
        return None


class _Trial:
    def __init__(self, model: keras.Model, batch: Nest) -> None:
        self._model, self._batch = model, batch
        self._rows = np.arange(min(_EXAMPLES, int(slices.length(batch))))
        if len(self._rows) < 2:
            raise _Inconclusive
        self._pieces = np.array_split(self._rows, max(2, len(self._rows) // 2))
        self._of_model = snapshots.variables_of(model)
        variables = [*self._of_model, *model.metrics_variables, *_keras.global_seeds()]
        self.start = backend.eagerly(lambda: Snapshot(variables))
        dtypes = {layer.compute_dtype for layer in _keras.all_layers(model)}
        self._tolerance = 5e-2 if dtypes & {"float16", "bfloat16"} else 2e-3

    def _forward(self, rows: np.ndarray, training: bool) -> tuple[list, list[Array]]:
        """The compiled losses and the added ones."""

        def forward() -> tuple[list[loss_terms.Term], list[Array]]:
            x, y, sample_weight = slices.take(self._batch, rows)
            y_pred = _keras.forward(self._model, x, training)
            terms, _ = loss_terms.losses(self._model, x, y, y_pred, sample_weight)
            return terms, _keras.added_losses(self._model)

        return backend.eagerly(forward)

    def of_losses(self) -> str | None:
        """In inference mode, since layers such as BatchNormalization may look across a batch."""
        terms, added = self._forward(self._rows, False)
        added_in_training = self._forward(self._rows, True)[1]
        self.start.restore()
        if objection := loss_terms.objection(self._model, terms, len(added_in_training)):
            return objection
        names = [f"the loss {term.name!r}" for term in terms]
        faulty = self._not_additive(functools.partial(self._sums, False))
        if not faulty.any() and len(added_in_training) > len(added):
            with _keras.frozen(self._normalizations()):
                faulty, names = self._not_additive(lambda x: self._sums(True, x)[len(terms) :]), []
        if not faulty.any():
            return None
        name = dict(enumerate(names)).get(int(faulty.argmax()), "a loss from `add_loss`")
        return (
            f"on {len(self._rows)} examples, {name} is not the mean of its values on their pieces, "
            "so it looks across the batch, or grows with it"
        )

    def _sums(self, training: bool, rows: np.ndarray) -> np.ndarray:
        """Each loss, times what it has divided by."""
        terms, added = self._forward(rows, training)
        count = float(loss_terms.count(terms, len(rows)))
        sums = [float(x.value) * (1 if x.divisor is None else count) for x in terms]
        return np.array(sums + [float(ops.sum(x)) * len(rows) for x in added])

    def _not_additive(self, sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        whole, again = sums(self._rows), sums(self._rows)
        if not np.isfinite(whole).all() or not whole.any():
            raise _Inconclusive
        noisy = ~np.isclose(whole, again, 1e-6, 0)
        faulty = ~noisy & _differ([whole], list(map(sums, self._pieces)), self._tolerance)
        if not noisy.any() or len(self._rows) < 4:
            return faulty

        def with_same_noise(*parts: np.ndarray) -> np.ndarray:
            self.start.restore()
            backend.restart_draws()
            return sums(np.concatenate(parts))

        # Noise falls by position. If examples do not interact, their company makes no difference.
        a, b, c, d = self._rows[: len(self._rows) // 4 * 4].reshape(4, -1)
        first, repeated, *others = (
            with_same_noise(*parts) for parts in ((a, b), (a, b), (c, d), (a, d), (c, b))
        )
        interacts = _differ([first, others[0]], others[1:], self._tolerance / 10)
        return faulty | (noisy & (first == repeated) & interacts)

    def _normalizations(self) -> list[keras.Layer]:
        layers = _keras.all_layers(self._model)
        return [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]

    def of_state(self) -> Outcome:
        """Slices may pass a variable on, as a sum, or each start from its value, as a counter."""
        exempt = set(map(id, snapshots.variables_of(*self._normalizations())))
        self.start.restore()
        self._forward(self._rows, True)
        changed = [
            held
            for held in self.start.changed(self._of_model)
            if id(held.variable) not in exempt and not _keras.is_seed(held.variable)
        ]
        if not changed:
            return Outcome()

        def changes(*pieces: np.ndarray) -> list[np.ndarray]:
            self.start.restore()
            for rows in pieces:
                self._forward(rows, True)
            return [
                np.subtract(backend.peek(x.copy), backend.to_numpy(x.before), dtype=float)
                for x in changed
            ]

        rewound, inexact = {}, {}
        columns = zip(
            changed, changes(self._rows), changes(*self._pieces), *map(changes, self._pieces)
        )
        for held, whole, in_turn, *alone in columns:
            limit = self._tolerance * np.abs(whole).max()
            if not np.isfinite(limit):
                raise _Inconclusive
            if all(np.array_equal(whole, each) for each in alone):
                rewound[id(held.variable)] = held.variable
            elif not np.abs(whole - in_turn).max() <= limit:
                inexact[id(held.variable)] = path_of(held.variable)
        if inexact:
            return Outcome(
                f"its forward pass assigns {listed(inexact.values())} by the whole batch"
            )
        return Outcome(rewound=tuple(rewound.values()))


def _differ(left: Sequence[np.ndarray], right: Sequence[np.ndarray], share: float) -> np.ndarray:
    """For each loss, whether the two sums differ by more than rounding."""
    gap, size = np.abs(np.sum(left, 0) - np.sum(right, 0)), np.sum(np.abs(left), 0)
    return ~(gap <= share * np.fmax(size, np.sum(np.abs(right), 0)) + 1e-6)
