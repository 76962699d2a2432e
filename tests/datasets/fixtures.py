import gzip
import struct

import numpy as np

RANDOM = np.random.default_rng(0)
TRAIN, TEST = (RANDOM.integers(0, 256, (count, 28, 28), "uint8") for count in (60, 10))
GREY = [x.reshape(-1, 784) / np.float32(255) for x in (TRAIN[:50], TRAIN[50:], TEST)]
SPLITS = ("train", "valid", "test")


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, rename=lambda name: name, zipped=False, train=TRAIN, classes=256):
    """An image's label is its position."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, images in (("train", train), ("t10k", TEST)):
        labels = (np.arange(len(images)) % classes).astype("uint8")
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            data = gzip.compress(idx(array)) if zipped else idx(array)
            (folder / rename(f"{split}-{name}-ubyte")).write_bytes(data)
    return folder


def whole(dataset):
    return np.concatenate(list(dataset))
