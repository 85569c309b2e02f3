"""Choosing which sizes to try, in search of the smallest model that stays under a limit on KL."""

import math
from dataclasses import dataclass, field

import numpy as np

# A bit more for each weight quarters the error's power, and so the KL.
_KL_PER_BIT = 4.0
_BITS_WITHOUT_DATA, _KL_WITHOUT_DATA = 4.25, 0.15
_AIM, _CLOSE_ENOUGH, _FINEST_BITS = 0.93, 0.85, 0.1
_USUAL_TRIES = 4


@dataclass
class SizeSearch:
    """Each try is a whole run, so it ends at the first size that passes with little to spare."""

    limit: float
    bits: np.ndarray
    """The sizes that can be reached, rising."""
    predicted: np.ndarray | None
    tried: dict[float, float] = field(default_factory=dict)
    """The KL that was measured at each size."""

    @property
    def best(self) -> float | None:
        """The smallest size that has passed."""
        return min((bits for bits, kl in self.tried.items() if kl <= self.limit), default=None)

    def next_size(self) -> float | None:
        """The bits per weight to try next, or None when the search is over."""
        lowest, highest = (math.ceil(100 * float(each)) / 100 for each in (self.bits[0], self.bits[-1]))
        if not self.tried:
            return min(max(round(self._first_guess(), 2), lowest), highest)
        failed = max((bits for bits, kl in self.tried.items() if kl > self.limit), default=None)
        if (best := self.best) is None:
            assert failed is not None
            # Each failure asks for more of a margin, so that a limit out of reach is soon known to be.
            wanted = self._aiming_from(failed) + _FINEST_BITS * (2 ** (len(self.tried) - 1) - 1)
            return None if failed >= highest else min(round(max(wanted, failed + _FINEST_BITS / 2), 2), highest)
        floor = lowest if failed is None else failed + _FINEST_BITS / 2
        is_close = self.tried[best] >= _CLOSE_ENOUGH * self.limit or best - floor < _FINEST_BITS / 2
        if is_close or len(self.tried) >= _USUAL_TRIES:
            return None
        return round(max(self._aiming_from(best), floor), 2)

    def _first_guess(self) -> float:
        if self.predicted is None:
            return _BITS_WITHOUT_DATA + math.log(_KL_WITHOUT_DATA / self.limit, _KL_PER_BIT)
        return float(np.interp(-_AIM * self.limit, -self.predicted, self.bits))

    def _aiming_from(self, bits: float) -> float:
        """The size that should just pass, by the slope between this try and the nearest other."""
        logs = {size: math.log(max(kl, 1e-12)) for size, kl in self.tried.items()}
        slope = usual = math.log(_KL_PER_BIT)
        if others := [size for size in logs if size != bits and math.isfinite(logs[size] + logs[bits])]:
            other = min(others, key=lambda size: abs(size - bits))
            # Measurements are noisy, and those of close sizes can even rise.
            slope = min(max((logs[other] - logs[bits]) / (bits - other), usual / 2), usual * 2)
        return bits + (logs[bits] - math.log(_AIM * self.limit)) / slope
