"""Slots in 8 bits. Keras's rule runs on a few rows at a time, unpacked into stand-ins."""

import itertools
import math
from collections.abc import Callable, Sequence

import keras
from keras import ops

from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge.precise import Precise
from tfgradkit.engine import packing
from tfgradkit.engine.gradient import Rows
from tfgradkit.engine.norms import Arithmetic

# The slots of the rules that train well so, and the dtype of their codes. Squares have no sign.
CODE_DTYPES = {"momentum": "int8", "velocity": "uint8", "velocity_hat": "uint8"}
RULES = ("SGD", "Adam", "AdamW", "Lion")

type Step = Callable[[list[Array], list[Array]], list[Array]]


def refusal(optimizer: keras.Optimizer) -> ValueError:
    return ValueError(
        f'`slot_dtype="int8"` is for the rules {", ".join(RULES)} as Keras has them; others train '
        f"wrongly so. Received: {type(optimizer).__name__}, which is another rule or overrides a "
        "part of one. Use one of those, or leave `slot_dtype` out."
    )


class PackedSlot:
    def __init__(self, codes: keras.Variable, scales: keras.Variable, attribute: str) -> None:
        """`attribute` names the rule's list that has `codes` in the slot's place."""
        self.codes, self.scales, self.attribute = codes, scales, attribute
        self.variables, self.axis = [codes, scales], packing.group_axis(codes.shape)

    def decode(self, stored: Sequence[Array]) -> Array:
        return packing.unpack(*stored, self.axis)  # type: ignore[call-arg]

    def encode(self, value: Array, offset: float | Array = 0.5) -> Sequence[Array]:
        return packing.pack(value, self.axis, self.codes.dtype == "uint8", offset)

    def read(self) -> Array:
        return self.decode(list(map(backend.read, self.variables)))


def update(
    weight: Precise,
    slots: Sequence[PackedSlot],
    move: Callable[..., object],
    grad: Array,
    rows: Rows | None,
    gates: tuple[Array | None, Array | None],
    arithmetic: Arithmetic,
    offset: Array,
) -> None:
    """Calls `move(grad, weight, *slots)` on stand-ins. `gates` are for all, and for each row."""
    holders: list[Precise | PackedSlot] = [weight, *slots]
    (gate, touched), on_cpu = gates, arithmetic.loops_on_cpu
    by_row = slots[0].axis > 0  # Otherwise rows share their scales.

    def moved(given: list[Array], stored: list[Array]) -> list[Array]:
        grad, mask = (*given, None)[:2]
        remaining = iter(stored)
        olds = [list(itertools.islice(remaining, len(x.variables))) for x in holders]
        cells: list[Variable] = [
            backend.Cell(x.decode(old), mask, weight.weight) for x, old in zip(holders, olds)
        ]
        move(grad, *cells)
        new = weight.encode(cells[0].tensor)
        new += [x for slot, cell in zip(slots, cells[1:]) for x in slot.encode(cell.tensor, offset)]
        return _where(mask, new, stored) if by_row and mask is not None else new

    def step(given: list[Array], stored: list[Array]) -> list[Array]:
        if gate is None:
            return moved(given, stored)
        if length and on_cpu:
            # XLA fuses nothing across a branch. Otherwise it copies whole weights for each chunk.
            return ops.cond(gate, lambda: moved(given, stored), lambda: stored)
        return _where(gate, moved(given, stored), stored)

    variables = [variable for holder in holders for variable in holder.variables]
    given = [grad] if touched is None else [grad, touched]
    stored = [backend.read(variable, rows) for variable in variables]
    chunk_size = arithmetic.chunk_size(weight.weight.device)
    length = None if rows else _chunk_length(weight.weight.shape, chunk_size, by_row)
    new = step(given, stored) if length is None else _in_chunks(step, given, stored, length, on_cpu)
    for variable, value in zip(variables, new):
        backend.assign(variable, value, rows)


def _where(condition: Array, new: list[Array], old: list[Array]) -> list[Array]:
    return [ops.where(condition, *pair) for pair in zip(new, old)]


def _chunk_length(shape: Sequence, chunk_size: float, by_row: bool) -> int | None:
    """In rows; if it can be, a number that leaves none over, as those are traced apart."""
    rows, unit = shape[0], 1 if by_row else packing.GROUP
    units = max(chunk_size / (unit * math.prod(shape[1:])), 1)
    if rows < 2 * units * unit:
        return None
    lengths = range(int(units) * unit, int(units) // 2 * unit, -unit)
    return next((length for length in lengths if rows % length == 0), lengths[0])


def _in_chunks(
    step: Step, given: list[Array], stored: list[Array], length: int, loops: bool
) -> list[Array]:
    """`step(given, stored)`, with only `length` rows in float32 at a time.

    Outside XLA it `loops` only on a CPU: a GPU has few chunks, and no list of 8-bit tensors.
    """
    rows = given[0].shape[0]
    count, rest = divmod(rows, length)
    lengths = [length if x.shape[0] == rows else length // packing.GROUP for x in stored]

    def on_chunk(index: Array | int, stored: list[Array]) -> list[Array]:
        own = [_rows(x, index * length, length) for x in given]
        return step(own, [_rows(x, index * n, n) for x, n in zip(stored, lengths)])

    def on_rest(stored: list[Array]) -> list[Array]:
        own = [x[count * length :] for x in given]
        return step(own, [x[count * n :] for x, n in zip(stored, lengths)])

    def written(stored: list[Array], index: Array, chunks: list[Array]) -> list[Array]:
        starts = [_corner(x, index * n) for x, n in zip(stored, lengths)]
        return list(map(ops.slice_update, stored, starts, chunks))

    if backend.updates_in_place():
        stored = ops.fori_loop(0, count, lambda i, x: written(x, i, on_chunk(i, x)), stored)
        return written(stored, count, on_rest(stored)) if rest else stored
    if loops:
        stacks = backend.in_turn(lambda index: on_chunk(index, stored), count, stored)
        pieces = [[ops.reshape(x, (-1, *like.shape[1:])) for x, like in zip(stacks, stored)]]
    else:
        pieces = [on_chunk(index, stored) for index in range(count)]
    pieces += [on_rest(stored)] if rest else []
    return [ops.concatenate(list(own)) for own in zip(*pieces)]


def _corner(array: Array, row: Array | int) -> list[Array | int]:
    return [row, *[0] * (len(array.shape) - 1)]


def _rows(array: Array, start: Array | int, count: int) -> Array:
    if isinstance(start, int):
        return array[start : start + count]
    return ops.slice(array, _corner(array, start), (count, *array.shape[1:]))
