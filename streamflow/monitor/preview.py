"""Seeing a batch: a grid of its frames, for a notebook, a PNG or an MP4."""

import functools
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.engine.stats.table import printable
from streamflow.errors import StreamflowError, UsageError, redact
from streamflow.forks import ForkGuard
from streamflow.items import Batch, Clip, split_rows
from streamflow.video.pixels.convert import resize_frames

Pixels = NDArray[np.uint8]

_GAP = 4
_CAPTION_HEIGHT = 18
_CAPTION_WIDTH = 320
_BACKGROUND = 32
_TEXT = (235, 235, 235)
_PADDING = (220, 60, 60)


@dataclass(frozen=True)
class _PreviewRow:
    frames: Pixels  # [T, H, W, 3], RGB, at the size shown
    valid: NDArray[np.bool_]
    times: NDArray[np.float64] | None
    caption: str

    def tile(self, step: int) -> Pixels:
        from PIL import Image, ImageDraw

        tile = Image.fromarray(self.frames[step])
        if not self.valid[step]:
            pen, right, bottom = ImageDraw.Draw(tile), tile.width - 1, tile.height - 1
            pen.line([(0, 0), (right, bottom)], _PADDING, 2)
            pen.line([(0, bottom), (right, 0)], _PADDING, 2)
        return np.asarray(tile)

    def time(self, step: int) -> str:
        if not self.valid[step]:
            return "padding"
        return "" if self.times is None else f"{self.times[step]:.2f} s"


class Preview:
    """A grid with a row for each clip. A notebook shows it, and `image` holds it as RGB `[H, W, 3]`."""

    def __init__(self, rows: Sequence[_PreviewRow], max_frames: int) -> None:
        self._rows = rows
        self._steps, self._height, self._width, _ = rows[0].frames.shape
        steps = np.linspace(0, self._steps - 1, min(max_frames, self._steps)).round().astype(int)
        row_height = self._height + 2 * _CAPTION_HEIGHT + _GAP
        self.image = _canvas(len(rows) * row_height, max(_CAPTION_WIDTH, len(steps) * (self._width + _GAP)) + _GAP)
        for number, row in enumerate(rows):
            strip = self.image[number * row_height : (number + 1) * row_height, _GAP:]
            _write(strip, row.caption)
            for column, step in enumerate(steps):
                self._draw(strip[_CAPTION_HEIGHT:, column * (self._width + _GAP) :], row, step)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file.

        Args:
            path: A `.png` for the grid, or an `.mp4` in which the clips play side by side.
        """
        path = os.fspath(path)
        kind = os.path.splitext(path)[1].lower()
        if kind not in (".png", ".mp4"):
            raise UsageError(f"{path}: a preview is saved as .png or .mp4")
        try:
            with open(path, "wb") as file:
                if kind == ".png":
                    file.write(self._repr_png_())
                else:
                    self._encode(file)
        except OSError as error:
            raise StreamflowError(f"{path}: can't be written: {error.strerror}") from None

    def _repr_png_(self) -> bytes:
        from PIL import Image

        Image.fromarray(self.image).save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    def __repr__(self) -> str:
        return f"<Preview of {len(self._rows)} clips of {self._steps} frames>"

    def _draw(self, area: Pixels, row: _PreviewRow, step: int) -> None:
        area[: self._height, : self._width] = row.tile(step)
        _write(area[self._height :, : self._width], row.time(step))

    def _encode(self, file: Any) -> None:
        columns = math.ceil(math.sqrt(len(self._rows)))
        cell_height, cell_width = self._height + 2 * _CAPTION_HEIGHT + _GAP, self._width + _GAP
        canvas_size = (math.ceil(len(self._rows) / columns) * cell_height, columns * cell_width + _GAP)
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=self._rate(), options={"crf": "18", "preset": "veryfast"})
            _guard = ForkGuard(stream)
            stream.height, stream.width = _canvas(*canvas_size).shape[:2]
            stream.pix_fmt = "yuv420p"
            for step in range(self._steps):
                canvas = _canvas(*canvas_size)
                for number, row in enumerate(self._rows):
                    top, left = number // columns * cell_height, number % columns * cell_width + _GAP
                    _write(canvas[top:, left : left + self._width], row.caption)
                    self._draw(canvas[top + _CAPTION_HEIGHT :, left:], row, step)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(canvas, format="rgb24")))
            container.mux(stream.encode(None))

    def _rate(self) -> Fraction:
        """Return the clips' own pace, kept to what can be watched."""
        gaps = [gap for row in self._rows if row.times is not None for gap in np.diff(row.times[row.valid]) if gap > 0]
        return Fraction(float(np.clip(1 / np.median(gaps), 1, 60)) if gaps else 8).limit_denominator(1001)


def preview(
    batch: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    max_clips: int = 8,
    max_frames: int = 8,
    height: int = 128,
    color: str = "rgb",
    classes: Sequence[str] | None = None,
) -> Preview:
    """Return a grid of a `Batch`, a `Clip` or `[B, T, H, W, C]` frames, and save it to `path` if one is given.

    As the last line of a notebook's cell it is shown: a row for each clip, with its label, file name and times, and
    with padding crossed out.

    Args:
        batch: Arrays or tensors, with their axes in any order. Floats outside 0 to 1, such as normalised ones, are
            stretched to the range of the screen, so their colours are close and not exact.
        path: A `.png` for the grid, or an `.mp4` that plays every frame.
        max_clips: How many clips to show, from the first.
        max_frames: How many frames of each to show, evenly spread.
        height: The most pixels that a frame is high.
        color: The order of the channels: "rgb", "bgr" or "gray".
        classes: The labels' names, by number.
    """
    if min(max_clips, max_frames, height) < 1:
        raise UsageError("max_clips, max_frames and height must be at least 1")
    if color not in ("rgb", "bgr", "gray"):
        raise UsageError(f"color must be rgb, bgr or gray, not {color!r}")
    frames, valid, times, paths, labels = _parts(batch, max_clips)
    frames = _as_bytes(frames, valid)
    if color == "bgr":
        frames = frames[..., ::-1]
    scale = min(1.0, height / frames.shape[2])
    size = (max(1, round(frames.shape[2] * scale)), max(1, round(frames.shape[3] * scale)))
    rows = []
    for number, clip in enumerate(frames):
        shown = resize_frames(clip, size) if scale < 1 else clip
        caption = _caption(paths[number] if paths else "", None if labels is None else labels[number], classes)
        rgb = np.ascontiguousarray(np.broadcast_to(shown, (*shown.shape[:3], 3)))
        rows.append(_PreviewRow(rgb, valid[number], None if times is None else times[number], caption))
    grid = Preview(rows, max_frames)
    if path is not None:
        grid.save(path)
    return grid


def _parts(batch: Any, count: int) -> tuple[NDArray[Any], NDArray[np.bool_], Any, Sequence[str], Any]:
    """Return the frames, as `[B, T, H, W, C]`, validity, times, paths and labels of the first `count` clips."""
    frames: Any
    valid: Any = None
    times: Any = None
    labels: Any = None
    paths: Sequence[str] = ()
    if isinstance(batch, Batch):
        first_clips = tuple(slice(count if letter == "B" else None) for letter in batch.layout)
        frames = _as_numpy(batch.frames[first_clips]).transpose([batch.layout.index(letter) for letter in "BTHWC"])
        valid, times, paths = _as_numpy(batch.valid), _as_numpy(batch.times), batch.paths
        labels = None if batch.labels is None else split_rows(batch.labels, len(batch))
    elif isinstance(batch, Clip):
        frames, valid, times = (_as_numpy(part)[None] for part in (batch.frames, batch.valid, batch.times))
        paths, labels = [batch.path], [batch.label]
    else:
        frames = batch.get("frames") if isinstance(batch, Mapping) else batch
        if not hasattr(frames, "ndim"):
            raise UsageError(f"preview takes one batch, such as next(iter(loader)), not a {type(batch).__name__}")
        frames = _as_numpy(frames[:count] if frames.ndim == 5 else frames[None])
    if frames.ndim != 5 or frames.shape[4] not in (1, 3) or not frames.size:
        raise UsageError(f"preview needs frames of shape [B, T, H, W, 1 or 3], not {list(frames.shape)}")
    if valid is None or valid.shape[1] != frames.shape[1]:  # a stage of the user's may have changed the length
        valid, times = np.ones(frames.shape[:2], bool), None
    return frames, valid[:count].astype(bool), times, paths, labels


def _as_numpy(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
        values = values.numpy()
    return np.asarray(values)


def _as_bytes(frames: NDArray[Any], valid: NDArray[np.bool_]) -> Pixels:
    if frames.dtype == np.uint8:
        return frames
    values = frames.astype(np.float32)
    real = np.isfinite(values) & valid[:, :, None, None, None]
    low, high = values.min(where=real, initial=0), values.max(where=real, initial=1)
    if low == 0 and 16 < high <= 255:  # bytes that were only cast
        high = 255
    return np.asarray(np.nan_to_num((values - low) * (255 / (high - low))).clip(0, 255).round(), np.uint8)


def _caption(path: str, label: Any, classes: Sequence[str] | None) -> str:
    name = os.path.basename(redact(str(path or "")).partition("?")[0])
    label = label.tolist() if hasattr(label, "tolist") else label
    if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
        label = classes[label]
    return name if label is None else f"[{label}] {name}"


def _canvas(height: int, width: int) -> Pixels:
    return np.full((height + height % 2, width + width % 2, 3), _BACKGROUND, np.uint8)  # H.264 wants even sides


def _write(area: Pixels, text: str) -> None:
    """Write a line of text into the top of `area`, cut off at its right edge."""
    from PIL import Image, ImageDraw

    line = Image.fromarray(area[:_CAPTION_HEIGHT])
    ImageDraw.Draw(line).text((0, 2), printable(text[:200]), _TEXT, _font())
    area[:_CAPTION_HEIGHT] = np.asarray(line)


@functools.cache
def _font() -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(12)
