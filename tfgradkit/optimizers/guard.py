"""Counting the updates that were skipped, and telling the user."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import snapshots
from tfgradkit.core.checks import listed
from tfgradkit.core.holders import holders
from tfgradkit.core.weights import path_of
from tfgradkit.engine.guard import Decision, Status, count_skip
from tfgradkit.engine.plan import Plan


class Skip(NamedTuple):
    """A skipped update: how many had been applied before it, and the weights at fault."""

    step: int
    paths: list[str]


def stall_message(streak: int, limit: int | None, paths: list[str] | None) -> str:
    return (
        f"Training has stalled: {streak} updates in a row were skipped, and "
        f"`max_consecutive_skips` is {limit}. {_cause(paths)} Check the inputs for NaN, lower the "
        "learning rate, or clip."
    )


def _cause(paths: list[str] | None) -> str:
    if paths == []:
        return (
            "The rate was not finite, a variable or a schedule gave a setting out of its range, "
            "the `weight` of a piece was invalid or missing, or `SkipSpikes` saw a spike."
        )
    place = f" in {listed(paths)}" if paths else ""
    return f"The gradient was NaN, infinite or too large to square{place}."


def _statistics_at_risk(plan: Plan) -> str:
    layers = [x for owner in holders(plan.weights, keras.Layer) for x in _keras.all_layers(owner)]
    paths = {
        path_of(variable): None
        for layer in layers
        if layer.trainable and _keras.has_training_mode(layer)
        for variable in snapshots.variables_of(vars(layer))
        if backend.is_statistic(variable)
    }
    if not paths:
        return ""
    return (
        f" The batch may have left NaNs in {listed(paths)}, which the forward pass assigns. To "
        "protect them, put the step inside `with gk.guard_state(model):`."
    )


class Guard:
    def __init__(self, replicas: backend.Replicas) -> None:
        self._replicas, self.host = replicas, backend.Host()
        self.skipped_steps = backend.new_variable("skipped_steps", "int64")
        self.status = backend.new_variable("skip_status", "int64", [len(Status._fields)])
        self.warned = False
        self.covers_model = False  # Whether the latest step guards moving statistics too.

    def build(self, plan: Plan) -> keras.Variable:
        self._plan = plan
        self.faults = backend.new_variable("skip_faults", "bool", [len(plan)])
        return self.faults

    def record(
        self,
        decisions: Sequence[Decision],
        routine: Sequence[Array],
        limit: int | None,
        after: Sequence[Variable],
    ) -> None:
        """Counts a skip, and warns or raises once `after` are written, unless XLA is compiling."""
        under_xla = backend.inside_xla()

        def count(decision: Decision, routine: Array) -> tuple[Array, Array, Array]:
            old = Status(*ops.unstack(backend.read(self.status)))
            status = count_skip(old, decision, limit, routine)
            faults = ops.where(decision.skipped, decision.faults(), backend.read(self.faults))
            numbers, skips = ops.stack(status), ops.cast(decision.skipped, status.step.dtype)
            backend.assign(self.status, numbers if under_xla else _settled(numbers))
            backend.assign(self.faults, faults)
            backend.assign(self.skipped_steps, backend.read(self.skipped_steps) + skips)
            return numbers, faults, status.owes_error > 0

        def count_and_report() -> None:
            *inputs, stalled = self._replicas.each(count, decisions, routine)[0]
            self.host.report(
                lambda numbers, faults: self._review(Status(*numbers), faults, limit),
                inputs,
                stalled,
                stall_message((limit or 0) + 1, limit, None),
                [*after, self.status, self.faults, self.skipped_steps],
            )

        if under_xla:
            self._replicas.each(count, decisions, routine)
        else:
            backend.when(decisions[0].applied, count_and_report, holds=False)

    def raise_if_stalled(self, step: int, limit: int | None) -> None:
        numbers = backend.peek(self.status)
        status = Status(*numbers)
        if status.owes_warning or status.owes_error:
            self._replicas.create(lambda: self.status.assign(_settled(numbers)))
        if limit is not None and status.step == step and status.streak > limit:
            status = status._replace(owes_error=1)
        if error := self._review(status, backend.peek(self.faults), limit):
            raise backend.StepError(error)

    def last_skip(self) -> Skip | None:
        if not backend.peek(self.skipped_steps):
            return None
        step = int(Status(*backend.peek(self.status)).step)
        return Skip(step, self._paths(backend.peek(self.faults)))

    def _review(self, status: Status, faults: np.ndarray, limit: int | None) -> str:
        """Warns if that is owed, and returns the message of the error that is, or nothing."""
        if status.owes_warning and not self.warned:
            self.warned = True
            warnings.warn(
                f"An update was skipped at step {status.step}. {_cause(self._paths(faults))} "
                "`optimizer.skipped_steps` counts further skips."
                + ("" if self.covers_model else _statistics_at_risk(self._plan)),
                stacklevel=2,
            )
        if limit is None or not status.owes_error:
            return ""
        return stall_message(max(status.streak, limit + 1), limit, self._paths(faults))

    def _paths(self, faults: np.ndarray) -> list[str]:
        at_fault = self._plan.by_position(faults)
        return [weight.label for weight, fault in zip(self._plan.weights, at_fault) if fault]


def _settled(status: Array) -> Array:
    return status * np.array(Status(streak=1, step=1, owes_warning=0, owes_error=0))
