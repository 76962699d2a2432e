"""A second gradient at the same weights, from which the noise scale follows.

It is that of half of the *next* batch. That is independent of the update's in its examples and its
dropout masks alike, so their inner product is an unbiased estimate of the signal.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Grad, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.engine.gradient import Gradient
from tfgradkit.stats.moments import Moments
from tfgradkit.training import batches, loss_weight, slicing
from tfgradkit.training.train_step import TrainStep

_OTHER_DRAWS = 7919  # Added to each seed, so that the probe does not share the update's noise.


def applies_to(model: keras.Model) -> bool:
    """Whether the model's gradient is known, and it can take half a batch."""
    if not (_keras.has_stock_step(model) or isinstance(model.train_step, TrainStep)):
        return False
    fixed = any(x.shape[:1] != (None,) for x in _keras.symbolic_inputs(model))
    return not fixed and not any(getattr(x, "stateful", False) for x in _keras.all_layers(model))


@functools.lru_cache(64)
def _sizes(*sizes: int) -> list[tf.Tensor]:
    """As tensors, so that another size needs no other trace."""
    return [tf.constant(size) for size in sizes]


class Products(NamedTuple):
    """Per weight, by position, for the probe's gradient h and the update's g."""

    h_h: np.ndarray
    g_h: np.ndarray
    rows: int  # Of h.


class Probe:
    """The update's gradient stays in the step. It is known by how it moves the running mean."""

    def __init__(self, model: keras.Model, moments: Moments) -> None:
        self._model, self._moments, self._plan = model, moments, moments.plan
        self._variables, self._has_run = backend.variables_of(model), False
        eager = model.run_eagerly
        self._run_before = self._before if eager else backend.Quick(self._before)
        self._run_after = self._after if eager else backend.Quick(self._after)

    def begin(self, batch: Nest, update_rows: int) -> Callable[[], Products]:
        """Call it before the step that applies an update, and its result after that step."""
        batch = batches.unpacked(backend.first_replicas_batch(self._model, batch))
        rows = max(1, min(batches.rows(batch), update_rows // 2))
        with backend.seeds_kept():
            grads, numbers = self._undone_on_error(
                lambda: self._run_before(batch, *_sizes(rows, update_rows))
            )

        def finish() -> Products:
            (h_h, old, old_total), (new, total) = numbers.numpy(), self._run_after(grads).numpy()
            kept = self._moments.kept(old_total, total, 1)
            share = total - kept * old_total
            g_h = (new - kept * old) / np.where(share > 0, share, np.inf)
            return Products(self._plan.by_position(h_h), self._plan.by_position(g_h), rows)

        return finish

    def _state(self) -> list[Variable]:
        model = self._model
        return [*self._variables, *model.metrics_variables, *_keras.global_seeds()]

    def _undone_on_error(self, run: Callable[[], Nest]) -> Nest:
        """A graph that fails half way has not put the state back. If it fails, it does at once."""
        start = backend.Snapshot([] if self._has_run else self._state())
        try:
            result, self._has_run = backend.unscoped(run), True
        except Exception:
            start.restore()
            raise
        return result

    def _before(
        self, batch: Nest, rows: tf.Tensor, update_rows: tf.Tensor
    ) -> tuple[list[Grad], tf.Tensor]:
        model, start = self._model, backend.Snapshot(self._state())

        def gradient(data: Nest) -> list[Grad]:
            return self._gradient(data, update_rows)

        if size := getattr(model.train_step, "micro_batch_size", None):
            gradient = slicing.sliced(gradient, slice_size=size)  # type: ignore[assignment]
        compiled = (
            tf.function(gradient, autograph=False, jit_compile=True)
            if model.jit_compile
            else gradient
        )
        try:
            backend.shift_graph_seed(_OTHER_DRAWS)
            for variable, copy, seed in start.held:
                if _keras.is_seed(variable):
                    copy.assign(seed + _OTHER_DRAWS)
            grads = compiled(backend.scan.cut(batch, 0, rows))
        finally:
            start.keep_only([x.variable for x in start.held])
            start.restore()
        return grads, tf.concat([[self._packed(grads).norms ** 2], self._after(grads)], 0)

    def _gradient(self, data: Nest, update_rows: tf.Tensor) -> list[Grad]:
        model, (x, y, sample_weight) = self._model, data
        with tf.GradientTape() as tape:
            terms, total = loss_weight.losses(model, x, y, _keras.forward(model, x), sample_weight)
            if loss_weight.is_sum(terms):  # It grows with the batch.
                times = update_rows / (self._calls_averaged() * backend.scan.length(data))
                summed = tf.add_n([term.value * term.loss_weight for term in terms])
                total += summed * tf.cast(times - 1, total.dtype)
            scaled = model.optimizer.scale_loss(total)
        weights = [weight.variable for weight in self._plan.weights]
        trained = set(map(_keras.variable_key, model.trainable_weights))
        unscale = 1 / tf.convert_to_tensor(model.optimizer.scale_loss(tf.constant(1.0)))
        return [
            None
            if grad is None or _keras.variable_key(w) not in trained
            else backend.scaled(grad, unscale)
            for grad, w in zip(tape.gradient(scaled, weights), weights)
        ]

    def _calls_averaged(self) -> int:
        """Keras takes the mean over a window, and a prepared model adds up a summed loss."""
        rule = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        is_prepared = isinstance(self._model.train_step, TrainStep)
        return 1 if is_prepared else rule.gradient_accumulation_steps or 1

    def _packed(self, grads: list[Grad]) -> Gradient:
        return backend.pack(self._plan, backend.by_position(self._plan, grads, None))

    def _after(self, grads: list[Grad]) -> tf.Tensor:
        return tf.stack(self._moments.products(self._packed(grads)))
