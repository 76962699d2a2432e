"""Timing several things in turns, so that a busy moment costs them all alike."""

import json
import statistics
import subprocess
import sys
import time

from rich import box
from rich.console import Console
from rich.table import Table

SECONDS = 1.0  # For each thing timed.
TURNS = 5


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(functions):
    """Each function's median time in milliseconds, after two calls to warm up."""
    times = {name: [] for name in functions}
    for function in functions.values():
        function(), function()
    for _ in range(TURNS):
        for name, function in functions.items():
            end = time.perf_counter() + SECONDS / TURNS
            times[name].append(once(function))
            while time.perf_counter() < end:
                times[name].append(once(function))
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def paired(base, other):
    """`base`'s milliseconds, and the share that `other` adds: the median over adjacent calls."""
    base(), other(), base(), other()
    pairs, end = [], time.perf_counter() + 2 * SECONDS
    while time.perf_counter() < end:
        pairs += [(once(base), once(other)), (once(other), once(base))[::-1]]
    added = statistics.median(second / first - 1 for first, second in pairs)
    return 1e3 * statistics.median(first for first, _ in pairs), added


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
    return f"{times[peer] / times[ours]:.2f}×"


def show(title, columns, rows):
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row))
    console = Console(width=200, markup=False, highlight=False)
    console.print(title)
    console.print(table)
