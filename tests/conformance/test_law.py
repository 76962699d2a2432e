"""However a batch is split, stored or compiled, the weights move as from one dense gradient."""

import dataclasses
import functools
import inspect
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfgradkit as gk
from tests.conformance import registry
from tests.conformance.harness import BATCH, STEPS, Mode, expected, without_strays
from tests.support import ON_JAX, close

if ON_JAX:
    from tests.conformance.on_jax import FURTHER_MODES, MODES, SCHEDULE_MODES, Run
else:
    from tests.conformance.on_tensorflow import FURTHER_MODES, MODES, SCHEDULE_MODES, Run

pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")

PAIRS = [
    (case, mode)
    for case in registry.CASES
    for mode in (SCHEDULE_MODES if case in registry.SCHEDULES else MODES)
    if case != "lazy" or MODES[mode].sparse
]
PAIRS += [("lazy", name) for name, mode in FURTHER_MODES.items() if mode.sparse]
PAIRS += [(case, mode) for case in ("amsgrad", "AutoClip") for mode in FURTHER_MODES]
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11}


@functools.cache
def oracle(case, shapes):
    return expected(registry.CASES[case], shapes)


def check(case, mode, folder):
    mode = dataclasses.replace(mode, shapes=registry.CASES[case].shapes or mode.shapes)
    actual = Run(registry.CASES[case], mode).whole(folder)
    actual = without_strays(registry.CASES[case], actual, oracle(case, mode.shapes))
    # Muon's orthogonalization magnifies rounding.
    tolerance = ROUNDING.get(mode.dtype, 1e-3 if case == "Muon" else 5e-5)
    absolute = registry.CASES[case].error or (1e-4 if case == "Muon" else 5e-6)
    close(actual, oracle(case, mode.shapes), tolerance * 1.01, absolute)


def sampled(pairs):
    """The sample has each case in one mode, by turns, and each mode at least once."""
    chosen = set()
    for turn, case in enumerate(registry.CASES):
        own = [pair for pair in pairs if pair[0] == case]
        chosen.update(own[turn % len(own) :][:1] if own else [])
    modes = {mode for _, mode in chosen}
    chosen.update({pair[1]: pair for pair in pairs if pair[1] not in modes}.values())
    return [pytest.param(*x, marks=() if x in chosen else pytest.mark.slow) for x in pairs]


@pytest.mark.parametrize(("case", "mode"), sampled(PAIRS))
def test_law(case, mode, tmp_path):
    check(case, (MODES | FURTHER_MODES)[mode], tmp_path)


def test_the_lazy_case_differs_from_the_dense_one():
    lazy = registry.CASES["lazy"]
    dense = expected(dataclasses.replace(lazy, lazy=False))
    assert np.abs(expected(lazy)[0] - dense[0]).max() > 0.01


def test_the_spike_case_has_a_spike():
    assert expected(registry.CASES["SkipSpikes"])[-1] == STEPS - 1


def test_every_public_class_is_registered():
    public = {
        name
        for package in (gk.optimizers, gk.clipping, gk.schedules)
        for name in package.__all__
        if inspect.isclass(getattr(package, name))
    }
    # The modes use the scaler, and every twin and schedule subclasses the other two.
    assert public - set(registry.CASES) == {
        "LossScaleOptimizer",
        "GradientMixin",
        "Schedule",
    }


@st.composite
def modes(draw):
    replicated, window = draw(st.booleans()), draw(st.integers(1, 3))
    pieces = window * (1 + (replicated and not ON_JAX))
    cuts = sorted(draw(st.lists(st.integers(0, BATCH), min_size=pieces - 1, max_size=pieces - 1)))
    shape = st.lists(st.integers(1, 3), max_size=3).map(tuple)
    return Mode(
        "function" if replicated else draw(st.sampled_from(["eager", "function", "xla"])),
        replicated=replicated,
        window=window,
        sizes=tuple(np.diff([0, *cuts, BATCH]).tolist()),
        sparse=draw(st.booleans()),
        scaling=draw(st.sampled_from([None, "fixed", "gk"])),
        spoiled=draw(st.booleans()),
        resume=draw(st.sampled_from([".keras", ".weights.h5", *[".ckpt"] * (not ON_JAX)])),
        resume_at=draw(st.integers(0, STEPS * window)),
        shapes=(
            (draw(st.integers(1, 20)), draw(st.integers(1, 3))),
            *(draw(shape) for _ in range(5)),
        ),
    )


@settings(max_examples=4 if ON_JAX else 8)
@given(st.sampled_from(["amsgrad", "Adagrad", "Nadam", "ZClip", "Lamb"]), modes())
def test_law_on_drawn_modes(case, mode):
    with tempfile.TemporaryDirectory() as folder:
        check(case, mode, folder)
