"""Saving, resuming and exporting."""

import pickle

import keras
import numpy as np
import tensorflow as tf

from tests.drop_in.registry import descend, differs, gradients, program, some_weights
from tests.support import Listing, fit, mirrored, mlp, regression


def resumed(model):
    fit(model)
    return [*model.get_weights(), model.optimizer.iterations]


@program
def a_keras_file_and_a_pickle(optimizers):
    fit(model := mlp(optimizers.Nadam(0.01, use_ema=True)))
    model.save("model.keras")
    return resumed(pickle.loads(pickle.dumps(keras.saving.load_model("model.keras"))))


@program
def a_legacy_h5_file(optimizers):
    fit(model := mlp(optimizers.Adam(0.01), loss=keras.losses.MeanSquaredError()))
    model.save("model.h5")
    loaded = keras.saving.load_model("model.h5")
    return [*loaded.get_weights(), loaded.optimizer.iterations, loaded.optimizer.learning_rate]


@program
def weights_loaded_into_a_built_optimizer(optimizers):
    first, second = mlp(optimizers.Adafactor(0.01)), mlp(optimizers.Adafactor(0.5), seed=1)
    fit(first), first.save_weights("model.weights.h5")
    second.optimizer.build(second.trainable_weights)
    second.load_weights("model.weights.h5")
    return resumed(second)


@program
def a_file_moved_to_replicas(optimizers):
    fit(model := mlp(optimizers.SGD(0.1, 0.9)))
    model.save("model.keras")
    with mirrored().scope():
        return resumed(keras.saving.load_model("model.keras"))


@program
def the_checkpoint_guides_manager(optimizers):
    for _ in range(2):
        model, optimizer = mlp(), optimizers.Adam(0.1)
        checkpoint = tf.train.Checkpoint(step=tf.Variable(1), optimizer=optimizer, net=model)
        manager = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=1)
        checkpoint.restore(manager.latest_checkpoint)
        descend(optimizer, model.trainable_weights)
        manager.save()
    return [*model.weights, optimizer.iterations]


def restored(optimizers, path, **settings):
    weights, optimizer = some_weights(), optimizers.Adam(0.5, **settings)
    optimizer.build(weights)
    tf.train.Checkpoint(weights=weights, optimizer=optimizer).read(
        path
    ).assert_existing_objects_matched()
    return [*descend(optimizer, weights), optimizer.iterations]


@program
def a_checkpoint_written_inside_the_step(optimizers):
    weights, optimizer = some_weights(), optimizers.Adam(0.1, gradient_accumulation_steps=2)
    checkpoint = tf.train.Checkpoint(weights=weights, optimizer=optimizer)

    @tf.function
    def step():
        optimizer.apply(gradients(weights), weights)
        checkpoint.write("state")

    step(), step(), step()
    return restored(optimizers, "state", gradient_accumulation_steps=2)


@program
def an_asynchronous_checkpoint(optimizers):
    weights, optimizer = some_weights(tf.Variable), optimizers.Adam(0.1)
    checkpoint = tf.train.Checkpoint(weights=weights, optimizer=optimizer)
    descend(optimizer, weights)
    checkpoint.write("state", tf.train.CheckpointOptions(enable_async=True))
    descend(optimizer, weights)
    checkpoint.sync()
    return restored(optimizers, "state")


@program
def the_checkpoint_of_a_stock_run(optimizers):
    stock = keras.optimizers.Adam(0.1, gradient_accumulation_steps=2)
    tf.train.Checkpoint(weights=descend(stock), optimizer=stock).write("state")
    return restored(optimizers, "state", gradient_accumulation_steps=2)


@program
def the_checkpoint_of_a_stock_fit_before_the_build(optimizers):
    def model(package):
        return mlp(package.LossScaleOptimizer(package.RMSprop(0.01, momentum=0.5), 4.0, 3))

    fit(first := model(keras.optimizers))
    path = tf.train.Checkpoint(model=first).save("state")
    tf.train.Checkpoint(model=(second := model(optimizers))).restore(path).expect_partial()
    second.optimizer.build(second.trainable_weights)
    return [*resumed(second), second.optimizer.dynamic_scale]


@program
def state_as_a_list_of_arrays(optimizers):
    results = []
    for package in (optimizers, keras.optimizers):
        for window in (None, 2):
            first, second = (
                x.Adam(0.1, gradient_accumulation_steps=window) for x in (package, optimizers)
            )
            second.build(weights := descend(first))
            second.set_weights([variable.numpy() for variable in first.variables])
            results += descend(second, weights)
    return results


@program
def a_state_tree(optimizers):
    first, second = mlp(optimizers.Adam(0.1)), mlp(optimizers.Adam(0.1))
    for model in (first, second):
        for index, weight in enumerate(model.weights):
            weight._path = f"model/weight_{index}"
        model.optimizer.name = "adam"
    fit(first)
    tree = first.get_state_tree("numpy_array")
    fit(first), first.set_state_tree(tree)
    return resumed(first)


class Trainer(tf.Module):
    def __init__(self, optimizer):
        self.weight, self.optimizer = tf.Variable([1.0, 2.0]), optimizer
        optimizer.build([self.weight])

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def train(self, x):
        self.optimizer.apply([x * self.weight], [self.weight])
        return {"weight": self.weight.value()}

    def export(self, folder):
        signatures = {"train": self.train.get_concrete_function()}
        tf.saved_model.save(self, str(folder), signatures)
        return str(folder)


@program
def a_train_step_in_a_saved_model(optimizers):
    trainer = Trainer(optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9), clipnorm=1.0))
    trainer.train(np.ones(2, "float32"))
    loaded = tf.saved_model.load(trainer.export("exported"))
    return [loaded.train(tf.ones(2))["weight"] for _ in range(2)]


@program
def the_variables_of_a_saved_model_as_a_checkpoint(optimizers):
    first, second = Trainer(optimizers.Adam(0.1)), Trainer(optimizers.Adam(0.1))
    first.train(tf.ones(2))
    tf.train.Checkpoint(second).restore(first.export("exported")).expect_partial()
    return [second.train(-tf.ones(2))["weight"], second.optimizer.iterations]


def converted(optimizer, *operations):
    converter = tf.lite.TFLiteConverter.from_saved_model(Trainer(optimizer).export("exported"))
    converter.target_spec.supported_ops = [tf.lite.OpsSet[name] for name in operations]
    return [converter.convert()[4:8] == b"TFL3"]


@program
def the_on_device_training_guide(optimizers):
    settings = {"global_clipnorm": 1.0, "weight_decay": 0.1}
    made = [optimizers.SGD(), optimizers.Adam(**settings), optimizers.RMSprop(momentum=0.5)]
    return [converted(x, "TFLITE_BUILTINS", "SELECT_TF_OPS") for x in made]


@differs("a train step converted to TFLite")
def tflite_without_select_ops(optimizers):
    return converted(optimizers.SGD(), "TFLITE_BUILTINS")


@differs("`exclude_from_weight_decay`")
def exclusions_after_loading(optimizers):
    model = mlp(optimizers.AdamW(0.1, 0.5))
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    model.train_on_batch(*regression()), model.save("model.keras")
    return resumed(keras.saving.load_model("model.keras"))


@differs("saved state that does not fit")
def a_file_of_another_rule(optimizers):
    first, second = mlp(optimizers.Adam()), mlp(optimizers.SGD())
    first.train_on_batch(*regression()), first.save_weights("model.weights.h5")
    second.optimizer.build(second.trainable_weights)
    second.load_weights("model.weights.h5")
    return second.weights


@differs("`load_weights` before the optimizer is built")
def weights_loaded_before_the_build(optimizers):
    first, second = mlp(optimizers.Adam()), mlp(optimizers.Adam())
    first.train_on_batch(*regression()), first.save_weights("model.weights.h5")
    second.load_weights("model.weights.h5")
    return [second.optimizer.iterations]


@program
def weights_through_their_optimizer(optimizers):
    optimizer = optimizers.SGD(0.1)
    checkpoint, weights = tf.train.Checkpoint(optimizer=optimizer), descend(optimizer)
    checkpoint.write("state"), descend(optimizer, weights), checkpoint.read("state")
    return weights


@program
def a_checkpoint_of_layers_in_a_list(optimizers):
    results = []
    for package in (optimizers, keras.optimizers):
        fit(first := Listing(package))
        path, second = tf.train.Checkpoint(model=first).write("state"), Listing(optimizers)
        second.optimizer.build(second.trainable_weights)
        tf.train.Checkpoint(model=second).read(path).assert_existing_objects_matched()
        results += [*second.get_weights(), second.optimizer.iterations]
    return results


@differs("a twin's file, loaded into a stock optimizer")
def going_back_to_stock(optimizers):
    first, second = mlp(optimizers.Adam()), mlp(keras.optimizers.Adam())
    first.train_on_batch(*regression()), first.save_weights("model.weights.h5")
    second.optimizer.build(second.trainable_weights)
    second.load_weights("model.weights.h5")
    return [second.optimizer.iterations]
