"""What any release saved must open, and go on as the run that saved it did."""

import pathlib

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.golden import kinds, make, packed
from tests.support import ON_JAX, close, tf
from tfgradkit.core.archive import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "checkpoint"])
def test_a_golden_file_resumes(version, name):
    path = pathlib.Path(__file__).parent / f"v{version}" / name
    with np.load(path.with_name("uncut.npz")) as file:
        uncut = dict(file)
    variance = uncut.pop("variance")
    model = gk.prepare(keras.saving.load_model(path)) if name.endswith(".keras") else make.model()
    if name.endswith(".h5"):
        model.load_weights(path)
    elif name == "checkpoint":
        stats = gk.GradientStats()
        checkpoint = tf.train.Checkpoint(
            weights=model.weights, optimizer=model.optimizer, stats=stats
        )
        checkpoint.read(str(path)).assert_consumed()
        close(stats.result()["grad_variance"], variance, absolute=0)
    if ON_JAX:  # It has a lazy table, so it opens there, but does not train.
        assert int(model.optimizer.iterations) == 3
        return
    make.train(model, range(7, 12))
    assert int(model.optimizer.iterations) == 6
    assert float(model.optimizer.dynamic_scale) == 128
    for actual, expected in zip(make.state(model), uncut.values(), strict=True):
        # One layer computes in bfloat16, which processors round differently.
        close(actual, expected, 1e-2, 1e-2 * np.abs(expected).max())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", kinds.KINDS)
def test_every_kind_of_state_resumes(version, name):
    path = pathlib.Path(__file__).parent / f"v{version}" / name
    with np.load(path.with_name("kinds.npz")) as file:
        uncut = file[name]
    if name.startswith("keras_scaler"):  # Saved at 8, one step in; it doubles every two updates.
        uncut[-1] = 32 if version < 3 else uncut[-1]  # Keras's scaler counted calls.
    close(kinds.train(kinds.load(name, path), range(3, 8)), uncut, 1e-4)


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
def test_8_bit_state_resumes(version):
    path = pathlib.Path(__file__).parent / f"v{version}" / "packed.keras"
    resumed = packed.train(keras.saving.load_model(path), range(3, 6))
    uncut = np.load(path.with_suffix(".npy"))
    assert np.isclose(resumed, uncut, 1e-3, 1e-5).mean() > 0.99
    assert resumed[-1] == uncut[-1] < 6  # The updates, less the skips.
