"""Keeping the library's own traces and trial runs out of the user's random streams."""

import contextlib
import random
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager.context import context

_OWN_SEEDS = random.Random(0)


def shift_graph_seed(offset: int) -> None:
    """Seeded `tf.random` ops start again in each graph, so a second one needs another seed."""
    graph = tf.compat.v1.get_default_graph()
    if offset and not tf.executing_eagerly() and graph.seed is not None:
        graph.seed += offset


def restart_draws() -> None:
    """Has eager code in a new thread draw the same numbers each time."""
    random.seed(0)
    tf.random.set_seed(0)


@contextlib.contextmanager
def seeds_kept() -> Iterator[None]:
    """Within it, Keras and TensorFlow take their seeds from generators other than the user's."""
    python, own = random.getstate(), vars(context())
    eager = {name: own.get(name) for name in ("_seed", "_rng")}
    own["_rng"] = _OWN_SEEDS
    try:
        yield
    finally:
        random.setstate(python)
        own.update(eager)
