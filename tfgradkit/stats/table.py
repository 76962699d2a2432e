"""`summary()`'s tables."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tfgradkit.stats import findings
from tfgradkit.stats.diagnosis import FLAGS, LayerReport
from tfgradkit.stats.history import History
from tfgradkit.stats.recorder import ABSENT


def printable(name: str) -> str:
    """A user's text with control characters spelled out, so that it cannot move a cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def render(
    title: str, history: History, reports: list[LayerReport], max_rows: int | None
) -> Iterator[RenderableType]:
    yield Text(f"{printable(title)}: {history.updates} updates, {history.skips} skipped", "bold")
    order = {flag: rank for rank, flag in enumerate([*FLAGS, None])}
    shown = sorted(
        _chosen(reports, max_rows), key=lambda index: (order[reports[index].flag], index)
    )
    table, noise = _table(["flag", "norm", "SNR", "update/weight"]), history.by_probe
    if noise.count:
        table.add_column("noise scale", justify="right", no_wrap=True)
    for index in shown:
        name, flag, *numbers = reports[index]
        cells: list[Text | str] = [
            Text(printable(name)),
            Text(flag or "", "bold red"),
            *map(_number, numbers),
        ]
        if noise.count:
            cells.append(_noise_scale(noise.values[index + 1], bool(noise.is_bound[index + 1])))
        table.add_row(*cells)
    yield table
    if len(shown) < len(reports):
        yield Text(f"{len(reports) - len(shown)} more layers: `summary(max_rows=None)` shows all.")
    if history.last_skip and not history.spikes.latest_was_routine:
        yield Text(f"Norms up to the latest skip, at step {history.last_skip.step}:", "bold")
        yield _before_skip(history, max_rows)
    found = findings.find(history, reports)
    for finding in found:
        yield Text.assemble((finding.kind, "bold red"), f": {printable(finding.message)}")
    if not found:
        yield Text("Nothing looks wrong.", "bold green")
    yield from map(Text, findings.advice(history, found))


def _chosen(reports: list[LayerReport], max_rows: int | None) -> list[int]:
    """Flagged layers first, with every flag among them; each kind evenly spaced by depth."""
    groups = [[i for i, r in enumerate(reports) if r.flag == flag] for flag in FLAGS]
    groups = sorted(filter(None, groups), key=len)
    room = len(reports) if max_rows is None else max_rows
    chosen: list[int] = []
    for done, group in enumerate(groups):
        chosen += _spaced(group, (room - len(chosen)) // (len(groups) - done))
    return chosen + _spaced([i for i, r in enumerate(reports) if not r.flag], room - len(chosen))


def _spaced(items: list[int], count: int) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def _before_skip(history: History, max_rows: int | None) -> Table:
    """The layers at fault, and among those the ones whose norm was largest, come first."""
    assert history.last_skip
    norms = np.array([history.layers.norms(e) for e in [*history.before_skip, history.last_skip]])
    table = _table([*(f"step {event.step}" for event in history.before_skip), "skipped"])
    size = norms[-2] if history.before_skip else np.zeros(norms.shape[1])
    for index in np.lexsort((-size, ~np.isnan(norms[-1])))[:max_rows]:
        cells = [
            "not finite" if np.isnan(x) else _number(np.nan if x == ABSENT else x)
            for x in norms[:, index]
        ]
        table.add_row(Text(printable(history.layers.names[index])), *cells)
    return table


def _table(columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("layer", overflow="fold")
    for column in columns:
        table.add_column(column, justify="left" if column == "flag" else "right", no_wrap=True)
    return table


def _noise_scale(value: float, is_bound: bool) -> str:
    return "-" if np.isnan(value) else f"{'>' * bool(is_bound)}{float(f'{value:.2g}'):,.6g}"


def _number(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.2e}" if value else "0"
