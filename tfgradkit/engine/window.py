"""Combining pieces by their counts: over calls, in a window, and over replicas."""

from typing import NamedTuple

import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.plan import Group, Plan


class Window(NamedTuple):
    """The running mean of an update's pieces. All zeros is an empty window."""

    calls: Array
    count: Array
    pieces: Array  # As in `Gradient`.
    present: Array
    means: dict[Group, Array]  # In the group's `held_dtype`, times its `gradient_scale`.
    touched: dict[int, Array]  # For every lazy weight.


def accumulate(plan: Plan, window: Window, gradient: Gradient) -> Window:
    count = gradient.number(gradient.count)
    shares = plan.split(_fraction(count, window.count + count))
    parts = {part.group: part for part in _as_held(gradient, 1.0).settled().parts}

    def moved(group: Group, held: Array) -> Array:
        mean = ops.cast(held, group.dtype)
        difference = parts[group].dense() - mean if group in parts else -mean
        return ops.cast(mean + plan.arithmetic.gated(difference, shares[group]), group.held_dtype)

    rows = touched_rows(gradient) if window.touched else {}
    return Window(
        window.calls + 1,
        window.count + count,
        window.pieces if gradient.pieces is None else window.pieces + gradient.pieces,
        window.present | gradient.given,
        {group: plan.at(group, moved, group, held) for group, held in window.means.items()},
        {
            i: old | rows[i] & (count != 0) if i in rows else old
            for i, old in window.touched.items()
        },
    )


def content(plan: Plan, window: Window, last: Gradient | None) -> Gradient:
    """The window's mean. `last`, its latest piece, spares finding out at run time what it has."""
    given = np.zeros(len(plan), bool) if last is None else last.given
    whole = {} if last is None else touched_rows(last)
    return Gradient(
        plan,
        [Part(group, ops.cast(held, group.dtype)) for group, held in window.means.items()],
        given,
        None if given.all() else window.present,
        window.count,
        1 / held_scales(plan),
        {i: rows for i, rows in window.touched.items() if whole.get(i) is not True},
        window.pieces,
    )


def share(gradient: Gradient, total: float | Array) -> Gradient:
    """What a replica adds to the mean over `total` examples, times each `gradient_scale`."""
    if isinstance(total, float):
        return _as_held(gradient, gradient.count / total).settled()
    count = gradient.number(gradient.count)
    return _as_held(gradient, _fraction(count, total)).settled(count != 0)


def as_piece(gradient: Gradient) -> Gradient:
    """`gradient`, with what the noise scale needs to know of it as one piece of an update."""
    count = gradient.number(gradient.count)
    sums = ops.stack([gradient.number(1.0), count, count * gradient.norm() ** 2])
    return gradient.but(pieces=ops.where(count > 0, sums, 0))


def touched_rows(gradient: Gradient) -> dict[int, Array | bool]:
    """By position, the rows that each lazy weight's gradient has: a mask, or `True` for all."""
    return {
        position: gradient.touched.get(position, True) if rows is None else rows.mask()
        for group, _, rows in gradient.parts
        for position, given in zip(group.positions, gradient.given[group.span])
        if given and group.settings.lazy
    }


def held_scales(plan: Plan) -> float | np.ndarray:
    scales = plan.by_group([settings.gradient_scale for settings in plan.settings])
    return 1.0 if (scales == 1).all() else scales


def _as_held(gradient: Gradient, fraction: float | Array) -> Gradient:
    factor = gradient.factor * held_scales(gradient.plan)
    return gradient.but(factor=fraction * factor)


def _fraction(count: Array, total: Array) -> Array:
    return ops.where(count == 0, 0, count / total)
