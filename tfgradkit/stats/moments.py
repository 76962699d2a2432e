"""The variables that hold the running moments of one list of weights' gradients."""

from collections.abc import Mapping

import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.moments import Estimates, Estimator, Sums, fold
from tfgradkit.engine.plan import Group, Plan


class Moments:
    def __init__(self, plan: Plan, estimator: Estimator, elementwise: bool = False) -> None:
        if unknown := [weight.label for weight in plan.weights if None in weight.shape]:
            raise ValueError(
                f"Statistics need each gradient's full shape, and that of {unknown[0]!r} is "
                "unknown. Pass `variables` too, each of a fixed shape."
            )
        self.plan, self._estimator = plan, estimator
        self._sizes = plan.by_group([float(weight.size) for weight in plan.weights])
        self._is_table: dict[Group, bool] = {}  # Its first gradient settles how a mean is kept.

        def new(name: str, *settings: object) -> Variable:
            return _keras.backing(backend.new_variable(name, *settings))  # type: ignore[arg-type]

        def buffers(name: str) -> dict[Group, Variable]:
            return {g: new(name, g.dtype, g.shape, g.first.device) for g in plan.groups}

        self._initial = np.outer(Sums(0.0, 0.0, 0.0, 0.0, 0.0, scale=1.0), np.ones(len(plan)))
        self._sums = new("sums", plan.arithmetic.wide, self._initial.shape, None, self._initial)
        self.means, self._variances = buffers("mean"), buffers("variance") if elementwise else {}
        self.variables = [self._sums, *self.means.values(), *self._variances.values()]

    def reset(self) -> None:
        backend.assign(self._sums, self._initial)
        for variable in self.variables[1:]:
            backend.assign(variable, ops.zeros(variable.shape, variable.dtype))

    def update(self, gradient: Gradient, applied: Array) -> Sums:
        for group, _, rows in gradient.parts:
            suits = self._estimator.suits_tables and not self._variances
            self._is_table.setdefault(group, rows is not None and suits)
        tables, sums = [g for g, is_table in self._is_table.items() if is_table], self.sums()
        if tables:
            sums, factors = fold(sums, gradient)
            for group in tables:
                backend.rescale(self.means[group], factors[group.span.start])
        # Of a table only some rows are read.
        means = {g: x if g in tables else backend.read(x) for g, x in self.means.items()}
        sums, changes, variances = self._estimator.advance(
            sums, means, self._variances, gradient, applied, tables
        )
        del means  # A variable whose value is still held would be copied, not changed in place.
        backend.assign(self._sums, ops.stack(sums))
        for group, change in changes.items():
            self.plan.at(group, backend.apply_change, self.means[group], change)
        for group, values in variances.items():
            backend.assign(self._variances[group], values)
        return sums

    def estimates(self, sums: Sums | None = None) -> Estimates:
        return self._estimator.estimates(sums or self.sums(), self._sizes)

    def elementwise(self) -> dict[int, tuple[Array, Array]]:
        """Each element's mean and variance, by position."""
        a, b, c = map(self.plan.split, self._estimator.factors(self.sums()))
        moments: dict[int, tuple[Array, Array]] = {}
        for g, means in self.means.items():
            pair = (a[g] * means, b[g] * self._variances[g] + c[g] * means * means)
            moments.update(zip(g.positions, zip(*map(g.unstack, pair))))
        return moments

    def to_arrays(self) -> dict[str, Array]:
        """The live state, by position but for `sums`, which is in the plan's order."""
        arrays = {"sums": self._sums}
        for name, buffers in (("mean", self.means), ("variance", self._variances)):
            for group, variable in buffers.items():
                arrays |= {
                    f"{i}.{name}": x for i, x in zip(group.positions, group.unstack(variable))
                }
        return arrays

    def from_arrays(self, arrays: Mapping[str, Array], order: list[int]) -> None:
        """Takes over what `to_arrays` gave for the same weights, grouped in any `order`."""
        columns = dict(zip(order, np.asarray(arrays["sums"]).T))
        sums = Sums(*np.array([columns[i] for i in self.plan.order]).reshape(-1, 6).T)
        backend.assign(self._sums, np.array(sums._replace(scale=np.ones(len(self.plan)))))
        for name, buffers in (("mean", self.means), ("variance", self._variances)):
            for group, variable in buffers.items():
                scales = sums.scale[group.span] if name == "mean" else [1] * len(group.positions)
                blank = np.zeros(variable.shape[group.stacked :], group.dtype)
                members = [
                    np.asarray(arrays.get(f"{i}.{name}", blank), group.dtype) * float(scale)
                    for i, scale in zip(group.positions, scales)
                ]
                backend.assign(variable, group.stack(members))

    def products(self, gradient: Gradient) -> tuple[Array, Array]:
        """Per weight: the inner product of `gradient` with the moving sum, and that sum's total."""
        sums, products = self.sums(), {}
        for part in gradient.parts:
            mean = backend.read(self.means[part.group], part.rows)
            products[part.group] = ops.sum(part.widened() * mean, part.group.axes)
        return self.plan.join(products) * sums.scale * sums.total, sums.total

    def kept(self, before: np.ndarray, after: np.ndarray, updates: int) -> np.ndarray:
        """By what the moving sums have been multiplied, going by their totals."""
        decay = self._estimator.decay
        if decay is None:
            return np.ones_like(before)
        # A weight without a gradient keeps its total; and a total that has reached 1 stays there.
        rounding = max(1e-9, np.finfo(self.plan.arithmetic.wide).eps / (1 - decay))
        return np.where((after == before) & (before < 1 - rounding), 1, decay**updates)

    def sums(self) -> Sums:
        return Sums(*ops.unstack(backend.read(self._sums)))
