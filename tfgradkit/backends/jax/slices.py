"""Cutting a batch, and the loop over its slices."""

from collections.abc import Callable

import jax
import keras
import numpy as np
from jax import numpy as jnp

from tfgradkit._types import Array, Nest
from tfgradkit.backends.jax.scopes import Scope, put


def shape_of(leaf: object) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


def batch_shards() -> int:
    """The number of parts into which `fit` splits a batch."""
    if (distribution := keras.distribution.distribution()) is None:
        return 1
    mesh = distribution.device_mesh
    return mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]


def cut(leaf: Array, start: int | Array, rows: int, shards: int) -> Array:
    """With several `shards`, some rows of each, so that every device has work."""
    if shards == 1 and isinstance(start, int):
        return leaf[start : start + rows]
    parts = leaf.reshape(shards, -1, *leaf.shape[1:])
    own = jax.lax.dynamic_slice_in_dim(parts, start // shards, rows // shards, 1)
    return own.reshape(rows, *leaf.shape[1:])


def take(leaf: Array, rows: np.ndarray) -> Array:
    return jnp.take(leaf, rows, 0)


def loop(
    last: Callable[[], list[Array | None]],
    other: Callable[[Array], list[Array | None]],
    count: int,
    concat: bool,
) -> list[Array | None]:
    """Adds up or joins the results of `other(0)` to `other(count - 1)` and `last()`."""
    with Scope() as first:  # It shows which variables a slice assigns.
        tails = last()
    written = list(first.written.values())

    def body(carried: Nest, index: Array) -> tuple[Nest, Nest]:
        sums, values = carried
        with Scope(zip(written, values)) as scope:
            results = other(index)
        sums = None if concat else jax.tree.map(jnp.add, sums, results)
        return (sums, scope.values(written)), results if concat else None

    start: Nest = None if concat else tails, first.values(written)
    (sums, values), heads = jax.lax.scan(body, start, jnp.arange(count))
    for pair in zip(written, values):
        put(*pair)
    if not concat:
        return sums
    return jax.tree.map(
        lambda x, y: jnp.concatenate([x.reshape(-1, *y.shape[1:]), y]), heads, tails
    )
