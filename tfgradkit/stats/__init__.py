"""Statistics of the gradient, and a callback that reports them."""

from tfgradkit.stats.callback import GradientStatsCallback
from tfgradkit.stats.gradient_stats import GradientStats

__all__ = ["GradientStats", "GradientStatsCallback"]
