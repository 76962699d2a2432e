"""Checks the law on whatever device JAX finds, and times the step there.

python -m benchmarks.device

It needs Keras, JAX and PyTorch, and no TensorFlow. Optax is timed if it is installed.
"""

import argparse
import dataclasses
import importlib.util
import os
import tempfile
import warnings

os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import jax
import keras
import numpy as np

import tfgradkit as gk
from benchmarks import fitting, norms, packed, peers, timing
from benchmarks.optimizers import FEATURES, clipped
from benchmarks.weight_sets import SETS, TUNED
from tests.conformance import on_jax
from tests.conformance.harness import Mode, expected, without_strays
from tests.conformance.registry import CASES

TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def check_the_law():
    cases = {name: case for name, case in CASES.items() if not case.lazy}
    modes = {name: mode for name, mode in on_jax.MODES.items() if mode.interface == "xla"}
    warnings.filterwarnings("ignore", "An update was skipped")
    with jax.default_matmul_precision("highest"), tempfile.TemporaryDirectory() as folder:
        for name, case in cases.items():
            oracle = expected(case, shapes := case.shapes or Mode.shapes)
            for label, mode in modes.items():
                mode = dataclasses.replace(mode, shapes=shapes)
                tolerance = 4e-3 if mode.dtype == "bfloat16" or name == "Muon" else 1e-4
                actual = without_strays(case, on_jax.Run(case, mode).whole(folder), oracle)
                for pair in zip(actual, oracle):
                    np.testing.assert_allclose(
                        *pair, tolerance, case.error or tolerance / 10, err_msg=f"{name}, {label}"
                    )
    print(f"The law holds for {len(cases)} cases in {len(modes)} modes.")


def keras_step(shapes, make_optimizer, statistics=False, dtype="float32"):
    weights = [keras.Variable(x, dtype=dtype) for x in peers.random_arrays(shapes)]
    optimizer, stats = make_optimizer(), gk.GradientStats()
    optimizer.build(weights)
    if statistics:
        stats.attach(optimizer)

    def update(state, grads):
        with keras.StatelessScope(zip(stats.variables, state[2])) as scope:
            new = optimizer.stateless_apply(state[1], grads, state[0])
        return *new, list(map(scope.get_current_value, stats.variables))

    groups = (weights, optimizer.variables, stats.variables)
    return peers.jitted(update, tuple([x.value for x in group] for group in groups), shapes, dtype)


def eager_step(shapes, make_optimizer, dtype):
    weights = [keras.Variable(x, dtype=dtype) for x in peers.random_arrays(shapes)]
    grads, optimizer = [x.astype(dtype) for x in peers.random_arrays(shapes)], make_optimizer()

    def run():
        optimizer.apply(grads, weights)
        jax.block_until_ready([x.value for x in (*weights, *optimizer.variables)])

    return run


def time_the_step(sets=(*TUNED, "ResNet50", "MobileNetV3")):
    device, rows = TORCH_DEVICE, []
    for name in sets:
        shapes = SETS[name]()
        steps = {
            "stock": keras_step(shapes, clipped(keras)),
            "PyTorch": peers.pytorch_step(shapes, device),
        }
        if importlib.util.find_spec("optax"):
            steps["Optax"] = peers.optax_step(shapes, guard=True)
        ours = {
            "gk": keras_step(shapes, clipped(gk)),
            "statistics": keras_step(shapes, clipped(gk), True),
        }
        times = timing.race(steps | ours)
        ratios = [timing.against(times, peer, own) for own in ours for peer in steps]
        rows.append([name, times["gk"], *ratios])
    columns = ["weights", "ms", *steps, *(f"{peer}, ours with statistics" for peer in steps)]
    timing.show(f"Global clip, guard and Adam; PyTorch on {device}", columns, rows)


STEPS = {"jax eager": eager_step, "jax compiled": keras_step}


def _in_fit_on_two_devices(feature):
    if len(devices := keras.distribution.list_devices()) < 2:
        return "one device"
    with keras.distribution.DataParallel(devices=devices[:2], auto_shard_dataset=False).scope():
        return fitting.of_feature(feature)


def time_the_features(sets=("autoencoder", "ResNet50")):
    for weights in sets:
        shapes, rows = SETS[weights](), []
        for name, feature in FEATURES.items():
            row = [name, *(feature.speedup(*each, shapes) for each in STEPS.items())]
            if weights == "autoencoder":
                row += [fitting.of_feature(feature), _in_fit_on_two_devices(feature)]
            rows.append(row)
        columns = ["feature", "eager", "compiled", "fit", "fit on two devices"]
        timing.show(f"Features on the {weights}, against stock Keras", columns, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, help="for the step and the features")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["law", "step", "features", "8-bit", "fit", "fit-large", "norms"],
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="for each thing timed")
    args = parser.parse_args()
    timing.SECONDS = args.seconds
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Keras {keras.__version__}")
    large = "ResNet50 for a GPU" if TORCH_DEVICE == "cuda" else "ResNet50"
    sets = {"sets": args.sets} if args.sets else {}
    parts = {
        "law": check_the_law,
        "step": lambda: time_the_step(**sets),
        "features": lambda: time_the_features(**sets),
        "8-bit": packed.on_device,
        "fit": fitting.with_callback,
        "fit-large": lambda: fitting.with_callback([large]),
        "norms": lambda: norms.table(TORCH_DEVICE),
    }
    for name in args.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
