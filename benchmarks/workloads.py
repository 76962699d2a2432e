"""An optimizer's step on TensorFlow."""

import contextlib
import functools

import keras
import tensorflow as tf

import tfgradkit as gk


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


def step(shapes, make_optimizer, *, statistics=False, interface="function", dtype="float32"):
    """Gradients are read from variables, so that nothing can be folded away."""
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
    return run
