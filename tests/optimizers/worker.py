"""One process of a test: `python -m tests.optimizers.worker TASK CPUS [ARGUMENT...]`."""

import json
import os
import signal
import sys

import keras
import tensorflow as tf

import tfgradkit as gk
from tests.conformance.harness import Mode, expected
from tests.conformance.on_tensorflow import Run
from tests.conformance.registry import CASES
from tests.support import close, fit, mirrored, mlp, on_replicas, split_cpu, zeros


def four_replicas():
    results = []
    for clip, grads in (
        ({"global_clipnorm": 1.0}, [5] * 4),
        ({"clipvalue": 1.0}, [10, -1, -1, -1]),
    ):
        with mirrored().scope():
            weight, optimizer = zeros(), gk.optimizers.SGD(1.0, **clip)
        on_replicas(lambda g, o=optimizer, w=weight: o.apply([g], [w]), grads)
        results.append([float(copy) for copy in weight.value.values])
    return results


def resume_on_four(path):
    """Goes on from a file that two replicas wrote half way through the third batch."""
    run = Run(
        CASES["amsgrad"],
        Mode(replicated=True, window=2, sizes=(1, 0, 1, 2, 0, 3, 1, 0), sparse=True),
    )
    run.load(path)
    run.feed(run.calls()[5:])
    return [w.tolist() for w in run.result()]


def two_workers(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    own = f"{folder}/{strategy.cluster_resolver.task_id}"
    results = {}
    for case, mode in {
        "amsgrad": Mode(
            window=2,
            sizes=(1, 4, 0, 3),
            scaling="gk",
            spoiled=True,
            resume=".weights.h5",
            resume_at=3,
        ),
        "Adagrad": Mode(sparse=True),
    }.items():
        os.makedirs(own, exist_ok=True)
        results[case] = [w.tolist() for w in Run(CASES[case], mode, strategy).whole(own)]
    del os.environ["TF_CONFIG"]  # As under any other cluster resolver.
    train = gk.datasets.load_mnist(10, binarization=None, path=folder, labels=True).train
    batches = map(
        strategy.experimental_local_results, strategy.experimental_distribute_dataset(train)
    )
    return {**results, "examples": [int(label) for ((_, labels),) in batches for label in labels]}


def numpy_behavior():
    tf.experimental.numpy.experimental_enable_numpy_behavior()
    modes = [
        Mode(sparse=True, scaling="fixed", spoiled=True),
        Mode("eager", replicated=True, window=2, sizes=(1, 4, 0, 3), sparse=True, scaling="gk"),
    ]
    runs = [(case, modes[1]) for case in ("Clipper", "ZClip", "WeightSpec", "lazy", "OneCycle")]
    runs += [(case, modes[0]) for case in ("amsgrad", "AutoClip", "AdaptiveClip", "chain", "Ftrl")]
    for case, mode in [*runs, ("Adam", Mode("xla", sparse=True))]:
        run = Run(CASES[case], mode)
        gk.GradientStats().attach(run.model.optimizer)
        close(run.whole(None), expected(CASES[case]), 1e-4)
    fit(
        gk.prepare(mlp(gk.optimizers.SGD()), micro_batch_size=3),
        callbacks=[gk.GradientStatsCallback()],
    )


class Kill(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def backed_up_model():
    schedule = gk.schedules.Warmup(0.05, 2)
    return mlp(
        gk.optimizers.Adam(schedule, gradient_accumulation_steps=3, clip=gk.clipping.AutoClip(50))
    )


def killed(folder):
    fit(backed_up_model(), epochs=4, callbacks=[keras.callbacks.BackupAndRestore(folder), Kill()])


if __name__ == "__main__":
    task, cpus, *arguments = sys.argv[1:]
    split_cpu(int(cpus))
    print(json.dumps(globals()[task](*arguments)))
