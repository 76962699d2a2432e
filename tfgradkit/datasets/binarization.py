"""Sampling pixels that are 1 with the probability of their grey level."""

import numbers
from typing import Any

import numpy as np
import tensorflow as tf


@tf.autograph.experimental.do_not_convert
def binarize(x: Any, seed: Any = None) -> tf.Tensor:
    """Each entry becomes 1 with probability `x`, else 0. It works inside `tf.function`.

    Args:
        x: Floats from 0 to 1, whose dtype the result has; or `uint8` from 0 to 255, for float32.
        seed: An integer, or a pair as for `tf.random.stateless_uniform`: the same seed gives the
            same sample. Without it, each call draws afresh from TensorFlow's generator.

    Example:
        >>> gk.datasets.binarize([0.0, 1.0]).numpy().tolist()
        [0.0, 1.0]
    """
    x = tf.convert_to_tensor(x, dtype_hint=tf.float32 if isinstance(x, (list, tuple)) else None)
    if seed is None:
        seed = tf.random.uniform([2], maxval=tf.int64.max, dtype=tf.int64)
    seed = tf.cast(np.int64(int(seed)) if isinstance(seed, numbers.Integral) else seed, tf.int64)
    if seed.shape.rank == 0:
        seed = tf.stack([seed, 0])
    if x.dtype == tf.uint8:
        return tf.cast(sample_bytes(x, seed), tf.float32)
    if not x.dtype.is_floating:
        raise ValueError(
            f"`x` must be floats from 0 to 1, or uint8 from 0 to 255. Received: {x.dtype.name}."
        )
    if tf.executing_eagerly() and not tf.reduce_all((x >= 0) & (x <= 1)):
        raise ValueError(
            f"`x` must be from 0 to 1. Received values from {float(tf.reduce_min(x))} to "
            f"{float(tf.reduce_max(x))}. Divide grey levels by 255."
        )
    return tf.cast(tf.random.stateless_uniform(tf.shape(x), seed) < tf.cast(x, tf.float32), x.dtype)


def sample_bytes(pixels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Drawing is most of the cost, and 16 random bits a pixel are half of what a float takes."""
    count = tf.size(pixels)
    words = tf.random.stateless_uniform([(count + 1) // 2], seed, None, None, tf.uint32)
    draws = tf.reshape(tf.reshape(tf.bitcast(words, tf.uint16), [-1])[:count], tf.shape(pixels))
    # 255 · 257 is 65,535, so without the largest draw white is always 1.
    return tf.minimum(draws, 65_534) < tf.cast(pixels, tf.uint16) * 257
