"""Making a figure with matplotlib, which is an optional dependency."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def mosaic(
    rows: Any, size: tuple[float, float], **arguments: Any
) -> tuple[Figure, dict[str, Axes]]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("`plot()` needs matplotlib: pip install matplotlib") from error
    figure, panels = pyplot.subplot_mosaic(rows, figsize=size, layout="constrained", **arguments)
    pyplot.close(figure)  # Or a notebook would show it twice.
    for panel in panels.values():
        panel.grid(alpha=0.25)
    return figure, panels
