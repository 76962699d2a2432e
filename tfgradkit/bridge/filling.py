"""Giving a variable a value from the host."""

import numpy as np
from keras import ops

from tfgradkit._types import Variable
from tfgradkit.backends import backend


def fill(variable: Variable, value: object) -> None:
    """One number fills it on its device, so that the host holds no array of its size."""
    array, (shape, dtype, _) = np.asarray(value), backend.form_of(variable)
    if not array.ndim:
        array = ops.broadcast_to(backend.exactly_as(array.astype(dtype), dtype), shape)
    backend.assign(variable, array)
