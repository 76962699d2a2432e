"""What is particular to a framework: variables, replicas, sparse tensors, graphs and kernels."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.config.backend() == "tensorflow":
    from tfgradkit.backends import tensorflow as backend
elif keras.config.backend() == "jax":
    from tfgradkit.backends import jax as backend
else:
    raise ImportError(
        f"This part of tfgradkit is not supported on Keras's {keras.config.backend()!r} backend, "
        "where only `gk.schedules` and `gk.datasets` work. Set the environment variable "
        "KERAS_BACKEND to tensorflow or jax before importing Keras."
    )

__all__ = ["backend"]
