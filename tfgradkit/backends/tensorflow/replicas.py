"""Running a stage on each replica, and combining the replicas' gradients."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.values_util import get_current_replica_id_as_int

from tfgradkit import _keras
from tfgradkit._types import Variable
from tfgradkit.backends.tensorflow import arithmetic
from tfgradkit.backends.tensorflow.gradients import Rows, summed
from tfgradkit.backends.tensorflow.graphs import eagerly
from tfgradkit.engine import window
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.plan import Group

# With these, each replica holds every weight, and all step together.
_SYNCHRONOUS = (
    "_DefaultDistributionStrategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "CollectiveAllReduceStrategy",
)


@dataclasses.dataclass(eq=False)
class _Opaque[T]:
    """Keeps `merge_call` from matching up the replicas' structures, which may differ."""

    value: T


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def replicas_of(optimizer: keras.Optimizer) -> int:
    return _keras.strategy_of(optimizer).num_replicas_in_sync


def is_first_replica() -> bool:
    return not get_current_replica_id_as_int()


def sum_over_replicas(values: tf.Tensor) -> tf.Tensor:
    if replica_count() == 1:
        return values
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def aggregates(variable: Variable) -> bool:
    """Whether an assignment to it makes the replicas meet."""
    return (
        isinstance(variable, keras.Variable)
        and isinstance(_keras.backing(variable), tf.distribute.DistributedValues)
        and variable.aggregation != "none"
        and variable.synchronization != "on_read"
    )


class Replicas:
    """An optimizer's replicas. Lists have an entry for each of those in this process."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        strategy: tf.distribute.Strategy = _keras.strategy_of(optimizer)
        if not any(kind.__name__ in _SYNCHRONOUS for kind in type(strategy).__mro__):
            raise ValueError(
                f"tfgradkit cannot give the single-device update under {type(strategy).__name__}. "
                "Use MirroredStrategy, MultiWorkerMirroredStrategy or OneDeviceStrategy."
            )
        self._strategy, self._anchor = strategy, _keras.backing(_keras.step_counter(optimizer))
        self._distributed = type(strategy).__name__ != _SYNCHRONOUS[0]
        self.count: int = strategy.num_replicas_in_sync
        self.here = range(len(strategy.extended.worker_devices) if self._distributed else 1)

    def create[T](self, function: Callable[[], T], device: str | None = None) -> T:
        """Calls `function` eagerly in the strategy's scope or, without one, on `device`."""

        def in_scope() -> T:
            with self._strategy.scope() if self._distributed else contextlib.nullcontext():
                return function()

        if tf.executing_eagerly() and not self._distributed and not tf.distribute.has_strategy():
            with arithmetic.on(device):  # Each new thread would leave some memory behind.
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

    def merge[T](
        self, function: Callable[[list[T]], object], value: T, device: str | None = None
    ) -> None:
        """Calls `function` once for all replicas, with the list of their `value`s."""

        def merged(strategy: tf.distribute.Strategy, values: _Opaque[T]) -> None:
            function([each.value for each in strategy.experimental_local_results(values)])

        if not self._distributed:
            with arithmetic.on(device):
                function([value])
        elif tf.distribute.has_strategy() and _in_replica():
            tf.distribute.get_replica_context().merge_call(merged, args=(_Opaque(value),))
        else:
            with self._strategy.scope():
                function([value] * len(self.here))

    def each[U](self, function: Callable[..., U], *columns: Sequence[object]) -> list[U]:
        """`function` for each replica, on its device. In it, a variable is that replica's copy."""
        results: list[U] = []

        def step(_: object = None) -> None:
            results.append(function(*(column[len(results)] for column in columns)))

        self._strategy.extended.update(self._anchor, step) if self._distributed else step()
        return results

    def first[T](self, function: Callable[[T], object], column: Sequence[T]) -> None:
        """As `each`, for the first replica alone."""
        self.each(lambda value: value is column[0] and function(value), column)

    def run(self, function: Callable[..., object], *columns: Sequence[object]) -> None:
        """As `each`, but in the context that Keras's hooks expect, from which they can merge."""
        replicas = iter(self.here)

        def step() -> None:
            replica = next(replicas)
            function(*(column[replica] for column in columns))

        self._strategy.extended.call_for_each_replica(step) if self._distributed else step()

    def concat(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """A tensor from each replica, of every process, joined along axis 0."""
        if self.count == len(tensors):
            return tf.concat(list(tensors), 0)
        return self._strategy.gather(self._distribute(tensors), 0)

    def mean(self, pieces: list[Gradient]) -> list[Gradient]:
        """Each replica's copy of the mean of `pieces`, by their counts."""
        if self.count == 1:
            return pieces
        plan, count = pieces[0].plan, pieces[0].count
        if isinstance(count, float):
            totals = [count * self.count] * len(pieces)
        else:  # The total comes first, so that what is sent is a share, and fits in 16 bits.
            totals = [x["count"] for x in self._sum([{"count": x.count} for x in pieces])]
        shares = self.each(lambda *x: {p.group: p for p in window.share(*x).parts}, pieces, totals)
        touched = self.each(window.touched_rows, pieces)

        # Replicas may differ in which gradients they have, and in which of those are sparse.
        found = {g: [own[g] for own in shares if g in own] for g in plan.groups}
        sparse = [g for g, parts in found.items() if parts and all(part.rows for part in parts)]
        dense = [g for g, parts in found.items() if parts and g not in sparse]
        masked = [
            position
            for position in sorted({i for own in touched for i in own})
            if all(own.get(position) is not True for own in touched)
            and (position,) not in [group.positions for group in sparse]
        ]

        def message(piece: Gradient, parts: dict[Group, Part], rows: dict) -> dict:
            sent: dict[Hashable, tf.Tensor] = {g: _sendable(g, parts.get(g)) for g in dense}
            for i in masked:
                mask = rows.get(i, tf.zeros(plan.weights[i].shape[:1], tf.bool))
                sent[i] = tf.cast(mask & (piece.count != 0), tf.float32)
            if piece.earlier is not None:
                sent["earlier"] = tf.cast(piece.earlier, tf.float32)
            return sent if piece.pieces is None else {**sent, "pieces": piece.pieces}

        sums = self._sum(self.each(message, pieces, shares, touched))
        joined = {group: self._join(found[group][0], pieces, shares) for group in sparse}

        def received(total: float | tf.Tensor, own: dict) -> Gradient:
            parts = {g: Part(g, tf.cast(own[g], g.dtype)) for g in dense}
            parts |= {g: summed(g, *pair) for g, pair in joined.items()}
            return Gradient(
                plan,
                list(parts.values()),
                np.any([piece.given for piece in pieces], 0),
                own["earlier"] > 0 if "earlier" in own else None,
                total,
                1 / window.held_scales(plan),
                {i: own[i] > 0 for i in masked},
                own.get("pieces"),
            )

        return self.each(received, totals, sums)

    def _join(
        self, like: Part, pieces: list[Gradient], shares: list[dict[Group, Part]]
    ) -> tuple[Rows, tf.Tensor]:
        """All replicas' rows of one table, except those of a piece whose count is 0."""
        assert isinstance(like.rows, Rows)

        def own(piece: Gradient, parts: dict[Group, Part]) -> tuple[tf.Tensor, tf.Tensor]:
            _, values, rows = parts.get(like.group, like)
            assert isinstance(rows, Rows)
            counts = (like.group in parts) & (piece.count != 0)
            end = None if counts is True else tf.where(counts, tf.shape(rows.ids)[0], 0)
            return rows.ids[:end], _sendable(like.group, Part(like.group, values[:end]))

        ids, values = map(self.concat, zip(*self.each(own, pieces, shares)))
        return like.rows._replace(ids=ids), tf.cast(values, like.group.dtype)

    def _sum[T](self, messages: Sequence[Mapping[T, tf.Tensor]]) -> list[dict[T, tf.Tensor]]:
        sums: dict[T, Sequence[tf.Tensor]] = {}
        # A batch may be packed into one buffer, so it must be of one dtype.
        for dtype in dict.fromkeys(tensor.dtype for tensor in messages[0].values()):
            keys = [key for key, tensor in messages[0].items() if tensor.dtype == dtype]
            columns = [self._distribute([own[key] for own in messages]) for key in keys]
            reduced = self._strategy.extended.batch_reduce_to("SUM", [(x, x) for x in columns])
            sums.update(zip(keys, map(self._strategy.experimental_local_results, reduced)))
        return [{key: column[replica] for key, column in sums.items()} for replica in self.here]

    def _distribute(self, tensors: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        placed = self.each(tf.identity, tensors)
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: placed[context.replica_id_in_sync_group % len(placed)]
        )


def _sendable(group: Group, part: Part | None) -> tf.Tensor:
    # GPUs cannot all-reduce bfloat16.
    dtype = "float32" if group.held_dtype == "bfloat16" else group.held_dtype
    return tf.zeros(group.shape, dtype) if part is None else tf.cast(part.dense(), dtype)


def _in_replica() -> bool:
    return not tf.distribute.in_cross_replica_context()
