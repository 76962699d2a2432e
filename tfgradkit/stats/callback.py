"""`GradientStatsCallback`: gradient statistics for `fit`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np
from rich.console import Console

from tfgradkit._keras import Logs
from tfgradkit._types import Nest
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.core.weights import labels
from tfgradkit.stats import plot, progress, table, taps
from tfgradkit.stats.diagnosis import LayerReport, diagnose
from tfgradkit.stats.findings import Finding, find
from tfgradkit.stats.gradient_stats import checked_decay
from tfgradkit.stats.history import History
from tfgradkit.stats.session import Session
from tfgradkit.stats.spikes import Spike
from tfgradkit.stats.tensorboard import Board
from tfgradkit.stats.watch import KEYS, Pace, Setup, Watch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Watched = keras.Optimizer | Sequence[keras.Optimizer] | Mapping[str, keras.Optimizer]

_HISTORY_KEYS = ("step", "loss", "norm", "rate", "clipped", "skipped")
_NO_GRADIENT = (
    "No gradient has reached GradientStatsCallback{}. Pass it to `fit`; if the model steps "
    "optimizers of its own, as a GAN does, give them as `optimizer=`."
)


class GradientStatsCallback(keras.callbacks.Callback):
    """Puts gradient statistics into `fit`'s logs, and says what is wrong with the training.

    It works with `gk` and stock optimizers, and changes neither the result nor the saved model.

    Args:
        decay: As in `GradientStats`.
        debias: As in `GradientStats`.
        optimizer: What to watch instead of `model.optimizer`: an optimizer, a list, or a dict by
            name. With several, each log key starts with the optimizer's name.
        log_dir: Where to write TensorBoard scalars, overall and per layer, and histograms.
        log_every: The steps between those.
        keys: Which keys to put into the logs; by default all that apply.
        probe_every: The steps between the extra gradients of half a batch that give the noise
            scale. `None` takes none.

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
        keys: Sequence[str] | None = None,
        probe_every: int | None = 10,
    ) -> None:
        super().__init__()
        self.decay, self.debias = checked_decay(decay), checks.flag("debias", debias)
        self.optimizer = optimizer
        self.log_dir = None if log_dir is None else os.path.expanduser(log_dir)
        self.log_every = checks.integer("log_every", log_every, at_least=1)
        keys = [keys] if isinstance(keys, str) else keys
        self.keys = None if keys is None else [checks.choice("keys", key, KEYS) for key in keys]
        if probe_every is not None:
            probe_every = checks.integer("probe_every", probe_every, at_least=1)
        self.probe_every = probe_every
        self._watches: dict[str, Watch] = {}  # While a `fit` runs.
        self._last: dict[str, Watch] = {}  # The same, and afterwards.
        self._results: dict[str, History] = {}
        self._undo = contextlib.ExitStack()
        self._warned = False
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
        session, targets, params = Session.of(self.model), self._targets(), self.params or {}
        earlier = {watch.optimizer: self._results.get(name) for name, watch in self._last.items()}
        spare, self._results = [*session.spare_watches(), *self._last.values()], {}
        can_probe = params.get("steps") != 1
        pace = Pace(self.log_every, self.probe_every if can_probe else None)
        with contextlib.ExitStack() as undo:
            watches, writer = {}, None
            if self.log_dir is not None:
                writer = backend.SummaryWriter(self.log_dir)
                undo.callback(writer.close)
            for name, outer, inner in targets:
                setup = Setup(self.model, outer, inner, self.decay, self.debias)
                free = (x for x in spare if x.setup == setup and not x.in_use)
                watch = watches[name] = next(free, None) or Watch(setup)
                prefix = f"{name}_" if len(targets) > 1 else ""
                undo.callback(watch.stop)
                board = Board(writer, prefix, self.log_every, self.keys) if writer else None
                watch.start(earlier.get(inner), pace, board)
            undo.callback(self._histories)
            self._undo, self._watches, self._last = undo.pop_all(), watches, watches
        session.join(self)
        if params.get("verbose"):
            progress.put_last(self.model, session.added_keys)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        session = Session.of(self.model)  # Another callback may have called `compile`.
        session.join(self)
        session.begin_epoch(epoch, (self.params or {}).get("steps"))
        for watch in self._watches.values():
            watch.recorder.begin_epoch()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        idle = [name for name in self._watches if name not in self._histories()]
        if idle and not self._warned:
            self._warned = True
            warnings.warn(_NO_GRADIENT.format(f" from {checks.listed(idle)}"), stacklevel=2)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if isinstance(session := self.model.train_function, Session):
            session.close()
        self.stop()

    # What `Session` calls

    def watches(self) -> list[Watch]:
        return list(self._watches.values())

    def added_logs(self, logs: Logs) -> Logs:
        added: Logs = {}
        for name, watch in self._watches.items():
            readings = {key: x for key, x in watch.readings().items() if self._logs(key)}
            is_shared = len(self._watches) > 1 or not logs.keys().isdisjoint(readings)
            added |= {f"{name}_" * is_shared + key: x for key, x in readings.items()}
        return added

    def stop(self) -> None:
        self._undo.close()
        self._watches = {}

    def _logs(self, key: str) -> bool:
        return self.keys is None or key in self.keys

    # Results

    def _histories(self) -> dict[str, History]:
        for name, watch in self._watches.items():
            watch.drain()
            if watch.history:
                self._results[name] = watch.history
        return self._results

    def history(self) -> dict[str, np.ndarray]:
        """Arrays with an entry per update or skip: step, loss, norm, rate, clipped and skipped.

        `step` counts the updates before it. `loss` is that of its own batches, or NaN if the train
        step reports none. With several optimizers, each key starts with the optimizer's name.
        """
        found: dict[str, np.ndarray] = {}
        for name, history in self._histories().items():
            columns = history.columns()
            columns["skipped"] = ~columns["applied"] & (history.guarded or history.scaled)
            prefix = f"{name}_" if len(self._last) > 1 else ""
            found |= {prefix + key: columns[key] for key in _HISTORY_KEYS}
        return found

    def spikes(self) -> list[Spike]:
        """Each norm far above the recent median, and each skip but a loss scaler's routine."""
        found = [spike for history in self._histories().values() for spike in history.spikes.found]
        return sorted(found, key=lambda spike: (spike.epoch, spike.batch))

    def worst_batch(self) -> Nest | None:
        """The data of the first NaN or else of the largest spike, as `fit` got it; or `None`."""
        seen = [history.spikes for history in self._histories().values()]
        if faults := [x.first_fault for x in seen if x.first_fault]:
            return backend.joined(min(faults, key=lambda x: x.call[:2]).call.data)
        largest = [x.largest for x in seen if x.largest]
        return (
            backend.joined(max(largest, key=lambda x: x.spike.ratio).call.data) if largest else None
        )

    def findings(self) -> list[Finding]:
        """What looks wrong and what to do, each as kind, layer and message; nothing if healthy."""
        return [each for x in self._histories().values() for each in find(x, diagnose(x))]

    def layers(self) -> list[LayerReport]:
        """`summary`'s rows as data, in the model's order: name, flag, norm, snr, update_ratio."""
        return [row for history in self._histories().values() for row in diagnose(history)]

    def noise_scales(self) -> dict[str, float]:
        """Each layer's noise scale, in examples; nothing if the probe has not run."""
        histories = self._histories().values()
        return {
            k: float(v) for x in histories for k, v in zip(x.layers.names, x.by_probe.values[1:])
        }

    def summary(self, max_rows: int | None = 40) -> None:
        """Prints a row per layer, then the findings, a clip limit and a batch size.

        Args:
            max_rows: Beyond this many layers, it shows some, evenly spaced. `None` shows all.
        """
        if max_rows is not None:
            checks.integer("max_rows", max_rows, at_least=5)
        console, histories = Console(highlight=False), self._histories()
        if not histories:
            console.print(_NO_GRADIENT.format(""), markup=False)
        for name, history in histories.items():
            for part in table.render(name, history, diagnose(history), max_rows):
                console.print(part)

    def plot(self) -> Figure:
        """A matplotlib figure: loss, norm, rate and SNR over time, and each layer's norm."""
        if not (histories := self._histories()):
            raise ValueError(_NO_GRADIENT.format(""))
        return plot.draw(histories)
