"""Reading data as `fit` does, for the functions that look at a model without training it."""

from collections.abc import Iterator

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend
from tfgradkit.bridge import slices
from tfgradkit.core import checks

_ROWS_READ_AT_ONCE = 4096
_ENDLESS = -1  # A tf.data dataset's cardinality.


def check(function: str, model: keras.Model, batch_size: int | None) -> None:
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(
            f"`gk.{function}` takes a compiled Keras model. Received: {model!r}. Call `compile`."
        )
    if batch_size is not None:
        checks.integer("batch_size", batch_size, at_least=1)


def unpacked(data: Nest) -> Nest:
    """Inputs, targets and sample weights, as tensors or `None`."""

    def as_tensor(leaf: object) -> Array | None:
        absent = leaf is None or hasattr(leaf, "has_value")  # tf.data's form of `None`.
        return None if absent else ops.convert_to_tensor(leaf)

    return backend.nest.map_structure(as_tensor, keras.utils.unpack_x_y_sample_weight(data))


def build_without_optimizer(model: keras.Model, batch: Nest) -> None:
    with _keras.trained_aside(model, None), backend.strategy_scope(model):
        _keras.build_for(model, batch)


def in_order(x: Nest, y: Nest, sample_weight: Nest) -> Iterator[Nest]:
    """One pass over arrays or a dataset, a part at a time."""
    if hasattr(x, "cardinality") and x.cardinality() == _ENDLESS:
        raise ValueError("The dataset never ends. Pass one without `repeat`, or `dataset.take(n)`.")
    return map(unpacked, _keras.batches_of(x, y, sample_weight, _ROWS_READ_AT_ONCE))


def rows(batch: Nest) -> int:
    """Going by its first tensor, as Keras does."""
    return next(x for x in backend.nest.flatten(batch) if ops.is_tensor(x)).shape[0]


def cut(batch: Nest, size: int) -> Iterator[Nest]:
    count = slices.length(batch, allow_empty=True)
    return (slices.cut(batch, start, size) for start in range(0, count, size))
