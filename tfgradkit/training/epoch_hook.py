"""The moment in `fit` between an epoch's last step and its callbacks."""

from collections.abc import Callable

import keras

from tfgradkit import _keras
from tfgradkit._keras import Logs


class EpochHook:
    """Takes the place of the method that gives `fit` the epoch's logs."""

    def __init__(self, of_keras: Callable[[Logs], Logs]) -> None:
        self._of_keras = of_keras
        self.once: Callable[[], None] | None = None
        self.added_keys: Callable[[Logs], Logs] = lambda logs: {}

    @staticmethod
    def of(model: keras.Model) -> EpochHook:
        if not isinstance(hook := _keras.epoch_logger(model), EpochHook):
            _keras.set_epoch_logger(model, hook := EpochHook(hook))
        return hook

    def __call__(self, logs: Logs) -> Logs:
        action, self.once = self.once, None
        if action:
            action()
        # Keras sums an epoch's metrics over replicas only if the logs hold nothing else.
        if isinstance(logs, dict) and (added := self.added_keys(logs)):
            return {**self._of_keras({k: x for k, x in logs.items() if k not in added}), **added}
        return self._of_keras(logs)
