"""What the host remembers of one optimizer's updates: a few numbers each, and the rest bounded."""

import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from tfgradkit.engine.plan import Plan
from tfgradkit.stats.layers import Layers
from tfgradkit.stats.noise import NoiseScale
from tfgradkit.stats.recorder import Event
from tfgradkit.stats.spikes import Call, Spikes

RECENT_UPDATES = 50
UPDATES_BEFORE_SKIP = 4
MOST_COLUMNS = 512
PROBE_DECAY = 0.98
_COLUMNS = ("step", "loss", "norm", "rate", "clipped", "applied", "clipped_norm", "snr")


class History:
    def __init__(self, plan: Plan, decay: float | None, guarded: bool, scaled: bool) -> None:
        """`guarded` says that a twin was watched, and `scaled` that a loss scaler wraps it."""
        self.layers, self.guarded, self.scaled = Layers(plan), guarded, scaled
        self.recent: deque[Event] = deque(maxlen=RECENT_UPDATES)
        self._recent_norms: deque[np.ndarray] = deque(maxlen=RECENT_UPDATES)
        self.first_norms: np.ndarray | None = None
        self.updates = self.skips = 0
        self.last_skip: Event | None = None
        self.before_skip: list[Event] = []
        self.spikes = Spikes(self.layers.names, guarded, scaled)
        self.by_pieces, self.by_probe = NoiseScale(decay), NoiseScale(PROBE_DECAY)
        self.batch_size: float | None = None  # An update's examples, at the latest probe.
        self.clip_limit: float | None = None  # Of the global norm, if that is fixed.
        self.update_ratios = np.full(len(self.layers.names), np.nan)
        self.dead_shares = np.full(len(self.layers.names), np.nan)
        self.movements: list[tuple[int, float, float]] = []  # Step, median and largest ratio.
        self._numbers = array.array("d")
        # For each column: its first step, and each layer's largest norm.
        self._heat: list[tuple[int, np.ndarray]] = []
        self._updates_per_column = 1

    def add(self, event: Event, calls: Sequence[Call]) -> np.ndarray:
        """Takes an update or a skip, and the calls that made it. Returns each layer's norm."""
        losses = [call.loss for call in calls if call.loss is not None]
        loss, norms = sum(losses) / len(losses) if losses else np.nan, self.layers.norms(event)
        self._numbers.extend(
            (event.step, loss, event.norm, event.rate, event.clipped, event.applied)
        )
        self._numbers.extend((event.clipped_norm, event.tally.snr))
        self.spikes.add(event, norms, self._recent_norms, calls)
        if not event.applied:
            self.skips += 1
            if not event.vetoed:
                self.last_skip, self.before_skip = event, list(self.recent)[-UPDATES_BEFORE_SKIP:]
            return norms
        self.first_norms = norms if self.first_norms is None else self.first_norms
        self.recent.append(event)
        self._recent_norms.append(norms)
        if not np.isnan(event.noise):
            self.by_pieces.add(np.array([event.noise]), np.array([event.true_square]))
        self._add_heat(event.step, norms)
        self.updates += 1
        return norms

    def _add_heat(self, step: int, norms: np.ndarray) -> None:
        """Columns merge by their maximum, so that no spike is lost."""
        heat = self._heat
        if self.updates % self._updates_per_column:
            heat[-1] = heat[-1][0], np.maximum(heat[-1][1], norms)
            return
        if len(heat) == MOST_COLUMNS:
            heat[:] = [(a[0], np.maximum(a[1], b[1])) for a, b in zip(heat[::2], heat[1::2])]
            self._updates_per_column *= 2
        heat.append((step, norms))

    def add_update_ratios(self, step: int, ratios: np.ndarray) -> None:
        self.update_ratios = ratios
        if (moved := ratios[ratios > 0]).size:
            self.movements.append((step, float(np.median(moved)), float(moved.max())))

    def columns(self) -> dict[str, np.ndarray]:
        """An entry for each update or skip."""
        numbers = np.array(self._numbers).reshape(-1, len(_COLUMNS))
        kinds = {"step": int, "clipped": bool, "applied": bool}
        return {key: x.astype(kinds.get(key, float)) for key, x in zip(_COLUMNS, numbers.T)}

    def heat(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps at the columns' edges, and `[layer, column]`."""
        steps, norms = zip(*self._heat)
        return np.array([*steps, self.recent[-1].step + 1]), np.array(norms).T

    def recent_norms(self) -> np.ndarray:
        """`[update, layer]`."""
        return np.array(self._recent_norms).reshape(len(self.recent), len(self.layers.names))

    def noise_scale(self) -> NoiseScale:
        """An update's own pieces, where it has them, give an estimate at every step."""
        return self.by_pieces if self.by_pieces.count else self.by_probe
