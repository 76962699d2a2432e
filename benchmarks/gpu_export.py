"""Exports whole steps as StableHLO, with inputs and TensorFlow's results, for `gpu_run.py`.

python -m benchmarks.gpu_export FOLDER
"""

import argparse
import json
import pathlib

import keras
import numpy as np

import tfgradkit as gk
from benchmarks.gpu_run import fingerprint, initial_value
from benchmarks.workloads import SETS, TUNED, clipped, step
from tfgradkit.backends.tensorflow import arithmetic


def export(folder, name, package):
    shapes = SETS[name]()
    run = step(shapes, clipped(package), statistics=True, interface="xla")
    concrete = run.get_concrete_function()
    # The program's arguments are the captured variables, in order.
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    variables = [by_handle[id(handle)] for handle in concrete.captured_inputs]
    inputs = []
    for seed, variable in enumerate(variables):
        value = variable.numpy()
        entry = {"shape": value.shape, "dtype": value.dtype.name}
        # Large values are made from a seed on both sides, which keeps the folder small.
        if value.dtype == np.float32 and value.size > 1:
            entry["seed"] = seed if value.any() else None
        else:
            entry["value"] = value.tolist()
        variable.assign(initial_value(entry))
        inputs.append(entry)
    program = run.experimental_get_compiler_ir()(stage="stablehlo")
    run()
    stem = folder / f"{name}-{package.__name__}"
    stem.with_suffix(".mlir").write_text(program)
    after = [fingerprint(variable.numpy()) for variable in variables]
    stem.with_suffix(".json").write_text(
        json.dumps({"shapes": shapes, "inputs": inputs, "after": after})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=TUNED)
    args = parser.parse_args()
    arithmetic.is_cpu = lambda _: False  # Export the program that a GPU would get.
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        for package in (gk, keras):
            export(args.folder, name, package)


if __name__ == "__main__":
    main()
