"""Graphs: what is being traced, control flow, and reaching the host from inside a step."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfgradkit import _keras
from tfgradkit._types import Nest, Variable

is_eager: Callable[[], bool] = tf.executing_eagerly
step_scope = contextlib.nullcontext
# The one kind of error that a graph can raise too.
StepError = functools.partial(tf.errors.InvalidArgumentError, None, None)
# TensorFlow warns if half of the last ten calls to any one Python function have traced.
_ORDINARY_CALLS = 10


def unconverted[F: Callable[..., object]](function: F) -> F:
    return tf.autograph.experimental.do_not_convert(function)


def inside_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return not is_eager() and control_flow_util.GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def with_callers_autograph[F: Callable[..., object]](function: F) -> F:
    """`function`, converted by AutoGraph if the code that is running now is."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def when(condition: tf.Tensor, action: Callable[[], object], holds: bool = True) -> None:
    """Runs `action` only if `condition` is `holds`. A GPU waits once for each such condition."""

    def act() -> None:
        action()

    tf.cond(condition, *((act, lambda: None) if holds else (lambda: None, act)))


def in_turn(
    function: Callable[[tf.Tensor], list[tf.Tensor]], count: int, like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The results for each index, stacked. They have the dtypes of `like`."""
    dtypes = [x.dtype for x in like]
    return tf.map_fn(function, tf.range(count), parallel_iterations=1, fn_output_signature=dtypes)


updates_in_place = inside_xla


def require(condition: tf.Tensor, value: tf.Tensor, *message: object) -> tf.Tensor:
    """`value`, once a step has checked `condition`. XLA checks nothing."""
    if is_eager() and condition:
        return value
    with tf.device("CPU:0"):
        check = tf.raw_ops.Assert(condition=condition, data=list(message), summarize=8)
    with tf.control_dependencies([check]):
        return tf.identity(value)


def is_usable(tensor: tf.Tensor) -> bool:
    """Whether it was not made inside a branch, a loop or a function of its own."""
    return getattr(tensor, "graph", None) in (None, tf.compat.v1.get_default_graph())


def unscoped[T](function: Callable[[], T]) -> T:
    """Calls `function` as if there were one device."""
    return eagerly(function) if tf.distribute.has_strategy() else function()


def trace_again() -> tf.Variable | None:
    """Called in a function's first trace, has it traced once more. Keep the result alive."""
    return None if tf.distribute.has_strategy() else tf.Variable(False, trainable=False)


def eagerly[T](function: Callable[[], T], device: str | None = None) -> T:
    """Calls `function` outside every graph, replica, strategy scope and name scope.

    All of those belong to a thread, so a new thread has none. `tf.init_scope` leaves only graphs.
    """

    def on_device() -> T:
        with tf.device(device):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_device).result()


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


class _FalseOnceSaved(ResourceVariable):
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.constant(False)}


class Host:
    """Lets a step call Python, in a way that a SavedModel and TFLite leave behind."""

    def __init__(self) -> None:
        with tf.init_scope(), tf.name_scope("tfgradkit/"), tf.device("CPU:0"):
            self.reachable = _FalseOnceSaved(True, trainable=False)

    def report(
        self,
        review: Callable[..., str],
        inputs: Sequence[tf.Tensor],
        fails: tf.Tensor,
        message: str,
        after: Sequence[Variable],
    ) -> None:
        """Calls `review(*inputs)`. If `fails`, raises its result, once `after` have been written.

        Without Python the error is `message`. TFLite drops an assertion, and all that feeds it.
        """

        def reviewed() -> tf.Tensor:
            return tf.reshape(tf.numpy_function(review, inputs, tf.string, stateful=False), [])

        copies = [x for v in after for x in getattr(_keras.backing(v), "values", [v])]
        written = [tf.raw_ops.VarIsInitializedOp(resource=x.handle) for x in copies]
        with tf.device("CPU:0"), tf.control_dependencies(written):
            text = tf.cond(self.reachable.value(), reviewed, lambda: tf.constant(message))
            tf.raw_ops.Assert(condition=~fails, data=[text])
