"""The rules that flag a layer."""

from typing import NamedTuple

import numpy as np

from tfgradkit.stats.history import RECENT_UPDATES, History
from tfgradkit.stats.recorder import ABSENT

_EXPLODING_NORM, _EXPLODING_PER_LOSS = 1e6, 1e3
_VANISHING_RATIO, _VANISHING_MOVE, _RECOVERY = 1e-4, 1e-4, 10

FLAGS = ("non-finite", "exploding", "missing", "zero", "vanishing")  # In the order of the table.


class LayerReport(NamedTuple):
    """`norm` is the median over recent updates. Numbers that are not known are NaN."""

    name: str
    flag: str | None
    norm: float
    snr: float
    update_ratio: float


def diagnose(history: History) -> list[LayerReport]:
    """A report on each layer, in the model's order. No flag depends on that order."""
    layers, unknown = history.layers, np.full(len(history.layers.names), np.nan)
    seen = [column[column != ABSENT] for column in history.recent_norms().T]
    medians = np.array([np.median(norms) if norms.size else np.nan for norms in seen])
    # The loss sets the scale: a healthy norm is within a few powers of ten of it.
    losses = np.abs(history.columns()["loss"][-RECENT_UPDATES:])
    loss = np.median(losses[np.isfinite(losses)]) if np.isfinite(losses).any() else np.inf
    exploding = medians > min(_EXPLODING_NORM, _EXPLODING_PER_LOSS * max(1, loss))
    reference = np.nanmax(medians[~exploding], initial=0)
    at_fault = np.zeros(len(seen), bool)
    if history.last_skip and not history.spikes.latest_was_routine:
        at_fault = np.isnan(layers.norms(history.last_skip))

    def flag(index: int, norms: np.ndarray) -> str | None:
        if at_fault[index]:
            return "non-finite"
        if not norms.size:
            return "missing" if history.recent else None
        if exploding[index]:
            return "exploding"
        if norms.max() == 0:
            return "zero"
        # Behind a tiny layer scale, a gradient begins small and grows; or Adam makes up for it.
        assert history.first_norms is not None
        grows = norms.max() > _RECOVERY * history.first_norms[index]
        is_stuck = not grows and not history.update_ratios[index] > _VANISHING_MOVE
        return "vanishing" if is_stuck and norms.max() < _VANISHING_RATIO * reference else None

    snrs = layers.snr(history.recent[-1]) if history.recent else unknown
    numbers = np.array([medians, np.where(np.isnan(medians), np.nan, snrs), history.update_ratios])
    return [
        LayerReport(name, flag(index, seen[index]), *numbers[:, index].tolist())
        for index, name in enumerate(layers.names)
    ]
