"""`find_learning_rate`: the range test of Smith 2017, "Cyclical Learning Rates"."""

from __future__ import annotations

import dataclasses
import gc
import warnings
from typing import TYPE_CHECKING

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit._types import Nest
from tfgradkit.backends import backend
from tfgradkit.bridge import snapshots
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.core import checks, figures
from tfgradkit.optimizers import GradientMixin, live, loss_scale
from tfgradkit.training import batches

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from tqdm.auto import tqdm

_SMOOTHED_OVER = 9  # Steps, around each one, so that the curve does not lag.


@dataclasses.dataclass(frozen=True)
class RateSweep:
    """The `losses` of single batches at rising `rates`, and the `suggestion` that follows."""

    suggestion: float
    rates: np.ndarray
    losses: np.ndarray

    def plot(self) -> Figure:
        """A matplotlib figure of the loss against the rate, with the suggestion marked."""
        figure, panels = figures.mosaic([["loss"]], (7, 4))
        panel, smooth = panels["loss"], _smoothed(self.losses)
        panel.plot(self.rates, self.losses, ".", alpha=0.4, label="each batch")
        panel.plot(self.rates, smooth, color="C0", label="smoothed")
        panel.axvline(self.suggestion, color="C2", label=f"suggested: {self.suggestion:.2g}")
        least, span = np.nanmin(smooth), abs(smooth[0] - np.nanmin(smooth)) or 1.0
        panel.set_ylim(least - 0.3 * span, least + 2 * span)
        panel.set(xscale="log", xlabel="learning rate", ylabel="loss")
        panel.legend()
        return figure


def find_learning_rate(
    model: keras.Model,
    x: Nest,
    y: Nest = None,
    *,
    batch_size: int | None = None,
    low: float = 1e-7,
    high: float = 10.0,
    steps: int = 100,
) -> RateSweep:
    """Trains for a few steps at a rising rate, and suggests one.

    That is the rate at the smoothed loss's first valley, divided by 2.5.
    It uses a new optimizer with the settings of the model's, and stops once the loss has blown up.
    The model and its optimizer are left as they were. Meanwhile it holds a copy of the weights.

    Args:
        model: A compiled model.
        x: Arrays or a dataset, as for `fit`. It is read again if it is too short.
        y: As for `fit`.
        batch_size: As for `fit`. Use the one that you will train with.
        low: The first rate.
        high: The last.
        steps: The number of updates.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1, use_bias=False)])
        >>> model.compile(gk.optimizers.SGD(), "mse")
        >>> sweep = gk.find_learning_rate(model, np.ones((32, 1)), np.full(32, 9.0), steps=40)
        >>> 0.02 < sweep.suggestion < 0.5
        True
    """
    from tqdm.auto import tqdm  # Late, so that the rest needs nothing that Keras does not.

    batches.check("find_learning_rate", model, batch_size)
    low = checks.number("low", low, above=0)
    rates = np.geomspace(
        low,
        checks.number("high", high, above=low),
        checks.integer("steps", steps, at_least=10, at_most=100_000),
    )
    batches.build_without_optimizer(model, _first_batch(x, y))
    with backend.seeds_kept():
        variables = [
            *snapshots.variables_of(model),
            *model.metrics_variables,
            *_keras.global_seeds(),
        ]
        start, optimizer = Snapshot(variables, lasting=True), _like(model, low)
        with tqdm(total=len(rates), desc="Trying rates", unit="step", leave=False) as bar:
            sweep = _Sweep(rates, loss_scale.rules(optimizer)[0], bar)
            try:
                with _keras.trained_aside(model, optimizer), warnings.catch_warnings():
                    warnings.filterwarnings(
                        "ignore", "An update was skipped|A batch would|`shuffle"
                    )
                    epochs = len(rates) * sweep.window
                    model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[sweep])
            finally:
                start.restore()
                gc.collect()  # `fit` leaves its iterator in a cycle. Freed later, it would block.
    losses = np.array(sweep.losses)
    return RateSweep(_suggestion(rates[: len(losses)], losses), rates[: len(losses)], losses)


def _first_batch(x: Nest, y: Nest) -> Nest:
    for batch in _keras.batches_of(x, y, None, 2):
        return batches.unpacked(batch)
    raise ValueError("The data holds no batch. Pass at least one.")


def _like(model: keras.Model, rate: float) -> keras.Optimizer:
    """A new optimizer with the settings of the model's, and a number for its rate."""
    rule, *others = loss_scale.rules(model.optimizer) if model.optimizer else [None]
    if rule is None or others:
        raise ValueError(
            "`gk.find_learning_rate` needs a model that is compiled with one optimizer. "
            f"Received: {model.optimizer!r}"
        )

    def make() -> keras.Optimizer:
        config = _keras.config_with_rate(rule, rate, live.schedules(rule))
        if isinstance(rule, GradientMixin):  # Their classes may not be registered for saving.
            config |= {"clip": rule.clip, "weight_specs": rule.weight_specs}
            config["max_consecutive_skips"] = None
        new = type(rule).from_config(config)
        return new if rule is model.optimizer else keras.optimizers.LossScaleOptimizer(new)

    return backend.Replicas(rule).create(make)


class _Sweep(keras.callbacks.Callback):
    def __init__(self, rates: np.ndarray, rule: keras.Optimizer, bar: tqdm) -> None:
        super().__init__()
        self._rates, self._rule, self._bar = rates, rule, bar
        self.window = rule.gradient_accumulation_steps or 1
        self.losses: list[float] = []
        self._pieces: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.model.reset_metrics()  # Or `loss` would be the mean of the epoch so far.
        self._rule.learning_rate = float(self._rates[len(self.losses)])

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if "loss" not in (logs or {}) or not self._rule.built:
            raise ValueError(
                "`gk.find_learning_rate` needs a train step that applies `model.optimizer` and "
                f"reports a `loss`. It reported: {list(logs or {})}"
            )
        self._pieces.append(float(logs["loss"]))  # type: ignore[index, arg-type]
        if len(self._pieces) == self.window:
            self.losses.append(sum(self._pieces) / self.window)
            self._pieces = []
            self._bar.update()
            self.model.stop_training = len(self.losses) == len(self._rates) or self._has_blown_up()

    def _has_blown_up(self) -> bool:
        """By differences, since a loss may be negative."""
        losses = np.array(self.losses)
        if len(losses) < 2 * _SMOOTHED_OVER or not np.isfinite(losses).any():
            return False
        first, least = np.nanmedian(losses[np.isfinite(losses)][:_SMOOTHED_OVER]), np.nanmin(losses)
        return not (losses[-4:] <= first + max(abs(first), first - least)).any()


def _smoothed(losses: np.ndarray) -> np.ndarray:
    """The median drops a bad batch, and the mean of those evens out the rest."""

    def windows(values: np.ndarray, width: int) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(
            np.pad(values, width // 2, "reflect"), width
        )

    medians = np.median(windows(np.where(np.isfinite(losses), losses, np.inf), 3), 1)
    means = windows(medians, _SMOOTHED_OVER).mean(1)
    return np.where(np.isfinite(means), means, np.nan)


def _suggestion(rates: np.ndarray, losses: np.ndarray) -> float:
    smooth = _smoothed(losses)
    if np.isnan(smooth).all():
        raise ValueError(
            f"The loss was not finite, even at a rate of {rates[0]:g}. Check the data for NaN."
        )
    early = losses[np.isfinite(losses)][: 2 * _SMOOTHED_OVER]
    least, fall = np.nanmin(smooth), max(np.median(early) - np.nanmin(smooth), 0)
    if not fall > early.std():
        warnings.warn(
            f"No rate from {rates[0]:g} to {rates[-1]:g} lowered the loss by more than it varies "
            "between batches, so the suggestion means little. Try more `steps` or a larger batch.",
            stacklevel=3,
        )
    # The first valley: a later, deeper one owes its depth to the steps at the lower rates.
    smooth = np.nan_to_num(smooth, nan=np.inf)
    ahead = np.array(
        [smooth[i : np.searchsorted(rates, 2 * x) + 1].min() for i, x in enumerate(rates)]
    )
    is_valley = (smooth <= least + fall / 2) & (smooth <= ahead + fall / 50)
    return float(rates[np.argmax(is_valley)] / 2.5)
