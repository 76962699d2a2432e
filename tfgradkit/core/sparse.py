"""Sparse gradients in shapes that XLA can compile: none depends on the data."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tfgradkit import _keras

VOID = -1  # The id of a padding row. Segment sums drop it.
_FEWEST_ROWS = 16


class Rows(NamedTuple):
    """Some rows of a table. Ids may repeat, or be `VOID`."""

    ids: tf.Tensor
    values: tf.Tensor

    @classmethod
    def of(cls, slices: tf.IndexedSlices) -> Rows:
        """Pads to a power of two, or XLA would compile afresh for every number of ids."""
        ids, values = tf.cast(slices.indices, tf.int32), tf.convert_to_tensor(slices.values)
        count = ids.shape[0]
        if count is not None:
            padding = max(_FEWEST_ROWS, 1 << (count - 1).bit_length()) - count
            if not padding:
                return cls(ids, values)
        elif _keras.inside_xla():
            return cls(ids, values)
        else:
            sizes = tf.constant([_FEWEST_ROWS << doublings for doublings in range(27)])
            count = tf.shape(ids)[0]
            padding = tf.reduce_min(tf.where(sizes >= count, sizes, sizes[-1])) - count
        return cls(
            tf.pad(ids, [[0, padding]], constant_values=VOID),
            tf.pad(values, [[0, padding]] + [[0, 0]] * (values.shape.rank - 1)),
        )

    def dense(self, length: int, dtype: tf.DType) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(tf.cast(self.values, dtype), self.ids, length)

    def touched(self, length: int) -> tf.Tensor:
        return (
            tf.math.unsorted_segment_sum(tf.ones_like(self.ids, tf.float32), self.ids, length) > 0
        )

    def summed(self) -> tuple[RowIndex, tf.Tensor]:
        """Each id once, with the sum of its rows, followed by rows of zeros."""
        count = tf.shape(self.ids)[0]
        ids, order = tf.math.top_k(self.ids, count)
        is_new = tf.concat([[False], tf.not_equal(ids[1:], ids[:-1])], 0)
        slots = tf.where(ids >= 0, tf.cumsum(tf.cast(is_new, tf.int32)), VOID)
        values = tf.math.unsorted_segment_sum(
            self.values, tf.scatter_nd(order[:, None], slots, [count]), count
        )
        unique = tf.math.unsorted_segment_max(ids, slots, count)
        real = unique >= 0
        return RowIndex(tf.maximum(unique, 0), real), values


class RowIndex(NamedTuple):
    """Distinct rows of a table. Entries that are not `real` are padding, and read row 0."""

    ids: tf.Tensor
    real: tf.Tensor

    def read(self, table: tf.Variable | tf.Tensor) -> tf.Tensor:
        return tf.gather(table, self.ids)

    def write(self, table: tf.Variable, values: tf.Tensor) -> None:
        table.scatter_update(self.slices(values, padding_id=table.shape[0]))

    def slices(self, values: tf.Tensor, padding_id: int) -> tf.IndexedSlices:
        """Without the padding; under XLA, which cannot drop it, with `padding_id` as its id.

        XLA's scatter ignores an id past the table's end.
        """
        if _keras.inside_xla():
            return tf.IndexedSlices(values, tf.where(self.real, self.ids, padding_id))
        return tf.IndexedSlices(*(tf.boolean_mask(x, self.real) for x in (values, self.ids)))

    def with_values(self, values: tf.Tensor) -> Rows:
        return Rows(tf.where(self.real, self.ids, VOID), values)
