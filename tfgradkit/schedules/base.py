"""What all schedules share: a float64 step, and a config read off the constructor."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule
from numpy.typing import ArrayLike

from tfgradkit._types import Array
from tfgradkit.core import checks
from tfgradkit.core.config import constructor_arguments

_STEP_DTYPE = "float32" if keras.config.backend() == "jax" else "float64"


class Schedule(LearningRateSchedule):
    """Base class of the schedules. Subclass it and write `rate`.

    Example:
        >>> class Harmonic(gk.schedules.Schedule):
        ...     def rate(self, step):
        ...         return 1 / (1 + step)
        >>> Harmonic()([0, 1, 3]).numpy().tolist()
        [1.0, 0.5, 0.25]
    """

    def rate(self, step: Array) -> Array:
        """The rate at each step. Both are float64, to count past 2²⁴; on JAX, float32."""
        raise NotImplementedError(f"{type(self).__name__} must define `rate(step)`.")

    def __call__(self, step: ArrayLike | Array) -> Array:
        """The rate at an integer or float step, or a vector of them, counted from 0."""
        if not checks.is_array(step):
            step = np.asarray(step, _STEP_DTYPE)
        rate = self.rate(ops.cast(ops.convert_to_tensor(step), _STEP_DTYPE))
        return ops.cast(rate, _STEP_DTYPE if keras.config.floatx() == "float64" else "float32")

    __call__.autograph_info__ = None  # type: ignore[attr-defined]  # TensorFlow converts none of it.

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, read from attributes of the same names."""
        arguments = constructor_arguments(self).items()
        return {name: keras.saving.serialize_keras_object(value) for name, value in arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Schedule:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def progress(step: Array, start: float, length: float) -> Array:
    """0 until `start`, then a line up to 1 after `length` steps."""
    if length <= 0:
        return ops.cast(step >= start, step.dtype)
    return ops.clip((step - start) / length, 0, 1)


def cosine_fall(fraction: Array) -> Array:
    """From 1 at fraction 0 to 0 at fraction 1."""
    return (1 + ops.cos(math.pi * fraction)) / 2
