"""Pieces of an update's gradient: how they are unscaled, held, and summed over replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit.core.gradient import Gradient
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.packing import Entry, Packed
from tfgradkit.core.sparse import VOID, Rows
from tfgradkit.optimizers.replicas import Replicas
from tfgradkit.optimizers.specs import Settings


class Piece(NamedTuple):
    """The gradient of a mean loss over `weight` examples."""

    gradient: Packed
    weight: tf.Tensor
    factor: tf.Tensor | None = None  # Turns the values into that gradient: it undoes loss scaling.
    held: bool = False  # Whether each block is in its `gradient_dtype`, times `gradient_scale`.
    spread: tf.Tensor | None = None  # Of the pieces that went into it: [count, Σw, Σw‖g‖²].


def map_values(entry: Entry, function: Callable[[tf.Tensor], tf.Tensor]) -> Entry:
    if isinstance(entry, Rows):
        return Rows(entry.ids, function(entry.values))
    return None if entry is None else function(entry)


class Pieces:
    def __init__(self, layout: Layout, settings: Sequence[Settings]) -> None:
        self._layout, self._settings = layout, settings

    def held_dtype(self, block: Block) -> tf.DType:
        return tf.as_dtype(self._settings[block.index].gradient_dtype or block.compute_dtype)

    def held_scale(self, block: Block) -> float:
        return self._settings[block.index].gradient_scale

    def unscale(self, piece: Piece) -> Packed:
        """The piece's true gradient, in the dtype of computation."""

        def true(block: Block, entry: Entry) -> Entry:
            def convert(values: tf.Tensor) -> tf.Tensor:
                values = tf.cast(values, block.compute_dtype)
                if piece.factor is not None:
                    values *= tf.cast(piece.factor, block.compute_dtype)
                return values / self.held_scale(block) if piece.held else values

            return map_values(entry, convert)

        values = [true(*pair) for pair in zip(self._layout.blocks, piece.gradient.values)]
        return piece.gradient._replace(values=values)

    def measure(
        self, piece: Piece, weights: Callable[[Block], tf.Tensor] | None = None
    ) -> Gradient:
        """The piece's true gradient, measured before it is unscaled, so that XLA needs no copy."""
        gradient = Gradient.unpack(self._layout, piece.gradient, weights)
        scales = np.array(
            [
                self.held_scale(b) if piece.held else 1
                for b in self._layout.blocks
                for _ in b.positions
            ],
            float,
        )
        if piece.factor is None and (scales == 1).all():
            return gradient
        return gradient.unscaled(
            tf.constant(1 / scales) * (1 if piece.factor is None else piece.factor)
        )

    def spread(self, piece: Piece) -> tf.Tensor:
        """What the noise scale needs to know of a single piece."""
        norm = self.measure(piece).norm
        return tf.where(piece.weight > 0, tf.stack([1, piece.weight, piece.weight * norm**2]), 0)

    def share(self, piece: Piece, total: tf.Tensor, measure: bool) -> Piece:
        """What this replica adds to the mean over pieces of weight `total`, ready to send."""
        counts = piece.weight != 0
        fraction = tf.math.divide_no_nan(piece.weight, total)
        true = self.unscale(piece)

        def held(block: Block, entry: Entry) -> Entry:
            factor = tf.cast(fraction * self.held_scale(block), block.compute_dtype)
            dtype = self.held_dtype(block)
            entry = map_values(entry, lambda x: tf.cast(tf.where(counts, x * factor, 0), dtype))
            if isinstance(entry, Rows):
                return Rows(tf.where(counts, entry.ids, VOID), entry.values)
            return entry

        def votes(mask: tf.Tensor | None) -> tf.Tensor | None:
            return None if mask is None else tf.cast(mask & counts, tf.float32)

        values = [held(*pair) for pair in zip(self._layout.blocks, true.values)]
        packed = Packed(values, [votes(mask) for mask in true.touched], votes(true.present))
        spread = self.spread(piece) if measure and piece.spread is None else piece.spread
        return Piece(packed, total, spread=spread if measure else None)


def all_reduce(
    replicas: Replicas, pieces: list[Piece], share: Callable[[Piece, tf.Tensor], Piece]
) -> list[Piece]:
    """Each replica's copy of the weighted mean of `pieces`."""
    if replicas.count == 1:
        return pieces
    # The total comes first, so that what is sent is a part of the mean and fits in 16 bits.
    totals = replicas.sum([[piece.weight] for piece in pieces])
    shares = replicas.each(lambda replica: share(pieces[replica], totals[replica][0]))
    flat = [[*s.gradient.values, *s.gradient.touched, s.gradient.present, s.spread] for s in shares]
    dense = [i for i, entry in enumerate(flat[0]) if isinstance(entry, tf.Tensor)]
    sums = replicas.sum([[entries[i] for i in dense] for entries in flat])
    joined = {
        i: Rows(*(replicas.concat(column) for column in zip(*(entries[i] for entries in flat))))
        for i, entry in enumerate(flat[0])
        if isinstance(entry, Rows)
    }

    def mean(replica: int) -> Piece:
        found: dict[int, Any] = {**dict(zip(dense, sums[replica])), **joined}
        *per_block, present, spread = (found.get(i) for i in range(len(flat[0])))
        blocks = len(per_block) // 2
        touched = [None if votes is None else votes > 0 for votes in per_block[blocks:]]
        packed = Packed(per_block[:blocks], touched, tf.greater(present, 0))
        return Piece(packed, shares[replica].weight, held=True, spread=spread)

    return replicas.each(mean)
