"""The weight sets, and an optimizer's step on them."""

import contextlib
import functools
import itertools

import keras
import tensorflow as tf

import tfgradkit as gk


def dense_stack(*sizes):
    return [shape for pair in itertools.pairwise(sizes) for shape in (pair, pair[1:])]


def transformer(width, layers):
    attention = 4 * dense_stack(width, width)
    return layers * (attention + dense_stack(width, 4 * width, width) + 4 * [(width,)])


def application(name):
    model = getattr(keras.applications, name)(weights=None)
    return [tuple(weight.shape) for weight in model.trainable_weights]


SETS = {
    "autoencoder": lambda: dense_stack(784, 200, 200, 100) + dense_stack(50, 200, 200, 784),
    "narrow": lambda: transformer(64, 24),
    "wide": lambda: transformer(512, 6),
    "ResNet50": lambda: application("ResNet50"),
    "MobileNetV3": lambda: application("MobileNetV3Large"),
    "DenseNet121": lambda: application("DenseNet121"),
    "250 shapes": lambda: [(rows, 32) for rows in range(1, 251)],
    "narrow × 10": lambda: transformer(64, 240),
}
TUNED = ["autoencoder", "narrow", "wide"]


def usual_statistics(size):
    """What Keras users write today: concatenate the gradients, and keep EMAs of g and g²."""
    first, second = (tf.Variable(tf.zeros(size)) for _ in range(2))

    def update(grads):
        flat = tf.concat([tf.reshape(grad, [-1]) for grad in grads], 0)
        first.assign_add(0.01 * (flat - first))
        second.assign_add(0.01 * (flat * flat - second))

    return update


@functools.cache
def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def step(
    shapes, make_optimizer, *, statistics=False, interface="function", dtype="float32", calls=1
):
    """`calls` steps. Gradients are read from variables, so that nothing can be folded away."""
    strategy = two_replicas() if interface == "replicas" else None
    with strategy.scope() if strategy else contextlib.nullcontext():
        weights = [
            keras.Variable(tf.random.normal(shape, stddev=0.1), dtype=dtype) for shape in shapes
        ]
        sources = [tf.Variable(tf.cast(tf.random.normal(shape), dtype)) for shape in shapes]
        optimizer = make_optimizer()
        optimizer.build(weights)
    observe = None
    if statistics and isinstance(
        getattr(optimizer, "inner_optimizer", optimizer), gk.GradientMixin
    ):
        gk.GradientStats().attach(optimizer)
    elif statistics:
        observe = usual_statistics(sum(int(tf.size(source)) for source in sources))

    def apply():
        grads = [source.value() for source in sources]
        optimizer.apply(grads, weights)
        if observe:
            observe(grads)

    run = (lambda: strategy.run(apply)) if strategy else apply
    if interface != "eager":
        run = tf.function(run, jit_compile=interface == "xla", autograph=False)
    return run if calls == 1 else lambda: [run() for _ in range(calls)]


def clipped(package, rule="Adam", **arguments):
    return lambda: getattr(package.optimizers, rule)(1e-4, **{"global_clipnorm": 1.0, **arguments})
