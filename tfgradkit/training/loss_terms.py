"""A compiled model's losses, and what they divide by, which is a piece's count."""

import dataclasses
import functools
import operator

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend


@dataclasses.dataclass
class Term:
    """One output's loss."""

    name: str
    value: Array
    loss_weight: float
    divisor: Array | None  # `None` for a sum.
    depends_on: tuple[int, ...]  # The masks and sample weights that the divisor counts.
    objection: str | None  # Why its pieces cannot be combined.


def as_wide(value: float | Array) -> Array:
    """In the dtype of counts and summed losses."""
    return backend.exactly_as(value, backend.held_dtype("float64"))


def losses(
    model: keras.Model, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest
) -> tuple[list[Term], Array]:
    """Each output's loss, and the total as Keras's train step has it."""
    terms: list[Term] = []
    with _keras.losses_wrapped(model, functools.partial(_measure, terms)):
        return terms, _keras.total_loss(model, x, y, y_pred, sample_weight)


def _measure(
    terms: list[Term],
    loss: keras.Loss,
    loss_weight: float | None,
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Array | None,
) -> Array:
    """Computes `loss` as Keras does, and adds what it divided by to `terms`."""
    per_element, call = [], loss.call

    def recording(*args: Nest) -> Array:
        per_element.append(call(*args))
        return per_element[-1]

    with _keras.patched(loss, call=recording):
        value = loss(y_true, y_pred, sample_weight)
    term = Term(
        loss.name,
        ops.cast(value, keras.config.floatx()),
        1.0 if loss_weight is None else loss_weight,
        None,
        (),
        None,
    )
    terms.append(term)
    if not per_element or per_element[0].shape == ():
        term.objection = f"the loss {loss.name!r} gives one number for a batch, not one per example"
    elif loss.reduction in (None, "none"):
        term.objection = f"the loss {loss.name!r} has no reduction"
    elif loss.reduction != "sum":
        masks = [m for m in map(_keras.mask_of, (y_pred, per_element[0])) if m is not None]
        weights = sample_weight if loss.reduction == "mean_with_sample_weight" else None
        term.divisor = _divisor(loss.reduction, per_element[0], masks, weights)
        term.depends_on = tuple(id(x) for x in (*masks, weights) if x is not None)
    return value


def _divisor(reduction: str, values: Array, masks: list[Array], weights: Array | None) -> Array:
    size = as_wide(ops.size(values))
    counted = [as_wide(x) for x in (*masks, weights) if x is not None]
    if not counted:
        return size
    # Keras lines up tensors whose ranks differ by a last axis of 1.
    rank = max(len(x.shape) for x in counted)
    product = functools.reduce(
        operator.mul, [x if len(x.shape) == rank else x[..., None] for x in counted]
    )
    if reduction == "mean_with_sample_weight":
        return ops.sum(product)
    return ops.divide_no_nan(ops.sum(product) * size, as_wide(ops.size(product)))


def is_sum(terms: list[Term]) -> bool:
    return bool(terms) and all(term.divisor is None and not term.objection for term in terms)


def objection(model: keras.Model, terms: list[Term], added_losses: int) -> str | None:
    """Why no single count makes pieces add up to the whole batch, if that is so."""
    if type(model).compute_loss is not keras.Model.compute_loss:
        return "it has a `compute_loss` of its own, whose divisor is unknown"
    if reasons := [term.objection for term in terms if term.objection]:
        return reasons[0]
    divisors = {(term.divisor is None, term.depends_on) for term in terms}
    if len(divisors) > 1:
        return (
            "its outputs' losses divide by different counts (masks, sample weights or reductions)"
        )
    if added_losses and divisors - {(False, ())}:
        return (
            "`add_loss` or an activity regularizer gives a mean over examples, and the compiled "
            "loss is a sum, or a mean over a mask or sample weights"
        )
    return None


def count(terms: list[Term], rows: int | Array) -> Array:
    """The count of a slice of `rows` examples, if its losses are means."""
    if terms and terms[0].divisor is not None and (len(terms) == 1 or terms[0].depends_on):
        return terms[0].divisor
    return as_wide(rows)
