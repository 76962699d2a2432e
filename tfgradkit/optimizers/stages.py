"""Building the pipeline's stages for a list of weights."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.clipping import Clipper
from tfgradkit.core import packing
from tfgradkit.core.checks import listed
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.packing import Entry, Packed
from tfgradkit.core.sparse import Rows
from tfgradkit.core.weights import describe
from tfgradkit.optimizers import overwrites, rule, specs
from tfgradkit.optimizers.choices import Choices
from tfgradkit.optimizers.pieces import Pieces
from tfgradkit.optimizers.storage import Allocator, Bank, per_weight
from tfgradkit.optimizers.window import Window


@dataclasses.dataclass(frozen=True)
class Slot:
    """A variable that is saved under `name`: for the weight at `position`, or for none."""

    position: int | None
    name: str
    variable: keras.Variable


class Stages:
    """Everything of an optimizer that depends on its weights."""

    def __init__(
        self,
        optimizer: Any,
        variables: Sequence[Any],
        build_rule: Callable[[list[Any]], None],
        choices: Choices,
        allocate: Allocator,
    ) -> None:
        self._optimizer = optimizer
        weights = describe(list({_keras.variable_key(v): v for v in variables}.values()))
        weight_specs, self._clippers = optimizer.weight_specs, optimizer.clip
        selectors = [s.selector.mask for s in weight_specs]
        masks = choices.masks(selectors + [c.selection.mask for c in self._clippers], weights)
        settings = specs.resolve(weight_specs, masks, len(weights))
        groups = settings if rule.is_elementwise(optimizer) else None
        layout = self.layout = Layout(weights, groups, skip=overwrites.positions_of(weights))
        self._settings = [settings[block.positions[0]] for block in layout.blocks]
        self.selected = [layout.by_block(mask) for mask in masks[len(weight_specs) :]]
        self.lazy = {
            block
            for block, own in zip(layout.blocks, self._settings)
            if block.shape and (optimizer.lazy if own.lazy is None else own.lazy)
        }

        self.history = [v for clipper in self._clippers for v in clipper.state.values()]
        for variable in self.history:
            allocate.adopt(variable)
        decays = layout.by_block([choices.decays(weight) for weight in weights])
        self.decays = allocate("decays", tf.bool, decays.shape, decays)
        self.pieces = Pieces(layout, self._settings)
        self.overwrites = overwrites.Overwrites(weights, allocate)
        self.window = None
        if optimizer.gradient_accumulation_steps:
            self.window = Window(layout, self.pieces, self.lazy, allocate)
        mastered = [
            b for b in layout.blocks if b.dtype.size == 2 and self._settings[b.index].master_copy
        ]
        self.weights = Bank(layout, [w.variable for w in weights], mastered, allocate, "master")
        self.averages = None
        if optimizer.use_ema:
            averages: list[Any] = [None] * len(weights)
            for i in sorted(layout.order):
                averages[i] = allocate(f"average_{i}", weights[i].dtype, weights[i].shape)
                averages[i].assign(weights[i].variable)  # For a swap before the first update.
            self.averages = Bank(layout, averages, mastered, allocate, "average_master")
        self.rule = rule.Rule(
            optimizer, build_rule, self.weights, self._settings, allocate.variables
        )
        _keras.publish_weights(
            optimizer, self.weights.variables, self.averages.variables if self.averages else None
        )

    def pack(self, pieces: Sequence[Sequence[Entry]]) -> Callable[[int], Packed]:
        """What packs a replica's gradients, in a form that is the same on every replica."""
        as_rows = set(filter(self._takes_rows, packing.sparse_blocks(self.layout, *pieces)))
        return lambda replica: packing.pack(
            self.layout, pieces[replica], as_rows=as_rows, lazy=self.lazy, like=pieces
        )

    def _takes_rows(self, block: Block) -> bool:
        """Whether updating only a sparse gradient's rows gives the result asked for."""
        optimizer, own_decay = self._optimizer, self._settings[block.index].weight_decay
        constraint = self.layout.weights[block.positions[0]].variable.constraint
        if self.window or self.averages or constraint or not rule.is_elementwise(optimizer):
            return False
        decay = optimizer.weight_decay if own_decay is None else own_decay
        exact = rule.ignores_zeros(optimizer) and all(c.ignores_zero_rows for c in self._clippers)
        return block in self.lazy or (exact and not decay)

    def warn_of_dense_tables(self, entries: Sequence[Entry]) -> None:
        """`lazy=True` covers every weight, so only those that must be tables are named."""
        tables = []
        for block in filter(self.lazy.__contains__, self.layout.blocks):
            for position in block.positions:
                weight = self.layout.weights[position]
                named = self._settings[block.index].lazy or "embedding" in weight.variable.name
                alone = len(self.layout.weights) == 1
                if (named or alone) and not isinstance(entries[position], Rows | None):
                    tables.append(weight.label)
        if tables:
            warnings.warn(
                f"The gradient of the lazy {listed(tables)} arrived dense, so every row is "
                "updated. A regularizer, a tied output layer or a cast of the table does that.",
                stacklevel=2,
            )

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """The state weight by weight, whatever its layout: first that of a stock optimizer."""
        return self.stock_slots + self._further_slots()

    @functools.cached_property
    def stock_slots(self) -> list[Slot]:
        """What a stock optimizer would hold, in its order."""
        averages = enumerate(self.averages.variables if self.averages else [])
        slots = [Slot(i, "average", variable) for i, variable in averages if variable is not None]
        if self.window:
            window = _split("window", self.window.means)
            window += [
                Slot(i, "largest", variable) for i, variable in self.overwrites.largest.items()
            ]
            slots += sorted(window, key=lambda slot: slot.position or 0)
        return slots + self._rule_slots()

    def _rule_slots(self) -> list[Slot]:
        """Keras makes slots in rounds, and within a round weight by weight."""
        counts: dict[Block | None, int] = {}
        ranked: list[tuple[float, Any, Slot]] = []
        for made, variable in enumerate(self.rule.variables):
            block = self.rule.owners.get(id(variable))
            count = counts[block] = counts.get(block, -1) + 1
            if block is None:
                ranked.append((np.inf, made, Slot(None, f"shared_{count}", variable)))
            else:
                in_round = self.rule.rounds.get(id(variable), 0)
                ranked += [
                    (in_round, x.position, x) for x in _split(f"slot_{count}", {block: variable})
                ]
        if rule.is_elementwise(self._optimizer):
            ranked.sort(key=lambda entry: entry[:2])
        return [slot for *_, slot in ranked]

    def _further_slots(self) -> list[Slot]:
        slots = _split("master", self.weights.masters)
        slots += _split("average_master", self.averages.masters if self.averages else {})
        slots += _split("window_rows", self.window.touched if self.window else {})
        stateful: list[Clipper] = [clipper for clipper in self._clippers if clipper.state]
        for index, clipper in enumerate(stateful):
            slots += [Slot(None, f"clipper_{index}_{n}", v) for n, v in clipper.state.items()]
        return slots

    def whole_variables(self) -> list[keras.Variable]:
        """The variables that belong to no one weight, and are not in `slots`."""
        if not self.window:
            return [self.decays]
        window = self.window
        return [self.decays, window.calls, window.weight, window.spread, window.present]


def _split(name: str, variables: dict[Block, keras.Variable]) -> list[Slot]:
    return [
        Slot(position, name, view)
        for block, variable in variables.items()
        for position, view in zip(block.positions, per_weight(variable, block))
    ]
