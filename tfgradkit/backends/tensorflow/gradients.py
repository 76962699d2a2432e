"""Taking gradients, and sparse ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfgradkit._types import Grad, Variable
from tfgradkit.backends.tensorflow.arithmetic import is_cpu
from tfgradkit.backends.tensorflow.graphs import inside_xla, require
from tfgradkit.core.weights import Weight
from tfgradkit.engine.gradient import Part
from tfgradkit.engine.plan import Group

_VOID = -1  # The id of a row of zeros that only pads. XLA and GPUs ignore it.


class Rows(NamedTuple):
    ids: tf.Tensor
    length: int | tf.Tensor | None

    def read(self, table: tf.Variable | tf.Tensor) -> tf.Tensor:
        values = tf.gather(table, self.ids)
        return _where(self.ids != _VOID, values) if inside_xla() else values

    def write(self, table: tf.Variable, values: tf.Tensor) -> None:
        table.scatter_update(tf.IndexedSlices(values, self.ids))

    def dense(self, values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, self.ids, self.length)

    def mask(self) -> tf.Tensor:
        return self.dense(tf.ones_like(self.ids, tf.float32)) > 0


def gradient[T](
    function: Callable[[], tuple[tf.Tensor, T]], weights: Sequence[Variable]
) -> tuple[list[Grad], T]:
    """The gradient of `function`'s first result, and its second."""
    with tf.GradientTape() as tape:
        loss, extra = function()
    return tape.gradient(loss, weights), extra


def unassigned(weights: Sequence[keras.Variable]) -> keras.StatelessScope:
    """Within it, assignments have no effect. Keras regularizes only the weights that it maps."""
    mapping = [(w, tf.convert_to_tensor(w)) for w in weights if w.regularizer is not None]
    return keras.StatelessScope(mapping, collect_losses=True)


def is_sparse(grad: Grad) -> bool:
    return isinstance(grad, tf.IndexedSlices)


def dense_shape(grad: tf.Tensor | tf.IndexedSlices) -> tuple[int | None, ...]:
    if not isinstance(grad, tf.IndexedSlices):
        return tuple(grad.shape)
    known = None if grad.dense_shape is None else tf.get_static_value(grad.dense_shape)
    return (None if known is None else int(known[0]), *grad.values.shape[1:])


def map_values(function: Callable[[tf.Tensor], tf.Tensor], grad: Grad) -> Grad:
    if isinstance(grad, tf.IndexedSlices):
        values = function(tf.convert_to_tensor(grad.values))
        return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
    return function(grad)


def take_shape(values: tf.Tensor, shape: tuple[int | None, ...]) -> bool:
    """Gives `values` that static shape, if they can have it."""
    if values.shape == shape or shape == (None,):
        return True
    if fits := values.shape.is_compatible_with(shape):
        values.set_shape(shape)
    return fits


def summed(group: Group, rows: Rows, values: tf.Tensor) -> Part:
    """Each id once, with the sum of its rows."""
    if not inside_xla():
        ids, places = tf.unique(rows.ids)
    else:  # No shape may depend on the data, so rows of zeros follow.
        count = tf.shape(rows.ids)[0]
        ordered, order = tf.math.top_k(tf.cast(rows.ids, tf.int32), count)
        is_new = tf.concat([[False], tf.not_equal(ordered[1:], ordered[:-1])], 0)[:count]
        ranks = tf.cumsum(tf.cast(is_new, tf.int32))
        places = tf.scatter_nd(order[:, None], ranks, [count])
        ids = tf.maximum(tf.math.unsorted_segment_max(ordered, ranks, count), _VOID)
    values = tf.math.unsorted_segment_sum(values, places, tf.shape(ids)[0])
    return Part(group, values, rows._replace(ids=ids))


def as_sparse(values: tf.Tensor, part: Part, like: tf.IndexedSlices) -> tf.IndexedSlices:
    assert isinstance(part.rows, Rows)
    ids = tf.cast(tf.maximum(part.rows.ids, 0), like.indices.dtype)
    return tf.IndexedSlices(values, ids, like.dense_shape)


def as_gradient(grad: object, dtype_hint: str) -> tf.Tensor | tf.IndexedSlices:
    if isinstance(grad, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(grad))
    if isinstance(grad, tf.Tensor | tf.IndexedSlices):
        return grad
    return tf.convert_to_tensor(grad, dtype_hint=dtype_hint)


def rows_of(slices: tf.IndexedSlices, weight: Weight) -> tuple[Rows, tf.Tensor]:
    """As in TensorFlow, an id outside the table is an error on a CPU, and ignored elsewhere."""
    ids, length = tf.cast(slices.indices, tf.int64), weight.shape[0]
    if length is None and slices.dense_shape is not None:
        length = tf.cast(slices.dense_shape[0], tf.int64)
    if length is None:
        return Rows(ids, None), slices.values
    inside = (ids >= 0) & (ids < length)
    if not is_cpu(weight.device) or inside_xla():
        return Rows(tf.where(inside, ids, _VOID), length), _where(inside, slices.values)
    message = f"The sparse gradient of {weight.label!r} has an id outside its rows. Rows and ids:"
    return Rows(require(tf.reduce_all(inside), ids, message, length, ids), length), slices.values


def _where(rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(rows[(slice(None), *[None] * (values.shape.rank - 1))], values, 0)
