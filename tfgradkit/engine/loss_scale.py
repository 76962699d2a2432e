"""Dynamic loss scaling."""

from keras import ops

from tfgradkit._types import Array
from tfgradkit.engine.guard import Decision

# Gradients that never overflow would let the scale grow until its reciprocal was 0.
_LARGEST_SCALE = 2.0**64


def adjust(
    scale: Array, streak: Array, decision: Decision, growth_steps: int, least: float
) -> tuple[Array, Array]:
    """Halves after a skip, and doubles after `growth_steps` updates in a row. A veto is neither."""
    vetoed = decision.vetoed()
    overflowed = decision.skipped if vetoed is None else decision.skipped & ~vetoed
    streak = streak + ops.cast(decision.applied, streak.dtype)
    # A run of NaN batches leaves a scale at which gradients vanish. That must not last.
    scaled_norm = decision.gradient.norm() * decision.gradient.number(scale) if least < 1 else 1
    grows = (streak >= growth_steps) | (decision.applied & (scale < 1) & (scaled_norm < 1))
    grown = ops.where(grows & (scale < _LARGEST_SCALE), scale * 2, scale)
    scale = ops.where(overflowed, ops.maximum(scale / 2, least), grown)
    return scale, ops.where(grows | overflowed, 0, streak)
