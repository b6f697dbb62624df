"""`clips`: independent clips, in an order that is fixed before any is decoded."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError, check_choice, check_count, check_positive
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.dataset.choice import Weights, Where
from streamflow.sources.dataset.labels import Classes
from streamflow.sources.each import ClipOfEach, ClipsOfEach
from streamflow.sources.epoch import Clips
from streamflow.sources.sampled import SampledVideos, listing_of
from streamflow.sources.sharding import ShardOption, check_shard
from streamflow.video.sampling import Chooser, Mode, Sampler, WhenShort


def clips(
    videos: Any = None,
    frames: int | tuple[int, int] = 16,
    stride: int = 1,
    *,
    lengths: Sequence[int] | None = None,
    fps: float | None = None,
    sampling: Mode | Chooser = "sequential",
    tolerance_s: float | None = None,
    step: int | None = None,
    tail: Literal["pad", "drop"] = "pad",
    clips_per_video: int = 1,
    when_short: WhenShort = "repeat",
    shuffle: bool = False,
    group_size: int = 8,
    seed: int = 0,
    shard: ShardOption = "auto",
    shard_by: Literal["clip", "video"] = "clip",
    classes: Classes | None = None,
    columns: Mapping[str, str | None] | Sequence[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    encoding: str = "utf-8",
    where: Where | None = None,
    weights: Weights | None = None,
    name: str | None = None,
) -> Pipeline:
    """A source of clips of `frames` frames, every `stride`th or `fps` a second, from a file, folder, glob or manifest.

    `step` and `tail` are for "sequential" sampling, and `clips_per_video` is for the others. "uniform" also takes
    `frames=(least, most)`. "given" reads each row's `times`, to within `tolerance_s`, or its `indices`. A function
    `sampling(times, meta, rng)` returns frame numbers. `shuffle` mixes the files, and then the clips within each
    `group_size` files. With no `videos` this is a stage, which takes one clip of each video or dict that it is given.
    In `serve()` it can take several, such as all "sequential" ones, and each answer is then a list.

    `columns` and `root` say how to read a manifest or table, `where` chooses its rows, and `weights` draws them
    unevenly. `shard_by="video"` keeps each video on one rank.
    """
    check_choice("shard_by", shard_by, ("clip", "video"))
    check_choice("tail", tail, ("pad", "drop"))
    count = check_count("clips_per_video", clips_per_video)
    choices = _checked_lengths(lengths, frames, sampling, plain=step is None and tail == "pad")
    frames = choices[-1] if choices else frames
    sampler = _sampler_for(sampling, frames, stride, fps, tolerance_s, clips_per_video=count, when_short=when_short)
    if sampling == "sequential" and count != 1:
        raise UsageError('sampling="sequential" reads every clip: for clips_per_video use "spaced" or "random"')
    if sampling != "sequential" and (step is not None or tail != "pad"):
        raise UsageError('step and tail are for sampling="sequential"')
    seed = check_count("seed", seed, least=0)
    step = sampler.frames * sampler.stride if step is None else check_count("step", step)
    if videos is None:
        if any(option is not None for option in (columns, root, where, weights, lengths)):
            raise UsageError("columns, root, where, weights and lengths are for a dataset, and clips() has no videos")
        if sampling == "sequential" or count != 1:
            return Pipeline(ClipsOfEach(sampler, seed, step, tail == "pad", name=name))
        return Pipeline(ClipOfEach(sampler, seed, name=name))
    options = step, tail == "pad", bool(shuffle), check_count("group_size", group_size), seed, check_shard(shard)
    by_video = shard_by == "video"
    if by_video and weights is not None:
        raise UsageError('shard_by="video" gives each video once, and weights= would repeat some and leave out others')
    catalog = find_videos(
        videos,
        classes=classes,
        columns=columns,
        root=root,
        encoding=encoding,
        where=where,
        weights=weights,
        may_be_empty=by_video,
    )
    if sampler.mode not in ("given", "function"):
        catalog.refuse_unused_frame_columns('To read those frames, pass sampling="given". ')
    dataset = SampledVideos(catalog, sampler, listing=listing_of(videos))
    return Pipeline(Clips(dataset, *options, by_video, choices, name=name))


def _checked_lengths(lengths: Any, frames: Any, sampling: Any, *, plain: bool) -> tuple[int, ...]:
    if lengths is None:
        return ()
    if isinstance(lengths, str) or not isinstance(lengths, Iterable) or not (lengths := list(lengths)):
        raise UsageError("lengths= is a list of numbers of frames, such as [17, 33, 65]")
    if frames != 16 or callable(sampling) or sampling == "given":
        raise UsageError(
            'lengths= says how many frames a clip has, so it can\'t go with frames=, "given" or a function'
        )
    if not plain:
        raise UsageError("with lengths= a video is not read to its end, so clips() takes no step or tail")
    return tuple(sorted({check_count("each of lengths", length) for length in lengths}))


def _sampler_for(
    sampling: Mode | Chooser, frames: Any, stride: int, fps: float | None, tolerance_s: float | None, **options: Any
) -> Sampler:
    check_choice("when_short", options["when_short"], get_args(WhenShort))
    if tolerance_s is not None and sampling != "given":
        raise UsageError('tolerance_s is for sampling="given"')
    if callable(sampling) or sampling == "given":
        if frames != 16 or stride != 1 or fps is not None:
            raise UsageError("each row, or your function, names the frames, so clips() takes no frames, stride or fps")
        if callable(sampling):
            return Sampler(1, "function", choose=sampling, **options)
        return Sampler(1, sampling, tolerance_s=tolerance_s and check_positive("tolerance_s", tolerance_s), **options)
    check_choice("sampling", sampling, get_args(Mode))
    if isinstance(frames, tuple | list):
        if sampling != "uniform" or len(frames) != 2 or stride != 1:
            raise UsageError('frames=(least, most) is for sampling="uniform", with no stride')
        least = check_count("the least of frames", frames[0])
        most = check_count("the most of frames", frames[1], least=least)
        return make_sampler(most, 1, fps, mode=sampling, least_frames=least, **options)
    if sampling in ("uniform", "segments") and (stride != 1 or fps is not None):
        raise UsageError(
            f'sampling="{sampling}" spreads the frames over the whole video, so it takes no stride or fps'
            + (". For a rate, give frames=(least, most)" if sampling == "uniform" else "")
        )
    return make_sampler(frames, stride, fps, mode=sampling, **options)


def make_sampler(frames: int, stride: int, fps: float | None, **options: Any) -> Sampler:
    fps = None if fps is None else check_positive("fps", fps)
    if fps is not None and stride != 1:
        raise UsageError("give stride or fps, not both")
    return Sampler(check_count("frames", frames), stride=check_count("stride", stride), fps=fps, **options)
