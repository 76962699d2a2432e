"""The JAX back end. It has the TensorFlow one's names, but those for sparse rows and for replicas.

A step is written as if it assigned to variables. `scopes` makes a pure function of that.
"""

import keras
from keras import tree as nest

if keras.config.is_nnx_enabled():
    raise ImportError("tfgradkit does not support Keras's NNX mode. Unset KERAS_NNX_ENABLED.")

from tfgradkit.backends.jax import per_example, slices
from tfgradkit.backends.jax.absent import (
    Checkpointed,
    Host,
    Replicas,
    aggregates,
    find_kernel,
    is_first_replica,
    is_sparse,
    listing,
    on_new_variables,
    replica_count,
    replicas_of,
    shift_graph_seed,
    steady_names,
    sum_over_replicas,
    trace_again,
    unconverted,
    unscoped,
    with_callers_autograph,
)
from tfgradkit.backends.jax.arrays import (
    as_complex,
    as_gradient,
    as_real,
    copied,
    dense_shape,
    exactly_as,
    held_dtype,
    map_values,
    new_plan,
    same_bits,
    take_shape,
    to_numpy,
)
from tfgradkit.backends.jax.fitting import (
    END_OF_DATA,
    as_stateful,
    batches_in,
    bytes_of,
    call_step,
    call_train_function,
    is_threaded,
    joined,
    on_stock_scaler,
    shares,
    strategy_scope,
    train_function,
)
from tfgradkit.backends.jax.scopes import (
    Quick,
    StepError,
    eagerly,
    gradient,
    inside_xla,
    is_eager,
    is_usable,
    step_scope,
    unassigned,
    updates_in_place,
    when,
)
from tfgradkit.backends.jax.seeds import restart_draws, seeds_kept
from tfgradkit.backends.jax.summaries import SummaryWriter
from tfgradkit.backends.jax.variables import (
    Cell,
    Writes,
    alias,
    apply_change,
    as_tensor,
    assign,
    assign_row,
    copies_here,
    first_copy,
    first_entries,
    form_of,
    has_value,
    is_statistic,
    known_value,
    new_variable,
    peek,
    read,
    redirect,
    set_path,
    setting,
    standing_in,
)

# It ends an optimizer's `repr`, the one way into the error that TensorFlow gives.
ON_CHECKPOINTS = " (on JAX: not for a tf.train.Checkpoint; use `model.save`)"
threads_state = True
has_sparse_gradients = False
