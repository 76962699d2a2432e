"""Reading the file formats. Each reader checks a claimed size before it takes the memory."""

import contextlib
import gzip
import io
import math
import os
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import tensorflow as tf

from tfgradkit.datasets.splits import PIXELS, Path

type Stream = io.BufferedIOBase | IO[bytes]

MOST_IMAGES = 1_000_000
MOST_BYTES = 2**31  # Of one file, unpacked.
_CHUNK = 2**24
_LONGEST_HEADER = 10_000  # NumPy's own limit.
_LONGEST_LINE = 64 * PIXELS


def expanded(path: Path) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise ValueError(
            f"`path` must be a file or a folder, as text or a Path. Received: {path!r}"
        )
    name = os.path.expanduser(path)
    if not tf.io.gfile.exists(name):
        raise FileNotFoundError(f"{name} does not exist. Pass the data's file or folder as `path`.")
    return name


def listing(folder: str) -> dict[str, str]:
    """The folder's entries, by their names in lower case."""
    names = sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    return {name.lower(): os.path.join(folder, name) for name in names}


def folders(root: str, subfolders: Sequence[str], depth: int = 2) -> Iterator[str]:
    """`root`, then those of its subfolders, and theirs, that have one of these names."""
    yield root
    entries = listing(root) if depth else {}
    for name in subfolders:
        if name in entries and tf.io.gfile.isdir(entries[name]):
            yield from folders(entries[name], subfolders, depth - 1)


@contextlib.contextmanager
def reading(path: str, kind: str) -> Iterator[Stream]:
    """The file, unpacked if gzipped. Whatever is wrong with it becomes an error that names it."""
    try:
        if tf.io.gfile.stat(path).length > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES:,} bytes")
        with tf.io.gfile.GFile(path, "rb") as file:
            stream = io.BytesIO(file.read())
        magic = stream.getbuffer()[:2].tobytes()
        if not magic:
            raise ValueError("it is empty")
        yield gzip.GzipFile(fileobj=stream) if magic == b"\x1f\x8b" else stream
    except (
        ValueError,
        EOFError,
        OSError,
        zlib.error,
        zipfile.BadZipFile,
        tf.errors.OpError,
    ) as error:
        cause = "it is cut off" if isinstance(error, EOFError) else str(error).rstrip(".")
        raise ValueError(f"Cannot read {path} as {kind}: {cause}. Fetch the file again.") from None


def _up_to(stream: Stream, size: int) -> bytearray:
    """In chunks, so that memory follows what is there and not what a header claims."""
    data = bytearray()
    while len(data) < size and (chunk := stream.read(min(_CHUNK, size - len(data)))):
        data += chunk
    return data


def _exactly(stream: Stream, size: int) -> bytearray:
    data = _up_to(stream, size)
    if len(data) < size:
        raise ValueError(f"it is cut off, with {len(data):,} bytes where {size:,} should follow")
    return data


def check_size(shape: Sequence[int], itemsize: int) -> None:
    size = math.prod(shape)
    if min(shape, default=0) < 0 or size > MOST_IMAGES * PIXELS or size * itemsize > MOST_BYTES:
        raise ValueError(
            f"its header claims a shape of {tuple(shape)}, and the limits are {MOST_IMAGES:,} "
            f"images and {MOST_BYTES:,} bytes"
        )


def _array(stream: Stream, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    check_size(shape, dtype.itemsize)
    array = np.frombuffer(_exactly(stream, math.prod(shape) * dtype.itemsize), dtype)
    if stream.read(1):  # This also makes gzip check its checksum.
        raise ValueError(f"it holds more than the shape {tuple(shape)} that its header claims")
    return array


def read_idx(stream: Stream, rank: int) -> np.ndarray:
    magic, expected = bytes(_exactly(stream, 4)), bytes([0, 0, 8, rank])
    if magic != expected:
        raise ValueError(f"it starts with the bytes {magic.hex(' ')}, not {expected.hex(' ')}")
    shape = struct.unpack(f">{rank}I", _exactly(stream, 4 * rank))
    return _array(stream, shape, np.dtype(np.uint8)).reshape(shape)


def read_npy(stream: Stream) -> np.ndarray:
    npy = np.lib.format
    old = npy.read_magic(stream) == (1, 0)
    # NumPy would read a header of any length before it checked that.
    field = bytes(_exactly(stream, 2 if old else 4))
    if (length := int.from_bytes(field, "little")) > _LONGEST_HEADER:
        raise ValueError(
            f"it claims a header of {length:,} bytes, over the {_LONGEST_HEADER:,} allowed"
        )
    read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(io.BytesIO(field + _exactly(stream, length)))
    if dtype.kind not in "buif":
        raise ValueError(f"it holds {dtype} values, not numbers, and nothing is unpickled")
    return _array(stream, shape, dtype).reshape(shape, order="F" if fortran else "C")


def read_npz(stream: Stream, keys: Sequence[str]) -> list[np.ndarray]:
    with zipfile.ZipFile(stream) as archive:
        if missing := [key for key in keys if f"{key}.npy" not in archive.namelist()]:
            raise ValueError(f"it lacks the arrays {missing}")
        return [read_npy(archive.open(f"{key}.npy")) for key in keys]


class _OverLimit(Exception):
    """Not a `ValueError`, which is what NumPy raises for a line that it cannot parse."""


def _lines(stream: Stream) -> Iterator[str]:
    """With spaces for separators. It stops at the first line that passes a limit."""
    text, total = io.TextIOWrapper(stream, "utf-8-sig"), 0  # type: ignore[type-var]
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
        total += len(line)
        if len(line) == _LONGEST_LINE:
            raise _OverLimit(f"line {number:,} is far too long for {PIXELS} values")
        if total > MOST_BYTES // 2 or number > 2 * MOST_IMAGES:
            raise _OverLimit(
                f"unpacked, it is larger than the limit of {MOST_BYTES // 2:,} bytes and "
                f"{MOST_IMAGES:,} images"
            )
        yield line.replace(",", " ").replace(";", " ")


def read_amat(stream: Stream) -> np.ndarray:
    """Text: a row of 784 zeros and ones on each line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # An empty file gets an error below.
            rows = np.loadtxt(_lines(stream), np.float32, ndmin=2)
    except _OverLimit as error:
        raise ValueError(error) from None
    except UnicodeDecodeError:
        raise ValueError("it is not text in UTF-8 or ASCII") from None
    except ValueError as error:
        cause = str(error).partition(";")[0].rstrip(".")
        raise ValueError(
            f"a line is cut off, is a header, or holds more than numbers ({cause})"
        ) from None
    if not ((rows == 0) | (rows == 1)).all():
        raise ValueError("it holds values other than 0 and 1")
    return rows.astype(bool)


def as_pixels(array: np.ndarray) -> np.ndarray:
    """`(N, 784)`: uint8 from 0 to 255 if the values are whole, else float32 from 0 to 1."""
    if [n for n in array.shape[1:] if n != 1] not in ([PIXELS], [28, 28]) or not len(array):
        raise ValueError(f"its shape is {array.shape}, not that of one or more 28 × 28 images")
    pixels = array.reshape(-1, PIXELS)
    low, high = pixels.min(), pixels.max()
    whole = pixels.dtype.kind != "f" or bool((pixels == np.rint(pixels)).all())
    if not 0 <= low <= high <= (255 if whole else 1):
        raise ValueError(f"its values run from {low} to {high}, not 0 to 1 or, if whole, 0 to 255")
    if not whole:
        return np.ascontiguousarray(pixels, np.float32)
    return np.ascontiguousarray(pixels, np.uint8) * np.uint8(255 if high <= 1 else 1)


def as_labels(array: np.ndarray, count: int) -> np.ndarray:
    if array.size != count:
        raise ValueError(f"it has {array.size:,} labels for {count:,} images")
    if not (sound := (array == np.rint(array)) & (abs(np.float64(array)) < 2**31)).all():
        raise ValueError(f"its labels must be whole numbers, and one is {array[~sound][0]}")
    return array.reshape(-1).astype(np.int32)
