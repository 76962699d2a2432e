"""Reading what a stock optimizer or an earlier format saved, and finding it in a Keras file."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit._types import Array
from tfgradkit.core.archive import Archive, Store
from tfgradkit.optimizers.stages import Stages

COUNTERS = (
    "iterations", "learning_rate", "schedule_log_scale", "skipped_steps", "skip_status",
    "counts_given",
)  # fmt: skip
_INNER = "/inner_optimizer"


class Misfit(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The saved optimizer state does not fit this optimizer: {reason}. To resume, use the "
            "optimizer settings that it was saved with. To load the weights alone, call "
            "`load_weights` before `compile`, or `load_model(path, compile=False)`."
        )
        self.reason = reason


@contextlib.contextmanager
def _pointed_at(store: Store, path: str) -> Iterator[Store]:
    """A Keras store is one object that moves, so it has to be moved back."""
    home = _keras.store_path(store)
    try:
        yield store.get(path)  # type: ignore[attr-defined]
    finally:
        store.get(home)  # type: ignore[attr-defined]


def has_inner_optimizer(store: Store) -> bool:
    """Whether a loss scaler was saved at this place."""
    if (path := _keras.store_path(store)) is None:
        return False
    with _pointed_at(store, path + _INNER) as inner:
        return bool(list(inner.keys()))


def find_state(store: Store, optimizer: keras.Optimizer) -> Archive | None:
    """The update rule's state, whether or not a loss scaler wraps it, then or now."""

    def read(found: Store) -> Archive | None:
        if Archive.is_in(found):
            return Archive.read(found)
        values = [found[str(i)] for i, _ in enumerate(found.keys())]
        return of_stock(values, optimizer, _keras.saved_name(found))

    path = _keras.store_path(store) or ""
    if has_inner_optimizer(store):
        path += _INNER
    elif not list(store.keys()) and path.endswith(_INNER):
        path = path.removesuffix(_INNER)
    else:
        return read(store)
    with _pointed_at(store, path) as found:
        return read(found)


def of_stock(values: Sequence[np.ndarray], optimizer: keras.Optimizer, name: str) -> Archive | None:
    """From a stock optimizer's variables: calls, the rate if that is a number, and slots."""
    if not values or (len(values) <= 2 and not np.asarray(values[0])):
        return None
    calls, *slots = map(np.asarray, values)
    steps, open_calls = divmod(int(calls), optimizer.gradient_accumulation_steps or 1)
    arrays: dict[str, Array] = {"iterations": np.int64(steps)}
    if _keras.rate_variable(optimizer) is not None and slots and slots[0].shape == ():
        arrays["learning_rate"] = slots.pop(0)
    arrays |= {str(i): slot for i, slot in enumerate(slots)}
    return Archive({"stock": True, "open_calls": open_calls, "name": name}, arrays)


def from_stock(stock: Archive, stages: Stages) -> Archive:
    """What `of_stock` gave, as the twin would have saved it."""
    names, plan = stages.stock_names(), stages.plan
    values = [value for key, value in stock.arrays.items() if key.isdigit()]
    if len(values) == len(names) + 1 and values[0].shape == ():
        values = values[1:]  # The rate was a number then, and is a schedule now.
    if len(values) != len(names):
        raise Misfit(
            f"it is a stock optimizer's, with {len(values)} slots where {len(names)} are needed"
        )
    arrays = {name: value for name, value in zip(names, values) if name}
    arrays |= {key: x for key, x in stock.arrays.items() if key.endswith(".weight")}
    if calls := stock.header["open_calls"]:
        arrays |= {"window_calls": calls, "window_count": calls}
        arrays["window_present"] = np.ones(len(plan), bool)
        for i in plan.order:  # Keras holds the sum.
            total = np.asarray(arrays[f"{i}.window"])
            arrays[f"{i}.window"] = total.astype(plan.weights[i].compute_dtype) / calls
    records = [weight.record() for weight in plan.weights]
    return Archive({"weights": records, "order": plan.order}, arrays)


def current(archive: Archive) -> Archive:
    """An optimizer's archive of any format version, in the latest."""
    old = archive.header
    if old.get("version") != 1:
        return archive
    arrays: dict[str, Array] = {"schedule_log_scale": _log(old.get("schedule_scale", 1))}
    if "iterations" not in old:
        return Archive({}, arrays)
    arrays |= {
        "iterations": np.int64(old["iterations"]),
        "skipped_steps": np.int64(old.get("skipped_steps", 0)),
        "skip_status": np.array(
            [old.get("consecutive_skips", 0), old.get("last_skip_step", 0), 0, 0]
        ),
        "counts_given": np.bool_(old.get("weights_given", False)),
    }
    if old["learning_rate"] is not None:
        arrays["learning_rate"] = np.float64(old["learning_rate"])
    for key, array in archive.arrays.items():
        is_largest = key.endswith(".largest")  # It was −∞ while there was none.
        arrays[key.replace(".largest", ".window")] = np.maximum(array, 0) if is_largest else array
    if old.get("stock"):
        return Archive({"stock": True, "open_calls": old["open_calls"]}, arrays)
    positions = range(len(old["weights"]))
    arrays["skip_faults"] = np.array([weight["at_fault"] for weight in old["weights"]], bool)
    if window := old.get("window"):
        arrays["window_calls"] = np.int64(window["calls"])
        arrays["window_count"] = np.float64(window["weight"])
        arrays["window_present"] = np.array([f"{i}.window" in arrays for i in positions], bool)
    return Archive({"rule": old["rule"], "weights": old["weights"], "order": [*positions]}, arrays)


def current_values(
    values: Sequence[np.ndarray], variables: Sequence[keras.Variable]
) -> list[np.ndarray]:
    """The values of an optimizer's `variables`, from any format version, in the latest."""
    named, values = {x.name: i for i, x in enumerate(variables)}, list(map(np.asarray, values))
    if values[named["undecayed"]].dtype == bool:  # Version 1 held the opposite, in another order.
        values[named["undecayed"]] = np.zeros_like(values[named["undecayed"]])
        values[named["schedule_log_scale"]] = _log(values[named["schedule_log_scale"]])
    return values


def _log(scale: float | np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(scale, np.float64))
