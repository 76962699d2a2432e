import functools
import importlib
import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest

ON_JAX = keras.config.backend() == "jax"


class _NoTensorFlow:
    """On JAX, a test is skipped once it calls anything of TensorFlow's."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        pytest.skip("it is about TensorFlow")


tf = _NoTensorFlow() if ON_JAX else importlib.import_module("tensorflow")
STALLED = FloatingPointError if ON_JAX else tf.errors.InvalidArgumentError

ROOT = pathlib.Path(__file__).parent.parent
INTERFACES = ["eager", "function", "xla"]
tensorflow_only = pytest.mark.skipif(ON_JAX, reason="it is about TensorFlow")


def split_cpu(count):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )


@functools.cache
def mirrored():
    """All logical CPUs. A process can use one size only, so other sizes run in a subprocess."""
    return tf.distribute.MirroredStrategy([d.name for d in tf.config.list_logical_devices("CPU")])


def through(interface, function):
    return (
        function if interface == "eager" else tf.function(function, jit_compile=interface == "xla")
    )


def on_replicas(function, *columns, strategy=None):
    """Runs `function` in a graph, with entry r of each column on replica r."""
    strategy = strategy or mirrored()
    args = [
        strategy.experimental_distribute_values_from_function(
            lambda context, column=column: tf.constant(
                column[context.replica_id_in_sync_group], tf.float32
            )
        )
        for column in columns
    ]
    tf.function(lambda: strategy.run(function, args))()


def rows(ids, values, length):
    values = tf.constant(values, tf.float32)
    return tf.IndexedSlices(
        values, tf.constant(ids, tf.int32), tf.constant([length, *values.shape[1:]])
    )


def zeros(*shape, dtype="float32", name=None):
    return keras.Variable(keras.ops.zeros(shape, dtype), dtype=dtype, name=name)


def close(actual, expected, tolerance=1e-5, absolute=None):
    if isinstance(actual, list) and isinstance(expected, list):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected):
            close(one, other, tolerance, absolute)
        return
    actual, expected = (
        np.asarray(x.numpy() if hasattr(x, "numpy") else x, np.float64) for x in (actual, expected)
    )
    absolute = tolerance / 10 if absolute is None else absolute
    np.testing.assert_allclose(actual, expected, tolerance, absolute, equal_nan=False)


def start_python(*args, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, code=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, err[-4000:]
    return out


def mlp(optimizer=None, width=4, seed=0, loss="mse", **compile_arguments):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(width, "tanh") for _ in range(3)]
    model = keras.Sequential([keras.Input([width]), *hidden, keras.layers.Dense(1)])
    if optimizer is not None:
        model.compile(optimizer, loss, **compile_arguments)
    return model


def regression(count=32, width=4):
    x = np.random.default_rng(0).normal(size=(count, width)).astype("float32")
    return x, np.sin(x.sum(1, keepdims=True))


def fit(model, *data, **arguments):
    return model.fit(
        *(data or regression()), **{"batch_size": 8, "shuffle": False, "verbose": 0, **arguments}
    ).history


class Listing(keras.Model):
    """A checkpoint reaches the layers in a list only through the optimizer."""

    def __init__(self, optimizers):
        super().__init__()
        self.hidden, self.head = [keras.layers.Dense(4)], keras.layers.Dense(1)
        self(regression()[0]), self.compile(optimizers.Adam(0.1), "mse")

    def call(self, x):
        return self.head(self.hidden[0](x))
