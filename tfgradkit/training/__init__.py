"""Training on batches larger than memory."""

from tfgradkit.training.lazy_dict import LazyDict
from tfgradkit.training.prepare import prepare
from tfgradkit.training.slicing import sliced

__all__ = ["LazyDict", "prepare", "sliced"]
