"""The train function of a model that steps a twin: Keras's own, with the guard around it."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence

import keras

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit._types import Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import snapshots
from tfgradkit.core.checks import listed
from tfgradkit.core.weights import path_of
from tfgradkit.optimizers import LossScaleOptimizer, loss_scale, settings
from tfgradkit.optimizers.mixin import GradientMixin, parts_of
from tfgradkit.training import state
from tfgradkit.training.epoch_hook import EpochHook
from tfgradkit.training.train_step import TrainStep

Around = Callable[[Callable[[Nest], Logs], Nest], Nest]

_STEPS_PER_CHECK = 32  # A check makes the host wait for the device.
_MOST_RETRACES_IN_A_ROW = 10
_MOST_TRIALS = 8


def _make_train_function(make: Callable[..., object], model: keras.Model, force: bool) -> object:
    """Leaves alone a model whose step is Keras's own and whose optimizer is a stock one."""
    is_new = (force or model.train_function is None) and not backend.is_threaded(model)
    result = make(model, force)
    # Where a step is given all its state, it has no twin that the model does not hold.
    may_hide_twins = not (_keras.has_stock_step(model) or backend.threads_state)
    if is_new and (_twins_held_by(model) or may_hide_twins or _needs_threading(model)):
        model.train_function = GuardedFunction(model, _Family(make, model.train_step))
        if isinstance(getattr(model, "optimizer", None), LossScaleOptimizer):
            _keras.save_with_compiled_optimizer(model)
    return result


def _needs_threading(model: keras.Model) -> bool:
    """Whether a stock optimizer's step has state or a refusal that Keras's function would lose."""
    if not backend.threads_state:
        return False
    is_tapped = any(map(_keras.tap_of, loss_scale.rules(model.optimizer)))
    return is_tapped or isinstance(model.train_step, TrainStep)


def install() -> None:
    _keras.wrap_make_train_function(_make_train_function)


def another(
    model: keras.Model, function: object, around: Around, extras: Sequence[Variable]
) -> Callable[[Iterator[Nest]], Nest]:
    """Like the model's train `function`, for one batch. Its step is `around(step, data)`.

    `extras` are variables that it is known to use beside the model's.
    """
    if isinstance(function, GuardedFunction):
        return GuardedFunction(model, function.family, around, extras).run
    step = functools.partial(around, backend.as_stateful(model, model.train_step))
    return backend.train_function(model, step, type(model).make_train_function, extras, True)


def is_one_batch(iterator: Iterator[Nest]) -> bool:
    """Whether the caller is `train_on_batch`, and not `fit`."""
    return ".train_on_batch." in getattr(iterator, "__qualname__", "")


def _twins_held_by(model: keras.Model) -> list[GradientMixin]:
    """A train step's own `tf.function` is traced once, so not every twin can be seen at work."""
    held = [model.optimizer] if _keras.has_stock_step(model) else snapshots.leaves(vars(model))
    rules = [
        x for each in held if isinstance(each, keras.Optimizer) for x in loss_scale.rules(each)
    ]
    return [rule for rule in rules if isinstance(rule, GradientMixin)]


@dataclasses.dataclass
class _Family:
    """What the functions for one `compile` share."""

    make: Callable[..., object]
    step: Callable[..., Nest]
    twins: dict[int, GradientMixin] = dataclasses.field(default_factory=dict)
    graphs: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    trials_left: int = _MOST_TRIALS


class GuardedFunction:
    def __init__(
        self,
        model: keras.Model,
        family: _Family,
        around: Around | None = None,
        extras: Sequence[Variable] = (),
    ) -> None:
        self._model, self.family, self._alarm, self._around = model, family, _Alarm(), around
        self._extras = [*extras, *self._alarm.variables]
        family.twins.update({id(twin): twin for twin in _twins_held_by(model)})
        self._unchecked_steps = self._retraces_in_a_row = 0
        self._renew()

    def _renew(self) -> None:
        step = functools.partial(self._around, self._step) if self._around else self._step
        self._function = backend.train_function(
            self._model, step, self.family.make, self._extras, bool(self._around)
        )
        self._seed_offset: int | None = None
        self._traced_with: settings.Values | None = None
        self._has_traced = self._just_traced = False

    def _step(self, data: Nest) -> Logs:
        """In each replica: the model's own `train_step`, inside the guard."""
        twins = self.family.twins
        if self._seed_offset is None:
            self._seed_offset = next(self.family.graphs)
        backend.shift_graph_seed(self._seed_offset)
        with state.begun(self._model) as (guard, applied):
            logs = backend.as_stateful(self._model, self.family.step)(data)
            twins.update({id(twin): twin for twin in applied})
            if twins:
                guard.settle()
                self._alarm.set_by(guard)
        if not backend.is_eager():
            if guard.missed_some and not self._has_traced:
                self._token = backend.trace_again()
            self._has_traced = self._just_traced = True
        return logs

    def __call__(self, *args: Nest) -> Nest:
        return backend.call_train_function(self._model, self.run, *args)

    def run(self, iterator: Iterator[Nest]) -> Logs:
        model, twins = self._model, self.family.twins
        batches = self._after_trial(iterator)
        self._follow_settings()
        for twin in twins.values():
            parts_of(twin).epoch_end = None
        logs = self._function(batches)
        if twins:
            if self._just_traced:
                self._traced_with, self._just_traced = self._settings(), False
            EpochHook.of(model).once = self._end_epoch
            self._unchecked_steps += model.steps_per_execution
            if self._unchecked_steps >= _STEPS_PER_CHECK or is_one_batch(iterator):
                self._check()
        return logs

    def _after_trial(self, iterator: Iterator[Nest]) -> Iterator[Nest]:
        """Shows a prepared step its first batches, until one tells whether they can be split."""
        family, step = self.family, self.family.step
        if not (family.trials_left and isinstance(step, TrainStep) and step.splits()):
            return iterator
        batch = next(iterator)
        first = batch if self._around else backend.batches_in(self._model, batch)[0]
        is_settled = step.try_out(backend.shares(self._model, first)[0])
        family.trials_left = 0 if is_settled else family.trials_left - 1
        return itertools.chain([batch], iterator)

    def _settings(self) -> settings.Values:
        step, twins = self.family.step, self.family.twins.values()
        own = [step.rewound] if isinstance(step, TrainStep) else []
        return [*own, *(x for twin in twins for x in parts_of(twin).settings())]

    def _follow_settings(self) -> None:
        """A graph holds the settings that it was traced with, so a change needs a new one."""
        if self._traced_with is None or settings.same(self._traced_with, self._settings()):
            self._retraces_in_a_row = 0
            return
        self._retraces_in_a_row += 1
        if self._retraces_in_a_row >= _MOST_RETRACES_IN_A_ROW:
            raise ValueError(
                f"A setting of the optimizer has changed before each of {self._retraces_in_a_row} "
                "steps in a row, and each change traces the step again. Give it a variable or a "
                "schedule, change it once an epoch, or compile with `run_eagerly=True`."
            )
        self._renew()

    def _end_epoch(self) -> None:
        self._check()
        for twin in self.family.twins.values():
            parts_of(twin).end_epoch()

    def _check(self) -> None:
        """Gives the warnings and errors that a step cannot give under XLA."""
        self._unchecked_steps, twins = 0, self.family.twins.values()
        for twin in twins:
            twin.raise_if_stalled()
        loss_scale.raise_if_exhausted(getattr(self._model, "optimizer", None))
        if self._alarm.has_gone_off() and not any(backend.peek(x.skipped_steps) for x in twins):
            warnings.warn(
                f"A batch would have left a NaN or an infinity among {listed(self._alarm.paths)}, "
                "so it was kept out of them. Check the inputs for huge values.",
                stacklevel=2,
            )


class _Alarm:
    """Tells the host, once, that the first replica's moving statistics had to be put back."""

    def __init__(self) -> None:
        # Otherwise it waits for a step to show the device.
        self.variables = [backend.new_variable("alarm", "bool")] if backend.threads_state else []
        self._silenced = False
        self.paths: list[str] = []

    def set_by(self, guard: state.StateGuard) -> None:
        if not (held := guard.snapshot.held) or not backend.is_first_replica():
            return
        self.paths = [path_of(x.variable) for x in held]
        if not self.variables:
            device = backend.form_of(held[0].copy)[2]
            self.variables = [
                backend.eagerly(lambda: backend.new_variable("alarm", "bool"), device)
            ]
        backend.assign(self.variables[0], backend.read(self.variables[0]) | guard.spoiled)

    def has_gone_off(self) -> bool:
        if self._silenced or not self.paths:
            return False
        self._silenced = bool(backend.peek(self.variables[0]))
        return self._silenced
