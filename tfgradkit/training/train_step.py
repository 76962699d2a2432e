"""The train step of a prepared model."""

from __future__ import annotations

import functools
from typing import NamedTuple

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Grad, Nest
from tfgradkit.backends import backend
from tfgradkit.optimizers import calls
from tfgradkit.optimizers.loss_scale import require_twin
from tfgradkit.training import loss_weight

scan = backend.scan


class Sums(NamedTuple):
    """What the slices add up. `losses` are the total and each output's, times `weight`."""

    grads: list[Grad]
    losses: tf.Tensor
    weight: tf.Tensor


def rule_of(model: keras.Model) -> keras.Optimizer:
    """The model's optimizer, inside any loss scaler, which must be a `gk` one."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    require_twin(optimizer, "A model given to `gk.prepare` needs a `gk` optimizer.")
    return optimizer


class TrainStep:
    def __init__(self, model: keras.Model, micro_batch_size: int | None) -> None:
        self._model, self._micro_batch_size = model, micro_batch_size

    @tf.autograph.experimental.do_not_convert
    def __call__(self, data: Nest) -> dict[str, tf.Tensor]:
        model, size = self._model, self._micro_batch_size
        rule_of(model)
        batch = keras.utils.unpack_x_y_sample_weight(data)
        batch = tf.nest.map_structure(
            lambda x: x if x is None else keras.ops.convert_to_tensor(x), batch
        )
        _keras.build_for(model, batch)
        if not model.trainable_weights:
            raise ValueError("The model has no trainable weights. Unfreeze some, then `compile`.")
        first = next(x for x in tf.nest.flatten(batch[0]) if x is not None)
        rows = scan.length(first if size is None else batch, allow_empty=True)

        # Moving statistics and metrics are carried through the slices, and assigned at the end.
        trackers = [_keras.loss_tracker(model), *_keras.output_loss_trackers(model)]
        tracked = {id(variable) for tracker in trackers for variable in tracker.variables}
        carried = [*model.non_trainable_variables, *model.metrics_variables]
        carried = list({id(v): v for v in carried if id(v) not in tracked}.values())
        if size is None:
            sums, state = self._slice(carried, rows, False, batch, rows, {})
        else:
            sums, state = scan.scan(
                functools.partial(self._slice, carried, rows, True), batch, rows, size, {}
            )
            share = tf.math.divide_no_nan(tf.ones_like(sums.weight), sums.weight)
            sums = sums._replace(
                grads=scan.map_numbers(lambda g: scan.weighted(g, share), sums.grads)
            )

        with calls.carrying(rule_of(model), count=sums.weight):
            model.optimizer.apply_gradients(zip(sums.grads, model.trainable_weights))
        self._record(sums, state, carried, trackers, first)
        return model.get_metrics_result()

    def _slice(
        self,
        carried: list[keras.Variable],
        batch_rows: int | tf.Tensor,
        is_part: bool,
        data: Nest,
        rows: int | tf.Tensor,
        state: dict[int, tf.Tensor],
    ) -> tuple[Sums, dict[int, tf.Tensor]]:
        model, (x, y, sample_weight) = self._model, data
        terms: list[loss_weight.Term] = []
        regularized = [v for v in model.trainable_weights if v.regularizer is not None]
        with tf.GradientTape() as tape:
            # In a stateless scope, Keras gives regularizers only the variables that it maps.
            mapping = [(carried[i], value) for i, value in state.items()]
            mapping += [(v, tf.convert_to_tensor(v)) for v in regularized]
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                y_pred = _keras.forward(model, x)
                with _keras.losses_wrapped(model, functools.partial(loss_weight.measure, terms)):
                    total = _keras.total_loss(model, x, y, y_pred, sample_weight)
                self._refuse_if_inexact(terms, len(scope.losses))
                objective, losses, weight = self._as_mean(total, terms, rows, batch_rows)
                scaled = model.optimizer.scale_loss(objective)
                with tape.stop_recording():
                    model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
        grads = tape.gradient(scaled, model.trainable_weights)

        def times_weight(value: tf.Tensor) -> tf.Tensor:
            # A slice that is all padding adds nothing, even if it gave NaN.
            return tf.where(weight != 0, scan.weighted(value, weight), 0)

        if is_part:
            grads = scan.map_numbers(times_weight, grads)
        values = {i: scope.get_current_value(variable) for i, variable in enumerate(carried)}
        state = {
            i: tf.ensure_shape(x, carried[i].shape) for i, x in values.items() if x is not None
        }
        return Sums(grads, times_weight(tf.cast(losses, tf.float64)), weight), state

    def _refuse_if_inexact(self, terms: list[loss_weight.Term], added_losses: int) -> None:
        window = rule_of(self._model).gradient_accumulation_steps
        if not (self._micro_batch_size or window or backend.replica_count() > 1):
            return
        if reason := loss_weight.objection(self._model, terms, added_losses):
            raise ValueError(
                f"`gk.prepare` cannot split this model's batches exactly: {reason}. Train without "
                "`micro_batch_size`, accumulation and replicas; or write a `train_step` with "
                "`gk.sliced`, and give the optimizer the `weight` that you choose."
            )

    def _as_mean(
        self,
        total: tf.Tensor,
        terms: list[loss_weight.Term],
        rows: int | tf.Tensor,
        batch_rows: int | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """What to differentiate, what to report, and the weight by which both are averaged."""
        replicas = backend.replica_count()
        if not loss_weight.is_sum(terms):
            # Keras has divided each mean by the number of replicas.
            losses = [
                tf.reduce_mean(x) * replicas for x in (total, *(term.value for term in terms))
            ]
            return total * replicas, tf.stack(losses), loss_weight.weight(terms, rows)
        # A sum over n equal pieces is the mean of n times each. Regularizers count once.
        weight = tf.cast(tf.maximum(rows, 1) / tf.maximum(batch_rows, 1), tf.float64)
        pieces = tf.cast(replicas / weight, total.dtype)
        summed = tf.add_n([term.value * term.loss_weight for term in terms])
        reported = summed * pieces + (total - summed) * replicas
        window = rule_of(self._model).gradient_accumulation_steps or 1
        losses = [reported, *(term.value * pieces for term in terms)]
        return reported + summed * pieces * (window - 1), tf.stack(losses), weight

    def _record(
        self,
        sums: Sums,
        state: dict[int, tf.Tensor],
        carried: list[keras.Variable],
        trackers: list[keras.metrics.Mean],
        first: tf.Tensor,
    ) -> None:
        """Updates the metrics and the moving statistics, unless the batch is not finite."""
        rows = tf.cast(scan.length(first, allow_empty=True), tf.float64)
        floats = {i: value for i, value in state.items() if value.dtype.is_floating}
        spoiled = tf.reduce_any(
            [tf.reduce_any(tf.math.is_nan(x)) for x in floats.values()] or False
        ) & (rows > 0)
        counts = tf.stack([sums.weight, rows, tf.cast(spoiled, tf.float64)])
        totals = tf.concat([counts, sums.losses], 0)
        if backend.replica_count() > 1:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", totals)
        weight, all_rows, spoiled, *losses = tf.unstack(totals)
        finite = tf.reduce_all(tf.math.is_finite(totals)) & (spoiled == 0)
        for index, value in state.items():
            variable = carried[index]
            variable.assign(
                tf.where(finite & (rows > 0), value, variable) if index in floats else value
            )
        for tracker, loss in zip(trackers, losses):
            # Keras weights an output's loss by the batch size only where a trace knows it.
            count = (
                all_rows / backend.replica_count()
                if tracker is trackers[0]
                else first.shape[0] or 1
            )
            mean = tf.where(finite, tf.math.divide_no_nan(loss, weight), 0)
            tracker.update_state(mean, sample_weight=tf.cast(finite, tf.float64) * count)
