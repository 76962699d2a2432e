"""The pipeline. Read `apply`, `__step` and `__update`, in that order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.clipping import Clipper
from tfgradkit.clipping.base import OwnedClipper, read_state, write_state
from tfgradkit.core import checks
from tfgradkit.core.archive import Store
from tfgradkit.engine.gradient import Gradient
from tfgradkit.engine.guard import Decision, Observer, decide
from tfgradkit.engine.window import as_piece
from tfgradkit.optimizers import (
    arguments,
    averaging,
    calls,
    hooks,
    live,
    migration,
    window,
)
from tfgradkit.optimizers.choices import Choices
from tfgradkit.optimizers.guard import Skip
from tfgradkit.optimizers.parts import Parts
from tfgradkit.optimizers.specs import WeightSpec
from tfgradkit.optimizers.stages import Stages

if TYPE_CHECKING:
    from tfgradkit.optimizers.loss_scale import DynamicScale


class GradientMixin(keras.Optimizer):
    """Gives any Keras optimizer the single-device, single-batch update, with a guard against NaN.

    Use it as `class Mine(gk.GradientMixin, AnyKerasOptimizer)`. It takes that optimizer's
    arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.

    Example:
        >>> class Mine(gk.GradientMixin, keras.optimizers.SGD):
        ...     pass
        >>> weight = tf.Variable([0.0, 0.0])
        >>> Mine(1.0, clip=gk.clipping.ClipByGlobalNorm(5.0)).apply([[6.0, 8.0]], [weight])
        >>> weight.numpy().tolist()
        [-3.0, -4.0]
    """

    built: bool
    # Private names have two underscores, so that they cannot clash with those of a user's rule.
    __building = False
    __stages: Stages = None  # type: ignore[assignment]

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Refuses code that would be skipped, and puts the pipeline's build around the rule's."""
        super().__init_subclass__(**kwargs)
        hooks.check_bases(cls, GradientMixin)
        hooks.let_own_names_through(cls, GradientMixin)
        if not hasattr(build := cls.build, "is_wrapped"):

            @functools.wraps(build)
            def wrapped(self: GradientMixin, *args: Any, **kwargs: Any) -> None:
                # Rules differ in what they call their first argument.
                variables, *rest = args or [kwargs.pop(next(iter(kwargs)))]
                self.__build_around(lambda own: build(self, own, *rest, **kwargs), list(variables))

            if "build" not in vars(cls):  # It must not pass for the class's own override.
                wrapped.__module__ = __name__
            wrapped.is_wrapped = True  # type: ignore[attr-defined]
            cls.build = wrapped  # type: ignore[method-assign]

    def __init__(
        self,
        *args: object,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        # Set first, and the parts made on first use, as a rule's constructor may call any method.
        own = arguments.checked(clip, max_consecutive_skips, weight_specs, lazy, slot_dtype)
        choices = Choices(**kwargs.pop("choices", {}))  # Only a config has them.
        self.__dict__.update(own, _GradientMixin__choices=choices)
        with backend.steady_names():
            given, named = live.disguised(self, super().__init__, args, kwargs)
            super().__init__(*given, **named)
            self.__parts.variables()
        arguments.check(self, own, self.__parts.hooks)
        self.__parts.saver.origin.note_rate()

    @functools.cached_property
    def __parts(self) -> Parts:
        return Parts(self)

    # The pipeline

    @backend.unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Grad, Variable]],
        *,
        weight: float | Array | None = None,
    ) -> keras.Variable:
        """As `apply`, for pairs of gradient and variable. Returns `iterations`."""
        pairs = list(grads_and_vars)
        with calls.carrying(self, count=weight):
            return super().apply_gradients(pairs) if pairs else self.iterations

    @backend.unconverted
    def apply(
        self,
        grads: Sequence[Grad],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        weight: float | Array | None = None,
    ) -> None:
        """Takes one piece of an update's gradient, and applies the update if that completes it.

        Args:
            grads: Tensors, `tf.IndexedSlices` or `None`s.
            trainable_variables: Their variables; by default, those it was built with.
            weight: The piece's count n of examples or tokens. With it, `grads` are those of the
                piece's own mean loss, and the update uses Σng / Σn over replicas and window.
                Without it, Keras's convention holds: sum over replicas, mean over the window.
        """
        if not (grads := list(grads)):
            return
        self.__parts.replicas.check_in_replica()
        self.__parts.guard.covers_model = calls.note(self)
        variables = self.__ready_for(trainable_variables)
        plan, extras = self.__stages.plan, calls.extras_for(self)
        entries = gradients.by_position(plan, grads, variables)
        if not self.__stages.window:  # Within a window, a call that lacks some is ordinary.
            calls.warn_of_missing(plan, grads, variables)
        calls.warn_of_dense_tables(plan, entries, self.lazy)
        call = (entries, extras.count if weight is None else weight)
        with backend.step_scope():
            step = functools.partial(self.__step, extras.scale)
            self.__parts.replicas.merge(step, call, plan.device)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Array],
        grads: Sequence[Grad],
        trainable_variables: Sequence[Array],
        *,
        weight: float | Array | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """On JAX: `apply` as a pure function, from values to the new weights and `variables`."""
        with calls.carrying(self, count=weight):
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def __step(
        self, scale: DynamicScale | None, given: list[tuple[list[Grad], float | Array | None]]
    ) -> None:
        """Each call, once for all replicas: make the pieces, and add them to the window."""
        stages, each = self.__stages, self.__parts.replicas.each
        entries, counts = zip(*given)
        pieces = each(functools.partial(self.__piece, scale), entries, counts)
        window.overwrite(stages.plan, self.__parts.replicas, entries, stages.window)
        if accumulator := stages.window:
            calls_so_far = each(accumulator.add, each(self.__parts.counts.confirmed, pieces))[0]
            due = calls_so_far >= int(self.gradient_accumulation_steps)
            self.__close_window(accumulator, scale, due, pieces)
        else:
            self.__update(scale, pieces)

    def __piece(
        self, scale: DynamicScale | None, entries: list[Grad], count: float | Array | None
    ) -> Gradient:
        """One replica's gradient: packed, with repeated rows summed, unscaled, and counted."""
        gradient = gradients.pack(self.__stages.plan, entries)
        if scale is None and (fixed := self.loss_scale_factor) is not None:
            fixed = gradient.number(fixed) if checks.is_array(fixed) else float(fixed)
            gradient = gradient.but(factor=1 / fixed)
        combines = self.__parts.replicas.count > 1 or self.__stages.window is not None
        gradient = self.__parts.counts.counted(gradient, count, combines)
        return as_piece(gradient) if combines and self.__parts.measures_pieces() else gradient

    def __close_window(
        self,
        accumulator: window.Accumulator,
        scale: DynamicScale | None,
        due: Array,
        last: Sequence[Gradient | None],
    ) -> None:
        def content(piece: Gradient | None) -> Gradient:
            mean = accumulator.content(piece)
            return mean if self.__parts.measures_pieces() else mean.but(pieces=None)

        backend.when(due, lambda: self.__update(scale, self.__parts.replicas.each(content, last)))

    def __update(self, scale: DynamicScale | None, pieces: list[Gradient]) -> None:
        """Each update. A list has an entry for each replica."""
        stages, each = self.__stages, self.__parts.replicas.each
        rate, has_hooks = backend.as_tensor(self.learning_rate), self.__parts.hooks.in_rule
        settings, rate = live.for_update(self, rate, has_hooks)
        with _keras.optimizer_with(self, settings):
            # All-reduce, measure, clip and guard. From here on, a skip changes nothing.
            wholes = self.__parts.replicas.mean(pieces)
            decisions = each(functools.partial(self.__decide, rate), wholes)
            for observer in self.__parts.observers:
                self.__parts.replicas.first(observer.observe, decisions)

            # Weight decay and the update rule, constraints, and the average.
            stages.rule.apply(decisions, has_hooks)
            each(functools.partial(averaging.constrain, stages.weights), decisions)
            if self.use_ema:
                self.__average(decisions)

        # Count the step or the skip.
        routine = each(functools.partial(self.__conclude, scale), decisions)
        written = [*(stages.window.variables if stages.window else ())]
        written += scale.variables if scale else ()
        self.__parts.guard.record(decisions, routine, self.max_consecutive_skips, written)

    def __decide(self, rate: Array, gradient: Gradient) -> Decision:
        stages = self.__stages
        if self.__parts.replicas.count > 1:
            gradient = self.__parts.counts.confirmed(gradient, may_raise=False)
        of_keras = arguments.keras_clippers(self, self.__parts.hooks)
        clippers = [*stages.clippers, *(OwnedClipper(x, None, 0) for x in of_keras)]
        decision, histories = decide(
            gradient,
            clippers,
            [read_state(clipper.state) for clipper in clippers],
            lambda position: stages.weights[position].readable(),
            backend.read(self._iterations),
            rate,
        )
        for clipper, history in zip(clippers, histories):
            write_state(clipper.state, history)
        return decision

    def __average(self, decisions: list[Decision]) -> None:
        replicas, pairs = self.__parts.replicas, (self.__stages.weights, self.__stages.averages)
        if self.__parts.hooks.cover([hooks.AVERAGING]):
            update = functools.partial(getattr(self, hooks.AVERAGING), self._trainable_variables)
            backend.when(decisions[0].applied, lambda: replicas.run(update))
        else:
            replicas.each(lambda x: averaging.average(self.ema_momentum, *pairs, x), decisions)
        if period := self.ema_overwrite_frequency:
            replicas.each(lambda x: averaging.overwrite(period, *pairs, x), decisions)

    def __conclude(self, scale: DynamicScale | None, decision: Decision) -> Array:
        """Returns whether a skip would be a loss scaler's routine."""
        if self.__stages.window:
            self.__stages.window.close()
        backend.assign(
            self._iterations, decision.step + ops.cast(decision.applied, decision.step.dtype)
        )
        return scale.adjust(decision) if scale else ops.convert_to_tensor(False)

    @backend.unconverted
    def flush(self) -> None:
        """Applies a part-filled window. Windows run on across epochs; `fit` flushes at its end."""
        if not self.built or not (accumulator := self.__stages.window):
            return
        scale = calls.extras_for(self).scale

        def close(nothing: list[None]) -> None:
            self.__close_window(accumulator, scale, backend.read(accumulator.calls) > 0, nothing)

        if not backend.is_eager() or backend.peek(accumulator.calls):
            self.__parts.replicas.merge(close, None, self.__stages.plan.device)

    @backend.unconverted
    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Flushes, checks for a stall, and with `use_ema` replaces weights by their averages."""
        self.__parts.undo_swap()
        self.flush()
        if backend.is_eager():
            self.raise_if_stalled()
        super().finalize_variable_values(var_list)

    def _overwrite_model_variables_with_average_value(self, variables: Sequence[Variable]) -> None:
        if stages := self.__stages:
            named = set(map(stages.position, variables))
            averages = {i: x for i, x in stages.averages.items() if i in named}
            averaging.finalize(self._iterations, stages.weights, averages)

    def _all_reduce_sum_gradients[T](self, grads_and_vars: T) -> T:
        return grads_and_vars  # The pipeline has done that.

    # The state

    def slots(self, weight: Variable) -> dict[str, Array]:
        """That weight's slots by name, as float tensors, whatever form they are held in.

        Example:
            >>> weight, optimizer = tf.Variable(0.0), gk.optimizers.SGD(1.0, momentum=0.5)
            >>> optimizer.apply([2.0], [weight])
            >>> float(optimizer.slots(weight)["momentum"])
            -2.0
        """
        if not self.built:
            raise ValueError(
                "The optimizer has no slots until it is built. Take a step, or call "
                "`optimizer.build(variables)` first."
            )
        return self.__stages.slot_values(self.__stages.plan.position(weight))

    @backend.unconverted
    def reset(self) -> None:
        """Goes back to the state just after the build, in place, so traced steps go on working.

        The weights stay as they are. Slots, counts, the window and clippers' histories start
        afresh, and the rate is again the one that it was built with.
        """
        self.__parts.reset()

    # The guard and the observers

    @property
    def skipped_steps(self) -> keras.Variable:
        """The number of updates skipped."""
        return self.__parts.guard.skipped_steps

    @property
    def last_skip(self) -> Skip | None:
        """The latest skip's `step` and the `paths` of the weights at fault, or `None`."""
        return self.__parts.guard.last_skip() if self.built else None

    def raise_if_stalled(self) -> None:
        """Gives the warning or error that a step compiled with XLA could not. Call it eagerly."""
        if self.built:
            step = int(backend.peek(self._iterations))
            self.__parts.guard.raise_if_stalled(step, self.max_consecutive_skips)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Shows `observer` each update of steps traced from now on. Returns what undoes that."""
        return self.__parts.add_observer(observer)

    # Building

    @backend.unconverted
    def __build_around(
        self, build_rule: Callable[[list[Variable]], None], variables: list[Variable]
    ) -> None:
        """Every class's `build` comes here, so the outermost runs the others inside this one."""
        if self.__building:
            build_rule(variables)
        elif not self.built:
            self.__stages, self.__building = Stages(self, variables, self.__choices), True
            try:
                with _keras.optimizer_with(self, live.for_build(self)):
                    self.__parts.build(self.__stages, build_rule)
            finally:
                self.__building = False
            self.built = True
            self.__parts.saver.resume()
            self.__stages.fill(self.__parts.replicas, in_step=False)

    def __ready_for(self, variables: Sequence[Variable] | None) -> list[Variable]:
        if variables is None and not self.built:
            raise ValueError(
                "Gradients came without variables, to an optimizer that is not built. Pass the "
                "variables, or call `optimizer.build(variables)` first."
            )
        variables = list(self._trainable_variables if variables is None else variables)
        if not self.built:
            self.build(variables)
        self.__parts.saver.resume()
        self.__stages.fill(self.__parts.replicas, in_step=True)
        return variables

    def add_variable(self, *args: Any, **kwargs: Any) -> keras.Variable:
        variable = super().add_variable(*args, **kwargs)
        if self.__stages and not self.__building:
            self.__parts.add_later(variable)
        return variable

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: object = "zeros"
    ) -> keras.Variable:
        make = functools.partial(super().add_variable_from_reference, name=name)
        make = make if initializer == "zeros" else functools.partial(make, initializer=initializer)
        if not self.__building:
            return make(reference_variable)
        return self.__stages.add_slot(make, reference_variable, name or "var")

    def _var_key(self, variable: Variable) -> Hashable:
        key = super()._var_key(_keras.backing(variable))
        return self.__stages.aliases.get(key, key) if self.__stages else key

    # Settings

    def __setattr__(self, name: str, value: object) -> None:
        value = value.setting if isinstance(value, live.Disguised) else value
        if vars(self).get("built") and not self.__building:
            arguments.check_change(self, name, value, self.__stages)
        super().__setattr__(name, value)

    @property
    def iterations(self) -> keras.Variable:
        """The number of updates applied: not micro-batches, and not skipped updates."""
        return self._iterations

    @property
    def learning_rate(self) -> Array | keras.Variable:
        """The next update's rate. Assigning a number to a schedule rescales the schedule."""
        if (stages := self.__parts.stages) and stages.rule.rate_in_effect is not None:
            return stages.rule.rate_in_effect
        rate = super().learning_rate
        return self.__parts.rescaling.of(rate) if _keras.rate_variable(self) is None else rate

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        if callable(value) or _keras.rate_variable(self) is not None:
            super(GradientMixin, type(self)).learning_rate.fset(self, value)
            if callable(value):
                self.__parts.rescaling.log_scale.assign(0.0)
        else:
            self.__parts.rescaling.fit(super().learning_rate, value, self.iterations)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """As in Keras, and saved with the optimizer. Call it before the optimizer is built."""
        names = [var_names] if isinstance(var_names, str) else list(var_names or [])
        super().exclude_from_weight_decay(var_list, names)
        self.__choices.exclude_from_decay(var_list or [], names)

    def _use_weight_decay(self, variable: Variable) -> bool:
        position = self.__stages.position(variable)
        excluded = position is not None and not self.__stages.decays(position)
        return not excluded and super()._use_weight_decay(variable)

    def get_config(self) -> dict[str, Any]:
        return {**live.saved(self, super().get_config()), **arguments.config(self, self.__choices)}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict | None = None
    ) -> GradientMixin:
        config = dict(config)
        choices = Choices(**config.pop("choices", {}))
        with keras.saving.custom_object_scope(custom_objects or {}):
            optimizer = super().from_config(live.restored(config))
        optimizer.__choices, optimizer.__parts.saver.origin.from_config = choices, True
        return optimizer

    # Saving

    @property
    def variables(self) -> list[keras.Variable]:
        """All the state: a stock optimizer's variables, in its order, and then the pipeline's."""
        return [*super().variables, *self.__parts.variables()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Assigns a value to each of `variables`, or takes over a stock optimizer's."""
        self.__parts.set_values(weights, stock_count=len(super().variables))

    def save_own_variables(self, store: Store) -> None:
        self.__parts.saver.archive().write(store)

    def load_own_variables(self, store: Store) -> None:
        if archive := migration.find_state(store, self):
            self.__parts.saver.offer(archive)

    def __repr__(self) -> str:
        return super().__repr__() + backend.ON_CHECKPOINTS

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: object) -> dict:
        children = backend.foreign_children(super()._trackable_children())
        if save_type == "checkpoint":
            return {**children, **self.__parts.nodes.saved()}
        variables = list(map(_keras.backing, self.variables))
        return {**children, "_variables": variables, "_host": self.__parts.guard.host.reachable}

    def _lookup_dependency(self, name: str, cached_dependencies: dict | None = None) -> object:
        # Only a restore passes the cache; setting an attribute looks it up too.
        stand_ins = {} if cached_dependencies is None else self.__parts.nodes.stand_ins()
        if name in stand_ins:
            return stand_ins[name]
        return super()._lookup_dependency(name, cached_dependencies)


def parts_of(optimizer: GradientMixin) -> Parts:
    """For the loss scaler and the train function, which work with the pipeline's parts."""
    return optimizer._GradientMixin__parts
