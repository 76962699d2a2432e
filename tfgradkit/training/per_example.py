"""`example_norms`: how hard each example pulls on the weights."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Array, Nest
from tfgradkit.backends import backend
from tfgradkit.bridge import slices
from tfgradkit.training import batches, loss_terms

_MOST_VALUES = 2**25  # In the gradients of one default batch.


def example_norms(
    model: keras.Model,
    x: Nest,
    y: Nest = None,
    sample_weight: Nest = None,
    *,
    batch_size: int | None = None,
) -> np.ndarray:
    """Each example's gradient norm under the compiled loss, in inference mode.

    That is the gradient of a batch that holds the example alone. After an epoch or two, the largest
    often belong to examples that are mislabelled or corrupt. One that is not finite gives NaN.

    Args:
        model: A compiled model. Nothing in it changes.
        x: Arrays or a dataset, as for `fit`. The result is in their order, so do not shuffle.
        y: As for `fit`.
        sample_weight: As for `fit`.
        batch_size: The most examples to take at once, which sets the memory. By default up to 256,
            and fewer for a large model.

    Example:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([layer])
        >>> model.compile("sgd", "mse")
        >>> gk.example_norms(model, np.ones((3, 1)), np.array([1.0, -4.0, np.nan])).tolist()
        [2.0, 8.0, nan]
    """
    batches.check("example_norms", model, batch_size)
    data = batches.in_order(x, y, sample_weight)
    if (first := next(data, None)) is None:
        return np.zeros(0)
    batches.build_without_optimizer(model, first)
    values = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    most = batch_size or int(np.clip(_MOST_VALUES // max(values, 1), 1, 256))
    # Two parts at a time keep the cores busy through the many small operations.
    threads = min(2, most)
    size = max(1, min(most // threads, slices.length(first, allow_empty=True)))
    has_loop = any(isinstance(x, keras.layers.RNN) for x in _keras.all_layers(model))
    function = backend.per_example.mapped(
        _squared_norm_for(model), model.variables, model.jit_compile, not has_loop
    )
    of_part = functools.partial(_padded, function, size)
    squares: list[np.ndarray] = []
    with backend.seeds_kept(), ThreadPoolExecutor(threads) as pool:
        for batch in itertools.chain([first], data):
            parts = batches.cut(batch, size)
            squares += pool.map(of_part, itertools.islice(parts, 1))  # Alone, as it may trace.
            squares += pool.map(of_part, parts)
    joined = np.sqrt(np.concatenate([np.zeros(0), *squares]))
    return np.where(np.isfinite(joined), joined, np.nan)


def _squared_norm_for(model: keras.Model) -> Callable[[Nest], Array]:
    weights = model.trainable_weights
    if not weights:
        raise ValueError("The model has no trainable weights, so no gradient. Unfreeze some.")

    def squared_norm(example: Nest) -> Array:
        x, y, sample_weight = example

        def loss() -> tuple[Array, None]:
            with backend.unassigned(weights):
                y_pred = _keras.forward(model, x, training=False)
                return _keras.total_loss(model, x, y, y_pred, sample_weight, training=False), None

        grads = [grad for grad in backend.gradient(loss, weights)[0] if grad is not None]
        return sum(map(backend.per_example.squared_norm, grads), loss_terms.as_wide(0))

    return squared_norm


def _padded(function: Callable[[Nest], Array], size: int, part: Nest) -> np.ndarray:
    """A short part is filled up with its last example, to spare a trace for its size."""
    rows = slices.length(part)
    if rows < size:
        part = slices.take(part, np.minimum(np.arange(size), rows - 1))
    return backend.to_numpy(function(part)).astype(np.float64)[:rows]
