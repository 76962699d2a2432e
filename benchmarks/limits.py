"""What a step in a plain `tf.function` cannot do without, timed apart."""

import functools
import math

import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks.optimizers import clipped
from benchmarks.peers import pytorch_step
from benchmarks.timing import against, race, show
from benchmarks.weight_sets import SETS
from benchmarks.workloads import step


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


class KernelsAndNorm(KernelsAlone):
    """As if the kernel took a clip factor: it waits for the norm, and multiplies nothing."""

    def apply(self, grads, weights):
        with tf.control_dependencies([tf.linalg.global_norm(grads)]):
            super().apply(grads, weights)


class KernelsAndClip(KernelsAlone):
    def apply(self, grads, weights):
        factor = tf.minimum(1.0, 1 / tf.linalg.global_norm(grads))
        super().apply([grad * factor for grad in grads], weights)


def passes(sets=("wide",)):
    makers = {
        "Adam's kernels": KernelsAlone,
        "and the norm": KernelsAndNorm,
        "and the product": KernelsAndClip,
        "the twin": clipped(gk),
    }
    for name in sets:
        shapes = SETS[name]()
        steps = {work: step(shapes, make) for work, make in makers.items()}
        times = race({**steps, "torch": pytorch_step(shapes)})
        rows = [[work, times[work], against(times, "torch", work)] for work in makers]
        show(f"Global clip and Adam on the {name} set, by parts", ["work", "ms", "PyTorch"], rows)


def fixed_cost(sets=("autoencoder",)):
    for name in sets:
        shapes = SETS[name]()
        steps = {
            "a bare kernel on one number": step([(1,)], KernelsAlone),
            "the step on one number": step([(1,)], clipped(gk), statistics=True),
            f"the step on the {name}": step(shapes, clipped(gk), statistics=True),
        }
        times = race(steps)
        rows = [
            [work, times[work], len(x.get_concrete_function().graph.get_operations())]
            for work, x in steps.items()
        ]
        show("Global clip, guard, Adam and statistics", ["work", "ms", "nodes traced"], rows)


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
