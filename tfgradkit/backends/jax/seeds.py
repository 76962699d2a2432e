"""Keeping the library's own traces and trial runs out of the user's random streams."""

import contextlib
import random
from collections.abc import Iterator


def restart_draws() -> None:
    random.seed(0)


@contextlib.contextmanager
def seeds_kept() -> Iterator[None]:
    """Keras takes new seeds from Python's generator. JAX has none of its own."""
    python = random.getstate()
    try:
        yield
    finally:
        random.setstate(python)
