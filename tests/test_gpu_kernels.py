"""An op with a CPU kernel and no GPU kernel would stall a GPU on every step."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tfgradkit as gk
from tests.conformance.registry import OPTIMIZERS, classes
from tests.drop_in.registry import descend, some_weights
from tests.optimizers.test_packed import BOTH_FORMS
from tests.support import mirrored

# TensorFlow rewrites these before it places ops, or they hold nothing.
REWRITTEN = {"Placeholder", "NoOp", "If", "StatelessIf", "While", "StatelessWhile"}


def has_kernel(node, *devices):
    def fits(constraint):
        given = node.attr[constraint.name]
        return set(given.list.type or [given.type]) <= set(constraint.allowed_values.list.type)

    return any(
        k.device_type in devices and all(map(fits, k.constraint)) for k in registered(node.op)
    )


@functools.cache
def registered(op):
    return kernels.get_registered_kernels_for_op(op).kernel


def is_message(node):
    return node.op == "Const" and node.attr["dtype"].type == tf.string


def cpu_only_ops(graph):
    """On the normal path: not in the branches that report a skip or a failed assertion."""
    graph = graph.as_graph_def()
    functions = {f.signature.name: f for f in graph.library.function}

    def visit(nodes):
        for node in nodes:
            cpu_only = has_kernel(node, "CPU") and not has_kernel(node, "GPU", "DEFAULT")
            if cpu_only and node.op not in REWRITTEN and not is_message(node):
                yield node.op, tf.as_dtype(node.attr["T"].type or tf.float32).name
            for name, value in node.attr.items():
                called = functions.get(value.func.name)
                if called is None:
                    continue
                if not (
                    name.endswith("_branch") and any(n.op == "Assert" for n in called.node_def)
                ):
                    yield from visit(called.node_def)

    return set(visit(graph.node))


@pytest.fixture(autouse=True)
def _the_program_for_a_gpu(monkeypatch):
    monkeypatch.setattr("tfgradkit.backends.tensorflow.arithmetic.is_cpu", lambda _: False)
    monkeypatch.setattr("tfgradkit.backends.tensorflow.gradients.is_cpu", lambda _: False)
    if not any(kernel.device_type == "GPU" for kernel in registered("MatMul")):
        pytest.skip("this build of TensorFlow lists no GPU kernels")


def test_the_audit_finds_a_cpu_only_op():
    step = tf.function(
        lambda x: tf.cond(x[0] > 0, lambda: tf.strings.as_string(x), lambda: tf.constant([""]))
    )
    assert ("AsString", "float32") in cpu_only_ops(step.get_concrete_function(tf.ones(1)).graph)


def traced_step(optimizer, watch, scope, prepare):
    with scope():
        layers = [
            keras.layers.Embedding(20, 4, mask_zero=True),
            *(keras.layers.Dense(4) for _ in range(2)),
        ]
        model = prepare(keras.Sequential([keras.Input([None], dtype="int32"), *layers]))
        model.compile(optimizer(), "mse")
        model.optimizer.build(model.trainable_weights)
    x, y = np.ones((4, 3), "int32"), np.ones((4, 3, 4), "float32")
    model.evaluate(x, y, verbose=0)
    if watch:
        callback = gk.GradientStatsCallback()
        callback.set_model(model)
        callback.on_train_begin()
    step = tf.function(lambda *data: model.distribute_strategy.run(model.train_step, (data,)))
    return step.get_concrete_function(
        tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, 4])
    ).graph


@pytest.mark.parametrize("replicas", [False, True])
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_full_train_step_adds_no_cpu_only_op(replicas, window, prepared):
    def optimizer():
        clip = [gk.clipping.AdaptiveClip(), gk.clipping.AutoClip(), gk.clipping.ZClip()]
        clip += [gk.clipping.SkipSpikes(), gk.clipping.AdaGC()]
        rates = [
            gk.schedules.Noam(8),
            gk.schedules.OneCycle(1, 9),
            gk.schedules.Cyclical(0, 1, 2, "exp_range"),
        ]
        schedule = gk.schedules.Join(
            [*rates, gk.schedules.WarmupStableDecay(1, 1, 1, 1)], [1, 2, 3]
        )
        return gk.optimizers.LossScaleOptimizer(
            gk.optimizers.Adam(schedule, clip=clip, lazy=True, gradient_accumulation_steps=window)
        )

    scope = mirrored().scope if replicas else contextlib.nullcontext
    ours = traced_step(
        optimizer,
        True,
        scope,
        functools.partial(gk.prepare, micro_batch_size=2) if prepared else lambda m: m,
    )
    stock = traced_step(keras.optimizers.SGD, False, scope, lambda model: model)
    assert cpu_only_ops(ours) - cpu_only_ops(stock) == set()


def dense_step(optimizer, dtype="float32", scope=contextlib.nullcontext):
    with scope():
        weights, optimizer = some_weights(dtype=dtype), optimizer()
        optimizer.build(weights)
    if isinstance(optimizer, gk.GradientMixin):
        gk.GradientStats().attach(optimizer)
    run = tf.distribute.get_strategy().run if scope is contextlib.nullcontext else mirrored().run
    step = tf.function(lambda: run(lambda: descend(optimizer, weights, 1) and None))
    return step.get_concrete_function().graph


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_rule_adds_a_cpu_only_op(name, dtype):
    case = OPTIMIZERS[name]
    ours, stock = (
        dense_step(lambda kind=kind: kind(0.1, **case.shared), own)
        for kind, own in zip(classes(case.rule), (dtype, "float32"))
    )
    assert cpu_only_ops(ours) - cpu_only_ops(stock) - {("Sin", "bfloat16")} == set()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_8_bit_state_and_scheduled_settings_add_no_cpu_only_op(dtype):
    weights = [keras.Variable("ones", shape, dtype) for shape in [(64, 70), (2**13 + 1, 2**10)]]
    optimizer = gk.optimizers.AdamW(
        beta_1=gk.schedules.OneCycle(1, 9).momentum(), global_clipnorm=1.0, **BOTH_FORMS
    )
    optimizer.build(weights)
    step = tf.function(lambda grads: optimizer.apply(grads, weights))
    graph = step.get_concrete_function([tf.TensorSpec(w.shape, dtype) for w in weights]).graph
    assert cpu_only_ops(graph) == set()


@pytest.mark.parametrize("rule", ["Adam", "RMSprop"])
@pytest.mark.parametrize("replicas", [False, True])
def test_a_dense_step_has_one_condition_for_the_host_to_wait_for(rule, replicas):
    graph = dense_step(
        lambda: getattr(gk.optimizers, rule)(global_clipnorm=1.0, use_ema=True),
        scope=mirrored().scope if replicas else contextlib.nullcontext,
    )
    operations = graph.get_operations()
    assert len({op.inputs[0].name for op in operations if op.type.endswith("If")}) == 1
    assert not {"Assert", "While"} & {op.type for op in operations}


def test_replicas_send_no_bfloat16(monkeypatch):
    sent, extended = [], mirrored().extended
    reduce = extended.batch_reduce_to

    def recording(operation, pairs):
        sent.extend(value.values[0].dtype.name for value, _ in pairs)
        return reduce(operation, pairs)

    monkeypatch.setattr(extended, "batch_reduce_to", recording)
    held = {"kernel": "bfloat16", "bias": "float16"}
    specs = [gk.WeightSpec(name, gradient_dtype=dtype) for name, dtype in held.items()]
    dense_step(lambda: gk.optimizers.SGD(weight_specs=specs), scope=mirrored().scope)
    assert set(sent) == {"float16", "float32"}
