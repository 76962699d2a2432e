"""`prepare`: an exact train step for any Keras model."""

from __future__ import annotations

import functools
from typing import TypeVar

import keras

from tfgradkit import _keras
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.optimizers import LossScaleOptimizer
from tfgradkit.training.train_step import TrainStep, rule_of

Model = TypeVar("Model", bound=keras.Model)


def prepare(model: Model, *, micro_batch_size: int | None = None) -> Model:
    """Gives `model` an exact train step, in place, before or after `compile`, and returns it.

    The step tells a `gk` optimizer each piece's `weight` (examples, unmasked tokens or summed
    sample weights), so that replicas, accumulation and slices give the whole batch's update. It
    keeps a batch that is not finite out of the metrics and out of moving statistics.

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
    prepared = isinstance(model.train_step, TrainStep)
    if not prepared and getattr(model.train_step, "__func__", None) is not keras.Model.train_step:
        raise ValueError(
            f"{type(model).__name__} has a `train_step` of its own, which `gk.prepare` would "
            "replace. In it, use `gk.sliced` to cut the batch, and pass `weight=` to the optimizer."
        )
    # A class with its own `compile`, as in KerasHub, comes compiled with a placeholder optimizer.
    placeholder = type(model).compile is not keras.Model.compile
    if model.compiled:
        try:
            _adopt_optimizer(model)
        except ValueError:
            if not placeholder:
                raise
    if not prepared:
        compile_ = model.compile

        @functools.wraps(compile_)
        def compile_and_adopt(*args: object, **kwargs: object) -> None:
            compile_(*args, **kwargs)
            _adopt_optimizer(model)

        _keras.patch(model, compile=compile_and_adopt)
    _keras.patch(model, train_step=TrainStep(model, micro_batch_size), train_function=None)
    return model


def _adopt_optimizer(model: keras.Model) -> None:
    """Swaps Keras's loss scaler, which drops pieces behind the guard's back, for `gk`'s."""
    rule, stock = rule_of(model), model.optimizer
    if stock is rule or isinstance(stock, LossScaleOptimizer):
        return

    def replacement() -> LossScaleOptimizer:
        least = min(1.0, stock.initial_scale)
        scaler = LossScaleOptimizer(
            rule, stock.initial_scale, stock.dynamic_growth_steps, least, name=stock.name
        )
        if stock.built:
            scaler.dynamic_scale.assign(max(float(stock.dynamic_scale.numpy()), least))
            scaler.step_counter.assign(stock.step_counter.numpy())
        return scaler

    _keras.replace_compiled_optimizer(model, backend.Replicas(rule).create(replacement))
