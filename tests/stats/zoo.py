"""Healthy networks of many kinds, and networks with one planted fault, on real digits.

`python -m tests.stats.zoo SEED WIDTH [MNIST FOLDER]` prints their findings. The thresholds were set
that way, on other seeds and widths than the test's.
"""

import dataclasses
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.datasets import load_digits

import tfgradkit as gk
from tests.support import ON_JAX, tf

Adam, SGD = gk.optimizers.Adam, gk.optimizers.SGD
BATCH, STEPS, BAD_STEP = 32, 300, 150
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
HEALTHY, SICK = {}, {}


@dataclasses.dataclass
class Run:
    """Square images in the order of training, their labels, and a width for the layers."""

    x: np.ndarray
    y: np.ndarray
    width: int

    @classmethod
    def of(cls, seed, width, folder=None):
        keras.utils.set_random_seed(seed)
        if folder:
            train = gk.datasets.load_mnist(
                50_000, binarization=None, path=folder, labels=True
            ).train
            x, y = (part.numpy() for part in next(iter(train)))
            x = x.reshape(-1, 14, 2, 14, 2).mean((2, 4))
        else:
            x, y = load_digits(return_X_y=True)
            x = (x / 16).reshape(-1, 8, 8).astype("float32")
        random = np.random.default_rng(seed)
        order = np.concatenate([random.permutation(len(x)) for _ in range(6)])[: BATCH * STEPS]
        return cls(x[order], y[order], width)

    def stack(self, *body, outputs=10):
        return keras.Sequential(
            [keras.Input(self.x.shape[1:]), *body, layers.Dense(outputs, name="head")]
        )

    def mlp(self, depth=2, activation="relu", **arguments):
        hidden = [
            layers.Dense(self.width, activation, name=f"hidden_{i}", **arguments)
            for i in range(depth)
        ]
        return self.stack(layers.Flatten(), *hidden)

    def channels(self):
        return layers.Reshape([*self.x.shape[1:], 1])

    def train(self, model, optimizer=None, loss=LOGITS, data=None, watched=None, **arguments):
        model.compile(optimizer or Adam(), loss, **arguments)
        stats = gk.GradientStatsCallback(optimizer=watched)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "An update was skipped|Gradients do not exist")
            model.fit(
                *(data or (self.x, self.y)),
                batch_size=BATCH,
                shuffle=False,
                verbose=0,
                callbacks=[stats],
            )
        return stats


def healthy(function):
    HEALTHY[function.__name__] = function
    return function


def sick(kind, layer=None, also=()):
    """`kind` must be found, in a layer whose name has `layer`. `also` may follow from the fault."""

    def register(function):
        SICK[function.__name__] = function, kind, layer, set(also)
        return function

    return register


@healthy
def mlp_with_stock_sgd(run):
    return run.train(run.mlp(), keras.optimizers.SGD(0.05, 0.9))


@healthy
def converged_mlp_with_clipping(run):
    return run.train(run.mlp(3), Adam(gk.schedules.OneCycle(1e-2, STEPS), global_clipnorm=1.0))


@healthy
def cnn_with_normalization(run):
    body = [run.channels()]
    for _ in range(2):
        body += [layers.Conv2D(run.width // 2, 3, 2), layers.BatchNormalization(), layers.ReLU()]
    return run.train(run.stack(*body, layers.Flatten(), layers.Dropout(0.2)), SGD(0.03, 0.9))


class LayerScale(layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape[-1:], keras.initializers.Constant(1e-6), name="gamma")

    def call(self, x):
        return x * self.gamma


@healthy
def convnext(run):
    images = keras.Input(run.x.shape[1:])
    x = layers.Conv2D(run.width // 2, 2, 2)(run.channels()(images))
    for _ in range(2):
        block = layers.LayerNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
        x = x + LayerScale()(layers.Dense(run.width // 2)(layers.Dense(run.width, "gelu")(block)))
    return run.train(
        keras.Model(images, layers.Dense(10)(layers.Flatten()(x))), gk.optimizers.AdamW()
    )


@healthy
def transformer(run):
    images = keras.Input(run.x.shape[1:])
    x = layers.EinsumDense("abc,cd->abd", (run.x.shape[1], run.width), bias_axes="bd")(images)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(run.width)(layers.Dense(run.width, "relu")(x)))
    model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    return run.train(model, Adam(gk.schedules.Warmup(2e-3, 30), global_clipnorm=1.0))


@healthy
def lora(run):
    model = run.mlp()
    run.train(model)
    for layer in model.layers[1:]:
        layer.enable_lora(4)
    return run.train(model, data=(run.x[:, ::-1], run.y))


@healthy
def gentle_fine_tuning(run):
    model = run.mlp()
    run.train(model)
    return run.train(model, Adam(1e-4))


@healthy
def recurrent(run):
    return run.train(run.stack(layers.LSTM(run.width)), gk.optimizers.RMSprop(3e-3))


class Gan(keras.Model):
    def __init__(self, pixels, width):
        super().__init__()
        self.generator, self.critic = (
            keras.Sequential([keras.Input([inputs]), layers.Dense(width, "leaky_relu"), last])
            for inputs, last in ((8, layers.Dense(pixels, "sigmoid")), (pixels, layers.Dense(1)))
        )
        self.both = {"g": Adam(1e-3, 0.5), "d": Adam(1e-3, 0.5)}

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(tf.random.normal([BATCH, 8])))
            d_loss = ops.mean(ops.softplus(-self.critic(data[0])) + ops.softplus(fake))
            g_loss = ops.mean(ops.softplus(-fake))
        for name, loss, part in (("d", d_loss, self.critic), ("g", g_loss, self.generator)):
            self.both[name].apply(tape.gradient(loss, part.weights), part.weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


@healthy
def gan(run):
    if ON_JAX:
        pytest.skip("its step is written for TensorFlow")
    flat = run.x.reshape(len(run.x), -1)
    model = Gan(flat.shape[1], run.width)
    return run.train(model, loss=None, data=(flat, run.y), watched=model.both)


class Sampling(layers.Layer):
    def build(self, shape):
        self.seed = keras.random.SeedGenerator() if ON_JAX else None

    def call(self, x):
        mean, log_variance = ops.split(x, 2, 1)
        self.add_loss(ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, 1)) / 2)
        return mean + ops.exp(log_variance / 2) * keras.random.normal(
            ops.shape(mean), seed=self.seed
        )


@healthy
def vae(run):
    def loss(pixels, logits):
        return ops.sum(ops.binary_crossentropy(pixels, logits, True), 1)

    flat = run.x.reshape(len(run.x), -1)
    encoder = [layers.Flatten(), layers.Dense(run.width, "relu"), layers.Dense(8), Sampling()]
    model = run.stack(*encoder, layers.Dense(run.width, "relu"), outputs=flat.shape[1])
    return run.train(model, loss=loss, data=(run.x, flat))


@healthy
def recommender(run):
    """Images stand for users, pixels for items, and brightness for ratings."""
    ratings, random = run.x[:200].reshape(200, -1), np.random.default_rng(0)
    ids = [random.integers(0, count, len(run.x)) for count in ratings.shape]
    inputs = [keras.Input([], dtype="int32") for _ in ids]
    tables = [layers.Embedding(count, run.width)(x) for count, x in zip(ratings.shape, inputs)]
    model = keras.Model(inputs, layers.Dot(1)(tables))
    return run.train(model, Adam(5e-3, lazy=not ON_JAX), "mse", (ids, ratings[tuple(ids)]))


def two_heads(run, order):
    images = keras.Input(run.x.shape[1:])
    hidden = layers.Dense(run.width, "relu")(layers.Flatten()(images))
    heads = [layers.Dense(10)(hidden), layers.Dense(1)(hidden)][::order]
    data = run.x, [run.y, run.x.mean((1, 2))][::order]
    losses, weights = [LOGITS, "mse"][::order], [1, 0.01][::order]
    return run.train(keras.Model(images, heads), loss=losses, data=data, loss_weights=weights)


@healthy
def a_faint_head_listed_last(run):
    return two_heads(run, 1)


@healthy
def a_faint_head_listed_first(run):
    return two_heads(run, -1)


@healthy
def mixed_float16_with_a_window(run):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        inner = Adam(3e-3, gradient_accumulation_steps=2)
        return run.train(run.mlp(), gk.optimizers.LossScaleOptimizer(inner, 2.0**22))
    finally:
        keras.config.set_dtype_policy("float32")


@sick("non-finite", "input")
def a_nan_pixel(run):
    run.x[BAD_STEP * BATCH + 5, 3, 3] = np.nan
    return run.train(run.mlp())


@sick("non-finite", "hidden_0")
def a_square_root_at_zero(run):
    root = layers.Lambda(lambda x: ops.sqrt((x + ops.abs(x)) / 2))
    model = run.stack(layers.Flatten(), layers.Dense(run.width, name="hidden_0"), root)
    return run.train(model, Adam(max_consecutive_skips=None))


@sick("spike")
def a_bright_example(run):
    """It is also mislabelled, as the model would otherwise be all the surer of it."""
    run.x[BAD_STEP * BATCH + 5] *= 255
    run.y[BAD_STEP * BATCH + 5] = (run.y[BAD_STEP * BATCH + 5] + 1) % 10
    return run.train(run.mlp())


@sick("rate-too-high", also=["dead-units", "spike", "zero"])
def adam_a_hundred_times_too_fast(run):
    return run.train(run.mlp(), Adam(0.1))


@sick("rate-too-high", also=["dead-units", "spike", "zero", "non-finite", "exploding"])
def sgd_a_hundred_times_too_fast(run):
    return run.train(run.mlp(), SGD(5.0, 0.9, max_consecutive_skips=None))


@sick("rate-too-low")
def adam_a_hundred_times_too_slow(run):
    return run.train(run.mlp(), Adam(1e-5))


@sick("rate-too-low")
def sgd_a_hundred_times_too_slow(run):
    return run.train(run.mlp(), SGD(5e-4))


@sick("dead-units", "hidden_0")
def most_units_never_fire(run):
    model = run.mlp(1)
    model.layers[1].bias.assign(np.where(np.arange(run.width) % 8, -10.0, 0.0))
    return run.train(model)


@sick("zero", "hidden_")
def weights_that_begin_at_zero(run):
    return run.train(run.mlp(kernel_initializer="zeros"))


@sick("vanishing", "hidden_")
def deep_sigmoids(run):
    return run.train(run.mlp(16, "sigmoid"), SGD(0.05))


@sick("exploding", "cell", also=["always-clipped", "spike"])
def an_amplifying_recurrence(run):
    amplifying = layers.SimpleRNN(64, recurrent_initializer=keras.initializers.Orthogonal(3.0))
    model = run.stack(layers.Reshape([-1, 1]), layers.Lambda(lambda x: x[:, -64:]), amplifying)
    return run.train(model, SGD(0.01, global_clipnorm=1.0), data=(run.x[:1920], run.y[:1920]))


@sick("zero" if ON_JAX else "missing", "hidden_0")
def a_stopped_gradient(run):
    cut_off = [layers.Dense(run.width, "relu", name="hidden_0"), layers.Lambda(ops.stop_gradient)]
    return run.train(run.stack(layers.Flatten(), *cut_off))


@sick("always-clipped", also=["rate-too-low"])
def a_tiny_clip_limit(run):
    return run.train(run.mlp(), SGD(0.05, 0.9, global_clipnorm=0.01))


if __name__ == "__main__":
    for name, train in {**HEALTHY, **{name: case[0] for name, case in SICK.items()}}.items():
        found = train(Run.of(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])).findings()
        print(name, [finding[:2] for finding in found], flush=True)
