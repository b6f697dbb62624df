"""A file's or a stream's sound, as AAC."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_ROUNDING = 2  # samples by which a run's place may be off. Mending that would click


def aac_rate(rate: int) -> int:
    """Return `rate` if AAC has it, and else the next higher one that it has."""
    return next((known for known in _RATES if known >= rate), _RATES[-1])


class SoundTrack:
    """Takes runs of samples with their places. What overlaps an earlier run is left out, and a gap becomes silence."""

    def __init__(self, container: av.container.OutputContainer, rate: int, channels: int) -> None:
        self._container, self._rate, self._channels = container, rate, channels
        self._layout = av.AudioLayout(f"{channels}c").name
        self._stream: Any = container.add_stream("aac", rate=aac_rate(rate), layout=self._layout)
        self._stream.bit_rate = min(64_000, 3 * rate) * channels
        self._end: int | None = None

    def add(self, samples: NDArray[np.float32], at: int) -> None:
        """Add `[channels, count]` samples, of which the first is sample `at` of the track."""
        end = max(0, at) if self._end is None else self._end
        at = end if abs(at - end) <= _ROUNDING else at
        for gap in range(end, at, self._rate):
            self._encode(np.zeros((self._channels, min(self._rate, at - gap)), np.float32), gap)
        if (new := samples[:, max(0, end - at) :]).size:
            self._encode(new, max(end, at))

    def close(self) -> None:
        self._container.mux(self._stream.encode(None))

    def _encode(self, samples: NDArray[np.float32], at: int) -> None:
        frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1).copy(), format="flt", layout=self._layout)
        frame.sample_rate, frame.pts, frame.time_base = self._rate, at, Fraction(1, self._rate)
        self._container.mux(self._stream.encode(frame))
        self._end = at + samples.shape[1]
