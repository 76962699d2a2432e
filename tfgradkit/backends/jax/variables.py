"""Making, reading and writing variables, and stand-ins for them."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import jax
import keras
import numpy as np
from jax import numpy as jnp

from tfgradkit import _keras
from tfgradkit._types import Array
from tfgradkit.backends.jax.arrays import exactly_as, held_dtype, to_numpy
from tfgradkit.backends.jax.scopes import Scope, current, eagerly, is_eager, put
from tfgradkit.core.weights import Weight
from tfgradkit.engine.moments import Shift


def new_variable(
    name: str,
    dtype: str,
    shape: Sequence[int] = (),
    device: jax.NamedSharding | None = None,
    value: float | np.ndarray = 0,
) -> keras.Variable:
    """One that no Keras object tracks. `device` is the sharding of the weight that it is for."""
    layout = _fitted(device, shape) if device and len(device.spec) <= len(shape) else None

    def initial(shape: Sequence[int], dtype: str) -> Array:
        return jnp.full(shape, value, dtype)

    def create() -> keras.Variable:
        settings = {"trainable": False, "autocast": False, "name": name, "layout": layout}
        return keras.Variable(initial, tuple(shape), held_dtype(dtype), **settings)

    variable = eagerly(create)
    variable.last_seen = np.broadcast_to(value, tuple(shape))
    return variable


def _fitted(sharding: jax.NamedSharding, shape: Sequence[int]) -> jax.NamedSharding:
    """A slot's scales may be too few to share out as its values are."""

    def ways(names: str | tuple[str, ...] | None) -> int:
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))

    spec = [None if length % ways(names) else names for names, length in zip(sharding.spec, shape)]
    return jax.NamedSharding(sharding.mesh, jax.P(*spec))


def form_of(variable: keras.Variable) -> tuple[tuple[int, ...], str, jax.NamedSharding | None]:
    sharding = getattr(variable._value, "sharding", None)
    dtype = getattr(variable._value, "dtype", np.dtype(variable.dtype)).name
    return variable.shape, dtype, sharding if isinstance(sharding, jax.NamedSharding) else None


def first_copy(variable: keras.Variable) -> keras.Variable:
    return _keras.backing(variable)


def copies_here(variable: keras.Variable) -> tuple[keras.Variable]:
    return (_keras.backing(variable),)


def set_path(variable: keras.Variable, path: str) -> None:
    variable._path = path


def has_value(variable: keras.Variable) -> bool:
    return variable._value is not None


def is_statistic(variable: keras.Variable) -> bool:
    """A frozen weight passes for one too, until a step is seen not to assign it."""
    return not variable.trainable and keras.backend.is_float_dtype(variable.dtype)


def read(variable: keras.Variable, rows: None = None) -> Array:
    return current(_keras.backing(variable))


def _outside_any_trace(variable: keras.Variable) -> Array:
    return read(variable) if is_eager() else _keras.backing(variable)._value


def peek(variable: keras.Variable) -> np.ndarray:
    """Its value now, even during a trace."""
    return to_numpy(_outside_any_trace(variable))


def setting(variable: keras.Variable) -> np.ndarray:
    """As `peek`, for one that steps leave alone. A loop may have given its buffer away."""
    if (value := _outside_any_trace(variable)) is not None and not value.is_deleted():
        variable.last_seen = to_numpy(value)
    return variable.last_seen


def first_entries(variable: keras.Variable, count: int) -> np.ndarray:
    return peek(variable).reshape(-1)[:count]


def known_value(value: keras.Variable | Array) -> np.ndarray | None:
    value = _outside_any_trace(value) if isinstance(value, keras.Variable) else value
    return None if value is None or isinstance(value, jax.core.Tracer) else to_numpy(value)


def as_tensor(value: keras.Variable | Array | float) -> Array:
    return read(value) if isinstance(value, keras.Variable) else jnp.asarray(value)


def assign(variable: keras.Variable, value: Array, rows: None = None) -> None:
    own = _keras.backing(variable)
    put(own, exactly_as(value, own.dtype))


def assign_row(variable: keras.Variable, index: Array, row: Array) -> None:
    assign(variable, read(variable).at[index].set(row))


def apply_change(variable: keras.Variable, change: Shift) -> None:
    assign(variable, read(variable) - change.direction * change.rate)


class Writes:
    """Tells which variables have been assigned since it was made."""

    def read(self, variable: keras.Variable) -> Array:
        return read(variable)

    def among(self, held: Sequence[tuple[keras.Variable, Array]]) -> list[bool]:
        return [read(variable) is not before for variable, before in held]


class _Alias(keras.Variable):
    def __init__(self, variable: keras.Variable, **changes: object) -> None:
        self.__dict__.update(vars(variable), _value=None, stands_for=variable, **changes)

    @property
    def value(self) -> Array:
        return self.stands_for.value

    def assign(self, value: Array) -> Array:
        return self.stands_for.assign(value)


def alias(variable: keras.Variable, name: str, path: str) -> keras.Variable:
    """The same storage under another name."""
    return _Alias(variable, _name=name, _path=path)


def redirect(variable: _Alias, storage: keras.Variable) -> None:
    variable.stands_for = storage


class Cell(_Alias):
    """An array in a weight's place. It takes assignments, but only where `gate` is true."""

    def __init__(self, tensor: Array, gate: Array | None, weight: Weight) -> None:
        super().__init__(weight.variable, _dtype=tensor.dtype.name, _shape=tensor.shape)
        self.tensor, self._gate = tensor, gate

    @property
    def value(self) -> Array:
        return self.tensor

    def assign(self, value: Array) -> Array:
        value = exactly_as(value, self.dtype)
        self.tensor = value if self._gate is None else jnp.where(self._gate, value, self.tensor)
        return self.tensor


class _Gated(Scope):
    def __init__(self, gates: dict[int, Array | None]) -> None:
        super().__init__()
        self._gates = gates

    def add_update(self, update: tuple[keras.Variable, Array]) -> None:
        variable, value = update
        if (gate := self._gates.get(id(variable))) is not None:
            value = jnp.where(gate, value, current(variable))
        super().add_update((variable, value))


@contextlib.contextmanager
def standing_in(
    slots: Sequence[keras.Variable], gates: Sequence[Array | None], rows: None = None
) -> Iterator[None]:
    """Within it, `slots` take assignments only through their gates."""
    with _Gated(dict(zip(map(id, slots), gates))) as scope:
        yield
    scope.commit()
