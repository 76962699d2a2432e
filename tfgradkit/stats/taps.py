"""Getting gradients to an observer: from a `gk` optimizer, a stock one, or a plain list."""

import functools
from collections.abc import Callable, Sequence

import keras

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.core.weights import Weight
from tfgradkit.engine.guard import Observer, unguarded
from tfgradkit.optimizers import GradientMixin
from tfgradkit.optimizers.loss_scale import require_twin, rules

_TAP = "_tfgradkit_tap"


def innermost(optimizer: keras.Optimizer) -> list[keras.optimizers.Optimizer]:
    """The optimizers that hold the update rules, inside any of Keras's wrappers."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"Expected a Keras optimizer. Received: {optimizer!r}")
    return rules(optimizer)


class Feeder:
    """Shows `observer` lists of gradients as a `gk` optimizer would."""

    def __init__(self, weights: Sequence[Weight], observer: Observer) -> None:
        self.plan, self._observer = backend.new_plan(weights), observer
        backend.eagerly(functools.partial(observer.bind, self.plan), self.plan.device)

    def __call__(
        self,
        grads: Sequence[Grad],
        variables: Sequence[Variable] | None,
        step: int | Array = 0,
        rate: float | Array = 0.0,
    ) -> None:
        with self.plan.arithmetic.on(self.plan.device):
            gradient = gradients.pack(self.plan, gradients.by_position(self.plan, grads, variables))
            self._observer.observe(unguarded(gradient, step, rate))


class _StockTap:
    """One pair of hooks on a stock optimizer, so that observers can leave in any order."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._feeders: dict[Observer, Feeder | None] = {}
        self._undo = _keras.tap_stock_optimizer(
            optimizer, self._bind, self._observe, **{_TAP: self}
        )

    def add(self, observer: Observer) -> Callable[[], None]:
        def remove() -> None:
            del self._feeders[observer]
            if not self._feeders:
                self._undo()

        self._feeders[observer] = None
        if self._optimizer.built:
            self._bind()
        return remove

    def _bind(self) -> None:
        for observer, feeder in self._feeders.items():
            self._feeders[observer] = feeder or Feeder(
                gradients.describe(_keras.weights_of(self._optimizer)), observer
            )

    def _observe(self, grads: Sequence[Grad], variables: Sequence[Variable]) -> None:
        for feeder in filter(None, self._feeders.values()):
            feeder(grads, variables, self._optimizer.iterations, self._optimizer.learning_rate)


def tap(optimizer: keras.optimizers.Optimizer, observer: Observer) -> Callable[[], None]:
    """Shows `observer` each update of an innermost optimizer. Returns what undoes that."""
    if isinstance(optimizer, GradientMixin):
        return optimizer.add_observer(observer)
    replicas = backend.replicas_of(optimizer)
    if optimizer.gradient_accumulation_steps or replicas > 1:
        require_twin(
            optimizer,
            "Under replicas or accumulation, a stock optimizer never holds the whole gradient, "
            "so it has no statistics.",
        )
    return (getattr(optimizer, _TAP, None) or _StockTap(optimizer)).add(observer)
