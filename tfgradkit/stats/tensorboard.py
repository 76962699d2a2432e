"""What goes to TensorBoard."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from tfgradkit.backends import backend
from tfgradkit.stats.history import History
from tfgradkit.stats.recorder import ABSENT, Event

_BUCKETS = 30


class Board:
    """One optimizer's part of a log."""

    def __init__(
        self,
        writer: backend.SummaryWriter,
        prefix: str,
        every: int,
        keys: Collection[str] | None,
    ) -> None:
        self._writer, self._prefix, self._every, self._keys = writer, prefix, every, keys
        self._largest: np.ndarray | float = 0.0  # In this interval: overall, then for each layer.
        self._histograms_due = 0

    def add(self, event: Event, norms: np.ndarray, history: History, keys: Sequence[str]) -> None:
        """`keys` are those that the optimizer has values for."""
        if not event.applied:
            return
        self._largest = np.maximum(self._largest, [event.norm, *norms])
        if (event.step + 1) % self._every:
            return
        (largest, *largest_of_layers), self._largest = self._largest, 0.0
        overall = event.tally.logs() | {"grad_norm": event.norm, "grad_norm_max": largest}
        overall["grad_noise_scale"] = history.noise_scale().values[0]
        wanted = [key for key in keys if self._keys is None or key in self._keys]
        scalars = {f"gradient/{key}": overall[key] for key in wanted}
        of_layers: dict[str, Iterable[float]] = {
            "norm": norms,
            "norm_max": largest_of_layers,
            "snr": history.layers.snr(event),
            "update_ratio": history.update_ratios,
            "noise_scale": history.by_probe.values[1:],
        }
        for kind, values in of_layers.items():
            per_layer = zip(history.layers.names, values, norms)
            scalars |= {f"layer_{kind}/{name}": x for name, x, norm in per_layer if norm != ABSENT}
        known = {tag: x for tag, x in scalars.items() if not np.isnan(x)}
        self._write("scalars", known, event.step + 1)

    def wants_histograms(self, step: int) -> bool:
        return step >= self._histograms_due

    def add_histograms(
        self, step: int, names: list[str], gradients: list[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        histograms = {}
        for name, (values, weights) in zip(names, gradients):
            if (known := np.isfinite(values)).any():
                reach = np.abs(values[known]).max() or 1.0
                counts, edges = np.histogram(
                    values[known], _BUCKETS, (-reach, reach), weights=weights[known]
                )
                histograms[f"layer_gradient/{name}"] = np.stack([edges[:-1], edges[1:], counts], 1)
        self._write("histograms", histograms, step)
        self._histograms_due = (step // self._every + 1) * self._every

    def _write(self, plugin: str, values: Mapping[str, object], step: int) -> None:
        with np.errstate(over="ignore"):
            tagged = {self._prefix + tag: np.asarray(x, np.float32) for tag, x in values.items()}
        self._writer.write(plugin, tagged, step)
