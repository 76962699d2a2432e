"""16-bit weights and their master copies."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.core.weights import Weight
from tfgradkit.engine import packing
from tfgradkit.engine.gradient import Rows
from tfgradkit.engine.norms import Arithmetic
from tfgradkit.engine.plan import LARGEST_STACKED

_LARGEST_FLOAT16 = float(np.finfo("float16").max)


class Precise:
    """A weight, or its average, as the update sees it: if it has 16 bits, in float32."""

    def __init__(self, weight: Weight, variable: Variable, master: keras.Variable | None) -> None:
        """`master` is a float32 copy, or in int8 what rounding to 16 bits has left over."""
        self.weight, self.variable, self.master = weight, variable, master
        self.variables = [variable] if master is None else [variable, master]
        self.has_residual = master is not None and master.dtype == "int8"
        # The real variable that a rule can update, if there is one.
        self.target = None if self.has_residual else master if weight.is_16_bit else variable

    def read(self, rows: Rows | None = None) -> Array:
        return self.decode([backend.read(variable, rows) for variable in self.variables])

    def write(self, value: Array, rows: Rows | None = None) -> None:
        for variable, stored in zip(self.variables, self.encode(value)):
            backend.assign(variable, stored, rows)

    def decode(self, stored: Sequence[Array]) -> Array:
        """From the values of `variables`."""
        own, master = stored[0], stored[-1]
        if self.has_residual:
            return packing.with_residual(own, master)
        value = backend.exactly_as(own, "float32") if self.weight.is_16_bit else own
        if self.master is None:
            return value
        # A value that is not the master's rounding was assigned from outside, and wins.
        return ops.where(_is_rounding(own, master), master, value)

    def encode(self, value: Array) -> list[Array]:
        if not self.weight.is_16_bit:
            return [value]
        rounded = backend.exactly_as(self._in_range(value), self.weight.dtype)
        master = packing.residual(value, rounded) if self.has_residual else value
        return [rounded, master][: len(self.variables)]

    def _in_range(self, value: Array) -> Array:
        """A step that is finite in float32 must not round to an infinite weight."""
        if self.weight.dtype != "float16":
            return value
        return ops.clip(value, -_LARGEST_FLOAT16, _LARGEST_FLOAT16)

    def readable(self) -> Variable:
        """For clippers: real numbers in the dtype of computation, with the weight's `path`."""
        if self.weight.dtype == self.weight.compute_dtype:
            return self.variable
        return backend.Cell(backend.as_real(self.read()), None, self.weight)

    def open(self, arithmetic: Arithmetic) -> Variable:
        """Brings `target` up to date, and returns it. Call `close` after changing it."""

        def refresh() -> None:
            backend.assign(self.master, self.read())

        if self.master is None:
            return _keras.backing(self.target)
        if arithmetic.branches_on_gradients and self.weight.size > LARGEST_STACKED:
            is_current = ops.all(_is_rounding(*map(backend.read, self.variables)))
            backend.when(is_current, refresh, holds=False)
        else:
            refresh()
        return _keras.backing(self.target)

    def close(self) -> None:
        if self.master is not None:
            backend.assign(self.variable, self._in_range(backend.read(self.master)))


def _is_rounding(rounded: Array, master: Array) -> Array:
    return backend.same_bits(backend.exactly_as(master, rounded.dtype), rounded)
