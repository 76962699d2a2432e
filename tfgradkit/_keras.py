"""Every use or override of a private name of Keras or TensorFlow.

`tests/test_keras_names.py` checks that each still exists, so a change upstream fails there first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from tensorflow.python.ops import control_flow_util

_ABSENT = object()

# Patching


def patch(target: Any, **attributes: Any) -> Callable[[], None]:
    """Sets instance attributes without Keras tracking them, and returns what undoes that."""
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)

    def undo() -> None:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value

    return undo


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    undo = patch(target, **attributes)
    try:
        yield
    finally:
        undo()


# TensorFlow


def inside_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


@contextlib.contextmanager
def no_strategy() -> Iterator[None]:
    """Hides the distribution strategy, so that code for one replica runs as on one device."""
    graph = tf.compat.v1.get_default_graph()
    stack, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = stack


def with_callers_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, converted by AutoGraph if the code that is running now is."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


# Variables


def backing(variable: Any) -> tf.Variable:
    """The `tf.Variable` behind a Keras variable, never cast by a dtype policy."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def backed_by(variable: keras.Variable, value: tf.Variable) -> Any:
    """A context in which reads and writes of `variable` go to `value`."""
    return patched(variable, _value=value)


def variable_key(variable: Any) -> Any:
    """What identifies a weight, through Keras's wrapper and on any replica."""
    return keras.optimizers.Optimizer._var_key(None, variable)


def set_variable_key(variable: tf.Variable, key: Any) -> None:
    variable._unique_id = key


class VariableFacade(keras.Variable):
    """A Keras variable around an existing `tf.Variable`."""

    def __init__(self, value: tf.Variable, path: str) -> None:
        super().__init__(
            lambda *_: value,
            shape=tuple(value.shape),
            dtype=value.dtype.name,
            trainable=False,
            name=path.rpartition("/")[2],
        )
        self._path = path

    def _initialize_with_initializer(self, initializer: Callable[[], tf.Variable]) -> None:
        self._value = initializer()


# Optimizers

# The methods through which a class can change an update rule.
RULE_HOOKS = (
    "build",
    "update_step",
    "assign",
    "assign_add",
    "assign_sub",
    "_backend_update_step",
    "_apply_weight_decay",
)


def step_counter(optimizer: Any) -> keras.Variable:
    return optimizer._iterations


def rate_source(optimizer: Any) -> Any:
    """The variable, schedule or callable that gives the learning rate."""
    return optimizer._learning_rate


def set_rate_source(optimizer: Any, source: Any) -> None:
    keras.optimizers.Optimizer.learning_rate.fset(optimizer, source)


def strategy_of(optimizer: Any) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def tracked_variables(optimizer: Any) -> list[keras.Variable]:
    return list(optimizer._variables)


def track(optimizer: Any, variable: keras.Variable) -> None:
    optimizer._track_variable(variable)


def weights_of(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def publish_weights(optimizer: Any, weights: Sequence[Any], averages: Sequence[Any] | None) -> None:
    """Puts the weights and their averages where `SwapEMAWeights` looks for them."""
    patch(optimizer, _trainable_variables=list(weights))
    if averages is not None:
        patch(optimizer, _model_variables_moving_average=list(averages))


@contextlib.contextmanager
def _on_one_device(optimizer: Any) -> Iterator[None]:
    with (
        no_strategy(),
        patched(
            optimizer,
            _distribution_strategy=tf.distribute.get_strategy(),
            _all_reduce_sum_gradients=lambda pairs: pairs,
        ),
    ):
        yield


def run_weight_decay(optimizer: Any, variable: keras.Variable) -> None:
    with _on_one_device(optimizer):
        optimizer._apply_weight_decay([variable])


def run_update_rule(optimizer: Any, grads: list[Any], variables: list[Any], rate: Any) -> None:
    with _on_one_device(optimizer):
        optimizer._backend_update_step(grads, variables, rate)


def before_stock_update(optimizer: Any, hook: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Calls `hook(grads, variables)` on a stock optimizer's unscaled, unclipped gradients."""
    update = optimizer._backend_apply_gradients

    def hooked(grads: Any, variables: Any) -> None:
        hook(grads, variables)
        update(grads, variables)

    return patch(optimizer, _backend_apply_gradients=hooked)


def on_stock_scaler_skip(scaler: Any, hook: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Calls `hook(grads, variables)` in the branch where Keras's loss scaler drops a piece."""
    apply, drop = scaler._tf_apply, scaler._stateful_handle_non_finite_grads
    calls: list[tuple[Any, Any]] = []

    def remembering(grads: Any, trainable_variables: Any = None) -> None:
        calls.append((grads, trainable_variables or weights_of(scaler)))
        try:
            apply(grads, trainable_variables)
        finally:
            calls.clear()

    def hooked() -> None:
        hook(*calls[0])  # Keras decides by the first replica alone.
        drop()

    return patch(scaler, _tf_apply=remembering, _stateful_handle_non_finite_grads=hooked)


# Saving


class CheckpointedAsOne:
    """Shows `tf.train.Checkpoint` one child, in place of attributes that depend on the layout."""

    def _checkpoint_child(self) -> Any:
        raise NotImplementedError

    def _refuse_stock_checkpoint(self) -> None:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return {"tfgradkit": self._checkpoint_child()}
        return {str(i): backing(v) for i, v in enumerate(tracked_variables(self))}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        # Only a restore passes the cache; setting an attribute looks it up too.
        if name == "_iterations" and cached_dependencies is not None:
            self._refuse_stock_checkpoint()
        return self._checkpoint_child() if name == "tfgradkit" else None


def store_path(store: Any) -> str | None:
    """Where in a Keras weights file `store` points; `None` for a plain mapping."""
    return getattr(store, "_h5_entry_path", None)


# Models


def forward(model: keras.Model, x: Any) -> Any:
    return model(x, training=True) if model._call_has_training_arg else model(x)


def total_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor:
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=True)


def build_for(model: keras.Model, data: Any) -> None:
    """Builds the model, its losses, its metrics and its optimizer for batches like `data`."""
    model._symbolic_build(data_batch=data)


@contextlib.contextmanager
def losses_wrapped(model: keras.Model, wrapper: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Has `wrapper(loss, loss_weight, y_true, y_pred, sample_weight)` compute each loss."""
    compiled = model._compile_loss
    if compiled is None:
        yield
        return
    flat = [
        entry._replace(loss=functools.partial(wrapper, entry.loss, entry.loss_weights))
        for entry in compiled._flat_losses
    ]
    with patched(compiled, _flat_losses=flat):
        yield


def output_loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metrics that report each output's loss; none for a model with one."""
    return list(model._compile_loss.metrics) if model._compile_loss else []


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def mask_of(tensor: Any) -> tf.Tensor | None:
    return get_keras_mask(tensor)


def replace_compiled_optimizer(model: keras.Model, optimizer: Any) -> None:
    model.optimizer = optimizer
    model._compile_config.config["optimizer"] = optimizer


def wrap_epoch_logs(
    model: keras.Model, wrapper: Callable[[Callable[[Any], Any], Any], Any]
) -> Callable[[], None]:
    """Has `wrapper(original, logs)` turn the last batch's logs into the epoch's."""
    if "_get_metrics_result_or_logs" in vars(model):  # A second callback needs no second wrapper.
        return lambda: None
    original = model._get_metrics_result_or_logs
    return patch(model, _get_metrics_result_or_logs=lambda logs: wrapper(original, logs))
