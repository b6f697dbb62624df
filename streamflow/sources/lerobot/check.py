"""Finding the episodes of a LeRobot dataset whose videos and table disagree."""

from collections.abc import Iterator

import numpy as np

from streamflow.errors import VideoError
from streamflow.sources.lerobot.metadata import Episode, Metadata
from streamflow.sources.lerobot.request import frames_of
from streamflow.sources.lerobot.rows import TableRows
from streamflow.video.index.store import load_index


def problems_of(metadata: Metadata, episode: Episode) -> list[str]:
    problems: list[str] = []
    for key in (None, *episode.recordings) if episode.length else ():
        try:
            problems += _in_table(metadata, episode) if key is None else _in_video(episode, key)
        except VideoError as error:
            problems.append(str(error))
    return problems


def _in_table(metadata: Metadata, episode: Episode) -> Iterator[str]:
    columns = [feature for feature in metadata.features if not feature.is_camera]
    rows = TableRows(episode.table, columns).read(episode.first_row, episode.first_row + episode.length)
    if others := np.count_nonzero(rows["episode_index"] != episode.number):
        yield f"{others} of its {episode.length} rows are of other episodes, so the list of episodes is wrong."
        return
    for task in np.unique(rows["task_index"]).tolist():
        metadata.tasks.text(task)
    if len(astray := np.flatnonzero(~(np.abs(rows["timestamp"] * metadata.fps - np.arange(episode.length)) < 0.5))):
        row, time_s = astray[0], rows["timestamp"][astray[0]]
        yield f"its row {row} has the timestamp {time_s:g}, but gets the frame at {row / metadata.fps:g} s."


def _in_video(episode: Episode, key: str) -> Iterator[str]:
    recording = episode.recordings[key]
    index = load_index(recording.video)
    count = episode.length if recording.frames == len(index) else len(frames_of(recording, index))
    if count != episode.length:
        yield f"{key} has {count} frames for its {episode.length} rows."
