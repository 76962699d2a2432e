"""Building an optimizer for its weights, and naming the variables that result."""

from collections.abc import Callable, Hashable, Sequence

import keras
from keras import ops

from tfgradkit import _keras
from tfgradkit._types import Array, Variable
from tfgradkit.backends import backend
from tfgradkit.bridge import gradients
from tfgradkit.bridge.packed import CODE_DTYPES, PackedSlot
from tfgradkit.bridge.precise import Precise
from tfgradkit.bridge.rule import Rule
from tfgradkit.clipping.base import OwnedClipper
from tfgradkit.core.weights import Weight, labels
from tfgradkit.engine import packing
from tfgradkit.optimizers import specs
from tfgradkit.optimizers.choices import Choices
from tfgradkit.optimizers.window import Accumulator

# What a rule's `build` sees in a weight that has no value yet. A slot that ends up holding it
# is meant as a copy of the weight; to any other use it is as good as 0.
_PLACEHOLDER = 3 * 2.0**-100


class Stages:
    """Everything of an optimizer that depends on its weights. `build` completes it."""

    def __init__(
        self, optimizer: keras.Optimizer, variables: Sequence[Variable], choices: Choices
    ) -> None:
        self._optimizer, self._choices = optimizer, choices
        weights = gradients.describe(list({_keras.variable_key(v): v for v in variables}.values()))
        selectors = [spec.selector for spec in optimizer.weight_specs]
        masks = choices.masks([*selectors, *(x.selection for x in optimizer.clip)], weights)
        defaults = {"lazy": optimizer.lazy, "slot_dtype": optimizer.slot_dtype}
        settings = specs.resolve(weights, optimizer.weight_specs, masks, defaults)
        self.plan = backend.new_plan(weights, settings)
        selections = map(self.plan.by_group, masks[len(selectors) :])
        self._selections = [None if mask.all() else mask for mask in selections]
        self._before = set(vars(optimizer))
        self.aliases: dict[Hashable, Hashable] = {}  # From a master copy's key to its weight's.
        self._owners: dict[int, tuple[int, str]] = {}  # From a slot's id to its position and name.

    def position(self, variable: Variable) -> int | None:
        key = _keras.variable_key(variable)
        return self.plan.by_key.get(self.aliases.get(key, key))

    def add_slot(
        self, make: Callable[[Variable], keras.Variable], like: Variable, name: str
    ) -> keras.Variable:
        """Makes a slot for `like`, and notes whose it is."""
        if (position := self.position(like)) is None:
            return make(like)
        weight, settings, dtype = self.plan.weights[position], self.plan.settings[position], None
        if name == "average" and self._optimizer.use_ema:
            like = weight.variable  # Keras swaps the two, so they must have one dtype.
        elif name == "gradient_accumulator" and weight.is_trained:
            dtype = settings.gradient_dtype or weight.compute_dtype
        elif settings.slot_dtype == "int8":
            dtype = CODE_DTYPES[name]
        if dtype not in (None, backend.form_of(like)[1]):
            like = backend.new_variable("like", dtype, weight.shape, weight.device)
            like = backend.alias(like, weight.variable.name, weight.path)
        slot = make(like)
        self._owners[id(slot)] = position, name
        return slot

    def build(
        self,
        build_rule: Callable[[list[Variable]], None],
        replicas: backend.Replicas,
        needs_masters: bool,
    ) -> None:
        """Has the rule make its slots, and then makes the pipeline's own variables."""
        optimizer, plan = self._optimizer, self.plan
        late = {i for i in plan.order if not backend.has_value(plan.weights[i].variable)}
        self.weights = self._build_rule(build_rule, late, needs_masters)
        self.slots = self._rule_slots()
        self.packed = self._packed_slots()
        self.rule = Rule(optimizer, plan, replicas, self.weights, self.slots, self.packed)
        self.averages = {
            i: Precise(plan.weights[i], average, self._master_of_average(self.weights[i]))
            for i, average in enumerate(_keras.averages_of(optimizer))
            if i in self.weights
        }
        means = _keras.accumulators_of(optimizer)
        self.window = Accumulator(plan, means) if optimizer.gradient_accumulation_steps else None
        # The exclusions from weight decay that came from a file.
        self.undecayed = backend.new_variable("undecayed", "int64", [len(plan)])
        self.exclusions_loaded = 0  # How often a file has changed them.
        self._slot_count = len(_keras.slots_of(optimizer))
        self._name_variables()

        self.late_copies = [
            (i, slot)
            for i in late - self.packed.keys()
            for slot in self.slots[i].values()
            if slot.shape == plan.weights[i].variable.shape
            and ops.all(backend.read(slot) == _PLACEHOLDER)
        ]
        self._unfilled = [(i, average.write) for i, average in self.averages.items()]
        self._unfilled += [(i, slot.assign) for i, slot in self.late_copies]

    def _build_rule(
        self, build: Callable[[list[Variable]], None], late: set[int], needs_masters: bool
    ) -> dict[int, Precise]:
        """Builds on the weights; for one of 16 bits, or a `late` one, on a copy under its name."""
        weights = self.plan.weights
        given, copies = [weight.variable for weight in weights], {}
        forms = {
            i: needs_masters or self.plan.settings[i].master_copy
            for i in self.plan.order
            if weights[i].is_16_bit
        }
        for i, weight in enumerate(weights):
            backend.set_path(weight.variable, weight.path)
            is_packed = self.plan.settings[i].slot_dtype == "int8"
            if i in late or forms.get(i) is True or (i in forms and not is_packed):
                copies[i] = self._copy_of(weight, "master")
                given[i] = backend.alias(copies[i], weight.variable.name, weight.path)
                if i not in late:
                    backend.assign(copies[i], backend.read(weight.variable))
        build(given)
        _keras.set_weights_of(self._optimizer, [weight.variable for weight in weights])
        for i in list(copies):
            if forms.get(i) is not True:
                del self.aliases[_keras.variable_key(copies.pop(i))]
                backend.redirect(given[i], weights[i].variable)  # The rule may have kept it.
        for i in (i for i, form in forms.items() if form == "int8"):
            copies[i] = _variable_for(weights[i], "residual", "int8", weights[i].shape)
        trained = sorted(self.plan.order)
        return {i: Precise(weights[i], weights[i].variable, copies.get(i)) for i in trained}

    def _master_of_average(self, of: Precise) -> keras.Variable | None:
        return None if of.master is None else self._copy_of(of.weight, "average_master")

    def fill(self, replicas: backend.Replicas, in_step: bool) -> None:
        """Gives copies of the weights their first value: at once, or else in the first step."""
        if not self._unfilled:
            return
        counter = _keras.step_counter(self._optimizer)

        def copy() -> None:
            for position, write in self._unfilled:
                write(backend.copied(self.weights[position].read()))

        if all(backend.has_value(self.weights[i].variable) for i, _ in self._unfilled):
            if backend.peek(counter) == 0:
                replicas.create(copy)
            self._unfilled = []
        elif in_step:
            backend.when(backend.read(counter) == 0, copy)

    def take_exclusions(self, by_position: Sequence[bool]) -> None:
        new = self.plan.by_group(by_position).astype("int64")
        self.exclusions_loaded += bool((new != backend.peek(self.undecayed)).any())
        backend.assign(self.undecayed, new)

    def decays(self, position: int) -> bool:
        """Exclusions that the program has set win over a file's, and those over a config's."""
        if not self._choices.decay_set_in_code and (saved := backend.setting(self.undecayed)).any():
            return position not in self.plan.index or not saved[self.plan.index[position]]
        return self._choices.decays(self.plan.weights[position])

    def _copy_of(self, weight: Weight, name: str) -> keras.Variable:
        dtype, shape = "float32" if weight.is_16_bit else weight.dtype, weight.variable.shape
        copy = _variable_for(weight, name, dtype, shape, _PLACEHOLDER)
        backend.set_path(copy, weight.path)
        self.aliases[_keras.variable_key(copy)] = weight.key
        return copy

    def _rule_slots(self) -> dict[int | None, dict[str, keras.Variable]]:
        """The rule's variables by position, or `None` if they are no weight's, and by name."""
        optimizer, count = self._optimizer, len(self.plan.weights)
        # Slots of another shape, such as Adafactor's, are known by their place in a list.
        for name, value in vars(optimizer).items():
            if name not in self._before and isinstance(value, list) and len(value) == count:
                for position, slot in enumerate(value):
                    self._owners.setdefault(id(slot), (position, ""))
        others = set(map(id, [*_keras.averages_of(optimizer), *_keras.accumulators_of(optimizer)]))
        found: dict[int | None, list[tuple[str, keras.Variable]]] = {i: [] for i in range(count)}
        found[None] = []
        for slot in _keras.slots_of(optimizer):
            if id(slot) not in others:
                owner, name = self._owners.get(id(slot), (None, ""))
                found[owner].append((name or str(len(found[owner])), slot))
        return {
            owner: dict(zip(labels((name for name, _ in own), "_"), (x for _, x in own)))
            for owner, own in found.items()
        }

    def _packed_slots(self) -> dict[int, dict[str, PackedSlot]]:
        lists = {name: x for name, x in vars(self._optimizer).items() if name not in self._before}
        count = len(self.plan.weights)

        def packed(i: int, name: str, codes: keras.Variable) -> PackedSlot:
            shape = packing.scales_shape(codes.shape, packing.group_axis(codes.shape))
            scales = _variable_for(self.plan.weights[i], f"{name}_scales", "float32", shape)
            holders = (k for k, x in lists.items() if isinstance(x, list) and len(x) == count)
            return PackedSlot(codes, scales, next(k for k in holders if lists[k][i] is codes))

        return {
            i: {name: packed(i, name, codes) for name, codes in self.slots[i].items()}
            for i in self.weights
            if self.plan.settings[i].slot_dtype == "int8" and self.slots[i]
        }

    def slot_values(self, position: int) -> dict[str, Array]:
        if position in self.packed:
            return {name: slot.read() for name, slot in self.packed[position].items()}
        return {name: backend.copied(backend.read(x)) for name, x in self.slots[position].items()}

    def _name_variables(self) -> None:
        """`named` holds what a file has as it is; `own` is the tail of `optimizer.variables`."""
        optimizer, window = self._optimizer, self.window
        self.named = {f"shared_{name}": slot for name, slot in self.slots[None].items()}
        for i in self.weights:
            self.named |= {f"{i}.slot_{name}": slot for name, slot in self.slots[i].items()}
        self.named |= {f"{i}.average": x.variable for i, x in self.averages.items()}
        masters = {
            f"{i}.{'residual' if x.has_residual else name}": x.master
            for name, owners in (("master", self.weights), ("average_master", self.averages))
            for i, x in owners.items()
            if x.master is not None
        }
        scales = {
            f"{i}.scales_{name}": slot.scales
            for i, slots in self.packed.items()
            for name, slot in slots.items()
        }
        histories: dict[str, keras.Variable] = {}
        self.clippers: list[OwnedClipper] = []
        self.per_weight: list[str] = []  # The histories that are in the plan's order.
        for clipper, selected in zip(optimizer.clip, self._selections):
            scope = f"clipper_{sum(bool(x.state) for x in self.clippers)}"
            with keras.name_scope(scope):
                self.clippers.append(OwnedClipper(clipper, selected, len(self.plan)))
            histories |= {f"{scope}_{name}": x for name, x in self.clippers[-1].state.items()}
            self.per_weight += [f"{scope}_{name}" for name in self.clippers[-1].per_weight]
        self.named |= scales | masters | histories
        self.own = [*scales.values(), *masters.values()]
        self.own += window.touched.values() if window else ()
        self.own += [*histories.values(), self.undecayed, *(window.totals if window else ())]

    def made_later(self) -> dict[str, keras.Variable]:
        """What the rule has added since its build, by its name in a file."""
        later = _keras.slots_of(self._optimizer)[self._slot_count :]
        return {f"later_{j}": variable for j, variable in enumerate(later)}

    def stock_names(self) -> list[str | None]:
        """For each slot of a stock optimizer, its name in a file; `None` if it has no use."""
        names = {id(variable): name for name, variable in self.named.items()}
        for i, accumulator in enumerate(_keras.accumulators_of(self._optimizer)):
            names[id(accumulator)] = f"{i}.window"
        return [names.get(id(slot)) for slot in _keras.slots_of(self._optimizer)]


def _variable_for(
    weight: Weight, name: str, dtype: str, shape: Sequence[int | None], value: float = 0
) -> keras.Variable:
    name = f"{weight.path.replace('/', '_')}_{name}"
    return backend.new_variable(name, dtype, shape, weight.device, value)
