"""An optimizer's state just after its build, remembered without a copy of it."""

from collections.abc import Mapping

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit.backends import backend
from tfgradkit.bridge.filling import fill
from tfgradkit.optimizers.stages import Stages

# Reading these rules' slots would only slow the build.
_START_AT_ZERO = {
    "Adadelta", "Adafactor", "Adam", "Adamax", "Lamb", "Lion", "Muon", "Nadam", "RMSprop", "SGD",
}  # fmt: skip
_OF_THE_RATE = ("learning_rate", "schedule_log_scale")

type Counters = Mapping[str, keras.Variable]


class Start:
    def __init__(self, stages: Stages, counters: Counters, rule: str) -> None:
        self._stages = stages
        self._values: list[tuple[keras.Variable, np.ndarray | float]] = []
        self._copies = list(stages.late_copies)  # The slots that begin as their weight.
        if rule in _START_AT_ZERO:
            self._values += [(x, 0) for i in stages.weights for x in stages.slots[i].values()]
        else:
            self._read_slots({"momentum"} if rule == "ScheduleFreeAdamW" else set())
        rate = [counters[name] for name in _OF_THE_RATE if name in counters]
        for variable in (*rate, *stages.slots[None].values()):
            self.note(variable)

    def note(self, variable: keras.Variable) -> None:
        if (value := backend.known_value(_keras.backing(variable))) is not None:
            is_uniform = value.size and (value == value.flat[0]).all()
            self._values.append((variable, value.flat[0] if is_uniform else value))

    def _read_slots(self, copied: set[str]) -> None:
        """Zeros may be the copy of a bias. The other slots of the same name tell."""
        stages, equal, others = self._stages, [], set()
        for i, weight in stages.weights.items():
            value = backend.to_numpy(weight.read()) if backend.has_value(weight.variable) else None
            for name, slot in stages.slots[i].items():
                if value is not None and np.array_equal(backend.peek(slot), value):
                    equal.append((i, name, slot))
                    copied |= {name} if value.any() else set()
                else:
                    self.note(slot)
                    others |= set() if value is None else {name}
        for i, name, slot in equal:
            self._copies.append((i, slot)) if name in copied - others else self.note(slot)

    def restore(self) -> None:
        stages = self._stages
        zeros = [slot.scales for slots in stages.packed.values() for slot in slots.values()]
        zeros += [
            *(stages.window.variables if stages.window else ()),
            *stages.made_later().values(),
        ]
        for variable, value in [*((x, 0) for x in zeros), *self._values]:
            fill(variable, value)
        for weight in stages.weights.values():
            if weight.master is not None:
                weight.write(backend.exactly_as(backend.read(weight.variable), "float32"))
        for i, average in stages.averages.items():
            average.write(backend.copied(stages.weights[i].read()))
        for i, slot in self._copies:
            backend.assign(slot, backend.copied(stages.weights[i].read()))
        for clipper in stages.clippers:
            clipper.reset()


def clear_counts(counters: Counters) -> None:
    """Whether pieces come with their `weight` is part of the traced steps, and stays."""
    for name in ("iterations", "skipped_steps", "skip_status"):
        fill(counters[name], 0)
