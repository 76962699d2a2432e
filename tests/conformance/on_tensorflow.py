"""TensorFlow's modes, and how a case is run in them."""

import contextlib

import numpy as np

from tests.conformance import harness
from tests.conformance.harness import Mode
from tests.support import mirrored, tf, through

MODES = {
    "eager, resumed": Mode("eager", resume=".ckpt", resume_at=2, spoiled=True),
    "xla, sparse, scaled": Mode("xla", sparse=True, scaling="gk", spoiled=True),
    "fit, sliced": Mode(fit=True, micro_batch_size=3),
    "uneven window, resumed": Mode(
        window=2, sizes=(7, 1), sparse=True, scaling="fixed", resume=".keras"
    ),
    "replicas, sparse": Mode(replicated=True, sparse=True, spoiled=True),
    "replicas, window, resumed": Mode(
        replicated=True, window=2, sizes=(1, 4, 0, 3), scaling="gk", resume=".weights.h5"
    ),
    "bfloat16, resumed": Mode(dtype="bfloat16", resume=".weights.h5", resume_at=3),
}
# A schedule meets the rest of the pipeline only in the step count.
SCHEDULE_MODES = ["xla, sparse, scaled", "fit, sliced", "uneven window, resumed"]
# These differ from the above only in code that is the same for every case.
FURTHER_MODES = {
    "function": Mode(),
    "eager window": Mode("eager", window=4, sparse=True, spoiled=True),
    "eager replicas": Mode("eager", replicated=True, window=2, sparse=True),
    "xla window": Mode("xla", window=2, sizes=(3, 5), sparse=True, scaling="gk", spoiled=True),
    "keras scaler": Mode(scaling="keras", window=2, sparse=True),
    "keras scaler, replicas": Mode(scaling="keras", replicated=True, fit=True),
    "fit": Mode(fit=True),
    "fit, xla, sliced": Mode("xla", fit=True, window=2, sizes=(5, 3), micro_batch_size=2),
    "fit, replicas, window": Mode(fit=True, replicated=True, window=2, spoiled=True),
    "fit, replicas, sliced": Mode(fit=True, replicated=True, micro_batch_size=3, scaling="gk"),
    "float16, sparse": Mode(dtype="float16", sparse=True, resume=".keras", resume_at=2),
    "float64": Mode(dtype="float64", window=2, resume=".ckpt"),
    "large tensors": Mode(
        sparse=True, shapes=((9000, 2), (130, 130), (2,), (130, 130), (2,), (1,))
    ),
}


class Run(harness.Run):
    def __init__(self, case, mode, strategy=None):
        self.strategy = strategy or (mirrored() if mode.replicated else None)
        self.replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        super().__init__(case, mode)

    def scope(self):
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def adopt(self):
        super().adopt()
        step = (lambda x: self.strategy.run(self.piece, (x,))) if self.strategy else self.piece
        self.step = through(self.mode.interface, step)

    def piece(self, x):
        model, optimizer, count = self.model, self.model.optimizer, tf.shape(x[0])[0]
        weighted = self.mode.sizes is not None
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model.call(x)) / (1 if weighted else self.replicas)
            loss = optimizer.scale_loss(loss)
        grads = tape.gradient(loss, model.trainable_weights)
        assert isinstance(grads[0], tf.IndexedSlices)
        grads = grads if self.mode.sparse else [tf.convert_to_tensor(g) for g in grads]
        optimizer.apply_gradients(
            zip(grads, model.trainable_weights), **{"weight": count} if weighted else {}
        )

    def feed(self, calls):
        for pieces in calls:
            if self.strategy:
                self.step(
                    self.strategy.experimental_distribute_values_from_function(
                        lambda context, pieces=pieces: tuple(
                            map(tf.constant, pieces[context.replica_id_in_sync_group])
                        )
                    )
                )
            else:
                self.step(tuple(map(tf.constant, pieces[0])))

    def fit(self, calls):
        joined = [tuple(np.concatenate(x) for x in zip(*pieces)) for pieces in calls]
        specs = tuple(tf.TensorSpec([None, x.shape[1]], x.dtype) for x in joined[0])
        data = tf.data.Dataset.from_generator(lambda: iter(joined), output_signature=specs)
        data = data.map(lambda *x: (x, tf.zeros(tf.shape(x[0])[:1])))
        self.model.fit(
            data.apply(tf.data.experimental.assert_cardinality(len(joined))),
            shuffle=False,
            verbose=0,
        )

    def checkpoint(self):
        return tf.train.Checkpoint(
            weights=self.model.trainable_weights, optimizer=self.model.optimizer
        )
