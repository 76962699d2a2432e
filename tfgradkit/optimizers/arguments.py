"""The mixin's settings, its config, and its learning rate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tfgradkit import _keras
from tfgradkit.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue, Clipper
from tfgradkit.core import checks
from tfgradkit.optimizers.choices import Choices
from tfgradkit.optimizers.specs import WeightSpec
from tfgradkit.optimizers.storage import Allocator

if TYPE_CHECKING:
    from keras.optimizers import Optimizer as _Optimizer
else:
    _Optimizer = object

_KERAS_CLIPPERS = {
    "clipnorm": ClipByNorm,
    "global_clipnorm": ClipByGlobalNorm,
    "clipvalue": ClipByValue,
}


def _list_of(kind: type, name: str, value: Any) -> list[Any]:
    items = list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]
    if not all(isinstance(item, kind) for item in items):
        example = (
            "gk.WeightSpec('bias')" if kind is WeightSpec else "gk.clipping.ClipByGlobalNorm(1.0)"
        )
        raise ValueError(
            f"`{name}` must be a {kind.__name__}, such as {example}, or a list of them. "
            f"Received: {name}={value!r}"
        )
    return items


class Arguments(_Optimizer):
    """The part of `GradientMixin` that takes, checks and saves its arguments."""

    def __init__(
        self,
        *args: Any,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if max_consecutive_skips is not None:
            max_consecutive_skips = checks.integer(
                "max_consecutive_skips", max_consecutive_skips, at_least=0
            )
        self.max_consecutive_skips = max_consecutive_skips
        self.clip = tuple(_list_of(Clipper, "clip", clip))
        self.weight_specs = tuple(_list_of(WeightSpec, "weight_specs", weight_specs))
        self.lazy = checks.flag("lazy", lazy)
        self._check_keras_arguments()
        self._choices = Choices()
        self._allocate = Allocator(self)
        self._rate_scale = self._allocate("schedule_scale", tf.float64, value=1)

    def _check_keras_arguments(self) -> None:
        for name in (*_KERAS_CLIPPERS, "weight_decay"):
            if isinstance(value := getattr(self, name), (int, float)):
                checks.number(name, value, at_least=0, infinite=name in _KERAS_CLIPPERS)
        if self.clip and self._keras_clippers():
            raise ValueError(
                "Give `clip`, or one of `clipnorm`, `global_clipnorm` and `clipvalue`, not both. "
                "To clip twice, pass a list as `clip`."
            )
        if self.loss_scale_factor is not None:
            checks.number("loss_scale_factor", self.loss_scale_factor, above=0)
        if self.gradient_accumulation_steps:
            checks.integer(
                "gradient_accumulation_steps", self.gradient_accumulation_steps, at_least=2
            )
        if self.use_ema:
            checks.number("ema_momentum", self.ema_momentum, at_least=0, at_most=1)
        if isinstance(rate := _keras.rate_source(self), keras.Variable):
            with tf.init_scope():
                checks.number("learning_rate", float(rate.numpy()), at_least=0)

    def _keras_clippers(self) -> list[Clipper]:
        # As in Keras, a limit of 0 means none.
        return [kind(getattr(self, x)) for x, kind in _KERAS_CLIPPERS.items() if getattr(self, x)]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As in Keras, and saved with the optimizer. Call it before the optimizer is built."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else var_names or []
        self._choices.exclude_from_decay(var_list or [], names)

    @property
    def iterations(self) -> keras.Variable:
        """The number of updates applied: not micro-batches, and not skipped updates."""
        return _keras.step_counter(self)

    @property
    def learning_rate(self) -> Any:
        """The next update's rate. Assigning a number to a schedule rescales the schedule."""
        return self._current_rate()

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if callable(value):
            _keras.set_rate_source(self, value)
            self._rate_scale.assign(1.0)
        elif isinstance(source := _keras.rate_source(self), keras.Variable):
            source.assign(value)
        else:
            wanted = checks.number("learning_rate", float(value), at_least=0)
            scheduled = float(self._scheduled_rate())
            if scheduled:
                self._rate_scale.assign(wanted / scheduled)
            elif wanted:
                raise ValueError(
                    f"The schedule gives 0 at step {int(self.iterations.numpy())}, so no rescaling "
                    f"makes it give {wanted}. Assign the rate after warm-up has begun."
                )

    def _current_rate(self) -> Any:
        source = _keras.rate_source(self)
        if isinstance(source, keras.Variable):
            return source
        rate = self._scheduled_rate()
        return rate * tf.cast(self._rate_scale, rate.dtype)

    def _scheduled_rate(self) -> tf.Tensor:
        source = _keras.rate_source(self)
        scheduled = isinstance(source, keras.optimizers.schedules.LearningRateSchedule)
        rate = source(tf.convert_to_tensor(self.iterations)) if scheduled else source()
        rate = tf.convert_to_tensor(rate, dtype_hint=keras.config.floatx())
        return rate if rate.dtype == tf.float64 else tf.cast(rate, tf.float32)

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            **super().get_config(),
            "clip": [serialize(clipper) for clipper in self.clip] or None,
            "max_consecutive_skips": self.max_consecutive_skips,
            "weight_specs": [serialize(spec) for spec in self.weight_specs],
            "lazy": self.lazy,
            "choices": self._choices.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        choices = Choices(**config.pop("choices", {}))
        for name in ("clip", "weight_specs"):
            config[name] = keras.saving.deserialize_keras_object(
                config.get(name) or [], custom_objects=custom_objects
            )
        optimizer = super().from_config(config, custom_objects)
        optimizer._choices = choices
        return optimizer
