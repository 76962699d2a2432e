"""Draws the picture of the docs' schedules page: python -m scripts.plot_schedules [PNG]"""

import sys

import numpy as np
from matplotlib import pyplot

from tfgradkit import schedules

CALLS = [
    "Noam(512, warmup_steps=100)",
    "InverseSqrt(1e-3, warmup_steps=100)",
    "ExponentialDecay(1e-3, 250, 0.5)",
    "Warmup(ExponentialDecay(1e-3, 250, 0.5), 100)",
    "Join([1e-3, 3e-4, 1e-4], [400, 700])",
    "OneCycle(1e-3, total_steps=1000)",
    *(
        f"WarmupStableDecay(1e-3, 100, 500, 300,\nshape={x!r})"
        for x in ("cosine", "linear", "1-sqrt")
    ),
    "Cyclical(1e-4, 1e-3, 125)",
    "Cyclical(1e-4, 1e-3, 125, 'triangular2')",
    "Cyclical(1e-4, 1e-3, 125, 'exp_range', 0.998)",
]


def main(path="docs/images/schedules.png"):
    steps = np.arange(1000)
    figure, panels = pyplot.subplots(4, 3, figsize=(11, 8), sharex=True, layout="constrained")
    for call, panel in zip(CALLS, panels.flat, strict=True):
        panel.plot(steps, eval(call, vars(schedules))(steps))
        panel.set_title(call, fontsize=9)
        panel.set_ylim(0)
        panel.grid(alpha=0.25)
    figure.supxlabel("step")
    figure.supylabel("learning rate")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
