"""The objects that the mixin works with, and the variables that they add to Keras's."""

from __future__ import annotations

from collections.abc import Callable

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends import backend
from tfgradkit.engine.guard import Observer
from tfgradkit.optimizers.arguments import Rescaling
from tfgradkit.optimizers.calls import Counts
from tfgradkit.optimizers.guard import Guard
from tfgradkit.optimizers.hooks import Hooks
from tfgradkit.optimizers.migration import COUNTERS
from tfgradkit.optimizers.saving import Saver
from tfgradkit.optimizers.stages import Stages


class Parts:
    def __init__(
        self, optimizer: keras.Optimizer, load_list: Callable[[list[np.ndarray]], None]
    ) -> None:
        self._optimizer = optimizer
        self.hooks, self.replicas = Hooks(optimizer), backend.Replicas(optimizer)
        with keras.name_scope(optimizer.name, caller=optimizer):
            self.guard, self.counts = Guard(self.replicas), Counts(self.replicas)
            self.rescaling = Rescaling()
        self._own = [self.rescaling.log_scale, self.guard.skipped_steps, self.guard.status]
        self._own.append(self.counts.given)
        self.saver = Saver(self.hooks.rule_name, self._counters, self.replicas)
        self.checkpointed = backend.Checkpointed(self.saver.archive, self.saver.load, load_list)
        self.observers: list[Observer] = []
        self.stages: Stages | None = None  # Once they are complete.

    def build(self, stages: Stages, build_rule: Callable[[list[Variable]], None]) -> None:
        def create() -> None:
            optimizer = self._optimizer
            with backend.steady_names(), keras.name_scope(optimizer.name, caller=optimizer):
                stages.build(build_rule, self.replicas, self.hooks.in_rule)
                self.saver.built(stages, self.guard.build(stages.plan))

        self.replicas.create(create, stages.plan.device)
        self.stages = stages
        for observer in self.observers:
            self._bind(observer)

    def variables(self) -> list[keras.Variable]:
        """Keras's loss scaler saves these by their order, so that is part of the format."""
        return [*self.stages.own, self.guard.faults, *self._own] if self.stages else [*self._own]

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        self._bind(observer)
        self.observers.append(observer)
        return lambda: self.observers.remove(observer)

    def measures_pieces(self) -> bool:
        wanted = any(observer.wants_pieces for observer in self.observers)
        return wanted and bool(backend.peek(self.counts.given))

    def _bind(self, observer: Observer) -> None:
        if stages := self.stages:
            backend.eagerly(lambda: observer.bind(stages.plan), stages.plan.device)

    def _counters(self) -> dict[str, keras.Variable]:
        of_keras = [_keras.step_counter(self._optimizer), _keras.rate_variable(self._optimizer)]
        return {name: x for name, x in zip(COUNTERS, [*of_keras, *self._own]) if x is not None}
