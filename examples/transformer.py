"""A small Transformer language model on padded sentences, trained in slices of a batch.

The text is the Zen of Python, a line a sentence, read letter by letter.
"""

import argparse
import codecs
import contextlib
import io

import keras
import numpy as np
from keras import layers, ops

import tfgradkit as gk

LETTERS, WIDTH, LONGEST = 128, 32, 70


def padded_lines(count):
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    lines = [line.encode() for line in codecs.decode(this.s, "rot13").splitlines() if line]
    padded = np.array([list(line.ljust(LONGEST + 1, b"\0")) for line in lines])
    return padded[np.random.default_rng(0).integers(len(padded), size=count)]


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal", name="table")

    def call(self, x):
        return ops.add(x, self.table)


def language_model():
    letters = keras.Input([LONGEST], dtype="int32")
    x = Positions()(layers.Embedding(LETTERS, WIDTH)(letters))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, WIDTH // 4, use_bias=False)
        x += attention(normed, normed, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(letters, layers.Dense(LETTERS)(layers.LayerNormalization()(x)))


def train(micro_batch_size, epochs, sentences=1024, verbose=2):
    keras.utils.set_random_seed(0)
    model = gk.prepare(language_model(), micro_batch_size=micro_batch_size)
    model.compile(
        gk.optimizers.Adam(
            gk.schedules.Noam(WIDTH, warmup_steps=100, factor=0.5),
            clip=gk.clipping.ClipByGlobalNorm(1.0),
        ),
        # Padding is left out of the loss, so each slice counts by its real letters.
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
    )
    text = padded_lines(sentences)
    model.fit(
        text[:, :-1], text[:, 1:], batch_size=32, epochs=epochs, shuffle=False, verbose=verbose
    )
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args(argv)
    model = train(args.micro_batch_size, args.epochs)
    print(f"loss per letter {model.history.history['loss'][-1]:.3f}")


if __name__ == "__main__":
    main()
