"""Each feature through each interface, against the nearest thing in stock Keras."""

import functools

import keras
import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks.fitting import of_feature
from benchmarks.optimizers import FEATURES
from benchmarks.timing import against, race, show
from benchmarks.weight_sets import SETS
from benchmarks.workloads import step

STEPS = {x: functools.partial(step, interface=x) for x in ("eager", "function", "xla", "replicas")}


def table(sets=("autoencoder",), names=tuple(FEATURES)):
    for weights in sets:
        shapes, rows = SETS[weights](), []
        for name in names:
            ratios = [FEATURES[name].speedup(*each, shapes) for each in STEPS.items()]
            in_fit = of_feature(FEATURES[name]) if weights == "autoencoder" else ""
            rows.append([name, *ratios, in_fit])
        show(
            f"Features on the {weights}, against stock Keras through the same interface",
            ["feature", *STEPS, "fit"],
            rows,
        )


def adaptive_cost(sets=("autoencoder",)):
    for weights in sets:
        names = ("global clip", "AutoClip", "ZClip", "AdaptiveClip")
        times = race({name: step(SETS[weights](), FEATURES[name].ours) for name in names})
        rows = [[name, against(times, name, "global clip")] for name in names[1:]]
        show(
            f"The {weights}'s step time, over that with a fixed global clip",
            ["clipper", "time"],
            rows,
        )


def guard_cost():
    """The same model and twin, through the guarded train function and through Keras's own."""
    rows = []
    small = [
        x for _ in range(4) for x in (keras.layers.Dense(64), keras.layers.BatchNormalization())
    ]
    for name, model, shape in (
        (
            "ResNet50",
            keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3)),
            (8, 64, 64, 3),
        ),
        ("four small layers", keras.Sequential([keras.Input([64]), *small]), (32, 64)),
    ):
        batch = tf.random.normal(shape), tf.zeros(shape[0], tf.int32)
        batches, row = iter(tf.data.Dataset.from_tensors(batch).repeat()), [name]
        for jit in (False, True):
            model.compile(
                gk.optimizers.Adam(1e-6), "sparse_categorical_crossentropy", jit_compile=jit
            )
            functions = {}
            make = keras.Model.make_train_function
            for kind, own in (("bare", make.__wrapped__), ("guarded", make)):
                own(model, True)
                functions[kind] = functools.partial(model.train_function, batches)
            times = race(functions)
            row += [times["bare"], f"{np.median(times['guarded'] / times['bare']) - 1:+.1%}"]
        rows.append(row)
    show(
        "What the guard around the model adds to a step",
        ["model", "ms", "added", "XLA ms", "added"],
        rows,
    )
