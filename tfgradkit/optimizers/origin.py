"""Whether saved state is this optimizer's to take: its rule, its rate and its weights."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.core import holders
from tfgradkit.core.archive import Archive
from tfgradkit.core.weights import Weight, align
from tfgradkit.optimizers.arguments import Rescaling
from tfgradkit.optimizers.hooks import Hooks
from tfgradkit.optimizers.settings import describe_rate


class Origin:
    def __init__(self, optimizer: keras.Optimizer, hooks: Hooks, rescaling: Rescaling) -> None:
        self._optimizer, self._rescaling = optimizer, rescaling
        self._rule, self._class = hooks.rule_name, hooks.rule_class
        self.from_config = False  # A config has the rate that the saved run had come to.

    def note_rate(self) -> None:
        self._constructed_rate = self._rate_now()

    def _rate_now(self) -> str:
        source = _keras.rate_source(self._optimizer)
        log_scale = backend.known_value(_keras.backing(self._rescaling.log_scale))
        return describe_rate([source, log_scale] if log_scale else source)

    def header(self) -> dict[str, str]:
        return {"rule": self._rule, "class": self._class, "rate": self._constructed_rate}

    def other_rule(self, header: Mapping[str, Any]) -> str | None:
        """Why the state is another rule's, if it is."""
        if header.get("stock"):
            saved = _rule_named(header.get("name", ""))
            own = self._rule if saved and self._rule != "custom" else saved
        else:
            key = "class" if "class" in header else "rule"
            saved, own = header[key], self.header()[key]
        return None if saved == own else f"it is for the {saved} rule, not {own}"

    def other_rate(self, archive: Archive) -> str | None:
        """Why the state is that of a run with another rate. Before version 3, a file cannot say."""
        saved, own = archive.header.get("rate"), self._rate_now()
        is_same_run = self.from_config or saved == self._constructed_rate
        if saved in (None, own) or (is_same_run and self._has_reached_rate(archive)):
            return None
        both_numbers = saved.startswith('["') and own.startswith('["')
        rates = f"a rate of {saved[2:-2]}, not {own[2:-2]}"
        return (
            f"its optimizer was made with {rates if both_numbers else 'another schedule or rate'}"
        )

    def _has_reached_rate(self, archive: Archive) -> bool:
        """Whether the present rate is the one that the saved run had come to."""
        reached = archive.arrays.get("learning_rate")
        return reached is not None and describe_rate(np.asarray(reached)) == self._rate_now()

    def inherit(self, archive: Archive) -> None:
        """A reloaded model's files still show the rate that its run began with."""
        if self.from_config and self._has_reached_rate(archive):
            self._constructed_rate = archive.header.get("rate", self._constructed_rate)


def _rule_named(name: str) -> str | None:
    """The Keras rule whose instances get this name by default, as `adam_w_2` is AdamW's."""
    plain = re.sub(r"_\d+$|_", "", name).lower()
    for kind_name, kind in vars(keras.optimizers).items():
        if kind_name.lower() == plain and isinstance(kind, type) and kind is not keras.Optimizer:
            return next(x.__name__ for x in kind.__mro__ if "update_step" in vars(x))
    return None


def records(weights: Sequence[Weight]) -> list[dict[str, Any]]:
    """What tells each weight from the others in a later run."""

    def checksum(weight: Weight) -> dict[str, int]:
        if not backend.is_eager() or not backend.has_value(weight.variable):
            return {}
        return {"checksum": zlib.crc32(backend.first_entries(weight.variable, 256).tobytes())}

    return [weight.record() | checksum(weight) for weight in weights]


def placement(weights: Sequence[Weight]) -> dict[str, Any]:
    """For a header: where `weights` are in the largest model that holds them, if one does."""
    for model, places in holders.places(weights):
        return {"model_weights": len(model.weights), "places": places}
    return {}


def positions(header: Mapping[str, Any], weights: Sequence[Weight]) -> list[int] | None:
    """For each of `weights` its position among the saved ones; `None` unless each has one."""
    saved = header["weights"]
    for model, places in holders.places(weights):
        if "places" in header:
            old = header["places"] if header["model_weights"] == len(model.weights) else None
        else:
            old = align(records(gradients.describe(model.weights)), saved)
        if old is not None:
            index = {place: position for position, place in enumerate(old)}
            found = [index.get(place, -1) for place in places]
            pairs = zip(found, weights)
            fit = all(i >= 0 and saved[i]["shape"] == list(x.shape) for i, x in pairs)
            return found if fit else None
    return align(saved, records(weights))
