"""An optimizer's state as an archive: per weight, by position and by name."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from tfgradkit._types import Array
from tfgradkit.backends import backend
from tfgradkit.core.archive import Archive
from tfgradkit.core.checks import listed
from tfgradkit.core.weights import Weight, align
from tfgradkit.engine.plan import by_position
from tfgradkit.optimizers import migration
from tfgradkit.optimizers.migration import misfit
from tfgradkit.optimizers.stages import Stages

# A file may lack these: they follow from the weights, or belong to a clipper added since.
_DERIVABLE = ("master", "average_master", "clipper_")


class Saver:
    def __init__(
        self,
        rule: str,
        counters: Callable[[], dict[str, keras.Variable]],
        replicas: backend.Replicas,
    ) -> None:
        """`counters` gives the variables that exist before the build, by their names in a file."""
        self._rule, self._counters, self._replicas = rule, counters, replicas
        self._stages: Stages | None = None
        self._pending: Archive | None = None  # Read before the build.

    def built(self, stages: Stages, faults: keras.Variable) -> None:
        self._stages, self._faults = stages, faults

    @backend.unconverted
    def archive(self) -> Archive:
        """The live state: variables, not their values. It can be called in a graph."""
        stages, counters = self._stages, self._counters()
        if self._pending:
            return Archive(self._pending.header, {**self._pending.arrays, **counters})
        if stages is None:
            return Archive({}, {"schedule_log_scale": counters["schedule_log_scale"]})
        plan = stages.plan
        records = [{**_record(x), "decays": stages.decays(i)} for i, x in enumerate(plan.weights)]
        header = {"rule": self._rule, "weights": records, "order": plan.order}
        arrays = {**counters, "skip_faults": self._faults, **stages.named}
        if stages.window and (not backend.is_eager() or backend.peek(stages.window.calls)):
            self._replicas.merge(lambda _: arrays.update(self._merged_window(stages)), None)
        return Archive(header, arrays)

    def _merged_window(self, stages: Stages) -> dict[str, Array]:
        """The replicas' windows as one, so that any number of replicas can go on."""
        window, weights = stages.window, stages.plan.weights
        assert window
        mean = self._replicas.mean(self._replicas.each(window.content))[0]
        return {
            "window_calls": window.calls,
            "window_count": mean.count,
            "window_present": mean.present,
            **{f"{i}.window": part.values for i, part in mean.per_weight().items()},
            **{f"{i}.window": x for i, x in enumerate(window.means) if weights[i].is_overwritten},
            **{f"{i}.window_rows": rows for i, rows in mean.touched.items()},
        }

    def load(self, archive: Archive) -> None:
        header, arrays = archive = migration.current(archive)
        counters = self._counters()
        if "iterations" not in arrays:  # It was never built, so it can only have been rescaled.
            if log_scale := np.asarray(arrays["schedule_log_scale"]):
                counters["schedule_log_scale"].assign(log_scale)
            return
        if self._stages:
            self._load_slots(self._stages, archive)
            self._pending = None
        else:  # The file may be gone by the time of the build.
            self._pending = Archive(header, {name: np.asarray(x) for name, x in arrays.items()})
        for name, variable in counters.items():
            if name in arrays or name != "learning_rate":
                _assign(variable, arrays.get(name, 0))

    def resume(self) -> None:
        """Loads what waited for the build. A misfit stays, so a second call is no fresh start."""
        if (pending := self._pending) and (stages := self._stages):
            self._replicas.create(lambda: self._load_slots(stages, pending))
            self._pending = None

    def _load_slots(self, stages: Stages, archive: Archive) -> None:
        """Checks that everything fits before it assigns anything."""
        plan = stages.plan
        if archive.header.get("stock"):
            archive = migration.from_stock(archive, stages, self._rule)
        header, saved = archive.header, archive.header["weights"]
        if header["rule"] != self._rule:
            raise misfit(f"it is for the {header['rule']} rule, not {self._rule}")
        positions = align(saved, [_record(weight) for weight in plan.weights])
        if positions is None:
            raise misfit(
                f"its {len(saved)} weights cannot be matched by shape to the "
                f"{len(plan.weights)} that are trained now"
            )
        arrays = _renamed(archive.arrays, positions, stages)
        self._check_fit(stages, arrays)
        if frozen := [saved[i]["path"] for i in sorted(set(range(len(saved))) - set(positions))]:
            warnings.warn(
                f"The optimizer's saved state for {listed(frozen)} is dropped: they are not "
                "trained any more.",
                stacklevel=2,
            )

        def per_weight(name: str) -> np.ndarray | bool:
            if name not in arrays:
                return False
            return plan.by_group(by_position(arrays[name], header["order"], len(saved))[positions])

        for name, variable in stages.named.items():
            if name in arrays:
                _assign(variable, arrays[name])
        _assign(self._faults, per_weight("skip_faults"))
        _assign(stages.undecayed, plan.by_group([not saved[i].get("decays", 1) for i in positions]))
        if window := stages.window:
            count = np.asarray(arrays.get("window_count", 0)) / self._replicas.count
            totals = (arrays.get("window_calls", 0), count, 0, per_weight("window_present"))
            for variable, value in zip(window.totals, totals):
                _assign(variable, value)
            for i, (mean, settings) in enumerate(zip(window.means, plan.settings)):
                scale = settings.gradient_scale if i in plan.index else 1
                _assign(mean, np.asarray(arrays.get(f"{i}.window", 0)) * scale)
            for i, rows in window.touched.items():
                _assign(rows, arrays.get(f"{i}.window_rows", f"{i}.window" in arrays))

    def _check_fit(self, stages: Stages, arrays: Mapping[str, Array]) -> None:
        if np.asarray(arrays.get("window_calls", 0)) and not stages.window:
            raise misfit(
                "it holds a part-filled window, and `gradient_accumulation_steps` is not set"
            )
        named, anywhere = stages.named, {*migration.COUNTERS, "skip_faults"}
        means = {
            f"{i}.window": x for i, x in enumerate(stages.window.means if stages.window else [])
        }
        kinds = {key: key.split(".", 1)[-1] for key in (*arrays, *named)}
        unused = [k for k in arrays if k not in named and k not in anywhere]
        places = named | means
        for problem, keys in {
            "has no place for": [k for k in unused if not kinds[k].startswith("window")],
            "needs": [k for k in named if k not in arrays and not kinds[k].startswith(_DERIVABLE)],
            "has another shape for": [
                k for k, x in places.items() if k in arrays and arrays[k].shape != tuple(x.shape)
            ],
        }.items():
            if keys:
                raise misfit(f"the optimizer {problem} {listed(keys)}")


def _assign(variable: keras.Variable, value: object) -> None:
    backend.assign(variable, np.broadcast_to(np.asarray(value), tuple(variable.shape)))


def _record(weight: Weight) -> dict[str, Any]:
    if not backend.is_eager() or not backend.has_value(weight.variable):
        return weight.record()
    first_values = ops.reshape(backend.read(backend.first_copy(weight.variable)), [-1])[:256]
    return {**weight.record(), "checksum": zlib.crc32(first_values.numpy().tobytes())}


def _renamed(arrays: Mapping[str, Array], positions: list[int], stages: Stages) -> dict[str, Array]:
    """The arrays under the present weights' positions, without those of other weights."""
    now = {str(old): new for new, old in enumerate(positions)}
    renamed = {}
    for key, array in arrays.items():
        position, _, name = key.partition(".")
        if not position.isdigit():
            renamed[key] = array
        elif position in now and not (
            name.startswith("slot_") and now[position] not in stages.weights
        ):
            # A slot may also go by its number, as all do in format version 1.
            numbered = {f"slot_{j}": f"slot_{x}" for j, x in enumerate(stages.slots[now[position]])}
            renamed[f"{now[position]}.{numbered.get(name, name)}"] = array
    return renamed
