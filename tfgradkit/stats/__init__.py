"""Statistics of the gradient, and a callback that reports them."""

from tfgradkit.stats.callback import GradientStatsCallback
from tfgradkit.stats.findings import Finding
from tfgradkit.stats.gradient_stats import GradientStats
from tfgradkit.stats.spikes import Spike

__all__ = ["Finding", "GradientStats", "GradientStatsCallback", "Spike"]
