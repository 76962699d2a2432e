import contextlib
import io

import keras
import numpy as np
import pytest
from keras import layers

import tfgradkit as gk
from tests.optimizers.test_loading import WithoutConfig
from tests.stats import zoo
from tests.support import ON_JAX, close, fit, mirrored, mlp, regression, tf
from tests.training.test_forward_pass import Noise
from tfgradkit.training import rate_finder


@pytest.mark.parametrize("rule", ["Adam", "SGD"])
def test_the_suggestion_comes_close_to_the_best_of_a_grid(rule, capsys):
    run = zoo.Run.of(0, 32)
    model, x, y = run.mlp(), run.x[:3200], run.y[:3200]
    model.compile(getattr(gk.optimizers, rule)(0.1, 0.9), zoo.LOGITS)
    sweep = gk.find_learning_rate(model, x, y)
    assert "Trying rates" in capsys.readouterr().err
    model.optimizer.build(model.trainable_weights)
    start = model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]

    def loss_at(rate):
        model.set_weights(start[0]), model.optimizer.set_weights(start[1])
        model.optimizer.learning_rate = rate
        return fit(model, x, y, batch_size=32)["loss"][0]

    assert loss_at(sweep.suggestion) < 1.6 * min(map(loss_at, np.geomspace(1e-3, 0.3, 6)))
    (panel,) = (figure := sweep.plot()).axes
    figure.savefig(io.BytesIO())
    close(panel.lines[0].get_xdata(), np.geomspace(1e-7, 10, 100)[: len(sweep.losses)])


@pytest.mark.filterwarnings("ignore:No rate from")
@pytest.mark.parametrize("case", ["twin", "stock", "prepared", "float16"])
def test_training_goes_on_as_if_it_had_not_been_called(case):
    def run(between):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_float16" if case == "float16" else "float32")
        noise = [Noise(keras.random.normal)] * (case != "float16")
        model = keras.Sequential(
            [*noise, layers.Dropout(0.2), layers.BatchNormalization(), layers.Dense(1)]
        )
        package = keras if case == "stock" else gk
        settings = (
            {"use_ema": not ON_JAX}  # There a stock optimizer's second `fit` fails with it.
            if case == "stock"
            else {"use_ema": True, "clip": gk.clipping.AutoClip(), "gradient_accumulation_steps": 3}
        )
        model.compile(package.optimizers.Adam(WithoutConfig(0.1), **settings), "mse")
        fit(gk.prepare(model, micro_batch_size=3) if case == "prepared" else model)
        own = model.optimizer, model.train_function, model.history
        between(model)
        assert (model.optimizer, model.train_function, model.history) == own
        return [*fit(model, shuffle=True).values(), *model.weights, *model.optimizer.variables]

    swept = run(lambda model: gk.find_learning_rate(model, *regression(), steps=20))
    close(swept, run(lambda model: None), 0)


@pytest.mark.parametrize("replicas", [False, True])
def test_each_loss_is_its_batchs_own_and_may_be_negative(replicas):
    # The loss is (w − 1)² − 100, which plain descent blows up at rates above 1.
    with mirrored().scope() if replicas else contextlib.nullcontext():
        layer = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input([1]), layer])
        model.compile(gk.optimizers.SGD(), lambda y, output: (output - y) ** 2 - 100)
    data = tf.data.Dataset.from_tensors((np.ones((2, 1)), np.ones((2, 1)))).repeat(7)
    sweep = gk.find_learning_rate(model, data, low=1e-4, high=1e3, steps=70)
    close(sweep.losses[1:], np.cumprod((1 - 2 * sweep.rates[:-1]) ** 2) - 100, 1e-3)
    assert 1 < sweep.rates[-1] < 100
    assert 0.02 < sweep.suggestion < 0.5


def test_a_later_and_deeper_valley_does_not_count():
    rates = np.geomspace(1e-7, 10, 100)
    losses = np.interp(np.log10(rates), [-3, -2, -1.5, -0.7, 0], [2.3, 1.3, 1.5, 0.8, 3])
    assert 0.003 < rate_finder._suggestion(rates, losses) < 0.006


def test_it_says_when_the_data_gives_no_answer():
    x, y = regression()
    with pytest.raises(ValueError, match="not finite.*NaN"):
        gk.find_learning_rate(mlp(gk.optimizers.SGD()), x * np.nan, y, steps=10)
    with pytest.warns(UserWarning, match="No rate from 1e-09 to 1e-08"):
        gk.find_learning_rate(mlp("sgd"), x, y, batch_size=4, low=1e-9, high=1e-8, steps=20)
    with pytest.raises(ValueError, match="`high` must be.*above 1"):
        gk.find_learning_rate(mlp("sgd"), x, y, low=1, high=0.1)
