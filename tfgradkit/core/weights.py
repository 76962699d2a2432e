"""What is known of each weight, and how saved weights are matched to present ones."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import keras

from tfgradkit import _keras
from tfgradkit._types import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A weight; `variable` is `None` where only its gradient was given."""

    variable: Variable
    path: str
    label: str  # The path, with `#2` added to tell equal ones apart.
    shape: tuple[int | None, ...]  # A complex weight counts as real, with a last axis of 2.
    dtype: str
    device: str | None = None

    @property
    def size(self) -> float:
        return math.prod(math.inf if length is None else length for length in self.shape)

    @property
    def compute_dtype(self) -> str:
        return "float64" if self.dtype in ("float64", "complex128") else "float32"

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def is_overwritten(self) -> bool:
        """Whether its "gradient" is its next value, as for a float8 scale."""
        return getattr(self.variable, "overwrite_with_gradient", False)

    @property
    def is_trained(self) -> bool:
        is_number = self.is_complex or keras.backend.is_float_dtype(self.dtype)
        return is_number and not self.is_overwritten

    @property
    def key(self) -> Hashable:
        return id(self) if self.variable is None else _keras.variable_key(self.variable)

    def record(self) -> dict[str, Any]:
        """What `align` needs, as JSON."""
        return {"path": self.path, "shape": list(self.shape)}


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def labels(names: Iterable[str], separator: str = "#") -> list[str]:
    """`names`, with a number added to each repeat."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}{separator}{seen[name]}")
    return unique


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
