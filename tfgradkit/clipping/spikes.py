"""Clippers for long runs, whose spikes are rare and costly."""

import numpy as np
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.clipping.base import Clipper, with_newest
from tfgradkit.core import checks, live
from tfgradkit.core.config import register
from tfgradkit.core.selectors import Match
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.guard import ReadWeight, State
from tfgradkit.engine.norms import shrinkage

_ROUNDING = 1e-5  # Equal norms have no deviation, and yet differ when summed in another order.


@register
class SkipSpikes(Clipper):
    """Skips an update whose global norm is far above the latest ones, as OLMo and Levanter do.

    It begins once half of `window` are known. A spike enters the history, so a lasting shift is
    soon accepted. The skip counts in `skipped_steps`, without a warning, and lowers no loss scale.

    Args:
        sigmas: How many standard deviations above the mean make a spike.
        window: How many earlier norms give the mean and the deviation, up to a million.

    Example:
        >>> weight = tf.Variable(0.0)
        >>> optimizer = gk.optimizers.SGD(1.0, clip=gk.clipping.SkipSpikes(window=4))
        >>> for gradient in (1.0, 2.0, 100.0):
        ...     optimizer.apply([gradient], [weight])
        >>> float(weight), int(optimizer.skipped_steps)
        (-3.0, 1)
    """

    def __init__(
        self,
        sigmas: float = 6.0,
        window: int = 128,
        *,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.sigmas = checks.number("sigmas", sigmas, above=0)
        self.window = checks.integer("window", window, at_least=2, at_most=1_000_000)

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"seen": np.array(0, np.int64), "recent_norms": np.zeros(self.window, np.float32)}

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        seen, ring = state["seen"], state["recent_norms"]
        length = ring.shape[0]
        norm = ops.cast(ops.minimum(gradient.norm(), live.LARGEST), "float32")
        places = ops.arange(length, dtype=seen.dtype)
        count = ops.cast(ops.clip(seen, 2, length), "float32")
        unit = ops.maximum(ops.max(ring), 1e-30)  # In which no square overflows.
        mean = ops.sum(ring / unit) / count
        squares = ops.where(places < seen, ops.square(ring / unit - mean), 0)
        margin = self.sigmas * ops.sqrt(ops.sum(squares) / (count - 1)) + _ROUNDING * mean
        # OLMo counts the present norm among the half that must be known.
        spike = (seen >= max(2, length // 2 - 1)) & (norm / unit - mean > margin)
        ring = with_newest(ring, seen, norm)
        vetoed = spike if gradient.vetoed is None else spike | gradient.vetoed
        return gradient.but(vetoed=vetoed), {"seen": seen + 1, "recent_norms": ring}

    def __call__(self, grads: object, variables: list[Variable] | None = None) -> list[Grad]:  # type: ignore[override]
        raise ValueError(
            "SkipSpikes skips an optimizer's update, and was called alone. Pass it as `clip=` to a "
            "`gk.optimizers` optimizer."
        )


@register
class AdaGC(Clipper):
    """Holds each tensor's norm to `ratio` · γ, where γ is a moving average of its clipped norm.

    From Wang et al. 2025, "AdaGC: Improving Training Stability for Large Language Model
    Pretraining". During warm-up it holds the global norm to `max_norm`, and γ is the tensor's least
    clipped norm. A gradient of 0 leaves γ alone, and a tensor without one yet is clipped globally.

    Args:
        ratio: The paper's λ_rel.
        beta: The decay of γ.
        warmup_steps: How many updates are clipped globally.
        max_norm: The paper's λ_abs.

    Example:
        >>> clip = gk.clipping.AdaGC(ratio=2.0, beta=0.5, warmup_steps=1)
        >>> [float(clip([tf.constant(g)])[0]) for g in (4.0, 4.0, 4.0)]
        [1.0, 2.0, 3.0]
    """

    _limits = ("max_norm",)
    _per_weight = ("usual_norms",)

    def __init__(
        self,
        ratio: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        max_norm: live.Setting = 1.0,
        *,
        include: Match | None = None,
        exclude: Match | None = None,
    ) -> None:
        super().__init__(include=include, exclude=exclude)
        self.ratio = checks.number("ratio", ratio, at_least=1)
        self.beta = checks.number("beta", beta, at_least=0, below=1)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=0)
        self.max_norm = live.limit("max_norm", max_norm)

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"updates": np.array(0, np.int64), "usual_norms": np.array(0.0)}

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        usual, warming = state["usual_norms"], state["updates"] < self.warmup_steps
        of_all = shrinkage(gradient.norm(), gradient.setting(self.max_norm))
        own = shrinkage(gradient.norms, self.ratio * usual)
        clipped = gradient.scaled(ops.where(warming | (usual == 0), of_all, own))
        usual = ops.where(clipped.norms == 0, usual, self._moved(usual, clipped.norms, warming))
        return clipped, {"updates": state["updates"] + 1, "usual_norms": usual}

    def _moved(self, usual: Array, norms: Array, warming: Array) -> Array:
        average = self.beta * usual + (1 - self.beta) * norms
        return ops.where(usual == 0, norms, ops.where(warming, ops.minimum(usual, norms), average))
