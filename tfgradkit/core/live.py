"""Settings that move while a step stays traced: variables and schedules."""

import dataclasses
from collections.abc import Mapping

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from tfgradkit._types import Array
from tfgradkit.core import checks

type Setting = float | Array | LearningRateSchedule

LARGEST = float(np.finfo("float32").max)


def is_live(setting: object) -> bool:
    return not isinstance(setting, float | None) and (
        isinstance(setting, LearningRateSchedule) or checks.is_array(setting)
    )


def checked(name: str, setting: Setting, *, infinite: bool = False, **bounds: float) -> Setting:
    """A number must be within the bounds now. The others are checked at each step."""
    if is_live(setting):
        return setting
    try:
        return checks.number(name, setting, infinite=infinite, **bounds)
    except ValueError as error:
        raise ValueError(f"{error}. A variable or a schedule will do too.") from None


def limit(name: str, setting: Setting) -> Setting:
    """A clip limit, of which infinity means none."""
    return checked(name, setting, above=0, infinite=True)


def at(setting: Setting, step: Array | None) -> float | Array:
    """Its value after `step` updates."""
    if not isinstance(setting, LearningRateSchedule):
        return setting
    if step is None:
        raise ValueError(
            "A schedule needs an optimizer's step count, and this clipper was called alone. Pass "
            "it as `clip=` to a `gk.optimizers` optimizer, or give it a variable."
        )
    return setting(step)


@dataclasses.dataclass(frozen=True, eq=False)
class Bounded:
    """A variable or a schedule, and the range in which it makes sense."""

    source: Setting
    least: float
    most: float

    def read(self, step: Array) -> tuple[Array, Array]:
        """Whether it is in range, and a value that is: the rule of a skipped update may yet run."""
        value = ops.convert_to_tensor(at(self.source, step))
        value = value if value.dtype == "float64" else ops.cast(value, "float32")
        fits = (value >= self.least) & (value <= self.most)
        return fits, ops.where(fits, value, ops.zeros_like(value))


def saved(setting: object, *, stays_variable: bool = False) -> object:
    """For a config. A variable becomes its present value, unless it `stays_variable`."""
    if isinstance(setting, LearningRateSchedule):
        return {"scheduled_by": keras.saving.serialize_keras_object(setting)}
    if not checks.is_array(setting):
        return setting
    value = ops.convert_to_numpy(setting).tolist()
    return {"variable_at": value} if stays_variable else value


def restored(entry: object) -> object:
    """The reverse of `saved`."""
    if isinstance(entry, Mapping) and list(entry) == ["scheduled_by"]:
        return keras.saving.deserialize_keras_object(entry["scheduled_by"])
    if isinstance(entry, Mapping) and list(entry) == ["variable_at"]:
        return keras.Variable(entry["variable_at"], dtype="float32", trainable=False)
    return entry
