"""The callback's part of the step: it keeps a tally, and the latest updates, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.guard import Decision, unguarded
from tfgradkit.engine.moments import Estimates, Estimator
from tfgradkit.engine.plan import Plan
from tfgradkit.stats.moments import Moments

ABSENT = -1.0  # In place of the norm of a weight that has no gradient.


class Tally(NamedTuple):
    """The first five start afresh each epoch."""

    updates: Array = 0.0
    norm_sum: Array = 0.0
    norm_max: Array = 0.0
    clipped: Array = 0.0
    skipped: Array = 0.0
    events: Array = 0.0  # Updates and skips. Each gives a row of the ring.
    learning_rate: Array = 0.0
    variance: Array = 0.0
    snr: Array = 0.0

    def logs(self) -> dict[str, float]:
        updates = max(self.updates, 1)
        return {
            "grad_norm": self.norm_sum / updates,
            "grad_norm_max": self.norm_max,
            "grad_variance": self.variance,
            "grad_snr": self.snr,
            "learning_rate": self.learning_rate,
            "clip_rate": self.clipped / updates,
            "skipped_steps": self.skipped,
        }


class Event(NamedTuple):
    """An update or a skip. The vectors are per weight, by position."""

    step: int  # The number of updates applied before it.
    applied: bool
    clipped: bool
    vetoed: bool  # Whether it was skipped as a spike.
    norm: float
    clipped_norm: float
    rate: float
    noise: float  # With `true_square`: tr Σ and ‖G‖², from the update's pieces; or NaN.
    true_square: float
    tally: Tally
    norms: np.ndarray  # NaN for a weight at fault.
    moments: np.ndarray  # A row for each argument of `signal_to_noise`.


_OWN, _VECTORS = Event._fields.index("tally"), 5
_SCALARS = _OWN + len(Tally._fields)


class Recorder:
    wants_pieces = True

    def __init__(self, decay: float | None, debias: bool, capacity: int) -> None:
        self._estimator = Estimator(decay, debias)
        self.plan: Plan | None = None
        self.has_gradient = False  # Whether a traced step feeds it.
        self.has_pieces = False
        self.capacity = capacity
        self._drained = 0

    def bind(self, plan: Plan) -> None:
        wide = plan.arithmetic.wide
        if self.plan is None:  # A step that was traced in an earlier `fit` holds these.
            self.plan, self.moments = plan, Moments(plan, self._estimator)
            self.tally = backend.new_variable("tally", wide, [len(Tally())])
            width = _SCALARS + _VECTORS * len(plan)
            self._ring = backend.new_variable("ring", wide, [self.capacity, width])

    def variables(self) -> list[Variable]:
        return [] if self.plan is None else [self.tally, self._ring, *self.moments.variables]

    def reset(self) -> None:
        if self.plan is not None:
            self.moments.reset()
            backend.assign(self.tally, np.array(Tally()))
            self._drained = 0

    def observe(self, decision: Decision) -> None:
        gradient = decision.gradient
        self.has_pieces |= gradient.pieces is not None
        self._record(
            decision, self.moments.estimates(self.moments.update(gradient, decision.applied))
        )

    def observe_dropped(
        self, grads: Sequence[Grad], variables: Sequence[Variable], step: Array, rate: Array
    ) -> None:
        """Counts a piece that Keras's loss scaler kept from the optimizer."""
        if self.plan is None:
            return
        given = {_keras.variable_key(variable): grad for grad, variable in zip(grads, variables)}
        own = [given.get(weight.key) for weight in self.plan.weights]
        gradient = gradients.pack(self.plan, gradients.by_position(self.plan, own, None))
        no = ops.convert_to_tensor(False)
        decision = unguarded(gradient, step, rate)._replace(applied=no, skipped=~no)
        self._record(decision, self.moments.estimates())

    def _record(self, decision: Decision, estimates: Estimates) -> None:
        self.has_gradient = True
        gradient, number = decision.gradient, decision.gradient.number
        old, norm = Tally(*ops.unstack(backend.read(self.tally))), gradient.norm()
        clipped = number(_was_clipped(decision))
        overall = Estimates(*ops.unstack(ops.sum(ops.stack(estimates), 1))).statistics()
        after_update = old._replace(
            updates=old.updates + 1,
            norm_sum=old.norm_sum + norm,
            norm_max=ops.maximum(old.norm_max, norm),
            clipped=old.clipped + clipped,
            events=old.events + 1,
            learning_rate=number(decision.rate),
            variance=overall["grad_variance"],
            snr=overall["grad_snr"],
        )
        skips = number(decision.skipped)
        otherwise = old._replace(skipped=old.skipped + skips, events=old.events + skips)
        tally = ops.where(decision.applied, ops.stack(after_update), ops.stack(otherwise))
        backend.assign(self.tally, tally)

        after = norm if decision.clipped is None else decision.clipped.norm()
        vetoed = 0.0 if (veto := decision.vetoed()) is None else veto
        own = [decision.step, decision.applied, clipped, vetoed, norm, after, decision.rate]
        scalars = ops.stack([number(x) for x in (*own, *_noise(gradient, norm))])
        norms = ops.where(gradient.present, gradient.norms, ABSENT)
        norms = ops.where(decision.faults(), np.nan, norms)
        row = ops.concatenate([scalars, tally, norms, *estimates[1:5]])
        backend.assign_row(self._ring, ops.cast(old.events, "int32") % self.capacity, row)

    def begin_epoch(self) -> None:
        if self.plan is not None:
            lasting = np.arange(len(Tally())) >= Tally._fields.index("events")
            tally = Tally(*backend.peek(self.tally) * lasting)
            laps = self._drained - self._drained % self.capacity  # So that float32 can count them.
            backend.assign(self.tally, np.array(tally._replace(events=tally.events - laps)))
            self._drained -= laps

    def drain(self) -> list[Event]:
        """The events since the last call, as far back as the ring reaches."""
        if self.plan is None:
            return []
        end = int(Tally(*backend.peek(self.tally)).events)
        start, self._drained = max(self._drained, end - self.capacity + 1), end
        rows = backend.peek(self._ring)[np.arange(start, end) % self.capacity]
        vectors = self.plan.by_position(
            rows[:, _SCALARS:].reshape(len(rows), _VECTORS, len(self.plan))
        )
        return [
            Event(int(x[0]), *map(bool, x[1:4]), *x[4:_OWN], Tally(*x[_OWN:]), own[0], own[1:])  # type: ignore
            for x, own in zip(rows[:, :_SCALARS].tolist(), vectors)
        ]


def _noise(gradient: Gradient, norm: Array) -> tuple[Array, Array]:
    """McCandlish et al. 2018: a piece of n examples has E‖g‖² = ‖G‖² + tr Σ / n."""
    if gradient.pieces is None:
        return np.nan, np.nan
    pieces, count, weighted_squares = ops.unstack(gradient.pieces)
    noise = (weighted_squares - count * norm**2) / (pieces - 1)
    # After a resume in mid-window, the pieces that were measured are not all of them.
    known = (pieces > 1) & (ops.abs(count - gradient.count) <= 1e-6 * count)
    return ops.where(known, noise, np.nan), norm**2 - noise / count


def _was_clipped(decision: Decision) -> Array | float:
    """Whether a clipper changed a weight's norm by more than measuring it twice could."""
    if decision.clipped is None:
        return 0.0
    before, after = decision.gradient.norms, decision.clipped.norms
    return ops.any(ops.abs(after - before) > 1e-6 * before)
