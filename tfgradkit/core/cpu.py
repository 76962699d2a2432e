"""Choices that speed a CPU up and would slow a GPU down. None changes a result."""

from __future__ import annotations

import os
from collections import deque

import tensorflow as tf

from tfgradkit.core.layout import Block

# Smaller tensors gain less from the cache than they lose by waiting.
_SMALLEST_QUEUED = 2**18


def is_the_device() -> bool:
    return not tf.config.get_visible_devices("GPU")


class Queue:
    """Makes XLA finish one large block before it starts the next, while it is still in the cache.

    XLA would run the first operation of every block, then the second of every block, and so on.
    It keeps only orders that data implies, so a block's gate is tied to an earlier result.
    """

    def __init__(self) -> None:
        self._done: deque[tf.Tensor] = deque()
        self._abreast = max(1, (os.cpu_count() or 1) // 2)

    def next_gate(self, block: Block, gate: tf.Tensor) -> tf.Tensor:
        if _is_queued(block) and len(self._done) >= self._abreast:
            return gate & self._done.popleft()
        return gate

    def finished(self, block: Block, result: tf.Tensor) -> None:
        if _is_queued(block):
            entry = result[(0,) * result.shape.rank]
            self._done.append(~((entry < 0) & (entry > 1)))  # Always true, which XLA does not see.


def _is_queued(block: Block) -> bool:
    return is_the_device() and tf.TensorShape(block.shape).num_elements() >= _SMALLEST_QUEUED
