"""A LeRobot dataset with three AV1 cameras of 640×480, shuffled and resized to 224×224, against LeRobot's DataLoader.

--peer-python must name a Python that has LeRobot 0.7 or later, whose own writer makes the dataset.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import streamflow as sf
from benchmarks.kit.bench import CHECKOUT, Bench
from streamflow.system import usable_cores

FPS, BATCH, SIZE = 30, 8, (224, 224)
CAMERAS = [f"observation.images.{name}" for name in ("top", "left", "right")]
DELTAS = {"action": [step / FPS for step in range(50)]}
_SHAPE = (480, 640, 3)


def ours(root: Path, cache: Path | None = None) -> Any:
    loader = sf.lerobot(root, delta_timestamps=DELTAS, shuffle=True) | sf.decode() | sf.resize(*SIZE)
    return (loader | sf.cache(cache) if cache else loader) | sf.batch(BATCH, layout="BTCHW") | sf.to_device("cpu")


def _their_dataset_class() -> Any:
    os.environ["HF_HUB_OFFLINE"] = "1"  # or it would look on the Hub for anything that it misses in the folder
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset


def theirs(root: Path, workers: int) -> Any:
    """It gives uint8 too, which is quicker for it than its default of floats."""
    from torch.utils.data import DataLoader
    from torchvision.transforms.v2 import Resize

    options = {"delta_timestamps": DELTAS, "image_transforms": Resize(SIZE), "return_uint8": True}
    dataset = _their_dataset_class()("me/set", root=root, video_backend="torchcodec", **options)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def write(root: Path, episodes: int, rows: int, videos: list[str]) -> None:
    features: dict[str, Any] = {
        key: {"dtype": "video", "shape": _SHAPE, "names": ["height", "width", "channels"]} for key in CAMERAS
    }
    features |= {key: {"dtype": "float32", "shape": (14,), "names": None} for key in ("observation.state", "action")}
    dataset = _their_dataset_class().create("me/set", FPS, root=root, features=features)
    films, chance = [_frames(videos[at:] + videos[:at]) for at in range(len(CAMERAS))], np.random.default_rng(0)
    for _ in range(episodes):
        for _ in range(rows):
            numbers = {key: chance.random(14, np.float32) for key in ("observation.state", "action")}
            dataset.add_frame(dict(zip(CAMERAS, map(next, films), strict=True)) | numbers | {"task": "fold the towel"})
        dataset.save_episode()
    dataset.finalize()


def _frames(videos: list[str]) -> Iterator[Any]:
    while True:
        for path in videos:
            with av.open(path) as container:
                for frame in container.decode(video=0):
                    yield frame.to_ndarray(format="rgb24", height=_SHAPE[0], width=_SHAPE[1])


def inputs(bench: Bench) -> Path:
    python = bench.peer_python or sys.executable
    has_it = (
        subprocess.run([python, "-c", "import importlib.util as u; exit(not u.find_spec('lerobot'))"]).returncode == 0
    )
    bench.need(has_it, "--peer-python has no LeRobot")

    def make(root: Path) -> None:
        sizes = map(str, bench.pick((4, 120), quick=(1, 16)))
        command = [python, "-m", "benchmarks.robots", str(root), *sizes, *bench.videos(size=(640, 480), files=3)]
        subprocess.run(command, cwd=CHECKOUT, check=True, capture_output=True)

    return bench.made("lerobot", make)


def run(bench: Bench) -> None:
    root, cores = inputs(bench), usable_cores()
    peers = {
        f"LeRobot, {workers} workers": bench.peer(partial(theirs, root, workers)) for workers in (0, cores, 2 * cores)
    }
    bench.race("Decoding", {"streamflow": partial(ours, root), **peers}, unit="samples", each=BATCH, target=2)
    for _ in ours(root, cache := bench.scratch / "frames"):
        pass
    sides = {"streamflow, cached": partial(ours, root, cache), **peers}
    bench.race("With a warm cache", sides, unit="samples", each=BATCH, target=10)


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
