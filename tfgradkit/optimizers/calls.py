"""What one replica brings to one call of the optimizer, and the checks on it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import keras
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.plan import Plan

if TYPE_CHECKING:
    from tfgradkit.optimizers.loss_scale import DynamicScale

_COUNT_FORGOTTEN = (
    "This optimizer has been given pieces with `weight`, and now got one without, which would "
    "change the run. Pass `weight=` every time, or call `gk.prepare(model)` again after loading."
)


@dataclasses.dataclass(frozen=True)
class Extras:
    """What Keras's `apply` has no argument for. It goes around a subclass's override of it."""

    optimizer: keras.Optimizer | None = None
    count: float | Array | None = None
    scale: DynamicScale | None = None


_extras: contextvars.ContextVar[Extras | None] = contextvars.ContextVar("extras", default=None)


def extras_for(optimizer: keras.Optimizer) -> Extras:
    extras = _extras.get()
    return extras if extras and extras.optimizer is optimizer else Extras(optimizer)


@contextlib.contextmanager
def carrying(
    optimizer: keras.Optimizer,
    count: float | Array | None = None,
    scale: DynamicScale | None = None,
) -> Iterator[None]:
    old = extras_for(optimizer)
    token = _extras.set(
        Extras(optimizer, old.count if count is None else count, scale or old.scale)
    )
    try:
        yield
    finally:
        _extras.reset(token)


_noted: contextvars.ContextVar[list[keras.Optimizer] | None] = contextvars.ContextVar(
    "twins", default=None
)


@contextlib.contextmanager
def noting_twins() -> Iterator[list[keras.Optimizer]]:
    """Around a step whose moving statistics are guarded: collects the twins that it applies."""
    own: list[keras.Optimizer] = []
    outer, token = _noted.get(), _noted.set(own)
    try:
        yield own
    finally:
        _noted.reset(token)
        if outer is not None:
            outer += own


def note(optimizer: keras.Optimizer) -> bool:
    """Returns whether the call is inside such a step."""
    if (twins := _noted.get()) is not None:
        twins.append(optimizer)
    return twins is not None


def warn_of_missing(plan: Plan, grads: Sequence[Grad], variables: Sequence[Variable]) -> None:
    """As Keras does, warns of `None` gradients, and refuses a call that has nothing else."""
    missing = [plan.weights[plan.position(v)].label for g, v in zip(grads, variables) if g is None]
    if len(missing) == len(grads):
        raise ValueError("No gradients provided for any variable. Does the loss depend on them?")
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {checks.listed(missing)}, so they are left "
            "alone. Does the loss depend on them?",
            stacklevel=2,
        )


def warn_of_dense_tables(plan: Plan, entries: Sequence[Grad], all_lazy: bool) -> None:
    """`lazy=True` covers every weight, so only those that must be tables are named."""
    tables = [
        weight.label
        for weight, settings, entry in zip(plan.weights, plan.settings, entries)
        if settings.lazy and entry is not None and not backend.is_sparse(entry)
        if not all_lazy or len(entries) == 1 or "embedding" in weight.path.rpartition("/")[2]
    ]
    if not backend.has_sparse_gradients and any(settings.lazy for settings in plan.settings):
        raise ValueError(
            "`lazy=True` has no meaning on JAX, where every gradient is dense. Leave it out, or "
            "train with KERAS_BACKEND=tensorflow."
        )
    if tables:
        warnings.warn(
            f"The gradient of the lazy {checks.listed(tables)} arrived dense, so every row is "
            "updated. A regularizer, a tied output layer or a cast of the table does that.",
            stacklevel=2,
        )


class Counts:
    """Turns either convention, Keras's or `weight=`, into a mean gradient and its count."""

    def __init__(self, replicas: backend.Replicas) -> None:
        self._replicas = replicas
        self.given = backend.new_variable("counts_given", "bool")

    def counted(self, gradient: Gradient, count: float | Array | None, combines: bool) -> Gradient:
        """An optimizer that `combines` pieces and has been given a count needs one always."""
        if combines and backend.setting(self.given) != (count is not None):
            if count is None:
                raise ValueError(_COUNT_FORGOTTEN)
            self._replicas.create(lambda: self.given.assign(True))
        if combines and count is not None and backend.threads_state:
            backend.assign(self.given, True)
        if count is None:  # Keras's losses have divided by the number of replicas.
            replicas = self._replicas.count
            return gradient.but(count=1 / replicas, factor=gradient.factor * replicas)
        if isinstance(count, numbers.Real):
            return gradient.but(count=gradient.number(checks.number("weight", count, at_least=0)))
        number = gradient.number(count)
        if not backend.take_shape(number, ()):
            raise ValueError(
                "`weight` must be one number: the piece's count of examples or tokens. Received a "
                f"tensor of shape {number.shape}. Pass its sum."
            )
        return gradient.but(count=ops.where(number >= 0, number, math.nan))

    def confirmed(self, gradient: Gradient, may_raise: bool = True) -> Gradient:
        """A step traced before counted state was loaded finds out only as it runs.

        Under XLA, and where raising would make a GPU wait, the update is skipped instead.
        """
        if not isinstance(gradient.count, float) or backend.is_eager():
            return gradient
        count, right = gradient.number(gradient.count), ~backend.read(self.given)
        if may_raise and not backend.inside_xla():
            return gradient.but(count=backend.require(right, count, _COUNT_FORGOTTEN))
        return gradient.but(count=ops.where(right, count, math.nan))
