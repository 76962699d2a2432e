"""A mapping whose values are computed on first use."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


class LazyDict(Mapping[str, Any]):
    """A mapping that calls each thunk once, when its key is first read.

    Example:
        >>> values = gk.LazyDict(cheap=lambda: 1, costly=lambda: 1 / 0)
        >>> values["cheap"], "costly" in values
        (1, True)
    """

    def __init__(self, /, **thunks: Callable[[], Any]) -> None:
        self._thunks: dict[str, Callable[[], Any]] = {}
        self._values: dict[str, Any] = {}
        for key, thunk in thunks.items():
            self.set(key, thunk)

    def set(self, key: str, thunk: Callable[[], Any]) -> None:
        """Replaces the thunk for `key`, and forgets its value."""
        if not callable(thunk):
            raise TypeError(
                f"The thunk for {key!r} must be a function of no arguments. Received: {thunk!r}. "
                "Wrap a value as `lambda: value`."
            )
        self._thunks[key] = thunk
        self._values.pop(key, None)

    __setitem__ = set

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._thunks[key]()
        return self._values[key]

    # `Mapping`'s own `in` would call the thunk, and its `get` would hide a thunk's `KeyError`.
    def __contains__(self, key: object) -> bool:
        return key in self._thunks

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._thunks else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._thunks)

    def __len__(self) -> int:
        return len(self._thunks)

    def __repr__(self) -> str:
        shown = (
            f"{k}={self._values[k]!r}" if k in self._values else f"{k}=<pending>" for k in self
        )
        return f"LazyDict({', '.join(shown)})"
