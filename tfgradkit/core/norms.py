"""Norms that neither overflow nor vanish: any float32's square fits in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tfgradkit.core import cpu


def squared_norm(values: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
    """The float64 sum of squares over `axes`; by default, over all but the first."""
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float64)), _inner(values, axes))


def squared_norms(stacks: Sequence[tf.Tensor], expected: tf.Tensor) -> tf.Tensor:
    """`squared_norm` of each stack, joined. Where `expected` is false, a stack holds zeros."""

    def exact() -> tf.Tensor:
        return tf.concat([squared_norm(stack) for stack in stacks], 0)

    # On a GPU a conditional waits for the host.
    if not cpu.is_the_device():
        return exact()
    # A CPU sums float32 in under half the time, and that nearly always stays in range.
    sums = [tf.reduce_sum(tf.square(stack), _inner(stack, None)) for stack in stacks]
    quick = tf.concat([tf.cast(each, tf.float64) for each in sums], 0)
    in_range = tf.math.is_finite(quick) & ((quick > 1e-24) | ~expected)
    return tf.cond(tf.reduce_all(in_range), lambda: quick, exact)


def p_norm(values: tf.Tensor, p: float) -> tf.Tensor:
    """The float64 p-norm over all axes but the first."""
    if p == 2:
        return tf.sqrt(squared_norm(values))
    axes = _inner(values, None)
    sizes = tf.abs(tf.cast(values, tf.float64))
    if p == 1:
        return tf.reduce_sum(sizes, axes)
    largest = tf.maximum(tf.reduce_max(sizes, axes, keepdims=True), 0)
    if p == math.inf:
        return tf.reshape(largest, [-1])
    # Higher powers would overflow even float64.
    powers = tf.reduce_sum(tf.math.divide_no_nan(sizes, largest) ** p, axes)
    return tf.reshape(largest, [-1]) * powers ** (1 / p)


def shrinkage(norm: tf.Tensor, limit: tf.Tensor | float) -> tf.Tensor:
    """min(1, limit / norm), and 1 where both are 0."""
    return tf.where(norm > limit, limit / norm, tf.ones_like(norm))


def times(values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`values` times a float64 factor, which may be too small for their own dtype."""
    first = tf.where(factor < 2.0**-100, tf.constant(2.0**-100, tf.float64), 1)
    return values * tf.cast(first, values.dtype) * tf.cast(factor / first, values.dtype)


def move_toward(mean: tf.Tensor, value: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """mean + share · (value − mean), without that difference, which can overflow."""
    return (mean - share * mean) + share * value


def _inner(values: tf.Tensor, axes: Sequence[int] | None) -> list[int]:
    return list(range(1, values.shape.rank) if axes is None else axes)
