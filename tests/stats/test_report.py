import io

import keras
import numpy as np
import pytest

import tfgradkit as gk
from examples import sick_networks
from tests.stats.test_callback import feed, linear
from tests.support import ON_JAX, close, fit, mlp, regression, zeros
from tfgradkit.backends import backend
from tfgradkit.bridge.gradients import describe
from tfgradkit.stats import plot, table
from tfgradkit.stats.diagnosis import FLAGS, LayerReport
from tfgradkit.stats.history import MOST_COLUMNS, History
from tfgradkit.stats.recorder import Event, Tally
from tfgradkit.stats.spikes import Call


@pytest.mark.parametrize(
    ("network", "flagged", "clear"),
    [
        ("healthy", {}, ["hidden_0", "hidden_1", "hidden_2", "head"]),
        ("dead_relus", {"before": "zero", "dead": "zero"}, ["head"]),
        ("deep_sigmoids", {f"sigmoid_{i}": "vanishing" for i in range(6)}, ["sigmoid_15", "head"]),
        ("exploding_recurrence", {"recurrent/simple_rnn_cell": "exploding"}, ["head"]),
        ("disconnected", {"forgotten": "zero" if ON_JAX else "missing"}, ["used", "head"]),
    ],
)
def test_sick_networks_get_the_right_flags(network, flagged, clear, capsys):
    stats = sick_networks.examine(getattr(sick_networks, network)())
    flags = {row.name.partition("/")[2]: row.flag for row in stats.layers()}
    assert {name: flags[name] for name in [*flagged, *clear]} == flagged | dict.fromkeys(clear)
    assert set(flags.values()) == {None, *flagged.values()}
    stats.summary()
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert {line.partition(": ")[0] for line in lines} & set(FLAGS) == set(flagged.values())


def test_the_update_ratio_is_that_of_one_update():
    model, callback = (
        linear(gk.optimizers.SGD(1e-4, gradient_accumulation_steps=2), 9000),
        gk.GradientStatsCallback(),
    )
    model.set_weights([np.full((9000, 1), 2.0)])
    feed(model, np.ones((6, 9000)), batch_size=1, callbacks=[callback])
    (row,) = callback.layers()
    close([row.norm, row.update_ratio], [9000**0.5, 5e-5], 1e-2, 0)


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_after_a_skip_it_shows_the_steps_before_it(capsys):
    model, callback = linear(gk.optimizers.SGD(0.0), 1), gk.GradientStatsCallback()
    feed(
        model, np.array([[1, 2, 30, 400, 5000, np.inf, 1.0]]).T, batch_size=1, callbacks=[callback]
    )
    callback.summary()
    output = " ".join(capsys.readouterr().out.split())
    assert "net/only non-finite" in output
    assert "net/only 2.00e+00 3.00e+01 4.00e+02 5.00e+03 not finite" in output


def test_routine_overflows_flag_no_layer():
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp(gk.optimizers.LossScaleOptimizer(gk.optimizers.SGD(), 2.0**20))
    history = fit(model, epochs=4, callbacks=[callback := gk.GradientStatsCallback()])
    assert history["skipped_steps"][0] > 0
    assert not any(row.flag for row in callback.layers())


def test_400_layers_fit_a_screen_with_every_flag_first():
    flags = {**dict.fromkeys(range(200), "vanishing"), 399: "exploding", 300: "zero"}
    reports = [LayerReport(f"layer_{i}", flags.get(i), 1.0, 1.0, 1.0) for i in range(400)]
    _, shown, more, *_ = table.render(
        "adam", History(backend.new_plan([]), 0.99, True, False), reports, 40
    )
    names = [str(cell) for cell in shown.columns[0].cells]
    assert (len(names), names[:3], names[-1]) == (
        40,
        ["layer_399", "layer_300", "layer_0"],
        "layer_199",
    )
    assert str(more).startswith("360 more")


def test_layer_names_stay_text(capsys):
    names = ["[bold]x", r"$\broken{$", "\x1b[2J:smile:"]
    model = keras.Sequential(
        [keras.Input([4]), *(keras.layers.Dense(1, name=name) for name in names)], name="m"
    )
    model.compile(gk.optimizers.SGD(), "mse", run_eagerly=True)
    fit(model, *regression(), callbacks=[callback := gk.GradientStatsCallback()])
    callback.summary()
    output, figure = capsys.readouterr().out, callback.plot()
    figure.savefig(io.BytesIO())
    ticks = [label.get_text() for label in figure.axes[4].get_yticklabels()]
    assert ticks == ["[bold]x", r"$\broken{$", r"\x1b[2J:smile:"]
    assert all(tick in output for tick in ticks)


def test_the_plot_shows_each_update():
    model, callback = (
        linear(gk.optimizers.SGD(gk.schedules.Warmup(1.0, 4)), 1),
        gk.GradientStatsCallback(),
    )
    feed(model, np.array([[3.0], [1.0], [2.0]]), batch_size=1, callbacks=[callback])
    panels = {panel.get_title(): panel.lines[0].get_ydata() for panel in callback.plot().axes[:4]}
    close(
        [panels["Gradient norm before clipping"], panels["Learning rate"]],
        [[3, 1, 2], [0, 0.25, 0.5]],
    )


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_the_plot_marks_the_limit_the_spikes_and_the_skips():
    x = np.ones((20, 1))
    x[12], x[15] = 50, np.nan
    model = linear(gk.optimizers.SGD(0.0, global_clipnorm=2.0), 1)
    feed(model, x, batch_size=1, callbacks=[callback := gk.GradientStatsCallback()])
    _, norm, _, _, layers, *_ = callback.plot().axes
    marks = {line.get_label(): line.get_xydata()[0] for line in norm.lines}
    close([marks["clip limit"][1], marks["spike"], marks["skipped"][0]], [2, [12, 50], 15])
    close(layers.collections[0].get_array().ravel(), np.delete(x, 15))


def test_long_labels_tell_blocks_apart():
    names = [
        f"backbone/transformer_layer_{i}/self_attention_layer/{part}"
        for i in range(12)
        for part in ("query", "attention_output")
    ]
    short = plot.short_names(names)
    assert len(set(short)) == len(names)
    assert max(map(len, short)) <= 40
    assert "_11/" in short[-2]
    assert short[-2].endswith("/query")


def test_a_long_run_keeps_its_spike_in_a_bounded_heat_map():
    history = History(backend.new_plan(describe([zeros()])), 0.99, True, False)
    for step in range(100_000):
        norm = 99.0 if step == 12_345 else 1.0
        numbers = (norm, norm, 0.1, np.nan, np.nan, Tally(), np.full(1, norm), None)
        history.add(Event(step, True, False, False, *numbers), [Call(0, step, None, 1.0)])
    edges, (norms,) = history.heat()
    assert MOST_COLUMNS // 2 <= len(norms) <= MOST_COLUMNS
    assert norms.max() == 99
    assert edges[norms.argmax()] <= 12_345 < edges[norms.argmax() + 1]
