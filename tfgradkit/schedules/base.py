"""What all schedules share: a float64 step, and a config read off the constructor."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule
from numpy.typing import ArrayLike

from tfgradkit.core.config import constructor_arguments


class Schedule(LearningRateSchedule):
    """Base class of the schedules. Subclass it and write `rate`.

    Example:
        >>> class Harmonic(gk.schedules.Schedule):
        ...     def rate(self, step):
        ...         return 1 / (1 + step)
        >>> Harmonic()([0, 1, 3]).numpy().tolist()
        [1.0, 0.5, 0.25]
    """

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        """The rate at each step. Both are float64, because float32 cannot count past 2²⁴."""
        raise NotImplementedError(f"{type(self).__name__} must define `rate(step)`.")

    @tf.autograph.experimental.do_not_convert
    def __call__(self, step: ArrayLike | tf.Tensor) -> tf.Tensor:
        """The rate at an integer or float step, or a vector of them, counted from 0."""
        if not tf.is_tensor(step):
            step = np.asarray(step, np.float64)
        dtype = tf.float64 if keras.config.floatx() == "float64" else tf.float32
        return tf.cast(self.rate(tf.cast(tf.convert_to_tensor(step), tf.float64)), dtype)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, read from attributes of the same names."""
        arguments = constructor_arguments(self).items()
        return {name: keras.saving.serialize_keras_object(value) for name, value in arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Schedule:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def progress(step: tf.Tensor, start: float, length: float) -> tf.Tensor:
    """0 until `start`, then a line up to 1 after `length` steps."""
    if length <= 0:
        return tf.cast(step >= start, tf.float64)
    return tf.clip_by_value((step - start) / length, 0, 1)


def cosine_fall(fraction: tf.Tensor) -> tf.Tensor:
    """From 1 at fraction 0 to 0 at fraction 1."""
    return (1 + tf.cos(math.pi * fraction)) / 2
