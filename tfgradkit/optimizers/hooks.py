"""Which of Keras's methods a user's class overrides, and whether the pipeline can honour that."""

from collections.abc import Iterable, Sequence

import keras

_LIBRARIES = ("keras", "tensorflow", "tfgradkit", "builtins")
# The pipeline does the work of these itself, so an override would never run.
_NEVER_CALLED = {
    "_all_reduce_sum_gradients",
    "_backend_apply_gradients",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_reset_gradient_accumulators",
    "_check_variables_are_known",
    "_filter_empty_gradients",
    "_overwrite_model_variables_with_average_value",
    "_overwrite_variable_with_gradient",
    "_overwrite_variables_directly_with_gradients",
}
# The mixin's versions of these do not call `super()`, so an override runs only ahead of them.
_REPLACED = {"apply", "iterations", "load_own_variables", "save_own_variables", "set_weights"}
_ADDED = {
    "add_observer", "clip", "flush", "last_skip", "lazy", "max_consecutive_skips",
    "raise_if_stalled", "skipped_steps", "slot_dtype", "weight_specs",
}  # fmt: skip
CLIPPING = {"_clip_gradients", "_clip_by_norm"}
AVERAGING = "_update_model_variables_moving_average"
# Overriding only these leaves the update rule Keras's own.
_AROUND_THE_RULE = {
    *_REPLACED, *CLIPPING, AVERAGING, "apply_gradients", "exclude_from_weight_decay",
    "finalize_variable_values", "from_config", "get_config", "learning_rate", "scale_loss",
    "stateless_apply", "variables", "_get_current_learning_rate", "_use_weight_decay",
}  # fmt: skip
# These give a rule its name in a saved file, so the list cannot change.
_NAMING = {
    "build", "update_step", "assign", "assign_add", "assign_sub", "_backend_update_step",
    "_apply_weight_decay",
}  # fmt: skip


def _package(owner: type, name: str) -> str:
    module = getattr(vars(owner)[name], "__module__", None) or owner.__module__
    return module.partition(".")[0]


def overridden(classes: Iterable[type], cls: type) -> set[str]:
    """The methods of Keras's classes among the bases of `cls` that a user's `classes` define."""
    own = [kind for kind in cls.__mro__ if kind.__module__.startswith("keras.")]
    return {
        name
        for kind in classes
        for name in vars(kind)
        if not name.startswith("__")
        and _package(kind, name) not in _LIBRARIES
        and any(callable(x := vars(k).get(name)) or isinstance(x, property) for k in own)
    }


class Hooks:
    """The overrides of one optimizer, which include methods assigned to the instance."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        cls = type(optimizer)
        self._of_class, self._instance = overridden(cls.__mro__, cls), vars(optimizer)
        owner, package = next(
            (kind, package)
            for kind in cls.__mro__
            for name in sorted(_NAMING & vars(kind).keys())
            if (package := _package(kind, name)) != "tfgradkit"
        )
        self.rule_class = owner.__name__
        self.rule_name = self.rule_class if package == "keras" else "custom"

    def cover(self, names: Iterable[str]) -> bool:
        return any(name in self._of_class or name in self._instance for name in names)

    @property
    def in_rule(self) -> bool:
        """Whether a user's code takes part in weight decay or the update rule."""
        return bool(self._of_class - _AROUND_THE_RULE) or self.cover(_NAMING)


def clash(cls: type, names: list[str]) -> TypeError:
    return TypeError(
        f"{cls.__name__} has its own {names}, and so has `gk.GradientMixin`. Rename the former."
    )


def let_own_names_through(cls: type, mixin: type) -> None:
    """A rule that has its own `reset` or `slots` keeps it, as it does without the mixin."""
    order: Sequence[type] = cls.__mro__
    for name in ("reset", "slots"):
        owners = [kind for kind in order if name in vars(kind)]
        if owners[0] is mixin and owners[1:]:
            setattr(cls, name, vars(owners[1])[name])


def check_bases(cls: type, mixin: type) -> None:
    """Refuses a class whose code the pipeline would skip."""
    order: Sequence[type] = cls.__mro__
    if any(kind.__name__ in ("LossScaleOptimizer", "MultiOptimizer") for kind in order):
        raise TypeError("`gk.GradientMixin` goes on the update rule, not on a wrapper of one.")
    if names := sorted(overridden(order, cls) & _NEVER_CALLED):
        raise TypeError(
            f"{cls.__name__} overrides {names}, whose work tfgradkit's pipeline does, so that code "
            "would never run. Change gradients in `apply` or in a `gk.clipping.Clipper`, and "
            "weights in `update_step`."
        )
    for kind in order[order.index(mixin) + 1 :]:
        if names := sorted(_ADDED & vars(kind).keys()):
            raise clash(kind, names)
        if names := sorted(overridden([kind], cls) & _REPLACED):
            raise TypeError(
                f"{kind.__name__} overrides {names}, which would never run behind the pipeline. "
                f"List it first: `class {cls.__name__}({kind.__name__}, gk.GradientMixin)`."
            )
