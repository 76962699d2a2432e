"""Programs that call `fit`."""

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers

from tests.drop_in.registry import differs, program
from tests.support import fit, mirrored, mlp, regression


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(1)

    def call(self, x):
        return self.head(self.hidden(x))


@program
def an_average_of_weights_made_in_the_first_step(optimizers):
    models = [keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1)]), Subclassed()]
    for model, jit in zip(models, (False, True)):
        model.compile(optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "mse", jit_compile=jit)
        fit(model)
    return [weight for model in models for weight in model.weights]


@program
def eagerly_and_in_groups_of_steps(optimizers):
    models = [
        mlp(optimizers.RMSprop(0.01), run_eagerly=True),
        mlp(optimizers.AdamW(0.01), steps_per_execution=3),
    ]
    return [fit(model, epochs=2)["loss"] for model in models]


@program
def on_replicas_without_an_input(optimizers):
    with mirrored().scope():
        model = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(1)])
        model.compile(optimizers.SGD(0.1, 0.9, weight_decay=0.1), "mse")
    return [fit(model, epochs=2)["loss"], *model.weights]


@program
def on_a_strategy_of_one_device(optimizers):
    results = []
    for strategy, jit in (
        (tf.distribute.OneDeviceStrategy("CPU:1"), False),
        (tf.distribute.MirroredStrategy(["CPU:0"]), True),
    ):
        with strategy.scope():
            model = mlp(optimizers.Nadam(0.1), jit_compile=jit)
        results += [fit(model, epochs=2)["loss"]]
    return results


@program
def mixed_precision(optimizers):
    results = []
    for policy in ("mixed_float16", "mixed_bfloat16"):
        keras.config.set_dtype_policy(policy)
        model = mlp(optimizers.SGD(0.1))
        model.train_on_batch(*(x / 99 for x in regression()))
        results += model.weights
    keras.config.set_dtype_policy("float32")
    return results


@program
def the_rate_set_by_callbacks(optimizers):
    model = mlp(optimizers.SGD(0.1))
    plateau = callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9)
    halving = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.optimizer.learning_rate.assign(
            model.optimizer.learning_rate * 0.9
        )
    )
    history = fit(model, epochs=3, callbacks=[plateau, halving, callbacks.TensorBoard("logs")])
    return [history["learning_rate"], *model.weights]


@program
def the_same_optimizer_compiled_twice(optimizers):
    model = mlp(optimizer := optimizers.Adam(0.01))
    fit(model)
    model.layers[0].trainable = False
    model.compile(optimizer, "mae")
    fit(model)
    return model.weights


@program
def low_rank_adapters(optimizers):
    model = mlp()
    model.layers[1].enable_lora(2)
    model.compile(optimizers.AdamW(0.01, weight_decay=0.1), "mse")
    model.optimizer.exclude_from_weight_decay(var_names=["bias", "scale"])
    fit(model)
    return model.weights


@program
def a_tied_and_regularized_embedding(optimizers):
    table = layers.Embedding(9, 4, embeddings_regularizer="l2")
    inputs = [keras.Input([], dtype="int32") for _ in range(2)]
    model = keras.Model(inputs, layers.Dot(1)([table(x) for x in inputs]))
    model.compile(optimizers.Adam(0.05), "mse")
    fit(model, [np.arange(16) % 9, np.arange(16) % 5], np.ones(16))
    return model.weights


@program
def sharpness_aware_minimization(optimizers):
    class Sam(Subclassed):
        def train_step(self, data):
            def grads():
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
                return tape.gradient(loss, self.trainable_variables)

            climbs = [0.05 * g for g in grads()]
            for weight, climb in zip(self.trainable_variables, climbs):
                weight.assign_add(climb)
            sharp = grads()
            for weight, climb in zip(self.trainable_variables, climbs):
                weight.assign_sub(climb)
            self.optimizer.apply_gradients(zip(sharp, self.trainable_variables))
            return {"rate": self.optimizer.learning_rate, "step": self.optimizer.iterations}

    model = Sam()
    model.compile(optimizers.SGD(0.1, 0.9), "mse")
    return [*fit(model).values(), *model.weights]


@program
def a_rule_for_each_part(optimizers):
    parts = {".*bias": optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)}
    model = mlp(
        keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(optimizers.Adam(), parts))
    )
    fit(model, validation_data=regression(), callbacks=[callbacks.SwapEMAWeights()])
    return model.weights


@program
def a_summary_and_an_export_after_training(optimizers):
    fit(model := mlp(optimizers.Adam(0.01)))
    model.summary(print_fn=lambda *_, **__: None)
    model.export("exported", verbose=False)
    exported = tf.saved_model.load("exported")
    return [exported.serve(regression()[0])]


@differs("the last, part-filled window of `fit`")
def a_window_left_open(optimizers):
    fit(model := mlp(optimizers.SGD(0.1, gradient_accumulation_steps=3)))
    return model.weights


@differs("a NaN or infinity in moving statistics, in `fit`")
def a_huge_input_before_normalization(optimizers):
    model = keras.Sequential([keras.Input([1]), layers.BatchNormalization()])
    model.compile(optimizers.SGD(), "mse")
    model.train_on_batch(np.array([[1e20], [0.0]]), np.zeros(2))
    return model.non_trainable_weights


@differs("Keras's loss scaler")
def a_loss_scale_that_grows_within_a_window(optimizers):
    scaler = keras.optimizers.LossScaleOptimizer(
        optimizers.SGD(gradient_accumulation_steps=2), 4.0, 1
    )
    fit(mlp(scaler))
    return [scaler.dynamic_scale]


@differs("a setting changed after `fit` has traced its step")
def another_momentum_in_the_second_fit(optimizers):
    fit(model := mlp(optimizers.SGD(0.1, 0.9)))
    model.optimizer.momentum = 0.1
    fit(model)
    return model.weights


@differs("the average of a frozen weight")
def a_layer_set_and_frozen_under_an_average(optimizers):
    fit(model := mlp(optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2)))
    model.layers[0].kernel.assign(np.ones((4, 4)))
    model.layers[0].trainable = False
    model.compile(model.optimizer, "mse")
    fit(model)
    return model.layers[0].weights
