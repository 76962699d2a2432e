"""The pipeline. Read `apply`, `_step`, `_finish` and `_update`, in that order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import cells, packing
from tfgradkit.core.observers import PieceSpread, Update
from tfgradkit.optimizers import averaging, calls, guard
from tfgradkit.optimizers.calls import Call
from tfgradkit.optimizers.pieces import Piece
from tfgradkit.optimizers.saving import Saving
from tfgradkit.optimizers.storage import OpenBank, Stacks

if TYPE_CHECKING:
    from tfgradkit.optimizers.loss_scale import DynamicScale

no_autograph = tf.autograph.experimental.do_not_convert


class GradientMixin(Saving):
    """Gives any Keras optimizer the single-device, single-batch update, with a guard against NaN.

    List it first: `class Mine(gk.GradientMixin, AnyKerasOptimizer)`. It takes that optimizer's
    arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.

    Example:
        >>> class Mine(gk.GradientMixin, keras.optimizers.SGD):
        ...     pass
        >>> weight = tf.Variable([0.0, 0.0])
        >>> Mine(1.0, clip=gk.clipping.ClipByGlobalNorm(5.0)).apply([[6.0, 8.0]], [weight])
        >>> weight.numpy().tolist()
        [-3.0, -4.0]
    """

    @no_autograph
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *, weight: Any = None
    ) -> Any:
        """As `apply`, for pairs of gradient and variable. Returns `iterations`."""
        pairs = list(grads_and_vars)
        self.apply([g for g, _ in pairs], [v for _, v in pairs], **_if_given(weight))
        return self.iterations

    def apply(
        self, grads: Sequence[Any], trainable_variables: Any = None, *, weight: Any = None
    ) -> None:
        """Takes one piece of an update's gradient, and applies the update if that completes it.

        Args:
            grads: Tensors, `tf.IndexedSlices` or `None`s.
            trainable_variables: Their variables; by default, those it was built with.
            weight: The piece's count of examples or tokens. With it, `grads` are those of the
                piece's own mean loss, and the update uses Σwg / Σw over replicas and window.
                Without it, Keras's convention holds: sum over replicas, mean over the window.
        """
        self.apply_scaled(grads, trainable_variables, weight, None)

    @no_autograph
    def apply_scaled(
        self, grads: Any, variables: Any, weight: Any, scale: DynamicScale | None
    ) -> None:
        """`apply`, for a loss scaler: `grads` are `scale` times too large."""
        grads = list(grads)
        if not grads:
            return
        self._replicas.check_in_replica()
        variables = self._build_for(variables)
        entries = packing.by_position(self._stages.layout, grads, variables)
        if not self._stages.window:  # Within a window, a call that lacks some is ordinary.
            calls.check_missing(self._stages.layout, grads, variables)
        self._stages.warn_of_dense_tables(entries)
        weight = calls.checked_weight(weight)
        if self._combines:
            self._weighting.check(weight)
        loss_scale = scale.value if scale else self.loss_scale_factor
        if loss_scale is not None:
            loss_scale = tf.cast(
                tf.convert_to_tensor(loss_scale, dtype_hint=tf.float64), tf.float64
            )
        self._for_all_replicas(self._step, Call(entries, weight, loss_scale), scale)

    def _step(self, given: list[Call], rate: tf.Tensor, scale: DynamicScale | None) -> None:
        """Each call: pack the gradients, and add them to the window."""
        stages, replicas = self._stages, self._replicas
        entries = [call.entries for call in given]
        pack, weighted = stages.pack(entries), given[0].weight is not None
        stages.overwrites.add(replicas, entries)
        pieces = replicas.each(
            lambda r: Piece(pack(r), *self._weighting(given[r], r, self._combines))
        )
        measure = weighted and self._combines and any(x.wants_pieces for x in self._observers)
        if stages.window is None:
            self._finish(pieces, rate, scale, measure)
        else:
            add = stages.window.add
            count = replicas.each(lambda r: self._compiled(add, r)(pieces[r], measure))[0]
            self._finish_window(count >= self.gradient_accumulation_steps, rate, scale, measure)

    def _finish(
        self, pieces: list[Piece], rate: tf.Tensor, scale: DynamicScale | None, measure: bool
    ) -> None:
        """Each update: all-reduce once, run `_update` on each replica, and report a skip."""
        stages = self._stages
        pieces = self._all_reduce(pieces, measure)
        banks = [bank for bank in (stages.weights, stages.averages) if bank]

        def on(replica: int) -> tf.Tensor:
            stacks = [bank.stack(replica) for bank in banks]
            update = self._compiled(self._update, replica)
            skipped, stacks = update(pieces[replica], rate, stacks, scale, measure)
            for bank, written in zip(banks, stacks):
                bank.unstack(replica, written)
            return skipped

        self._guard.report(functools.reduce(tf.logical_or, self._replicas.each(on)))

    def _update(
        self,
        replica: int,
        piece: Piece,
        rate: tf.Tensor,
        stacks: list[Stacks],
        scale: DynamicScale | None,
        measured: bool,
    ) -> tuple[tf.Tensor, list[Stacks]]:
        """One replica's whole update, compiled by XLA."""
        stages = self._stages
        counter = cells.local(self.iterations, replica)
        step = counter.value()
        weights = OpenBank(stages.weights, replica, stacks[0])

        # Unscale, sum repeated rows, and measure.
        gradient = stages.pieces.measure(piece, lambda block: block.from_held(weights.read(block)))

        # Clip.
        clipped = gradient
        everything = [(c, np.ones(len(stages.layout), bool)) for c in self._keras_clippers()]
        with cells.staged(stages.history, replica) as commit_history:
            for clipper, selected in [*zip(self.clip, stages.selected), *everything]:
                clipped = clipper.transform(clipped, selected)

        # Guard. From here on, nothing changes unless `applied`.
        verdict = guard.judge(gradient, clipped, piece.weight, rate)
        applied = verdict.applied
        overflow_expected = scale.adjust(replica, verdict) if scale else tf.constant(False)
        self._guard.record(replica, verdict, step, overflow_expected)

        # Commit the clippers' history, and tell the observers.
        commit_history(applied)
        if replica == 0:
            spread = PieceSpread.of(piece.spread, piece.weight) if measured else None
            update = Update(gradient, *verdict, step, rate, clipped.changed, spread)
            for observer in self._observers:
                observer.observe(update)

        # Weight decay and the update rule, constraints, the average, and rounding to 16 bits.
        decays = cells.local(stages.decays, replica).value()
        values = stages.rule.step(replica, clipped, weights, applied, rate, decays)
        values = averaging.constrain(values, gradient, applied)
        written = [weights.written]
        if stages.averages:
            averages = OpenBank(stages.averages, replica, stacks[1])
            values = {
                b: values[b] if b in values else weights.read(b) for b in stages.layout.blocks
            }
            values = averaging.average(self, values, averages, applied, step)
            written.append(averages.written)
        rows = {part.block: part.rows for part in gradient.parts}
        for block, value in values.items():
            weights.write(block, value, rows.get(block))

        stages.overwrites.apply(replica)
        if stages.window:
            stages.window.close(replica)
        counter.assign_add(tf.cast(applied, counter.dtype))
        return verdict.skipped, written

    def flush(self) -> None:
        """Applies a part-filled window. Windows run on across epochs; `fit` flushes at its end."""
        self.flush_scaled(None)

    @no_autograph
    def flush_scaled(self, scale: DynamicScale | None) -> None:
        """`flush`, for a loss scaler."""
        if not self.built or not (window := self._stages.window):
            return
        if not tf.executing_eagerly() or window.calls.numpy():
            self._for_all_replicas(self._flush, None, scale)

    def _flush(self, _: Any, rate: tf.Tensor, scale: DynamicScale | None) -> None:
        assert self._stages.window
        measure = self._weighting.was_given and any(x.wants_pieces for x in self._observers)
        self._finish_window(cells.local(self._stages.window.calls, 0) > 0, rate, scale, measure)

    def _finish_window(
        self, due: tf.Tensor, rate: tf.Tensor, scale: DynamicScale | None, measure: bool
    ) -> None:
        window = self._stages.window
        assert window
        tf.cond(
            due,
            lambda: self._finish(self._replicas.each(window.content), rate, scale, measure),
            lambda: None,
        )

    def _for_all_replicas(
        self, stage: Callable[..., None], call: Call | None, scale: DynamicScale | None
    ) -> None:
        def merged(given: list[Any]) -> None:
            # The schedule stays out of the cached functions: it may be any Python callable.
            rate = tf.convert_to_tensor(self.learning_rate)
            run = self._compiled(stage, xla=False) if tf.executing_eagerly() else stage
            run(given, rate, scale)

        self._replicas.merge(merged, call)

    @property
    def _combines(self) -> bool:
        return self._replicas.count > 1 or self._stages.window is not None

    @property
    def skipped_steps(self) -> keras.Variable:
        """The number of updates skipped."""
        return self._guard.skipped_steps

    @property
    def last_skip(self) -> guard.Skip | None:
        """The latest skip's `step` and the `paths` of the weights at fault, or `None`."""
        return self._guard.last_skip

    def raise_if_stalled(self) -> None:
        """Gives the warning or error that a step compiled with XLA could not. Call it eagerly."""
        self._guard.raise_if_stalled()

    @no_autograph
    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Flushes, checks for a stall, and with `use_ema` replaces weights by their averages."""
        if not self.built:
            return
        self.flush()
        if tf.executing_eagerly():
            self.raise_if_stalled()
        if averages := self._stages.averages:
            for weight, average in zip(self._stages.weights.variables, averages.variables):
                if average is not None:  # Before the first update, an average may be stale.
                    weight.assign(tf.where(self.iterations > 0, average, weight))
        with _keras.patched(self, use_ema=False):
            super().finalize_variable_values(var_list)


def _if_given(weight: Any) -> dict[str, Any]:
    """A subclass that overrides `apply` as Keras declares it has no `weight`."""
    return {} if weight is None else {"weight": weight}
