"""The contract that every clipper meets."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.bridge.filling import fill
from tfgradkit.bridge.precise import Precise
from tfgradkit.core import checks, live
from tfgradkit.core.config import constructor_arguments
from tfgradkit.core.selectors import Match, Selection
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.guard import ReadWeight, State, keep_if
from tfgradkit.engine.plan import Settings


def read_state(variables: dict[str, keras.Variable]) -> State:
    return {name: backend.read(variable) for name, variable in variables.items()}


def write_state(variables: dict[str, keras.Variable], state: State) -> None:
    for name, value in state.items():
        backend.assign(variables[name], value)


def with_newest(ring: Array, count: Array, newest: Array) -> Array:
    """A ring that has had `count` entries, with one more in place of its oldest."""
    length = ring.shape[0]
    return ops.where(ops.arange(length, dtype=count.dtype) == count % length, newest, ring)


class Clipper:
    """Base class of the clippers. Subclass it and write `clip`.

    Args:
        include: A selector of the weights to clip; by default all.
        exclude: A selector of the weights to leave alone.

    Example:
        >>> class Halve(gk.clipping.Clipper):
        ...     def clip(self, grads, variables):
        ...         return [g / 2 for g in grads]
        >>> [g.numpy().tolist() for g in Halve()([tf.constant([2.0, 4.0])])]
        [[1.0, 2.0]]
    """

    # Defaults, for a subclass whose `__init__` does not call this one's.
    selection = Selection()
    _state: dict[str, keras.Variable] | None = None
    _is_owned = False
    _limits: tuple[str, ...] = ()  # The arguments that may be variables or schedules.
    _per_weight: tuple[str, ...] = ()  # The entries of the history that each weight has one of.

    def __init__(self, *, include: Match | None = None, exclude: Match | None = None) -> None:
        self.selection = Selection(include, exclude)

    def clip(self, grads: list[Array], variables: list[Variable | None]) -> list[Array]:
        """Returns the selected gradients, clipped.

        Args:
            grads: Dense float32 tensors (float64 for such weights), none of them `None`.
            variables: Their weights, to read; `None`s if the clipper was called without any.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `clip(grads, variables)`.")

    def initial_state(self) -> dict[str, np.ndarray]:
        """Override to keep a history: each entry becomes the variable `self.state[name]`.

        It is saved with the optimizer, and what a skipped update assigns is discarded.
        """
        return {}

    @property
    def state(self) -> dict[str, keras.Variable]:
        """The history's variables, by name."""
        if self._state is None:
            self._state = self._new_state(0)
        return self._state

    def _new_state(self, weights: int) -> dict[str, keras.Variable]:
        initial = {name: np.asarray(x) for name, x in self.initial_state().items()}
        initial |= {name: np.full(weights, initial[name]) for name in self._per_weight}
        return {
            name: backend.new_variable(name, x.dtype.name, x.shape, value=x)
            for name, x in initial.items()
        }

    def _fit_state(self, weights: int) -> None:
        """Called alone, a clipper learns the number of weights from its first call."""
        for name in self._per_weight:
            if not (known := self.state[name].shape[0]):
                self._state = self._new_state(weights)
            elif known != weights:
                raise ValueError(
                    f"This {type(self).__name__} has a history for {known} gradients. Received "
                    f"{weights}. Make another for other weights."
                )

    def _bounded(self) -> list[live.Bounded]:
        return [
            live.Bounded(setting, *((-math.inf, 0) if name == "lower" else (0, math.inf)))
            for name in self._limits
            if live.is_live(setting := getattr(self, name))
        ]

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        """The clipped gradient and the next state. This one calls `clip`; the built-in are pure."""
        gradient = gradient.settled()
        parts = {i: x for i, x in gradient.per_weight().items() if gradient.selects(x.group)}
        if not parts:
            return gradient, state
        given = [part.dense() for part in parts.values()]
        results = list(self.clip(given, [weights and weights(position) for position in parts]))
        if [tuple(g.shape) for g in results] != [tuple(g.shape) for g in given]:
            raise ValueError(
                f"{type(self).__name__}.clip must return one gradient per gradient, of the same "
                f"shape. Received {[g.shape for g in results]} for {[g.shape for g in given]}."
            )
        clipped = dict(zip(parts, results))

        def result(position: int, dtype: str) -> Array:
            if position not in clipped:
                return ops.zeros(gradient.plan.weights[position].shape, dtype)
            # An optimizer's window knows only at run time which weights have a gradient.
            values, has = ops.cast(clipped[position], dtype), gradient.has(position)
            return values if has is True else ops.where(has, values, 0)

        def replaced(part: Part) -> Part:
            group, _, rows = part
            values = group.stack([result(position, group.dtype) for position in group.positions])
            if rows is None or not group.settings.lazy:
                return Part(group, values)
            return Part(group, rows.read(values), rows)

        return gradient.map(replaced), read_state(self.state)

    @backend.unconverted
    def __call__(
        self, grads: Sequence[Grad], variables: Sequence[Variable] | None = None
    ) -> list[Grad]:
        """Clips a list of gradients. `None` stays, sparse stays sparse, and dtypes are kept."""
        if backend.replica_count() > 1:
            raise ValueError(
                "A clipper was called under several replicas, where it would see one replica's "
                "share of the gradient. Pass it as `clip=` to a `gk.optimizers` optimizer, which "
                "sums them first."
            )
        grads = list(grads)
        weights = (
            gradients.describe_gradients(grads)
            if variables is None
            else gradients.describe(list(variables))
        )
        plan = backend.new_plan(weights, [Settings(lazy=True)] * len(weights), stack=False)
        gradient = gradients.pack(plan, gradients.by_position(plan, grads, None))
        gradient = gradient.but(selected=plan.by_group(self.selection.mask(weights)))

        def read(position: int) -> Variable:
            return Precise(weights[position], weights[position].variable, None).readable()

        self._fit_state(len(plan))
        old = read_state(self.state)
        finite = ops.all(ops.isfinite(gradient.norms)) if old else None
        clipped, new = self.transform(gradient, old, None if variables is None else read)
        write_state(self.state, keep_if(finite, new, old))
        for position, part in clipped.per_weight().items():
            if gradient.selects(part.group):
                grads[position] = gradients.as_given(part, grads[position])
        return grads

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, read from attributes of the same names."""
        arguments = constructor_arguments(self, but=("include", "exclude"))
        names = [k for k, x in arguments.items() if k in self._limits or checks.is_array(x)]
        saved = {name: live.saved(arguments[name]) for name in names}
        return {**arguments, **saved, **self.selection.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Clipper:
        return cls(**{name: live.restored(entry) for name, entry in config.items()})


class OwnedClipper:
    """A clipper in one optimizer. The first to be built has its `state`, and each other its own."""

    def __init__(self, clipper: Clipper, selected: np.ndarray | None, weights: int) -> None:
        self._clipper, self._selected, self.per_weight = clipper, selected, clipper._per_weight
        if self.per_weight and not clipper._is_owned:  # Alone, it has them in another order.
            clipper._state = clipper._new_state(weights)
        self.state = clipper._new_state(weights) if clipper._is_owned else clipper.state
        clipper._is_owned = True

    def reset(self) -> None:
        for name, value in self._clipper.initial_state().items():
            fill(self.state[name], value)

    def transform(
        self, gradient: Gradient, state: State, weights: ReadWeight | None
    ) -> tuple[Gradient, State]:
        clipper, first = self._clipper, self._clipper._state
        clipper._state = self.state  # A user's `clip` assigns to it.
        try:
            return clipper.transform(gradient.but(selected=self._selected), state, weights)
        finally:
            clipper._state = first
