"""Leslie Smith's cyclical schedules, with PyTorch's values."""

from keras import ops

from tfgradkit._types import Array
from tfgradkit.core import checks
from tfgradkit.core.config import register
from tfgradkit.schedules.base import Schedule, cosine_fall, progress


@register
class OneCycle(Schedule):
    """As PyTorch's `OneCycleLR` with cosine annealing, and its last value afterwards.

    It rises from `peak / start_divisor` to `peak` over `warmup_fraction` of `total_steps`, then
    falls to `peak / start_divisor / end_divisor`.

    Example:
        >>> schedule = gk.schedules.OneCycle(1.0, 10, start_divisor=4, end_divisor=2)
        >>> schedule([0, 2, 9]).numpy().tolist()
        [0.25, 1.0, 0.125]
    """

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup_fraction: float = 0.3,
        start_divisor: float = 25,
        end_divisor: float = 1e4,
    ) -> None:
        self.peak = checks.number("peak", peak, above=0)
        self.total_steps = checks.integer("total_steps", total_steps, at_least=2)
        self.warmup_fraction = checks.number(
            "warmup_fraction", warmup_fraction, at_least=0, below=1
        )
        self.start_divisor = checks.number("start_divisor", start_divisor, above=0)
        self.end_divisor = checks.number("end_divisor", end_divisor, above=0)

    def rate(self, step: Array) -> Array:
        start = self.peak / self.start_divisor
        end = start / self.end_divisor
        top = self.warmup_fraction * self.total_steps - 1
        rising = self.peak + (start - self.peak) * cosine_fall(progress(step, 0, top))
        fallen = progress(step, top, self.total_steps - 1 - top)
        return ops.where(step <= top, rising, end + (self.peak - end) * cosine_fall(fallen))

    def momentum(self, low: float = 0.85, high: float = 0.95) -> OneCycle:
        """The cycle for `momentum` or `beta_1`: `high` at both ends, and `low` at the rate's peak.

        Example:
            >>> gk.schedules.OneCycle(1.0, 10).momentum(0.5, 0.75)([0, 2, 9]).numpy().tolist()
            [0.75, 0.5, 0.75]
        """
        low = checks.number("low", low, above=0, below=1)
        high = checks.number("high", high, at_least=low, below=1)
        return OneCycle(low, self.total_steps, self.warmup_fraction, low / high, 1)


@register
class Cyclical(Schedule):
    """As PyTorch's `CyclicLR`: from `low` to `high` in `half_period` steps, back, and again.

    The height stays ("triangular"), halves each cycle ("triangular2"), or shrinks by `gamma` each
    step ("exp_range").

    Example:
        >>> gk.schedules.Cyclical(0.0, 1.0, 2, mode="triangular2")([1, 2, 4, 6]).numpy().tolist()
        [0.5, 1.0, 0.0, 0.5]
    """

    def __init__(
        self,
        low: float,
        high: float,
        half_period: int,
        mode: str = "triangular",
        gamma: float = 1.0,
    ) -> None:
        self.low = checks.number("low", low, at_least=0)
        self.high = checks.number("high", high, at_least=self.low)
        self.half_period = checks.integer("half_period", half_period, at_least=1)
        self.mode = checks.choice("mode", mode, ("triangular", "triangular2", "exp_range"))
        self.gamma = checks.number("gamma", gamma, above=0, at_most=1)

    def rate(self, step: Array) -> Array:
        cycle = ops.floor(step / (2 * self.half_period))
        height = 1 - ops.abs((step - cycle * 2 * self.half_period) / self.half_period - 1)
        if self.mode == "triangular2":
            height *= 0.5**cycle
        elif self.mode == "exp_range":
            height *= self.gamma**step
        return self.low + (self.high - self.low) * height
