"""Binarized MNIST and Omniglot, as `tf.data.Dataset`s and as arrays."""

from tfgradkit.datasets.binarization import binarize
from tfgradkit.datasets.mnist import load_mnist, mnist_arrays
from tfgradkit.datasets.omniglot import load_omniglot, omniglot_arrays
from tfgradkit.datasets.splits import Splits

__all__ = ["Splits", "binarize", "load_mnist", "load_omniglot", "mnist_arrays", "omniglot_arrays"]
