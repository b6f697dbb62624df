"""The `meta` folder of a LeRobot dataset: its features, its tasks, and where each episode lies."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, check_count, check_positive, shown_url
from streamflow.sources.dataset.files import as_prefix, read_bytes, tables_in
from streamflow.sources.lerobot.features import read_features
from streamflow.video.io.inputs import identity, open_storage
from streamflow.video.io.table import open_parquet

_JOINED = {"v2.0": False, "v2.1": False, "v3.0": True}  # whether a version's files hold several episodes

Column = NDArray[Any]


class EpisodeVideo(NamedTuple):
    """Where an episode lies in a camera's video."""

    video: str
    first: int = 0  # its first frame, if the video has `frames` frames
    frames: int = -1
    from_s: float = 0.0  # which say so otherwise
    to_s: float | None = None


class Episode(NamedTuple):
    number: int
    length: int
    table: str
    first_row: int  # in that file
    recordings: dict[str, EpisodeVideo]


class TaskList(NamedTuple):
    """Names the tasks, which may be too many to travel with each sample."""

    file: str
    version: str

    def text(self, number: int) -> str:
        if (text := _read_tasks(self).get(number)) is None:
            raise VideoError(self.file, f"it has no task {number}, which a row names.")
        return text


class Metadata:
    """Holds a few numbers for each episode, and nothing for each row."""

    def __init__(self, root: str) -> None:
        self.root = as_prefix(root)
        try:
            import pyarrow  # noqa: F401
        except ImportError:
            raise UsageError("a LeRobot dataset needs pyarrow: pip install pyarrow") from None
        try:
            text = read_bytes(name := f"{self.root}meta/info.json")
        except UsageError as error:
            raise UsageError(f"{error}. Name the folder of a LeRobot dataset, or hf://datasets/OWNER/NAME") from None
        with _reading(name):
            info = json.loads(text)
            if (version := info["codebase_version"]) not in _JOINED or info.get("storage_format") == "lance":
                layout = "Lance" if version in _JOINED else version
                raise UsageError(f"{shown_url(root)}: this is a {layout} dataset. Only v2.1 and v3.0 in Parquet read")
            self._joined, self.fps = _JOINED[version], check_positive("its fps", info["fps"])
            self.features = read_features(info["features"])
            if lacking := {"timestamp", "episode_index", "task_index"} - set(info["features"]):
                raise KeyError(min(lacking))
            self._videos = [feature.key for feature in self.features if feature.dtype == "video"]
            self._data_path, self._video_path = info["data_path"], info.get("video_path")
            self._chunk_size = 0 if self._joined else check_count("its chunks_size", info["chunks_size"])
        with _reading(name := self.root + ("meta/episodes" if self._joined else "meta/episodes.jsonl")):
            self._columns = self._read_joined(name) if self._joined else _read_single(name)
            self.numbers, self.lengths = self._columns["episode_index"], self._columns["length"]
            if not len(self.numbers) or (np.diff(self.numbers) == 0).any() or (self.lengths < 0).any():
                raise ValueError("it must list each episode once, with its length")
            self.episode(0)
        with _reading(name := self.root + ("meta/tasks.parquet" if self._joined else "meta/tasks.jsonl")):
            _read_tasks(tasks := TaskList(name, identity(name)))
            self.tasks = tasks

    def choose(self, episodes: Iterable[int] | None) -> NDArray[np.intp]:
        """Return the positions of these episodes, in the dataset's order."""
        if episodes is None:
            return np.arange(len(self.numbers))
        if not isinstance(episodes, Iterable):
            raise UsageError(f"episodes must be a list of episode numbers, not {episodes!r}")
        listed = episodes.tolist() if hasattr(episodes, "tolist") else episodes
        wanted = {check_count("an episode's number", each, least=0) for each in listed}
        if unknown := wanted - set(self.numbers.tolist()):
            known = f"{self.numbers[0]} to {self.numbers[-1]}"
            raise UsageError(f"{shown_url(self.root)}: there is no episode {min(unknown)}. They go from {known}")
        if not wanted:
            raise UsageError("episodes is empty. Leave it out to read them all")
        return np.flatnonzero(np.isin(self.numbers, list(wanted)))

    def fingerprint(self, chosen: NDArray[np.intp]) -> str:
        """Return a digest that stays the same when the dataset moves, or is converted to another version."""
        digest = hashlib.sha256(self.numbers[chosen].astype("<i8").tobytes())
        digest.update(self.lengths[chosen].astype("<i8").tobytes())
        digest.update(json.dumps([self.fps, sorted(feature.key for feature in self.features)]).encode())
        return digest.hexdigest()[:32]

    def episode(self, at: int) -> Episode:
        row = {name: column.item(at) for name, column in self._columns.items()}
        number, length = row["episode_index"], row["length"]
        if not self._joined:
            place = {"episode_chunk": number // self._chunk_size, "episode_index": number}
            videos = {key: self.root + self._video_path.format(video_key=key, **place) for key in self._videos}
            recordings = {key: EpisodeVideo(video, 0, length) for key, video in videos.items()}
            return Episode(number, length, self.root + self._data_path.format(**place), 0, recordings)

        def file(pattern: str, prefix: str, **more: str) -> str:
            place = {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
            return self.root + pattern.format(**place, **more)

        recordings = {
            key: EpisodeVideo(
                file(self._video_path, f"videos/{key}", video_key=key),
                *(row[f"videos/{key}/{name}"] for name in ("first", "total", "from_timestamp", "to_timestamp")),
            )
            for key in self._videos
        }
        return Episode(number, length, file(self._data_path, "data"), row["data/first"], recordings)

    def _read_joined(self, folder: str) -> dict[str, Column]:
        names = ["episode_index", "length", "dataset_from_index", "data/chunk_index", "data/file_index"]
        for key in self._videos:
            names += [f"videos/{key}/{end}" for end in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
        tables = [_read_table(f"{folder}/{name}", names) for name in tables_in(folder)]
        if not tables:
            raise ValueError("it has no Parquet file, so its recording was probably not finalized")
        columns = {name: np.concatenate([table.column(name).to_numpy() for table in tables]) for name in names}
        order = columns["episode_index"].argsort()
        columns = {
            name: column[order].astype(np.float64 if name.endswith("timestamp") else np.int64)
            for name, column in columns.items()
        }
        starts, lengths, files = columns["dataset_from_index"], columns["length"], _files_of(columns, "data")
        np.minimum.at(firsts := np.full(len(files), starts.max(initial=0)), files, starts)
        columns["data/first"] = starts - firsts[files]
        for prefix in (f"videos/{key}" for key in self._videos):
            from_s, to_s = columns[f"{prefix}/from_timestamp"], columns[f"{prefix}/to_timestamp"]
            whole = np.rint((to_s - from_s) * self.fps) == lengths
            counted = _counted(_files_of(columns, prefix), from_s, lengths, whole)
            columns[f"{prefix}/first"], columns[f"{prefix}/total"] = counted
        return columns


def _files_of(columns: dict[str, Column], prefix: str) -> NDArray[np.intp]:
    """Return a small number for each episode, which is the same for those of one file."""
    return np.unique(columns[f"{prefix}/chunk_index"] << 32 | columns[f"{prefix}/file_index"], return_inverse=True)[1]


def _counted(files: Column, from_s: Column, lengths: Column, whole: Column) -> tuple[Column, Column]:
    """Return each episode's first frame, and the frames of its video, if there is a frame for each row.

    The second is -1 where the metadata itself shows that some episode of the video has more or fewer.
    """
    order, totals = np.lexsort((from_s, files)), np.bincount(files, lengths).astype(np.int64)
    firsts = np.empty_like(lengths)
    firsts[order] = lengths[order].cumsum() - lengths[order] - (totals.cumsum() - totals)[files[order]]
    return firsts, np.where(np.bincount(files, ~whole) == 0, totals, -1)[files]


def _read_single(name: str) -> dict[str, Column]:
    rows = sorted((row["episode_index"], row["length"]) for row in _json_lines(name))
    numbers, lengths = np.array(rows, np.int64).reshape(-1, 2).T
    return {"episode_index": numbers, "length": lengths}


@lru_cache(maxsize=8)
def _read_tasks(tasks: TaskList) -> dict[int, str]:
    if tasks.file.endswith(".jsonl"):
        return {row["task_index"]: row["task"] for row in _json_lines(tasks.file)}
    table = _read_table(tasks.file)
    texts = table.column("task" if "task" in table.column_names else "__index_level_0__")  # pandas' index
    return dict(zip(table.column("task_index").to_pylist(), map(str, texts.to_pylist()), strict=True))


def _json_lines(name: str) -> list[Any]:
    return [json.loads(line) for line in read_bytes(name).splitlines() if line.strip()]


def _read_table(name: str, columns: list[str] | None = None) -> Any:
    with closing(open_storage(name)) as storage:
        return open_parquet(storage).read(columns, use_threads=False)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except VideoError as error:
        raise UsageError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, OSError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error}"
        raise UsageError(f"{shown_url(name)}: this is not as LeRobot writes it: {cause:.300}") from None
