"""Any `fit` with a twin is guarded, with no further line."""

import contextlib
import warnings

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import callbacks, layers

import tfgradkit as gk
from tests.support import (
    INTERFACES,
    ON_JAX,
    STALLED,
    close,
    fit,
    mirrored,
    mlp,
    regression,
    tensorflow_only,
    tf,
    through,
)
from tfgradkit.bridge.snapshots import Snapshot

SGD, Stalled = gk.optimizers.SGD, STALLED
X, Y = regression(24)
pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")


def with_one(value, row=15):
    x = X.copy()
    x[row, 0] = value
    return x


def normalizing(kind=keras.Sequential, shape=(4,)):
    keras.utils.set_random_seed(0)
    own = [layers.BatchNormalization(momentum=0.5), layers.Dense(1)]
    return kind([keras.Input(shape), *own] if shape else own)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class OwnFunction(OwnStep):
    train_step = None if ON_JAX else tf.function(OwnStep.train_step)


class Gan(keras.Model):
    """Its `optimizer` is an unused stock one, and it does not hold those that it steps."""

    def __init__(self, package, **settings):
        super().__init__()
        self.parts = [normalizing(), normalizing()]
        optimizers = [package.optimizers.SGD(0.1, **settings) for _ in self.parts]
        self.stepped = lambda: optimizers

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.stepped()):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(data[0], training=True) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


def made(case, package, folder):
    if ON_JAX and case in ("gan", "own step", "own function"):
        pytest.skip("its step is written for TensorFlow")
    if case == "gan":
        (model := Gan(package)).compile()
        return model
    kind = {"own step": OwnStep, "own function": OwnFunction}.get(case, keras.Sequential)
    with mirrored().scope() if case == "replicas" else contextlib.nullcontext():
        model = normalizing(kind, None if "unbuilt" in case or "function" in case else (4,))
        arguments = {"run_eagerly": "eager" in case, "steps_per_execution": 1 + ("groups" in case)}
        model.compile(package.optimizers.SGD(0.1), "mse", jit_compile="xla" in case, **arguments)
    if case == "reloaded":
        model.save(folder / "model.keras")
        return keras.saving.load_model(folder / "model.keras")
    return model


@pytest.mark.parametrize(
    "case",
    ["unbuilt groups", "unbuilt eager", "xla", "reloaded", "own step", "own function", "gan"],
)
def test_a_nan_leaves_the_model_that_training_without_its_batch_gives(case, tmp_path):
    twin, stock = (made(case, package, tmp_path) for package in (gk, keras))
    with pytest.warns(UserWarning, match="skipped at step 0.*counts further skips.$"):
        fit(twin, with_one(np.nan, 0), Y)
    fit(stock, X[8:], Y[8:])
    close(twin.get_weights(), stock.get_weights())


@pytest.mark.parametrize("row", [8, 15])
def test_every_replicas_statistics_stay_finite(row, tmp_path):
    fit(model := made("replicas", gk, tmp_path), with_one(np.nan, row), Y)
    assert model.optimizer.skipped_steps.numpy() == 1
    assert all(np.isfinite(x.numpy()).all() for w in model.weights for x in w.value.values)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_huge_input_stays_out_of_the_moving_statistics(prepared):
    (model := normalizing()).compile(SGD(0.1), "mse")
    with pytest.warns(UserWarning, match="moving_variance.*kept out|skipped"):
        (gk.prepare(model) if prepared else model).train_on_batch(with_one(1e20), Y)
    close(model.non_trainable_weights, [np.zeros(4), np.ones(4)])


def test_a_stock_optimizer_is_left_alone(tmp_path):
    plain, own = (made(case, keras, tmp_path) for case in ("plain", "own step"))
    for model in (plain, own):
        model.train_on_batch(with_one(np.nan), Y)
        assert np.isnan(model.layers[0].moving_mean[0])
    assert plain.train_function.__module__.startswith("keras.")
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    assert type(scaler) is keras.optimizers.LossScaleOptimizer


def test_a_frozen_backbone_costs_the_guard_nothing():
    frozen, moving = keras.Variable(np.ones(3), trainable=False), tf.Variable(1.0, trainable=False)

    @tf.function
    def step():
        snapshot = Snapshot([frozen, moving])
        tf.cond(tf.reduce_sum(frozen) > 0, lambda: moving.assign_add(1), lambda: moving + 0)
        snapshot.keep_only([frozen, moving])
        assert [x.variable is moving for x in snapshot.held] == [True]

    step()


def half_precision(optimizer):
    keras.config.set_dtype_policy("mixed_float16")
    return mlp(optimizer)


def test_mixed_float16_stalls_with_an_error_that_names_weights():
    model = half_precision(SGD())
    with pytest.raises(Stalled, match=f"{128 if ON_JAX else 101} updates in a row.*kernel"):
        fit(model, np.full((200, 4), np.nan), np.zeros(200), batch_size=1)


def test_the_loss_scale_recovers_soon_after_a_run_of_nans():
    model, (x, y) = half_precision(SGD()), regression(100)
    x[:60] = np.nan
    fit(model, x, y, batch_size=1)
    assert int(model.optimizer.iterations) == 40
    assert float(model.optimizer.dynamic_scale) >= 1 / 8


def test_a_loss_that_needs_a_scale_below_one_trains_as_in_keras():
    model = half_precision(gk.optimizers.Adam())
    fit(model, X, np.full(24, 5e4), batch_size=1, epochs=2)
    assert float(model.optimizer.dynamic_scale) < 1
    assert int(model.optimizer.iterations) > 24


def test_a_scaler_that_stays_keras_own_cannot_stall_in_silence():
    model = half_precision(
        keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(SGD(), {}))
    )
    with pytest.raises(Stalled, match="loss scale is down to"):
        fit(model, np.full((200, 4), np.nan), np.zeros(200), batch_size=1)


@pytest.mark.parametrize("case", ["plain", "gan"])
def test_under_xla_a_stall_is_an_error_soon_after_the_limit(case):
    model = made(case, gk, None) if case == "gan" else mlp()
    model.compile("sgd" if case == "gan" else SGD(), "mse", jit_compile=True)
    with pytest.raises(Stalled, match="128 updates in a row"):
        fit(model, np.full((400, 4), np.nan), np.zeros((400, 1)), batch_size=2, epochs=200)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("guarded", [False, True])
def test_a_loop_of_ones_own_is_warned_or_guarded(interface, guarded):
    model, optimizer = normalizing(), SGD(0.1)

    def step(x):
        with gk.guard_state(model) if guarded else contextlib.nullcontext():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step = through(interface, step)
    with pytest.warns(UserWarning, match="skips.$" if guarded else "moving_mean.*gk.guard_state"):
        step(with_one(np.nan)), optimizer.raise_if_stalled()
    step(X)
    expected = X.mean(0) / 2 + (0 if guarded else [np.nan, 0, 0, 0])
    found = model.layers[0].moving_mean.numpy()
    close(np.isnan(found), np.isnan(expected))
    if guarded:
        close(found, expected)


def test_guard_state_refuses_what_holds_no_variables():
    with pytest.raises(ValueError, match="models, layers or variables"), gk.guard_state([]):
        pass


def constant_gradient(optimizer):
    """One weight, from 0, whose gradient is 1."""
    layer = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(optimizer, lambda _, output: output[:, 0])
    return model


def descend(model, batches, *given, **arguments):
    fit(model, *np.ones((2, batches, 1)), batch_size=1, callbacks=list(given), **arguments)
    return model.get_weights()[0].item()


@pytest.mark.parametrize(
    ("settings", "name", "value", "expected"),
    [
        (
            {"momentum": 0.5},
            "momentum",
            0.25,
            -sum([1, 1.5, 1.75, 1.875, 1.46875, 1.36719, 1.3418, 1.33545]),
        ),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps", 4, -3),
        ({"clip": gk.clipping.ClipByValue(0.5)}, "limit", 0.25, -3),
    ],
)
def test_a_setting_that_a_callback_changes_takes_effect(settings, name, value, expected):
    model = constant_gradient(SGD(1.0, **settings))
    owner = settings.get("clip", model.optimizer)
    change = callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(owner, name, value))
    close(descend(model, 4, change, epochs=2), expected)


def test_a_change_that_cannot_take_effect_is_refused():
    model = constant_gradient(SGD(1.0))
    each_step = callbacks.LambdaCallback(
        on_train_batch_end=lambda i, logs: setattr(model.optimizer, "clipvalue", i + 1.0)
    )
    with pytest.raises(ValueError, match="each of 10 steps.*run_eagerly"):
        descend(model, 20, each_step)
    with pytest.raises(ValueError, match="`momentum` cannot change"):
        model.optimizer.momentum = 0.9


def test_the_last_window_lands_on_the_real_weights_and_not_on_swapped_ones():
    optimizer = SGD(1.0, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2)
    swap = callbacks.SwapEMAWeights(swap_on_epoch=True)
    # The weights are -1, -2 and -3, so their averages are -1, -1.5 and -2.25.
    close(descend(constant_gradient(optimizer), 5, swap), -2.25)


@tensorflow_only
@pytest.mark.parametrize("period", [None, 2])
def test_a_frozen_layer_is_not_overwritten_by_its_old_average(period):
    fit(model := mlp(optimizer := SGD(0.1, use_ema=True, ema_overwrite_frequency=period)))
    layer = model.layers[1]
    layer.kernel.assign(np.ones((4, 4)))
    for trainable in (False, True):
        layer.trainable, optimizer.learning_rate = trainable, 0.0
        model.compile(optimizer, "mse")
        fit(model)
        close(layer.kernel, np.ones((4, 4)))


BLOCKS = {
    "batch norm": lambda: layers.BatchNormalization(),
    "layer norm": lambda: layers.LayerNormalization(),
    "spectral norm": lambda: layers.SpectralNormalization(layers.Dense(3)),
    "stateful": lambda: layers.SimpleRNN(3, "relu", return_sequences=True, stateful=True),
    "dropout": lambda: layers.Dropout(0.3),
    "dense": lambda: layers.Dense(3),
}


@hypothesis.settings(max_examples=8 if ON_JAX else 20, phases=["generate"])
@hypothesis.given(st.randoms(use_true_random=True))
def test_any_bad_value_ends_in_a_finite_model_or_a_clear_error(random):
    blocks = random.sample(sorted(BLOCKS), 3)
    modes = ["plain", "eager", "xla", "prepared", "window", "replicas", "slices"]
    mode = random.choice(modes[:5] if "stateful" in blocks else modes)
    mode = "slices" if ON_JAX and mode == "replicas" else mode
    policy = random.choice(["float32", "float32", "mixed_float16", "mixed_bfloat16", "float16"])
    if ON_JAX and policy == "float16" and "stateful" in blocks:
        policy = "mixed_float16"  # JAX has no orthogonal initializer in float16.
    rule = random.choice(["SGD", "Adam", "Adagrad", "RMSprop"])
    values = np.random.default_rng(0).normal(size=(3, 16, 2, 3)).astype("float32")
    data = {"x": values[0], "y": values[1, :, :, :1], "weight": abs(values[2, :, :, 0])}
    place = data[random.choice(["x", "x", "x", "y", "weight"])]
    bad = random.choice([np.nan, np.inf, -np.inf, 3e38, 1e20, -1e12, 6e4])
    place[tuple(map(random.randrange, place.shape))] = bad
    hypothesis.note((blocks, mode, policy, rule, bad))

    keras.config.set_dtype_policy(policy)
    with mirrored().scope() if mode == "replicas" else contextlib.nullcontext():
        size = 4 if "stateful" in blocks else None
        inputs = [keras.Input([2, 3], size), keras.Input([2], size, "int32")]
        hidden = inputs[0] + layers.Embedding(5, 3)(inputs[1])
        for name in blocks:
            hidden = BLOCKS[name]()(hidden)
        model = keras.Model(inputs, layers.Dense(1)(hidden))
        window = 3 if mode == "window" else None
        optimizer = getattr(gk.optimizers, rule)(0.01, gradient_accumulation_steps=window)
        compiles = mode == "xla" or (ON_JAX and mode != "eager")
        model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=compiles)
    if mode in ("prepared", "slices"):
        gk.prepare(model, micro_batch_size=2 if mode == "slices" else None)
    batches = ((data["x"], np.arange(32).reshape(16, 2) % 5), data["y"], data["weight"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            parts = (
                keras.tree.map_structure(lambda x, i=i: x[i : i + 4], batches)
                for i in range(0, 16, 4)
            )
            model.fit(
                parts if ON_JAX else tf.data.Dataset.from_tensor_slices(batches).batch(4, True),
                verbose=0,
            )
        except Stalled as error:
            assert "Training has stalled" in str(error)
    states = [x for layer in model.layers for x in getattr(layer, "states", [])]
    for variable in [*model.weights, *states, *model.optimizer.variables]:
        if "log_scale" not in variable.name:
            assert np.isfinite(variable.numpy().astype("float64")).all(), variable.path
