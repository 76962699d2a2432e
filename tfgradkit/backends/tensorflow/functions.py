"""Calling a `tf.function` without the cost of looking its graph up."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from tfgradkit._types import Nest, Variable
from tfgradkit.backends.tensorflow.graphs import is_eager

# TensorFlow warns if half of the last ten calls to any one Python function have traced.
_ORDINARY_CALLS = 10


class Matched:
    """A `tf.function` that stops looking its graph up while the arguments keep their form.

    TensorFlow does so at each call, which takes as long as a small model's step.
    """

    def __init__(self, function: tf.types.experimental.PolymorphicFunction) -> None:
        self._function, self._calls_alike = function, 0
        self._form: Hashable | None = None

    def __call__(self, *args: Nest) -> Any:
        tensors: list[tf.Tensor] = []
        form = _form(args, tensors) if _is_plain_call() else None
        if form is None or form != self._form:
            self._form, self._calls_alike = form, 0
        if self._calls_alike < _ORDINARY_CALLS:
            result = self._look_up_and_call(*args)
            self._calls_alike += 1
            self._graph = None
            return result
        self._graph = self._graph or self._function.get_concrete_function(*args)
        return self._graph._call_flat(tensors, self._graph.captured_inputs)

    def _look_up_and_call(self, *args: Nest) -> Any:
        return self._function(*args)


def _is_plain_call() -> bool:
    """A graph is also particular to the scopes that it was traced in."""
    scoped = tf.distribute.has_strategy() or context.context().device_name
    return is_eager() and not scoped and not tf.config.functions_run_eagerly()


def _form(value: Nest, tensors: list[tf.Tensor]) -> Hashable | None:
    """The nesting, shapes and dtypes, or `None` for anything unusual. It fills `tensors`."""
    if isinstance(value, tf.__internal__.EagerTensor):
        tensors.append(value)
        return value._shape_tuple(), value.dtype
    kind: object = type(value)
    if kind is dict and all(type(key) is str for key in value):
        kind, value = tuple(value), [value[key] for key in sorted(value)]
    elif kind not in (tuple, list):
        return () if value is None else None
    forms = tuple(_form(each, tensors) for each in value)
    return None if None in forms else (kind, forms)


_constant = functools.lru_cache(64)(tf.constant)


class Quick(Matched):
    """A `tf.function` of some data and some sizes, which never warns of retracing."""

    def __init__(
        self, function: Callable[..., object], variables: Iterable[Variable] = (), jit: bool = False
    ) -> None:
        options = {"autograph": False, "reduce_retracing": True}
        super().__init__(tf.function(function, jit_compile=jit, **options))

    def __call__(self, *args: object) -> Any:
        # Sizes go in as tensors, so that another needs no other trace.
        return super().__call__(*args[:1], *map(_constant, args[1:]))

    def _look_up_and_call(self, *args: Nest) -> Any:
        return self._function.get_concrete_function(*args)(*args)
