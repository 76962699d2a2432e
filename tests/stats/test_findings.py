"""Every planted fault is named, and no healthy network gets a finding."""

import contextlib
import re

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.stats import zoo
from tests.stats.test_callback import feed, linear
from tests.support import close, fit, mirrored, mlp, regression

SGD, Callback = gk.optimizers.SGD, gk.GradientStatsCallback
SEED, WIDTH = 0, 64
pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")


@pytest.mark.parametrize("name", zoo.HEALTHY)
def test_a_healthy_network_gets_no_finding(name):
    stats = zoo.HEALTHY[name](zoo.Run.of(SEED, WIDTH))
    assert (stats.findings(), stats.spikes(), stats.worst_batch()) == ([], [], None)
    assert not any(row.flag for row in stats.layers())
    assert all(row.snr > 0 for row in stats.layers())


@pytest.mark.parametrize("name", zoo.SICK)
def test_a_planted_fault_is_named(name):
    train, kind, layer, also = zoo.SICK[name]
    found = {finding.kind: finding for finding in train(zoo.Run.of(SEED, WIDTH)).findings()}
    assert kind in found
    assert set(found) <= {kind, *also}
    assert layer is None or layer in found[kind].layer


def steady(count=64):
    """Gradients near 1, so that a batch of 4 has a norm near √3."""
    return np.random.default_rng(0).normal(1, 0.1, (count, 3)).astype("float32")


@pytest.mark.parametrize("mode", ["plain", "xla", "groups", "window", "replicas", "stock"])
def test_a_spike_in_shuffled_data_is_traced_to_its_example(mode):
    x, stats = steady(398), Callback()  # The last batch is short.
    x[7] = 1000
    with mirrored().scope() if mode == "replicas" else contextlib.nullcontext():
        settings = {"gradient_accumulation_steps": 2 if mode == "window" else None}
        optimizer = (keras if mode == "stock" else gk).optimizers.SGD(0.0, **settings)
        steps = 5 if mode == "groups" else 1
        model = linear(optimizer, jit_compile=mode == "xla", steps_per_execution=steps)
    model.set_weights([np.ones((3, 1))])
    feed(model, x, batch_size=4, shuffle=True, epochs=2, callbacks=[stats])
    history, spike = stats.history(), stats.spikes()[-1]
    window = settings["gradient_accumulation_steps"] or 1
    assert (spike.epoch, spike.step) == (1, (100 + spike.batch) // window)
    assert (spike.layer, spike.skipped) == ("net/only", False)
    close([spike.ratio, history["loss"][spike.step]], [1000 / 4 / window, 750 / window], 0.05)
    assert history["step"].tolist() == list(range(200 // window))
    assert (np.asarray(stats.worst_batch()[0]) == 1000).all(1).sum() == 1
    (finding,) = stats.findings()
    assert re.search(r"input of example \d in that batch is \d{3} times", finding.message)
    limit = float(
        re.search(r"ClipByGlobalNorm\((.*)\)` would have touched only", finding.message)[1]
    )
    assert np.flatnonzero(history["norm"] > limit).tolist() == [x.step for x in stats.spikes()]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_history_has_each_batchs_own_loss_and_a_nan_points_at_the_input(policy):
    keras.config.set_dtype_policy(policy)
    model = linear(SGD(0.0, global_clipnorm=2.5), 1)
    model.set_weights([np.ones((1, 1))])
    if policy != "float32":
        model.optimizer.dynamic_scale.assign(16.0)
    feed(model, np.array([[1, 3, np.nan, 2.0]]).T, batch_size=1, callbacks=[stats := Callback()])
    history = stats.history()
    assert list(history) == ["step", "loss", "norm", "rate", "clipped", "skipped"]
    for key in ("loss", "norm"):
        np.testing.assert_allclose(history[key], [1, 3, np.nan, 2])
    found = [history[key].tolist() for key in ("step", "clipped", "skipped")]
    assert found == [[0, 1, 2, 2], [False, True, False, False], [False, False, True, False]]
    (spike,), (finding,) = stats.spikes(), stats.findings()
    assert (spike[:3], spike[-2:]) == ((2, 0, 2), ("input", True))
    assert np.isnan(stats.worst_batch()[0])
    assert finding[:2] == ("non-finite", "input")
    assert "The input of example 0" in finding.message


def test_the_advice_says_what_the_present_limit_has_done(capsys):
    model = linear(SGD(0.0, global_clipnorm=2.5), 1)
    feed(model, np.array([[1, 3, 2, 4.0]]).T, batch_size=1, callbacks=[stats := Callback()])
    stats.summary()
    assert "The present clipping touched 2 of 4 updates." in capsys.readouterr().out


def test_with_a_stock_optimizer_a_nan_is_no_skip():
    x, y = regression()
    y[9] = np.nan
    fit(mlp(keras.optimizers.SGD()), x, y, callbacks=[stats := Callback()])
    (spike,), (finding,) = stats.spikes(), stats.findings()
    assert (spike.batch, spike.layer, spike.skipped) == (1, "target", False)
    assert "reached the weights" in finding.message


def test_the_update_ratio_is_a_recent_one_after_a_warm_up():
    model = linear(SGD(gk.schedules.Warmup(0.01, 100)), 1)
    model.set_weights([np.full((1, 1), 100.0)])
    feed(model, np.ones((100, 1)), batch_size=1, callbacks=[stats := Callback()])
    close(stats.layers()[0].update_ratio, 1e-4, 0.13, 0)


@pytest.mark.parametrize("step", [0, 9])
def test_a_spike_among_the_first_steps_is_found_too(step):
    x = steady(12)
    x[step] = 100
    feed(linear(SGD(0.0)), x, batch_size=1, callbacks=[stats := Callback()])
    assert [spike.step for spike in stats.spikes()] == [step]
