"""What is particular to JAX on one device: pure steps, donated buffers, and the trainer's state."""

import ast
import functools
import re

import jax
import keras
import numpy as np
import pytest
from jax import numpy as jnp
from keras import layers

import tfgradkit as gk
from examples import quickstart
from tests.stats.test_callback import feed, linear
from tests.stats.test_gradient_stats import noise, statistics
from tests.support import ROOT, close, fit, mlp, zeros
from tests.training.test_guarded_fit import X, Y, constant_gradient, descend, normalizing, with_one
from tfgradkit.backends import backend

SGD, Callback = gk.optimizers.SGD, gk.GradientStatsCallback
pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")

# For sparse gradients, shapes that a trace does not know, and checkpoints.
NEVER_REACHED = {
    "in_turn",
    "as_sparse",
    "foreign_children",
    "Kernel",
    "require",
    "rescale",
    "rows_of",
    "summed",
}


def values(variables):
    return [variable.value for variable in variables]


def test_the_back_end_has_every_name_that_the_library_uses():
    nodes = [
        node
        for path in (ROOT / "tfgradkit").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    used = {
        x.attr
        for x in nodes
        if getattr(getattr(x, "value", None), "id", None) == "backend"
        and isinstance(x, ast.Attribute)
    }
    assert used - set(dir(backend)) == NEVER_REACHED


def test_a_loop_may_give_its_buffers_away_and_trace_again():
    optimizer, weights = SGD(1.0, weight_decay=0.5, gradient_accumulation_steps=2), [zeros()]
    optimizer.build(weights)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, batch):
        return optimizer.stateless_apply(state, [batch.mean()], weights, weight=len(batch))

    carried = values(weights), values(optimizer.variables)
    for batch in (np.ones(9), np.full(1, 11.0)):
        carried = step(*carried, batch)
    close(carried[0], [-2])


def test_a_loop_is_told_of_a_stall_once_it_has_put_the_state_back():
    optimizer, weights = SGD(max_consecutive_skips=1), [zeros(name="culprit")]
    optimizer.build(weights)
    state = values(optimizer.variables)
    for _ in range(2):
        _, state = jax.jit(optimizer.stateless_apply)(state, [np.nan], values(weights))
    optimizer.set_weights(state)
    with pytest.raises(FloatingPointError, match="2 updates in a row.*culprit"):
        optimizer.raise_if_stalled()


def test_the_gradient_of_an_unused_weight_is_no_fault():
    optimizer, weights = SGD(1.0, clip=gk.clipping.AdaptiveClip(1.0, 1.0)), [zeros(3, 3), zeros()]
    optimizer.build(weights)

    def step(weights, state):
        return optimizer.stateless_apply(state, jax.grad(lambda w: w[1] / 2)(weights), weights)[0]

    close(jax.jit(step)(values(weights), values(optimizer.variables)), [np.zeros((3, 3)), -0.5])


def test_state_that_would_be_lost_is_refused_and_a_scope_carries_it():
    optimizer, weights, grads = SGD(), [zeros(3)], noise(4, 3)
    stats = gk.GradientStats().attach(optimizer)
    optimizer.build(weights)
    state = values(optimizer.variables)
    with pytest.raises(ValueError, match="stateless_apply"):
        jax.jit(lambda g: optimizer.apply([g]))(grads[0])
    with pytest.raises(ValueError, match="would be lost.*StatelessScope"):
        jax.jit(optimizer.stateless_apply)(state, [grads[0]], values(weights))

    @jax.jit
    def step(seen, grad):
        with keras.StatelessScope(zip(stats.variables, seen)) as scope:
            optimizer.stateless_apply(state, [grad], values(weights))
        return list(map(scope.get_current_value, stats.variables))

    for variable, value in zip(
        stats.variables, functools.reduce(step, grads, values(stats.variables))
    ):
        variable.assign(value)
    close(list(stats.result().values()), list(statistics(grads)), 1e-4)


def test_guard_state_works_in_a_scope():
    layer = layers.BatchNormalization(momentum=0.5)
    layer.build((None, 4))

    @jax.jit
    def mean_after(x):
        with keras.StatelessScope() as scope, gk.guard_state(layer):
            layer(x, training=True)
        return scope.get_current_value(layer.moving_mean)

    close([mean_after(X), mean_after(with_one(np.nan))], [X.mean(0) / 2, np.zeros(4)])


def test_fit_carries_variables_that_keras_knows_nothing_of():
    limit = keras.Variable(0.5)
    model = constant_gradient(SGD(1.0, clip=gk.clipping.ClipByValue(limit)))
    stats = gk.GradientStats().attach(model.optimizer)
    lower = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: limit.assign(0.25))
    close(descend(model, 4, lower, epochs=2), -3)
    close(stats.result()["grad_norm"], 1)


@pytest.mark.parametrize("scaled", [False, True])
def test_statistics_that_are_attached_to_a_stock_optimizer_work_in_fit(scaled):
    optimizer = keras.optimizers.SGD(1.0)
    model = constant_gradient(
        keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
    )
    stats = gk.GradientStats().attach(model.optimizer)
    close([descend(model, 4), stats.result()["grad_norm"]], [-4, 1])


class OwnStep(keras.Sequential):
    def train_step(self, state, data):
        logs, state = super().train_step(state, data)
        return {**logs, "own": 1.0}, state


@pytest.mark.parametrize("callback", [False, True])
def test_a_step_of_the_models_own_is_guarded(callback):
    twin, stock = normalizing(OwnStep), normalizing(OwnStep)
    twin.compile(SGD(0.1), "mse"), stock.compile(keras.optimizers.SGD(0.1), "mse")
    assert "own" in fit(twin, with_one(np.nan, 0), Y, callbacks=[Callback()] * callback)
    fit(stock, X[8:], Y[8:])
    close(twin.get_weights(), stock.get_weights())
    assert stock.train_function.__module__.startswith("keras.")


def test_a_prepared_step_is_a_pure_function_as_keras_own_is():
    prepared, stock = gk.prepare(mlp(SGD(0.1)), micro_batch_size=5), mlp(keras.optimizers.SGD(0.1))
    results = []
    for model in (prepared, stock):
        model.train_on_batch(X, Y)
        groups = (model.trainable_variables, [], model.optimizer.variables, model.metrics_variables)
        logs, state = jax.jit(model.train_step)(tuple(map(values, groups)), (X, Y))
        results.append([logs["loss"], *state[0]])
    close(*results)


def test_a_prepared_model_keeps_a_stateful_layers_state():
    def made():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input([2, 2], 8), layers.GRU(1, stateful=True)])

    (trained := gk.prepare(made())).compile(SGD(0.0), "mse")
    fit(trained, x := X.reshape(-1, 2, 2), Y)
    called = made()
    for batch in np.split(x, 3):
        called(batch)
    close(trained.layers[0].states[0], called.layers[0].states[0])


def test_a_frozen_weight_is_not_searched_for_nans():
    model = mlp()
    model.layers[0].kernel.trainable = False
    model.compile(SGD(), "mse")
    fit(model)
    assert model.train_function._alarm.paths == []


def test_an_error_in_a_step_loses_no_weight():
    model = mlp(SGD(0.0, max_consecutive_skips=0))
    before = model.get_weights()
    with pytest.raises(FloatingPointError):
        fit(model, np.full((40, 4), np.nan), np.zeros(40), batch_size=1, callbacks=[Callback()])
    close(model.get_weights(), before, 0)
    model.compile(gk.optimizers.Adam(lazy=True), "mse")
    with pytest.raises(ValueError, match="`lazy=True` has no meaning on JAX"):
        fit(model)
    close(model.get_weights(), before, 0)


def test_the_callback_sees_through_keras_own_loss_scaler():
    x = noise(32, 3)
    x[9] = np.nan
    model = linear(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 8.0))
    history = feed(model, x, callbacks=[Callback()])
    norms = np.linalg.norm(x.reshape(4, 8, 3).mean(1), axis=1)
    close([history["grad_norm"], history["skipped_steps"]], [[np.nanmean(norms)], [1]])


def test_the_probe_stays_right_once_float32_has_rounded_the_averages_total():
    model = linear(SGD(0.0), 200)
    history = feed(model, noise(3200, 200, 0.5), batch_size=16, epochs=10, callbacks=[Callback()])
    close(history["grad_noise_scale"][-1], 4, 0.1)


@pytest.mark.parametrize("size", [1, 3, 7, 9])
def test_sliced_under_jit(size):
    x, w = noise(7, 3), np.arange(3.0)

    def squares(x, w):
        return jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(w)

    found = jax.jit(gk.sliced(squares, slice_size=size))(x, w=w)
    close(list(found), [np.mean((x @ w) ** 2), 2 * (x @ w) @ x / 7])
    close(jax.jit(gk.sliced(jnp.sin, slice_size=size, reduce="concat"))(x), np.sin(x))


def test_with_64_bits_on_a_float64_model_keeps_them():
    with jax.enable_x64():
        weight = keras.Variable(np.ones(2), dtype="float64")
        SGD(1.0, global_clipnorm=5e-12).apply([np.array([3.0, 4.0])], [weight])
        close(1 - weight.numpy(), [3e-12, 4e-12], 1e-3, 0)


def test_the_quickstart_runs_unchanged(capsys):
    quickstart.main(["--epochs", "4"])
    out = " ".join(capsys.readouterr().out.split())
    assert "brightest pixel is 255" in out
    assert float(out.split()[-1]) > 0.85


def test_the_docs_programs_run():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.S):
        exec(block, names)
    assert int(names["model"].optimizer.iterations) == 2


def test_the_loaders_say_that_they_need_tensorflow():
    with pytest.raises(ImportError, match="pip install tensorflow"):
        gk.datasets.load_mnist()
