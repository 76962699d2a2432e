"""One run of `fit` with everything on. As a program, it is one of two processes that share it."""

import contextlib
import sys

import jax
import keras
import numpy as np
from keras import distribution, layers

import tfgradkit as gk


def spread(kind):
    if kind is None:
        return contextlib.nullcontext()
    if kind == "data":
        return distribution.DataParallel(auto_shard_dataset=False).scope()
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*wide/kernel"] = (None, "model")
    parallel = distribution.ModelParallel(
        layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
    )
    return parallel.scope()


def trained(kind, dtype="float32", size=None):
    """The model and its callback, after 23 batches of 16 with a NaN in the fourth."""
    x = np.random.default_rng(0).normal(size=(23, 16, 6)).astype("float32")
    y = np.sin(x.sum(2))
    x[3, -1, 0] = np.nan
    x, y = (np.split(each, jax.process_count(), 1)[jax.process_index()] for each in (x, y))
    with spread(kind):
        keras.utils.set_random_seed(0)
        wide = layers.Dense(8, "tanh", name="wide", dtype=dtype)
        normalization = [layers.BatchNormalization()] * (size is None)
        model = keras.Sequential([keras.Input([6]), wide, *normalization, layers.Dense(1)])
        clip = gk.clipping.AutoClip(50, 8)
        optimizer = gk.optimizers.Adam(
            0.01, epsilon=1e-3, clip=clip, use_ema=True, gradient_accumulation_steps=2
        )
        gk.prepare(model, micro_batch_size=size).compile(optimizer, "mse")
        stats = gk.GradientStatsCallback(probe_every=2)
        model.fit(
            (pair for pair in zip(x, y)),
            steps_per_epoch=23,
            callbacks=[stats],
            shuffle=False,
            verbose=0,
        )
    return model, stats


def figures(model, stats):
    """What every way of splitting the run must agree on."""
    sums = [float(keras.ops.sum(keras.ops.square(weight))) for weight in model.weights]
    layers = [x for row in stats.layers() for x in (row.norm, row.snr, row.update_ratio)]
    history = np.nan_to_num([stats.history()[key] for key in ("norm", "loss", "skipped")])
    return np.r_[sums, layers, history.ravel(), list(stats.noise_scales().values())]


if __name__ == "__main__":
    port, index, folder = sys.argv[1:]
    distribution.initialize(f"localhost:{port}", 2, int(index))
    for kind in ("data", "model"):
        model, stats = trained(kind)
        np.savez(f"{folder}/{kind}{index}", figures(model, stats), stats.worst_batch()[0])
