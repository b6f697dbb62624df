"""What ten times the files, frames or epochs cost, in CPU time per frame and memory: `python -m tests.soak.growth`."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import streamflow as sf
from tests.footage import make_video

SOURCES = {
    "random": lambda videos: sf.clips(videos, 8, sampling="random", shuffle=True),
    "sequential": lambda videos: sf.clips(videos, 8),
    "streams": lambda videos: sf.streams(videos, 4, 8),
}
# The files, the frames of each and the epochs, before the first of them that is named grows tenfold.
BASES = {"files": (300, 8, 1), "frames": (4, 600, 1), "epochs": (32, 8, 10)}


def measure(source, folder, epochs):
    """Return the CPU microseconds per frame and the peak resident MiB. Runs in a new process."""

    def read(videos, epochs):
        pipeline, peak = SOURCES[source](videos) | sf.decode(workers=2) | sf.resize(48, 64) | sf.batch(4), 0
        for _ in range(epochs):
            for _ in pipeline:
                peak = max(peak, process.memory_info().rss)
        return pipeline.stats().frames, peak

    process = psutil.Process()
    read(folder / "0.mp4", 1)  # loads the modules
    start = time.process_time()
    frames, peak = read(folder, epochs)
    return (time.process_time() - start) / frames * 1e6, peak / 2**20


def dataset(root, files, frames):
    folder = root / f"{files}x{frames}"
    if not folder.exists():
        content = make_video(folder / "0.mp4", frames).read_bytes()
        for number in range(1, files):
            (folder / f"{number}.mp4").write_bytes(content)
    return folder


def main():
    print(f"{'Ten times the':14}{'Source':12}{'CPU µs a frame':>20}{'Peak MiB':>18}")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root:
        for at, (what, base) in enumerate(BASES.items()):
            for source in SOURCES:
                if (what, source) == ("frames", "random"):  # it reads one clip of a file, whatever its length
                    continue
                results = []
                for factor in (1, 10):
                    files, frames, epochs = (size * factor if place == at else size for place, size in enumerate(base))
                    os.environ["STREAMFLOW_CACHE_DIR"] = tempfile.mkdtemp(dir=root)
                    with ProcessPoolExecutor(1, spawn) as pool:
                        results.append(
                            pool.submit(measure, source, dataset(Path(root), files, frames), epochs).result()
                        )
                (cost, memory), (later_cost, later_memory) = results
                print(f"{what:14}{source:12}{cost:12.0f} → {later_cost:5.0f}{memory:10.1f} → {later_memory:5.1f}")


if __name__ == "__main__":
    main()
