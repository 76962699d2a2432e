"""A second gradient at the same weights, from which the noise scale follows.

It is that of half of the *next* batch. That is independent of the update's in its examples and its
dropout masks alike, so their inner product is an unbiased estimate of the signal.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients, slices, snapshots
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.engine.gradient import Gradient
from tfgradkit.stats.moments import Moments
from tfgradkit.training import batches, loss_terms, slicing
from tfgradkit.training.train_step import TrainStep

_OTHER_DRAWS = 7919  # Added to each seed, so that the probe does not share the update's noise.


def applies_to(model: keras.Model) -> bool:
    """Whether the model's gradient is known, and it can take half a batch."""
    if not (_keras.has_stock_step(model) or isinstance(model.train_step, TrainStep)):
        return False
    return not any(getattr(x, "stateful", False) for x in _keras.all_layers(model))


def has_fixed_batch(model: keras.Model) -> bool:
    """It may not mean it: a `Sequential` without an `Input` takes its first batch's size."""
    return any(x.shape[:1] != (None,) for x in _keras.symbolic_inputs(model))


class Products(NamedTuple):
    """Per weight, by position, for the probe's gradient h and the update's g."""

    h_h: np.ndarray
    g_h: np.ndarray
    h_rows: int
    g_rows: int


type Probed = Callable[[], Products]  # Calling it waits for the device.


class Probe:
    """The update's gradient stays in the step. It is known by how it moves the running mean."""

    def __init__(self, model: keras.Model, moments: Moments) -> None:
        self._model, self._moments, self._plan = model, moments, moments.plan
        self._of_model, self._has_run = snapshots.variables_of(model), False

        def quick(function: Callable[..., Nest], variables: list[Variable]) -> Callable[..., Nest]:
            if model.run_eagerly:
                return function
            return backend.Quick(function, variables, bool(model.jit_compile))

        self._run_before = quick(self._before, [*self._state(), *moments.variables])
        self._run_after = quick(self._after, moments.variables)

    def begin(self, batch: Nest, update_rows: int) -> Callable[[], Probed]:
        """Call it before the step that applies an update, and its result after that step."""
        batch = batches.unpacked(backend.shares(self._model, batch)[0])
        rows = max(1, min(batches.rows(batch), update_rows // 2))
        with backend.seeds_kept():
            grads, numbers = self._undone_on_error(
                lambda: self._run_before(batch, rows, update_rows)
            )

        return lambda: functools.partial(
            self._products, numbers, self._run_after(grads), rows, update_rows
        )

    def _products(self, before: Array, after: Array, *rows: int) -> Products:
        (h_h, old, old_total), (new, total) = (
            backend.to_numpy(x).astype(np.float64) for x in (before, after)
        )
        kept = self._moments.kept(old_total, total, 1)
        share = total - kept * old_total
        g_h = (new - kept * old) / np.where(share > 0, share, np.inf)
        return Products(self._plan.by_position(h_h), self._plan.by_position(g_h), *rows)

    def _state(self) -> list[Variable]:
        model = self._model
        return [*self._of_model, *model.metrics_variables, *_keras.global_seeds()]

    def _undone_on_error(self, run: Callable[[], Nest]) -> Nest:
        """A graph that fails half way has not put the state back. If it fails, it does at once."""
        start = Snapshot([] if self._has_run else self._state())
        try:
            result, self._has_run = backend.unscoped(run), True
        except Exception:
            start.restore()
            raise
        return result

    def _before(self, batch: Nest, rows: Array, update_rows: Array) -> tuple[list[Grad], Array]:
        model, start = self._model, Snapshot(self._state())

        def gradient(data: Nest) -> list[Grad]:
            return self._gradient(data, update_rows)

        if size := getattr(model.train_step, "micro_batch_size", None):
            gradient = slicing.sliced(gradient, slice_size=size)  # type: ignore[assignment]
        try:
            backend.shift_graph_seed(_OTHER_DRAWS)
            for variable, copy, seed in start.held:
                if _keras.is_seed(variable):
                    backend.assign(copy, seed + _OTHER_DRAWS)
            grads = gradient(slices.cut(batch, 0, rows))
        finally:
            start.keep_only([x.variable for x in start.held])
            start.restore()
        return grads, ops.concatenate([self._packed(grads).norms[None] ** 2, self._after(grads)])

    def _gradient(self, data: Nest, update_rows: Array) -> list[Grad]:
        model, (x, y, sample_weight) = self._model, data

        def loss() -> tuple[Array, None]:
            terms, total = loss_terms.losses(model, x, y, _keras.forward(model, x), sample_weight)
            if loss_terms.is_sum(terms):  # It grows with the batch.
                times = update_rows / (self._calls_averaged() * slices.length(data))
                summed = sum(term.value * term.loss_weight for term in terms)
                total += summed * ops.cast(times - 1, total.dtype)
            return model.optimizer.scale_loss(total), None

        weights = [weight.variable for weight in self._plan.weights]
        trained = set(map(_keras.variable_key, model.trainable_weights))
        unscale = 1 / ops.convert_to_tensor(model.optimizer.scale_loss(ops.ones(())))
        return [
            None
            if grad is None or _keras.variable_key(w) not in trained
            else gradients.scaled(grad, unscale)
            for grad, w in zip(backend.gradient(loss, weights)[0], weights)
        ]

    def _calls_averaged(self) -> int:
        """Keras takes the mean over a window, and a prepared model adds up a summed loss."""
        rule = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        is_prepared = isinstance(self._model.train_step, TrainStep)
        return 1 if is_prepared else rule.gradient_accumulation_steps or 1

    def _packed(self, grads: list[Grad]) -> Gradient:
        return gradients.pack(self._plan, gradients.by_position(self._plan, grads, None))

    def _after(self, grads: list[Grad]) -> Array:
        return ops.stack(self._moments.products(self._packed(grads)))
