import contextlib
import csv
import re

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import tfgradkit as gk
from tests.stats.test_gradient_stats import noise, statistics
from tests.support import close, fit, mirrored, mlp, regression, tensorflow_only, tf

Callback, SGD = gk.GradientStatsCallback, gk.optimizers.SGD


def linear(optimizer, width=3, **arguments):
    """With the mean output as its loss, a batch's gradient is the mean of its inputs."""
    model = keras.Sequential(
        [keras.Input([width]), keras.layers.Dense(1, use_bias=False, name="only")], name="net"
    )
    model.compile(optimizer, lambda _, output: output[:, 0], **arguments)
    return model


def feed(model, x, **arguments):
    return fit(model, x, np.zeros((len(x), 1)), **arguments)


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize(
    "mode", ["plain", "eager", "xla", "grouped", "window", "replicas", "scaled", "keras scaler"]
)
def test_every_key_is_right(mode):
    x = noise(48, 3)
    x[20] = np.nan
    with mirrored().scope() if mode == "replicas" else contextlib.nullcontext():
        window = 2 if mode == "window" else None
        optimizer = SGD(
            gk.schedules.Warmup(1.0, 20), global_clipnorm=1.8, gradient_accumulation_steps=window
        )
        if "scale" in mode:
            optimizer = (keras if "keras" in mode else gk).optimizers.LossScaleOptimizer(
                optimizer, 8.0
            )
        model = linear(
            optimizer,
            run_eagerly=mode == "eager",
            jit_compile=mode == "xla",
            steps_per_execution=4 if mode == "grouped" else 1,
        )
    history = feed(model, x, batch_size=4 if window else 8, epochs=2, callbacks=[Callback()])
    grads = np.delete(x.reshape(6, 8, 3).mean(1), 2, 0)
    norms = np.linalg.norm(grads, axis=1)
    _, variances, snrs = zip(statistics(grads), statistics(np.tile(grads, (2, 1))))
    assert 0 < (norms > 1.8).mean() < 1
    expected = {
        "grad_norm": [norms.mean()] * 2,
        "grad_norm_max": [norms.max()] * 2,
        "grad_variance": list(variances),
        "grad_snr": list(snrs),
        "learning_rate": [4 / 20, 9 / 20],
        "clip_rate": [(norms > 1.8).mean()] * 2,
        "skipped_steps": [1, 1],
    }
    assert set(history) == {"loss", "grad_noise_scale", *expected}
    for key, values in expected.items():
        close(history[key], values, 1e-4)


@pytest.mark.parametrize("jit", [False, True])
def test_it_works_with_a_stock_optimizer(jit):
    x = noise(32, 3)
    history = feed(
        linear(keras.optimizers.Adam(0.5, clipnorm=0.1), jit_compile=jit), x, callbacks=[Callback()]
    )
    grads = x.reshape(4, 8, 3).mean(1)
    assert not {"clip_rate", "skipped_steps"} & set(history)
    close(history["grad_norm"], [np.linalg.norm(grads, axis=1).mean()])
    close(
        history["grad_variance"] + history["grad_snr"] + history["learning_rate"],
        [*statistics(grads)[1:], 0.5],
    )


@pytest.mark.parametrize("split", ["window", "replicas"])
def test_the_noise_scale_of_a_linear_model_follows_from_its_data(split):
    # Examples are gradients of mean 0.5 and variance 1, so tr Σ / ‖G‖² is 4.
    with mirrored().scope() if split == "replicas" else contextlib.nullcontext():
        optimizer = SGD(0.0, gradient_accumulation_steps=4 if split == "window" else None)
        model = gk.prepare(linear(optimizer, 50))
    history = feed(model, noise(4096, 50, 0.5), batch_size=16, callbacks=[Callback(decay=None)])
    close(history["grad_noise_scale"], [4], 0.05)


@pytest.mark.parametrize("place", [0, 3])
@tensorflow_only
def test_the_keys_reach_other_callbacks_in_any_order(place, tmp_path, capsys):
    per_batch = []
    others = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("grad_norm", mode="min", min_delta=100),
        keras.callbacks.TensorBoard(tmp_path),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: per_batch.append(logs["grad_norm"])
        ),
    ]
    others.insert(place, Callback())
    history = fit(mlp(SGD()), epochs=5, verbose=1, callbacks=others, validation_data=regression())
    assert len(history["loss"]) == 2
    assert "val_grad_norm" not in history
    close(
        [
            float(row["grad_snr"])
            for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
        ],
        history["grad_snr"],
    )
    close(per_batch[3], history["grad_norm"][0])
    close(list(scalars(tmp_path / "train")["epoch_grad_norm"].values()), history["grad_norm"])
    for line in capsys.readouterr().out.splitlines():
        if keys := re.findall(r" - (\w+): ", line):
            assert keys[: 1 + ("val_loss" in keys)] in (["loss"], ["loss", "val_loss"])
            assert "grad_variance" in keys


def scalars(folder, plugin="scalars"):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    tags = events.PluginTagToContent(plugin)
    return {
        tag: {e.step: make_ndarray(e.tensor_proto) for e in events.Tensors(tag)} for tag in tags
    }


def test_tensorboard_scalars_fall_on_exact_steps(tmp_path):
    x = noise(100, 3)
    feed(
        linear(SGD(0.25), steps_per_execution=7),
        x,
        batch_size=1,
        callbacks=[Callback(log_dir=tmp_path, log_every=30)],
    )
    found = scalars(tmp_path)
    for tag in ("gradient/grad_norm", "layer_norm/net/only"):
        assert list(found[tag]) == [30, 60, 90]
        close(list(found[tag].values()), np.linalg.norm(x[29::30], axis=1))
    close(found["layer_snr/net/only"][60], statistics(x[:60])[2], 1e-4)
    close(found["gradient/learning_rate"][90], 0.25)
    for tag in ("gradient/grad_norm_max", "layer_norm_max/net/only"):
        close(list(found[tag].values()), np.linalg.norm(x[:90], axis=1).reshape(3, 30).max(1))


def test_tensorboard_gets_a_histogram_of_each_layers_gradient(tmp_path):
    x = noise(60, 500)
    feed(linear(SGD(), 500), x, batch_size=1, callbacks=[Callback(log_dir=tmp_path, log_every=20)])
    found = scalars(tmp_path, "histograms")["layer_gradient/net/only"]
    assert [step // 20 for step in found][:3] == [0, 1, 2]
    for step, buckets in found.items():
        reach = abs(x[step - 1]).max()
        close(buckets[-1, 1], reach, 1e-3)
        close(buckets[:, 2], np.histogram(x[step - 1], 30, (-reach, reach))[0], 0, 1)


@pytest.mark.parametrize("package", [gk, keras])
def test_it_changes_neither_the_result_nor_the_saved_model(package, tmp_path):
    models = [mlp(package.optimizers.Adam(0.1)) for _ in range(2)]
    for index, (model, callbacks) in enumerate(zip(models, [[], [Callback()]])):
        fit(
            model,
            callbacks=[*callbacks, keras.callbacks.ModelCheckpoint(f"{tmp_path}/{index}.keras")],
        )
    loaded = [keras.saving.load_model(f"{tmp_path}/{index}.keras") for index in range(2)]
    close(*([*m.weights, *m.optimizer.variables] for m in loaded), 1e-6)
    assert (
        set(fit(models[1]))
        == set(models[1].train_on_batch(*regression(), return_dict=True))
        == {"loss"}
    )


def test_epoch_metrics_stay_those_of_all_replicas():
    with mirrored().scope():
        models = [mlp(SGD(0.0)) for _ in range(2)]
    plain, watched = (
        fit(m, *regression(9), callbacks=c) for m, c in zip(models, [[], [Callback()]])
    )
    close(watched["loss"], plain["loss"])
    assert "update_state" not in vars(models[1].metrics[0])


def test_an_interrupted_fit_leaves_no_hook_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, callback = mlp(SGD()), Callback()
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[callback, keras.callbacks.LambdaCallback(on_epoch_end=interrupt)])
    assert len(callback.layers()) == 4
    assert set(fit(model)) == {"loss"}
    assert "grad_norm" in fit(model, callbacks=[callback])


class Gan(keras.Model):
    """Its critic's gradient is always 3, and its generator's 4."""

    def __init__(self):
        super().__init__()
        self.critic, self.generator = (
            self.add_weight((), name=name) for name in ("critic", "generator")
        )
        self.optimizers = {"d": SGD(0.1), "g": keras.optimizers.SGD(0.2)}
        self.compile()

    def train_step(self, data):
        self.optimizers["d"].apply([tf.constant(3.0)], [self.critic])
        self.optimizers["g"].apply([tf.constant(4.0)], [self.generator])
        return {"score": self.critic}


@tensorflow_only
def test_a_gans_two_optimizers_are_watched():
    gan = Gan()
    history = fit(gan, callbacks=[Callback(optimizer=gan.optimizers)])
    close(
        [history[key] for key in ("d_grad_norm", "g_grad_norm", "g_learning_rate")],
        [[3], [4], [0.2]],
    )
    history = fit(gan, callbacks=[Callback(optimizer=x) for x in gan.optimizers.values()])
    close([history["grad_norm"], history[gan.optimizers["g"].name + "_grad_norm"]], [[3], [4]])
    assert set(fit(gan)) == {"score"}


@tensorflow_only
def test_it_says_so_if_no_gradient_arrives(capsys):
    callback = Callback()
    with pytest.warns(UserWarning, match="No gradient.*optimizer="):
        fit(Gan(), callbacks=[callback])
    callback.summary()
    assert "No gradient" in capsys.readouterr().out
