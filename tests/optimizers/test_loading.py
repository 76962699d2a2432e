"""Loading never overrides what the user has just set, and state never lands on another weight."""

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers.schedules import CosineDecay

import tfgradkit as gk
from tests.golden import kinds
from tests.optimizers.test_saving import X, built, go_on_alike, reloaded, steps
from tests.support import ROOT, Listing, close, mlp, tf, zeros

Adam, SGD = gk.optimizers.Adam, gk.optimizers.SGD


class WithoutConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak):
        self._peak = keras.ops.convert_to_tensor(peak)

    def __call__(self, step):
        return self._peak / keras.ops.cast(step + 1, "float32")


@pytest.fixture
def h5(tmp_path):
    return tmp_path / "model.weights.h5"


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (1e-2, 1e-5, "a rate of 0.01, not 1e-05"),
        (1e-2, CosineDecay(1e-2, 4), "another schedule"),
        (CosineDecay(1e-2, 2), CosineDecay(1e-2, 40), "another schedule"),
        (WithoutConfig(0.1), WithoutConfig(0.01), "another schedule"),
    ],
)
def test_a_second_stage_trains_at_its_own_rate(first, second, reason, h5):
    steps(mlp(Adam(first)), 3).save_weights(h5)
    twin, stock = mlp(Adam(second), seed=1), mlp(seed=1)
    with pytest.warns(UserWarning, match=f"starts afresh.*{reason}.*optimizer.build"):
        twin.load_weights(h5)
    stock.load_weights(h5), stock.compile(keras.optimizers.Adam(second), "mse")
    go_on_alike(stock, twin, 1e-4)


@pytest.mark.parametrize(
    "rate",
    [lambda: 0.1, lambda: WithoutConfig(0.1), lambda: gk.schedules.Warmup(CosineDecay(0.1, 9), 2)],
)
def test_the_same_program_resumes_at_the_rate_that_it_had_come_to(rate, h5):
    first, second = steps(mlp(Adam(rate())), 2), mlp(Adam(rate()), seed=1)
    first.optimizer.learning_rate = 0.02
    first.save_weights(h5)
    second.load_weights(h5), second.load_weights(h5)
    go_on_alike(first, second)


def test_a_reloaded_model_saves_the_rate_that_its_run_began_with(h5, tmp_path):
    first, last = steps(mlp(Adam(0.1)), 2), mlp(Adam(0.1))
    first.optimizer.learning_rate = 0.02
    reloaded(first, "keras", tmp_path, None).save_weights(h5)
    last.load_weights(h5)
    close([last.optimizer.iterations, last.optimizer.learning_rate], [2, 0.02])


def test_a_rate_assigned_before_or_after_loading_is_kept(h5):
    steps(mlp(Adam(0.1)), 2).save_weights(h5)
    before, after = mlp(Adam(0.1)), mlp(Adam(0.1))
    before.optimizer.learning_rate = 1e-5
    with pytest.warns(UserWarning, match="starts afresh"):
        before.load_weights(h5)
    after.load_weights(h5)
    after.optimizer.learning_rate = 1e-5
    for model, count in ((before, 0), (after, 2)):
        close([built(model).optimizer.learning_rate, model.optimizer.iterations], [1e-5, count])


@pytest.mark.parametrize("how", ["h5", "checkpoint"])
def test_a_built_optimizer_or_one_in_a_checkpoint_takes_the_files_rate(how, tmp_path):
    first, second = steps(mlp(Adam(0.1)), 2), mlp(Adam(1e-5))
    go_on_alike(
        first, reloaded(first, how, tmp_path, lambda: built(second) if how == "h5" else second)
    )


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_file_resumes_in_the_same_rule_only(version):
    path = ROOT / f"tests/golden/v{version}/nadam.weights.h5"
    same, other = kinds.model(gk.optimizers.Nadam(0.5)), kinds.model(Adam(0.5))
    same.load_weights(path)
    with pytest.warns(UserWarning, match="starts afresh.*Nadam rule"):
        other.load_weights(path)
    found = [[x.optimizer.iterations, x.optimizer.learning_rate] for x in (same, other)]
    close(found, [[3, 0.1], [0, 0.5]])


def test_a_refused_file_leaves_the_loss_scale_alone(h5):
    def scaled(rule, scale):
        return mlp(gk.optimizers.LossScaleOptimizer(rule, scale))

    steps(scaled(Adam(), 4.0), 1).save_weights(h5)
    unbuilt, ready = scaled(SGD(), 64.0), built(scaled(SGD(), 64.0))
    for model in (unbuilt, ready):
        with pytest.warns(UserWarning, match="Adam rule"):
            model.load_weights(h5, skip_mismatch=True)
        close([model.optimizer.dynamic_scale, model.optimizer.step_counter], [64, 0])


def test_a_new_head_trains_from_step_zero(h5):
    def with_head(width, optimizer):
        model = keras.Sequential([keras.Input([4]), layers.Dense(3), layers.Dense(width)])
        model.compile(optimizer, "mse")
        return model

    steps(with_head(1, Adam(0.1, use_ema=True)), 3).save_weights(h5)
    twin = with_head(2, Adam(0.1, use_ema=True))
    with pytest.warns(UserWarning, match="could not be loaded"):
        twin.load_weights(h5, skip_mismatch=True)
    stock = with_head(2, keras.optimizers.Adam(0.1))
    stock.set_weights(twin.get_weights())
    with pytest.warns(UserWarning, match="starts afresh"):
        go_on_alike(stock, twin, 1e-4)


class Pair(keras.Model):
    """Keras loads `optimizer` before these layers, and each instance gives them new names."""

    def __init__(self, frozen):
        super().__init__()
        self.shallow, self.upper = layers.Dense(4), layers.Dense(4)
        self(X)
        self.layers[frozen].trainable = False
        self.compile(SGD(0.1, 0.9), "mse")

    def call(self, x):
        return self.upper(self.shallow(x))


@pytest.mark.parametrize("how", ["h5", "checkpoint"])
def test_one_layer_never_gets_anothers_momentum(how, tmp_path):
    saved = steps(Pair(frozen=1), 2)
    with pytest.raises(ValueError, match="do not include"):
        reloaded(saved, how, tmp_path, lambda: built(Pair(frozen=0)))
    go_on_alike(saved, reloaded(saved, how, tmp_path, lambda: built(Pair(frozen=1))))


def test_nor_from_a_file_that_does_not_say_where_its_weights_are(h5):
    def frozen(index):
        model = mlp()
        model.layers[index].trainable = False
        model.compile(SGD(0.1, 0.9), "mse")
        return model

    steps(frozen(1), 2).save_weights(h5)
    with h5py.File(h5, "r+") as file:
        header = file["optimizer/vars/tfgradkit/header"]
        header[:] = np.frombuffer(header[()].tobytes().replace(b'"places"', b'"absent"'), "uint8")
    with pytest.warns(UserWarning, match="starts afresh"):
        model = frozen(2)
        model.load_weights(h5), built(model)
    close(model.optimizer.momentums, [np.zeros(x.shape) for x in model.trainable_weights])


@pytest.mark.parametrize("edit", ["spec", "clipper", "order"])
def test_an_edit_to_a_config_wins_over_the_saved_positions(edit):
    specs = [gk.WeightSpec(x, learning_rate_scale=k) for x, k in (("a", 0.5), ("c", 0.25))]
    optimizer = SGD(1.0, weight_specs=specs, clip=gk.clipping.ClipByValue(2.0, include="a"))
    optimizer.build(weights := [zeros(name=name) for name in "abc"])
    config = optimizer.get_config()
    if edit == "spec":
        config["weight_specs"][0]["config"]["match"] = ["b"]
    elif edit == "clipper":
        config["clip"] = [gk.clipping.ClipByValue(2.0)]
    else:
        config["weight_specs"].reverse()
    SGD.from_config(config).apply([8.0] * 3, weights)
    close(weights, {"spec": [-2, -4, -2], "clipper": [-1, -2, -0.5], "order": [-1, -8, -2]}[edit])


def test_exclusions_from_a_file_reach_a_fit_that_was_traced(h5):
    first, second = (mlp(gk.optimizers.AdamW(0.1, 0.5)) for _ in range(2))
    first.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    steps(first, 1).save_weights(h5)
    steps(second, 1).load_weights(h5)
    go_on_alike(first, second)


class Lazily(SGD):
    def update_step(self, gradient, variable, learning_rate):
        if not hasattr(self, "calls"):
            with tf.init_scope():
                self.calls = self.add_variable((), name="calls")
        self.assign_add(self.calls, 1.0)
        super().update_step(gradient / self.calls, variable, learning_rate)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_variable_that_a_rule_makes_in_its_first_step_is_saved(earlier, tmp_path):
    first = steps(mlp(Lazily(0.1)), 2)
    go_on_alike(first, reloaded(first, "h5", tmp_path, lambda: steps(mlp(Lazily(0.1)), earlier)))


def test_layers_in_a_list_are_restored_when_the_optimizer_is_built(tmp_path):
    first, second = steps(Listing(gk.optimizers), 2), Listing(gk.optimizers)
    status = tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(f"{tmp_path}/state"))
    built(second), status.assert_consumed()
    go_on_alike(first, second)
