"""`fit`, on either backend: what the twin, the callback and its probe cost."""

import time

import keras
import numpy as np

import tfgradkit as gk
from benchmarks import networks, timing
from benchmarks.timing import show

ON_JAX = keras.config.backend() == "jax"
COMPILED = [True] if ON_JAX else [False, True]
# Each network's batch size, and its steps in an epoch.
SIZES = {
    "autoencoder": (20, 100),
    "MLP": (128, 100),
    "CNN": (128, 40),
    "Transformer": (128, 20),
    "ResNet50": (4, 10),
    "ResNet50 for a GPU": (64, 40),
}


def epoch(model, name, callbacks=()):
    """A function that fits for an epoch, and gives the milliseconds of one step."""
    (size, steps), marks = SIZES[name], []
    x = np.random.default_rng(0).random((size, *model.input_shape[1:]), "float32")
    batch = x, x.round() if name == "autoencoder" else np.arange(size, dtype="int32") % 10
    if ON_JAX:
        data = {"x": _Repeated(batch, steps)}
    else:
        import tensorflow as tf

        data = {"x": tf.data.Dataset.from_tensors(batch).repeat(steps)}

    def note(*_):
        marks.append(time.perf_counter())

    def run():
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
        model.fit(**data, callbacks=[*callbacks, clock], shuffle=False, verbose=0)
        return 1e3 * (marks[-1] - marks[-2]) / steps

    return run


class _Repeated(keras.utils.PyDataset):
    def __init__(self, batch, steps):
        super().__init__()
        self.batch, self.steps = batch, steps

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        return self.batch


def of_feature(feature):
    """The autoencoder's speed with it, against stock Keras. Only JAX compiles."""
    if ON_JAX and feature.stock_fails_in == "jax fit":
        return "stock fails"
    keras.config.set_dtype_policy(feature.dtype)
    models = [networks.compiled("autoencoder", x(), jit_compile=ON_JAX) for x in feature.makers]
    keras.config.set_dtype_policy("float32")
    return timing.speedup(*(epoch(x, "autoencoder") for x in models), timing.in_turns)


def with_callback(names=("autoencoder", *networks.NETWORKS)):
    rows = []
    for name in names:
        for jit in COMPILED:
            twins = [gk.optimizers.Adam(1e-6, global_clipnorm=1.0) for _ in range(2)]
            plain, twin, watched = (
                networks.compiled(name, x, jit_compile=jit)
                for x in (keras.optimizers.Adam(1e-6), *twins)
            )
            times = timing.in_turns(
                {
                    "stock": epoch(plain, name),
                    "twin": epoch(twin, name),
                    "no probe": epoch(watched, name, [gk.GradientStatsCallback(probe_every=None)]),
                    "all": epoch(watched, name, [gk.GradientStatsCallback()]),
                }
            )
            ratios = [timing.against(times, "stock", x) for x in ("twin", "all")]
            added = np.median(times["all"] / times["no probe"]) - 1
            rows.append([name, jit, np.median(times["stock"]), *ratios, f"{added:+.1%}"])
    show(
        "`fit` against plain stock Adam",
        ["network", "XLA", "stock, ms", "clip and guard", "and the callback", "its probe adds"],
        rows,
    )
