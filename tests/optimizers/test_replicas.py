import json
import signal
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgradkit as gk
from tests.conformance.harness import Mode, expected
from tests.conformance.on_tensorflow import Run
from tests.conformance.registry import CASES
from tests.optimizers.worker import backed_up_model
from tests.support import close, fit, mirrored, on_replicas, output_of, start_python, zeros

SGD = gk.optimizers.SGD


def worker(*arguments, **environment):
    return start_python("-m", "tests.optimizers.worker", *arguments, **environment)


def result_of(process):
    return json.loads(output_of(process).splitlines()[-1])


def test_clipping_sees_the_sum():
    with mirrored().scope():
        weight, optimizer = zeros(), SGD(1.0, global_clipnorm=1.0)
    stats = gk.GradientStats().attach(optimizer)
    on_replicas(lambda g: optimizer.apply([g], [weight]), [5, 5])
    close([*weight.value.values, stats.result()["grad_norm"]], [-1, -1, 10])


def test_clipping_sees_the_sum_of_four():
    close(result_of(worker("four_replicas", 4)), [[-1] * 4] * 2)


def test_replicas_may_differ_in_which_gradients_they_have():
    with mirrored().scope():
        weights, optimizer = [zeros(2, 1), zeros(3)], SGD(1.0)
    sparse = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))
    grads = iter([[sparse, None], [tf.ones([2, 1]), tf.ones(3)]])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        on_replicas(lambda: optimizer.apply(next(grads), weights))
    close(weights, [[[-1], [-2]], [-1, -1, -1]])


def test_a_micro_batch_sends_nothing_between_replicas(monkeypatch):
    with mirrored().scope():
        weight, optimizer = zeros(5), SGD(1.0, gradient_accumulation_steps=4)
    sent, extended = [], mirrored().extended
    reduce = extended.batch_reduce_to

    def counting(operation, pairs):
        shapes = [tuple(value.values[0].shape) for value, _ in pairs]
        tf.py_function(lambda: sent.extend(shapes), [], [])
        return reduce(operation, pairs)

    monkeypatch.setattr(extended, "batch_reduce_to", counting)
    step = tf.function(lambda: mirrored().run(lambda: optimizer.apply([tf.ones(5)], [weight])))
    for _ in range(3):
        step()
    assert not sent
    step()
    assert sent.count((5,)) == 1
    close(weight, [-2] * 5)


@pytest.mark.parametrize("where", ["outside", "scope", "replicas"])
def test_flush_works_from_anywhere(where):
    with mirrored().scope():
        weight, optimizer = zeros(), SGD(1.0, gradient_accumulation_steps=4)
    on_replicas(lambda g, n: optimizer.apply([g], [weight], weight=n), [1, 11], [9, 1])
    if where == "scope":
        with mirrored().scope():
            optimizer.flush()
    else:
        optimizer.flush() if where == "outside" else on_replicas(optimizer.flush)
    close(list(weight.value.values), [-2, -2])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_strategy_with_one_replica(mirror):
    strategy = (
        tf.distribute.MirroredStrategy(["CPU:1"])
        if mirror
        else tf.distribute.OneDeviceStrategy("CPU:1")
    )
    close(Run(CASES["Adam"], Mode(window=2), strategy).whole(None), expected(CASES["Adam"]), 5e-5)


def test_a_strategy_that_cannot_keep_the_law_is_refused_by_name():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope(), pytest.raises(ValueError, match="CentralStorageStrategy"):
        SGD()


def test_an_optimizer_on_the_wrong_side_of_the_scope_is_refused():
    with mirrored().scope():
        weight, inside = zeros(), SGD()
    with pytest.raises(ValueError, match="strategy.run"):
        inside.apply([1.0], [weight])
    outside = SGD()
    with mirrored().scope(), pytest.raises(ValueError, match="strategy.scope"):
        outside.apply([1.0], [weight])


@pytest.mark.parametrize("suffix", [".weights.h5", ".ckpt"])
def test_an_open_window_resumes_on_another_number_of_replicas(suffix, tmp_path):
    case, path = CASES["amsgrad"], f"{tmp_path}/state{suffix}"
    first = Run(case, Mode(replicated=True, window=2, sizes=(1, 3, 2, 2)))
    first.feed(first.calls()[:5])
    first.save(path)
    on_four = worker("resume_on_four", 4, path)
    alone = Run(case, Mode(window=2, sizes=(4, 4)))
    alone.load(path)
    alone.feed(alone.calls()[5:])
    close(alone.result(), expected(case), 5e-5)
    close(result_of(on_four), expected(case), 5e-5)


def test_a_killed_fit_resumes_in_mid_window(tmp_path):
    output_of(worker("killed", 1, tmp_path / "backup"), code=-signal.SIGKILL)
    resumed, uncut = backed_up_model(), backed_up_model()
    history = fit(
        resumed, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / "backup")]
    )
    fit(uncut, epochs=4)
    assert len(history["loss"]) == 2
    close(resumed.get_weights(), uncut.get_weights(), 1e-6)


def test_two_worker_processes(tmp_path):
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        cluster = {"worker": [f"localhost:{s.getsockname()[1]}" for s in (a, b)]}
    images = np.zeros((60, 28, 28), "uint8")
    np.savez(
        tmp_path / "mnist.npz", x_train=images, y_train=range(60), x_test=images, y_test=range(60)
    )
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [worker("two_workers", 1, tmp_path, TF_CONFIG=json.dumps(c)) for c in configs]
    try:
        results = [result_of(process) for process in workers]
    finally:
        for process in workers:
            process.kill()
    for result in results:
        for case in ("amsgrad", "Adagrad"):
            close(result[case], expected(CASES[case]), 5e-5)
    assert sorted(results[0]["examples"] + results[1]["examples"]) == list(range(50))
