"""Per-weight settings."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfgradkit.core import checks
from tfgradkit.core.config import constructor_arguments, register
from tfgradkit.core.selectors import Match, Selector
from tfgradkit.core.weights import Weight
from tfgradkit.engine.plan import Settings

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
        master_copy: Whether a 16-bit weight keeps a float32 copy. By default it does.
        weight_decay: Replaces the optimizer's, and its exclusions.
        learning_rate_scale: Multiplies the rate, and with it the decay. By default 1.
        lazy: Replaces the optimizer's.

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
        master_copy: bool | None = None,
        weight_decay: float | None = None,
        learning_rate_scale: float | None = None,
        lazy: bool | None = None,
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
        self.master_copy = optional(checks.flag, "master_copy", master_copy)
        self.weight_decay = optional(checks.number, "weight_decay", weight_decay, at_least=0)
        self.learning_rate_scale = optional(
            checks.number, "learning_rate_scale", learning_rate_scale, at_least=0
        )
        self.lazy = optional(checks.flag, "lazy", lazy)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):  # An optimizer reads its specs once, when it is built.
            raise AttributeError(f"A WeightSpec's `{name}` cannot change. Make a new one.")
        super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        return {"match": self.selector.patterns(), **constructor_arguments(self, but=("match",))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> WeightSpec:
        return cls(**config)


def resolve(
    weights: Sequence[Weight], specs: Sequence[WeightSpec], masks: Sequence[np.ndarray], lazy: bool
) -> list[Settings]:
    """Each weight's settings, given which weights each spec, and then each clipper, selects."""
    fields = [constructor_arguments(spec, but=("match",)) for spec in specs]
    settings = []
    for position, weight in enumerate(weights):
        own: dict[str, Any] = {"lazy": lazy}
        for given, mask in reversed(list(zip(fields, masks))):
            own |= {name: x for name, x in given.items() if x is not None and mask[position]}
        own["lazy"] &= bool(weight.shape)
        clipped_by = tuple(bool(mask[position]) for mask in masks[len(specs) :])
        settings.append(Settings(**own, clipped_by=clipped_by))
    return settings
