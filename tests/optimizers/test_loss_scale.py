import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.support import (
    INTERFACES,
    STALLED,
    close,
    fit,
    mirrored,
    mlp,
    on_replicas,
    regression,
    tf,
    through,
    zeros,
)

SGD, Scaler, NAN = gk.optimizers.SGD, gk.optimizers.LossScaleOptimizer, float("nan")


@pytest.mark.parametrize("interface", INTERFACES)
def test_the_scale_changes_only_between_updates(interface):
    weight = zeros()
    optimizer = Scaler(SGD(1.0, gradient_accumulation_steps=2), 8.0, dynamic_growth_steps=2)
    step = through(interface, lambda g: optimizer.apply([optimizer.scale_loss(g)], [weight]))
    scales = []
    for grad in (NAN, 1, 1, 1, 1, 3, 1):
        step(tf.constant(grad, tf.float32))
        scales.append(float(optimizer.dynamic_scale))
    optimizer.flush()
    assert scales == [8, 4, 4, 4, 4, 8, 8]
    close([weight, optimizer.iterations, optimizer.skipped_steps], [-4, 3, 1])


def test_a_nan_on_the_second_replica_is_skipped_on_both():
    with mirrored().scope():
        weight, optimizer = zeros(), Scaler(SGD(1.0), 8.0)
    on_replicas(lambda g: optimizer.apply([g], [weight]), [1, NAN])
    close([*weight.value.values, *optimizer.dynamic_scale.value.values], [0, 0, 4, 4])


def test_a_nan_on_every_batch_ends_in_an_error_that_names_the_weights():
    weight = zeros(name="culprit")
    optimizer = Scaler(SGD(max_consecutive_skips=4), 8.0, min_scale=2.0)
    optimizer.apply([NAN], [weight]), optimizer.apply([NAN], [weight])
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.apply([NAN], [weight])
    optimizer.apply([NAN], [weight])
    with pytest.raises(STALLED, match="culprit"):
        optimizer.apply([NAN], [weight])
    assert float(optimizer.dynamic_scale) == 2
    assert optimizer.last_skip.paths == ["culprit"]


def test_the_callback_reports_a_stall_inside_keras_own_scaler():
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression()
    with pytest.raises(STALLED, match="stalled.*kernel"):
        fit(mlp(SGD(max_consecutive_skips=2)), x * NAN, y, callbacks=[gk.GradientStatsCallback()])


def test_compile_leaves_it_alone_and_it_trains_as_float32_does():
    exact = mlp(keras.optimizers.SGD(0.1))
    keras.config.set_dtype_policy("mixed_float16")
    scaler = Scaler(SGD(0.1), 256.0)
    model = mlp(scaler)
    fit(model), fit(exact)
    assert model.optimizer is scaler
    close(model.get_weights(), exact.get_weights(), 0, 2e-3)


def test_the_scale_stays_finite():
    weight, optimizer = zeros(), Scaler(SGD(1.0), 2.0**63, dynamic_growth_steps=1)
    for _ in range(3):
        optimizer.apply([optimizer.scale_loss(np.float32(1))], [weight])
    close([weight, optimizer.dynamic_scale], [-3, 2.0**64])


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="gk.optimizers.Adam"):
        Scaler(keras.optimizers.Adam())
    for name, value in {"min_scale": 0, "initial_scale": 0.5, "dynamic_growth_steps": 0}.items():
        with pytest.raises(ValueError, match=name):
            Scaler(SGD(), **{name: value})
