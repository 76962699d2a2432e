"""Between Keras's stateless trainer and steps that assign to variables.

`fit` empties the variables, and hands their values from step to step. The library's train
functions put them back at each step, which copies nothing, so that the host can read them.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList

from tfgradkit import _keras
from tfgradkit._keras import Hook, Logs
from tfgradkit._types import Array, Nest
from tfgradkit.backends.jax.scopes import Scope, Threaded, current, put

END_OF_DATA = (StopIteration,)

State = Sequence[Sequence[Array]]


def _groups(model: keras.Model) -> list[list[keras.Variable]]:
    """In the order of a train step's state."""
    own = [model.trainable_variables, model.non_trainable_variables]
    return [*own, model.optimizer.variables, model.metrics_variables]


def _pairs(groups: list[list[keras.Variable]], state: State) -> Iterator[tuple]:
    return zip(itertools.chain(*groups), itertools.chain(*state), strict=True)


def as_stateful(model: keras.Model, step: Callable[..., Nest]) -> Callable[[Nest], Logs]:
    """A `train_step` of Keras's form, as a function of the data alone."""

    def stateful(data: Nest) -> Logs:
        groups = _groups(model)
        logs, state = step(tuple(list(map(current, group)) for group in groups), data)
        for pair in _pairs(groups, state):
            put(*pair)
        return logs

    return stateful


def call_step(
    model: keras.Model, step: Callable[[Nest], Logs], state: State, data: Nest
) -> tuple[Logs, State]:
    """The reverse of `as_stateful`."""
    groups = _groups(model)
    with Scope(_pairs(groups, state)) as scope:
        logs = step(data)
    for variable in itertools.chain(*groups):
        scope.written.pop(id(variable), None)
    scope.commit()
    return logs, tuple(map(scope.values, groups))


def train_function(
    model: keras.Model,
    step: Callable[[Nest], Nest],
    make: Callable[..., object],
    extras: Sequence[keras.Variable],
    single_steps: bool,
) -> Callable[[Iterator[Nest]], Nest]:
    """What `make` gives for `step`, with `extras` carried beside the model's state."""
    settings = {"steps_per_execution": 1} if single_steps else {}

    def compiler(pure: Callable[..., Nest]) -> Callable[..., Nest]:
        return _keras.made_aside(
            model, pure, make, _get_state_sharding_spec=lambda: None, **settings
        )

    threaded = Threaded(step, itertools.chain(*_groups(model), extras), compiler, True)

    def run(iterator: Iterator[Nest]) -> Nest:
        batch = next(iterator)
        return threaded.call(lambda: [iter([batch])])

    return run


def is_threaded(model: keras.Model) -> bool:
    """Whether the train function that is being made is `train_function`'s own."""
    return isinstance(getattr(model.train_step, "__self__", None), Threaded)


class _Handover:
    """The state that `fit` was last given. It passes another after a callback has had the model."""

    state: State | None = None
    groups: list[list[keras.Variable]]


def call_train_function(
    model: keras.Model, run: Callable[[Iterator[Nest]], Logs], state: State, batches: Iterator[Nest]
) -> tuple[Logs, State]:
    last = vars(model).setdefault("_tfgradkit_handover", _Handover())
    if state is not last.state:
        last.groups = _groups(model)
        for variable, value in _pairs(last.groups, state):
            variable._value = value
    try:
        logs = run(batches)
    except BaseException:
        model._jax_state_synced = True  # Or `fit` would put back buffers that the step has taken.
        raise
    last.state = tuple([variable._value for variable in group] for group in last.groups)
    return logs, last.state


def strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def batches_in(model: keras.Model, item: Nest) -> list[Nest]:
    """With `steps_per_execution`, `fit`'s iterator gives several at once."""
    if isinstance(item, PartialBatchList):
        return list(item)
    if (count := model.steps_per_execution) == 1:
        return [item]
    return [jax.tree.map(lambda x, i=i: x[i], item) for i in range(count)]


def shares(model: keras.Model, batch: Nest) -> list[Nest]:
    return [batch]


def joined(batch: Nest) -> Nest:
    """Of a batch that is split over processes, this one's rows."""

    def own(leaf: Array) -> Array:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        parts = {shard.index[0].start: shard.data for shard in leaf.addressable_shards}
        return jax.numpy.asarray(np.concatenate([parts[start] for start in sorted(parts)]))

    return jax.tree.map(own, batch)


def bytes_of(batch: Nest) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(batch))


def on_stock_scaler(scaler: keras.Optimizer, on_skip: Hook) -> Callable[[], None]:
    """Keras's scaler steps its rule in a conditional, which nothing that a tap writes can leave.

    So the rule's tap is shown the gradient beforehand, and finds out a skip by itself.
    """
    apply, inner = functools.partial(type(scaler).stateless_apply, scaler), scaler.inner_optimizer

    def tapped(own: list[Array], grads: list[Array], weights: list[Array]) -> Nest:
        if (tap := _keras.tap_of(inner)) is None:
            return apply(own, grads, weights)
        with Scope(zip(scaler.variables, own)) as scope:
            scale = current(scaler.dynamic_scale)
            tap([grad / scale for grad in grads], _keras.weights_of(inner))
        scope.commit()
        untapped = functools.partial(type(inner)._backend_apply_gradients, inner)
        with _keras.patched(inner, _backend_apply_gradients=untapped):
            return apply(own, grads, weights)

    return _keras.patch(scaler, stateless_apply=tapped)
