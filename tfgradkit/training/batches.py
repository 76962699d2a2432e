"""Reading data as `fit` does, for the functions that look at a model without training it."""

from __future__ import annotations

from collections.abc import Iterator

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Nest
from tfgradkit.backends import backend
from tfgradkit.core import checks

_ROWS_READ_AT_ONCE = 4096


def check(function: str, model: keras.Model, batch_size: int | None) -> None:
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(
            f"`gk.{function}` takes a compiled Keras model. Received: {model!r}. Call `compile`."
        )
    if batch_size is not None:
        checks.integer("batch_size", batch_size, at_least=1)


def unpacked(data: Nest) -> Nest:
    """Inputs, targets and sample weights, as tensors or `None`."""

    def as_tensor(leaf: object) -> tf.Tensor | None:
        absent = leaf is None or isinstance(leaf, tf.experimental.Optional)
        return None if absent else keras.ops.convert_to_tensor(leaf)

    return tf.nest.map_structure(as_tensor, keras.utils.unpack_x_y_sample_weight(data))


def in_order(x: Nest, y: Nest, sample_weight: Nest) -> Iterator[Nest]:
    """One pass over arrays or a dataset, a part at a time."""
    if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends. Pass one without `repeat`, or `dataset.take(n)`.")
    return map(unpacked, _keras.batches_of(x, y, sample_weight, _ROWS_READ_AT_ONCE))


def rows(batch: Nest) -> int:
    """Going by its first tensor, as Keras does."""
    return next(x for x in tf.nest.flatten(batch) if tf.is_tensor(x)).shape[0]


def cut(batch: Nest, size: int) -> Iterator[Nest]:
    count = backend.scan.length(batch, allow_empty=True)
    return (backend.scan.cut(batch, start, size) for start in range(0, count, size))
