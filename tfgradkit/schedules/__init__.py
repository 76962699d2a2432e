"""Learning-rate schedules, for `gk` and stock optimizers alike."""

from keras.optimizers.schedules import ExponentialDecay

from tfgradkit.schedules.base import Schedule
from tfgradkit.schedules.combine import Join, Warmup
from tfgradkit.schedules.cycles import Cyclical, OneCycle
from tfgradkit.schedules.decays import InverseSqrt, Noam, WarmupStableDecay
from tfgradkit.schedules.params import from_params

__all__ = [
    "Cyclical",
    "ExponentialDecay",
    "InverseSqrt",
    "Join",
    "Noam",
    "OneCycle",
    "Schedule",
    "Warmup",
    "WarmupStableDecay",
    "from_params",
]
