"""The simple noise scale tr Σ / ‖G‖² (McCandlish et al. 2018), from estimates of the two."""

import numpy as np

from tfgradkit.stats.layers import ratio


class NoiseScale:
    """Moving sums of estimates: first the whole model's, and then any for its layers."""

    def __init__(self, decay: float | None) -> None:
        self._decay, self.count = 1.0 if decay is None else decay, 0
        self._noise = self._signal = self._total = np.zeros(1)
        # With each estimate's weight squared: the sums of 1, the signal and its square.
        self._powers = np.zeros((3, 1))
        self.values, self.is_bound = np.full(1, np.nan), np.zeros(1, bool)

    def add(self, noise: np.ndarray, signal: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            powers = np.array([np.ones_like(signal), signal, signal**2])
        if not (np.isfinite(noise).all() and np.isfinite(powers).all()):
            return
        decay, self.count = self._decay, self.count + 1
        self._noise, self._signal = decay * self._noise + noise, decay * self._signal + signal
        self._total, self._powers = decay * self._total + 1, decay**2 * self._powers + powers
        mean, (ones, first, second) = self._signal / self._total, self._powers
        error = np.sqrt(np.maximum(second - 2 * mean * first + mean**2 * ones, 0))
        # A signal that is lost in its own error gives the least scale that the error allows.
        self.is_bound = self._signal < error
        signal = np.where(self.is_bound, np.maximum(self._signal, 0) + error, self._signal)
        self.values = ratio(np.maximum(self._noise, 0), signal, np.nan)
