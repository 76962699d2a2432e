"""Tensors and their dtypes."""

import numpy as np
import tensorflow as tf

from tfgradkit.backends.tensorflow.graphs import inside_xla

as_complex = tf.complex


def held_dtype(dtype: str) -> str:
    """What the framework makes of `dtype`."""
    return dtype


def exactly_as(value: float | tf.Tensor, dtype: tf.DType | str) -> tf.Tensor:
    """`tf.cast` alone would take a Python float through float32."""
    if not isinstance(value, tf.Tensor):
        value = tf.convert_to_tensor(value, dtype_hint=dtype)
    return tf.cast(value, dtype)


def copied(values: tf.Tensor) -> tf.Tensor:
    """`values`, to be kept beyond the next step. A tensor never changes."""
    return values


def to_numpy(values: tf.Tensor) -> np.ndarray:
    return values.numpy()


def same_bits(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """For 16-bit floats. XLA may drop a cast there and back, but not before a bitcast."""
    if inside_xla():
        first, second = (tf.bitcast(x, tf.int16) for x in (first, second))
    return first == second


def as_real(values: tf.Tensor) -> tf.Tensor:
    if not values.dtype.is_complex:
        return values
    return tf.stack([tf.math.real(values), tf.math.imag(values)], -1)
