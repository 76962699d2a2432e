"""What is fixed at the build: each weight's settings, and the groups that share operations."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.core.live import Bounded
from tfgradkit.core.weights import Weight, path_of
from tfgradkit.engine.norms import Arithmetic, Axes

# Above this, copying a tensor into a stack costs more than the operations that it saves.
LARGEST_STACKED = 16_384


@dataclasses.dataclass(frozen=True)
class Settings:
    """One weight's settings. `None` leaves the choice to its dtype or to the optimizer."""

    gradient_dtype: str | None = None
    gradient_scale: float = 1.0
    master_copy: bool | str = True
    slot_dtype: str = "float32"
    weight_decay: float | Bounded | None = None
    learning_rate_scale: float = 1.0
    lazy: bool = False
    clipped_by: tuple[bool, ...] = ()  # For each of the optimizer's clippers.


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One weight, or small ones so alike that their gradients are stacked along a first axis."""

    positions: tuple[int, ...]
    span: slice  # Its part of a vector that has an entry per weight.
    first: Weight
    settings: Settings

    def __eq__(self, other: object) -> bool:
        """Two plans for the same weights have equal groups."""
        return isinstance(other, Group) and self.positions == other.positions

    def __hash__(self) -> int:
        return self.positions[0]

    @property
    def stacked(self) -> bool:
        return len(self.positions) > 1

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self.positions),) * self.stacked + self.first.shape

    @property
    def dtype(self) -> str:
        return self.first.compute_dtype

    @property
    def held_dtype(self) -> str:
        """Its gradient's dtype in the window and between replicas."""
        return self.settings.gradient_dtype or self.dtype

    @property
    def axes(self) -> Axes:
        """The axes to reduce for a number per weight."""
        return tuple(range(1, len(self.shape))) if self.stacked else None

    def stack(self, arrays: Sequence[Array]) -> Array:
        return ops.stack(list(arrays)) if self.stacked else arrays[0]

    def unstack(self, values: Array) -> list[Array]:
        return ops.unstack(values) if self.stacked else [values]


class Plan:
    """Groups of `weights`, and the order of every per-weight vector: group by group.

    A *position* is a place in `weights`. Those that are not trained are in no group.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        arithmetic: Arithmetic,
        settings: Sequence[Settings] | None = None,
        stack: bool = True,
    ) -> None:
        self.weights, self.arithmetic = list(weights), arithmetic
        self.settings = list(settings or [Settings()] * len(weights))
        members: dict[Hashable, list[int]] = {}
        for position, (weight, own) in enumerate(zip(weights, self.settings)):
            small = stack and weight.shape and 0 < weight.size <= LARGEST_STACKED
            key = (weight.shape, weight.dtype, weight.device, own) if small else position
            if weight.is_trained:
                members.setdefault(key, []).append(position)
        self.groups: list[Group] = []
        self.order: list[int] = []
        # Lone weights come first, so that one operation splits or joins all their numbers.
        for found in sorted(members.values(), key=lambda found: len(found) > 1):
            span = slice(len(self.order), len(self.order) + len(found))
            self.groups.append(
                Group(tuple(found), span, weights[found[0]], self.settings[found[0]])
            )
            self.order += found
        self.index = {position: index for index, position in enumerate(self.order)}
        self._lone = sum(not group.stacked for group in self.groups)
        self._dtypes = sorted({group.dtype for group in self.groups})
        self.by_key = {weight.key: position for position, weight in enumerate(weights)}
        self.device = main_device(weights)
        largest = [np.finfo(weight.compute_dtype).max ** 0.5 for weight in weights]
        self.largest_norms = self.by_group(largest).astype(arithmetic.wide)  # That can be squared.
        self.norms_of_ones = np.sqrt(self.by_group([weight.size for weight in weights]))

    def __len__(self) -> int:
        return len(self.order)

    def position(self, variable: Variable) -> int:
        position = self.by_key.get(_keras.variable_key(variable))
        if position is None:
            raise ValueError(
                f"Unknown variable: {path_of(variable)!r}. Expected one of the "
                f"{len(self.weights)} given at first. For another set of weights, make a new "
                "optimizer (`compile` again after unfreezing), or `build` it with all of them."
            )
        return position

    def at(self, group: Group, function: Callable[..., Array], *args: object) -> Array:
        """`function(*args)`, on the device of `group`."""
        if group.first.device == self.device:
            return function(*args)
        with self.arithmetic.on(group.first.device):
            return function(*args)

    def split(self, numbers: Array, dtype: str | None = None) -> dict[Group, Array]:
        """One number, or one per weight, for each group: in its dtype, and shaped to broadcast."""
        found: dict[Group, Array] = {}
        for kind in [dtype] if dtype else self._dtypes:
            cast = ops.convert_to_tensor(numbers, kind)
            groups = [group for group in self.groups if dtype or group.dtype == kind]
            if not len(cast.shape):
                found |= dict.fromkeys(groups, cast)
                continue
            lone = ops.unstack(cast[: self._lone]) if self._lone else []
            for x in groups:
                new_axes = [None] * len(x.first.shape)
                found[x] = cast[(x.span, *new_axes)] if x.stacked else lone[x.span.start]
        return found

    def join(self, numbers: Mapping[Group, Array]) -> Array:
        """A wide vector from each group's number per weight, with 0 for other groups."""
        wide = self.arithmetic.wide
        if len(self._dtypes) > 1:
            numbers = {group: ops.cast(x, wide) for group, x in numbers.items()}
        dtype = next(iter(numbers.values())).dtype if numbers else wide
        pieces = [
            numbers[x] if x in numbers else ops.zeros([len(x.positions)] * x.stacked, dtype)
            for x in self.groups
        ]
        if self._lone:
            pieces[: self._lone] = [ops.stack(pieces[: self._lone])]
        return ops.cast(ops.concatenate(pieces or [ops.zeros([0])]), wide)

    def by_group(self, by_position: Sequence[object] | np.ndarray) -> np.ndarray:
        return np.asarray(by_position)[..., self.order]

    def by_position(self, by_group: np.ndarray) -> np.ndarray:
        return by_position(by_group, self.order, len(self.weights))


def by_position(by_group: np.ndarray, order: Sequence[int], count: int) -> np.ndarray:
    """Vectors in `order` as vectors for all `count` weights, with 0 for those not in it."""
    by_group = np.asarray(by_group)
    result = np.zeros((*by_group.shape[:-1], count), by_group.dtype)
    result[..., list(order)] = by_group
    return result


def main_device(weights: Sequence[Weight]) -> str | None:
    """Where most of `weights` are, and so where the work that they share is done."""
    return next((x for x, _ in Counter(w.device for w in weights).most_common(1)), None)
