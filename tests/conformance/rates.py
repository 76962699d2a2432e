"""Every schedule, and its first rates worked out by hand."""

from tfgradkit import schedules

RATES = {
    "Noam": (lambda: schedules.Noam(16, 2), lambda t: t and 0.25 * min(t**-0.5, t * 2**-1.5)),
    "ExponentialDecay": (
        lambda: schedules.ExponentialDecay(0.1, 2, 0.5),
        lambda t: 0.1 * 0.5 ** (t / 2),
    ),
    "Warmup": (
        lambda: schedules.Warmup(schedules.ExponentialDecay(0.1, 1, 0.5), 2),
        [0, 0.05, 0.1, 0.05, 0.025].__getitem__,
    ),
    "Join": (
        lambda: schedules.Join([0.3, schedules.Warmup(0.2, 2)], [2]),
        [0.3, 0.3, 0, 0.1, 0.2].__getitem__,
    ),
    "InverseSqrt": (
        lambda: schedules.InverseSqrt(0.1, 2),
        lambda t: t and 0.1 * min(t / 2, (2 / t) ** 0.5),
    ),
    "WarmupStableDecay": (
        lambda: schedules.WarmupStableDecay(0.2, 1, 1, 2),
        [0, 0.2, 0.2, 0.1, 0].__getitem__,
    ),
    "OneCycle": (
        lambda: schedules.OneCycle(0.2, 4, 0.5, 2, 2),
        [0.1, 0.2, 0.125, 0.05, 0.05].__getitem__,
    ),
    "Cyclical": (lambda: schedules.Cyclical(0.1, 0.3, 2), [0.1, 0.2, 0.3, 0.2, 0.1].__getitem__),
}
