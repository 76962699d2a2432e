"""Saved state: a JSON header and named arrays, under a format version."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

FORMAT_VERSION = 1

# Under one group, a stock optimizer or wrapper counts a single entry, and so leaves it alone.
_GROUP = "tfgradkit"
_HEADER = f"{_GROUP}/header"


@dataclasses.dataclass
class Archive:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def write(self, store: Any) -> None:
        header = {**self.header, "version": FORMAT_VERSION, "arrays": list(self.arrays)}
        store[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for name, array in self.arrays.items():
            store[f"{_GROUP}/{name}"] = array

    @staticmethod
    def is_in(store: Any) -> bool:
        return not {_GROUP, _HEADER}.isdisjoint(store.keys())

    @classmethod
    def read(cls, store: Any) -> Archive:
        header = json.loads(np.asarray(store[_HEADER]).tobytes())
        if header["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This state was saved in tfgradkit's format version {header['version']}, and this "
                f"release reads up to version {FORMAT_VERSION}. Upgrade tfgradkit."
            )
        return cls(header, {n: np.asarray(store[f"{_GROUP}/{n}"]) for n in header["arrays"]})


class CheckpointedArchive(tf.train.experimental.PythonState):
    """An archive as one `.npz` value of a `tf.train.Checkpoint`."""

    def __init__(self, save: Callable[[], Archive], load: Callable[[Archive], None]) -> None:
        self._save, self._load = save, load

    def serialize(self) -> bytes:
        entries: dict[str, Any] = {}
        self._save().write(entries)
        buffer = io.BytesIO()
        np.savez(buffer, **entries)
        return buffer.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        with np.load(io.BytesIO(string_value), allow_pickle=False) as entries:
            self._load(Archive.read(entries))
