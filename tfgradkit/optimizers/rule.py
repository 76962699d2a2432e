"""Keras's own weight decay and update rule, run on blocks through stand-in variables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import cpu
from tfgradkit.core.cells import Cell, Virtual, local
from tfgradkit.core.gradient import Gradient, Part
from tfgradkit.core.layout import Block, Layout
from tfgradkit.optimizers.specs import Settings
from tfgradkit.optimizers.storage import Bank, OpenBank, read_rows, write_rows

# These treat each element alone, so a stack of weights, or some rows of one, will do as a weight.
_ELEMENTWISE = {
    "Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD",
    "ScheduleFreeAdamW",
}  # fmt: skip


def rule_name(optimizer: keras.optimizers.Optimizer) -> str:
    """The Keras class whose rule this is (AdamW's is Adam's), or "custom" for a user's own."""
    for kind in type(optimizer).__mro__:
        package = kind.__module__.partition(".")[0]
        if package != "tfgradkit" and any(hook in vars(kind) for hook in _keras.RULE_HOOKS):
            return kind.__name__ if package == "keras" else "custom"
    return "custom"


def is_elementwise(optimizer: keras.optimizers.Optimizer) -> bool:
    return rule_name(optimizer) in _ELEMENTWISE


def ignores_zeros(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether a gradient of 0 changes neither the weight nor its slots."""
    name = rule_name(optimizer)
    return name == "Adagrad" or (name == "SGD" and not optimizer.momentum)


class Rule:
    """Builds the rule on one stand-in per block, so that its slots take the blocks' shapes."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        build: Callable[[list[Any]], None],
        weights: Bank,
        settings: Sequence[Settings],
        not_its_own: Sequence[Any],
    ) -> None:
        self._optimizer, self._settings = optimizer, settings
        self._layout: Layout = weights.layout
        self._stand_ins = [self._stand_in(weights, block) for block in self._layout.blocks]
        self.owners: dict[int, Block] = {}
        self.rounds: dict[int, int] = {}
        self._build(build)
        others = {id(v) for v in (*not_its_own, _keras.step_counter(optimizer))}
        others.add(id(_keras.rate_source(optimizer)))
        self.variables = [v for v in _keras.tracked_variables(optimizer) if id(v) not in others]

    def _stand_in(self, weights: Bank, block: Block) -> keras.Variable:
        read = functools.partial(weights.current, block)
        value = self._named(Virtual(read, None, block.held_shape, block.compute_dtype), block)
        return _keras.VariableFacade(value, self._layout.weights[block.positions[0]].path)

    def _named(self, value: Virtual, block: Block) -> Any:
        """Keras finds a weight's slots by its key. A lone weight's stand-in has the weight's."""
        weight = self._layout.weights[block.positions[0]]
        _keras.set_variable_key(value, _keras.variable_key(weight.variable))
        value.name, value.path = _keras.backing(weight.variable).name, weight.path
        return value

    def _build(self, build: Callable[[list[Any]], None]) -> None:
        """Runs the rule's `build`, noting each slot's block, and the round that made it."""
        optimizer, blocks = self._optimizer, self._layout.blocks
        by_key = {_keras.variable_key(s): block for s, block in zip(self._stand_ins, blocks)}
        add_round, before = optimizer.add_optimizer_variables, set(vars(optimizer))

        def add_slot(
            reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
        ) -> Any:
            like = reference_variable
            name = f"{getattr(like, 'path', like.name).replace('/', '_')}_{name or 'var'}"
            slot = optimizer.add_variable(like.shape, initializer, like.dtype, name=name)
            if (key := _keras.variable_key(like)) in by_key:
                self.owners[id(slot)] = by_key[key]
            return slot

        def add_slots(*args: Any, **kwargs: Any) -> Any:
            first = len(_keras.tracked_variables(optimizer))
            slots = add_round(*args, **kwargs)
            self.rounds.update({id(v): first for v in _keras.tracked_variables(optimizer)[first:]})
            return slots

        # The window and the averages are the pipeline's, so Keras must not make its own.
        with _keras.patched(
            optimizer,
            add_variable_from_reference=add_slot,
            add_optimizer_variables=add_slots,
            use_ema=False,
            gradient_accumulation_steps=None,
        ):
            build(list(self._stand_ins))
        # Slots of another shape, such as Adafactor's, are known by their place in a list.
        for name, value in vars(optimizer).items():
            if name not in before and isinstance(value, list) and len(value) == len(blocks):
                for slot, block in zip(value, blocks):
                    if isinstance(slot, keras.Variable):
                        self.owners.setdefault(id(slot), block)

    def step(
        self,
        replica: int,
        gradient: Gradient,
        weights: OpenBank,
        applied: tf.Tensor,
        rate: tf.Tensor,
        decays: tf.Tensor,
    ) -> dict[Block, tf.Tensor]:
        """Updates the slots, and returns the new value of each block that has a gradient."""
        parts = {part.block: part for part in gradient.parts}
        rates = {block: self._rate(block, rate) for block in parts}
        gates = {block: self._gate(block, gradient, applied, rates[block]) for block in parts}
        cells = {
            block: self._named(Cell(weights.read(block, x.rows), _by_row(gates[block], x)), block)
            for block, x in parts.items()
        }
        slots = []
        gated_alike = {block: [cell] for block, cell in cells.items()}
        for variable in self.variables:
            block, target = self.owners.get(id(variable)), local(variable, replica)
            if block is None or block not in parts:
                rows, gate = None, applied
            elif tuple(variable.shape) == block.held_shape:
                rows, gate = parts[block].rows, cells[block].gate
            else:
                rows, gate = None, gates[block]
            slots.append((variable, target, rows, Cell(read_rows(target, rows), gate)))
            if block in parts and gate is cells[block].gate:
                gated_alike[block].append(slots[-1][-1])

        counter = _keras.step_counter(self._optimizer)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_keras.backed_by(counter, Cell(local(counter, replica).value())))
            for variable, _, _, cell in slots:
                stack.enter_context(_keras.backed_by(variable, cell))
            for block, cell in cells.items():
                stack.enter_context(_keras.backed_by(self._stand_ins[block.index], cell))
                self._decay(block, cell, rates[block], decays)
            self._update(gradient.parts, gated_alike, rates, rate)
        for _, target, rows, cell in slots:
            if cell.written:
                write_rows(target, cell.tensor, rows)
        return {block: cell.tensor for block, cell in cells.items()}

    def _rate(self, block: Block, rate: tf.Tensor) -> tf.Tensor:
        scale = self._settings[block.index].learning_rate_scale
        return rate if scale == 1 else rate * scale

    def _gate(
        self, block: Block, gradient: Gradient, applied: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        if (
            rule_name(self._optimizer) == "Ftrl"
        ):  # It divides by the rate, which warm-up starts at 0.
            applied &= rate != 0
        return applied & block.each(gradient.present)

    def _decay(self, block: Block, weight: Cell, rate: tf.Tensor, decays: tf.Tensor) -> None:
        own = self._settings[block.index].weight_decay
        if own:
            weight.assign_sub(weight.value() * own * tf.cast(rate, weight.dtype))
        elif own is None:
            gate = weight.gate & block.each(decays)
            with (
                _keras.patched(weight, gate=gate),
                _keras.patched(self._optimizer, _current_rate=lambda: rate),
            ):
                _keras.run_weight_decay(self._optimizer, self._stand_ins[block.index])

    def _update(
        self,
        parts: list[Part],
        cells: dict[Block, list[Cell]],
        rates: dict[Block, tf.Tensor],
        rate: tf.Tensor,
    ) -> None:
        """`cells` holds each block's weight, and then the slots that share its gate."""
        update_step, queue = self._optimizer.update_step, cpu.Queue()
        blocks = {id(own[0]): block for block, own in cells.items()}

        def in_turn(grad: tf.Tensor, variable: Any, given: tf.Tensor) -> None:
            block = blocks[id(_keras.backing(variable))]
            gate = queue.next_gate(block, cells[block][0].gate)
            for cell in cells[block]:
                cell.gate = gate
            update_step(grad, variable, given if rates[block] is rate else rates[block])
            queue.finished(block, cells[block][0].tensor)

        grads = [part.block.to_held(part.values) for part in parts]
        stand_ins = [self._stand_ins[part.block.index] for part in parts]
        with _keras.patched(self._optimizer, update_step=in_turn, _current_rate=lambda: rate):
            _keras.run_update_rule(self._optimizer, grads, stand_ins, rate)


def _by_row(gate: tf.Tensor, part: Part) -> tf.Tensor:
    if part.touched is None:
        return gate
    touched = tf.reshape(part.touched, [part.block.count, -1] + [1] * (len(part.block.shape) - 1))
    return gate & part.block.to_held(touched)
