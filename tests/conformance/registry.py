"""Every optimizer, clipper, schedule and setting, each with an oracle from outside tfgradkit."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import keras
import numpy as np

import tfgradkit as gk
from tests.conformance.rates import RATES
from tfgradkit import clipping


@dataclasses.dataclass
class Case:
    rule: str = "SGD"
    shared: dict = dataclasses.field(default_factory=dict)  # Arguments that stock Keras takes too.
    own: Callable = dict  # Makes the arguments that only `gk` takes.
    clip: Callable = lambda: lambda grads, weights: grads  # Makes the oracle's clipper.
    rate: Callable = lambda step: 0.05
    lazy: bool = False  # Whether the table's rows that a batch does not use stay as they are.
    scheduled: dict = dataclasses.field(default_factory=dict)  # The oracle's settings, by step.
    shapes: tuple | None = None  # In place of the mode's.
    error: float = 0  # What the law's exceptions allow.
    strays: float = 0  # The share of a weight's entries that they may put beyond even that.


@keras.saving.register_keras_serializable("tests")
class SignMomentum(keras.optimizers.Optimizer):
    """A user's rule, which is not elementwise."""

    def build(self, variables):
        super().build(variables)
        self.momentums = [self.add_variable_from_reference(v, "momentum") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        momentum = self.momentums[self._get_variable_index(variable)]
        self.assign(momentum, 0.5 * momentum + gradient)
        size = keras.ops.mean(keras.ops.abs(momentum)) + 1e-3
        variable.assign_sub(learning_rate * momentum / size)


@keras.saving.register_keras_serializable("tests")
class SignMomentumTwin(gk.GradientMixin, SignMomentum):
    pass


@keras.saving.register_keras_serializable("tests")
class Center(clipping.Clipper):
    """A user's clipper, which would be wrong on a sparse gradient's rows alone."""

    def clip(self, grads, variables):
        return [g - keras.ops.mean(g) + 0.01 * w for g, w in zip(grads, variables)]


def classes(rule):
    if rule == "SignMomentum":
        return SignMomentumTwin, SignMomentum
    return getattr(gk.optimizers, rule), getattr(keras.optimizers, rule)


def norm(grads, p=2):
    return np.linalg.norm(np.concatenate([np.ravel(g) for g in grads]), p)


def cut(grads, limit, p=2):
    return [g * min(1, limit / norm(grads, p)) for g in grads]


def adaptive(grads, weights, axis):
    def one(g, w):
        within = tuple(i for i in range(g.ndim) if g.ndim < 2 or i != axis % g.ndim)
        g_norm, w_norm = (np.sqrt(np.sum(x * x, within, keepdims=True)) for x in (g, w))
        return g * np.minimum(1, 0.1 * np.maximum(w_norm, 1e-3) / np.maximum(g_norm, 1e-30))

    return [one(g, w) for g, w in zip(grads, weights)]


def auto_clip():
    norms = []

    def clip(grads, _):
        norms.append(norm(grads))
        return cut(grads, np.percentile(norms[-3:], 30))

    return clip


def z_clip():
    norms, state = [], {}

    def clip(grads, _):
        target = norm(grads)
        if len(norms) < 2:
            norms.append(target)
            state.update(mean=np.mean(norms), variance=np.var(norms))
            return grads
        deviation = state["variance"] ** 0.5
        if (z := (target - state["mean"]) / (deviation + 1e-6)) > 0.5:
            target = state["mean"] + 0.25 * deviation / z
        state["mean"] = 0.97 * state["mean"] + 0.03 * target
        state["variance"] = 0.97 * state["variance"] + 0.03 * (target - state["mean"]) ** 2
        return cut(grads, target)

    return clip


def skip_spikes():
    """As `SkipStepOptimizer` in OLMo-core."""
    norms = []

    def clip(grads, _):
        norms.append(norm(grads))
        earlier = norms[-5:-1]
        if len(earlier) >= 2 and norms[-1] - np.mean(earlier) > 6 * np.std(earlier, ddof=1):
            return None
        return grads

    return clip


def ada_gc(ratio=1.04, beta=0.99, warmup_steps=100, max_norm=1.0):
    """Algorithm 1 of the paper."""
    state = {"step": 0, "gamma": math.inf}

    def clip(grads, _):
        if warming := state["step"] < warmup_steps:
            grads = cut(grads, max_norm)
        else:
            grads = [cut([g], ratio * x)[0] for g, x in zip(grads, state["gamma"])]
        old, norms = state["gamma"], np.array([norm([g]) for g in grads])
        new = np.minimum(old, norms) if warming else beta * old + (1 - beta) * norms
        state.update(step=state["step"] + 1, gamma=new)
        return grads

    return clip


def falling(first, last):
    """A schedule, and its oracle."""
    schedule = keras.optimizers.schedules.PolynomialDecay(first, 4, last)
    return schedule, lambda step: first + (last - first) * step / 4


def scheduled(name, **ends):
    pairs = {key: falling(*x) for key, x in ends.items()}
    return Case(
        name,
        {key: 0.5 for key in ends if key == "momentum"} | {"use_ema": "ema_momentum" in ends},
        lambda: {key: schedule for key, (schedule, _) in pairs.items()},
        scheduled={key: oracle for key, (_, oracle) in pairs.items()},
    )


def scheduled_limit():
    limits = map(falling(2.0, 0.4)[1], itertools.count())
    return lambda grads, _: cut(grads, next(limits))


def packed(name, error, **shared):
    """A table and kernels that are stacked, alone, and grouped along their first axis."""
    specs = [gk.WeightSpec("", master_copy="int8")]
    return Case(
        name,
        shared,
        lambda: {"slot_dtype": "int8", "weight_specs": specs},
        shapes=((110, 40), (4100, 5), (2,), (110, 40), (2,), ()),
        error=error,
    )


def clipper(make, oracle=None, *, stateful=None):
    return Case(own=lambda: {"clip": make()}, clip=stateful or (lambda: oracle))


def schedule(make, rate):
    return Case(own=lambda: {"learning_rate": make()}, rate=rate)


def rule(name, **arguments):
    return Case(name, {"global_clipnorm": 1.0, **arguments})


_RULES = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion"]
_RULES += ["Muon", "Nadam", "RMSprop", "SGD", "ScheduleFreeAdamW"]
OPTIMIZERS = {name: rule(name) for name in _RULES}
OPTIMIZERS |= {
    "SignMomentum": rule("SignMomentum", weight_decay=0.1),
    "amsgrad": rule("Adam", amsgrad=True, weight_decay=0.1, use_ema=True, ema_momentum=0.5),
    "nesterov": Case(
        "SGD",
        {
            "momentum": 0.9,
            "nesterov": True,
            "clipvalue": 0.2,
            "use_ema": True,
            "ema_momentum": 0.5,
            "ema_overwrite_frequency": 2,
        },
    ),
    "centered": Case("RMSprop", {"centered": True, "momentum": 0.5, "clipnorm": 0.5}),
}

CLIPPERS = {
    "ClipByValue": clipper(
        lambda: clipping.ClipByValue(lower=-0.1, upper=0.3),
        lambda gs, _: [np.clip(g, -0.1, 0.3) for g in gs],
    ),
    "ClipByNorm": clipper(
        lambda: clipping.ClipByNorm(0.5, p=3), lambda gs, _: [cut([g], 0.5, 3)[0] for g in gs]
    ),
    "ClipByGlobalNorm": clipper(
        lambda: clipping.ClipByGlobalNorm(0.2, p=math.inf), lambda gs, _: cut(gs, 0.2, math.inf)
    ),
    "AdaptiveClip": clipper(
        lambda: clipping.AdaptiveClip(0.1), lambda gs, ws: adaptive(gs, ws, -1)
    ),
    "by rows": clipper(
        lambda: clipping.AdaptiveClip(0.1, axis=0), lambda gs, ws: adaptive(gs, ws, 0)
    ),
    "AutoClip": clipper(lambda: clipping.AutoClip(30, history=3), stateful=auto_clip),
    "ZClip": clipper(
        lambda: clipping.ZClip(z_threshold=0.5, warmup_steps=2, max_norm=None), stateful=z_clip
    ),
    "SkipSpikes": clipper(lambda: clipping.SkipSpikes(window=4), stateful=skip_spikes),
    "AdaGC": clipper(
        lambda: clipping.AdaGC(1.1, 0.5, 2, 0.5), stateful=lambda: ada_gc(1.1, 0.5, 2, 0.5)
    ),
    "scheduled limit": clipper(
        lambda: clipping.ClipByGlobalNorm(falling(2.0, 0.4)[0]), stateful=scheduled_limit
    ),
    "Clipper": clipper(Center, lambda gs, ws: [g - g.mean() + 0.01 * w for g, w in zip(gs, ws)]),
    "chain": clipper(
        lambda: [
            clipping.ClipByValue(0.3, include="kernel_a"),
            clipping.ClipByGlobalNorm(0.5, exclude="table"),
        ],
        lambda gs, _: [gs[0], *cut([np.clip(gs[1], -0.3, 0.3), *gs[2:]], 0.5)],
    ),
}

SCHEDULES = {name: schedule(*pair) for name, pair in RATES.items()}

SETTINGS = {
    "WeightSpec": Case(
        own=lambda: {
            "weight_specs": [
                gk.WeightSpec("kernel_a", learning_rate_scale=0.5, gradient_scale=1024.0),
                gk.WeightSpec("bias_b|table", weight_decay=0.25, gradient_dtype="float64"),
            ]
        },
        # For plain SGD, a weight's own rate and decay are a change of its gradient.
        clip=lambda: (
            lambda gs, ws: [gs[0] + 0.25 * ws[0], gs[1] / 2, *gs[2:4], gs[4] + 0.25 * ws[4], gs[5]]
        ),
    ),
    "lazy": Case(
        "Adam",
        {"weight_decay": 0.5},
        lambda: {"weight_specs": [gk.WeightSpec("table", lazy=True)]},
        lazy=True,
    ),
    "scheduled betas": scheduled(
        "AdamW", beta_1=(0.9, 0.1), beta_2=(0.5, 0.9), weight_decay=(0.5, 0.0)
    ),
    "scheduled momentum": scheduled("SGD", momentum=(0.9, 0.1), ema_momentum=(0.2, 0.8)),
    "variable momentum": Case(
        "RMSprop", {"momentum": 0.25}, lambda: {"momentum": keras.Variable(0.25)}
    ),
    "8-bit AdamW": packed("AdamW", 6e-3, weight_decay=0.1, global_clipnorm=1.0),
    "8-bit SGD": packed("SGD", 6e-3, momentum=0.9),
    # Where the momentum all but cancels the gradient, rounding it turns the step's sign.
    "8-bit Lion": dataclasses.replace(packed("Lion", 6e-3), strays=0.02),
}

CASES = OPTIMIZERS | CLIPPERS | SCHEDULES | SETTINGS
