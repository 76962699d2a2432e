"""What some entries of the weights and of the mean gradient show, read now and then.

Measuring whole weights inside the step would copy them all, on every step.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.core.weights import Weight
from tfgradkit.stats.layers import Layers, ratio
from tfgradkit.stats.moments import Moments

_MOST_ENTRIES = 4096
_FEWEST_UNITS = 8


class Sample(NamedTuple):
    """Entries of all weights, end to end."""

    step: int
    weights: np.ndarray
    sums: np.ndarray  # The moving sum of the gradient: its mean times the total below.
    totals: np.ndarray


class Sampler:
    def __init__(self, moments: Moments, layers: Layers, counter: Variable) -> None:
        self._moments, self._grouping, self._counter = moments, layers, counter
        plan = moments.plan
        self._chosen = {i: _chosen(plan.weights[i]) for i in plan.order}
        counts = [len(chosen) for chosen in self._chosen.values()]
        self._counts, self._owners = counts, np.repeat(plan.order, counts)
        sizes = [plan.weights[i].size / max(count, 1) for i, count in zip(plan.order, counts)]
        self._stands_for = np.repeat(sizes, counts)
        self._is_unit = np.repeat([_is_per_unit(plan.weights[i]) for i in plan.order], counts)
        self._read = backend.Quick(self._entries)

    def _entries(self) -> list[Array]:
        plan, moments = self._moments.plan, self._moments
        weights = [
            _take(backend.first_copy(plan.weights[i].variable), chosen)
            for i, chosen in self._chosen.items()
        ]
        means = []
        for group in plan.groups:
            starts = np.arange(len(group.positions))[:, None] * int(group.first.size)
            chosen = (starts + self._chosen[group.positions[0]]).ravel()
            means.append(_take(moments.means[group], chosen))
        sums = moments.sums()
        return [
            backend.read(self._counter),
            ops.concatenate(weights, 0),
            ops.concatenate(means, 0),
            sums.total,
            sums.scale,
        ]

    def read(self) -> Sample:
        step, weights, means, totals, scales = map(backend.to_numpy, self._read())
        sums = means * np.repeat(totals * scales, self._counts)
        return Sample(int(step), weights, sums, np.repeat(totals, self._counts))

    def _per_layer(self, entries: np.ndarray) -> np.ndarray:
        count = len(self._moments.plan.weights)
        return self._grouping.sum(np.bincount(self._owners, entries, count))

    def update_ratios(self, before: Sample, after: Sample) -> np.ndarray | None:
        """Each layer's ‖change‖ / ‖weights‖ per update; `None` if there was no update between."""
        old, new = before.weights.astype(np.float64), after.weights
        if after.step <= before.step or not (np.isfinite(old).all() and np.isfinite(new).all()):
            return None
        change, size = (self._per_layer(x**2 * self._stands_for) for x in (new - old, old))
        return np.sqrt(ratio(change, size, np.nan)) / (after.step - before.step)

    def _entered(self, before: Sample, after: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The weighted mean of the gradients between two samples, and its rounding error."""
        kept = self._moments.kept(before.totals, after.totals, after.step - before.step)
        share = after.totals - kept * before.totals
        mean, error = after.sums - kept * before.sums, 1e-5 * np.abs(kept * before.sums) + 1e-30
        return ratio(mean, share, np.nan), ratio(error, share, np.nan)

    def gradients(self, before: Sample, after: Sample) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each layer, entries of the one update's gradient, and how many each stands for."""
        values, layer = self._entered(before, after)[0], self._grouping.of(self._owners)
        order = np.argsort(layer, kind="stable")
        parts = np.split(
            order, np.cumsum(np.bincount(layer, minlength=len(self._grouping.names)))[:-1]
        )
        return [(values[part], self._stands_for[part]) for part in parts]

    def dead_shares(self, before: Sample, after: Sample) -> np.ndarray:
        """For each layer, the share of its biases that had no gradient between the samples."""
        mean, error = self._entered(before, after)
        units = self._is_unit & np.isfinite(mean)
        dead = units & (np.abs(mean) <= error)
        return ratio(self._per_layer(dead), self._per_layer(units), np.nan)


def _chosen(weight: Weight) -> np.ndarray:
    size = int(weight.size)
    if size <= _MOST_ENTRIES:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, _MOST_ENTRIES, replace=False))


def _is_per_unit(weight: Weight) -> bool:
    is_bias = weight.path.rpartition("/")[2] in ("bias", "beta")
    return is_bias and len(weight.shape) == 1 and weight.size >= _FEWEST_UNITS


def _take(variable: Variable, chosen: np.ndarray) -> Array:
    entries = ops.reshape(backend.as_real(backend.read(variable)), [-1])
    entries = (
        entries
        if len(chosen) == entries.shape[0]
        else ops.take(entries, chosen.astype(backend.held_dtype("int64")), 0)
    )
    return ops.cast(entries, "float32")
