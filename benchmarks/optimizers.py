"""For each feature, what makes a twin with it, and what makes the nearest stock optimizer."""

import keras

import tfgradkit as gk


def clipped(package, rule="Adam", **arguments):
    return lambda: getattr(package.optimizers, rule)(1e-4, **{"global_clipnorm": 1.0, **arguments})


def clipper(make):
    return lambda: gk.optimizers.Adam(1e-4, clip=make())


def both(**arguments):
    return clipped(gk, **arguments), clipped(keras, **arguments)


def scaled(package):
    return lambda: package.optimizers.LossScaleOptimizer(clipped(package)())


FEATURES = {
    "nothing on": both(global_clipnorm=None),
    "global clip": both(),
    "clip by norm": both(global_clipnorm=None, clipnorm=1.0),
    "clip by value": both(global_clipnorm=None, clipvalue=1.0),
    "AdaptiveClip": (clipper(gk.clipping.AdaptiveClip), clipped(keras)),
    "AutoClip": (clipper(gk.clipping.AutoClip), clipped(keras)),
    "ZClip": (clipper(gk.clipping.ZClip), clipped(keras)),
    "schedule": (
        lambda: gk.optimizers.Adam(
            gk.schedules.WarmupStableDecay(1e-4, 9, 9, 10**6), global_clipnorm=1.0
        ),
        lambda: keras.optimizers.Adam(
            keras.optimizers.schedules.CosineDecay(1e-4, 10**6), global_clipnorm=1.0
        ),
    ),
    "decay and EMA": both(weight_decay=0.01, use_ema=True),
    "window of 4": both(gradient_accumulation_steps=4),
    "loss scaling": (scaled(gk), scaled(keras)),
    "bfloat16 weights": both(),
}


def dtype_for(feature):
    return "bfloat16" if "bfloat16" in feature else "float32"
