# Written by scripts/write_stubs.py.

from collections.abc import Sequence
from typing import Any

import keras

from tfgradkit.clipping import Clipper
from tfgradkit.optimizers.mixin import GradientMixin
from tfgradkit.optimizers.specs import WeightSpec

TWINS: dict[str, type[GradientMixin]]

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "Muon",
    "Nadam",
    "RMSprop",
    "ScheduleFreeAdamW",
]

class Adadelta(GradientMixin, keras.optimizers.Adadelta):
    """`keras.optimizers.Adadelta` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: float = 1e-07,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Adafactor(GradientMixin, keras.optimizers.Adafactor):
    """`keras.optimizers.Adafactor` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 0.001,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Adagrad(GradientMixin, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-07,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Adam(GradientMixin, keras.optimizers.Adam):
    """`keras.optimizers.Adam` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-07,
        amsgrad: bool = False,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class AdamW(GradientMixin, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Any = 0.004,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-07,
        amsgrad: bool = False,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Adamax(GradientMixin, keras.optimizers.Adamax):
    """`keras.optimizers.Adamax` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-07,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Ftrl(GradientMixin, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Lamb(GradientMixin, keras.optimizers.Lamb):
    """`keras.optimizers.Lamb` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-07,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Lion(GradientMixin, keras.optimizers.Lion):
    """`keras.optimizers.Lion` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.99,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Muon(GradientMixin, keras.optimizers.Muon):
    """`keras.optimizers.Muon` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        adam_beta_1: Any = 0.9,
        adam_beta_2: Any = 0.999,
        adam_weight_decay: Any = 0.004,
        epsilon: float = 1e-07,
        weight_decay: Any = 0.004,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        exclude_layers: Any = None,
        exclude_embeddings: bool = True,
        muon_a: float = 3.4445,
        muon_b: float = -4.775,
        muon_c: float = 2.0315,
        adam_lr_ratio: int = 1,
        momentum: Any = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float = 0.2,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class Nadam(GradientMixin, keras.optimizers.Nadam):
    """`keras.optimizers.Nadam` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-07,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class RMSprop(GradientMixin, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: float = 1e-07,
        centered: bool = False,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class SGD(GradientMixin, keras.optimizers.SGD):
    """`keras.optimizers.SGD` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...

class ScheduleFreeAdamW(GradientMixin, keras.optimizers.ScheduleFreeAdamW):
    """`keras.optimizers.ScheduleFreeAdamW` with the pipeline of `gk.GradientMixin`.

    It takes the original's arguments, and these.

    Args:
        clip: A clipper from `gk.clipping`, or a list of them, applied in order.
        max_consecutive_skips: An update that is not finite is skipped and counted. One more than
            this many in a row raises `tf.errors.InvalidArgumentError`, or on JAX
            `FloatingPointError`. `None`: never.
        weight_specs: `gk.WeightSpec`s, which give some weights their own settings.
        lazy: With a sparse gradient, update only its rows' slots and weights.
        slot_dtype: With `"int8"`, SGD, Adam, AdamW and Lion hold large slots in 8 bits.
    """

    def __init__(
        self,
        learning_rate: Any = 0.0025,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-08,
        warmup_steps: int = 0,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: Any = None,
        loss_scale_factor: Any = None,
        gradient_accumulation_steps: Any = None,
        name: Any = None,
        *,
        clip: Clipper | Sequence[Clipper] | None = None,
        max_consecutive_skips: int | None = 100,
        weight_specs: Sequence[WeightSpec] = (),
        lazy: bool = False,
        slot_dtype: str = "float32",
        **kwargs: Any,
    ) -> None: ...
