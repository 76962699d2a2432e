"""Clippers with a fixed limit."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfgradkit.clipping.base import Clipper
from tfgradkit.core import checks, norms
from tfgradkit.core.config import register
from tfgradkit.core.gradient import Gradient


@register
class ClipByValue(Clipper):
    """Holds each entry within ±`limit`, or within [`lower`, `upper`], which must contain 0.

    Example:
        >>> gk.clipping.ClipByValue(1.0)([tf.constant([-3.0, 0.5])])[0].numpy().tolist()
        [-1.0, 0.5]
    """

    def __init__(
        self,
        limit: float | None = None,
        *,
        lower: float | None = None,
        upper: float | None = None,
        include: Any = None,
        exclude: Any = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        if (limit is None) == (lower is None and upper is None):
            raise ValueError(
                "Give either `limit`, or `lower` and `upper`. "
                f"Received: limit={limit!r}, lower={lower!r}, upper={upper!r}"
            )
        if limit is not None:
            upper = checks.number("limit", limit, above=0, infinite=True)
            lower = -upper
        lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
        self.lower = checks.number("lower", lower, at_most=0, infinite=True)
        self.upper = checks.number("upper", upper, at_least=0, infinite=True)
        if self.lower == self.upper:
            raise ValueError("`lower` and `upper` are both 0, which would erase the gradient.")
        self.limit = None  # The config holds the two bounds.

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        clipped = gradient.map(
            lambda x: tf.clip_by_value(x.values, self.lower, self.upper), selected
        )
        bound = max(-self.lower, self.upper)
        if bound > 1e9:  # Too loose to show that no square overflows.
            return clipped
        sizes = gradient.layout.by_block(
            [math.prod(n or 1 for n in w.shape) for w in gradient.layout.weights]
        )
        ceilings = tf.where(~selected, gradient.ceilings, bound * np.sqrt(sizes))
        return dataclasses.replace(clipped, known_ceilings=ceilings)


class _ClipByPNorm(Clipper):
    def __init__(
        self, max_norm: float, p: float = 2, *, include: Any = None, exclude: Any = None
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.max_norm = checks.number("max_norm", max_norm, above=0, infinite=True)
        self.p = checks.number("p", p, at_least=1, infinite=True)


@register
class ClipByNorm(_ClipByPNorm):
    """Multiplies each tensor by min(1, `max_norm` / its p-norm), for `p` ≥ 1 or `math.inf`.

    Example:
        >>> gk.clipping.ClipByNorm(5.0)([tf.constant([6.0, 8.0])])[0].numpy().tolist()
        [3.0, 4.0]
    """

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        return gradient.scaled(norms.shrinkage(gradient.p_norms(self.p), self.max_norm), selected)


@register
class ClipByGlobalNorm(_ClipByPNorm):
    """Multiplies all tensors by min(1, `max_norm` / their joint p-norm).

    Example:
        >>> clipped = gk.clipping.ClipByGlobalNorm(5.0)([tf.constant(6.0), tf.constant(8.0)])
        >>> [float(g) for g in clipped]
        [3.0, 4.0]
    """

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        norm = gradient.joint_norm(selected, self.p)
        return gradient.scaled(norms.shrinkage(norm, self.max_norm), selected)
