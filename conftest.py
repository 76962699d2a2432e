import gc
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")
if os.environ.get("KERAS_BACKEND") == "jax":
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # It compiles sooner.
    sys.modules["tensorflow"] = None  # The library must do without it.

import hypothesis
import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests import sampling
from tests.support import ON_JAX, ROOT, split_cpu, tf

if not ON_JAX:
    split_cpu(2)
# Tracing makes millions of objects, and Python would search TensorFlow's for cycles each time.
gc.freeze()
gc.set_threshold(100_000)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")
_FOR_BOTH = ["clipping", "conformance", "engine", "golden", "schedules", "stats", "training"]
_FOR_BOTH += [
    f"optimizers/test_{x}.py"
    for x in ("guard", "live", "loading", "loss_scale", "packed", "reset", "weight_specs")
]


def pytest_ignore_collect(collection_path):
    """On JAX only the tests that are for it or for both backends run."""
    own, both = ROOT / "tests/jax", [ROOT / "tests" / name for name in _FOR_BOTH]
    if not ON_JAX:
        return collection_path.is_relative_to(own) or None
    wanted = (
        collection_path.is_relative_to(x) or x.is_relative_to(collection_path) for x in [own, *both]
    )
    return None if any(wanted) else True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in sampling.left_out(items):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace):
    doctest_namespace.update(gk=gk, keras=keras, np=np, tf=tf)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    # An error keeps `fit`'s iterator in a cycle. Freed much later, it blocks for up to a minute.
    gc.collect(1)


@pytest.fixture
def data_folder(request):
    if not (folder := os.environ.get("TFGRADKIT_TEST_DATA")):
        pytest.skip("TFGRADKIT_TEST_DATA names no folder of real data")
    return str(request.config.invocation_params.dir / folder)
