"""`reset` and `slots`."""

import keras
import numpy as np
import pytest
from keras import ops

import tfgradkit as gk
from tests.conformance.registry import OPTIMIZERS, classes
from tests.support import close, fit, mirrored, mlp, tensorflow_only, tf, through, zeros

pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")


def feed(optimizer, weights, seeds):
    for seed in seeds:
        random = np.random.default_rng(seed)
        grads = [random.normal(size=w.shape).astype("float32") for w in weights]
        optimizer.apply(list(map(ops.convert_to_tensor, grads)), weights)


def state(optimizer):
    return [x.numpy() for x in optimizer.variables]


def check_equals_a_new_one(make, weights):
    feed(used := make(), weights, range(3))
    used.apply([ops.full(w.shape, np.nan) for w in weights], weights)
    feed(used, weights, [3])
    used.learning_rate = 0.5
    before = [w.numpy() for w in weights]
    used.reset()
    (new := make()).build(weights)
    np.testing.assert_equal(state(used), state(new))
    np.testing.assert_equal([w.numpy() for w in weights], before)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_is_as_new(name):
    case, weights = OPTIMIZERS[name], [keras.Variable("ones", (3, 2)), zeros(2)]
    check_equals_a_new_one(lambda: classes(case.rule)[0](0.1, **case.shared), weights)


def test_all_of_the_pipeline_is_as_new():
    def make():
        inner = gk.optimizers.AdamW(
            gk.schedules.Noam(8, 4),
            use_ema=True,
            gradient_accumulation_steps=2,
            clip=[gk.clipping.SkipSpikes(), gk.clipping.AdaGC(), gk.clipping.AutoClip(history=4)],
            slot_dtype="int8",
            weight_specs=[gk.WeightSpec("", master_copy="int8")],
        )
        return gk.optimizers.LossScaleOptimizer(inner, 8.0)

    weights = [keras.Variable("ones", shape, "bfloat16") for shape in [(128, 32), (2,)]]
    check_equals_a_new_one(make, weights)


def test_a_users_slots_begin_again_as_its_build_made_them():
    class Anchored(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.anchors = self.add_optimizer_variables(variables, "anchor")
            self.ramps = self.add_optimizer_variables(variables, "ramp")
            for variable, anchor, ramp in zip(variables, self.anchors, self.ramps):
                anchor.assign(ops.copy(variable)), ramp.assign(np.arange(2.0))

        def update_step(self, gradient, variable, learning_rate):
            index = self._get_variable_index(variable)
            for moved in (variable, self.anchors[index], self.ramps[index]):
                moved.assign(moved * 2 + gradient)

    class Twin(gk.GradientMixin, Anchored):
        pass

    check_equals_a_new_one(Twin, [zeros(2), keras.Variable([1.0, 2.0])])


@pytest.mark.parametrize("replicas", [False, pytest.param(True, marks=tensorflow_only)])
def test_fit_goes_on_in_the_same_trace_as_with_a_new_optimizer(replicas):
    def model():
        with mirrored().scope() if replicas else keras.name_scope("alone"):
            return mlp(gk.optimizers.Adam(0.1, clip=gk.clipping.AdaGC(warmup_steps=2)))

    fit(used := model())
    (new := model()).set_weights(used.get_weights())
    traced = used.train_function
    used.optimizer.reset()
    fit(used), fit(new)
    assert used.train_function is traced
    close(used.get_weights(), new.get_weights())


@tensorflow_only
@pytest.mark.parametrize("interface", ["function", "xla"])
def test_it_runs_inside_a_step(interface):
    optimizer, weight = gk.optimizers.SGD(1.0, 0.5), tf.Variable(0.0)
    optimizer.build([weight])

    def task():
        optimizer.reset()
        optimizer.apply([1.0], [weight]), optimizer.apply([1.0], [weight])

    step = through(interface, task)
    step(), step()
    assert (float(weight), int(optimizer.iterations)) == (-5.0, 2)


@tensorflow_only
def test_the_first_skip_after_it_warns_again():
    optimizer, weight = gk.optimizers.SGD(), zeros()
    step = tf.function(lambda: optimizer.apply([np.nan], [weight]))
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped at step 0"):
            step()
        optimizer.reset()


def test_it_drops_state_that_was_loaded_before_the_build(tmp_path):
    fit(saved := mlp(gk.optimizers.Adam()))
    saved.save_weights(tmp_path / "run.weights.h5")
    (loaded := mlp(gk.optimizers.Adam())).load_weights(tmp_path / "run.weights.h5")
    loaded.optimizer.reset()
    (new := mlp(gk.optimizers.Adam())).set_weights(saved.get_weights())
    fit(loaded), fit(new)
    close(loaded.get_weights(), new.get_weights())


def test_slots_are_by_name_and_do_not_follow_later_steps():
    optimizer, weights = gk.optimizers.Adam(beta_1=0.5, beta_2=0.75), [zeros(dtype="bfloat16")]
    with pytest.raises(ValueError, match="until it is built"):
        optimizer.slots(weights[0])
    optimizer.apply([4.0], weights)
    slots = optimizer.slots(weights[0])
    optimizer.apply([4.0], weights)
    assert {name: float(x) for name, x in slots.items()} == {"momentum": 2.0, "velocity": 4.0}
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.slots(zeros())


def test_a_rule_keeps_a_reset_of_its_own():
    class Own(keras.optimizers.SGD):
        def reset(self):
            return "its own"

    class Twin(gk.GradientMixin, Own):
        pass

    assert Twin().reset() == "its own"
