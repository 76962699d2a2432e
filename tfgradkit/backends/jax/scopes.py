"""Code that assigns to variables, as pure functions.

While JAX traces, values live in a chain of Keras's stateless scopes. Keras looks only at the
innermost. A `Scope` reads through the whole chain, and hands on what was written when told to.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.extend import core
from keras.src.backend.common.stateless_scope import get_stateless_scope

from tfgradkit._types import Array, Nest

StepError = FloatingPointError
_NO_TRACE = core.get_opaque_trace_state()


def is_eager() -> bool:
    return core.get_opaque_trace_state() == _NO_TRACE


def inside_xla() -> bool:
    """Or in a train step that is not compiled, where an error would lose the state too."""
    return not is_eager() or any(isinstance(scope, _Outermost) for scope in _chain())


def is_usable(array: Array) -> bool:
    """Whether it was not made inside a branch, a loop or a gradient that has ended."""
    return not isinstance(array, jax.core.Tracer) or array._trace is core.find_top_trace(())


def eagerly[T](function: Callable[[], T], device: object = None) -> T:
    """Calls `function` outside every trace and scope. Those belong to a thread."""
    if is_eager() and not get_stateless_scope():
        return function()
    distribution = keras.distribution.distribution()
    with ThreadPoolExecutor(1, "", keras.distribution.set_distribution, (distribution,)) as thread:
        return thread.submit(function).result()


def _chain() -> Iterator[keras.StatelessScope]:
    scope = get_stateless_scope()
    while scope:
        yield scope
        scope = scope.original_scope


def current(variable: keras.Variable) -> Array:
    scope = None
    for scope in _chain():
        if (value := scope.state_mapping.get(id(variable))) is not None:
            return value
    if isinstance(scope, _Outermost) and variable._value is not None:
        scope.unknown[id(variable)] = variable
    return variable._value


def put(variable: keras.Variable, value: Array) -> None:
    for scope in _chain():
        if isinstance(scope, Scope) or id(variable) in scope.state_mapping:
            return scope.add_update((variable, value))
    if (scope := get_stateless_scope()) and not hasattr(variable, "last_seen"):
        return scope.add_update((variable, value))  # As in Keras, unless it is the library's own.
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{variable.path!r} was assigned inside a JAX transformation, where the value would be "
            "lost. Use `optimizer.stateless_apply`, and pass other state, such as a "
            "`GradientStats`'s `variables`, through a `keras.StatelessScope`."
        )
    return variable._direct_assign(value)


class Scope(keras.StatelessScope):
    def __init__(self, values: Iterable[tuple[keras.Variable, Array]] = ()) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.state_mapping = {id(variable): value for variable, value in values}
        self.written: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Array:
        return current(variable)

    def add_update(self, update: tuple[keras.Variable, Array]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update[0]

    def values(self, variables: Iterable[keras.Variable]) -> list[Array]:
        return [self.state_mapping[id(variable)] for variable in variables]

    def commit(self, condition: Array | None = None) -> None:
        """Call it after leaving the scope."""
        for key, variable in self.written.items():
            new = self.state_mapping[key]
            put(
                variable, new if condition is None else jnp.where(condition, new, current(variable))
            )


@contextlib.contextmanager
def step_scope() -> Iterator[None]:
    """Within it, a rule or a clipper sees variables that `stateless_apply` was not given."""
    if is_eager() and not get_stateless_scope():
        yield
        return
    with Scope() as scope:
        yield
    scope.commit()


def unassigned(weights: Sequence[keras.Variable]) -> Scope:
    """Within it, assignments have no lasting effect."""
    return Scope()


def when(condition: Array, action: Callable[[], object], holds: bool = True) -> None:
    """In a trace `action` always runs, and then each variable takes its old value or its new."""
    if isinstance(condition, jax.core.Tracer):
        with Scope() as scope:
            action()
        scope.commit(condition if holds else ~condition)
    elif bool(condition) == holds:
        action()


def updates_in_place() -> bool:
    return not is_eager()


def gradient[T](
    function: Callable[[], tuple[Array, T]], weights: Sequence[keras.Variable]
) -> tuple[list[Array], T]:
    """The gradient of `function`'s first result, and its second."""
    written: list[keras.Variable] = []

    def pure(values: list[Array]) -> tuple[Array, Nest]:
        with Scope(zip(weights, values)) as scope:
            loss, extra = function()
        own = set(map(id, weights))  # Keras drops what a forward pass assigns to these.
        written[:] = [variable for key, variable in scope.written.items() if key not in own]
        return jnp.sum(loss), (extra, scope.values(written))

    grads, (extra, values) = jax.grad(pure, has_aux=True)(list(map(current, weights)))
    for pair in zip(written, values):
        put(*pair)
    return grads, extra


class _Outermost(Scope):
    def __init__(self, values: Iterable[tuple[keras.Variable, Array]]) -> None:
        super().__init__(values)
        self.unknown: dict[int, keras.Variable] = {}  # Read, and in no scope of the chain.


class _NeedsMore(Exception):
    """A trace has met variables that it was not given."""


class Threaded:
    """`function`, compiled, with the variables that it uses as its arguments and results.

    Those that are not known in advance are found by tracing, at the cost of a second trace.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        variables: Iterable[keras.Variable],
        compiler: Callable[[Callable[..., Nest]], Callable[..., Nest]],
        takes_buffers: bool,
    ) -> None:
        self._function, self._takes_buffers = function, takes_buffers
        self._variables = list({id(variable): variable for variable in variables}.values())
        self._compiled = compiler(self._pure)

    def _pure(self, values: list[Array], *args: Nest) -> tuple[Nest, list[Array | None]]:
        with _Outermost(zip(self._variables, values)) as scope:
            result = self._function(*args)
        known = set(map(id, self._variables))
        if more := [x for key, x in (scope.unknown | scope.written).items() if key not in known]:
            self._variables += more
            if not is_eager():
                raise _NeedsMore
        after = [scope.state_mapping.get(id(x), x._value) for x in self._variables]
        if self._takes_buffers:
            return result, list(map(_sharded_as, self._variables, after))
        return result, [None if new is old else new for new, old in zip(after, [*values, *more])]

    def call(self, arguments: Callable[[], Sequence[Nest]]) -> Any:
        try:
            result, after = self._compiled([x._value for x in self._variables], *arguments())
        except _NeedsMore:
            result, after = self._compiled([x._value for x in self._variables], *arguments())
        for variable, value in zip(self._variables, after):
            if value is not None:
                variable._value = value
        return result


def _sharded_as(variable: keras.Variable, value: Array) -> Array:
    sharding = variable._value.sharding
    is_shared = isinstance(sharding, jax.NamedSharding)
    return jax.lax.with_sharding_constraint(value, sharding) if is_shared else value


class Quick:
    """A compiled function of some data and some sizes, and of `variables` and any others."""

    def __init__(
        self,
        function: Callable[..., Nest],
        variables: Iterable[keras.Variable] = (),
        jit: bool = True,
    ) -> None:
        compiler = functools.partial(jax.jit, static_argnums=2)
        self._threaded = Threaded(lambda x, sizes: function(*x, *sizes), variables, compiler, False)

    def __call__(self, *args: Nest) -> Any:
        return self._threaded.call(lambda: (args[:1], args[1:]))
