"""MNIST, by LeCun, Cortes and Burges, and Larochelle and Murray's fixed binarization of it."""

import os
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfgradkit.datasets import files, splits
from tfgradkit.datasets.download import Remote, fetch
from tfgradkit.datasets.splits import Images, Path, Splits

_MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
_FIXED_MIRRORS = (
    "http://www.cs.toronto.edu/~larocheh/public/datasets/binarized_mnist/",
    "https://raw.githubusercontent.com/mingzhang-yin/ARM-gradient/"
    "bac893cfcec486bbd00b755b12cf8402053b0e84/",
)
REMOTES = {
    "idx": [
        Remote(
            "train-images-idx3-ubyte.gz",
            _MIRRORS,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        Remote(
            "t10k-images-idx3-ubyte.gz",
            _MIRRORS,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        Remote(
            "train-labels-idx1-ubyte.gz",
            _MIRRORS,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        Remote(
            "t10k-labels-idx1-ubyte.gz",
            _MIRRORS,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ],
    "amat": [
        Remote(
            "binarized_mnist_train.amat",
            _FIXED_MIRRORS,
            "ad693b29f94c14277b095f5238ddefbbdaaae0939789dd2f4f0205278cee3e4d",
        ),
        Remote(
            "binarized_mnist_valid.amat",
            _FIXED_MIRRORS,
            "1de3d397c40fe8eeb33dafd4099a1f665ec01e96d9be234aaeeac8a34930e2e2",
        ),
        Remote(
            "binarized_mnist_test.amat",
            _FIXED_MIRRORS,
            "e6687bfea3f820c174f33b7865140b2a2dd2930ef786f35d45795fc193b5ab2c",
        ),
    ],
}

# Each form's files, by name in lower case, without ".gz", and with ".idx" spelled "-idx".
_FORMS = {
    "idx": [remote.name.removesuffix(".gz") for remote in REMOTES["idx"]],
    "npz": ["mnist.npz"],
    "amat": [remote.name for remote in REMOTES["amat"]],
    "npy": [f"{split}_xs.npy" for split in Splits._fields],
}
_FIXED_ROWS = (50_000, 10_000, 10_000)
_SUBFOLDERS = ("mnist", "binarized_mnist", "raw")
_NO_FIXED_LABELS = (
    "The static binarization's rows are not in MNIST's order, so they have no labels. "
    'Use `binarization="dynamic"`, or `labels=False`.'
)


def load_mnist(
    batch_size: int = 128,
    *,
    binarization: str | None = "dynamic",
    path: Path | None = None,
    seed: int | None = None,
    labels: bool = False,
    shape: Sequence[int] = (784,),
) -> Splits:
    """MNIST as batched float32 datasets of 50,000, 10,000 and 10,000 images.

    Train is reshuffled every epoch. Valid and test are the same on every pass and in every run.

    Args:
        batch_size: The last batch may be smaller.
        binarization: "dynamic" samples train afresh each epoch, "static" gives Larochelle's fixed
            files, and `None` gives grey levels.
        path: A file or folder that you have; without it, the data is downloaded once.
        seed: Makes the sequence of epochs repeatable, as `keras.utils.set_random_seed` does too.
        labels: Whether to give `(image, int32 label)` pairs.
        shape: The shape of one image, such as `(28, 28, 1)`.
    """
    splits.check_batching(batch_size, shape, seed)
    images = _read(binarization, path, labels)
    return splits.as_datasets(images, binarization == "dynamic", batch_size, shape, seed)


def mnist_arrays(*, binarization: str | None = None, path: Path | None = None) -> Splits:
    """MNIST as `(N, 784)` float32 arrays in [0, 1]. "dynamic" samples train anew on each call."""
    return splits.as_arrays(_read(binarization, path, False), binarization == "dynamic")


def _read(binarization: str | None, path: Path | None, labels: bool) -> Splits:
    splits.check_binarization(binarization)
    static = binarization == "static"
    if static and labels:
        raise ValueError(_NO_FIXED_LABELS)
    if path is None:
        form = "amat" if static else "idx"
        paths = [fetch(remote) for remote in REMOTES[form][: len(_needed(form, labels))]]
    else:
        form, paths = _find(files.expanded(path), static, labels)
    if form in ("amat", "npy"):
        found = Splits(*(_read_split(each, form, static) for each in paths))
        if form == "amat":
            _check_rows(paths, [len(images.pixels) for images in found])
        return found
    train, test = (
        _read_npz(paths[0], labels) if form == "npz" else (_read_idx(*paths[i::2]) for i in (0, 1))
    )
    cut = len(train.pixels) - len(train.pixels) // 6
    return Splits(train.take(slice(cut)), train.take(slice(cut, None)), test)


def _check_rows(paths: Sequence[str], counts: Sequence[int]) -> None:
    """Text has no header, so only the files beside it show that one was cut at a line's end."""
    if any(count == whole for count, whole in zip(counts, _FIXED_ROWS)):
        for path, count, whole in zip(paths, counts, _FIXED_ROWS):
            if count < whole:
                raise ValueError(
                    f"{path} is cut off: it has {count:,} rows, and the fixed MNIST's has "
                    f"{whole:,}. Fetch the file again; or, for a subset, use .npy files."
                )


def _needed(form: str, labels: bool) -> list[str]:
    return _FORMS[form][:2] if form == "idx" and not labels else _FORMS[form]


def _plain_name(name: str) -> str:
    name = name.lower().removesuffix(".gz").replace(".idx", "-idx")
    return re.sub(r"^(train|valid|test)\.amat$", r"binarized_mnist_\1.amat", name)


def _find(path: str, static: bool, labels: bool) -> tuple[str, list[str]]:
    """The form of the data at `path`, and its files. A file stands for those beside it."""
    forms = ["amat", "npy"] if static else ["idx", "npz"] if labels else ["idx", "npz", "npy"]
    given = {}
    if tf.io.gfile.isdir(path):
        places = list(files.folders(path, _SUBFOLDERS))
    else:
        name = "mnist.npz" if path.lower().endswith(".npz") else _plain_name(os.path.basename(path))
        given, places = {name: path}, [os.path.dirname(path) or "."]
    incomplete = ""
    for place in places:
        entries = files.listing(place).items()
        found = {_plain_name(n): p for n, p in entries if not tf.io.gfile.isdir(p)} | given
        for form in (f for f in forms if set(given) <= set(_FORMS[f])):
            missing = [name for name in _needed(form, labels) if name not in found]
            if not missing:
                return form, [found[name] for name in _needed(form, labels)]
            if len(missing) < len(_needed(form, labels)) and not incomplete:
                incomplete = f" {place} lacks {', '.join(missing)}."
    wanted = "the static binarization" if static else f"grey MNIST{' with labels' * labels}"
    expected = "; or ".join(", ".join(_needed(form, labels)) for form in forms)
    raise FileNotFoundError(
        f"{path} does not hold {wanted}.{incomplete} Expected, gzipped or not: {expected}. "
        '(.amat files need `binarization="static"`, and neither they nor .npy files have labels.)'
    )


def _read_idx(image_path: str, label_path: str | None = None) -> Images:
    with files.reading(image_path, "IDX images") as stream:
        pixels = files.as_pixels(files.read_idx(stream, 3))
    if label_path is None:
        return Images(pixels)
    with files.reading(label_path, "IDX labels") as stream:
        return Images(pixels, files.as_labels(files.read_idx(stream, 1), len(pixels)))


def _read_npz(path: str, labels: bool) -> list[Images]:
    with files.reading(path, "Keras's mnist.npz") as stream:
        images = [Images(files.as_pixels(x)) for x in files.read_npz(stream, ["x_train", "x_test"])]
        if not labels:
            return images
        pairs = zip(images, files.read_npz(stream, ["y_train", "y_test"]))
        return [Images(x.pixels, files.as_labels(y, len(x.pixels))) for x, y in pairs]


def _read_split(path: str, form: str, static: bool) -> Images:
    with files.reading(path, f".{form} images") as stream:
        pixels = files.as_pixels((files.read_amat if form == "amat" else files.read_npy)(stream))
    if static and not np.isin(pixels, (0, 255)).all():
        raise ValueError(
            f'{path} holds grey levels, and `binarization="static"` needs the fixed files of zeros '
            'and ones. Use those, or "dynamic".'
        )
    return Images(pixels)
