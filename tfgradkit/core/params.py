"""Reading settings from a flat mapping whose values may be text."""

import argparse
from collections.abc import Mapping
from configparser import ConfigParser

import numpy as np


class Params:
    def __init__(self, params: Mapping[str, object] | argparse.Namespace) -> None:
        self._values = vars(params) if isinstance(params, argparse.Namespace) else params
        if not isinstance(self._values, Mapping):
            raise ValueError(
                f"`params` must be a mapping or an `argparse.Namespace`. Received: {params!r}"
            )

    def switch(self, key: str) -> bool:
        """A missing or empty switch is off."""
        value = self._values.get(key)
        if isinstance(value, (bool, np.bool_, int, float)) and value in (0, 1):
            return bool(value)
        text = str(value).strip().lower()
        if text in ("", "none", "null"):
            return False
        if text not in ConfigParser.BOOLEAN_STATES:
            raise ValueError(f"`params[{key!r}]` must be true or false. Received: {value!r}")
        return ConfigParser.BOOLEAN_STATES[text]

    def number(self, key: str, needed_for: str) -> float:
        value = self._values.get(key)
        if value is None:
            raise ValueError(f"`params` lacks the key {key!r}, which {needed_for} needs. Add it.")
        try:
            number = float(str(value))
        except ValueError:
            number = np.nan
        if np.isnan(number):
            raise ValueError(f"`params[{key!r}]` must be a number. Received: {value!r}")
        return number
