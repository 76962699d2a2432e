import json
import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conformance.registry import SCHEDULES
from tests.support import INTERFACES, ON_JAX, close, tf, through, zeros
from tfgradkit.schedules import (
    Cyclical,
    InverseSqrt,
    Join,
    Noam,
    OneCycle,
    Warmup,
    WarmupStableDecay,
)

stock = keras.optimizers.schedules

# From PyTorch 2.13's `OneCycleLR` and `CyclicLR`.
PYTORCH = [
    (
        OneCycle(0.1, 10),
        [
            0.004,
            0.052,
            0.1,
            0.09504846,
            0.08117457,
            0.0611262,
            0.0388742,
            0.01882583,
            0.004951937,
            4e-7,
        ],
    ),
    (
        OneCycle(1, 7, 0.5, 10, 100),
        [0.1, 0.4109424, 0.9140576, 0.9505339, 0.6116492, 0.1890668, 0.001],
    ),
    (OneCycle(1, 5, 0.1), [0.9698464, 0.750001, 0.4131783, 0.1169813, 4e-6]),
    (Cyclical(0.1, 0.7, 3), [0.1, 0.3, 0.5, 0.7, 0.5, 0.3, 0.1, 0.3, 0.5, 0.7, 0.5]),
    (Cyclical(0.1, 0.7, 3, "triangular2"), [0.1, 0.3, 0.5, 0.7, 0.5, 0.3, 0.1, 0.2, 0.3, 0.4, 0.3]),
    (
        Cyclical(0.1, 0.7, 3, "exp_range", 0.9),
        [0.1, 0.28, 0.424, 0.5374, 0.36244, 0.218098, 0.1, 0.1956594, 0.2721869],
    ),
]


@pytest.mark.parametrize(("schedule", "rates"), PYTORCH)
def test_values_match_pytorch(schedule, rates):
    close(schedule(range(len(rates))), rates, 1e-5 if ON_JAX else 1e-6, 0)


@given(st.integers(1, 4096), st.integers(1, 10**5), st.integers(1, 10**9))
def test_noam_follows_its_formula(d_model, warmup, step):
    close(
        Noam(d_model, warmup, 2.0)(step),
        2 * d_model**-0.5 * min(step**-0.5, step * warmup**-1.5),
        1e-6,
        0,
    )


@pytest.mark.parametrize(
    ("shape", "quarter"), [("cosine", (1 + math.sqrt(0.5)) / 2), ("linear", 0.75), ("1-sqrt", 0.5)]
)
def test_the_shapes_of_decay(shape, quarter):
    close(
        WarmupStableDecay(3, 2, 0, 4, end=1, shape=shape)([1, 2, 3, 6, 99]),
        [1.5, 3, 1 + 2 * quarter, 1, 1],
    )


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("name", SCHEDULES)
def test_any_kind_of_step_under_mixed_float16(name, interface):
    keras.config.set_dtype_policy("mixed_float16")
    case = SCHEDULES[name]
    schedule = through(interface, case.own()["learning_rate"].__call__)
    for step in (tf.constant(3, tf.int64), tf.constant(3.0), tf.range(5)):
        assert schedule(step).dtype == tf.float32
        close(schedule(step), np.vectorize(case.rate, [float])(step.numpy().astype(int)))


def test_they_work_with_a_stock_optimizer():
    weight, optimizer = zeros(), keras.optimizers.SGD(InverseSqrt(1.0, 2))
    for _ in range(3):
        optimizer.apply([tf.constant(1.0)], [weight])
    close(weight, -1.5)


def test_they_count_past_float32():
    far = 2**24 + 1
    steps = tf.constant([far - 1, far, far + 1, far + 2], tf.int64)
    close(Join([1.0, Warmup(1.0, 2)], [far])(steps), [1, 0, 0.5, 1])
    close(Cyclical(0, 1, 1)(steps), [0, 1, 0, 1])
    close(WarmupStableDecay(1, 1, far - 1, 2, shape="linear")(steps), [1, 1, 0.5, 0])
    close(Warmup(stock.PolynomialDecay(1.0, 2, 0.0), far)(steps), [1, 1, 0.5, 0])


@pytest.mark.parametrize("interface", INTERFACES)
def test_they_nest_with_keras_schedules_and_serialize(interface):
    inner = [
        Warmup(stock.CosineDecay(1.0, 2), 2, start=0.5),
        stock.PiecewiseConstantDecay([0], [3.0, 2.0]),
        7,
    ]
    config = json.loads(json.dumps(stock.serialize(Join(inner, [4, 6]))))
    schedule = through(interface, stock.deserialize(config).__call__)
    rates = [0.5, 0.75, 1, 0.5, 3, 2, 7]
    close(schedule(tf.range(7)), rates)
    close([schedule(tf.constant(step)) for step in range(7)], rates)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Noam(0),
        lambda: Noam(512, 0),
        lambda: Noam(512, factor=math.nan),
        lambda: Warmup("cosine", 5),
        lambda: Warmup(1.0, 2.5),
        lambda: Join([1, 2], []),
        lambda: Join([1, 2, 3], [5, 5]),
        lambda: InverseSqrt(-1, 5),
        lambda: WarmupStableDecay(1, 1, 1, 1, shape="sqrt"),
        lambda: OneCycle(1, 10, warmup_fraction=1.5),
        lambda: Cyclical(2, 1, 5),
        lambda: Cyclical(1, 2, 5, "square"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="Received"):
        make()
