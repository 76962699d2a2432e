"""`GradientStatsCallback`: gradient statistics for `fit`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import keras
import tensorflow as tf
from rich.console import Console

from tfgradkit._keras import Logs
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.core.weights import labels
from tfgradkit.stats import plot, table, taps
from tfgradkit.stats.diagnosis import LayerReport, diagnose
from tfgradkit.stats.gradient_stats import checked_decay
from tfgradkit.stats.history import History
from tfgradkit.stats.session import Session
from tfgradkit.stats.watch import CALLS_PER_DRAIN, Setup, Watch, write_scalars

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Watched: TypeAlias = "keras.Optimizer | Sequence[keras.Optimizer] | Mapping[str, keras.Optimizer]"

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
        self._watches: dict[str, Watch] = {}  # While a `fit` runs.
        self._last: dict[str, Watch] = {}  # The same, and afterwards.
        self._results: dict[str, History] = {}
        self._undo = contextlib.ExitStack()
        self._writer: tf.summary.SummaryWriter | None = None
        self._warned, self._calls = False, 0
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
        self.stop()
        session, targets = Session.of(self.model), self._targets()
        earlier = {watch.optimizer: self._results.get(name) for name, watch in self._last.items()}
        spare, self._results = [*session.spare_watches(), *self._last.values()], {}
        with contextlib.ExitStack() as undo:
            watches = {}
            for name, outer, inner in targets:
                setup = Setup(outer, inner, self.decay, self.debias, self.model.steps_per_execution)
                free = (x for x in spare if x.setup == setup and not x.in_use)
                watch = watches[name] = next(free, None) or Watch(setup)
                undo.callback(watch.stop)
                watch.start(earlier.get(inner))
            if self.log_dir is not None:
                self._writer = backend.eagerly(lambda: tf.summary.create_file_writer(self.log_dir))
                undo.callback(self._writer.close)
            undo.callback(self._drain)
            self._undo, self._watches, self._last = undo.pop_all(), watches, watches
        self._calls = 0
        session.join(self)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        Session.of(self.model).join(self)  # Another callback may have called `compile`.
        for watch in self._watches.values():
            watch.begin_epoch()

    def watches(self) -> list[Watch]:
        """What `Session` traces the step with."""
        return list(self._watches.values())

    def after_call(self, logs: Logs) -> Logs:
        """What `Session` adds to one call's `logs`."""
        steps = min(self.log_every, self.params.get("steps") or self.log_every)
        added: Logs = {}
        for name, watch in self._watches.items():
            watch.after_call(max(1, steps // self.model.steps_per_execution))
            prefix = f"{name}_" if len(self._watches) > 1 or "grad_norm" in logs else ""
            added |= {prefix + key: value for key, value in watch.readings().items()}
        self._calls += 1
        if self._calls % CALLS_PER_DRAIN == 0:
            self._drain()
        return added

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._drain()
        idle = [name for name, watch in self._watches.items() if watch.history is None]
        if idle and not self._warned:
            self._warned = True
            warnings.warn(_NO_GRADIENT.format(f" from {checks.listed(idle)}"), stacklevel=2)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if isinstance(session := self.model.train_function, Session):
            session.close()
        self.stop()

    def stop(self) -> None:
        """Leaves the optimizers as they were. What has been seen is kept."""
        self._undo.close()
        self._watches, self._writer = {}, None

    def _drain(self) -> None:
        for name, watch in self._watches.items():
            prefix = f"{name}_" if len(self._watches) > 1 else ""
            for event in watch.drain():
                if self._writer and event.applied and (event.step + 1) % self.log_every == 0:
                    scalars = {prefix + tag: value for tag, value in watch.scalars(event).items()}
                    write_scalars(self._writer, scalars, event.step + 1)
            if watch.history:
                self._results[name] = watch.history

    def _histories(self) -> dict[str, History]:
        self._drain()
        return self._results

    def layers(self) -> list[LayerReport]:
        """`summary`'s rows as data, in the model's order: name, flag, norm, snr, update_ratio."""
        histories = self._histories().items()
        return [row for name, x in histories for row in diagnose(x, self._last[name].scaled)]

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
            reports = diagnose(history, self._last[name].scaled)
            for part in table.render(name, history, reports, max_rows):
                console.print(part)

    def plot(self) -> Figure:
        """A matplotlib figure: norm, SNR, learning rate and clip rate over time; norm by layer."""
        if not (histories := self._histories()):
            raise ValueError(_NO_GRADIENT.format(""))
        return plot.draw(histories)
