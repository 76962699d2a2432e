"""The train step of a prepared model."""

from __future__ import annotations

import functools
from typing import NamedTuple

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Grad, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.core.checks import listed
from tfgradkit.optimizers import calls
from tfgradkit.optimizers.loss_scale import require_twin
from tfgradkit.training import batches, loss_weight, state, trial
from tfgradkit.training.tallies import Tallies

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


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"`gk.prepare` cannot split this model's batches exactly: {reason}. Train without "
        "`micro_batch_size`, accumulation and replicas; or write a `train_step` with `gk.sliced`, "
        "and give the optimizer the `weight` that you choose."
    )


class TrainStep:
    def __init__(self, model: keras.Model, micro_batch_size: int | None) -> None:
        self._model, self.micro_batch_size = model, micro_batch_size
        self.rewound: tuple[Variable, ...] = ()

    def splits(self) -> bool:
        rule = rule_of(self._model)
        replicas = _keras.strategy_of(rule).num_replicas_in_sync
        return bool(self.micro_batch_size or rule.gradient_accumulation_steps or replicas > 1)

    def try_out(self, data: Nest) -> bool:
        """Refuses a model whose pieces do not add up. Returns whether `data` could tell."""
        model, size, batch = self._model, self.micro_batch_size, self._unpacked(data)
        slices = size is not None and scan.length(batch, allow_empty=True) > size
        stateful = [x.name for x in _keras.all_layers(model) if getattr(x, "stateful", False)]
        if slices and stateful:
            raise _refusal(f"the stateful {listed(stateful)} keeps a state for each example")
        if stateful:  # It takes whole batches only.
            return True
        if (outcome := trial.run(model, batch, slices)) is None:
            return False
        if outcome.objection:
            raise _refusal(outcome.objection)
        self.rewound = outcome.rewound
        return slices or size is None

    def _unpacked(self, data: Nest) -> Nest:
        """Inputs, targets and sample weights as tensors, with the model built for them."""
        batch = batches.unpacked(data)
        _keras.build_for(self._model, batch)
        return batch

    @tf.autograph.experimental.do_not_convert
    def __call__(self, data: Nest) -> dict[str, tf.Tensor]:
        model, rule, batch = self._model, rule_of(self._model), self._unpacked(data)
        if not model.trainable_weights:
            raise ValueError("The model has no trainable weights. Unfreeze some, then `compile`.")
        first = next(x for x in tf.nest.flatten(batch[0]) if x is not None)
        with state.joined(model) as guard:
            tallies = Tallies(model)
            sums = self._over_slices(batch, first)
            with calls.carrying(rule, count=sums.weight):
                model.optimizer.apply_gradients(zip(sums.grads, model.trainable_weights))
            guard.settle(rejected=~tallies.record(sums.losses, sums.weight, first))
        return model.get_metrics_result()

    def _over_slices(self, batch: Nest, first: tf.Tensor) -> Sums:
        model, size = self._model, self.micro_batch_size
        rows = scan.length(first if size is None else batch, allow_empty=True)
        if size is None:
            return self._slice(batch, rows, rows)
        start = backend.Snapshot(self.rewound)

        def weighted_slice(data: Nest, own_rows: int | tf.Tensor) -> Sums:
            start.restore()
            sums = self._slice(data, own_rows, rows)
            times_weight = functools.partial(_times, sums.weight)
            return sums._replace(grads=scan.map_numbers(times_weight, sums.grads))

        with backend.unaggregated([*backend.variables_of(model), *model.metrics_variables]):
            sums = scan.scan(weighted_slice, batch, rows, size)
        share = tf.math.divide_no_nan(tf.ones_like(sums.weight), sums.weight)
        return sums._replace(grads=scan.map_numbers(lambda g: scan.weighted(g, share), sums.grads))

    def _slice(self, data: Nest, rows: int | tf.Tensor, batch_rows: int | tf.Tensor) -> Sums:
        model, (x, y, sample_weight) = self._model, data
        with tf.GradientTape() as tape:
            y_pred = _keras.forward(model, x)
            terms, total = loss_weight.losses(model, x, y, y_pred, sample_weight)
            objective, losses, weight = self._as_mean(total, terms, rows, batch_rows)
            scaled = model.optimizer.scale_loss(objective)
        added_losses = len(_keras.added_losses(model))
        if self.splits() and (reason := loss_weight.objection(model, terms, added_losses)):
            raise _refusal(reason)
        grads = tape.gradient(scaled, model.trainable_weights)
        model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
        return Sums(grads, _times(weight, tf.cast(losses, tf.float64)), weight)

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


def _times(weight: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """A slice that is all padding adds nothing, even if it gave NaN."""
    return tf.where(weight != 0, scan.weighted(value, weight), 0)
