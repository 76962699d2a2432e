"""Making, reading and writing variables."""

import contextlib
import re
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends.tensorflow.tensors import exactly_as
from tfgradkit.engine.gradient import Rows
from tfgradkit.engine.moments import NewRows, Shift


def new_variable(
    name: str,
    dtype: str,
    shape: Sequence[int | None] = (),
    device: str | None = None,
    value: float | np.ndarray = 0,
) -> keras.Variable:
    """One that no Keras object tracks, mirrored if a strategy's scope is open."""

    def initial(shape: Sequence[int], dtype: str) -> tf.Tensor:
        return tf.broadcast_to(np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype), shape)

    with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
        return keras.Variable(initial, shape, dtype, trainable=False, autocast=False, name=name)


def steady_names() -> contextlib.AbstractContextManager[object]:
    """Within it, `adam_7/iteration` is `adam/iteration` to TensorFlow, though not to Keras.

    TensorFlow keeps 34 kB for good for each distinct name, which an optimizer per task adds up.
    """

    def create(next_creator: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        scope = re.sub(r"_\d+(?=/|$)", "", tf.get_current_name_scope())
        with tf.name_scope(f"{scope}/") if scope else contextlib.nullcontext():
            return next_creator(**arguments)

    return tf.variable_creator_scope(create) if tf.executing_eagerly() else contextlib.nullcontext()


def _copies(variable: Variable) -> tuple[tf.Variable, ...]:
    own = _keras.backing(variable)
    return tuple(own.values) if isinstance(own, tf.distribute.DistributedValues) else (own,)


def first_copy(variable: Variable) -> tf.Variable:
    return _copies(variable)[0]


def copies_here(variable: Variable) -> tuple[tf.Variable, ...]:
    """In a replica, its own copy; elsewhere, all of them."""
    copies = _copies(variable)
    if len(copies) > 1 and tf.distribute.has_strategy() and tf.distribute.get_replica_context():
        return (_keras.backing(variable)._get_on_device_or_primary(),)
    return copies


def form_of(variable: Variable) -> tuple[tuple[int | None, ...], str, str]:
    """Its shape, dtype and device."""
    own = first_copy(variable)
    return (None,) if own.shape.rank is None else tuple(own.shape), own.dtype.name, own.device


def is_statistic(variable: Variable) -> bool:
    """Whether it holds floats that were never meant for an optimizer, unlike a frozen weight."""
    own = _keras.backing(variable)
    return not own.trainable and own.dtype.is_floating and own.shape.is_fully_defined()


def set_path(variable: Variable, path: str) -> None:
    """Keras hands `update_step` the bare `tf.Variable`, which has no path of its own."""
    for each in (_keras.backing(variable), *_copies(variable)):
        each.path = path


def has_value(variable: Variable) -> bool:
    """A weight made during a trace has none until the trace has ended."""
    with tf.init_scope():
        return bool(first_copy(variable).is_initialized())


def peek(variable: Variable) -> np.ndarray:
    """Its value now, even during a trace."""
    if tf.executing_eagerly():
        return first_copy(variable).numpy()
    with tf.init_scope():
        return first_copy(variable).numpy()


setting = peek  # For a variable that steps leave alone.


def first_entries(variable: Variable, count: int) -> np.ndarray:
    return tf.reshape(first_copy(variable).value(), [-1])[:count].numpy()


def known_value(value: tf.Variable | tf.Tensor) -> np.ndarray | None:
    """Its value now, unless it belongs to a trace."""
    if isinstance(value, tf.Variable):
        return peek(value) if has_value(value) else None
    return tf.get_static_value(value)


def read(variable: Variable, rows: Rows | None = None) -> tf.Tensor:
    own = _keras.backing(variable)
    return own.value() if rows is None else rows.read(own)


def as_tensor(value: Variable | tf.Tensor | float) -> tf.Tensor:
    return read(value) if isinstance(value, keras.Variable) else tf.convert_to_tensor(value)


def assign(variable: Variable, value: tf.Tensor, rows: Rows | None = None) -> None:
    own = _keras.backing(variable)
    if not isinstance(value, tf.Tensor) or value.dtype != own.dtype:
        value = exactly_as(value, own.dtype)
    own.assign(value, read_value=False) if rows is None else rows.write(own, value)


def assign_row(variable: Variable, index: tf.Tensor, row: tf.Tensor) -> None:
    _keras.backing(variable).scatter_update(tf.IndexedSlices(row[None], index[None]))


def rescale(table: tf.Variable, factor: tf.Tensor) -> None:
    """Multiplies `table` by `factor`, at no cost if that is 1."""

    # A loop that runs at most once, because XLA would copy the table for a conditional.
    def once(_: tf.Tensor) -> list[tf.Tensor]:
        assign(table, table * tf.cast(factor, table.dtype))
        return [tf.constant(False)]

    tf.while_loop(tf.identity, once, [factor != 1])


def apply_change(variable: Variable, change: Shift | NewRows) -> None:
    own = _keras.backing(variable)
    if isinstance(change, NewRows):
        assign(own, *change)
    elif change.rate.shape.rank:
        own.assign_sub(change.direction * change.rate, read_value=False)
    else:
        tf.raw_ops.ResourceApplyGradientDescent(
            var=own.handle, alpha=change.rate, delta=change.direction
        )


def on_new_variables(
    hook: Callable[[tf.Variable], None],
) -> contextlib.AbstractContextManager[object]:
    """Within it, an eager step shows `hook` each variable that it makes."""

    def create(next_creator: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        variable = next_creator(**arguments)
        if tf.executing_eagerly():
            hook(variable)
        return variable

    return tf.variable_creator_scope(create) if tf.executing_eagerly() else contextlib.nullcontext()


class Writes:
    """Tells which variables a graph has assigned since it was made. Eagerly, any may have been."""

    def __init__(self) -> None:
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._first_op = len(self._graph.get_operations()) if self._graph else 0

    def read(self, copy: tf.Variable) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)

    def among(self, held: Sequence[tuple[tf.Variable, tf.Tensor]]) -> list[bool]:
        """For each variable, with what `read` gave."""
        if not (self._graph and held):
            return [True] * len(held)
        since = self._graph.get_operations()[self._first_op :]
        written = {id(x) for op in since for x in get_read_write_resource_inputs(op)[1]}
        return [id(before.op.inputs[0]) in written for _, before in held]
