"""Which weights were chosen by selectors and excluded from decay, in a form that can be saved."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.core.weights import Weight, align, path_of


@dataclasses.dataclass
class Choices:
    """Paths can differ in the next run, so a config also holds what was selected, by position."""

    weights: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    selected: list[list[int]] = dataclasses.field(default_factory=list)
    undecayed_names: list[str] = dataclasses.field(default_factory=list)
    undecayed_paths: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._undecayed_keys: set[Hashable] | None = None

    def masks(
        self, selectors: Sequence[Callable[[Sequence[Weight]], np.ndarray]], weights: list[Weight]
    ) -> list[np.ndarray]:
        """Each selector's mask: the one from the config if that was for these weights."""
        records = [weight.record() for weight in weights]
        positions = align(self.weights, records) if len(self.selected) == len(selectors) else None
        if positions is None:
            masks = [select(weights) for select in selectors]
        else:
            masks = [np.isin(positions, selected) for selected in self.selected]
        if not all(mask.all() for mask in masks):
            self.weights, self.selected = records, [np.flatnonzero(m).tolist() for m in masks]
        return masks

    def exclude_from_decay(self, variables: Sequence[Variable], names: Sequence[str]) -> None:
        self._undecayed_keys = {_keras.variable_key(variable) for variable in variables}
        self.undecayed_names = list(names)
        self.undecayed_paths = [path_of(variable) for variable in variables]

    @property
    def decay_set_in_code(self) -> bool:
        """Whether this program gave exclusions, which then win over a loaded file's."""
        return self._undecayed_keys is not None

    def decays(self, weight: Weight) -> bool:
        if any(re.search(name, weight.variable.name) for name in self.undecayed_names):
            return False
        if self._undecayed_keys is None:
            return weight.path not in self.undecayed_paths
        return weight.key not in self._undecayed_keys

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value}
