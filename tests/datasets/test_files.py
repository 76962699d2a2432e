import gzip
import io
import struct
import tracemalloc

import numpy as np
import pytest
import scipy.io
import tensorflow as tf

from tests.datasets.fixtures import GREY, SPLITS, TEST, TRAIN, idx, whole, write_idx
from tests.support import close
from tfgradkit.datasets import load_mnist, load_omniglot, mnist_arrays, omniglot_arrays

FIXED = [(x > 0.5).astype(int) for x in GREY]


def npz(folder, name="mnist.npz"):
    np.savez_compressed(
        folder / name, x_train=TRAIN, y_train=range(60), x_test=TEST, y_test=range(10)
    )
    return folder / name


def npy(folder, convert):
    for split, images in zip(SPLITS, GREY):
        np.save(folder / f"{split}_xs.npy", convert(images))
    return folder


def amat(folder, convert=lambda text: text.encode(), suffix=""):
    for split, images in zip(SPLITS, FIXED):
        text = "".join(" ".join(map(str, row)) + "\n" for row in images)
        (folder / f"binarized_mnist_{split}.amat{suffix}").write_bytes(convert(text))
    return folder


GREY_FORMS = {
    "unpacked": lambda d: str(write_idx(d)),
    "gzipped": lambda d: write_idx(d, lambda name: name + ".gz", zipped=True),
    "unpacked by a browser": lambda d: write_idx(d, lambda name: name + ".gz"),
    "dotted, in capitals": lambda d: write_idx(
        d, lambda name: name.replace("-idx", ".idx").upper()
    ),
    "torchvision": lambda d: write_idx(d / "MNIST" / "raw").parent.parent,
    "one of the files": lambda d: write_idx(d) / "t10k-labels-idx1-ubyte",
    "home": lambda d: "~/" + write_idx(d / "data").name,
    "npz": lambda d: npz(d).parent,
    "npz by any name": lambda d: npz(d, "digits.npz"),
    "npy floats": lambda d: npy(d, lambda x: np.asfortranarray(x, "float64")),
    "npy bytes": lambda d: (
        npy(d, lambda x: np.rint(x * 255).astype("uint8").reshape(-1, 28, 28)) / "valid_xs.npy"
    ),
}


@pytest.mark.parametrize("form", GREY_FORMS)
def test_every_grey_form_gives_the_same_arrays(form, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = GREY_FORMS[form](tmp_path)
    arrays = mnist_arrays(path=path)
    assert {x.dtype.name for x in arrays} == {"float32"}
    close(list(arrays), GREY, 0)
    if "npy" not in form:
        assert next(iter(load_mnist(path=path, labels=True).valid))[1].numpy().tolist() == list(
            range(50, 60)
        )


def test_files_are_read_through_gfile():
    for name, images in (("train", TRAIN), ("t10k", TEST)):
        with tf.io.gfile.GFile(f"ram://digits/{name}-images-idx3-ubyte", "wb") as file:
            file.write(idx(images))
    close(list(mnist_arrays(path="ram://digits/train-images-idx3-ubyte")), GREY, 0)


@pytest.mark.parametrize(
    ("convert", "suffix"),
    [
        (lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"), ""),
        (lambda text: text.replace("\n", "\r").encode(), ""),
        (lambda text: ("\n" + text.replace(" ", "\t").replace("\n", "\n\n")).encode(), ""),
        (lambda text: text.replace(" ", ",").replace("1", "1.0").rstrip().encode(), ""),
        (lambda text: gzip.compress(text.encode()), ".gz"),
    ],
)
def test_amat_files_as_people_save_them(convert, suffix, tmp_path):
    close(list(mnist_arrays(binarization="static", path=amat(tmp_path, convert, suffix))), FIXED, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (idx(TRAIN)[:-1], "cut off"),
        (gzip.compress(idx(TRAIN))[:-20], "cut off"),
        (gzip.compress(idx(TRAIN))[:-8] + bytes(8), "CRC"),
        (idx(TRAIN) + b"more", "holds more"),
        (b"<html>Not found</html>", "starts with"),
        (idx(TRAIN[:, 0, 0].copy()), "starts with"),
        (idx(TRAIN[:, :8, :8].copy()), "28 × 28"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "claims a shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_idx_file_is_named_with_its_cause(content, cause, tmp_path):
    (write_idx(tmp_path) / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte.*{cause}"):
        mnist_arrays(path=tmp_path)


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes(np.array([{}])), "unpickled"),
        (npy_bytes(GREY[0] - 1), "values run from"),
        (npy_bytes(GREY[0] * np.nan), "values run from"),
        (npy_bytes(GREY[0])[:999], "cut off"),
        (
            npy_bytes(GREY[0]).replace(b"(50, 784), }       ", b"(500000000, 784), }"),
            "claims a shape",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_npy_file_is_named_with_its_cause(content, cause, tmp_path):
    (npy(tmp_path, np.asarray) / "test_xs.npy").write_bytes(content)
    with pytest.raises(ValueError, match=f"test_xs.npy.*{cause}"):
        mnist_arrays(path=tmp_path)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda text: text[:-9].encode(), "cut off"),
        (lambda text: ("a b\n" + text).encode(), "header"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: text.replace("1", "2").encode(), "other than 0 and 1"),
    ],
)
def test_a_wrong_amat_file_is_named_with_its_cause(convert, cause, tmp_path):
    with pytest.raises(ValueError, match=f"train.amat.*{cause}"):
        mnist_arrays(binarization="static", path=amat(tmp_path, convert))


def test_what_is_missing_or_mismatched_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        mnist_arrays(path=tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match='binarization="static"'):
        mnist_arrays(path=amat(tmp_path))
    with pytest.raises(ValueError, match="no labels"):
        load_mnist(binarization="static", labels=True, path=tmp_path)
    (write_idx(tmp_path) / "t10k-labels-idx1-ubyte").write_bytes(idx(np.zeros(3, "uint8")))
    with pytest.raises(ValueError, match="t10k-labels.*3 labels for 10"):
        load_mnist(labels=True, path=tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="lacks t10k-images"):
        mnist_arrays(path=tmp_path)
    (tmp_path / "grey").mkdir()
    with pytest.raises(ValueError, match="grey levels"):
        mnist_arrays(binarization="static", path=npy(tmp_path / "grey", np.asarray))


@pytest.fixture
def drawings(tmp_path):
    train, test = (np.random.default_rng(n).random((n, 28, 28)) for n in (1400, 20))
    columns = {
        k: np.stack([x.ravel("F") for x in v], 1) for k, v in (("data", train), ("testdata", test))
    }
    targets = {"target": np.eye(50)[:, np.arange(1400) % 50], "testtarget": np.eye(50)[:, :20]}
    scipy.io.savemat(tmp_path / "any name.mat", columns | targets)
    return tmp_path, train.reshape(-1, 784), test.reshape(-1, 784)


def test_omniglot_is_upright_shuffled_and_not_rounded(drawings):
    folder, train, test = drawings
    order = np.random.RandomState(123).permutation(1400)
    close(list(omniglot_arrays(path=folder)), [train[order[:55]], train[order[55:]], test], 1e-7)
    close(omniglot_arrays(path=folder, shuffle_seed=None).train, train[:55], 1e-7)
    valid = load_omniglot(binarization=None, path=folder, labels=True).valid
    close(whole(valid.map(lambda x, y: x)), train[order[55:]], 1e-7)
    close(whole(valid.map(lambda x, y: y)), order[55:] % 50)


def test_static_omniglot_is_drawn_before_the_shuffle(drawings):
    folder, train, test = drawings
    random = np.random.RandomState(5)
    train, test = (random.rand(*x.shape) < x.astype("float32") for x in (train, test))
    arrays = omniglot_arrays(binarization="static", path=folder, shuffle_seed=7)
    close(
        [arrays.valid, arrays.test],
        [train[np.random.RandomState(7).permutation(1400)[55:]], test],
        0,
    )


@pytest.mark.parametrize("length", [50, 200, 100_000, 784 * 8 * 1410])
def test_a_cut_off_mat_file_is_named(drawings, length):
    file = drawings[0] / "any name.mat"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match="any name.mat.*cut off"):
        load_omniglot(path=file)


def test_the_real_files(data_folder):
    grey = mnist_arrays(path=data_folder)
    sums = [int(np.rint(x * 255).sum(dtype="float64")) for x in grey]
    assert [len(x) for x in grey] == [50_000, 10_000, 10_000]
    assert (sums[0] + sums[1], sums[2]) == (1_567_298_545, 264_923_200)
    fixed = mnist_arrays(binarization="static", path=data_folder)
    assert [int(x.sum(dtype="float64")) for x in fixed] == [5_118_041, 1_028_036, 1_038_896]
    shuffled, ordered = (
        omniglot_arrays(path=data_folder, shuffle_seed=seed) for seed in (123, None)
    )
    assert [len(x) for x in shuffled] == [23_000, 1345, 8070]
    close(shuffled.train[:4], ordered.train[[17795, 4791, 14296, 974]], 0)


def test_an_amat_file_cut_at_a_line_end_is_told_by_the_files_beside_it(tmp_path):
    (amat(tmp_path) / "binarized_mnist_test.amat").write_text(("0 " * 784 + "\n") * 10_000)
    with pytest.raises(ValueError, match="train.amat is cut off: it has 50 rows.*50,000"):
        mnist_arrays(binarization="static", path=tmp_path)


@pytest.mark.parametrize(
    "target",
    [
        np.arange(1400) % 50,
        np.arange(1400)[:, None] % 50,
        np.full((50, 1400), np.nan),
        np.zeros((50, 1400)),
    ],
    ids=["a row of indices", "a column", "NaN", "none"],
)
def test_omniglot_labels_that_are_not_one_hot_are_refused(target, drawings):
    file = drawings[0] / "any name.mat"
    arrays = {k: x for k, x in scipy.io.loadmat(file).items() if k[0] != "_"}
    scipy.io.savemat(file, arrays | {"target": target})
    with pytest.raises(ValueError, match="any name.mat.*labels.*not one-hot"):
        load_omniglot(path=file, labels=True)


@pytest.mark.parametrize("label", [np.nan, np.inf, 0.5, 2.0**31])
def test_labels_that_are_not_whole_numbers_are_refused(label, tmp_path):
    arrays = {"x_train": TRAIN, "y_train": [label] * 60, "x_test": TEST, "y_test": range(10)}
    np.savez(tmp_path / "mnist.npz", **arrays)
    with pytest.raises(ValueError, match="mnist.npz.*whole numbers"):
        load_mnist(path=tmp_path, labels=True)


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("train_xs.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**28), "claims a header"),
        ("binarized_mnist_train.amat", b"", "line 1 is far too long"),
    ],
    ids=["npy", "amat"],
)
def test_a_file_that_unpacks_to_a_huge_header_or_line_takes_no_memory(name, start, cause, tmp_path):
    (amat(tmp_path) if "amat" in name else npy(tmp_path, np.rint)).joinpath(name).write_bytes(
        gzip.compress(start) + gzip.compress(b"0 " * 2**19) * 256
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            mnist_arrays(binarization="static", path=tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
