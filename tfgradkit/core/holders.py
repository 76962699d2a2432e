"""Finding the models that hold some weights. Keras gives a weight no link to them."""

import gc
from collections.abc import Sequence
from typing import Any

import keras

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.core.weights import Weight, path_of


def living(base: type) -> list[Any]:
    """All instances. It searches the heap, which takes tens of milliseconds."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [x for x in gc.get_referrers(*set(kinds)) if issubclass(type(x), base)]


def _identities(variables: Sequence[Variable]) -> list[int]:
    return [id(_keras.backing(variable)) for variable in variables]


def holders(weights: Sequence[Weight], base: type = keras.Model) -> list[keras.Layer]:
    """The models that hold any of `weights`, the largest first."""
    wanted = set(_identities([weight.variable for weight in weights]))
    models = filter(_keras.is_constructed, living(base))
    found = [x for x in models if not wanted.isdisjoint(_identities(x.weights))]
    return sorted(found, key=lambda model: -len(model.weights))


def places(weights: Sequence[Weight]) -> list[tuple[keras.Model, list[int]]]:
    """Each model that holds all of `weights`, and where in `model.weights`, frozen ones counted."""
    found, own = [], _identities([weight.variable for weight in weights])
    for model in holders(weights):
        index = {identity: i for i, identity in enumerate(_identities(model.weights))}
        if index.keys() >= set(own):
            found.append((model, [index[identity] for identity in own]))
    return found


def frozen_paths(weights: Sequence[Weight]) -> list[str]:
    """Of the weights that are not trained for now, in the same models."""
    return [path_of(x) for model in holders(weights) for x in model.non_trainable_weights]
