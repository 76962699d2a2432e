import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.support import INTERFACES, STALLED, close, fit, mlp, regression, tf, through, zeros

NAN = float("nan")


def sgd(window, rate=1.0, **arguments):
    return gk.optimizers.SGD(rate, gradient_accumulation_steps=window, **arguments)


@pytest.mark.parametrize("interface", INTERFACES)
def test_pieces_count_by_their_weight(interface):
    weight, optimizer = zeros(), sgd(3)
    step = through(interface, lambda g, n: optimizer.apply([g], [weight], weight=n))
    for grad, count in ((NAN, 0), (1.0, 9), (11.0, 1)):
        step(tf.constant(grad), tf.constant(count))
    close([weight, optimizer.iterations], [-2, 1])


@pytest.mark.parametrize("window", [None, 2])
def test_a_window_of_weight_zero_is_neither_a_step_nor_a_skip(window):
    weight, optimizer = keras.Variable(1.0), sgd(window, weight_decay=0.5)
    optimizer.apply([NAN], [weight], weight=0), optimizer.apply([1.0], [weight], weight=0)
    close([weight, optimizer.iterations, optimizer.skipped_steps], [1, 0, 0])


def test_a_negative_weight_in_a_tensor_skips():
    weight, optimizer = zeros(), sgd(None)
    with pytest.warns(UserWarning, match="`weight` of a piece"):
        optimizer.apply([1.0], [weight], weight=tf.constant(-1.0))
    close([weight, optimizer.skipped_steps], [0, 1])


def test_a_schedule_advances_once_per_update():
    weight, optimizer = zeros(), sgd(4, gk.schedules.ExponentialDecay(1.0, 1, 0.5))
    for _ in range(8):
        optimizer.apply([1.0], [weight])
    close([weight, optimizer.iterations], [-1.5, 2])


def test_decay_and_the_average_advance_once_per_update():
    weight, optimizer = (
        keras.Variable(8.0),
        sgd(2, weight_decay=0.5, use_ema=True, ema_momentum=0.5),
    )
    for _ in range(4):
        optimizer.apply([0.0], [weight])
    close(weight, 2)
    optimizer.finalize_variable_values([weight])
    close(weight, 3)


def test_fit_applies_its_last_window():
    x, y = regression(40)
    split, whole = mlp(sgd(4, 0.1)), mlp(keras.optimizers.SGD(0.1))
    fit(split, x, y), fit(whole, x, y, batch_size=32)
    assert int(split.optimizer.iterations) == 2
    close(split.get_weights(), whole.get_weights())


def test_windows_run_on_across_epochs():
    model = mlp(sgd(3, 0.1))
    fit(model, epochs=3)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.parametrize("interface", INTERFACES)
def test_flush_applies_a_part_filled_window_once(interface):
    weight, optimizer = zeros(), sgd(4)
    optimizer.flush()
    optimizer.apply([1.0], [weight]), optimizer.apply([3.0], [weight])
    flush = through(interface, optimizer.flush)
    flush(), flush()
    close([weight, optimizer.iterations], [-2, 1])


def test_none_counts_as_zero_unless_it_fills_the_window():
    late, never = keras.Variable(0.0), keras.Variable(1.0)
    optimizer = sgd(2, weight_decay=0.5)
    optimizer.apply([4.0, None], [late, never]), optimizer.apply([None, None], [late, never])
    close([late, never], [-2, 1])
    optimizer.apply([None, 0.0], [late, never]), optimizer.apply([None, 0.0], [late, never])
    close([late, never], [-2, 0.5])


@pytest.mark.parametrize("held", [None, "bfloat16"])
def test_a_long_window_on_a_bfloat16_weight(held):
    weight = zeros(dtype="bfloat16")
    optimizer = sgd(512, weight_specs=[gk.WeightSpec(weight, gradient_dtype=held)])
    step = tf.function(lambda: optimizer.apply([tf.ones([], tf.bfloat16)], [weight]))
    for _ in range(512):
        step()
    close(weight, -1)


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_one_bad_piece_skips_its_window_only():
    weight, optimizer = zeros(), sgd(2)
    for grad in (np.inf, 1.0, 1.0, 3.0):
        optimizer.apply([grad], [weight])
    close([weight, optimizer.iterations, optimizer.skipped_steps], [-2, 1, 1])


def test_a_piece_without_weight_is_refused_after_one_with():
    weight, optimizer = zeros(), sgd(2)
    traced_before = tf.function(lambda: optimizer.apply([100.0], [weight])).get_concrete_function()
    optimizer.apply([1.0], [weight], weight=3)
    with pytest.raises(ValueError, match="gk.prepare"):
        optimizer.apply([100.0], [weight])
    with pytest.raises(STALLED, match="gk.prepare"):
        traced_before()
    optimizer.apply([5.0], [weight], weight=1)
    close(weight, -2)
