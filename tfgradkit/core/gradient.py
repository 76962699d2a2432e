"""A whole gradient, measured once, as clippers, the guard, observers and the rule see it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgradkit.core import norms
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.packing import Packed
from tfgradkit.core.sparse import RowIndex, Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A block's gradient, `[count, *shape]`; with `rows`, axis 1 holds those rows only."""

    block: Block
    values: tf.Tensor
    rows: RowIndex | None = None
    touched: tf.Tensor | None = None  # Which entries along axis 1 a lazy update may change.

    def dense(self) -> tf.Tensor:
        if self.rows is None:
            return self.values
        rows = self.rows.with_values(self.values[0])
        return rows.dense(self.block.shape[0], self.values.dtype)[None]


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """Parts for the blocks that have a gradient. `weights(block)` reads their weights."""

    layout: Layout
    parts: list[Part]
    present: tf.Tensor
    weights: Callable[[Block], tf.Tensor] | None = None
    known_norms: tf.Tensor | None = None

    @classmethod
    def unpack(
        cls, layout: Layout, packed: Packed, weights: Callable[[Block], tf.Tensor] | None = None
    ) -> Gradient:
        """Casts to the dtype of computation, and sums repeated rows."""
        parts = []
        for block, entry, touched in zip(layout.blocks, packed.values, packed.touched):
            if isinstance(entry, Rows):
                rows, values = Rows(entry.ids, tf.cast(entry.values, block.compute_dtype)).summed()
                parts.append(Part(block, values[None], rows, rows.real[None]))
            elif entry is not None:
                values = block.from_held(tf.cast(entry, block.compute_dtype))
                touched = None if touched is None else block.from_held(touched)
                parts.append(Part(block, values, None, touched))
        return cls(layout, parts, packed.present, weights)

    @functools.cached_property
    def norms(self) -> tf.Tensor:
        """Each weight's 2-norm, in float64. Not finite if any of its entries is not."""
        return self._measure(2) if self.known_norms is None else self.known_norms

    @functools.cached_property
    def norm(self) -> tf.Tensor:
        return self.joint_norm(np.array(True))

    def joint_norm(self, selected: np.ndarray, p: float = 2) -> tf.Tensor:
        """One p-norm over all the selected weights."""
        return norms.p_norm(tf.where(selected, self.p_norms(p), 0)[None], p)[0]

    def p_norms(self, p: float) -> tf.Tensor:
        return self.norms if p == 2 else self._measure(p)

    def _measure(self, p: float) -> tf.Tensor:
        return self.layout.join({x.block.index: norms.p_norm(x.values, p) for x in self.parts})

    def differs_from(self, other: Gradient) -> tf.Tensor:
        """Whether any weight's norm differs, by more than the order of summation could cause."""
        return tf.reduce_any(tf.abs(self.norms - other.norms) > 1e-10 * other.norms)

    def scaled(self, factors: tf.Tensor, selected: np.ndarray) -> Gradient:
        """Each selected weight's gradient times its factor; the norms follow without a pass."""

        def scale(part: Part) -> tf.Tensor:
            shared = factors.shape.rank == 0
            return norms.times(part.values, factors if shared else part.block.spread(factors))

        known = tf.where(selected, self.norms * factors, self.norms)
        return dataclasses.replace(self.map(scale, selected), known_norms=known)

    def map(
        self, change: Callable[[Part], tf.Tensor], selected: np.ndarray | None = None
    ) -> Gradient:
        """The gradient with `change(part)` as the values of the selected weights."""
        parts = []
        for part in self.parts:
            chosen = np.array(True) if selected is None else selected[part.block.span]
            values = change(part) if chosen.any() else part.values
            if chosen.any() and not chosen.all():
                values = tf.where(part.block.spread(selected), values, part.values)
            parts.append(dataclasses.replace(part, values=values))
        return dataclasses.replace(self, parts=parts, known_norms=None)
