import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgradkit as gk
from tests.support import INTERFACES, close, mirrored, on_replicas, rows, through, zeros

SGD, Adam = gk.optimizers.SGD, gk.optimizers.Adam


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: SGD(1.0, global_clipnorm=1.0), 1),
        (lambda: SGD(1.0, clipvalue=1.0), 1),
        (lambda: Adam(0.1), 0.1),
        (lambda: Adam(0.1, lazy=True), 0.1),
        (lambda: SGD(1.0, loss_scale_factor=8.0), 2),
    ],
)
def test_a_row_looked_up_sixteen_times_counts_as_its_sum(interface, make, step):
    table, optimizer = zeros(3, 1), make()
    through(interface, lambda: optimizer.apply([rows([1] * 16, [[1.0]] * 16, 3)], [table]))()
    close(table, [[0], [-step], [0]], 1e-4)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Lion", "Adagrad"])
@pytest.mark.parametrize("form", ["alone", "stacked", "window", "bfloat16"])
def test_lazy_updates_are_the_dense_ones_on_the_rows_used(name, form):
    initial = np.arange(8, dtype="float32").reshape(4, 2) / 8
    dtype = "bfloat16" if form == "bfloat16" else "float32"
    tables = [keras.Variable(initial, dtype=dtype) for _ in range(1 + (form == "stacked"))]
    window = 2 if form == "window" else None
    lazy = getattr(gk.optimizers, name)(0.1, lazy=True, gradient_accumulation_steps=window)
    dense, stock = keras.Variable(initial), getattr(keras.optimizers, name)(0.1)
    stock.build([dense])
    for ids in ([0, 2, 2], [1], [2, 0]):
        grad = rows(ids, np.ones((len(ids), 2)) * [1, -3], 4)
        for _ in range(window or 1):
            lazy.apply([grad] * len(tables), tables)
        state = [dense, *stock.variables[2:]]
        before = [v.numpy() for v in state]
        stock.apply([tf.convert_to_tensor(grad)], [dense])
        for variable, old in zip(state, before):
            variable.assign(np.where(np.isin(range(4), ids)[:, None], variable.numpy(), old))
    close(tables[-1], dense, 2**-8 if form == "bfloat16" else 1e-5)


def test_lazy_rows_are_those_of_any_replica():
    with mirrored().scope():
        table, optimizer = (
            keras.Variable(np.ones((3, 1), "float32")),
            SGD(1.0, weight_decay=0.5, lazy=True),
        )
    on_replicas(
        lambda i: optimizer.apply(
            [tf.IndexedSlices(tf.ones([1, 1]), tf.cast([i], tf.int32))], [table]
        ),
        [0, 2],
    )
    close(table, [[-0.5], [1], [-0.5]])


@pytest.mark.parametrize("make", [SGD, gk.optimizers.Adagrad, lambda **x: Adam(lazy=True, **x)])
def test_no_op_of_a_sparse_step_makes_a_whole_table(make):
    table, optimizer = zeros(1000, 3), make(global_clipnorm=1.0)
    gk.GradientStats().attach(optimizer)
    step = tf.function(
        lambda: optimizer.apply([rows([5, 7], np.ones((2, 3)), 1000)], [table]), jit_compile=True
    )
    step()
    program = step.experimental_get_compiler_ir()(stage="hlo")
    entry = [line.partition("=")[2] for line in program.splitlines()]
    whole = {
        line.split("(")[0].split()[-1] for line in entry if line.lstrip().startswith("f32[1000,3]")
    }
    # The statistics' rare rescaling of their mean is the one multiplication.
    assert whole <= {
        "parameter",
        "scatter",
        "get-tuple-element",
        "reshape",
        "copy",
        "broadcast",
        "multiply",
    }
    assert sum("f32[1000,3]{1,0} multiply" in line for line in entry) == 1


def test_varying_numbers_of_ids_share_a_few_traces():
    table, optimizer = zeros(50, 1), SGD(1.0)
    signature = [tf.TensorSpec([None], tf.int64)]
    step = tf.function(
        lambda i: optimizer.apply([tf.IndexedSlices(tf.ones([len(i), 1]), i)], [table]),
        input_signature=signature,
    )
    for count in (0, 1, 16, 17, 50):
        step(np.arange(count))
    close(table, -sum(np.arange(50) < count for count in (1, 16, 17, 50))[:, None])


def test_a_lazy_table_whose_gradient_is_dense_warns():
    weights = [zeros(3, 2, name="embeddings"), zeros(2, 2, name="kernel")]
    with pytest.warns(UserWarning, match="lazy 'embeddings' arrived dense"):
        Adam(lazy=True).apply([np.ones((3, 2)), np.ones((2, 2))], weights)


def test_a_nan_in_one_row_skips():
    table, optimizer = zeros(3, 1), SGD(1.0)
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.apply([rows([0, 2], [[1.0], [np.nan]], 3)], [table])
    close(table, np.zeros((3, 1)))
