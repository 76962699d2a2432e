"""Which weights were chosen by selectors and excluded from decay, in a form that can be saved."""

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.core.holders import frozen_paths
from tfgradkit.core.selectors import Selection, Selector
from tfgradkit.core.weights import Weight, align, path_of


@dataclasses.dataclass
class Choices:
    """Paths can differ in the next run, so a config also holds what was selected, by position."""

    weights: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    selected: list[list[int]] = dataclasses.field(default_factory=list)
    selectors: list[int] = dataclasses.field(default_factory=list)  # Their patterns' checksums.
    undecayed_names: list[str] = dataclasses.field(default_factory=list)
    undecayed_paths: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._undecayed_keys: set[Hashable] | None = None

    def masks(
        self, selectors: Sequence[Selector | Selection], weights: list[Weight]
    ) -> list[np.ndarray]:
        """Each selector's mask: the config's, if that was for the same patterns and weights."""
        records = [weight.record() for weight in weights]
        keys = [zlib.crc32(json.dumps(x.get_config()).encode()) for x in selectors]
        positions = align(self.weights, records) if self.selected else None
        # Before format version 3 a config has no keys, and its selectors go by their order.
        saved_keys = self.selectors or keys * (len(keys) == len(self.selected))
        saved = [] if positions is None else list(zip(saved_keys, self.selected))
        frozen = functools.cache(lambda: frozen_paths(weights))

        def mask(key: int, selector: Selector | Selection) -> np.ndarray:
            for index, (saved_key, selected) in enumerate(saved):
                if saved_key == key:
                    del saved[index]  # Two layers of one path give two selectors of one key.
                    return np.isin(positions or [], selected)
            return selector.mask(weights, frozen)

        masks = list(map(mask, keys, selectors))
        if self.selected or not all(mask.all() for mask in masks):
            self.weights, self.selectors = records, keys
            self.selected = [np.flatnonzero(mask).tolist() for mask in masks]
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
