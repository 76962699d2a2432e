"""Deciding on an update: clip it, and skip it unless it is sound."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from keras import ops

from tfgradkit._types import Array
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.plan import Plan

type State = dict[str, Array]  # A clipper's history.
type ReadWeight = Callable[[int], Array]  # From its position.


class Transform(Protocol):
    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]: ...


class Decision(NamedTuple):
    """One update, applied or not. One of count 0 is neither applied nor skipped."""

    gradient: Gradient  # Whole, unscaled, and not yet clipped.
    clipped: Gradient | None  # `None` if the optimizer is a stock one.
    applied: Array
    skipped: Array
    step: Array  # The updates applied before this one.
    rate: Array

    def faults(self) -> Array:
        """Per weight: whether it caused a skip."""
        not_finite = ~ops.isfinite(self.gradient.norms)
        if self.clipped is None:
            return not_finite
        # TensorFlow turns `~(a <= b)` into `a > b`, which is false for a NaN.
        unfit = ~ops.isfinite(self.clipped.bounds) | ~_can_be_squared(self.clipped)
        return ops.where(ops.any(not_finite), not_finite, unfit)

    def vetoed(self) -> Array | None:
        """Whether a clipper alone caused a skip; `None` if none could."""
        if self.clipped is None or self.clipped.vetoed is None:
            return None
        return self.clipped.vetoed & self.skipped & ~ops.any(self.faults())


class Observer(Protocol):
    """Watches each update, on the first replica."""

    wants_pieces: bool  # Measuring each piece costs a pass over it.

    def bind(self, plan: Plan) -> None:
        """Creates its variables, if it has none for `plan`. Runs eagerly."""

    def observe(self, decision: Decision) -> None: ...


def decide(
    gradient: Gradient,
    clippers: Sequence[Transform],
    histories: Sequence[State],
    weights: ReadWeight,
    step: Array,
    rate: Array,
) -> tuple[Decision, list[State]]:
    """Runs the clippers in turn. A skip enters no history but that of a clipper that can veto."""
    total = ops.sum(gradient.norms) + gradient.number(rate)
    moved: list[State] = []
    can_veto: list[bool] = []
    clipped, between = gradient.but(step=step), None
    for clipper, history in zip(clippers, histories):
        if moved:  # The next clipper could hide a NaN that this one has made.
            between = clipped.norms if between is None else between + clipped.norms
        before = clipped.vetoed
        clipped, history = clipper.transform(clipped, history, weights)
        moved.append(history)
        can_veto.append(clipped.vetoed is not before)
    if between is not None:
        clipped = clipped.but(known_norms=ops.where(ops.isfinite(between), clipped.norms, math.nan))
    sound = ops.isfinite(total) & ops.all(_can_be_squared(clipped))
    counts = None if isinstance(gradient.count, float) else gradient.count != 0
    sound = sound if counts is None else sound & counts & ops.isfinite(gradient.count)
    applied = sound if clipped.vetoed is None else sound & ~clipped.vetoed
    skipped = ~applied if counts is None else ~applied & counts
    decision = Decision(gradient, clipped.but(selected=None), applied, skipped, step, rate)
    kept = [sound if vetoes else applied for vetoes in can_veto]
    return decision, list(map(keep_if, kept, moved, histories))


def unguarded(gradient: Gradient, step: Array, rate: Array) -> Decision:
    """An update that no guard has judged: it counts if it is finite."""
    finite = ops.all(ops.isfinite(gradient.norms))
    return Decision(gradient, None, finite, ~finite, step, rate)


def keep_if(condition: Array, new: State, old: State) -> State:
    return {name: ops.where(condition, new[name], old[name]) for name in old}


def _can_be_squared(gradient: Gradient) -> Array:
    """Per weight; a rule such as Adam would turn any other gradient into a NaN."""
    return gradient.bounds <= gradient.plan.largest_norms


class Status(NamedTuple):
    """It changes only with a skip, so an ordinary step never touches it."""

    streak: Array  # The skips in a row at `step`.
    step: Array  # The updates applied before the latest skip.
    owes_warning: Array  # These two wait for the host, which XLA cannot call.
    owes_error: Array


def count_skip(status: Status, decision: Decision, limit: int | None, routine: Array) -> Status:
    """The status after `decision`. A loss scaler's `routine` skip owes no warning, nor a veto."""
    routine = routine if (vetoed := decision.vetoed()) is None else routine | vetoed
    streak = ops.where(status.step == decision.step, status.streak, 0) + 1
    stalled = ops.convert_to_tensor(False) if limit is None else streak > limit
    owed = [
        ops.maximum(old, ops.cast(new, old.dtype))
        for old, new in ((status.owes_warning, ~routine), (status.owes_error, stalled))
    ]
    after = Status(streak, decision.step, *owed)
    return Status(*(ops.where(decision.skipped, new, old) for new, old in zip(after, status)))
