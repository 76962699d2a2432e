"""The engine alone: no optimizer, no variable, no back end's arithmetic, and no float64."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import tfgradkit as gk
from tests.stats.test_gradient_stats import noise, statistics
from tests.support import close
from tfgradkit.core.weights import Weight
from tfgradkit.engine import guard, loss_scale, window
from tfgradkit.engine.gradient import Gradient, Part
from tfgradkit.engine.moments import Estimates, Estimator, Sums
from tfgradkit.engine.norms import Arithmetic
from tfgradkit.engine.plan import Plan

SHAPES = [(2,), (3, 2), (2,), ()]
PLAN = Plan([Weight(None, "w", "w", shape, "float32") for shape in SHAPES], Arithmetic())
ZERO, ONE = ops.convert_to_tensor(0), ops.convert_to_tensor(1.0)


def gradient(flat, **fields):
    pieces = np.split(np.asarray(flat, "float32"), [2, 8, 10])
    arrays = [ops.convert_to_tensor(x.reshape(shape)) for x, shape in zip(pieces, SHAPES)]
    parts = [Part(g, g.stack([arrays[i] for i in g.positions])) for g in PLAN.groups]
    return Gradient(PLAN, parts, np.ones(4, bool), **fields)


def flat(gradient):
    return np.concatenate([np.ravel(part.values) for part in gradient.per_weight().values()])


def decide(gradient, *clippers, histories=None):
    return guard.decide(gradient, clippers, histories or [{}] * len(clippers), None, ZERO, ONE)


@given(st.integers(0, 99), st.sampled_from([1e-30, 1e-3, 1, 1e20]))
def test_norms_and_the_clip_keep_their_range_in_float32(seed, size):
    values = np.random.default_rng(seed).normal(size=11)
    decision, _ = decide(gradient(values * size), gk.clipping.ClipByGlobalNorm(min(size, 1) / 8))
    assert decision.gradient.norms.dtype == "float32"
    close(decision.gradient.norm() / size, np.linalg.norm(values))
    close(flat(decision.clipped) / min(size, 1), values / np.linalg.norm(values) / 8)
    assert decision.applied


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e20])
def test_a_fault_is_traced_to_its_weight_and_gated_to_zero(bad):
    decision, _ = decide(gradient(np.where(np.arange(11) == 9, bad, 1)))
    assert decision.skipped and not decision.applied
    assert PLAN.by_position(decision.faults()).tolist() == [False, False, True, False]
    close(flat(decision.clipped.settled(decision.applied)), np.zeros(11))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
def test_a_window_is_the_mean_by_counts(counts):
    pieces = noise(len(counts), 11)
    means = {group: ops.zeros(group.shape) for group in PLAN.groups}
    held = window.Window(ZERO, 0 * ONE, ops.zeros([3]), ops.zeros([4], "bool"), means, {})
    for piece, count in zip(pieces, counts):
        held = window.accumulate(
            PLAN, held, gradient(piece if count else piece * np.nan, count=count * ONE)
        )
    close(flat(window.content(PLAN, held, None)), np.average(pieces, 0, counts))


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_moments_follow_their_formulas(size):
    estimator, series = Estimator(0.9, True), noise(12, 11)
    sums = Sums(*[ops.zeros([4])] * 5, ops.ones([4]))
    means = {group: ops.zeros(group.shape) for group in PLAN.groups}
    for values in series:
        sums, changes, _ = estimator.advance(sums, means, {}, gradient(values * size), ONE > 0)
        means = {g: means[g] - x.rate * x.direction for g, x in changes.items()}
    estimates = estimator.estimates(sums, PLAN.by_group([2.0, 6.0, 2.0, 1.0]))
    result = Estimates(*map(ops.sum, estimates)).statistics().values()
    close([x / unit for x, unit in zip(result, (size, size**2, 1))], statistics(series, 0.9), 1e-4)


def test_a_veto_skips_but_enters_the_history_and_spares_the_loss_scale():
    class Veto:
        def transform(self, gradient, state, weights):
            return gradient.but(vetoed=ONE > 0), {"seen": state["seen"] + 1}

    for value, seen, scale in ((1, 1, 8), (np.nan, 0, 4)):
        decision, (history,) = decide(gradient([value] * 11), Veto(), histories=[{"seen": ZERO}])
        assert decision.skipped
        close(
            [history["seen"], loss_scale.adjust(8 * ONE, ZERO, decision, 9, 1.0)[0]], [seen, scale]
        )


@pytest.mark.parametrize("clipper", [gk.clipping.AutoClip(0, 3), gk.clipping.ZClip(0.9, 0.1, 1)])
def test_a_built_in_clipper_makes_and_changes_no_variable(clipper, monkeypatch):
    monkeypatch.setattr(keras.Variable, "__init__", None)
    state = {
        k: ops.convert_to_tensor(x, "int32" if x.dtype == int else "float32")
        for k, x in clipper.initial_state().items()
    }
    for size in (0.125, 9):
        clipped, state = clipper.transform(gradient([size] * 11), state, None)
    close(flat(clipped), [0.125] * 11)
