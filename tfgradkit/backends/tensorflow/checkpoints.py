"""Archives in a `tf.train.Checkpoint`: saved from live variables, and read before any is assigned.

TensorFlow restores only entries that an object declares, by name and one at a time. An unbuilt
optimizer knows none, and a built one must check them all first. So it reads the file itself.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint.restore import CheckpointPosition

from tfgradkit.backends.tensorflow.variables import first_copy
from tfgradkit.core.archive import Archive, parse_header

_VALUE = "VARIABLE_VALUE"


class Checkpointed(tf.train.experimental.PythonState):
    """A node that saves `save()`, and gives `load` what it is restored from.

    Restored from a stock optimizer's list of variables, it gives those to `load_list`.
    """

    def __init__(
        self,
        save: Callable[[], Archive],
        load: Callable[[Archive], None],
        load_list: Callable[[list[np.ndarray]], None] | None = None,
    ) -> None:
        self._save, self._load, self._load_list = save, load, load_list
        # A child that leads back here. Not finding it makes a restore hand over its position.
        self._marker = tf.Module()
        self._marker.archive = self

    def _serialize_to_tensors(self) -> dict[str, object]:
        archive = self._save()
        with tf.device("CPU:0"):
            tensors = {"header": tf.constant(archive.header_text())}
            for name, value in archive.arrays.items():
                if isinstance(value, keras.Variable | tf.Variable):  # This reads without a copy.
                    tensors[_key(name)] = first_copy(value)._serialize_to_tensors()[_VALUE]
                else:
                    tensors[_key(name)] = tf.identity(value)
        return tensors

    def _copy_trackable_to_cpu(self, object_map: dict[object, object]) -> None:
        """An asynchronous checkpoint saves from a snapshot."""
        header, arrays = self._save()
        copies = {name: keras.ops.convert_to_numpy(value) for name, value in arrays.items()}
        twin = object_map.setdefault(self, Checkpointed(self._save, self._load))
        twin._save = lambda: Archive(header, copies)  # type: ignore[attr-defined]

    def serialize(self) -> str:
        return self._save().header_text()

    def deserialize(self, string_value: bytes) -> None:
        if string_value.startswith(b"PK"):  # Format version 1 kept everything in one `.npz`.
            with np.load(io.BytesIO(string_value), allow_pickle=False) as entries:
                self._load(Archive.read(entries))

    def _trackable_children(self, save_type: str = "checkpoint", **_: object) -> dict[str, object]:
        return {"marker": self._marker} if save_type == "checkpoint" else {}

    def _lookup_dependency(self, name: str, cached_dependencies: object = None) -> None:
        return None

    @property
    def _deferred_dependencies(self) -> _Arrivals:
        return _Arrivals(self._arrive)

    def _arrive(self, child: CheckpointPosition) -> None:
        restore = child.checkpoint
        nodes = restore.object_graph_proto.nodes
        bound = (nodes[i] for i, x in restore.object_by_proto_id.items() if x is self)
        own = next(n for n in bound if child.proto_id in [edge.node_id for edge in n.children])
        reader = tf.train.load_checkpoint(restore.save_path_string)
        if own.attributes:
            keys = {entry.name: entry.checkpoint_key for entry in own.attributes}
            header = parse_header(reader.get_tensor(keys.pop("header")))
            stored = {x: _Stored(reader, key, restore.shape_map[key]) for x, key in keys.items()}
            return self._load(Archive(header, {x: stored[_key(x)] for x in header["arrays"]}))
        assert self._load_list
        listed = [edge.node_id for edge in own.children]
        self._load_list([reader.get_tensor(nodes[i].attributes[0].checkpoint_key) for i in listed])
        for node in listed:  # So that they count as consumed, and arrive no more.
            child.create_child_position(node).bind_object(self)
        return None


def _key(name: str) -> str:
    return name.replace(".", ":")  # TensorFlow would write four dots for one.


class _Arrivals:
    """Takes the place of the dict of lists in which a restore leaves what it cannot place."""

    def __init__(self, arrive: Callable[[CheckpointPosition], None]) -> None:
        self.append = arrive

    def setdefault(self, name: str, default: object) -> _Arrivals:
        return self


class _Stored:
    """An array that stays in the file until it is needed, so that only one is held at a time."""

    def __init__(self, reader: tf.compat.v1.train.NewCheckpointReader, key: str, shape: list[int]):
        self._reader, self._key, self.shape = reader, key, tuple(shape)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(self._key), dtype)


def foreign_children(children: Mapping[str, object]) -> dict[str, object]:
    """Those of an optimizer's that its archive lacks: a subclass's `tf.Variable`s and objects."""

    def is_foreign(leaf: object) -> bool:
        trackable = isinstance(leaf, tf.__internal__.tracking.Trackable)
        return trackable and not isinstance(leaf, keras.Variable)

    return {
        name: child
        for name, child in children.items()
        if name != "_trainable_variables" and any(map(is_foreign, tf.nest.flatten(child)))
    }
