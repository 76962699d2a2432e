"""Spikes and skips, traced to their batches."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfgradkit._types import Nest
from tfgradkit.backends import backend
from tfgradkit.stats.recorder import Event

SPIKE_RATIO = 8.0
_SPIKE_DEVIATIONS = 5.0  # Of the logarithm. Near convergence, ordinary norms differ 100-fold.
_FEWEST_NORMS, _RECENT_NORMS = 10, 50
_LONGEST_ROUTINE_STREAK = 20  # Enough to halve a loss scale from its first value to below 1.
_PARTS = ("input", "target", "sample weight")
_OUTLIER_RATIO = 10


class Call(NamedTuple):
    """One train step."""

    epoch: int
    batch: int
    data: Nest
    loss: float | None


class Spike(NamedTuple):
    """A skip, or a norm far above the recent median. `epoch` and `batch` count from 0.

    `step` counts the updates before it, and `ratio` is the norm over that median. `layer` is the
    one whose norm rose most; for a skip that was not finite, the only one at fault, the part of the
    data that was not finite (such as "input"), or `None`.
    """

    step: int
    epoch: int
    batch: int
    norm: float
    ratio: float
    layer: str | None
    skipped: bool


class Worst(NamedTuple):
    spike: Spike
    call: Call
    layers: list[str]  # Those at fault.


class Spikes:
    def __init__(self, names: list[str], guarded: bool, scaled: bool) -> None:
        self._names, self._can_skip, self._scaled = names, guarded or scaled, scaled
        self._norms: deque[float] = deque(maxlen=_RECENT_NORMS)
        self._streak = 0
        self._early: tuple[Event, np.ndarray, Call] | None = None
        self.found: list[Spike] = []
        self.faults = self.listed_faults = 0
        self.first_fault: Worst | None = None
        self.largest: Worst | None = None
        self.latest_was_routine = False

    def add(
        self, event: Event, norms: np.ndarray, recent: Sequence[np.ndarray], calls: Sequence[Call]
    ) -> None:
        median = statistics.median(self._norms) if self._norms else 0.0
        ratio = event.norm / median if median > 0 else np.nan
        if event.vetoed:
            return self._add_spike(event, norms, recent, _suspect(calls), ratio)
        if not event.applied:
            return self._add_fault(event, norms, ratio, _suspect(calls))
        if len(self._norms) < _FEWEST_NORMS:
            self._add_early(event, norms, recent, _suspect(calls))
        elif ratio > SPIKE_RATIO and self._is_far(event.norm):
            self._add_spike(event, norms, recent, _suspect(calls), ratio)
        self._streak = 0
        return self._norms.append(event.norm)

    def _add_early(
        self, event: Event, norms: np.ndarray, recent: Sequence[np.ndarray], call: Call
    ) -> None:
        """The first norms have no median before them. The largest counts if it dwarfs the rest."""
        if self._early is None or event.norm > self._early[0].norm:
            self._early = event, norms, call
        if len(self._norms) == _FEWEST_NORMS - 1:
            (largest, own, call), self._early = self._early, None
            others = sorted([*self._norms, event.norm])[:-1]
            median = statistics.median(others)
            if median > 0 and largest.norm > SPIKE_RATIO * others[-1]:
                self._add_spike(largest, own, recent, call, largest.norm / median)
                self.found.sort(key=lambda spike: spike.step)

    def _add_spike(
        self,
        event: Event,
        norms: np.ndarray,
        recent: Sequence[np.ndarray],
        call: Call,
        ratio: float,
    ) -> None:
        usual = np.median(recent, 0) if recent else 0  # A resumed run may begin with a spike.
        rise = np.maximum(norms, 0) ** 2 - np.maximum(usual, 0) ** 2
        layer = self._names[int(rise.argmax())]
        spike = Spike(event.step, call.epoch, call.batch, event.norm, ratio, layer, event.vetoed)
        self.found.append(spike)
        if self.largest is None or ratio > self.largest.spike.ratio:
            self.largest = Worst(spike, call, [])

    def is_spike(self, event: Event) -> bool:
        """Whether the latest update was one."""
        return bool(self.found) and self.found[-1].norm == event.norm

    def _is_far(self, norm: float) -> bool:
        """Beyond the upper half's own spread, which earlier spikes hardly move."""
        logs = np.log([x for x in self._norms if x > 0])
        middle, upper = np.percentile(logs, [50, 84])
        return bool(np.log(norm) - middle > _SPIKE_DEVIATIONS * (upper - middle))

    def _add_fault(self, event: Event, norms: np.ndarray, ratio: float, call: Call) -> None:
        self._streak += 1
        is_overflow = self._scaled and (call.loss is None or bool(np.isfinite(call.loss)))
        part = not_finite_part(call.data)
        self.latest_was_routine = (
            is_overflow and self._streak < _LONGEST_ROUTINE_STREAK and not part
        )
        if self.latest_was_routine:
            return
        self.faults += 1
        layers = [name for name, norm in zip(self._names, norms) if np.isnan(norm)]
        layer = part[0] if part else layers[0] if len(layers) == 1 else None
        spike = Spike(event.step, call.epoch, call.batch, event.norm, ratio, layer, self._can_skip)
        if self._can_skip or self.first_fault is None:  # Without a guard, all that follows is NaN.
            self.found.append(spike)
            self.listed_faults += 1
        self.first_fault = self.first_fault or Worst(spike, call, layers)


def _suspect(calls: Sequence[Call]) -> Call:
    """Of a window's calls, the one with the worst loss."""
    return max(calls, key=lambda x: 0 if x.loss is None else np.inf if np.isnan(x.loss) else x.loss)


def _sizes(data: Nest) -> list[tuple[str, np.ndarray]]:
    """For each array of floats: the part that it is in, and each example's largest magnitude."""
    data = backend.joined(data)
    parts = data if isinstance(data, tuple) and len(data) <= len(_PARTS) else [data]
    return [
        (name, np.abs(backend.to_numpy(x).astype(np.float64)).reshape(len(x), -1).max(1))
        for name, part in zip(_PARTS, parts)
        for x in backend.nest.flatten(part)
        if hasattr(x, "__array__") and "float" in x.dtype.name and len(x.shape) and 0 not in x.shape
    ]


def not_finite_part(data: Nest) -> tuple[str, int] | None:
    """The part of a batch that holds a NaN or an infinity, and the first such example."""
    for name, sizes in _sizes(data):
        if not np.isfinite(sizes).all():
            return name, int(np.argmin(np.isfinite(sizes)))
    return None


def outlier(data: Nest) -> tuple[str, int, float] | None:
    """A part of a batch, an example whose values there dwarf the others', and by how much."""
    for name, sizes in _sizes(data):
        if (usual := np.median(sizes)) > 0 and sizes.max() > _OUTLIER_RATIO * usual:
            return name, int(sizes.argmax()), float(sizes.max() / usual)
    return None
