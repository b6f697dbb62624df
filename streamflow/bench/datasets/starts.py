"""The time and memory that a new process takes to give its first batch, as rank 3 of 8."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from streamflow.sources.dataset import extents
from streamflow.video import load_index
from streamflow.video.request import VideoSegment

_LINKS_TO_ONE_FILE = 50_000  # file systems allow little more
_CAPTION = '"A person in a red coat walks a dog along the beach, and then throws ball {}"'
_FIRST_BATCH = """
import resource, sys, time
import streamflow as sf
loader = sf.clips(sys.argv[1], 8, sampling=sys.argv[2], shuffle=True, shard=(3, 8)) | sf.decode() | sf.batch(8)
batch = next(iter(loader))
loader.state_dict()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{time.process_time():.1f} s of CPU in this process, {peak / 1e9:.2f} GB at the peak", end="")
"""


def manifest(folder: Path, rows: int) -> None:
    if not (path := folder / "train.csv").exists():
        names = _linked_videos(folder, min(rows, 1000))
        with path.open("w") as file:
            file.write("path,label,caption\n")
            file.writelines(
                f"{names[row % len(names)]},class {row % 400},{_CAPTION.format(row)}\n" for row in range(rows)
            )
    _first_batch(f"{rows:,} rows with captions, {path.stat().st_size / 1e6:.0f} MB", path, "random")


def sequential(folder: Path, files: int) -> None:
    """All files are alike, so what `probe` would keep of each is worked out from one, which saves minutes."""
    few = Path(tempfile.mkdtemp(dir=folder))
    _first_batch(f"{len(_linked_videos(few, min(files, 1000))):,} new files", few / "videos", "sequential")
    if not (folder / "videos").exists():
        paths, whole = [str(folder / name) for name in _linked_videos(folder, files)], VideoSegment()
        extent = extents.extent_of(whole.span(load_index(paths[0]), paths[0]))
        extents.keep(np.array([(extents.extent_key(path, whole), *extent) for path in paths], extents.EXTENT))
    _first_batch(f"{files:,} probed files", folder / "videos", "sequential")


def _first_batch(title: str, videos: Path, sampling: str) -> None:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _FIRST_BATCH, videos, sampling], stdout=subprocess.PIPE, text=True, check=True
    )
    print(f"{title}: {time.perf_counter() - began:.1f} s, {done.stdout}", flush=True)


def _linked_videos(folder: Path, count: int) -> list[str]:
    with av.open(str(tiny := folder / "tiny.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30)
        stream.width = stream.height = 32
        for number in range(16):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), number, np.uint8))))
        container.mux(stream.encode(None))
    names = [f"videos/{number % 400}/{number:011}.mp4" for number in range(count)]
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if number % _LINKS_TO_ONE_FILE == 0:
            original = shutil.copy(tiny, folder / name)
        else:
            os.link(original, folder / name)
    return names
