"""How the mixin builds its stages, and compiles them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.cells import local
from tfgradkit.core.creation import eagerly
from tfgradkit.core.observers import Observer
from tfgradkit.optimizers import pieces
from tfgradkit.optimizers.arguments import Arguments
from tfgradkit.optimizers.calls import Weighting
from tfgradkit.optimizers.guard import Guard
from tfgradkit.optimizers.replicas import Replicas
from tfgradkit.optimizers.stages import Stages

_FIXED_BY_BUILD = ("clip", "weight_specs", "lazy", "use_ema")


def _through_stages(build: Callable[[Any, list[Any]], None]) -> Callable[[Any, Any], None]:
    """Makes the outermost `build` create the stages, which call it back with stand-ins."""

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(build)
    def wrapper(self: Building, variables: Sequence[Any]) -> None:
        if self._building:
            build(self, list(variables))
        elif not self.built:
            self._build_stages(list(variables), functools.partial(build, self))

    return wrapper


class Building(Arguments):
    """The part of `GradientMixin` that creates its state and caches its functions."""

    _building = False
    _stages: Stages
    _observers: Sequence[Observer] = ()
    _functions: dict[Any, Callable[..., Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if any(kind.__module__.startswith("keras.") for kind in order[: order.index(Building)]):
            raise TypeError(
                f"`gk.GradientMixin` must come before the optimizer in the bases of {cls}."
            )
        if any(kind.__name__ in ("LossScaleOptimizer", "MultiOptimizer") for kind in order):
            raise TypeError("`gk.GradientMixin` goes on the update rule, not on a wrapper of one.")
        if "build" in vars(cls):
            cls.build = _through_stages(cls.build)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _keras.patch(self, _functions={})
        self._replicas = Replicas(_keras.strategy_of(self))
        self._guard = Guard(lambda: self.max_consecutive_skips, self._allocate)
        self._weighting = Weighting(self._replicas, self._allocate)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if name in own and not name.startswith("_") and own[name] is not value:
            toggles = name == "gradient_accumulation_steps" and bool(value) != bool(own[name])
            if own.get("built") and (name in _FIXED_BY_BUILD or toggles):
                raise ValueError(
                    f"`{name}` cannot change once the optimizer is built. Make a new one."
                )
            # A hyperparameter is a constant in the cached functions.
            own.get("_functions", {}).clear()
        super().__setattr__(name, value)

    @_through_stages
    def build(self, variables: Sequence[Any]) -> None:
        """Creates the optimizer's state for `variables`."""
        super().build(variables)

    def _build_stages(self, variables: list[Any], build_rule: Callable[[list[Any]], None]) -> None:
        def create() -> None:
            with _keras.patched(self, _building=True):
                self._stages = Stages(self, variables, build_rule, self._choices, self._allocate)
            self._guard.build(self._stages.layout, self._allocate)
            self.built = True

        self._replicas.create(create, local(variables[0], 0).device if variables else None)
        for observer in self._observers:
            self._bind(observer)
        self._after_build()

    def _after_build(self) -> None:
        """Runs after the build, and before each call."""

    def _build_for(self, variables: Sequence[Any] | None) -> list[Any]:
        if variables is None and not self.built:
            raise ValueError(
                "Gradients came without variables, to an optimizer that is not built. Pass the "
                "variables, or call `optimizer.build(variables)` first."
            )
        variables = _keras.weights_of(self) if variables is None else list(variables)
        if not self.built:
            self.build(variables)
        self._after_build()
        return variables

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Shows `observer` each update of steps traced from now on. Returns what undoes that."""

        def change(observers: list[Observer]) -> None:
            _keras.patch(self, _observers=observers)
            self._functions.clear()

        if self.built:
            self._bind(observer)
        change([*self._observers, observer])
        return lambda: change([other for other in self._observers if other is not observer])

    def _bind(self, observer: Observer) -> None:
        bind = functools.partial(observer.bind, self._stages.layout)
        eagerly(bind, local(self._stages.decays, 0).device)

    def _compiled(self, method: Any, *bound: Any, xla: bool = True) -> Callable[..., Any]:
        """A function for each optimizer and replica, or TensorFlow would warn of retracing."""
        key = (method, *bound)
        if key not in self._functions:
            own: Any = functools.partial(method, *bound)
            own.__name__ = method.__name__
            self._functions[key] = tf.function(own, jit_compile=xla, autograph=False)
        return self._functions[key]

    def _all_reduce(self, given: list[pieces.Piece], measure: bool) -> list[pieces.Piece]:
        share = self._compiled(self._stages.pieces.share)
        return pieces.all_reduce(self._replicas, given, functools.partial(share, measure=measure))

    @property
    def variables(self) -> list[keras.Variable]:
        """All the state, with each weight's slots as variables of their own, in Keras's order."""
        rate = _keras.rate_source(self)
        variables = [self.iterations, *([rate] if isinstance(rate, keras.Variable) else [])]
        if "_stages" in vars(self):
            variables += [slot.variable for slot in self._stages.slots]
            variables += [*self._stages.whole_variables(), self._guard.faults]
        counters = [self._guard.skipped_steps, self._guard.status, self._weighting.given]
        return [*variables, self._rate_scale, *counters]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Assigns a value to each of `variables`."""
        variables = self.variables
        expected, given = ([tuple(x.shape) for x in side] for side in (variables, weights))
        if not self.built or expected != given:
            raise ValueError(
                f"Expected a built optimizer, and values of the shapes of its {len(expected)} "
                f"`variables`. Received {len(given)} values, with built={self.built}."
            )
        for variable, value in zip(variables, weights):
            variable.assign(value)
        self._weighting.remember(bool(self._weighting.given.numpy()))
