"""How fast each epoch is with `sf.cache`, against the same clips without: `python -m streamflow.bench.cache_epochs`."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import av

import streamflow as sf
from streamflow.bench.workloads.sample import camera_bit_rate, scene
from streamflow.engine.pipeline import Pipeline
from streamflow.system import cache_folder
from streamflow.video import load_index

_SIZE, _RATE, _GOP = (454, 256), 30, 250


class VideoSet(NamedTuple):
    minutes: int
    videos: int
    clips_per_video: int
    epochs: int


# With one clip of each of so few videos, a cached epoch would be mostly the time that any epoch takes to start.
SETS = (VideoSet(1, 16, 4, 3), VideoSet(60, 4, 6, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="each with other clips and an empty cache")
    parser.add_argument("--unresized", action="store_true", help="cache frames of 454×256, not of 224×224")
    parser.add_argument("--folder", help="where the cache is made, such as /dev/shm; by default beside the videos")
    options = parser.parse_args()
    for videos in SETS:
        paths = looped_videos(videos)
        runs = [race(paths, videos, seed, options) for seed in range(options.repeats)]
        print(f"{videos.videos} videos of {videos.minutes} min, {videos.clips_per_video} random clips of each an epoch")
        for number, epochs in enumerate(zip(*runs, strict=True), 1):
            plain, cached, hits = map(statistics.median, zip(*epochs, strict=True))
            ratios = sorted(with_cache / without for without, with_cache, _ in epochs)
            print(
                f"  epoch {number}: {cached:,.0f} frames/s against {plain:,.0f} without the cache,"
                f" {statistics.median(ratios):.3g}× ({ratios[0]:.3g} to {ratios[-1]:.3g}), {hits:.0%} hits"
            )


def race(
    paths: list[Path], videos: VideoSet, seed: int, options: argparse.Namespace
) -> list[tuple[float, float, float]]:
    """Return, for each epoch, the frames a second without and with the cache, and its share of hits."""

    def decoded() -> Pipeline:
        each = videos.clips_per_video
        source = sf.clips(paths, 8, stride=8, sampling="random", clips_per_video=each, shuffle=True, seed=seed)
        return source | sf.decode() if options.unresized else source | sf.decode() | sf.resize(224, 224)

    with (
        tempfile.TemporaryDirectory(dir=options.folder or paths[0].parent) as folder,
        decoded() | sf.batch(4) as plain,
        decoded() | sf.cache(folder) | sf.batch(4) as cached,
    ):
        return [(_epoch(plain)[0], *_epoch(cached)) for _ in range(videos.epochs)]


def _epoch(loader: Pipeline) -> tuple[float, float]:
    before, start = loader.stats(), time.perf_counter()
    frames = sum(batch.valid.size for batch in loader)
    seconds = time.perf_counter() - start
    return frames / seconds, loader.stats().since(before)["decode"].cache_hit_share or 0.0


def looped_videos(videos: VideoSet) -> list[Path]:
    """Return indexed videos. They are links to one file, which index and cache take for different videos."""
    folder = cache_folder() / "bench" / "cache-epochs"
    paths = [folder / f"{videos.minutes}-min-{number}.mp4" for number in range(videos.videos)]
    if not paths[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        _loop(_one_gop(folder / "gop.mp4"), paths[0], videos.minutes * 60 * _RATE)
        for path in paths[1:]:
            path.unlink(missing_ok=True)
            os.link(paths[0], path)
    for path in paths:
        load_index(path)
    return paths


def _one_gop(path: Path) -> Path:
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=_RATE, options={"sc_threshold": "0"})
        stream.width, stream.height = _SIZE
        stream.bit_rate = camera_bit_rate(_SIZE, _RATE)
        for picture in scene(0, _GOP, _SIZE):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode(None))
    return path


def _loop(source: Path, path: Path, frames: int) -> None:
    """Write the packets of `source` again and again, without encoding them anew."""
    with av.open(source) as reading, av.open(path, "w") as file:
        original = reading.streams.video[0]
        stream = file.add_stream_from_template(original)
        packets = [packet for packet in reading.demux(original) if packet.size]
        for number in range(frames):
            lap, place = divmod(number, len(packets))
            packet, shift = packets[place], lap * (original.duration or 0)
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            copy.pts, copy.dts = (packet.pts or 0) + shift, (packet.dts or 0) + shift
            file.mux(copy)


if __name__ == "__main__":
    main()
