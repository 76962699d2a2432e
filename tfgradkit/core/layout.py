"""How weights are grouped into blocks, so that many small tensors cost a few large operations."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.weights import Weight, path_of

# Above this, copying a tensor into a stack costs more than the operations that it saves.
LARGEST_STACKED = 16_384


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Weights of one shape and dtype, handled as one `[count, *shape]` tensor."""

    index: int
    positions: tuple[int, ...]
    span: slice  # Its part of a vector that has an entry per weight.
    shape: tuple[int, ...]
    dtype: tf.DType
    compute_dtype: tf.DType

    @property
    def count(self) -> int:
        return len(self.positions)

    @property
    def stacked(self) -> bool:
        return self.count > 1

    @property
    def held_shape(self) -> tuple[int, ...]:
        """The shape of a variable that holds a value per element: a lone weight's is its own."""
        return (self.count, *self.shape) if self.stacked else self.shape

    def hold(self, tensors: Sequence[Any]) -> tf.Tensor:
        """A tensor for each weight, as one of `held_shape`."""
        return tf.stack(tensors) if self.stacked else tensors[0]

    def to_held(self, values: Any) -> Any:
        return values if self.stacked else tf.squeeze(values, 0)

    def from_held(self, values: Any) -> Any:
        return values if self.stacked else tf.expand_dims(values, 0)

    def each(self, vector: Any) -> tf.Tensor:
        """As `spread`, for a tensor of `held_shape`."""
        return self.spread(vector) if self.stacked else vector[self.span.start]

    def spread(self, vector: Any) -> tf.Tensor:
        """This block's entries of a per-weight vector, shaped to broadcast over its elements."""
        return tf.reshape(vector[self.span], (self.count,) + (1,) * len(self.shape))


class Layout:
    """Blocks of `weights`, and the order of every per-weight vector: block by block.

    Weights share a block only if their `groups` entries are equal; without `groups`, none do.
    Positions in `skip` are in no block.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        groups: Sequence[Hashable] | None = None,
        skip: Sequence[int] = (),
    ) -> None:
        self.weights = list(weights)
        members: dict[Hashable, list[int]] = {}
        for position in sorted(set(range(len(weights))) - set(skip)):
            weight = weights[position]
            key: Hashable = position
            if groups is not None and weight.size <= LARGEST_STACKED:
                key = (weight.shape, weight.dtype, groups[position])
            members.setdefault(key, []).append(position)
        self.blocks: list[Block] = []
        self.order: list[int] = []
        for index, positions in enumerate(members.values()):
            first = weights[positions[0]]
            span = slice(len(self.order), len(self.order) + len(positions))
            self.blocks.append(
                Block(index, tuple(positions), span, first.shape, first.dtype, first.compute_dtype)
            )
            self.order += positions
        self._positions = {
            _keras.variable_key(weight.variable): position
            for position, weight in enumerate(weights)
            if weight.variable is not None
        }

    def __len__(self) -> int:
        return len(self.order)

    def position(self, variable: Any) -> int:
        key = _keras.variable_key(variable)
        if key not in self._positions:
            raise ValueError(
                f"Unknown variable: {path_of(variable)!r}. Expected one of the "
                f"{len(self.weights)} given at first. For another set of weights, make a new "
                "optimizer (`compile` again after unfreezing), or `build` it with all of them."
            )
        return self._positions[key]

    def join(self, vectors: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """One float64 per-weight vector from vectors by block index, with 0 for other blocks."""
        pieces = [
            vectors[block.index] if block.index in vectors else np.zeros(block.count)
            for block in self.blocks
        ]
        return tf.concat(pieces, 0) if pieces else tf.zeros([0], tf.float64)

    def by_block(self, by_position: Any) -> np.ndarray:
        return np.asarray(by_position)[..., self.order]

    def by_position(self, by_block: Any) -> np.ndarray:
        by_block = np.asarray(by_block)
        result = np.zeros((*by_block.shape[:-1], len(self.weights)), by_block.dtype)
        result[..., self.order] = by_block
        return result
