"""From the list of gradients that users pass to a tensor per block. This part runs outside XLA."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.sparse import Rows
from tfgradkit.core.weights import Weight

Entry: TypeAlias = tf.Tensor | Rows | None


class Packed(NamedTuple):
    """A gradient by block. Dense values have the block's `held_shape`."""

    values: list[Entry]
    touched: list[tf.Tensor | None]  # For lazy blocks held densely: which rows it has.
    present: tf.Tensor  # Per weight: whether it has a gradient.


def by_position(
    layout: Layout, grads: Sequence[Any], variables: Sequence[Any] | None
) -> list[Entry]:
    """An entry per weight of `layout`, checked; a variable given twice gets the sum."""
    expected = len(layout.weights if variables is None else variables)
    if len(grads) != expected:
        raise ValueError(
            f"Expected one gradient per variable. Received {len(grads)} gradients for {expected} "
            "variables. Pass `None` for a variable that has no gradient."
        )
    positions = range(expected) if variables is None else map(layout.position, variables)
    entries: list[Entry] = [None] * len(layout.weights)
    for position, grad in zip(positions, grads):
        if grad is not None:
            weight, earlier = layout.weights[position], entries[position]
            entries[position] = _checked(grad, weight)
            if earlier is not None:
                entries[position] = _dense(earlier, weight) + _dense(entries[position], weight)
    return entries


def sparse_blocks(layout: Layout, *pieces: Sequence[Entry]) -> list[Block]:
    """The lone blocks for which no piece has a dense gradient."""
    return [
        block
        for block in layout.blocks
        if not block.stacked
        and {type(piece[block.positions[0]]) for piece in pieces} - {type(None)} == {Rows}
    ]


def pack(
    layout: Layout,
    entries: Sequence[Entry],
    *,
    as_rows: Collection[Block] = (),
    lazy: Collection[Block] = (),
    like: Sequence[Sequence[Entry]] = (),
) -> Packed:
    """Stacks `entries`. A block is `None` unless it has a gradient here or in one of `like`."""
    values: list[Entry] = []
    touched: list[tf.Tensor | None] = []
    for block in layout.blocks:
        own = [entries[position] for position in block.positions]
        known: list[Any] = [
            e[p] for e in (entries, *like) for p in block.positions if e[p] is not None
        ]
        if not known:
            values.append(None)
        elif block in as_rows:
            values.append(own[0] or Rows(known[0].ids[:0], known[0].values[:0]))
        else:
            values.append(_stack(block, own, layout.weights[block.positions[0]]))
        by_mask = known and block in lazy and block not in as_rows
        touched.append(block.hold([_touched(e, block) for e in own]) if by_mask else None)
    present = layout.by_block([entry is not None for entry in entries])
    return Packed(values, touched, tf.constant(present, tf.bool))


def _checked(grad: Any, weight: Weight) -> Entry:
    if isinstance(grad, tf.IndexedSlices):
        rows = Rows.of(grad)
        given, expected = rows.values.shape[1:], weight.shape[1:]
        if weight.shape and given.is_compatible_with(expected):
            return Rows(rows.ids, _with_shape(rows.values, (None, *expected)))
        received = f"rows of shape {given}"
    else:
        if isinstance(grad, tf.SparseTensor):
            grad = tf.sparse.to_dense(tf.sparse.reorder(grad))
        if not isinstance(grad, tf.Tensor):
            grad = tf.convert_to_tensor(grad, dtype_hint=weight.compute_dtype)
        if grad.shape.is_compatible_with(weight.shape):
            return _with_shape(grad, weight.shape)
        received = f"shape {grad.shape}"
    raise ValueError(
        f"The gradient of {weight.label!r} must have its shape, {weight.shape}. Received: "
        f"{received}. Check that gradients and variables are in the same order."
    )


def _with_shape(tensor: tf.Tensor, shape: tuple[int | None, ...]) -> tf.Tensor:
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(shape)
    return tensor


def _dense(entry: Entry, weight: Weight) -> tf.Tensor:
    if entry is None:
        return tf.zeros(weight.shape, weight.compute_dtype)
    if isinstance(entry, Rows):
        return entry.dense(weight.shape[0], weight.compute_dtype)
    return tf.cast(entry, weight.compute_dtype)


def _stack(block: Block, entries: list[Entry], weight: Weight) -> tf.Tensor:
    # Where the dtypes agree, the cast is left to XLA, which fuses it.
    dtypes = {entry.dtype if isinstance(entry, tf.Tensor) else None for entry in entries}
    if None in dtypes or len(dtypes) > 1:
        entries = [_dense(entry, weight) for entry in entries]
    return block.hold(entries)


def _touched(entry: Entry, block: Block) -> tf.Tensor:
    if isinstance(entry, Rows):
        return entry.touched(block.shape[0])
    return tf.constant(np.full(block.shape[0], entry is not None))
