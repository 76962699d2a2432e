"""Keras's private names, apart from the hooks that the mixin overrides and a checkpoint's names.

`tests/test_keras_names.py` checks that each still exists, so a change upstream fails there first.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import keras
import numpy as np
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.masking import get_keras_mask
from keras.src.trainers.data_adapters import get_data_adapter

from tfgradkit._types import Array, Grad, Nest, Strategy, Variable

type Hook = Callable[[Sequence[Grad], Sequence[Variable]], None]
type Logs = dict[str, object]

_ABSENT = object()
_IS_TENSORFLOW = keras.config.backend() == "tensorflow"

# Patching


def patch(target: object, **attributes: object) -> Callable[[], None]:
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
def patched(target: object, **attributes: object) -> Iterator[None]:
    undo = patch(target, **attributes)
    try:
        yield
    finally:
        undo()


def wrap_make_train_function(wrapper: Callable[..., object]) -> None:
    """From now on, every model's calls `wrapper(original, model, force)`."""
    original = keras.Model.make_train_function

    @functools.wraps(original)
    def make_train_function(self: keras.Model, force: bool = False) -> object:
        return wrapper(original, self, force)

    keras.Model.make_train_function = make_train_function


def after_constructing(kind: type, hook: Callable[..., None]) -> None:
    """From now on, `hook` gets each new instance of exactly that class."""
    original = kind.__init__  # type: ignore[misc]

    @functools.wraps(original)
    def construct(self: object, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        if type(self) is kind:
            hook(self)

    kind.__init__ = construct  # type: ignore[misc]


# Variables


def backing(variable: Variable) -> Variable:
    """The variable that holds the value: TensorFlow's behind a Keras one, or a stand-in's."""
    if _IS_TENSORFLOW:
        return variable._value if isinstance(variable, keras.Variable) else variable
    return getattr(variable, "stands_for", variable)


def variable_key(variable: Variable) -> Hashable:
    """What identifies a weight, through Keras's wrapper and on any replica."""
    return keras.Optimizer._var_key(None, backing(variable))


# Optimizers


def optimizer_with(
    optimizer: keras.Optimizer, attributes: Mapping[str, object]
) -> contextlib.AbstractContextManager[None]:
    """Within it the rule sees `attributes`: stand-ins for its settings, slots or methods."""
    return patched(optimizer, **attributes)


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    return optimizer._iterations


def rate_source(optimizer: keras.Optimizer) -> object:
    return optimizer._learning_rate


def rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """`None` if the rate comes from a schedule or a function."""
    source = optimizer._learning_rate
    return source if isinstance(source, keras.Variable) else None


def config_with_rate(
    optimizer: keras.Optimizer, rate: float, schedules: Mapping[str, object]
) -> dict[str, object]:
    """No schedule is asked for a config, which it may lack. Those of settings go in as they are."""
    other = object.__new__(type(optimizer))
    vars(other).update(
        vars(optimizer), _learning_rate=keras.Variable(rate), **dict.fromkeys(schedules)
    )
    return {**other.get_config(), **schedules}


def strategy_of(optimizer: keras.Optimizer) -> Strategy:
    return optimizer._distribution_strategy


def tracked_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._variables)


def slots_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """What a stock optimizer holds beside its step count and its rate, in its order."""
    counters = id(optimizer._iterations), id(optimizer._learning_rate)
    return [variable for variable in optimizer._variables if id(variable) not in counters]


def weights_of(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def set_weights_of(optimizer: keras.Optimizer, weights: Sequence[Variable]) -> None:
    vars(optimizer)["_trainable_variables"] = list(weights)  # Untracked, as the model has them.


def averages_of(optimizer: keras.Optimizer) -> Sequence[keras.Variable | None]:
    return optimizer._model_variables_moving_average if optimizer.use_ema else []


def accumulators_of(optimizer: keras.Optimizer) -> Sequence[keras.Variable]:
    return optimizer._accumulated_gradients if optimizer.gradient_accumulation_steps else []


def decays(optimizer: keras.Optimizer, variable: Variable) -> bool:
    return optimizer._use_weight_decay(variable)


def has_own_decay(optimizer: keras.Optimizer) -> bool:
    return type(optimizer)._apply_weight_decay is not keras.Optimizer._apply_weight_decay


def has_own_collective_step(optimizer: keras.Optimizer) -> bool:
    return type(optimizer)._backend_update_step is not keras.Optimizer._backend_update_step


def run_clipping(optimizer: keras.Optimizer, grads: list[Array]) -> list[Array]:
    return optimizer._clip_gradients(grads)


def run_weight_decay(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    optimizer._apply_weight_decay(variables)


def run_update_rule(
    optimizer: keras.Optimizer, grads: Sequence[Grad], variables: Sequence[Variable], rate: Array
) -> None:
    optimizer._backend_update_step(grads, variables, rate)


def tap_stock_optimizer(
    optimizer: keras.Optimizer, after_build: Callable[[], None], before_update: Hook, **more: object
) -> Callable[[], None]:
    """Shows `before_update` the unscaled, unclipped gradients. Returns what undoes that."""
    build, update = optimizer.build, optimizer._backend_apply_gradients

    def built(variables: Sequence[Variable]) -> None:
        build(variables)
        after_build()

    def updated(grads: Sequence[Grad], variables: Sequence[Variable]) -> None:
        before_update(grads, variables)
        update(grads, variables)

    updated.before_update = before_update  # type: ignore[attr-defined]
    return patch(optimizer, build=built, _backend_apply_gradients=updated, **more)


def tap_of(optimizer: keras.Optimizer) -> Hook | None:
    """The `before_update` that is in effect."""
    return getattr(vars(optimizer).get("_backend_apply_gradients"), "before_update", None)


# Saving


def saved_name(store: object) -> str:
    """The name of the object that was saved where `store` points, if the file has it."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name", "")


def store_path(store: object) -> str | None:
    """Where in a Keras weights file `store` points; `None` for a plain mapping."""
    return getattr(store, "_h5_entry_path", None)


# Models


def is_constructed(layer: keras.Layer) -> bool:
    return "_layers" in vars(layer)


def has_training_mode(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def has_stock_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def without_train_function(
    model: keras.Model, **attributes: object
) -> contextlib.AbstractContextManager[None]:
    """Within it the model has `attributes`, and makes a train function that it does not keep."""
    return patched(model, train_function=None, **attributes)


def made_aside(
    model: keras.Model, step: Callable[..., Nest], make: Callable[..., object], **settings: object
) -> Callable[..., Logs]:
    """The train function that `make` gives for `step`. The model keeps its own of both."""
    with without_train_function(model, train_step=step, **settings):
        make(model, True)
        return model.train_function


def forward(model: keras.Model, x: Nest, training: bool = True) -> Nest:
    return model(x, training=training) if has_training_mode(model) else model(x)


def added_losses(model: keras.Model) -> list[Array]:
    """What the latest call gave to `add_loss`, activity regularizers included."""
    return [loss for layer in all_layers(model) for loss in layer._get_own_losses()]


@contextlib.contextmanager
def frozen(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Has `layers` behave as frozen ones. Their weights stay as trainable as they are."""
    before = [layer._trainable for layer in layers]
    try:
        for layer in layers:
            layer._trainable = False
        yield
    finally:
        for layer, trainable in zip(layers, before):
            layer._trainable = trainable


def total_loss(
    model: keras.Model, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest, training: bool = True
) -> Array:
    return model._compute_loss(x, y, y_pred, sample_weight, training)


def build_for(model: keras.Model, data: Nest) -> None:
    """Builds the model, its losses, its metrics and its optimizer for batches like `data`."""
    model._symbolic_build(data_batch=data)


def trained_aside(
    model: keras.Model, optimizer: keras.Optimizer | None
) -> contextlib.AbstractContextManager[None]:
    """Within it `fit` applies `optimizer`, a step a call, and leaves none of its own traces."""
    unset = dict.fromkeys(["history", "_compile_config", "_initial_epoch"])
    return without_train_function(
        model, optimizer=optimizer, steps_per_execution=1, stop_training=False, **unset
    )


def batches_of(x: Nest, y: Nest, sample_weight: Nest, rows: int) -> Iterator[Nest]:
    """One pass over what `fit` takes, in order. Arrays are read `rows` at a time."""
    adapter = get_data_adapter(x, y, sample_weight, rows)
    is_plain = all(isinstance(leaf, np.ndarray) for leaf in keras.tree.flatten(x))
    return iter(
        adapter.get_tf_dataset()
        if _IS_TENSORFLOW and not is_plain
        else adapter.get_numpy_iterator()
    )


def is_seed(variable: Variable) -> bool:
    return variable.name == "seed_generator_state"


def global_seeds() -> list[keras.Variable]:
    """The state behind `keras.random` calls without a seed, if this thread has made one."""
    generator = get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


@contextlib.contextmanager
def losses_wrapped(model: keras.Model, wrapper: Callable[..., Array]) -> Iterator[None]:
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


def symbolic_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """Those of a functional or a sequential model."""
    return getattr(getattr(model, "_functional", None) or model, "_inputs", [])


def forget_order(bar: keras.utils.Progbar | None) -> None:
    """A progress bar shows its values in the order in which it first saw them."""
    if bar is not None:
        bar._values_order.clear()


def mask_of(tensor: Array) -> Array | None:
    return get_keras_mask(tensor)


def save_with_compiled_optimizer(model: keras.Model) -> None:
    """Keras's config leaves out the loss scaler that `compile` adds, and may not add it again."""
    if config := getattr(model, "_compile_config", None):
        config.config["optimizer"] = model.optimizer


def epoch_logger(model: keras.Model) -> Callable[[Logs], Logs]:
    """What `fit` calls, after an epoch's steps, for the logs that its callbacks get."""
    return model._get_metrics_result_or_logs


def set_epoch_logger(model: keras.Model, logger: Callable[[Logs], Logs]) -> None:
    patch(model, _get_metrics_result_or_logs=logger)
