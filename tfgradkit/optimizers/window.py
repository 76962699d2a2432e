"""The variables of gradient accumulation, and the weights that bypass the pipeline."""

from collections.abc import Sequence

import keras
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.engine import window
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.plan import Plan


class Accumulator:
    """Each replica's window, in the variables that Keras made for it and a few more."""

    def __init__(self, plan: Plan, means: Sequence[keras.Variable]) -> None:
        self._plan, self.means = plan, list(means)
        wide, new = plan.arithmetic.wide, backend.new_variable
        self.calls, self.count = new("window_calls", "int64"), new("window_count", wide)
        self.pieces = new("window_pieces", wide, [3])
        self.present = new("window_present", "bool", [len(plan)])
        self.touched = {
            i: new(f"window_rows_{i}", "bool", weight.shape[:1], weight.device)
            for i, weight in enumerate(plan.weights)
            if i in plan.index and plan.settings[i].lazy
        }
        self.totals = [self.calls, self.count, self.pieces, self.present]
        self.variables = [*self.totals, *self.means, *self.touched.values()]

    def add(self, gradient: Gradient) -> Array:
        """Returns the number of calls since the last update."""
        new = window.accumulate(self._plan, self._read(), gradient)
        for variable, value in zip(self.totals, new):
            backend.assign(variable, value)
        for group, means in new.means.items():
            for position, mean in zip(group.positions, group.unstack(means)):
                backend.assign(self.means[position], mean)
        for position, rows in new.touched.items():
            backend.assign(self.touched[position], rows)
        return new.calls

    def content(self, last: Gradient | None = None) -> Gradient:
        return window.content(self._plan, self._read(), last)

    def close(self) -> None:
        for weight, held in zip(self._plan.weights, self.means):
            if weight.is_overwritten:
                value = backend.read(held)
                _overwrite(weight.variable, value, ops.any(value != 0))
        for variable in self.variables:
            backend.assign(variable, ops.zeros(variable.shape, variable.dtype))

    def _read(self) -> window.Window:
        plan, read = self._plan, backend.read
        means = {
            g: plan.at(g, g.stack, [read(self.means[i]) for i in g.positions]) for g in plan.groups
        }
        touched = {position: read(rows) for position, rows in self.touched.items()}
        return window.Window(*map(read, self.totals), means, touched)  # type: ignore[call-arg]


def overwrite(
    plan: Plan,
    replicas: backend.Replicas,
    entries: Sequence[Sequence[Grad]],
    accumulator: Accumulator | None,
) -> None:
    """Gives each float8 scale the largest of its "gradients" over replicas and window."""
    for position, weight in enumerate(plan.weights):
        if weight.is_overwritten and all(own[position] is not None for own in entries):
            value = ops.max(replicas.concat([ops.stack([own[position]]) for own in entries]), 0)
            if accumulator is None:
                _overwrite(weight.variable, value, True)
            else:
                held = accumulator.means[position]
                backend.assign(held, ops.maximum(backend.read(held), value))


def _overwrite(variable: Variable, value: Array, given: Array | bool) -> None:
    sound = ops.all(ops.isfinite(value)) & given
    backend.assign(variable, ops.where(sound, value, backend.read(variable)))
