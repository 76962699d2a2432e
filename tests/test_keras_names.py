"""The private names that `_keras.py` relies on, and that no other file does."""

import ast
import inspect

import keras
import pytest
import tensorflow as tf
from keras.src.saving.saving_lib import H5IOStore

from tests.support import ROOT, fit, mlp
from tfgradkit import _keras

OPTIMIZER = [
    "_iterations", "_learning_rate", "_distribution_strategy", "_variables", "_trainable_variables",
    "_model_variables_moving_average", "_track_variable", "_var_key", "_all_reduce_sum_gradients",
    "_apply_weight_decay", "_backend_update_step", "_backend_apply_gradients",
    "_trackable_children", "_lookup_dependency",
]  # fmt: skip
MODEL = [
    "_call_has_training_arg", "_compute_loss", "_symbolic_build", "_compile_loss", "_loss_tracker",
    "_compile_config", "_get_metrics_result_or_logs", "_flatten_layers",
]  # fmt: skip
NAMES = {
    "optimizer": OPTIMIZER,
    "model": MODEL,
    "scaler": ["_tf_apply", "_stateful_handle_non_finite_grads"],
    "compiled loss": ["_flat_losses"],
    "variable": ["_value", "_path", "_initialize_with_initializer"],
    "tf.Variable": ["_unique_id"],
    "graph": ["_distribution_strategy_stack"],
    "store": ["_h5_entry_path"],
}


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    model = mlp(keras.optimizers.SGD(use_ema=True))
    fit(model)
    store = H5IOStore(tmp_path_factory.mktemp("names") / "store.h5", mode="w")
    store.close()
    return {
        "optimizer": model.optimizer,
        "model": model,
        "scaler": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        "compiled loss": model._compile_loss,
        "variable": model.weights[0],
        "tf.Variable": model.weights[0].value,
        "graph": tf.Graph(),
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


def test_the_list_is_complete_and_no_other_file_uses_it():
    listed = {name for names in NAMES.values() for name in names}
    own = {"_replace", "_on_one_device", "_checkpoint_child", "_refuse_stock_checkpoint"}
    assert private_names(ROOT / "tfgradkit/_keras.py") - own == listed
    assert set(_keras.RULE_HOOKS) <= set(dir(keras.Optimizer))
    for path in (ROOT / "tfgradkit").rglob("*.py"):
        if path.name != "_keras.py":
            assert not private_names(path) & listed, path
            assert not any(
                x in path.read_text() for x in ("keras.src", "tensorflow.python", "__internal__")
            ), path
