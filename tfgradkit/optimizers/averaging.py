"""What follows the update rule: constraints, and the moving average of the weights."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge.precise import Precise
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.engine.guard import Decision

Weights = Mapping[int, Precise]


def constrain(weights: Weights, decision: Decision) -> None:
    """Applies each weight's constraint, if the weight was updated."""
    for position, weight in weights.items():
        constraint = weight.variable.constraint
        if constraint is not None and (has := decision.gradient.has(position)) is not False:
            old = weight.read()
            new = constraint(old if weight.weight.is_16_bit else weight.variable)
            weight.write(ops.where(decision.applied & has, ops.cast(new, old.dtype), old))


def average(momentum: float, weights: Weights, averages: Weights, decision: Decision) -> None:
    """The first update starts the averages at the weights, and a skip keeps them."""
    kept = ops.where(decision.step == 0, 0, decision.gradient.number(momentum))
    kept, shares = ops.where(decision.applied, kept, 1), {}
    for position, average in averages.items():
        old = average.read()
        if old.dtype not in shares:
            shares[old.dtype] = ops.cast(kept, old.dtype), ops.cast(1 - kept, old.dtype)
        (keep, take), weight = shares[old.dtype], weights[position].read()
        new = keep * old + take * weight
        if not weights[position].variable.trainable:  # An old average must not come back over it.
            new = ops.where(decision.gradient.has(position), new, weight)
        average.write(new)


def overwrite(period: int, weights: Weights, averages: Weights, decision: Decision) -> None:
    """Every `period` updates, replaces the weights by their averages."""
    due = decision.applied & ((decision.step + 1) % period == 0)
    for position, average in averages.items():
        weights[position].write(ops.where(due, average.read(), weights[position].read()))


def finalize(iterations: keras.Variable, weights: Weights, averages: Weights) -> None:
    began = backend.read(iterations) > 0  # Before the first update, an average may be stale.
    for position, average in averages.items():
        weights[position].write(ops.where(began, average.read(), weights[position].read()))


class EpochEnd:
    """The weights and averages of an epoch that ends with a window open.

    `SwapEMAWeights` may put the averages in the weights' place before `fit` applies that window.
    """

    def __init__(self, weights: Weights, averages: Weights) -> None:
        self._weights = [weights[position].variable for position in averages]
        self._averages = [backend.read(backend.first_copy(x.variable)) for x in averages.values()]
        self._snapshot = Snapshot([*self._weights, *(x.variable for x in averages.values())])

    def undo_swap(self) -> None:
        def is_swapped(weight: Variable, average: Array) -> bool:
            # Keras swaps by adding and subtracting, which rounds.
            now, average = (np.asarray(x, np.float64) for x in (backend.peek(weight), average))
            rounding = 2e-2 if weight.dtype in ("float16", "bfloat16") else 1e-6
            return np.abs(now - average).max(initial=0) <= rounding * (
                1 + np.abs(now).max(initial=0)
            )

        if all(map(is_swapped, self._weights, self._averages)):
            self._snapshot.restore()
