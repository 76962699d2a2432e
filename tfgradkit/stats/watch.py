"""Everything that the callback does for one optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.optimizers import GradientMixin, LossScaleOptimizer
from tfgradkit.stats import taps
from tfgradkit.stats.history import History
from tfgradkit.stats.movement import Movement
from tfgradkit.stats.recorder import ABSENT, Event, Recorder, Tally

CALLS_PER_DRAIN = 32
_MOST_UPDATES_PER_TRAIN_STEP = 8  # As for a GAN's critic. Beyond it, plots miss some updates.


class Reading:
    """A log value that is fetched from the device only when a callback asks for it."""

    def __init__(self, logs: Callable[[], dict[str, float]], key: str) -> None:
        self._logs, self._key = logs, key

    def __float__(self) -> float:
        return self._logs()[self._key]

    # Keras asks of each log value whether it is a tensor, which is slow to answer with no.
    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.constant(float(self), dtype)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(float(self), dtype)


class Setup(NamedTuple):
    """What a traced step holds of a watch."""

    outer: keras.Optimizer
    optimizer: keras.Optimizer  # The one with the update rule.
    decay: float | None
    debias: bool
    steps_per_execution: int


class Watch:
    """It lasts as long as the step that was traced with it, and serves one callback at a time."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.optimizer = setup, setup.optimizer
        capacity = CALLS_PER_DRAIN * (setup.steps_per_execution + _MOST_UPDATES_PER_TRAIN_STEP)
        self.recorder = Recorder(setup.decay, setup.debias, capacity)
        self.scaled = isinstance(setup.outer, keras.optimizers.LossScaleOptimizer)
        self.history: History | None = None
        self.in_use = False
        self._taps: contextlib.ExitStack | None = None
        self._movement: Movement | None = None
        self._before: tuple | None = None
        self._calls = self._calls_since_sample = 0

    def start(self, history: History | None) -> None:
        """Goes on from a callback's own earlier `history`, and never from another's."""
        if history is not self.history:
            self.recorder.reset()
        self.history, self.in_use, self._calls = history, True, 0
        self.attach()

    def stop(self) -> None:
        self.detach()
        self.in_use = False

    def attach(self) -> None:
        if self._taps is None:
            with contextlib.ExitStack() as undo:
                undo.callback(taps.tap(self.optimizer, self.recorder))
                if self.scaled and not isinstance(self.setup.outer, LossScaleOptimizer):
                    undo.callback(_keras.on_stock_scaler_skip(self.setup.outer, self._dropped))
                self._taps = undo.pop_all()

    def detach(self) -> None:
        if self._taps is not None:
            self._taps.close()
            self._taps = None

    def _dropped(self, grads: Sequence[Grad], variables: Sequence[Variable]) -> None:
        step = backend.first_copy(_keras.step_counter(self.optimizer)).value()
        self.recorder.observe_dropped(grads, variables, step)

    def keys(self) -> list[str]:
        """The log keys that this optimizer has values for."""
        guarded = isinstance(self.optimizer, GradientMixin)
        absent = {
            "clip_rate": not guarded,
            "skipped_steps": not (guarded or self.scaled),
            "grad_noise_scale": not self.recorder.has_pieces,
        }
        return [key for key in Tally().logs() if not absent.get(key)]

    def readings(self) -> dict[str, Reading]:
        if not self.recorder.has_gradient:
            return {}
        tally, fetched = backend.read(self.recorder.tally), {}  # type: ignore[var-annotated]

        def logs() -> dict[str, float]:
            if not fetched:
                fetched.update(Tally(*tally.numpy().tolist()).logs())
            return fetched

        return {key: Reading(logs, key) for key in self.keys()}

    def begin_epoch(self) -> None:
        self.recorder.begin_epoch()
        self._before = None  # Callbacks may have assigned weights since.

    def after_call(self, period: int) -> None:
        """Samples the weights every `period` calls, and again once a window's calls have passed."""
        plan = self.recorder.plan
        if plan is None or not self.recorder.has_gradient:
            return
        self.history = self.history or History(plan)
        self._movement = self._movement or Movement(
            plan, backend.first_copy(_keras.step_counter(self.optimizer))
        )
        self._calls_since_sample += 1
        if self._before and self._calls_since_sample >= (
            self.optimizer.gradient_accumulation_steps or 1
        ):
            ratios = self._movement.ratios(
                self.history.layers, self._before, self._movement.sample()
            )
            self.history.update_ratios = self.history.update_ratios if ratios is None else ratios
            self._before = None
        if self._before is None and self._calls % period == 0:
            self._before, self._calls_since_sample = self._movement.sample(), 0
        self._calls += 1

    def drain(self) -> list[Event]:
        """Brings the events from the device into the history."""
        if self.recorder.plan is None or not self.recorder.has_gradient:
            return []
        self.history = self.history or History(self.recorder.plan)
        events = self.recorder.drain()
        for event in events:
            self.history.add(event)
        return events

    def scalars(self, event: Event) -> dict[str, float]:
        """What TensorBoard gets for one update."""
        assert self.history
        layers, keys = self.history.layers, set(self.keys()) - {"grad_norm_max"}
        scalars = {key: value for key, value in event.tally.logs().items() if key in keys}
        scalars["grad_norm"] = event.norm
        scalars = {f"gradient/{key}": value for key, value in scalars.items()}
        per_layer = zip(
            layers.names, layers.norms(event), layers.snr(event), self.history.update_ratios
        )
        for name, norm, snr, moved in per_layer:
            if norm != ABSENT:
                scalars |= {f"layer_norm/{name}": norm, f"layer_snr/{name}": snr}
                scalars |= {} if np.isnan(moved) else {f"layer_update_ratio/{name}": moved}
        return scalars


def write_scalars(writer: tf.summary.SummaryWriter, scalars: dict[str, float], step: int) -> None:
    """`tf.summary.scalar` would need the tensorboard package."""
    metadata = tf.compat.v1.SummaryMetadata()
    metadata.plugin_data.plugin_name = "scalars"
    with writer.as_default():
        for tag, value in scalars.items():
            tf.summary.write(tag, tf.cast(np.float64(value), tf.float32), step, metadata)
