"""Ordinary Keras programs, in which only the optimizer changes and the callback is added."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

import tfgradkit as gk
from tests.support import close, fit, mlp, regression

RANDOM = np.random.default_rng(0)


def both_ways(program, tolerance=1e-4):
    """Runs `program(optimizers, extra callbacks)` on stock Keras and on tfgradkit."""
    results = []
    for package, extra in ((keras, []), (gk, [gk.GradientStatsCallback()])):
        keras.utils.set_random_seed(0)
        results.append(program(package.optimizers, extra))
    close(results[1], results[0], tolerance)


def test_a_keras_application_is_fine_tuned_in_two_phases():
    images, labels = RANDOM.random((8, 32, 32, 3), "float32"), RANDOM.integers(0, 3, 8)

    def program(optimizers, extra):
        full = keras.applications.MobileNetV2((32, 32, 3), 0.35, include_top=False, weights=None)
        base = keras.Model(full.input, full.get_layer("block_2_add").output)
        model = keras.Sequential(
            [base, layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
        )
        for base.trainable, rate in ((False, 0.1), (True, 0.01)):
            model.compile(
                optimizers.SGD(rate, 0.9, global_clipnorm=1.0), "sparse_categorical_crossentropy"
            )
            fit(model, images, labels, callbacks=extra)
        return model.get_weights()

    both_ways(program, 1e-3)


@pytest.mark.filterwarnings("ignore:Layer .lstm")  # Keras warns that the mask ends there.
def test_an_lstm_with_masking():
    sequences = (
        RANDOM.random((16, 5, 2), "float32")
        * (np.arange(5) < RANDOM.integers(1, 6, (16, 1)))[..., None]
    )

    def program(optimizers, extra):
        model = keras.Sequential(
            [keras.Input([5, 2]), layers.Masking(), layers.LSTM(3, dropout=0.2), layers.Dense(1)]
        )
        model.compile(optimizers.RMSprop(clipnorm=0.5), "mse")
        fit(model, sequences, sequences.sum((1, 2)), epochs=2, callbacks=extra)
        return model.get_weights()

    both_ways(program)


def test_a_recommender_with_embeddings():
    # No id repeats within a batch, which stock Keras would get wrong.
    data = {"user": np.arange(32) % 11, "item": np.arange(32) * 3 % 17}

    def program(optimizers, extra):
        inputs = {name: keras.Input([], dtype="int32", name=name) for name in data}
        user = layers.Embedding(11, 4, embeddings_constraint=keras.constraints.MaxNorm(0.05, 1))(
            inputs["user"]
        )
        model = keras.Model(inputs, layers.Dot(1)([user, layers.Embedding(17, 4)(inputs["item"])]))
        model.compile(optimizers.Adagrad(0.5), "mse")
        fit(model, data, np.cos(np.arange(32)), epochs=2, callbacks=extra)
        return model.get_weights()

    both_ways(program)


class Gan(keras.Model):
    def __init__(self, optimizers):
        super().__init__()
        self.generator = keras.Sequential([keras.Input([4]), layers.Dense(4)])
        self.critic = mlp()
        self.d_optimizer, self.g_optimizer = (
            optimizers.Adam(0.01, name="d"),
            optimizers.Adam(0.01, name="g"),
        )
        self.compile()

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generator(tf.sin(9 * real)))))
            d_loss = tf.reduce_mean(tf.nn.softplus(-self.critic(real))) - g_loss
        steps = (
            (self.d_optimizer, d_loss, self.critic),
            (self.g_optimizer, g_loss, self.generator),
        )
        grads = [tape.gradient(loss, net.trainable_weights) for _, loss, net in steps]
        for (optimizer, _, net), own in zip(steps, grads):
            optimizer.apply_gradients(zip(own, net.trainable_weights))
        return {"d_loss": d_loss}


def test_a_gan():
    def program(optimizers, extra):
        gan = Gan(optimizers)
        watch = [
            gk.GradientStatsCallback(optimizer=[gan.d_optimizer, gan.g_optimizer]) for _ in extra
        ]
        history = fit(gan, regression()[0], callbacks=watch)
        assert ({"d_grad_norm", "g_grad_snr"} <= set(history)) == bool(extra)
        return gan.get_weights()

    both_ways(program)


def test_a_tf_module_with_plain_variables_can_be_exported_with_its_step(tmp_path):
    class Line(tf.Module):
        def __init__(self, optimizer):
            self.optimizer, self.slope = optimizer, None

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def step(self, x):
            if self.slope is None:
                self.slope, self.offset = (
                    tf.Variable(0.5, name="slope"),
                    tf.Variable(0.0, name="offset"),
                )
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.slope * x + self.offset - 3 * x) ** 2)
            weights = [self.slope, self.offset]
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    def program(optimizers, extra):
        line = Line(optimizers.Adam(0.1))
        line.step([1.0, 2.0])
        if extra:
            tf.saved_model.save(line, str(tmp_path))
            line = tf.saved_model.load(str(tmp_path))
        line.step([3.0, 4.0])
        return [line.slope, line.offset]

    both_ways(program)


USUAL = {
    "best weights": lambda _: callbacks.EarlyStopping(
        "loss", mode="max", patience=1, restore_best_weights=True
    ),
    "swap": lambda _: callbacks.SwapEMAWeights(swap_on_epoch=True),
    "scheduler": lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    "checkpoint": lambda folder: callbacks.ModelCheckpoint(f"{folder}/model.keras", save_freq=3),
    "backup": lambda folder: callbacks.BackupAndRestore(folder / "backup"),
}


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_callbacks(name, tmp_path):
    def program(optimizers, extra):
        model = mlp(optimizers.Adam(0.05, use_ema=name == "swap", ema_momentum=0.5))
        history = fit(
            model, epochs=3, validation_data=regression(), callbacks=[USUAL[name](tmp_path), *extra]
        )
        fit(model)
        return [*model.get_weights(), history["val_loss"]]

    both_ways(program)


def test_a_restored_best_epoch_wins_over_master_copies():
    keras.config.set_dtype_policy("bfloat16")
    model = mlp(gk.optimizers.SGD(0.1))
    fit(model, epochs=3, callbacks=[USUAL["best weights"](None)])
    best = model.get_weights()
    model.optimizer.learning_rate = 0.0
    fit(model)
    close(model.get_weights(), best, 0)


def test_swapping_averages_works_on_16_bit_weights():
    keras.config.set_dtype_policy("bfloat16")
    model = mlp(gk.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
    losses = fit(
        model, epochs=3, validation_data=regression(), callbacks=[callbacks.SwapEMAWeights()]
    )["val_loss"]
    assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore::UserWarning:keras")
def test_export_and_clone(tmp_path):
    x, _ = regression()
    model = gk.prepare(mlp(gk.optimizers.Adam(clip=gk.clipping.AutoClip())), micro_batch_size=3)
    fit(model, callbacks=[gk.GradientStatsCallback()])
    model.export(str(tmp_path), verbose=False)
    exported = tf.saved_model.load(str(tmp_path))
    close(exported.serve(x), model(x))
    before, clone = model.get_weights(), keras.models.clone_model(model)
    clone.compile(gk.optimizers.Adam.from_config(model.optimizer.get_config()), "mse")
    fit(clone)
    close(model.get_weights(), before, 0)
    assert int(clone.optimizer.iterations) == 4


def test_float8_training_matches_stock():
    def program(optimizers, extra):
        model = mlp(width=16)
        for layer in model.layers:
            layer.quantize("float8")
        model.compile(optimizers.SGD(0.01), "mse")
        fit(model, *regression(width=16), callbacks=extra)
        return model.get_weights()

    both_ways(program)
