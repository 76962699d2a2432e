"""Keras's TensorFlow trainer: its steps, its batches, and its loss scaler."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._keras import Hook, Logs
from tfgradkit._types import Grad, Nest, Variable
from tfgradkit.backends.tensorflow.functions import Matched

END_OF_DATA = (StopIteration, tf.errors.OutOfRangeError)


def as_stateful(model: keras.Model, step: Callable[[Nest], Logs]) -> Callable[[Nest], Logs]:
    """A `train_step` of Keras's form, as a function of the data alone."""
    return step


def call_step[T](model: keras.Model, function: Callable[[T], Logs], argument: T) -> Logs:
    """Calls one of the library's steps, or train functions, with the arguments of Keras's."""
    return function(argument)


call_train_function = call_step


def train_function(
    model: keras.Model,
    step: Callable[[Nest], Nest],
    make: Callable[..., object],
    extras: Sequence[Variable],
    single_steps: bool,
) -> Callable[[Iterator[Nest]], Nest]:
    """What `make` gives for `step`. It finds its variables, and takes single batches, anyway."""

    def matched(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
        function = function if model.run_eagerly else Matched(function)
        return type(model)._autoconvert_optionals(model, function)

    return _keras.made_aside(model, step, make, _autoconvert_optionals=matched)


def is_threaded(model: keras.Model) -> bool:
    return False


def strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[object]:
    return model.distribute_strategy.scope()


def batches_in(model: keras.Model, item: Nest) -> list[Nest]:
    """Of what an iterator of `fit` gives."""
    return [item]


def shares(model: keras.Model, batch: Nest) -> Sequence[Nest]:
    """Each replica's part of a batch."""
    return model.distribute_strategy.experimental_local_results(batch)


def joined(batch: Nest) -> Nest:
    """A batch with the replicas' shares joined again."""

    def join(leaf: object) -> object:
        if not isinstance(leaf, tf.distribute.DistributedValues):
            return leaf
        parts = list(leaf.values)
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, parts)
        try:
            return tf.concat(parts, 0)
        except tf.errors.InvalidArgumentError:  # Each replica has padded its own.
            return parts

    return tf.nest.map_structure(join, batch)


def bytes_of(batch: Nest) -> int:
    return sum(
        x.shape.num_elements() * x.dtype.size
        for x in tf.nest.flatten(batch, expand_composites=True)
        if isinstance(x, tf.Tensor) and x.dtype.is_numeric
    )


def on_stock_scaler(scaler: keras.Optimizer, on_skip: Hook) -> Callable[[], None]:
    """Calls `on_skip(grads, variables)` in the branch where Keras's loss scaler drops a piece."""
    apply, drop = scaler._tf_apply, scaler._stateful_handle_non_finite_grads
    calls: list[tuple[Sequence[Grad], Sequence[Variable]]] = []

    def remembering(
        grads: Sequence[Grad], trainable_variables: list[Variable] | None = None
    ) -> None:
        calls.append((grads, trainable_variables or _keras.weights_of(scaler)))
        try:
            apply(grads, trainable_variables)
        finally:
            calls.clear()

    def hooked() -> None:
        on_skip(*calls[0])  # Keras decides by the first replica alone.
        drop()

    return _keras.patch(scaler, _tf_apply=remembering, _stateful_handle_non_finite_grads=hooked)
