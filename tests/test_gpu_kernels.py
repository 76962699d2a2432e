"""An op with a CPU kernel and no GPU kernel would stall a GPU on every step."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tfgradkit as gk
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


def cpu_only_ops(graph):
    """On the normal path: not in the branches that report a skip or a failed assertion."""
    graph = graph.as_graph_def()
    functions = {f.signature.name: f for f in graph.library.function}

    def visit(nodes):
        for node in nodes:
            # XLA generates its own kernels, and a step that it cannot compile fails on a CPU too.
            cpu_only = has_kernel(node, "CPU") and not has_kernel(node, "GPU", "DEFAULT")
            if cpu_only and node.op not in REWRITTEN:
                yield node.op, tf.as_dtype(node.attr["T"].type or tf.float32).name
            for name, value in node.attr.items():
                called = functions.get(value.func.name)
                if called is None or called.attr["_XlaMustCompile"].b:
                    continue
                if not (
                    name.endswith("_branch") and any(n.op == "Assert" for n in called.node_def)
                ):
                    yield from visit(called.node_def)

    return set(visit(graph.node))


@pytest.fixture(autouse=True)
def _needs_gpu_kernels():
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
