"""The TensorFlow back end. The rest of the library uses only the names exported here."""

from tfgradkit.backends.tensorflow import per_example, scan
from tfgradkit.backends.tensorflow.arithmetic import new_plan
from tfgradkit.backends.tensorflow.checkpoints import Checkpointed, foreign_children, listing
from tfgradkit.backends.tensorflow.gradients import (
    as_given,
    by_position,
    describe,
    describe_gradients,
    is_sparse,
    pack,
    scaled,
)
from tfgradkit.backends.tensorflow.graphs import (
    Host,
    Quick,
    StepError,
    eagerly,
    inside_xla,
    is_eager,
    is_usable,
    require,
    trace_again,
    unconverted,
    unscoped,
    when,
    with_callers_autograph,
)
from tfgradkit.backends.tensorflow.replicas import (
    Replicas,
    first_replicas_batch,
    is_first_replica,
    replica_count,
)
from tfgradkit.backends.tensorflow.rule import Rule
from tfgradkit.backends.tensorflow.seeds import restart_draws, seeds_kept, shift_graph_seed
from tfgradkit.backends.tensorflow.snapshots import (
    Snapshot,
    is_statistic,
    leaves,
    unaggregated,
    variables_of,
)
from tfgradkit.backends.tensorflow.variables import (
    Precise,
    apply_change,
    as_real,
    as_tensor,
    assign,
    assign_row,
    copies_here,
    first_copy,
    has_value,
    known_value,
    new_variable,
    peek,
    read,
    rescale,
    set_path,
    steady_names,
)
