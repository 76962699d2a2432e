"""Variables marked `overwrite_with_gradient` (float8 scales), which bypass the pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfgradkit.core.cells import copies, local
from tfgradkit.core.packing import Entry
from tfgradkit.core.weights import Weight
from tfgradkit.optimizers.replicas import Replicas
from tfgradkit.optimizers.storage import Allocator

NOTHING = -float("inf")


def positions_of(weights: Sequence[Weight]) -> list[int]:
    return [
        i for i, w in enumerate(weights) if getattr(w.variable, "overwrite_with_gradient", False)
    ]


class Overwrites:
    """Each becomes the largest of its "gradients" over replicas and window, as from one batch."""

    def __init__(self, weights: Sequence[Weight], allocate: Allocator) -> None:
        self._weights = weights
        self.largest = {
            i: allocate(f"largest_{i}", weights[i].dtype, weights[i].shape, NOTHING)
            for i in positions_of(weights)
        }

    def add(self, replicas: Replicas, entries: Sequence[Sequence[Entry]]) -> None:
        for position, largest in self.largest.items():
            given = [own[position] for own in entries]
            if all(grad is not None for grad in given):
                stacked = replicas.concat([tf.cast(grad, largest.dtype)[None] for grad in given])
                value = tf.maximum(tf.reduce_max(stacked, 0), local(largest, 0))
                for copy in copies(largest):
                    copy.assign(value)

    def apply(self, replica: int) -> None:
        for position, largest in self.largest.items():
            held, variable = (
                local(largest, replica),
                local(self._weights[position].variable, replica),
            )
            variable.assign(tf.where(tf.reduce_all(tf.math.is_finite(held)), held, variable))
            held.assign(tf.fill(held.shape, tf.constant(NOTHING, held.dtype)))
