"""Between TensorFlow's weights and gradients, sparse ones included, and the engine's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfgradkit._types import Grad, Variable
from tfgradkit.backends.tensorflow.arithmetic import is_cpu
from tfgradkit.backends.tensorflow.graphs import inside_xla, require
from tfgradkit.backends.tensorflow.variables import as_real, first_copy
from tfgradkit.core.weights import Weight, labels, path_of
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.plan import Group, Plan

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


def describe(variables: Sequence[Variable]) -> list[Weight]:
    paths = [path_of(variable) for variable in variables]
    weights = []
    for variable, path, label in zip(variables, paths, labels(paths)):
        own = first_copy(variable)
        shape = (None,) if own.shape.rank is None else tuple(own.shape)
        shape += (2,) * own.dtype.is_complex
        weights.append(Weight(variable, path, label, shape, own.dtype.name, own.device))
    return weights


def describe_gradients(grads: Sequence[Grad]) -> list[Weight]:
    """Weights known only by their gradients, named by position."""
    weights = []
    for position, grad in enumerate(grads):
        grad = _as_tensor(0.0 if grad is None else grad, "float32")
        if isinstance(grad, tf.IndexedSlices):
            known = None if grad.dense_shape is None else tf.get_static_value(grad.dense_shape)
            shape = (None if known is None else int(known[0]), *grad.values.shape[1:])
        else:
            shape = tuple(grad.shape)
        shape += (2,) * grad.dtype.is_complex
        weights.append(Weight(None, str(position), str(position), shape, grad.dtype.name))
    return weights


def is_sparse(grad: Grad) -> bool:
    return isinstance(grad, tf.IndexedSlices)


def scaled(grad: Grad, factor: tf.Tensor) -> Grad:
    """`grad` times `factor`, in at least 32 bits."""
    grad = _as_tensor(grad, "float32")
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(grad.values, factor), grad.indices, grad.dense_shape)
    grad = tf.cast(grad, tf.float32) if grad.dtype.size == 2 else grad
    return grad * tf.cast(factor, grad.dtype)


def by_position(
    plan: Plan, grads: Sequence[Grad], variables: Sequence[Variable] | None
) -> list[Grad]:
    """An entry per weight of `plan`, checked; a variable given twice gets the sum."""
    expected = len(plan.weights if variables is None else variables)
    if len(grads) != expected:
        raise ValueError(
            f"Expected one gradient per variable. Received {len(grads)} gradients for {expected} "
            "variables. Pass `None` for a variable that has no gradient."
        )
    positions = range(expected) if variables is None else map(plan.position, variables)
    entries: list[Grad] = [None] * len(plan.weights)
    for position, grad in zip(positions, grads):
        if grad is not None:
            earlier, grad = entries[position], _checked(grad, plan.weights[position])
            entries[position] = grad if earlier is None else tf.add_n([earlier, grad])
    return entries


def pack(plan: Plan, entries: Sequence[Grad]) -> Gradient:
    """Stacks small gradients, and sums repeated rows."""
    touched = {}

    def part(group: Group) -> Part:
        members = []
        for position in group.positions:
            entry = entries[position]
            if entry is None:
                entry = tf.zeros(group.first.shape, group.dtype)
            elif isinstance(entry, tf.IndexedSlices):
                rows, values = _inside(entry, plan.weights[position])
                if not group.stacked:
                    return summed(group, rows, values)
                entry = rows.dense(values)
                if group.settings.lazy:
                    touched[position] = rows.mask()
            members.append(entry)
        return Part(group, tf.stack(members) if group.stacked else members[0])

    given = [entry is not None for entry in entries]
    parts = [plan.at(g, part, g) for g in plan.groups if any(given[i] for i in g.positions)]
    return Gradient(plan, parts, plan.by_group(given).astype(bool), touched=touched)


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


def as_native(values: tf.Tensor, weight: Weight) -> tf.Tensor:
    return tf.complex(values[..., 0], values[..., 1]) if weight.is_complex else values


def as_given(part: Part, original: Grad) -> Grad:
    """A lone weight's gradient, in the form and the dtype that it came in."""
    values = as_native(part.values, part.group.first)
    dtype = tf.as_dtype(getattr(original, "dtype", values.dtype))
    values = tf.cast(values, dtype) if dtype.is_floating else values
    if not isinstance(part.rows, Rows) or not isinstance(original, tf.IndexedSlices):
        return values
    ids = tf.cast(tf.maximum(part.rows.ids, 0), original.indices.dtype)
    return tf.IndexedSlices(values, ids, original.dense_shape)


def _as_tensor(grad: object, dtype_hint: str) -> tf.Tensor | tf.IndexedSlices:
    if isinstance(grad, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(grad))
    if isinstance(grad, tf.Tensor | tf.IndexedSlices):
        return grad
    return tf.convert_to_tensor(grad, dtype_hint=dtype_hint)


def _checked(grad: Grad, weight: Weight) -> Grad:
    """`grad` as real numbers in the dtype of computation, with its weight's static shape."""
    if not weight.is_trained and not weight.is_overwritten:
        raise ValueError(
            f"Only a floating-point or complex weight can be trained. Received a gradient for "
            f"{weight.label!r} of dtype {weight.dtype}. Leave it out, or pass `None` for it."
        )

    def converted(values: tf.Tensor, shape: tuple[int | None, ...]) -> tf.Tensor:
        values = tf.convert_to_tensor(values)
        if weight.is_complex:
            values = as_real(tf.cast(values, weight.dtype))
        if values.dtype.name != weight.compute_dtype:
            values = tf.cast(values, weight.compute_dtype)
        if values.shape == shape or shape == (None,):
            return values
        if not values.shape.is_compatible_with(shape):
            raise ValueError(
                f"The gradient of {weight.label!r} must have its shape, {weight.shape}. Received: "
                f"shape {values.shape}. Check that gradients and variables are in the same order."
            )
        values.set_shape(shape)
        return values

    grad = _as_tensor(grad, weight.dtype if weight.is_complex else weight.compute_dtype)
    if not isinstance(grad, tf.IndexedSlices):
        return converted(grad, weight.shape)
    values = converted(grad.values, (None, *weight.shape[1:]))
    return tf.IndexedSlices(values, grad.indices, grad.dense_shape)


def _inside(slices: tf.IndexedSlices, weight: Weight) -> tuple[Rows, tf.Tensor]:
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
