"""WebDataset's tar shards: members whose names are alike up to the first dot are one sample."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from streamflow.errors import UsageError, VideoError, redact, shown_url
from streamflow.sources.dataset.fields import SEGMENT_FIELDS, WHOLE_VIDEO, read_segment
from streamflow.sources.dataset.files import extension, is_video_name
from streamflow.sources.dataset.formats.records import _check_depth
from streamflow.sources.dataset.labels import type_labels
from streamflow.sources.dataset.listing import Lazy, Listing, Options
from streamflow.video.io.archive import Contents, contents_of, member_name
from streamflow.video.io.inputs import open_storage

_SHARDS_AT_ONCE = 8

_SOUND = ("ogg",)  # an ending of videos too

Side = tuple[str, str | None]  # a side file's name, and its text if it has one
Sample = tuple[str, dict[str, Side]]  # its shard, and its side files by their endings, in lower case


def read_shards(names: Sequence[str], options: Options) -> Listing:
    listing = Listing(names[0], needs_labels=True)
    samples: list[Sample] = []
    chosen = dict(options.columns.chosen)
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE, "streamflow-shards")
    try:
        for shard, contents in zip(names, pool.map(_contents, names), strict=True):
            for member, sample in _samples(shard, contents, chosen.get("path")):
                path, cells = member_name(shard, member), _texts(sample)
                label = _cell(cells, chosen.get("label", "cls" if "cls" in cells else "label"))
                try:
                    # Bounds in a side file mostly say where the clip was cut from, so they count only if named.
                    bounds = [_cell(cells, chosen.get(name)) for name in SEGMENT_FIELDS] if chosen else ()
                    listing.segments.append(read_segment(*bounds) if bounds else WHOLE_VIDEO)
                except ValueError as error:
                    raise UsageError(redact(f"{path}: {error}")) from None
                listing.paths.append(path)
                listing.labels.append(label)
                samples.append(sample)
    finally:
        pool.shutdown(cancel_futures=True)
    if not samples:
        raise UsageError(redact(f"{names[0]}: there are no videos (.mp4, .mkv, .avi and so on) in this tar file"))
    if chosen.get("label") and all(label is None for label in listing.labels):
        raise UsageError(redact(f"{names[0]}: columns= names {chosen['label']!r}, but no sample has that"))
    if all(isinstance(label, str | None) for label in listing.labels):
        listing.labels = [label or "" for label in listing.labels]
        type_labels(listing, options.classes)
    listing.label_column = chosen.get("label") or "cls"
    if any(sides for _, sides in samples):
        listing.metas = Lazy(len(samples), partial(_meta, samples))
    return listing


def _contents(name: str) -> Contents:
    try:
        with closing(open_storage(name)) as archive:
            return contents_of(archive)
    except VideoError as error:
        raise UsageError(str(error)) from None


def _samples(shard: str, contents: Contents, ending: str | None) -> Iterator[tuple[str, Sample]]:
    """Yield each video with its side files: those of its key, and those named like it up to a later dot."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in contents.members:
        folder, slash, file = name.rpartition("/")
        stem, dot, _ = file.partition(".")
        if stem and dot and "__MACOSX/" not in name:
            groups[folder + slash + stem].append(name)
    samples: dict[str, Sample] = {}
    for key, names in groups.items():
        videos = [name for name in names if is_video_name(name)]
        videos = [name for name in videos if extension(name) not in _SOUND] or videos
        wanted = [name for name in names if name[len(key) + 1 :].lower() == ending.lower()] if ending else videos
        # A dot may also be a part of a video's name, as in "cam.1.mp4".
        own: dict[str, dict[str, Side]] = {name.rpartition(".")[0]: {} for name in videos}
        shared: dict[str, Side] = {}
        for name in sorted(set(names) - {*videos, *wanted}, key=contents.members.__getitem__):
            owner = name.rpartition(".")[0]
            while len(owner) > len(key) and owner not in own:
                owner = owner.rpartition(".")[0]
            sides = shared if owner == key else own[owner]
            sides[name[len(owner) + 1 :].lower()] = name, contents.texts.get(name)
        if any(own.values()):  # then "cam.3.txt" is that of a video that is missing
            shared = {each: side for each, side in shared.items() if "." not in each}
        for name in wanted:
            sides = own.get(name.rpartition(".")[0], {})
            samples[name] = shard, shared | sides if sides else shared
    return ((name, samples[name]) for name in contents.members if name in samples)


def _cell(cells: dict[str, Any], name: str | None) -> Any:
    return name and cells.get(name, cells.get(name.lower()))


def _texts(sample: Sample) -> dict[str, Any]:
    shard, sides = sample
    cells: dict[str, Any] = {}
    for ending, (name, text) in sides.items():
        if text is not None and ending.endswith("json"):
            try:
                _check_depth([value := json.loads(text)])
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{shown_url(member_name(shard, name))}: it can't be read as JSON ({error})") from None
            cells |= value if isinstance(value, dict) and ending == "json" else {ending: value}
        elif text is not None:
            cells[ending] = text.strip()
    return cells


class _Sides(Mapping[str, Any]):
    """A sample's texts, and its other side files as bytes, which are read only when they are asked for."""

    def __init__(self, sample: Sample) -> None:
        self._shard, self._sides = sample
        self._texts = _texts(sample)
        self._names = dict.fromkeys([*self._texts, *(each for each, (_, text) in self._sides.items() if text is None)])

    def __getitem__(self, name: str) -> Any:
        if name in self._texts or name not in self._names:
            return self._texts[name]
        with closing(open_storage(member_name(self._shard, self._sides[name][0]))) as member:
            return member.read(0, member.size)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _meta(samples: list[Sample], row: int) -> _Sides:
    return _Sides(samples[row])
