import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import tfgradkit as gk
from examples import transformer
from tests.support import close, fit, mirrored, mlp, regression

RANDOM = np.random.default_rng(0)
X, Y = regression(24)
CLASSES = RANDOM.integers(0, 3, 24)
TOKENS = RANDOM.integers(1, 5, (24, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (24, 1)))
TOKENS[3:6] = 0
WEIGHTS = RANDOM.random(24).astype("float32")
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.1))

    def call(self, x):
        output = self.head(x)
        self.add_loss(keras.ops.mean(output**4))
        return output


def regularized():
    return keras.Sequential(
        [keras.Input([4]), layers.Dense(3, kernel_regularizer=keras.regularizers.L2(0.5))]
    )


def tagger(mask=True, heads=1):
    tokens = keras.Input([6], dtype="int32")
    hidden = layers.Embedding(5, 3, mask_zero=mask)(tokens)
    outputs = [layers.Dense(5, "softmax", name=f"head_{i}")(hidden) for i in range(heads)]
    return keras.Model(tokens, outputs if heads > 1 else outputs[0])


def two_outputs():
    x = keras.Input([4])
    return keras.Model(
        x, {"value": layers.Dense(1, name="value")(x), "kind": layers.Dense(3, name="kind")(x)}
    )


# The model, and the arguments of `compile` and of `fit`.
PROBLEMS = {
    "sequential": lambda: (mlp(), {"loss": "mse", "metrics": ["mae"]}, {"x": X, "y": Y}),
    "subclassed": lambda: (Subclassed(), {"loss": "mse"}, {"x": X, "y": Y}),
    "mask": lambda: (
        tagger(),
        {"loss": CROSSENTROPY(), "weighted_metrics": ["accuracy"]},
        {"x": TOKENS, "y": TOKENS[::-1]},
    ),
    "two masked heads": lambda: (
        tagger(heads=2),
        {"loss": [CROSSENTROPY(), CROSSENTROPY()]},
        {"x": TOKENS, "y": [TOKENS, TOKENS[::-1]]},
    ),
    "ignore_class": lambda: (
        tagger(False),
        {"loss": CROSSENTROPY(ignore_class=0)},
        {"x": TOKENS[::-1], "y": TOKENS},
    ),
    "class weights": lambda: (
        regularized(),
        {"loss": CROSSENTROPY(True)},
        {"x": X, "y": CLASSES, "class_weight": {0: 5.0, 1: 0.0, 2: 1.0}},
    ),
    "summed sample weights": lambda: (
        mlp(),
        {"loss": keras.losses.MeanSquaredError("mean_with_sample_weight")},
        {"x": X, "y": Y, "sample_weight": WEIGHTS},
    ),
    "sum": lambda: (
        regularized(),
        {"loss": CROSSENTROPY(True, reduction="sum")},
        {"x": X, "y": CLASSES},
    ),
    "two outputs": lambda: (
        two_outputs(),
        {
            "loss": {"value": "mse", "kind": CROSSENTROPY(True)},
            "loss_weights": {"value": 0.5, "kind": 2.0},
        },
        {"x": X, "y": {"value": Y, "kind": CLASSES}},
    ),
}


def train(
    problem, optimizer, prepare, scope=contextlib.nullcontext, batch_size=12, **compile_arguments
):
    with scope():
        keras.utils.set_random_seed(0)
        model, arguments, data = PROBLEMS[problem]()
        model(data["x"][:1])
        prepare(model).compile(optimizer(), **arguments, **compile_arguments)
    history = model.fit(**data, batch_size=batch_size, shuffle=False, verbose=0).history
    return model.get_weights(), history


@pytest.mark.parametrize("split", ["slices", "xla", "replicas", "window"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_split_run_equals_stock_keras_on_the_whole_batch(problem, split):
    window = 4 if split == "window" else None
    weights, history = train(
        problem,
        lambda: gk.optimizers.SGD(0.1, gradient_accumulation_steps=window),
        lambda model: gk.prepare(model, micro_batch_size=None if window else 5),
        mirrored().scope if split == "replicas" else contextlib.nullcontext,
        3 if window else 12,
        jit_compile=split == "xla",
        steps_per_execution=2 if split == "slices" else 1,
    )
    whole_weights, whole_history = train(
        problem, lambda: keras.optimizers.SGD(0.1), lambda model: model
    )
    close(weights, whole_weights)
    assert set(history) == set(whole_history)
    if not window:  # There, the batches themselves differ.
        close([history[key] for key in history], [whole_history[key] for key in history])


def test_nine_tokens_on_one_replica_and_one_on_the_other():
    with mirrored().scope():
        table = layers.Embedding(3, 1, "zeros", mask_zero=True)
        model = gk.prepare(keras.Sequential([keras.Input([9]), table]))
        model.compile(gk.optimizers.SGD(1.0), lambda _, output: output[..., 0])
    fit(model, np.array([[1] * 9, [2] + [0] * 8]), np.zeros((2, 9)))
    close(table.embeddings, [[0], [-0.9], [-0.1]])


def test_a_last_batch_that_leaves_a_replica_empty():
    with mirrored().scope():
        split = gk.prepare(mlp(gk.optimizers.SGD(0.1)), micro_batch_size=3)
    whole = mlp(keras.optimizers.SGD(0.1))
    close(fit(split, *regression(17))["loss"], fit(whole, *regression(17))["loss"])
    close(split.get_weights(), whole.get_weights())


@pytest.mark.parametrize("eager", [False, True])
def test_train_on_batch_builds_the_model_and_reports_the_whole_loss(eager):
    model = gk.prepare(Subclassed(), micro_batch_size=5)
    model.compile(gk.optimizers.SGD(0.0), "mse", run_eagerly=eager)
    loss = model.train_on_batch(X, Y)
    close(loss, model.test_on_batch(X, Y))


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("split", ["none", "slices", "replicas"])
def test_a_bad_batch_stays_out_of_metrics_and_moving_statistics(split):
    def run(x, y):
        keras.utils.set_random_seed(0)
        with mirrored().scope() if split == "replicas" else contextlib.nullcontext():
            model = keras.Sequential(
                [keras.Input([4]), layers.BatchNormalization(momentum=0.5), layers.Dense(1)]
            )
            model.compile(gk.optimizers.SGD(0.1), "mse", metrics=["mae"])
        history = fit(gk.prepare(model, micro_batch_size=None if split == "none" else 2), x, y)
        return [*model.get_weights(), history["loss"], history["mae"]]

    spoiled, kept = X.copy(), np.r_[:8, 16:24]
    spoiled[15] = np.nan
    result = run(spoiled, Y)
    close(result, run(X[kept], Y[kept]))
    assert np.abs(result[2]).min() > 0


def test_each_slice_draws_its_own_dropout():
    model = keras.Sequential(
        [
            keras.Input([64]),
            layers.Dropout(0.5),
            layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        ]
    )
    gk.prepare(model, micro_batch_size=1).compile(
        gk.optimizers.SGD(1.0), lambda _, output: output[:, 0]
    )
    model.train_on_batch(np.ones((8, 64)), np.zeros(8))
    assert len(np.unique(model.get_weights()[0])) > 3


@pytest.mark.parametrize("prepare_first", [True, False])
def test_mixed_float16_gets_gks_scaler_and_saves_as_plain_keras(prepare_first, tmp_path):
    exact = mlp(keras.optimizers.SGD(0.1))
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp()
    if prepare_first:
        gk.prepare(model, micro_batch_size=3)
    model.compile(gk.optimizers.SGD(0.1), "mse")
    gk.prepare(model, micro_batch_size=3).optimizer.dynamic_scale.assign(64.0)
    fit(model), fit(exact)
    close(model.get_weights(), exact.get_weights(), 0, 2e-3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded), type(loaded.optimizer)) == (
        keras.Sequential,
        gk.optimizers.LossScaleOptimizer,
    )
    close([loaded.optimizer.dynamic_scale, loaded.optimizer.iterations], [64, 4])


def test_a_model_that_compiles_itself_can_be_prepared_and_compiled_again():
    class Task(Subclassed):
        def compile(self, optimizer="adam"):
            super().compile(optimizer, "mse")

    task = Task()
    task.compile()
    gk.prepare(task)
    with pytest.raises(ValueError, match="gk.optimizers.Adam"):
        fit(task)
    task.compile(gk.optimizers.Adam())
    fit(task)
    assert int(task.optimizer.iterations) == 4


@pytest.mark.parametrize(
    ("make", "loss", "message"),
    [
        (mlp, lambda y, output: keras.ops.max(output - y), "one number for a batch"),
        (Subclassed, keras.losses.MeanSquaredError("sum"), "add_loss"),
        (
            type(
                "Own",
                (Subclassed,),
                {"compute_loss": lambda self, x, y, y_pred, sample_weight: keras.ops.sum(y_pred)},
            ),
            None,
            "compute_loss",
        ),
        (
            two_outputs,
            {"value": "mse", "kind": keras.losses.MeanSquaredError("sum")},
            "different counts",
        ),
    ],
)
def test_it_refuses_to_split_where_no_weight_is_exact(make, loss, message):
    model, y = make(), {"value": Y, "kind": X[:, :3]} if isinstance(loss, dict) else Y
    model.compile(gk.optimizers.SGD(), loss)
    with pytest.raises(ValueError, match=message):
        fit(gk.prepare(model, micro_batch_size=2), X, y)
    fit(gk.prepare(model), X, y)
    assert int(model.optimizer.iterations) == 3


def test_what_it_cannot_prepare_is_refused():
    with pytest.raises(ValueError, match="gk.sliced.*weight="):
        gk.prepare(type("Own", (keras.Model,), {"train_step": lambda self, data: {}})())
    with pytest.raises(ValueError, match="gk.optimizers.Adam"):
        gk.prepare(mlp("adam"))
    with pytest.raises(ValueError, match="gk.optimizers.Adam"):
        model = gk.prepare(mlp())
        model.compile("adam", "mse"), fit(model)
    with pytest.raises(ValueError, match="micro_batch_size"):
        gk.prepare(mlp(), micro_batch_size=0)


def test_the_transformer_ends_with_the_unsplit_runs_weights():
    split, whole = (
        transformer.train(size, epochs=1, sentences=128, verbose=0) for size in (5, None)
    )
    close(split.history.history["loss"], whole.history.history["loss"])
    close(split.get_weights(), whole.get_weights(), 1e-3, 2e-5)
