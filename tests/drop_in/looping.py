"""Loops of the user's own, and the optimizer's API."""

import copy
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from tests.drop_in.registry import descend, differs, gradients, program, some_weights
from tests.support import mirrored, mlp, on_replicas, regression, rows, zeros

NAN = float("nan")
schedules = keras.optimizers.schedules


def xla(step):
    return tf.function(step, jit_compile=True)


@program
def the_guides_loop_from_scratch(optimizers):
    model, optimizer, (x, y) = mlp(), optimizers.Adam(0.01), regression()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return [*(step(x[i::3], y[i::3]) for i in range(3)), *model.weights]


@program
def plain_variables_in_a_graph_loop(optimizers):
    weights, optimizer = some_weights(tf.Variable), optimizers.RMSprop(0.1, momentum=0.5)

    @tf.function
    def run(steps):
        for step in tf.range(steps):
            if step % 2 == 0:
                optimizer.apply_gradients(zip(gradients(weights), weights))

    run(tf.constant(5))
    return [*weights, optimizer.iterations]


@program
def an_image_optimized_inside_its_tape(optimizers):
    image, optimizer = tf.Variable(tf.fill([1, 4, 4, 3], 0.5)), optimizers.Adam(0.2, epsilon=0.1)
    for _ in range(3):
        with tf.GradientTape() as tape:
            optimizer.apply_gradients([(tape.gradient(tf.reduce_sum(image**2), image), image)])
        image.assign(tf.clip_by_value(image, 0.2, 1))
    return [image]


@program
def weights_and_optimizer_made_in_the_first_trace(optimizers):
    made = {}

    @tf.function
    def step():
        if not made:
            made.update(weight=tf.Variable([1.0, 2.0]), optimizer=optimizers.Nadam(0.1))
        made["optimizer"].apply([made["weight"] * 2], [made["weight"]])

    step(), step()
    return [made["weight"]]


@program
def gradients_without_variables(optimizers):
    weights, optimizer = some_weights(), optimizers.Adamax(0.1)
    optimizer.build(weights)
    optimizer.apply(tuple(gradients(weights)))
    optimizer.apply([])
    return [*weights, optimizer.iterations]


@program
def one_optimizer_for_two_networks_in_turn(optimizers):
    weights, optimizer = some_weights(), optimizers.Adam(0.1, global_clipnorm=0.5)
    optimizer.build(weights)
    descend(optimizer, weights[:2], wrap=tf.function), descend(optimizer, weights[:1:-1], wrap=xla)
    return weights


@program
def gradients_as_variables_and_arrays(optimizers):
    weights, optimizer = some_weights(), optimizers.SGD(0.1)
    sums = [tf.Variable(g) for g in gradients(weights)]
    optimizer.apply_gradients(zip(sums, weights))
    optimizer.apply([g.numpy().astype("float64") for g in sums], weights)
    optimizer.apply([keras.Variable(g) for g in sums], weights)
    return weights


@program
def all_of_a_models_variables_with_none_for_some(optimizers):
    weights = [*some_weights(), keras.Variable(3, dtype="int32", trainable=False)]
    optimizer = optimizers.Adam(0.1, weight_decay=0.1)
    optimizer.apply([*gradients(weights[:3]), None, None], weights)
    return weights


@program
def complex_weights(optimizers):
    weights = [tf.Variable([1 + 2j, 3 - 1j], dtype=kind) for kind in (tf.complex64, tf.complex128)]
    descend(optimizers.SGD(0.01, momentum=0.5), weights, 2, tf.function)
    return [part(weight) for weight in weights for part in (tf.math.real, tf.math.imag)]


@program
def variables_that_change_shape(optimizers):
    weights = [tf.Variable(tf.ones([1, 2]), shape=x) for x in ([None, 2], tf.TensorShape(None))]
    optimizer = optimizers.SGD(0.1, global_clipnorm=1.0)
    descend(optimizer, weights)
    for weight in weights:
        weight.assign(tf.ones([3, 2]))
    return descend(optimizer, weights, wrap=tf.function)


@program
def float64_throughout(optimizers):
    keras.config.set_floatx("float64")
    try:
        return descend(optimizers.AdamW(0.1), some_weights(dtype="float64"), wrap=tf.function)
    finally:
        keras.config.set_floatx("float32")


@program
def weights_on_two_devices(optimizers):
    with tf.device("CPU:1"):
        table = keras.Variable(np.ones((20_000, 1), "float32"))
    weights, optimizer = some_weights(), optimizers.Adagrad(0.1, global_clipnorm=1.0)

    def step():
        optimizer.apply([rows([1, 5], [[1], [2]], 20_000), *gradients(weights)], [table, *weights])

    step(), tf.function(step)()
    return [table, *weights, ["CPU:1" in x.value.device for x in optimizer.variables[2:7]]]


@program
def the_optimizer_and_the_caller_on_another_device(optimizers):
    weights = some_weights()
    with tf.device("CPU:1"):
        optimizer = optimizers.Adam(0.1, use_ema=True)
        return descend(optimizer, descend(optimizer, weights), wrap=tf.function)


@program
def a_loop_on_replicas(optimizers):
    with mirrored().scope():
        weights, optimizer = some_weights(), optimizers.Nadam(0.1)
        optimizer.build(weights)
    for _ in range(2):
        on_replicas(lambda x: optimizer.apply([x * g for g in gradients(weights)], weights), [1, 2])
    return [*weights, *optimizer.variables[:11]]


@program
def settings_changed_between_eager_steps(optimizers):
    weights, optimizer = some_weights(), optimizers.AdamW(0.1, use_ema=True, clipvalue=1.0)
    changes = {"beta_1": 0.5, "weight_decay": 0.3, "clipvalue": 0.1, "epsilon": 0.1}
    for name, value in {**changes, "ema_momentum": 0.5, "loss_scale_factor": 8.0}.items():
        descend(optimizer, weights, 1)
        setattr(optimizer, name, value)
    descend(optimizer, weights, 1)
    optimizer.finalize_variable_values(weights)
    optimizer.use_ema = False
    descend(optimizer, weights, 1)
    optimizer.finalize_variable_values(weights)
    return weights


@program
def momentum_switched_off_and_on(optimizers):
    weights, optimizer = some_weights(), optimizers.SGD(0.1, momentum=0.9)
    for optimizer.momentum, optimizer.nesterov in ((0.9, False), (0, False), (0.5, True)):
        descend(optimizer, weights, 2)
    return weights


@program
def settings_in_variables(optimizers):
    beta, decay, scale = tf.Variable(0.9), keras.Variable(0.1), tf.Variable(2.0)
    optimizer = optimizers.Adam(0.1, beta_1=beta, weight_decay=decay, loss_scale_factor=scale)
    weights = some_weights()
    step = tf.function(lambda: descend(optimizer, weights, 1) and None)
    step(), beta.assign(0.5), decay.assign(0.5), scale.assign(4.0), step()
    return weights


@program
def a_clip_limit_in_a_variable(optimizers):
    limit = tf.Variable(0.5)
    optimizer = optimizers.SGD(0.1, clipnorm=limit)
    weights = descend(optimizer)
    limit.assign(0.0)
    return descend(optimizer, weights)


@program
def the_rate_read_and_assigned(optimizers):
    weights, optimizer = some_weights(), optimizers.SGD(0.1)
    step = tf.function(lambda: descend(optimizer, weights, 1) and None)
    step(), optimizer.learning_rate.assign(optimizer.learning_rate / 2), step()
    optimizer.learning_rate = np.float64(0.3)
    step()
    optimizer.learning_rate = schedules.CosineDecay(0.1, 10)
    descend(optimizer, weights)
    return [*weights, optimizer.learning_rate, int(optimizer.iterations)]


@program
def the_rate_from_a_function(optimizers):
    rate = tf.Variable(0.1)
    first, second = optimizers.Adafactor(lambda: rate), optimizers.SGD(lambda: 0.2)
    return [*descend(first, wrap=tf.function), *descend(second), second.learning_rate]


@program
def the_transformer_tutorials_schedule(optimizers):
    class Warm(schedules.LearningRateSchedule):
        def __call__(self, step):
            step = tf.cast(step, tf.float32)
            return 0.1 * tf.minimum(tf.math.rsqrt(step), step * 4**-1.5)

    return descend(optimizers.Adam(Warm(), beta_2=0.98, epsilon=1e-9), steps=6, wrap=xla)


@program
def the_step_count_assigned(optimizers):
    optimizer = optimizers.Adam(schedules.PiecewiseConstantDecay([5], [0.1, 0.01]))
    optimizer.iterations.assign(5)
    return [*descend(optimizer), optimizer.iterations.numpy()]


@program
def a_reset_by_zeroing(optimizers):
    weights, optimizer = some_weights(), optimizers.AdamW(schedules.CosineDecay(0.1, 9), 0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    descend(optimizer, weights)
    for variable in optimizer.variables:
        variable.assign(tf.zeros_like(variable))
    return descend(optimizer, weights)


@program
def slots_found_by_name_and_edited(optimizers):
    model, optimizer = mlp(), optimizers.Adam(0.1)
    descend(optimizer, model.trainable_weights)
    for layer in model.layers:
        name = f"{layer.kernel.path.replace('/', '_')}_momentum"
        (slot,) = [x for x in optimizer.variables if x.name == name]
        assert slot.path == f"{optimizer.name}/{name}"
        slot.value.scatter_update(tf.IndexedSlices(slot[:1] * 9, [0]))
    return descend(optimizer, model.trainable_weights)


@program
def slots_through_private_lists(optimizers):
    weights, optimizer = some_weights(), optimizers.Adam(0.1)
    descend(optimizer, weights)
    return [optimizer._velocities[optimizer._get_variable_index(x)] for x in weights]


@program
def exclusions_from_decay(optimizers):
    weights, optimizer = some_weights(), optimizers.Lamb(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([weights[1]], ["bias", "ga.n"])
    return descend(optimizer, weights, wrap=tf.function)


@program
def constraints_of_both_kinds(optimizers):
    plain = tf.Variable([0.1, 2.0], constraint=lambda x: tf.clip_by_value(x, 0, 1))
    kernel = some_weights()[0]
    kernel.constraint = lambda x: tf.reshape(tf.numpy_function(np.abs, [x], x.dtype), x.shape)
    return descend(optimizers.Lion(0.3), [plain, kernel], wrap=tf.function)


@program
def fixed_and_dynamic_loss_scales(optimizers):
    results = []
    dynamic = optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 8.0, dynamic_growth_steps=2)
    for optimizer in (dynamic, optimizers.SGD(0.1, loss_scale_factor=128.0)):
        weights = some_weights()
        for _ in range(3):
            optimizer.apply([optimizer.scale_loss(g) for g in gradients(weights)], weights)
        results += weights
    dynamic.apply([g * NAN for g in gradients(results[:4])])
    return [*results, dynamic.dynamic_scale, dynamic.iterations, dynamic.learning_rate]


@program
def accumulation_with_a_constant_rate(optimizers):
    optimizer = optimizers.Adam(0.1, gradient_accumulation_steps=3, clipnorm=0.5)
    return [*descend(optimizer, steps=7, wrap=tf.function), optimizer.iterations]


@program
def an_average_that_overwrites(optimizers):
    optimizer = optimizers.Adadelta(9.0, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2)
    return descend(optimizer, steps=5, wrap=xla)


@program
def sparse_rows_under_every_kind_of_rule(optimizers):
    tables = []
    for rule in (optimizers.SGD, optimizers.Adagrad, optimizers.Adam, optimizers.Ftrl):
        table, optimizer = keras.Variable(np.ones((5, 2), "float32")), rule(0.1)
        for ids in ([0, 3], [4], []):
            optimizer.apply([rows(ids, np.ones((len(ids), 2)), 5)], [table])
        tables.append(table)
    return tables


@program
def a_row_outside_the_table_is_an_error(optimizers):
    errors = []
    for row in (3, -1):
        try:
            optimizers.SGD().apply([rows([row], [[1.0]], 3)], [zeros(3, 1)])
        except tf.errors.InvalidArgumentError:
            errors.append(row)
    return [errors]


@program
def copies_of_an_optimizer(optimizers):
    optimizer = optimizers.AdamW(0.1, weight_decay=0.2, amsgrad=True, clipvalue=0.5)
    optimizer.exclude_from_weight_decay(var_names=["nothing"])
    copies = [
        type(optimizer)(**optimizer.get_config()),
        type(optimizer).from_config(optimizer.get_config()),
        keras.optimizers.deserialize(keras.optimizers.serialize(optimizer)),
        keras.optimizers.get(copy.deepcopy(optimizer)),
        keras.optimizers.AdamW.from_config(optimizers.AdamW(0.3).get_config()),
        optimizers.AdamW.from_config(keras.optimizers.AdamW(0.3).get_config()),
    ]
    assert all(isinstance(x, keras.optimizers.AdamW) for x in copies)
    return [weight for each in copies for weight in descend(each)]


@program
def an_optimizer_for_each_task(optimizers):
    weights = some_weights()
    for task in range(3):
        descend(optimizers.SGD(0.1 * task, momentum=0.5, name="inner"), weights)
    return weights


@program
def errors_of_the_same_kind(optimizers):
    weights, optimizer, refused = some_weights(), optimizers.SGD(), []
    for call in (
        lambda: optimizer.apply(gradients(weights)),
        lambda: optimizer.set_weights([np.zeros(())]),
        lambda: optimizer.apply([None] * 4, weights),
        lambda: descend(optimizer, some_weights()),
        lambda: optimizer.exclude_from_weight_decay(var_names=["bias"]),
        lambda: optimizer.stateless_apply([], [], []),
        lambda: optimizers.SGD(clipnorm=1.0, clipvalue=1.0),
        lambda: optimizers.SGD(lr=0.1),
    ):
        try:
            call()
        except ValueError:
            refused.append(len(refused))
    return [refused]


@differs("clipping under replicas")
def clipping_under_replicas(optimizers):
    with mirrored().scope():
        weight, optimizer = zeros(), optimizers.SGD(1.0, clipvalue=1.0)
    on_replicas(lambda g: optimizer.apply([g], [weight]), [5, 5])
    return [weight]


@differs("strategies")
def central_storage(optimizers):
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        return [optimizers.SGD(0.5).learning_rate]


@differs("repeated ids in a sparse gradient")
def repeated_ids(optimizers):
    table = zeros(2, 1)
    optimizers.Adagrad(1.0).apply([rows([0, 0], [[1], [1]], 2)], [table])
    return [table]


@differs("a NaN or infinity")
def a_nan(optimizers):
    optimizers.SGD().apply([tf.constant(NAN)], [weight := zeros()])
    return [weight]


@differs("a finite gradient whose square overflows")
def a_huge_gradient(optimizers):
    optimizers.SGD(global_clipnorm=1.0).apply([tf.constant(1e20)], [weight := zeros()])
    return [weight]


@differs("schedules and `use_ema` with accumulation")
def a_schedule_with_accumulation(optimizers):
    return descend(optimizers.SGD(schedules.CosineDecay(0.1, 4), gradient_accumulation_steps=3))


@differs("`apply_gradients` returns")
def the_returned_count(optimizers):
    optimizer = optimizers.SGD(gradient_accumulation_steps=3)
    return [optimizer.apply_gradients([(tf.ones([]), zeros())])]


@differs("a gradient that is `None` in a window's last call")
def none_ends_a_window(optimizers):
    weights, optimizer, one = [zeros(), zeros()], optimizers.SGD(gradient_accumulation_steps=2), 1.0
    optimizer.apply([one, one], weights), optimizer.apply([one, None], weights)
    return weights


@differs("16-bit weights")
def small_steps_on_16_bits(optimizers):
    return descend(optimizers.SGD(1e-3), some_weights(dtype="bfloat16"), 20)


@differs("constraints with `use_ema`")
def an_average_of_constrained_weights(optimizers):
    weight, optimizer = zeros(), optimizers.SGD(use_ema=True)
    weight.constraint = keras.constraints.NonNeg()
    optimizer.finalize_variable_values(descend(optimizer, [weight]))
    return [weight]


@differs("`learning_rate = x` on a schedule")
def a_schedule_assigned_a_number(optimizers):
    optimizer = optimizers.SGD(schedules.CosineDecay(0.1, 4))
    optimizer.learning_rate = 0.5
    return [optimizer.learning_rate]


@differs("a negative or NaN clip limit, rate or decay")
def a_negative_limit(optimizers):
    return descend(optimizers.SGD(clipnorm=-1.0))


@differs("a gradient of another shape than its weight")
def a_gradient_that_broadcasts(optimizers):
    optimizers.Adam().apply([tf.ones([])], [weight := zeros(2)])
    return [weight]


@differs("Ftrl at a rate of 0")
def ftrl_at_a_rate_of_zero(optimizers):
    return descend(optimizers.Ftrl(0.0))


@differs("one variable twice in a call")
def a_variable_twice(optimizers):
    weight = zeros()
    return descend(optimizers.Adam(0.1), [weight, weight])


@differs("`optimizer.variables`")
def the_number_of_variables(optimizers):
    return [len(optimizers.Adam().variables)]


@differs("turning accumulation on or off, or `use_ema` or momentum on, after the build")
def accumulation_switched_off(optimizers):
    optimizer = optimizers.SGD(gradient_accumulation_steps=2)
    weights = descend(optimizer)
    optimizer.gradient_accumulation_steps = None
    return descend(optimizer, weights)


@program
def an_optimizer_as_an_argument_of_the_step(optimizers):
    step = tf.function(lambda optimizer, weights: optimizer.apply(gradients(weights), weights))
    weights, optimizer = some_weights(tf.Variable), optimizers.Adam(0.1)
    step(optimizer, weights), step(optimizer, weights)
    return weights


@program
def a_loop_over_a_dataset_under_xla(optimizers):
    weights, optimizer = some_weights(), optimizers.SGD(0.1, 0.5, gradient_accumulation_steps=2)
    optimizer.build(weights)

    @tf.function(jit_compile=True)
    def several(factors):
        for factor in factors:
            optimizer.apply([factor * g for g in gradients(weights)], weights)

    @tf.function
    def epoch(dataset):
        for factors in dataset:
            several(factors)

    epoch(tf.data.Dataset.range(6, output_type=tf.float32).batch(3, drop_remainder=True))
    return weights


@program
def a_step_with_checks_and_without_soft_placement(optimizers):
    tf.debugging.enable_check_numerics(), tf.config.set_soft_device_placement(False)
    try:
        optimizer = optimizers.Adam(0.1, global_clipnorm=1.0)
        weights = [*some_weights(), zeros(3)]
        step = tf.function(lambda: optimizer.apply([*gradients(weights[:4]), tf.zeros(3)], weights))
        step(), descend(optimizer, weights), descend(optimizers.SGD(0.1), weights)
        return weights
    finally:
        tf.debugging.disable_check_numerics(), tf.config.set_soft_device_placement(True)


@program
def gradients_of_unknown_shape(optimizers):
    weights, optimizer = some_weights(), optimizers.Adam(0.1, clipnorm=1.0)
    step = tf.function(
        lambda grads: optimizer.apply(grads, weights),
        input_signature=[[tf.TensorSpec([None] * len(weight.shape)) for weight in weights]],
    )
    step(gradients(weights)), step(gradients(weights))
    return weights


@program
def steps_from_several_threads(optimizers):
    pairs = [(optimizers.Adam(0.1), some_weights()) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        return [w for weights in threads.map(lambda pair: descend(*pair), pairs) for w in weights]


@program
def a_step_inside_an_outer_tape(optimizers):
    weights, optimizer = some_weights(), optimizers.Adam(0.1)
    step = tf.function(lambda: descend(optimizer, weights, 1) and tf.reduce_sum(weights[0] ** 2))
    with tf.GradientTape() as tape:
        descend(optimizer, weights, 1)
        loss = step()
    return [*weights, tape.gradient(loss, weights[0].value)]


@program
def sparse_gradients_of_other_forms(optimizers):
    table, optimizer = zeros(4, 2), optimizers.Adagrad(0.1, clipvalue=0.5, weight_decay=0.1)
    optimizer.apply(
        [tf.IndexedSlices(tf.ones([1, 2]), tf.constant([2], tf.int64), [4, 2])], [table]
    )
    vector = keras.Variable([1.0, 2.0, 3.0])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(vector, [[0], [2]]) ** 2)
    optimizers.SGD(0.1, 0.5).apply([tape.gradient(loss, vector)], [vector])
    return [table, vector]


@program
def a_window_whose_length_changes(optimizers):
    optimizer = optimizers.SGD(0.1, gradient_accumulation_steps=2)
    weights = descend(optimizer, steps=4)
    optimizer.gradient_accumulation_steps = 4
    return descend(optimizer, weights, 4)


@program
def a_replica_step_with_its_own_xla_function(optimizers):
    with mirrored().scope():
        weights, optimizer = some_weights(), optimizers.Adam(0.1, use_ema=True)
    compute = xla(lambda x: [x * g for g in gradients(weights)])
    on_replicas(lambda x: optimizer.apply(compute(x), weights), [1, 2])
    mirrored().run(lambda: descend(optimizer, weights, 1) and None)
    optimizer.finalize_variable_values(weights)
    return weights


@program
def slots_added_from_outside(optimizers):
    weights, optimizer = some_weights(), optimizers.SGD(0.1)
    optimizer.build(weights)
    extra = optimizer.add_variable_from_reference(weights[0], "extra", "ones")
    return [*descend(optimizer, weights), extra, any(x is extra for x in optimizer.variables)]


@program
def a_second_build_and_an_empty_one(optimizers):
    weights, optimizer, idle = some_weights(), optimizers.Adam(0.1), optimizers.Adam(use_ema=True)
    optimizer.build(weights), descend(optimizer, weights), optimizer.build(weights)
    idle.build([]), idle.finalize_variable_values([])
    return [*descend(optimizer, weights), idle.built]


@program
def arguments_by_keyword(optimizers):
    weights, adam, sgd = some_weights(), optimizers.Adam(learning_rate=0.1), optimizers.SGD()
    adam.exclude_from_weight_decay(var_list=weights[:1], var_names=["bias"])
    adam.build(var_list=weights), sgd.build(variables=weights)
    adam.apply(grads=gradients(weights), trainable_variables=weights)
    sgd.apply_gradients(grads_and_vars=zip(gradients(weights), weights))
    sgd.set_weights(weights=[np.int64(7)]), sgd.finalize_variable_values(var_list=weights)
    return [*weights, sgd.iterations, sgd.scale_loss(loss=2.0)]


@program
def lists_as_keras_layers_and_modules_give_them(optimizers):
    module = tf.Module()
    module.weights = some_weights(tf.Variable)
    optimizer = optimizers.Adam(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(module.trainable_variables[:1])
    optimizer.build(module.trainable_variables)
    return descend(optimizer, module.weights, wrap=tf.function)


@program
def a_trace_after_the_weights_were_replaced(optimizers):
    model, optimizer = mlp(), optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
    optimizer.build(model.trainable_weights)
    model.set_weights(mlp(seed=1).get_weights())
    descend(optimizer, model.trainable_weights, wrap=tf.function)
    optimizer.finalize_variable_values(model.trainable_weights)
    return model.weights


@program
def weights_that_are_empty_or_of_high_rank(optimizers):
    weights = [
        zeros(*shape) for shape in [(0, 2), *[(2,) * 7] * 2, *[(2,) * 8] * 2, *[(2,) * 5] * 2]
    ]
    return descend(optimizers.Adam(0.1, clipnorm=0.5), weights, wrap=tf.function)


@program
def inside_a_name_scope_and_a_summary_writer(optimizers):
    with tf.name_scope("train"), tf.summary.create_file_writer("logs").as_default():
        optimizer = optimizers.SGD(0.1, 0.5, name="outer_1")
        weights = descend(optimizer, wrap=tf.function)
        tf.summary.write("rate", optimizer.learning_rate, step=optimizer.iterations)
    return weights
