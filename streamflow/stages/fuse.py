"""Every decision that concerns more than one stage. Each rule returns the line with some stages told more."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from streamflow.engine.context import Settings
from streamflow.engine.plan import Node, Stage, describe, fuse_rule
from streamflow.engine.runtime.worker_step import shares_memory
from streamflow.sources.buckets import BucketedClips
from streamflow.sources.each import ClipsOfEach
from streamflow.sources.epoch import Clips
from streamflow.sources.iterable import Source
from streamflow.sources.live.source import Live
from streamflow.sources.sampled import DatasetSource
from streamflow.stages.batch.collate import laid_out
from streamflow.stages.batch.rows import BatchShape
from streamflow.stages.batch.stage import Batching
from streamflow.stages.cache import Cache
from streamflow.stages.checks import need_decoded
from streamflow.stages.decode.stage import Decode
from streamflow.stages.device import ToDevice
from streamflow.stages.padding import Padding
from streamflow.stages.pixels.stage import PixelTransform
from streamflow.stages.pixels.views import Views
from streamflow.stages.whole_videos import WholeVideos
from streamflow.stages.window import Window
from streamflow.system import usable_cores
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.limits import MAX_CLIP_BYTES
from streamflow.video.pixels.geometry import ResizeToBucket
from streamflow.video.pixels.plan import SCALE, PixelStage
from streamflow.video.request import ClipRequest, DecodedClip


@fuse_rule
def fuse(line: list[Node], settings: Settings) -> list[Node]:
    line = _read_videos_that_are_left(line)
    line = _plan_as_decoded(line)
    line = _index_uploads_as_decoded(line)
    line = _repeat_clips_for_views(line)
    line = _make_windows_in_cameras(line)
    line = _replay_without_time_outs(line)
    line = _tell_source_of_batch(line)
    line = _give_cameras_places(line)
    line = _group_by_bucket(line)
    line = _join_pixel_stages(line, settings.fuses)
    line = _convert_in_cameras(line) if settings.fuses else line
    line = _pin_batches(line)
    line = _reserve_rows(line) if settings.fuses else line
    return line + describe([Padding()] if line[-1].output.holes else [], line[-1].output)


def _told(node: Node, **changes: Any) -> Node:
    return replace(node, stage=replace(node.stage, **changes))


def _absorb(node: Node, other: Node, **changes: Any) -> Node:
    """Return `node`, doing the work of the next stage too."""
    return replace(_told(node, **changes), output=other.output, fused=(*node.fused, other.stage.title))


def _describe_again(line: list[Node], stages: list[Stage]) -> list[Node]:
    return describe(stages, line[0].input)


def _read_videos_that_are_left(line: list[Node]) -> list[Node]:
    """Before `whole_videos`, the source leaves out the videos that are done, and those of other ranks."""
    stages = [node.stage for node in line]
    for at, stage in enumerate(stages):
        if isinstance(stage, WholeVideos):
            stages[0], stages[at] = stage.with_source(stages[0])
    return line if stages[0] is line[0].stage else _describe_again(line, stages)


def _plan_as_decoded(line: list[Node]) -> list[Node]:
    """The source measures the stream that will be decoded, and as far from this process, to outlive a deadly file."""
    source, *stages = (node.stage for node in line)
    decode = next((stage for stage in stages if isinstance(stage, Decode)), None)
    if decode is None or not isinstance(source, DatasetSource):
        return line
    dataset = source.dataset.but(stream=decode.frames.stream, isolated=decode.executor == "process")
    return line if dataset is source.dataset else _describe_again(line, [replace(source, dataset=dataset), *stages])


def _index_uploads_as_decoded(line: list[Node]) -> list[Node]:
    """A request's video is measured in the stream that will be decoded, and as far from this process."""
    decode = next((node.stage for node in line if isinstance(node.stage, Decode)), None)
    if decode is None:
        return line
    tell = functools.partial(_told, stream=decode.frames.stream, isolated=decode.executor == "process")
    return [tell(node) if isinstance(node.stage, ClipsOfEach) else node for node in line]


def _group_by_bucket(line: list[Node]) -> list[Node]:
    """The source puts videos of one bucket together, since positions are fixed before anything is decoded."""
    source, *stages = (node.stage for node in line)
    before = list(itertools.takewhile(lambda stage: not isinstance(stage, Batching), stages))
    sizing = [stage for stage in before if isinstance(stage, PixelTransform) and stage.kind != "flip"]
    found = next((stage for stage in sizing if isinstance(stage.transform, ResizeToBucket)), None)
    resize = found.transform if found and isinstance(found.transform, ResizeToBucket) else None
    if resize and (sizing[-1].transform.output_size((None, None))[0] or len(set(resize.buckets)) == 1):
        found = resize = None
    blamed = found or (source if isinstance(source, Clips) and len(source.lengths) > 1 else None)
    batching = next((stage for stage in stages if isinstance(stage, Batching)), None)
    if blamed is None or batching is None or batching.size == 1:
        return line
    if not isinstance(source, Clips) or batching.size is None or batching.timeout_s is not None:
        raise blamed.refuse("batches of one bucket need clips() of a dataset, and a batch() with no time-out")
    if moving := [stage for stage in before if stage.kind in ("filter", "flat_map", "window")]:
        raise blamed.refuse(f"{moving[0].title!r} would move clips into the batch of another bucket")
    if (found and found is not sizing[0]) or line[len(before)].output.unordered:
        raise blamed.refuse(
            "a bucket is chosen by the video's own shape, so no crop, resize or ordered=False may precede"
        )
    source = replace(source, dataset=source.dataset.but(resize=resize))
    return _describe_again(line, [BucketedClips(source, batching.size, batching.drop_last, name=source.name), *stages])


def _repeat_clips_for_views(line: list[Node]) -> list[Node]:
    """The source gives a clip once for each view of a crop, so that every view has a position of its own."""
    source, *stages = (node.stage for node in line)
    views = max((stage.views for stage in stages if isinstance(stage, PixelTransform)), default=1)
    if views == 1 or not isinstance(source, Clips):
        return line
    return _describe_again(line, [replace(source, views=views), *stages])


def _make_windows_in_cameras(line: list[Node]) -> list[Node]:
    """Windows are made before any frame is dropped, if the stages before them do the same to a window as to a frame."""
    source, *stages = (node.stage for node in line)
    found = next((node for node in line if isinstance(node.stage, Window)), None)
    if found is None or not isinstance(window := found.stage, Window):
        return line
    before = stages[: stages.index(window)]
    if isinstance(source, Live) and all(isinstance(stage, Decode | PixelTransform) for stage in before):
        stages.remove(window)
        cameras, windows, *rest = _describe_again(line, [source, window, *stages])
        return [_absorb(cameras, windows, window=window.frames, step=window.step), *rest]
    if found.input.on_demand:
        raise window.refuse(
            "live() drops frames before your own stages, which would leave gaps in a window. "
            'Put window() before those stages, or give live() when_full="block"'
        )
    need_decoded(window, found.input)
    return line


def _tell_source_of_batch(line: list[Node]) -> list[Node]:
    """A dataset is asked for, and cameras give, a whole batch at a time."""
    first = next((node for node in line if isinstance(node.stage, Batching)), None)
    if first is None or not isinstance(first.stage, Batching) or first.output.batch is None:
        return line
    source, size = line[0], first.output.batch.size
    if isinstance(source.stage, Source):
        source = _told(source, fetched_together=size)
    elif isinstance(source.stage, Live):
        source = _told(source, round_size=size, round_timeout_s=first.stage.timeout_s)
    return [source, *line[1:]]


def _replay_without_time_outs(line: list[Node]) -> list[Node]:
    """They would make batches differ from run to run."""
    if not isinstance(source := line[0].stage, Live) or source.own.realtime:
        return line
    return [_told(node, timeout_s=None) if isinstance(node.stage, Batching) else node for node in line]


def _give_cameras_places(line: list[Node]) -> list[Node]:
    """Cameras that drop have as much under way as keeps the workers of the widest stage busy."""
    if not isinstance(source := line[0].stage, Live):
        return line
    widest = 0
    for node in line:
        workers, kind = getattr(node.stage, "workers", 1), node.stage.kind
        if kind in ("map", "filter", "flat_map", "model") or (kind == "decode" and workers != "auto"):
            workers = usable_cores() if workers == "auto" else workers
            widest = max(widest, workers if node.input.batch else math.ceil(workers / source.round_size))
    return [_told(line[0], widest_stage=widest), *line[1:]]


def _join_pixel_stages(line: list[Node], fuses: bool) -> list[Node]:
    """Pixel stages and the cache go into the worker of the decode, or of the pixel stage, before them."""
    joined: list[Node] = []
    draws: Counter[str] = Counter()
    has_original = False
    for at, node in enumerate(line):
        stage = node.stage
        if node.input.views and isinstance(stage, PixelTransform | Cache | Views):
            raise stage.refuse("it goes before views(), or into each view")
        if isinstance(stage, Views) and _draws_views(line, at):
            pieces = tuple((name, own.stages) for name, own in stage.settings.items())
            frames = replace(joined[-1].stage.frames, views=pieces)  # type: ignore[attr-defined]
            joined[-1] = _absorb(joined[-1], node, frames=frames)
        elif isinstance(stage, Cache):
            joined[-1] = _absorb(joined[-1], node, frames=_with_cache(joined[-1], stage))
        elif isinstance(stage, PixelTransform):
            ahead = list(itertools.takewhile(lambda each: isinstance(each.stage, PixelTransform | Cache), line[at:]))
            host = joined[-1].stage
            at_once = fuses or _draws_views(line, at + len(ahead))
            joins = isinstance(host, Decode | PixelTransform) and (at_once or _is_one_operation(host.frames, ahead))
            frames = host.frames if joins and isinstance(host, Decode | PixelTransform) else stage.frames
            draws[stage.kind] += stage.transform.random
            # The original, and the mapping to it, are of the frames that enter a run of pixel stages, fused or not.
            keeps = not has_original and any(getattr(each.stage, "keeps_original", False) for each in ahead)
            has_original |= keeps
            frames = replace(
                frames,
                stages=(*frames.stages, PixelStage(stage.title, stage.transform, draws[stage.kind])),
                keeps_original=frames.keeps_original or keeps,
                records_placement=SCALE in ahead[-1].output.extras,
            )
            if frames.keeps_original and frames.cache is not None:
                raise stage.refuse("the cache before it doesn't store the originals that keep_original=True asks for")
            joined.append(_absorb(joined.pop(), node, frames=frames) if joins else _told(node, frames=frames))
        else:
            joined.append(node)
    return joined


def _draws_views(line: list[Node], at: int) -> bool:
    """Return whether views stand there that the decoder draws from its planes. It does so with fusion off too."""
    if at >= len(line) or not isinstance(line[at].stage, Views):
        return False
    host = next(node for node in reversed(line[:at]) if not isinstance(node.stage, PixelTransform))
    return isinstance(host.stage, Decode) and line[0].output.item is ClipRequest and SCALE not in line[at].input.extras


def _is_one_operation(so_far: FrameSettings, ahead: list[Node]) -> bool:
    """With fusion off, what leads up to the first scaling or to a cache is still done at once, for the same pixels."""
    stages = [node.stage for node in ahead]
    will_scale = any(isinstance(stage, PixelTransform) and stage.transform.scales for stage in stages)
    has_scaled = any(earlier.transform.scales for earlier in so_far.stages)
    return any(isinstance(stage, Cache) for stage in stages) or (will_scale and not has_scaled)


def _with_cache(host: Node, cache: Cache) -> FrameSettings:
    if not isinstance(host.stage, Decode):
        raise cache.refuse("only decode() and fixed pixel stages may come before it. Put your own stages after it")
    if host.input.item is DecodedClip:
        raise cache.refuse("a live source never shows a frame twice, so there is nothing to cache")
    frames = host.stage.frames
    if frames.cache is not None:
        raise cache.refuse("there is a cache before it already")
    for stage in frames.stages:
        if stage.transform.random or PixelTransform(stage.transform).views > 1:
            raise cache.refuse(f"{stage.name!r} differs from clip to clip, so it must come after the cache")
    if frames.keeps_original:
        raise cache.refuse("it doesn't store the originals that keep_original=True asks for")
    return replace(frames, cache=cache.store, cache_name=cache.title, cached_stages=len(frames.stages))


def _convert_in_cameras(line: list[Node]) -> list[Node]:
    """A camera's thread converts each frame while it is in the CPU's cache, for less than waking a worker costs."""
    cameras, *later = line
    if not isinstance(source := cameras.stage, Live) or not later or not isinstance(decode := later[0].stage, Decode):
        return line
    # A window would be converted once for each of its frames, and random stages draw by an item's position.
    plain = source.window == 1 and not any(stage.transform.random for stage in decode.frames.stages)
    if not plain or cameras.fused or not source.own.drops or (decode.workers, decode.executor) != ("auto", "thread"):
        return line
    if source.cameras.has_branches:  # a slow branch would spend the time of all on frames that it drops
        return line
    joined = _absorb(cameras, later[0], frames=decode.frames)
    return [replace(joined, fused=joined.fused + later[0].fused), *later[1:]]


def _pin_batches(line: list[Node]) -> list[Node]:
    """Batches lie in the memory from which their device copies fastest."""
    movers = [node.stage for node in line if isinstance(node.stage, ToDevice) and node.stage.pins_memory]
    if not movers:
        return line
    tell = functools.partial(_told, buffers=movers[-1].host_buffers)
    return [tell(node) if isinstance(node.stage, Batching | Decode) else node for node in line]


def _reserve_rows(line: list[Node]) -> list[Node]:
    """Where nothing but decoding stands before a batch, the workers write straight into it."""
    line = list(line)
    for at, (before, node) in enumerate(itertools.pairwise(line)):
        decode, batching, shape, batch = before.stage, node.stage, node.input.shape, node.output.batch
        if not isinstance(decode, Decode) or not isinstance(batching, Batching) or batch is None:
            continue
        if not shares_memory(decode.executor) or batching.collate or batch.timed or node.input.on_demand:
            continue
        if shape is None or None in shape:
            continue
        rows = BatchShape(laid_out(batch.size, shape, batching.layout), batching.layout)
        if math.prod(rows.shape) <= batch.size * MAX_CLIP_BYTES:  # decoding refuses larger clips, and names the file
            line[at : at + 2] = _told(before, rows=rows), _told(node, in_place=True)
    return line
