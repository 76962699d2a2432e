"""The callback's part of the step: it keeps a tally, and the latest updates, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import packing
from tfgradkit.core.layout import Layout
from tfgradkit.core.observers import PieceSpread, Update
from tfgradkit.stats.moments import Estimates, Moments
from tfgradkit.stats.taps import unguarded_update

ABSENT = -1.0  # In place of the norm of a weight that has no gradient.


class Tally(NamedTuple):
    """The first five start afresh each epoch."""

    updates: Any = 0.0
    norm_sum: Any = 0.0
    norm_max: Any = 0.0
    clipped: Any = 0.0
    skipped: Any = 0.0
    events: Any = 0.0  # Updates and skips since the start.
    learning_rate: Any = 0.0
    variance: Any = 0.0
    snr: Any = 0.0
    noise: Any = 0.0  # Moving sums of the estimates of tr Σ and ‖G‖².
    true_square: Any = 0.0

    @property
    def noise_scale(self) -> float:
        return max(self.noise, 0) / self.true_square if self.true_square > 0 else 0.0

    def logs(self) -> dict[str, float]:
        updates = max(self.updates, 1)
        return {
            "grad_norm": self.norm_sum / updates,
            "grad_norm_max": self.norm_max,
            "grad_variance": self.variance,
            "grad_snr": self.snr,
            "learning_rate": self.learning_rate,
            "clip_rate": self.clipped / updates,
            "skipped_steps": self.skipped,
            "grad_noise_scale": self.noise_scale,
        }


class Event(NamedTuple):
    """An update or a skip. The vectors are per weight, by position."""

    step: int  # The number of updates applied before it.
    applied: bool
    clipped: bool
    norm: float
    tally: Tally
    norms: np.ndarray  # NaN for a weight at fault.
    signals: np.ndarray
    variances: np.ndarray


_SCALARS = 4 + len(Tally._fields)


class Recorder:
    wants_pieces = True

    def __init__(self, decay: float | None, debias: bool) -> None:
        self._decay, self._debias = decay, debias
        self.layout: Layout | None = None
        self.has_gradient = False  # Whether a traced step feeds it.
        self.has_pieces = False
        self.capacity = 0
        self._drained = 0

    def bind(self, layout: Layout) -> None:
        if self.layout is None:  # A later `fit` with the same optimizer goes on from here.
            self.layout = layout
            self.moments = Moments(layout, self._decay, self._debias, elementwise=False)
            self.tally = tf.Variable(np.array(Tally()), trainable=False)
        self._ring = tf.Variable(
            np.zeros((self.capacity, _SCALARS + 3 * len(layout))), trainable=False
        )

    def observe(self, update: Update) -> None:
        self.moments.update(update.gradient, update.applied)
        self.has_gradient = True
        self.has_pieces |= update.pieces is not None
        self._record(update)

    def observe_dropped(self, grads: Sequence[Any], variables: Sequence[Any], step: Any) -> None:
        """Counts a piece that Keras's loss scaler kept from the optimizer."""
        if self.layout is None:
            return
        given = {_keras.variable_key(variable): grad for grad, variable in zip(grads, variables)}
        own = [given.get(_keras.variable_key(weight.variable)) for weight in self.layout.weights]
        entries = packing.by_position(self.layout, own, None)
        packed = packing.pack(
            self.layout, entries, as_rows=packing.sparse_blocks(self.layout, entries)
        )
        update = unguarded_update(self.layout, packed, step, 0.0)
        self.has_gradient = True
        self._record(
            Update(update.gradient, tf.constant(False), tf.constant(True), update.faults, step, 0.0)
        )

    def _record(self, update: Update) -> None:
        def number(x: Any) -> tf.Tensor:
            return tf.cast(x, tf.float64)

        old, gradient = Tally(*tf.unstack(self.tally)), update.gradient
        estimates = self.moments.estimates()
        overall = Estimates(*tf.unstack(tf.reduce_sum(tf.stack(estimates), 1))).statistics()
        after_update = self._with_noise(old, update.pieces, gradient.norm)._replace(
            updates=old.updates + 1,
            norm_sum=old.norm_sum + gradient.norm,
            norm_max=tf.maximum(old.norm_max, gradient.norm),
            clipped=old.clipped + number(update.clipped),
            events=old.events + 1,
            learning_rate=number(update.learning_rate),
            variance=overall["grad_variance"],
            snr=overall["grad_snr"],
        )
        skips = number(update.skipped)
        otherwise = old._replace(skipped=old.skipped + skips, events=old.events + skips)
        tally = tf.where(update.applied, tf.stack(after_update), tf.stack(otherwise))
        self.tally.assign(tally)

        scalars = [number(x) for x in (update.step, update.applied, update.clipped, gradient.norm)]
        norms = tf.where(~update.faults, tf.where(gradient.present, gradient.norms, ABSENT), np.nan)
        row = tf.concat([tf.stack(scalars), tally, norms, estimates.signal, estimates.variance], 0)
        slot = tf.cast(old.events, tf.int64) % self.capacity
        self._ring.scatter_update(tf.IndexedSlices(row[None], slot[None]))

    def _with_noise(self, tally: Tally, pieces: PieceSpread | None, norm: tf.Tensor) -> Tally:
        """McCandlish et al. 2018: a piece of weight w has E‖g‖² = ‖G‖² + tr Σ / w."""
        if pieces is None:
            return tally
        noise = (pieces.weighted_squares - pieces.weight * norm**2) / (pieces.count - 1)
        true_square = norm**2 - noise / pieces.weight
        decay, known = 1.0 if self._decay is None else self._decay, pieces.count > 1
        return tally._replace(
            noise=tf.where(known, decay * tally.noise + noise, tally.noise),
            true_square=tf.where(known, decay * tally.true_square + true_square, tally.true_square),
        )

    def begin_epoch(self) -> None:
        if self.layout is not None:
            self.tally.assign(
                self.tally * (np.arange(len(Tally())) >= Tally._fields.index("events"))
            )

    def drain(self) -> list[Event]:
        """The events since the last call, as far back as the ring reaches."""
        if self.layout is None:
            return []
        end = int(Tally(*self.tally.numpy()).events)
        start, self._drained = max(self._drained, end - self.capacity + 1), end
        rows = tf.gather(self._ring.value(), np.arange(start, end) % self.capacity).numpy()
        vectors = self.layout.by_position(
            rows[:, _SCALARS:].reshape(len(rows), 3, len(self.layout))
        )
        return [
            Event(int(step), bool(applied), bool(clipped), norm, Tally(*tally), *own)
            for (step, applied, clipped, norm, *tally), own in zip(
                rows[:, :_SCALARS].tolist(), vectors
            )
        ]
