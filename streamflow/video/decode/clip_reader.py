"""From requests for clips of one file to their frames, in a single pass over it."""

import math
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter

import av
import numpy as np

from streamflow.items import AUDIO, AUDIO_VALID, ORIGINAL, Clip
from streamflow.video.cache.filling import frames_to_fill
from streamflow.video.cache.frames import CacheEntry
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.io.inputs import local_path
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.draw import draw
from streamflow.video.pixels.geometry import Canvas, Size
from streamflow.video.pixels.hdr import HDR_TRANSFERS, ToneCurve, maps_tones
from streamflow.video.pixels.plan import PixelPlan, Seconds
from streamflow.video.pixels.planes import Pixels
from streamflow.video.pixels.viewport import Viewport
from streamflow.video.request import ClipRequest, DecodedClip

_FILLED_AT_ONCE = 2**22  # bytes


class PendingClip:
    """One clip while its frames are being filled in. `outputs` says where decoded frames go, unless it is cached."""

    def __init__(self, clip: Clip, canvas: Canvas, settings: FrameSettings, seed: str, out: Pixels | None) -> None:
        self.clip = clip
        self.nbytes = 0
        self._channels, self._dtype = settings.channels, settings.dtype
        self._results: list[tuple[PixelPlan, Pixels, Pixels]] = []  # the frames after each plan's first pass, and last
        self.outputs: list[Output] = []
        if views := settings.of_views:
            settings = next(iter(views.values()))
        self.to_cache, self.plan = settings.plans(canvas, seed)
        clip.frames = self._add_result(self.plan, settings.color, out)
        clip._geometry = self.to_cache.geometry.then(self.plan.geometry) if self.to_cache else self.plan.geometry
        if settings.records_placement:
            clip.extras.update(self.plan.placement(self.to_cache.placement({}) if self.to_cache else {}))
        if views:
            clip.pathways, clip._geometries = tuple(views), {}
            for name, own in views.items():
                plan = self.plan if own is settings else own.plans(canvas, seed)[1]
                clip.extras[name] = clip.frames if own is settings else self._add_result(plan, own.color, None)
                clip._geometries[name] = plan.geometry
        if settings.keeps_original:
            original = clip.extras[ORIGINAL] = self._allocate(canvas[:2], np.zeros)
            self.outputs.append(Output(clip.indices, Viewport.whole(*canvas[:2]), settings.color, original))

    def finish(self, seconds: Seconds) -> None:
        """Take the steps that remain once `outputs` are filled."""
        for plan, drawn, frames in self._results:
            if drawn is not frames:
                plan.finish(drawn, frames, seconds)
            if self.clip.indices.item(-1) < 0:  # blank rows come last
                frames[self.clip.indices < 0] = 0

    def _add_result(self, plan: PixelPlan, color: str, out: Pixels | None) -> Pixels:
        drawn = frames = self._allocate(plan.result[:2]) if out is None else out
        if self.to_cache is None:
            drawn = self._allocate(plan.first_pass.result) if plan.second_pass else frames
            self.outputs.append(Output(self.clip.indices, plan.first_pass, color, drawn))
        self._results.append((plan, drawn, frames))
        return frames

    def _allocate(self, size: Size, make: Callable[..., Pixels] = np.empty) -> Pixels:
        check_clip_size(self.clip.path, shape := (len(self.clip.valid), *size, self._channels))
        self.nbytes += math.prod(shape)
        return make(shape, self._dtype)


def convert_clip(
    decoded: DecodedClip, settings: FrameSettings, seed: str, seconds: Seconds, out: Pixels | None
) -> Clip:
    first = decoded.pictures[0]
    canvas = Canvas(first.height, first.width, first.pixel_aspect)
    pending = PendingClip(decoded.clip(seed), canvas, settings, seed, out)
    start = perf_counter()
    curve = (
        ToneCurve.of(first) if first.transfer in HDR_TRANSFERS and maps_tones(settings.hdr, settings.color) else None
    )
    for _, viewport, color, rows in pending.outputs:
        viewport.clear_bars(rows)
        for row, picture in enumerate(decoded.pictures):
            draw(picture, viewport, color, rows, row, curve)
    _count_conversion(pending.plan, perf_counter() - start, seconds)
    pending.finish(seconds)
    return pending.clip


def _count_conversion(plan: PixelPlan, spent: float, seconds: Seconds) -> None:
    if plan.scaling_stage is not None:
        seconds[plan.scaling_stage] += spent


class ClipReader:
    """Collects the clips that are wanted of one file, and then reads each frame of them once."""

    def __init__(self, reader: Reader, settings: FrameSettings, seconds: Seconds) -> None:
        self.nbytes = 0
        self.cache_hits = 0
        self._reader = reader
        self._settings = settings
        self._seconds = seconds
        self._clips: list[PendingClip] = []
        self._outputs: list[Output] = []
        self._entry: CacheEntry | None = None
        self._requests: list[ClipRequest] = []

    def add(self, request: ClipRequest, seed: str, out: Pixels | None) -> Clip:
        """Return the request's clip, whose frames are there once `read` has returned."""
        index = self._reader.index
        canvas = Canvas(index.height, index.width, index.pixel_aspect, request.view or 0)
        if request.sampler and (count := request.sampler.least_frames or request.sampler.frames) > len(index.times):
            # even its frame numbers may be too many
            size = next(iter(self._settings.of_views.values()), self._settings).plans(canvas, seed)[1].result[:2]
            check_clip_size(request.path, (count, *size, self._settings.channels))
        numbers, real = request.resolve(index, seed)
        pending = PendingClip(request.clip(index, numbers, real, seed), canvas, self._settings, seed, out)
        self._clips.append(pending)
        self._outputs += pending.outputs
        self.nbytes += pending.nbytes
        if (format := self._settings.audio) is not None:
            start_s, length_s, end_s = request.sound_span(index, numbers[:real], seed)
            samples, valid, _ = self._reader.sound(start_s, round(length_s * format.rate), format)
            past = round((end_s - start_s) * format.rate)
            samples[:, past:], valid[past:] = 0, False
            pending.clip.extras.update({AUDIO: samples, AUDIO_VALID: valid})
        if pending.to_cache is not None:
            self._entry = self._entry or self._open_entry(request, pending.to_cache)
            self._requests.append(request)
        return pending.clip

    def read(self, *, final: bool, fill_cache: bool, check_stop: Callable[[], None]) -> None:
        """`final` says that no later pass goes on from here. `fill_cache` also stores frames nobody wants yet."""
        if self._entry is None:
            spent = self._reader.read_into(self._outputs, final=final, check_stop=check_stop)
            _count_conversion(self._clips[0].plan, spent, self._seconds)
        else:
            self._read_through_cache(self._entry, final, fill_cache, check_stop)
        for pending in self._clips:
            pending.finish(self._seconds)

    def _read_through_cache(
        self, entry: CacheEntry, final: bool, fill_cache: bool, check_stop: Callable[[], None]
    ) -> None:
        settings, seconds, plan = self._settings, self._seconds, self._clips[0].to_cache
        assert plan is not None
        wanted: defaultdict[int, list[tuple[PendingClip, int]]] = defaultdict(list)
        for pending in self._clips:
            for row, number in enumerate(pending.clip.indices.tolist()):
                if number >= 0:
                    wanted[number].append((pending, row))

        def place(pixels: Pixels, number: int) -> None:
            for pending, row in wanted.get(number, ()):
                pending.plan.apply(pixels[None], pending.clip.frames[row : row + 1], seconds)

        start, before, numbers = perf_counter(), sum(seconds.values()), []
        entry.expect(wanted)
        for number in sorted(wanted):
            (pending, row), *others = wanted[number]
            out = None if others or pending.plan.steps else pending.clip.frames[row]
            if (pixels := entry.get(number, out)) is None:
                numbers.append(number)
                continue
            self.cache_hits += sum(each.clip.valid.item(at) for each, at in wanted[number])  # padding is no frame
            if pixels is not out:
                place(pixels, number)
        later_stages = sum(seconds.values()) - before
        seconds[settings.cache_name] += perf_counter() - start - later_stages
        if numbers and fill_cache:
            numbers = sorted(self._with_extra_frames(entry, set(numbers)))
        count = max(1, _FILLED_AT_ONCE // (math.prod(plan.first_pass.result) * settings.channels))
        while numbers:
            part, numbers = numbers[:count], numbers[count:]
            frames = self._decode(plan, part, final and not numbers, check_stop)
            start = perf_counter()
            # Frames near damage are never stored, so that reading them always brings the warning.
            stored = not self._reader.met_damage and all(map(entry.put, part, frames))
            seconds[settings.cache_name] += perf_counter() - start
            for number, pixels in zip(part, frames, strict=True):
                place(pixels, number)
            if not stored:
                numbers = [number for number in numbers if number in wanted]

    def _with_extra_frames(self, entry: CacheEntry, missed: set[int]) -> set[int]:
        index, numbers = self._reader.index, set(missed)
        for request, pending in zip(self._requests, self._clips, strict=True):
            clip = sorted({*pending.clip.indices.tolist()} - {-1})
            if request.sampler and not missed.isdisjoint(clip):
                span = request.segment.span(index, request.path)
                numbers.update(frames_to_fill(index, span, request.sampler.mode, clip, entry.missing))
        return numbers if len(numbers) == len(missed) or entry.has_room() else missed

    def _decode(self, plan: PixelPlan, numbers: list[int], final: bool, check_stop: Callable[[], None]) -> Pixels:
        check_stop()
        settings = self._settings
        rows = np.empty((len(numbers), *plan.first_pass.result, settings.channels), settings.dtype)
        output = Output(np.array(numbers, np.int64), plan.first_pass, settings.color, rows)
        _count_conversion(plan, self._reader.read_into([output], final=final, check_stop=check_stop), self._seconds)
        if not plan.second_pass:
            return rows
        plan.finish(rows, frames := np.empty((len(rows), *plan.result[:2], rows.shape[3]), rows.dtype), self._seconds)
        return frames

    def _open_entry(self, request: ClipRequest, plan: PixelPlan) -> CacheEntry:
        settings, reader = self._settings, self._reader
        assert settings.cache is not None
        transforms = [stage.transform for stage in settings.stages_in_effect[: settings.cached_stages]]
        key = f"{settings.color} {settings.backend} av {av.__version__} {transforms}"
        key += "" if settings.quality == "exact" else f" {settings.quality}"
        # Releases in which tone mapping was not the default named it for every file that it was asked for.
        mapped = maps_tones(settings.hdr, settings.color) and reader.index.transfer in HDR_TRANSFERS
        key += " tonemap" * (mapped or settings.hdr == "tonemap")
        path = local_path(request.video)
        shape = (*plan.result[:2], settings.channels)
        revision = reader.index.revision
        entry_of = partial(
            settings.cache.entry, frame_count=len(reader.index), frame_shape=shape, settings=key, dtype=settings.dtype
        )
        if reader.storage.former_identity and (former := entry_of(reader.storage.former_identity + revision)).exists():
            return former
        return entry_of(
            reader.storage.identity + revision, path=os.path.abspath(path) if path else "", stream=settings.stream
        )
