"""Loading float32 state into its 8-bit form, and the reverse."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.backends import backend
from tfgradkit.bridge.precise import Precise
from tfgradkit.engine import packing
from tfgradkit.optimizers.stages import Stages

type Arrays = dict[str, Array]


def converted(saved: Mapping[str, Array], stages: Stages) -> Arrays:
    """The arrays in the form that the optimizer holds. What does not fit is left as it is."""
    arrays = dict(saved)
    for position, weight in stages.weights.items():
        for name in stages.slots[position]:
            _convert_slot(arrays, stages, position, name)
        _convert_master(arrays, weight, position)
    return arrays


def _convert_slot(arrays: Arrays, stages: Stages, position: int, name: str) -> None:
    keys = f"{position}.slot_{name}", f"{position}.scales_{name}"
    slot, shape = stages.packed.get(position, {}).get(name), stages.plan.weights[position].shape
    if keys[0] not in arrays or tuple(arrays[keys[0]].shape) != shape:
        return
    if slot and keys[1] not in arrays:
        arrays.update(
            zip(keys, map(backend.to_numpy, slot.encode(_tensor(arrays[keys[0]], "float32"))))
        )
    elif not slot and keys[1] in arrays:
        codes, scales = (_tensor(arrays.pop(key)) for key in keys)
        arrays[keys[0]] = backend.to_numpy(
            packing.unpack(codes, scales, packing.group_axis(codes.shape))
        )


def _convert_master(arrays: Arrays, weight: Precise, position: int) -> None:
    master, residual = f"{position}.master", f"{position}.residual"
    if weight.has_residual and master in arrays:
        arrays[residual] = backend.to_numpy(weight.encode(_tensor(arrays.pop(master)))[1])
    elif weight.master is not None and not weight.has_residual and residual in arrays:
        rounded = arrays.get(f"{position}.weight", backend.peek(weight.variable))
        rounded = _tensor(rounded, weight.weight.dtype)
        value = packing.with_residual(rounded, _tensor(arrays.pop(residual)))
        arrays[master] = backend.to_numpy(value)


def _tensor(array: Array, dtype: str | None = None) -> Array:
    tensor = ops.convert_to_tensor(np.asarray(array))
    return ops.cast(tensor, dtype) if dtype else tensor


def is_codes(value: np.ndarray) -> bool:
    return np.asarray(value).dtype in (np.int8, np.uint8)


def check_forms(values: Sequence[np.ndarray], variables: Sequence[keras.Variable]) -> None:
    """Codes have the shape of the numbers that they stand for, and a cast would ruin either."""
    for value, variable in zip(values, variables):
        if is_codes(value) != (variable.dtype in ("int8", "uint8")):
            raise ValueError(
                f"Expected {variable.dtype} values for {variable.name!r}. Received: "
                f"{np.asarray(value).dtype}. To switch between float32 and 8 bits, use "
                "`save_weights` and `load_weights`."
            )
