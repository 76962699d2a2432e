import warnings

import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.support import (
    INTERFACES,
    ON_JAX,
    STALLED,
    close,
    fit,
    mlp,
    regression,
    tensorflow_only,
    tf,
    through,
    zeros,
)

SGD, NAN = gk.optimizers.SGD, float("nan")
Stalled = STALLED
quiet = pytest.mark.filterwarnings("ignore:An update was skipped")


def stepper(interface, optimizer, weights):
    step = through(interface, lambda grads: optimizer.apply(grads, weights))
    return lambda *grads: step([tf.constant(g, w.dtype) for g, w in zip(grads, weights)])


@quiet
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_skip_changes_nothing_and_is_counted(interface):
    weights = [zeros(2, name="w"), zeros(2, name="w"), zeros(3, dtype="float16")]
    clip = [gk.clipping.ClipByValue(9.0), gk.clipping.AutoClip(), gk.clipping.ZClip()]
    optimizer = gk.optimizers.Nadam(0.1, weight_decay=0.1, use_ema=True, clip=clip)
    stats = gk.GradientStats().attach(optimizer)
    step = stepper(interface, optimizer, weights)
    step([1, 2], [3, 4], [5, 6, 7])
    assert optimizer.last_skip is None
    state = [*weights, *stats.variables, *(v for v in optimizer.variables if "skip" not in v.name)]
    before = [v.numpy() for v in state]
    for bad in (NAN, np.inf):
        step([1, 2], [3, bad], [5, 6, 7])
    close(state, before, 0)
    assert (int(optimizer.iterations), int(optimizer.skipped_steps)) == (1, 2)
    assert optimizer.last_skip == (1, ["w#2"])


@pytest.mark.parametrize("interface", INTERFACES)
def test_the_first_skip_warns_and_one_too_many_raises(interface):
    optimizer = SGD(1.0, max_consecutive_skips=2)
    step = stepper(interface, optimizer, [zeros(name="fine"), zeros(name="broken")])

    def checked(grad):
        step(1.0, grad)
        if interface == "xla":
            optimizer.raise_if_stalled()

    with pytest.warns(UserWarning, match="skipped at step 0.*'broken'"):
        checked(NAN)
    for grad in (NAN, 1.0, NAN, NAN):
        checked(grad)
    with pytest.raises(Stalled, match="3 updates in a row.* in .?'broken.?'"):
        checked(NAN)
    checked(1.0)
    optimizer.raise_if_stalled()
    assert (int(optimizer.iterations), int(optimizer.skipped_steps)) == (2, 5)


@quiet
def test_under_xla_a_stall_that_has_passed_is_still_reported():
    optimizer = SGD(1.0, max_consecutive_skips=0)
    step = stepper("xla", optimizer, [zeros()])
    step(NAN), step(1.0)
    with pytest.raises(Stalled):
        optimizer.raise_if_stalled()


@quiet
@pytest.mark.parametrize(("jit", "callback"), [(False, False), (True, False), (True, True)])
def test_fit_raises_on_a_stall(jit, callback):
    model = mlp(SGD(max_consecutive_skips=2), jit_compile=jit)
    x, y = regression()
    with pytest.raises(Stalled, match="kernel"):
        fit(model, x * NAN, y, epochs=3, callbacks=[gk.GradientStatsCallback()] * callback)
    assert int(model.optimizer.skipped_steps) == (4 if jit or ON_JAX else 3)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("size", "dtype"), [(1e20, "float32"), (2e38, "float32"), (300, "float16")]
)
@pytest.mark.parametrize("argument", ["global_clipnorm", "clipnorm"])
def test_a_huge_finite_gradient_is_clipped_to_the_limit(interface, size, dtype, argument):
    weight = zeros(4, dtype=dtype)
    stepper(interface, SGD(1.0, **{argument: 1.0}), [weight])([size] * 4)
    close(weight, [-0.5] * 4)


def test_a_tiny_gradient_is_clipped_to_a_tinier_limit():
    weight = zeros(4)
    SGD(1.0, global_clipnorm=1e-31).apply([[1e-30] * 4], [weight])
    close(weight, [-5e-32] * 4, absolute=0)


def test_a_gradient_whose_square_overflows_is_skipped():
    weights, optimizer = [zeros(name="small"), zeros(name="huge")], gk.optimizers.Adam()
    with pytest.warns(UserWarning, match="in 'huge'"):
        optimizer.apply([1.0, 1e20], weights)
    close([*weights, optimizer.skipped_steps], [0, 0, 1])


@tensorflow_only
def test_dtypes_mix_in_one_global_norm():
    weights = [zeros(dtype=dtype) for dtype in ("float16", "float32", "float64")]
    stepper("function", SGD(1.0, global_clipnorm=1.5), weights)(2, 4, 4)
    close(weights, [-0.5, -1, -1])


def test_an_average_that_never_began_does_not_replace_the_weights():
    weight, optimizer = keras.Variable(3.0), SGD(use_ema=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer.apply([NAN], [weight])
    optimizer.finalize_variable_values([weight])
    close(weight, 3)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("bad", [NAN, np.inf])
@quiet
def test_clipping_by_value_hides_nothing_that_is_not_finite(interface, bad):
    weights, optimizer = [zeros(name="sound"), zeros(2, name="bad")], SGD(1.0, clipvalue=1.0)
    stepper(interface, optimizer, weights)(5.0, [5.0, bad])
    close([*weights, optimizer.skipped_steps], [0, [0, 0], 1])
    assert optimizer.last_skip.paths == ["bad"]


def test_a_rate_that_is_not_finite_skips():
    weight, optimizer = zeros(), SGD(lambda: NAN)
    with pytest.warns(UserWarning, match="rate was not finite"):
        optimizer.apply([1.0], [weight])
    close([weight, optimizer.skipped_steps], [0, 1])


@quiet
@pytest.mark.parametrize(
    ("clip", "skips"),
    [
        (gk.clipping.ClipByValue(1.0), 0),
        (gk.clipping.ClipByValue(1e30), 1),
        (gk.clipping.ClipByValue(upper=1.0), 0),
        (gk.clipping.ClipByValue(lower=-1.0), 1),
        (gk.clipping.ClipByValue(1.0, exclude="huge"), 1),
        (gk.clipping.AdaptiveClip(), 0),
        (gk.clipping.AdaptiveClip(exclude="huge"), 1),
    ],
)
def test_it_is_the_clipped_gradient_that_must_be_small_enough_to_square(clip, skips):
    optimizer = SGD(1.0, clip=clip)
    optimizer.apply([1.0, 1e20], [zeros(name="small"), zeros(name="huge")])
    assert int(optimizer.skipped_steps) == skips


@pytest.mark.parametrize("on_cpu", [True, False])
@tensorflow_only
def test_the_programs_for_cpu_and_gpu_agree_on_large_tensors(on_cpu, monkeypatch):
    monkeypatch.setattr("tfgradkit.backends.tensorflow.arithmetic.is_cpu", lambda _: on_cpu)
    weights, optimizer = [zeros(512, 512) for _ in range(4)], SGD(1.0, 0.5, global_clipnorm=1024.0)
    stats = gk.GradientStats(None).attach(optimizer)
    step = stepper("function", optimizer, weights)
    with pytest.warns(UserWarning, match="skipped"):
        step(*np.full((4, 512, 512), NAN))
    for size in (0.5, 1e19):
        step(*np.full((4, 512, 512), size))
    close(weights, [np.full((512, 512), -1.75)] * 4)
    close(stats.result()["grad_variance"], 5e37)


class Spoiling(gk.clipping.Clipper):
    def __init__(self, value):
        super().__init__(include="broken")
        self.value = value

    def clip(self, grads, variables):
        return [g * self.value for g in grads]


@quiet
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("value", [NAN, np.inf])
def test_a_later_clipper_cannot_hide_what_an_earlier_one_spoiled(interface, value):
    weights = [zeros(2, name="fine"), zeros(2, name="broken")]
    optimizer = SGD(1.0, clip=[Spoiling(value), gk.clipping.ClipByValue(1.0)])
    stepper(interface, optimizer, weights)([1, 1], [1, 1])
    close(weights, [[0, 0], [0, 0]])
    assert optimizer.last_skip == (0, ["broken"])


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_float16_weight_stops_at_its_largest_value(interface):
    weight = zeros(2, dtype="float16")
    stepper(interface, SGD(10.0), [weight])([6e4, -6e4])
    close(weight, [-65504, 65504])
