"""Crops, flips, one scaling and padding as a single operation, so that each pixel is touched once."""

from typing import NamedTuple, Self

from streamflow.video.pixels.geometry import Cut, Mirror, Pad, Scale, Size, Step
from streamflow.video.pixels.planes import Pixels, Region


class Viewport(NamedTuple):
    """What a result shows of an upright picture.

    `region` of the picture is scaled to `size`. `window` of that, mirrored if need be, lies at `offset` in a result
    that is otherwise black. Without a scaling, `region` is the whole picture.
    """

    source: Size
    region: Region
    size: Size
    interpolation: str
    window: Region
    mirrored: bool
    offset: tuple[int, int]
    result: Size
    filters: tuple[str, ...] = ()  # FFmpeg's, which then do all of this

    @classmethod
    def whole(cls, height: int, width: int) -> Self:
        size, region = (height, width), (0, 0, height, width)
        return cls(size, region, size, "area", region, False, (0, 0), size)

    @property
    def resizes(self) -> bool:
        return self.region[2:] != self.size

    def then(self, step: Step) -> "Viewport | None":
        """Return the viewport that also takes `step`, or None if one operation can't."""
        (top, left), (_, _, height, width) = self.offset, self.window
        match step:
            case Mirror():
                return self._replace(mirrored=not self.mirrored, offset=(top, self.result[1] - left - width))
            case Pad():
                return self._replace(offset=(top + step.top, left + step.left), result=step.size)
            case Cut():
                return self._cut(step.region)
            case Scale() if step.size == self.result:
                return self
            case Scale() if self.mirrored and step.interpolation == "nearest":
                return None  # between two pixels it takes the later, and mirroring swaps them
            case Scale() if not self.resizes and (height, width) == self.result:
                size, interpolation = step
                return Viewport(
                    self.source, self.window, size, interpolation, (0, 0, *size), self.mirrored, (0, 0), size
                )
        return None

    def _cut(self, region: Region) -> "Viewport":
        top, skipped_rows, height = _overlap(self.offset[0], self.window[2], region[0], region[2])
        left, skipped_columns, width = _overlap(self.offset[1], self.window[3], region[1], region[3])
        if self.mirrored:
            skipped_columns = self.window[3] - skipped_columns - width
        window = self.window[0] + skipped_rows, self.window[1] + skipped_columns, height, width
        return self._replace(window=window, offset=(top, left), result=region[2:])

    def inside(self, rows: Pixels) -> Pixels:
        """Return the part of results [T, H, W, C] that shows the window, as a view in which it is not mirrored."""
        (top, left), (_, _, height, width) = self.offset, self.window
        if (height, width) != self.result:
            rows = rows[:, top : top + height, left : left + width]
        return rows[:, :, ::-1] if self.mirrored else rows

    def clear_bars(self, rows: Pixels) -> None:
        (top, left), (_, _, height, width) = self.offset, self.window
        if (height, width) != self.result:
            rows[:, :top] = rows[:, top + height :] = 0
            rows[:, top : top + height, :left] = rows[:, top : top + height, left + width :] = 0


def _overlap(start: int, length: int, cut_start: int, cut_length: int) -> tuple[int, int, int]:
    """Return where in the cut the two meet, how much of the first lies before that, and for how long they meet."""
    first, end = max(start, cut_start), min(start + length, cut_start + cut_length)
    return (first - cut_start, first - start, end - first) if first < end else (0, 0, 0)
