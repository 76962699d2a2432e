"""The guard: skips an update that is not finite, counts it, and tells the user."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.cells import copies, local
from tfgradkit.core.checks import listed
from tfgradkit.core.gradient import Gradient
from tfgradkit.core.layout import Layout
from tfgradkit.optimizers.storage import Allocator


class Skip(NamedTuple):
    """A skipped update: how many had been applied before it, and the weights at fault."""

    step: int
    paths: list[str]


class Verdict(NamedTuple):
    applied: tf.Tensor
    skipped: tf.Tensor
    faults: tf.Tensor


class Status(NamedTuple):
    """Kept in one variable, because each variable adds to the cost of launching a step."""

    streak: int = 0
    last_step: int = -1
    owes_warning: int = 0  # The two `owes` wait for the host, which XLA cannot call.
    owes_error: int = 0


def judge(gradient: Gradient, clipped: Gradient, weight: tf.Tensor, rate: tf.Tensor) -> Verdict:
    """Skips if the gradient is not finite, or if the rule could not square the clipped one."""
    layout = gradient.layout
    largest = layout.by_block([float(w.compute_dtype.max) ** 0.5 for w in layout.weights])
    not_finite = ~tf.math.is_finite(gradient.norms)
    faults = tf.where(tf.reduce_any(not_finite), not_finite, ~(clipped.ceilings <= largest))
    sound = ~tf.reduce_any(faults) & tf.math.is_finite(weight) & tf.math.is_finite(rate)
    counts = weight != 0
    return Verdict(counts & sound, counts & ~sound, faults)


def stall_error(message: str) -> Exception:
    # The one kind of error that a graph can raise too.
    return tf.errors.InvalidArgumentError(None, None, message)


def stall_message(streak: int, limit: int | None, paths: list[str]) -> str:
    return (
        f"Training has stalled: {streak} updates in a row were skipped, and "
        f"`max_consecutive_skips` is {limit}. {_cause(paths)} Check the inputs for NaN, lower the "
        "learning rate, or clip."
    )


def _cause(paths: list[str]) -> str:
    if not paths:
        return "The rate was not finite, or the `weight` of a piece was invalid or missing."
    return f"The gradient was NaN, infinite or too large to square in {listed(paths)}."


class Guard:
    def __init__(self, limit: Callable[[], int | None], allocate: Allocator) -> None:
        self._limit = limit
        self.skipped_steps = allocate("skipped_steps", tf.int64)
        self.status = allocate("skip_status", tf.int64, [len(Status())], Status())
        self._warned = False
        self._layout: Layout | None = None

    def build(self, layout: Layout, allocate: Allocator) -> None:
        self._layout = layout
        self.faults = allocate("skip_faults", tf.bool, [len(layout)])

    def record(self, replica: int, verdict: Verdict, step: tf.Tensor, expected: tf.Tensor) -> None:
        """Counts a skip. One that a loss scaler `expected` calls for no warning."""
        status, faults = local(self.status, replica), local(self.faults, replica)
        old = Status(*tf.unstack(status))
        skips = tf.cast(verdict.skipped, tf.int64)
        streak = tf.where(verdict.applied, tf.zeros_like(skips), old.streak + skips)
        limit = self._limit()
        too_many = False if limit is None else streak > limit
        new = Status(
            streak,
            tf.where(verdict.skipped, step, old.last_step),
            tf.maximum(old.owes_warning, tf.cast(verdict.skipped & ~expected, tf.int64)),
            tf.maximum(old.owes_error, tf.cast(verdict.skipped & too_many, tf.int64)),
        )
        status.assign(tf.stack(new))
        faults.assign(tf.where(verdict.skipped, verdict.faults, faults))
        local(self.skipped_steps, replica).assign_add(skips)

    def report(self, skipped: tf.Tensor) -> None:
        """Warns or raises from within a step, unless XLA is compiling that step."""

        def on_host() -> None:
            status = local(self.status, 0).value()
            error = tf.numpy_function(self._review, [status, local(self.faults, 0)], tf.string)
            with tf.control_dependencies(self._settle(status)):
                tf.debugging.Assert(tf.reshape(error, []) == "", [error])

        if not _keras.inside_xla():
            tf.cond(skipped, on_host, lambda: None)

    def raise_if_stalled(self) -> None:
        if self._layout is None:
            return
        status = self.status.numpy()
        error = self._review(status, self.faults.numpy())
        if Status(*status).owes_warning or error:
            self._settle(status)
        if error:
            raise stall_error(error)

    @property
    def last_skip(self) -> Skip | None:
        step = int(Status(*self.status.numpy()).last_step)
        if step < 0 or self._layout is None:
            return None
        return Skip(step, self._paths(self.faults.numpy()))

    def _settle(self, status: tf.Tensor) -> list[tf.Operation]:
        settled = status * np.array(Status(streak=1, last_step=1))
        return [copy.assign(settled) for copy in copies(self.status)]

    def _review(self, numbers: np.ndarray, faults: np.ndarray) -> str:
        """Warns if that is owed, and returns the message of the error that is, or nothing."""
        status = Status(*numbers.tolist())
        if status.owes_warning and not self._warned:
            self._warned = True
            warnings.warn(
                f"An update was skipped at step {status.last_step}. {_cause(self._paths(faults))} "
                "`optimizer.skipped_steps` counts further skips.",
                stacklevel=2,
            )
        limit = self._limit()
        if limit is not None and (status.owes_error or status.streak > limit):
            return stall_message(max(status.streak, limit + 1), limit, self._paths(faults))
        return ""

    def _paths(self, faults: np.ndarray) -> list[str]:
        assert self._layout is not None
        at_fault = self._layout.by_position(faults)
        return [weight.label for weight, fault in zip(self._layout.weights, at_fault) if fault]
