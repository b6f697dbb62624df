"""WebDataset's tar shards: members whose names are alike up to the first dot are one sample."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from streamflow.errors import UsageError, VideoError, redact
from streamflow.sources.dataset.fields import SEGMENT_FIELDS, WHOLE_VIDEO, read_segment
from streamflow.sources.dataset.files import is_video_name
from streamflow.sources.dataset.labels import type_labels
from streamflow.sources.dataset.listing import Lazy, Listing, Options
from streamflow.video.io.archive import Contents, contents_of, member_name
from streamflow.video.io.inputs import open_storage

_SHARDS_AT_ONCE = 8

Sample = tuple[str, str, dict[str, str | None]]  # its shard, its key, and its side files' texts by their endings


def read_shards(names: Sequence[str], options: Options) -> Listing:
    listing = Listing(names[0], needs_labels=True)
    samples: list[Sample] = []
    chosen = dict(options.columns.chosen)
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE, "streamflow-shards")
    try:
        for shard, contents in zip(names, pool.map(_contents, names), strict=True):
            for member, sample in _samples(shard, contents, chosen.get("path")):
                path, cells = member_name(shard, member), _texts(sample)
                label = cells.get(chosen.get("label", "cls" if "cls" in cells else "label"))
                try:
                    # Bounds in a side file mostly say where the clip was cut from, so they count only if named.
                    bounds = [cells.get(chosen.get(name)) for name in SEGMENT_FIELDS] if chosen else ()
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
    if any(sides for _, _, sides in samples):
        listing.metas = Lazy(len(samples), partial(_meta, samples))
    return listing


def _contents(name: str) -> Contents:
    try:
        with closing(open_storage(name)) as archive:
            return contents_of(archive)
    except VideoError as error:
        raise UsageError(str(error)) from None


def _samples(shard: str, contents: Contents, ending: str | None) -> Iterator[tuple[str, Sample]]:
    sides: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
    videos = []
    for name in contents.members:
        folder, slash, file = name.rpartition("/")
        stem, _, own_ending = file.partition(".")
        if not stem or "__MACOSX/" in name:
            continue
        if own_ending == ending or (not ending and is_video_name(name)):
            videos.append((name, folder + slash + stem))
        elif own_ending and not is_video_name(name):
            sides[folder + slash + stem][own_ending] = contents.texts.get(name)
    for name, key in videos:
        whole_key = name.rpartition(".")[0]  # a dot may also be a part of the video's name, as in "v1.2.mp4"
        inner = whole_key[len(key) + 1 :] + "."
        own = {each.removeprefix(inner): text for each, text in sides[key].items() if each.startswith(inner)}
        yield name, (shard, whole_key, own) if own else (shard, key, sides[key])


def _texts(sample: Sample) -> dict[Any, Any]:
    shard, key, sides = sample
    cells: dict[str, Any] = {}
    for ending, text in sides.items():
        if text is not None and ending.lower().endswith("json"):
            try:
                value = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    redact(f"{member_name(shard, f'{key}.{ending}')}: this is not JSON ({error})")
                ) from None
            cells |= value if isinstance(value, dict) and ending.lower() == "json" else {ending: value}
        elif text is not None:
            cells[ending] = text.strip()
    return cells


class _Sides(Mapping[str, Any]):
    """A sample's texts, and its other side files as bytes, which are read only when they are asked for."""

    def __init__(self, sample: Sample) -> None:
        self._shard, self._key, sides = sample
        self._texts = _texts(sample)
        self._names = dict.fromkeys([*self._texts, *(ending for ending, text in sides.items() if text is None)])

    def __getitem__(self, name: str) -> Any:
        if name in self._texts or name not in self._names:
            return self._texts[name]
        with closing(open_storage(member_name(self._shard, f"{self._key}.{name}"))) as member:
            return member.read(0, member.size)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _meta(samples: list[Sample], row: int) -> _Sides:
    return _Sides(samples[row])
