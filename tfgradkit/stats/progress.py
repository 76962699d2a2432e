"""Keras sorts the logs by name, which would push `loss` off the end of the progress bar."""

from collections.abc import Callable, Collection

import keras

from tfgradkit import _keras
from tfgradkit._keras import Logs
from tfgradkit.core import holders


def put_last(model: keras.Model, keys: Collection[str]) -> None:
    """Has the bar of the model's `fit` show `loss` first, and `keys` last."""

    def order(item: tuple[str, object]) -> tuple[bool, bool]:
        return item[0] in keys, item[0] != "loss"

    def reordering(bar: keras.callbacks.ProgbarLogger, show: Callable[..., None]) -> object:
        def reordered(index: int, logs: Logs | None = None) -> None:
            _keras.forget_order(bar.progbar)
            show(index, dict(sorted((logs or {}).items(), key=order)))

        return reordered

    # A callback has no link to the others.
    for bar in holders.living(keras.callbacks.ProgbarLogger):
        if getattr(bar, "model", None) is model:
            for name in ("on_train_batch_end", "on_epoch_end"):
                setattr(bar, name, reordering(bar, getattr(type(bar), name).__get__(bar)))
