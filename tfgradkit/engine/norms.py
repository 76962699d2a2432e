"""Norms that neither overflow nor vanish, and the few operations that a back end may speed up."""

import contextlib
import math
from collections.abc import Callable

from keras import ops

from tfgradkit._types import Array

type Axes = tuple[int, ...] | None


class Arithmetic:
    """Operations on whole gradients. A subclass may replace any by a faster one."""

    wide = "float32"  # The dtype of norms, counts and other numbers per weight.
    # Whether a conditional costs nothing, when it gives a few numbers and when it gives gradients.
    branches_on_numbers = branches_on_gradients = False
    loops_on_cpu = False  # Whether a CPU runs the loop over a weight's chunks.

    def on(self, device: str | None) -> contextlib.AbstractContextManager[object]:
        """A context whose operations run on `device`."""
        return contextlib.nullcontext()

    def cond[T](self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return ops.cond(condition, if_true, if_false)

    def chunk_size(self, device: str | None) -> float:
        """How many values of a weight with 8-bit slots are in float32 at a time."""
        return 2**22

    def gated(self, values: Array, factor: Array) -> Array:
        """`values` times `factor`, where a factor of 0 gives 0 even from a NaN."""
        return ops.where(factor == 0, 0, values * factor)

    def half_squares(self, values: Array, axes: Axes) -> Array:
        """Half the plain sum of squares, as `l2_loss` gives it. It can overflow or vanish."""
        return ops.sum(values * values, axes) / 2

    def narrow_half_squares(self, values: Array) -> Array:
        """Of all of a 16-bit tensor, in float32."""
        return self.half_squares(ops.cast(values, "float32"), None)

    def gap(self, first: Array, second: Array, factor: Array, axes: Axes) -> tuple[Array, Array]:
        """Their difference, `gated` by `factor`, and its `half_squares`."""
        difference = self.gated(first - second, factor)
        return difference, self.half_squares(difference, axes)

    def norm(self, values: Array, axes: Axes) -> Array:
        """The 2-norm, as `wide`, whatever the size of the entries."""
        largest = ops.cast(_largest(ops.abs(values), axes), self.wide)
        unit = unit_for(largest) * 2.0**20  # Room for the number of entries.
        halves = self.half_squares(values * ops.cast(1 / unit, values.dtype), axes)
        return ops.sqrt(2 * ops.cast(halves, self.wide)) * ops.squeeze(unit, axes)


def unit_for(norm: Array) -> Array:
    """A power of two, in which float32 can square this norm and entries 10³⁷ times smaller."""
    return 2.0 ** ops.maximum(ops.ceil(ops.log(norm) * (1 / math.log(2))) - 60.0, -90.0)


def p_norm(values: Array, p: float, axes: Axes, dtype: str) -> Array:
    """The p-norm as `dtype`, from entries relative to the largest, so that no power overflows."""
    sizes = ops.abs(values)
    largest = _largest(sizes, axes)
    norm = ops.cast(ops.squeeze(largest, axes), dtype)
    if p == math.inf:
        return norm
    powers = ops.sum((sizes / ops.where(largest > 0, largest, 1)) ** p, axes)
    return norm * ops.cast(powers, dtype) ** (1 / p)


def shrinkage(norm: Array, limit: Array) -> Array:
    """min(1, limit / norm), and 1 where both are 0."""
    return ops.where(norm > limit, limit / norm, 1)


def _largest(sizes: Array, axes: Axes) -> Array:
    return ops.max(sizes, axes, keepdims=True, initial=0.0)
