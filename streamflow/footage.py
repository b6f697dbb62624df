"""A tiny labelled dataset that needs no download, for a first try."""

import os
from pathlib import Path

import av
import numpy as np

from streamflow.errors import check_count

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


def _film_ball(path: Path, direction: int, frames: int, chance: np.random.Generator) -> None:
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    backdrop = (chance.uniform(20, 70, 3) + (rows / 2 + columns // 16 % 2 * 8)[..., None]).astype(np.uint8)
    color, x, y = chance.integers(150, 256, 3, np.uint8), chance.uniform(0, _WIDTH), chance.uniform(20, _HEIGHT - 20)
    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_RATE, options={"preset": "veryfast", "g": str(_RATE)})
        stream.height, stream.width, stream.codec_context.thread_count = _HEIGHT, _WIDTH, 1
        for number in range(frames):
            across = (columns - x - 2 * direction * number + _WIDTH / 2) % _WIDTH - _WIDTH / 2
            picture = np.where((np.hypot(across, rows - y) < 12)[..., None], color, backdrop)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode(None))
