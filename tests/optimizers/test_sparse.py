import re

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


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Lion", "Nadam"])
@pytest.mark.parametrize("form", ["alone", "stacked", "window", "bfloat16", "subclass"])
def test_lazy_updates_are_the_dense_ones_on_the_rows_used(name, form):
    initial = np.arange(8, dtype="float32").reshape(4, 2) / 8
    dtype = "bfloat16" if form == "bfloat16" else "float32"
    tables = [keras.Variable(initial, dtype=dtype) for _ in range(1 + (form == "stacked"))]
    window = 2 if form == "window" else None
    twin = getattr(gk.optimizers, name)
    if form == "subclass":
        twin = type("Mine", (twin,), {"assign": lambda _, variable, x: variable.assign(x)})
    lazy = twin(0.1, lazy=True, gradient_accumulation_steps=window)
    dense, stock = keras.Variable(initial), getattr(keras.optimizers, name)(0.1)
    stock.build([dense])
    for ids in ([0, 2, 2], [1], [2, 0]):
        grad = rows(ids, np.ones((len(ids), 2)) * [1, -3], 4)
        for _ in range(window or 1):
            lazy.apply([grad] * len(tables), tables)
        state = [dense, *(v for v in stock.variables if len(v.shape))]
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


ROW_RULES = [SGD, gk.optimizers.Adagrad, lambda **x: Adam(lazy=True, **x)]


def sparse_step(make, jit):
    table, optimizer = zeros(1000, 3), make(global_clipnorm=1.0)
    gk.GradientStats().attach(optimizer)
    step = tf.function(
        lambda ids: optimizer.apply([tf.IndexedSlices(tf.ones([2, 3]), ids)], [table]),
        jit_compile=jit,
    )
    step(ids := tf.constant([5, 7]))
    return step, ids


@pytest.mark.parametrize("make", ROW_RULES)
def test_no_op_of_a_sparse_step_makes_a_whole_table(make):
    step, ids = sparse_step(make, False)
    graph = step.get_concrete_function(ids).graph.as_graph_def(add_shapes=True)
    # The only loop is the statistics' rare rescaling of their mean.
    functions = [f for f in graph.library.function if "while_body" not in f.signature.name]
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    lengths = [
        (node.op, shape.dim[0].size)
        for node in nodes
        for shape in node.attr["_output_shapes"].list.shape
        if shape.dim and node.op not in ("Placeholder", "VarHandleOp")
    ]
    assert ("ResourceGather", -1) in lengths
    # Python's `scatter_update` adds a read that nothing uses, and that therefore never runs.
    used = {name.split(":")[0] for node in nodes for name in node.input}
    reads = [x for x in nodes if x.op == "ReadVariableOp" and x.name in used]
    assert not [op for op, length in lengths if length == 1000 and op != "ReadVariableOp"]
    assert not [x for x in reads if "size: 1000" in str(x.attr["_output_shapes"])]


@pytest.mark.parametrize("make", ROW_RULES)
def test_xla_neither_copies_nor_computes_a_whole_table(make):
    step, ids = sparse_step(make, True)
    program = step.experimental_get_compiler_ir(ids)(stage="optimized_hlo")
    whole = re.findall(r"= f32\[1000,3\]\S* ([\w-]+)\(", program)
    assert "copy" not in whole
    # The statistics' rare rescaling of their mean is the one piece of arithmetic.
    assert [op for op in whole if op in ("add", "subtract", "multiply", "select")] == ["multiply"]


def test_varying_numbers_of_ids_share_one_graph_that_compiles_nothing():
    table, optimizer = zeros(50, 1), SGD(1.0)
    step = tf.function(
        lambda i: optimizer.apply([tf.IndexedSlices(tf.ones([len(i), 1]), i)], [table]),
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    for count in (0, 1, 16, 17, 50):
        step(np.arange(count))
    close(table, -sum(np.arange(50) < count for count in (1, 16, 17, 50))[:, None])
    assert step.experimental_get_tracing_count() == 1
    assert "PartitionedCall" not in str(step.get_concrete_function().graph.as_graph_def())


@pytest.mark.parametrize("row", [3, -1])
@pytest.mark.parametrize("tables", [1, 2])
@pytest.mark.parametrize("interface", ["eager", "function"])
def test_an_id_outside_the_table_is_an_error_that_changes_nothing(interface, tables, row):
    weights, optimizer = [zeros(3, 1, name="items") for _ in range(tables)], SGD(1.0)
    grads = [rows([0, row], [[1.0], [1.0]], 3)] * tables
    with pytest.raises(tf.errors.InvalidArgumentError, match="items.* outside its rows"):
        through(interface, lambda: optimizer.apply(grads, weights))()
    close([weights[0], optimizer.iterations], [np.zeros((3, 1)), 0])


def test_under_xla_an_id_outside_the_table_counts_for_nothing_as_in_tensorflow():
    table, optimizer = zeros(3, 1), SGD(1.0, global_clipnorm=1.0)
    through("xla", lambda: optimizer.apply([rows([2, -1, 3], [[1], [9], [9]], 3)], [table]))()
    close(table, [[0], [0], [-1]])


def test_a_lazy_table_whose_gradient_is_dense_warns():
    weights = [zeros(3, 2, name="embeddings"), zeros(2, 2, name="kernel")]
    with pytest.warns(UserWarning, match="lazy 'embeddings' arrived dense"):
        Adam(lazy=True).apply([np.ones((3, 2)), np.ones((2, 2))], weights)


def test_a_nan_in_one_row_skips():
    table, optimizer = zeros(3, 1), SGD(1.0)
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.apply([rows([0, 2], [[1.0], [np.nan]], 3)], [table])
    close(table, np.zeros((3, 1)))
