"""Selecting weights by a regular expression, a layer, a variable, or a list of those."""

import re
import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._types import MODULES, VARIABLES, Variable
from tfgradkit.core.checks import listed
from tfgradkit.core.weights import Weight, path_of

type Item = str | re.Pattern[str] | keras.Layer | Variable  # Or a `tf.Module`.
type Match = Item | Sequence[Item]
type FrozenPaths = Callable[[], list[str]]  # Slow, so called only if a pattern finds none.


class Selector:
    """The weights that any of `items` matches. `argument` names it in messages."""

    def __init__(self, items: Match, argument: str) -> None:
        self.argument = argument
        self._items = list(items) if isinstance(items, (list, tuple)) else [items]
        if not self._items:
            raise ValueError(f"`{argument}` selects nothing. Received an empty list.")
        for item in self._items:
            self._check(item)

    def _check(self, item: Item) -> None:
        if isinstance(item, str):
            try:
                re.compile(item)
            except re.error as error:
                raise ValueError(
                    f"`{self.argument}` must be a valid regular expression. Received: {item!r} "
                    f"({error}). Use `re.escape` for literal text."
                ) from None
        elif not isinstance(item, (re.Pattern, keras.Layer, *MODULES, *VARIABLES)):
            raise ValueError(
                f"`{self.argument}` must be a regular expression, a layer, a variable, or a list "
                f"of those. Received: {item!r}"
            )

    def mask(
        self, weights: Sequence[Weight], frozen: FrozenPaths = list, *, required: bool = True
    ) -> np.ndarray:
        """Which of `weights` match. Matching nothing, frozen or not, raises or else warns."""
        if any(weight.variable is None and weight.path.isdigit() for weight in weights):
            raise ValueError(f"`{self.argument}` selects by variable, so pass `variables` too.")
        keys = [weight.key for weight in weights]
        selected, finds_frozen = np.zeros(len(weights), bool), False
        unmatched: list[object] = []
        for item in self._items:
            if isinstance(item, (str, re.Pattern)):
                matches = [bool(re.search(item, weight.path)) for weight in weights]
                if not any(matches):
                    is_frozen = any(re.search(item, path) for path in frozen())
                    unmatched, finds_frozen = unmatched + [item] * (not is_frozen), True
            else:
                variables = _variables_of(item)
                wanted = set(map(_keras.variable_key, variables))
                matches = [key in wanted for key in keys]
                finds_frozen |= bool(variables) and not any(x.trainable for x in variables)
            selected |= np.array(matches, bool)
        # A list such as `layer.weights` may hold untrained variables, but a pattern is a typo.
        if unmatched or not (selected.any() or finds_frozen):
            names = unmatched or [getattr(item, "name", str(item)) for item in self._items]
            message = (
                f"`{self.argument}` matches no weight. Received: {names!r}. "
                f"The paths are {listed([weight.label for weight in weights])}."
            )
            if required:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        return selected

    def patterns(self) -> list[str]:
        """The selector as regular expressions, for a config."""
        patterns = [item for item in self._items if isinstance(item, str)]
        for item in self._items:
            if isinstance(item, re.Pattern):
                patterns.append(("(?i)" if item.flags & re.IGNORECASE else "") + item.pattern)
        paths = [re.escape(path_of(v)) for item in self._items for v in _variables_of(item)]
        if paths or not patterns:
            patterns.append(f"^(?:{'|'.join(paths)})$")
        return patterns

    def get_config(self) -> dict[str, list[str]]:
        return {self.argument: self.patterns()}


class Selection:
    """The weights that `include` matches (all, without it) and `exclude` does not."""

    def __init__(self, include: Match | None = None, exclude: Match | None = None) -> None:
        self._include = None if include is None else Selector(include, "include")
        nothing = exclude is None or (isinstance(exclude, (list, tuple)) and not exclude)
        self._exclude = None if nothing else Selector(exclude, "exclude")

    def mask(self, weights: Sequence[Weight], frozen: FrozenPaths = list) -> np.ndarray:
        selected = np.ones(len(weights), bool)
        if self._include:
            selected &= self._include.mask(weights, frozen)
        if self._exclude:
            selected &= ~self._exclude.mask(weights, frozen, required=False)
        return selected

    def get_config(self) -> dict[str, list[str]]:
        return {s.argument: s.patterns() for s in (self._include, self._exclude) if s}


def _variables_of(item: Item) -> list[Variable]:
    if isinstance(item, keras.Layer):
        return item.weights
    if isinstance(item, VARIABLES):
        return [item]
    return list(item.variables) if isinstance(item, MODULES) else []
