"""What `streamflow probe` adds for a LeRobot dataset: the episodes whose videos and table disagree."""

import os
from contextlib import closing
from typing import Any

from streamflow.cli.terminal import counted, progress_bar, say, say_list
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.dataset.files import is_http, is_lerobot, is_url
from streamflow.sources.lerobot.check import problems_of
from streamflow.sources.lerobot.metadata import Metadata
from streamflow.sources.lerobot.request import video_of
from streamflow.video.io.remote.session import RemoteSession


def dataset_in(videos: list[str]) -> Metadata | None:
    name = os.path.expanduser(videos[0])
    may_be_folder = os.path.isdir(name) or (is_url(name) and not is_http(name))
    return Metadata(name) if len(videos) == 1 and may_be_folder and is_lerobot(name) else None


def videos_of(dataset: Metadata) -> Catalog:
    """Return each camera's files. A column of colour images counts as one."""
    cameras = [each for each in dataset.features if each.dtype == "video" or (each.is_camera and not each.depth)]
    episodes = map(dataset.episode, range(len(dataset.numbers)))
    files = {video_of(episode, camera): None for episode in episodes for camera in cameras}
    return Catalog([Entry(file) for file in files])


def check_episodes(dataset: Metadata) -> dict[str, Any]:
    wrong = []
    with (
        progress_bar("Checking episodes", len(dataset.numbers)) as bar,
        closing(RemoteSession()) as session,
        session.using(),
    ):
        for episode in map(dataset.episode, range(len(dataset.numbers))):
            if problems := problems_of(dataset, episode):
                wrong.append({"episode": episode.number, "problems": problems})
            bar.update()
    return {"episodes": len(dataset.numbers), "rows": int(dataset.lengths.sum()), "disagreeing": wrong}


def show_episodes(checked: dict[str, Any]) -> None:
    wrong = checked["disagreeing"]
    say()
    say(f"A LeRobot dataset of {counted(checked['episodes'], 'episode')} and {counted(checked['rows'], 'row')}.")
    say_list(
        "Episodes whose videos and table disagree",
        [f"{each['episode']}: {' '.join(each['problems'])}" for each in wrong],
    )
    say("Leave them out with lerobot(episodes=)." if wrong else "Every row has its frames.")
