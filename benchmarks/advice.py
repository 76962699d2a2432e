"""How good the advice is, on MNIST: the noise scale, the suggested rate, and swapped labels.

Set TFGRADKIT_TEST_DATA to a folder that holds MNIST; without it, the data is downloaded.
"""

import os
import warnings

import keras
import numpy as np
import tensorflow as tf

import tfgradkit as gk
from benchmarks import networks
from benchmarks.timing import show


def mnist(count=50_000):
    path = os.environ.get("TFGRADKIT_TEST_DATA")
    train = gk.datasets.load_mnist(
        count, binarization=None, path=path, seed=0, labels=True, shape=(28, 28)
    ).train
    return [part.numpy() for part in next(iter(train))]


def true_noise_scale(model, x, y):
    """From every example's own gradient, and the gradient of the whole data set."""
    with tf.GradientTape() as tape:
        loss = model.loss(y, model(x))
    signal = float(tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights))) ** 2
    return (np.mean(gk.example_norms(model, x, y) ** 2) - signal) / signal


def noise_scale(steps=1000):
    """After `steps` at rest, so that there is one truth; and while training on, from epoch 2."""
    (x, y), rows = mnist(), []
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), 0).repeat()
    for name, warm_up in (("MLP", 30), ("MLP", 1500), ("CNN", 300)):
        keras.utils.set_random_seed(0)
        model = networks.compiled(name, gk.optimizers.Adam())
        model.fit(data.batch(64), steps_per_epoch=warm_up, verbose=0, shuffle=False)
        model.optimizer.learning_rate = 0.0
        row = [f"{name} after {warm_up:,} steps", f"{true_noise_scale(model, x, y):.0f}"]
        for size in (32, 128, 512):
            stats = gk.GradientStatsCallback()
            logs = model.fit(
                data.batch(size), steps_per_epoch=steps, callbacks=[stats], verbose=0, shuffle=False
            )
            row.append(f"{logs.history['grad_noise_scale'][-1]:.0f}")
        rows.append(row)
    show("The noise scale at rest", ["weights", "whole data set", "32", "128", "512"], rows)


def noise_scale_in_training(steps=1000, every=50):
    """Against the ratio of the whole data set's moving sums, which decay as the callback's do."""
    (x, y), rows = mnist(), []
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), 0).repeat()
    for size in (32, 128, 512):
        keras.utils.set_random_seed(0)
        model, stats = networks.compiled("MLP", gk.optimizers.Adam()), gk.GradientStatsCallback()
        sums = np.zeros(2)

        def measure(*_, model=model, sums=sums):
            mean_square = np.mean(gk.example_norms(model, x, y) ** 2)
            signal = mean_square / (1 + true_noise_scale(model, x, y))
            sums[:] = 0.98 ** (every / 10) * sums + [mean_square - signal, signal]

        callbacks = [stats, keras.callbacks.LambdaCallback(on_epoch_end=measure)]
        logs = model.fit(
            data.batch(size),
            steps_per_epoch=every,
            epochs=steps // every,
            callbacks=callbacks,
            verbose=0,
            shuffle=False,
        )
        rows.append(
            [size, f"{sums[0] / sums[1]:.0f}", f"{logs.history['grad_noise_scale'][-1]:.0f}"]
        )
    show("The MLP's noise scale in training", ["batch", "whole data set", "callback"], rows)


def suggested_rates(steps=400, size=64, seed=20):
    """The loss on the training images after one pass, from the same initial weights."""
    (x, y), rows = mnist(steps * size), []
    rules = {"Adam": gk.optimizers.Adam, "SGD": lambda: gk.optimizers.SGD(momentum=0.9)}
    for name in networks.NETWORKS:
        for rule, make in rules.items():
            keras.utils.set_random_seed(seed)
            model = networks.compiled(name, make())
            start, suggestion = (
                model.get_weights(),
                gk.find_learning_rate(model, x, y, batch_size=size).suggestion,
            )
            model.optimizer.build(model.trainable_weights)
            model.optimizer.max_consecutive_skips = None
            fresh = [variable.numpy() for variable in model.optimizer.variables]

            def loss_at(rate, model=model, start=start, fresh=fresh):
                model.set_weights(start), model.optimizer.set_weights(fresh)
                model.optimizer.learning_rate = rate
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    model.fit(x, y, size, shuffle=False, verbose=0)
                return np.nan_to_num(model.evaluate(x[:8192], y[:8192], 512, verbose=0), nan=np.inf)

            grid = {
                rate: loss_at(rate)
                for rate in np.geomspace(1e-3, 0.1, 7) * (0.46 if rule == "Adam" else 4.6)
            }
            best = min(grid, key=grid.get)
            rows.append(
                [name, rule, suggestion, float(best), f"{loss_at(suggestion) / grid[best]:.2f}×"]
            )
    show(
        "Suggested rates", ["network", "rule", "suggested", "best of a grid", "loss over its"], rows
    )


def swapped_labels():
    """1% of the labels get another digit. The share of them that the largest norms include."""
    (x, y), random, rows = mnist(), np.random.default_rng(0), []
    swapped = random.choice(len(y), len(y) // 100, replace=False)
    y[swapped] = (y[swapped] + random.integers(1, 10, len(swapped))) % 10
    for name in ("MLP", "CNN"):
        keras.utils.set_random_seed(0)
        model = networks.compiled(name, gk.optimizers.Adam())
        model.fit(x, y, epochs=2, verbose=0)
        order = np.argsort(-gk.example_norms(model, x, y))
        rows.append(
            [
                name,
                *(f"{np.isin(swapped, order[: k * len(swapped)]).mean():.0%}" for k in (1, 2, 5)),
            ]
        )
    show("Swapped labels that are found", ["network", "in the top 1%", "2%", "5%"], rows)
