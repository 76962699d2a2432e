"""8-bit state and live settings: `python -m tests.golden.packed tests/golden/v3`, as for `make`."""

import sys

import keras
import numpy as np

import tfgradkit as gk


def model():
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input([64]), keras.layers.Dense(64, dtype="bfloat16")])
    optimizer = gk.optimizers.AdamW(
        0.01,
        keras.Variable(0.1),
        beta_1=gk.schedules.OneCycle(1.0, 9).momentum(),
        clip=[gk.clipping.SkipSpikes(window=4), gk.clipping.AdaGC(warmup_steps=2)],
        slot_dtype="int8",
        weight_specs=[gk.WeightSpec("", master_copy="int8")],
    )
    made.compile(optimizer, "mse")
    return made


def train(trained, steps):
    """Step 4 is a spike."""
    for step in steps:
        grads = [np.sin(np.arange(np.prod(w.shape)) * (step + 1.0)) for w in trained.weights]
        grads = [
            g.reshape(w.shape) * (99 if step == 4 else 1) for g, w in zip(grads, trained.weights)
        ]
        trained.optimizer.apply([g.astype("float32") for g in grads], trained.weights)
    state = [*trained.weights, trained.optimizer.iterations]
    return np.concatenate([np.ravel(x.numpy()).astype("float32") for x in state])


if __name__ == "__main__":
    train(saved := model(), range(3))
    saved.save(f"{sys.argv[1]}/packed.keras")
    np.save(f"{sys.argv[1]}/packed.npy", train(saved, range(3, 6)))
