"""`prepare`: an exact train step for any Keras model."""

import functools

import keras

from tfgradkit import _keras
from tfgradkit.core import checks
from tfgradkit.training import tallies
from tfgradkit.training.train_step import TrainStep, rule_of


def prepare[Model: keras.Model](model: Model, *, micro_batch_size: int | None = None) -> Model:
    """Gives `model` an exact train step, in place, before or after `compile`, and returns it.

    The step tells a `gk` optimizer each piece's `weight` (examples, unmasked tokens or summed
    sample weights), so that replicas, accumulation and slices give the whole batch's update. It
    keeps a batch whose loss is not finite out of the metrics.

    Like a callback, this is not saved: call it again after loading.

    Args:
        model: A Keras model without a `train_step` of its own.
        micro_batch_size: Cuts each replica's batch into slices of this many examples, with one
            slice's activations alive at a time.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        >>> gk.prepare(model, micro_batch_size=3).compile(gk.optimizers.SGD(0.5), "mse")
        >>> _ = model.train_on_batch(np.zeros((4, 1)), np.array([1.0, 1.0, 1.0, 5.0]))
        >>> model.layers[0].bias.numpy().tolist()
        [2.0]
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"`gk.prepare` takes a Keras model. Received: {model!r}")
    if micro_batch_size is not None:
        micro_batch_size = checks.integer("micro_batch_size", micro_batch_size, at_least=1)
    if not (isinstance(model.train_step, TrainStep) or _keras.has_stock_step(model)):
        raise ValueError(
            f"{type(model).__name__} has a `train_step` of its own, which `gk.prepare` would "
            "replace. In it, use `gk.sliced` to cut the batch, and pass `weight=` to the optimizer."
        )
    # A class with its own `compile`, as in KerasHub, comes compiled with a placeholder optimizer.
    if model.compiled and type(model).compile is keras.Model.compile:
        rule_of(model)
    of_keras = functools.partial(type(model).get_metrics_result, model)
    _keras.patch(
        model,
        train_step=TrainStep(model, micro_batch_size),
        train_function=None,
        get_metrics_result=functools.partial(tallies.results, model, of_keras),
    )
    return model
