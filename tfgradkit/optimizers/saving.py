"""An optimizer's state as an archive: per weight, by position and by name."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np

from tfgradkit._types import Array
from tfgradkit.backends import backend
from tfgradkit.bridge.filling import fill
from tfgradkit.core.archive import Archive
from tfgradkit.core.checks import listed
from tfgradkit.engine.plan import by_position
from tfgradkit.optimizers import migration, origin, repacking
from tfgradkit.optimizers.migration import Misfit
from tfgradkit.optimizers.stages import Stages

# A file may lack these: they follow from the weights, or belong to a clipper added since.
_DERIVABLE = ("master", "average_master", "residual", "clipper_")
_TO_RESUME = (
    " To resume with that state and its rate, call `optimizer.build(model.trainable_variables)` "
    "before `load_weights`."
)


class Saver:
    def __init__(
        self,
        source: origin.Origin,
        counters: Callable[[], dict[str, keras.Variable]],
        replicas: backend.Replicas,
    ) -> None:
        """`counters` gives the variables that exist before the build, by their names in a file."""
        self.origin, self._counters, self._replicas = source, counters, replicas
        self._stages: Stages | None = None
        self._pending: Archive | None = None  # Read before the build.
        # The counters as they were, if what is pending may yet be dropped.
        self._overwritten: dict[str, np.ndarray] | None = None
        self._awaited: dict[str, np.ndarray] = {}  # For variables that the rule has yet to make.
        self.if_not_taken: Callable[[], None] | None = None  # Undoes a loss scaler's loading.

    def built(self, stages: Stages, faults: keras.Variable) -> None:
        self._stages, self._faults = stages, faults

    @backend.unconverted
    def archive(self) -> Archive:
        """The live state: variables, not their values. It can be called in a graph."""
        stages, counters = self._stages, self._counters()
        if self._pending:
            return Archive(self._pending.header, {**self._pending.arrays, **counters})
        if stages is None:
            return Archive(
                self.origin.header(), {"schedule_log_scale": counters["schedule_log_scale"]}
            )
        plan = stages.plan
        records = enumerate(origin.records(plan.weights))
        weights = [{**record, "decays": stages.decays(i)} for i, record in records]
        header = {
            **self.origin.header(),
            **self._placement,
            "weights": weights,
            "order": plan.order,
        }
        arrays = {**counters, "skip_faults": self._faults, **stages.named}
        arrays |= stages.made_later() | self._awaited
        if stages.window and (not backend.is_eager() or backend.peek(stages.window.calls)):
            self._replicas.merge(lambda _: arrays.update(self._merged_window(stages)), None)
        return Archive(header, arrays)

    @functools.cached_property
    def _placement(self) -> dict[str, object]:
        assert self._stages
        return origin.placement(self._stages.plan.weights)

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

    def offer(self, archive: Archive) -> None:
        """From `load_weights`, which may be meant for the weights alone."""
        header, arrays = archive = migration.current(archive)
        if self._stages:
            return self.load(archive)
        self._forget()
        if "iterations" not in arrays:
            return None if self.origin.other_rate(archive) else self.load(archive)
        stock = header.get("stock") and "a stock optimizer's file does not show how it was made"
        if reason := stock or self.origin.other_rule(header) or self.origin.other_rate(archive):
            return self._start_afresh(reason, _TO_RESUME)
        before = {name: backend.peek(variable) for name, variable in self._counters().items()}
        self.load(archive)
        self._overwritten = before
        return None

    def load(self, archive: Archive) -> None:
        """Takes the state, or raises and changes nothing."""
        header, arrays = archive = migration.current(archive)
        counters = self._counters()
        if "iterations" not in arrays:  # It was never built, so it can only have been rescaled.
            if log_scale := np.asarray(arrays["schedule_log_scale"]):
                counters["schedule_log_scale"].assign(log_scale)
            return
        try:
            if reason := self.origin.other_rule(header):
                raise Misfit(reason)
            if self._stages:
                self._load_slots(self._stages, archive)
                self.if_not_taken = None
        except Misfit:
            self._decline()
            raise
        self._pending = self._overwritten = None
        if not self._stages:  # The file may be gone by the time of the build.
            self._pending = Archive(header, {name: np.asarray(x) for name, x in arrays.items()})
        self.origin.inherit(archive)
        for name, variable in counters.items():
            if name in arrays or name != "learning_rate":
                fill(variable, arrays.get(name, 0))

    def resume(self) -> None:
        """Loads what waited for the build. A checkpoint's misfit stays, and is raised again."""
        if (pending := self._pending) and (stages := self._stages):
            try:
                self._replicas.create(lambda: self._load_slots(stages, pending))
            except Misfit as error:
                if self._overwritten is None:
                    raise
                self._replicas.create(self._forget)
                self._start_afresh(error.reason, "")
            self._pending = self._overwritten = self.if_not_taken = None

    def fill_new_variables(self) -> None:
        """A rule may make variables in its first step, after their values were loaded."""
        for name, variable in self._stages.made_later().items() if self._stages else ():
            if name in self._awaited:
                self._replicas.create(functools.partial(fill, variable, self._awaited.pop(name)))

    def clear(self) -> None:
        """Drops what was loaded and has not been taken yet."""
        self._pending, self._overwritten, self._awaited = None, None, {}

    def _forget(self) -> None:
        """Undoes an `offer`, but not what the program has assigned since."""
        if self._pending and self._overwritten is not None:
            for name, variable in self._counters().items():
                now = backend.peek(variable)
                if np.array_equal(now, np.asarray(self._pending.arrays.get(name, now), now.dtype)):
                    fill(variable, self._overwritten.get(name, now))
            self._pending = self._overwritten = None

    def _decline(self) -> None:
        undo, self.if_not_taken = self.if_not_taken, None
        if undo:
            self._replicas.create(undo)

    def _start_afresh(self, reason: str, remedy: str) -> None:
        self._decline()
        warnings.warn(
            "The weights were loaded, and the optimizer starts afresh with its own settings, "
            f"without the saved state: {reason}.{remedy}",
            stacklevel=2,
        )

    def _load_slots(self, stages: Stages, archive: Archive) -> None:
        """Checks that everything fits before it assigns anything."""
        plan = stages.plan
        if archive.header.get("stock"):
            archive, positions = migration.from_stock(archive, stages), [*range(len(plan.weights))]
        elif (found := origin.positions(archive.header, plan.weights)) is not None:
            positions = found
        else:
            raise Misfit(
                f"its {len(archive.header['weights'])} weights do not include the "
                f"{len(plan.weights)} that are trained now, in the same shapes"
            )
        header, saved = archive.header, archive.header["weights"]
        arrays = _renamed(archive.arrays, positions, stages)

        def per_weight(name: str) -> np.ndarray | bool:
            if name not in arrays:
                return False
            return plan.by_group(by_position(arrays[name], header["order"], len(saved))[positions])

        arrays |= {name: per_weight(name) for name in stages.per_weight if name in arrays}
        arrays = repacking.converted(arrays, stages)
        self._check_fit(stages, arrays)
        if frozen := [saved[i]["path"] for i in sorted(set(range(len(saved))) - set(positions))]:
            warnings.warn(
                f"The optimizer's saved state for {listed(frozen)} is dropped: they are not "
                "trained any more.",
                stacklevel=2,
            )
        for name, variable in (stages.named | _weights(stages)).items():
            if name in arrays:
                fill(variable, arrays[name])
        fill(self._faults, per_weight("skip_faults"))
        self._awaited = {k: np.asarray(x) for k, x in arrays.items() if k.startswith("later_")}
        self.fill_new_variables()
        stages.take_exclusions([not saved[i].get("decays", 1) for i in positions])
        if window := stages.window:
            count = np.asarray(arrays.get("window_count", 0)) / self._replicas.count
            totals = (arrays.get("window_calls", 0), count, 0, per_weight("window_present"))
            for variable, value in zip(window.totals, totals):
                fill(variable, value)
            for i, (mean, settings) in enumerate(zip(window.means, plan.settings)):
                scale = settings.gradient_scale if i in plan.index else 1
                fill(mean, np.asarray(arrays.get(f"{i}.window", 0)) * scale)
            for i, rows in window.touched.items():
                fill(rows, arrays.get(f"{i}.window_rows", f"{i}.window" in arrays))

    def _check_fit(self, stages: Stages, arrays: Mapping[str, Array]) -> None:
        if np.asarray(arrays.get("window_calls", 0)) and not stages.window:
            raise Misfit(
                "it holds a part-filled window, and `gradient_accumulation_steps` is not set"
            )
        named, anywhere = stages.named, {*migration.COUNTERS, "skip_faults"}
        means = {
            f"{i}.window": x for i, x in enumerate(stages.window.means if stages.window else [])
        }
        kinds = {key: key.split(".", 1)[-1] for key in (*arrays, *named)}
        places = named | means | _weights(stages)
        unused = [k for k in arrays if k not in places and k not in anywhere]
        for problem, keys in {
            "has no place for": [
                k for k in unused if not kinds[k].startswith(("window", "later_"))
            ],
            "needs": [k for k in named if k not in arrays and not kinds[k].startswith(_DERIVABLE)],
            "has another shape for": [
                k for k, x in places.items() if k in arrays and not _fits(arrays[k].shape, x)
            ],
        }.items():
            if keys:
                raise Misfit(f"the optimizer {problem} {listed(keys)}")


def _fits(shape: Sequence[int], variable: keras.Variable) -> bool:
    own = backend.form_of(variable)[0]
    same_lengths = len(own) == len(shape) and all(x in (None, y) for x, y in zip(own, shape))
    return same_lengths or own == (None,)


def _weights(stages: Stages) -> dict[str, keras.Variable]:
    """An archive from a checkpoint has those that nothing else there leads to."""
    return {f"{i}.weight": weight.variable for i, weight in enumerate(stages.plan.weights)}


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
