"""The shapes of the weights that steps are timed on."""

import functools
import itertools

import keras


def dense_stack(*sizes):
    return [shape for pair in itertools.pairwise(sizes) for shape in (pair, pair[1:])]


def transformer(width, layers):
    attention = 4 * dense_stack(width, width)
    return layers * (attention + dense_stack(width, 4 * width, width) + 4 * [(width,)])


@functools.cache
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
