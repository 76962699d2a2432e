"""What a step's graph holds, where it runs, and what becomes of it."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfgradkit as gk
from tests.conformance.registry import CASES, classes
from tests.drop_in.registry import descend, some_weights
from tests.drop_in.saving import Trainer
from tests.support import close, fit, mlp, output_of, start_python, zeros

SGD, Adam = gk.optimizers.SGD, gk.optimizers.Adam
FRACTION = st.floats(0.05, 0.95)
FUSED = {
    "GradientDescent": ("SGD", {}),
    "KerasMomentum": ("SGD", {"momentum": FRACTION, "nesterov": st.booleans()}),
    "Adam": ("AdamW", {"beta_1": FRACTION, "beta_2": FRACTION, "epsilon": FRACTION}),
    "AdamWithAmsgrad": (
        "Adam",
        {"beta_2": FRACTION, "epsilon": FRACTION, "amsgrad": st.just(True)},
    ),
    "AdaMax": ("Adamax", {"beta_1": FRACTION, "beta_2": FRACTION, "epsilon": FRACTION}),
    "Adadelta": ("Adadelta", {"rho": FRACTION, "epsilon": FRACTION}),
    "RMSProp": ("RMSprop", {"rho": FRACTION, "momentum": FRACTION, "epsilon": FRACTION}),
    "CenteredRMSProp": (
        "RMSprop",
        {"momentum": FRACTION, "epsilon": FRACTION, "centered": st.just(True)},
    ),
    "FtrlV2": (
        "Ftrl",
        {
            "learning_rate_power": st.sampled_from([-0.5, -0.3]),
            "l1_regularization_strength": FRACTION,
            "l2_regularization_strength": FRACTION,
            "l2_shrinkage_regularization_strength": FRACTION,
            "beta": FRACTION,
        },
    ),
}


def nodes_of(step):
    graph = step.get_concrete_function().graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("kernel", FUSED)
@settings(max_examples=4)
@given(st.data())
def test_a_fused_kernel_is_used_and_equals_keras_through_a_skip(kernel, data):
    rule, choices = FUSED[kernel]
    arguments = data.draw(st.fixed_dictionaries({"learning_rate": FRACTION, **choices}))
    dtype = data.draw(st.sampled_from(["float32", "float64"]))
    twin, stock = (kind(**arguments) for kind in classes(rule))
    weights, spoiler = some_weights(dtype=dtype), tf.Variable(0, dtype=dtype)
    step = tf.function(
        lambda: twin.apply([tf.sin(3 * w) + 0.5 + spoiler for w in weights], weights)
    )
    for value in (np.nan, 0, np.inf, 0, 0):
        spoiler.assign(value), step()
    expected = descend(stock, some_weights(dtype=dtype))
    close([*weights, *twin.variables[: len(stock.variables)]], [*expected, *stock.variables], 1e-4)
    assert sum(node.op == f"ResourceApply{kernel}" for node in nodes_of(step)) == len(weights)


def test_nothing_is_compiled_or_traced_on_the_users_behalf(monkeypatch):
    monkeypatch.setattr(tf.__internal__.FuncGraph, "__init__", None)
    weights = some_weights()
    for optimizer in (
        Adam(clip=gk.clipping.AutoClip(), gradient_accumulation_steps=2),
        keras.optimizers.SGD(),
    ):
        stats = gk.GradientStats().attach(optimizer)
        descend(optimizer, weights)
        assert stats.result()["grad_norm"] > 0
    monkeypatch.undo()
    for optimizer in (Adam(global_clipnorm=1.0), keras.optimizers.SGD()):
        gk.GradientStats().attach(optimizer)
        step = tf.function(lambda optimizer=optimizer: descend(optimizer, weights, 1) and None)
        assert not [node for node in nodes_of(step) if "PartitionedCall" in node.op]


def test_an_optimizer_that_is_dropped_is_freed():
    optimizer = Adam(global_clipnorm=1.0)
    descend(optimizer, descend(optimizer), wrap=tf.function)
    slot, optimizer = weakref.ref(optimizer.variables[2]), None
    gc.collect()
    assert slot() is None


def test_new_optimizers_give_tensorflow_no_new_names_to_keep():
    weights, optimizers = some_weights(), [Adam(use_ema=True, name=f"adam_{i}") for i in (1, 2)]
    for optimizer in optimizers:
        optimizer.build(weights)
    first, second = (optimizer.variables for optimizer in optimizers)
    assert [x.value.name for x in first] == [x.value.name for x in second]
    assert not {x.path for x in first} & {x.path for x in second}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda x: gk.clipping.ClipByGlobalNorm(x), "max_norm"),
        (lambda x: gk.clipping.ClipByNorm(x), "max_norm"),
        (lambda x: gk.clipping.ClipByValue(x), "limit"),
        (lambda x: gk.clipping.ClipByValue(upper=x), "upper"),
        (lambda x: gk.clipping.ZClip(max_norm=x), "max_norm"),
    ],
)
def test_a_changed_clip_limit_takes_effect(make, name):
    weight, optimizer = zeros(), SGD(1.0, clip=(clipper := make(4.0)))
    optimizer.apply([9.0], [weight]), setattr(clipper, name, 1), optimizer.apply([9.0], [weight])
    close(weight, -5)
    optimizer = SGD(1.0, clip=make(limit := tf.Variable(4.0)))
    step = tf.function(lambda: optimizer.apply([9.0], [weight]))
    step(), limit.assign(1.0), step()
    SGD.from_config(optimizer.get_config()).apply([9.0], [weight])
    close(weight, -11)


@pytest.mark.parametrize("name", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_keras_clip_limits_may_be_variables_in_a_graph(name):
    weight, limit = zeros(), tf.Variable(0.5)
    optimizer = SGD(1.0, **{name: limit})
    step = tf.function(lambda: optimizer.apply([9.0], [weight]))
    step(), limit.assign(2.0), step()
    close(weight, -2.5)


def test_a_weight_spec_that_would_be_ignored_cannot_be_changed():
    with pytest.raises(AttributeError, match="Make a new one"):
        gk.WeightSpec("kernel").learning_rate_scale = 0.5


@pytest.mark.parametrize("case", ["AdamW", "AutoClip", "ZClip", "Noam"])
def test_zeroing_the_variables_starts_afresh(case):
    def make():
        rule, arguments = classes(CASES[case].rule)[0], {**CASES[case].shared, **CASES[case].own()}
        return rule(**{"learning_rate": 0.1, **arguments}, gradient_accumulation_steps=2)

    descend(optimizer := make(), weights := some_weights(), 5)
    for variable in optimizer.variables:
        if variable is not optimizer.learning_rate:
            variable.assign(tf.zeros_like(variable))
    expected = descend(make(), [keras.Variable(weight.numpy()) for weight in weights], 6)
    close(descend(optimizer, weights, 6), expected)


def test_a_model_on_two_devices_trains_with_the_callback_and_keeps_its_state_there():
    def trained(optimizers, callbacks, device):
        keras.utils.set_random_seed(0)
        with tf.device(device):
            (table := keras.layers.Embedding(9000, 2)).build()
        model = keras.Sequential([keras.Input([], dtype="int32"), table, mlp(width=2)])
        model.compile(optimizers.Adam(0.1, global_clipnorm=0.1, use_ema=True), "mse")
        return fit(model, np.arange(32), np.ones(32), callbacks=callbacks), model

    history, model = trained(gk.optimizers, [gk.GradientStatsCallback()], "CPU:1")
    close(model.get_weights(), trained(keras.optimizers, [], "CPU:0")[1].get_weights(), 1e-4)
    assert history["clip_rate"] == [1]
    tables = [v.value.device for v in model.optimizer.variables if v.shape == (9000, 2)]
    assert [device[-5:] for device in tables] == ["CPU:1"] * 3


def test_a_saved_step_skips_and_stalls_in_a_process_without_tfgradkit(tmp_path):
    trainer = Trainer(SGD(1.0, max_consecutive_skips=1))
    trainer.train(tf.zeros(2))
    program = """if True:
        import sys, tensorflow as tf
        train, nan = (loaded := tf.saved_model.load(sys.argv[1])).train, float("nan")
        print([train([x, x])["weight"].numpy().tolist() for x in (nan, 0.5, nan)])
        try:
            train([nan, nan])
        except tf.errors.InvalidArgumentError as error:
            print("Training has stalled" in error.message)
    """
    lines = output_of(start_python("-c", program, trainer.export(tmp_path))).splitlines()
    assert lines == ["[[1.0, 2.0], [0.5, 1.0], [0.5, 1.0]]", "True"]
    with pytest.warns(UserWarning, match="skipped"):
        trainer.train([np.nan, np.nan])


def test_the_law_holds_with_numpy_behavior():
    output_of(start_python("-m", "tests.optimizers.worker", "numpy_behavior", 2))


def test_the_pipelines_variables_are_placed_as_keras_places_its_own(monkeypatch):
    scopes, device = [], tf.device
    monkeypatch.setattr(tf, "device", lambda name: scopes.append(name) or device(name))
    with device("CPU:1"):
        optimizer = Adam()
    assert {variable.value.device[-5:] for variable in optimizer.variables} == {"CPU:1"}
    assert "" not in scopes  # Eagerly it means the CPU, where XLA on a GPU cannot reach.
