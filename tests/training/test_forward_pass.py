"""`gk.prepare` and the statistics callback change nothing but what they say."""

import contextlib
import inspect
import pathlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfgradkit as gk
from tests.support import (
    ON_JAX,
    close,
    fit,
    mirrored,
    mlp,
    regression,
    tensorflow_only,
    tf,
)

SGD = gk.optimizers.SGD
X, Y = regression(24)
IMAGES = np.random.default_rng(0).random((8, 6, 6, 3), "float32")


def assigns_when_called(kind):
    """Going by Keras's source: it, or a base, has a seed, a state or an assignment in training."""
    bases = [x for x in kind.__mro__ if x.__module__.startswith("keras.src.layers.")]
    own = [x for x in bases if x is not layers.Layer and "DataLayer" not in x.__name__]
    text = "".join(pathlib.Path(inspect.getsourcefile(x)).read_text() for x in own)
    return (
        "SeedGenerator(" in text
        or "stateful" in text
        or ("training" in text and ".assign(" in text)
    )


def arguments_for(kind):
    """Something for each argument that must be given, and all that turns randomness or state on."""
    given = {
        "units": 2, "filters": 2, "kernel_size": 1, "rate": 0.3, "stddev": 0.3, "dropout": 0.3,
        "recurrent_dropout": 0.3, "stateful": True, "num_heads": 2, "key_dim": 2, "head_dim": 2,
        "num_query_heads": 2, "num_key_value_heads": 1, "height": 6, "width": 6, "num_chains": 1,
        "height_factor": 0.3, "width_factor": 0.3, "chain_depth": 1, "num_ops": 1,
        "value_range": (0, 1), "output_dim": 2, "input_dim": 2, "equation": "abcd,de->abce",
        "output_shape": (6, 6, 2), "cell": layers.GRUCell(2, dropout=0.3),
    }  # fmt: skip
    parameters = inspect.signature(kind.__init__).parameters
    if "factor" in parameters and parameters["factor"].default is inspect.Parameter.empty:
        given["factor"] = 4 if "Poster" in kind.__name__ else 0.3
    if kind is layers.SpectralNormalization:
        given["layer"] = layers.Dense(2)
    if kind is layers.Bidirectional:
        given["layer"] = layers.LSTM(2, stateful=True)
    return {name: given[name] for name in parameters if name in given}


def around(kind):
    """A small model with one layer of that kind, and data for it."""
    name = kind.__name__
    shape = {
        "ConvLSTM1D": (2, 6, 3),
        "ConvLSTM2D": (2, 3, 3, 3),
        "ConvLSTM3D": (2, 1, 3, 3, 3),
    }.get(name)
    is_sequence = issubclass(kind, layers.RNN | layers.Bidirectional) or "Attention" in name
    if is_sequence or name.endswith(("Cell", "1D")):
        shape = shape or (2, 3)
    shape = shape or ((2, 3, 3, 3) if name.endswith("3D") else (6, 6, 3))
    keras.utils.set_random_seed(0)
    x, layer = keras.Input(shape, 4), kind(**arguments_for(kind))
    layer = layers.RNN(layer) if name.endswith("Cell") else layer
    hidden = (
        layer(x, x)
        if "Head" in name or "Query" in name
        else layer([x, x] if "Attention" in name else x)
    )
    model = keras.Model(x, layers.Dense(1)(layers.Flatten()(hidden)))
    return model, IMAGES.reshape(8, -1)[:, : np.prod(shape)].reshape(8, *shape)


KINDS = {
    x.__name__: x
    for x in vars(layers).values()
    if isinstance(x, type) and issubclass(x, layers.Layer) and assigns_when_called(x)
}


def state_of(model):
    states = [x for layer in model._flatten_layers() for x in getattr(layer, "states", None) or []]
    return [x.numpy() for x in (*model.variables, *states)]


def test_the_search_finds_the_layers_that_are_known_to_assign():
    assert {"BatchNormalization", "SpectralNormalization", "GRU", "RandomFlip"} <= set(KINDS)


@pytest.mark.parametrize("name", sorted(KINDS))
@tensorflow_only
def test_every_layer_that_keras_ships_keeps_what_it_assigns(name):
    def trained(package, prepare):
        model, x = around(KINDS[name])
        prepare(model).compile(package.optimizers.SGD(0.01), "mse", run_eagerly=True)
        for batch in np.split(x, 2):
            model.train_on_batch(batch, np.ones(4))
        return state_of(model)

    close(trained(gk, gk.prepare), trained(keras, lambda model: model), 1e-4)


class Assigning(layers.Layer):
    def __init__(self, update, aggregation="none"):
        super().__init__()
        self.update = update
        self.value = self.add_weight([4], "zeros", trainable=False, aggregation=aggregation)

    def call(self, x, training=False):
        if training:
            self.value.assign(self.update(self.value, x))
        return x


ASSIGNING = {
    "counter": lambda: Assigning(lambda old, x: old + 1),
    "sum": lambda: Assigning(lambda old, x: old + ops.sum(x, 0)),
    "maximum": lambda: Assigning(lambda old, x: ops.maximum(old, ops.max(x, 0))),
    "spectral": lambda: layers.SpectralNormalization(layers.Dense(4)),
}


def holding(make, optimizer, **arguments):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([4]), make(), layers.Dense(1)])
    model.compile(optimizer, "mse", **arguments)
    return model


@pytest.mark.parametrize(
    ("name", "mode"), [*((x, "graph") for x in ASSIGNING), ("spectral", "xla"), ("sum", "eager")]
)
def test_slices_assign_what_the_whole_batch_would(name, mode):
    arguments = {"jit_compile": mode == "xla", "run_eagerly": mode == "eager"}
    sliced = gk.prepare(holding(ASSIGNING[name], SGD(0.1), **arguments), micro_batch_size=3)
    whole = holding(ASSIGNING[name], keras.optimizers.SGD(0.1))
    fit(sliced), fit(whole)
    close(sliced.get_weights(), whole.get_weights(), 1e-4)


def test_slices_on_replicas_aggregate_what_they_assign():
    def make():
        return Assigning(lambda old, x: old + ops.sum(x, 0), "mean")

    with mirrored().scope():
        model = gk.prepare(holding(make, SGD()), micro_batch_size=3)
    fit(model, X, Y)
    close(model.layers[0].value, X.sum(0) / 2)


def test_slices_are_refused_where_no_order_of_assignments_is_exact():
    average = holding(lambda: Assigning(lambda old, x: (old + ops.mean(x, 0)) / 2), SGD())
    with pytest.raises(ValueError, match="assigns '.*assigning.*' by the whole batch"):
        fit(gk.prepare(average, micro_batch_size=3))
    close(average.layers[0].value, np.zeros(4))
    recurrent, x = around(layers.SimpleRNN)
    recurrent.compile(SGD(), "mse")
    with pytest.raises(ValueError, match="the stateful 'simple_rnn"):
        gk.prepare(recurrent, micro_batch_size=2).train_on_batch(x[:4], np.ones(4))


@tensorflow_only
def test_a_stateful_layer_carries_its_state_through_a_traced_window():
    def trained(package, prepare):
        model, x = around(layers.SimpleRNN)
        prepare(model).compile(package.optimizers.SGD(0.1, gradient_accumulation_steps=2), "mse")
        fit(model, x, np.ones(8), batch_size=4)
        return state_of(model)

    close(trained(gk, gk.prepare), trained(keras, lambda model: model))


class Noise(layers.Layer):
    def __init__(self, draw, penalty=None):
        super().__init__()
        self.draw, self.penalty = draw, penalty
        if ON_JAX and draw is keras.random.normal:  # There Keras refuses a draw without a seed.
            self.seed = keras.random.SeedGenerator(0)
            self.draw = lambda shape: draw(shape, seed=self.seed)

    def call(self, x):
        noisy = x + self.draw(ops.shape(x))
        if self.penalty:
            self.add_loss(self.penalty(noisy))
        return noisy


def draws(model, **arguments):
    """With inputs of 0 and a rate of 0, each epoch's loss is a function of its noise alone."""
    return fit(model, np.zeros((8, 4)), np.zeros(8), **arguments)["loss"]


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("draw", [keras.random.normal, tf.random.normal], ids=["keras", "tf"])
@tensorflow_only
def test_unseeded_noise_is_fresh_at_each_step(draw, size):
    model = gk.prepare(holding(lambda: Noise(draw), SGD(0.0)), micro_batch_size=size)
    assert len(set(draws(model, epochs=3))) == 3


@pytest.mark.parametrize("draw", [keras.random.normal, tf.random.normal], ids=["keras", "tf"])
@tensorflow_only
def test_the_trial_moves_no_random_stream(draw):
    def run(prepare):
        keras.backend.clear_session(free_memory=False)
        model = holding(lambda: Noise(draw), SGD(0.0, gradient_accumulation_steps=2))
        return draws(prepare(model), epochs=2)

    close(run(gk.prepare), run(lambda model: model))


def in_batch_negatives(y, y_pred):
    logits = ops.matmul(y_pred, ops.transpose(y))
    return ops.logsumexp(logits, 1) - ops.diagonal(logits)


def spread(x):
    return ops.mean(ops.var(x, 0))


class OnlyInTraining(layers.Layer):
    def call(self, x, training=False):
        if training:
            self.add_loss(spread(x))
        return x


ACROSS = {
    "in-batch negatives": (layers.Identity, in_batch_negatives),
    "those, with noise": (lambda: Noise(tf.random.normal), in_batch_negatives),
    "a batch's variance": (lambda: Noise(ops.zeros, spread), "mse"),
    "that of a sample": (lambda: Noise(keras.random.normal, spread), "mse"),
    "that, in training": (OnlyInTraining, "mse"),
    "an added sum": (lambda: Noise(ops.zeros, lambda x: ops.sum(x**2)), "mse"),
}


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((x, "slices") for x in ACROSS),
        *(("in-batch negatives", x) for x in ("window", "replicas")),
    ],
)
def test_a_loss_that_looks_across_the_batch_is_found_out(name, split):
    make, loss = ACROSS[name]
    with mirrored().scope() if split == "replicas" else contextlib.nullcontext():
        model = holding(make, None)
        model.compile(SGD(gradient_accumulation_steps=2 if split == "window" else None), loss)
    gk.prepare(model, micro_batch_size=2 if split == "slices" else None)
    with pytest.raises(ValueError, match="cannot split.*looks across the batch"):
        fit(model, X, Y, batch_size=12)
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_a_first_batch_that_tells_nothing_is_not_the_last_tried():
    model, x = gk.prepare(mlp(SGD(), loss=in_batch_negatives), micro_batch_size=2), X.copy()
    x[0] = np.nan
    with pytest.raises(ValueError, match="'in_batch_negatives' is not the mean"):
        fit(model, x, Y)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_noise_normalization_and_a_mean_penalty_are_not_taken_for_that(policy):
    def make():
        noise = Noise(
            lambda shape: ops.cast(tf.random.normal(shape), policy.removeprefix("mixed_")),
            lambda x: ops.mean(ops.cast(x, "float32") ** 2),
        )
        return keras.Sequential([layers.Dropout(0.5), layers.BatchNormalization(), noise])

    keras.config.set_dtype_policy(policy)
    fit(model := gk.prepare(holding(make, SGD()), micro_batch_size=3))
    assert int(model.optimizer.iterations) == 4
    assert model.train_step.try_out((X, Y))


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("replicas", [False, True])
def test_an_epoch_without_a_finite_batch_is_never_the_best(replicas):
    with mirrored().scope() if replicas else contextlib.nullcontext():
        model = gk.prepare(mlp(SGD(0.0), metrics=["mae"]))
    history = fit(model, X * np.nan, Y, validation_data=(X, Y))
    assert np.isnan(history["loss"] + history["mae"]).all()
    assert np.isfinite(history["val_loss"] + history["val_mae"]).all()
    x = np.concatenate([X[:8] * np.nan, X])
    close(fit(model, x, np.concatenate([Y[:8], Y]))["loss"], history["val_loss"])


@pytest.mark.parametrize("package", [gk, keras])
def test_another_fit_with_the_callback_neither_traces_nor_draws_again(package):
    def run(callbacks):
        traces = []

        def draw(shape):
            traces.append(shape)
            return tf.random.normal(shape, seed=1)

        model = holding(lambda: Noise(draw), package.optimizers.SGD(0.0))
        return [(*draws(model, callbacks=callbacks()), len(traces)) for _ in range(3)]

    watched = run(lambda: [gk.GradientStatsCallback()])
    assert len({loss for loss, _ in watched}) == 3
    assert len({traces for _, traces in watched}) == 1
    close([loss for loss, _ in watched], [loss for loss, _ in run(list)])


def test_adding_the_callback_later_does_not_repeat_the_draws():
    model = holding(lambda: Noise(tf.random.normal), SGD(0.0))
    assert draws(model) != draws(model, callbacks=[gk.GradientStatsCallback()])


def test_a_new_callback_starts_afresh_and_the_old_one_keeps_its_figures():
    model, first, second = mlp(SGD(0.0)), gk.GradientStatsCallback(), gk.GradientStatsCallback()
    fit(model, X, Y * 100, callbacks=[first])
    before = [row.norm for row in first.layers()]
    again, fresh = (
        fit(x, callbacks=[c])
        for x, c in ((model, second), (mlp(SGD(0.0)), gk.GradientStatsCallback()))
    )
    close(list(again.values()), list(fresh.values()))
    close([row.norm for row in first.layers()], before)


@pytest.mark.parametrize("event", ["on_train_batch_begin", "on_epoch_end"])
def test_train_on_batch_after_an_interrupt_gives_one_value(event):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, other = mlp(SGD()), keras.callbacks.LambdaCallback(**{event: interrupt})
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[gk.GradientStatsCallback(), other])
    assert set(model.train_on_batch(X, Y, return_dict=True)) == {"loss"}
