"""Trains one case in one mode, and gives what stock Keras does with one dense float32 gradient."""

import dataclasses
import math

import keras
import numpy as np
from keras import ops

import tfgradkit as gk
from tests.conformance.registry import classes

STEPS, BATCH = 5, 8
NAMES = ["table", "kernel_a", "bias_a", "kernel_b", "bias_b", "gain"]
SHAPES = [(7, 2), (3, 2), (2,), (3, 2), (2,), ()]


@dataclasses.dataclass(frozen=True)
class Mode:
    interface: str = "function"
    fit: bool = False
    replicated: bool = False
    window: int = 1
    sizes: tuple | None = None  # Of a batch's pieces, which are then given their `weight`.
    micro_batch_size: int | None = None
    sparse: bool = False
    scaling: str | None = None  # "fixed", "gk" or "keras"
    spoiled: bool = False  # Whether a batch with a NaN comes third.
    resume: str | None = None  # The file's suffix.
    resume_at: int = 5  # In calls.
    dtype: str = "float32"
    shapes: tuple = tuple(SHAPES)


@keras.saving.register_keras_serializable("tests")
class Linear(keras.Model):
    """Its output is linear in its weights, so each example is its own gradient."""

    def __init__(self, shapes=SHAPES, weight_dtype="float32", **kwargs):
        super().__init__(**kwargs)
        self.shapes, self.weight_dtype = [tuple(shape) for shape in shapes], weight_dtype
        for name, value in zip(NAMES, initial_weights(self.shapes)):
            self.add_weight(
                shape=value.shape, dtype=weight_dtype, name=name, autocast=False
            ).assign(value)
        self.built = True

    def call(self, x):
        ids, coefficients = x
        table, *dense = self.trainable_weights
        looked_up = ops.sum(ops.cast(ops.take(table, ops.cast(ids, "int32"), 0), "float32"), 1)
        flat = ops.concatenate([ops.reshape(ops.cast(w, "float32"), [-1]) for w in dense], 0)
        width = table.shape[1]
        return ops.sum(coefficients[:, :width] * looked_up, 1) + ops.sum(
            coefficients[:, width:] * flat, 1
        )

    def get_config(self):
        return {"shapes": self.shapes, "weight_dtype": self.weight_dtype}


@keras.saving.register_keras_serializable("tests")
def output_loss(_, output):
    return output


def initial_weights(shapes):
    random = np.random.default_rng(1)
    return [np.asarray(random.integers(1, 9, shape) / 8, "float32") for shape in shapes]


def batches(shapes):
    """Coefficients whose sums are exact even in bfloat16, and never 0, where Lion's sign jumps."""
    random = np.random.default_rng(2)
    width = shapes[0][1] + sum(math.prod(shape) for shape in shapes[1:])
    for step in range(STEPS):
        coefficients = random.integers(0, 4, (BATCH, width)) + (np.arange(BATCH) == 0)[:, None]
        coefficients = coefficients * random.choice([-1, 1], width) * (1 if step == 3 else 0.25)
        yield random.integers(0, shapes[0][0], (BATCH, 2), "int32"), coefficients.astype("float32")


def dense_gradient(batch, shapes):
    ids, coefficients = batch
    table, width = np.zeros(shapes[0]), shapes[0][1]
    np.add.at(table, ids, coefficients[:, None, :width] / BATCH)
    ends = np.cumsum([math.prod(shape) for shape in shapes[1:]])
    pieces = np.split(coefficients[:, width:].mean(0), ends[:-1])
    return [table, *(piece.reshape(shape) for piece, shape in zip(pieces, shapes[1:]))]


def expected(case, shapes=SHAPES):
    weights = [keras.Variable(x, name=name) for name, x in zip(NAMES, initial_weights(shapes))]
    optimizer, clip = classes(case.rule)[1](0.0, **case.shared), case.clip()
    for batch in batches(shapes):
        step = int(optimizer.iterations.numpy())
        optimizer.learning_rate = float(case.rate(step))
        vars(optimizer).update({name: value(step) for name, value in case.scheduled.items()})
        if not (grads := clip(dense_gradient(batch, shapes), [w.numpy() for w in weights])):
            continue
        state = [weights[0], *(v for v in optimizer.variables if v.name.startswith("table"))]
        before, used = [v.numpy() for v in state], np.isin(range(shapes[0][0]), batch[0])
        optimizer.apply([ops.convert_to_tensor(g, "float32") for g in grads], weights)
        for variable, old in zip(state, before) if case.lazy else ():
            variable.assign(np.where(used[:, None], variable.numpy(), old))
    optimizer.finalize_variable_values(weights)
    return [*(w.numpy() for w in weights), optimizer.iterations.numpy()]


def without_strays(case, actual, oracle):
    """`actual`, with the oracle's values where it is far from them, if that is rare enough."""
    if not case.strays:
        return actual
    actual = [np.asarray(x, np.float64) for x in actual]
    far = [np.abs(x - y) > case.error + 2**-8 * np.abs(y) for x, y in zip(actual, oracle)]
    assert max(x.mean() for x in far) <= case.strays
    return list(map(np.where, far, oracle, actual))


class Run:
    """A subclass for each backend gives `scope`, `feed` and `fit`."""

    replicas = 1

    def __init__(self, case, mode):
        self.case, self.mode = case, mode
        self.create()

    def create(self):
        mode = self.mode
        with self.scope():
            optimizer = classes(self.case.rule)[0](
                **{"learning_rate": 0.05, **self.case.shared, **self.case.own()},
                gradient_accumulation_steps=mode.window if mode.window > 1 else None,
                loss_scale_factor=64.0 if mode.scaling == "fixed" else None,
            )
            if mode.scaling in ("gk", "keras"):
                package = gk if mode.scaling == "gk" else keras
                optimizer = package.optimizers.LossScaleOptimizer(optimizer, 64.0, 2)
            self.model = Linear(mode.shapes, mode.dtype)
            self.model.compile(optimizer, output_loss, jit_compile=mode.interface == "xla")
        self.adopt()

    def adopt(self):
        if self.mode.fit and (self.mode.sizes or self.mode.micro_batch_size):
            gk.prepare(self.model, micro_batch_size=self.mode.micro_batch_size)

    def calls(self):
        """For each call, a piece for each replica."""
        data = list(batches(self.mode.shapes))
        if self.mode.spoiled:
            data.insert(2, (data[0][0], data[0][1].copy()))
            data[2][1][-1, -1] = np.nan
        count = self.mode.window * self.replicas
        cuts = np.cumsum(self.mode.sizes or [BATCH // count] * count)[:-1]
        pieces = [piece for batch in data for piece in zip(*(np.split(x, cuts) for x in batch))]
        return [pieces[i : i + self.replicas] for i in range(0, len(pieces), self.replicas)]

    def save(self, path):
        if path.endswith(".keras"):
            self.model.save(path)
        elif path.endswith(".h5"):
            self.model.save_weights(path)
        else:
            self.checkpoint().write(path)

    def load(self, path):
        if path.endswith(".keras"):
            with self.scope():
                self.model = keras.saving.load_model(path)
            return self.adopt()
        self.create()
        if path.endswith(".h5"):
            self.model.load_weights(path)
        else:
            self.checkpoint().read(path).assert_existing_objects_matched().expect_partial()

    def result(self):
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        state = (*self.model.trainable_weights, self.model.optimizer.iterations)
        return [x.numpy().astype("float64") for x in state]

    def whole(self, folder):
        calls = self.calls()
        if self.mode.resume:
            self.feed(calls[: self.mode.resume_at])
            self.save(path := f"{folder}/state{self.mode.resume}")
            self.load(path)
            calls = calls[self.mode.resume_at :]
        (self.fit if self.mode.fit else self.feed)(calls)
        return self.result()
