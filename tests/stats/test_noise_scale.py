import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import tfgradkit as gk
from tests.stats import zoo
from tests.stats.test_callback import feed, linear
from tests.stats.test_gradient_stats import noise
from tests.support import close, fit, mirrored, mlp, regression, tf
from tests.training.test_forward_pass import Noise, around, state_of

SGD, Callback = gk.optimizers.SGD, gk.GradientStatsCallback


@pytest.mark.parametrize(
    "mode",
    ["plain", "stock", "xla", "eager", "slices", "window", "replicas", "scaled", "sum", "mean"],
)
def test_an_ordinary_fit_finds_a_linear_models(mode):
    # Examples are gradients of mean 0.5 and variance 1, so tr Σ / ‖G‖² is 4.
    with mirrored().scope() if mode == "replicas" else contextlib.nullcontext():
        window = 2 if mode == "window" else None
        optimizer = (keras if mode == "stock" else gk).optimizers.SGD(
            0.0, gradient_accumulation_steps=window
        )
        if mode == "scaled":
            optimizer = gk.optimizers.LossScaleOptimizer(optimizer)
        model = linear(optimizer, 200, jit_compile=mode == "xla", run_eagerly=mode == "eager")
    if mode == "sum":
        model.compile(optimizer, Summed())
    if mode == "slices":
        gk.prepare(model, micro_batch_size=3)
    stats = Callback(decay=None if mode == "mean" else 0.99, probe_every=2)
    history = feed(model, noise(1024, 200, 0.5), batch_size=16, callbacks=[stats])
    close([*history["grad_noise_scale"], stats.noise_scales()["net/only"]], [4, 4], 0.1)


class Summed(keras.Loss):
    def __init__(self):
        super().__init__(reduction="sum")

    def call(self, y, output):
        return output[:, 0]


def test_each_layer_has_its_own_and_dropout_counts_once():
    # Dropping half of a 1 gives a mean of 1 and a variance of 1. A table's row has its share p of
    # the examples, so its scale is (1 − Σp²) / Σp².
    inputs = [keras.Input([100]), keras.Input([], dtype="int32")]
    dropped = layers.Dense(1, use_bias=False, name="dropped")(layers.Dropout(0.5)(inputs[0]))
    model = keras.Model(inputs, dropped + layers.Embedding(20, 1, name="table")(inputs[1]))
    model.compile(SGD(0.0), lambda _, output: output[:, 0])
    data = [np.ones((6400, 100)), np.random.default_rng(0).integers(0, 20, 6400)]
    fit(model, data, np.zeros(6400), batch_size=32, callbacks=[stats := Callback(probe_every=1)])
    close([stats.noise_scales()[name] for name in ("dropped", "table")], [1, 19], 0.15)


@pytest.mark.parametrize("batch_size", [32, 512])
def test_on_real_data_it_is_within_twice_the_whole_data_sets(batch_size):
    run = zoo.Run.of(0, 32)
    run.train(model := run.mlp())
    x, y = run.x[:1797], run.y[:1797]
    with tf.GradientTape() as tape:
        loss = zoo.LOGITS(y, model(x))
    signal = tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights)) ** 2
    truth = np.mean(gk.example_norms(model, x, y) ** 2) / signal - 1
    model.optimizer.learning_rate = 0.0
    drawn = np.random.default_rng(0).integers(0, len(x), 400 * batch_size)
    history = fit(
        model, x[drawn], y[drawn], batch_size=batch_size, callbacks=[Callback(probe_every=4)]
    )
    assert 0.5 < history["grad_noise_scale"][0] / truth < 2


@pytest.mark.parametrize("window", [None, 2])
def test_pure_noise_gives_a_bound_and_never_zero(window, capsys):
    model = gk.prepare(linear(SGD(0.0, gradient_accumulation_steps=window), 50))
    stats = Callback(probe_every=1)
    history = feed(
        model, noise(400, 50, 0.0), batch_size=4, epochs=3, shuffle=True, callbacks=[stats]
    )
    assert all(50 < scale < np.inf for scale in history["grad_noise_scale"])
    stats.summary()
    assert "Noise dominates" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
def test_the_probe_changes_no_weight_metric_statistic_or_random_stream(mode):
    def run(probe_every):
        keras.utils.set_random_seed(0)
        noisy = [layers.Dropout(0.5), Noise(keras.random.normal)]
        noisy += [Noise(tf.random.normal)] * (mode != "xla")  # XLA does not seed it.
        x = keras.Input([4])
        hidden = keras.Sequential([*noisy, layers.BatchNormalization()])(x)
        outputs = [layers.SpectralNormalization(layers.Dense(1))(hidden) for _ in range(2)]
        model, (x, y) = keras.Model(x, outputs), regression()
        arguments = {"jit_compile": mode == "xla", "run_eagerly": mode == "eager"}
        model.compile(SGD(0.1), ["mse", "mae"], **arguments)
        history = fit(model, x, [y, y], epochs=2, callbacks=[Callback(probe_every=probe_every)])
        assert np.isfinite(history.pop("grad_noise_scale", [np.nan])[-1]) == bool(probe_every)
        return [*state_of(model), *history.values()]

    keras.backend.clear_session(free_memory=False)
    probed = run(1)
    keras.backend.clear_session(free_memory=False)
    close(probed, run(None), 0)


def test_a_key_that_cannot_apply_or_is_not_chosen_is_left_out():
    model, x = around(layers.GRU)
    model.compile(SGD(), "mse")
    assert "grad_noise_scale" not in fit(model, x, np.ones(8), batch_size=4, callbacks=[Callback()])
    chosen = Callback(keys=["grad_norm", "clip_rate"])
    assert set(fit(mlp(keras.optimizers.SGD()), callbacks=[chosen])) == {"loss", "grad_norm"}
    with pytest.raises(ValueError, match="`keys` must be one of.*grad_norm"):
        Callback(keys=["norm"])


def test_a_model_that_was_built_on_a_batch_has_one():
    model = keras.Sequential([layers.Dense(1)])
    model(regression(8)[0]), model.compile(SGD(0.0), "mse")
    assert fit(model, epochs=5, callbacks=[Callback(probe_every=1)])["grad_noise_scale"][-1] > 0


def test_a_model_that_fails_on_half_a_batch_trains_on_with_a_warning():
    fixed = layers.Lambda(lambda x: keras.ops.reshape(x, [8, 4]), output_shape=(4,))
    model = keras.Sequential(
        [keras.Input([4]), layers.BatchNormalization(), fixed, layers.Dense(1)]
    )
    model.compile(SGD(), "mse")
    with pytest.warns(UserWarning, match="failed on half a batch.*probe_every=None"):
        fit(model, callbacks=[Callback()])
    close(
        model.layers[0].moving_mean,
        np.array([0.99**3, 0.99**2, 0.99, 1]) / 100 @ regression()[0].reshape(4, 8, 4).mean(1),
    )
