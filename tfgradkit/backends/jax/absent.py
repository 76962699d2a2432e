"""What JAX needs nothing for. It has one replica, as the compiler splits a step over devices."""

import contextlib
from collections.abc import Callable, Sequence

import keras
import numpy as np

from tfgradkit._types import Array
from tfgradkit.backends.jax.scopes import StepError, eagerly


def _itself[T](value: T) -> T:
    return value


def _nothing(*_: object) -> None:
    return None


def _never(_: object) -> bool:
    return False


def _no_context(*_: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


sum_over_replicas = unconverted = with_callers_autograph = _itself
find_kernel = listing = shift_graph_seed = trace_again = _nothing
aggregates = is_sparse = _never
on_new_variables = steady_names = _no_context


def replica_count() -> int:
    return 1


def replicas_of(optimizer: keras.Optimizer) -> int:
    return 1


def is_first_replica() -> bool:
    return True


def unscoped[T](function: Callable[[], T]) -> T:
    return function()


class Replicas:
    count = 1
    check_in_replica = _nothing
    create = staticmethod(eagerly)

    def __init__(self, optimizer: keras.Optimizer) -> None:
        pass

    def merge[T](
        self, function: Callable[[list[T]], object], value: T, device: object = None
    ) -> None:
        function([value])

    def each[T](self, function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
        return [function(*(column[0] for column in columns))]

    first = run = each

    def concat(self, tensors: Sequence[Array]) -> Array:
        return tensors[0]

    def mean[T](self, pieces: list[T]) -> list[T]:
        return pieces


class Host:
    """Only a step that is not compiled reports."""

    def report(
        self, review: Callable[..., str], inputs: Sequence[Array], fails: Array, *_: object
    ) -> None:
        message = review(*map(np.asarray, inputs))
        if fails:
            raise StepError(message)


class Checkpointed:
    __init__ = vouch = _nothing
