"""What the source hands to `decode` for one row, and which frames and cells that stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.sources.lerobot.features import Feature
from streamflow.sources.lerobot.metadata import Episode, EpisodeVideo, TaskList
from streamflow.sources.lerobot.rows import TableRows
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.remote.session import Fetched
from streamflow.video.io.table import column_name
from streamflow.video.request import ClipRequest
from streamflow.video.sampling import Numbers

PROBE_HINT = "`streamflow probe` lists all such episodes."


def frames_of(recording: EpisodeVideo, index: VideoIndex) -> range:
    """Return an episode's frames. They are counted wherever that is possible, since times drift in a joined file."""
    if recording.frames == len(index):
        return range(recording.first, len(index))
    # The frame nearest to each bound, from the start of the video.
    bounds = [recording.from_s, index.duration if recording.to_s is None else recording.to_s]
    return range(*index.times.searchsorted(np.subtract(bounds, 0.5 / index.rate)).tolist())


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class CameraRequest(ClipRequest):
    """Frames of one camera, by their places in an episode."""

    recording: EpisodeVideo | None  # None for a column of images, whose `places` are rows of its file
    places: NDArray[np.int64]

    def resolve(self, index: VideoIndex, seed: str) -> tuple[Numbers, int]:
        frames = range(len(index)) if self.recording is None else frames_of(self.recording, index)
        if (last := int(self.places.max())) >= len(frames):
            cause = f"episode {self.video_id} has {len(frames)} frames in it, and none for its row {last}."
            raise VideoError(self.path, f"{cause} {PROBE_HINT}")
        return self.places + frames.start, len(self.places)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class RowRequest(ClipRequest):
    """Row `number` of an episode."""

    episode: Episode
    cameras: tuple[Feature, ...]  # those of colour first
    columns: tuple[Feature, ...]
    tasks: TaskList
    fetched: tuple[Fetched, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.fetched)

    def camera(self, feature: Feature) -> CameraRequest:
        episode = self.episode
        places, recording = feature.places(self.number, episode.length)[0], episode.recordings.get(feature.key)
        return CameraRequest(
            video_of(episode, feature),
            video_id=self.video_id,
            first=self.first,
            view=self.view,
            ends_video=self.ends_video,
            recording=recording,
            places=places if recording else places + episode.first_row,
        )

    def cells(self) -> dict[str, Any]:
        """Return all of the sample but its pictures."""
        episode, cells = self.episode, {}
        windows = {
            feature.key: feature.places(self.number, episode.length)
            for feature in (*self.cameras, *self.columns)
            if feature.steps
        }
        reach = [step for feature in self.columns for step in feature.steps or ()]
        start, stop = max(0, self.number + min([0, *reach])), min(episode.length, self.number + max([0, *reach]) + 1)
        rows = TableRows(episode.table, self.columns).read(episode.first_row + start, episode.first_row + stop)
        if (found := rows["episode_index"])[0] != episode.number or found[-1] != episode.number:
            cause = f"the rows of episode {episode.number} are not where the list of episodes says."
            raise VideoError(episode.table, f"{cause} {PROBE_HINT}")
        for key, column in rows.items():
            cell = column[windows[key][0] - start] if key in windows else column[self.number - start]
            # A copy, since other samples read the same block.
            cells[key] = (cell.tolist() if cell.dtype == object else cell.copy()) if type(cell) is np.ndarray else cell
        cells |= {f"{key}_is_pad": outside for key, (_, outside) in windows.items()}
        return cells | {"task": self.tasks.text(int(rows["task_index"][self.number - start]))}

    def __repr__(self) -> str:
        return f"row {self.number} of episode {self.video_id}"


def video_of(episode: Episode, camera: Feature) -> str:
    recording = episode.recordings.get(camera.key)
    return recording.video if recording else column_name(episode.table, camera.key)
