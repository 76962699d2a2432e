"""`SkipSpikes` and `AdaGC`, against their authors' rules as the registry writes them in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import tfgradkit as gk
from tests.conformance.registry import ada_gc
from tests.support import STALLED, close, fit, mlp, regression, zeros
from tfgradkit.clipping import AdaGC, AutoClip, SkipSpikes


def skipped(norms, *clippers, wrap=lambda optimizer: optimizer, **arguments):
    optimizer, weight = wrap(gk.optimizers.SGD(0.0, clip=clippers, **arguments)), zeros()
    counts = [0]
    for norm in norms:
        optimizer.apply([optimizer.scale_loss(ops.convert_to_tensor(norm, "float32"))], [weight])
        counts.append(int(optimizer.skipped_steps))
    return np.flatnonzero(np.diff(counts)).tolist(), optimizer


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(6, 20), st.floats(1, 6), st.integers(-20, 12))
def test_it_skips_what_olmo_does(seed, window, sigmas, exponent):
    norms = np.exp(np.random.default_rng(seed).standard_t(3, 40).clip(-9, 9)) * 10.0**exponent
    expected = []
    for step, norm in enumerate(norms):
        earlier = norms[max(0, step - window) : step]
        if step + 1 >= window // 2 and norm - earlier.mean() > sigmas * earlier.std(ddof=1):
            expected.append(step)
    assert skipped(norms, SkipSpikes(sigmas, window))[0] == expected


def test_a_lasting_shift_is_soon_accepted_and_equal_norms_are_no_spike():
    steps, optimizer = skipped([0.3] * 128 + [30.0] * 10, SkipSpikes())
    assert steps == [128, 129, 130, 131]
    assert optimizer.last_skip == (128, [])


def test_a_nan_enters_no_history_and_a_spike_only_its_own():
    auto = AutoClip(history=9)
    with pytest.warns(UserWarning, match="skipped at step 2"):
        steps, _ = skipped([1.0, 2.0, np.nan, 99.0, 1.0], own := SkipSpikes(window=4), auto)
    assert steps == [2, 3]
    assert (int(own.state["seen"]), int(auto.state["count"])) == (4, 3)


def test_a_spike_lowers_no_loss_scale_and_a_run_of_them_stalls():
    scaler = gk.optimizers.LossScaleOptimizer
    steps, optimizer = skipped([1.0, 2.0, 99.0], SkipSpikes(window=4), wrap=scaler)
    assert (steps, float(optimizer.dynamic_scale)) == ([2], 2.0**15)
    with pytest.raises(STALLED, match="`SkipSpikes` saw a spike"):
        skipped([1.0, 2.0, 1e2, 1e4], SkipSpikes(window=4), max_consecutive_skips=1)
    with pytest.raises(ValueError, match="called alone"):
        SkipSpikes()([ops.ones(1)])


def test_ada_gc_follows_the_paper_with_its_defaults():
    random, clipper, oracle = np.random.default_rng(0), AdaGC(), ada_gc()
    for step in range(110):
        grads = [random.normal(size=n) * (50 if step == 105 else 0.4) for n in (3, 5)]
        close(clipper([ops.convert_to_tensor(g, "float32") for g in grads]), oracle(grads, None))
    with pytest.raises(ValueError, match="history for 2 gradients"):
        clipper([ops.ones(1)])


@pytest.mark.parametrize("silent_steps", [1, 3])
def test_a_first_gradient_of_zero_holds_no_limit_at_zero(silent_steps):
    clipper = AdaGC(ratio=2.0, warmup_steps=2)
    norms = [0.0] * silent_steps + [0.25, 0.25, 0.0, 9.0]
    clipped = [float(clipper([ops.convert_to_tensor(x)])[0]) for x in norms]
    close(np.array(clipped[silent_steps:]), np.array([0.25, 0.25, 0.0, 0.5]))


def test_ada_gcs_limits_stay_with_their_weights_when_a_layer_is_frozen(tmp_path):
    saved, loaded = (mlp(gk.optimizers.SGD(clip=AdaGC())) for _ in range(2))
    fit(saved)
    saved.save_weights(tmp_path / "run.weights.h5")
    loaded.layers[0].trainable = False
    loaded.optimizer.build(loaded.trainable_weights)
    with pytest.warns(UserWarning, match="not trained any more"):
        loaded.load_weights(tmp_path / "run.weights.h5")
    moves = []
    for model in (saved, loaded):
        model.optimizer.clip[0].warmup_steps = 0
        weights = model.weights[2:]
        before = [w.numpy() for w in weights]
        model.optimizer.build(model.trainable_weights)
        grads = [ops.full(w.shape, 100.0) for w in model.trainable_weights]
        model.optimizer.apply(grads, model.trainable_weights)
        moves.append([w.numpy() - old for w, old in zip(weights, before)])
    close(*moves)


@pytest.mark.parametrize("jit", [False, True])
def test_the_callback_reports_a_skipped_spike_and_the_clips(jit):
    x, y = regression(320)
    y[250] = 1e4
    clip = [SkipSpikes(window=32), AdaGC(warmup_steps=5)]
    stats = gk.GradientStatsCallback()
    logs = fit(mlp(gk.optimizers.SGD(clip=clip), jit_compile=jit), x, y, callbacks=[stats])
    ((spike),) = stats.spikes()
    assert (spike.batch, spike.skipped, logs["skipped_steps"]) == (31, True, [1])
    assert np.flatnonzero(stats.history()["skipped"]).tolist() == [31]
    assert stats.history()["clipped"][32:].any() and logs["clip_rate"][0] > 0
    assert np.max(stats.worst_batch()[1]) == 1e4
    findings = {finding.kind: finding.message for finding in stats.findings()}
    assert "non-finite" not in findings
    assert "example 2" in findings["spike"] and "`SkipSpikes` kept it" in findings["spike"]
