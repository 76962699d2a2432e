"""Finding an optimizer's state in a Keras weights file, and reading a stock optimizer's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfgradkit import _keras
from tfgradkit.core.archive import Archive
from tfgradkit.optimizers.rule import rule_name
from tfgradkit.optimizers.stages import Slot, Stages

_INNER = "/inner_optimizer"


def key_of(slot: Slot | tuple[int | None, str]) -> str:
    """A slot's name in an archive: `3.slot_0`, or `shared_0` for one that is no weight's."""
    position, name = (slot.position, slot.name) if isinstance(slot, Slot) else slot
    return name if position is None else f"{position}.{name}"


def misfit(reason: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit this optimizer: {reason}. To resume, use the "
        "optimizer settings that it was saved with. To load the weights alone, call "
        "`load_weights` before `compile`, or `load_model(path, compile=False)`."
    )


@contextlib.contextmanager
def _pointed_at(store: Any, path: str) -> Iterator[Any]:
    """A Keras store is one object that moves, so it has to be moved back."""
    home = _keras.store_path(store)
    try:
        yield store.get(path)
    finally:
        store.get(home)


def has_inner_optimizer(store: Any) -> bool:
    """Whether a loss scaler was saved at this place."""
    if (path := _keras.store_path(store)) is None:
        return False
    with _pointed_at(store, path + _INNER) as inner:
        return len(inner.keys()) > 0


def find_state(store: Any, optimizer: Any) -> Archive | None:
    """The update rule's state, whether or not a loss scaler wraps it, then or now."""
    path = _keras.store_path(store) or ""
    if has_inner_optimizer(store):
        path += _INNER
    elif len(store.keys()) == 0 and path.endswith(_INNER):
        path = path.removesuffix(_INNER)
    else:
        return _read(store, optimizer)
    with _pointed_at(store, path) as found:
        return _read(found, optimizer)


def _read(store: Any, optimizer: Any) -> Archive | None:
    if Archive.is_in(store):
        return Archive.read(store)
    arrays = [np.asarray(store[str(i)]) for i in range(len(store.keys()))]
    if not arrays:
        return None
    # Keras writes its count of calls, its rate if that is a number, and then the slots.
    calls, slots = int(arrays[0]), arrays[1:]
    has_rate = isinstance(_keras.rate_source(optimizer), keras.Variable)
    rate = float(slots.pop(0)) if has_rate and slots and slots[0].shape == () else None
    if calls == 0 and len(arrays) <= 2:
        return None
    steps, open_calls = divmod(calls, optimizer.gradient_accumulation_steps or 1)
    header = {"stock": True, "learning_rate": rate, "iterations": steps, "open_calls": open_calls}
    wide = [x.astype(np.float32) if x.dtype.itemsize == 2 else x for x in slots]
    return Archive(header, {str(i): array for i, array in enumerate(wide)})


def convert(stock: Archive, stages: Stages, optimizer: Any) -> Archive:
    """A stock optimizer's list of arrays, as its twin would have saved them."""
    slots, values = stages.stock_slots, list(stock.arrays.values())
    if len(values) == len(slots) + 1 and values[0].shape == ():
        values = values[1:]  # The rate was a number then, and is a schedule now.
    if len(values) != len(slots):
        raise misfit(
            f"it is a stock optimizer's, with {len(values)} slots where {len(slots)} are needed"
        )
    header: dict[str, Any] = {
        "rule": rule_name(optimizer),
        "weights": [w.record() for w in stages.layout.weights],
    }
    calls = stock.header["open_calls"]
    if calls:
        header["window"] = {"calls": calls, "weight": float(calls)}
    arrays = {
        key_of(slot): value / calls if slot.name == "window" else value
        for slot, value in zip(slots, values)
        if calls or slot.name not in ("window", "largest")
    }
    return Archive(header, arrays)
