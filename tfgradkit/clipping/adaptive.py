"""Clippers whose limit follows the weights or the gradient's history."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfgradkit.clipping.base import Clipper
from tfgradkit.core import checks, norms
from tfgradkit.core.config import register
from tfgradkit.core.gradient import Gradient, Part


@register
class AdaptiveClip(Clipper):
    """Holds each unit's gradient norm to `ratio` · max(the unit's weight norm, `eps`).

    From Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without Normalization".

    Args:
        ratio: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm assumed, so that weights at 0 can move.
        axis: A unit is a slice along this axis: -1 suits kernels, and 0 embeddings. A vector or
            a scalar is one unit.

    Example:
        >>> weight = tf.Variable([3.0, 4.0])
        >>> gk.clipping.AdaptiveClip(0.5)([tf.constant([0.0, 10.0])], [weight])[0].numpy().tolist()
        [0.0, 2.5]
    """

    def __init__(
        self,
        ratio: float = 0.01,
        eps: float = 1e-3,
        axis: int = -1,
        *,
        include: Any = None,
        exclude: Any = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.ratio = checks.number("ratio", ratio, above=0)
        self.eps = checks.number("eps", eps, at_least=0)
        self.axis = checks.integer("axis", axis, at_least=-32)

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        read = gradient.weights
        if read is None:
            raise ValueError("AdaptiveClip compares gradients with weights, so pass `variables`.")

        clipped_norms = {}

        def clip(part: Part) -> tf.Tensor:
            rank = len(part.block.shape)
            if rank > 1 and not -rank <= self.axis < rank:
                raise ValueError(
                    f"`axis={self.axis}` is out of range for "
                    f"{gradient.layout.weights[part.block.positions[0]].label!r} of shape "
                    f"{part.block.shape}. Use another axis, or leave it out with `exclude=`."
                )
            unit_axis = 1 + self.axis % rank if rank > 1 else None
            within = [axis for axis in range(1, rank + 1) if axis != unit_axis]
            weights = read(part.block)
            if part.rows is not None and unit_axis == 1:
                weights = part.rows.read(weights[0])[None]
            weight_norm, norm = (
                tf.sqrt(norms.squared_norm(x, within)) for x in (weights, part.values)
            )
            factor = norms.shrinkage(norm, self.ratio * tf.maximum(weight_norm, self.eps))
            clipped_norms[part.block.index] = norms.p_norm(norm * factor, 2)
            per_unit = [-1 if axis == unit_axis else 1 for axis in range(1, rank + 1)]
            return norms.times(part.values, tf.reshape(factor, [part.block.count, *per_unit]))

        clipped = gradient.map(clip, selected)
        known = tf.where(selected, gradient.layout.join(clipped_norms), gradient.norms)
        return dataclasses.replace(clipped, known_norms=known)


class _ClipByHistory(Clipper):
    """Holds the global norm to a limit that earlier norms give."""

    def _next_limit(self, norm: tf.Tensor) -> tf.Tensor:
        """Records `norm`, and returns this step's limit."""
        raise NotImplementedError

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        norm = gradient.joint_norm(selected)
        return gradient.scaled(norms.shrinkage(norm, self._next_limit(norm)), selected)


@register
class AutoClip(_ClipByHistory):
    """Holds the global norm to a percentile of the latest unclipped norms, this step's included.

    From Seetharaman et al. 2020, "AutoClip: Adaptive Gradient Clipping for Source Separation
    Networks".

    Args:
        percentile: From 0 to 100, interpolated linearly.
        history: How many norms to remember, up to a million.

    Example:
        >>> clip = gk.clipping.AutoClip(percentile=50)
        >>> [float(clip([tf.constant(g)])[0]) for g in (1.0, 3.0, 100.0)]
        [1.0, 2.0, 3.0]
    """

    def __init__(
        self,
        percentile: float = 10,
        history: int = 10_000,
        *,
        include: Any = None,
        exclude: Any = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.percentile = checks.number("percentile", percentile, at_least=0, at_most=100)
        self.history = checks.integer("history", history, at_least=1, at_most=1_000_000)

    def initial_state(self) -> dict[str, np.ndarray]:
        unused = np.full(self.history, np.inf, np.float32)
        return {"count": np.array(0, np.int64), "norms": unused, "sorted_norms": unused}

    def _next_limit(self, norm: tf.Tensor) -> tf.Tensor:
        count, ring, ordered = (self.state[name] for name in ("count", "norms", "sorted_norms"))
        newest = tf.cast(tf.minimum(norm, tf.float32.max), tf.float32)
        slot = count % self.history
        ordered.assign(_replace_in_sorted(tf.identity(ordered), tf.gather(ring, slot), newest))
        ring.assign(tf.tensor_scatter_nd_update(ring, [[slot]], [newest]))
        count.assign_add(1)

        last = tf.cast(tf.minimum(count, self.history) - 1, tf.float64)
        rank = last * self.percentile / 100
        around = tf.cast(tf.stack([tf.floor(rank), tf.math.ceil(rank)]), tf.int64)
        low, high = tf.unstack(tf.cast(tf.gather(ordered, around), tf.float64))
        limit = low + (high - low) * (rank - tf.floor(rank))
        # The history is float32: a norm that is its own limit must not be cut by rounding.
        return tf.where(limit == tf.cast(tf.cast(norm, tf.float32), tf.float64), norm, limit)


def _replace_in_sorted(ordered: tf.Tensor, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Takes `old` out and puts `new` in, by shifts: sorting again would cost more than the step."""
    rest = tf.where(ordered[:-1] < old, ordered[:-1], ordered[1:])
    below = tf.pad(rest, [[1, 0]], constant_values=-np.inf)
    above = tf.pad(rest, [[0, 1]], constant_values=np.inf)
    return tf.minimum(tf.maximum(new, below), above)


@register
class ZClip(_ClipByHistory):
    """Cuts a global norm whose z-score is high, the harder the higher it is.

    From Kumar et al. 2025, "ZClip: Adaptive Spike Mitigation for LLM Pre-Training". With z =
    (norm − μ) / (√v + 1e-6) above the threshold z₀, the target is μ + z₀²√v / z, else the norm.
    The mean μ, then the variance v, follow the target.

    Args:
        alpha: The decay of μ and v.
        z_threshold: z₀.
        warmup_steps: How many norms give the first μ and v.
        max_norm: A cap on every step, warm-up included, or `None`.

    Example:
        >>> clip = gk.clipping.ZClip(warmup_steps=2, max_norm=None)
        >>> [round(float(clip([tf.constant(g)])[0]), 3) for g in (1.0, 3.0, 12.0)]
        [1.0, 3.0, 2.625]
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        max_norm: float | None = 1.0,
        *,
        include: Any = None,
        exclude: Any = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.alpha = checks.number("alpha", alpha, at_least=0, below=1)
        self.z_threshold = checks.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)
        if max_norm is not None:
            max_norm = checks.number("max_norm", max_norm, above=0, infinite=True)
        self.max_norm = max_norm

    def initial_state(self) -> dict[str, np.ndarray]:
        return {name: np.array(0.0) for name in ("count", "mean", "variance")}

    def _next_limit(self, norm: tf.Tensor) -> tf.Tensor:
        count, mean, variance = (tf.identity(self.state[x]) for x in ("count", "mean", "variance"))
        warming = count < self.warmup_steps
        deviation = tf.sqrt(variance)
        z = (norm - mean) / (deviation + 1e-6)
        spike = ~warming & (z > self.z_threshold)
        target = tf.where(spike, mean + self.z_threshold**2 * deviation / z, norm)

        # Warm-up is Welford's running mean and population variance.
        share = tf.where(warming, 1 / (count + 1), 1 - self.alpha)
        new_mean = mean + share * (target - mean)
        square = (target - new_mean) * (target - tf.where(warming, mean, new_mean))
        self.state["count"].assign(count + 1)
        self.state["mean"].assign(new_mean)
        self.state["variance"].assign(variance + share * (square - variance))
        return target if self.max_norm is None else tf.minimum(target, self.max_norm)
