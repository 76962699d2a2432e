"""`keras.distribution` on several CPU devices, in one process and in two."""

import functools
import socket

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.jax.worker import figures, spread, trained
from tests.optimizers.test_packed import BOTH_FORMS
from tests.support import close, fit, output_of, regression, start_python

pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")


@functools.cache
def on_one_device(size=None):
    return figures(*trained(None, size=size))


@pytest.mark.parametrize(("kind", "size"), [("data", None), ("model", None), ("model", 3)])
def test_a_split_run_equals_one_devices(kind, size):
    close(figures(*trained(kind, size=size)), on_one_device(size), 2e-3)


def test_the_librarys_state_is_sharded_as_its_weight_is():
    model, stats = trained("model", "bfloat16")
    kernel, (watch,) = model.layers[0].kernel, stats._last.values()
    own = [
        x for x in [*model.optimizer.variables, *watch.recorder.variables()] if x.shape == (6, 8)
    ]
    # Two slots, the window, the average, a master copy each of it and the weight, and the mean.
    assert len(own) == 7
    assert {x.value.addressable_shards[0].data.shape for x in [kernel, *own]} == {(6, 4)}


@pytest.mark.parametrize(("width", "scales"), [(128, (128, 2)), (96, (128, 3))])
def test_8_bit_state_is_sharded_and_trains_as_on_one_device(width, scales):
    def model(kind):
        with spread(kind):
            keras.utils.set_random_seed(0)
            wide = keras.layers.Dense(width, name="wide", dtype="bfloat16")
            made = keras.Sequential([keras.Input([128]), wide, keras.layers.Dense(1)])
            made.compile(gk.optimizers.SGD(0.01, 0.9, **BOTH_FORMS), "mse")
            return made, fit(made, *regression(32, 128), epochs=2)["loss"]

    (split, losses), (_, expected) = model("model"), model(None)
    close(losses, expected, 2e-2)
    own = [x.value for x in split.optimizer.variables if "wide_kernel" in x.name]
    assert [x.addressable_shards[0].data.shape for x in own] == [
        (128, width // 2),
        scales,
        (128, width // 2),
    ]


def test_two_processes_equal_one_device(tmp_path):
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = free.getsockname()[1]
    workers = [
        start_python("-m", "tests.jax.worker", port, index, tmp_path, JAX_NUM_CPU_DEVICES="2")
        for index in range(2)
    ]
    try:
        list(map(output_of, workers))
    finally:
        for worker in workers:
            worker.kill()
    for kind in ("data", "model"):
        for index in range(2):
            found, worst = np.load(tmp_path / f"{kind}{index}.npz").values()
            close(found, on_one_device(), 2e-3)
            assert (worst.shape, np.isnan(worst).sum()) == ((8, 6), index)
