import inspect
import pickle

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.support import (
    INTERFACES,
    close,
    fit,
    mlp,
    tf,
    through,
    zeros,
)
from tfgradkit.optimizers.twins import TWINS

SGD, clipping = gk.optimizers.SGD, gk.clipping


@pytest.mark.parametrize("name", TWINS)
def test_a_plain_twin_moves_weights_as_its_original(name):
    twin, stock = mlp(TWINS[name](0.01)), mlp(getattr(keras.optimizers, name)(0.01))
    # Built inside `fit`'s trace, Keras's ScheduleFreeAdamW loses its copy of the weights.
    stock.optimizer.build(stock.trainable_weights)
    fit(twin), fit(stock)
    close(twin.get_weights(), stock.get_weights(), 1e-3 if name == "Muon" else 1e-4)
    count = len(stock.optimizer.variables)
    close(twin.optimizer.variables[:count], stock.optimizer.variables, 1e-3)


def test_every_keras_rule_has_a_twin():
    wrappers = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
    kinds = {
        n
        for n, x in vars(keras.optimizers).items()
        if inspect.isclass(x) and issubclass(x, keras.Optimizer)
    }
    assert kinds - wrappers == set(TWINS)


@pytest.mark.parametrize("interface", INTERFACES)
def test_none_leaves_its_weight_alone_and_shifts_nothing(interface):
    weights = [tf.Variable(1.0) for _ in range(3)]
    optimizer = SGD(1.0, momentum=0.5, weight_decay=0.5)
    optimizer.apply([1.0, 1.0, 1.0], weights)
    step = through(interface, lambda: optimizer.apply_gradients(zip([2.0, None, 3.0], weights)))
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        step()
    close(weights, [-2.75, -0.5, -3.75])


def test_one_optimizer_serves_subsets_in_any_order():
    a, b, c = zeros(2), zeros(2), zeros(3)
    optimizer = SGD(1.0)
    optimizer.build([a, b, c])
    optimizer.apply([np.ones(3), 2 * np.ones(2)], [c, a])
    optimizer.apply([np.ones(2), np.ones(2)], [b, b])
    close([a, b, c], [[-2, -2], [-2, -2], [-1, -1, -1]])


def test_a_subclass_of_a_twin_may_add_slots_of_its_own():
    class Mine(gk.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.previous = [self.add_variable_from_reference(v, "previous") for v in variables]

        def update_step(self, gradient, variable, learning_rate):
            previous = self.previous[self._get_variable_index(variable)]
            super().update_step(2 * gradient - previous, variable, learning_rate)
            previous.assign(gradient)

    weights, optimizer = [zeros(), zeros(dtype="bfloat16")], Mine(1.0)
    for grads in ([1.0, 2.0], [3.0, 3.0]):
        optimizer.apply(grads, weights)
    close(weights, [-7, -8])


def test_constraints_apply_before_the_average():
    free, bounded = zeros(2), zeros(2)
    bounded.constraint = keras.constraints.NonNeg()
    optimizer = SGD(1.0, use_ema=True, ema_momentum=0.5)
    for grad in ([1.0, -1.0], [-2.0, -2.0]):
        optimizer.apply([grad, grad], [free, bounded])
    close([free, bounded], [[1, 3], [2, 3]])
    optimizer.finalize_variable_values([free, bounded])
    close([free, bounded], [[0, 2], [1, 2]])


@pytest.mark.parametrize("window", [None, 2])
def test_overwritten_variables_bypass_the_pipeline(window):
    scale, weight = zeros(2), zeros()
    scale.overwrite_with_gradient = True
    optimizer = SGD(1.0, clipvalue=1.0, loss_scale_factor=2.0, gradient_accumulation_steps=window)
    for grad in ([9.0, 3.0], [5.0, 7.0]):
        optimizer.apply([grad, 8.0], [scale, weight])
    close([scale, weight], [[9, 7], -1] if window else [[5, 7], -2])


def test_clipping_runs_under_mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp(SGD(1.0, clip=clipping.ClipByGlobalNorm(0.01)))
    before = model.get_weights()
    fit(model, batch_size=32)
    assert type(model.optimizer) is gk.optimizers.LossScaleOptimizer
    close(tf.linalg.global_norm([a - b for a, b in zip(before, model.get_weights())]), 0.01, 1e-3)


def test_each_part_of_a_multi_optimizer_clips_alone():
    a, b = zeros(name="a"), zeros(name="b")
    parts = keras.optimizers.OptimizerMap(
        SGD(1.0, global_clipnorm=1.0), {"a": SGD(1.0, global_clipnorm=2.0)}
    )
    keras.optimizers.MultiOptimizer(parts, loss_scale_factor=4.0).apply(
        [tf.constant(40.0)] * 2, [a, b]
    )
    close([a, b], [-2, -1])


def test_changed_hyperparameters_take_effect_eagerly():
    rates, weight = iter([1.0, 10.0, 1.0]), zeros()
    optimizer = SGD(lambda: next(rates))
    optimizer.apply([2.0], [weight]), optimizer.apply([2.0], [weight])
    optimizer.clipvalue = 0.5
    optimizer.apply([2.0], [weight])
    close(weight, -22.5)
    with pytest.raises(ValueError, match="`lazy` cannot change"):
        optimizer.lazy = True


def test_it_runs_with_functions_run_eagerly():
    weights, optimizer = [zeros(2), zeros(2)], gk.optimizers.Adam(0.5, global_clipnorm=1.0)
    tf.config.run_functions_eagerly(True)
    try:
        optimizer.apply([[1.0, -1.0], [2.0, 0.0]], weights)
    finally:
        tf.config.run_functions_eagerly(False)
    close(weights, [[-0.5, 0.5], [-0.5, 0]], 1e-4)


def test_ftrl_survives_a_rate_of_zero():
    weight = keras.Variable([1.0])
    gk.optimizers.Ftrl(gk.schedules.Noam(4, 2)).apply([[1.0]], [weight])
    close(weight, [1])


def test_empty_weights_are_no_obstacle():
    weights = [zeros(0, 3), zeros(2)]
    SGD(1.0, clip=clipping.ClipByGlobalNorm(1.0, p=np.inf)).apply(
        [np.zeros((0, 3)), [4.0, 2.0]], weights
    )
    close(weights[1], [-1, -0.5])


def test_variables_and_set_weights_carry_the_whole_state():
    first, second = (mlp(gk.optimizers.Adam(0.1, clip=clipping.AutoClip())) for _ in range(2))
    fit(first)
    second.optimizer.build(second.trainable_weights)
    second.set_weights(first.get_weights())
    second.optimizer.set_weights([v.numpy() for v in first.optimizer.variables])
    fit(first), fit(second)
    close(second.get_weights(), first.get_weights())
    assert first.get_state_tree()["optimizer_variables"]


def test_an_unbuilt_optimizer_pickles_with_its_settings():
    optimizer = gk.optimizers.AdamW(
        gk.schedules.Warmup(1.0, 2), clip=clipping.ClipByValue(1.0, exclude="b"), weight_decay=0.5
    )
    optimizer.exclude_from_weight_decay(var_names=["b"])
    copy = pickle.loads(pickle.dumps(optimizer))
    assert copy.get_config() == optimizer.get_config()
    a, b = keras.Variable(1.0, name="a"), keras.Variable(1.0, name="b")
    copy.apply([0.0, 0.0], [a, b]), copy.apply([0.0, 0.0], [a, b])
    close([a, b], [0.75, 1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"clipnorm": -1.0},
        {"global_clipnorm": float("nan")},
        {"clipvalue": -0.5},
        {"clip": 1.0},
        {"clip": clipping.ClipByNorm(1.0), "clipnorm": 1.0},
        {"max_consecutive_skips": -1},
        {"weight_specs": ["bias"]},
        {"lazy": "yes"},
        {"loss_scale_factor": 0.0},
        {"gradient_accumulation_steps": 2.5},
        {"learning_rate": float("nan")},
        {"weight_decay": -0.1},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_a_bad_setting_is_refused_at_construction(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SGD(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o, w: o.apply([[1.0, 2.0, 3.0]], [w]), "must have its shape"),
        (lambda o, w: o.apply([[1.0, 2.0]] * 2, [w]), "one gradient per variable"),
        (lambda o, w: o.apply([[1.0, 2.0]], [zeros(2)]), "Unknown variable"),
        (lambda o, w: o.apply([None], [w]), "No gradients"),
        (lambda o, w: o.apply([[1.0, 2.0]], weight=-1), "`weight` must"),
        (lambda o, w: o.apply([[1.0, 2.0]], weight=[1, 2]), "one number"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, message):
    optimizer, weight = SGD(1.0), zeros(2)
    optimizer.build([weight])
    with pytest.raises(ValueError, match=message):
        call(optimizer, weight)
    close([weight, optimizer.iterations], [[0, 0], 0])


def test_a_rule_can_read_its_weights_path():
    class ByPath(gk.GradientMixin, keras.optimizers.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            variable.assign_sub(gradient * len(variable.path))

    weights = [zeros(name="a"), zeros(name="abc")]
    ByPath(1.0).apply([1.0, 1.0], weights)
    close(weights, [-1, -3])
