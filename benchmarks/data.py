"""An epoch of dynamically binarized MNIST at batch 128, on random pixels of its size."""

import tempfile

import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks.timing import against, race, show


def table(images=60_000):
    pixels = np.random.default_rng(0).integers(0, 256, (images, 28, 28), "uint8")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/mnist.npz", x_train=pixels, x_test=pixels[:10])
        ours = gk.datasets.load_mnist(128, path=folder).train
        grey = gk.datasets.mnist_arrays(path=folder).train

    def sample(x):
        return tf.cast(tf.random.uniform(tf.shape(x)) < x, tf.float32)

    shuffled = tf.data.Dataset.from_tensor_slices(grey).shuffle(len(grey))
    datasets = {
        "gk": ours,
        "batch first": shuffled.batch(128).map(sample, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE),
        "map first": shuffled.map(sample, tf.data.AUTOTUNE).batch(128).prefetch(tf.data.AUTOTUNE),
    }
    times = race({k: lambda d=d: sum(1 for _ in d) for k, d in datasets.items()})
    row = [times["gk"], against(times, "batch first"), against(times, "map first")]
    show("An epoch of dynamic MNIST", ["ms", "batch, then map", "map each example"], [row])
