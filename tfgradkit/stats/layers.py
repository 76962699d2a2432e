"""From numbers per weight to numbers per layer."""

import numpy as np

from tfgradkit.core.weights import labels
from tfgradkit.engine.moments import signal_to_noise
from tfgradkit.engine.plan import Plan
from tfgradkit.stats.recorder import ABSENT, Event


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

    def of(self, positions: np.ndarray) -> np.ndarray:
        return self._layer_of[np.searchsorted(self._positions, positions)]

    def sum(self, per_weight: np.ndarray) -> np.ndarray:
        return np.bincount(self._layer_of, per_weight[self._positions], len(self.names))

    def norms(self, event: Event) -> np.ndarray:
        """`ABSENT` for a layer without any gradient, and NaN for one at fault."""
        present = event.norms != ABSENT
        if present.all():
            return np.sqrt(self.sum(event.norms**2))
        norms = np.sqrt(self.sum(np.where(present, event.norms, 0) ** 2))
        return np.where(self.sum(present) > 0, norms, ABSENT)

    def snr(self, event: Event) -> np.ndarray:
        return np.asarray(signal_to_noise(*map(self.sum, event.moments)))


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), float(otherwise)), where=bottom > 0)
