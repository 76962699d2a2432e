from collections.abc import Mapping

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfgradkit as gk
from tests.support import INTERFACES, STALLED, close, tf, through


@given(st.integers(1, 12), st.integers(1, 15), st.sampled_from(["slice_size", "num_slices"]))
def test_numpy_functions_give_the_whole_batchs_result(rows, count, argument):
    x, sizes = np.arange(2.0 * rows).reshape(rows, 2) ** 2, []

    def mean(data, *, power):
        sizes.append(len(data["x"]))
        return {"mean": (data["x"] ** power).mean(0), "nothing": data["y"]}

    result = gk.sliced(mean, **{argument: count})({"x": x, "y": None}, power=2)
    assert isinstance(result["mean"], np.ndarray)
    assert result["nothing"] is None
    assert (max(sizes) if argument == "slice_size" else len(sizes)) <= count
    close(result["mean"], (x**2).mean(0))
    close(gk.sliced(np.sum, reduce="sum", **{argument: count})(x), x.sum())
    close(gk.sliced(np.sqrt, reduce="concat", **{argument: count})(x), np.sqrt(x))


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("cut", [{"slice_size": 3}, {"num_slices": 2}, {"num_slices": 50}], ids=str)
def test_gradients_are_the_whole_batchs(interface, known, cut):
    weights = [
        tf.Variable(tf.reshape(tf.range(8.0), [4, 2])),
        tf.Variable([1.0, -2.0]),
        tf.Variable(0.0),
    ]

    def loss_and_grads(ids, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                (tf.reduce_sum(tf.gather(weights[0], ids) * weights[1], 1) - y) ** 2
            )
        return loss, tape.gradient(loss, weights)

    def both(ids, y):
        return gk.sliced(loss_and_grads, **cut)(ids, y), gk.sliced(
            tf.square, reduce="concat", **cut
        )(y)

    if interface != "eager":
        signature = None if known else [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None])]
        both = tf.function(both, input_signature=signature, jit_compile=interface == "xla")
    for rows in (7, 2):
        ids, y = tf.range(rows) % 4, tf.range(float(rows))
        (loss, grads), squares = both(ids, y)
        whole_loss, whole = loss_and_grads(ids, y)
        assert isinstance(grads[0], tf.IndexedSlices)
        assert grads[2] is None
        close(
            [loss, tf.convert_to_tensor(grads[0]), grads[1], squares],
            [whole_loss, tf.convert_to_tensor(whole[0]), whole[1], y**2],
        )


@pytest.mark.parametrize("interface", INTERFACES)
def test_16_bit_results_are_added_in_float32(interface):
    total = through(interface, gk.sliced(tf.reduce_sum, slice_size=1, reduce="sum"))(
        tf.ones(512, tf.bfloat16)
    )
    assert (total.dtype, float(total)) == (tf.bfloat16, 512)


def test_the_trace_does_not_grow_with_the_slices():
    def traces(count):
        calls = []
        tf.function(gk.sliced(lambda x: calls.append(1) or tf.reduce_mean(x), num_slices=count))(
            tf.ones(1000)
        )
        return len(calls)

    assert traces(2) == traces(500) == 2


def test_python_control_flow_works_under_autograph():
    def signed(x):
        if x[0] > 0:
            return x
        return -x

    close(
        tf.function(gk.sliced(signed, slice_size=2, reduce="concat"))(tf.constant([1.0, 2, -3, 4])),
        [1, 2, 3, -4],
    )


@pytest.mark.parametrize("interface", ["eager", "function"])
def test_ragged_and_sparse_arguments(interface):
    ragged = tf.ragged.constant([[1.0], [2.0, 3.0], [], [4.0], [5.0]])
    row_sums = gk.sliced(
        lambda r, s: tf.reduce_sum(r, 1) + tf.reduce_sum(tf.sparse.to_dense(s), 1),
        slice_size=2,
        reduce="concat",
    )
    close(through(interface, row_sums)(ragged, ragged.to_sparse()), [2, 10, 0, 8, 10])


def test_errors_give_the_lengths():
    add = gk.sliced(lambda *args: sum(args), slice_size=2)
    with pytest.raises(ValueError, match=r"\[3, 4\]"):
        add(np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match=r"\[0\]"):
        add(np.ones(0))
    with pytest.raises(ValueError, match="by keyword"):
        add(np.ones(3), 0.5)
    traced = tf.function(
        gk.sliced(lambda a, b: a[0] + b[0], slice_size=2),
        input_signature=[tf.TensorSpec([None])] * 2,
    )
    with pytest.raises(STALLED, match="3 4"):
        traced(tf.ones(3), tf.ones(4))
    with pytest.raises(ValueError, match="axis 0"):
        gk.sliced(np.sum, slice_size=2, reduce="concat")(np.ones(3))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"slice_size": 1, "num_slices": 1}, {"slice_size": 0}, {"num_slices": 2, "reduce": "max"}],
)
def test_bad_settings_are_refused(arguments):
    with pytest.raises(ValueError, match="Received"):
        gk.sliced(np.sum, **arguments)


def test_a_lazy_dict_calls_each_thunk_once_and_only_when_read():
    calls = []
    values = gk.LazyDict(a=lambda: calls.append("a"), self=lambda: {}["inner"])
    assert isinstance(values, Mapping)
    assert (list(values), len(values), "a" in values, values.get("b", 5), calls) == (
        ["a", "self"],
        2,
        True,
        5,
        [],
    )
    assert (values["a"], values["a"], calls) == (None, None, ["a"])
    with pytest.raises(KeyError, match="inner"):
        values.get("self")
    values["a"] = lambda: 1
    values.set("self", lambda: 2)
    assert dict(values) == {"a": 1, "self": 2}
    with pytest.raises(TypeError, match="lambda"):
        values["a"] = 3
