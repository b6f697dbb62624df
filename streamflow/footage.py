"""Tiny datasets that need no download, for a first try."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import av
import numpy as np

from streamflow.errors import UsageError, check_count

_HEIGHT, _WIDTH, _RATE = 96, 128, 25


def sample_videos(folder: str | os.PathLike[str] = "videos", *, count: int = 8, frames: int = 100) -> str:
    """Make small videos of a ball that rolls left or right, in `folder/left` and `folder/right`, and return `folder`.

    They are H.264 at 128×96 and 25 frames a second. A file that is there already is left as it is.

    Args:
        folder: Where to put them. It is made if need be.
        count: The number of videos, of both classes together.
        frames: The number of frames in each.
    """
    check_count("frames", frames)
    for number in range(check_count("count", count)):
        name, direction = (("left", -1), ("right", 1))[number % 2]
        path = Path(folder, name, f"{number}.mp4")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{os.getpid()}")  # several ranks may make the same one
            _film_ball(draft, direction, frames, np.random.default_rng(number))
            draft.replace(path)
    return os.fspath(folder)


def sample_lerobot(folder: str | os.PathLike[str] = "robot") -> str:
    """Make a small dataset for `lerobot`, in the layout of version 2.1, and return `folder`. It needs pyarrow.

    In each of its four episodes, the camera `observation.images.top` sees a ball roll left or right, and `action` is
    the ball's step across and down. It has 10 rows a second.

    Args:
        folder: Where to put it. One that holds anything is left as it is. Let only one process make it.
    """
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError("a LeRobot dataset needs pyarrow: pip install pyarrow") from None
    root, camera, rows, rate = Path(folder), "observation.images.top", np.arange(20), 10
    root.mkdir(parents=True, exist_ok=True)
    if any(root.iterdir()):
        return os.fspath(folder)
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
        draft, parts = Path(scratch), ("data", "videos", "meta")
        for part in parts:
            (draft / part).mkdir()
        for number, direction in enumerate([-1, 1, -1, 1]):
            _film_ball(draft / f"videos/{number}.mp4", direction, len(rows), np.random.default_rng(number), rate)
            counts = {"frame_index": rows, "episode_index": 0 * rows + number, "index": number * len(rows) + rows}
            counts["task_index"] = 0 * rows
            table = counts | {"timestamp": rows / rate, "action": [[2.0 * direction, 0.0]] * len(rows)}
            pyarrow.parquet.write_table(pyarrow.table(table), draft / f"data/{number}.parquet")
        kinds = {camera: ("video", [_HEIGHT, _WIDTH, 3]), "action": ("float32", [2]), "timestamp": ("float32", [1])}
        kinds |= dict.fromkeys(counts, ("int64", [1]))
        info: dict[str, Any] = {"codebase_version": "v2.1", "fps": rate, "chunks_size": 1000}
        info |= {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{episode_index}.mp4"}
        info["features"] = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in kinds.items()}
        for name, lines in {
            "info.json": [info],
            "episodes.jsonl": [{"episode_index": number, "length": len(rows)} for number in range(4)],
            "tasks.jsonl": [{"task_index": 0, "task": "Roll the ball"}],
        }.items():
            (draft / "meta" / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        for part in parts:
            (draft / part).rename(root / part)
    return os.fspath(folder)


def _film_ball(path: Path, direction: int, frames: int, chance: np.random.Generator, rate: int = _RATE) -> None:
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    backdrop = (chance.uniform(20, 70, 3) + (rows / 2 + columns // 16 % 2 * 8)[..., None]).astype(np.uint8)
    color, x, y = chance.integers(150, 256, 3, np.uint8), chance.uniform(0, _WIDTH), chance.uniform(20, _HEIGHT - 20)
    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast", "g": str(rate)})
        stream.height, stream.width, stream.codec_context.thread_count = _HEIGHT, _WIDTH, 1
        for number in range(frames):
            across = (columns - x - 2 * direction * number + _WIDTH / 2) % _WIDTH - _WIDTH / 2
            picture = np.where((np.hypot(across, rows - y) < 12)[..., None], color, backdrop)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode(None))
