"""The ratio of two speeds, with its confidence interval."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MEANINGFUL = 1.10
PRECISE = 1.05
_MOST_WAVES = 8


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

    @property
    def is_precise(self) -> bool:
        return self.high <= PRECISE * self.value

    @property
    def judgement(self) -> str:
        """Faster or slower is by over 5% and beyond the noise. Equal is otherwise sure to be within 10%."""
        if self.is_beyond_noise and max(self.value, 1 / self.value) > PRECISE:
            return "faster" if self.value > 1 else "slower"
        return "equal" if self.low >= 1 / MEANINGFUL and self.high <= MEANINGFUL else "inconclusive"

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


def ratio_of_turns(
    value: float, these: NDArray[np.float64], those: NDArray[np.float64], batches: float = math.inf
) -> Ratio:
    """Give `value` its interval, from two loaders' work and seconds in each of the turns that they took together.

    Neighbouring turns aren't independent: a burst that one turn misses falls into the next, and a lucky process stays
    lucky. Only slow variation moves the total, so the variance is taken from the slowest cosine waves in the turns'
    differences. This is the equal-weighted cosine estimate of a long-run variance. Turns can't vary in more ways than
    there were `batches`.
    """
    count = len(these)
    if (waves := int(min(_MOST_WAVES, count - 1, batches - 1))) < 1:
        return Ratio(value, 0.0, math.inf)
    shares = [turns / turns.sum(axis=0) for turns in (these, those)]
    leads = (shares[0] - shares[1]) @ np.array([1, -1])  # what each turn adds to the logarithm of the ratio
    cosines = np.cos(np.outer(np.arange(1, waves + 1), np.arange(count) + 0.5) * math.pi / count)
    margin = math.exp(t_quantile(waves) * math.sqrt(2 * np.mean(np.square(cosines @ leads))))
    return Ratio(value, value / margin, value * margin)


@functools.lru_cache(maxsize=64)
def t_quantile(freedom: float) -> float:
    """Return the 97.5% point of Student's t, for any degrees of freedom from 1."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1) on a finite range.
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.cumsum(density) / density.sum()
    return math.sqrt(freedom) * math.tan(float(np.interp(0.95, mass, angles[1:])))
