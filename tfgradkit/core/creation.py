"""Creating variables from inside a trace or a replica."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

T = TypeVar("T")


def eagerly(function: Callable[[], T], device: str | None = None) -> T:
    """Calls `function` outside every graph, replica, strategy scope and name scope.

    All of those belong to a thread, so a new thread has none. `tf.init_scope` leaves only graphs.
    """

    def on_device() -> T:
        with tf.device(device):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_device).result()
