"""Saved state: a JSON header and named arrays, under a format version."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from tfgradkit._types import Array

FORMAT_VERSION = 3

# Under one group, a stock optimizer or wrapper counts a single entry, and so leaves it alone.
_GROUP = "tfgradkit"
_HEADER = f"{_GROUP}/header"


class Store(Protocol):
    """An object's part of a Keras weights file, or a mapping."""

    def keys(self) -> Iterable[str]: ...
    def __getitem__(self, key: str, /) -> np.ndarray: ...
    def __setitem__(self, key: str, value: np.ndarray, /) -> None: ...


class Archive(NamedTuple):
    """The header holds what is fixed, and the arrays what changes, so a graph can save them."""

    header: dict[str, Any]
    arrays: dict[str, Array]  # To save, variables will do; once read, what NumPy can convert.

    def header_text(self) -> str:
        return json.dumps({**self.header, "version": FORMAT_VERSION, "arrays": list(self.arrays)})

    def write(self, store: Store) -> None:
        store[_HEADER] = np.frombuffer(self.header_text().encode(), np.uint8)
        for name, value in self.arrays.items():
            array = keras.ops.convert_to_numpy(value)
            store[f"{_GROUP}/{name}"] = array.astype("float32") if array.itemsize == 2 else array

    @staticmethod
    def is_in(store: Store) -> bool:
        return not {_GROUP, _HEADER}.isdisjoint(store.keys())

    @classmethod
    def read(cls, store: Store) -> Archive:
        header = parse_header(np.asarray(store[_HEADER]).tobytes())
        return cls(header, {n: np.asarray(store[f"{_GROUP}/{n}"]) for n in header["arrays"]})


def parse_header(text: bytes) -> dict[str, Any]:
    header = json.loads(text)
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This state was saved in tfgradkit's format version {header['version']}, and this "
            f"release reads up to version {FORMAT_VERSION}. Upgrade tfgradkit."
        )
    return header
