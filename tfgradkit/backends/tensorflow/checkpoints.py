"""Archives in a `tf.train.Checkpoint`: saved from live variables, and read before any is assigned.

TensorFlow restores only entries that an object declares, by name and one at a time. An unbuilt
optimizer knows none, and a built one must check them all first. So it reads the file itself.
"""

import io
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint.restore import CheckpointPosition

from tfgradkit._types import Variable
from tfgradkit.backends.tensorflow.variables import first_copy
from tfgradkit.core.archive import Archive, parse_header

WEIGHTS = "_trainable_variables"  # Under this name, as a stock optimizer has them.
_VALUE = "VARIABLE_VALUE"
_SCALER_STATE = ("step_counter", "dynamic_scale")


class Checkpointed(tf.train.experimental.PythonState):
    """A node that saves `save()`, and gives `load` what it is restored from.

    Restored from a stock optimizer's list of variables, it has `of_list` make that an archive.
    """

    def __init__(
        self,
        save: Callable[[], Archive],
        load: Callable[[Archive], None],
        companions: Callable[[], list[object]] = list,
        of_list: Callable[[list[np.ndarray], str], Archive | None] | None = None,
    ) -> None:
        self._save, self._load, self._companions, self._of_list = save, load, companions, of_list
        self._restores: weakref.WeakSet[Any] = weakref.WeakSet()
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
        edges = list(map(_children, nodes))
        bound = [i for i, x in restore.object_by_proto_id.items() if x is self and i >= 0]
        own = next(i for i in bound if child.proto_id in edges[i].values())
        owner = next((x for x in edges if own in (x.get("tfgradkit"), x.get("_variables"))), {})
        reader = tf.train.load_checkpoint(restore.save_path_string)

        def stored(entry: Any) -> _Stored:
            return _Stored(reader, entry.checkpoint_key, restore.shape_map[entry.checkpoint_key])

        listed = [] if nodes[own].attributes else list(edges[own].values())
        if nodes[own].attributes:
            entries = {entry.name: stored(entry) for entry in nodes[own].attributes}
            header = parse_header(np.asarray(entries["header"]).item())
            archive = Archive(header, {x: entries[_key(x)] for x in header["arrays"]})
        elif "inner_optimizer" in owner:  # A loss scaler's, whose scale is restored by name.
            archive, listed = None, [i for i in listed if i not in map(owner.get, _SCALER_STATE)]
        else:
            assert self._of_list
            saved = [nodes[i].attributes[0] for i in listed]
            name = saved[0].full_name.partition("/")[0]
            archive = self._of_list([np.asarray(stored(entry)) for entry in saved], name)
        orphans = _orphans(edges, owner) if archive else {}
        if archive:
            weights = {f"{i}.weight": stored(nodes[x].attributes[0]) for i, x in orphans.items()}
            self._load(Archive(archive.header, archive.arrays | weights))
        # So that they count as consumed, and arrive no more.
        for node in (*listed, *orphans.values()):
            child.create_child_position(node).bind_object(self)
        self._restores.add(restore)
        self.vouch()

    def vouch(self) -> None:
        """Tells the assertions of a restore that the `companions` were restored with this node."""
        for restore in self._restores:
            restore.object_by_proto_id.update({-id(x): x for x in self._companions()})


def _orphans(edges: list[dict[str, int]], optimizer: dict[str, int]) -> dict[str, int]:
    """By position, the weights that only an optimizer leads to.

    Keras 3 hides layers that are kept in a list or a dict from a checkpoint of their model.
    """
    if WEIGHTS not in optimizer:
        return {}
    lists = {x.get(WEIGHTS) for x in edges if "tfgradkit" in x or "_iterations" in x}
    named = {node for i, x in enumerate(edges) if i not in lists for node in x.values()}
    return {i: node for i, node in edges[optimizer[WEIGHTS]].items() if node not in named}


def _children(node: Any) -> dict[str, int]:
    return {edge.local_name: edge.node_id for edge in node.children}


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


def listing(variables: list[Variable]) -> tf.Module:
    """A child that holds `variables` by position, as a list would."""
    node = tf.Module()
    for position, variable in enumerate(variables):
        node._track_trackable(variable, str(position))
    return node


def foreign_children(children: Mapping[str, object]) -> dict[str, object]:
    """Those of an optimizer's that its archive lacks: a subclass's `tf.Variable`s and objects."""

    def is_foreign(leaf: object) -> bool:
        trackable = isinstance(leaf, tf.__internal__.tracking.Trackable)
        return trackable and not isinstance(leaf, keras.Variable)

    return {
        name: child
        for name, child in children.items()
        if name != WEIGHTS and any(map(is_foreign, tf.nest.flatten(child)))
    }
