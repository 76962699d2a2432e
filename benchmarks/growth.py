"""First calls, peak memory and imports, each in a process of its own, and ten times the tensors."""

import os
import subprocess
import sys

import keras
import numpy as np

import tfgradkit as gk
from benchmarks.timing import in_new_process, once, peak_megabytes, race, show
from benchmarks.workloads import SETS, clipped, step

IMPORT = (
    "import time, keras; t = time.perf_counter(); import tfgradkit; print(time.perf_counter() - t)"
)


def one_step(name, package, interface):
    """Seconds to build and first call, milliseconds a step, and peak megabytes."""
    shapes, made, first = SETS[name](), [], []

    def start():
        made.append(step(shapes, clipped(globals()[package]), statistics=True, interface=interface))
        first.append(once(made[0]))
        made[0](), made[0]()

    peak = peak_megabytes(start)
    return first[0], race({"step": made[0]})["step"], peak


def first_calls(sets=("narrow", "wide")):
    rows = []
    for name in sets:
        for label, *who in (
            ("gk", "gk", "function"),
            ("stock, XLA", "keras", "xla"),
            ("stock", "keras", "function"),
        ):
            rows.append([name, label, *in_new_process(__name__, "one_step", name, *who)])
        if name == "narrow":
            rows.append(
                [
                    "narrow × 10",
                    "gk",
                    *in_new_process(__name__, "one_step", "narrow × 10", "gk", "function"),
                ]
            )
    show(
        "Clip, Adam and statistics: first call and memory, weights and gradients included",
        ["weights", "optimizer", "first call, s", "step, ms", "peak MB"],
        rows,
    )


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
            f"{times[count] / times[1]:.2f}×",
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
