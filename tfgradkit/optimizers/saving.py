"""The optimizer's state as an archive: per weight, by position, whatever its layout in memory."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.core.archive import Archive, CheckpointedArchive
from tfgradkit.core.cells import local
from tfgradkit.core.checks import listed
from tfgradkit.core.weights import Weight, align
from tfgradkit.optimizers import stock_files
from tfgradkit.optimizers.building import Building
from tfgradkit.optimizers.guard import Status
from tfgradkit.optimizers.rule import rule_name
from tfgradkit.optimizers.stages import Slot
from tfgradkit.optimizers.stock_files import key_of, misfit

_WINDOW = ("window", "window_rows", "largest")
# A file may lack these: they follow from the weights, or belong to a clipper added since.
_DERIVABLE = ("master", "average_master", "clipper_")


class Saving(_keras.CheckpointedAsOne, Building):
    """The part of `GradientMixin` that Keras files and `tf.train.Checkpoint` talk to."""

    _pending: Archive | None = None  # Read before the build.

    def save_own_variables(self, store: Any) -> None:
        self._to_archive().write(store)

    def load_own_variables(self, store: Any) -> None:
        if archive := stock_files.find_state(store, self):
            self._load(archive)

    def _checkpoint_child(self) -> CheckpointedArchive:
        if "_checkpointed" not in vars(self):
            _keras.patch(self, _checkpointed=CheckpointedArchive(self._to_archive, self._load))
        return vars(self)["_checkpointed"]

    def _refuse_stock_checkpoint(self) -> None:
        raise ValueError(
            "This `tf.train.Checkpoint` holds a stock Keras optimizer's state, which a tfgradkit "
            "optimizer reads only from a `.weights.h5` file. Restore it with the stock optimizer "
            "and call `model.save_weights`; or, for the weights alone, restore before `compile`."
        )

    def _to_archive(self) -> Archive:
        rate = _keras.rate_source(self)
        header: dict[str, Any] = {
            "learning_rate": float(rate.numpy()) if isinstance(rate, keras.Variable) else None,
            "schedule_scale": float(self._rate_scale.numpy()),
        }
        if self._pending:
            return Archive({**self._pending.header, **header}, self._pending.arrays)
        if not self.built:
            return Archive(header, {})
        stages, status = self._stages, Status(*self._guard.status.numpy().tolist())
        decays, faults = (
            stages.layout.by_position(v.numpy()).tolist()
            for v in (stages.decays, self._guard.faults)
        )
        header |= {
            "rule": rule_name(self),
            "iterations": int(self.iterations.numpy()),
            "skipped_steps": int(self._guard.skipped_steps.numpy()),
            "consecutive_skips": status.streak,
            "last_skip_step": status.last_step,
            "weights_given": self._weighting.was_given,
            "weights": [
                {**_record(weight), "decays": decay, "at_fault": fault}
                for weight, decay, fault in zip(stages.layout.weights, decays, faults)
            ],
        }
        arrays = {key_of(s): _numpy(s.variable) for s in stages.slots if s.name not in _WINDOW}
        archive = Archive(header, arrays)
        if stages.window and stages.window.calls.numpy():
            self._replicas.merge(lambda _: self._save_window(archive))
        return archive

    def _save_window(self, archive: Archive) -> None:
        """Adds the replicas' windows, merged, so that any number of replicas can go on."""
        stages = self._stages
        assert stages.window
        piece = self._all_reduce(self._replicas.each(stages.window.content), False)[0]
        mean, weight = stages.pieces.unscale(piece), float(piece.weight)
        archive.header["window"] = {"calls": int(stages.window.calls.numpy()), "weight": weight}
        present = stages.layout.by_position(mean.present.numpy()) & (weight != 0)
        for name, tensors in (("window", mean.values), ("window_rows", mean.touched)):
            for block, held in zip(stages.layout.blocks, tensors):
                rows = [] if held is None else block.from_held(held).numpy()
                archive.arrays |= {
                    key_of((i, name)): x for i, x in zip(block.positions, rows) if present[i]
                }
        archive.arrays |= {
            key_of(s): _numpy(s.variable) for s in stages.slots if s.name == "largest"
        }

    def _load(self, archive: Archive) -> None:
        header = archive.header
        if "iterations" not in header:  # It was never built, so it can only have been rescaled.
            if header["schedule_scale"] != 1:
                self._rate_scale.assign(np.float64(header["schedule_scale"]))
            return
        if self.built:
            self._load_slots(archive)
        else:
            self._pending = archive
        rate = _keras.rate_source(self)
        if isinstance(rate, keras.Variable) and header["learning_rate"] is not None:
            rate.assign(header["learning_rate"])
        self._rate_scale.assign(np.float64(header.get("schedule_scale", 1)))
        self.iterations.assign(np.int64(header["iterations"]))
        self._guard.skipped_steps.assign(np.int64(header.get("skipped_steps", 0)))
        status = Status(header.get("consecutive_skips", 0), header.get("last_skip_step", -1))
        self._guard.status.assign(np.array(status))
        self._weighting.remember(header.get("weights_given", False))

    def _after_build(self) -> None:
        # It stays pending if it does not fit, so that a second call is no silent fresh start.
        if pending := self._pending:
            self._replicas.create(lambda: self._load_slots(pending))
            self._pending = None

    def _load_slots(self, archive: Archive) -> None:
        """Checks that everything fits before it assigns anything."""
        stages = self._stages
        if archive.header.get("stock"):
            archive = stock_files.convert(archive, stages, self)
        if archive.header["rule"] != rule_name(self):
            raise misfit(f"it is for the {archive.header['rule']} rule, not {rule_name(self)}")
        saved = archive.header["weights"]
        positions = align(saved, [_record(weight) for weight in stages.layout.weights])
        if positions is None:
            raise misfit(
                f"its {len(saved)} weights cannot be matched by shape to the "
                f"{len(stages.layout.weights)} that are trained now"
            )
        arrays = _renumbered(archive.arrays, positions)
        self._check_fit(arrays, archive.header.get("window"))
        if frozen := [saved[i]["path"] for i in sorted(set(range(len(saved))) - set(positions))]:
            warnings.warn(
                f"The optimizer's saved state for {listed(frozen)} is dropped: they are not "
                "trained any more.",
                stacklevel=2,
            )

        for slot in stages.slots:
            if slot.name not in _WINDOW and key_of(slot) in arrays:
                slot.variable.assign(arrays[key_of(slot)])
        decays, faults = (
            stages.layout.by_block([saved[i].get(key) for i in positions])
            for key in ("decays", "at_fault")
        )
        self._guard.faults.assign(faults.astype(bool))
        if not self._choices.decay_set_in_code and "decays" in next(iter(saved), {}):
            stages.decays.assign(decays.astype(bool))
        self._load_window(arrays, archive.header.get("window", {"calls": 0, "weight": 0.0}))

    def _check_fit(self, arrays: dict[str, np.ndarray], window: Any) -> None:
        if window and not self._stages.window:
            raise misfit(
                "it holds a part-filled window, and `gradient_accumulation_steps` is not set"
            )
        slots: dict[str, Slot] = {key_of(slot): slot for slot in self._stages.slots}
        unused = [key for key in arrays if key not in slots and not key.endswith(".window_rows")]
        lacking = [
            key
            for key, slot in slots.items()
            if key not in arrays and not slot.name.startswith((*_WINDOW, *_DERIVABLE))
        ]
        misshapen = [
            k for k, x in arrays.items() if k in slots and x.shape != tuple(slots[k].variable.shape)
        ]
        for problem, keys in (
            ("has no place for", unused),
            ("needs", lacking),
            ("has another shape for", misshapen),
        ):
            if keys:
                raise misfit(f"the optimizer {problem} {listed(keys)}")

    def _load_window(self, arrays: dict[str, np.ndarray], saved: dict[str, Any]) -> None:
        stages = self._stages
        if not stages.window:
            return
        scales = {i: stages.pieces.held_scale(b) for b in stages.layout.blocks for i in b.positions}
        present = [key_of((i, "window")) in arrays for i in range(len(stages.layout.weights))]
        for slot in stages.slots:
            if slot.position is not None and slot.name in _WINDOW:
                absent = {"window": 0, "window_rows": present[slot.position], "largest": -np.inf}
                value = np.broadcast_to(
                    arrays.get(key_of(slot), absent[slot.name]), slot.variable.shape
                )
                value = value * scales[slot.position] if slot.name == "window" else value
                slot.variable.assign(tf.cast(value, slot.variable.dtype))
        stages.window.present.assign(stages.layout.by_block(present))
        stages.window.calls.assign(np.int64(saved["calls"]))
        stages.window.weight.assign(np.float64(saved["weight"] / self._replicas.count))
        stages.window.spread.assign(np.zeros(3))


def _numpy(variable: Any) -> np.ndarray:
    array = np.asarray(variable.numpy())
    return array.astype(np.float32) if array.dtype.itemsize == 2 else array


def _record(weight: Weight) -> dict[str, Any]:
    first_values = tf.reshape(local(weight.variable, 0), [-1])[:256]
    return {**weight.record(), "checksum": zlib.crc32(first_values.numpy().tobytes())}


def _renumbered(arrays: dict[str, np.ndarray], positions: list[int]) -> dict[str, np.ndarray]:
    """The arrays under the present weights' positions, without those of other weights."""
    now = {str(old): new for new, old in enumerate(positions)}
    renumbered = {}
    for key, array in arrays.items():
        position, _, name = key.rpartition(".")
        if not position or position in now:
            renumbered[key_of((now.get(position), name))] = array
    return renumbered
