"""Clippers whose limit follows the weights or the gradient's history."""

import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.clipping.base import Clipper, with_newest
from tfgradkit.core import checks, live
from tfgradkit.core.config import register
from tfgradkit.core.selectors import Match
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.guard import ReadWeight, State
from tfgradkit.engine.norms import shrinkage, unit_for
from tfgradkit.engine.plan import Group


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

    _limits = ("ratio",)

    def __init__(
        self,
        ratio: live.Setting = 0.01,
        eps: float = 1e-3,
        axis: int = -1,
        *,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.ratio = live.checked("ratio", ratio, above=0)
        self.eps = checks.number("eps", eps, at_least=0)
        self.axis = checks.integer("axis", axis, at_least=-32)

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        if weights is None:
            raise ValueError("AdaptiveClip compares gradients with weights, so pass `variables`.")
        # In this unit neither a square nor the factor leaves float32.
        unit = unit_for(gradient.norms)
        units, inverses = gradient.plan.split(unit), gradient.plan.split(1 / unit)
        ratios = gradient.plan.split(live.at(self.ratio, gradient.step))
        unit_norms: list[Part] = []  # Once they are clipped.
        was_cut: dict[Group, Array] = {}

        def clip(part: Part) -> Part:
            group, values, rows = part
            rank = len(group.first.shape)
            if rank > 1 and not -rank <= self.axis < rank:
                raise ValueError(
                    f"`axis={self.axis}` is out of range for {group.first.label!r} of shape "
                    f"{group.first.shape}. Use another axis, or leave it out with `exclude=`."
                )
            unit_axis = self.axis % rank if rank > 1 else None
            within = [axis + group.stacked for axis in range(rank) if axis != unit_axis]
            if rows is not None and unit_axis == 0:
                own = rows.read(weights(group.positions[0]))
            else:
                own = group.stack([ops.cast(weights(i), group.dtype) for i in group.positions])
            weight_norm, scaled_norm = (
                ops.sqrt(ops.sum(ops.square(x), within, keepdims=True))
                for x in (own, values * inverses[group])
            )
            norm = scaled_norm * units[group]
            limit = ratios[group] * ops.maximum(weight_norm, self.eps)
            is_over = norm > limit
            unit_norms.append(Part(group, ops.where(is_over, limit, norm)))
            was_cut[group] = ops.cast(ops.any(is_over, group.axes), group.dtype)
            # XLA would store the product above, if it were used again. And TensorFlow would merge
            # the factors of two plain products into one that is too small for float32.
            values = values * ops.where(is_over, inverses[group], 1)
            factor = ops.where(is_over, limit / scaled_norm, 1)
            return Part(group, gradient.plan.arithmetic.gated(values, factor), rows)

        clipped = gradient.map(clip)
        # Measuring the result would make XLA store it, too.
        if_cut = clipped.but(parts=unit_norms).norms
        norms = ops.where(gradient.plan.join(was_cut) > 0, if_cut, gradient.norms)
        return clipped.but(known_norms=norms), state


class _ClipByHistory(Clipper):
    """Holds the global norm to a limit that earlier norms give."""

    max_norm: live.Setting | None = None

    def _next_limit(self, norm: Array, state: State) -> tuple[Array, State]:
        """This step's limit, and the state that has seen `norm`. All zeros is a fresh state."""
        raise NotImplementedError

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        norm = gradient.norm()
        limit, state = self._next_limit(norm, state)
        if self.max_norm is not None:
            limit = ops.minimum(limit, gradient.setting(self.max_norm))
        return gradient.scaled(shrinkage(norm, limit)), state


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
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.percentile = checks.number("percentile", percentile, at_least=0, at_most=100)
        self.history = checks.integer("history", history, at_least=1, at_most=1_000_000)

    def initial_state(self) -> dict[str, np.ndarray]:
        norms = np.zeros(self.history, np.float32)
        return {"count": np.array(0, np.int64), "norms": norms, "sorted_norms": norms}

    def _next_limit(self, norm: Array, state: State) -> tuple[Array, State]:
        count, ring = state["count"], state["norms"]
        length, most = ring.shape[0], live.LARGEST
        newest = ops.cast(ops.minimum(norm, most), "float32")
        places = ops.arange(length, dtype=count.dtype)
        oldest = ops.where(count < length, most, ops.take(ring, count % length))
        ordered = ops.where(places < count, state["sorted_norms"], most)
        ordered = _replace_in_sorted(ordered, oldest, newest)
        ring = with_newest(ring, count, newest)

        rank = ops.cast(ops.minimum(count, length - 1), norm.dtype) * self.percentile / 100
        around = ops.cast(ops.stack([ops.floor(rank), ops.ceil(rank)]), count.dtype)
        low, high = ops.unstack(ops.cast(ops.take(ordered, around), norm.dtype))
        limit = low + (high - low) * (rank - ops.floor(rank))
        # The history is float32: a norm that is its own limit must not be cut by rounding.
        limit = ops.where(limit == ops.cast(ops.cast(norm, "float32"), norm.dtype), norm, limit)
        return limit, {"count": count + 1, "norms": ring, "sorted_norms": ordered}


def _replace_in_sorted(ordered: Array, old: Array, new: Array) -> Array:
    """Takes `old` out and puts `new` in, by shifts: sorting again would cost more than the step."""
    rest = ops.where(ordered[:-1] < old, ordered[:-1], ordered[1:])
    below, above = ops.concatenate([new[None], rest]), ops.concatenate([rest, new[None]])
    return ops.where(above < new, above, ops.maximum(new, below))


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

    _limits = ("max_norm",)

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        max_norm: live.Setting | None = 1.0,
        *,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.alpha = checks.number("alpha", alpha, at_least=0, below=1)
        self.z_threshold = checks.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)
        self.max_norm = None if max_norm is None else live.limit("max_norm", max_norm)

    def initial_state(self) -> dict[str, np.ndarray]:
        return {name: np.array(0.0) for name in ("count", "mean", "variance")}

    def _next_limit(self, norm: Array, state: State) -> tuple[Array, State]:
        count, mean, variance = (state[name] for name in ("count", "mean", "variance"))
        warming = count < self.warmup_steps
        deviation = ops.sqrt(variance)
        z = (norm - mean) / (deviation + 1e-6)
        spike = ~warming & (z > self.z_threshold)
        target = ops.where(spike, mean + self.z_threshold**2 * deviation / z, norm)

        # Warm-up is Welford's running mean and population variance.
        share = ops.where(warming, 1 / (count + 1), 1 - self.alpha)
        new_mean = mean + share * (target - mean)
        square = (target - new_mean) * (target - ops.where(warming, mean, new_mean))
        variance = variance + share * (square - variance)
        return target, {"count": count + 1, "mean": new_mean, "variance": variance}
