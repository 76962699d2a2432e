"""Omniglot, by Lake, Salakhutdinov and Tenenbaum, in the split of Burda et al. 2016."""

import zlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfgradkit.datasets import files, splits
from tfgradkit.datasets.download import Remote, fetch
from tfgradkit.datasets.splits import PIXELS, Images, Path, Splits

REMOTE = Remote(
    "chardata.mat",
    ("https://raw.githubusercontent.com/yburda/iwae/78a6075484bd7dd6f47a4bb9880d2295bc7a5220/datasets/OMNIGLOT/",),
    git_sha1="016a3536ffe5e1d38e42563a18d7a78bfaf643ec",
)  # fmt: skip
_VALID_IMAGES = 1345
_STATIC_SEED = 5


def load_omniglot(
    batch_size: int = 128,
    *,
    binarization: str | None = "dynamic",
    path: Path | None = None,
    seed: int | None = None,
    labels: bool = False,
    shape: Sequence[int] = (784,),
    shuffle_seed: int | None = 123,
) -> Splits:
    """Omniglot as batched float32 datasets of 23,000, 1,345 and 8,070 upright images.

    The arguments are `load_mnist`'s. A label is the index of the alphabet, and "static" is one
    sample drawn by `RandomState(5)`.

    Args:
        shuffle_seed: Train is permuted by `RandomState(shuffle_seed)` (`None`: not at all) before
            its last 1,345 images become valid.
    """
    splits.check_batching(batch_size, shape, seed)
    images = _read(binarization, path, labels, shuffle_seed)
    return splits.as_datasets(images, binarization == "dynamic", batch_size, shape, seed)


def omniglot_arrays(
    *, binarization: str | None = None, path: Path | None = None, shuffle_seed: int | None = 123
) -> Splits:
    """Omniglot as `(N, 784)` float32 arrays in [0, 1]. "dynamic" samples train on each call."""
    return splits.as_arrays(
        _read(binarization, path, False, shuffle_seed), binarization == "dynamic"
    )


def _read(
    binarization: str | None, path: Path | None, labels: bool, shuffle_seed: int | None
) -> Splits:
    splits.check_binarization(binarization)
    splits.check_seed("shuffle_seed", shuffle_seed)
    with files.reading(
        fetch(REMOTE) if path is None else _find(files.expanded(path)), "chardata.mat"
    ) as stream:
        arrays = _read_mat(stream, ["data", "testdata", *["target", "testtarget"] * labels])
        train, test = (_images(arrays[f"{x}data"], arrays.get(f"{x}target")) for x in ("", "test"))
        if len(train.pixels) <= _VALID_IMAGES:
            raise ValueError(
                f"it has {len(train.pixels)} training images, and {_VALID_IMAGES} go to valid"
            )
    if binarization == "static":
        random = np.random.RandomState(_STATIC_SEED)
        train, test = train.sampled(random), test.sampled(random)
    if shuffle_seed is not None:
        train = train.take(np.random.RandomState(shuffle_seed).permutation(len(train.pixels)))
    return Splits(train.take(slice(-_VALID_IMAGES)), train.take(slice(-_VALID_IMAGES, None)), test)


def _find(path: str) -> str:
    if not tf.io.gfile.isdir(path):
        return path
    for folder in files.folders(path, ("omniglot", "datasets")):
        found = {n: p for n, p in files.listing(folder).items() if n.endswith((".mat", ".mat.gz"))}
        if REMOTE.name in found or len(found) == 1:
            return found.get(REMOTE.name) or found.popitem()[1]
        if found:
            raise ValueError(
                f"{folder} holds several .mat files, {list(found)}. Pass one as `path`."
            )
    raise FileNotFoundError(f"{path} holds no .mat file. Expected chardata.mat, under any name.")


def _read_mat(stream: files.Stream, keys: list[str]) -> dict[str, np.ndarray]:
    from scipy.io import matlab  # Slow to import, and needed only here.

    try:
        found = {name: (shape, kind) for name, shape, kind in matlab.whosmat(stream)}
        if missing := [key for key in keys if key not in found]:
            raise ValueError(f"it is cut off, or is another file: it lacks the arrays {missing}")
        for shape, kind in (found[key] for key in keys):
            if kind not in ("double", "single", "logical") and "int" not in kind:
                raise ValueError(f"it holds a {kind} array where numbers should be")
            files.check_size(shape, 8)
        stream.seek(0)
        return matlab.loadmat(stream, variable_names=keys)
    except NotImplementedError:
        raise ValueError("it is in MATLAB's v7.3 format, and must be saved with -v7") from None
    except (matlab.MatReadError, OSError, IndexError, TypeError, zlib.error) as error:
        raise ValueError(f"it is cut off, or is not a MATLAB file ({error})") from None


def _images(columns: np.ndarray, one_hot: np.ndarray | None) -> Images:
    if columns.ndim != 2 or len(columns) != PIXELS:
        raise ValueError(f"its images have the shape {columns.shape}, not ({PIXELS}, N)")
    pixels = files.as_pixels(columns.T.reshape(-1, 28, 28).transpose(0, 2, 1))
    if one_hot is None:
        return Images(pixels)
    if len(one_hot) < 2 or not (np.isin(one_hot, (0, 1)).all() and (one_hot.sum(0) == 1).all()):
        raise ValueError(
            f"its labels, of shape {one_hot.shape}, are not one-hot: each image needs a column of "
            "zeros with a single 1, and no index or NaN"
        )
    return Images(pixels, files.as_labels(one_hot.argmax(0), len(pixels)))
