"""Clippers with a fixed limit."""

import math

import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.clipping.base import Clipper
from tfgradkit.core import checks, live
from tfgradkit.core.config import register
from tfgradkit.core.selectors import Match
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.guard import ReadWeight, State
from tfgradkit.engine.norms import shrinkage


@register
class ClipByValue(Clipper):
    """Holds each entry within ±`limit`, or within [`lower`, `upper`], which must contain 0.

    Example:
        >>> gk.clipping.ClipByValue(1.0)([tf.constant([-3.0, 0.5])])[0].numpy().tolist()
        [-1.0, 0.5]
    """

    _limits = ("limit", "lower", "upper")

    def __init__(
        self,
        limit: live.Setting | None = None,
        *,
        lower: live.Setting | None = None,
        upper: live.Setting | None = None,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        if (limit is None) == (lower is None and upper is None):
            raise ValueError(
                "Give either `limit`, or `lower` and `upper`. "
                f"Received: limit={limit!r}, lower={lower!r}, upper={upper!r}"
            )
        self.lower = live.checked(
            "lower", -math.inf if lower is None else lower, at_most=0, infinite=True
        )
        self.upper = live.checked(
            "upper", math.inf if upper is None else upper, at_least=0, infinite=True
        )
        self.limit = None if limit is None else live.limit("limit", limit)
        if isinstance(lower, int | float) and isinstance(upper, int | float) and lower == upper:
            raise ValueError("`lower` and `upper` are both 0, which would erase the gradient.")

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        limit = live.at(self.limit, gradient.step)
        bounds = (self.lower, self.upper) if limit is None else (-limit, limit)
        lower, upper = (gradient.plan.split(live.at(bound, gradient.step)) for bound in bounds)

        def clip(part: Part) -> Part:
            above = ops.maximum(part.values, lower[part.group])
            return part._replace(values=ops.minimum(above, upper[part.group]))

        return gradient.map(clip).but(known_bounds=_norm_bounds(gradient, bounds)), state

    def get_config(self) -> dict[str, object]:
        config = super().get_config()
        return config if self.limit is None else {**config, "lower": None, "upper": None}


def _norm_bounds(gradient: Gradient, ends: tuple[live.Setting, live.Setting]) -> Array | None:
    """The largest norms that entries between fixed `ends` can have, if all can be squared."""
    if not all(isinstance(end, float) and abs(end) <= live.LARGEST for end in ends):
        return None
    most = max(map(abs, ends)) * gradient.plan.norms_of_ones
    if not np.all(most <= gradient.plan.largest_norms):
        return None
    most = gradient.number(most)
    return most if gradient.selected is None else ops.where(gradient.selected, most, gradient.norms)


class _ClipByPNorm(Clipper):
    _limits = ("max_norm",)

    def __init__(
        self,
        max_norm: live.Setting,
        p: float = 2,
        *,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.max_norm = live.limit("max_norm", max_norm)
        self.p = checks.number("p", p, at_least=1, infinite=True)


@register
class ClipByNorm(_ClipByPNorm):
    """Multiplies each tensor by min(1, `max_norm` / its p-norm), for `p` ≥ 1 or `math.inf`.

    Example:
        >>> gk.clipping.ClipByNorm(5.0)([tf.constant([6.0, 8.0])])[0].numpy().tolist()
        [3.0, 4.0]
    """

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        limit = gradient.setting(self.max_norm)
        return gradient.scaled(shrinkage(gradient.p_norms(self.p), limit)), state


@register
class ClipByGlobalNorm(_ClipByPNorm):
    """Multiplies all tensors by min(1, `max_norm` / their joint p-norm).

    Example:
        >>> clipped = gk.clipping.ClipByGlobalNorm(5.0)([tf.constant(6.0), tf.constant(8.0)])
        >>> [float(g) for g in clipped]
        [3.0, 4.0]
    """

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        limit = gradient.setting(self.max_norm)
        return gradient.scaled(shrinkage(gradient.norm(self.p), limit)), state
