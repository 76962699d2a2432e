"""Writes the files of a new format version: `python -m tests.golden.make tests/golden/v3`.

Run it on the oldest supported Keras, which cannot open a newer one's models. Never run it for a
version that has been released.
"""

import sys

import keras
import numpy as np

import tfgradkit as gk
from tests.support import tf

IDS = np.arange(48).reshape(24, 2) * 7 % 11
TARGETS = np.cos(np.arange(24.0))[:, None]


def model():
    layers = [
        keras.layers.Embedding(11, 2, name="table"),
        keras.layers.Flatten(),
        keras.layers.Dense(4, dtype="bfloat16", name="narrow"),
        keras.layers.Dense(4, name="first"),
        keras.layers.Dense(4, name="second"),
    ]
    made = keras.Sequential([keras.Input([2], dtype="int32"), *layers], name="golden")
    optimizer = gk.optimizers.AdamW(
        gk.schedules.Warmup(gk.schedules.Cyclical(0.01, 0.1, 2), 1, start=0.01),
        weight_decay=0.1,
        use_ema=True,
        gradient_accumulation_steps=2,
        clip=[gk.clipping.AutoClip(50, 4), gk.clipping.ZClip(warmup_steps=2, exclude="table")],
        weight_specs=[gk.WeightSpec("table", lazy=True), gk.WeightSpec("first", gradient_scale=4)],
    )
    made.compile(gk.optimizers.LossScaleOptimizer(optimizer, 16.0, 2), "mse")
    return gk.prepare(made)


def train(trained, batches):
    for i in batches:
        trained.train_on_batch(IDS[2 * i : 2 * i + 2], TARGETS[2 * i : 2 * i + 2])


def state(trained):
    """The weights, and the slots that a stock optimizer has too."""
    slots = [
        v
        for v in trained.optimizer.inner_optimizer.variables
        if "momentum" in v.name or "velocity" in v.name
    ]
    return [v.numpy().astype("float32") for v in (*trained.weights, *slots)]


if __name__ == "__main__":
    folder, saved = sys.argv[1], model()
    saved.optimizer.inner_optimizer.exclude_from_weight_decay(var_names=["bias"])
    stats = gk.GradientStats().attach(saved.optimizer)
    train(saved, range(6))
    saved.optimizer.learning_rate = 0.05
    train(saved, [6])
    saved.save(f"{folder}/model.keras")
    saved.save_weights(f"{folder}/model.weights.h5")
    checkpoint = tf.train.Checkpoint(weights=saved.weights, optimizer=saved.optimizer, stats=stats)
    checkpoint.write(f"{folder}/checkpoint")
    variance = stats.result()["grad_variance"]
    train(saved, range(7, 12))
    np.savez(f"{folder}/uncut.npz", *state(saved), variance=variance)
