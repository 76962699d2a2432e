"""Tracing takes most of the time, so plain `pytest` runs a sample. `pytest -m ""` runs all."""

from tests.support import ON_JAX

# Of each of these tests, one case in so many is in the sample; with 0, none.
_ON_TENSORFLOW = {
    "test_a_bad_batch_stays_out_of_metrics_and_moving_statistics": 3,
    "test_a_difference_is_real_and_has_its_row": 2,
    "test_a_full_train_step_adds_no_cpu_only_op": 7,
    "test_a_fused_kernel_is_used_and_equals_keras_through_a_skip": 4,
    "test_a_loss_scaler_may_come_or_go": 5,
    "test_a_plain_twin_moves_weights_as_its_original": 5,
    "test_a_spike_in_shuffled_data_is_traced_to_its_example": 3,
    "test_a_split_run_equals_stock_keras_on_the_whole_batch": 7,
    "test_a_stock_optimizers_file_continues_in_its_twin": 5,
    "test_a_stock_tf_checkpoint_continues_in_its_twin": 3,
    "test_a_twin_does_as_its_original": 3,
    "test_an_epoch_without_a_finite_batch_is_never_the_best": 2,
    "test_an_open_window_resumes_on_another_number_of_replicas": 0,
    "test_an_ordinary_fit_finds_a_linear_models": 4,
    "test_iwae_on_real_mnist": 0,
    "test_law_on_drawn_modes": 0,
    "test_no_rule_adds_a_cpu_only_op": 5,
    "test_replicas_and_resume": 0,
    "test_sick_networks": 0,
    "test_snr": 0,
    "test_state_that_does_not_fit_is_an_error_or_a_fresh_start": 3,
    "test_steps_below_a_weights_rounding_add_up": 5,
    "test_the_callback_reports_a_skipped_spike_and_the_clips": 2,
    "test_the_law_holds_with_numpy_behavior": 0,
    "test_the_probe_changes_no_weight_metric_statistic_or_random_stream": 3,
    "test_the_usual_callbacks": 3,
    "test_training_goes_on_as_if_it_had_not_been_called": 4,
    "test_two_processes_may_start_at_once": 0,
    "test_weights_made_during_the_trace_train_as_those_made_before": 4,
}
_ON_JAX = _ON_TENSORFLOW | {
    "test_a_file_from_mid_window_resumes_on_the_other_backend": 2,
    "test_a_healthy_network_gets_no_finding": 7,
    "test_a_planted_fault_is_named": 5,
    "test_a_second_stage_trains_at_its_own_rate": 4,
    "test_a_split_run_equals_one_devices": 3,
    "test_each_norm_is_that_of_a_batch_of_one": 3,
    "test_each_rule_is_as_new": 4,
    "test_every_kind_of_state_resumes": 2,
    "test_memory_on_the_host_does_not_grow_with_the_data": 0,
    "test_schedules_and_loaders_work_on_any_backend": 3,
    "test_sick_networks_get_the_right_flags": 0,
    "test_slices_assign_what_the_whole_batch_would": 3,
    "test_the_transformer_ends_with_the_unsplit_runs_weights": 0,
    "test_two_processes_equal_one_device": 0,
}
STRIDES = _ON_JAX if ON_JAX else _ON_TENSORFLOW


def left_out(items):
    """Counted from each test's last case, which tends to have the most switched on."""
    for name, stride in STRIDES.items():
        cases = [item for item in items if getattr(item, "originalname", None) == name]
        yield from (x for i, x in enumerate(reversed(cases)) if not stride or i % stride)
