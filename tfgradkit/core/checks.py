"""Checks of settings, with errors that say what was received and what is expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

import tensorflow as tf


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    infinite: bool = False,
) -> float:
    """`value` as a float, if it is a real number within the bounds."""
    fits = (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and (math.isfinite(value) or (infinite and math.isinf(value)))
        and (above is None or float(value) > above)
        and (at_least is None or float(value) >= at_least)
        and (below is None or float(value) < below)
        and (at_most is None or float(value) <= at_most)
    )
    if not fits:
        bounds = {"above": above, "of at least": at_least, "below": below, "of at most": at_most}
        expected = " and".join(f" {word} {x:g}" for word, x in bounds.items() if x is not None)
        kind = "a number" if infinite else "a finite number"
        raise ValueError(f"`{name}` must be {kind}{expected}. Received: {name}={value!r}")
    return float(value)


def integer(name: str, value: Any, *, at_least: int, at_most: int | None = None) -> int:
    """`value` as an int; a whole float such as `4e3` will do."""
    if not number(name, value, at_least=at_least, at_most=at_most).is_integer():
        raise ValueError(f"`{name}` must be a whole number. Received: {name}={value!r}")
    return int(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}. Received: {name}={value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def after_asserting(condition: tf.Tensor, value: tf.Tensor, *message: Any) -> tf.Tensor:
    """`value`, once a graph has checked `condition`. The message stays off a GPU's normal path."""

    def fail() -> tf.Tensor:
        with tf.control_dependencies([tf.debugging.Assert(False, list(message), summarize=32)]):
            return tf.identity(value)

    return tf.cond(condition, lambda: value, fail)


def listed(names: Collection[str], limit: int = 8) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(name) for name in list(names)[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")
