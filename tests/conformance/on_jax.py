"""JAX's modes, and how a case is run in them. A replicated one is split over two devices."""

import contextlib

import jax
import keras
import numpy as np
from keras import distribution

from tests.conformance import harness
from tests.conformance.harness import Mode

MODES = {
    "eager, resumed": Mode("eager", resume=".weights.h5", resume_at=2, spoiled=True),
    "uneven window, scaled, resumed": Mode(
        "xla", window=2, sizes=(7, 1), scaling="gk", spoiled=True, resume=".keras"
    ),
    "fit, devices, sliced": Mode("xla", fit=True, replicated=True, micro_batch_size=3),
    "bfloat16": Mode("xla", dtype="bfloat16", spoiled=True),
}
SCHEDULE_MODES = ["eager, resumed", "fit, devices, sliced"]
FURTHER_MODES = {
    "jit": Mode("xla"),
    "stateless, not compiled": Mode(window=4, scaling="fixed", spoiled=True),
    "eager window": Mode("eager", window=2, sizes=(3, 5), scaling="gk", spoiled=True),
    "devices, resumed": Mode("xla", replicated=True, window=2, resume=".weights.h5"),
    "fit": Mode("xla", fit=True, spoiled=True),
    "fit, not compiled": Mode(fit=True, window=2, micro_batch_size=3),
    "fit, keras scaler": Mode("xla", fit=True, scaling="keras", window=2, spoiled=True),
    "fit, window, sliced": Mode("xla", fit=True, window=2, sizes=(5, 3), micro_batch_size=2),
    "float16, resumed": Mode("xla", dtype="float16", resume=".keras", resume_at=2),
    "bfloat16, eager": Mode("eager", dtype="bfloat16", resume=".weights.h5", resume_at=3),
}


class Run(harness.Run):
    def scope(self):
        if not self.mode.replicated:
            return contextlib.nullcontext()
        return distribution.DataParallel(devices=distribution.list_devices()[:2]).scope()

    def adopt(self):
        super().adopt()
        compiles = self.mode.interface == "xla"
        self.step = jax.jit(self.piece, donate_argnums=(0, 1)) if compiles else self.piece

    def gradient(self, weights, x):
        def loss(weights):
            with keras.StatelessScope(zip(self.model.trainable_weights, weights)):
                return self.model.call(x).mean()

        return jax.grad(loss)(weights), {} if self.mode.sizes is None else {"weight": len(x[0])}

    def piece(self, weights, state, x):
        optimizer, (grads, count) = self.model.optimizer, self.gradient(weights, x)
        with keras.StatelessScope(zip(optimizer.variables, state)):
            grads = list(map(optimizer.scale_loss, grads))
        return optimizer.stateless_apply(state, grads, weights, **count)

    def feed(self, calls):
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        with self.scope():
            optimizer.build(weights)
        values = [[x.value for x in group] for group in (weights, optimizer.variables)]
        for (x,) in calls:
            if self.mode.interface == "eager":
                grads, count = self.gradient([w.value for w in weights], x)
                optimizer.apply(list(map(optimizer.scale_loss, grads)), weights, **count)
            else:
                values = self.step(*values, x)
        if self.mode.interface != "eager":
            for variable, value in zip([*weights, *optimizer.variables], [*values[0], *values[1]]):
                variable.assign(value)

    def fit(self, calls):
        batches = ((x, np.zeros(len(x[0]), "float32")) for (x,) in calls)
        with self.scope():
            self.model.fit(batches, steps_per_epoch=len(calls), shuffle=False, verbose=0)
