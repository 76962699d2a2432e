"""Variables and schedules as settings. The conformance table has their updates."""

import keras
import numpy as np
import pytest
from keras import ops

import tfgradkit as gk
from tests.conformance.registry import classes
from tests.support import close, fit, mlp, regression, tensorflow_only, tf, through, zeros

SETTINGS = [
    *(("SGD", name) for name in ("momentum", "weight_decay", "clipnorm", "clipvalue")),
    *(
        (rule, "beta_1")
        for rule in ("Adam", "Adamax", "Lamb", "Lion", "Nadam", "ScheduleFreeAdamW")
    ),
    *(("Muon", name) for name in ("momentum", "weight_decay", "adam_beta_2", "adam_weight_decay")),
    ("Nadam", "beta_2"),
    ("Adadelta", "rho"),
    ("RMSprop", "rho"),
    ("RMSprop", "momentum"),
    ("Adagrad", "global_clipnorm"),
]


def steps(*values):
    return keras.optimizers.schedules.PiecewiseConstantDecay(list(range(len(values) - 1)), values)


@pytest.mark.parametrize(("rule", "name"), SETTINGS)
def test_a_schedule_equals_setting_stock_keras_before_each_step(rule, name):
    twin, stock = classes(rule)
    values, results = (0.5, 0.25, 0.75), []
    for optimizer in (twin(0.1, **{name: steps(*values)}), stock(0.1, **{name: 0.5})):
        weights = [keras.Variable("ones", shape) for shape in [(3, 2), (2,)]]
        random = np.random.default_rng(0)
        for value in values:
            if type(optimizer) is stock:
                setattr(optimizer, name, value)
            grads = [random.normal(size=w.shape).astype("float32") for w in weights]
            optimizer.apply(list(map(ops.convert_to_tensor, grads)), weights)
        results.append(weights)
    close(*results, 1e-3 if rule == "Muon" else 1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_fit_follows_a_variable_that_a_callback_sets_at_each_step(jit):
    class Set(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.momentum.assign(batch / 20)

    moving = mlp(gk.optimizers.SGD(0.1, keras.Variable(0.0)), jit_compile=jit)
    fit(moving, batch_size=2, callbacks=[Set()])
    scheduled = mlp(
        gk.optimizers.SGD(0.1, keras.optimizers.schedules.PolynomialDecay(0.0, 20, 1.0))
    )
    fit(scheduled, batch_size=2)
    close(moving.get_weights(), scheduled.get_weights(), 1e-4)


@pytest.mark.filterwarnings("ignore:No rate from")
def test_settings_survive_saving_and_the_rate_finder(tmp_path):
    cycle = gk.schedules.OneCycle(0.1, 12)
    optimizer = gk.optimizers.AdamW(
        cycle,
        keras.Variable(0.25),
        beta_1=cycle.momentum(),
        clip=gk.clipping.ClipByValue(steps(0.1, 0.01)),
        weight_specs=[gk.WeightSpec("bias", weight_decay=steps(0.0, 0.5))],
    )
    fit(model := mlp(optimizer))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    gk.find_learning_rate(model, *regression(), batch_size=8, steps=20)
    for each in (model, loaded):
        each.optimizer.weight_decay.assign(0.5)
        fit(each)
    close(loaded.get_weights(), model.get_weights())


def test_a_specs_decay_follows_its_schedule():
    weight = keras.Variable(8.0)
    optimizer = gk.optimizers.SGD(
        1.0, weight_specs=[gk.WeightSpec("", weight_decay=steps(0.5, 0.25))]
    )
    optimizer.apply([0.0], [weight]), optimizer.apply([0.0], [weight])
    assert float(weight) == 3.0


@tensorflow_only
@pytest.mark.parametrize("interface", ["function", "xla"])
@pytest.mark.parametrize(
    ("arguments", "bad"),
    [
        (lambda x: {"beta_1": x}, 1.0),
        (lambda x: {"weight_decay": x}, np.nan),
        (lambda x: {"weight_specs": [gk.WeightSpec("", weight_decay=x)]}, np.inf),
        (lambda x: {"clip": gk.clipping.ClipByGlobalNorm(x)}, -1.0),
    ],
)
def test_a_value_out_of_range_skips_the_update(interface, arguments, bad):
    setting, weight = tf.Variable(0.5), zeros(2)
    optimizer = gk.optimizers.Adam(1.0, **arguments(setting))
    step = through(interface, lambda: optimizer.apply([tf.ones(2)], [weight]))
    step()
    before = weight.numpy()
    setting.assign(bad)
    with pytest.warns(UserWarning, match="setting out of its range"):
        step(), optimizer.raise_if_stalled()
    close(weight, before, 0)
    setting.assign(0.5), step()
    assert (weight.numpy() < before).all()


def test_a_users_rule_still_gets_its_own_schedule_and_variable():
    class Own(keras.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            self.beta_2.assign(self.beta_2 / 2)
            variable.assign_add(self.beta_1(self.iterations))

    class Twin(gk.GradientMixin, Own):
        pass

    optimizer, weight = Twin(beta_1=steps(0.5, 0.25), beta_2=keras.Variable(0.5)), zeros()
    optimizer.apply([1.0], [weight]), optimizer.apply([1.0], [weight])
    assert (float(weight), float(optimizer.beta_2)) == (0.75, 0.125)


def test_what_cannot_be_followed_is_refused():
    with pytest.raises(ValueError, match="called alone"):
        gk.clipping.ClipByNorm(steps(1.0, 2.0))([ops.ones(2)])
    with pytest.raises(ValueError, match="A variable or a schedule will do"):
        gk.optimizers.AdamW(weight_decay=lambda: 0.1)
    optimizer = gk.optimizers.SGD()
    optimizer.build([zeros()])
    with pytest.raises(ValueError, match="`momentum` cannot change"):
        optimizer.momentum = steps(0.5, 0.9)


def test_the_momentum_cycle_is_pytorchs():
    # `OneCycleLR(max_lr=1, total_steps=10)` on SGD: from 0.95 to 0.85 and back, by cosines.
    falling = [0.85 + 0.05 * (1 + np.cos(np.pi * step / 2)) for step in range(3)]
    rising = [0.95 - 0.05 * (1 + np.cos(np.pi * step / 7)) for step in range(1, 8)]
    close(gk.schedules.OneCycle(1.0, 10).momentum()(np.arange(10)), np.array(falling + rising))
