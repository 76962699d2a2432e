"""Remembering what a model's variables held, and putting that back.

A snapshot copies nothing: an assignment gives a variable a new buffer, and leaves the old one.
Only a JAX train step writes into its buffers, so a snapshot that is to outlast one is `lasting`.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import MODULES, VARIABLES, Array, Variable
from tfgradkit.backends import backend


def leaves(item: object) -> list[object]:
    """What is inside lists, tuples and dicts. Unlike `tf.nest`, it need not sort a dict's keys."""
    if not isinstance(item, list | tuple | dict):
        return [item]
    return [
        x for member in (item.values() if isinstance(item, dict) else item) for x in leaves(member)
    ]


def variables_of(*owners: object) -> list[Variable]:
    """Every variable but the metrics'. Keras lists neither an RNN's state nor a `tf.Variable`."""
    items = [
        [x.variables, *map(vars, _keras.all_layers(x))] if isinstance(x, keras.Layer) else x
        for x in owners
    ]
    items = [x.variables if isinstance(x, MODULES) else x for x in leaves(items)]
    found = [x for x in leaves(items) if isinstance(x, VARIABLES)]
    return list({id(_keras.backing(variable)): variable for variable in found}.values())


class Held(NamedTuple):
    variable: Variable
    copy: Variable
    before: Array


class Snapshot:
    """In a replica, it is of that replica's copies."""

    def __init__(self, variables: Iterable[Variable], lasting: bool = False) -> None:
        self._writes, self._lasting = backend.Writes(), lasting
        self.held: list[Held] = []
        for variable in variables:
            self._add(variable)

    def _add(self, variable: Variable) -> None:
        for copy in backend.copies_here(variable):
            value = self._writes.read(copy)
            self.held.append(
                Held(variable, copy, backend.copied(value) if self._lasting else value)
            )

    def with_new_variables(self) -> contextlib.AbstractContextManager[object]:
        """Within it, statistics that an eager step makes are held too. A graph is traced again."""
        return backend.on_new_variables(lambda x: self._add(x) if backend.is_statistic(x) else None)

    def keep_only(self, variables: Iterable[Variable]) -> None:
        """Forgets all others, and in a graph those that it has not assigned, which then cost 0."""
        wanted = {id(_keras.backing(variable)) for variable in variables}
        held = [x for x in self.held if id(_keras.backing(x.variable)) in wanted]
        self.held = list(itertools.compress(held, self._writes.among([x[1:] for x in held])))

    def changed(self, variables: Iterable[Variable]) -> list[Held]:
        """Eagerly: those of `variables` that hold other values now."""
        wanted = set(map(id, variables))
        held = [x for x in self.held if id(x.variable) in wanted]
        return [x for x in held if not ops.all(x.before == backend.read(x.copy))]

    def spoiled(self) -> Array:
        """Whether any entry was finite, and no longer is."""
        found = ops.convert_to_tensor(False)
        for dtype in dict.fromkeys(x.copy.dtype for x in self.held):
            pairs = [(x.before, backend.read(x.copy)) for x in self.held if x.copy.dtype == dtype]
            old, new = (
                ops.concatenate([ops.reshape(x, [-1]) for x in side]) for side in zip(*pairs)
            )
            found = found | ops.any(ops.isfinite(old) & ~ops.isfinite(new))
        return found

    def restore(self, condition: Array | bool = True) -> None:
        for _, copy, before in self.held:
            if condition is not True and not backend.is_eager():
                backend.assign(copy, ops.where(condition, before, backend.read(copy)))
            elif condition:
                backend.assign(copy, before)


@contextlib.contextmanager
def unaggregated(variables: Iterable[Variable]) -> Iterator[None]:
    """Within it a replica assigns to its own copies, as inside a loop it cannot meet the others."""
    shared = list(filter(backend.aggregates, variables))
    snapshot, storage = Snapshot(shared), list(map(_keras.backing, shared))
    for variable, copy, _ in snapshot.held:
        backend.redirect(variable, copy)
    try:
        yield
    finally:
        for variable, own in zip(shared, storage):
            backend.redirect(variable, own)
    snapshot.keep_only(shared)
    for variable, copy, _ in snapshot.held:
        variable.assign(backend.read(copy))
