"""What one replica brings to one call of the optimizer, and the checks on it."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import checks
from tfgradkit.core.cells import local
from tfgradkit.core.layout import Layout
from tfgradkit.core.packing import Entry
from tfgradkit.optimizers.replicas import Replicas
from tfgradkit.optimizers.storage import Allocator

_WEIGHT_FORGOTTEN = (
    "This optimizer has been given pieces with `weight`, and now got one without, which would "
    "change the run. Pass `weight=` every time, or call `gk.prepare(model)` again after loading."
)


class Call(NamedTuple):
    entries: list[Entry]
    weight: tf.Tensor | None
    loss_scale: tf.Tensor | None


def checked_weight(weight: Any) -> tf.Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, numbers.Real):
        weight = np.float64(checks.number("weight", weight, at_least=0))
    weight = tf.cast(tf.convert_to_tensor(weight), tf.float64)
    if not weight.shape.is_compatible_with(()):
        raise ValueError(
            "`weight` must be one number: the piece's count of examples or tokens. Received a "
            f"tensor of shape {weight.shape}. Pass its sum."
        )
    return weight


def check_missing(layout: Layout, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    """As Keras does, warns of `None` gradients, and refuses a call that has nothing else."""
    missing = [
        layout.weights[layout.position(v)].label for g, v in zip(grads, variables) if g is None
    ]
    if len(missing) == len(grads):
        raise ValueError("No gradients provided for any variable. Does the loss depend on them?")
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {checks.listed(missing)}, so they are left "
            "alone. Does the loss depend on them?",
            stacklevel=2,
        )


class Weighting:
    """Turns either convention, Keras's or `weight=`, into a mean gradient and its weight."""

    def __init__(self, replicas: Replicas, allocate: Allocator) -> None:
        self._replicas = replicas
        self.given = allocate("weights_given", tf.bool)
        self.was_given = False

    def remember(self, given: bool) -> None:
        self.was_given = given
        self._replicas.create(lambda: self.given.assign(given))

    def check(self, weight: tf.Tensor | None) -> None:
        """For an optimizer that combines pieces: once given a weight, it needs one always."""
        if weight is None and self.was_given:
            raise ValueError(_WEIGHT_FORGOTTEN)
        if weight is not None and not self.was_given:
            self.remember(True)

    def __call__(
        self, call: Call, replica: int, combines: bool
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The piece's weight, and the factor that turns its values into its mean gradient."""
        factor = None if call.loss_scale is None else 1 / call.loss_scale
        if call.weight is not None:
            return tf.where(call.weight >= 0, call.weight, np.nan), factor
        count = self._replicas.count
        weight = tf.constant(1 / count, tf.float64)
        if count > 1:  # Keras's losses have divided by the count.
            factor = tf.constant(count, tf.float64) * (1 if factor is None else factor)
        if combines:
            # A step traced before weighted state was loaded finds out only now. XLA drops the
            # assertion, so there the update is skipped and reported instead.
            forgotten = local(self.given, replica).value()
            if _keras.inside_xla():
                return tf.where(~forgotten, weight, np.nan), factor
            return checks.after_asserting(~forgotten, weight, _WEIGHT_FORGOTTEN), factor
        return weight, factor
