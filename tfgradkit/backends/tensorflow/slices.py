"""Cutting a batch, and the loop over its slices."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgradkit._types import Nest
from tfgradkit.backends.tensorflow import graphs

type Length = tf.Tensor  # Or an int, where a trace knows it.
type Leaf = tf.Tensor  # Or a number, an array, `tf.IndexedSlices` or `None`.


def shape_of(leaf: Leaf) -> tuple[int | None, ...]:
    shape = tf.TensorShape(getattr(leaf, "shape", ()))
    return (None,) if shape.rank is None else tuple(shape)


def batch_shards() -> int:
    """The parts of one replica's batch that are on different devices."""
    return 1


def length_at_run_time(leaves: list[Leaf], allow_empty: bool, message: str) -> Length:
    lengths = [_rows(leaf) if (rows := shape_of(leaf)[0]) is None else rows for leaf in leaves]
    # XLA drops assertions, and must know the length as it compiles.
    if graphs.inside_xla() or (allow_empty and len(lengths) == 1):
        return lengths[0]
    stacked = tf.stack(lengths)
    fits = tf.reduce_all(stacked == stacked[0]) & (allow_empty | (stacked[0] > 0))

    def fail() -> tf.Tensor:
        with tf.control_dependencies([tf.debugging.Assert(False, [message, stacked], 32)]):
            return tf.identity(stacked[0])

    return tf.cond(fits, lambda: stacked[0], fail)  # The message stays off a GPU's normal path.


def _rows(leaf: Leaf) -> tf.Tensor:
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def cut(leaf: Leaf, start: Length, rows: Length, shards: int = 1) -> Leaf:
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.dense_shape[1:]
        begin, size = (tf.cast([x], tf.int64) for x in (start, rows))
        part = tf.sparse.slice(leaf, tf.concat([begin, 0 * rest], 0), tf.concat([size, rest], 0))
        part.set_shape([None, *leaf.shape[1:]])
        return part
    if isinstance(start, int):
        return leaf[start : start + rows]
    return tf.gather(leaf, start + tf.range(rows))  # XLA must know the size, though not the start.


def take(leaf: Leaf, rows: np.ndarray) -> Leaf:
    if isinstance(leaf, tf.SparseTensor):
        return tf.sparse.concat(0, [cut(leaf, int(row), 1) for row in rows])
    return tf.gather(leaf, rows)


def join_sparse(grads: list[tf.IndexedSlices]) -> tf.IndexedSlices:
    values, indices = (tf.concat([getattr(x, k) for x in grads], 0) for k in ("values", "indices"))
    return tf.IndexedSlices(values, indices, grads[0].dense_shape)


def loop(
    last: Callable[[], list[Leaf]],
    other: Callable[[Length], list[Leaf]],
    count: Length,
    concat: bool,
) -> list[Leaf]:
    """Adds up or joins the results of `other(0)` to `other(count - 1)` and `last()`."""
    likes = last()

    def split(leaves: list[Leaf]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Into the tensors to add and those to collect."""
        added: list[tf.Tensor] = []
        collected: list[tf.Tensor] = []
        for leaf, like in zip(leaves, likes):
            if isinstance(like, tf.IndexedSlices):
                collected += [leaf.values, leaf.indices]
            elif like is not None:
                (collected if concat else added).append(tf.convert_to_tensor(leaf))
        return added, collected

    def body(
        index: tf.Tensor, sums: list[tf.Tensor], arrays: list[tf.TensorArray]
    ) -> tuple[Nest, ...]:
        added, collected = split(other(index))
        sums = [tf.ensure_shape(total + x, total.shape) for total, x in zip(sums, added)]
        return index + 1, sums, [array.write(index, x) for array, x in zip(arrays, collected)]

    sums, tails = split(likes)
    arrays = [
        tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=[None, *x.shape[1:]])
        for x in tails
    ]
    with tf.control_dependencies([*sums, *tails]):
        first = tf.identity(0)
    _, sums, arrays = tf.while_loop(
        lambda index, *_: index < count, body, (first, sums, arrays), parallel_iterations=1
    )
    totals, heads = iter(sums), (array.concat() for array in arrays)

    def join(tail: Leaf) -> Leaf:
        if isinstance(tail, tf.IndexedSlices):
            return join_sparse([tf.IndexedSlices(next(heads), next(heads), tail.dense_shape), tail])
        return (
            None if tail is None else tf.concat([next(heads), tail], 0) if concat else next(totals)
        )

    return list(map(join, likes))
