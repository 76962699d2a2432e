"""Graphs: what is being traced, control flow, and reaching the host from inside a step."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfgradkit import _keras
from tfgradkit._types import Variable

is_eager: Callable[[], bool] = tf.executing_eagerly
step_scope = contextlib.nullcontext
# The one kind of error that a graph can raise too.
StepError = functools.partial(tf.errors.InvalidArgumentError, None, None)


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
