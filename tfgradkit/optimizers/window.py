"""Gradient accumulation: each replica's weighted running mean of an update's pieces."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from tfgradkit.core import norms
from tfgradkit.core.cells import local
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.packing import Packed
from tfgradkit.optimizers.pieces import Piece, Pieces
from tfgradkit.optimizers.storage import Allocator


class Window:
    """While `weight` is 0 the other variables are stale: closing costs no pass over the means."""

    def __init__(
        self, layout: Layout, pieces: Pieces, lazy: Collection[Block], allocate: Allocator
    ) -> None:
        self._pieces = pieces
        self.calls = allocate("window_calls", tf.int64)
        self.weight = allocate("window_weight", tf.float64)
        self.spread = allocate("window_spread", tf.float64, [3])
        self.present = allocate("window_present", tf.bool, [len(layout)])
        self.means = {
            b: allocate(
                f"gradient_accumulator_{b.positions[0]}", pieces.held_dtype(b), b.held_shape
            )
            for b in layout.blocks
        }
        self.touched = {
            b: allocate(f"window_rows_{b.positions[0]}", tf.bool, b.held_shape[: 1 + b.stacked])
            for b in layout.blocks
            if b in lazy
        }

    def add(self, replica: int, piece: Piece, measure: bool) -> tf.Tensor:
        """Adds a piece, in one pass, and returns the number of calls since the last update."""
        weight = local(self.weight, replica)
        is_open, counts = weight != 0, piece.weight != 0
        share = tf.math.divide_no_nan(piece.weight, weight + piece.weight)
        true = self._pieces.unscale(piece)

        def include(variable: tf.Variable, mask: tf.Tensor | None) -> None:
            variable.assign((variable & is_open) | (False if mask is None else mask & counts))

        for block, values, touched in zip(self.means, true.values, true.touched):
            variable = local(self.means[block], replica)
            mean = tf.where(is_open, tf.cast(variable, block.compute_dtype), 0)
            new = 0.0 if values is None else tf.where(counts, values, 0)
            new *= self._pieces.held_scale(block)
            mean = norms.move_toward(mean, new, tf.cast(share, block.compute_dtype))
            variable.assign(tf.cast(mean, variable.dtype))
            if block in self.touched:
                include(local(self.touched[block], replica), touched)
        include(local(self.present, replica), true.present)
        if measure:
            local(self.spread, replica).assign_add(self._pieces.spread(piece))
        weight.assign_add(piece.weight)
        return tf.identity(local(self.calls, replica).assign_add(1))

    def content(self, replica: int) -> Piece:
        def read(variable: tf.Variable | None) -> tf.Tensor | None:
            return None if variable is None else local(variable, replica).value()

        means = [read(mean) for mean in self.means.values()]
        touched = [read(self.touched.get(block)) for block in self.means]
        packed = Packed(means, touched, read(self.present))
        return Piece(packed, read(self.weight), None, True, read(self.spread))

    def close(self, replica: int) -> None:
        for variable in (self.calls, self.weight, self.spread):
            local(variable, replica).assign(tf.zeros(variable.shape, variable.dtype))
