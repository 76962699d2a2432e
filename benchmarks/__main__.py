"""Prints the tables of docs/speed.md. A ratio above 1 means that tfgradkit is faster."""

import argparse
import inspect
import subprocess
import sys

import keras
import tensorflow as tf

from benchmarks import (
    advice,
    data,
    features,
    fitting,
    growth,
    limits,
    norms,
    packed,
    packed_loss,
    sparse,
    steps,
    timing,
)
from benchmarks.weight_sets import SETS

TABLES = {
    "step": steps.with_statistics,
    "alone": steps.without_statistics,
    "interfaces": steps.other_interfaces,
    "rules": steps.other_rules,
    "bandwidth": limits.bandwidth,
    "passes": limits.passes,
    "fixed": limits.fixed_cost,
    "features": features.table,
    "clippers": features.adaptive_cost,
    "fit": fitting.with_callback,
    "fit-large": lambda: fitting.with_callback(["ResNet50"]),
    "guard": features.guard_cost,
    "norms": norms.table,
    "noise": advice.noise_scale,
    "noise-training": advice.noise_scale_in_training,
    "rates": advice.suggested_rates,
    "labels": advice.swapped_labels,
    "sparse": sparse.table,
    "data": data.table,
    "first": growth.first_calls,
    "churn": growth.churn_table,
    "slices": growth.slices,
    "window": growth.window_bytes,
    "8-bit": packed.table,
    "8-bit-loss": packed_loss.table,
    "import": growth.import_time,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}; by default all"
    )
    parser.add_argument(
        "--sets", nargs="+", choices=SETS, help="the weight sets, in place of a table's own"
    )
    parser.add_argument(
        "--seconds", type=float, default=timing.SECONDS, help="for each thing timed"
    )
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"unknown tables {sorted(unknown)}: choose from {', '.join(TABLES)}")

    if len(args.tables) == 1:
        return run(TABLES[args.tables[0]], args)
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}\n", flush=True)
    options = ["--seconds", str(args.seconds), *(["--sets", *args.sets] if args.sets else [])]
    # A process each, so that no table inherits another's threads and memory.
    for name in args.tables or TABLES:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *options], check=True)


def run(table, args):
    timing.SECONDS = args.seconds
    tf.config.set_visible_devices([], "GPU")  # These timings do not wait for a GPU to finish.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    takes_sets = args.sets and "sets" in inspect.signature(table).parameters
    table(**{"sets": args.sets} if takes_sets else {})


main()
