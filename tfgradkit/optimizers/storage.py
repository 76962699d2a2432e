"""The optimizer's own variables, and weights as the update sees them: float32, block by block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.cells import Virtual, copies, local
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.sparse import RowIndex

Stacks = list[tf.Tensor | None]


class Allocator:
    """Makes the pipeline's variables, and so tells them from the update rule's."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self.variables: list[keras.Variable] = []

    def __call__(self, name: str, dtype: Any, shape: Sequence[int] = (), value: Any = 0) -> Any:
        kind = tf.as_dtype(dtype)
        initial = np.asarray(value, kind.as_numpy_dtype)
        variable = self._optimizer.add_variable(
            tuple(shape), lambda *_, **__: tf.broadcast_to(initial, shape), kind.name, name=name
        )
        self.variables.append(variable)
        return variable

    def adopt(self, variable: keras.Variable) -> None:
        _keras.track(self._optimizer, variable)
        self.variables.append(variable)


def per_weight(variable: keras.Variable, block: Block) -> list[keras.Variable]:
    """A block's variable as one variable for each weight; writes go through."""
    if not block.stacked:
        return [variable]

    def row(index: int, position: int) -> keras.Variable:
        def write(value: tf.Tensor) -> None:
            for copy in copies(variable):
                copy[index].assign(value)

        view = Virtual(lambda: local(variable, 0)[index], write, variable.shape[1:], variable.dtype)
        return _keras.VariableFacade(view, f"{variable.path}_{position}")

    return [row(index, position) for index, position in enumerate(block.positions)]


class Bank:
    """A variable for each weight, with float32 master copies for the 16-bit blocks that have one.

    Small variables are stacked and unstacked outside XLA, where each one costs far less time to
    compile and to launch.
    """

    def __init__(
        self,
        layout: Layout,
        variables: Sequence[Any],
        mastered: Sequence[Block],
        allocate: Allocator,
        name: str,
    ) -> None:
        self.layout, self.variables = layout, variables
        self.masters: dict[Block, keras.Variable] = {}
        for block in mastered:
            master = allocate(f"{name}_{block.positions[0]}", tf.float32, block.held_shape)
            master.assign(self.current(block))
            self.masters[block] = master

    def members(self, block: Block, replica: int) -> list[tf.Variable]:
        return [local(self.variables[position], replica) for position in block.positions]

    def current(self, block: Block) -> tf.Tensor:
        return tf.cast(block.hold(self.members(block, 0)), block.compute_dtype)

    def stack(self, replica: int) -> Stacks:
        return [
            tf.stack(self.members(b, replica)) if b.stacked else None for b in self.layout.blocks
        ]

    def unstack(self, replica: int, stacks: Stacks) -> None:
        for block, stack in zip(self.layout.blocks, stacks):
            if stack is not None:
                for variable, value in zip(self.members(block, replica), tf.unstack(stack)):
                    variable.assign(value, read_value=False)


class OpenBank:
    """A bank inside the XLA function. `written` holds the stacks to hand back."""

    def __init__(self, bank: Bank, replica: int, stacks: Stacks) -> None:
        self._bank, self._replica, self._stacks = bank, replica, stacks
        self.written: Stacks = [None] * len(stacks)

    def read(self, block: Block, rows: RowIndex | None = None) -> tf.Tensor:
        held = self._stacks[block.index] if block.stacked else self._variable(block)
        stored = read_rows(held, rows)
        value = tf.cast(stored, block.compute_dtype)
        if block not in self._bank.masters:
            return value
        # A value that is not the master's rounding was assigned from outside, and wins. Compare
        # bits, because XLA may drop a cast there and back.
        master = read_rows(local(self._bank.masters[block], self._replica), rows)
        rounded, actual = (tf.bitcast(x, tf.int16) for x in (tf.cast(master, block.dtype), stored))
        return tf.where(rounded == actual, master, value)

    def write(self, block: Block, value: tf.Tensor, rows: RowIndex | None = None) -> None:
        if block in self._bank.masters:
            write_rows(local(self._bank.masters[block], self._replica), value, rows)
        if block.stacked:
            self.written[block.index] = tf.cast(value, block.dtype)
        else:
            write_rows(self._variable(block), tf.cast(value, block.dtype), rows)

    def _variable(self, block: Block) -> tf.Variable:
        return self._bank.members(block, self._replica)[0]


def read_rows(source: Any, rows: RowIndex | None) -> tf.Tensor:
    return tf.convert_to_tensor(source) if rows is None else rows.read(source)


def write_rows(variable: tf.Variable, value: tf.Tensor, rows: RowIndex | None) -> None:
    if rows is None:
        variable.assign(value, read_value=False)
    else:
        rows.write(variable, value)
