"""Running moments of one list of weights' gradients: a mean per element, a spread per weight.

The update is Welford's, around the running mean, so a large mean does not cancel the variance.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfgradkit.core import cpu, norms
from tfgradkit.core.gradient import Gradient, Part
from tfgradkit.core.layout import Layout

# A sparse table's mean is `scale` times its variable, so that rows without a gradient decay for
# free. Below this, the scale is folded into the variable.
_SMALLEST_SCALE = 1e-12


class Sums(NamedTuple):
    """Per-weight float64 vectors."""

    total: tf.Tensor  # W, the sum of the average's weights.
    concentration: tf.Tensor  # s, the sum of their squares over W².
    mean_square: tf.Tensor  # Σ μ² over the weight's elements.
    spread: tf.Tensor  # Σ (m₂/W − μ²) over them.
    norm: tf.Tensor  # The latest gradient's.
    scale: tf.Tensor


class Estimates(NamedTuple):
    """Per-weight vectors that add up over weights. A weight never seen has no elements."""

    elements: tf.Tensor
    signal: tf.Tensor  # Σ of squared means; if debiased, it can be negative.
    variance: tf.Tensor
    squared_norm: tf.Tensor

    def statistics(self) -> dict[str, tf.Tensor]:
        divide = tf.math.divide_no_nan
        return {
            "grad_norm": tf.sqrt(self.squared_norm),
            "grad_variance": divide(self.variance, self.elements),
            "grad_snr": divide(tf.maximum(self.signal, 0), self.variance),
        }


class Moments:
    def __init__(
        self, layout: Layout, decay: float | None, debias: bool, elementwise: bool
    ) -> None:
        self.layout, self._decay, self._debias = layout, decay, debias
        self._sizes = layout.by_block([float(weight.size) for weight in layout.weights])

        def buffers() -> list[tf.Variable]:
            zeros = (tf.zeros((b.count, *b.shape), b.compute_dtype) for b in layout.blocks)
            return [
                tf.Variable(block.to_held(x), trainable=False)
                for block, x in zip(layout.blocks, zeros)
            ]

        self._sums = tf.Variable(self._initial_sums(), trainable=False)
        self._means = buffers()
        self._variances = buffers() if elementwise else []

    @property
    def variables(self) -> list[tf.Variable]:
        return [self._sums, *self._means, *self._variances]

    def _initial_sums(self) -> np.ndarray:
        return np.outer(Sums(0.0, 0.0, 0.0, 0.0, 0.0, scale=1.0), np.ones(len(self.layout)))

    def reset(self) -> None:
        self._sums.assign(self._initial_sums())
        for variable in (*self._means, *self._variances):
            variable.assign(tf.zeros_like(variable))

    def update(self, gradient: Gradient, applied: tf.Tensor) -> None:
        old = Sums(*tf.unstack(self._sums))
        counts = applied & gradient.present
        entering = 1.0 if self._decay is None else 1 - self._decay
        total = old.total * (1.0 if self._decay is None else self._decay) + entering
        share = entering / total
        keep = 1 - share
        now = old._replace(norm=gradient.norms)

        # A weight's distance is ‖g − μ‖², in the end with μ the mean before this step.
        distances: dict[int, tf.Tensor] = {}
        mean_squares: dict[int, tf.Tensor] = {}
        scales: dict[int, tf.Tensor] = {}
        queue = cpu.Queue()
        for part in gradient.parts:
            index, span = part.block.index, part.block.span
            if part.rows is None or self._variances:
                gate = queue.next_gate(part.block, part.block.each(counts))
                distances[index] = self._move_dense(part, now, share, gate)
                queue.finished(part.block, distances[index])
            else:
                own = Sums(*(x[span.start] for x in now))
                moved = self._move_rows(part, own, share[span.start], counts[span.start])
                distances[index], mean_squares[index], scales[index] = (x[None] for x in moved)

        sparse = np.array(
            [b.index in scales for b in self.layout.blocks for _ in b.positions], bool
        )
        distance = self.layout.join(distances)
        distance = tf.where(sparse, distance, tf.math.divide_no_nan(distance, keep**2))
        # The bound matters only where a difference of float32s has overflowed.
        distance = tf.minimum(distance, 2 * (gradient.norms**2 + old.mean_square))
        # This identity spares a pass over the mean.
        mean_square = keep * old.mean_square + share * (gradient.norms**2 - keep * distance)
        new = Sums(
            total,
            keep**2 * old.concentration + share**2,
            tf.where(sparse, self.layout.join(mean_squares), tf.maximum(mean_square, 0)),
            keep * (old.spread + share * distance),
            gradient.norms,
            tf.where(sparse, self.layout.join(scales), 1),
        )
        old = old._replace(norm=tf.where(applied, gradient.norms, old.norm))
        self._sums.assign(tf.where(counts, tf.stack(new), tf.stack(old)))

    def _move_dense(self, part: Part, old: Sums, share: tf.Tensor, gate: tf.Tensor) -> tf.Tensor:
        """Returns ‖g − μ‖² for the new mean."""
        block, variable = part.block, self._means[part.block.index]
        values, keep = block.to_held(part.dense()), 1 - share

        def each(vector: tf.Tensor) -> tf.Tensor:
            return block.each(tf.cast(vector, values.dtype))

        mean = tf.where(
            gate, norms.move_toward(variable * each(old.scale), values, each(share)), variable
        )
        variable.assign(mean)
        if self._variances:
            variances, kept = self._variances[block.index], block.each(keep)
            deviation = tf.cast(values, tf.float64) - tf.cast(mean, tf.float64)
            new = (
                kept * tf.cast(variances, tf.float64)
                + tf.math.divide_no_nan(1 - kept, kept) * deviation**2
            )
            new = tf.cast(tf.minimum(new, float(variances.dtype.max)), variances.dtype)
            variances.assign(tf.where(gate, new, variances))
        # From the new mean, because XLA would copy the old one to reduce over it.
        squares = norms.squared_norm(values - mean, range(block.stacked, len(block.held_shape)))
        return tf.reshape(squares, [block.count])

    def _move_rows(
        self, part: Part, old: Sums, share: tf.Tensor, counts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns ‖g − μ‖², the new Σ μ² and the new scale, at the cost of the rows alone."""
        assert part.rows is not None
        rows, variable = part.rows, self._means[part.block.index]
        real = tf.reshape(rows.real, [-1] + [1] * (len(part.block.shape) - 1))
        values, keep = tf.cast(part.values[0], tf.float64), 1 - share
        decayed = old.scale * keep
        # Before the first step the mean is all zeros, so there is nothing to fold.
        fresh = old.total == 0
        fold = counts & ~fresh & ((decayed < _SMALLEST_SCALE) | (old.norm > decayed * 1e36))

        def folded(_: tf.Tensor) -> list[tf.Tensor]:
            variable.assign(variable * tf.cast(decayed, variable.dtype))
            return [tf.constant(False)]

        # A loop that runs at most once, because XLA would copy the table for a conditional.
        tf.while_loop(lambda due: due, folded, [fold])
        scale = tf.where(~(fold | fresh), decayed, 1)
        stored = rows.read(variable)
        kept = tf.where(real, tf.cast(stored, tf.float64) * scale, 0)
        before = tf.math.divide_no_nan(kept, keep)
        moved = tf.cast((kept + share * values) / scale, stored.dtype)
        rows.write(variable, tf.where(real & counts, moved, stored))

        def squares(x: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.square(x))

        elsewhere = tf.maximum(old.mean_square - squares(before), 0)
        after = squares(tf.where(real, tf.cast(moved, tf.float64), 0)) * scale**2
        return elsewhere + squares(values - before), keep**2 * elsewhere + after, scale

    def estimates(self) -> Estimates:
        sums = Sums(*tf.unstack(self._sums))
        mean_factor, spread_factor, leak = self._factors(sums)
        variance = spread_factor * sums.spread + leak * sums.mean_square
        bias = sums.concentration * variance if self._debias else 0
        signal = mean_factor**2 * sums.mean_square - bias
        elements = tf.where(sums.total > 0, self._sizes, 0)
        return Estimates(elements, signal, variance, sums.norm**2)

    def _factors(self, sums: Sums) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """(a, b, c) such that the mean is a·μ, and the variance b·spread + c·μ²."""
        one = tf.ones_like(sums.total)
        if self._debias:
            return one, tf.math.divide_no_nan(one, 1 - sums.concentration), 0 * one
        total = one if self._decay is None else sums.total
        return total, total, total * (1 - total)

    def elementwise(self) -> dict[int, tuple[tf.Tensor, tf.Tensor]]:
        """Each element's mean and variance, by position."""
        factors = self._factors(Sums(*tf.unstack(self._sums)))
        moments: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        for block, means, variances in zip(self.layout.blocks, self._means, self._variances):
            a, b, c = (tf.cast(block.each(factor), means.dtype) for factor in factors)
            pair = (a * means, b * variances + c * means * means)
            moments.update(
                zip(block.positions, zip(*(tf.unstack(block.from_held(x)) for x in pair)))
            )
        return moments

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The state by position, so that another layout can take it over."""
        arrays = {"sums": self.layout.by_position(self._sums.numpy())}
        for name, variables in (("mean", self._means), ("variance", self._variances)):
            for block, variable in zip(self.layout.blocks, variables):
                rows = block.from_held(variable).numpy()
                arrays |= {f"{i}.{name}": row for i, row in zip(block.positions, rows)}
        return arrays

    def from_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        for name, variables in (("mean", self._means), ("variance", self._variances)):
            for block, variable in zip(self.layout.blocks, variables):
                blank = np.zeros(block.shape, variable.dtype.as_numpy_dtype)
                rows = [arrays.get(f"{i}.{name}", blank) for i in block.positions]
                variable.assign(block.hold([row.astype(blank.dtype) for row in rows]))
        self._sums.assign(self.layout.by_block(arrays["sums"]))
