"""The optimizer's step beside stock Keras, PyTorch and Optax."""

import functools
import math

import keras
import numpy as np
import tensorflow as tf

import tfgradkit as gk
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


class KernelsAlone:
    """The least that a step on fused kernels can cost: no clip, no guard and no statistics."""

    def build(self, weights):
        self.slots = [[tf.Variable(tf.zeros(x.shape)) for _ in range(2)] for x in weights]

    def apply(self, grads, weights):
        numbers = dict.fromkeys(["beta1", "beta2", "beta1_power", "beta2_power", "epsilon"], 0.9)
        for grad, weight, (m, v) in zip(grads, weights, self.slots):
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=m.handle, v=v.handle, grad=grad, lr=1e-4, **numbers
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


def _add(target, source):
    target.assign_add(source)


def bandwidth(sets=("wide",)):
    for name in sets:
        shapes = SETS[name]()
        size = sum(map(math.prod, shapes))
        target, source = (tf.Variable(tf.ones(4 * size)) for _ in range(2))
        window = clipped(gk, gradient_accumulation_steps=10**9)
        times = race(
            {
                "stream": tf.function(functools.partial(_add, target, source), jit_compile=True),
                "step": step(shapes, clipped(gk), statistics=True),
                "micro-batch": step(shapes, window),
            }
        )
        times = {name: np.median(x) for name, x in times.items()}
        one_pass = times["stream"] / 12
        # At best a step reads g twice, and reads and writes the weight, two slots and the mean.
        rows = [
            [x, times[x], least, f"{least * one_pass / times[x]:.0%}"]
            for x, least in (("step", 10), ("micro-batch", 3))
        ]
        title = (
            f"The {name} set, against `a += b` on large vectors: {4e-6 * size / one_pass:.0f} GB/s"
        )
        show(title, ["work", "ms", "least passes", "share of bandwidth"], rows)
