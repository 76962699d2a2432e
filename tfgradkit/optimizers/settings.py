"""The settings that a traced step holds, and the rate that an optimizer was made with."""

import functools
import inspect
import json
import numbers
import operator
from collections.abc import Mapping

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit.backends import backend
from tfgradkit.core import checks
from tfgradkit.core.config import parameters_of

Values = list[object]

_LABELS = ("name", "module", "registered_name", "shared_object_id")


def of(*owners: object) -> Values:
    """The attributes that are named as a constructor's arguments."""
    found: Values = []
    for owner in owners:
        kind: type = type(owner)
        found += map(getattr(owner, "__dict__", {}).get, _arguments(kind))
    return found


@functools.cache
def _arguments(kind: type) -> list[str]:
    constructors = filter(inspect.isfunction, (vars(x).get("__init__") for x in kind.__mro__))
    names = {name for each in constructors for name in parameters_of(each)}
    return sorted(names.difference(_LABELS))


def same(old: Values, new: Values) -> bool:
    def equal(first: object, second: object) -> bool:
        both_numbers = isinstance(first, numbers.Number) and isinstance(second, numbers.Number)
        return first is second or (both_numbers and first == second)

    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(equal, old, new)))


def describe_rate(source: object) -> str:
    """A number, a variable, a schedule or a function, as text that is the same in every run."""
    return json.dumps(_plain(source), sort_keys=True)


def _plain(value: object) -> object:
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        try:
            config = value.get_config()
        except Exception:  # Many have none, or one that was never run.
            config = vars(value)
        return {"class_name": type(value).__name__, "config": _plain(config)}
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items() if key not in _LABELS}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if checks.is_array(value):
        value = backend.known_value(_keras.backing(value))
    if isinstance(value, numbers.Real | np.ndarray):
        return [f"{x:.7g}" for x in np.ravel(np.asarray(value, np.float32))]
    return value if value is None or isinstance(value, str) else type(value).__name__
