"""Runs `gpu_export.py`'s programs through JAX's XLA client, on a GPU if there is one.

python -m benchmarks.gpu_run FOLDER

It needs JAX, PyTorch and NumPy, and no TensorFlow. It checks each program's result against
TensorFlow's on a CPU, and then times it.
"""

import argparse
import json
import os
import pathlib
import re
import statistics
import time

import numpy as np

STEPS = 20


def initial_value(entry):
    if "value" in entry:
        return np.array(entry["value"], entry["dtype"]).reshape(entry["shape"])
    if entry["seed"] is None:
        return np.zeros(entry["shape"], "float32")
    return np.random.RandomState(entry["seed"]).normal(0, 1e-3, entry["shape"]).astype("float32")


def fingerprint(value):
    """The norm, and a projection that changes if any entry does."""
    flat = np.asarray(value, "float64").ravel()
    return [float(np.linalg.norm(flat)), float(flat @ np.cos(np.arange(flat.size)))]


def milliseconds(step, wait):
    def timed():
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        wait()
        return (time.perf_counter() - start) * 1e3 / STEPS

    return statistics.median([timed() for _ in range(8)][1:])


def time_program(path):
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)
    program, saved = path.read_text(), json.loads(path.with_suffix(".json").read_text())
    aliases = re.findall(
        r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", program
    )
    updated = {int(result): int(argument) for argument, result in aliases}
    backend = jax.extend.backend.get_backend()
    executable = backend.compile_and_load(program, backend.local_devices()[:1])
    state = [jax.numpy.array(initial_value(entry)) for entry in saved["inputs"]]

    def step():
        results = executable.execute(state)
        for result, argument in updated.items():
            state[argument] = results[result]

    step()
    for value, expected in zip(state, saved["after"], strict=True):
        np.testing.assert_allclose(
            fingerprint(value), expected, 0, 1e-4 * expected[0], err_msg=str(path)
        )
    return milliseconds(step, lambda: jax.block_until_ready(state)), backend.local_devices()[
        0
    ].device_kind


def time_pytorch(shapes):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = [torch.randn(shape, device=device).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.Adam(weights, 1e-4, fused=True)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return milliseconds(
        lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), optimizer.step()), wait
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    for path in sorted(parser.parse_args().folder.glob("*-tfgradkit.mlir")):
        name = path.stem.removesuffix("-tfgradkit")
        (ours, device), (stock, _) = (
            time_program(path),
            time_program(path.with_stem(f"{name}-keras")),
        )
        pytorch = time_pytorch(json.loads(path.with_suffix(".json").read_text())["shapes"])
        print(
            f"{name} on {device}: results match; {ours:.3g} ms; "
            f"{stock / ours:.2f}× stock Keras under XLA; {pytorch / ours:.2f}× PyTorch"
        )


if __name__ == "__main__":
    main()
