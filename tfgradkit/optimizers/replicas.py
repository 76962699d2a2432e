"""Running a stage on each replica, and summing across them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.creation import eagerly

T = TypeVar("T")

# With these, each replica holds every weight, and all step together.
_SYNCHRONOUS = (
    "_DefaultDistributionStrategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "CollectiveAllReduceStrategy",
)


@dataclasses.dataclass(eq=False)
class _Opaque:
    """Keeps `merge_call` from matching up the replicas' structures, which may differ."""

    value: Any


class Replicas:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        if not any(kind.__name__ in _SYNCHRONOUS for kind in type(strategy).__mro__):
            raise ValueError(
                f"tfgradkit cannot give the single-device update under {type(strategy).__name__}. "
                "Use MirroredStrategy, MultiWorkerMirroredStrategy or OneDeviceStrategy."
            )
        self._strategy = strategy
        self._distributed = type(strategy).__name__ != _SYNCHRONOUS[0]
        self.count: int = strategy.num_replicas_in_sync
        self._devices = list(strategy.extended.worker_devices) if self._distributed else [None]

    def create(self, function: Callable[[], T], device: str | None = None) -> T:
        """Calls `function` eagerly in the strategy's scope or, without one, on `device`."""

        def in_scope() -> T:
            with self._strategy.scope() if self._distributed else contextlib.nullcontext():
                return function()

        return eagerly(in_scope, None if self._distributed else device)

    def check_in_replica(self) -> None:
        current = tf.distribute.get_strategy()
        if tf.distribute.has_strategy() and current is not self._strategy:
            raise ValueError(
                f"This optimizer was made outside the {type(current).__name__} that is running "
                "it. Make it, like the model, inside `with strategy.scope():`."
            )
        if self.count > 1 and (current is not self._strategy or not _in_replica()):
            raise ValueError(
                f"This optimizer was made for {self.count} replicas, and was given a gradient "
                "outside them. Call it from a function passed to `strategy.run`."
            )

    def merge(self, function: Callable[[list[Any]], Any], value: Any = None) -> None:
        """Calls `function` once for all replicas, with the list of their `value`s."""
        if self.count == 1:
            function([value])
        elif not tf.distribute.has_strategy():
            with self._strategy.scope():
                function([value])
        elif not _in_replica():
            function([value])
        else:

            def merged(strategy: tf.distribute.Strategy, values: Any) -> None:
                function([each.value for each in strategy.experimental_local_results(values)])

            tf.distribute.get_replica_context().merge_call(merged, args=(_Opaque(value),))

    def each(self, function: Callable[[int], T]) -> list[T]:
        """`function(replica)` for each replica of this process, on its device."""
        results = []
        for replica, device in enumerate(self._devices):
            placed = tf.device(device) if device else contextlib.nullcontext()
            with placed, _keras.no_strategy():
                results.append(function(replica))
        return results

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """From each replica's list of tensors, each replica's copy of the list of their sums."""
        columns = [self._distribute(column) for column in zip(*tensors)]
        sums: dict[int, Any] = {}
        # A batch may be packed into one buffer, so it must be of one dtype.
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors[0]):
            batch = [i for i, tensor in enumerate(tensors[0]) if tensor.dtype == dtype]
            pairs = [(columns[i], columns[i]) for i in batch]
            sums.update(zip(batch, self._strategy.extended.batch_reduce_to("SUM", pairs)))
        local = [self._strategy.experimental_local_results(sums[i]) for i in sorted(sums)]
        return [list(row) for row in zip(*local)]

    def concat(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """A tensor from each replica, of every process, joined along axis 0."""
        if self.count == len(tensors):
            return tf.concat(list(tensors), 0)
        return self._strategy.gather(self._distribute(tensors), 0)

    def _distribute(self, tensors: Sequence[tf.Tensor]) -> Any:
        placed = self.each(lambda replica: tf.identity(tensors[replica]))
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: placed[context.replica_id_in_sync_group % len(placed)]
        )


def _in_replica() -> bool:
    return not tf.distribute.in_cross_replica_context()
