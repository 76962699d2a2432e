"""TensorFlow's quicker ways to do the engine's work on whole gradients."""

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from tfgradkit.backends.tensorflow.graphs import in_turn, inside_xla
from tfgradkit.core.weights import Weight
from tfgradkit.engine.norms import Arithmetic, Axes
from tfgradkit.engine.plan import Plan, Settings, main_device


def is_cpu(device: str | None) -> bool:
    return "CPU" in device if device else not tf.config.get_visible_devices("GPU")


def on(device: str | None) -> contextlib.AbstractContextManager[object]:
    return tf.device(device) if device and not inside_xla() else contextlib.nullcontext()


class _Arithmetic(Arithmetic):
    wide = "float64"

    def __init__(self, device: str | None) -> None:
        self.branches_on_numbers = is_cpu(device)  # A GPU's conditional waits for the host.
        self.loops_on_cpu = is_cpu(device)

    @property
    def branches_on_gradients(self) -> bool:  # type: ignore[override]
        return self.branches_on_numbers and not inside_xla()  # XLA would copy them.

    def on(self, device: str | None) -> contextlib.AbstractContextManager[object]:
        return on(device)

    def chunk_size(self, device: str | None) -> float:
        if not is_cpu(device):
            return super().chunk_size(device)
        return 2**18 if inside_xla() else 2**20  # Outside XLA each op has its overhead.

    def gated(self, values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.MulNoNan(x=values, y=factor)

    def half_squares(self, values: tf.Tensor, axes: Axes) -> tf.Tensor:
        if axes is None and values.dtype == tf.float32:  # TFLite has it for no other dtype.
            return tf.nn.l2_loss(values)
        return tf.reduce_sum(tf.square(values), axes) * 0.5

    def narrow_half_squares(self, values: tf.Tensor) -> tf.Tensor:
        """On a CPU, XLA would store the whole cast before it sums. This stores a 16th."""
        if not (inside_xla() and self.branches_on_numbers) or values.shape.num_elements() % 16:
            return super().narrow_half_squares(values)
        of_slice = super().narrow_half_squares
        slices = tf.reshape(values, [16, -1])
        (halves,) = in_turn(lambda i: [of_slice(tf.gather(slices, i))], 16, [tf.zeros([])])
        return tf.reduce_sum(halves)

    def norm(self, values: tf.Tensor, axes: Axes) -> tf.Tensor:
        # A copy in float64 is the quickest way where it is rare, fused away, or not needed.
        if self.branches_on_numbers or inside_xla() or values.dtype == tf.float64:
            return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(values, tf.float64)), axes))
        return super().norm(values, axes)


def new_plan(
    weights: Sequence[Weight], settings: Sequence[Settings] | None = None, stack: bool = True
) -> Plan:
    return Plan(weights, _Arithmetic(main_device(weights)), settings, stack)
