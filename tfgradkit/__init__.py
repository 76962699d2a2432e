"""Right updates, a guard against NaNs, and a view of the gradient, for Keras."""

import importlib
from typing import TYPE_CHECKING

import keras

__version__ = "0.2.0"

from tfgradkit import schedules

if TYPE_CHECKING or keras.config.backend() == "tensorflow":
    from tfgradkit import datasets
if TYPE_CHECKING or keras.config.backend() in ("tensorflow", "jax"):
    from tfgradkit import clipping, optimizers
    from tfgradkit.optimizers import GradientMixin, WeightSpec
    from tfgradkit.stats import GradientStats, GradientStatsCallback
    from tfgradkit.training import (  # type: ignore[no-redef]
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Elsewhere the loaders import TensorFlow late, and the rest says what it needs."""
        if name not in __all__:
            raise AttributeError(f"module 'tfgradkit' has no attribute {name!r}")
        return importlib.import_module(
            f"tfgradkit.{'datasets' if name == 'datasets' else 'backends'}"
        )
