"""A train function that skips TensorFlow's look-up still runs the right graph."""

import logging

import numpy as np
import pytest

import tfgradkit as gk
from tests.support import ON_JAX, close, mlp, regression, tf

if ON_JAX:
    pytest.skip("JAX looks its functions up by itself", allow_module_level=True)

from tfgradkit.backends.tensorflow.functions import Matched

CALLS = 13  # More than go the ordinary way.


def test_each_form_of_arguments_gets_its_own_graph():
    def describe(data):
        if isinstance(data, dict):
            return data["a"] - data["b"]
        return data[0] * (2 if data[1] is None else data[1]) + isinstance(data, list)

    one, three, row = tf.constant(1.0), tf.constant(3.0), tf.constant([1.0, 2.0])
    forms = [{"a": one, "b": three}, {"b": one, "a": three}, (row, None), (row, three)]
    forms += [[row, three], (one, three), (one, 4.0), (one, 5.0), (np.float32(7), one)]
    forms += [(tf.constant(1), tf.constant(3))]
    matched = Matched(tf.function(describe))
    for data in forms * 2:
        for _ in range(CALLS):
            result = matched(data)
        close(result, describe(data))


def test_it_stops_looking_up_and_still_follows_the_switch_to_eager(monkeypatch):
    runs, x = [], tf.constant(1.0)
    function = tf.function(lambda x: runs.append(tf.executing_eagerly()) or x + 1)
    matched = Matched(function)
    for _ in range(CALLS):
        matched(x)
    with monkeypatch.context() as patch:
        patch.setattr(type(function), "__call__", None)
        assert matched(x + 1) == 3
    tf.config.run_functions_eagerly(True)
    try:
        matched(x)
    finally:
        tf.config.run_functions_eagerly(False)
    assert runs == [False, True]


def test_many_watched_models_give_no_warning_of_retracing(caplog):
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for _ in range(6):
            model, callback = mlp(gk.optimizers.SGD()), gk.GradientStatsCallback()
            model.fit(*regression(2 * CALLS), batch_size=2, callbacks=[callback], verbose=0)
    assert "retracing" not in caplog.text
