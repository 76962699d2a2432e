"""Keras's optimizers with the pipeline of `GradientMixin`: `Adam`, `SGD` and all the others."""

from tfgradkit.optimizers import twins
from tfgradkit.optimizers.loss_scale import LossScaleOptimizer
from tfgradkit.optimizers.mixin import GradientMixin
from tfgradkit.optimizers.params import from_params
from tfgradkit.optimizers.specs import WeightSpec
from tfgradkit.optimizers.twins import *  # noqa: F403

__all__ = ["GradientMixin", "LossScaleOptimizer", "WeightSpec", "from_params"]
__all__ += twins.__all__
