"""TensorFlow's fused kernels, for the Keras rules that one computes exactly, up to rounding.

Adagrad's kernel puts ε elsewhere, Nadam's is another rule, and RMSprop's needs a momentum slot.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import optimizers

from tfgradkit import _keras
from tfgradkit.backends.tensorflow.tensors import exactly_as

type Number = float | tf.Tensor


class Kernel(NamedTuple):
    op: Callable[..., object]
    slots: dict[str, str]  # From the op's argument to the name of Keras's slot.
    numbers: dict[str, Number]
    # The numbers with which a rate of 0 and a gradient of 0 change nothing, if there are any.
    idle: dict[str, float] | None = None
    flags: Mapping[str, bool] = {}

    def bind(
        self, dtype: tf.DType, rate: tf.Tensor, step: tf.Tensor, gate: tf.Tensor | None
    ) -> Callable[[tf.Variable, Mapping[str, keras.Variable], tf.Tensor], object]:
        """The update of one weight, from its slots and gradient. It idles if `gate` is false."""
        numbers = {name: exactly_as(x, dtype) for name, x in self.numbers.items()}
        rate, is_descent = tf.cast(rate, dtype), self.op is tf.raw_ops.ResourceApplyGradientDescent
        for name in numbers:
            if name.endswith("_power") and name.startswith("beta"):
                numbers[name] = tf.pow(numbers[name], tf.cast(step + 1, dtype))
        if "beta" in numbers:  # Ftrl's.
            numbers["l2"] += numbers.pop("beta") / (2 * rate)
        if gate is not None and self.idle:
            numbers |= {name: tf.where(gate, numbers[name], x) for name, x in self.idle.items()}
        numbers["alpha" if is_descent else "lr"] = rate

        def update(
            weight: tf.Variable, slots: Mapping[str, keras.Variable], grad: tf.Tensor
        ) -> object:
            handles = {key: _keras.backing(slots[x]).handle for key, x in self.slots.items()}
            gradient = {"delta" if is_descent else "grad": grad}
            return self.op(var=weight.handle, **handles, **gradient, **numbers, **self.flags)

        return update


def find_kernel(rule: keras.Optimizer) -> Kernel | None:
    """The kernel for one of Keras's own rules, with its settings as they are now."""
    raw = tf.raw_ops
    if isinstance(rule, optimizers.SGD):
        if isinstance(rule.momentum, int | float) and not rule.momentum:
            return Kernel(raw.ResourceApplyGradientDescent, {}, {}, idle={})
        slots, numbers = {"accum": "momentum"}, {"momentum": rule.momentum}
        flags = {"use_nesterov": bool(rule.nesterov)}
        return Kernel(raw.ResourceApplyKerasMomentum, slots, numbers, flags=flags)
    if isinstance(rule, optimizers.Adam | optimizers.Adamax):
        numbers = {"beta1": rule.beta_1, "beta2": rule.beta_2, "epsilon": rule.epsilon}
        idle, slots = dict.fromkeys(numbers, 1.0), {"m": "momentum", "v": "velocity"}
        numbers["beta1_power"] = rule.beta_1
        if isinstance(rule, optimizers.Adamax):
            return Kernel(raw.ResourceApplyAdaMax, {**slots, "v": "norm"}, numbers, idle)
        numbers["beta2_power"] = rule.beta_2
        if rule.amsgrad:
            slots["vhat"] = "velocity_hat"
            return Kernel(raw.ResourceApplyAdamWithAmsgrad, slots, numbers, idle)
        return Kernel(raw.ResourceApplyAdam, slots, numbers, idle)
    if isinstance(rule, optimizers.Adadelta):
        slots = {"accum": "accumulated_grad", "accum_update": "accumulated_delta_var"}
        numbers = {"rho": rule.rho, "epsilon": rule.epsilon}
        return Kernel(raw.ResourceApplyAdadelta, slots, numbers, dict.fromkeys(numbers, 1.0))
    if isinstance(rule, optimizers.RMSprop) and rule.momentum > 0:
        slots = {"ms": "velocity", "mom": "momentum"}
        numbers = {"rho": rule.rho, "momentum": rule.momentum, "epsilon": rule.epsilon}
        if rule.centered:
            slots["mg"] = "average_gradient"
            return Kernel(raw.ResourceApplyCenteredRMSProp, slots, numbers)
        return Kernel(raw.ResourceApplyRMSProp, slots, numbers)
    if isinstance(rule, optimizers.Ftrl):
        numbers = {
            "l1": rule.l1_regularization_strength,
            "l2": rule.l2_regularization_strength,
            "l2_shrinkage": rule.l2_shrinkage_regularization_strength,
            "lr_power": rule.learning_rate_power,
            "beta": rule.beta,
        }
        slots = {"accum": "accumulator", "linear": "linear"}
        return Kernel(raw.ResourceApplyFtrlV2, slots, numbers)
    return None
