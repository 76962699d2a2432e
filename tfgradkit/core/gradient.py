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
    known_ceilings: tf.Tensor | None = None
    changed: tf.Tensor | bool = False  # Whether a clipper has changed it.

    @classmethod
    def unpack(
        cls, layout: Layout, packed: Packed, weights: Callable[[Block], tf.Tensor] | None = None
    ) -> Gradient:
        """Casts to the dtype of computation, sums repeated rows, and measures."""
        parts = []
        for block, entry, touched in zip(layout.blocks, packed.values, packed.touched):
            if isinstance(entry, Rows):
                rows, values = Rows(entry.ids, tf.cast(entry.values, block.compute_dtype)).summed()
                parts.append(Part(block, values[None], rows, rows.real[None]))
            elif entry is not None:
                values = block.from_held(tf.cast(entry, block.compute_dtype))
                touched = None if touched is None else block.from_held(touched)
                parts.append(Part(block, values, None, touched))
        gradient = cls(layout, parts, packed.present, weights)
        if not parts:
            return gradient
        # Parts are in block order, so the weights that they cover are too.
        covered = np.concatenate([np.arange(len(layout))[part.block.span] for part in parts])
        whole = len(covered) == len(layout)
        squares = norms.squared_norms(
            [x.values for x in parts],
            packed.present if whole else tf.gather(packed.present, covered),
        )
        squares = squares if whole else tf.scatter_nd(covered[:, None], squares, [len(layout)])
        return dataclasses.replace(gradient, known_norms=tf.sqrt(squares))

    @functools.cached_property
    def norms(self) -> tf.Tensor:
        """Each weight's 2-norm, in float64. Not finite if any of its entries is not."""
        return self._measure(2) if self.known_norms is None else self.known_norms

    @property
    def ceilings(self) -> tf.Tensor:
        """`norms`, or bounds on them if a clipper knows some, which spares the guard a pass."""
        return self.norms if self.known_ceilings is None else self.known_ceilings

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

    def unscaled(self, factors: tf.Tensor) -> Gradient:
        """Each weight's gradient times its factor, which is no clipping."""
        parts = [
            dataclasses.replace(
                x, values=x.values * tf.cast(x.block.spread(factors), x.values.dtype)
            )
            for x in self.parts
        ]
        return dataclasses.replace(self, parts=parts, known_norms=self.norms * factors)

    def scaled(self, factors: tf.Tensor, selected: np.ndarray) -> Gradient:
        """Each selected weight's gradient times its factor; the norms follow without a pass."""

        def scale(part: Part) -> tf.Tensor:
            shared = factors.shape.rank == 0
            return norms.times(part.values, factors if shared else part.block.spread(factors))

        known = tf.where(selected, self.norms * factors, self.norms)
        changed = self.changed | tf.reduce_any(known != self.norms)
        parts = self._mapped(scale, selected)
        return dataclasses.replace(
            self, parts=parts, known_norms=known, known_ceilings=None, changed=changed
        )

    def map(self, change: Callable[[Part], tf.Tensor], selected: np.ndarray) -> Gradient:
        """The gradient with `change(part)` as the values of the selected weights."""
        parts = self._mapped(change, selected)
        # XLA drops this pass unless an observer reads its result.
        differences = [tf.reduce_any(a.values != b.values) for a, b in zip(parts, self.parts)]
        changed = tf.reduce_any([self.changed, *differences])
        return dataclasses.replace(
            self, parts=parts, known_norms=None, known_ceilings=None, changed=changed
        )

    def _mapped(self, change: Callable[[Part], tf.Tensor], selected: np.ndarray) -> list[Part]:
        parts = []
        for part in self.parts:
            chosen = selected[part.block.span]
            values = change(part) if chosen.any() else part.values
            if chosen.any() and not chosen.all():
                values = tf.where(part.block.spread(selected), values, part.values)
            parts.append(dataclasses.replace(part, values=values))
        return parts
