"""The contract that every clipper meets."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.bridge.precise import Precise
from tfgradkit.core import checks
from tfgradkit.core.config import constructor_arguments
from tfgradkit.core.selectors import Match, Selection
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.guard import History, ReadWeight, keep_if
from tfgradkit.engine.plan import Settings


def read_state(variables: dict[str, keras.Variable]) -> History:
    return {name: backend.read(variable) for name, variable in variables.items()}


def write_state(variables: dict[str, keras.Variable], state: History) -> None:
    for name, value in state.items():
        backend.assign(variables[name], value)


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
            self._state = self._new_state()
        return self._state

    def _new_state(self) -> dict[str, keras.Variable]:
        initial = {name: np.asarray(x) for name, x in self.initial_state().items()}
        return {
            name: backend.new_variable(name, x.dtype.name, x.shape, value=x)
            for name, x in initial.items()
        }

    def transform(
        self, gradient: Gradient, state: History, weights: ReadWeight | None
    ) -> tuple[Gradient, History]:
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
        variables = {
            k: ops.convert_to_numpy(x).tolist() for k, x in arguments.items() if checks.is_array(x)
        }
        return {**arguments, **variables, **self.selection.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Clipper:
        return cls(**config)


class OwnedClipper:
    """A clipper in one optimizer. The first to be built has its `state`, and each other its own."""

    def __init__(self, clipper: Clipper, selected: np.ndarray | None) -> None:
        self._clipper, self._selected = clipper, selected
        self.state = clipper._new_state() if clipper._is_owned else clipper.state
        clipper._is_owned = True

    def transform(
        self, gradient: Gradient, state: History, weights: ReadWeight | None
    ) -> tuple[Gradient, History]:
        clipper, first = self._clipper, self._clipper._state
        clipper._state = self.state  # A user's `clip` assigns to it.
        try:
            return clipper.transform(gradient.but(selected=self._selected), state, weights)
        finally:
            clipper._state = first
