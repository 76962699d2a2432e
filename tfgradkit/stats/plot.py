"""`plot()`'s figure."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tfgradkit.core import figures
from tfgradkit.stats.history import History
from tfgradkit.stats.table import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 1024
_MOST_TICKS, _LONGEST_TICK = 48, 40
_PANELS = {
    "loss": "Loss of each batch",
    "norm": "Gradient norm before clipping",
    "rate": "Learning rate",
    "snr": "Share of the gradient that persists (SNR)",
}


def draw(histories: Mapping[str, History]) -> Figure:
    maps = [[f"layers {index}"] * 2 for index in range(len(histories))]
    heights = [2.4, 2.0] + [
        1.2 + 0.13 * min(len(x.layers.names), _MOST_TICKS) for x in histories.values()
    ]
    figure, axes = figures.mosaic(
        [["loss", "norm"], ["rate", "snr"], *maps], (10, sum(heights)), height_ratios=heights
    )
    for index, (name, history) in enumerate(histories.items()):
        label = printable(name) if len(histories) > 1 else ""
        _draw_curves(axes, history, f"C{index}", label)
        _draw_layers(axes[f"layers {index}"], history, f" ({label})" if label else "")
    for key, title in _PANELS.items():
        axes[key].set(title=title, xlabel="step")
        values = np.concatenate([line.get_ydata() for line in axes[key].lines if line.get_gid()])
        values = values[np.isfinite(values)]
        if key != "rate" and (values > 0).any() and not (values < 0).any():
            axes[key].set_yscale("log", nonpositive="mask")
    handles, names = axes["norm"].get_legend_handles_labels()
    if entries := dict(zip(names, handles)):
        for text in axes["norm"].legend(entries.values(), entries, fontsize=8).get_texts():
            text.set_parse_math(False)
    return figure


def _draw_curves(axes: Mapping[str, Axes], history: History, color: str, label: str) -> None:
    columns = history.columns()
    applied = {key: x[columns["applied"]] for key, x in columns.items()}
    starts = np.arange(0, history.updates, -(-history.updates // MOST_POINTS) or 1)
    sizes = np.diff([*starts, history.updates])

    def means(key: str) -> np.ndarray:
        return np.add.reduceat(applied[key], starts) / sizes if len(starts) else applied[key]

    steps = means("step")
    for key in _PANELS:
        name = f" {label}" if label and key == "norm" else None  # A legend drops names with `_`.
        axes[key].plot(steps, means(key), color=color, linewidth=0.8, gid=key, label=name)
        if key in ("loss", "norm") and len(starts) < history.updates:
            most = np.maximum.reduceat(applied[key], starts)
            axes[key].fill_between(steps, means(key), most, color=color, alpha=0.3, linewidth=0)
    panel = axes["norm"]
    if history.clip_limit:
        panel.axhline(
            history.clip_limit, color="0.3", linestyle="--", linewidth=1, label="clip limit"
        )
    elif (clipped := applied["clipped"]).any():
        every = -(-clipped.sum() // MOST_POINTS)
        points = (applied[key][clipped][::every] for key in ("step", "clipped_norm"))
        panel.plot(*points, ".", color="0.3", markersize=2, label="clipped to")
    found = history.spikes.found
    if high := [(x.step, x.norm) for x in found if not x.skipped and np.isfinite(x.norm)]:
        panel.plot(*zip(*high), "o", color="C3", fillstyle="none", label="spike")
    if skips := [x.step for x in found if x.skipped or not np.isfinite(x.norm)]:
        top = panel.get_xaxis_transform()
        name = "skipped" if history.guarded or history.scaled else "not finite"
        panel.plot(skips, np.full(len(skips), 0.96), "x", color="C3", transform=top, label=name)


def _draw_layers(panel: Axes, history: History, suffix: str) -> None:
    from matplotlib import colormaps, colors

    names = history.layers.names
    panel.set_title(f"Gradient norm of each layer; grey is zero or none{suffix}", parse_math=False)
    ticks = np.arange(len(names))[:: -(-len(names) // _MOST_TICKS)]
    shown = short_names([printable(name) for name in names])
    panel.set_yticks(ticks + 0.5, [shown[i] for i in ticks], fontsize=8, parse_math=False)
    panel.set(xlabel="step", ylim=(len(names), 0), facecolor="0.8")
    panel.grid(False)
    if history.updates and ((heat := history.heat())[1] > 0).any():
        edges, norms = heat
        edges = np.maximum.accumulate(edges)  # Loading can set the step back.
        known = np.ma.masked_less_equal(norms, 0)
        scale = colors.LogNorm(max(known.min(), known.max() * 1e-12), known.max())
        mesh = panel.pcolormesh(
            edges, np.arange(len(names) + 1), known, norm=scale, cmap=colormaps["viridis"]
        )
        panel.figure.colorbar(mesh, ax=panel, pad=0.01)


def short_names(names: list[str]) -> list[str]:
    """Without the start that all share; and if still long, with less of what many share."""
    paths = [name.split("/") for name in names]
    levels = zip(*(path[:-1] for path in paths))
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    whole = ["/".join(path[shared:]) for path in paths]

    def shortened(path: list[str]) -> str:
        """A block's number is at the end of its name, so parts lose their start."""
        width = max(map(len, path))
        while True:
            text = "/".join(x if len(x) <= width else "…" + x[1 - width :] for x in path)
            if len(text) <= _LONGEST_TICK or width <= 4:
                return text
            width -= 1

    short = [shortened(path[shared:]) for path in paths]
    return [x if short.count(x) == 1 else full for x, full in zip(short, whole)]
