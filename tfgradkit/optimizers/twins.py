"""A twin of every update rule that the installed Keras ships. `twins.pyi` shows them to editors."""

import inspect

import keras

from tfgradkit.core.config import register
from tfgradkit.optimizers.mixin import GradientMixin


def _is_rule(candidate: object) -> bool:
    base = keras.optimizers.Optimizer
    if not (isinstance(candidate, type) and issubclass(candidate, base)):
        return False
    return candidate.update_step is not base.update_step  # type: ignore[attr-defined]


def _signature(rule: type) -> inspect.Signature:
    """The rule's arguments, then the mixin's."""
    *own, rest = list(inspect.signature(rule.__init__).parameters.values())[1:]  # type: ignore[misc]
    added = inspect.signature(GradientMixin.__init__).parameters.values()
    return inspect.Signature([*own, *(p for p in added if p.kind is p.KEYWORD_ONLY), rest])


def _twin(rule: type) -> type:
    arguments = inspect.cleandoc(GradientMixin.__doc__ or "").partition("Args:")[2]
    doc = (
        f"`keras.optimizers.{rule.__name__}` with the pipeline of `gk.GradientMixin`.\n\n"
        "It takes the original's arguments, and these.\n\n"
        f"Args:{arguments.partition('Example:')[0]}"
    )
    members = {"__module__": __name__, "__doc__": doc.strip(), "__signature__": _signature(rule)}
    return register(type(rule.__name__, (GradientMixin, rule), members))


TWINS = {
    name: _twin(rule) for name, rule in sorted(vars(keras.optimizers).items()) if _is_rule(rule)
}
globals().update(TWINS)
__all__ = list(TWINS)
