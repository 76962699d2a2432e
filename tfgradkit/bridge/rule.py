"""How a decision reaches the weights: weight decay, and then the update rule."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
from keras import ops, optimizers

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import packed
from tfgradkit.bridge.gradients import as_native
from tfgradkit.bridge.precise import Precise
from tfgradkit.core.live import Bounded
from tfgradkit.engine import packing
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.guard import Decision
from tfgradkit.engine.plan import Plan, Settings

# These treat each element alone, so some rows of a weight will do as a weight.
_ELEMENTWISE = {
    "Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD",
    "ScheduleFreeAdamW",
}  # fmt: skip


class Rule:
    def __init__(
        self,
        optimizer: keras.Optimizer,
        plan: Plan,
        replicas: backend.Replicas,
        weights: Mapping[int, Precise],
        slots: Mapping[int | None, Mapping[str, keras.Variable]],
        packed_slots: Mapping[int, Mapping[str, packed.PackedSlot]],
    ) -> None:
        """`slots` are by position and name; those under `None` are no one weight's."""
        self._optimizer, self._plan, self._replicas = optimizer, plan, replicas
        self._weights, self._slots, self._packed = weights, slots, packed_slots
        self._elementwise = any(kind.__name__ in _ELEMENTWISE for kind in type(optimizer).__mro__)
        self._divides_by_rate = isinstance(optimizer, optimizers.Ftrl)  # Warm-up starts it at 0.
        self.rate_in_effect: Array | None = None  # What hooks get as `learning_rate`.

    def apply(self, decisions: Sequence[Decision], has_hooks: bool) -> None:
        """`has_hooks` says that a user's code takes part, which then runs as it does in Keras."""
        moves = [
            x.applied & (x.rate != 0) if self._divides_by_rate else x.applied for x in decisions
        ]
        kernel = None if has_hooks or backend.inside_xla() else backend.find_kernel(self._optimizer)
        # An idling kernel spares a GPU the wait for the guard, unless it waits for ids anyway.
        is_dense = not any(part.rows for part in decisions[0].gradient.parts)
        idles = kernel and kernel.idle is not None and is_dense and not backend.is_eager()
        if has_hooks and self._packed:
            raise packed.refusal(self._optimizer)
        if has_hooks:
            backend.when(moves[0], lambda: self._through_hooks(decisions))
        elif idles or backend.inside_xla():
            self._directly(decisions, kernel, moves)
        else:
            backend.when(
                moves[0], lambda: self._directly(decisions, kernel, [None] * len(decisions))
            )

    def _directly(
        self,
        decisions: Sequence[Decision],
        kernel: backend.Kernel | None,
        gates: Sequence[Array | None],
    ) -> None:
        """One of Keras's own rules. With a gate that is false, it changes nothing."""

        def advance_shared_slots(decision: Decision, gate: Array | None) -> None:
            shared = list(self._slots[None].values())
            with backend.standing_in(shared, [gate] * len(shared)):
                _keras.run_update_rule(self._optimizer, [], [], decision.rate)

        if _keras.has_own_collective_step(self._optimizer):  # Nadam.
            self._replicas.run(advance_shared_slots, decisions, gates)
        self._replicas.each(self._step, decisions, [kernel] * len(gates), gates)

    def _step(self, decision: Decision, kernel: backend.Kernel | None, gate: Array | None) -> None:
        gradient, update_step = _known_now(decision), self._optimizer.update_step
        rates = _Rates(decision, gate)

        @functools.cache
        def fused(scale: float, dtype: object) -> Callable[..., object]:
            assert kernel
            return kernel.bind(dtype, rates.scaled(scale), decision.step, gate)

        def update(position: int, part: Part) -> None:
            weight, slots = self._weights[position], self._slots[position]
            scale = part.group.settings.learning_rate_scale
            rows = part.rows if part.rows and self._takes_rows(position) else None
            grad = as_native(part.values if rows else part.dense(), weight.weight)
            present, touched = _limits(gradient, position, part if rows is None else None)
            fuses = (
                kernel
                and not weight.weight.is_complex
                and slots.keys() >= set(kernel.slots.values())
            )
            whole = rows is None and present is None and touched is None
            if whole and weight.target is not None and (fuses or gate is None):
                target = weight.open(self._plan.arithmetic)
                self._decay(position, target, rates)
                if fuses:
                    fused(scale, grad.dtype)(target, slots, grad)
                else:
                    update_step(grad, target, rates.scaled(scale))
                return weight.close()
            gates = _gates(weight, slots, _both(gate, present), touched)
            cell = backend.Cell(weight.read(rows), gates[0], weight.weight)
            with backend.standing_in(list(slots.values()), gates[1:], rows):
                self._decay(position, cell, rates)
                update_step(grad, cell, rates.scaled(scale))
            return weight.write(cell.tensor, rows)

        if in_8_bits := [x for x in gradient.parts if self._is_packed(x)]:
            self._step_packed(gradient.but(parts=in_8_bits), rates, gate)
            gradient = gradient.but(parts=[x for x in gradient.parts if not self._is_packed(x)])
        for position, part in self._moving(gradient, gate).items():
            self._plan.at(part.group, update, position, part)

    def _is_packed(self, part: Part) -> bool:
        return part.group.positions[0] in self._packed

    def _step_packed(self, gradient: Gradient, rates: _Rates, gate: Array | None) -> None:
        stacked = [part for part in gradient.parts if part.group.stacked]
        settle, offset = gradient.settler(), packing.offset_at(rates.step)

        def update(position: int, part: Part) -> None:
            weight, slots = self._weights[position], list(self._packed[position].values())
            rate = rates.scaled(scale := part.group.settings.learning_rate_scale)
            decay = self._decay_of(position)
            decay = None if decay is None else rates.decay(decay, scale, "float32")

            def move(grad: Array, cell: Variable, *cells: Variable) -> None:
                if decay is not None:
                    cell.assign_sub(cell * decay)
                grad = grad if part.group.stacked else settle(Part(part.group, grad))
                lists = {slot.attribute: {position: x} for slot, x in zip(slots, cells)}
                with _keras.optimizer_with(self._optimizer, lists):
                    self._optimizer.update_step(grad, cell, rate)

            rows = part.rows if slots[0].axis and self._takes_rows(position) else None
            present, touched = _limits(gradient, position, part if rows is None else None)
            gates = _both(gate, present), _gates(weight, {}, None, touched)[0]
            grad = part.values if rows else part.dense()
            packed.update(weight, slots, move, grad, rows, gates, self._plan.arithmetic, offset)

        parts = {x.group.positions[0]: x for x in gradient.parts if not x.group.stacked}
        for position, part in (parts | gradient.but(parts=stacked).per_weight()).items():
            self._plan.at(part.group, update, position, part)

    def _through_hooks(self, decisions: Sequence[Decision]) -> None:
        """Any rule: Keras's own hooks, on real variables and dense gradients."""
        optimizer, replicas, settings = self._optimizer, self._replicas, self._plan.settings
        rates = _Rates(decisions[0], None)

        def begin(decision: Decision) -> tuple[dict[int, Array], list[tuple]]:
            gradient, grads, to_undo = _known_now(decision), {}, []
            for position, part in self._moving(gradient, None).items():
                weight, slots = self._weights[position], self._slots[position]
                grads[position] = as_native(part.dense(), weight.weight)
                target = weight.open(self._plan.arithmetic)
                gates = _gates(weight, slots, *_limits(gradient, position, part))
                pairs = zip([target, *slots.values()], gates)
                to_undo += [(x, backend.read(x), gate) for x, gate in pairs if gate is not None]
                if settings[position].weight_decay is not None:
                    self._decay(position, target, rates)
            return grads, to_undo

        def end(to_undo: list[tuple]) -> None:
            for variable, before, gate in to_undo:
                backend.assign(variable, ops.where(gate, backend.read(variable), before))
            for position in targets:
                self._weights[position].close()

        def at_own_rate(grad: Array, variable: Variable, rate: Array) -> object:
            return update_step(grad, variable, rate * scales[key(variable)])

        grads, to_undo = zip(*replicas.each(begin, decisions))
        targets = {position: self._weights[position].target for position in grads[0]}
        key, update_step = _keras.variable_key, optimizer.update_step
        scales = {key(x): settings[i].learning_rate_scale for i, x in targets.items()}
        for scale in dict.fromkeys(scales.values()):
            alike = (scale, None)
            decayed = [x for i, x in targets.items() if _decay_settings(settings[i]) == alike]
            with self._at_rate(rates.scaled(scale)):
                replicas.run(functools.partial(_keras.run_weight_decay, optimizer, decayed))
        patches = {} if set(scales.values()) <= {1} else {"update_step": at_own_rate}
        rule = functools.partial(_keras.run_update_rule, optimizer)
        with self._at_rate(rates.scaled(1)), _keras.optimizer_with(optimizer, patches):
            variables = list(targets.values())
            replicas.run(lambda own: rule(list(own.values()), variables, rates.scaled(1)), grads)
        replicas.each(end, to_undo)

    def _moving(self, gradient: Gradient, gate: Array | None) -> dict[int, Part]:
        parts = gradient.per_weight(gate)
        if not self._divides_by_rate:
            return parts
        return {i: x for i, x in parts.items() if x.group.settings.learning_rate_scale}

    def _decay(self, position: int, target: Variable, rates: _Rates) -> None:
        scale, decay = _decay_settings(self._plan.settings[position])
        if decay is None and _keras.has_own_decay(self._optimizer):  # Muon.
            with self._at_rate(rates.scaled(scale)):
                _keras.run_weight_decay(self._optimizer, [target])
        elif (decay := self._decay_of(position)) is not None:
            target.assign_sub(target * rates.decay(decay, scale, target.dtype))

    def _decay_of(self, position: int) -> float | Array | Bounded | None:
        decay = self._plan.settings[position].weight_decay
        if decay is None and self._optimizer.weight_decay is not None:
            decays = _keras.decays(self._optimizer, self._weights[position].variable)
            decay = self._optimizer.weight_decay if decays else None
        return None if isinstance(decay, int | float) and not decay else decay

    def _takes_rows(self, position: int) -> bool:
        """Whether updating only a sparse gradient's rows gives the result asked for."""
        rule = self._optimizer
        if self._plan.settings[position].lazy:
            return self._elementwise
        plain_descent = isinstance(rule, optimizers.SGD) and not self._slots[position]
        ignores_zeros = plain_descent or isinstance(rule, optimizers.Adagrad)
        return ignores_zeros and self._decay_of(position) is None

    @contextlib.contextmanager
    def _at_rate(self, rate: Array) -> Iterator[None]:
        self.rate_in_effect = rate
        try:
            yield
        finally:
            self.rate_in_effect = None


class _Rates:
    """The numbers that follow from one update's rate, each computed once."""

    def __init__(self, decision: Decision, gate: Array | None) -> None:
        rate = decision.rate if gate is None else ops.where(gate, decision.rate, 0)
        self._known: dict[object, Array] = {1: rate}
        self.step = decision.step

    def scaled(self, scale: float) -> Array:
        if scale not in self._known:
            self._known[scale] = self._known[1] * scale
        return self._known[scale]

    def decay(self, decay: float | Array | Bounded, scale: float, dtype: object) -> Array:
        if (key := (id(decay), scale, dtype)) not in self._known:
            rate = backend.exactly_as(self.scaled(scale), dtype)
            decay = decay.read(self.step)[1] if isinstance(decay, Bounded) else decay
            self._known[key] = backend.exactly_as(decay, dtype) * rate
        return self._known[key]


def _decay_settings(settings: Settings) -> tuple[float, float | Bounded | None]:
    return settings.learning_rate_scale, settings.weight_decay


def _known_now(decision: Decision) -> Gradient:
    """The clipped gradient; eagerly, with nothing left to find out about which weights have one."""
    gradient = decision.clipped
    assert gradient
    if gradient.earlier is None or not backend.is_eager():
        return gradient
    return gradient.but(given=np.asarray(gradient.present), earlier=None)


def _limits(
    gradient: Gradient, position: int, densified: Part | None
) -> tuple[Array | None, Array | None]:
    """Whether a weight may change, and which of its rows; `None` where nothing forbids it."""
    has = gradient.has(position)
    lazy_rows = densified and densified.group.settings.lazy and densified.rows
    touched = lazy_rows.mask() if lazy_rows else gradient.touched.get(position)
    return None if has is True else has, touched


def _gates(
    weight: Precise,
    slots: Mapping[str, keras.Variable],
    gate: Array | None,
    touched: Array | None,
) -> list[Array | None]:
    """A gate for the weight, and then for each slot. Only those of its shape have its rows."""
    shape, by_row = weight.variable.shape, gate
    if touched is not None:
        by_row = _both(gate, ops.reshape(touched, [-1] + [1] * (len(shape) - 1)))
    return [by_row, *(by_row if slot.shape == shape else gate for slot in slots.values())]


def _both(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else second if first is None else first & second
