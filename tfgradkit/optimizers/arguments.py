"""The mixin's arguments: their checks, their config, and what Keras's own come to."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import packed
from tfgradkit.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue, Clipper
from tfgradkit.core import checks, live
from tfgradkit.optimizers import hooks
from tfgradkit.optimizers.choices import Choices
from tfgradkit.optimizers.specs import SLOT_DTYPES, WeightSpec
from tfgradkit.optimizers.stages import Stages

_KERAS_CLIPPERS = {
    "clipnorm": ClipByNorm,
    "global_clipnorm": ClipByGlobalNorm,
    "clipvalue": ClipByValue,
}
# Turning one of these on needs a slot that Keras's rule makes only if it is on at the build.
_SLOT_OF = {"momentum": "momentum", "amsgrad": "velocity_hat", "centered": "average_gradient"}
_SWITCHED_RULES = (keras.optimizers.SGD, keras.optimizers.RMSprop, keras.optimizers.Adam)
_EXAMPLES = {"clip": "gk.clipping.ClipByGlobalNorm(1.0)", "weight_specs": "gk.WeightSpec('bias')"}


def checked(
    clip: object, limit: object, specs: object, lazy: object, slot_dtype: object
) -> dict[str, object]:
    """The mixin's own arguments, by the names of their attributes."""
    if limit is not None:
        limit = checks.integer("max_consecutive_skips", limit, at_least=0)
    return {
        "clip": _all_of(Clipper, "clip", clip),
        "max_consecutive_skips": limit,
        "weight_specs": _all_of(WeightSpec, "weight_specs", specs),
        "lazy": checks.flag("lazy", lazy),
        "slot_dtype": checks.choice("slot_dtype", slot_dtype, SLOT_DTYPES),
    }


def _all_of(kind: type, name: str, value: object) -> tuple[object, ...]:
    """One, several or no objects of `kind`, or their configs, as a tuple."""
    items = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    items = [keras.saving.deserialize_keras_object(x) if isinstance(x, dict) else x for x in items]
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(
            f"`{name}` must be a {kind.__name__}, such as {_EXAMPLES[name]}, or a list of them. "
            f"Received: {name}={value!r}"
        )
    return tuple(items)


def check(optimizer: keras.Optimizer, own: dict[str, object], overrides: hooks.Hooks) -> None:
    """Checks Keras's arguments, and that the rule's constructor has left the mixin's alone."""
    if taken := [name for name, value in own.items() if getattr(optimizer, name) is not value]:
        raise hooks.clash(type(optimizer), taken)
    packs = any(x.slot_dtype == "int8" for x in (optimizer, *optimizer.weight_specs))
    if packs and (overrides.in_rule or overrides.rule_name not in packed.RULES):
        raise packed.refusal(optimizer)

    def given(name: str, check: Callable[..., object], **bounds: float) -> None:
        if (value := getattr(optimizer, name)) is not None and not checks.is_array(value):
            check(name, value, **bounds)

    for name in _KERAS_CLIPPERS:
        given(name, live.checked, at_least=0, infinite=True)
    given("weight_decay", live.checked, at_least=0)
    given("loss_scale_factor", checks.number, above=0)
    if optimizer.gradient_accumulation_steps:
        given("gradient_accumulation_steps", checks.integer, at_least=2)
    if optimizer.use_ema:
        given("ema_momentum", live.checked, at_least=0, at_most=1)
    if (rate := _keras.rate_variable(optimizer)) is not None and backend.has_value(rate):
        checks.number("learning_rate", float(backend.peek(rate)), at_least=0)
    if optimizer.clip and _limits(optimizer):
        raise ValueError(
            "Give `clip`, or one of `clipnorm`, `global_clipnorm` and `clipvalue`, not both. "
            "To clip twice, pass a list as `clip`."
        )


def check_change(optimizer: keras.Optimizer, name: str, value: object, stages: Stages) -> None:
    """Refuses to change a built optimizer in a way that would need other variables."""
    old = vars(optimizer).get(name, value)

    def lacks(slot: str) -> bool:
        is_keras_rule = isinstance(optimizer, _SWITCHED_RULES)
        return is_keras_rule and any(slot not in stages.slots[i] for i in stages.weights)

    if old is not value and (
        name in ("clip", "weight_specs", "lazy", "slot_dtype")
        or (name == "use_ema" and value and not stages.averages)
        or (name == "gradient_accumulation_steps" and bool(value) != bool(old))
        or (name in _SLOT_OF and (live.is_live(value) or value) and lacks(_SLOT_OF[name]))
    ):
        raise ValueError(f"`{name}` cannot change once the optimizer is built. Make a new one.")


def config(optimizer: keras.Optimizer, choices: Choices) -> dict[str, Any]:
    """Only what is not a default, so that a plain twin's config is its original's."""
    serialize = keras.saving.serialize_keras_object
    entries = {
        "clip": [serialize(clipper) for clipper in optimizer.clip],
        "weight_specs": [serialize(spec) for spec in optimizer.weight_specs],
        "lazy": optimizer.lazy,
        "slot_dtype": optimizer.slot_dtype != "float32" and optimizer.slot_dtype,
        "choices": choices.get_config(),
    }
    limit = optimizer.max_consecutive_skips
    entries = {name: value for name, value in entries.items() if value}
    return entries if limit == 100 else {**entries, "max_consecutive_skips": limit}


def keras_clippers(optimizer: keras.Optimizer, overrides: hooks.Hooks) -> list[Clipper]:
    """What Keras's own arguments, or a subclass's own clipping, ask for now."""
    if overrides.cover(hooks.CLIPPING):
        return [_OwnClipping(optimizer)]
    # As in Keras, only the first counts, and a limit of 0 means none.
    for name, limit in _limits(optimizer):
        if checks.is_array(limit):
            limit = ops.where(limit > 0, ops.convert_to_tensor(limit), math.inf)
        return [_KERAS_CLIPPERS[name](limit)]
    return []


def _limits(optimizer: keras.Optimizer) -> list[tuple[str, float | Array]]:
    values = [(name, getattr(optimizer, name)) for name in _KERAS_CLIPPERS]
    return [(name, x) for name, x in values if live.is_live(x) or x]


class _OwnClipping(Clipper):
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer

    def clip(self, grads: list[Array], variables: list[Variable | None]) -> list[Array]:
        return _keras.run_clipping(self._optimizer, grads)


class Rescaling:
    """A schedule's factor, as its logarithm, so that a variable of 0 changes nothing."""

    def __init__(self) -> None:
        self.log_scale = backend.new_variable("schedule_log_scale", "float64")

    def of(self, rate: float | Array) -> Array:
        rate = ops.convert_to_tensor(rate, None if checks.is_array(rate) else keras.config.floatx())
        rate = rate if rate.dtype == "float64" else ops.cast(rate, "float32")
        return rate * ops.cast(ops.exp(backend.read(self.log_scale)), rate.dtype)

    def fit(self, scheduled: Array, wanted: Array, step: keras.Variable) -> None:
        scheduled, wanted = float(scheduled), float(wanted)
        checks.number("learning_rate", wanted, at_least=0)
        if scheduled:
            self.log_scale.assign(math.log(wanted / scheduled) if wanted else -math.inf)
        elif wanted:
            raise ValueError(
                f"The schedule gives 0 at step {int(step.numpy())}, so no rescaling makes it give "
                f"{wanted}. Assign the rate after warm-up has begun."
            )
