import io
import json
import pickle
import tracemalloc

import h5py
import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.conformance.registry import OPTIMIZERS, classes
from tests.support import (
    ROOT,
    close,
    fit,
    mirrored,
    mlp,
    on_replicas,
    output_of,
    regression,
    start_python,
    tf,
    zeros,
)

Adam, Scaler = gk.optimizers.Adam, gk.optimizers.LossScaleOptimizer
X, Y = regression()


class Timid(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Bold(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate * 2)


def twin_of(rule):
    return type("Mine", (gk.GradientMixin, rule), {})()


@pytest.fixture
def h5(tmp_path):
    return tmp_path / "model.weights.h5"


def steps(model, count, start=0):
    for i in range(start, start + count):
        model.train_on_batch(X[i : i + 8], Y[i : i + 8])
    return model


def built(model):
    model.optimizer.build(model.trainable_variables)
    return model


def go_on_alike(first, second, tolerance=1e-5):
    close(steps(second, 3, 10).get_weights(), steps(first, 3, 10).get_weights(), tolerance)


def reloaded(model, how, folder, make):
    if how == "pickle":
        return pickle.loads(pickle.dumps(model))
    if how == "keras":
        model.save(folder / "model.keras")
        return keras.saving.load_model(folder / "model.keras")
    fresh = make()
    if how == "h5":
        model.save_weights(folder / "model.weights.h5")
        fresh.load_weights(folder / "model.weights.h5")
    else:
        path = tf.train.Checkpoint(model=model).save(f"{folder}/model")
        tf.train.Checkpoint(model=fresh).restore(path).expect_partial()
    return fresh


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("how", ["keras", "h5", "checkpoint", "pickle"])
def test_counters_rescaling_loss_scale_and_exclusions_survive(how, tmp_path):
    def make():
        return mlp(
            Scaler(gk.optimizers.AdamW(gk.schedules.ExponentialDecay(0.1, 2, 0.5), 0.5), 64.0, 3)
        )

    model = make()
    model.optimizer.inner_optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
    steps(model, 1).train_on_batch(X[:8] * np.nan, Y[:8])
    steps(model, 1).optimizer.learning_rate = 0.2
    loaded = reloaded(model, how, tmp_path, make)
    go_on_alike(model, loaded)
    optimizer = loaded.optimizer
    close([optimizer.iterations, optimizer.skipped_steps, optimizer.dynamic_scale], [5, 1, 64])
    assert (optimizer.last_skip.step, len(optimizer.last_skip.paths)) == (1, 8)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stock_optimizers_file_continues_in_its_twin(name, h5):
    case = OPTIMIZERS[name]
    twin, stock = (mlp(kind(0.01, **case.shared)) for kind in classes(case.rule))
    steps(stock, 2).save_weights(h5)
    built(twin).load_weights(h5)
    go_on_alike(stock, twin, 1e-3)


def test_a_stock_file_with_an_open_window_continues(h5):
    twin, stock = (mlp(x.optimizers.Adam(0.01, gradient_accumulation_steps=3)) for x in (gk, keras))
    steps(stock, 8).save_weights(h5)
    steps(twin, 1).load_weights(h5)
    assert int(twin.optimizer.iterations) == 2
    go_on_alike(stock, twin, 1e-4)


def test_a_file_without_optimizer_state_leaves_the_optimizer_alone(h5):
    for source in (mlp(), mlp(Adam(0.5)), mlp(keras.optimizers.Adam(0.5))):
        model = steps(mlp(Adam(0.1)), 1)
        before = [v.numpy() for v in model.optimizer.variables]
        source.save_weights(h5)
        model.load_weights(h5)
        close(model.optimizer.variables, before, 0)


def test_state_read_before_the_build_survives_another_save(h5):
    model, between, last = (mlp(Adam(0.1)) for _ in range(3))
    steps(model, 2).save_weights(h5)
    between.load_weights(h5), between.save_weights(h5), last.load_weights(h5)
    go_on_alike(model, last)


def scaled(package, wanted):
    optimizer = package.optimizers.Adam(0.1)
    return mlp(keras.optimizers.LossScaleOptimizer(optimizer, 4.0) if wanted else optimizer)


@pytest.mark.parametrize("how", ["h5", "checkpoint"])
@pytest.mark.parametrize(("before", "after"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("package", [gk, keras], ids=["twin", "stock"])
def test_a_loss_scaler_may_come_or_go(package, before, after, how, tmp_path):
    first, second = steps(scaled(package, before), 3), scaled(gk, after)
    if before:
        first.optimizer.dynamic_scale.assign(16.0)
    reloaded(first, how, tmp_path, lambda: built(second) if how == "h5" else second)
    go_on_alike(first, second, 1e-4)
    assert int(second.optimizer.iterations) == 6
    if after:
        close(second.optimizer.dynamic_scale, 16 if before else 4)


def test_a_mixed_float16_model_keeps_its_slots(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = steps(mlp(Adam(0.01)), 4)
    keras.config.set_dtype_policy("float32")
    loaded = reloaded(model, "keras", tmp_path, None)
    assert int(loaded.optimizer.iterations) > 0
    close(loaded.optimizer.variables, model.optimizer.variables, 0)


def test_a_multi_optimizer_resumes(tmp_path):
    parts = keras.optimizers.OptimizerMap(Adam(0.1), {".*bias": gk.optimizers.SGD(0.1, 0.9)})
    model = steps(mlp(keras.optimizers.MultiOptimizer(parts)), 2)
    go_on_alike(model, reloaded(model, "keras", tmp_path, None))


@pytest.mark.parametrize("how", ["keras", "h5", "checkpoint"])
def test_state_for_weights_frozen_since_is_dropped(how, tmp_path):
    def frozen(model):
        model.layers[1].trainable = False
        return model

    model = mlp()
    model.compile(
        Adam(0.1, weight_specs=[gk.WeightSpec(model.layers[2], learning_rate_scale=0.5)]), "mse"
    )
    slots = [v.numpy() for v in steps(model, 2).optimizer.variables[2:18]]
    with pytest.warns(UserWarning, match=f"{model.layers[1].name}/kernel.* is dropped"):
        loaded = reloaded(frozen(model), how, tmp_path, lambda: frozen(mlp(Adam(0.1), seed=1)))
        loaded.optimizer.build(loaded.trainable_weights)
    close(loaded.optimizer.variables[2:14], slots[:4] + slots[8:], 0)


@keras.saving.register_keras_serializable("tests")
class Renamed(keras.Model):
    """Its layers get new names in each instance."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = keras.layers.Dense(4), keras.layers.Dense(4)

    def build(self, shape):
        self.first.build(shape), self.second.build(shape)

    def call(self, x):
        return self.second(self.first(x))[:, :1]


def test_what_was_selected_is_saved_by_position(tmp_path):
    model = Renamed()
    model(X)
    specs = [gk.WeightSpec(model.first, learning_rate_scale=0.1)]
    model.compile(
        gk.optimizers.SGD(
            0.1, weight_specs=specs, clip=gk.clipping.ClipByValue(0.01, include=model.second.name)
        ),
        "mse",
    )
    loaded = reloaded(steps(model, 1), "keras", tmp_path, None)
    assert loaded.first.name != model.first.name
    go_on_alike(model, loaded)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (lambda: Adam(), lambda: gk.optimizers.Adamax(), "Adam rule"),
        (lambda: Adam(), lambda: Adam(amsgrad=True), "needs '0.slot_velocity_hat'"),
        (
            lambda: gk.optimizers.RMSprop(momentum=0.5),
            lambda: gk.optimizers.RMSprop(centered=True),
            "no place for '0.slot_momentum'",
        ),
        (lambda: Adam(), lambda: twin_of(Timid), "not Timid"),
        (lambda: Adam(use_ema=True), lambda: Adam(), "no place for '0.average'"),
        (lambda: Adam(gradient_accumulation_steps=2), lambda: Adam(), "part-filled window"),
        (
            lambda: Adam(clip=gk.clipping.AutoClip()),
            lambda: Adam(clip=gk.clipping.AutoClip(history=5)),
            "shape",
        ),
        (lambda: keras.optimizers.Lion(name="own"), lambda: Adam(), "8 slots where 16"),
        (lambda: keras.optimizers.Adamax(), lambda: Adam(), "Adamax rule, not Adam"),
        (lambda: twin_of(Timid), lambda: twin_of(Bold), "Timid rule, not Bold"),
    ],
)
def test_state_that_does_not_fit_is_an_error_or_a_fresh_start(saved, loaded, message, h5):
    steps(mlp(saved()), 1).save_weights(h5)
    trained, unbuilt, fresh = steps(mlp(loaded()), 1), mlp(loaded()), mlp()
    before = [v.numpy() for v in trained.optimizer.variables]
    with pytest.raises(ValueError, match=f"{message}.*before `compile`"):
        trained.load_weights(h5)
    with pytest.warns(UserWarning, match=message):
        trained.load_weights(h5, skip_mismatch=True)
    close(trained.optimizer.variables, before, 0)
    with pytest.warns(UserWarning, match=f"starts afresh.*({message}|stock)"):
        unbuilt.load_weights(h5), built(unbuilt)
    fresh.load_weights(h5), fresh.compile(loaded(), "mse")
    close(unbuilt.optimizer.variables, built(fresh).optimizer.variables, 0)


def test_a_checkpoint_that_does_not_fit_stays_an_error(tmp_path):
    loaded = reloaded(
        steps(mlp(Adam()), 1), "checkpoint", tmp_path, lambda: mlp(Adam(amsgrad=True))
    )
    for _ in range(2):
        with pytest.raises(ValueError, match="velocity_hat"):
            steps(loaded, 1)


def test_weights_unfrozen_since_are_an_error(h5):
    model = mlp(Adam())
    model.layers[0].trainable = False
    model.compile(Adam(), "mse")
    steps(model, 1).save_weights(h5)
    with pytest.raises(ValueError, match="6 weights do not include the 8"):
        steps(mlp(Adam()), 1).load_weights(h5)


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("name", ["amsgrad", "Adafactor", "Nadam", "SignMomentum"])
def test_a_stock_tf_checkpoint_continues_in_its_twin(name, earlier, tmp_path):
    twin, stock = (mlp(x(0.01, **OPTIMIZERS[name].shared)) for x in classes(OPTIMIZERS[name].rule))
    loaded = reloaded(steps(stock, 2), "checkpoint", tmp_path, lambda: steps(twin, earlier))
    go_on_alike(stock, loaded, 1e-4)


@pytest.mark.parametrize("package", [gk, keras], ids=["twin", "stock"])
def test_a_checkpoint_that_does_not_fit_assigns_nothing(package, tmp_path):
    model = steps(mlp(Adam(0.1), seed=1), 1)
    state = [*model.weights, *model.optimizer.variables]
    before, saved = [v.numpy() for v in state], steps(mlp(package.optimizers.Adam(amsgrad=True)), 2)
    with pytest.raises(ValueError, match="does not fit"):
        reloaded(saved, "checkpoint", tmp_path, lambda: model)
    close(state, before, 0)


def test_a_checkpoint_has_each_slot_under_its_name(tmp_path):
    optimizer = steps(mlp(Adam()), 2).optimizer
    path = tf.train.Checkpoint(optimizer=optimizer).write(f"{tmp_path}/state")
    saved = tf.train.load_variable(path, "optimizer/tfgradkit/.ATTRIBUTES/2:slot_velocity")
    close(saved, optimizer._velocities[2], 0)


def test_a_checkpoint_copies_no_slot_on_the_host(tmp_path):
    weights, optimizer = [zeros(1000, 1000) for _ in range(4)], Adam()
    stats = gk.GradientStats().attach(optimizer)
    optimizer.apply([tf.ones([1000, 1000])] * 4, weights)
    checkpoint = tf.train.Checkpoint(optimizer=optimizer, stats=stats)
    tracemalloc.start()
    try:
        checkpoint.write(f"{tmp_path}/state")
        saving = tracemalloc.get_traced_memory()[1]
        checkpoint.read(f"{tmp_path}/state").assert_consumed()
        adopted, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert saving < 2e6  # Each of the 12 arrays has 4 MB.
    assert peak - adopted < 17e6  # An array that happens to be aligned becomes a tensor's storage.


def test_a_checkpoint_in_a_graph_holds_the_live_statistics_and_the_merged_window(tmp_path):
    def make(window):
        optimizer = gk.optimizers.SGD(1.0, gradient_accumulation_steps=window)
        weight, stats = zeros(), gk.GradientStats(None).attach(optimizer)
        optimizer.build([weight])
        return tf.train.Checkpoint(weight=weight, optimizer=optimizer, stats=stats)

    with mirrored().scope():
        first = make(2)
    write = tf.function(lambda: first.write(f"{tmp_path}/state"))
    for grads in ([1, 1], [1, 1], [3, 3], [3, 3], [1, 11]):
        on_replicas(
            lambda g, n: first.optimizer.apply([g], [first.weight], weight=n), grads, [9, 1]
        )
        write()
    (second := make(2)).read(f"{tmp_path}/state").assert_consumed()
    close(second.stats.result()["grad_variance"], 2)
    second.optimizer.apply([8.0], [second.weight], weight=10)
    close(second.weight, -1 - 3 - 5)


def test_a_newer_format_is_refused(h5):
    model = steps(mlp(Adam()), 1)
    model.save_weights(h5)
    with h5py.File(h5, "r+") as file:
        group = file["optimizer/vars/tfgradkit"]
        header = json.load(io.BytesIO(group.pop("header")[()].tobytes()))
        group["header"] = np.frombuffer(json.dumps({**header, "version": 99}).encode(), "uint8")
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        model.load_weights(h5)


def test_forgetting_prepare_after_loading_is_an_error(tmp_path):
    model = steps(gk.prepare(mlp(Adam(gradient_accumulation_steps=2))), 2)
    loaded = reloaded(model, "keras", tmp_path, None)
    with pytest.raises(ValueError, match="gk.prepare"):
        fit(loaded)
    go_on_alike(model, gk.prepare(loaded))


def test_sharded_weights_resume(tmp_path):
    model, loaded = mlp(Adam(0.01), width=64), mlp(Adam(0.01), width=64)
    fit(model, *regression(width=64))
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=5e-5)
    loaded.load_weights(tmp_path / "model.weights.json")
    loaded.optimizer.build(loaded.trainable_weights)
    close(loaded.optimizer.variables, model.optimizer.variables, 0)


def test_a_model_opens_without_tfgradkit():
    program = (
        "import keras, sys; keras.saving.load_model(sys.argv[1], compile=False); "
        "print('tfgradkit' in sys.modules)"
    )
    assert output_of(start_python("-c", program, ROOT / "tests/golden/v1/model.keras")).split() == [
        "False"
    ]


def test_a_model_with_nothing_to_train_saves_and_loads(tmp_path):
    model = mlp()
    model.trainable = False
    model.compile(Adam(use_ema=True, gradient_accumulation_steps=2), "mse")
    twice = reloaded(reloaded(model, "keras", tmp_path, None), "keras", tmp_path, None)
    close(twice.get_weights(), model.get_weights(), 0)
