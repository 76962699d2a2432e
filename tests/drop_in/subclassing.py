"""Subclasses, rules and wrappers of the user's own."""

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import tfgradkit as gk
from tests.drop_in.registry import descend, differs, gradients, program, some_weights
from tests.support import fit, mirrored, mlp, on_replicas, regression, rows, zeros


def twin_of(rule, optimizers):
    """What changing one line means for a class of one's own."""
    return rule if optimizers is keras.optimizers else type("Mine", (gk.GradientMixin, rule), {})


class Lookahead(keras.optimizers.SGD):
    """Every 2 steps, the weights go back halfway to where they were."""

    def build(self, variables):
        super().build(variables)
        self.slow = [self.add_variable_from_reference(v, "slow") for v in variables]
        for slow, variable in zip(self.slow, variables):
            self.assign(slow, variable)

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate)
        slow = self.slow[self._get_variable_index(variable)]

        def synchronize():
            self.assign(slow, (slow + variable) / 2)
            self.assign(variable, slow)

        ops.cond((self.iterations + 1) % 2 == 0, synchronize, lambda: None)


@program
def assignments_in_a_conditional(optimizers):
    weights, optimizer = some_weights(), twin_of(Lookahead, optimizers)(0.1)
    optimizer.build(weights)
    descend(optimizer, weights, 5, tf.function)
    return descend(optimizer, weights, 2, tf.function(jit_compile=True))


@program
def a_rule_on_replicas(optimizers):
    with mirrored().scope():
        weights = some_weights()
        optimizer = twin_of(Lookahead, optimizers)(0.1, weight_decay=0.1)
        optimizer.build(weights)
    for _ in range(3):
        on_replicas(lambda x: optimizer.apply([x * g for g in gradients(weights)], weights), [1, 2])
    return [copy for weight in weights for copy in weight.value.values]


@program
def langevin_noise(optimizers):
    class Noisy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            noise = tf.random.normal(variable.shape, seed=1)
            super().update_step(gradient + noise, variable, learning_rate)

    return [*descend(Noisy(0.1)), *descend(Noisy(0.1), wrap=tf.function)]


@program
def a_rule_with_a_seed_generator(optimizers):
    class Noisy(optimizers.SGD):
        def __init__(self):
            super().__init__(0.1)
            self.seeds = keras.random.SeedGenerator(1)

        def update_step(self, gradient, variable, learning_rate):
            self.assign_add(variable, keras.random.normal(variable.shape, seed=self.seeds))

    return descend(Noisy(), some_weights()[:1], wrap=tf.function)


@program
def a_rule_of_raw_ops_and_python(optimizers):
    class Raw(keras.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            assert variable.dtype.base_dtype == tf.float32
            gradient = tf.numpy_function(lambda x: 2 * x, [gradient], tf.float32)
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=learning_rate, delta=gradient
            )

    weights, optimizer = some_weights(), twin_of(Raw, optimizers)(0.1)

    @tf.function
    def step():
        optimizer.apply(gradients(weights), weights)

    step(), step()
    return weights


@program
def a_rule_that_sees_all_gradients(optimizers):
    class Normalized(optimizers.SGD):
        def _backend_update_step(self, grads, trainable_variables, learning_rate):
            rate = learning_rate / tf.linalg.global_norm(grads)
            super()._backend_update_step(grads, trainable_variables, rate)

    return descend(Normalized(0.1), wrap=tf.function)


@program
def a_rule_with_variables_of_its_own(optimizers):
    class Counting(keras.Optimizer):
        def __init__(self, **kwargs):
            super().__init__(0.1, **kwargs)
            self.calls, self.seen = self.add_variable((), name="calls"), tf.Variable(0.0)

        def build(self, variables):
            super().build(variables)
            self.by_name = {v.path: self.add_variable_from_reference(v) for v in variables}

        def update_step(self, gradient, variable, learning_rate):
            self.calls.assign_add(1), self.seen.assign_add(2)
            self.assign_sub(variable, learning_rate * gradient)

    first, second = (twin_of(Counting, optimizers)() for _ in range(2))
    weights = descend(first, wrap=tf.function)
    second.build(weights)
    tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write("state")).assert_consumed()
    return [*weights, second.calls, second.seen, second.variables[2]]


@program
def gradient_centralization_in_apply_gradients(optimizers):
    class Centered(keras.optimizers.RMSprop):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients([(g - ops.mean(g), v) for g, v in grads_and_vars])

    return descend(twin_of(Centered, optimizers)(0.1), wrap=tf.function)


@program
def a_subclass_that_overrides_apply_inside_a_scaler(optimizers):
    class Bounded(optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([tf.tanh(g) for g in grads], trainable_variables)

    weights, optimizer = some_weights(), optimizers.LossScaleOptimizer(Bounded(0.1), 64.0)
    optimizer.apply([optimizer.scale_loss(g) for g in gradients(weights)], weights)
    return weights


@program
def a_mixin_of_ones_own_in_front(optimizers):
    class Halving:
        def apply(self, grads, trainable_variables=None):
            super().apply([g / 2 for g in grads], trainable_variables)

    return descend(type("Mine", (Halving, optimizers.SGD), {})(0.1))


@program
def clipping_of_ones_own(optimizers):
    class Signs(keras.optimizers.SGD):
        def _clip_gradients(self, grads):
            return super()._clip_gradients([ops.sign(g) for g in grads])

    return descend(twin_of(Signs, optimizers)(0.1, global_clipnorm=2.0), wrap=tf.function)


@program
def weight_decay_of_ones_own(optimizers):
    class Lasso(optimizers.AdamW):
        def _apply_weight_decay(self, variables):
            for variable in variables:
                variable.assign_sub(self.learning_rate * 0.5 * ops.sign(variable))

    class MatricesOnly(optimizers.AdamW):
        def _use_weight_decay(self, variable):
            return len(variable.shape) > 1

    return [*descend(Lasso(0.1), wrap=tf.function), *descend(MatricesOnly(0.1, 0.5))]


@program
def an_average_of_ones_own(optimizers):
    class Uniform(optimizers.SGD):
        def _update_model_variables_moving_average(self, variables):
            count = ops.cast(self.iterations + 1, "float32")
            for variable, average in zip(variables, self._model_variables_moving_average):
                average.assign_add((variable - average) / count)

    optimizer = Uniform(0.1, use_ema=True)
    optimizer.finalize_variable_values(weights := descend(optimizer, wrap=tf.function))
    return weights


@program
def a_rate_of_ones_own(optimizers):
    class Fading(keras.optimizers.Adam):
        def _get_current_learning_rate(self):
            return super()._get_current_learning_rate() / ops.cast(self.iterations + 1, "float32")

    return descend(twin_of(Fading, optimizers)(0.1, weight_decay=0.5), wrap=tf.function)


@program
def assignments_of_ones_own(optimizers):
    class Timid(optimizers.Adam):
        def assign_sub(self, variable, value):
            super().assign_sub(variable, ops.clip(value, -0.05, 0.05))

    return descend(Timid(0.1), wrap=tf.function)


@program
def a_helper_of_the_rule_overridden(optimizers):
    class Flat(optimizers.Adafactor):
        def _rms(self, x):
            return ops.max(ops.abs(x))

    return descend(Flat(0.1))


@program
def a_method_replaced_on_the_instance(optimizers):
    optimizer = optimizers.Adam(0.1)
    original = optimizer.update_step
    optimizer.update_step = lambda g, v, rate: original(g, v, rate * len(v.shape))
    return descend(optimizer)


@program
def a_subclass_with_its_own_constructor(optimizers):
    class Preset(optimizers.SGD):
        def __init__(self, speed=1.0, **kwargs):
            super().__init__(**{**kwargs, "learning_rate": speed / 10})
            self.speed = speed

        def get_config(self):
            return {**super().get_config(), "speed": self.speed}

    return descend(Preset.from_config(Preset(3.0).get_config()))


@program
def a_wrapper_that_calls_the_inner_rule(optimizers):
    class Wrapper(keras.Optimizer):
        def __init__(self, inner):
            super().__init__(0.1)
            self.inner = inner

        def build(self, variables):
            super().build(variables)
            self.inner.build(variables)

        def update_step(self, gradient, variable, learning_rate):
            self.inner.update_step(gradient, variable, learning_rate)

    inside = Wrapper(optimizers.SGD(momentum=0.5))
    outside = twin_of(Wrapper, optimizers)(keras.optimizers.SGD(momentum=0.5))
    return [*descend(inside, wrap=tf.function), *descend(outside, wrap=tf.function)]


@differs("`apply`, `iterations`, `set_weights` or saving overridden behind the mixin")
def apply_behind_the_mixin(optimizers):
    class Theirs(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([g / 2 for g in grads], trainable_variables)

    return descend(twin_of(Theirs, optimizers)())


@differs("a private hook whose work the pipeline does, such as `_backend_apply_gradients`")
def the_whole_step_overridden(optimizers):
    class Theirs(optimizers.SGD):
        def _backend_apply_gradients(self, grads, trainable_variables):
            super()._backend_apply_gradients(grads, trainable_variables)

    return descend(Theirs())


@differs("a sparse gradient in your own `update_step`")
def a_rule_that_asks_for_slices(optimizers):
    class Asking(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen.append(isinstance(gradient, tf.IndexedSlices))

    seen = []
    Asking().apply([rows([0], [[1]], 2)], [zeros(2, 1)])
    return seen


@differs("a slot that `build` copies from the weights, inside `fit` or a `tf.function`")
def a_copy_made_inside_fit(optimizers):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(twin_of(Lookahead, optimizers)(0.1), "mse")
    fit(model, *regression())
    return model.weights


@program
def a_constructor_that_configures_and_builds(optimizers):
    class Bert(keras.optimizers.AdamW):
        def __init__(self, parameters, **kwargs):
            super().__init__(0.1, 0.5, **kwargs)
            self.learning_rate = keras.optimizers.schedules.CosineDecay(0.2, 9)
            self.first_rate = float(self.learning_rate)
            self.exclude_from_weight_decay(var_names=["bias"])
            self.build(parameters)

    weights = some_weights()
    optimizer = twin_of(Bert, optimizers)(weights)
    return [*descend(optimizer, weights), optimizer.first_rate]


@program
def private_names_of_ones_own(optimizers):
    class Terse(keras.Optimizer):
        def __init__(self):
            super().__init__(0.1)
            self._stages, self._parts = 2, 3

        def _update(self, gradient):
            return gradient * self._stages * self._parts

        def _step(self, variable, change):
            self.assign_sub(variable, change)

        def update_step(self, gradient, variable, learning_rate):
            self._step(variable, learning_rate * self._update(gradient))

    return descend(twin_of(Terse, optimizers)())


@program
def a_rule_with_state_in_a_dict_and_a_file(optimizers):
    class Keyed(keras.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.sums = {self._var_key(v): self.add_variable(v.shape) for v in variables}

        def update_step(self, gradient, variable, learning_rate):
            self.assign_add(total := self.sums[self._var_key(variable)], gradient)
            self.assign_sub(variable, learning_rate * total)

    first, second = (mlp(twin_of(Keyed, optimizers)(0.01)) for _ in range(2))
    first.train_on_batch(*regression()), first.save_weights("model.weights.h5")
    second.optimizer.build(second.trainable_weights), second.load_weights("model.weights.h5")
    return descend(second.optimizer, second.trainable_weights)


@program
def a_subclass_that_saves_more(optimizers):
    class Noting(optimizers.SGD):
        note = 0.0

        def save_assets(self, folder):
            np.save(f"{folder}/note.npy", self.note)

        def load_assets(self, folder):
            self.note = np.load(f"{folder}/note.npy")

    model = mlp(Noting(0.1, 0.5))
    model.optimizer.note = 7.0
    model.train_on_batch(*regression()), model.save("model.keras")
    optimizer = keras.saving.load_model("model.keras", {"Noting": Noting}).optimizer
    return [optimizer.note, *optimizer.variables[:10]]


@program
def a_subclass_that_finishes_the_weights(optimizers):
    class Rounding(keras.optimizers.SGD):
        def scale_loss(self, loss):
            return 2 * loss

        def finalize_variable_values(self, var_list):
            super().finalize_variable_values(var_list)
            for variable in var_list:
                variable.assign(2 * variable)

    fit(model := mlp(twin_of(Rounding, optimizers)(0.01, use_ema=True)))
    return model.weights


@program
def layer_wise_rates_by_name(optimizers):
    class ByName(optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate * (1 + ("bias" in variable.name)))

    return descend(ByName(0.1), wrap=tf.function)


@differs("a member of your class named as one of the mixin's, such as `clip`")
def an_attribute_named_clip(optimizers):
    class Theirs(keras.optimizers.SGD):
        def __init__(self):
            super().__init__()
            self.clip = 1.0

    return descend(twin_of(Theirs, optimizers)())
