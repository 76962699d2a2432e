"""Stand-ins for variables, through which code that assigns can be made conditional or partial."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras


class Virtual(tf.Variable):
    """Behaves as a `tf.Variable`, but reads and writes through two functions."""

    is_tensor_like = True
    name = path = "virtual"
    constraint = None

    def __init__(
        self,
        read: Callable[[], tf.Tensor],
        write: Callable[[tf.Tensor], Any] | None,
        shape: Any,
        dtype: Any,
    ) -> None:
        self._read, self._write = read, write
        self._spec = tf.TensorSpec(shape, dtype)

    @property
    def shape(self) -> tf.TensorShape:
        return self._spec.shape

    @property
    def dtype(self) -> tf.DType:
        return self._spec.dtype

    @property
    def handle(self) -> Any:
        raise TypeError(
            "A tfgradkit optimizer gives `update_step` stand-ins for its variables, which have no "
            "resource handle. Write the rule with `self.assign`, `assign_add` and `assign_sub`."
        )

    def value(self) -> tf.Tensor:
        return self._read()

    read_value = value

    def numpy(self) -> np.ndarray:
        return self.value().numpy()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value(), dtype)

    def __repr__(self) -> str:
        return f"<stand-in for {self.name!r}: {self._spec}>"

    def assign(self, value: Any, *_: Any, **__: Any) -> Virtual:
        if self._write is None:
            raise TypeError(f"{self.name!r} cannot be assigned outside `update_step`.")
        self._write(tf.convert_to_tensor(value, self.dtype))
        return self

    def assign_add(self, delta: Any, *_: Any, **__: Any) -> Virtual:
        return self.assign(self.value() + delta)

    def assign_sub(self, delta: Any, *_: Any, **__: Any) -> Virtual:
        return self.assign(self.value() - delta)


class Cell(Virtual):
    """A tensor that takes assignments, but only where `gate` is true.

    Gating each assignment lets XLA update in place. With one conditional around the whole update,
    or one choice at its end, XLA copies every slot first.
    """

    def __init__(self, tensor: tf.Tensor, gate: tf.Tensor | None = None) -> None:
        super().__init__(lambda: self.tensor, self._store, tensor.shape, tensor.dtype)
        self.tensor, self.gate, self.written = tensor, gate, False

    def _store(self, value: tf.Tensor) -> None:
        self.tensor = value if self.gate is None else tf.where(self.gate, value, self.tensor)
        self.written = True


def copies(variable: Any) -> tuple[tf.Variable, ...]:
    """A variable's copy on each replica of this process."""
    variable = _keras.backing(variable)
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if mirrored else (variable,)


def local(variable: Any, replica: int) -> tf.Variable:
    return copies(variable)[replica]


@contextlib.contextmanager
def staged(
    variables: Sequence[keras.Variable], replica: int
) -> Iterator[Callable[[tf.Tensor], None]]:
    """Holds back assignments to `variables`; yields `commit(condition)`, to be called after."""
    targets = [local(variable, replica) for variable in variables]
    cells = [Cell(target.value()) for target in targets]

    def commit(condition: tf.Tensor) -> None:
        for target, cell in zip(targets, cells):
            if cell.written:
                target.assign(tf.where(condition, cell.tensor, target))

    with contextlib.ExitStack() as stack:
        for variable, cell in zip(variables, cells):
            stack.enter_context(_keras.backed_by(variable, cell))
        yield commit
