import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tfgradkit as gk
from tests.conformance.registry import Center, adaptive, cut
from tests.optimizers.test_packed import stepper
from tests.support import INTERFACES, close, rows, tf, through, zeros
from tfgradkit.clipping import (
    AdaptiveClip,
    AutoClip,
    ClipByGlobalNorm,
    ClipByNorm,
    ClipByValue,
    ZClip,
)

EVERY = [
    lambda **x: ClipByValue(0.5, **x),
    lambda **x: ClipByNorm(0.5, 1, **x),
    lambda **x: ClipByGlobalNorm(0.5, math.inf, **x),
    lambda **x: AdaptiveClip(0.1, axis=0, **x),
    lambda **x: AutoClip(20, 5, **x),
    lambda **x: ZClip(0.9, 2.0, 3, 0.5, **x),
]


@given(
    st.lists(
        arrays("float32", array_shapes(min_dims=0, max_side=4), elements=st.integers(-99, 99)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([1e-30, 1e-3, 1, 1e20, 1e35]),
    st.sampled_from([1, 1.5, 2, 7, math.inf]),
)
def test_norm_clippers_match_numpy_across_float32(grads, size, p):
    grads = [g + np.float32(0.5) for g in grads]
    scaled = [np.asarray(g * np.float32(size)) for g in grads]
    exact = [g.astype("float64") for g in grads]
    close([g / size for g in ClipByGlobalNorm(20 * size, p)(scaled)], cut(exact, 20, p))
    close([g / size for g in ClipByNorm(20 * size, p)(scaled)], [cut([g], 20, p)[0] for g in exact])


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("make", EVERY)
def test_none_stays_sparse_stays_and_dtypes_are_kept(make, interface):
    weights = [keras.Variable(np.ones(shape, "float32")) for shape in (2, (4, 2), 3)]
    sparse, half = (
        rows([3, 1, 3], [[1, 2], [3, 4], [5, 6]], 4),
        tf.constant([300, 300, 1], tf.float16),
    )
    clipper = make()
    result = through(interface, lambda: clipper([None, sparse, half], weights))()
    dense = make()([None, tf.convert_to_tensor(sparse), tf.cast(half, tf.float32)], weights)
    assert result[0] is None
    assert isinstance(result[1], tf.IndexedSlices)
    assert result[2].dtype == tf.float16
    close([tf.convert_to_tensor(result[1]), result[2]], dense[1:], 1e-3)


@pytest.mark.parametrize("make", [*EVERY, Center])
def test_unselected_weights_are_neither_clipped_nor_counted(make):
    weights = [keras.Variable([1.0, 1.0], name=name) for name in ("a", "b", "c")]
    grads = [tf.constant([3.0, 4.0]), tf.constant([1e3, 0.0]), tf.constant([0.0, 1e4])]
    clipper = make(include="a|b", exclude=weights[1])
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(clipper))
    for each in (clipper, copy):
        close(each(grads, weights), [*make()(grads[:1], weights[:1]), *grads[1:]])


def test_value_bounds_may_be_one_sided():
    close(ClipByValue(upper=1.0)([[-5.0, 5.0]]), [[-5, 1]])


def test_zero_gradients_stay_zero():
    for make in EVERY:
        close(make()([tf.zeros(2)], [zeros(2)]), [[0, 0]])


# From optax 0.2.9's `adaptive_grad_clip(0.3)`.
OPTAX = {
    (3,): [0.06448568, -0.2146841, -0.6322597],
    (2, 3): [0.2, -0.6332312, -0.5530908, 0.1920341, -0.2214006, -0.7099934],
    (2, 1, 2, 2): [
        0.2,
        -0.5555727,
        -0.1307287,
        1.281866,
        -0.02910001,
        -1.120194,
        0.1687708,
        0.1825497,
    ],
}


@pytest.mark.parametrize("shape", OPTAX)
def test_adaptive_clip_matches_optax(shape):
    index = np.arange(math.prod(shape), dtype="float32").reshape(shape)
    grad = np.cos(2 * index) * np.linspace(0.2, 3, shape[-1], dtype="float32")
    close(AdaptiveClip(0.3)([grad], [tf.Variable(index - 2)]), [np.reshape(OPTAX[shape], shape)])


def test_adaptive_clip_takes_units_along_the_last_axis_at_rank_three():
    grad = np.stack([np.full((2, 2), 10.0), np.full((2, 2), 0.1)], -1).astype("float32")
    close(AdaptiveClip(0.5)([grad], [tf.Variable(tf.ones([2, 2, 2]))])[0][0, 0], [0.5, 0.1])


@pytest.mark.parametrize("interface", INTERFACES)
def test_adaptive_clip_hands_on_the_right_norms_at_any_size(interface):
    random, shapes = np.random.default_rng(0), [(3,), (4, 2), (4, 2), (2, 3, 2)]
    start = [1e-3 * random.normal(size=shape).astype("float32") for shape in shapes]
    weights = [keras.Variable(x) for x in start]
    optimizer = gk.optimizers.SGD(1.0, 1e-30, clip=[AdaptiveClip(0.1), ClipByGlobalNorm(1e-4)])
    step = stepper(interface, optimizer, weights)
    for size in (1e-5, 1e-4, 1.0, 1e20, 1e37):
        grads = [size * random.normal(size=shape).clip(-3, 3) for shape in shapes]
        grads[2][:] = 1e-5  # A weight, and then a unit, that stay as they are.
        grads[1][:, 0] = 1e-5 if size < 1e30 else 0
        before = [weight.numpy().astype("float64") for weight in weights]
        step([grad.astype("float32") for grad in grads])
        moves = [-optimizer.slots(weight)["momentum"] for weight in weights]
        for move, expected in zip(moves, cut(adaptive(grads, before, -1), 1e-4)):
            close(move, expected, 1e-4, 1e-20)


@pytest.mark.parametrize("jit", [False, True])
def test_adaptive_clip_that_cuts_nothing_is_not_counted_as_clipping(jit):
    dense = keras.layers.Dense(64, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([4096]), dense])
    model.compile(gk.optimizers.SGD(0.0, clip=AdaptiveClip(1.0)), "mae", jit_compile=jit)
    for size, rate in ((0.1, 0), (1e3, 1)):
        x, stats = np.full((1, 4096), size, "float32"), gk.GradientStatsCallback()
        logs = model.fit(x, np.zeros((1, 64)), verbose=0, callbacks=[stats]).history
        assert logs["clip_rate"] == [rate]


@given(
    st.lists(st.sampled_from([0, 0.5, 1, 2, 3.25, 7, 1e30]), min_size=1, max_size=12),
    st.integers(0, 100),
    st.integers(1, 5),
)
def test_auto_clip_matches_numpy_percentile(norms, percentile, history):
    clipper = AutoClip(percentile, history)
    for seen, norm in enumerate(norms, 1):
        limit = np.percentile(norms[:seen][-history:], percentile)
        close(clipper([np.float32(norm)])[0], min(norm, limit))


# From the methods of github.com/bluorion-com/ZClip at 134344f, with alpha=0.9 and warmup_steps=4.
AUTHORS = {
    None: [1.0, 1.2, 0.8, 1.1, 1.05, 1.058555, 0.9, 1.243473, 1.043319, 1.0],
    1.15: [1.0, 1.15, 0.8, 1.1, 1.05, 1.058555, 0.9, 1.15, 1.043319, 1.0],
}


@pytest.mark.parametrize("cap", AUTHORS)
def test_z_clip_matches_its_authors_and_ignores_a_nan(cap):
    clipper, clipped = ZClip(0.9, warmup_steps=4, max_norm=cap), []
    for norm in [1.0, 1.2, 0.8, 1.1, 1.05, 5.0, 0.9, 1.5, 40.0, 1.0]:
        clipped += clipper([norm])
        clipper([np.nan])
    close(clipped, AUTHORS[cap])


@pytest.mark.parametrize(
    "make", [lambda: AutoClip(100, 2), lambda: ZClip(0.1, warmup_steps=2, max_norm=None)]
)
def test_a_history_recovers_from_a_huge_gradient(make):
    clipper = make()
    for grad in [[3e38] * 4] + [[1.0] * 4] * 100:
        result = clipper([grad])
    close(result, [[1] * 4])
    assert all(np.isfinite(variable.numpy()).all() for variable in clipper.state.values())


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_a_users_history_is_untouched_by_a_skip():
    class ByCount(gk.clipping.Clipper):
        def initial_state(self):
            return {"count": np.float32(0)}

        def clip(self, grads, variables):
            self.state["count"].assign_add(1)
            return [g / self.state["count"] for g in grads]

    weight, optimizer = zeros(), gk.optimizers.SGD(1.0, clip=ByCount())
    for grad in (1.0, np.nan, 1.0):
        optimizer.apply([grad], [weight])
    close(weight, -1.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ClipByValue(),
        lambda: ClipByValue(-1),
        lambda: ClipByValue(1, upper=2),
        lambda: ClipByValue(lower=1, upper=2),
        lambda: ClipByNorm(math.nan),
        lambda: ClipByNorm(0),
        lambda: ClipByGlobalNorm(1, p=0.5),
        lambda: ClipByGlobalNorm("1"),
        lambda: AdaptiveClip(-0.1),
        lambda: AdaptiveClip()([[1.0]]),
        lambda: AdaptiveClip(axis=2)([[[1.0]]], [zeros(1, 1)]),
        lambda: ClipByNorm(1, include="a")([[1.0]]),
        lambda: AutoClip(101),
        lambda: AutoClip(history=10**9),
        lambda: ZClip(alpha=1.5),
        lambda: ZClip(warmup_steps=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="`"):
        make()


def test_what_a_users_clipper_makes_of_an_absent_gradient_is_ignored():
    weights = [zeros(), keras.Variable(1000.0)]
    clip = [Center(), ClipByGlobalNorm(1.0)]
    optimizer = gk.optimizers.SGD(1.0, clip=clip, gradient_accumulation_steps=2)
    weights[0].assign(50.0)
    for _ in range(2):
        optimizer.apply([1.0, None], weights)
    close(weights, [49.5, 1000])


class Summing(gk.clipping.Clipper):
    """Gives the sum of the gradients so far."""

    def initial_state(self):
        return {"sum": np.float32(0)}

    def clip(self, grads, variables):
        return [self.state["sum"].assign_add(grads[0])]


@pytest.mark.parametrize("make", [gk.clipping.AutoClip, Summing])
def test_optimizers_that_share_a_clipper_each_have_their_own_history(make):
    clip, weights = make(), [tf.Variable(0.0), tf.Variable(0.0)]
    for weight, grad in zip(weights, (0.01, 100.0)):
        gk.optimizers.SGD(1.0, clip=clip).apply([grad], [weight])
    close(weights, [-0.01, -100])
