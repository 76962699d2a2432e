"""The update-to-weight ratio, from weights sampled before and after a step now and then."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfgradkit.backends import backend
from tfgradkit.core.weights import Weight
from tfgradkit.engine.plan import Plan
from tfgradkit.stats.history import Layers, ratio

# Measuring whole weights inside the step would copy them all, on every step.
_MOST_ENTRIES = 4096


class Movement:
    def __init__(self, plan: Plan, counter: tf.Variable) -> None:
        self._weights, self._counter = plan.weights, counter
        sizes = np.array([weight.size for weight in self._weights], int)
        counts = np.minimum(sizes, _MOST_ENTRIES)
        self._owners = np.repeat(np.arange(len(sizes)), counts)
        self._stands_for = sizes / np.maximum(counts, 1)
        self.sample = tf.function(self._sample, autograph=False)

    def _sample(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.concat([_entries(weight) for weight in self._weights], 0), self._counter.value()

    def ratios(self, layers: Layers, before: tuple, after: tuple) -> np.ndarray | None:
        """Each layer's ‖change‖ / ‖weights‖ per update; `None` if there was no update between."""
        old, new = (values.numpy().astype(np.float64) for values, _ in (before, after))
        updates = int(after[1]) - int(before[1])
        if updates <= 0 or not np.isfinite(old).all() or not np.isfinite(new).all():
            return None

        def norms(entries: np.ndarray) -> np.ndarray:
            squares = np.bincount(self._owners, entries**2, len(self._weights))
            return np.sqrt(layers.sum(squares * self._stands_for))

        return ratio(norms(new - old), norms(old), np.nan) / updates


def _entries(weight: Weight) -> tf.Tensor:
    entries = tf.reshape(backend.first_copy(weight.variable), [-1])
    if weight.size > _MOST_ENTRIES:
        chosen = np.random.default_rng(0).choice(weight.size, _MOST_ENTRIES, replace=False)
        entries = tf.gather(entries, np.sort(chosen))
    return tf.cast(entries, tf.float32)
