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
from streamflow.sources.sampled import SampledVideos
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
    """A source of clips that don't depend on each other, for `decode`.

    The seed and the epoch alone decide what comes, and in which order. Listing the dataset opens no video. The
    pipeline's `classes` has the class names by number, and its `videos` has the rows, which `clip.video_id` indexes.

    A row has a path, and may have a label and a segment: `start` and `end` in seconds (`12.5`, `12,5`, `00:00:12.5`),
    or `start_frame` and `end_frame`. Ends are exclusive, and a bound may be empty. Every column but the path and the
    bounds reaches you in `clip.meta`. A CSV's cells stay text, but for `times`, `indices` and `cameras`, which are
    JSON. Case and punctuation in a column's name don't matter, and of several names the first here counts:

    - The path: `path`, `video_path`, `file_path`, `filename`, `file`, `url`, `video`, `clip`. Backslashes work as
      slashes do. A name with no extension, or else `youtube_id`, `video_id` or `id`, is looked for anywhere below the
      root, also as ActivityNet's `v_<id>`. Kinetics' `<id>_000417_000427.mp4` is already cut, and is read whole.
    - The label: `label`, `class`, `class_name`, `category`, `target`, `action` (unless it holds arrays), `class_id`.
      Plain integers and decimals stay numbers, as does any value from Python or JSON but a string. Anything else, such
      as `007`, makes names of its whole column. -1 means no label, and a blank among labels is an error.
    - The bounds: also `start_time`, `time_start`, `start_s`, `stop`, `frame_start` and the like. With no header, a
      row is `path label [start end]` in seconds, and a negative bound counts from the video's end, as in DALI.

    A segment has the frames that start within it, and one that stays on screen well into it. A row's `times` and
    `indices` count from its start, while `clip.times` and `clip.indices` are always the file's own.

    In place of a path, a row may have `cameras`: for each name a path, or a dict with `path` and any of `start` (the
    second of that file at which the row's time 0 lies), `color` and `stream`. The sampling picks frames of the first,
    and each other gives its frames nearest to the same moments, as `extras[name]`, with the same crop and flip.

    A manifest may have any line ending, commas, semicolons, tabs or `|`, quotes, blank rows, `#` comments, a title
    and a repeated header. With pyarrow, a local UTF-8 table of 8 MiB or more whose rows are alike starts sooner and
    stays on disk, at 12 bytes of memory a row. Don't rewrite it during a run: a state belongs to its exact content.

    Args:
        videos: A file, URL, folder, glob, manifest (`.csv`, `.tsv`, `.txt`, `.list`, `.lst`, `.json`, `.jsonl`,
            `.ndjson`), Parquet file or folder, tar shard, DataFrame, Arrow table or Hugging Face dataset. Or a list of
            those, of `(path, label)` or `(path, label, start, end)`, or of dicts. Folders and globs are sorted, follow
            links and leave out hidden files; their label is the first folder below the start. A folder's `metadata.csv`
            adds columns and chooses the videos, which stay sorted. A table may hold the videos as bytes, in `video`,
            `bytes`, `video_bytes` or `mp4`. In a shard, `.cls` is the label, the keys of `.json` go into `meta`, and so
            does each other side file, under its ending. A local folder of numbered images is a video of 30 frames a
            second. With no `videos` this is a stage, which takes one clip of each video that it is given, or of each
            dict with `path`, `video`, `bytes` or `cameras`. In `serve()` it can take several, and each answer is then a
            list.
        frames: The frames in a clip. "uniform" also takes `(least, most)`: a video then gives all its frames, or
            `fps` a second, within those bounds.
        stride: Take every so many frames of the file.
        lengths: In place of `frames`: each video gives clips of the longest of these that fits, or else of the
            shortest, and each batch has one length. With the default sampling that is one clip, from the video's
            start. Every file is indexed before the first clip. Padding fills the last batch of each length, and no
            `filter`, `flat_map`, `window` or `ordered=False` may come before the batch.
        fps: In place of `stride`: take the frame that is on screen at each tick of this rate, so that a clip spans
            the same seconds in every file. A slower video repeats frames.
        sampling: Where the clips lie. "sequential" gives every clip in order, and must index each file to plan.
            "random" starts anywhere that the clip fits. "keyframe" starts on a random keyframe, which is faster but
            has fewer different clips. "spaced" goes evenly from the start to the end, and one clip is the middle one.
            "uniform" takes a frame from each of `frames` equal parts of the video, and "segments" a random one from
            each, as TSN does. "given" reads each row's `times` or `indices`. A function `sampling(times, meta, rng)`
            returns frame numbers, in any order; it runs in the decoding worker. With `fps`, a video whose rate varies
            is sampled by time, so "uniform" may repeat a frame.
        tolerance_s: For "given": how far the nearest frame may be from a time, to catch data that is out of step. A
            time outside the video is always an error.
        step: For "sequential": the frames, or ticks of `fps`, from one clip's start to the next. By default they
            don't overlap.
        tail: For "sequential": "pad" fills a video's last clip as `when_short` says, and "drop" leaves it out.
        clips_per_video: The clips from each video, for every sampling but "sequential".
        when_short: What fills a clip that its video is too short for, with `valid` false: "repeat" the last frame,
            "loop", or "pad" with black frames whose index and time are -1. "error" refuses such a video.
        shuffle: Mix the videos anew in each epoch, and then the clips within each group of `group_size` videos.
        group_size: A larger group mixes better. A smaller one is faster, since one pass over a file gives more clips.
        seed: Of the shuffle, the sampling and every random stage. All ranks need the same.
        shard: This process's part of the epoch. "auto" asks `torch.distributed` when an epoch starts, or reads `RANK`
            and `WORLD_SIZE` if there is no process group. `(rank, ranks)` sets it, and False reads everything. All
            ranks plan by the lengths that the first has found; with no process group each must see the same files.
        shard_by: "video" keeps the clips of each video together and on one rank, and `clip.last` marks its last. An
            empty dataset is then no error. See `whole_videos` for work that has one result for each video.
        classes: The class names in the order of their numbers: a list, a dict from name to number, or a file with one
            on each line. Its lines may be numbered, as in `1 Jump`, and a manifest's integers then stand for those.
            A manifest with no labels takes its videos' folders, if all are classes. By default the names are sorted,
            by value if all are digits.
        columns: A dict such as `{"path": "take", "label": "verb"}` says which column holds a field, or with None that
            none does. Once you name one bound, no other is looked for. `{"times": None}` says that such a column
            names no frames. A list such as `["path", "frames", "label"]` names each column of a text file, and a
            last name such as `"*label"` takes the rest of the row.
        root: The folder that a manifest's paths are relative to. By default it is the manifest's own, or for ids its
            parent if it is called `annotations`. For a table in memory it is the working folder.
        encoding: Of manifests and the file of classes, unless they start with a byte order mark.
        where: The rows to keep. In a dict, each column has a value, a list of values or a test of the cell, and `1`
            also matches the text `1`. A value that no row has is an error. A function gets `meta`, with `path` and
            the `label` as written, and is slow for millions of rows. Class numbers come from all rows.
        weights: Draw as many videos as there are rows, each as often as its share says, rounded up or down by chance.
            "balanced" gives each class the same share. Or give a column's name, a number for each chosen row, or a
            number for each item of the list `videos`. With "sequential" clips, `len` then differs between epochs.
        name: The name in stats and errors.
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
    dataset = SampledVideos.of(videos, catalog, sampler)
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
