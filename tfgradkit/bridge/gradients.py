"""Between the weights and gradients that users give, sparse ones included, and the engine's."""

from collections.abc import Sequence

from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.core.weights import Weight, labels, path_of
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.plan import LARGEST_STACKED, Group, Plan


def _real_shape(shape: tuple[int | None, ...], dtype: str) -> tuple[int | None, ...]:
    return shape + (2,) * dtype.startswith("complex")


def describe(variables: Sequence[Variable]) -> list[Weight]:
    paths = [path_of(variable) for variable in variables]
    weights = []
    for variable, path, label in zip(variables, paths, labels(paths)):
        shape, dtype, device = backend.form_of(variable)
        weights.append(Weight(variable, path, label, _real_shape(shape, dtype), dtype, device))
    return weights


def describe_gradients(grads: Sequence[Grad]) -> list[Weight]:
    """Weights known only by their gradients, named by position."""
    weights = []
    for position, grad in enumerate(grads):
        grad = backend.as_gradient(0.0 if grad is None else grad, "float32")
        shape = _real_shape(backend.dense_shape(grad), grad.dtype.name)
        weights.append(Weight(None, str(position), str(position), shape, grad.dtype.name))
    return weights


def scaled(grad: Grad, factor: Array) -> Grad:
    """`grad` times `factor`, in at least 32 bits."""

    def times(values: Array) -> Array:
        if values.dtype.name in ("float16", "bfloat16"):
            values = backend.exactly_as(values, "float32")
        return values * backend.exactly_as(factor, values.dtype)

    return backend.map_values(times, backend.as_gradient(grad, "float32"))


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
            earlier, weight = entries[position], plan.weights[position]
            stays = plan.settings[position].slot_dtype == "int8" and weight.size > LARGEST_STACKED
            grad = _checked(grad, weight, stays and earlier is None)
            if earlier is not None:
                dtype = weight.compute_dtype
                grad = backend.exactly_as(earlier, dtype) + backend.exactly_as(grad, dtype)
            entries[position] = grad
    return entries


def pack(plan: Plan, entries: Sequence[Grad]) -> Gradient:
    """Stacks small gradients, and sums repeated rows."""
    touched = {}

    def part(group: Group) -> Part:
        members = []
        for position in group.positions:
            entry = entries[position]
            if entry is None:
                entry = ops.zeros(group.first.shape, group.dtype)
            elif backend.is_sparse(entry):
                rows, values = backend.rows_of(entry, plan.weights[position])
                if not group.stacked:
                    return backend.summed(group, rows, values)
                entry = rows.dense(values)
                if group.settings.lazy:
                    touched[position] = rows.mask()
            members.append(entry)
        return Part(group, group.stack(members))

    given = [entry is not None for entry in entries]
    parts = [plan.at(g, part, g) for g in plan.groups if any(given[i] for i in g.positions)]
    return Gradient(plan, parts, plan.by_group(given).astype(bool), touched=touched)


def as_native(values: Array, weight: Weight) -> Array:
    return backend.as_complex(values[..., 0], values[..., 1]) if weight.is_complex else values


def as_given(part: Part, original: Grad) -> Grad:
    """A lone weight's gradient, in the form and the dtype that it came in."""
    values = as_native(part.values, part.group.first)
    dtype = getattr(original, "dtype", values.dtype).name
    values = backend.exactly_as(values, backend.held_dtype(dtype)) if "float" in dtype else values
    is_sparse = part.rows is not None and backend.is_sparse(original)
    return backend.as_sparse(values, part, original) if is_sparse else values


def _checked(grad: Grad, weight: Weight, may_stay_narrow: bool) -> Grad:
    """`grad` as real numbers in the dtype of computation, with its weight's static shape."""
    if not weight.is_trained and not weight.is_overwritten:
        raise ValueError(
            f"Only a floating-point or complex weight can be trained. Received a gradient for "
            f"{weight.label!r} of dtype {weight.dtype}. Leave it out, or pass `None` for it."
        )
    grad = backend.as_gradient(grad, weight.dtype if weight.is_complex else weight.compute_dtype)
    shape = (None, *weight.shape[1:]) if backend.is_sparse(grad) else weight.shape

    def converted(values: Array) -> Array:
        if weight.is_complex:
            values = backend.as_real(backend.exactly_as(values, weight.dtype))
        stays = may_stay_narrow and values is grad and values.dtype.name == weight.dtype
        if values.dtype.name != weight.compute_dtype and not stays:
            values = backend.exactly_as(values, weight.compute_dtype)
        if not backend.take_shape(values, shape):
            raise ValueError(
                f"The gradient of {weight.label!r} must have its shape, {weight.shape}. Received: "
                f"shape {values.shape}. Check that gradients and variables are in the same order."
            )
        return values

    return backend.map_values(converted, grad)
