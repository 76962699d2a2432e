"""Configs read off the constructor, so that a class lists its arguments once."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import keras

register = keras.saving.register_keras_serializable(package="tfgradkit")


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """A user's annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def constructor_arguments(instance: Any, *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """Each named argument of the constructor, from the attribute of the same name."""
    parameters = list(parameters_of(type(instance).__init__).values())[1:]
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    arguments = {}
    for name in named:
        if name in but:
            continue
        if not hasattr(instance, name):
            raise ValueError(
                f"{type(instance).__name__} cannot be saved: it has no attribute for its argument "
                f"`{name}`. Set `self.{name}` in `__init__`, or override `get_config`."
            )
        arguments[name] = getattr(instance, name)
    return arguments
