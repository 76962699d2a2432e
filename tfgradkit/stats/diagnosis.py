"""The rules that flag a layer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfgradkit.stats.history import RECENT_UPDATES, History
from tfgradkit.stats.recorder import ABSENT

_EXPLODING_RATIO, _EXPLODING_NORM, _VANISHING_RATIO = 1e3, 1e6, 1e-4

# In the order of the table, each with its rule and its usual cause.
FLAGS = {
    "non-finite": (
        "NaN, infinite or too large to square in the latest skip",
        "NaN in the inputs, log or sqrt at 0, or a rate that is too high",
    ),
    "exploding": (
        f"a recent norm above {_EXPLODING_RATIO:g} times the last layer's median, "
        f"or above {_EXPLODING_NORM:g}",
        "a recurrent or deep stack that amplifies, unscaled data, or a rate that is too high",
    ),
    "missing": (
        f"no gradient (None) in the last {RECENT_UPDATES} updates",
        "the loss does not use the layer, or stop_gradient or an integer op cuts it off",
    ),
    "zero": (
        f"exactly 0 in the last {RECENT_UPDATES} updates",
        "dead ReLUs in or after the layer, or saturated outputs",
    ),
    "vanishing": (
        f"every recent norm below {_VANISHING_RATIO:g} times the last layer's median",
        "many saturating layers after it, or too small an initialization",
    ),
}


class LayerReport(NamedTuple):
    """`norm` is the median over recent updates. Numbers that are not known are NaN."""

    name: str
    flag: str | None
    norm: float
    snr: float
    update_ratio: float


def diagnose(history: History, overflows_are_routine: bool) -> list[LayerReport]:
    """A report on each layer, in the model's order."""
    layers = history.layers
    seen = [column[column != ABSENT] for column in history.recent_norms().T]
    medians = [float(np.median(norms)) if norms.size else np.nan for norms in seen]
    # The last layer's gradient has passed through no other, so it sets the scale.
    reference = next((median for median in reversed(medians) if median > 0), np.nan)
    at_fault = np.zeros(len(seen), bool)
    if history.last_skip and (history.streak or not overflows_are_routine):
        at_fault = np.isnan(layers.norms(history.last_skip))
    snrs = layers.snr(history.recent[-1]) if history.recent else np.full(len(seen), np.nan)

    def flag(norms: np.ndarray, fault: bool) -> str | None:
        if fault:
            return "non-finite"
        if not norms.size:
            return "missing" if history.recent else None
        peak = norms.max()
        if peak > _EXPLODING_NORM or peak > _EXPLODING_RATIO * reference:
            return "exploding"
        if peak == 0:
            return "zero"
        return "vanishing" if peak < _VANISHING_RATIO * reference else None

    return [
        LayerReport(
            name, flag(norms, fault), median, float(snr) if norms.size else np.nan, float(moved)
        )
        for name, norms, fault, median, snr, moved in zip(
            layers.names, seen, at_fault, medians, snrs, history.update_ratios
        )
    ]
