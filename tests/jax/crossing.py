"""As a program, TensorFlow's half of runs that change backend in mid-window."""

import importlib
import sys

import keras
import numpy as np

from tests.conformance.harness import Mode
from tests.conformance.registry import CLIPPERS, OPTIMIZERS

Run = importlib.import_module(f"tests.conformance.on_{keras.config.backend()}").Run
CASES = OPTIMIZERS | {name: CLIPPERS[name] for name in ("AutoClip", "ZClip", "AdaGC", "SkipSpikes")}
del CASES["ScheduleFreeAdamW"]  # Keras's own two backends disagree on it.
MODE = Mode("eager", window=2, sizes=(7, 1), scaling="gk", spoiled=True)
SUFFIXES = (".keras", ".weights.h5")


def begin(case, prefix):
    (run := Run(CASES[case], MODE)).feed(run.calls()[:7])
    for suffix in SUFFIXES:
        run.save(f"{prefix}-{case}{suffix}")


def finish(case, prefix):
    results = []
    for suffix in SUFFIXES:
        (run := Run(CASES[case], MODE)).load(f"{prefix}-{case}{suffix}")
        run.feed(run.calls()[7:])
        results.append(np.concatenate([x.ravel() for x in run.result()]))
    return results


if __name__ == "__main__":
    folder, *cases = sys.argv[1:]
    for case in cases:
        begin(case, f"{folder}/tensorflow")
    np.savez(f"{folder}/finished", **{case: finish(case, f"{folder}/jax") for case in cases})
