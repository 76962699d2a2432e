"""What is particular to a framework: variables, replicas, sparse tensors, graphs and kernels."""

from tfgradkit.backends import tensorflow as backend

__all__ = ["backend"]
