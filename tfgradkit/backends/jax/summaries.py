"""Writing TensorBoard's files, without TensorFlow."""

import time
from collections.abc import Mapping

import numpy as np


class SummaryWriter:
    def __init__(self, folder: str) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError(
                "On JAX, `log_dir` needs TensorBoard: pip install tensorboard"
            ) from error
        self._file = EventFileWriter(folder)
        self.close = self._file.close

    def write(self, plugin: str, values: Mapping[str, np.ndarray], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_tensor_proto

        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            entry = event.summary.value.add(tag=tag, tensor=make_tensor_proto(value))
            entry.metadata.plugin_data.plugin_name = plugin
        self._file.add_event(event)
