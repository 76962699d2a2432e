"""Remembering what a model's variables held, and putting that back.

A snapshot copies nothing: an assignment gives a variable a new buffer, and leaves the old one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends.tensorflow.variables import copies_here


def leaves(item: object) -> list[object]:
    """What is inside lists, tuples and dicts. Unlike `tf.nest`, it need not sort a dict's keys."""
    if not isinstance(item, list | tuple | dict):
        return [item]
    return [
        x for member in (item.values() if isinstance(item, dict) else item) for x in leaves(member)
    ]


def variables_of(*owners: keras.Layer | tf.Module | Variable | dict[str, object]) -> list[Variable]:
    """Every variable but the metrics'. Keras lists neither an RNN's state nor a `tf.Variable`."""
    items = [
        [x.variables, *map(vars, _keras.all_layers(x))] if isinstance(x, keras.Layer) else x
        for x in owners
    ]
    items = [x.variables if isinstance(x, tf.Module) else x for x in leaves(items)]
    found = [x for x in leaves(items) if isinstance(x, keras.Variable | tf.Variable)]
    return list({id(_keras.backing(variable)): variable for variable in found}.values())


def is_statistic(variable: Variable) -> bool:
    """Whether it holds floats that were never meant for an optimizer, unlike a frozen weight."""
    own = _keras.backing(variable)
    return not own.trainable and own.dtype.is_floating and own.shape.is_fully_defined()


class Held(NamedTuple):
    variable: Variable
    copy: tf.Variable
    before: tf.Tensor


class Snapshot:
    """In a replica, it is of that replica's copies."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._first_op = len(self._graph.get_operations()) if self._graph else 0
        self.held: list[Held] = []
        for variable in variables:
            self._add(variable)

    def _add(self, variable: Variable) -> None:
        for copy in copies_here(variable):
            value = tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)
            self.held.append(Held(variable, copy, value))

    def with_new_variables(self) -> contextlib.AbstractContextManager[object]:
        """Within it, statistics that an eager step makes are held too. A graph is traced again."""

        def create(next_creator: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
            variable = next_creator(**arguments)
            if tf.executing_eagerly() and is_statistic(variable):
                self._add(variable)
            return variable

        return contextlib.nullcontext() if self._graph else tf.variable_creator_scope(create)

    def keep_only(self, variables: Iterable[Variable]) -> None:
        """Forgets all others, and in a graph those that it has not assigned, which then cost 0."""
        wanted = {id(_keras.backing(variable)) for variable in variables}
        self.held = [x for x in self.held if id(_keras.backing(x.variable)) in wanted]
        if self._graph and self.held:
            since = self._graph.get_operations()[self._first_op :]
            written = {id(x) for op in since for x in get_read_write_resource_inputs(op)[1]}
            self.held = [x for x in self.held if id(x.before.op.inputs[0]) in written]

    def changed(self, variables: Iterable[Variable]) -> list[Held]:
        """Eagerly: those of `variables` that hold other values now."""
        wanted = set(map(id, variables))
        held = [x for x in self.held if id(x.variable) in wanted]
        return [x for x in held if not np.array_equal(x.before, x.copy.value())]

    def spoiled(self) -> tf.Tensor:
        """Whether any entry was finite, and no longer is."""
        found = []
        for dtype in dict.fromkeys(x.copy.dtype for x in self.held):
            pairs = [(x.before, x.copy.value()) for x in self.held if x.copy.dtype == dtype]
            old, new = (tf.concat([tf.reshape(x, [-1]) for x in side], 0) for side in zip(*pairs))
            found.append(tf.reduce_any(tf.math.is_finite(old) & ~tf.math.is_finite(new)))
        return tf.reduce_any(found) if found else tf.constant(False)

    def restore(self, condition: tf.Tensor | bool = True) -> None:
        for _, copy, before in self.held:
            if self._graph and condition is not True:
                copy.assign(tf.where(condition, before, copy.value()), read_value=False)
            elif condition:
                copy.assign(before, read_value=False)


@contextlib.contextmanager
def unaggregated(variables: Iterable[Variable]) -> Iterator[None]:
    """Within it a replica assigns to its own copies, as inside a loop it cannot meet the others."""
    shared = [
        x
        for x in variables
        if isinstance(x, keras.Variable)
        and isinstance(_keras.backing(x), tf.distribute.DistributedValues)
        and x.aggregation != "none"
        and x.synchronization != "on_read"
    ]
    snapshot, storage = Snapshot(shared), list(map(_keras.backing, shared))
    for variable, copy, _ in snapshot.held:
        _keras.redirect(variable, copy)
    try:
        yield
    finally:
        for variable, own in zip(shared, storage):
            _keras.redirect(variable, own)
    snapshot.keep_only(shared)
    for variable, copy, _ in snapshot.held:
        variable.assign(copy.value())
