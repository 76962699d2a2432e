"""`sliced`: a function of a batch, computed slice by slice."""

from collections.abc import Callable

import numpy as np
from keras import ops

from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend
from tfgradkit.bridge import slices
from tfgradkit.core import checks


def sliced(
    fn: Callable[..., Nest],
    *,
    slice_size: int | None = None,
    num_slices: int | None = None,
    reduce: str = "mean",
) -> Callable[..., Nest]:
    """Returns `fn`, run on slices of its positional arguments, with one slice alive at a time.

    Arrays, tensors and nests of them are cut along axis 0; keyword arguments are passed whole.
    `fn` may be a NumPy, TensorFlow or JAX function, and may return a nest of losses, gradients,
    sparse gradients and `None`s. Take the gradient inside it: a tape outside would keep every
    slice alive.

    Args:
        fn: The function of a batch.
        slice_size: The rows in each slice; the last may have fewer.
        num_slices: Instead, the most slices to make.
        reduce: "mean" weights each slice's results by its rows, "sum" adds them, and "concat" joins
            them along axis 0.

    Example:
        >>> float(gk.sliced(np.mean, slice_size=3)(np.array([1.0, 2.0, 3.0, 10.0])))
        4.0
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function. Received: {fn!r}")
    if (slice_size is None) == (num_slices is None):
        raise ValueError(
            "Give one of `slice_size` and `num_slices`. "
            f"Received: slice_size={slice_size!r}, num_slices={num_slices!r}"
        )
    by_size = slice_size is not None
    count = checks.integer(
        "slice_size" if by_size else "num_slices", slice_size if by_size else num_slices, at_least=1
    )
    checks.choice("reduce", reduce, ("mean", "sum", "concat"))

    @backend.unconverted
    def run(function: Callable[..., Nest], args: Nest, kwargs: dict[str, object]) -> Nest:
        rows = slices.length(args)
        size = count if by_size else (rows + count - 1) // count
        dtypes: dict[int, np.dtype] = {}

        def step(part: Nest, part_rows: int | Array) -> Nest:
            results = function(*part, **kwargs)
            if reduce != "concat":
                leaves = enumerate(backend.nest.flatten(results))
                dtypes.update({i: leaf.dtype for i, leaf in leaves if _is_16_bit(leaf)})
                share = part_rows / rows if reduce == "mean" else None
                results = slices.map_numbers(lambda x: _summand(x, share), results)
            return results

        if not backend.is_eager():
            args = backend.nest.map_structure(
                lambda x: ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x, args
            )
        total = slices.scan(step, args, rows, size, concat=reduce == "concat")
        leaves = backend.nest.flatten(total)
        for index, dtype in dtypes.items():
            leaves[index] = (
                ops.cast(leaves[index], dtype)
                if ops.is_tensor(leaves[index])
                else leaves[index].astype(dtype)
            )
        return backend.nest.pack_sequence_as(total, leaves)

    def wrapper(*args: Nest, **kwargs: object) -> Nest:
        return run(backend.with_callers_autograph(fn), args, kwargs)

    return wrapper


def _is_16_bit(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "name", "") in ("float16", "bfloat16")


def _summand(value: Array, share: float | Array | None) -> Array:
    if share is not None:
        return slices.weighted(value, share)
    if getattr(getattr(value, "dtype", None), "name", "") == "bool":
        return (
            ops.cast(value, backend.held_dtype("int64"))
            if ops.is_tensor(value)
            else value.astype(np.int64)
        )
    return slices.weighted(value, 1.0) if _is_16_bit(value) else value
