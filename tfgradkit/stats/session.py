"""A model's train function during one `fit` with statistics callbacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit._types import Nest
from tfgradkit.stats.watch import Reading, Watch
from tfgradkit.training import fitting


class Listener(Protocol):
    def watches(self) -> list[Watch]: ...
    def after_call(self, logs: Logs) -> Logs: ...
    def stop(self) -> None: ...


@dataclasses.dataclass
class _Traced:
    """The latest watched function. The plain one keeps it, so `compile` drops the two together."""

    watches: list[Watch]
    function: fitting.TrainFunction


class Session:
    """Adding to the train function's result reaches every callback, whatever their order."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._fit, self._plain = model, _fit_of(model), model.train_function
        self._listeners: list[Listener] = []

    @staticmethod
    def of(model: keras.Model) -> Session:
        """The one for the `fit` that is running."""
        if isinstance(session := model.train_function, Session):
            if session._fit is _fit_of(model):
                return session
            session.close()  # An interrupt kept `on_train_end` from running.
        model.make_train_function()
        model.train_function = session = Session(model)
        _keras.at_epoch_end(model).added_keys = _readings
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

    def __call__(self, iterator: Iterator[Nest]) -> Logs:
        if _fit_of(self._model) is not self._fit:
            self.close()
            return self._plain(iterator)
        watches = self._watches()
        if fitting.is_one_batch(iterator):
            for watch in watches:
                watch.detach()
            return self._plain(iterator)
        try:
            logs = dict(self._function_for(watches)(iterator) or {})
            for listener in self._listeners:
                logs |= listener.after_call(logs)
        except (StopIteration, tf.errors.OutOfRangeError):
            raise
        except BaseException:
            self.close()
            raise
        return logs

    def _function_for(self, watches: list[Watch]) -> fitting.TrainFunction:
        for watch in watches:
            watch.attach()
        traced = getattr(self._plain, "watched", None)
        if traced is None or traced.watches != watches:
            traced = self._plain.watched = _Traced(
                watches, fitting.another(self._model, self._plain)
            )
        return traced.function

    def close(self) -> None:
        listeners, self._listeners = self._listeners, []
        if self._model.train_function is self:
            self._model.train_function = self._plain
        for listener in listeners:
            listener.stop()


def _fit_of(model: keras.Model) -> object:
    """Each `fit` gives the model a new `history`."""
    return getattr(model, "history", None)


def _readings(logs: Logs) -> Logs:
    return {key: float(value) for key, value in logs.items() if isinstance(value, Reading)}
