"""Files that move between backends, and what works on which."""

import importlib.machinery

import numpy as np
import pytest

from tests.conformance.harness import expected
from tests.datasets.fixtures import write_idx
from tests.jax import crossing
from tests.support import output_of, start_python


def needs(package):
    is_missing = importlib.machinery.PathFinder.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"{package} is not installed")


@needs("tensorflow")
@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("cases", [list(crossing.CASES), ["amsgrad", "AdaGC"]])
def test_a_file_from_mid_window_resumes_on_the_other_backend(cases, tmp_path):
    for case in cases:
        crossing.begin(case, tmp_path / "jax")
    output_of(
        start_python("-m", "tests.jax.crossing", tmp_path, *cases, KERAS_BACKEND="tensorflow")
    )
    on_tensorflow = np.load(tmp_path / "finished.npz")
    for case in cases:
        uncut = np.concatenate([x.ravel() for x in expected(crossing.CASES[case])])
        for result in [*crossing.finish(case, tmp_path / "tensorflow"), *on_tensorflow[case]]:
            np.testing.assert_allclose(
                result, uncut, 1e-3, 1e-4 * (case == "Muon") + 5e-6, err_msg=case
            )


_SCHEDULES_AND_LOADERS = """
import sys, keras, numpy as np, tfgradkit as gk
from tests.conformance.rates import RATES
assert "tensorflow" not in sys.modules
for make, rate in RATES.values():
    np.testing.assert_allclose(make()(np.arange(5)), [rate(t) for t in range(5)], 1e-5, 1e-8)
train = gk.datasets.load_mnist(path=sys.argv[1], labels=True, batch_size=512).train
model = keras.Sequential([keras.layers.Dense(10, "softmax")])
rate = gk.schedules.Warmup(keras.optimizers.schedules.CosineDecay(0.1, 9), 2)
model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
print(model.evaluate(train, verbose=0))
if keras.config.backend() != "numpy":
    model.fit(train, shuffle=False, verbose=0)
try:
    import tensorflow as tf
    tf.train.Checkpoint(optimizer=gk.optimizers.Adam())
except (ImportError, ValueError) as error:
    print(error)
"""


@needs("tensorflow")
@pytest.mark.parametrize("name", ["jax", "numpy", pytest.param("torch", marks=needs("torch"))])
def test_schedules_and_loaders_work_on_any_backend(name, tmp_path):
    folder = write_idx(tmp_path / "mnist", lambda name: name, classes=10)
    out = output_of(start_python("-c", _SCHEDULES_AND_LOADERS, folder, KERAS_BACKEND=name))
    assert ("use `model.save`" if name == "jax" else "not supported on Keras's") in out
