"""What follows the update rule: constraints, and the moving average of the weights."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfgradkit.core.gradient import Gradient
from tfgradkit.core.layout import Block
from tfgradkit.optimizers.storage import OpenBank

Values = dict[Block, tf.Tensor]


def constrain(values: Values, gradient: Gradient, applied: tf.Tensor) -> Values:
    """Applies each weight's constraint, if the weight was updated."""
    constrained = dict(values)
    for block, value in values.items():
        constraints = [gradient.layout.weights[p].variable.constraint for p in block.positions]
        if any(constraint is not None for constraint in constraints):
            members = zip(constraints, tf.unstack(block.from_held(value)))
            new = block.hold([x if f is None else tf.cast(f(x), x.dtype) for f, x in members])
            constrained[block] = tf.where(applied & block.each(gradient.present), new, value)
    return constrained


def average(
    optimizer: keras.optimizers.Optimizer,
    values: Values,
    averages: OpenBank,
    applied: tf.Tensor,
    step: tf.Tensor,
) -> Values:
    """Moves the averages toward `values`, and returns the weights: on some steps, the averages."""
    weights = dict(values)
    for block, value in values.items():
        old = averages.read(block)
        moved = optimizer.ema_momentum * old + (1 - optimizer.ema_momentum) * value
        new = tf.where(applied, tf.where(step == 0, value, moved), old)
        averages.write(block, new)
        if period := optimizer.ema_overwrite_frequency:
            weights[block] = tf.where(applied & ((step + 1) % period == 0), new, value)
    return weights
