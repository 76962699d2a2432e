"""A model's train function during one `fit` with statistics callbacks."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Protocol

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend
from tfgradkit.stats.spikes import Call
from tfgradkit.stats.watch import Reading, Watch
from tfgradkit.training import fitting
from tfgradkit.training.epoch_hook import EpochHook

# What this replica's step has given the metric `loss`: each value, and its count.
_given: contextvars.ContextVar[list | None] = contextvars.ContextVar("losses", default=None)


class Listener(Protocol):
    def watches(self) -> list[Watch]: ...
    def added_logs(self, logs: Logs) -> Logs: ...
    def stop(self) -> None: ...


@dataclasses.dataclass
class _Traced:
    """The latest watched function. The plain one keeps it, so `compile` drops the two together."""

    watches: list[Watch]
    function: Callable[..., Nest]


class Session:
    """Adding to the train function's result reaches every callback, whatever their order."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._fit, self._plain = model, _fit_of(model), model.train_function
        self._listeners: list[Listener] = []
        self.added_keys: set[str] = set()
        # Batches that were read early, each with its iterator. Holding an iterator for longer
        # can block the garbage collector for a minute, while TensorFlow waits for its thread.
        self._ahead: list[tuple[Nest, Iterator[Nest]]] = []
        self.begin_epoch(0, None)

    def begin_epoch(self, epoch: int, batches: int | None) -> None:
        self._epoch, self._batch, self._batches = epoch, 0, batches

    @staticmethod
    def of(model: keras.Model) -> Session:
        """The one for the `fit` that is running."""
        if isinstance(session := model.train_function, Session):
            if session._fit is _fit_of(model):
                return session
            session.close()  # An interrupt kept `on_train_end` from running.
        model.make_train_function()
        model.train_function = session = Session(model)
        EpochHook.of(model).added_keys = session._final_readings
        return session

    def join(self, listener: Listener) -> None:
        if listener not in self._listeners:
            self._listeners.append(listener)

    def spare_watches(self) -> list[Watch]:
        """Those that need no new trace, and that no other callback has taken."""
        traced = getattr(self._plain, "watched", None)
        return [x for x in traced.watches if x not in self._watches()] if traced else []

    def _watches(self) -> list[Watch]:
        return [watch for listener in self._listeners for watch in listener.watches()]

    def __call__(self, *args: Nest) -> Nest:
        if _fit_of(self._model) is not self._fit:
            self.close()
        elif fitting.is_one_batch(args[-1]):
            for watch in self._watches():
                watch.detach()
        else:
            return backend.call_train_function(self._model, self._run, *args)
        return self._plain(*args)

    def _run(self, iterator: Iterator[Nest]) -> Logs:
        watches = self._watches()
        try:
            logs = self._step(watches, iterator)
            # Each batch has to pass the host, so the steps are not run in one graph.
            with contextlib.suppress(StopIteration):
                for _ in range(self._model.steps_per_execution - 1):
                    logs = self._step(watches, iterator)
            for listener in self._listeners:
                logs |= (added := listener.added_logs(logs))
                self.added_keys.update(added)
        except backend.END_OF_DATA:
            raise
        except BaseException:
            self.close()
            raise
        return logs

    def _upcoming(self, iterator: Iterator[Nest]) -> Nest:
        """The next batch, which stays in `_ahead`."""
        if not self._ahead or self._ahead[0][1] is not iterator:
            self._ahead = []
            self._ahead = [(x, iterator) for x in backend.batches_in(self._model, next(iterator))]
        return self._ahead[0][0]

    def _step(self, watches: list[Watch], iterator: Iterator[Nest]) -> Logs:
        function, batch = self._function_for(watches), self._upcoming(iterator)
        del self._ahead[0]

        def next_batch() -> Nest | None:
            with contextlib.suppress(StopIteration):
                if self._batch + 1 < (self._batches or math.inf):
                    return self._upcoming(iterator)
            return None

        for watch in watches:
            watch.before_step(batch, next_batch)
        loss, tallies = None, {}
        try:
            logs, loss, tallies = function(iter([batch]))
        finally:  # A step that raises has made its last skip.
            for i, watch in enumerate(watches):
                watch.after_step(Call(self._epoch, self._batch, batch, loss), tallies.get(i))
        self._batch += 1
        return dict(logs or {})

    def _final_readings(self, logs: Logs) -> Logs:
        for watch in self._watches():
            watch.drain()
        return {key: float(value) for key, value in logs.items() if isinstance(value, Reading)}

    def _function_for(self, watches: list[Watch]) -> Callable[..., Nest]:
        for watch in watches:
            watch.attach()
        traced = getattr(self._plain, "watched", None)
        if traced is None or traced.watches != watches:
            around = functools.partial(_watched, self._model, watches)
            function = fitting.another(
                self._model,
                self._plain,
                around,
                [x for watch in watches for x in watch.recorder.variables()],
            )
            traced = self._plain.watched = _Traced(watches, function)
        return traced.function

    def close(self) -> None:
        listeners, self._listeners, self._ahead = self._listeners, [], []
        if self._model.train_function is self:
            self._model.train_function = self._plain
        for listener in listeners:
            listener.stop()


def _fit_of(model: keras.Model) -> object:
    """Each `fit` gives the model a new `history`."""
    return getattr(model, "history", None)


def _watched(
    model: keras.Model, watches: list[Watch], step: Callable[[Nest], Logs], data: Nest
) -> tuple[Logs, Nest, dict[int, Array]]:
    """The tallies leave with the step, which spares a read. Only the first replica has them."""
    logs, loss = _with_loss(model, step, data)
    recorders = [watch.recorder for watch in watches] if backend.replica_count() == 1 else []
    return logs, loss, {i: backend.read(x.tally) for i, x in enumerate(recorders) if x.has_gradient}


def _with_loss(model: keras.Model, step: Callable[[Nest], Logs], data: Nest) -> tuple[Logs, Nest]:
    """The step's logs, and its own loss: theirs is a mean over the epoch, which one NaN spoils."""
    given: list[tuple[Array, Array]] = []
    with contextlib.ExitStack() as undo:
        undo.callback(_given.reset, _given.set(given))
        for metric in model.metrics:
            # Replicas share the metric. The first one's patch lasts until they meet below.
            is_tracker = metric.name == "loss" and type(metric) is keras.metrics.Mean
            if is_tracker and "update_state" not in vars(metric):
                noting = functools.partial(_noting, metric.update_state)
                undo.enter_context(_keras.patched(metric, update_state=noting))
        logs = step(data)
        if not (usable := [pair for pair in given if backend.is_usable(pair[0])]):
            reported = logs.get("loss") if isinstance(logs, dict) else None
            return logs, None if reported is None else ops.mean(ops.cast(reported, "float32"))
        loss, count = usable[0]
        if backend.replica_count() == 1:
            return logs, ops.where(count > 0, loss, math.nan)
        sums = ops.stack([ops.where(count > 0, loss * count, 0), count])
        sums = backend.sum_over_replicas(sums)
        return logs, sums[0] / sums[1]


def _noting(update: Callable[..., object], values: Nest, sample_weight: Nest = None) -> object:
    if (given := _given.get()) is not None:
        count = ops.sum(ops.cast(1 if sample_weight is None else sample_weight, "float32"))
        given.append((ops.mean(ops.cast(values, "float32")), count))
    return update(values, sample_weight)
