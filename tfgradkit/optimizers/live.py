"""Variables and schedules as the settings of Keras's rules, which expect numbers."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, optimizers

from tfgradkit import _keras
from tfgradkit._types import Array
from tfgradkit.core import live
from tfgradkit.core.config import parameters_of
from tfgradkit.core.live import Bounded

_BELOW_1 = float(np.nextafter(np.float32(1), 0))  # Bias correction divides by 1 − βᵗ.
_RANGES = {
    **dict.fromkeys(["momentum", "rho", "ema_momentum"], (0.0, 1.0)),
    **dict.fromkeys(["beta_1", "beta_2", "adam_beta_1", "adam_beta_2"], (0.0, _BELOW_1)),
    **dict.fromkeys(["weight_decay", "adam_weight_decay"], (0.0, live.LARGEST)),
    # As in Keras, a limit of 0 or less means none.
    **dict.fromkeys(["clipnorm", "global_clipnorm", "clipvalue"], (-math.inf, math.inf)),
}
# Keras's constructors test these in Python.
_TESTED = {
    optimizers.Optimizer: ["ema_momentum"],
    optimizers.SGD: ["momentum"],
    optimizers.RMSprop: ["momentum", "rho"],
    optimizers.Adadelta: ["rho"],
    optimizers.Lion: ["beta_1"],
}


@functools.cache
def names(kind: type) -> list[str]:
    """The arguments of Keras's own classes that may be live. A user's are left to the user."""
    own = (x for x in kind.__mro__ if x.__module__.startswith("keras.") and "__init__" in vars(x))
    return sorted({name for x in own for name in parameters_of(x.__init__)} & _RANGES.keys())  # type: ignore[misc]


class Disguised(float):
    """A live setting, as a number that Keras's constructor accepts."""

    setting: live.Setting


def disguised(
    optimizer: keras.Optimizer, constructor: Any, args: Sequence[object], kwargs: Mapping[str, Any]
) -> tuple[list[object], dict[str, object]]:
    """The arguments for `constructor`. The optimizer takes the disguise off on assignment."""
    tested = {x for kind, own in _TESTED.items() if isinstance(optimizer, kind) for x in own}

    def one(name: str | None, value: object) -> object:
        if name not in tested or not live.is_live(value):
            return value
        number = Disguised(0.5)
        number.setting = value
        return number

    positional = iter(parameters_of(constructor) if any(map(live.is_live, args[1:])) else ())
    return [one(next(positional, None), x) for x in args], {k: one(k, x) for k, x in kwargs.items()}


class _Value(keras.Variable):
    """What a rule sees of a live setting during one update."""

    shape, ndim, path = (), 0, "setting"
    value = dtype = None  # In place of Keras's properties.

    def __init__(self, value: Array, source: live.Setting) -> None:
        self.value, self.dtype, self._source = value, value.dtype.name, source

    def __repr__(self) -> str:
        return f"<the present value of {self._source!r}>"

    def __call__(self, step: Array) -> Array:
        return live.at(self._source, step)  # A subclass may expect the schedule that it was given.


class _Momentum(_Value):
    """SGD and RMSprop ask in Python whether there is any, and a live one may be 0 only for now."""

    def __ne__(self, other: object) -> bool:
        return True

    __gt__ = __ne__


def _of_rule(optimizer: keras.Optimizer) -> dict[str, Bounded]:
    kind: type = type(optimizer)
    found = {}
    for name in names(kind):
        if live.is_live(setting := vars(optimizer).get(name)):
            least, most = _RANGES[name]
            is_uncorrected = most == _BELOW_1 and isinstance(optimizer, optimizers.Lion)
            found[name] = Bounded(setting, least, 1.0 if is_uncorrected else most)
    return found


def _is_switch(optimizer: keras.Optimizer, name: str) -> bool:
    return name == "momentum" and isinstance(optimizer, optimizers.SGD | optimizers.RMSprop)


def for_build(optimizer: keras.Optimizer) -> dict[str, float]:
    """Attributes with which the rule makes every slot that it may come to need."""
    return {name: 0.5 for name in _of_rule(optimizer) if _is_switch(optimizer, name)}


def for_update(
    optimizer: keras.Optimizer, rate: Array, has_hooks: bool
) -> tuple[dict[str, keras.Variable], Array]:
    """Attributes for one update, and its rate: NaN if a setting is out of range, so it skips."""
    others = [x for owner in (*optimizer.clip, *optimizer.weight_specs) for x in owner._bounded()]
    step = _keras.step_counter(optimizer)
    attributes, fits = {}, [setting.read(step)[0] for setting in others]
    for name, setting in _of_rule(optimizer).items():
        in_range, value = setting.read(step)
        fits.append(in_range)
        if _is_switch(optimizer, name):
            attributes[name] = _Momentum(value, setting.source)
        elif not has_hooks or callable(setting.source):  # A user's rule may assign to a variable.
            attributes[name] = _Value(value, setting.source)
    if fits:
        rate = ops.where(functools.reduce(operator.and_, fits), rate, math.nan)
    return attributes, rate


def saved(optimizer: keras.Optimizer, config: dict[str, Any]) -> dict[str, Any]:
    """Keras tracks a variable of its own as part of the state, so it must come back as one."""
    return config | {
        name: live.saved(config[name], stays_variable=isinstance(config[name], keras.Variable))
        for name in _of_rule(optimizer).keys() & config.keys()
    }


def restored(config: dict[str, Any]) -> dict[str, Any]:
    return {name: live.restored(entry) for name, entry in config.items()}


def schedules(optimizer: keras.Optimizer) -> dict[str, live.Setting]:
    """The schedules among the settings, by name."""
    return {name: x.source for name, x in _of_rule(optimizer).items() if callable(x.source)}
