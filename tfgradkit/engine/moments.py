"""Running moments of a gradient: a mean per element, and a spread per weight.

The update is Welford's, around the running mean, so a large mean does not cancel the variance.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.engine.gradient import Gradient, Part, Rows
from tfgradkit.engine.norms import unit_for
from tfgradkit.engine.plan import Group

# A table's mean is `scale` times its array, so that rows without a gradient decay for free.
# Below this, the scale is folded into the array.
_SMALLEST_SCALE = 1e-12


class Sums(NamedTuple):
    """Per-weight vectors."""

    total: Array  # W, the sum of the average's weights.
    concentration: Array  # s, the sum of their squares over W².
    mean_square: Array  # Σ μ² over the weight's elements.
    spread: Array  # Σ (m₂/W − μ²) over them.
    norm: Array  # The latest gradient's.
    scale: Array


class Shift(NamedTuple):
    """An array is to lose `rate` times `direction`, which a back end can do in place."""

    direction: Array
    rate: Array


class NewRows(NamedTuple):
    values: Array
    rows: Rows | None  # `None` for all.


class Estimates(NamedTuple):
    """Per-weight vectors that add up over weights. A weight never seen has no elements."""

    elements: Array
    signal: Array  # Σ of squared means.
    variance: Array
    chance: Array  # What independent noise would add to the signal now; 0 unless debiased.
    lasting_chance: Array  # The same in the long run.
    squared_norm: Array

    def statistics(self) -> dict[str, Array]:
        return {
            "grad_norm": ops.sqrt(self.squared_norm),
            "grad_variance": ops.divide_no_nan(self.variance, self.elements),
            "grad_snr": signal_to_noise(*self[1:5]),
        }


def signal_to_noise(signal: Array, variance: Array, chance: Array, lasting_chance: Array) -> Array:
    """Takes off what a young average adds. Taking off all of `chance` would leave 0 in training."""
    youth = 1 - ops.divide_no_nan(lasting_chance, chance)
    return ops.divide_no_nan(signal - ops.minimum(signal, chance) * youth, variance)


@dataclasses.dataclass(frozen=True)
class Estimator:
    decay: float | None
    debias: bool

    @property
    def suits_tables(self) -> bool:
        """Whether a table's scale falls slowly enough for `fold` to catch it."""
        return self.decay is None or self.decay >= 0.01

    def advance(
        self,
        old: Sums,
        means: Mapping[Group, Array],
        variances: Mapping[Group, Array],
        gradient: Gradient,
        applied: Array,
        tables: Collection[Group] = (),
    ) -> tuple[Sums, dict[Group, Shift | NewRows], dict[Group, Array]]:
        """The new sums, how each mean changes, and the new `variances`, if any are kept."""
        plan, arithmetic = gradient.plan, gradient.plan.arithmetic
        # With a larger gradient, a distance or a table could overflow.
        largest = min(1e35, float(np.finfo(arithmetic.wide).max) ** 0.5 / 4)
        usable = applied & ops.all(gradient.norms < largest)
        counts = gradient.if_present(usable)
        entering = 1.0 if self.decay is None else 1 - self.decay
        total = old.total + entering if self.decay is None else old.total * self.decay + entering
        share = arithmetic.gated(entering / total, gradient.number(counts))
        keep, gate = 1 - share, gradient.number(usable)
        squares = arithmetic.gated(gradient.norms * gradient.norms, gate)

        # In this unit, ‖g − μ‖² stays within float32.
        unit = unit_for(ops.sqrt(ops.sum(squares + old.mean_square + old.spread)))
        inverses, rates = plan.split(gate / unit), plan.split(share * unit)
        changes: dict[Group, Shift | NewRows] = {}

        def shift(part: Part) -> Array:
            group = part.group
            direction, half = arithmetic.gap(
                means[group], part.dense(), inverses[group], group.axes
            )
            changes[group] = Shift(direction, rates[group])
            return half

        parts = gradient.settled().parts
        dense = {x.group: plan.at(x.group, shift, x) for x in parts if x.group not in tables}
        distance = plan.join(dense) * (unit + unit) * unit
        # This identity spares a pass over the mean.
        mean_square = keep * old.mean_square + share * (squares - keep * distance)
        scale = old.scale
        if sparse := [part for part in parts if part.group in tables]:
            is_table = np.array([g in tables for g in plan.groups for _ in g.positions])
            moved = _advance_tables(old, means, gradient, sparse, share, changes)
            distance, mean_square, scale = (
                ops.where(is_table, *pair) for pair in zip(moved, (distance, mean_square, scale))
            )
        sums = Sums(
            ops.where(counts, total, old.total),
            keep * keep * old.concentration + share * share,
            ops.relu(mean_square),
            keep * (old.spread + share * distance),
            ops.where(applied, gradient.norms, old.norm),
            scale,
        )
        keeps = plan.split(keep, arithmetic.wide) if variances else {}
        new_variances = {}
        for group in keeps.keys() & changes.keys():
            before, step = (gradient.number(x) for x in (variances[group], changes[group][0]))
            after = keeps[group] * (before + (1 - keeps[group]) * (step * unit) ** 2)
            most = float(np.finfo(group.dtype).max)
            new_variances[group] = ops.cast(ops.minimum(after, most), group.dtype)
        return sums, changes, new_variances

    def estimates(self, sums: Sums, sizes: np.ndarray) -> Estimates:
        mean_factor, spread_factor, leak = self.factors(sums)
        variance = spread_factor * sums.spread + leak * sums.mean_square
        signal = mean_factor * mean_factor * sums.mean_square
        lasting = 0.0 if self.decay is None else (1 - self.decay) / (1 + self.decay)
        noise = variance if self.debias else 0 * variance
        chances = sums.concentration * noise, lasting * noise
        elements = ops.where(sums.total > 0, ops.convert_to_tensor(sizes, sums.total.dtype), 0)
        return Estimates(elements, signal, variance, *chances, sums.norm * sums.norm)

    def factors(self, sums: Sums) -> tuple[Array, Array, Array]:
        """(a, b, c) such that the mean is a·μ, and the variance b·spread + c·μ²."""
        one = ops.ones_like(sums.total)
        if self.debias:
            return one, ops.divide_no_nan(one, 1 - sums.concentration), 0 * one
        total = one if self.decay is None else sums.total
        return total, total, total * (1 - total)


def fold(sums: Sums, gradient: Gradient) -> tuple[Sums, Array]:
    """Before `advance`: the sums, and what to multiply each table by, which is nearly always 1."""
    due = (sums.scale < _SMALLEST_SCALE) | (gradient.norms > sums.scale * 1e35)
    return sums._replace(scale=ops.where(due, 1, sums.scale)), ops.where(due, sums.scale, 1)


def _advance_tables(
    old: Sums,
    means: Mapping[Group, Array],
    gradient: Gradient,
    parts: list[Part],
    share: Array,
    changes: dict[Group, Shift | NewRows],
) -> tuple[Array, Array, Array]:
    """‖g − μ‖², the new Σ μ² and the new scale, at the cost of the rows alone."""
    plan, keep = gradient.plan, 1 - share
    arithmetic, scale = plan.arithmetic, ops.where(old.total == 0, 1, old.scale * keep)
    old_scales, rates = plan.split(old.scale), plan.split(share / scale)

    def move(part: Part) -> tuple[Array, ...]:
        group, values, rows = part
        stored = means[group] if rows is None else rows.read(means[group])
        moved = stored + arithmetic.gated(values, rates[group])
        changes[group] = NewRows(moved, rows)
        arrays = (stored, values - stored * old_scales[group], moved)
        return tuple(arithmetic.half_squares(gradient.number(x), None) for x in arrays)

    sums = {part.group: plan.at(part.group, move, part) for part in parts}
    before, near, after = (2 * plan.join({g: x[i] for g, x in sums.items()}) for i in range(3))
    elsewhere = ops.maximum(old.mean_square - before * old.scale * old.scale, 0)
    distance = ops.where(share > 0, elsewhere + near, 0)
    return distance, keep * keep * elsewhere + after * scale * scale, scale
