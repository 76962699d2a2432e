"""The objects that the mixin works with, and the variables that they add to Keras's."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends import backend
from tfgradkit.bridge.filling import fill
from tfgradkit.engine.guard import Observer
from tfgradkit.optimizers import averaging, live, migration, repacking, settings, start
from tfgradkit.optimizers.arguments import Rescaling
from tfgradkit.optimizers.calls import Counts
from tfgradkit.optimizers.checkpoint_nodes import CheckpointNodes
from tfgradkit.optimizers.guard import Guard
from tfgradkit.optimizers.hooks import Hooks
from tfgradkit.optimizers.origin import Origin
from tfgradkit.optimizers.saving import Saver
from tfgradkit.optimizers.stages import Stages


class Parts:
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self.hooks, self.replicas = Hooks(optimizer), backend.Replicas(optimizer)
        with keras.name_scope(optimizer.name, caller=optimizer):
            self.guard, self.counts = Guard(self.replicas), Counts(self.replicas)
            self.rescaling = Rescaling()
        self._own = [self.rescaling.log_scale, self.guard.skipped_steps, self.guard.status]
        self._own.append(self.counts.given)
        self.saver = Saver(
            Origin(optimizer, self.hooks, self.rescaling), self._counters, self.replicas
        )
        self.nodes = CheckpointNodes(optimizer, self.saver)
        self.observers: list[Observer] = []
        self.stages: Stages | None = None  # Once they are complete.
        self.epoch_end: averaging.EpochEnd | None = None

    def build(self, stages: Stages, build_rule: Callable[[list[Variable]], None]) -> None:
        def create() -> None:
            optimizer = self._optimizer
            with backend.steady_names(), keras.name_scope(optimizer.name, caller=optimizer):
                stages.build(build_rule, self.replicas, self.hooks.in_rule)
                self.saver.built(stages, self.guard.build(stages.plan))

        self.replicas.create(create, stages.plan.device)
        self.stages = stages
        self._start = self.replicas.create(
            lambda: start.Start(stages, self._counters(), self.hooks.rule_name)
        )
        self.nodes.built([weight.variable for weight in stages.plan.weights])
        for observer in self.observers:
            self._bind(observer)

    def add_later(self, variable: keras.Variable) -> None:
        """The rule has made it after the build."""
        self.replicas.create(lambda: self._start.note(variable))
        self.saver.fill_new_variables()

    def reset(self) -> None:
        self.saver.clear()
        start.clear_counts(self._counters())
        if self.stages:
            self._start.restore()
            fill(self.guard.faults, False)
        self.guard.warned, self.epoch_end = False, None

    def variables(self) -> list[keras.Variable]:
        """Keras's loss scaler saves these by their order, so that is part of the format."""
        return [*self.stages.own, self.guard.faults, *self._own] if self.stages else [*self._own]

    def set_values(self, values: Sequence[np.ndarray], stock_count: int) -> None:
        """For `set_weights`. A stock optimizer has the first `stock_count` of the variables."""
        optimizer, stages = self._optimizer, self.stages
        if stages and not stages.weights:  # Keras builds it so for a legacy `.h5` file.
            values = values[:stock_count]
        variables = optimizer.variables
        expected, given = ([tuple(np.shape(x)) for x in side] for side in (variables, values))
        if not stages or given != expected[: len(given)]:
            raise ValueError(
                f"Expected a built optimizer, and values of the shapes of its {len(expected)} "
                f"`variables`. Received {len(given)} values, with built={optimizer.built}."
            )
        is_stocks = len(given) == stock_count and not any(map(repacking.is_codes, values))
        if is_stocks and (stages.window or stages.packed):
            if archive := migration.of_stock(values, optimizer, ""):
                self.saver.load(archive)
            return
        repacking.check_forms(values, variables)
        values = migration.current_values(values, variables) if given == expected else values
        for variable, value in zip(variables, values):
            variable.assign(value)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        self._bind(observer)
        self.observers.append(observer)
        return lambda: self.observers.remove(observer)

    def settings(self) -> settings.Values:
        """What a step that is traced now would hold."""
        optimizer, rate = self._optimizer, _keras.rate_source(self._optimizer)
        schedules = [rate] if _keras.rate_variable(optimizer) is None else []
        schedules += live.schedules(optimizer).values()
        own = [rate, self.stages and self.stages.exclusions_loaded, *self.observers]
        return own + settings.of(optimizer, *optimizer.clip, *schedules)

    def end_epoch(self) -> None:
        stages = self.stages
        if stages and stages.averages and stages.window and backend.peek(stages.window.calls):
            self.epoch_end = averaging.EpochEnd(stages.weights, stages.averages)

    def undo_swap(self) -> None:
        end, self.epoch_end = self.epoch_end, None
        if end and backend.is_eager():
            end.undo_swap()

    def measures_pieces(self) -> bool:
        wanted = any(observer.wants_pieces for observer in self.observers)
        return wanted and bool(backend.setting(self.counts.given))

    def _bind(self, observer: Observer) -> None:
        if stages := self.stages:
            backend.eagerly(lambda: observer.bind(stages.plan), stages.plan.device)

    def _counters(self) -> dict[str, keras.Variable]:
        of_keras = [_keras.step_counter(self._optimizer), _keras.rate_variable(self._optimizer)]
        named = zip(migration.COUNTERS, [*of_keras, *self._own])
        return {name: x for name, x in named if x is not None}
