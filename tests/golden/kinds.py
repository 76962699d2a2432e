"""Further kinds of saved state: `python -m tests.golden.kinds tests/golden/v3`, as for `make`."""

import pickle
import sys
import tempfile

import keras
import numpy as np

import tfgradkit as gk
from tests.conformance.registry import SignMomentumTwin
from tests.support import regression, tf

X, Y = regression(24, 2)
TWINS = gk.optimizers


def model(optimizer, float8=False):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(2, "tanh", name=f"layer_{i}") for i in range(2)]
    made = keras.Sequential([keras.Input([2]), *layers], name="golden")
    if float8:
        layers[1].quantize("float8")
    made.compile(optimizer, "mse")
    return made


def clipped_adam():
    schedule = gk.schedules.Warmup(0.1, 2, start=0.05)
    return TWINS.Adam(schedule, clip=gk.clipping.AutoClip(50, 9), gradient_accumulation_steps=2)


# Each file's name, and the model that it is for.
KINDS = {
    "adafactor.weights.h5": lambda: model(TWINS.Adafactor(0.1)),
    "nadam.weights.h5": lambda: model(TWINS.Nadam(0.1)),
    "own_rule.weights.h5": lambda: model(SignMomentumTwin(0.1)),
    "float8.weights.h5": lambda: model(TWINS.Adam(0.1, gradient_accumulation_steps=2), True),
    "keras_scaler.weights.h5": lambda: model(
        keras.optimizers.LossScaleOptimizer(clipped_adam(), 4.0, 2)
    ),
    "stock_then_unbuilt.weights.h5": lambda: model(TWINS.Adam(0.1, gradient_accumulation_steps=2)),
    "variables.npz": lambda: model(clipped_adam()),
    "model.pickle": lambda: model(clipped_adam()),
}


def train(trained, batches):
    for i in batches:
        trained.train_on_batch(X[3 * i : 3 * i + 3], Y[3 * i : 3 * i + 3])
    scale = getattr(trained.optimizer, "dynamic_scale", 0)
    state = (*trained.weights, trained.optimizer.iterations, scale)
    return np.concatenate([np.ravel(keras.ops.cast(x, "float32")) for x in state])


def load(name, path):
    if name.endswith(".pickle"):
        return pickle.loads(path.read_bytes())
    loaded = KINDS[name]()
    loaded.optimizer.build(loaded.trainable_weights)
    if name.endswith(".h5"):
        loaded.load_weights(path)
        return loaded
    with np.load(path) as file:
        values, count = list(file.values()), len(loaded.weights)
    loaded.set_weights(values[:count]), loaded.optimizer.set_weights(values[count:])
    return loaded


def save(name, path):
    saved = KINDS[name]()
    if name.startswith("stock"):
        train(stock := model(keras.optimizers.Adam(0.1, gradient_accumulation_steps=2)), range(3))
        written = tf.train.Checkpoint(model=stock).write(f"{tempfile.mkdtemp()}/stock")
        tf.train.Checkpoint(model=saved).read(written).expect_partial()
    else:
        train(saved, range(3))
    if name.endswith(".h5"):
        saved.save_weights(path)
    elif name.endswith(".npz"):
        saved.optimizer.learning_rate = 0.2
        np.savez(path, *(x.numpy() for x in (*saved.weights, *saved.optimizer.variables)))
    else:
        with open(path, "wb") as file:
            pickle.dump(saved, file)
    return train(saved, range(3, 8))


if __name__ == "__main__":
    np.savez(f"{sys.argv[1]}/kinds.npz", **{x: save(x, f"{sys.argv[1]}/{x}") for x in KINDS})
