"""The one form of a gradient inside the library."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.core import live
from tfgradkit.engine.norms import Axes, p_norm
from tfgradkit.engine.plan import Group, Plan

_TINY = 2.0**-100


class Rows(Protocol):
    """Distinct rows of a table."""

    def read(self, table: Array) -> Array: ...
    def write(self, table: Array, values: Array) -> None: ...
    def dense(self, values: Array) -> Array: ...
    def mask(self) -> Array: ...


class Part(NamedTuple):
    """A group's gradient; with `rows`, only those rows of a lone table's.

    That of a large weight with 8-bit slots stays in 16 bits, if it came so, until it is settled.
    """

    group: Group
    values: Array
    rows: Rows | None = None

    @property
    def is_narrow(self) -> bool:
        return self.group.settings.slot_dtype == "int8" and self.values.dtype != self.group.dtype

    def widened(self) -> Array:
        return ops.cast(self.values, self.group.dtype) if self.is_narrow else self.values

    def dense(self) -> Array:
        return self.values if self.rows is None else self.rows.dense(self.values)


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """The gradient of a mean loss over `count` examples: `parts` times `factor`.

    Scaling changes only the factor, so unscaling, clipping and the guard share one multiplication.
    """

    plan: Plan
    parts: list[Part]  # For the groups that have a gradient.
    given: np.ndarray  # Per weight: whether it is known now to have one.
    earlier: Array | None = None  # Per weight: whether an earlier piece of the window gave it one.
    count: float | Array = 1.0
    factor: float | Array = 1.0  # One number, or one per weight.
    # By position, the rows that were used of lazy tables whose gradient is held densely.
    touched: Mapping[int, Array] = dataclasses.field(default_factory=dict)
    pieces: Array | None = None  # Of the pieces that went into it: their number, Σn and Σn‖g‖².
    selected: np.ndarray | None = None  # The weights that a clipper is to see; by default all.
    vetoed: Array | None = None  # Whether a clipper wants the update skipped.
    step: Array | None = None  # The updates applied before it, for a clipper's schedules.
    known_norms: Array | None = None
    known_bounds: Array | None = None  # A clipper's, so that the guard need not measure again.

    def but(self, **changes: Any) -> Gradient:
        """A copy with `changes`, which keeps the norms unless they change the values."""
        keeps = changes.keys().isdisjoint(("parts", "factor"))
        known = vars(self).get("norms", self.known_norms) if keeps else None
        bounds = self.known_bounds if keeps and "known_norms" not in changes else None
        changes = {"known_norms": known, "known_bounds": bounds, **changes}
        return dataclasses.replace(self, **changes)

    @property
    def present(self) -> np.ndarray | Array:
        return self.given if self.earlier is None else self.earlier | self.given

    def if_present(self, condition: Array) -> Array:
        """`condition`, and false for the weights that have no gradient."""
        return condition if self.given.all() else condition & self.present

    def has(self, position: int) -> bool | Array:
        """Whether a weight has a gradient."""
        index = self.plan.index[position]
        return bool(self.given[index]) or (self.earlier is not None and self.earlier[index])

    def number(self, value: float | Array) -> Array:
        """`value` in the dtype of the norms."""
        return ops.convert_to_tensor(value, self.plan.arithmetic.wide)

    def setting(self, setting: live.Setting) -> Array:
        """A number, a variable or a schedule, as the `number` that it is for this update."""
        return self.number(live.at(setting, self.step))

    @functools.cached_property
    def norms(self) -> Array:
        """Each weight's 2-norm. It is not finite if any of the weight's entries is not."""
        if self.known_norms is not None:
            return self.known_norms
        arithmetic = self.plan.arithmetic
        if not arithmetic.branches_on_numbers:
            return self._times_factor(self._per_weight(arithmetic.norm))
        halves = self._per_weight(arithmetic.half_squares, arithmetic.narrow_half_squares)
        vanished = self.if_present(halves < 1e-24)
        measured = arithmetic.cond(
            ops.any(vanished | ~ops.isfinite(halves)),
            lambda: self._per_weight(arithmetic.norm),
            lambda: ops.sqrt(halves + halves),
        )
        return self._times_factor(measured)

    @property
    def bounds(self) -> Array:
        """Per weight, its norm; or more, but then little enough to be squared."""
        return self.norms if self.known_bounds is None else self.known_bounds

    def p_norms(self, p: float) -> Array:
        if p == 2:
            return self.norms
        wide = self.plan.arithmetic.wide
        return self._times_factor(self._per_weight(lambda x, axes: p_norm(x, p, axes, wide)))

    def norm(self, p: float = 2) -> Array:
        """One p-norm over all the selected weights."""
        each = self.p_norms(p)
        each = each if self.selected is None else ops.where(self.selected, each, 0)
        arithmetic = self.plan.arithmetic
        return arithmetic.norm(each, None) if p == 2 else p_norm(each, p, None, each.dtype)

    def scaled(self, factor: Array) -> Gradient:
        """The selected weights' gradients times `factor`: one number, or one per weight."""
        factor = factor if self.selected is None else ops.where(self.selected, factor, 1)
        return self.but(factor=self._times_factor(factor), known_norms=self.norms * factor)

    def map(self, change: Callable[[Part], Part]) -> Gradient:
        """The gradient with `change(part)` in place of each selected part."""
        settled = self.settled()
        parts = [
            self.plan.at(x.group, change, x) if self.selects(x.group) else x for x in settled.parts
        ]
        return settled.but(parts=parts)

    def selects(self, group: Group) -> bool:
        return self.selected is None or bool(self.selected[group.span.start])

    def settled(self, gate: Array | None = None) -> Gradient:
        """The same gradient with a factor of 1; or zeros, even for NaNs, if `gate` is false."""
        if gate is None and _is_one(self.factor) and not any(x.is_narrow for x in self.parts):
            return self
        values, factor = [part.widened() for part in self.parts], self.factor
        if not isinstance(factor, float | np.ndarray):
            # A clipper's factor can be too small for float32, and then takes two steps.
            tiny = factor < _TINY
            if self.plan.arithmetic.branches_on_gradients:
                shrink = functools.partial(self._shrunk, values, tiny)
                unchanged = functools.partial(tuple, (values, factor))
                values, factor = self.plan.arithmetic.cond(
                    ops.any(tiny) if len(tiny.shape) else tiny, shrink, unchanged
                )
            else:
                values, factor = self._shrunk(values, tiny)
        if gate is not None:
            factor = ops.where(gate, self.number(factor), 0)
            values = self._multiply(values, factor, self.plan.arithmetic.gated)
        elif not _is_one(factor):
            values = self._multiply(values, factor, operator.mul)
        parts = [part._replace(values=x) for part, x in zip(self.parts, values)]
        known = vars(self).get("norms", self.known_norms) if gate is None else None
        return self.but(parts=parts, factor=1.0, known_norms=known)

    def per_weight(self, gate: Array | None = None) -> dict[int, Part]:
        """The settled gradient of each weight that may have one, by position and in that order."""
        found = {}
        for part in self.settled(gate).parts:
            group = part.group
            members = zip(group.positions, group.unstack(part.values), self.given[group.span])
            for position, values, given in members:
                if given or self.earlier is not None:
                    found[position] = Part(group, values, part.rows)
        return dict(sorted(found.items()))

    def settler(self) -> Callable[[Part], Array]:
        """What settles a part alone, or some of its rows, so that no whole copy is made."""
        if _is_one(self.factor):
            return Part.widened
        factor = self.number(self.factor)
        first = self._first_step(factor < _TINY)
        firsts, seconds = self.plan.split(first), self.plan.split(factor / first)
        return lambda part: part.widened() * firsts[part.group] * seconds[part.group]

    def _first_step(self, tiny: Array) -> Array:
        return ops.where(tiny, self.number(_TINY), 1)

    def _shrunk(self, values: list[Array], tiny: Array) -> tuple[list[Array], Array]:
        first = self._first_step(tiny)
        return self._multiply(values, first, operator.mul), self.factor / first

    def _multiply(
        self, values: list[Array], factor: Array, times: Callable[[Array, Array], Array]
    ) -> list[Array]:
        plan, factors = self.plan, self.plan.split(factor)
        return [plan.at(p.group, times, x, factors[p.group]) for p, x in zip(self.parts, values)]

    def _per_weight(
        self,
        reduce: Callable[[Array, Axes], Array],
        if_narrow: Callable[[Array], Array] | None = None,
    ) -> Array:
        def of(part: Part) -> Array:
            if if_narrow and part.is_narrow:
                return if_narrow(part.values)
            return reduce(part.widened(), part.group.axes)

        return self.plan.join({x.group: self.plan.at(x.group, of, x) for x in self.parts})

    def _times_factor(self, numbers: Array) -> Array:
        return numbers if _is_one(self.factor) else numbers * self.number(self.factor)


def _is_one(factor: float | Array) -> bool:
    return isinstance(factor, float | np.ndarray) and bool(np.all(factor == 1))
