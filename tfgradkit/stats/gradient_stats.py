"""`GradientStats`: the gradient's norm, variance and signal-to-noise ratio."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core import checks
from tfgradkit.core.archive import Archive, CheckpointedArchive
from tfgradkit.core.layout import Layout
from tfgradkit.core.observers import Update
from tfgradkit.core.selectors import Selection
from tfgradkit.core.weights import Weight, describe, describe_gradients, labels
from tfgradkit.stats import taps
from tfgradkit.stats.moments import Estimates, Moments


def checked_decay(decay: float | None) -> float | None:
    return None if decay is None else checks.number("decay", decay, at_least=0, below=1)


class _Feed:
    """The observer for one source of gradients."""

    wants_pieces = False

    def __init__(self, moments_for: Callable[[Layout], Moments]) -> None:
        self._moments_for = moments_for
        self._active: tf.Variable | None = None
        self.undo: Callable[[], None] = lambda: None

    def bind(self, layout: Layout) -> None:
        self._moments = self._moments_for(layout)
        if self._active is None:
            self._active = tf.Variable(True, trainable=False)

    def observe(self, update: Update) -> None:
        self._moments.update(update.gradient, update.applied & self._active)

    def stop(self) -> None:
        self.undo()
        if self._active is not None:  # Steps that were traced with it go on running.
            self._active.assign(False)


class GradientStats(CheckpointedArchive):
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
        self._feeds: dict[Any, _Feed] = {}
        self._probe: taps.Probe | None = None
        self._unshaped: list[int] = []

    @tf.autograph.experimental.do_not_convert
    def update(self, grads: Sequence[Any], variables: Sequence[Any] | None = None) -> None:
        """Adds one gradient: a list of tensors, `tf.IndexedSlices` and `None`s.

        Without `variables`, weights are named by position, and the first call fixes their shapes.
        """
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "`update` was called under several replicas, where it would see one replica's "
                "share of the gradient. `attach` the statistics to a `gk` optimizer instead."
            )
        grads, variables = list(grads), None if variables is None else list(variables)
        if self._probe is None:
            weights = describe_gradients(grads) if variables is None else describe(variables)
            if any(None in weight.shape for weight in weights):
                raise ValueError("A gradient's full shape is unknown. Pass `variables` too.")
            self._probe = taps.Probe(weights, _Feed(self._moments_for))
            self._unshaped = [i for i, g in enumerate(grads) if g is None and variables is None]
        if late := [i for i in self._unshaped if i < len(grads) and grads[i] is not None]:
            raise ValueError(
                f"The gradients at {late} were `None` in the first call, which left their shapes "
                "unknown. Pass `variables` from the first call on."
            )
        named = any(weight.variable is not None for weight in self._probe.layout.weights)
        self._probe(grads, variables if named else None)

    @tf.autograph.experimental.do_not_convert
    def attach(self, optimizer: Any) -> GradientStats:
        """Watches each update's whole, unclipped gradient. Call it before tracing the step."""
        for inner in taps.innermost(optimizer):
            if inner not in self._feeds:
                feed = _Feed(self._moments_for)
                feed.undo = taps.tap(inner, feed)
                self._feeds[inner] = feed
        return self

    def detach(self) -> None:
        """Stops watching every optimizer. The statistics so far stay."""
        while self._feeds:
            self._feeds.popitem()[1].stop()

    def reset(self) -> None:
        """Starts afresh."""
        for group in self._groups:
            group.reset()

    @property
    def variables(self) -> list[tf.Variable]:
        """The state."""
        return [variable for group in self._groups for variable in group.variables]

    @tf.autograph.experimental.do_not_convert
    def result(self, include: Any = None, exclude: Any = None) -> dict[str, tf.Tensor]:
        """`grad_norm`, `grad_variance` and `grad_snr` of the selected weights, as tensors."""
        weights, estimates = self._estimates()
        selected = Selection(include, exclude).mask(weights) if weights else np.zeros(0, bool)
        total = Estimates(*(tf.reduce_sum(tf.where(selected, x, 0)) for x in estimates))
        return {name: tf.cast(value, tf.float32) for name, value in total.statistics().items()}

    @tf.autograph.experimental.do_not_convert
    def per_variable(self) -> dict[str, dict[str, tf.Tensor]]:
        """`result` for each variable, by path."""
        weights, estimates = self._estimates()
        columns = {k: tf.unstack(tf.cast(v, tf.float32)) for k, v in estimates.statistics().items()}
        names = labels(weight.path for weight in weights)
        return {
            name: {k: column[i] for k, column in columns.items()} for i, name in enumerate(names)
        }

    @tf.autograph.experimental.do_not_convert
    def moments(self) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        """Each element's mean and variance, by path. It needs `elementwise=True`."""
        if not self.elementwise:
            raise ValueError("`moments` needs `GradientStats(elementwise=True)`.")
        found = [
            (group.layout.weights[position].path, pair)
            for group in self._groups
            for position, pair in sorted(group.elementwise().items())
        ]
        return dict(zip(labels(path for path, _ in found), (pair for _, pair in found)))

    def _estimates(self) -> tuple[list[Weight], Estimates]:
        """Of all groups, in the order of their weights."""
        weights, columns = [], [tf.zeros([len(Estimates._fields), 0], tf.float64)]
        for group in self._groups:
            weights += [group.layout.weights[i] for i in sorted(group.layout.order)]
            columns.append(
                tf.gather(tf.stack(group.estimates()), np.argsort(group.layout.order), axis=1)
            )
        return weights, Estimates(*tf.unstack(tf.concat(columns, 1)))

    def _moments_for(self, layout: Layout) -> Moments:
        """The group for `layout`; it takes over one that was restored or has the same weights."""
        for group in self._groups:
            if group.layout is layout:
                return group
        new = Moments(layout, self.decay, self.debias, self.elementwise)
        same = [group for group in self._groups if _keys(group.layout) == _keys(layout)]
        if old := next(iter(same or self._restored), None):
            _check_shapes(_shapes(old.layout), layout)
            new.from_arrays(old.to_arrays())
            self._restored = [group for group in self._restored if group is not old]
            self._groups[self._groups.index(old)] = new
            self._probe = None if self._probe and self._probe.layout is old.layout else self._probe
        else:
            self._groups.append(new)
        return new

    def _to_archive(self) -> Archive:
        groups = [
            [{**w.record(), "dtype": w.dtype.name} for w in group.layout.weights]
            for group in self._groups
        ]
        arrays = {
            f"{index}.{name}": array
            for index, group in enumerate(self._groups)
            for name, array in group.to_arrays().items()
        }
        return Archive(
            {"decay": self.decay, "elementwise": self.elementwise, "groups": groups}, arrays
        )

    def _load_archive(self, archive: Archive) -> None:
        header = archive.header
        if (header["decay"] is None) != (self.decay is None) or self.elementwise > header[
            "elementwise"
        ]:
            raise ValueError(
                f"The statistics were saved with decay={header['decay']} and elementwise="
                f"{header['elementwise']}. Restore them into a `GradientStats` with those settings."
            )
        self.reset()
        for index, records in enumerate(header["groups"]):
            if index == len(self._groups):
                layout = taps.stacked_layout([_saved_weight(record) for record in records])
                self._groups.append(Moments(layout, self.decay, self.debias, self.elementwise))
                self._restored.append(self._groups[-1])
            _check_shapes(
                [tuple(record["shape"]) for record in records], self._groups[index].layout
            )
            prefix = f"{index}."
            own = {
                k.removeprefix(prefix): x for k, x in archive.arrays.items() if k.startswith(prefix)
            }
            self._groups[index].from_arrays(own)


def _saved_weight(record: dict[str, Any]) -> Weight:
    path = record["path"]
    return Weight(None, path, path, tuple(record["shape"]), tf.as_dtype(record["dtype"]))


def _keys(layout: Layout) -> list[Any]:
    return [
        id(w) if w.variable is None else _keras.variable_key(w.variable) for w in layout.weights
    ]


def _shapes(layout: Layout) -> list[tuple[int, ...]]:
    return [weight.shape for weight in layout.weights]


def _check_shapes(saved: list[tuple[int, ...]], layout: Layout) -> None:
    if saved != _shapes(layout):
        raise ValueError(
            f"The saved statistics are of {len(saved)} weights whose shapes are not those of these "
            f"{len(layout.weights)}. Restore the checkpoint without them, or use the same model."
        )
