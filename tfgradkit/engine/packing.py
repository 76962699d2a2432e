"""State in 8 bits, by FlashOptim's method (arXiv 2602.23349)."""

import math
from collections.abc import Sequence

from keras import ops

from tfgradkit._types import Array
from tfgradkit.core.weights import Weight

GROUP = 32  # Neighbours that share a scale.
_FEWEST_VALUES = 4096
_SHORTEST_AXIS = 8
_LEAST_SCALE = 2.0**-100  # A dead unit's slots decay to 0.
_STRIDE, _PERIOD = 987, 1597  # The golden ratio, in whole numbers.


def is_packable(weight: Weight) -> bool:
    """Small tensors save little, and hold the gains and biases that need most precision."""
    is_single = weight.compute_dtype == "float32" and not weight.is_complex
    return weight.is_trained and is_single and _FEWEST_VALUES <= weight.size < math.inf


# Slots


def group_axis(shape: Sequence[int]) -> int:
    """The last that is long enough, so that a table's rare row shares no scale with another."""
    long = [axis for axis, length in enumerate(shape) if length >= _SHORTEST_AXIS]
    return long[-1] if long else shape.index(max(shape))


def scales_shape(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], -(-shape[axis] // GROUP), *shape[axis + 1 :])


def offset_at(step: Array) -> Array:
    """What `pack` adds before it rounds down. Successive steps spread evenly between 0 and 1.

    Rounding to the nearest loses every slow change: a dead unit's momentum would never decay.
    """
    turn = ops.cast(step % _PERIOD, "float32") * _STRIDE
    return (turn % _PERIOD + 0.5) / _PERIOD


def pack(
    values: Array, axis: int, of_squares: bool, offset: float | Array = 0.5
) -> tuple[Array, Array]:
    """A code for each value, and each group's scale. An offset of 0.5 rounds to the nearest."""
    grouped = _grouped(values, axis)
    sizes = ops.sqrt(grouped) if of_squares else ops.abs(grouped)
    scales = ops.maximum(ops.max(sizes, 2, keepdims=True), _LEAST_SCALE)
    if of_squares:  # One that became 0 would have Adam divide by ε alone.
        codes = ops.maximum(sizes * (255 / scales) + offset, ops.sign(sizes))
    else:  # 127 · 2x / (1 + |x|), which is finest near 0.
        codes = ops.sign(grouped) * (254 * sizes / (scales + sizes) + offset)
    codes = ops.cast(_ungrouped(codes, values.shape, axis), "uint8" if of_squares else "int8")
    return codes, ops.reshape(scales, (-1, *scales_shape(values.shape, axis)[1:]))


def unpack(codes: Array, scales: Array, axis: int) -> Array:
    grouped = _grouped(ops.cast(codes, "float32"), axis)
    scales = ops.reshape(scales, (-1, grouped.shape[1], 1, grouped.shape[3]))
    if codes.dtype == "uint8":
        values = ops.square(grouped * (scales / 255))
    else:
        values = grouped / (254 - ops.abs(grouped)) * scales
    return _ungrouped(values, codes.shape, axis)


def _grouped(values: Array, axis: int) -> Array:
    """As `[before, group, member, after]`, with zeros to fill the last group."""
    length, after = values.shape[axis], math.prod(values.shape[axis + 1 :])
    if missing := -length % GROUP:
        values = ops.pad(ops.reshape(values, (-1, length, after)), [(0, 0), (0, missing), (0, 0)])
    return ops.reshape(values, (-1, (length + missing) // GROUP, GROUP, after))


def _ungrouped(grouped: Array, shape: Sequence[int], axis: int) -> Array:
    _, groups, _, after = grouped.shape
    if shape[axis] % GROUP:
        grouped = ops.reshape(grouped, (-1, groups * GROUP, after))[:, : shape[axis]]
    return ops.reshape(grouped, (-1, *shape[1:]))


# Master copies


def residual(value: Array, rounded: Array) -> Array:
    """How far the size of `value` is from `rounded` towards the next 16-bit number, in 256ths."""
    bits = _size_bits(rounded)
    error = ops.abs(value) - _as_float32(bits, rounded)
    gap = _gap(bits, error < 0, rounded)
    return ops.cast(
        ops.clip(ops.round(ops.where(gap > 0, error / gap, 0) * 256), -127, 127), "int8"
    )


def with_residual(rounded: Array, residuals: Array) -> Array:
    """It rounds to `rounded` whatever the residual, so a weight assigned from outside wins."""
    bits, share = _size_bits(rounded), ops.cast(residuals, "float32") / 256
    size = _as_float32(bits, rounded) + share * _gap(bits, share < 0, rounded)
    return ops.where(ops.view(rounded, "int16") < 0, -size, size)


def _size_bits(rounded: Array) -> Array:
    """XLA may drop a cast to 16 bits and back, unless the bits are worked on."""
    return ops.bitwise_and(ops.view(rounded, "int16"), ops.convert_to_tensor(0x7FFF, "int16"))


def _as_float32(bits: Array, like: Array) -> Array:
    return ops.cast(ops.view(bits, like.dtype.name), "float32")


def _gap(bits: Array, downward: Array, like: Array) -> Array:
    """To the neighbour on that side, or 0 if it has none."""
    neighbour = bits + 1 - 2 * ops.cast(downward, "int16")
    gap = ops.abs(_as_float32(neighbour, like) - _as_float32(bits, like))
    return ops.where(gap < math.inf, gap, 0)
