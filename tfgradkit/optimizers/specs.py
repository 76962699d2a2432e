"""Per-weight settings."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfgradkit.core import checks, live
from tfgradkit.core.config import constructor_arguments, register
from tfgradkit.core.selectors import Match, Selector
from tfgradkit.core.weights import Weight
from tfgradkit.engine.packing import is_packable
from tfgradkit.engine.plan import Settings

SLOT_DTYPES = ("float32", "int8")
_GRADIENT_DTYPES = ("float16", "bfloat16", "float32", "float64")


@register
class WeightSpec:
    """Settings for the weights that `match` selects, for an optimizer's `weight_specs=`.

    A weight takes each setting from the first spec that matches it and sets that one.

    Args:
        match: A regular expression searched in paths, a layer, a variable, or a list of those.
        gradient_dtype: The dtype of the gradient while it is held, in the window and between
            replicas. By default float32. Norms and update rules compute in float32 regardless.
        gradient_scale: Multiplies the gradient while it is held, so that small values survive
            float16. By default 1.
        master_copy: Whether a 16-bit weight keeps a float32 copy. By default it does. With
            `"int8"`, it keeps 8 bits of its rounding error instead.
        weight_decay: Replaces the optimizer's, and its exclusions.
        learning_rate_scale: Multiplies the rate, and with it the decay. By default 1.
        lazy: Replaces the optimizer's.
        slot_dtype: Replaces the optimizer's.

    Example:
        >>> body, head = tf.Variable(0.0, name="body"), tf.Variable(0.0, name="head")
        >>> specs = [gk.WeightSpec("body", learning_rate_scale=0.25)]
        >>> gk.optimizers.SGD(1.0, weight_specs=specs).apply([1.0, 1.0], [body, head])
        >>> float(body), float(head)
        (-0.25, -1.0)
    """

    def __init__(
        self,
        match: Match,
        *,
        gradient_dtype: object = None,
        gradient_scale: float | None = None,
        master_copy: bool | str | None = None,
        weight_decay: live.Setting | None = None,
        learning_rate_scale: float | None = None,
        lazy: bool | None = None,
        slot_dtype: str | None = None,
    ) -> None:
        def optional[T](
            check: Callable[..., T], name: str, value: object, **bounds: object
        ) -> T | None:
            return None if value is None else check(name, value, **bounds)

        if gradient_dtype is not None and not isinstance(gradient_dtype, str):
            gradient_dtype = keras.backend.standardize_dtype(gradient_dtype)
        self.selector = Selector(match, "match")
        self.gradient_dtype = optional(
            checks.choice, "gradient_dtype", gradient_dtype, options=_GRADIENT_DTYPES
        )
        self.gradient_scale = optional(checks.number, "gradient_scale", gradient_scale, above=0)
        if master_copy not in (None, True, False, "int8"):
            expected = 'True, False or "int8"'
            raise ValueError(f"`master_copy` must be {expected}. Received: {master_copy=}")
        self.master_copy = master_copy if master_copy in (None, "int8") else bool(master_copy)
        self.weight_decay = optional(live.checked, "weight_decay", weight_decay, at_least=0)
        self.learning_rate_scale = optional(
            checks.number, "learning_rate_scale", learning_rate_scale, at_least=0
        )
        self.lazy = optional(checks.flag, "lazy", lazy)
        self.slot_dtype = optional(checks.choice, "slot_dtype", slot_dtype, options=SLOT_DTYPES)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):  # An optimizer reads its specs once, when it is built.
            raise AttributeError(f"A WeightSpec's `{name}` cannot change. Make a new one.")
        super().__setattr__(name, value)

    def _bounded(self) -> list[live.Bounded]:
        is_live = live.is_live(self.weight_decay)
        return [live.Bounded(self.weight_decay, 0, live.LARGEST)] if is_live else []

    def get_config(self) -> dict[str, Any]:
        fields = constructor_arguments(self, but=("match",)).items()
        return {"match": self.selector.patterns(), **{name: live.saved(x) for name, x in fields}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> WeightSpec:
        return cls(**{name: live.restored(entry) for name, entry in config.items()})  # type: ignore[arg-type]


def resolve(
    weights: Sequence[Weight],
    specs: Sequence[WeightSpec],
    masks: Sequence[np.ndarray],
    defaults: dict[str, Any],
) -> list[Settings]:
    """Each weight's settings, given which weights each spec, and then each clipper, selects."""
    fields = [constructor_arguments(spec, but=("match",)) for spec in specs]
    for given, spec in zip(fields, specs):
        given["weight_decay"] = next(iter(spec._bounded()), spec.weight_decay)
    settings = []
    for position, weight in enumerate(weights):
        own = dict(defaults)
        for given, mask in reversed(list(zip(fields, masks))):
            own |= {name: x for name, x in given.items() if x is not None and mask[position]}
        own["lazy"] &= bool(weight.shape)
        if not is_packable(weight):
            own |= {"slot_dtype": "float32", "master_copy": bool(own.get("master_copy", True))}
        clipped_by = tuple(bool(mask[position]) for mask in masks[len(specs) :])
        settings.append(Settings(**own, clipped_by=clipped_by))
    return settings
