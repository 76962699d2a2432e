"""Small programs for a stock optimizer. Each takes the optimizers' module, and gives numbers."""

import keras
import numpy as np
import tensorflow as tf

PROGRAMS = {}
# From a program's name to the first cell of its row in docs/switching.md.
DIFFERENCES = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def differs(row):
    def register(function):
        DIFFERENCES[function.__name__] = row
        return program(function)

    return register


def some_weights(kind=keras.Variable, dtype="float32"):
    shapes = {"kernel": (3, 2), "other": (3, 2), "bias": (2,), "gain": ()}
    random = np.random.default_rng(0)
    return [
        kind(random.normal(size=x).astype(dtype), name=n, dtype=dtype) for n, x in shapes.items()
    ]


def gradients(weights):
    return [tf.sin(3 * tf.convert_to_tensor(weight)) + 0.5 for weight in weights]


def descend(optimizer, weights=None, steps=3, wrap=lambda step: step):
    weights = some_weights() if weights is None else weights
    step = wrap(lambda: optimizer.apply_gradients(zip(gradients(weights), weights)))
    for _ in range(steps):
        step()
    return weights
