import keras
import numpy as np
import pytest

import tfgradkit as gk
from tests.support import close, fit, mirrored, mlp, on_replicas, tensorflow_only, tf, zeros

SGD, Adam, Spec = gk.optimizers.SGD, gk.optimizers.Adam, gk.WeightSpec


def repeat(times, optimizer, grads, weights, jit=False):
    step = tf.function(lambda: optimizer.apply(grads, weights), jit_compile=jit)
    for _ in range(times):
        step()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_small_steps_add_up_on_a_16_bit_weight(dtype, jit):
    weights = [keras.Variable(np.ones(shape), dtype=dtype) for shape in (2, 2, 3)]
    repeat(1000, SGD(1e-4), [tf.ones(w.shape, dtype) for w in weights], weights, jit)
    close([w.numpy()[0] for w in weights], [tf.cast(0.9, dtype)] * 3, 0)


def test_adam_on_a_bfloat16_weight_is_float32_rounded():
    weight, exact = keras.Variable(1.0, dtype="bfloat16"), keras.Variable(1.0)
    repeat(20, Adam(1e-3), [1.0], [weight])
    repeat(20, keras.optimizers.Adam(1e-3), [tf.constant(1.0)], [exact])
    close(weight, tf.cast(exact, tf.bfloat16), 0)
    assert float(weight.numpy()) < 1


def test_adam_on_a_float16_weight_with_a_small_gradient():
    weight = zeros(dtype="float16")
    Adam(1e-3).apply([tf.constant(1e-3, tf.float16)], [weight])
    close(weight, -1e-3, 5e-3, 0)


def test_a_weight_assigned_from_outside_wins_over_its_copy():
    weight, optimizer = keras.Variable([1.0, 1.0], dtype="float16"), SGD(1.0)
    optimizer.apply([[0.25, 0.25]], [weight])
    weight.assign([4.0, 0.75])
    optimizer.apply([[0.25, 0.25]], [weight])
    close(weight, [3.75, 0.5])


@tensorflow_only
@pytest.mark.parametrize("mode", ["eager", "function", "replicas"])
def test_a_large_weight_keeps_its_copy_but_for_the_entries_assigned(mode):
    """A large one is first checked as a whole."""
    strategy = mirrored() if mode == "replicas" else tf.distribute.get_strategy()
    with strategy.scope():
        weight, optimizer = keras.Variable("ones", [20_000], "bfloat16"), SGD(2.0**-10)
        optimizer.build([weight])
    share = tf.fill([20_000], 1 / strategy.num_replicas_in_sync)

    def step():
        strategy.run(lambda: optimizer.apply([share], [weight]))

    step = step if mode == "eager" else tf.function(step)
    step()  # A quarter of the gap below 1.
    weight.assign(np.r_[0.25, np.ones(19_999)].astype("float32"))
    step(), step()
    close(weight.numpy()[[0, -1]], [0.25 - 2 * 2.0**-10, 1 - 2.0**-8], 0)


def test_without_a_master_copy_small_steps_are_lost():
    bare, kept = (keras.Variable(1.0, dtype="float16") for _ in range(2))
    repeat(10, SGD(1e-4, weight_specs=[Spec(bare, master_copy=False)]), [1.0, 1.0], [bare, kept])
    close([bare, kept], [1, np.float16(0.999)], 0)


@tensorflow_only
def test_float64_stays_float64():
    weight = keras.Variable(1.0, dtype="float64")
    repeat(
        2,
        SGD(1.0, gradient_accumulation_steps=2, global_clipnorm=1.0),
        [np.float64(1e-12)],
        [weight],
    )
    close(weight, 1 - 1e-12, 1e-15, 0)


def test_each_field_comes_from_the_first_spec_that_sets_it():
    a, b, c = (keras.Variable(1.0, name=name) for name in ("a", "ab", "c"))
    specs = [
        Spec("b", learning_rate_scale=0.5),
        Spec("a", learning_rate_scale=0.25, weight_decay=0.0),
    ]
    SGD(1.0, weight_decay=0.5, weight_specs=specs).apply([1.0] * 3, [a, b, c])
    close([a, b, c], [0.75, 0.5, -0.5])


def test_the_rate_scale_covers_the_decay_and_not_the_norm():
    a, b = keras.Variable(1.0), keras.Variable(1.0)
    optimizer = SGD(
        1.0, weight_decay=0.5, global_clipnorm=5.0, weight_specs=[Spec(a, learning_rate_scale=0.1)]
    )
    optimizer.apply([6.0, 8.0], [a, b])
    close([a, b], [1 - 0.05 - 0.3, 1 - 0.5 - 4])


def test_a_frozen_rate_for_one_layer_leaves_it_alone():
    model = mlp()
    model.compile(Adam(0.1, weight_specs=[Spec(model.layers[1], learning_rate_scale=0)]), "mse")
    before = model.get_weights()
    fit(model)
    assert [np.array_equal(*pair) for pair in zip(before, model.get_weights())] == [
        i in (2, 3) for i in range(8)
    ]


@pytest.mark.parametrize(("scale", "step"), [(None, 0), (2.0**20, 1e-9)])
@pytest.mark.parametrize("where", ["window", "replicas"])
def test_a_gradient_scale_lets_small_values_survive_float16(where, scale, step):
    specs = [Spec("w", gradient_dtype="float16", gradient_scale=scale)]
    if where == "window":
        weight = zeros(name="w")
        repeat(2, SGD(1.0, gradient_accumulation_steps=2, weight_specs=specs), [1e-9], [weight])
    else:
        with mirrored().scope():
            weight, optimizer = zeros(name="w"), SGD(1.0, weight_specs=specs)
        on_replicas(lambda g: optimizer.apply([g], [weight], weight=1e5), [1e-9, 1e-9])
    close(weight, -step, 1e-3, 0)


def test_a_held_gradient_that_overflows_skips_and_names_the_weight():
    weights = [zeros(name="wide"), zeros(name="narrow")]
    optimizer = SGD(
        1.0, gradient_accumulation_steps=2, weight_specs=[Spec("narrow", gradient_dtype=tf.float16)]
    )
    with pytest.warns(UserWarning, match="in 'narrow'"):
        repeat(2, optimizer, [1e5, 1e5], weights)
    close([*weights, optimizer.skipped_steps], [0, 0, 1])


def test_bfloat16_halves_the_window():
    def window_bytes(*specs):
        optimizer = SGD(gradient_accumulation_steps=2, weight_specs=specs)
        optimizer.build([zeros(100), zeros(100)])
        return sum(v.numpy().nbytes for v in optimizer.variables if "accumulator" in v.name)

    assert (window_bytes(), window_bytes(Spec(".", gradient_dtype="bfloat16"))) == (800, 400)


@pytest.mark.parametrize(
    "field",
    [
        {"gradient_dtype": "int8"},
        {"gradient_scale": 0},
        {"master_copy": "no"},
        {"weight_decay": -1},
        {"learning_rate_scale": np.nan},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_bad_field_is_refused(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        Spec("w", **field)


@pytest.mark.parametrize("by", ["layer", "pattern", "variable"])
def test_selecting_a_backbone_that_is_frozen_for_now_has_no_effect(by):
    def trained(selects):
        model = mlp()
        (body := model.layers[0]).trainable = False
        match = {"layer": body, "pattern": f"/{body.name}/", "variable": body.kernel}[by]
        clip = [gk.clipping.AutoClip(include=match), gk.clipping.ClipByNorm(1e9, exclude=match)]
        settings = {"weight_specs": [gk.WeightSpec(match, learning_rate_scale=0.1)], "clip": clip}
        model.compile(gk.optimizers.SGD(0.1, **(settings if selects else {})), "mse")
        fit(model)
        return model.get_weights()

    close(trained(True), trained(False))
