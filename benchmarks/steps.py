"""The optimizer's step beside stock Keras, PyTorch and Optax."""

import keras

import tfgradkit as gk
from benchmarks.limits import KernelsAlone
from benchmarks.optimizers import clipped
from benchmarks.peers import optax_step, pytorch_step
from benchmarks.timing import against, race, show, speedup
from benchmarks.weight_sets import SETS, TUNED
from benchmarks.workloads import step


def everything_on(shapes, rule="Adam"):
    return {
        "gk": step(shapes, clipped(gk, rule), statistics=True),
        "xla": step(shapes, clipped(keras, rule), statistics=True, interface="xla"),
        "plain": step(shapes, clipped(keras, rule), statistics=True),
    }


def with_statistics(sets=(*TUNED, "ResNet50", "MobileNetV3")):
    rows = []
    for name in sets:
        shapes = SETS[name]()
        times = race({**everything_on(shapes), "torch": pytorch_step(shapes)})
        rows.append(
            [name, times["gk"], *(against(times, peer) for peer in ("xla", "plain", "torch"))]
        )
    show(
        "Global clip, guard, Adam and statistics, in a plain tf.function",
        ["weights", "ms", "stock, XLA", "stock", "PyTorch, no statistics"],
        rows,
    )


def _against_stock(shapes, rule, **arguments):
    return speedup(*(step(shapes, clipped(x, rule, **arguments)) for x in (gk, keras)))


def without_statistics(sets=TUNED):
    rows = []
    for name in sets:
        shapes = SETS[name]()
        times = race(
            {
                "gk": step(shapes, clipped(gk)),
                "xla": step(shapes, clipped(keras), interface="xla"),
                "plain": step(shapes, clipped(keras)),
                "torch": pytorch_step(shapes),
                "optax": optax_step(shapes),
            }
        )
        rows.append(
            [
                name,
                times["gk"],
                *(against(times, peer) for peer in ("xla", "plain", "torch", "optax")),
                _against_stock(shapes, "AdamW"),
                _against_stock(shapes, "SGD", momentum=0.9),
            ]
        )
    show(
        "Global clip and Adam alone",
        [
            "weights",
            "ms",
            "stock, XLA",
            "stock",
            "PyTorch",
            "Optax",
            "stock, AdamW",
            "stock, momentum",
        ],
        rows,
    )


def other_interfaces(sets=TUNED):
    rows = []
    for name in sets:
        shapes, row = SETS[name](), [name]
        for interface in ("eager", "xla"):
            steps = (
                step(shapes, clipped(x), statistics=True, interface=interface) for x in (gk, keras)
            )
            row.append(speedup(*steps))
        stock = step(shapes, clipped(keras), statistics=True)
        rows.append([*row, speedup(step(shapes, KernelsAlone), stock)])
    show(
        "Global clip, guard, Adam and statistics, against stock through the same interface",
        ["weights", "eager", "XLA", "tf.function, Adam's kernels alone"],
        rows,
    )


def other_rules(sets=("autoencoder",)):
    rows = []
    for rule in ("SGD", "AdamW", "RMSprop", "Lion", "Lamb", "Adafactor"):
        times = [race(everything_on(SETS[name](), rule)) for name in sets]
        rows.append(
            [rule, *(f"{against(each, 'xla')}, {against(each, 'plain')}" for each in times)]
        )
    show(
        "Other rules, with clip and statistics: against stock under XLA, and without",
        ["rule", *sets],
        rows,
    )
