"""Dynamic loss scaling that decides on the whole update."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import checks
from tfgradkit.core.archive import Archive
from tfgradkit.core.cells import local
from tfgradkit.core.config import register
from tfgradkit.optimizers import stock_files
from tfgradkit.optimizers.guard import Skip, Verdict
from tfgradkit.optimizers.mixin import GradientMixin
from tfgradkit.optimizers.storage import Allocator

# Gradients that never overflow would let the scale grow until its reciprocal was 0.
_LARGEST_SCALE = 2.0**64


class DynamicScale:
    """Halves after a skipped update, and doubles after `growth_steps` applied ones in a row."""

    def __init__(
        self, initial: float, growth_steps: int, least: float, allocate: Allocator
    ) -> None:
        self._growth_steps, self._least = growth_steps, least
        self.streak = allocate("step_counter", tf.int64)
        self.value = allocate("dynamic_scale", tf.float32, value=initial)

    def adjust(self, replica: int, verdict: Verdict) -> tf.Tensor:
        """Returns whether an overflow is to be expected: whether the scale could still fall."""
        scale, streak = local(self.value, replica), local(self.streak, replica)
        old = scale.value()
        count = streak + tf.cast(verdict.applied, streak.dtype)
        grows = count >= self._growth_steps
        grown = tf.where(grows & (old < _LARGEST_SCALE), old * 2, old)
        scale.assign(tf.where(verdict.skipped, tf.maximum(old / 2, self._least), grown))
        streak.assign(tf.where(~(grows | verdict.skipped), count, 0))
        return old > self._least


def require_twin(optimizer: Any, reason: str) -> None:
    """Raises unless `optimizer` has the pipeline, naming its twin."""
    if isinstance(optimizer, GradientMixin):
        return
    name = type(optimizer).__name__
    if getattr(keras.optimizers, name, None) is not type(optimizer):
        remedy = f"`class Mine(gk.GradientMixin, {name})`"
    elif hasattr(optimizer, "optimizers"):
        remedy = "one `gk.optimizers` optimizer, with `weight_specs` for per-weight rates"
    else:
        remedy = f"`gk.optimizers.{name}`"
    raise ValueError(f"{reason} Received: a stock {name}. Use {remedy}.")


@register
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's loss scaler, but it decides on all replicas together, and only between updates.

    Its skips count in `skipped_steps`, and too many in a row are an error that names the weights.

    Args:
        inner_optimizer: A `gk` optimizer.
        initial_scale: The first scale.
        dynamic_growth_steps: After this many updates without a skip, the scale doubles.
        min_scale: Each skip halves the scale, down to this. Only a skip at this scale warns.

    Example:
        >>> optimizer = gk.optimizers.LossScaleOptimizer(gk.optimizers.SGD(1.0), initial_scale=8)
        >>> weight = tf.Variable(0.0)
        >>> optimizer.apply([float("inf")], [weight])
        >>> float(optimizer.scale_loss(1.0)), int(optimizer.skipped_steps), float(weight)
        (4.0, 1, 0.0)
    """

    def __init__(
        self,
        inner_optimizer: GradientMixin,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        min_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        require_twin(inner_optimizer, "`gk.optimizers.LossScaleOptimizer` needs a `gk` optimizer.")
        min_scale = checks.number("min_scale", min_scale, above=0)
        initial = checks.number("initial_scale", initial_scale, at_least=min_scale)
        growth_steps = checks.integer("dynamic_growth_steps", dynamic_growth_steps, at_least=1)
        super().__init__(inner_optimizer, initial, growth_steps, **kwargs)
        self.min_scale = min_scale
        # Made now, not in `build`: a step may scale its loss before the first `apply`.
        self._scale = DynamicScale(initial, growth_steps, min_scale, Allocator(self))
        self.step_counter, self.dynamic_scale = self._scale.streak, self._scale.value

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Sequence[Any]) -> None:
        self.inner_optimizer.build(var_list)
        _keras.publish_weights(self, var_list, None)
        self.built = True

    def scale_loss(self, loss: Any) -> tf.Tensor:
        return keras.ops.multiply(loss, self.dynamic_scale)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *, weight: Any = None
    ) -> Any:
        """As the inner optimizer's, for gradients of `scale_loss(loss)`."""
        return GradientMixin.apply_gradients(self, grads_and_vars, weight=weight)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Any], trainable_variables: Any = None, *, weight: Any = None
    ) -> None:
        """As the inner optimizer's, for gradients of `scale_loss(loss)`."""
        if not self.built and trainable_variables is not None:
            self.build(trainable_variables := list(trainable_variables))
        self.inner_optimizer.apply_scaled(grads, trainable_variables, weight, self._scale)

    def flush(self) -> None:
        """Applies a part-filled window."""
        self.inner_optimizer.flush_scaled(self._scale)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        self.flush()
        self.inner_optimizer.finalize_variable_values(var_list)

    @property
    def skipped_steps(self) -> keras.Variable:
        """The inner optimizer's, which include overflows."""
        return self.inner_optimizer.skipped_steps

    @property
    def last_skip(self) -> Skip | None:
        """The inner optimizer's."""
        return self.inner_optimizer.last_skip

    def raise_if_stalled(self) -> None:
        """The inner optimizer's."""
        self.inner_optimizer.raise_if_stalled()

    def set_weights(self, weights: Sequence[Any]) -> None:
        own = _keras.tracked_variables(self)
        self.inner_optimizer.set_weights(weights[len(own) :])
        for variable, value in zip(own, weights):
            variable.assign(value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "min_scale": self.min_scale}

    def save_own_variables(self, store: Any) -> None:
        scale, streak = float(self.dynamic_scale.numpy()), int(self.step_counter.numpy())
        Archive({"loss_scale": scale, "steps_since_change": streak}, {}).write(store)

    def load_own_variables(self, store: Any) -> None:
        if Archive.is_in(store):
            header = Archive.read(store).header
            streak, scale = header.get("steps_since_change"), header.get("loss_scale")
        elif stock_files.has_inner_optimizer(store) and "3" in store.keys():  # noqa: SIM118
            # Keras's scaler writes these after its step count and rate, once it is built.
            streak, scale = np.asarray(store["2"]), np.asarray(store["3"])
            scale = scale if streak.dtype.kind == "i" and scale.dtype == np.float32 else None
        else:
            return
        if scale:
            self.step_counter.assign(streak)
            self.dynamic_scale.assign(max(float(scale), self.min_scale))
