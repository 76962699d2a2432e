"""`keras.distribution` on several CPU devices, in one process and in two."""

import functools
import socket

import numpy as np
import pytest

from tests.jax.worker import figures, trained
from tests.support import close, output_of, start_python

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
