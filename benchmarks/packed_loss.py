"""What 8-bit state does to the final loss. TFGRADKIT_TEST_DATA is as for `advice`."""

import functools
import pydoc_data.topics
import re
from collections import Counter

import keras
import numpy as np
from keras import layers

import tfgradkit as gk
from benchmarks import networks
from benchmarks.advice import mnist
from benchmarks.packed import BOTH_FORMS
from benchmarks.timing import show
from examples.transformer import Positions


class NarrowWeights(keras.DTypePolicy):
    """Weights and gradients in bfloat16. Computing in it too has an effect of its own."""

    compute_dtype = "float32"


FORMS = {
    "float32": ("float32", {}),
    "float32, nudged": ("float32", {}),
    "8-bit slots": ("float32", {"slot_dtype": "int8"}),
    "bfloat16, both forms": (NarrowWeights("bfloat16"), BOTH_FORMS),
}


images_and_labels = functools.cache(mnist)


def classifier(optimizer):
    """ReLUs die, and the border's pixels are nearly always 0."""
    return networks.compiled("MLP", optimizer), images_and_labels(), 128, 3


def autoencoder(optimizer):
    images = images_and_labels()[0][:20_000].reshape(-1, 784)
    return networks.compiled("autoencoder", optimizer), (images, images), 64, 3


def transformer(optimizer, width=64, length=16):
    """On the words of Python's reference manual, many of which are rare."""
    words = re.findall(r"[a-z]+", " ".join(pydoc_data.topics.topics.values()).lower())
    ids = {word: i for i, word in enumerate(Counter(words))}
    text = np.array([ids[x] for x in words[: len(words) // (length + 1) * (length + 1)]])
    tokens = keras.Input([length], dtype="int32")
    x = Positions()(layers.Embedding(len(ids), width)(tokens))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(normed, normed, use_causal_mask=True)
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    model = keras.Model(tokens, layers.Dense(len(ids))(layers.LayerNormalization()(x)))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    text = text.reshape(-1, length + 1)
    return model, (text[:, :-1], text[:, 1:]), 32, 6


def final_loss(network, form, seed):
    """On the training data, after a rate that falls to 0."""
    dtype, arguments = FORMS[form]
    keras.utils.set_random_seed(seed)
    # Every form can hold these exactly, so all start from one point.
    first = [x.astype("bfloat16").astype("float32") for x in network("sgd")[0].get_weights()]
    if "nudged" in form:  # How far chance alone moves the result.
        first = [x * (1 + 2.0**-16 * np.random.uniform(-1, 1, x.shape)) for x in first]
    keras.config.set_dtype_policy(dtype)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, 1)
    model, data, batch, epochs = network(gk.optimizers.AdamW(rate, **arguments))
    keras.config.set_dtype_policy("float32")
    model.set_weights(first)
    rate.decay_steps = epochs * len(data[0]) // batch
    model.fit(*data, batch_size=batch, epochs=epochs, shuffle=False, verbose=0)
    return model.evaluate(*data, batch_size=256, verbose=0)


def table(seeds=3):
    rows = []
    for network in (classifier, autoencoder, transformer):
        for seed in range(seeds):
            wide, *others = (final_loss(network, form, seed) for form in FORMS)
            rows.append([network.__name__, seed, wide, *(f"{x / wide - 1:+.1%}" for x in others)])
    show("AdamW's final loss, and how far each form is from it", ["network", "seed", *FORMS], rows)
