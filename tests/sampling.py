"""Tracing takes most of the time, so plain `pytest` runs a sample. `pytest -m ""` runs all."""

from tests.support import ON_JAX

# Of each of these tests, one case in so many is in the sample; with 0, none.
_ON_TENSORFLOW = {
    "test_a_bad_batch_stays_out_of_metrics_and_moving_statistics": 3,
    "test_a_difference_is_real_and_has_its_row": 4,
    "test_a_full_train_step_adds_no_cpu_only_op": 7,
    "test_a_fused_kernel_is_used_and_equals_keras_through_a_skip": 4,
    "test_a_healthy_network_gets_no_finding": 3,
    "test_a_keras_application_is_fine_tuned_in_two_phases": 0,
    "test_a_killed_fit_resumes_in_mid_window": 0,
    "test_a_lazy_table_changes_only_the_rows_used": 2,
    "test_a_loss_scaler_may_come_or_go": 5,
    "test_a_mean_a_thousand_times_the_noise_does_not_cancel_it": 2,
    "test_a_nan_leaves_the_model_that_training_without_its_batch_gives": 2,
    "test_a_plain_twin_moves_weights_as_its_original": 5,
    "test_a_planted_fault_is_named": 2,
    "test_a_run_with_adapters_resumes_as_if_uncut": 0,
    "test_a_second_stage_trains_at_its_own_rate": 2,
    "test_a_spike_in_shuffled_data_is_traced_to_its_example": 3,
    "test_a_split_run_equals_stock_keras_on_the_whole_batch": 11,
    "test_a_stock_optimizers_file_continues_in_its_twin": 5,
    "test_a_stock_tf_checkpoint_continues_in_its_twin": 3,
    "test_a_twin_does_as_its_original": 5,
    "test_an_epoch_without_a_finite_batch_is_never_the_best": 2,
    "test_an_open_window_resumes_on_another_number_of_replicas": 0,
    "test_an_ordinary_fit_finds_a_linear_models": 4,
    "test_clipping_sees_the_sum_of_four": 0,
    "test_each_norm_is_that_of_a_batch_of_one": 3,
    "test_every_key_is_right": 3,
    "test_every_layer_that_keras_ships_keeps_what_it_assigns": 3,
    "test_gradients_are_the_whole_batchs": 5,
    "test_it_changes_neither_the_result_nor_the_saved_model": 2,
    "test_iwae_on_real_mnist": 0,
    "test_iwae_resumes_and_draws": 0,
    "test_law_on_drawn_modes": 0,
    "test_no_rule_adds_a_cpu_only_op": 5,
    "test_on_real_data_it_is_within_twice_the_whole_data_sets": 0,
    "test_replicas_and_resume": 0,
    "test_sick_networks": 0,
    "test_sick_networks_get_the_right_flags": 0,
    "test_slices_assign_what_the_whole_batch_would": 3,
    "test_snr": 0,
    "test_state_that_does_not_fit_is_an_error_or_a_fresh_start": 3,
    "test_steps_below_a_weights_rounding_add_up": 5,
    "test_the_callback_reports_a_skipped_spike_and_the_clips": 2,
    "test_the_law_holds_with_numpy_behavior": 0,
    "test_the_probe_changes_no_weight_metric_statistic_or_random_stream": 3,
    "test_the_real_files": 0,
    "test_the_suggestion_comes_close_to_the_best_of_a_grid": 2,
    "test_the_transformer_ends_with_the_unsplit_runs_weights": 0,
    "test_the_usual_callbacks": 3,
    "test_training_goes_on_as_if_it_had_not_been_called": 4,
    "test_two_processes_may_start_at_once": 0,
    "test_two_worker_processes": 0,
    "test_weights_made_during_the_trace_train_as_those_made_before": 4,
}
_ON_JAX = _ON_TENSORFLOW | {
    "test_8_bit_state_is_sharded_and_trains_as_on_one_device": 2,
    "test_a_file_from_mid_window_resumes_on_the_other_backend": 2,
    "test_a_healthy_network_gets_no_finding": 7,
    "test_a_planted_fault_is_named": 5,
    "test_a_schedule_equals_setting_stock_keras_before_each_step": 2,
    "test_a_second_stage_trains_at_its_own_rate": 4,
    "test_a_split_run_equals_one_devices": 3,
    "test_a_step_is_keras_own_on_slots_rounded_after_each": 3,
    "test_an_ordinary_fit_finds_a_linear_models": 7,
    "test_each_rule_is_as_new": 4,
    "test_every_kind_of_state_resumes": 2,
    "test_memory_on_the_host_does_not_grow_with_the_data": 0,
    "test_schedules_and_loaders_work_on_any_backend": 3,
    "test_the_same_program_resumes_at_the_rate_that_it_had_come_to": 3,
    "test_two_processes_equal_one_device": 0,
}
STRIDES = _ON_JAX if ON_JAX else _ON_TENSORFLOW


def left_out(items):
    """Counted from each test's last case, which tends to have the most switched on."""
    for name, stride in STRIDES.items():
        cases = [item for item in items if getattr(item, "originalname", None) == name]
        yield from (x for i, x in enumerate(reversed(cases)) if not stride or i % stride)
