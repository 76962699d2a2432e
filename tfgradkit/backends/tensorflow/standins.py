"""Stand-ins for variables, through which one of Keras's rules runs on some rows, or in vain."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.core.weights import Weight
from tfgradkit.engine.gradient import Rows


def alias(variable: keras.Variable, name: str, path: str) -> keras.Variable:
    """The same storage under another name."""
    other = copy.copy(variable)
    other._name, other._path = name, path
    return other


def redirect(variable: keras.Variable, storage: Variable) -> None:
    variable._value = _keras.backing(storage)


class Cell(tf.Variable):
    """A tensor that takes assignments, but only where `gate` is true.

    Gating each assignment lets XLA update in place. With one conditional around the whole update,
    or one choice at its end, XLA copies every slot first.
    """

    is_tensor_like = True
    name = path = "cell"

    def __init__(
        self, tensor: tf.Tensor, gate: tf.Tensor | None = None, weight: Weight | None = None
    ) -> None:
        self.tensor, self._gate = tensor, gate
        if weight is not None:  # Keras finds a weight's slots by its key.
            self._unique_id, self.name, self.path = weight.key, weight.path, weight.path

    @property
    def shape(self) -> tf.TensorShape:
        return self.tensor.shape

    @property
    def dtype(self) -> tf.DType:
        return self.tensor.dtype

    def value(self) -> tf.Tensor:
        return self.tensor

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.tensor, dtype)

    def __repr__(self) -> str:
        return f"<stand-in for {self.path!r}>"

    def assign(self, value: tf.Tensor, **_: object) -> None:
        value = tf.convert_to_tensor(value, self.dtype)
        self.tensor = value if self._gate is None else tf.where(self._gate, value, self.tensor)

    def assign_add(self, delta: tf.Tensor) -> None:
        self.assign(self.tensor + delta)

    def assign_sub(self, delta: tf.Tensor) -> None:
        self.assign(self.tensor - delta)


@contextlib.contextmanager
def standing_in(
    slots: Sequence[keras.Variable], gates: Sequence[tf.Tensor | None], rows: Rows | None = None
) -> Iterator[None]:
    """Within it, `slots` read as their `rows`, and take assignments only through their gates."""
    targets = [_keras.backing(slot) for slot in slots]
    before = [x.value() if rows is None else rows.read(x) for x in targets]
    cells = [Cell(*pair) for pair in zip(before, gates)]
    with keras.StatelessScope(initialize_variables=False) as scope:
        for update in zip(slots, cells):
            scope.add_update(update)  # Unlike the constructor, this takes another shape.
        yield
    for target, old, cell in zip(targets, before, cells):
        if cell.tensor is not old:
            target.assign(cell.tensor) if rows is None else rows.write(target, cell.tensor)
