"""A dataset in each of its stores, and which rows `where`, `root`, `columns` and `weights` make of it."""

import csv
import hashlib
import io
import json
import math
import tarfile
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from hypothesis import strategies as st

from tests.chains import functions as user
from tests.chains.inputs import IMAGES, LENGTHS, RATE, SECOND_STREAMS, UNREADABLE, folder, path_of, rate_of
from tests.chains.samples import Refusal, Senseless, random_state

FIRST_CAMERA = "front"
CAMERAS = {  # of a row, after the first
    "side": {"path": "twelve", "start": 0.2},
    "top": {"path": "tall", "stream": 0, "color": "rgb16"},
    "depth": {"path": "depth", "stream": 0, "color": "gray16"},
}
GIVEN_TIMES = [1 / RATE, 0.0]
SHARES = [3, 0, 1, 2]


class Camera(NamedTuple):
    key: str
    video: str | None
    start_s: float
    color: str | None


class Row(NamedTuple):
    """A chosen row. `video` names the frames that will be decoded, and `item` is its place in the list `videos`."""

    video: str | None
    start: int
    item: int
    facts: dict[str, Any]  # for its requests


@dataclass(frozen=True)
class Videos:
    """A dataset, whose videos are read from `start_frame`. It is written to suit the options of its source."""

    names: tuple[str, ...]
    labelled: bool = True
    start_frame: int = 0
    store: str = "list"
    cameras: tuple[str, ...] = ()

    def cells(self, place, options, *, relative):
        """Return a row's columns, under their usual names."""
        name, columns = self.names[place], options.get("columns", {})
        if self.store == "tar" and (self.cameras or IMAGES in self.names or "root" in options):
            raise Senseless("a shard holds its videos itself, each as one file")
        located = (lambda video: Path(path_of(video)).name) if relative else path_of
        cells = {"path": located(name)}
        if self.cameras:
            first = {"path": cells.pop("path"), "start": self.start_frame / rate_of(name)}
            others = {key: CAMERAS[key] | {"path": located(CAMERAS[key]["path"])} for key in self.cameras}
            cells["cameras"] = {FIRST_CAMERA: first if self.start_frame else first["path"], **others}
        elif self.start_frame or "start_frame" in columns:
            cells["start_frame"] = self.start_frame
        if self.labelled:
            cells["label"] = (place + 1) // 2
        if options.get("where") or options.get("weights") == "share":
            cells |= {"split": "test" if place % 3 == 0 else "train", "share": SHARES[place]}
        if options.get("sampling") == "given":
            cells["times"] = GIVEN_TIMES
        if not columns.keys() <= cells.keys():
            raise Senseless("it has no such column")
        return cells

    def written(self, place, options, *, relative):
        cells = self.cells(place, options, relative=relative)
        return {options.get("columns", {}).get(key, key): cell for key, cell in cells.items()}

    def file(self, options, ending):
        """A manifest lies among its videos, unless `root` says where those are."""
        name = hashlib.sha256(
            repr((self, options.get("encoding"), self.written(0, options, relative=True))).encode()
        ).hexdigest()[:16]
        return folder("lists" if "root" in options else "") / f"{name}{ending}"

    def shard_of(self, place, options):
        return self.file(options, f"-{min(place, 1)}.tar")

    def member_of(self, place, options):
        return f"{place}.{options.get('columns', {}).get('path', 'mp4')}"

    def make(self, options):
        relative = "root" in options or self.store == "csv"
        rows = [self.written(place, options, relative=relative) for place in range(len(self.names))]
        if self.store == "list":
            return rows
        if self.store == "csv":
            if not (manifest := self.file(options, ".csv")).exists():
                with manifest.open("w", newline="", encoding=options.get("encoding")) as file:
                    csv.writer(file).writerows([rows[0], *(map(as_text, row.values()) for row in rows)])
            return manifest
        shards = [self.shard_of(place, options) for place in range(len(rows))]
        for place, row in enumerate(rows if not shards[0].exists() else ()):
            video = Path(row.pop(options.get("columns", {}).get("path", "path")))
            members = {self.member_of(place, options): video.read_bytes() if video.exists() else b"no video"}
            with tarfile.open(shards[place], "a") as shard:
                for name, content in (members | {f"{place}.json": json.dumps(row).encode()}).items():
                    (member := tarfile.TarInfo(name)).size = len(content)
                    shard.addfile(member, io.BytesIO(content))
        return sorted(set(shards))


def as_text(cell):
    return cell if isinstance(cell, str) else json.dumps(cell)


@dataclass(frozen=True)
class Root:
    def make(self, options):
        return folder()


@dataclass(frozen=True)
class Numbers:
    """Weights: one for each item of a list, and else for each chosen row."""

    def make(self, options):
        videos = options["videos"]
        items = videos.make(options)
        return SHARES[: len(items if isinstance(items, list) else chosen_places(videos, options))]


def sometimes(*values, instead, one_in=3):
    return st.sampled_from([instead] * len(values) * (one_in - 1) + list(values))


USUAL = [name for name in LENGTHS if name not in ("long", "depth")]
VIDEOS = st.builds(
    Videos,
    st.lists(st.sampled_from([*USUAL * 3, *UNREADABLE * 2, "long"]), min_size=1, max_size=4).map(tuple),
    sometimes(False, instead=True),
    sometimes(1, instead=0),
    sometimes("csv", "tar", instead="list", one_in=2),
    sometimes(("side",), ("depth",), ("top", "depth"), instead=(), one_in=4),
)
CHOICE = {
    "root": [Root()],
    "encoding": ["cp037"],  # in which even ASCII is written otherwise
    "columns": sometimes({"path": "take"}, {"label": "verb"}, {"start_frame": "from"}, instead={}, one_in=2),
    "where": sometimes({"split": "train"}, {"share": [1, 3]}, user.is_for_training, instead=None, one_in=2),
}
WEIGHTS = sometimes("balanced", "share", Numbers(), instead=None, one_in=2)


def chosen_places(videos, options):
    def is_chosen(cells, where):
        if isinstance(where, dict):
            return all(
                cells[key] in (wanted if isinstance(wanted, list) else [wanted]) for key, wanted in where.items()
            )
        return where is None or where(cells)

    places = range(len(videos.names))
    for key, wanted in options["where"].items() if isinstance(options.get("where"), dict) else ():
        found = [videos.cells(at, options, relative=False)[key] for at in places]
        if any(value not in found for value in (wanted if isinstance(wanted, list) else [wanted])):
            raise Refusal("a value of where= matches no row")
    return [at for at in places if is_chosen(videos.cells(at, options, relative=False), options.get("where"))]


def in_stream(name, stream):
    return SECOND_STREAMS.get(name) if stream else name if name in LENGTHS else None


def rows_of(line):
    """Return the rows that the line's source chooses, as they are in the video stream that will be decoded."""
    options = line.steps[0].options
    videos, columns = options["videos"], options.get("columns", {})
    stream = next((step.options.get("stream", 0) for step in line.steps if step.name == "decode"), 0)
    cameras = [
        Camera(key, in_stream(own["path"], own.get("stream", stream)), own.get("start", 0), own.get("color"))
        for key, own in ((key, CAMERAS[key]) for key in videos.cameras)
    ]
    rows = []
    for video_id, place in enumerate(chosen_places(videos, options)):
        name, cells = videos.names[place], videos.cells(place, options, relative=False)
        path, start, item = path_of(name), videos.start_frame, place
        meta = {columns.get(key, key): cell for key, cell in cells.items() if key not in ("path", "start_frame")}
        if videos.store == "csv":
            meta = {key: cell if key in ("times", "cameras") else str(cell) for key, cell in meta.items()}
            item = video_id
        elif videos.store == "tar":  # all of a side file is meta, and a bound in it counts only if it is named
            path, item = f"{videos.shard_of(place, options)}#{videos.member_of(place, options)}", min(place, 1)
            meta = {columns.get(key, key): cell for key, cell in cells.items() if key != "path"}
            start *= "start_frame" in columns
        facts = {"path": path, "video_id": video_id, "label": cells.get("label"), "meta": meta}
        facts |= {"cameras": cameras, "zero_s": start / rate_of(name)}
        rows.append(Row(in_stream(name, stream), start, item, facts))
    if not rows and options.get("shard_by") != "video":
        raise Refusal("no row is chosen")
    if rows and not any(row.video for row in rows):
        raise Senseless("with no video that can be read, padding has no form")
    return rows


def shares_of(rows, weights):
    if weights == "balanced":
        if rows[0].facts["label"] is None:
            raise Refusal("there are no classes to balance")
        sizes = Counter(row.facts["label"] for row in rows)
        numbers = [1 / sizes[row.facts["label"]] for row in rows]
    elif weights == "share":
        numbers = [float(row.facts["meta"]["share"]) for row in rows]
    else:
        sizes = Counter(row.item for row in rows)
        numbers = [SHARES[row.item] / sizes[row.item] for row in rows]
    if not any(numbers):
        raise Refusal("no row may be drawn")
    return [number / sum(numbers) for number in numbers]


def drawn(rows, weights, seed, shuffle):
    """Lay the rows' shares end to end in a random order, and take the row at each of evenly spaced marks."""
    shares, count, chance = shares_of(rows, weights), len(rows), random_state(f"{seed}/draws")
    order, offset = chance.permutation(count), chance.random_sample()
    ends = list(zip(order, accumulate(shares[at] for at in order), strict=True))
    picks = [next(at for at, end in ends if end > (mark + offset) / count) for mark in range(count)]
    for at, share in enumerate(shares):
        assert math.floor(share * count + 1e-9) <= picks.count(at) <= math.ceil(share * count - 1e-9)
    return [rows[at] for at in (chance.permutation(picks) if shuffle else sorted(picks))]
