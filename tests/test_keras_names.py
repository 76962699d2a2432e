"""The private names of Keras and TensorFlow that the library relies on, and where it may."""

import ast
import inspect

import keras
import pytest
import tensorflow as tf
from keras.src.saving.saving_lib import H5IOStore
from tensorflow.python.eager.context import context

from tests.support import ROOT, fit, mirrored, mlp
from tfgradkit.optimizers import hooks

OPTIMIZER = [
    "_iterations", "_learning_rate", "_distribution_strategy", "_variables", "_trainable_variables",
    "_model_variables_moving_average", "_accumulated_gradients", "_var_key", "_clip_gradients",
    "_all_reduce_sum_gradients", "_apply_weight_decay", "_use_weight_decay", "_backend_update_step",
    "_backend_apply_gradients", "_overwrite_model_variables_with_average_value",
    "_trackable_children", "_lookup_dependency", "_deferred_dependencies",
]  # fmt: skip
MODEL = [
    "_call_has_training_arg", "_compute_loss", "_symbolic_build", "_compile_loss", "_loss_tracker",
    "_compile_config", "_get_metrics_result_or_logs", "_flatten_layers", "_layers",
    "_get_own_losses", "_trainable", "_initial_epoch", "_functional", "_autoconvert_optionals",
]  # fmt: skip
NAMES = {
    "optimizer": OPTIMIZER,
    "model": MODEL,
    "scaler": ["_tf_apply", "_stateful_handle_non_finite_grads"],
    "compiled loss": ["_flat_losses"],
    "variable": ["_value", "_name", "_path"],
    "tf.Variable": ["_unique_id", "_serialize_to_tensors", "_copy_trackable_to_cpu"],
    "functional": ["_inputs"],
    "progress bar": ["_values_order"],
    "store": ["_h5_entry_path", "_h5_entry_group"],
    "mirrored variable": ["_get_on_device_or_primary"],
    "context": ["_seed", "_rng"],
}
SOURCES = sorted((ROOT / "tfgradkit").rglob("*.py"))


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    model = mlp(keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2))
    fit(model)
    store = H5IOStore(tmp_path_factory.mktemp("names") / "store.h5", mode="w")
    store.close()
    with mirrored().scope():
        shared = tf.Variable(0.0)
    return {
        "optimizer": model.optimizer,
        "model": model,
        "scaler": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        "compiled loss": model._compile_loss,
        "variable": model.weights[0],
        "tf.Variable": model.weights[0].value,
        "mirrored variable": shared,
        "context": context(),
        "functional": model._functional,
        "progress bar": keras.utils.Progbar(1),
        "store": store,
    }


@pytest.mark.parametrize("owner", NAMES)
def test_the_names_still_exist(owner, owners):
    gone = [name for name in NAMES[owner] if not hasattr(owners[owner], name)]
    assert not gone, (
        f"Keras {keras.__version__}'s {owner} has no {gone}: update tfgradkit/_keras.py"
    )


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (keras.Optimizer._backend_update_step, ["grads", "trainable_variables", "learning_rate"]),
        (keras.Optimizer._backend_apply_gradients, ["grads", "trainable_variables"]),
        (keras.Optimizer._apply_weight_decay, ["variables"]),
        (keras.optimizers.LossScaleOptimizer._tf_apply, ["grads", "trainable_variables"]),
        (keras.optimizers.LossScaleOptimizer._stateful_handle_non_finite_grads, []),
    ],
)
def test_the_hooks_take_the_same_arguments(method, parameters):
    assert list(inspect.signature(method).parameters)[1:] == parameters, (
        "update tfgradkit/_keras.py"
    )


def private_names(path):
    tree = ast.parse(path.read_text())
    names = {
        getattr(node, field, None)
        for node in ast.walk(tree)
        for field in ("attr", "arg", "name", "value")
    }
    return {
        n
        for n in names
        if isinstance(n, str) and n.isidentifier() and n[0] == "_" != n[1:2] and n != "_"
    }


def test_the_list_is_complete_and_few_files_use_it():
    listed = {name for names in NAMES.values() for name in names}
    assert private_names(ROOT / "tfgradkit/_keras.py") - {"_replace"} <= listed
    overriding = ("_keras.py", "mixin.py", "loss_scale.py", "hooks.py", "checkpoint_nodes.py")
    for path in SOURCES:
        if path.name not in overriding and "backends" not in path.parts:
            assert not private_names(path) & listed, path
            assert not any(
                x in path.read_text() for x in ("keras.src", "tensorflow.python", "__internal__")
            ), path


def test_the_hooks_that_are_known_by_name_exist():
    known = hooks._NEVER_CALLED | hooks._AROUND_THE_RULE | hooks._NAMING
    assert known <= set(dir(keras.Optimizer))


@pytest.mark.parametrize("other", ["jax", "tensorflow"])
def test_a_back_end_has_at_most_ten_kinds_of_patch(other):
    calls = [
        getattr(node.func, "attr", getattr(node.func, "id", None))
        for path in SOURCES
        if other not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    ]
    assert 0 < calls.count("patch") + calls.count("patched") - 1 <= 10  # One calls the other.
    assert calls.count("wrap_make_train_function") == calls.count("after_constructing") == 1
