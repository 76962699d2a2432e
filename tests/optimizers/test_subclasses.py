"""What a user's class adds to the programs of `tests/drop_in`: the mixin's own features."""

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.drop_in.subclassing import Lookahead
from tests.support import INTERFACES, close, fit, mlp, regression, tf, through, zeros
from tfgradkit.optimizers import hooks

SGD = gk.optimizers.SGD


class Halving(keras.optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([g / 2 for g in grads], trainable_variables)


class LookaheadTwin(gk.GradientMixin, Lookahead):
    pass


def test_apply_behind_the_mixin_is_refused_with_a_remedy_that_works():
    with pytest.raises(TypeError, match=r"\['apply'\].*class Mine\(Halving, gk.GradientMixin\)"):
        type("Mine", (gk.GradientMixin, Halving), {})
    optimizer = type("Mine", (Halving, gk.GradientMixin), {})(1.0, clip=gk.clipping.ClipByValue(3))
    weights = [zeros(), zeros(dtype="bfloat16")]
    optimizer.apply([2.0, 8.0], weights)
    close(weights, [-1, -3])


@pytest.mark.parametrize("name", sorted(hooks._NEVER_CALLED))
def test_a_hook_that_would_never_run_is_refused_wherever_it_stands(name):
    members = {name: lambda *_: None}
    for bases, own in (((SGD,), members), ((SGD, type("Theirs", (keras.Optimizer,), members)), {})):
        with pytest.raises(TypeError, match=f"{name}.*would never run"):
            type("Mine", bases, own)


def test_every_method_that_keras_calls_in_a_step_is_called_or_refused():
    def called(base):
        seen = set()

        def spy(name):
            def method(self, *args, **kwargs):
                seen.add(name)
                return getattr(base, name)(self, *args, **kwargs)

            return method

        spies = {name: spy(name) for name in methods - hooks._NEVER_CALLED}
        settings = {"weight_decay": 0.1, "clipnorm": 1.0, "use_ema": True, "momentum": 0.5}
        optimizer = type("Spied", (base,), spies)(**settings, gradient_accumulation_steps=2)
        weight = zeros(2)
        for _ in range(2):
            optimizer.apply_gradients([(tf.ones(2), weight)])
        optimizer.finalize_variable_values([weight])
        return seen

    owners = [kind for kind in keras.optimizers.SGD.__mro__ if "optimizer" in kind.__module__]
    methods = {n for k in owners for n, x in vars(k).items() if type(x) is type(close)}
    methods = {name for name in methods if not name.startswith("__")}
    stock = called(keras.optimizers.SGD)
    assert len(stock) > 12
    assert stock <= called(SGD)


def test_a_subclass_of_a_twin_runs_inside_the_scaler_and_under_prepare():
    class Still(SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([0 * g for g in grads], trainable_variables)

    model = gk.prepare(mlp(gk.optimizers.LossScaleOptimizer(Still(1.0, 0.5))))
    before = model.get_weights()
    fit(model)
    close([*model.weights, model.optimizer.iterations], [*before, 4], 0)


def test_a_count_gets_past_an_apply_that_does_not_know_of_it():
    optimizer, weight = (
        type("Mine", (Halving, SGD), {})(1.0, gradient_accumulation_steps=2),
        zeros(),
    )
    for grad, count in ((2.0, 9), (22.0, 1)):
        optimizer.apply_gradients([(grad, weight)], weight=count)
    close(weight, -2)


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lookahead_through_a_skip(interface, dtype):
    weight, optimizer = zeros(dtype=dtype), LookaheadTwin(1.0)
    step = through(interface, lambda g: optimizer.apply([g], [weight]))
    for grad in (1, 1, np.nan, 1, 1, 1):
        step(tf.constant(grad, tf.float32))
    close(weight, -3)


def test_a_users_rule_obeys_weight_specs():
    weights = [keras.Variable(8.0, name=name) for name in ("plain", "slow", "bare")]
    specs = [gk.WeightSpec("slow", learning_rate_scale=0.5), gk.WeightSpec("bare", weight_decay=0)]
    LookaheadTwin(1.0, weight_decay=0.25, weight_specs=specs).apply([1.0] * 3, weights)
    close(weights, [5, 6.5, 7])


def test_in_a_graph_a_users_rule_leaves_a_weight_without_any_gradient_alone():
    weights = [keras.Variable(8.0) for _ in range(3)]
    optimizer = LookaheadTwin(1.0, weight_decay=0.5, gradient_accumulation_steps=2)
    for grads in ([2.0, 2.0, None], [2.0, None, None]):
        tf.function(lambda grads=grads: optimizer.apply(grads, weights))()
    close(weights, [2, 3, 8])


def rules_that_copy_the_weights():
    yield lambda: gk.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
    yield lambda: LookaheadTwin(0.1)
    if hasattr(gk.optimizers, "ScheduleFreeAdamW"):
        yield lambda: gk.optimizers.ScheduleFreeAdamW(0.1)


@pytest.mark.parametrize(
    ("policy", "jit"), [("float32", False), ("bfloat16", False), ("float32", True)]
)
@pytest.mark.parametrize("make", rules_that_copy_the_weights())
def test_weights_made_during_the_trace_train_as_those_made_before(make, policy, jit):
    keras.config.set_dtype_policy(policy)
    results = []
    for first in ([], [keras.Input([4])]):
        start = {"kernel_initializer": keras.initializers.Constant(0.25)}
        model = keras.Sequential([*first, *(keras.layers.Dense(n, **start) for n in (3, 1))])
        model.compile(make(), "mse", jit_compile=jit)
        fit(model, *regression())
        results.append(model.weights)
    close(*results)


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Flat(gk.schedules.Schedule):
        def __init__(self, level: Unimported):  # noqa: F821
            self.level = level

        def rate(self, step):
            return self.level

    class Annotated(SGD):
        def __init__(self, learning_rate: Unimported):  # noqa: F821
            super().__init__(learning_rate)

    model, stock = mlp(Annotated(Flat(0.1))), mlp(keras.optimizers.SGD(0.1))
    close(fit(model)["loss"], fit(stock)["loss"])
    assert Flat(0.1).get_config() == {"level": 0.1}
