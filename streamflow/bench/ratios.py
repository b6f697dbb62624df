"""The ratio of two speeds, with its confidence interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MEANINGFUL = 1.10


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_large(self) -> bool:
        return max(self.value, 1 / self.value) > MEANINGFUL

    @property
    def is_beyond_noise(self) -> bool:
        return not self.low <= 1 <= self.high

    @property
    def is_meaningful(self) -> bool:
        return self.is_large and self.is_beyond_noise

    def __str__(self) -> str:
        if math.isinf(self.high):
            return times(self.value)
        return f"{times(self.value)} (95% CI {times(self.low)[:-1]} to {times(self.high)[:-1]})"


def times(value: float) -> str:
    if value < 0.1:
        return f"{np.format_float_positional(value, 2, fractional=False, trim='-')}×"
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}×"


def ratio_of(these: Sequence[float], those: Sequence[float]) -> Ratio:
    """Return the ratio of the means, with Welch's 95% interval on the logarithms."""
    value = statistics.fmean(these) / statistics.fmean(those)
    if min(len(these), len(those)) < 2:
        return Ratio(value, 0.0, math.inf)
    errors = [statistics.variance(map(math.log, rates)) / len(rates) for rates in (these, those)]
    if not any(errors):
        return Ratio(value, value, value)
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(these) - 1) + errors[1] ** 2 / (len(those) - 1))
    margin = math.exp(t_quantile(freedom) * math.sqrt(sum(errors)))
    return Ratio(value, value / margin, value * margin)


def paired_ratio(these: Sequence[float], those: Sequence[float]) -> Ratio:
    """Return the same for runs made in turns. The interval is over each turn's ratio, so what slows a turn cancels."""
    if len(these) != len(those) or len(these) < 2:
        return ratio_of(these, those)
    value = statistics.fmean(these) / statistics.fmean(those)
    spread = statistics.stdev(math.log(this / that) for this, that in zip(these, those, strict=True))
    margin = math.exp(t_quantile(len(these) - 1) * spread / math.sqrt(len(these)))
    return Ratio(value, value / margin, value * margin)


def t_quantile(freedom: float) -> float:
    """Return the 97.5% point of Student's t, for any degrees of freedom from 1."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1) on a finite range.
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.cumsum(density) / density.sum()
    return math.sqrt(freedom) * math.tan(float(np.interp(0.95, mass, angles[1:])))
