"""One example's squared gradient norm, written so that TensorFlow can vectorize it over many."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgradkit._types import Nest, Variable
from tfgradkit.backends.tensorflow.tensors import as_real


def squared_norm(grad: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """In a graph. It looks at the op that makes `grad`, and where it can, does without that op."""
    if isinstance(grad, tf.IndexedSlices):
        ids, places = grad.indices, tf.range(tf.shape(grad.indices)[0])
        first = tf.argmax(tf.cast(ids[:, None] == ids, tf.int32), 1, tf.int32)
        return _sum_of_squares(tf.math.unsorted_segment_sum(grad.values, first, tf.size(places)))
    op = grad.op
    while op.type in ("Identity", "Cast"):
        op = op.inputs[0].op
    if op.type == "MatMul" and op.inputs[0].shape[1 - op.get_attr("transpose_a")] == 1:
        return _sum_of_squares(op.inputs[0]) * _sum_of_squares(op.inputs[1])  # An outer product.
    if op.type == "Conv2DBackpropFilter" and (product := _filter_gradient(op)) is not None:
        return _sum_of_squares(product)
    return _sum_of_squares(grad)


def _sum_of_squares(values: tf.Tensor) -> tf.Tensor:
    values = as_real(values)
    values = tf.cast(values, tf.float32) if values.dtype.size == 2 else values
    return tf.cast(tf.reduce_sum(tf.square(values)), tf.float64)


def _filter_gradient(op: tf.Operation) -> tf.Tensor | None:
    """As a product of matrices: TensorFlow would run the op itself once for each example."""
    images, _, incoming = op.inputs
    shape, padding = op.outputs[0].shape, op.get_attr("padding").decode()
    is_known = all(x.is_fully_defined() for x in (shape, images.shape, incoming.shape))
    is_plain = op.get_attr("data_format") == b"NHWC" and padding != "EXPLICIT"
    if not (is_known and is_plain and shape[2] == images.shape[3]):
        return None
    # The patches of an image of pixel numbers say what to gather. Padding has the number 0.
    sizes, strides, rates = [1, *shape[:2], 1], op.get_attr("strides"), op.get_attr("dilations")
    numbers = np.arange(1, np.prod(images.shape[:3]) + 1).reshape(*images.shape[:3], 1)
    with tf.init_scope():
        places = tf.image.extract_patches(numbers, sizes, strides, rates, padding).numpy().ravel()
    pixels = tf.reshape(images, [-1, shape[2]])
    if padding == "SAME":
        pixels = tf.pad(pixels, [[1, 0], [0, 0]])
    patches = tf.gather(pixels, (places - (padding != "SAME")).astype("int32"))
    left, right = (
        tf.reshape(patches, [-1, np.prod(shape[:3])]),
        tf.reshape(incoming, [-1, shape[3]]),
    )
    return tf.matmul(left, right, transpose_a=True)


def mapped(
    function: Callable[[Nest], tf.Tensor], variables: Sequence[Variable], jit: bool, vectorize: bool
) -> Callable[[Nest], tf.Tensor]:
    """`function` of one example as a function of a batch, which gives a float64 for each."""

    def over(batch: Nest, vectorize: bool) -> tf.Tensor:
        leaves = tf.nest.flatten(batch)

        def one(given: list[tf.Tensor]) -> tf.Tensor:
            own = iter(given)
            rows = [None if x is None else next(own)[None] for x in leaves]
            return function(tf.nest.pack_sequence_as(batch, rows))

        given = [x for x in leaves if x is not None]
        if vectorize:
            return tf.vectorized_map(one, given, warn=False)
        return tf.map_fn(one, given, fn_output_signature=tf.float64)

    traced = tf.function(over, autograph=False, jit_compile=jit)

    def run(batch: Nest) -> tf.Tensor:
        nonlocal vectorize
        if vectorize:
            try:
                return traced(batch, True)
            except Exception:  # A loop or a ragged input cannot be vectorized.
                vectorize = False
        return traced(batch, False)

    return run
