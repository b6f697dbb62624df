"""Has LeRobot itself write a dataset of generated frames, and read it back. It runs in LeRobot's own environment.

python by_lerobot.py FOLDER leaves the dataset in FOLDER/set, and what LeRobot's DataLoader gave in FOLDER/*.pickle.
"""

import inspect
import pickle
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, LENGTHS, SIZE = 30, (7, 4, 9, 6), (64, 96)
TOP, WRIST, PICTURE = (f"observation.images.{name}" for name in ("top", "wrist", "picture"))
DEPTH, MILLIMETRES, METRES = (f"observation.depth.{name}" for name in ("video", "millimetres", "metres"))
HAS_DEPTH = tuple(map(int, version("lerobot").split(".")[:2])) >= (0, 7)
DELTAS = {
    TOP: [-2 / FPS, 0.0],
    WRIST: [0.0],
    PICTURE: [0.0, 1 / FPS, 3 / FPS],
    "action": [step / FPS for step in range(-1, 5)],
    "observation.state": [0.0],
    "next.done": [0.0, 1 / FPS],
} | ({DEPTH: [-1 / FPS, 0.0], METRES: [0.0]} if HAS_DEPTH else {})
READINGS = {
    "plain": {},
    "deltas": {"delta_timestamps": DELTAS},
    "some": {"delta_timestamps": DELTAS, "episodes": [0, 1]},
}


def features():
    colour = {"shape": (*SIZE, 3), "names": ["height", "width", "channels"]}
    depth = {"shape": (*SIZE, 1), "names": ["height", "width", "channels"]}
    found = {
        TOP: {"dtype": "video", **colour},
        WRIST: {"dtype": "video", **colour},
        PICTURE: {"dtype": "image", **colour},
        "observation.state": {"dtype": "float64", "shape": (3,), "names": None},
        "observation.pose": {"dtype": "float32", "shape": (2, 2), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "grip": {"dtype": "int32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    for key, kind in ((DEPTH, "video"), (MILLIMETRES, "image"), (METRES, "image")) if HAS_DEPTH else ():
        found[key] = {"dtype": kind, **depth, "info": {"is_depth_map": True}}
    return found


def picture(row, camera):
    """A ramp whose brightness tells the row, and whose tint tells the camera."""
    ramp = np.linspace(0, 30, SIZE[1])[None, :, None] + np.linspace(0, 10, SIZE[0])[:, None, None]
    return (ramp + 7 * row + 25 * np.eye(3)[camera]).astype(np.uint8)


def frame(row, last):
    numbers = np.random.default_rng(row).normal(size=9)
    depth = (300 + 97 * row + np.arange(SIZE[0] * SIZE[1]).reshape(*SIZE, 1) // 3).astype(np.uint16)
    return {
        **{key: picture(row, camera) for camera, key in enumerate((TOP, WRIST, PICTURE))},
        "observation.state": numbers[:3],
        "observation.pose": numbers[3:7].reshape(2, 2).astype(np.float32),
        "action": numbers[7:].astype(np.float32),
        "grip": np.array([row % 3], np.int32),
        "next.done": np.array([last]),
    } | ({DEPTH: depth, MILLIMETRES: depth, METRES: (depth / 997).astype(np.float32)} if HAS_DEPTH else {})


def write(root):
    dataset, row = LeRobotDataset.create("me/set", FPS, root=root, features=features()), 0
    if hasattr(dataset.meta, "update_chunk_settings"):  # so small that the files roll over
        dataset.meta.update_chunk_settings(video_files_size_in_mb=0.004, data_files_size_in_mb=0.3)
    for episode, length in enumerate(LENGTHS):
        task = ("pick the cube", "wave")[episode % 2]
        for place in range(length):
            values, row = frame(row, place == length - 1), row + 1
            if "task" in inspect.signature(dataset.add_frame).parameters:  # as in the releases that write v2.1
                dataset.add_frame(values, task)
            else:
                dataset.add_frame(values | {"task": task})
        dataset.save_episode()
    getattr(dataset, "finalize", lambda: None)()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "set")
    for name, options in READINGS.items():
        dataset = LeRobotDataset("me/set", root=folder / "set", video_backend="torchcodec", **options)
        batches = [
            {key: value.numpy() if torch.is_tensor(value) else value for key, value in batch.items()}
            for batch in torch.utils.data.DataLoader(dataset, 5)
        ]
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((options, batches)))
