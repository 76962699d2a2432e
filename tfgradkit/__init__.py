"""Right updates, a guard against NaNs, and a view of the gradient, for TensorFlow and Keras."""

import keras

__version__ = "0.1.0"

if keras.config.backend() != "tensorflow":
    raise ImportError(
        f"tfgradkit needs Keras's TensorFlow backend. Received: {keras.config.backend()!r}. "
        "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
    )

from tfgradkit import clipping, datasets, optimizers, schedules
from tfgradkit.optimizers import GradientMixin, WeightSpec
from tfgradkit.stats import GradientStats, GradientStatsCallback
from tfgradkit.training import (
    LazyDict,
    example_norms,
    find_learning_rate,
    guard_state,
    prepare,
    sliced,
)

__all__ = [
    "GradientMixin",
    "GradientStats",
    "GradientStatsCallback",
    "LazyDict",
    "WeightSpec",
    "clipping",
    "datasets",
    "example_norms",
    "find_learning_rate",
    "guard_state",
    "optimizers",
    "prepare",
    "schedules",
    "sliced",
]
