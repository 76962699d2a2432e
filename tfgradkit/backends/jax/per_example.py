"""A function of one example, over many."""

from collections.abc import Callable, Sequence

import jax
import keras
from jax import numpy as jnp

from tfgradkit._types import Array, Nest
from tfgradkit.backends.jax.arrays import as_real
from tfgradkit.backends.jax.scopes import Quick


def squared_norm(grad: Array) -> Array:
    values = as_real(grad)
    return jnp.sum(jnp.square(values.astype(jnp.promote_types(values.dtype, "float32"))))


def mapped(
    function: Callable[[Nest], Array],
    variables: Sequence[keras.Variable],
    jit: bool,
    vectorize: bool,
) -> Callable[[Nest], Array]:
    return Quick(jax.vmap(lambda row: function(jax.tree.map(lambda x: x[None], row))), variables)
