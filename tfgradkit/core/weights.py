"""What is known of each weight, and how saved weights are matched to present ones."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A weight; `variable` is `None` where only its gradient was given."""

    variable: Any
    path: str
    label: str  # The path, with `#2` added to tell equal ones apart.
    shape: tuple[int, ...]
    dtype: tf.DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def compute_dtype(self) -> tf.DType:
        return tf.float64 if self.dtype == tf.float64 else tf.float32

    def record(self) -> dict[str, Any]:
        """What `align` needs, as JSON."""
        return {"path": self.path, "shape": list(self.shape)}


def path_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def labels(names: Iterable[str], separator: str = "#") -> list[str]:
    """`names`, with a number added to each repeat."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}{separator}{seen[name]}")
    return unique


def describe(variables: Sequence[Any]) -> list[Weight]:
    paths = [path_of(variable) for variable in variables]
    weights = [
        Weight(variable, path, label, tuple(variable.shape), tf.as_dtype(variable.dtype))
        for variable, path, label in zip(variables, paths, labels(paths))
    ]
    for weight in weights:
        if not weight.dtype.is_floating:
            raise ValueError(
                f"Weights must have a real floating-point dtype. Received: {weight.label!r} of "
                f"dtype {weight.dtype.name}. Leave it out, or hold it as real numbers."
            )
    return weights


def describe_gradients(grads: Sequence[Any]) -> list[Weight]:
    """Weights known only by their gradients, named by position."""
    weights = []
    for position, grad in enumerate(grads):
        if grad is None:
            shape, dtype = (), tf.float32
        elif isinstance(grad, tf.IndexedSlices):
            known = None if grad.dense_shape is None else tf.get_static_value(grad.dense_shape)
            rows = None if known is None else int(known[0])
            shape, dtype = (rows, *grad.values.shape[1:]), grad.dtype  # type: ignore[assignment]
        else:
            tensor = tf.convert_to_tensor(grad, dtype_hint=tf.float32)
            shape, dtype = tuple(tensor.shape), tensor.dtype
        weights.append(Weight(None, str(position), str(position), shape, dtype))
    return weights


_CLUES: list[Callable[[Mapping[str, Any]], Any]] = [
    lambda weight: weight.get("checksum"),
    lambda weight: None,
    lambda weight: weight["path"],
    lambda weight: weight["path"].split("/")[-2:],  # Loading can drop the model's name.
]


def align(
    saved: Sequence[Mapping[str, Any]], present: Sequence[Mapping[str, Any]]
) -> list[int] | None:
    """For each present weight its position among the saved ones, or `None` if that is unclear.

    Weights keep their order, but some may have been frozen since. Which ones is told by the
    values where they were saved, then by shapes alone, then by paths, which can shift.
    """
    for clue in _CLUES:
        old, new = ([(w["shape"], clue(w)) for w in side] for side in (saved, present))
        earliest = _embedding(old, new)
        from_end = _embedding(old[::-1], new[::-1]) or []
        if earliest == [len(old) - 1 - position for position in reversed(from_end)]:
            return earliest
    return None


def _embedding(whole: Sequence[Hashable], part: Sequence[Hashable]) -> list[int] | None:
    """The earliest positions at which `part` occurs, in order, within `whole`."""
    remaining = enumerate(whole)
    found = [next((i for i, item in remaining if item == wanted), -1) for wanted in part]
    return None if -1 in found else found
