import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfgradkit as gk
from tests.support import (
    INTERFACES,
    close,
    mirrored,
    rows,
    tf,
    through,
    zeros,
)


def moments(series, decay, debias):
    """The design's formulas, in float64, from a `[step, ...]` array."""
    series, count = np.asarray(series, "float64"), len(series)
    weights = (
        np.full(count, 1 / count)
        if decay is None
        else (1 - decay) * decay ** np.arange(count)[::-1]
    )
    m1, m2 = (np.tensordot(weights, x, 1) for x in (series, series**2))
    if not debias:
        return m1, m2 - m1**2, 0
    total = weights.sum()
    s = (weights**2).sum() / total**2
    return m1 / total, (m2 / total - (m1 / total) ** 2) / (1 - s), s


def statistics(series, decay=0.99, debias=True):
    mean, variance, s = moments(series, decay, debias)
    variance = variance.mean()
    r, lasting = (mean**2).mean() / variance, 0 if decay is None else (1 - decay) / (1 + decay)
    return [np.linalg.norm(series[-1]), variance, r - min(r, s) * (1 - lasting / s) if s else r]


def values(result):
    return [result[key] for key in ("grad_norm", "grad_variance", "grad_snr")]


def noise(steps, size, mean=1.0):
    return np.random.default_rng(0).normal(mean, 1, (steps, size)).astype("float32")


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("decay", "debias"), [(0.9, True), (0.9, False), (None, True), (None, False)]
)
def test_both_estimators_follow_their_formulas(interface, decay, debias):
    series, stats = noise(12, 10), gk.GradientStats(decay, debias, elementwise=True)
    update = through(
        interface, lambda g: stats.update([g[:3], None, g[3:6], tf.reshape(g[6:], [2, 2])])
    )
    for grad in series:
        update(tf.constant(grad))
    close(values(stats.result()), statistics(series, decay, debias))
    close(values(stats.per_variable()["2"]), statistics(series[:, 3:6], decay, debias))
    close(list(stats.moments()["2"]), list(moments(series[:, 3:6], decay, debias)[:2]))


def test_unit_noise_reads_one_from_the_second_step():
    debiased, plain, seen = gk.GradientStats(), gk.GradientStats(debias=False), {}
    snrs = []
    for step, grad in enumerate(noise(300, 40_000, 0.0), 1):
        debiased.update([grad]), plain.update([grad])
        if step in (1, 2, 10, 300):
            seen[step] = [stats.result()["grad_variance"] for stats in (debiased, plain)]
            snrs += [debiased.result()["grad_snr"]] * (step > 1)
    close(list(seen.values()), [[0, 0.0099], [1, 0.02], [1, 0.095], [1, 0.95]], 0.03, 0)
    for snr, sampling_error in zip(snrs, (1e-2, 2e-3, 2e-4)):
        close(snr, 0.01 / 1.99, 0, sampling_error)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_mean_a_thousand_times_the_noise_does_not_cancel_it(sparse):
    stats = gk.GradientStats()
    for grad in noise(200, 2000, 1000.0):
        stats.update([rows(range(2000), grad, 2000) if sparse else grad])
    close(values(stats.result())[1:], [1, 1e6], 0.02)


@settings(max_examples=8)
@given(
    st.sampled_from([0.01, 0.5, 0.99, None]),
    st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=8, max_size=12),
)
def test_sparse_gradients_give_the_dense_statistics(decay, id_lists):
    stats, series = gk.GradientStats(decay), []
    for step, ids in enumerate([[0, 0], *id_lists, [1], [1]]):
        grad = rows(ids, noise(20 + step, 2, 3.0)[step : step + len(ids)], 6)
        series.append(tf.convert_to_tensor(grad).numpy())
        stats.update([series[-1] if step == 8 else grad])
    close(values(stats.result()), statistics(series, decay), 1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_huge_gradients_leave_nothing_infinite_for_good(sparse):
    stats = gk.GradientStats(0.1)
    for grad in [[3e38] * 9, [-3e38] * 9, [np.nan] * 9, *noise(100, 9)]:
        stats.update([rows(range(9), grad, 9) if sparse else np.float32(grad)])
    close(values(stats.result()), statistics(noise(100, 9), 0.1), 1e-3)


@pytest.mark.parametrize("package", [gk, keras])
@pytest.mark.parametrize("interface", INTERFACES)
def test_attached_it_sees_the_unscaled_gradient_before_clipping(package, interface):
    weights, series = [zeros(3, name="a"), zeros(3, name="b")], noise(6, 6)
    optimizer = package.optimizers.LossScaleOptimizer(package.optimizers.SGD(clipvalue=0.1), 8.0)
    stats = gk.GradientStats().attach(optimizer).attach(optimizer.inner_optimizer)
    step = through(interface, lambda g: optimizer.apply([8 * g[:3], 8 * g[3:]], weights))
    for grad in series:
        step(tf.constant(grad))
    stats.detach()
    step(tf.ones(6))
    close(values(stats.result()), statistics(series))
    close(values(stats.result(exclude="a")), statistics(series[:, 3:]))
    close(values(stats.result(include=weights[0])), statistics(series[:, :3]))


def test_it_covers_all_parts_of_a_multi_optimizer():
    weights, series = [zeros(3, name="a"), zeros(3, name="b")], noise(6, 6)
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(gk.optimizers.SGD(), {"a": keras.optimizers.SGD()})
    )
    stats = gk.GradientStats().attach(optimizer)
    for grad in series:
        optimizer.apply([tf.constant(grad[:3]), tf.constant(grad[3:])], weights)
    close(values(stats.result()), statistics(series))


def test_a_stock_optimizer_that_never_holds_the_whole_gradient_is_refused():
    with mirrored().scope():
        replicated = keras.optimizers.Adam()
    for optimizer in (replicated, keras.optimizers.Adam(gradient_accumulation_steps=2)):
        with pytest.raises(ValueError, match="gk.optimizers.Adam"):
            gk.GradientStats().attach(optimizer)


def test_reset_starts_afresh_even_in_a_traced_step():
    stats, series = gk.GradientStats(), noise(8, 4)
    close(values(stats.result()), [0, 0, 0])
    update = tf.function(lambda g: stats.update([g]))
    update(series[0] * 100)
    stats.reset()
    for grad in series:
        update(grad)
    close(values(stats.result()), statistics(series))


@pytest.mark.parametrize("restore_first", [True, False])
def test_a_checkpoint_carries_it_to_another_layout(restore_first, tmp_path):
    series, first, second = noise(8, 4), gk.GradientStats(), gk.GradientStats()
    for grad in series[:5]:
        first.update([grad[:2], grad[2:]])
    path = tf.train.Checkpoint(stats=first).save(f"{tmp_path}/stats")
    optimizer = gk.optimizers.Lamb()
    if not restore_first:
        second.attach(optimizer), optimizer.build([zeros(2), zeros(2)])
    tf.train.Checkpoint(stats=second).restore(path).assert_consumed()
    close(values(second.result()), statistics(series[:5]))
    second.attach(optimizer), optimizer.build([zeros(2), zeros(2)])
    for grad in series[5:]:
        optimizer.apply([grad[:2], grad[2:]])
    close(values(second.result()), statistics(series))


def test_it_holds_one_float32_per_parameter():
    stats = gk.GradientStats()
    stats.update([tf.ones([300, 100], tf.float16), tf.ones(500)])
    assert sum(v.numpy().nbytes for v in stats.variables) <= 4 * 30_500 + 100


@pytest.mark.parametrize("decay", [-0.1, 1, 1.5, np.nan, "0.9"])
def test_a_bad_decay_is_refused(decay):
    for kind in (gk.GradientStats, gk.GradientStatsCallback):
        with pytest.raises(ValueError, match="decay"):
            kind(decay)


def test_a_gradient_that_was_none_at_first_needs_variables():
    unnamed, named, weights = gk.GradientStats(None), gk.GradientStats(None), [zeros(), zeros(2)]
    unnamed.update([1.0, None])
    with pytest.raises(ValueError, match="Pass `variables`"):
        unnamed.update([1.0, [1.0, 1.0]])
    for grads in ([1.0, None], [1.0, [1.0, 1.0]], [1.0, [3.0, 3.0]]):
        named.update(grads, weights)
    close(named.result()["grad_variance"], 4 / 3)
