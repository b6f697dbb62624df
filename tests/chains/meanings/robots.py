"""What `lerobot` means. Each episode is one of the usual videos, and a second camera reads it a row earlier."""

import shutil
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import accumulate

import numpy as np

from tests.chains.chain import means
from tests.chains.inputs import LENGTHS, RATE, folder, path_of
from tests.chains.meanings.datasets import FIRST_CAMERA, Camera
from tests.chains.meanings.sources import ORDER, begin, bucketed_batch, own_part, request
from tests.chains.samples import Sample, Senseless, shuffled
from tests.lerobot.numbered import PATHS, TASKS, write_dataset

EPISODES = ("five", "two", "absent", "nine")
ROWS = [LENGTHS.get(name, 3) for name in EPISODES]
STARTS = [0, *accumulate(ROWS)]
CAMERA_DELTAS = {FIRST_CAMERA: [-1 / RATE, 0.0], "side": [-2 / RATE, -1 / RATE]}


@cache
def _dataset():
    def copy(path, key, frames, first):
        if (name := EPISODES[STARTS.index(first)]) in LENGTHS:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path_of(name), path)

    return write_dataset(folder("robot"), ROWS, version="v2.1", cameras=CAMERA_DELTAS, write_camera=copy, fps=RATE)


@dataclass(frozen=True)
class Robot:
    def make(self, options):
        return _dataset()


def cells_of(episode, place, deltas):
    row = STARTS[episode] + place
    cells = {
        "action": np.float32([row, -row]),
        "timestamp": np.float32(place / RATE),
        "frame_index": np.int64(place),
        "episode_index": np.int64(episode),
        "index": np.int64(row),
        "task_index": np.int64(episode % 2),
        "task": TASKS[episode % 2],
    }
    for key, seconds in deltas.items():
        asked = [place + round(each * RATE) for each in seconds]
        cells[f"{key}_is_pad"] = np.array([not 0 <= each < ROWS[episode] for each in asked])
        if key in cells:
            cells[key] = np.array([cells_of(episode, min(max(each, 0), ROWS[episode] - 1), {})[key] for each in asked])
    return cells


@means(
    "lerobot",
    root=[Robot()],
    delta_timestamps=[CAMERA_DELTAS, CAMERA_DELTAS | {"action": [0.0, 1 / RATE, 3 / RATE]}],
    episodes=[[1, 0], [1], [1, 3]],
    tolerance_s=[0.01],
    **ORDER,
)
def lerobot(line, root, delta_timestamps, episodes=(0, 1, 2, 3), tolerance_s=None, shuffle=False, seed=0):
    if find_spec("pyarrow") is None or any(
        step.options.get("stream") or "audio" in step.options for step in line.steps
    ):
        raise Senseless("it needs pyarrow, and its files have one stream and no sound")
    begin(line, seed)
    bucketed_batch(line)
    line.consecutive, samples = False, []
    for episode in sorted(episodes):
        name = EPISODES[episode] if EPISODES[episode] in LENGTHS else None
        place_of = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": FIRST_CAMERA}
        path = str(folder("robot") / PATHS["v2.1"]["video_path"].format(**place_of))
        for place in range(ROWS[episode]):
            facts = {"video_id": episode, "first": place == 0, "last": place == ROWS[episode] - 1, "path": path}
            facts |= {"cameras": [Camera("side", name or "five", -1 / RATE, None)]}
            asked = request(
                name, [max(0, place - 1), place], 2, cells=cells_of(episode, place, delta_timestamps), **facts
            )
            samples.append(Sample(asked, f"{line.seed}/{episode}/{place}"))
    samples = shuffled(samples, line.seed) if shuffle else samples
    return own_part([sample.but(place=place) for place, sample in enumerate(samples)], line)
