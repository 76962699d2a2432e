"""Timing several things in turns, so that a busy moment costs them all alike."""

import functools
import json
import subprocess
import sys
import time

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

SECONDS = 1.0  # For each thing timed.
BURST_SECONDS = 0.06
TURNS = 5


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turns(measures):
    """Each measure's results, as an array with an entry per turn, after two calls to warm up."""
    for measure in measures.values():
        measure(), measure()
    turns, end = [], time.perf_counter() + SECONDS * len(measures)
    while len(turns) < TURNS or time.perf_counter() < end:
        order = list(measures)[:: -1 if len(turns) % 2 else 1]
        turns.append({name: measures[name]() for name in order})
    return {name: np.array([turn[name] for turn in turns]) for name in measures}


def race(functions):
    """Each function's milliseconds, turn by turn."""
    return in_turns({name: functools.partial(_burst, x) for name, x in functions.items()})


def _burst(function):
    """The median of a few calls in a row, so that the first one's cold caches do not count."""
    times, end = [], time.perf_counter() + BURST_SECONDS
    while not times or time.perf_counter() < end:
        times.append(once(function))
    return 1e3 * np.median(times)


def in_new_process(module, function, *arguments):
    """For peak memory and first calls, which earlier work would disturb."""
    call = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    done = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def resident_megabytes(key="VmRSS"):
    """Linux only."""
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(key)) / 1024


def peak_megabytes(function):
    """How far resident memory rises during `function`."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = resident_megabytes()
    function()
    return resident_megabytes("VmHWM") - before


def against(times, peer, ours="gk"):
    """The median of the turns' ratios, which a machine's changing pace hardly moves."""
    return f"{np.median(times[peer] / times[ours]):.2f}×"


def speedup(ours, stock, timer=race):
    """For one pair of functions; or, with `in_turns`, of measures."""
    return against(timer({"gk": ours, "stock": stock}), "stock")


def show(title, columns, rows):
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        cells = (np.median(x) if isinstance(x, np.ndarray) else x for x in row)
        table.add_row(*(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells))
    console = Console(width=200, markup=False, highlight=False)
    console.print(title)
    console.print(table)
