"""Running a function over the slices of a batch, one alive at a time, and adding up its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfgradkit._types import Nest
from tfgradkit.backends.tensorflow import graphs

Length: TypeAlias = tf.Tensor  # Or an int, where a trace knows it.
Leaf: TypeAlias = tf.Tensor  # Or a number, an array, `tf.IndexedSlices` or `None`.
Step = Callable[[Nest, Length], Nest]  # From a slice and its number of rows to results.


def length(data: Nest, *, allow_empty: bool = False) -> Length:
    """The rows that all of `data` has: an int, or a tensor if a trace does not know it."""
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    shapes = [tf.TensorShape(getattr(leaf, "shape", ())) for leaf in leaves]
    if not leaves or any(shape.rank == 0 for shape in shapes):
        raise ValueError(
            "Each positional argument is cut along axis 0, so it must be an array, a tensor or a "
            f"nest of them. Received shapes {[str(s) for s in shapes]}. Pass others by keyword."
        )
    lengths = [_rows(leaf) if shape[0] is None else shape[0] for leaf, shape in zip(leaves, shapes)]
    message = "The arguments must have the same number of rows, and at least one. Received lengths"
    known = {rows for rows in lengths if isinstance(rows, int)}
    if len(known) > 1 or (known == {0} and not allow_empty):
        raise ValueError(f"{message} {[x if isinstance(x, int) else None for x in lengths]}.")
    if all(isinstance(rows, int) for rows in lengths) or (allow_empty and len(lengths) == 1):
        return lengths[0]
    stacked = tf.stack(lengths)
    fits = tf.reduce_all(stacked == stacked[0]) & (allow_empty | (stacked[0] > 0))
    if graphs.inside_xla():  # It drops assertions, and must know the length as it compiles.
        return lengths[0]

    def fail() -> tf.Tensor:
        with tf.control_dependencies([tf.debugging.Assert(False, [message, stacked], 32)]):
            return tf.identity(stacked[0])

    return tf.cond(fits, lambda: stacked[0], fail)  # The message stays off a GPU's normal path.


def _rows(leaf: Leaf) -> tf.Tensor:
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def cut(data: Nest, start: Length, rows: Length) -> Nest:
    def cut_leaf(leaf: Leaf) -> Leaf:
        if isinstance(leaf, tf.SparseTensor):
            rest = leaf.dense_shape[1:]
            begin, size = (tf.cast([x], tf.int64) for x in (start, rows))
            part = tf.sparse.slice(
                leaf, tf.concat([begin, 0 * rest], 0), tf.concat([size, rest], 0)
            )
            part.set_shape([None, *leaf.shape[1:]])
            return part
        if leaf is None or isinstance(start, int):
            return leaf if leaf is None else leaf[start : start + rows]
        # XLA must know the size of what is cut, though not where it starts.
        return tf.gather(leaf, start + tf.range(rows))

    return tf.nest.map_structure(cut_leaf, data)


def take(data: Nest, rows: np.ndarray) -> Nest:
    """Some rows of `data`, in that order."""

    def gather(leaf: Leaf) -> Leaf:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.concat(0, [cut(leaf, int(row), 1) for row in rows])
        return None if leaf is None else tf.gather(leaf, rows)

    return tf.nest.map_structure(gather, data)


def scan(step: Step, data: Nest, rows: Length, size: Length, *, concat: bool = False) -> Nest:
    """The sum, or concatenation, of `step`'s results on slices of `size` rows.

    A result is a nest of numbers, arrays, tensors, `tf.IndexedSlices` and `None`s.
    """
    if isinstance(rows, int) and isinstance(size, int) and rows <= size:
        results = step(data, rows)
        return tf.nest.map_structure(lambda x: _merge([x], concat), results)
    if not tf.executing_eagerly():
        return _scan_in_graph(step, data, rows, size, concat)
    gathered: list[list[Leaf]] = []
    for start in range(0, rows, size):
        count = min(size, rows - start)
        results = step(cut(data, start, count), count)
        leaves = tf.nest.flatten(results)
        if not start:
            structure, gathered = tf.nest.map_structure(lambda _: 0, results), [[] for _ in leaves]
        tf.nest.assert_same_structure(structure, results)
        for own, leaf in zip(gathered, leaves):
            own.append(leaf)
            if not concat and not isinstance(leaf, tf.IndexedSlices):
                own[:] = [_merge(own, concat)]
    return tf.nest.pack_sequence_as(structure, [_merge(own, concat) for own in gathered])


def _merge(leaves: list[Leaf], concat: bool) -> Leaf:
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return None
    if concat:
        shapes = [tf.TensorShape(getattr(leaf, "shape", ())) for leaf in leaves]
        if any(s.rank == 0 for s in shapes) or any(isinstance(x, tf.IndexedSlices) for x in given):
            raise ValueError(
                '`reduce="concat"` needs dense results with an axis 0. Received a scalar, a sparse '
                'gradient, or `None` for only some slices. Use "mean" or "sum".'
            )
        return tf.concat(given, 0) if tf.is_tensor(given[0]) else np.concatenate(given)
    if all(isinstance(leaf, tf.IndexedSlices) for leaf in given):
        values, indices = (
            tf.concat([getattr(x, k) for x in given], 0) for k in ("values", "indices")
        )
        return tf.IndexedSlices(values, indices, given[0].dense_shape)
    dense = [tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x for x in given]
    return sum(dense[1:], dense[0])


def _scan_in_graph(step: Step, data: Nest, rows: Length, size: Length, concat: bool) -> Nest:
    """The last slice, which may be short, runs first: its results give the loop its structure."""
    whole = (rows - 1) // size
    whole = whole if isinstance(whole, int) else tf.maximum(whole, 0)
    results = step(cut(data, whole * size, rows - whole * size), rows - whole * size)
    last = [
        None if x is None else x if tf.is_tensor(x) else tf.convert_to_tensor(x)
        for x in tf.nest.flatten(results)
    ]
    last = [_merge([leaf], concat) for leaf in last]

    def split(leaves: list[Leaf]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Into the tensors to add and those to collect."""
        added: list[tf.Tensor] = []
        collected: list[tf.Tensor] = []
        for leaf, like in zip(leaves, last):
            if isinstance(like, tf.IndexedSlices):
                collected += [leaf.values, leaf.indices]
            elif like is not None:
                (collected if concat else added).append(tf.convert_to_tensor(leaf))
        return added, collected

    def body(
        index: tf.Tensor, sums: list[tf.Tensor], arrays: list[tf.TensorArray]
    ) -> tuple[Nest, ...]:
        results = step(cut(data, index * size, size), size)
        added, collected = split(tf.nest.flatten(results))
        sums = [tf.ensure_shape(total + x, total.shape) for total, x in zip(sums, added)]
        return index + 1, sums, [array.write(index, x) for array, x in zip(arrays, collected)]

    sums, tails = split(last)
    arrays = [
        tf.TensorArray(x.dtype, whole, infer_shape=False, element_shape=[None, *x.shape[1:]])
        for x in tails
    ]
    with tf.control_dependencies([*sums, *tails]):
        first = tf.identity(0)
    _, sums, arrays = tf.while_loop(
        lambda index, *_: index < whole, body, (first, sums, arrays), parallel_iterations=1
    )
    totals, heads = iter(sums), (array.concat() for array in arrays)

    def join(tail: Leaf) -> Leaf:
        if isinstance(tail, tf.IndexedSlices):
            return _merge(
                [tf.IndexedSlices(next(heads), next(heads), tail.dense_shape), tail], False
            )
        return (
            None if tail is None else _merge([next(heads), tail], True) if concat else next(totals)
        )

    return tf.nest.pack_sequence_as(results, [join(tail) for tail in last])


def map_numbers(function: Callable[[Leaf], Leaf], results: Nest) -> Nest:
    """`function` on each result, or on a sparse one's values; `None` stays."""

    def apply(leaf: Leaf) -> Leaf:
        if isinstance(leaf, tf.IndexedSlices):
            return tf.IndexedSlices(function(leaf.values), leaf.indices, leaf.dense_shape)
        return None if leaf is None else function(leaf)

    return tf.nest.map_structure(apply, results)


def weighted(value: Leaf, weight: float | tf.Tensor) -> Leaf:
    """`value` times `weight`, in at least float32, so that many can be added."""
    if tf.is_tensor(value) or not tf.executing_eagerly():
        value = tf.convert_to_tensor(value)
        keeps_dtype = value.dtype == tf.float64 or value.dtype.is_complex
        value = value if keeps_dtype else tf.cast(value, tf.float32)
        return value * tf.cast(tf.convert_to_tensor(weight, dtype_hint=tf.float64), value.dtype)
    if getattr(value, "dtype", None) == np.float16:
        value = value.astype(np.float32)
    return value * weight
