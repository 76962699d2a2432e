"""The train step of a prepared model."""

import functools
from typing import NamedTuple

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Nest, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import slices, snapshots
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.core.checks import listed
from tfgradkit.optimizers import calls
from tfgradkit.optimizers.loss_scale import require_twin
from tfgradkit.training import batches, loss_terms, state, trial
from tfgradkit.training.loss_terms import as_wide
from tfgradkit.training.tallies import Tallies


class Sums(NamedTuple):
    """What the slices add up. `losses` are the total and each output's, times `count`."""

    grads: list[Grad]
    losses: Array
    count: Array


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
        replicas = backend.replicas_of(rule)
        return bool(self.micro_batch_size or rule.gradient_accumulation_steps or replicas > 1)

    def try_out(self, data: Nest) -> bool:
        """Refuses a model whose pieces do not add up. Returns whether `data` could tell."""
        model, size, batch = self._model, self.micro_batch_size, self._unpacked(data)
        cuts = size is not None and slices.length(batch, allow_empty=True) > size
        stateful = [x.name for x in _keras.all_layers(model) if getattr(x, "stateful", False)]
        if cuts and stateful:
            raise _refusal(f"the stateful {listed(stateful)} keeps a state for each example")
        if stateful:  # It takes whole batches only.
            return True
        if (outcome := trial.run(model, batch, cuts)) is None:
            return False
        if outcome.objection:
            raise _refusal(outcome.objection)
        self.rewound = outcome.rewound
        return cuts or size is None

    def _unpacked(self, data: Nest) -> Nest:
        """Inputs, targets and sample weights as tensors, with the model built for them."""
        batch = batches.unpacked(data)
        _keras.build_for(self._model, batch)
        return batch

    @backend.unconverted
    def __call__(self, *args: Nest) -> Nest:
        return backend.call_step(self._model, self.run, *args)

    def run(self, data: Nest) -> _keras.Logs:
        model, rule, batch = self._model, rule_of(self._model), self._unpacked(data)
        if not model.trainable_weights:
            raise ValueError("The model has no trainable weights. Unfreeze some, then `compile`.")
        first = next(x for x in backend.nest.flatten(batch[0]) if x is not None)
        with state.for_step(model) as guard:
            tallies = Tallies(model)
            sums = self._over_slices(batch, first)
            with calls.carrying(rule, count=sums.count):
                model.optimizer.apply_gradients(zip(sums.grads, model.trainable_weights))
            guard.settle(rejected=~tallies.record(sums.losses, sums.count, first))
        return model.get_metrics_result()

    def _over_slices(self, batch: Nest, first: Array) -> Sums:
        model, size = self._model, self.micro_batch_size
        rows = slices.length(first if size is None else batch, allow_empty=True)
        if size is None:
            return self._slice(batch, rows, rows)
        start = Snapshot(self.rewound)

        def weighted_slice(data: Nest, own_rows: int | Array) -> Sums:
            start.restore()
            sums = self._slice(data, own_rows, rows)
            times_count = functools.partial(_times, sums.count)
            return sums._replace(grads=slices.map_numbers(times_count, sums.grads))

        with snapshots.unaggregated([*snapshots.variables_of(model), *model.metrics_variables]):
            shards = backend.slices.batch_shards()
            sums = slices.scan(weighted_slice, batch, rows, size * shards, shards=shards)
        share = ops.divide_no_nan(ops.ones_like(sums.count), sums.count)
        return sums._replace(
            grads=slices.map_numbers(lambda g: slices.weighted(g, share), sums.grads)
        )

    def _slice(self, data: Nest, rows: int | Array, batch_rows: int | Array) -> Sums:
        model, (x, y, sample_weight) = self._model, data

        def loss() -> tuple[Array, Nest]:
            y_pred = _keras.forward(model, x)
            terms, total = loss_terms.losses(model, x, y, y_pred, sample_weight)
            added_losses = len(_keras.added_losses(model))
            if self.splits() and (reason := loss_terms.objection(model, terms, added_losses)):
                raise _refusal(reason)
            objective, losses, count = self._as_mean(total, terms, rows, batch_rows)
            return model.optimizer.scale_loss(objective), (y_pred, losses, count)

        grads, (y_pred, losses, count) = backend.gradient(loss, model.trainable_weights)
        model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
        return Sums(grads, _times(count, as_wide(losses)), count)

    def _as_mean(
        self,
        total: Array,
        terms: list[loss_terms.Term],
        rows: int | Array,
        batch_rows: int | Array,
    ) -> tuple[Array, Array, Array]:
        """What to differentiate, what to report, and the count by which both are averaged."""
        replicas = backend.replica_count()
        if not loss_terms.is_sum(terms):
            # Keras has divided each mean by the number of replicas.
            losses = [ops.mean(x) * replicas for x in (total, *(term.value for term in terms))]
            return total * replicas, ops.stack(losses), loss_terms.count(terms, rows)
        # A sum over n equal pieces is the mean of n times each. Regularizers count once.
        count = ops.maximum(as_wide(rows), 1) / ops.maximum(as_wide(batch_rows), 1)
        pieces = ops.cast(replicas / count, total.dtype)
        summed = sum(term.value * term.loss_weight for term in terms)
        reported = summed * pieces + (total - summed) * replicas
        window = rule_of(self._model).gradient_accumulation_steps or 1
        losses = [reported, *(term.value * pieces for term in terms)]
        return reported + summed * pieces * (window - 1), ops.stack(losses), count


def _times(count: Array, value: Array) -> Array:
    """A slice that is all padding adds nothing, even if it gave NaN."""
    return ops.where(count != 0, slices.weighted(value, count), 0)
