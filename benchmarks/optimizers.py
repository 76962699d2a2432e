"""For each feature, what makes a twin with it, and what makes the nearest stock optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import keras

import tfgradkit as gk
from benchmarks import timing

WINDOW = 4


class Feature(NamedTuple):
    ours: Callable[[], keras.Optimizer]
    stock: Callable[[], keras.Optimizer]
    dtype: str = "float32"
    stock_fails_in: str | None = None

    @property
    def makers(self):
        return self.ours, self.stock

    def speedup(self, interface, make_step, shapes):
        """Each call that is timed takes a whole window of steps."""
        if interface == self.stock_fails_in:
            return "stock fails"
        steps = (make_step(shapes, make, dtype=self.dtype) for make in self.makers)
        return timing.speedup(*(lambda x=x: [x() for _ in range(WINDOW)] for x in steps))


def clipped(package, rule="Adam", **arguments):
    return lambda: getattr(package.optimizers, rule)(1e-4, **{"global_clipnorm": 1.0, **arguments})


def clipper(make):
    """Stock Keras has no such thing, so its global clip is the peer."""
    return Feature(lambda: gk.optimizers.Adam(1e-4, clip=make()), clipped(keras))


def both(**arguments):
    return clipped(gk, **arguments), clipped(keras, **arguments)


def scaled(package):
    return lambda: package.optimizers.LossScaleOptimizer(clipped(package)())


FEATURES = {
    "nothing on": Feature(*both(global_clipnorm=None)),
    "global clip": Feature(*both()),
    "clip by norm": Feature(*both(global_clipnorm=None, clipnorm=1.0)),
    "clip by value": Feature(*both(global_clipnorm=None, clipvalue=1.0)),
    "AdaptiveClip": clipper(gk.clipping.AdaptiveClip),
    "AutoClip": clipper(gk.clipping.AutoClip),
    "ZClip": clipper(gk.clipping.ZClip),
    "schedule": Feature(
        lambda: gk.optimizers.Adam(
            gk.schedules.WarmupStableDecay(1e-4, 9, 9, 10**6), global_clipnorm=1.0
        ),
        lambda: keras.optimizers.Adam(
            keras.optimizers.schedules.CosineDecay(1e-4, 10**6), global_clipnorm=1.0
        ),
    ),
    # In a second `fit`, a weight and its average share a buffer.
    "decay and EMA": Feature(*both(weight_decay=0.01, use_ema=True), stock_fails_in="jax fit"),
    f"window of {WINDOW}": Feature(
        *both(gradient_accumulation_steps=WINDOW), stock_fails_in="replicas"
    ),
    # Its `apply` assigns inside a conditional.
    "loss scaling": Feature(scaled(gk), scaled(keras), stock_fails_in="jax eager"),
    "bfloat16 weights": Feature(*both(), dtype="bfloat16"),
}
