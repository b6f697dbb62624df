"""From requests for clips of one file to their frames, in a single pass over it."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import av
import numpy as np

from streamflow.items import ORIGINAL, Clip
from streamflow.video.cache.frames import CacheEntry, FrameCache
from streamflow.video.decode.reader import Reader
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import local_path
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.convert import thread_converter
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.plan import PixelStage, Recipe, Seconds
from streamflow.video.pixels.planes import Pixels, copy_pixels
from streamflow.video.request import ClipRequest, DecodedClip

_CACHED_WHOLE_UP_TO = 600  # frames


@dataclass
class Look:
    """What a clip should look like: the colour, and the pixel stages before and after the cache."""

    color: str = "rgb"
    backend: str = "pyav"
    stages: list[PixelStage] = field(default_factory=list)
    cache: FrameCache | None = None
    cache_name: str = ""
    cached_stages: int = 0
    records_placement: bool = False
    keeps_original: bool = False

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3


class Draft:
    """One clip while its frames are being filled in."""

    def __init__(self, clip: Clip, canvas: Canvas, look: Look, seed: str, out: Pixels | None) -> None:
        self.clip = clip
        self.to_cache = Recipe(look.stages[: look.cached_stages], canvas, seed) if look.cache else None
        self.recipe = Recipe(look.stages[look.cached_stages :], self.to_cache.result if self.to_cache else canvas, seed)
        shape = (len(clip.valid), *self.recipe.result[:2], look.channels)
        check_clip_size(clip.path, shape)
        clip.frames = np.empty(shape, np.uint8) if out is None else out
        self.nbytes = math.prod(shape) if out is None else 0
        if look.records_placement:
            clip.extras.update(self.recipe.placement(self.to_cache.placement({}) if self.to_cache else {}))
        self.original = None
        if look.keeps_original:
            check_clip_size(clip.path, shape := (len(clip.valid), *canvas[:2], look.channels))
            self.original = clip.extras[ORIGINAL] = np.zeros(shape, np.uint8)
            self.nbytes += math.prod(shape)

    def draw(self, picture: Picture, rows: Sequence[int], color: str, seconds: Seconds) -> None:
        converter = thread_converter(color)
        self.place(self.recipe.convert(picture, converter, seconds), rows)
        if self.original is not None:
            self.original[list(rows)] = converter.convert(picture)

    def place(self, pixels: Pixels, rows: Sequence[int]) -> None:
        for row in rows:
            copy_pixels(pixels, self.clip.frames[row])


def convert_clip(decoded: DecodedClip, look: Look, seed: str, seconds: Seconds, out: Pixels | None) -> Clip:
    first = decoded.pictures[0]
    draft = Draft(decoded.clip(), Canvas(first.height, first.width, first.pixel_aspect), look, seed, out)
    for row, picture in enumerate(decoded.pictures):
        draft.draw(picture, [row], look.color, seconds)
    return draft.clip


class Pass:
    """Collects the clips that are wanted of one file, and then reads each frame of them once."""

    def __init__(self, reader: Reader, look: Look, seconds: Seconds) -> None:
        self.nbytes = 0
        self.cache_hits = 0
        self._reader = reader
        self._look = look
        self._seconds = seconds
        self._wanted: defaultdict[int, dict[Draft, list[int]]] = defaultdict(dict)
        self._entry: CacheEntry | None = None
        self._to_cache: Recipe | None = None
        self._worth_caching: list[tuple[range, list[int]]] = []  # spans that later epochs draw other clips from

    def add(self, request: ClipRequest, seed: str, out: Pixels | None) -> Clip:
        """Return the request's clip, whose frames are there once `read` has returned."""
        index = self._reader.index
        numbers, real = request.resolve(index, seed)
        canvas = Canvas(index.height, index.width, index.pixel_aspect, request.view or 0)
        draft = Draft(request.clip(index, numbers, real), canvas, self._look, seed, out)
        self.nbytes += draft.nbytes
        for row, number in enumerate(numbers.tolist()):
            if number < 0:
                draft.clip.frames[row] = 0
            else:
                self._wanted[number].setdefault(draft, []).append(row)
        if draft.to_cache is not None:
            self._to_cache, self._entry = draft.to_cache, self._entry or self._open_entry(request, draft.to_cache)
            if request.sampler and request.sampler.mode in ("random", "keyframe"):
                span = request.segment.span(index, request.path)
                self._worth_caching.append((range(span.first, span.end), numbers[:real].tolist()))
        return draft.clip

    def read(self, *, final: bool, fill_cache: bool, check_stop: Callable[[], None]) -> None:
        """`final` says that no later pass goes on from here. `fill_cache` also stores frames nobody wants yet."""
        wanted, entry, look = self._wanted, self._entry, self._look
        numbers = sorted(wanted)
        if entry is not None:
            start, before = perf_counter(), sum(self._seconds.values())
            numbers = [number for number in numbers if not self._place_cached(entry, number)]
            later_stages = sum(self._seconds.values()) - before
            self._seconds[look.cache_name] += perf_counter() - start - later_stages
            if numbers and fill_cache and self._worth_caching and entry.has_room():
                around = (_around(self._reader.index, *each) for each in self._worth_caching)
                numbers = sorted({*numbers, *entry.missing(set().union(*around) - wanted.keys())})
        if not numbers:
            return
        converter, has_room = thread_converter(look.color), True
        for number, picture in zip(numbers, self._reader.pictures(numbers, final=final), strict=True):
            check_stop()
            if entry is None or self._to_cache is None:
                for draft, rows in wanted[number].items():
                    draft.draw(picture, rows, look.color, self._seconds)
            elif has_room or number in wanted:
                pixels = self._to_cache.convert(picture, converter, self._seconds)
                start = perf_counter()
                has_room = entry.put(number, pixels)
                self._seconds[look.cache_name] += perf_counter() - start
                self._place(pixels, number)

    def _place_cached(self, entry: CacheEntry, number: int) -> bool:
        if (pixels := entry.get(number)) is not None:
            self.cache_hits += sum(map(len, self._wanted[number].values()))
            self._place(pixels, number)
        return pixels is not None

    def _place(self, pixels: Pixels, number: int) -> None:
        for draft, rows in self._wanted.get(number, {}).items():
            draft.place(draft.recipe.apply(pixels, self._seconds), rows)

    def _open_entry(self, request: ClipRequest, recipe: Recipe) -> CacheEntry:
        look, reader = self._look, self._reader
        assert look.cache is not None
        transforms = [stage.transform for stage in look.stages[: look.cached_stages]]
        settings = f"{look.color} {look.backend} av {av.__version__} {transforms}"
        path = local_path(request.video)
        shape = (*recipe.result[:2], look.channels)
        return look.cache.entry(
            reader.identity, len(reader.index), shape, settings=settings, path=os.path.abspath(path) if path else ""
        )


def _around(index: VideoIndex, span: range, numbers: list[int]) -> range:
    """Return the frames to cache on a miss: a clip saves no decoding until all of its frames hit."""
    if len(span) <= _CACHED_WHOLE_UP_TO:
        return span
    key = index.keyframe_for(numbers[0])
    return range(max(span.start, key, numbers[0] - _CACHED_WHOLE_UP_TO), numbers[-1] + 1)
