"""4,096 ids of a table 32 wide, with a global clip and statistics."""

import keras
import tensorflow as tf

import tfgradkit as gk
from benchmarks.timing import against, race, show


def sparse_step(optimizer, rows):
    table = keras.Variable(tf.zeros([rows, 32]))
    values = tf.Variable(tf.random.normal([4096, 32]))
    if isinstance(optimizer, gk.GradientMixin):
        gk.GradientStats().attach(optimizer)

    @tf.function(autograph=False)
    def run():
        ids = tf.random.uniform([4096], maxval=rows, dtype=tf.int32)
        optimizer.apply([tf.IndexedSlices(values.value(), ids, tf.constant([rows, 32]))], [table])

    return run


def table(rows=1_000_000):
    results = []
    for rule, own in (("SGD", {}), ("Adagrad", {}), ("Adam", {"lazy": True})):
        ours = getattr(gk.optimizers, rule)
        times = race(
            {
                "gk": sparse_step(ours(global_clipnorm=1.0, **own), rows),
                "larger": sparse_step(ours(global_clipnorm=1.0, **own), 10 * rows),
                "stock": sparse_step(getattr(keras.optimizers, rule)(global_clipnorm=1.0), rows),
            }
        )
        results.append(
            [
                f"lazy {rule}" if own else rule,
                times["gk"],
                against(times, "stock"),
                against(times, "larger"),
            ]
        )
    show(
        f"Sparse steps on {rows:,} rows",
        ["rule", "ms", "stock, no statistics", "time at 10× the rows"],
        results,
    )
