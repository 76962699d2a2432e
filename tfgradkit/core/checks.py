"""Checks of settings, with errors that say what was received and what is expected."""

import math
import numbers
from collections.abc import Collection

import keras


def number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    infinite: bool = False,
) -> float:
    """`value` as a float, if it is a real number within the bounds."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    real = float(value) if is_real else math.nan  # type: ignore[arg-type]
    fits = (
        (math.isfinite(real) or (infinite and math.isinf(real)))
        and (above is None or real > above)
        and (at_least is None or real >= at_least)
        and (below is None or real < below)
        and (at_most is None or real <= at_most)
    )
    if not fits:
        bounds = {"above": above, "of at least": at_least, "below": below, "of at most": at_most}
        expected = " and".join(f" {word} {x:g}" for word, x in bounds.items() if x is not None)
        kind = "a number" if infinite else "a finite number"
        raise ValueError(f"`{name}` must be {kind}{expected}. Received: {name}={value!r}")
    return real


def is_array(value: object) -> bool:
    """Whether it is a tensor or a variable, and so is read at each step."""
    return isinstance(value, keras.Variable) or keras.ops.is_tensor(value)


def integer(name: str, value: object, *, at_least: int, at_most: int | None = None) -> int:
    """`value` as an int; a whole float such as `4e3` will do."""
    whole = number(name, value, at_least=at_least, at_most=at_most)
    if not whole.is_integer():
        raise ValueError(f"`{name}` must be a whole number. Received: {name}={value!r}")
    return int(whole)


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}. Received: {name}={value!r}")
    return value


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def listed(names: Collection[str], limit: int = 8) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(name) for name in list(names)[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")
