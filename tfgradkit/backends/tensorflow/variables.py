"""Making, reading and writing variables."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends.tensorflow.graphs import inside_xla
from tfgradkit.backends.tensorflow.standins import Cell
from tfgradkit.core.weights import Weight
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


def exactly_as(value: float | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast` alone would take a Python float through float32."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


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


def as_real(values: tf.Tensor) -> tf.Tensor:
    if not values.dtype.is_complex:
        return values
    return tf.stack([tf.math.real(values), tf.math.imag(values)], -1)


class Precise:
    """A weight, or its average, as the update sees it: if it has 16 bits, in float32."""

    def __init__(self, weight: Weight, variable: Variable, master: keras.Variable | None) -> None:
        self.weight, self.variable, self.master = weight, variable, master
        # The real variable that a rule can update, if there is one.
        self.target = master if weight.is_16_bit else variable

    def read(self, rows: Rows | None = None) -> tf.Tensor:
        stored = read(self.variable, rows)
        if self.master is None:
            return tf.cast(stored, tf.float32) if self.weight.is_16_bit else stored
        # A value that is not the master's rounding was assigned from outside, and wins.
        master = read(self.master, rows)
        rounded, value = tf.cast(master, stored.dtype), tf.cast(stored, tf.float32)
        if inside_xla():  # It may drop a cast there and back, so compare bits.
            rounded, stored = (tf.bitcast(x, tf.int16) for x in (rounded, stored))
        return tf.where(rounded == stored, master, value)

    def write(self, value: tf.Tensor, rows: Rows | None = None) -> None:
        if self.master is not None:
            assign(self.master, value, rows)
        assign(self.variable, self._in_range(value), rows)

    def _in_range(self, value: tf.Tensor) -> tf.Tensor:
        """A step that is finite in float32 must not round to an infinite weight."""
        if self.weight.dtype != "float16":
            return value
        return tf.clip_by_value(value, tf.float16.min.item(), tf.float16.max.item())

    def readable(self) -> Variable:
        """For clippers: real numbers in the dtype of computation, with the weight's `path`."""
        if self.weight.dtype == self.weight.compute_dtype:
            return self.variable
        return Cell(as_real(self.read()), None, self.weight)

    def open(self) -> tf.Variable:
        """Brings `target` up to date, and returns it. Call `close` after changing it."""
        if self.master is not None:
            assign(self.master, self.read())
        return _keras.backing(self.target)

    def close(self) -> None:
        if self.master is not None:
            assign(self.variable, self._in_range(read(self.master)))
