"""What surrounds the optimizer in a train step: the guard, exact pieces, and slices."""

from tfgradkit.training import fitting
from tfgradkit.training.lazy_dict import LazyDict
from tfgradkit.training.prepare import prepare
from tfgradkit.training.slicing import sliced
from tfgradkit.training.state import guard_state

fitting.install()

__all__ = ["LazyDict", "guard_state", "prepare", "sliced"]
