import re

import keras
import pytest
import tensorflow as tf

from tfgradkit.bridge.gradients import describe
from tfgradkit.core.selectors import Selection
from tfgradkit.core.weights import align


@pytest.fixture
def model():
    layers = [
        keras.layers.Dense(2, name="body"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dense(1, name="head[0]"),
    ]
    return keras.Sequential([keras.Input([2]), *layers], name="net")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda m: ("kernel", None), [0, 4]),
        (lambda m: (re.compile("BODY", re.I), None), [0, 1]),
        (lambda m: (m.layers[2], "bias"), [4]),
        (lambda m: (m.layers[1].weights, []), [2, 3]),
        (lambda m: (["gamma", m.layers[0].bias.value], None), [1, 2]),
        (lambda m: (None, [m.layers[0], "norm"]), [4, 5]),
    ],
)
def test_selectors_and_their_configs(model, make, expected):
    weights, selection = describe(model.trainable_weights), Selection(*make(model))
    assert selection.mask(weights).nonzero()[0].tolist() == expected
    if expected != [1, 2]:  # A bare `tf.Variable` does not know its Keras path.
        assert Selection(**selection.get_config()).mask(weights).nonzero()[0].tolist() == expected


def test_a_selector_that_matches_nothing_lists_paths(model):
    weights = describe(model.trainable_weights)
    with pytest.raises(ValueError, match="'kernal'.*net/body/kernel"):
        Selection(["bias", "kernal"]).mask(weights)
    with pytest.warns(UserWarning, match="`exclude` matches no weight"):
        assert Selection(exclude="kernal").mask(weights).all()


@pytest.mark.parametrize("selector", ["(", 3, [], [None]])
def test_a_bad_selector_is_refused(selector):
    with pytest.raises(ValueError, match="`include`"):
        Selection(selector)


def test_equal_paths_are_told_apart():
    weights = describe([tf.Variable(0.0, name="w") for _ in range(3)])
    assert [weight.label for weight in weights] == ["w", "w#2", "w#3"]


def records(*entries):
    return [dict(zip(("shape", "path", "checksum"), entry)) for entry in entries]


def test_saved_weights_are_matched_by_value_before_path():
    saved = records(([2], "dense", 7), ([2], "dense_1", 8), ([3], "dense_2", 9))
    assert align(saved, records(([2], "dense", 8), ([3], "dense_1", 9))) == [1, 2]
    assert align(saved, records(([2], "dense_1", 0), ([3], "dense_2", 0))) == [1, 2]
    assert align(saved, records(([3], "other", 0))) == [2]
    assert align(saved, records(([2], "other", 0))) is None
    assert align(saved, records(([4], "dense", 7))) is None
