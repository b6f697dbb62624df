"""HDR pictures as SDR. The native kernels do the same as `ToneCurve.apply`, to within a level."""

import struct
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from streamflow.video.pixels.picture import Picture

Hdr = Literal["auto", "keep", "tonemap"]
HDR_CHOICES = get_args(Hdr)
HDR_TRANSFERS = _PQ, _HLG = 16, 18  # FFmpeg's numbers

_WHITE_NITS = 100
_USUAL_PEAK = 10.0  # times white, for a file that doesn't state its own
_SIGNAL_LEVELS = 4096  # as in kernels.h
_TO_BT709 = {  # from the linear light of BT.709 itself, BT.2020 and Display P3
    1: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


def maps_tones(hdr: str, color: str) -> bool:
    """Return whether HDR video is tone-mapped on its way to this colour. 16 bits have room for it as it is."""
    return hdr == "tonemap" or (hdr == "auto" and not color.endswith("16"))


class ToneCurve(NamedTuple):
    """How one HDR video becomes SDR: by Hable's curve on the brightest channel, in linear BT.709 light."""

    transfer: int
    primaries: int
    peak: float

    @classmethod
    def of(cls, picture: Picture) -> "ToneCurve | None":
        """Return the curve for the video that starts with `picture`, or None if it is not HDR."""
        if picture.transfer not in HDR_TRANSFERS:
            return None
        nits, side_data = 0.0, picture.frame.side_data
        if (level := side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
            nits = struct.unpack_from("I", bytes(level))[0]
        if not nits and (display := side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
            most, per, _, stated = struct.unpack_from("4i", bytes(display), 72)
            nits = most / per if stated and per > 0 else 0
        return cls(picture.transfer, picture.primaries, nits / _WHITE_NITS if nits > 0 else _USUAL_PEAK)

    def apply(self, pixels: NDArray[np.uint16]) -> NDArray[np.float32]:
        """Return RGB from 0 to 1."""
        # A matrix product would start BLAS's threads.
        light = np.einsum("hwc,dc->hwd", _linear_light(self.transfer, 2**16)[pixels], self._matrix())
        brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], 1e-4))
        light *= (_hable(brightest) / brightest / _hable(self.peak))[..., None]
        return np.asarray(light.clip(0, 1) ** np.float32(1 / 2.4))

    @lru_cache(16)  # noqa: B019  (a curve is three numbers)
    def table(self) -> bytes:
        """Return it for the native kernels: the matrix, the gain that makes the peak white, and each level's light."""
        parts = self._matrix().ravel(), [1 / _hable(self.peak)], _linear_light(self.transfer, _SIGNAL_LEVELS)
        return np.concatenate(parts).astype(np.float32).tobytes()

    def _matrix(self) -> NDArray[np.float32]:
        return np.array(_TO_BT709.get(self.primaries, _TO_BT709[9]), np.float32)


def _hable(light: Any) -> Any:
    return (light * (light * 0.15 + 0.05) + 0.004) / (light * (light * 0.15 + 0.5) + 0.06) - 0.02 / 0.3


@cache
def _linear_light(transfer: int, levels: int) -> NDArray[np.float32]:
    """Return the light that each of so many levels stands for, by BT.2100, with SDR's white at 1."""
    signal = np.linspace(0, 1, levels)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return np.asarray(nits / _WHITE_NITS, np.float32)
