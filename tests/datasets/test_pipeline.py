import pickle
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.datasets.fixtures import GREY, whole, write_idx
from tests.support import INTERFACES, close, mirrored, through
from tfgradkit.datasets import binarize, load_mnist, mnist_arrays


@pytest.fixture
def folder(tmp_path):
    return write_idx(tmp_path)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float16"])
def test_binarize_draws_ones_with_the_pixels_probability(dtype, interface):
    levels = np.array([0, 1, 128, 254, 255])
    x = np.tile(levels if dtype == "uint8" else levels / 255, (400_001, 1)).astype(dtype)
    draw = through(interface, binarize)
    first, second = (draw(x).numpy().astype("float64") for _ in range(2))
    assert (first[:, 0].max(), first[:, -1].min()) == (0, 1)
    close(first.mean(0), levels / 255, 0, 3e-3)
    assert (first != second).any()
    close(draw(x[:99], 7), draw(x[:99], 7), 0)


def test_binarize_refuses_grey_levels_as_floats():
    with pytest.raises(ValueError, match="255"):
        binarize(np.array([0.0, 255.0]))


def test_train_is_reshuffled_and_resampled_and_the_rest_is_fixed(folder):
    data, other = (load_mnist(16, path=folder, seed=seed, labels=True) for seed in (1, 2))
    (x1, y1), (x2, y2) = ([np.concatenate(x) for x in zip(*data.train)] for _ in range(2))
    assert sorted(y1) == sorted(y2) == list(range(50))
    assert y1.tolist() != y2.tolist()
    assert (x1[np.argsort(y1)] != x2[np.argsort(y2)]).mean() > 0.3
    assert np.corrcoef(x1.ravel(), GREY[0][y1].ravel())[0, 1] > 0.5
    arrays = mnist_arrays(binarization="dynamic", path=folder)
    for split in ("valid", "test"):
        for dataset in (data, data, other):
            close(whole(getattr(dataset, split).map(lambda x, y: x)), getattr(arrays, split), 0)
    assert np.unique(np.concatenate(arrays)).tolist() == [0, 1]


def test_each_batch_gets_its_own_noise(tmp_path):
    path = write_idx(tmp_path, train=np.full((3000, 28, 28), 128, "uint8"))
    assert len(np.unique(whole(load_mnist(100, path=path).train), axis=0)) == 2500


@pytest.mark.parametrize("how", ["argument", "global"])
def test_a_seed_repeats_the_whole_sequence(how, folder):
    def epochs(seed):
        if how == "global":
            keras.utils.set_random_seed(seed)
        train = load_mnist(path=folder, seed=seed if how == "argument" else None).train
        return np.stack([whole(train), whole(train)])

    close(epochs(0), epochs(0), 0)
    assert (epochs(0) != epochs(1)).any()


def test_global_random_state_is_untouched(folder):
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    whole(load_mnist(path=folder).train), mnist_arrays(binarization="dynamic", path=folder)
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


def test_shapes_lengths_fit_and_tf_function(folder):
    data = load_mnist(16, path=folder, labels=True, shape=(28, 28, 1))
    assert [len(split) for split in data] == [4, 1, 1]
    assert data.train.element_spec == (
        tf.TensorSpec([None, 28, 28, 1]),
        tf.TensorSpec([None], tf.int32),
    )
    assert [len(y) for _, y in data.train] == [16, 16, 16, 2]
    assert (
        int(
            tf.function(
                lambda: data.train.reduce(0, lambda n, batch: n + tf.reduce_sum(batch[1]))
            )()
        )
        == 49 * 25
    )
    model = keras.Sequential(
        [keras.Input([28, 28, 1]), keras.layers.Flatten(), keras.layers.Dense(60, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(data.train, validation_data=data.valid, epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 8


def test_no_two_replicas_get_the_same_example(folder):
    distributed = mirrored().experimental_distribute_dataset(
        load_mnist(16, path=folder, labels=True).train
    )
    first, second = (
        [int(i) for _, y in distributed for part in y.values for i in part] for _ in range(2)
    )
    assert sorted(first) == list(range(50))
    assert first != second


@pytest.mark.parametrize(
    "argument",
    [
        {"batch_size": 0},
        {"shape": (28, 27)},
        {"shape": 784},
        {"binarization": "fixed"},
        {"seed": 0.5},
        {"path": 3},
    ],
    ids=str,
)
def test_bad_arguments_are_refused(argument, folder):
    with pytest.raises(ValueError, match=next(iter(argument))):
        load_mnist(**{"path": folder, **argument})
