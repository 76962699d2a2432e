"""Binarized MNIST and Omniglot, as `tf.data.Dataset`s and as arrays."""

try:
    import tensorflow  # noqa: F401
except ImportError as error:
    raise ImportError(
        "`gk.datasets` gives tf.data pipelines, so on any Keras backend it needs TensorFlow: "
        "pip install tensorflow"
    ) from error

from tfgradkit.datasets.binarization import binarize
from tfgradkit.datasets.mnist import load_mnist, mnist_arrays
from tfgradkit.datasets.omniglot import load_omniglot, omniglot_arrays
from tfgradkit.datasets.splits import Splits

__all__ = ["Splits", "binarize", "load_mnist", "load_omniglot", "mnist_arrays", "omniglot_arrays"]
