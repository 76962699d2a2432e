"""Running a function over the slices of a batch, one alive at a time, and adding up its results."""

from collections.abc import Callable

import numpy as np
from keras import ops

from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend

nest = backend.nest

type Length = Array  # Or an int, where a trace knows it.
type Leaf = Array  # Or a number, an array of NumPy's, a sparse gradient or `None`.
Step = Callable[[Nest, Length], Nest]  # From a slice and its number of rows to results.


def length(data: Nest, *, allow_empty: bool = False) -> Length:
    """The rows that all of `data` has: an int, or a tensor if a trace does not know it."""
    leaves = [leaf for leaf in nest.flatten(data) if leaf is not None]
    shapes = list(map(backend.slices.shape_of, leaves))
    if not leaves or () in shapes:
        raise ValueError(
            "Each positional argument is cut along axis 0, so it must be an array, a tensor or a "
            f"nest of them. Received shapes {[str(s) for s in shapes]}. Pass others by keyword."
        )
    lengths = [shape[0] for shape in shapes]
    message = "The arguments must have the same number of rows, and at least one. Received lengths"
    known = set(lengths) - {None}
    if len(known) > 1 or (known == {0} and not allow_empty):
        raise ValueError(f"{message} {lengths}.")
    if None not in lengths:
        return lengths[0]
    return backend.slices.length_at_run_time(leaves, allow_empty, message)


def _map(function: Callable[[Leaf], Leaf], data: Nest) -> Nest:
    return nest.map_structure(lambda leaf: None if leaf is None else function(leaf), data)


def cut(data: Nest, start: Length, rows: Length, shards: int = 1) -> Nest:
    return _map(lambda leaf: backend.slices.cut(leaf, start, rows, shards), data)


def take(data: Nest, rows: np.ndarray) -> Nest:
    """Some rows of `data`, in that order."""
    return _map(lambda leaf: backend.slices.take(leaf, rows), data)


def scan(
    step: Step, data: Nest, rows: Length, size: Length, *, concat: bool = False, shards: int = 1
) -> Nest:
    """The sum, or concatenation, of `step`'s results on slices of `size` rows.

    A result is a nest of numbers, arrays, tensors, sparse gradients and `None`s.
    """
    if isinstance(rows, int) and isinstance(size, int) and rows <= size:
        return nest.map_structure(lambda x: _merge([x], concat), step(data, rows))
    structure: list[Nest] = []

    def results_of(start: Length, count: Length) -> list[Leaf]:
        results = step(cut(data, start, count, shards), count)
        structure[:] = structure or [nest.map_structure(lambda _: 0, results)]
        nest.assert_same_structure(structure[0], results)
        return nest.flatten(results)

    leaves = (_in_turn if backend.is_eager() else _in_a_loop)(results_of, rows, size, concat)
    return nest.pack_sequence_as(structure[0], leaves)


def _in_turn(results_of: Step, rows: int, size: int, concat: bool) -> list[Leaf]:
    gathered: list[list[Leaf]] = []
    for start in range(0, rows, size):
        leaves = results_of(start, min(size, rows - start))
        gathered = gathered or [[] for _ in leaves]
        for own, leaf in zip(gathered, leaves):
            own.append(leaf)
            if not concat and not backend.is_sparse(leaf):
                own[:] = [_merge(own, concat)]
    return [_merge(own, concat) for own in gathered]


def _in_a_loop(results_of: Step, rows: Length, size: Length, concat: bool) -> list[Leaf]:
    """The last slice, which may be short, runs first: its results give the loop its structure."""
    whole = (rows - 1) // size
    whole = whole if isinstance(whole, int) else ops.maximum(whole, 0)

    def last() -> list[Leaf]:
        leaves = results_of(whole * size, rows - whole * size)
        return [_merge([_as_tensor(leaf)], concat) for leaf in leaves]

    return backend.slices.loop(last, lambda index: results_of(index * size, size), whole, concat)


def _as_tensor(leaf: Leaf) -> Leaf:
    return leaf if leaf is None or ops.is_tensor(leaf) else ops.convert_to_tensor(leaf)


def _merge(leaves: list[Leaf], concat: bool) -> Leaf:
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return None
    sparse = list(map(backend.is_sparse, given))
    if concat:
        if () in map(backend.slices.shape_of, leaves) or any(sparse):
            raise ValueError(
                '`reduce="concat"` needs dense results with an axis 0. Received a scalar, a sparse '
                'gradient, or `None` for only some slices. Use "mean" or "sum".'
            )
        return (ops if ops.is_tensor(given[0]) else np).concatenate(given)
    if all(sparse):
        return backend.slices.join_sparse(given)
    dense = [backend.exactly_as(x, x.dtype) if backend.is_sparse(x) else x for x in given]
    return sum(dense[1:], dense[0])


def map_numbers(function: Callable[[Leaf], Leaf], results: Nest) -> Nest:
    """`function` on each result, or on a sparse one's values; `None` stays."""
    return _map(lambda leaf: backend.map_values(function, leaf), results)


def weighted(value: Leaf, weight: float | Array) -> Leaf:
    """`value` times `weight`, in at least float32, so that many can be added."""
    if ops.is_tensor(value) or not backend.is_eager():
        value = backend.as_tensor(value)
        keeps_dtype = value.dtype.name in ("float64", "complex64", "complex128")
        value = value if keeps_dtype else backend.exactly_as(value, "float32")
        return value * backend.exactly_as(weight, value.dtype)
    if getattr(value, "dtype", None) == np.float16:
        value = value.astype(np.float32)
    return value * weight
