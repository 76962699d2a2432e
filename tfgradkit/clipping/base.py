"""The contract that every clipper meets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import cells, packing
from tfgradkit.core.config import constructor_arguments
from tfgradkit.core.gradient import Gradient, Part
from tfgradkit.core.layout import Block, Layout
from tfgradkit.core.selectors import Selection
from tfgradkit.core.weights import describe, describe_gradients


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

    def __init__(self, *, include: Any = None, exclude: Any = None) -> None:
        self.selection = Selection(include, exclude)

    def clip(self, grads: list[tf.Tensor], variables: list[Any]) -> list[tf.Tensor]:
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
        # Made on first use, which for an optimizer's clipper is in its strategy's scope.
        if self._state is None:
            with tf.init_scope():
                self._state = {
                    name: keras.Variable(np.asarray(x), trainable=False, name=name)
                    for name, x in self.initial_state().items()
                }
        return self._state

    @tf.autograph.experimental.do_not_convert
    def __call__(self, grads: Sequence[Any], variables: Sequence[Any] | None = None) -> list[Any]:
        """Clips a list of gradients. `None` stays, sparse stays sparse, and dtypes are kept."""
        grads = list(grads)
        weights = describe_gradients(grads) if variables is None else describe(list(variables))
        layout = Layout(weights)
        entries = packing.by_position(layout, grads, None)
        packed = packing.pack(layout, entries, as_rows=set(packing.sparse_blocks(layout, entries)))

        def read(block: Block) -> tf.Tensor:
            return tf.cast(weights[block.index].variable, block.compute_dtype)[None]

        gradient = Gradient.unpack(layout, packed, None if variables is None else read)
        selected = self.selection.mask(weights)
        with cells.staged(list(self.state.values()), _replica()) as commit:
            clipped = self.transform(gradient, selected)
        if self.state:
            commit(tf.math.is_finite(gradient.norm))
        for part in clipped.parts:
            if selected[part.block.index]:
                grads[part.block.index] = _in_form_of(grads[part.block.index], part)
        return grads

    @property
    def ignores_zero_rows(self) -> bool:
        """Whether the result on a sparse gradient's rows is the result on the dense one."""
        return type(self).transform is not Clipper.transform

    def transform(self, gradient: Gradient, selected: np.ndarray) -> Gradient:
        """`clip` on a gradient by blocks. The built-in clippers override this, for speed."""
        layout = gradient.layout
        grads: dict[int, tf.Tensor] = {}
        variables: dict[int, Any] = {}
        for part in gradient.parts:
            grads.update(zip(part.block.positions, tf.unstack(part.dense())))
            variables.update(zip(part.block.positions, _weights_to_read(gradient, part.block)))
        # An optimizer's window knows only at run time which weights have a gradient.
        positions = sorted(set(grads) & set(np.array(layout.order)[selected]))
        if not positions:
            return gradient
        given = [grads[position] for position in positions]
        results = list(self.clip(given, [variables[position] for position in positions]))
        if [tuple(g.shape) for g in results] != [tuple(g.shape) for g in given]:
            raise ValueError(
                f"{type(self).__name__}.clip must return one gradient per gradient, of the same "
                f"shape. Received {[g.shape for g in results]} for {[g.shape for g in given]}."
            )
        grads.update(zip(positions, results))

        def restack(part: Part) -> tf.Tensor:
            values = [tf.cast(grads[p], part.values.dtype) for p in part.block.positions]
            if part.rows is None:
                return tf.where(part.block.spread(gradient.present), tf.stack(values), 0)
            real = tf.reshape(part.rows.real, [-1] + [1] * (len(part.block.shape) - 1))
            return tf.where(real, part.rows.read(values[0]), 0)[None]

        return gradient.map(restack, selected)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, read from attributes of the same names."""
        arguments = constructor_arguments(self, but=("include", "exclude"))
        return {**arguments, **self.selection.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Clipper:
        return cls(**config)


def _replica() -> int:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return 0
    raise ValueError(
        "A clipper was called under several replicas, where it would see one replica's share of "
        "the gradient. Pass it as `clip=` to a `gk.optimizers` optimizer, which sums them first."
    )


def _weights_to_read(gradient: Gradient, block: Block) -> list[Any]:
    if gradient.weights is None:
        return [None] * block.count
    stack = functools.cache(functools.partial(gradient.weights, block))
    return [
        _keras.VariableFacade(
            cells.Virtual(
                functools.partial(lambda i: stack()[i], i), None, block.shape, block.compute_dtype
            ),
            gradient.layout.weights[position].path,
        )
        for i, position in enumerate(block.positions)
    ]


def _in_form_of(original: Any, part: Part) -> Any:
    dtype = tf.as_dtype(getattr(original, "dtype", part.values.dtype))
    values = tf.cast(part.values[0], dtype if dtype.is_floating else part.values.dtype)
    if part.rows is None:
        return values
    slices = part.rows.slices(values, padding_id=0)  # Its values there are zeros.
    ids = tf.cast(slices.indices, original.indices.dtype)
    return tf.IndexedSlices(slices.values[::-1], ids[::-1], original.dense_shape)
