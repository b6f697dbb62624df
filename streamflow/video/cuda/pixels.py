"""The native kernels' arithmetic in torch, so that a GPU gives the very pixels that the CPU does.

Samples are whole numbers of 15 bits. Integer operations are the same on every device, whatever torch's settings.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamflow.items import convert_arrays, move
from streamflow.video.pixels.geometry import Cut, Mirror, Pad, Size, Step
from streamflow.video.pixels.kernels import Axis, along_stored_axes
from streamflow.video.pixels.picture import Orientation
from streamflow.video.pixels.viewport import Viewport

_BITS = 15
_LEVEL = 128  # one level of 8 bits
_HALF_CHROMA_WIDTH = 128  # narrower results keep chroma for each pixel
_BT601 = (0.299, 0.114)  # the shares of red and blue in luma; the others are by FFmpeg's numbers
_SHARES = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_SAMPLES = np.arange(2**_BITS + _LEVEL).clip(max=2**_BITS - 1)  # rounding may carry a sample a little past the top


class Coding(NamedTuple):
    """What the samples of 4:2:0 frames mean."""

    bits: int
    matrix: int
    full_range: bool


class _Taps(NamedTuple):
    """Each result along one axis is a weighted sum of a few of the `length` samples from `start` on."""

    start: int
    length: int
    samples: Any  # [taps, results]
    weights: Any
    goes_first: bool


class _Scaler:
    def __init__(self, rows: _Taps, columns: _Taps, device: torch.device) -> None:
        self._axes: tuple[_Taps, _Taps] = _on(device, (rows, columns))

    def scale(self, planes: torch.Tensor, bits: int) -> torch.Tensor:
        """Return [T, H, W, C] samples of so many `bits` at the new size, with 15 bits."""
        for axis, taps in enumerate(self._axes, 1):
            planes = planes.narrow(axis, taps.start, taps.length)
        for axis, taps in sorted(enumerate(self._axes, 1), key=lambda each: not each[1].goes_first):
            planes = planes.index_select(axis, taps.samples.view(-1))
            if len(taps.samples) > 1:
                weights = taps.weights.view(*taps.samples.shape, *[1] * (3 - axis))
                terms = planes.unflatten(axis, taps.samples.shape) * weights
                terms += 2 ** (bits - 1) - 1
                terms >>= bits
                planes, bits = terms.sum(axis, dtype=torch.int32), _BITS
        return planes if bits == _BITS else planes.int() << _BITS - bits


class FrameConverter:
    """Makes a viewport's window of 4:2:0 planes. Keep it until its work is done, since its tables go with it."""

    def __init__(
        self, viewport: Viewport, orientation: Orientation, color: str, coding: Coding, device: torch.device
    ) -> None:
        rows, columns, bilinear = along_stored_axes(viewport, orientation)
        height, width = viewport.window[:1:-1] if orientation.transpose else viewport.window[2:]
        down, across = rows[4] + np.arange(height), columns[4] + np.arange(width)
        in_bytes = coding.bits == 8
        self._luma = _Scaler(_taps(rows, down, bilinear), _taps(columns, across, bilinear, in_bytes), device)
        wide = columns[3] >= _HALF_CHROMA_WIDTH or not viewport.resizes
        self._half_chroma = coding.bits == 8 and wide and not (rows[3] | columns[3]) & 1
        self._chroma = None
        if color != "gray":
            self._chroma = _Scaler(
                _chroma_taps(rows, down, bilinear, shared=not viewport.resizes),
                _chroma_taps(columns, across, bilinear, in_bytes, shared=self._half_chroma),
                device,
            )
        self._tables = _color_tables(color, coding.matrix, coding.full_range, self._half_chroma, device)
        self._bits = coding.bits
        self._transpose = orientation.transpose
        flips = orientation.flip_rows, orientation.flip_columns != viewport.mirrored
        self._flipped = [axis for axis, flipped in enumerate(flips, 1) if flipped]

    def convert(self, luma: torch.Tensor, chroma: torch.Tensor) -> torch.Tensor:
        """Return the upright window [T, H, W, C] of `luma` [T, H, W, 1] and `chroma` [T, H / 2, W / 2, 2]."""
        pixels = _look_up(self._tables[0], self._luma.scale(luma, self._bits))
        if self._chroma is not None:
            blue, red = self._chroma.scale(chroma, self._bits).split(1, 3)
            pixels = _look_up(self._tables[1], blue).add_(_look_up(self._tables[2], red)).add_(pixels)
            pixels = (pixels if self._half_chroma else pixels >> 4).clamp_(0, 255)
        pixels = pixels.swapaxes(1, 2) if self._transpose else pixels
        return pixels.flip(self._flipped) if self._flipped else pixels


frame_converter = lru_cache(64)(FrameConverter)


class StepTaker:
    """Takes steps on uint8 frames [T, H, W, C] of one size. Keep it until its work is done."""

    def __init__(self, steps: list[Step], device: torch.device) -> None:
        self._steps = steps
        self._device = device
        self._scalers: dict[int, _Scaler] = {}
        (self._bytes,) = _color_tables("gray", 0, True, False, device)

    def take(self, frames: torch.Tensor) -> torch.Tensor:
        for number, step in enumerate(self._steps):
            size: Size = frames.shape[1], frames.shape[2]
            if isinstance(step, Cut):
                top, left, height, width = step.region
                frames = frames[:, top : top + height, left : left + width]
            elif isinstance(step, Mirror):
                frames = frames.flip(2)
            elif isinstance(step, Pad):
                right, bottom = step.size[1] - size[1] - step.left, step.size[0] - size[0] - step.top
                frames = torch.nn.functional.pad(frames, (0, 0, step.left, right, step.top, bottom))
            elif step.size != size:
                if number not in self._scalers:
                    rows, columns = (
                        _taps((old, 0, old, new, 0), np.arange(new), step.interpolation == "bilinear")
                        for old, new in zip(size, step.size, strict=True)
                    )
                    self._scalers[number] = _Scaler(rows, columns, self._device)
                frames = _look_up(self._bytes, self._scalers[number].scale(frames, 8).unsqueeze(4))[..., 0]
        return frames


def _on(device: torch.device, arrays: Any) -> Any:
    """Return the tables on `device`, complete, so that any stream may read them."""
    return convert_arrays(arrays, lambda array: move(array, device))


def _look_up(table: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """Replace the last axis of `samples`, which has one element, by that row of `table`."""
    return table.index_select(0, samples.reshape(-1)).view(*samples.shape[:-1], -1)


def _chroma_taps(
    axis: Axis, results: NDArray[np.int64], bilinear: bool, across_bytes: bool = False, *, shared: bool
) -> _Taps:
    """With `shared`, two neighbours have one sample of chroma."""
    full, start, length, scaled, _ = axis
    halved = (full + 1) // 2, start // 2, (length + 1) // 2, (scaled + shared) >> shared, 0
    return _taps(halved, results >> shared, bilinear, across_bytes)


def _taps(axis: Axis, results: NDArray[np.int64], bilinear: bool, across_bytes: bool = False) -> _Taps:
    """The width of an 8-bit plane that shrinks little is resized first, with weights of 7 bits."""
    _, start, before, after, _ = axis
    goes_first = across_bytes and before <= (2 if bilinear else 3) * after
    bits = 7 if goes_first else _BITS
    result, reach = results[:, None], before // after + 2
    sample = (2 * result + 1) * before // (2 * after) + np.arange(-reach, reach + 1)
    if bilinear or after > before:
        shares = 2 * max(before, after) - abs((2 * sample + 1) * after - (2 * result + 1) * before)
    else:
        shares = np.minimum((result + 1) * before, (sample + 1) * after) - np.maximum(result * before, sample * after)
    running = shares.clip(0).cumsum(1)
    # Rounding the running sum makes the weights add up to 1. The edge stands for what lies past it.
    parts = np.diff(((running << bits) + running[:, -1:] // 2) // running[:, -1:], prepend=0) << _BITS - bits
    sample, row, tap = sample.clip(0, before - 1), *np.nonzero(parts)
    first = np.where(parts > 0, sample, before).min(1)
    place = sample[row, tap] - first[row]
    weights = np.zeros((place.max() + 1, len(results)), np.int32)
    np.add.at(weights, (place, row), parts[row, tap].astype(np.int32))
    samples = np.minimum(first + np.arange(len(weights))[:, None], before - 1)
    low, high = int(samples.min()), int(samples.max())
    return _Taps(start + low, high + 1 - low, samples - low, weights, goes_first)


@lru_cache(32)
def _color_tables(
    color: str, matrix: int, full_range: bool, whole_levels: bool, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """Return what each value of luma, and of the two kinds of chroma, adds to each channel.

    That is in 16ths of a level, unless in `whole_levels`, which is how swscale makes RGB from half chroma.
    """
    luma, stretch = _SAMPLES - (0 if full_range else 16 * _LEVEL), 1 if full_range else 255 / 219
    if color == "gray":
        gray = ((luma * int(16384 * stretch) >> 16) + 16 >> 5).clip(0, 255)
        return _on(device, (gray.astype(np.uint8)[:, None],))  # type: ignore[no-any-return]

    def table(samples: NDArray[np.int64], gains: list[float], rounding: int = 0) -> NDArray[np.int16]:
        samples = (samples + _LEVEL // 2) // _LEVEL * 8 if whole_levels else samples
        terms = np.outer(samples, [round(gain * 8192) for gain in gains[:: -1 if color == "bgr" else 1]]) >> 16
        return np.asarray(terms + rounding, np.int16)

    red, blue = _SHARES.get(matrix, _BT601)
    chroma, spread, green = _SAMPLES - 128 * _LEVEL, 2 if full_range else 2 * 255 / 224, 1 - red - blue
    tables = (
        table(luma, [stretch], 0 if whole_levels else 9),
        table(chroma, [0, -spread * (1 - blue) * blue / green, spread * (1 - blue)]),
        table(chroma, [spread * (1 - red), -spread * (1 - red) * red / green, 0]),
    )
    return _on(device, tables)  # type: ignore[no-any-return]
