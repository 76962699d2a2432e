"""`plot()`'s figure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfgradkit.stats.history import History
from tfgradkit.stats.table import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_TICKS, _LONGEST_TICK = 24, 22
_PANELS = {
    "norm": "Gradient norm before clipping",
    "snr": "Signal-to-noise ratio",
    "learning_rate": "Learning rate",
    "clipped": "Share of updates clipped",
}


def draw(histories: Mapping[str, History]) -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('`plot()` needs matplotlib: pip install "tfgradkit[plot]"') from error

    flows = [[f"flow {index}"] * 2 for index in range(len(histories))]
    mosaic: Any = [["norm", "snr"], ["learning_rate", "clipped"], *flows]
    figure, axes = pyplot.subplot_mosaic(
        mosaic, figsize=(10, 2.6 * len(mosaic)), layout="constrained"
    )
    lines = []
    for index, (name, history) in enumerate(histories.items()):
        color, curves = f"C{index}", history.curves()
        curves["clipped"] = _smoothed(curves["clipped"])
        for key in _PANELS:
            (line,) = axes[key].plot(curves["step"], curves[key], color=color, linewidth=1)
        lines.append(line)
        axes["norm"].fill_between(
            curves["step"], curves["norm"], curves["norm_max"], color=color, alpha=0.3, linewidth=0
        )
        _draw_flow(
            axes[f"flow {index}"], history, color, f" ({printable(name)})" * (len(histories) > 1)
        )
    for key, title in _PANELS.items():
        axes[key].set(title=title, xlabel="step")
    axes["clipped"].set_ylim(-0.03, 1.03)
    if any((history.curves()["norm"] > 0).any() for history in histories.values()):
        axes["norm"].set_yscale("log", nonpositive="mask")
    axes["snr"].set_yscale("symlog", linthresh=1e-4)  # It is often exactly 0.
    axes["snr"].set_ylim(bottom=-2e-5)
    if len(histories) > 1:
        legend = axes["norm"].legend(lines, ["name"] * len(lines))
        for text, name in zip(legend.get_texts(), histories):
            text.set(text=printable(name), parse_math=False)
    for panel in axes.values():
        panel.grid(alpha=0.25)
    pyplot.close(figure)  # Or a notebook would show it twice.
    return figure


def _smoothed(values: np.ndarray) -> np.ndarray:
    """A single update is clipped or not, which would draw as a comb."""
    if not len(values):
        return values
    window = np.ones(max(1, len(values) // 40))
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _draw_flow(panel: Axes, history: History, color: str, suffix: str) -> None:
    names, norms = history.layers.names, history.recent_norms()
    depth = np.arange(len(names))
    flowing = (norms > 0).any(0)
    if flowing.any():
        low, middle, high = np.nanpercentile(
            np.where(norms > 0, norms, np.nan)[:, flowing], [0, 50, 100], axis=0
        )
        panel.plot(depth[flowing], middle, "o-", color=color, markersize=3, linewidth=1)
        panel.fill_between(depth[flowing], low, high, color=color, alpha=0.3, linewidth=0)
        panel.set_yscale("log")
    if not flowing.all():
        where = panel.get_xaxis_transform()
        panel.plot(
            depth[~flowing],
            np.full((~flowing).sum(), 0.05),
            "rx",
            transform=where,
            label="zero or missing",
        )
        panel.legend()
    ticks = depth[:: -(-len(names) // _MOST_TICKS)]
    shown = [printable(names[i]) for i in ticks]
    shown = [x if len(x) <= _LONGEST_TICK else "…" + x[1 - _LONGEST_TICK :] for x in shown]
    panel.set_xticks(ticks, shown, rotation=30, ha="right", fontsize=8, parse_math=False)
    panel.set_title(
        f"Norm by layer over the latest updates: median and range{suffix}", parse_math=False
    )
