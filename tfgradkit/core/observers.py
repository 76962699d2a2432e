"""The contract between whatever holds a gradient and whatever watches it."""

from __future__ import annotations

import dataclasses
from typing import Protocol

import tensorflow as tf

from tfgradkit.core.gradient import Gradient
from tfgradkit.core.layout import Layout


@dataclasses.dataclass(frozen=True)
class Update:
    """One update, applied or not. All but `gradient` and `faults` are scalars."""

    gradient: Gradient  # Whole, unscaled, and not yet clipped.
    applied: tf.Tensor
    skipped: tf.Tensor  # Both are false for a window of weight 0.
    faults: tf.Tensor  # Per weight: whether it caused the skip.
    step: tf.Tensor  # The updates applied before this one.
    learning_rate: tf.Tensor
    clipped: tf.Tensor | bool = False
    pieces: PieceSpread | None = None


@dataclasses.dataclass(frozen=True)
class PieceSpread:
    """Of an update's weighted pieces: their number, Σw, and Σw‖g‖². The number is 0 if unknown."""

    count: tf.Tensor
    weight: tf.Tensor
    weighted_squares: tf.Tensor

    @classmethod
    def of(cls, sums: tf.Tensor, total: tf.Tensor) -> PieceSpread:
        """Unknown unless `sums` cover the `total` weight, as after a resume in mid-window."""
        count, weight, squares = tf.unstack(sums)
        return cls(tf.where(tf.abs(weight - total) <= 1e-9 * total, count, 0), weight, squares)


class Observer(Protocol):
    """Watches each update, on the first replica, inside its XLA function."""

    wants_pieces: bool  # Measuring each piece costs a pass over it.

    def bind(self, layout: Layout) -> None:
        """Creates its variables, if it has none for `layout`. Runs eagerly, on their device."""

    def observe(self, update: Update) -> None: ...
