"""16-bit weights and their float32 master copies."""

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.core.weights import Weight
from tfgradkit.engine.gradient import Rows

_LARGEST_FLOAT16 = float(np.finfo("float16").max)


class Precise:
    """A weight, or its average, as the update sees it: if it has 16 bits, in float32."""

    def __init__(self, weight: Weight, variable: Variable, master: keras.Variable | None) -> None:
        self.weight, self.variable, self.master = weight, variable, master
        # The real variable that a rule can update, if there is one.
        self.target = master if weight.is_16_bit else variable

    def read(self, rows: Rows | None = None) -> Array:
        stored = backend.read(self.variable, rows)
        value = backend.exactly_as(stored, "float32") if self.weight.is_16_bit else stored
        if self.master is None:
            return value
        # A value that is not the master's rounding was assigned from outside, and wins.
        master = backend.read(self.master, rows)
        is_its_rounding = backend.same_bits(backend.exactly_as(master, stored.dtype), stored)
        return ops.where(is_its_rounding, master, value)

    def write(self, value: Array, rows: Rows | None = None) -> None:
        if self.master is not None:
            backend.assign(self.master, value, rows)
        backend.assign(self.variable, self._in_range(value), rows)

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

    def open(self) -> Variable:
        """Brings `target` up to date, and returns it. Call `close` after changing it."""
        if self.master is not None:
            backend.assign(self.master, self.read())
        return _keras.backing(self.target)

    def close(self) -> None:
        if self.master is not None:
            backend.assign(self.variable, self._in_range(backend.read(self.master)))
