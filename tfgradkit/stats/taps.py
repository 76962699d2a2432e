"""Getting gradients to an observer: from a `gk` optimizer, a stock one, or a plain list."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import packing
from tfgradkit.core.cells import local
from tfgradkit.core.creation import eagerly
from tfgradkit.core.gradient import Gradient
from tfgradkit.core.layout import Layout
from tfgradkit.core.observers import Observer, Update
from tfgradkit.core.weights import Weight, describe
from tfgradkit.optimizers import GradientMixin
from tfgradkit.optimizers.loss_scale import require_twin
from tfgradkit.optimizers.overwrites import positions_of

_TAP = "_tfgradkit_tap"


def innermost(optimizer: Any) -> list[keras.optimizers.Optimizer]:
    """The optimizers that hold the update rules, inside any of Keras's wrappers."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"Expected a Keras optimizer. Received: {optimizer!r}")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return innermost(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def stacked_layout(weights: Sequence[Weight]) -> Layout:
    return Layout(weights, [None] * len(weights), skip=positions_of(weights))


def unguarded_update(layout: Layout, packed: packing.Packed, step: Any, rate: Any) -> Update:
    """An update that no guard has judged: it counts if it is finite."""
    gradient = Gradient.unpack(layout, packed)
    faults = ~tf.math.is_finite(gradient.norms)
    spoiled = tf.reduce_any(faults)
    return Update(gradient, ~spoiled, spoiled, faults, step, rate)


class Probe:
    """Shows `observer` lists of gradients as a `gk` optimizer would: packed, under XLA."""

    def __init__(self, weights: Sequence[Weight], observer: Observer) -> None:
        self.layout, self._observer = stacked_layout(weights), observer
        first = next((w.variable for w in weights if w.variable is not None), None)
        device = None if first is None else local(first, 0).device
        eagerly(functools.partial(observer.bind, self.layout), device)
        self._compiled = tf.function(self._observe, jit_compile=True, autograph=False)
        self._traced = tf.function(self._pack, autograph=False)

    def __call__(
        self, grads: Sequence[Any], variables: Any, step: Any = 0, rate: Any = 0.0
    ) -> None:
        entries = packing.by_position(self.layout, grads, variables)
        run = self._traced if tf.executing_eagerly() else self._pack
        run(entries, tf.cast(step, tf.int64), tf.cast(rate, tf.float32))

    def _pack(self, entries: list[packing.Entry], step: tf.Tensor, rate: tf.Tensor) -> None:
        as_rows = set(packing.sparse_blocks(self.layout, entries))
        self._compiled(packing.pack(self.layout, entries, as_rows=as_rows), step, rate)

    def _observe(self, packed: packing.Packed, step: tf.Tensor, rate: tf.Tensor) -> None:
        self._observer.observe(unguarded_update(self.layout, packed, step, rate))


class _StockTap:
    """One pair of hooks on a stock optimizer, so that observers can leave in any order."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer, self._build = optimizer, optimizer.build
        self._probes: dict[Observer, Probe | None] = {}
        self._hooks = contextlib.ExitStack()
        self._hooks.callback(_keras.patch(optimizer, build=self._build_and_bind, **{_TAP: self}))
        self._hooks.callback(_keras.before_stock_update(optimizer, self._observe))

    def add(self, observer: Observer) -> Callable[[], None]:
        def remove() -> None:
            del self._probes[observer]
            if not self._probes:
                self._hooks.close()

        self._probes[observer] = None
        if self._optimizer.built:
            self._bind()
        return remove

    def _build_and_bind(self, variables: Sequence[Any]) -> None:
        self._build(variables)
        self._bind()

    def _bind(self) -> None:
        for observer, probe in self._probes.items():
            self._probes[observer] = probe or Probe(
                describe(_keras.weights_of(self._optimizer)), observer
            )

    def _observe(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        for probe in filter(None, self._probes.values()):
            probe(grads, variables, self._optimizer.iterations, self._optimizer.learning_rate)


def tap(optimizer: keras.optimizers.Optimizer, observer: Observer) -> Callable[[], None]:
    """Shows `observer` each update of an innermost optimizer. Returns what undoes that."""
    if isinstance(optimizer, GradientMixin):
        return optimizer.add_observer(observer)
    if (
        optimizer.gradient_accumulation_steps
        or _keras.strategy_of(optimizer).num_replicas_in_sync > 1
    ):
        require_twin(
            optimizer,
            "Under replicas or accumulation, a stock optimizer never holds the whole gradient, "
            "so it has no statistics.",
        )
    return (getattr(optimizer, _TAP, None) or _StockTap(optimizer)).add(observer)
