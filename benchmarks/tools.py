"""The cost of the diagnostic tools: example norms, and the probe for the noise scale."""

import time

import keras
import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks import networks
from benchmarks.timing import against, race, show

EXAMPLES = 50_000


def pytorch_norms(name, images, labels, size):
    import torch
    from torch.func import functional_call, grad, vmap

    model = networks.in_pytorch(name)
    weights = {key: value.detach() for key, value in model.named_parameters()}

    def loss(weights, image, label):
        logits = functional_call(model, weights, image[None])
        return torch.nn.functional.cross_entropy(logits, label[None])

    each = vmap(grad(loss), (None, 0, 0))
    parts = [torch.from_numpy(x).split(size) for x in (images, labels)]

    def norms(*batch):
        per_weight = [g.flatten(1).norm(dim=1) for g in each(weights, *batch).values()]
        return torch.stack(per_weight).norm(dim=0)

    return lambda: torch.cat([norms(*batch) for batch in zip(*parts)])


def example_norms():
    """Whole calls, so tfgradkit's include their tracing. PyTorch gets the better of two batches."""
    images = np.random.default_rng(0).random((EXAMPLES, 28, 28), "float32")
    labels, rows = np.zeros(EXAMPLES, "int64"), []
    for name in networks.NETWORKS:
        model = networks.compiled(name, "sgd")
        times = race(
            {
                "gk": lambda model=model: gk.example_norms(model, images, labels),
                **{size: pytorch_norms(name, images, labels, size) for size in (64, 256)},
            }
        )
        rows.append([name, times["gk"] / 1e3, against(times, min((64, 256), key=times.get))])
    show(f"The norms of {EXAMPLES:,} examples", ["network", "s", "PyTorch"], rows)


def probe_cost(steps=200, rounds=7):
    """Epochs of the same model with the probe on and off in turns, at batch 128."""
    batch = np.random.default_rng(0).random((128, 28, 28), "float32"), np.arange(128) % 10
    data, rows = tf.data.Dataset.from_tensors(batch).repeat(steps), []
    for name in networks.NETWORKS:
        row = [name]
        for jit in (False, True):
            model = networks.compiled(name, gk.optimizers.Adam(1e-6), jit_compile=jit)
            callbacks, marks = [gk.GradientStatsCallback(probe_every=x) for x in (None, 10)], []
            note = lambda *_, marks=marks: marks.append(time.perf_counter())  # noqa: E731
            clock = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
            for callback in callbacks * (rounds + 1):
                model.fit(data, callbacks=[callback, clock], shuffle=False, verbose=0)
            without, probed = np.diff(marks)[::2].reshape(-1, 2)[1:].T
            row += [1e3 * np.median(without) / steps, f"{np.median(probed / without) - 1:+.1%}"]
        rows.append(row)
    show("What the probe adds to a step", ["network", "ms", "added", "XLA ms", "added"], rows)
