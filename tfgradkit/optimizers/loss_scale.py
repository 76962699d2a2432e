"""Dynamic loss scaling that decides on the whole update."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.bridge.snapshots import Snapshot
from tfgradkit.core import checks
from tfgradkit.core.archive import Archive, Store
from tfgradkit.core.config import register
from tfgradkit.engine import loss_scale
from tfgradkit.engine.guard import Decision
from tfgradkit.optimizers import calls, migration
from tfgradkit.optimizers.guard import Skip
from tfgradkit.optimizers.mixin import GradientMixin, parts_of

# Keras's scaler has no floor. Below float16's smallest number, a scale can mend nothing.
_LEAST_USEFUL_SCALE = 2.0**-24


class DynamicScale:
    """What the inner optimizer sees of a scaler."""

    def __init__(self, scaler: LossScaleOptimizer) -> None:
        self._scaler, self.variables = scaler, (scaler.dynamic_scale, scaler.step_counter)

    def adjust(self, decision: Decision) -> Array:
        """Returns whether an overflow is routine: whether the scale could still fall."""
        scale, streak = map(backend.read, self.variables)
        steps, least = self._scaler.dynamic_growth_steps, self._scaler.min_scale
        new = loss_scale.adjust(scale, streak, decision, steps, least)
        for variable, value in zip(self.variables, new):
            backend.assign(variable, value)
        return scale > least


def rules(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that hold the update rules, inside any of Keras's wrappers."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return rules(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def require_twin(optimizer: keras.Optimizer, reason: str) -> None:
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
        **kwargs: object,
    ) -> None:
        require_twin(inner_optimizer, "`gk.optimizers.LossScaleOptimizer` needs a `gk` optimizer.")
        min_scale = checks.number("min_scale", min_scale, above=0)
        initial = checks.number("initial_scale", initial_scale, at_least=min_scale)
        growth_steps = checks.integer("dynamic_growth_steps", dynamic_growth_steps, at_least=1)
        super().__init__(inner_optimizer, initial, growth_steps, **kwargs)
        self._add_scale(min_scale)

    def _add_scale(self, min_scale: float) -> None:
        self.min_scale = min_scale
        # Made now, not in `build`: a step may scale its loss before the first `apply`.
        self.step_counter = self.add_variable(
            (), dtype=backend.held_dtype("int64"), name="step_counter"
        )
        start = keras.initializers.Constant(self.initial_scale)
        self.dynamic_scale = self.add_variable((), start, "float32", name="dynamic_scale")

    @backend.unconverted
    def build(self, var_list: Sequence[Variable]) -> None:
        self.inner_optimizer.build(var_list)
        _keras.set_weights_of(self, _keras.weights_of(self.inner_optimizer))
        self.built = True

    def scale_loss(self, loss: Array) -> Array:
        return ops.multiply(loss, self.dynamic_scale)

    @backend.unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Grad, Variable]],
        *,
        weight: float | Array | None = None,
    ) -> keras.Variable:
        """As the inner optimizer's, for gradients of `scale_loss(loss)`."""
        pairs = list(grads_and_vars)
        with calls.carrying(self.inner_optimizer, weight):
            self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return self.iterations

    @backend.unconverted
    def apply(
        self,
        grads: Sequence[Grad],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        weight: float | Array | None = None,
    ) -> None:
        """As the inner optimizer's, for gradients of `scale_loss(loss)`."""
        inner, grads = self.inner_optimizer, list(grads)
        variables = None if trainable_variables is None else list(trainable_variables)
        if not self.built and variables:
            self.build(variables)
        # As in Keras, a subclass's `apply` gets the gradients unscaled.
        factor = 1 / backend.read(self.dynamic_scale)
        for i, (grad, variable) in enumerate(zip(grads, variables or _keras.weights_of(inner))):
            if grad is not None and not getattr(variable, "overwrite_with_gradient", False):
                grads[i] = gradients.scaled(grad, factor)
        with calls.carrying(inner, weight, DynamicScale(self)):
            inner.apply(grads, variables)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Array],
        grads: Sequence[Grad],
        trainable_variables: Sequence[Array],
        *,
        weight: float | Array | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """As the inner optimizer's, for gradients of `scale_loss(loss)`."""
        apply = super(keras.optimizers.LossScaleOptimizer, self).stateless_apply
        with calls.carrying(self.inner_optimizer, weight):
            return apply(optimizer_variables, grads, trainable_variables)

    def flush(self) -> None:
        """Applies a part-filled window."""
        with calls.carrying(self.inner_optimizer, scale=DynamicScale(self)):
            self.inner_optimizer.flush()

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.flush()
        self.inner_optimizer.finalize_variable_values(var_list)

    def reset(self) -> None:
        """The inner optimizer's, and back to the first scale."""
        self.inner_optimizer.reset()
        backend.assign(self.step_counter, 0)
        backend.assign(self.dynamic_scale, self.initial_scale)

    def slots(self, weight: Variable) -> dict[str, Array]:
        """The inner optimizer's."""
        return self.inner_optimizer.slots(weight)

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

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        own = _keras.tracked_variables(self)
        self.inner_optimizer.set_weights(weights[len(own) :])
        for variable, value in zip(own, weights):
            variable.assign(value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "min_scale": self.min_scale}

    def save_own_variables(self, store: Store) -> None:
        scale, streak = float(self.dynamic_scale.numpy()), int(self.step_counter.numpy())
        Archive({"loss_scale": scale, "steps_since_change": streak}, {}).write(store)

    def load_own_variables(self, store: Store) -> None:
        if Archive.is_in(store):
            header = Archive.read(store).header
            streak, scale = header.get("steps_since_change"), header.get("loss_scale")
        elif migration.has_inner_optimizer(store) and "3" in store.keys():  # noqa: SIM118
            # Keras's scaler writes these after its step count and rate, once it is built.
            streak, scale = np.asarray(store["2"]), np.asarray(store["3"])
            scale = scale if streak.dtype.kind == "i" and scale.dtype == np.float32 else None
        else:
            return
        if scale:
            undo = Snapshot([self.step_counter, self.dynamic_scale]).restore
            parts_of(self.inner_optimizer).saver.if_not_taken = undo
            self.step_counter.assign(streak)
            self.dynamic_scale.assign(max(float(scale), self.min_scale))

    def _lookup_dependency(self, name: str, cached_dependencies: dict | None = None) -> object:
        # These hold the rule's state, in a checkpoint that was saved without a scaler.
        if cached_dependencies is not None:
            nodes = parts_of(self.inner_optimizer).nodes.for_state()
            if name in nodes:
                return nodes[name]
        return super()._lookup_dependency(name, cached_dependencies)


def _adopt(scaler: keras.optimizers.LossScaleOptimizer) -> None:
    """Keras's scaler would drop pieces behind the guard's back, so around a twin it is `gk`'s."""
    if isinstance(scaler.inner_optimizer, GradientMixin):
        scaler.__class__ = LossScaleOptimizer
        with keras.name_scope(scaler.name, caller=scaler):
            scaler._add_scale(min(_LEAST_USEFUL_SCALE, scaler.initial_scale))


_keras.after_constructing(keras.optimizers.LossScaleOptimizer, _adopt)


def raise_if_exhausted(optimizer: keras.Optimizer) -> None:
    """For a scaler that stays Keras's: a subclass, or one around a `MultiOptimizer`."""
    if isinstance(optimizer, LossScaleOptimizer) or not hasattr(optimizer, "dynamic_scale"):
        return
    if (scale := backend.peek(optimizer.dynamic_scale)) < _LEAST_USEFUL_SCALE:
        raise backend.StepError(
            f"Training has stalled: so many gradients were not finite that the loss scale is down "
            f"to {scale:.3g}. Check the inputs for NaN, lower the learning rate, or use bfloat16."
        )
