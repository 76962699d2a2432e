"""The TensorFlow back end. The rest of the library uses only the names exported here."""

from tensorflow import nest

from tfgradkit.backends.tensorflow import per_example, slices
from tfgradkit.backends.tensorflow.arithmetic import new_plan
from tfgradkit.backends.tensorflow.checkpoints import Checkpointed, foreign_children, listing
from tfgradkit.backends.tensorflow.fitting import (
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
from tfgradkit.backends.tensorflow.functions import Quick
from tfgradkit.backends.tensorflow.gradients import (
    as_gradient,
    as_sparse,
    dense_shape,
    gradient,
    is_sparse,
    map_values,
    rows_of,
    summed,
    take_shape,
    unassigned,
)
from tfgradkit.backends.tensorflow.graphs import (
    Host,
    StepError,
    eagerly,
    in_turn,
    inside_xla,
    is_eager,
    is_usable,
    require,
    step_scope,
    trace_again,
    unconverted,
    unscoped,
    updates_in_place,
    when,
    with_callers_autograph,
)
from tfgradkit.backends.tensorflow.kernels import Kernel, find_kernel
from tfgradkit.backends.tensorflow.replicas import (
    Replicas,
    aggregates,
    is_first_replica,
    replica_count,
    replicas_of,
    sum_over_replicas,
)
from tfgradkit.backends.tensorflow.seeds import restart_draws, seeds_kept, shift_graph_seed
from tfgradkit.backends.tensorflow.standins import Cell, alias, redirect, standing_in
from tfgradkit.backends.tensorflow.summaries import SummaryWriter
from tfgradkit.backends.tensorflow.tensors import (
    as_complex,
    as_real,
    copied,
    exactly_as,
    held_dtype,
    same_bits,
    to_numpy,
)
from tfgradkit.backends.tensorflow.variables import (
    Writes,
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
    on_new_variables,
    peek,
    read,
    rescale,
    set_path,
    setting,
    steady_names,
)

ON_CHECKPOINTS = ""
threads_state = False  # Whether a step's variables are its arguments and results.
has_sparse_gradients = True
