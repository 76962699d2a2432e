"""From three splits of images to arrays and batched datasets."""

import math
import numbers
import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit.datasets.binarization import binarize

PIXELS = 784
Path = str | os.PathLike[str]

# One `map` call handles about this many images, since a call per batch costs more than its work.
_IMAGES_PER_CALL = 1024
_HELD_OUT_SEEDS = {"valid": 1, "test": 2}


class Splits(NamedTuple):
    """The three splits, as arrays or as datasets."""

    train: Any
    valid: Any
    test: Any


class Images(NamedTuple):
    pixels: np.ndarray  # (N, 784): uint8 from 0 to 255, or float32 from 0 to 1.
    labels: np.ndarray | None = None

    def take(self, rows: slice | np.ndarray) -> Images:
        return Images(self.pixels[rows], None if self.labels is None else self.labels[rows])

    def grey(self) -> np.ndarray:
        return self.pixels / np.float32(255) if self.pixels.dtype == np.uint8 else self.pixels

    def sampled(self, random: np.random.RandomState) -> Images:
        """NumPy keeps `RandomState`'s stream the same in every version."""
        ones = random.rand(*self.pixels.shape) < self.grey()
        return self._replace(pixels=ones * np.uint8(255))


def check_binarization(binarization: str | None) -> None:
    if binarization not in ("dynamic", "static", None):
        raise ValueError(
            f'`binarization` must be "dynamic", "static" or None. Received: {binarization!r}'
        )


def check_seed(name: str, seed: int | None) -> None:
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32):
        raise ValueError(
            f"`{name}` must be None or an integer from 0 to 2³² − 1. Received: {seed!r}"
        )


def check_batching(batch_size: int, shape: Sequence[int], seed: int | None) -> None:
    if (
        isinstance(batch_size, bool)
        or not isinstance(batch_size, numbers.Integral)
        or int(batch_size) < 1
    ):
        raise ValueError(f"`batch_size` must be an integer of at least 1. Received: {batch_size!r}")
    sizes = isinstance(shape, Sequence) and all(
        isinstance(n, numbers.Integral) and int(n) > 0 for n in shape
    )
    if not sizes or math.prod(shape) != PIXELS:
        raise ValueError(
            f"`shape` must hold {PIXELS} pixels, as (784,) and (28, 28, 1) do. Received: {shape!r}"
        )
    check_seed("seed", seed)


def _with_held_out_fixed(splits: Splits) -> Splits:
    fixed = {
        k: getattr(splits, k).sampled(np.random.RandomState(s)) for k, s in _HELD_OUT_SEEDS.items()
    }
    return splits._replace(**fixed)


def as_arrays(splits: Splits, dynamic: bool) -> Splits:
    arrays = Splits(*(x.grey() for x in (_with_held_out_fixed(splits) if dynamic else splits)))
    return arrays._replace(train=binarize(splits.train.pixels).numpy()) if dynamic else arrays


def as_datasets(
    splits: Splits, dynamic: bool, batch_size: int, shape: Sequence[int], seed: int | None
) -> Splits:
    train, *held_out = _with_held_out_fixed(splits) if dynamic else splits
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    jobs = {tf.DeviceSpec.from_string(x.name).job for x in tf.config.list_logical_devices()}
    if seed is None and (cluster or jobs - {None, "localhost"}):
        # Each worker keeps its share of the same sequence, so they must shuffle alike.
        seed = zlib.crc32(repr(sorted(cluster.as_dict().items())).encode())
    with tf.device("CPU"):
        epochs = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
        once = tf.data.Dataset.range(1)
        return Splits(
            _batches(train, epochs, batch_size, shape, shuffle=True, sample=dynamic),
            *(_batches(x, once, batch_size, shape, shuffle=False, sample=False) for x in held_out),
        )


def _batches(
    images: Images,
    seeds: tf.data.Dataset,
    batch_size: int,
    shape: Sequence[int],
    *,
    shuffle: bool,
    sample: bool,
) -> tf.data.Dataset:
    count = len(images.pixels)
    pixels = tf.constant(images.pixels)
    labels = None if images.labels is None else tf.constant(images.labels, tf.int32)
    per_call = batch_size * max(1, _IMAGES_PER_CALL // batch_size)

    def epoch(seed: tf.Tensor) -> tf.data.Dataset:
        order = tf.range(count)
        if shuffle:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([seed, -1]))
        starts = tf.data.Dataset.range(0, count, per_call)
        return starts.map(lambda start: (order[start : start + per_call], tf.stack([seed, start])))

    def load(rows: tf.Tensor, seed: tf.Tensor) -> Any:
        x = tf.gather(pixels, rows)
        if sample:
            x = binarize(x, seed)
        elif x.dtype == tf.uint8:
            x = tf.cast(x, tf.float32) / 255
        x = tf.reshape(x, [-1, *shape])
        return x if labels is None else (x, tf.gather(labels, rows))

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return (
        seeds.flat_map(epoch)
        .map(load, num_parallel_calls=2)
        .rebatch(batch_size)
        .apply(tf.data.experimental.assert_cardinality(math.ceil(count / batch_size)))
        .with_options(options)
    )
