"""`GradientStats`: the gradient's norm, variance and signal-to-noise ratio."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array, Grad, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.core import checks
from tfgradkit.core.archive import Archive
from tfgradkit.core.selectors import Match, Selection
from tfgradkit.core.weights import Weight, labels
from tfgradkit.engine.guard import Decision
from tfgradkit.engine.moments import Estimates, Estimator
from tfgradkit.engine.plan import Plan
from tfgradkit.stats import taps
from tfgradkit.stats.moments import Moments


def checked_decay(decay: float | None) -> float | None:
    return None if decay is None else checks.number("decay", decay, at_least=0, below=1)


class _Source:
    """The observer for one source of gradients."""

    wants_pieces = False

    def __init__(self, moments_for: Callable[[Plan], Moments]) -> None:
        self._moments_for = moments_for
        self._active: keras.Variable | None = None
        self.undo: Callable[[], None] = lambda: None

    def bind(self, plan: Plan) -> None:
        self._moments = self._moments_for(plan)
        if self._active is None:
            self._active = backend.new_variable("attached", "bool", value=True)

    def observe(self, decision: Decision) -> None:
        self._moments.update(decision.gradient, decision.applied & backend.read(self._active))

    def stop(self) -> None:
        self.undo()
        if self._active is not None:  # Steps that were traced with it go on running.
            self._active.assign(False)


class GradientStats(backend.Checkpointed):
    """Moving statistics of a gradient, in `tf.Variable`s. It can go in a `tf.train.Checkpoint`.

    Feed it with `update`, or `attach` it to an optimizer. Gradients that are not finite are left
    out.

    Args:
        decay: The moving averages' decay; `None` gives plain means.
        debias: Whether to correct for the averages' start at zero and their finite length.
            Without it they are Tucker et al. 2019's, which read low for the first 1 / (1 − decay)
            steps or so.
        elementwise: Whether to keep each element's variance too, for `moments`.

    Example:
        >>> stats = gk.GradientStats(decay=None)
        >>> for g in (1.0, 3.0):
        ...     stats.update([tf.constant([g])])
        >>> {name: float(value) for name, value in stats.result().items()}
        {'grad_norm': 3.0, 'grad_variance': 2.0, 'grad_snr': 1.5}
    """

    def __init__(
        self, decay: float | None = 0.99, debias: bool = True, elementwise: bool = False
    ) -> None:
        super().__init__(self._to_archive, self._load_archive)
        self.decay = checked_decay(decay)
        self.debias = checks.flag("debias", debias)
        self.elementwise = checks.flag("elementwise", elementwise)
        self._groups: list[Moments] = []  # One for each set of weights.
        self._restored: list[Moments] = []  # Those of them that no source has claimed yet.
        self._sources: dict[keras.Optimizer, _Source] = {}
        self._feeder: taps.Feeder | None = None
        self._unshaped: list[int] = []

    @backend.unconverted
    def update(self, grads: Sequence[Grad], variables: Sequence[Variable] | None = None) -> None:
        """Adds one gradient: a list of tensors, `tf.IndexedSlices` and `None`s.

        Without `variables`, weights are named by position, and the first call fixes their shapes.
        """
        if backend.replica_count() > 1:
            raise ValueError(
                "`update` was called under several replicas, where it would see one replica's "
                "share of the gradient. `attach` the statistics to a `gk` optimizer instead."
            )
        grads, variables = list(grads), None if variables is None else list(variables)
        if self._feeder is None:
            weights = (
                gradients.describe_gradients(grads)
                if variables is None
                else gradients.describe(variables)
            )
            self._feeder = taps.Feeder(weights, _Source(self._moments_for))
            self._unshaped = [i for i, g in enumerate(grads) if g is None and variables is None]
        if late := [i for i in self._unshaped if i < len(grads) and grads[i] is not None]:
            raise ValueError(
                f"The gradients at {late} were `None` in the first call, which left their shapes "
                "unknown. Pass `variables` from the first call on."
            )
        named = any(weight.variable is not None for weight in self._feeder.plan.weights)
        self._feeder(grads, variables if named else None)

    @backend.unconverted
    def attach(self, optimizer: keras.Optimizer) -> GradientStats:
        """Watches each update's whole, unclipped gradient. Call it before tracing the step."""
        for inner in taps.innermost(optimizer):
            if inner not in self._sources:
                source = _Source(self._moments_for)
                source.undo = taps.tap(inner, source)
                self._sources[inner] = source
        if backend.threads_state and type(optimizer) is keras.optimizers.LossScaleOptimizer:
            backend.on_stock_scaler(optimizer, lambda *_: None)  # It is idle without a tap.
        return self

    def detach(self) -> None:
        """Stops watching every optimizer. The statistics so far stay."""
        while self._sources:
            self._sources.popitem()[1].stop()

    def reset(self) -> None:
        """Starts afresh."""
        for group in self._groups:
            group.reset()

    @property
    def variables(self) -> list[Variable]:
        """The state."""
        return [variable for group in self._groups for variable in group.variables]

    @backend.unconverted
    def result(
        self, include: Match | None = None, exclude: Match | None = None
    ) -> dict[str, Array]:
        """`grad_norm`, `grad_variance` and `grad_snr` of the selected weights, as tensors."""
        weights, estimates = self._estimates()
        selected = Selection(include, exclude).mask(weights) if weights else np.zeros(0, bool)
        total = Estimates(*(ops.sum(ops.where(selected, x, 0)) for x in estimates))
        return {name: ops.cast(value, "float32") for name, value in total.statistics().items()}

    @backend.unconverted
    def per_variable(self) -> dict[str, dict[str, Array]]:
        """`result` for each variable, by path."""
        weights, estimates = self._estimates()
        columns = {
            k: ops.unstack(ops.cast(v, "float32")) for k, v in estimates.statistics().items()
        }
        names = labels(weight.path for weight in weights)
        return {
            name: {k: column[i] for k, column in columns.items()} for i, name in enumerate(names)
        }

    @backend.unconverted
    def moments(self) -> dict[str, tuple[Array, Array]]:
        """Each element's mean and variance, by path. It needs `elementwise=True`."""
        if not self.elementwise:
            raise ValueError("`moments` needs `GradientStats(elementwise=True)`.")
        found = [
            (group.plan.weights[position].path, pair)
            for group in self._groups
            for position, pair in sorted(group.elementwise().items())
        ]
        return dict(zip(labels(path for path, _ in found), (pair for _, pair in found)))

    def _estimates(self) -> tuple[list[Weight], Estimates]:
        """Of all groups, in the order of their weights."""
        weights: list[Weight] = []
        columns = []
        for group in self._groups:
            weights += [group.plan.weights[i] for i in sorted(group.plan.order)]
            columns.append(ops.take(ops.stack(group.estimates()), np.argsort(group.plan.order), 1))
        joined = ops.concatenate(columns, 1) if columns else ops.zeros([len(Estimates._fields), 0])
        return weights, Estimates(*ops.unstack(joined))

    def _new_moments(self, plan: Plan) -> Moments:
        return Moments(plan, Estimator(self.decay, self.debias), self.elementwise)

    def _moments_for(self, plan: Plan) -> Moments:
        """The group for `plan`; it takes over one that was restored or has the same weights."""
        for group in self._groups:
            if group.plan is plan:
                return group
        new, keys = self._new_moments(plan), [weight.key for weight in plan.weights]
        same = [x for x in self._groups if [weight.key for weight in x.plan.weights] == keys]
        if old := next(iter(same or self._restored), None):
            _check_shapes([weight.shape for weight in old.plan.weights], plan)
            new.from_arrays(old.to_arrays(), old.plan.order)
            self._restored = [group for group in self._restored if group is not old]
            self._groups[self._groups.index(old)] = new
            self._feeder = None if self._feeder and self._feeder.plan is old.plan else self._feeder
        else:
            self._groups.append(new)
        return new

    def _to_archive(self) -> Archive:
        header = {
            "decay": self.decay,
            "elementwise": self.elementwise,
            "groups": [
                [{**w.record(), "dtype": w.dtype} for w in x.plan.weights] for x in self._groups
            ],
            "orders": [group.plan.order for group in self._groups],
        }
        arrays = {
            f"{index}.{name}": array
            for index, group in enumerate(self._groups)
            for name, array in group.to_arrays().items()
        }
        return Archive(header, arrays)

    def _load_archive(self, archive: Archive) -> None:
        header = archive.header
        same_kind = (header["decay"] is None) == (self.decay is None)
        if not same_kind or self.elementwise > header["elementwise"]:
            raise ValueError(
                f"The statistics were saved with decay={header['decay']} and elementwise="
                f"{header['elementwise']}. Restore them into a `GradientStats` with those settings."
            )
        for group, records in zip(self._groups, header["groups"]):
            _check_shapes([tuple(record["shape"]) for record in records], group.plan)
        self.reset()
        for index, records in enumerate(header["groups"]):
            if index == len(self._groups):
                plan = backend.new_plan([_saved_weight(record) for record in records])
                self._groups.append(backend.eagerly(functools.partial(self._new_moments, plan)))
                self._restored.append(self._groups[-1])
            prefix = f"{index}."
            own = {
                k.removeprefix(prefix): x for k, x in archive.arrays.items() if k.startswith(prefix)
            }
            # Format version 1 kept the sums by position.
            order = header["orders"][index] if "orders" in header else range(len(records))
            self._groups[index].from_arrays(own, list(order))


def _saved_weight(record: dict[str, Any]) -> Weight:
    return Weight(None, record["path"], record["path"], tuple(record["shape"]), record["dtype"])


def _check_shapes(saved: Sequence[tuple[int | None, ...]], plan: Plan) -> None:
    if saved != [weight.shape for weight in plan.weights]:
        raise ValueError(
            f"The saved statistics are of {len(saved)} weights whose shapes are not those of these "
            f"{len(plan.weights)}. Restore the checkpoint without them, or use the same model."
        )
