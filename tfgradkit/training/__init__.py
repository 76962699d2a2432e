"""What surrounds the optimizer in a train step: the guard, exact pieces, and slices."""

from tfgradkit.training import fitting
from tfgradkit.training.lazy_dict import LazyDict
from tfgradkit.training.per_example import example_norms
from tfgradkit.training.prepare import prepare
from tfgradkit.training.rate_finder import find_learning_rate
from tfgradkit.training.slicing import sliced
from tfgradkit.training.state import guard_state

fitting.install()

__all__ = ["LazyDict", "example_norms", "find_learning_rate", "guard_state", "prepare", "sliced"]
