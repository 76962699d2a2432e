"""A prepared model's metrics: those of the whole batch, and only of batches that are finite."""

from __future__ import annotations

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Nest
from tfgradkit.backends import backend


class Tallies:
    """Made before a step's slices update the metrics, and completed by `record`."""

    def __init__(self, model: keras.Model) -> None:
        self._trackers = [_keras.loss_tracker(model), *_keras.output_loss_trackers(model)]
        self._of_outputs = backend.Snapshot(
            x for each in self._trackers[1:] for x in each.variables
        )
        self._all = backend.Snapshot(model.metrics_variables)

    def record(self, losses: tf.Tensor, weight: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """Takes each loss times `weight`. Returns whether they are finite on every replica."""
        rows = tf.cast(backend.scan.length(first, allow_empty=True), tf.float64)
        totals = tf.concat([tf.stack([weight, rows]), losses], 0)
        if backend.replica_count() > 1:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", totals)
        weight, all_rows, *sums = tf.unstack(totals)
        finite = tf.reduce_all(tf.math.is_finite(totals))
        self._all.restore(~finite)
        self._of_outputs.restore()  # Keras has counted each slice's.

        # A count of NaN marks an epoch that has had bad batches only. Resetting clears it.
        (seen,) = backend.copies_here(self._trackers[0].count)
        seen.assign(tf.where(seen > 0, seen, tf.cast(tf.where(finite, 0.0, math.nan), seen.dtype)))
        for tracker, loss in zip(self._trackers, sums):
            # Keras weights an output's loss by the batch size only where a trace knows it.
            is_total = tracker is self._trackers[0]
            count = all_rows / backend.replica_count() if is_total else first.shape[0] or 1
            mean = tf.where(finite, tf.math.divide_no_nan(loss, weight), 0)
            tracker.update_state(mean, sample_weight=tf.cast(finite, tf.float64) * count)
        return finite


def results(model: keras.Model, of_keras: Callable[[], Nest]) -> Nest:
    """A mean over no batch reads 0 in Keras, which a checkpoint would take for the best so far."""
    if not model.compiled:
        return of_keras()
    unknown = tf.math.is_nan(_keras.loss_tracker(model).count)

    def masked(value: Nest) -> tf.Tensor:
        value = tf.convert_to_tensor(value)
        if not value.dtype.is_floating:
            return value
        return tf.where(unknown, tf.cast(math.nan, value.dtype), value)

    if backend.is_eager() and not unknown:
        return of_keras()
    return tf.nest.map_structure(masked, of_keras())
