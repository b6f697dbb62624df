"""Where the points, boxes and masks of one picture lie in another that was made from it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from streamflow.errors import UsageError


class AxisMap(NamedTuple):
    """One axis: `x` goes to `x * scale + offset`, and the result shows the source from `low` to `high`."""

    source: int
    result: int
    scale: float
    offset: float
    low: float
    high: float

    def then(self, other: "AxisMap") -> "AxisMap":
        _, result, scale, offset, low, high = other
        ends = self.low * scale + offset, self.high * scale + offset
        shown = min(max(min(ends), low), high), max(min(max(ends), high), low)
        return AxisMap(self.source, result, self.scale * scale, self.offset * scale + offset, *shown)

    def inverse(self) -> "AxisMap":
        low, high = sorted((end - self.offset) / self.scale for end in (self.low, self.high))
        low, high = (min(max(end, 0.0), self.source) for end in (low, high))
        return AxisMap(self.result, self.source, 1 / self.scale, -self.offset / self.scale, low, high)

    def nearest(self, length: int) -> tuple[slice, Any]:
        """Return the result's pixels that show the source, and for each the nearest of `length` that span that."""
        first, end = round(self.low), round(self.high)
        places = (np.arange(first, end) + 0.5 - self.offset) / self.scale * (length / self.source)
        return slice(first, end), places.astype(np.int64).clip(0, length - 1)


@dataclass(unsafe_hash=True, repr=False)  # never changed, but Lightning refuses a batch that holds a frozen one
class ClipGeometry:
    """The way from a source picture to a clip's. Places are (x, y) in pixels from the picture's top left corner.

    Each method takes lists, NumPy arrays or torch tensors, and gives a tensor for a tensor, or else an array.
    """

    _x: AxisMap
    _y: AxisMap
    pixel_aspect: float = 1.0  # how much wider than high a pixel of the picture that it leads to is shown

    @classmethod
    def identity(cls, height: int, width: int) -> Self:
        x, y = (AxisMap(length, length, 1.0, 0.0, 0.0, length) for length in (width, height))
        return cls(x, y)

    @property
    def source_size(self) -> tuple[int, int]:
        """The height and width of the picture that it leads from."""
        return self._y.source, self._x.source

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the picture that it leads to."""
        return self._y.result, self._x.result

    @property
    def mirrored(self) -> bool:
        """Whether left and right have changed places."""
        return self._x.scale < 0

    def points(self, xy: Any) -> Any:
        """Return points `[..., 2]` in their new places, which may lie outside the picture.

        Args:
            xy: Points. The middle of the first pixel is (0.5, 0.5).
        """
        points = _coordinates(xy, 2, "points")
        for column, axis in enumerate((self._x, self._y)):
            points[..., column] = points[..., column] * axis.scale + axis.offset
        return points

    def boxes(self, xyxy: Any) -> Any:
        """Return boxes `[..., 4]` cut to what the picture shows. One that is out of sight is left with no area.

        Args:
            xyxy: The left, top, right and bottom of each box.
        """
        boxes = _coordinates(xyxy, 4, "boxes")
        for column, axis in enumerate((self._x, self._y)):
            ends = [column, column + 2]
            moved = (boxes[..., ends] * axis.scale + axis.offset).clip(axis.low, axis.high)
            boxes[..., ends[::-1] if axis.scale < 0 else ends] = moved
        return boxes

    def mask(self, array: Any, fill: Any = 0) -> Any:
        """Return masks `[..., H, W]` or `[..., H, W, C]`, by nearest pixel, with `fill` where nothing is shown.

        Args:
            array: The masks. They may have another resolution than their picture, if they have the same shape.
            fill: The value for the bars of `resize(fit="pad")`.
        """
        array = array if _is_tensor(array) else np.asarray(array)
        at = self._row_axis(tuple(array.shape))
        (rows, from_rows), (columns, from_columns) = map(AxisMap.nearest, (self._y, self._x), array.shape[at : at + 2])
        shape, before = (*array.shape[:at], *self.size, *array.shape[at + 2 :]), (slice(None),) * at
        result = array.new_full(shape, fill) if _is_tensor(array) else np.full(shape, fill, array.dtype)
        result[(*before, rows, columns)] = array[(*before, from_rows)][(*before, slice(None), from_columns)]
        return result

    def inverse(self) -> "ClipGeometry":
        """Return the way back, as from a model's output to the source picture."""
        return ClipGeometry(self._x.inverse(), self._y.inverse())

    def then(self, other: "ClipGeometry") -> "ClipGeometry":
        return ClipGeometry(self._x.then(other._x), self._y.then(other._y), other.pixel_aspect)

    def _row_axis(self, shape: tuple[int, ...]) -> int:
        height, width = self.source_size
        places = [at for at in (len(shape) - 2, len(shape) - 3) if at >= 0]
        for at in places:
            if shape[at : at + 2] == (height, width):
                return at
        for at in places:
            rows, columns = shape[at : at + 2]
            if min(rows, columns) > 0 and abs(rows * width - columns * height) <= max(height, width):
                return at
        raise UsageError(f"a mask of {list(shape)} doesn't cover a picture that is {height} high and {width} wide")

    def __repr__(self) -> str:
        sizes = " to ".join(f"{width}×{height}" for height, width in (self.source_size, self.size))
        return f"<geometry from {sizes}{', mirrored' * self.mirrored}>"


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "new_zeros")


def _coordinates(values: Any, columns: int, kind: str) -> Any:
    """Return a copy in floats."""
    if _is_tensor(values):
        copy = values.clone() if values.is_floating_point() else values.float()
    else:
        copy = np.array(values)
        copy = copy if copy.dtype.kind == "f" else copy.astype(np.float64)
    if tuple(copy.shape) == (0,):
        return copy.reshape(0, columns)
    if not copy.ndim or copy.shape[-1] != columns:
        raise UsageError(f"{kind} are [..., {columns}], not {list(copy.shape)}")
    return copy
