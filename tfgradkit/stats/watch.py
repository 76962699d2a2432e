"""Everything that the callback does for one optimizer."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.clipping import ClipByGlobalNorm
from tfgradkit.optimizers import GradientMixin, LossScaleOptimizer, loss_scale
from tfgradkit.optimizers.mixin import parts_of
from tfgradkit.stats import probe, taps
from tfgradkit.stats.history import History
from tfgradkit.stats.recorder import ABSENT, Event, Recorder, Tally
from tfgradkit.stats.samples import Sample, Sampler
from tfgradkit.stats.spikes import Call
from tfgradkit.stats.tensorboard import Board
from tfgradkit.training import batches

KEYS = (*Tally().logs(), "grad_noise_scale")
STEPS_PER_DRAIN = 32
_MOST_UPDATES_PER_TRAIN_STEP = 8  # As for a GAN's critic. Beyond it, the history misses some.
_MOST_BYTES_HELD = 2**28  # Of batches that may yet turn out to be the worst.
_UPDATES_UNTIL_DEAD = 20


class Reading:
    """A log value that is fetched from the device only when a callback asks for it."""

    def __init__(self, logs: Callable[[], dict[str, float]], key: str) -> None:
        self._logs, self._key = logs, key

    def __float__(self) -> float:
        return self._logs()[self._key]

    # Keras asks of each log value whether it is a tensor, which is slow to answer with no.
    def __tf_tensor__(self, dtype: str | None = None, name: str | None = None) -> Array:
        return ops.convert_to_tensor(float(self), dtype)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(float(self), dtype)


class Setup(NamedTuple):
    """What a traced step holds of a watch."""

    model: keras.Model
    outer: keras.Optimizer
    optimizer: keras.Optimizer  # The one with the update rule.
    decay: float | None
    debias: bool


class Pace(NamedTuple):
    """How often one `fit` looks closer, in updates."""

    sample_every: int
    probe_every: int | None


class _Pending(NamedTuple):
    """A call whose events are still on the device."""

    call: Call
    tally: Array
    probed: probe.Probed | None


class Watch:
    """It lasts as long as the step that was traced with it, and serves one callback at a time."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.optimizer = setup, setup.optimizer
        capacity = STEPS_PER_DRAIN * _MOST_UPDATES_PER_TRAIN_STEP + 1
        self.recorder = Recorder(setup.decay, setup.debias, capacity)
        self.history: History | None = None
        self.in_use = False
        self._scaled = isinstance(setup.outer, keras.optimizers.LossScaleOptimizer)
        self._taps: contextlib.ExitStack | None = None
        self._sampler: Sampler | None = None
        self._probe: probe.Probe | None = None
        self._samples: deque[Sample] = deque(maxlen=2)
        self._calls = self._next_sample = self._next_probe = 0

    # Beginning and ending

    def start(self, history: History | None, pace: Pace, board: Board | None) -> None:
        """Goes on from a callback's own earlier `history`, and never from another's."""
        if history is not self.history:
            self.recorder.reset()
            self._samples.clear()
            self._calls = self._next_sample = self._next_probe = 0
        self.history, self._pace, self._board, self.in_use = history, pace, board, True
        model = self.setup.model
        is_own = self.optimizer in loss_scale.rules(model.optimizer) if model.optimizer else False
        self._probes = bool(pace.probe_every) and is_own and probe.applies_to(model)
        self._keys: list[str] | None = None
        self._pending: list[_Pending] = []
        self._window: list[Call] = []  # The calls since the latest event.
        self._latest: list[Call] = []
        self._before: Sample | None = None
        self._finish_probe: Callable[[], probe.Probed] | None = None
        self.attach()

    def stop(self) -> None:
        self.detach()
        self.in_use, self._window, self._latest, self._board = False, [], [], None

    def attach(self) -> None:
        if self._taps is None:
            with contextlib.ExitStack() as undo:
                undo.callback(taps.tap(self.optimizer, self.recorder))
                if self._scaled and not isinstance(self.setup.outer, LossScaleOptimizer):
                    undo.callback(backend.on_stock_scaler(self.setup.outer, self._dropped))
                self._taps = undo.pop_all()

    def detach(self) -> None:
        if self._taps is not None:
            self._taps.close()
            self._taps = None

    def _dropped(self, grads: Sequence[Grad], variables: Sequence[Variable]) -> None:
        step = backend.read(backend.first_copy(_keras.step_counter(self.optimizer)))
        self.recorder.observe_dropped(grads, variables, step, self.optimizer.learning_rate)

    # Around each step

    def before_step(self, batch: Nest, next_batch: Callable[[], Nest | None]) -> None:
        self._finish_probe = self._before = None
        if self.history is None or self._calls < min(self._next_sample, self._probe_due()):
            return
        if not self._closes_window():
            return
        if self._calls >= self._next_sample:
            self._before = self._get_sampler().read()
        if self._calls >= self._probe_due() and (other := next_batch()) is not None:
            self._begin_probe(batch, other)

    def after_step(self, call: Call, tally: Array | None) -> None:
        if self.recorder.plan is None or not self.recorder.has_gradient:
            return
        self._calls += 1
        self._tally = backend.copied(backend.read(self.recorder.tally)) if tally is None else tally
        probed = self._finish_probe() if self._finish_probe else None
        self._pending.append(_Pending(call, self._tally, probed))
        if len(self._pending) == 1:
            self._drain_at = min(
                STEPS_PER_DRAIN, _MOST_BYTES_HELD // (1 + backend.bytes_of(call.data))
            )
        if self.history is None or len(self._pending) >= self._drain_at:
            self.drain()
        if self._before is not None:
            self._compare(self._before, self._get_sampler().read())

    def _calls_per_update(self) -> int:
        return int(self.optimizer.gradient_accumulation_steps or 1)

    def _closes_window(self) -> bool:
        if self._calls_per_update() == 1:
            return True
        stages = parts_of(self.optimizer).stages
        assert stages and stages.window
        return backend.peek(stages.window.calls) + 1 >= self._calls_per_update()

    def _get_sampler(self) -> Sampler:
        assert self.history
        if self._sampler is None:
            counter = backend.first_copy(_keras.step_counter(self.optimizer))
            self._sampler = Sampler(self.recorder.moments, self.history.layers, counter)
        return self._sampler

    def _compare(self, before: Sample, after: Sample) -> None:
        """The latest sample is always from the last eighth of the run, or the last interval."""
        assert self.history
        history, sampler, calls = self.history, self._get_sampler(), self._calls_per_update()
        gap = min(self._pace.sample_every, max(1, self._calls // calls // 8))
        self._next_sample = self._calls + (gap - 1) * calls
        if (ratios := sampler.update_ratios(before, after)) is None:
            return
        history.add_update_ratios(before.step, ratios)
        if self._board and self._board.wants_histograms(after.step):
            gradients = sampler.gradients(before, after)
            self._board.add_histograms(after.step, history.layers.names, gradients)
        old = [x for x in self._samples if after.step - x.step >= _UPDATES_UNTIL_DEAD]
        if old:
            history.dead_shares = sampler.dead_shares(old[-1], after)
        if not self._samples or not 0 <= after.step - self._samples[-1].step < _UPDATES_UNTIL_DEAD:
            self._samples.append(after)

    def _probe_due(self) -> float:
        return self._next_probe if self._probes else np.inf

    def _begin_probe(self, batch: Nest, other: Nest) -> None:
        assert self._pace.probe_every
        self._next_probe = self._calls + self._pace.probe_every * self._calls_per_update()
        self._probe = self._probe or probe.Probe(self.setup.model, self.recorder.moments)
        try:
            rows = _rows(self.setup.model, batch) * self._calls_per_update()
            self._finish_probe = self._probe.begin(other, rows)
        except Exception as error:  # A statistic must not end the run.
            self._probes = False
            if probe.has_fixed_batch(self.setup.model):
                return
            warnings.warn(
                "The noise scale cannot be measured, as the model failed on half a batch: "
                f"{error!r:.300}. Pass `probe_every=None` to do without it.",
                stacklevel=2,
            )

    # From the device to the history

    def drain(self) -> None:
        if self.recorder.plan is None or not self.recorder.has_gradient:
            return
        if self.history is None:
            guarded = isinstance(self.optimizer, GradientMixin)
            self.history = History(self.recorder.plan, self.setup.decay, guarded, self._scaled)
        self.history.clip_limit = _global_limit(self.optimizer)
        events, (pending, self._pending) = deque(self.recorder.drain()), (self._pending, [])
        for call, tally, probed in pending:
            loss = None if call.loss is None else float(np.asarray(call.loss))
            self._window.append(call._replace(loss=loss))
            made = Tally(*backend.to_numpy(tally)).events
            while events and events[0].tally.events <= made:
                self._add(events.popleft(), probed)
            del self._window[: -self._calls_per_update()]
        for event in events:  # From `flush`.
            self._add(event, None)

    def _add(self, event: Event, probed: probe.Probed | None) -> None:
        assert self.history
        history = self.history
        self._latest, self._window = self._window or self._latest, []
        norms = history.add(event, self._latest or [Call(0, 0, None, None)])
        if probed and event.applied and not history.spikes.is_spike(event):
            h_h, g_h, h_rows, rows = probed()
            g_g = np.where(event.norms == ABSENT, 0, event.norms) ** 2
            noise = (g_g + h_h - 2 * g_h) / (1 / rows + 1 / h_rows)
            estimates = (np.r_[x.sum(), history.layers.sum(x)] for x in (noise, g_h))
            history.by_probe.add(*estimates)
            history.batch_size = rows
        if self._board:
            self._board.add(event, norms, history, self.keys())

    # The logs

    def keys(self) -> list[str]:
        """Those that this optimizer has values for. They stay the same throughout a `fit`."""
        if self._keys is None:
            guarded = isinstance(self.optimizer, GradientMixin)
            absent = {
                "clip_rate": not guarded,
                "skipped_steps": not (guarded or self._scaled),
                "grad_noise_scale": not (self.recorder.has_pieces or self._probes),
            }
            self._keys = [key for key in KEYS if not absent.get(key)]
        return self._keys

    def readings(self) -> dict[str, Reading]:
        if (history := self.history) is None:
            return {}
        tally, fetched = self._tally, {}  # type: ignore[var-annotated]

        def logs() -> dict[str, float]:
            if not fetched:
                fetched.update(Tally(*backend.to_numpy(tally).tolist()).logs())
            return fetched

        def noise() -> dict[str, float]:
            return {"grad_noise_scale": float(history.noise_scale().values[0])}

        return {x: Reading(noise if x == "grad_noise_scale" else logs, x) for x in self.keys()}


def _global_limit(optimizer: keras.Optimizer) -> float | None:
    clippers = [x for x in getattr(optimizer, "clip", ()) if type(x) is ClipByGlobalNorm]
    limits = [x.max_norm for x in clippers if x.p == 2 and not x.selection.get_config()]
    limit = next(iter(limits), optimizer.global_clipnorm)
    return limit if isinstance(limit, int | float) and 0 < limit < np.inf else None


def _rows(model: keras.Model, batch: Nest) -> int:
    return sum(map(batches.rows, backend.shares(model, batch)))
