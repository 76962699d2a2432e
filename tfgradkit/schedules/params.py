"""A schedule from a flat mapping of settings."""

import argparse
from collections.abc import Mapping

import keras

from tfgradkit.core import checks
from tfgradkit.core.params import Params
from tfgradkit.schedules.decays import Noam


def from_params(
    params: Mapping[str, object] | argparse.Namespace,
) -> float | keras.optimizers.schedules.LearningRateSchedule:
    """The schedule, or constant rate, that a flat mapping describes. Values may be text.

    `rate_decay` selects exponential decay (`learning_rate`, `decay_rate`, `decay_step`), and
    `warmup` selects Noam (`emb_size`, `warmup_steps`). With neither, `learning_rate` is constant.

    Example:
        >>> params = dict(rate_decay="yes", learning_rate="1", decay_rate=0.5, decay_step=100)
        >>> float(gk.schedules.from_params(params)(100))
        0.5
    """
    settings = Params(params)
    decay, warmup = settings.switch("rate_decay"), settings.switch("warmup")
    if decay and warmup:
        raise ValueError("`params` switches on both 'rate_decay' and 'warmup'. Choose one.")
    if warmup:
        emb_size, warmup_steps = (
            checks.integer(key, settings.number(key, "'warmup'"), at_least=1)
            for key in ("emb_size", "warmup_steps")
        )
        return Noam(emb_size, warmup_steps)
    rate = settings.number("learning_rate", "a rate without 'warmup'")
    checks.number("learning_rate", rate, at_least=0)
    if not decay:
        return rate
    factor, steps = (settings.number(key, "'rate_decay'") for key in ("decay_rate", "decay_step"))
    return keras.optimizers.schedules.ExponentialDecay(
        rate,
        decay_steps=checks.integer("decay_step", steps, at_least=1),
        decay_rate=checks.number("decay_rate", factor, above=0, at_most=1),
    )
