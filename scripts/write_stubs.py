"""Writes `twins.pyi`, through which editors see each twin's arguments and docstring.

Run it with the newest Keras: python -m scripts.write_stubs
"""

import pathlib
import subprocess
import sys
import textwrap

from tfgradkit.optimizers import twins
from tfgradkit.optimizers.live import names

STUB = pathlib.Path(twins.__file__).with_suffix(".pyi")
HEAD = """\
# Written by scripts/write_stubs.py.

from collections.abc import Sequence
from typing import Any

import keras

from tfgradkit.clipping import Clipper
from tfgradkit.optimizers.mixin import GradientMixin
from tfgradkit.optimizers.specs import WeightSpec

TWINS: dict[str, type[GradientMixin]]
"""


def declaration(parameter, live):
    if parameter.kind is parameter.VAR_KEYWORD:
        return "**kwargs: Any"
    annotation = parameter.annotation
    if annotation is parameter.empty:
        plain = isinstance(parameter.default, (bool, int, float)) and parameter.name not in live
        annotation = type(parameter.default).__name__ if plain else "Any"
    return f"{parameter.name}: {annotation} = {parameter.default!r}"


def stub_class(name, twin):
    parameters = list(twin.__signature__.parameters.values())
    live = {"learning_rate", *names(twin)}
    positional = [declaration(p, live) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    rest = [declaration(p, live) for p in parameters[len(positional) :]]
    arguments = ", ".join(["self", *positional, "*", *rest])
    body = f'"""{twin.__doc__}\n"""\n\ndef __init__({arguments}) -> None: ...\n'
    return f"class {name}(GradientMixin, keras.optimizers.{name}):\n{textwrap.indent(body, '    ')}"


if __name__ == "__main__":
    classes = [stub_class(*item) for item in twins.TWINS.items()]
    STUB.write_text("\n".join([HEAD, f"__all__ = {list(twins.TWINS)}", *classes]))
    for command in (["format"], ["check", "--fix"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", STUB], check=True)
