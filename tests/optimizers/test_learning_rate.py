import argparse
import configparser

import keras
import pytest

import tfgradkit as gk
from tests.support import close, fit, mlp, zeros

SGD, schedules = gk.optimizers.SGD, gk.schedules


def test_assigning_rescales_a_schedule():
    weight, optimizer = zeros(), SGD(schedules.ExponentialDecay(1.0, 1, 0.5))
    optimizer.apply([1.0], [weight])
    optimizer.learning_rate = 4.0
    optimizer.apply([1.0], [weight]), optimizer.apply([1.0], [weight])
    close([weight, optimizer.learning_rate], [-7, 1])
    optimizer.learning_rate = 0.0
    optimizer.learning_rate = 3.0
    close(optimizer.learning_rate, 3)
    optimizer.learning_rate = schedules.Warmup(1.0, 6)
    close(optimizer.learning_rate, 0.5)


def test_where_a_schedule_is_zero_only_zero_can_be_assigned():
    weight, optimizer = zeros(), SGD(schedules.Warmup(1.0, 2))
    optimizer.learning_rate = 0.0
    with pytest.raises(ValueError, match="gives 0 at step 0"):
        optimizer.learning_rate = 0.1
    optimizer.apply([1.0], [weight])
    close(optimizer.learning_rate, 0.5)


def test_reduce_on_plateau_works_with_a_schedule():
    model = mlp(SGD(schedules.Join([0.01, 0.02], [12])))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=100)
    fit(model, epochs=3, callbacks=[plateau])
    close(model.optimizer.learning_rate, 0.02 / 4)


INI = """
[train]
rate_decay = True
warmup = off
learning_rate = 1e-3
decay_rate = 0.5
decay_step = 100
clip_gradient = yes
lower_gradient = -1
upper_gradient = 2.0
batch_size = 32
"""


def test_from_params_reads_text():
    parser = configparser.ConfigParser()
    parser.read_string(INI)
    close(schedules.from_params(parser["train"])(100), 5e-4)
    optimizer, weight = gk.optimizers.from_params(parser["train"], " SGD"), zeros(2)
    optimizer.apply([[-5.0, 5.0]], [weight])
    close(weight, [1e-3, -2e-3])


def test_from_params_reads_a_namespace_and_defaults_to_adam():
    optimizer = gk.optimizers.from_params(
        argparse.Namespace(warmup=True, emb_size=4, warmup_steps="16", rate_decay=None)
    )
    assert type(optimizer) is gk.optimizers.Adam
    optimizer.iterations.assign(16)
    close(optimizer.learning_rate, 0.125)
    assert schedules.from_params({"learning_rate": 1, "warmup": "False"}) == 1.0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "'learning_rate'"),
        ({"learning_rate": "fast"}, "'learning_rate'.*'fast'"),
        ({"learning_rate": True}, "'learning_rate'"),
        ({"warmup": "maybe"}, "'warmup'.*'maybe'"),
        ({"warmup": 4000}, "'warmup'.*true or false"),
        ({"warmup": 1, "emb_size": 8}, "'warmup_steps'"),
        ({"warmup": 1, "emb_size": 0, "warmup_steps": 1}, "emb_size"),
        ({"warmup": 1, "rate_decay": 1}, "both"),
        ({"rate_decay": 1, "learning_rate": 1, "decay_rate": 100, "decay_step": 0.5}, "decay_step"),
        ({"learning_rate": 1, "clip_gradient": 1, "lower_gradient": -1}, "'upper_gradient'"),
        (
            {"learning_rate": 1, "clip_gradient": 1, "lower_gradient": 1, "upper_gradient": 2},
            "lower_gradient",
        ),
    ],
)
def test_from_params_names_the_key_at_fault(params, message):
    with pytest.raises(ValueError, match=message):
        gk.optimizers.from_params(params)


def test_from_params_lists_the_optimizers():
    with pytest.raises(ValueError, match="'adamw'.*'adan'"):
        gk.optimizers.from_params({"learning_rate": 1}, "adan")
