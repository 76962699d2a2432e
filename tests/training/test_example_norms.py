import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

import tfgradkit as gk
from tests.conformance.registry import norm
from tests.support import ON_JAX, close, mirrored, mlp, regression, tf
from tests.training.test_forward_pass import state_of

RANDOM = np.random.default_rng(0)
IMAGES, TOKENS = RANDOM.random((7, 6, 5, 2), "float32"), RANDOM.integers(0, 4, (7, 5), "int32")


def twice(layer):
    return lambda x: layer(layer(x))


def attending(x):
    return layers.MultiHeadAttention(2, 2)(x, x)


BODIES = {
    "dense": lambda: [layers.Flatten(), layers.Dense(3, "tanh", kernel_regularizer="l2")],
    "shared": lambda: [layers.Flatten(), layers.Dense(3), twice(layers.Dense(3, "tanh"))],
    "convolutions": lambda: [
        layers.Conv2D(3, (3, 2), 2, "same"),
        layers.Conv2D(2, 2, dilation_rate=(2, 1), activity_regularizer="l1"),
        layers.Conv2DTranspose(2, 2, 2),
        layers.DepthwiseConv2D(1),
    ],
    "normalization": lambda: [layers.BatchNormalization(), layers.Dropout(0.5)],
    "attention": lambda: [layers.Embedding(4, 4), attending, layers.LayerNormalization()],
    "recurrent": lambda: [layers.Embedding(4, 3, mask_zero=True), layers.LSTM(3)],
    "text": lambda: [layers.Embedding(4, 3), layers.Conv1D(2, 3)],
}


def one_by_one_on_jax(model, x, y, weights):
    import jax

    def loss(values, x, y, weights):
        others = model.non_trainable_variables, model.metrics_variables
        return model.compute_loss_and_updates(values, *others, x, y, weights)[0]

    gradient, values = jax.jit(jax.grad(loss)), [x.value for x in model.trainable_weights]
    examples = zip(x[:, None], y[:, None], weights[:, None])
    return [norm(gradient(values, *example)) for example in examples]


def one_by_one(model, x, y, weights):
    if ON_JAX:
        return one_by_one_on_jax(model, x, y, weights)
    norms = []
    for i in range(len(x)):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(None, y[i : i + 1], model(x[i : i + 1]), weights[i : i + 1])
        grads = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))
        norms.append(tf.linalg.global_norm(list(grads)))
    return norms


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(("name", "jit"), [*((x, False) for x in BODIES), ("text", True)])
def test_each_norm_is_that_of_a_batch_of_one(name, jit):
    body = BODIES[name]()
    x = TOKENS if isinstance(body[0], layers.Embedding) else IMAGES
    hidden = inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    for layer in [*body, layers.Flatten(), layers.Dense(2)]:
        hidden = layer(hidden)
    model, (y, weights) = keras.Model(inputs, hidden), (IMAGES[:, 0, 0], IMAGES[:, 1, 1, 1])
    model.compile("adam", "mse", jit_compile=jit)
    before = state_of(model)
    norms = gk.example_norms(model, x, y, weights, batch_size=6)
    close(state_of(model), before, 0)
    assert not model.optimizer.built
    close(list(norms), one_by_one(model, x, y, weights), 1e-4)


def test_a_dataset_several_outputs_and_a_model_on_replicas():
    (x, y), inputs = regression(11), keras.Input([4], name="x")
    with mirrored().scope():
        heads = {name: layers.Dense(1, kernel_initializer="zeros")(inputs) for name in "ab"}
        model = keras.Model({"x": inputs}, heads)
        model.compile("sgd", {"a": "mse", "b": "mse"}, loss_weights={"a": 0.3, "b": 0.4})
    data = tf.data.Dataset.from_tensor_slices(({"x": x}, {"a": y, "b": y})).batch(4)
    close(gk.example_norms(model, data), abs(y[:, 0]) * np.sqrt((x**2).sum(1) + 1))
    close(model.metrics_variables, [0] * len(model.metrics_variables))
    with pytest.raises(ValueError, match="never ends"):
        gk.example_norms(model, data.repeat())


def test_memory_on_the_host_does_not_grow_with_the_data():
    model, (x, y) = mlp("sgd", 64), regression(100_000, 64)
    gk.example_norms(model, x[:9], y[:9])
    tracemalloc.start()
    try:
        gk.example_norms(model, x, y)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_model_that_is_not_compiled_is_refused():
    for function in (gk.example_norms, gk.find_learning_rate):
        with pytest.raises(ValueError, match="compiled Keras model"):
            function(mlp(), *regression())
