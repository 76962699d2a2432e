"""Slots and master copies in 8 bits."""

import keras
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import tfgradkit as gk
from tests.conformance.registry import SignMomentumTwin
from tests.support import ON_JAX, close, tensorflow_only, tf, through
from tfgradkit.backends import backend
from tfgradkit.engine import packing

BOTH_FORMS = {"slot_dtype": "int8", "weight_specs": [gk.WeightSpec("", master_copy="int8")]}
INTERFACES = ["eager", "xla"] if ON_JAX else ["eager", "function", "xla"]
pytestmark = pytest.mark.filterwarnings("ignore:An update was skipped")


def rounded_to_8_bits(values, axis, of_squares, offset=0.5):
    """The paper's formulas, a group at a time. It has an `offset` of a half."""
    values = np.moveaxis(np.array(values, np.float64), axis, -1)
    for start in range(0, values.shape[-1], 32):
        group = values[..., start : start + 32]
        group[:] = np.sqrt(group) if of_squares else group
        scale = np.maximum(np.abs(group).max(-1, keepdims=True), 1e-300)
        x = group / scale
        if of_squares:
            group[:] = (np.maximum(np.floor(255 * x + offset), x > 0) / 255 * scale) ** 2
        else:
            z = np.trunc(127 * 2 * x / (1 + np.abs(x)) + np.sign(x) * offset) / 127
            group[:] = z / (2 - np.abs(z)) * scale
    return np.moveaxis(values, -1, axis)


def nearly_all_close(actual, expected, absolute=0):
    """A value at the edge between two codes may round either way."""
    actual = np.asarray(actual, np.float64)
    assert np.isclose(actual, expected, 2e-4, absolute).mean() > 0.99
    assert np.abs(actual - expected).max() <= 0.1 * np.abs(expected).max()


def stepper(interface, optimizer, weights):
    optimizer.build(weights)
    if not ON_JAX:
        step = through(interface, lambda grads: optimizer.apply(grads, weights))
        return lambda grads: step(list(map(tf.constant, grads)))
    if interface == "eager":
        return lambda grads: optimizer.apply(list(map(ops.convert_to_tensor, grads)), weights)
    import jax

    pure = jax.jit(optimizer.stateless_apply)

    def step(grads):
        state = [[x.value for x in group] for group in (optimizer.variables, weights)]
        new = pure(state[0], grads, state[1])
        for variable, value in zip([*weights, *optimizer.variables], [*new[0], *new[1]]):
            variable.assign(value)

    return step


@pytest.fixture
def small_chunks(monkeypatch):
    kind = type(backend.new_plan([]).arithmetic)
    monkeypatch.setattr(kind, "chunk_size", lambda *_: 1000)


@settings(max_examples=10)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3).map(tuple),
    st.booleans(),
    st.integers(-15, 15),
)
def test_packing_follows_the_papers_formulas(shape, of_squares, exponent):
    values = np.random.default_rng(0).standard_t(2, (20, *shape)) * 10.0**exponent
    values = (values**2 if of_squares else values).astype("float32")
    axis = packing.group_axis(values.shape)
    packed = packing.pack(ops.convert_to_tensor(values), axis, of_squares)
    unpacked = packing.unpack(*packed, axis)
    nearly_all_close(unpacked, rounded_to_8_bits(values, axis, of_squares), 1e-37)


@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.bfloat16, 8), (np.float16, 11)])
def test_a_residual_adds_8_bits_and_never_changes_its_weight(dtype, bits):
    every = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        every = every[np.isfinite(every) & ((np.abs(every) > 1e-30) | (every == 0))]
    for residual in (-127, 127):  # Whatever was left from before an assignment.
        residuals = ops.convert_to_tensor(np.full(every.shape, residual, "int8"))
        value = packing.with_residual(ops.convert_to_tensor(every), residuals)
        np.testing.assert_array_equal(np.asarray(value).astype(dtype), every)
    values = (np.random.default_rng(0).normal(size=10_000) * np.logspace(-7, 4, 10_000)).astype("f")
    rounded = ops.convert_to_tensor(values.astype(dtype))
    back = packing.with_residual(rounded, packing.residual(ops.convert_to_tensor(values), rounded))
    close(back, values, 2.0 ** -(bits + 7), 2.0**-32 if dtype is np.float16 else 0)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("interface", "rule", "arguments"),
    [
        *((interface, "AdamW", {"weight_decay": 0.1}) for interface in INTERFACES),
        ("xla", "Adam", {"amsgrad": True}),
        ("eager", "SGD", {"momentum": 0.9, "nesterov": True}),
        ("eager", "Lion", {}),
    ],
)
def test_a_step_is_keras_own_on_slots_rounded_after_each(interface, rule, arguments):
    random, shapes = np.random.default_rng(0), [(401, 45), (4100, 2)]  # Each leaves a last chunk.
    first = [random.normal(size=shape).astype("float32") for shape in shapes]
    ours, theirs = ([keras.Variable(x) for x in first] for _ in range(2))
    optimizer = getattr(gk.optimizers, rule)(0.1, **arguments, clipnorm=9.0, slot_dtype="int8")
    stock = getattr(keras.optimizers, rule)(0.1, **arguments, clipnorm=9.0)
    step = stepper(interface, optimizer, ours)
    for offset in (np.array([0, 987, 377]) + 0.5) / 1597:
        grads = [random.normal(size=shape).astype("float32") for shape in shapes]
        step(grads)
        step([x * np.nan for x in grads])
        stock.apply(list(map(ops.convert_to_tensor, grads)), theirs)
        for slot in stock.variables[2:]:
            axis = int(slot.shape == shapes[0])
            slot.assign(rounded_to_8_bits(slot.numpy(), axis, "velocity" in slot.name, offset))
    for weight, expected in zip(ours, theirs):
        nearly_all_close(weight.numpy(), expected.numpy(), 1e-5)
    nearly_all_close(optimizer.slots(ours[0])["momentum"], stock.variables[2].numpy(), 1e-9)


@tensorflow_only
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("interface", ["eager", "xla"])
def test_so_is_a_gpus(interface, monkeypatch):
    monkeypatch.setattr("tfgradkit.backends.tensorflow.arithmetic.is_cpu", lambda _: False)
    test_a_step_is_keras_own_on_slots_rounded_after_each(interface, "SGD", {"momentum": 0.9})


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_below_a_weights_rounding_add_up(interface, dtype):
    weight = keras.Variable("ones", (600, 32), dtype)
    rate = {"bfloat16": 2.0**-12, "float16": 2.0**-15}[dtype]  # A 16th of the gap below 1.
    step = stepper(interface, gk.optimizers.Lion(rate, **BOTH_FORMS), [weight])
    for _ in range(16):
        step([np.ones(weight.shape, dtype)])
    close(weight, np.full(weight.shape, 1 - 16 * rate), 0)
    weight.assign(ops.zeros(weight.shape, dtype))
    step([np.ones(weight.shape, dtype)])
    close(weight, np.full(weight.shape, -rate), 0)


def test_adamw_holds_under_half_of_stocks_bytes_and_makes_nothing_large_in_float32(monkeypatch):
    weights = [keras.Variable("ones", shape, "bfloat16") for shape in [(512, 256), (256,)]]
    made, construct = [], keras.Variable.__init__

    def noting(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        made.append((self.dtype, int(np.prod(self.shape))))

    monkeypatch.setattr(keras.Variable, "__init__", noting)
    optimizer = gk.optimizers.AdamW(**BOTH_FORMS)
    optimizer.build(weights)
    assert max(size for dtype, size in made if dtype == "float32") == 512 * 256 // 32
    held = sum(x.numpy().nbytes for x in [*weights, *weights, *optimizer.variables])
    assert 7.25 < held / (513 * 256) < 7.3
    assert {x.dtype for x in optimizer.variables if x.shape == (256,)} == {"float32"}


def test_a_dead_unit_stays_finite_and_comes_to_rest():
    random, weight = np.random.default_rng(0), keras.Variable("zeros", (128, 32))
    step = stepper("xla", gk.optimizers.Adam(0.01, slot_dtype="int8"), [weight])
    for count in range(400):
        grad = random.normal(size=weight.shape).astype("float32")
        if count >= 10:
            grad[:, 0] = grad[0] = 0  # Among live neighbours, and a whole group.
        if count == 200:
            before = weight.numpy()
        step([grad])
    moved = np.abs(weight.numpy() - before)
    assert max(moved[0].max(), moved[:, 0].max()) < 1e-6 < moved[1:, 1:].mean()


@tensorflow_only
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(("width", "window"), [(40, None), (40, 2), (4, None)])
def test_a_lazy_table_changes_only_the_rows_used(interface, width, window):
    table = keras.Variable("zeros", (1100, width), "bfloat16")
    optimizer = gk.optimizers.Adam(
        0.25, lazy=True, gradient_accumulation_steps=window, **BOTH_FORMS
    )
    step = through(interface, lambda ids: optimizer.apply([rows_at(ids, width)], [table]) and None)
    for ids in ([3, 3], [5, 3]):
        for _ in range(window or 1):
            step(tf.constant(ids))
    for _ in range(window or 1):
        before = table.numpy()
        step(tf.constant([7, 7]))
    changed = (table.numpy() != before).any(1)
    assert np.flatnonzero(changed).tolist() == [7]
    assert np.flatnonzero(table.numpy().any(1)).tolist() == [3, 5, 7]


def rows_at(ids, width):
    return tf.IndexedSlices(tf.ones([2, width], tf.bfloat16), ids, tf.constant([1100, width]))


def model_with(optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(n, dtype="bfloat16") for n in (70, 1)]
    model = keras.Sequential([keras.Input([64]), *layers])
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_weights)
    return model


def train(model, seeds):
    for seed in seeds:
        random = np.random.default_rng(seed)
        grads = [random.normal(size=w.shape).astype("float32") for w in model.trainable_weights]
        model.optimizer.apply(list(map(ops.convert_to_tensor, grads)), model.trainable_weights)
    return [x.numpy() for x in (*model.weights, *model.optimizer.variables)]


def reloaded(saved, fresh, path):
    if path.suffix == ".ckpt":
        tf.train.Checkpoint(model=saved).write(str(path))
        tf.train.Checkpoint(model=fresh).read(str(path)).expect_partial()
    elif path.suffix == ".h5":
        saved.save_weights(path), fresh.load_weights(path)
    else:
        saved.save(path)
        return keras.saving.load_model(path)
    return fresh


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".ckpt"])
def test_a_file_resumes_bit_for_bit(suffix, tmp_path):
    saved, fresh = (model_with(gk.optimizers.AdamW(use_ema=True, **BOTH_FORMS)) for _ in range(2))
    train(saved, range(2))
    loaded = reloaded(saved, fresh, tmp_path / f"run{suffix}")
    np.testing.assert_equal(train(loaded, [2, 3]), train(saved, [2, 3]))


@pytest.mark.parametrize("suffix", [".weights.h5", ".ckpt"])
def test_a_run_switches_between_float32_and_8_bits_on_loading(suffix, tmp_path):
    wide, narrow, wide_again = (
        model_with(gk.optimizers.AdamW(**forms)) for forms in ({}, BOTH_FORMS, {})
    )
    train(wide, range(3))
    reloaded(wide, narrow, first := tmp_path / f"wide{suffix}")
    reloaded(narrow, wide_again, second := tmp_path / f"narrow{suffix}")
    for name, slot in wide.optimizer.slots(wide.weights[0]).items():
        for model in (narrow, wide_again):
            expected = rounded_to_8_bits(slot, 1, name == "velocity")
            nearly_all_close(model.optimizer.slots(model.weights[0])[name], expected)
    masters = [
        next(x for x in model.optimizer.variables if x.name.endswith("kernel_master"))
        for model in (wide, wide_again)
    ]
    if suffix == ".weights.h5":  # A checkpoint may restore the weight only after its copy.
        close(*masters, 2.0**-15, 0)
        sizes = [path.stat().st_size for path in (first, second)]
        assert sizes[0] - sizes[1] > 7 * 64 * 70


def test_a_stock_optimizers_slots_are_packed_and_other_lists_are_refused():
    weight, stock = keras.Variable("zeros", (128, 32)), keras.optimizers.Adam()
    stock.apply([keras.random.normal(weight.shape, seed=0)], [weight])
    values = [x.numpy() for x in stock.variables]
    narrow, wide = gk.optimizers.Adam(slot_dtype="int8"), gk.optimizers.Adam()
    narrow.build([weight]), wide.build([weight])
    narrow.set_weights(values)
    nearly_all_close(narrow.slots(weight)["momentum"], rounded_to_8_bits(values[2], 1, False))
    codes = [x.numpy() for x in narrow.variables]
    for optimizer, given_values in [(narrow, values[:3]), (wide, codes[:4])]:
        with pytest.raises(ValueError, match="use `save_weights` and `load_weights`"):
            optimizer.set_weights(given_values)


class Tweaked(gk.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * 2, variable, learning_rate)


@pytest.mark.parametrize("kind", [gk.optimizers.RMSprop, SignMomentumTwin, Tweaked])
def test_another_rule_is_refused_by_name(kind):
    for how in ({"slot_dtype": "int8"}, {"weight_specs": [gk.WeightSpec("", slot_dtype="int8")]}):
        with pytest.raises(ValueError, match=f"SGD, Adam, AdamW, Lion.*Received: {kind.__name__}"):
            kind(0.1, **how)


def test_a_spec_chooses_either_way_and_bad_values_are_refused():
    weights = [keras.Variable("zeros", (64, 64), name=name) for name in ("table", "kernel")]
    specs = [gk.WeightSpec("table", slot_dtype="float32")]
    optimizer = gk.optimizers.Lion(slot_dtype="int8", weight_specs=specs)
    optimizer.build(weights)
    assert [x.dtype for x in optimizer.variables[2:4]] == ["float32", "int8"]
    with pytest.raises(ValueError, match="`slot_dtype` must be one of"):
        gk.optimizers.Adam(slot_dtype="int4")
    with pytest.raises(ValueError, match='True, False or "int8"'):
        gk.WeightSpec("", master_copy="float32")
