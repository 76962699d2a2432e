"""A prepared model's metrics: those of the whole batch, and only of batches that are finite."""

import math
from collections.abc import Callable

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend
from tfgradkit.bridge import slices
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.training.loss_terms import as_wide


class Tallies:
    """Made before a step's slices update the metrics, and completed by `record`."""

    def __init__(self, model: keras.Model) -> None:
        self._trackers = [_keras.loss_tracker(model), *_keras.output_loss_trackers(model)]
        self._of_outputs = Snapshot(x for each in self._trackers[1:] for x in each.variables)
        self._all = Snapshot(model.metrics_variables)

    def record(self, losses: Array, count: Array, first: Array) -> Array:
        """Takes each loss times `count`. Returns whether they are finite on every replica."""
        rows = as_wide(slices.length(first, allow_empty=True))
        totals = backend.sum_over_replicas(ops.concatenate([ops.stack([count, rows]), losses]))
        count, all_rows, *sums = ops.unstack(totals)
        finite = ops.all(ops.isfinite(totals))
        self._all.restore(~finite)
        self._of_outputs.restore()  # Keras has counted each slice's.

        # A count of NaN marks an epoch that has had bad batches only. Resetting clears it.
        (counter,) = backend.copies_here(self._trackers[0].count)
        seen = backend.read(counter)
        backend.assign(
            counter, ops.where((seen > 0) | finite, ops.where(seen > 0, seen, 0), math.nan)
        )
        for tracker, loss in zip(self._trackers, sums):
            # Keras weights an output's loss by the batch size only where a trace knows it.
            is_total = tracker is self._trackers[0]
            size = all_rows / backend.replica_count() if is_total else first.shape[0] or 1
            mean = ops.where(finite, ops.divide_no_nan(loss, count), 0)
            tracker.update_state(mean, sample_weight=as_wide(finite) * size)
        return finite


def results(model: keras.Model, of_keras: Callable[[], Nest]) -> Nest:
    """A mean over no batch reads 0 in Keras, which a checkpoint would take for the best so far."""
    if not model.compiled:
        return of_keras()
    unknown = ops.isnan(_keras.loss_tracker(model).count)

    def masked(value: Nest) -> Array:
        value = ops.convert_to_tensor(value)
        if not keras.backend.is_float_dtype(value.dtype):
            return value
        return ops.where(unknown, backend.exactly_as(math.nan, value.dtype), value)

    if backend.is_eager() and not unknown:
        return of_keras()
    return backend.nest.map_structure(masked, of_keras())
