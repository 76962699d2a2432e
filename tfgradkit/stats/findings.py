"""What is wrong with a run, in plain words, and what to do about it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfgradkit.core.checks import listed
from tfgradkit.stats import spikes
from tfgradkit.stats.diagnosis import LayerReport
from tfgradkit.stats.history import RECENT_UPDATES, History
from tfgradkit.stats.spikes import SPIKE_RATIO, Spike, Worst

_DEAD_SHARE = 0.8
# A step's change of a layer, over its size. The smaller it is, the more other evidence it needs.
_HUGE_MOVE, _LARGE_MOVE, _NOTABLE_MOVE, _SMALL_MOVE = 0.2, 0.1, 0.03, 3e-4
_LOSS_RISE = 1.0  # In units of the first loss's size.
_SLOW_FALL = 0.25
_ALWAYS_CLIPPED_BY = 10

# For each flag: what was seen, and what to do.
_OF_FLAGS = {
    "exploding": (
        "is huge",
        "Scale the inputs and the targets to about 1. If they are, the layers amplify: use smaller "
        "initial weights, normalization, or an LSTM in place of a plain RNN, and clip.",
    ),
    "missing": (
        "is missing",
        "The loss does not depend on it: an output is unused, or `stop_gradient` or an integer "
        "operation cuts it off. Connect it, or freeze it.",
    ),
    "zero": (
        "is exactly 0",
        "Units in or after it never fire, its weights began at 0, or the loss does not use it. "
        "Check the initial weights and biases, lower the rate, or use a leaky activation.",
    ),
    "vanishing": (
        "is too small to teach it anything",
        "Use ReLUs in place of saturating activations, residual connections or normalization, or "
        "larger initial weights.",
    ),
}


class Finding(NamedTuple):
    """`layer` is the one most affected, or `None` if the finding is about the whole run."""

    kind: str
    layer: str | None
    message: str


def find(history: History, reports: list[LayerReport]) -> list[Finding]:
    """Causes come before their symptoms."""
    of_layers = [*_of_flags(reports), *_dead_units(history, reports)]
    too_high = [*_rate_too_high(history)]
    return [
        *_not_finite(history, bool(too_high)),
        *too_high,
        *of_layers,
        *_spike(history, bool(too_high)),
        *([] if any(x.kind == "exploding" for x in of_layers) else _always_clipped(history)),
        *([] if of_layers or too_high else _rate_too_low(history)),
    ]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _where(spike: Spike) -> str:
    return f"step {spike.step} (batch {spike.batch} of epoch {spike.epoch}, counting from 0)"


def _not_finite(history: History, rate_is_high: bool) -> Iterator[Finding]:
    if (first := history.spikes.first_fault) is None:
        return
    if first.spike.skipped:
        seen = f"{_count(history.spikes.faults, 'update')} had to be skipped, the first at"
    else:
        seen = "NaN reached the weights, which a `gk` optimizer would have prevented, at"
    message = f"{seen} {_where(first.spike)}. {_cause(first, rate_is_high)}"
    yield Finding("non-finite", first.spike.layer, message)


def _cause(first: Worst, rate_is_high: bool) -> str:
    if part := spikes.not_finite_part(first.call.data):
        return (
            f"The {part[0]} of example {part[1]} in that batch holds a NaN or an infinity. Mend or "
            "drop it: `worst_batch()` gives the batch."
        )
    if odd := _odd_example(first):
        return f"{odd} Mend or drop it: `worst_batch()` gives the batch."
    if rate_is_high:
        return "Training had diverged by then. Lower the learning rate."
    if not first.layers:
        return "The gradient was finite, so check the learning rate and each piece's `weight`."
    if first.call.loss is not None and not math.isfinite(first.call.loss):
        return (
            "The data was finite, and the loss was not. Look for a log, a division or an exp that "
            "can overflow, and use `from_logits=True`. `worst_batch()` gives the batch."
        )
    return (
        f"The data was finite, and the gradient of {listed(sorted(first.layers), 4)} was not. Look "
        "for a square root, a norm or a log at 0 in or after those layers, and add an epsilon; or "
        "for a recurrent or deep stack that amplifies until it overflows."
    )


def _odd_example(worst: Worst) -> str:
    if (found := spikes.outlier(worst.call.data)) is None:
        return ""
    part, example, ratio = found
    return f"The {part} of example {example} in that batch is {ratio:.3g} times the usual size."


def _of_flags(reports: list[LayerReport]) -> Iterator[Finding]:
    for kind, (seen, remedy) in _OF_FLAGS.items():
        sign = -1 if kind == "exploding" else 1
        flagged = [row for row in reports if row.flag == kind]
        if flagged := sorted(flagged, key=lambda row: (sign * np.nan_to_num(row.norm), row.name)):
            worst = flagged[0]
            norm = f", with a norm of {worst.norm:.2g}" if worst.norm > 0 else ""
            more = len(flagged) - 1
            others = f" So is that of {_count(more, 'other layer')}." if more else ""
            message = f"The gradient of {worst.name!r} {seen}{norm}.{others} {remedy}"
            yield Finding(kind, worst.name, message)


def _dead_units(history: History, reports: list[LayerReport]) -> Iterator[Finding]:
    pairs = zip(history.dead_shares, reports)
    dead = sorted((-x, row.name) for x, row in pairs if x >= _DEAD_SHARE and row.flag != "zero")
    if dead:
        share, name = dead[0]
        others = f", and so have most in {_count(len(dead) - 1, 'other layer')}" * (len(dead) > 1)
        yield Finding(
            "dead-units",
            name,
            f"{-share:.0%} of the units of {name!r} have had no gradient lately{others}. A ReLU "
            "that never fires does not recover. Start again with a lower rate or a warm-up, or "
            "use a leaky activation.",
        )


def _finite_losses(history: History) -> np.ndarray:
    columns = history.columns()
    return columns["loss"][columns["applied"] & np.isfinite(columns["loss"])]


def _rate_too_high(history: History) -> Iterator[Finding]:
    if not history.movements:
        return
    steps, moves, _ = np.array(history.movements).T
    losses, seen = _finite_losses(history), ""
    if len(losses) >= 3 and losses[0]:
        lasting = np.median(np.lib.stride_tricks.sliding_window_view(losses, 3), 1)
        worst = lasting.max() if moves.max() > _LARGE_MOVE else np.median(losses[-RECENT_UPDATES:])
        if worst - losses[0] > _LOSS_RISE * abs(losses[0]) and moves.max() > _NOTABLE_MOVE:
            seen = f"The loss rose from {losses[0]:.3g} to {worst:.3g}, and step"
    has_killed = (history.dead_shares >= _DEAD_SHARE).any()
    if not seen and moves.max() > (_LARGE_MOVE if has_killed else _HUGE_MOVE):
        seen = "Step"
    if seen:
        yield Finding(
            "rate-too-high",
            None,
            f"{seen} {steps[moves.argmax()]:.0f} changed the typical layer's weights by "
            f"{moves.max():.0%} of their size, where about 0.1% to 1% is usual. Divide the "
            "learning rate by 10, or warm it up. `gk.find_learning_rate` suggests one.",
        )


def _rate_too_low(history: History) -> Iterator[Finding]:
    losses = _finite_losses(history)
    if len(losses) < 2 * RECENT_UPDATES or not history.movements:
        return
    most = max(largest for *_, largest in history.movements)
    first, last = losses[: RECENT_UPDATES // 2].mean(), losses[-RECENT_UPDATES:].mean()
    rates = history.columns()["rate"]
    is_warming_up = rates[-1] > rates[-RECENT_UPDATES]
    if most < _SMALL_MOVE and first - last < _SLOW_FALL * abs(first) and not is_warming_up:
        yield Finding(
            "rate-too-low",
            None,
            f"In {history.updates:,} steps the loss went only from {first:.3g} to {last:.3g}, and "
            f"no step changed a layer by more than {most:.1g} of its size. Unless the model has "
            "converged, multiply the learning rate by 10. `gk.find_learning_rate` suggests one.",
        )


def _always_clipped(history: History) -> Iterator[Finding]:
    if len(history.recent) < RECENT_UPDATES:
        return
    norms = np.array([event.norm for event in history.recent])
    limit = None if history.guarded else history.clip_limit
    clipped = np.array([min(event.clipped_norm, limit or np.inf) for event in history.recent])
    if (clipped < norms).all() and np.median(clipped) * _ALWAYS_CLIPPED_BY < np.median(norms):
        yield Finding(
            "always-clipped",
            None,
            f"Each of the last {len(norms)} updates was clipped, typically from a norm of "
            f"{np.median(norms):.2g} to {np.median(clipped):.2g}. So the limit, and not the "
            f"gradient, sets the size of the steps. {_limit_advice(history)}",
        )


def _spike(history: History, rate_is_high: bool) -> Iterator[Finding]:
    if (largest := history.spikes.largest) is None:
        return
    if rate_is_high and not _odd_example(largest):  # The batch is not to blame.
        return
    spike, count = largest.spike, len(history.spikes.found) - history.spikes.listed_faults
    others = f" It was the largest of {count:,} spikes." * (count > 1)
    ratio = f"{spike.ratio:.0f}" if spike.ratio > SPIKE_RATIO else f"{spike.ratio:.1f}"
    look = (
        "`gk.example_norms` finds such examples"
        if history.spikes.first_fault
        else "`worst_batch()` gives the batch, and `gk.example_norms` the example"
    )
    sentences = [
        f"At {_where(spike)} the norm was {spike.norm:.3g}, {ratio} times the recent "
        f"median, most of all in {spike.layer!r}.{others}",
        _odd_example(largest),
        f"{look}.",
        "`SkipSpikes` kept it from the weights." if spike.skipped else _limit_advice(history),
    ]
    yield Finding("spike", spike.layer, " ".join(filter(None, sentences)))


def _limit_advice(history: History) -> str:
    columns = history.columns()
    steps, norms = (columns[key][columns["applied"]] for key in ("step", "norm"))
    is_spike = np.isin(
        steps, [x.step for x in history.spikes.found if x.ratio > 0 and not x.skipped]
    )
    if not (usual := norms[~is_spike]).any():
        return ""
    ceiling = norms[is_spike].min(initial=np.inf)
    limit = _rounded_up(usual[usual < ceiling].max(initial=0) or usual.min(), ceiling)
    others = int((usual > limit).sum())
    if not is_spike.any():
        touched = "no update so far, and would catch a spike"
    else:
        touched = (
            f"the spikes and {_count(others, 'other update')}" if others else "only the spikes"
        )
    proposal = f"`ClipByGlobalNorm({limit:g})` would have touched {touched}."
    if clipped := int(columns["clipped"][columns["applied"]].sum()):
        return f"The present clipping touched {clipped:,} of {len(norms):,} updates. {proposal}"
    return proposal


def _rounded_up(value: float, ceiling: float) -> float:
    """To as few digits as keep it below `ceiling`."""
    units = (10.0 ** (math.floor(math.log10(value)) - digits) for digits in range(1, 6))
    return next(
        (x for x in (math.ceil(value / unit) * unit for unit in units) if x < ceiling), value
    )


def advice(history: History, findings: list[Finding]) -> list[str]:
    """A clip limit and a batch size, unless a fault makes them meaningless."""
    if any(x.kind not in ("spike", "always-clipped", "non-finite") for x in findings):
        return []
    has_limit = any(x.kind in ("spike", "always-clipped") for x in findings)
    return list(filter(None, ["" if has_limit else _limit_advice(history), _batch_advice(history)]))


def _batch_advice(history: History) -> str:
    noise = history.by_probe if history.by_probe.count else history.by_pieces
    scale, size = noise.values[0], history.batch_size
    if noise.count < 5 or not scale > 0:
        return ""
    about = f"{'at least' if noise.is_bound[0] else 'about'} {float(f'{scale:.2g}'):,.10g}"
    if size is None:
        return f"The noise scale is {about}, in units of `weight`. Batches beyond that gain little."
    seen, suggested = (
        f"The noise scale is {about}, and the batch {size:,}.",
        2 ** round(math.log2(max(scale, 1))),
    )
    if scale > 2 * size:
        saved = (1 + scale / size) / (1 + scale / suggested)
        return (
            f"{seen} Noise dominates: a batch of {suggested:,}, with its own rate, should need "
            f"about {saved:.2g} times fewer steps."
        )
    if scale < size / 2 and not noise.is_bound[0]:
        return f"{seen} A larger one gains little, and one of {suggested:,} needs fewer examples."
    return f"{seen} That is a fair balance between steps and examples."
