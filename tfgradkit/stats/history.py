"""What the host remembers of one optimizer's updates, in bounded memory."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from tfgradkit.core.weights import labels
from tfgradkit.engine.plan import Plan
from tfgradkit.stats.recorder import ABSENT, Event

RECENT_UPDATES = 50
UPDATES_BEFORE_SKIP = 4
MOST_POINTS = 1024


class Layers:
    """Weights grouped by their path without its last part, in the order of the weights."""

    def __init__(self, plan: Plan) -> None:
        names = {}
        for position in sorted(plan.order):
            weight = plan.weights[position]
            layer = weight.path.rpartition("/")[0] or weight.path
            names[position] = (layer, weight.label.removeprefix(weight.path))
        distinct = {key: index for index, key in enumerate(dict.fromkeys(names.values()))}
        self.names = labels(layer for layer, _ in distinct)
        self._positions = np.array(list(names), int)
        self._layer_of = np.array([distinct[key] for key in names.values()], int)

    def sum(self, per_weight: np.ndarray) -> np.ndarray:
        return np.bincount(self._layer_of, per_weight[self._positions], len(self.names))

    def norms(self, event: Event) -> np.ndarray:
        """`ABSENT` for a layer without any gradient, and NaN for one at fault."""
        present = event.norms != ABSENT
        norms = np.sqrt(self.sum(np.where(present, event.norms, 0) ** 2))
        return np.where(self.sum(present) > 0, norms, ABSENT)

    def snr(self, event: Event) -> np.ndarray:
        return ratio(np.maximum(self.sum(event.signals), 0), self.sum(event.variances), 0)


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), float(otherwise)), where=bottom > 0)


class Point(NamedTuple):
    """Consecutive updates, summed so that two points merge into one."""

    updates: int
    step: float
    norm: float
    snr: float
    learning_rate: float
    clipped: float
    norm_max: float

    def merged(self, other: Point) -> Point:
        sums = Point(*(a + b for a, b in zip(self, other)))  # type: ignore[arg-type]
        return sums._replace(norm_max=max(self.norm_max, other.norm_max))


class History:
    def __init__(self, plan: Plan) -> None:
        self.layers = Layers(plan)
        self.recent: deque[Event] = deque(maxlen=RECENT_UPDATES)
        self.updates = self.skips = self.streak = 0
        self.last_skip: Event | None = None
        self.before_skip: list[Event] = []
        self.update_ratios = np.full(len(self.layers.names), np.nan)
        self._points: list[Point] = []
        self._updates_per_point = 1

    def add(self, event: Event) -> None:
        if not event.applied:
            self.skips, self.streak, self.last_skip = self.skips + 1, self.streak + 1, event
            self.before_skip = list(self.recent)[-UPDATES_BEFORE_SKIP:]
            return
        self.updates, self.streak = self.updates + 1, 0
        self.recent.append(event)
        tally = event.tally
        point = Point(
            1, event.step + 1, event.norm, tally.snr, tally.learning_rate, event.clipped, event.norm
        )
        points = self._points
        if points and points[-1].updates < self._updates_per_point:
            points[-1] = points[-1].merged(point)
            return
        if len(points) == MOST_POINTS:
            points[:] = map(Point.merged, points[::2], points[1::2])
            self._updates_per_point *= 2
        points.append(point)

    def curves(self) -> dict[str, np.ndarray]:
        """Means over each point's updates; `norm_max` is their maximum, so no spike is lost."""
        columns = dict(
            zip(Point._fields, np.array(self._points, float).reshape(-1, len(Point._fields)).T)
        )
        return {k: x if k == "norm_max" else x / columns["updates"] for k, x in columns.items()}

    def recent_norms(self) -> np.ndarray:
        """`[update, layer]`."""
        norms = [self.layers.norms(event) for event in self.recent]
        return np.array(norms).reshape(len(norms), len(self.layers.names))
