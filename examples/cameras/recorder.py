"""Recordings that are started and stopped one camera at a time."""

import asyncio
import contextlib
import functools
from pathlib import Path

import av

PAGE = 20


class Recorder:
    """A recording has the camera's own packets, so it has the full rate however slow the detector is."""

    def __init__(self, cameras, folder):
        self.cameras, self.folder = cameras, Path(folder).absolute()
        self.running = {}  # by camera

    def start(self, camera):
        if camera not in self.running:
            folder = str(self.folder).replace("{", "{{").replace("}", "}}")
            self.running[camera] = self.cameras.record(folder + "/{camera}/{time}.mp4", camera=camera)

    async def stop(self, camera):
        """Return once the file is complete."""
        if recording := self.running.pop(camera, None):
            await asyncio.to_thread(recording.stop)

    async def close(self):
        await asyncio.gather(*map(self.stop, list(self.running)))

    def files(self):
        """Return all recordings, the newest first."""
        return sorted(self.folder.glob("*/*.mp4"), key=lambda file: file.name, reverse=True)


def describe_files(files):
    described = []
    for file in files:
        with contextlib.suppress(OSError):  # it may just have been deleted
            size = file.stat().st_size
            described.append(
                {"camera": file.parent.name, "file": file.name, "bytes": size, "seconds": length(file, size)}
            )
    return described


@functools.lru_cache(1000)
def length(file, size):
    """`size` is here so that a file that has grown is measured again."""
    with contextlib.suppress(av.FFmpegError), av.open(f"file:{file}") as video:
        return video.duration and video.duration / av.time_base
