"""Arrays and their dtypes. Every gradient is dense, and every shape is known."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from keras import ops

from tfgradkit._types import Array
from tfgradkit.backends.jax.scopes import is_eager
from tfgradkit.core.weights import Weight
from tfgradkit.engine.norms import Arithmetic, Axes
from tfgradkit.engine.plan import Plan, Settings

as_complex = jax.lax.complex


def held_dtype(dtype: DTypeLike) -> str:
    """JAX holds 64 bits only if it has been told to."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return jax.eval_shape(lambda: jnp.zeros((), dtype)).dtype.name


def exactly_as(value: Array | float, dtype: DTypeLike) -> Array:
    if isinstance(value, jax.Array):  # Eagerly, the general way costs as much as several ops.
        return jax.lax.convert_element_type(value, dtype)
    return jnp.asarray(ops.convert_to_tensor(value, dtype, sparse=False), dtype)


def copied(values: Array) -> Array:
    """`values`, to be kept beyond the next step, which takes over its variables' buffers."""
    return jnp.copy(values)


def to_numpy(values: Array) -> np.ndarray:
    """Of an array that is split over processes, each of them must ask."""
    if isinstance(values, jax.Array) and not (
        values.is_fully_addressable or values.is_fully_replicated
    ):
        return multihost_utils.process_allgather(values, tiled=True)
    return np.array(values)


def same_bits(first: Array, second: Array) -> Array:
    return jnp.equal(*(jax.lax.bitcast_convert_type(x, jnp.int16) for x in (first, second)))


def as_real(values: Array) -> Array:
    return jnp.stack([values.real, values.imag], -1) if jnp.iscomplexobj(values) else values


def as_gradient(grad: object, dtype_hint: str) -> Array:
    """An unused weight's is a constant, and XLA would merge its norm's scales into an infinity."""
    grad = ops.convert_to_tensor(grad, None if hasattr(grad, "dtype") else dtype_hint, sparse=False)
    return grad if is_eager() else jax.lax.optimization_barrier(grad)


def dense_shape(grad: Array) -> tuple[int, ...]:
    return grad.shape


def map_values(function: Callable[[Array], Array], grad: Array) -> Array:
    return function(grad)


def take_shape(values: Array, shape: tuple[int | None, ...]) -> bool:
    return values.shape == shape


class _Arithmetic(Arithmetic):
    def __init__(self) -> None:
        self.wide = held_dtype("float64")

    @property
    def branches_on_numbers(self) -> bool:  # type: ignore[override]
        """On a GPU a conditional waits for the host. An eager step waits for the guard anyway."""
        return is_eager() or jax.default_backend() == "cpu"

    @property
    def branches_on_gradients(self) -> bool:  # type: ignore[override]
        return is_eager()

    @property
    def loops_on_cpu(self) -> bool:  # type: ignore[override]
        return not is_eager() and jax.default_backend() == "cpu"

    def cond[T](self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """Eagerly, JAX's own would be compiled at each call."""
        if is_eager():
            return if_true() if condition else if_false()
        return super().cond(condition, if_true, if_false)

    def chunk_size(self, device: Any) -> float:
        """Slicing a sharded weight would gather it. Each device has only its share to unpack."""
        if device and not device.is_fully_replicated:
            return math.inf
        return 2**18 if self.loops_on_cpu else super().chunk_size(device)

    def gap(self, first: Array, second: Array, factor: Array, axes: Axes) -> tuple[Array, Array]:
        """Worked out twice, and the sum first, so that XLA neither stores it nor copies `first`."""
        half = jnp.where(factor == 0, 0, self.half_squares((second - first) * factor, axes))
        return self.gated(first - second, jnp.where(jnp.any(half < 0), 0, factor)), half


def new_plan(
    weights: Sequence[Weight], settings: Sequence[Settings] | None = None, stack: bool = True
) -> Plan:
    """If any weight is sharded none is stacked, so that state is sharded as its weight is."""
    arithmetic = _Arithmetic()
    held = [
        dataclasses.replace(x, gradient_dtype=arithmetic.wide)
        if x.gradient_dtype == "float64"
        else x
        for x in settings or ()
    ]
    return Plan(weights, arithmetic, held, stack and not any(x.device for x in weights))
