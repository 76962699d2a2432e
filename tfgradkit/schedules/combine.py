"""Schedules made of other schedules."""

from collections.abc import Sequence

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from tfgradkit._types import Array
from tfgradkit.core import checks
from tfgradkit.core.config import register
from tfgradkit.schedules.base import Schedule, progress

type Rate = float | keras.optimizers.schedules.LearningRateSchedule


def _checked(name: str, schedule: Rate) -> Rate:
    if isinstance(schedule, LearningRateSchedule):
        return schedule
    return checks.number(name, schedule, at_least=0)


def _rate(schedule: Rate, step: Array) -> Array:
    if isinstance(schedule, Schedule):
        return schedule.rate(step)
    if not isinstance(schedule, LearningRateSchedule):
        return ops.zeros_like(step) + schedule
    if not len(step.shape):
        return ops.cast(schedule(step), step.dtype)
    # Some of Keras's schedules take scalars only.
    rates = ops.map(lambda one: _rate(schedule, one), ops.reshape(step, [-1]))
    return ops.reshape(rates, ops.shape(step))


@register
class Warmup(Schedule):
    """A line from `start` to schedule(0), then schedule(step − `warmup_steps`).

    Example:
        >>> gk.schedules.Warmup(1.0, warmup_steps=4)([0, 1, 4, 9]).numpy().tolist()
        [0.0, 0.25, 1.0, 1.0]
    """

    def __init__(self, schedule: Rate, warmup_steps: int, start: float = 0.0) -> None:
        self.schedule = _checked("schedule", schedule)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, at_least=1)
        self.start = checks.number("start", start, at_least=0)

    def rate(self, step: Array) -> Array:
        target = _rate(self.schedule, ops.maximum(step - self.warmup_steps, 0))
        done = progress(step, 0, self.warmup_steps)
        return self.start * (1 - done) + target * done


@register
class Join(Schedule):
    """Each schedule in turn, counting from 0 at its boundary.

    Example:
        >>> gk.schedules.Join([1.0, 0.5], boundaries=[10])([9, 10]).numpy().tolist()
        [1.0, 0.5]
    """

    def __init__(self, schedules: Sequence[Rate], boundaries: Sequence[int]) -> None:
        self.schedules = [_checked("schedules", schedule) for schedule in schedules]
        self.boundaries = [checks.integer("boundaries", b, at_least=1) for b in boundaries]
        rising = self.boundaries == sorted(set(self.boundaries))
        if len(self.boundaries) != len(self.schedules) - 1 or not rising:
            raise ValueError(
                "`boundaries` must rise, and be one fewer than `schedules`. Received: "
                f"boundaries={self.boundaries} for {len(self.schedules)} schedules."
            )

    def rate(self, step: Array) -> Array:
        rate = _rate(self.schedules[0], step)
        for schedule, boundary in zip(self.schedules[1:], self.boundaries):
            rate = ops.where(
                step >= boundary, _rate(schedule, ops.maximum(step - boundary, 0)), rate
            )
        return rate
