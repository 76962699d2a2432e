"""AdamW with 8-bit state: its memory and time on 100M parameters."""

import functools
import gc
import os

import keras
import numpy as np

import tfgradkit as gk
from benchmarks.timing import against, in_new_process, once, peak_megabytes, race, show

ON_JAX = keras.config.backend() == "jax"
BOTH_FORMS = {"slot_dtype": "int8", "weight_specs": [gk.WeightSpec("", master_copy="int8")]}
FORMS = {
    "stock, float32": (keras, "float32", {}),
    "twin, float32": (gk, "float32", {}),
    "twin, bfloat16": (gk, "bfloat16", {}),
    "twin, bfloat16, 8 bits": (gk, "bfloat16", BOTH_FORMS),
}


def language_model(width=768, blocks=11, words=30_522):
    """BERT's shapes."""
    block = [(width, width), (width,)] * 4 + [(width, 4 * width), (4 * width,), (4 * width, width)]
    return [(words, width), *(block + [(width,)] * 5) * blocks]


def stepper(form, interface, shapes):
    """A step, and the bytes of its weights, gradient and state."""
    package, dtype, arguments = FORMS[form]
    normal = functools.partial(keras.random.normal, stddev=0.02, dtype=dtype)
    weights = [keras.Variable(normal(shape), dtype=dtype) for shape in shapes]
    grads = [normal(shape) for shape in shapes]
    optimizer = package.optimizers.AdamW(global_clipnorm=1.0, **arguments)
    optimizer.build(weights)
    held = sum(x.numpy().nbytes for x in [*weights, *weights, *optimizer.variables])
    if ON_JAX:
        import jax

        pure = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))
        state = [[x.value for x in group] for group in (weights, optimizer.variables)]

        def step():
            state[:] = jax.block_until_ready(pure(state[1], grads, state[0]))

        step.memory = lambda: pure.lower(state[1], grads, state[0]).compile().memory_analysis()
        return step, held
    import tensorflow as tf

    def apply(grads):
        optimizer.apply(grads, weights)

    if interface != "eager":
        apply = tf.function(apply, jit_compile=interface == "XLA")
    return lambda: apply(grads), held


def memory(form, interface, blocks):
    """Megabytes held, and at a step's peak: those and what the step adds, once it is compiled."""
    step, held = stepper(form, interface, language_model(blocks=blocks))
    first = once(step)
    step(), gc.collect()
    return held / 2**20, held / 2**20 + peak_megabytes(step), first


def on_device(blocks=11):
    """On JAX. The peak is what the compiler plans: the step's arguments, and its own buffers."""
    rows, steps = [], {}
    for form in FORMS:
        steps[form], held = stepper(form, "XLA", language_model(blocks=blocks))
        first, plan = once(steps[form]), steps[form].memory()
        added = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        rows.append([form, held // 2**20, (held + added) // 2**20, first])
    times = race(steps)
    rows = [[*row, times[row[0]], against(times, row[0], "twin, float32")] for row in rows]
    columns = ["optimizer", "held MB", "peak MB", "first call, s", "ms", "of the float32 twin's"]
    show("AdamW with a global clip on BERT's shapes", columns, rows)


def table(blocks=11):
    shapes, rows = language_model(blocks=blocks), []
    for interface in ["XLA"] if ON_JAX else ["XLA", "tf.function", "eager"]:
        times = race({form: stepper(form, interface, shapes)[0] for form in FORMS})
        gc.collect()
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the count.
        sizes = {
            x: in_new_process("benchmarks.packed", "memory", x, interface, blocks) for x in FORMS
        }
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        stock = sizes["stock, float32"]
        for form, (held, peak, first) in sizes.items():
            shares = [f"{held / stock[0]:.2f}", f"{peak / stock[1]:.2f}"]
            time = against(times, form, "twin, float32")
            rows.append(
                [
                    interface,
                    form,
                    round(held),
                    round(peak),
                    *shares,
                    times[form],
                    time,
                    first,
                ]
            )
    show(
        f"AdamW with a global clip on {sum(map(np.prod, shapes)) / 1e6:.0f}M parameters",
        [
            "step",
            "optimizer",
            "held MB",
            "peak MB",
            "held, of stock",
            "peak, of stock",
            "ms",
            "of the float32 twin's",
            "first call, s",
        ],
        rows,
    )


if __name__ == "__main__":  # On JAX, where `python -m benchmarks` does not run.
    table()
