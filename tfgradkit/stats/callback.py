"""`GradientStatsCallback`: gradient statistics for `fit`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import keras
import tensorflow as tf
from rich.console import Console

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.core.weights import labels
from tfgradkit.stats import plot, table, taps
from tfgradkit.stats.diagnosis import LayerReport, diagnose
from tfgradkit.stats.gradient_stats import checked_decay
from tfgradkit.stats.history import History
from tfgradkit.stats.watch import CALLS_PER_DRAIN, Reading, Watch, write_scalars

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Watched: TypeAlias = "keras.Optimizer | Sequence[keras.Optimizer] | Mapping[str, keras.Optimizer]"
TrainFunction: TypeAlias = Callable[[object], Logs]

_NO_GRADIENT = (
    "No gradient has reached GradientStatsCallback{}. Pass it to `fit`; if the model steps "
    "optimizers of its own, as a GAN does, give them as `optimizer=`."
)


class GradientStatsCallback(keras.callbacks.Callback):
    """Puts gradient statistics into `fit`'s logs, and keeps what `summary` and `plot` show.

    It works with `gk` and stock optimizers, and changes neither the result nor the saved model.

    Args:
        decay: As in `GradientStats`.
        debias: As in `GradientStats`.
        optimizer: What to watch instead of `model.optimizer`: an optimizer, a list, or a dict by
            name. With several, each log key starts with the optimizer's name.
        log_dir: Where to write TensorBoard scalars, overall and per layer.
        log_every: The steps between those scalars, and between measurements of the
            update-to-weight ratio.

    Example:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([layer])
        >>> model.compile(gk.optimizers.SGD(0.1), "mse")
        >>> x, y = np.ones((4, 1)), np.zeros((4, 1))
        >>> model.fit(x, y, verbose=0, callbacks=[gk.GradientStatsCallback()]).history["grad_norm"]
        [2.0]
    """

    def __init__(
        self,
        decay: float | None = 0.99,
        debias: bool = True,
        optimizer: Watched | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        log_every: int = 100,
    ) -> None:
        super().__init__()
        self.decay, self.debias = checked_decay(decay), checks.flag("debias", debias)
        self.optimizer = optimizer
        self.log_dir = None if log_dir is None else os.path.expanduser(log_dir)
        self.log_every = checks.integer("log_every", log_every, at_least=1)
        self._watches: dict[str, Watch] = {}
        self._undo = contextlib.ExitStack()
        self._writer: tf.summary.SummaryWriter | None = None
        self._wrapped = self._warned = False
        if optimizer is not None:
            self._targets()

    def _targets(self) -> list[tuple[str, keras.Optimizer, keras.Optimizer]]:
        """The name, the outermost wrapper and the innermost optimizer of each thing to watch."""
        given = self.model.optimizer if self.optimizer is None else self.optimizer
        if isinstance(given, Mapping):
            named = list(given.items())
        else:
            named = [(None, x) for x in (given if isinstance(given, (list, tuple)) else [given])]
        found = [(name or inner.name, x, inner) for name, x in named for inner in taps.innermost(x)]
        names = labels((str(name) for name, *_ in found), "_")
        return [(name, outer, inner) for name, (_, outer, inner) in zip(names, found)]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._stop()
        earlier = {watch.optimizer: watch for watch in self._watches.values()}
        self._watches = {}
        with contextlib.ExitStack() as undo:
            undo.callback(self.model.make_train_function, force=True)
            for name, outer, inner in self._targets():
                watch = self._watches[name] = earlier.get(inner) or Watch(
                    inner, self.decay, self.debias
                )
                watch.start(outer, self.model.steps_per_execution, undo)
            if self.log_dir is not None:
                self._writer = backend.eagerly(lambda: tf.summary.create_file_writer(self.log_dir))
                undo.callback(self._writer.close)
            undo.callback(self._drain)
            self.model.make_train_function(force=True)
            self._undo = undo.pop_all()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Not in `on_train_begin`, where a second such callback would discard the wrapper.
        if not self._wrapped:
            self._wrapped = True
            self.model.train_function = self._reporting(self.model.train_function)
            self._undo.callback(_keras.wrap_epoch_logs(self.model, _epoch_logs))
        for watch in self._watches.values():
            watch.begin_epoch()

    def _reporting(self, train_function: TrainFunction) -> TrainFunction:
        """Adding to the train function's result reaches every callback, whatever their order."""
        model, this_fit, calls = self.model, self.model.history, 0
        period = max(
            1,
            min(self.log_every, self.params.get("steps") or self.log_every)
            // model.steps_per_execution,
        )

        def reporting(iterator: object) -> Logs:
            nonlocal calls
            if model.history is not this_fit:  # An interrupt kept `on_train_end` from running.
                self._stop()
                return model.train_function(iterator)
            try:
                logs = dict(train_function(iterator) or {})
                for name, watch in self._watches.items():
                    watch.after_call(period)
                    prefix = f"{name}_" if len(self._watches) > 1 or "grad_norm" in logs else ""
                    logs |= {prefix + key: value for key, value in watch.readings().items()}
                calls += 1
                if calls % CALLS_PER_DRAIN == 0:
                    self._check()
            except (StopIteration, tf.errors.OutOfRangeError):
                raise
            except BaseException:
                self._stop()
                raise
            return logs

        return reporting

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._check()
        idle = [name for name, watch in self._watches.items() if watch.history is None]
        if idle and not self._warned:
            self._warned = True
            warnings.warn(_NO_GRADIENT.format(f" from {checks.listed(idle)}"), stacklevel=2)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._stop()

    def _stop(self) -> None:
        self._undo.close()
        self._wrapped, self._writer = False, None

    def _check(self) -> None:
        self._drain()
        for watch in self._watches.values():
            watch.raise_if_stalled()

    def _drain(self) -> None:
        for name, watch in self._watches.items():
            prefix = f"{name}_" if len(self._watches) > 1 else ""
            for event in watch.drain():
                if self._writer and event.applied and (event.step + 1) % self.log_every == 0:
                    scalars = {prefix + tag: value for tag, value in watch.scalars(event).items()}
                    write_scalars(self._writer, scalars, event.step + 1)

    def _histories(self) -> dict[str, History]:
        self._drain()
        return {name: watch.history for name, watch in self._watches.items() if watch.history}

    def layers(self) -> list[LayerReport]:
        """`summary`'s rows as data, in the model's order: name, flag, norm, snr, update_ratio."""
        histories = self._histories().items()
        return [row for name, x in histories for row in diagnose(x, self._watches[name].scaled)]

    def summary(self, max_rows: int | None = 40) -> None:
        """Prints a row per layer, flagged ones first, and the norms before the latest skip.

        Args:
            max_rows: Beyond this many layers, it shows some, evenly spaced. `None` shows all.
        """
        if max_rows is not None:
            checks.integer("max_rows", max_rows, at_least=5)
        console, histories = Console(highlight=False), self._histories()
        if not histories:
            console.print(_NO_GRADIENT.format(""), markup=False)
        for name, history in histories.items():
            reports = diagnose(history, self._watches[name].scaled)
            for part in table.render(name, history, reports, max_rows):
                console.print(part)

    def plot(self) -> Figure:
        """A matplotlib figure: norm, SNR, learning rate and clip rate over time; norm by layer."""
        if not (histories := self._histories()):
            raise ValueError(_NO_GRADIENT.format(""))
        return plot.draw(histories)


def _epoch_logs(original: Callable[[Logs], Logs], logs: Logs) -> Logs:
    """Keras sums an epoch's metrics over replicas only if the logs hold nothing else."""
    if not isinstance(logs, dict):
        return original(logs)
    added = {key: float(value) for key, value in logs.items() if isinstance(value, Reading)}
    return {**original({k: v for k, v in logs.items() if k not in added}), **added}
