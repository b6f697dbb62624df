"""Resizing, cropping and flipping as decisions: from the size of a picture and a draw, to plain steps."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from random import Random
from typing import ClassVar, Literal, NamedTuple

from streamflow.errors import UsageError
from streamflow.video.pixels.planes import Region

Size = tuple[int, int]
KnownSize = tuple[int | None, int | None]
CropMode = Literal["center", "random", "random_resized", "three"]
Fit = Literal["stretch", "pad", "crop"]

_RESIZED_CROP_TRIES = 10


class Cut(NamedTuple):
    region: Region


class Scale(NamedTuple):
    size: Size
    interpolation: str


class Mirror(NamedTuple):
    pass


class Pad(NamedTuple):
    size: Size
    top: int
    left: int


Step = Cut | Scale | Mirror | Pad


class Canvas(NamedTuple):
    """What a transform is applied to."""

    height: int
    width: int
    pixel_aspect: float = 1.0
    view: int = 0


@dataclass(frozen=True)
class Transform(ABC):
    kind: ClassVar[str]

    # The user named its interpolation. The frame cache is keyed by the repr, which must stay as it is.
    blends_depth: bool = field(default=False, kw_only=True, repr=False)

    @property
    def random(self) -> bool:
        return False

    @property
    def scales(self) -> bool:
        return False

    @abstractmethod
    def output_size(self, size: KnownSize) -> KnownSize: ...

    @abstractmethod
    def steps(self, canvas: Canvas, seed: str) -> list[Step]: ...


@dataclass(frozen=True)
class Resize(Transform):
    kind = "resize"

    size: Size | None
    short_side: int | None
    interpolation: str
    fit: Fit
    keep_original: bool

    @property
    def scales(self) -> bool:
        return True

    def output_size(self, size: KnownSize) -> KnownSize:
        return self.size or (None, None)

    def steps(self, canvas: Canvas, seed: str) -> list[Step]:
        size = self.size_for(canvas)
        if self.fit == "stretch":
            return [Scale(size, self.interpolation)]
        height, width = canvas.height, canvas.width * canvas.pixel_aspect
        factor = (min if self.fit == "pad" else max)(size[0] / height, size[1] / width)
        scale = Scale(_scaled(height, width, factor), self.interpolation)
        top, left = abs(size[0] - scale.size[0]) // 2, abs(size[1] - scale.size[1]) // 2
        return [scale, Pad(size, top, left) if self.fit == "pad" else Cut((top, left, *size))]

    def size_for(self, canvas: Canvas) -> Size:
        height, width = canvas.height, canvas.width * canvas.pixel_aspect
        return self.size or _scaled(height, width, (self.short_side or 0) / min(height, width))


def _scaled(height: float, width: float, factor: float) -> Size:
    return max(1, round(height * factor)), max(1, round(width * factor))


# These two are classes of their own, since the frame cache is keyed by the repr of a `Resize`.
@dataclass(frozen=True)
class ResizeToBudget(Resize):
    max_pixels: int | None
    multiple_of: int

    def size_for(self, canvas: Canvas) -> Size:
        unit, budget = self.multiple_of, (self.max_pixels or 2**62) // self.multiple_of**2
        shown = super().size_for(canvas) if self.short_side else (canvas.height, canvas.width * canvas.pixel_aspect)
        rows, columns = _scaled(shown[0], shown[1], 1 / unit)
        if rows * columns > budget:
            excess = math.sqrt(shown[0] * shown[1] / (self.max_pixels or 1))
            rows, columns = (min(budget, max(1, math.floor(side / excess / unit))) for side in shown)
        return rows * unit, columns * unit


@dataclass(frozen=True)
class ResizeToBucket(Resize):
    buckets: tuple[Size, ...]

    def bucket(self, canvas: Canvas) -> int:
        """Return the first of the buckets whose aspect is nearest."""
        aspect = canvas.width * canvas.pixel_aspect / canvas.height
        distances = [abs(math.log(width / height / aspect)) for height, width in self.buckets]
        return distances.index(min(distances))

    def size_for(self, canvas: Canvas) -> Size:
        return self.buckets[self.bucket(canvas)]


@dataclass(frozen=True)
class Crop(Transform):
    kind = "crop"

    size: Size
    mode: CropMode
    area: tuple[float, float]
    aspect: tuple[float, float]
    interpolation: str

    @property
    def random(self) -> bool:
        return self.mode in ("random", "random_resized")

    @property
    def scales(self) -> bool:
        return self.mode == "random_resized"

    def output_size(self, size: KnownSize) -> KnownSize:
        return self.size

    def steps(self, canvas: Canvas, seed: str) -> list[Step]:
        chance = Random(seed) if self.random else None
        height, width = self._draw_size(canvas, chance) if chance and self.scales else self.size
        spare_rows, spare_columns = canvas.height - height, canvas.width - width
        if min(spare_rows, spare_columns) < 0:
            raise UsageError(
                f"a crop of {width}×{height} doesn't fit in frames of {canvas.width}×{canvas.height}: resize them first"
            )
        top, left = spare_rows // 2, spare_columns // 2
        if chance:
            top, left = int(chance.random() * (spare_rows + 1)), int(chance.random() * (spare_columns + 1))
        elif self.mode == "three" and spare_rows > spare_columns:
            top = spare_rows * canvas.view // 2
        elif self.mode == "three":
            left = spare_columns * canvas.view // 2
        cut = Cut((top, left, height, width))
        return [cut, Scale(self.size, self.interpolation)] if self.scales else [cut]

    def _draw_size(self, canvas: Canvas, chance: Random) -> Size:
        shown_width = canvas.width * canvas.pixel_aspect
        for _ in range(_RESIZED_CROP_TRIES):
            area = canvas.height * shown_width * chance.uniform(*self.area)
            aspect = math.exp(chance.uniform(*map(math.log, self.aspect)))
            height, width = math.sqrt(area / aspect), math.sqrt(area * aspect)
            if height <= canvas.height and width <= shown_width:
                break
        else:  # the largest part whose shape is allowed
            aspect = min(max(shown_width / canvas.height, self.aspect[0]), self.aspect[1])
            height, width = min(canvas.height, shown_width / aspect), min(shown_width, canvas.height * aspect)
        return max(1, round(height)), max(1, round(width / canvas.pixel_aspect))


@dataclass(frozen=True)
class Flip(Transform):
    kind = "flip"

    probability: float

    @property
    def random(self) -> bool:
        return 0 < self.probability < 1

    def output_size(self, size: KnownSize) -> KnownSize:
        return size

    def steps(self, canvas: Canvas, seed: str) -> list[Step]:
        return [Mirror()] if Random(seed).random() < self.probability else []


def after(canvas: Canvas, step: Step) -> Canvas:
    """Return what `step` leaves for the next."""
    if isinstance(step, Mirror):
        return canvas
    height, width = step.region[2:] if isinstance(step, Cut) else step.size
    return Canvas(height, width, 1.0 if isinstance(step, Scale) else canvas.pixel_aspect, canvas.view)
