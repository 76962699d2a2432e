"""First calls, peak memory and imports, each in a process of its own, and ten times the tensors."""

import gc
import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks.optimizers import clipped
from benchmarks.timing import (
    against,
    in_new_process,
    once,
    peak_megabytes,
    race,
    resident_megabytes,
    show,
)
from benchmarks.weight_sets import SETS, TUNED, dense_stack
from benchmarks.workloads import step

IMPORT = (
    "import time, keras; t = time.perf_counter(); import tfgradkit; print(time.perf_counter() - t)"
)


def one_step(name, package):
    """Seconds to build and first call, milliseconds a step, and peak megabytes."""
    shapes, made, first = SETS[name](), [], []

    def start():
        made.append(step(shapes, clipped(globals()[package]), statistics=True))
        first.append(once(made[0]))
        made[0](), made[0]()

    peak = peak_megabytes(start)
    return first[0], float(np.median(race({"step": made[0]})["step"])), peak


def first_calls(sets=(*TUNED, "DenseNet121", "250 shapes", "narrow × 10")):
    rows = []
    for name in sets:
        ours = in_new_process(__name__, "one_step", name, "gk")
        ratios = ["", ""]
        if name != "narrow × 10":  # Stock Keras would take minutes.
            stock = in_new_process(__name__, "one_step", name, "keras")
            ratios = [f"{ours[i] / stock[i]:.2f}×" for i in (0, 2)]
        rows.append([name, *ours, *ratios])
    show(
        "Clip, Adam and statistics: first call and memory, weights and gradients included",
        ["weights", "first call, s", "step, ms", "peak MB", "of stock's time", "of its memory"],
        rows,
    )


def churn(package, what, times=1000):
    """Milliseconds a step and the megabytes that `times` of them add, after a hundred."""
    optimizers, random = globals()[package].optimizers, np.random.default_rng(0)
    weights = [keras.Variable("ones", shape) for shape in dense_stack(200, 200, 10)]
    grads, adam = [tf.ones(weight.shape) for weight in weights], optimizers.Adam()
    tables, adagrad = [keras.Variable("ones", (20_000, 16)) for _ in range(8)], optimizers.Adagrad()

    def change_setting():
        adam.beta_1 = random.uniform(0.5, 0.9)
        adam.apply(grads, weights)

    @tf.function(input_signature=[tf.TensorSpec([8], tf.int32)])
    def look_up(counts):
        ids = [tf.random.uniform([n], 0, 20_000, tf.int32) for n in tf.unstack(counts)]
        rows = [tf.IndexedSlices(tf.ones([len(x), 16]), x, tf.constant([20_000, 16])) for x in ids]
        adagrad.apply(rows, tables)

    run = {
        "a new optimizer": lambda: optimizers.Adam().apply(grads, weights),
        "a changed setting": change_setting,
        "20 to 300 ids in 8 tables": lambda: look_up(random.integers(20, 300, 8, "int32")),
    }[what]

    def repeat(count):
        seconds = [once(run) for _ in range(count)]
        gc.collect()
        return 1e3 * float(np.median(seconds)), resident_megabytes()

    before, (milliseconds, after) = repeat(100)[1], repeat(times)
    return milliseconds, after - before


def churn_table():
    rows = []
    for what in ("a new optimizer", "a changed setting", "20 to 300 ids in 8 tables"):
        ours, stock = (in_new_process(__name__, "churn", x, what) for x in ("gk", "keras"))
        rows.append([what, ours[0], f"{stock[0] / ours[0]:.2f}×", ours[1], stock[1]])
    show("A thousand steps, each with", ["what", "ms", "stock", "MB added", "by stock"], rows)


def import_time():
    runs = [
        float(subprocess.check_output([sys.executable, "-c", IMPORT], stderr=subprocess.DEVNULL))
        for _ in range(3)
    ]
    show("Importing tfgradkit after Keras", ["s"], [[float(np.median(runs))]])


def sliced_model(slices, batch):
    """Convolutions on large images: small weights, large activations."""
    body = [keras.layers.Conv2D(32, 3, padding="same", activation="tanh") for _ in range(6)]
    model = keras.Sequential(
        [keras.Input([64, 64, 3]), *body, keras.layers.GlobalAveragePooling2D()]
    )
    if slices == 1:
        model.compile(keras.optimizers.Adam(), "mse")
    else:
        gk.prepare(model, micro_batch_size=batch // slices).compile(gk.optimizers.Adam(), "mse")
    x, y = np.ones((batch, 64, 64, 3), "float32"), np.ones((batch, 32), "float32")
    return lambda rows=batch: model.train_on_batch(x[:rows], y[:rows])


def sliced_peak(slices, batch):
    """Small batches first, so that the step is traced for any size and holds no memory yet."""
    run = sliced_model(slices, batch)
    run(1)
    tracing = once(lambda: run(2))
    return peak_megabytes(run), tracing


def slices(batch=128):
    counts = (1, 8, batch // 2)
    times = race({count: sliced_model(count, batch) for count in counts})
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave resident memory.
    peaks = {count: in_new_process(__name__, "sliced_peak", count, batch) for count in counts}
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    rows = [
        [
            count,
            peaks[count][0],
            f"{peaks[count][0] / peaks[1][0]:.2f}×",
            against(times, count, 1),
            peaks[count][1],
        ]
        for count in counts
    ]
    show(
        f"A batch of {batch} in slices, against stock Keras on the whole",
        ["slices", "peak MB", "memory", "time", "tracing, s"],
        rows,
    )


def window_bytes(sets=("wide",)):
    rows = []
    for dtype in ("float32", "bfloat16"):
        optimizer = gk.optimizers.SGD(
            gradient_accumulation_steps=2, weight_specs=[gk.WeightSpec("", gradient_dtype=dtype)]
        )
        optimizer.build([keras.Variable("zeros", shape) for shape in SETS[sets[0]]()])
        rows.append([dtype, sum(v.numpy().nbytes for v in optimizer.variables) / 2**20])
    show(f"The {sets[0]} set's window", ["gradient_dtype", "MB"], rows)
