"""Schedules that warm up, then decay."""

from collections.abc import Callable

from keras import ops

from tfgradkit._types import Array
from tfgradkit.core import checks
from tfgradkit.core.config import register
from tfgradkit.schedules.base import Schedule, cosine_fall, progress

_FALLS: dict[str, Callable[[Array], Array]] = {
    "cosine": cosine_fall,
    "linear": lambda fraction: 1 - fraction,
    "1-sqrt": lambda fraction: 1 - ops.sqrt(fraction),
}


def _inverse_sqrt(step: Array, warmup_steps: int) -> Array:
    fraction = step / warmup_steps
    return ops.minimum(fraction, 1 / ops.sqrt(ops.maximum(fraction, 1)))


@register
class Noam(Schedule):
    """factor · d_model^-0.5 · min(step^-0.5, step · warmup_steps^-1.5), and 0 at step 0.

    From Vaswani et al. 2017, "Attention Is All You Need".

    Example:
        >>> gk.schedules.Noam(d_model=4, warmup_steps=16)([0, 16, 64]).numpy().tolist()
        [0.0, 0.125, 0.0625]
    """

    def __init__(self, d_model: int, warmup_steps: int = 4000, factor: float = 1.0) -> None:
        self.d_model = checks.integer("d_model", d_model, at_least=1)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)
        self.factor = checks.number("factor", factor, above=0)

    def rate(self, step: Array) -> Array:
        peak = self.factor * (self.d_model * self.warmup_steps) ** -0.5
        return peak * _inverse_sqrt(step, self.warmup_steps)


@register
class InverseSqrt(Schedule):
    """peak · min(step / warmup_steps, √(warmup_steps / step)).

    Example:
        >>> gk.schedules.InverseSqrt(1.0, warmup_steps=4)([2, 4, 16]).numpy().tolist()
        [0.5, 1.0, 0.5]
    """

    def __init__(self, peak: float, warmup_steps: int) -> None:
        self.peak = checks.number("peak", peak, above=0)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)

    def rate(self, step: Array) -> Array:
        return self.peak * _inverse_sqrt(step, self.warmup_steps)


@register
class WarmupStableDecay(Schedule):
    """Up from 0 to `peak`, flat, then down to `end` by "cosine", "linear" or "1-sqrt".

    Example:
        >>> schedule = gk.schedules.WarmupStableDecay(1.0, 2, 4, 4, shape="linear")
        >>> schedule([1, 6, 8, 99]).numpy().tolist()
        [0.5, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        peak: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        end: float = 0.0,
        shape: str = "cosine",
    ) -> None:
        self.peak = checks.number("peak", peak, above=0)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)
        self.stable_steps = checks.integer("stable_steps", stable_steps, at_least=0)
        self.decay_steps = checks.integer("decay_steps", decay_steps, at_least=1)
        self.end = checks.number("end", end, at_least=0, at_most=self.peak)
        self.shape = checks.choice("shape", shape, _FALLS)

    def rate(self, step: Array) -> Array:
        decayed = progress(step, self.warmup_steps + self.stable_steps, self.decay_steps)
        level = self.end + (self.peak - self.end) * _FALLS[self.shape](decayed)
        return level * progress(step, 0, self.warmup_steps)
