"""An optimizer from a flat mapping of settings."""

import argparse
from collections.abc import Mapping

from tfgradkit import schedules
from tfgradkit.clipping import ClipByValue
from tfgradkit.core import checks
from tfgradkit.core.params import Params
from tfgradkit.optimizers.mixin import GradientMixin
from tfgradkit.optimizers.twins import TWINS


def from_params(
    params: Mapping[str, object] | argparse.Namespace, optimizer: str = "adam"
) -> GradientMixin:
    """The optimizer that a flat mapping describes. Values may be text; other keys are ignored.

    The rate is `gk.schedules.from_params(params)`. `clip_gradient` selects value clipping, between
    `lower_gradient` and `upper_gradient`.

    Example:
        >>> params = {"learning_rate": "0.5", "clip_gradient": "False"}
        >>> float(gk.optimizers.from_params(params, "sgd").learning_rate)
        0.5
    """
    twins = {name.lower(): twin for name, twin in TWINS.items()}
    name = optimizer.strip().lower() if isinstance(optimizer, str) else optimizer
    twin = twins[checks.choice("optimizer", name, twins)]
    settings, clip = Params(params), None
    if settings.switch("clip_gradient"):
        lower, upper = (
            settings.number(k, "'clip_gradient'") for k in ("lower_gradient", "upper_gradient")
        )
        clip = ClipByValue(
            lower=checks.number("lower_gradient", lower, at_most=0, infinite=True),
            upper=checks.number("upper_gradient", upper, at_least=0, infinite=True),
        )
    return twin(schedules.from_params(params), clip=clip)
