"""Writing TensorBoard's files. `tf.summary.scalar` and its kin need the tensorboard package."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfgradkit.backends.tensorflow.graphs import eagerly


class SummaryWriter:
    def __init__(self, folder: str) -> None:
        self._file = eagerly(lambda: tf.summary.create_file_writer(folder))
        self.close = self._file.close

    def write(self, plugin: str, values: Mapping[str, np.ndarray], step: int) -> None:
        metadata = tf.compat.v1.SummaryMetadata()
        metadata.plugin_data.plugin_name = plugin
        with self._file.as_default():
            for tag, value in values.items():
                tf.summary.write(tag, value, step, metadata)
