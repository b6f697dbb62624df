"""Recordings that are started and stopped one camera at a time."""

import asyncio
import logging
from pathlib import Path

import streamflow as sf

SEGMENT_S = 600


class Recorder:
    """Each recording is a branch of its own, so it has the camera's full rate however slow the detector is."""

    def __init__(self, cameras, folder):
        self.cameras, self.folder = cameras, Path(folder).absolute()
        self.tasks, self.errors = {}, {}  # by camera

    def is_recording(self, camera):
        return camera in self.tasks and not self.tasks[camera].done()

    def start(self, camera):
        if not self.is_recording(camera):
            self.errors.pop(camera, None)
            self.tasks[camera] = asyncio.create_task(self.record(camera))

    async def stop(self, camera):
        """Return once the file is complete."""
        self.errors.pop(camera, None)
        if task := self.tasks.pop(camera, None):
            task.cancel()
            await asyncio.wait([task])

    async def close(self):
        await asyncio.gather(*map(self.stop, list(self.tasks)))

    def newest(self, count=20):
        files = sorted(self.folder.glob("*/*.mp4"), key=lambda file: file.name, reverse=True)[:count]
        return [{"camera": file.parent.name, "file": file.name, "bytes": file.stat().st_size} for file in files]

    async def record(self, camera):
        folder = str(self.folder).replace("{", "{{").replace("}", "}}")
        pipeline = (
            self.cameras.branch(when_full="drop_oldest", buffer=50)
            | sf.filter(lambda clip: clip.path == camera, executor="inline")
            | sf.decode()
            | sf.write(folder + "/{camera}/{time}.mp4", SEGMENT_S)
        )
        try:
            async with pipeline.open() as clips:
                async for _ in clips:
                    pass
        except sf.StreamflowError as error:
            logging.error("The recording of %r has ended: %s", camera, error)
            self.errors[camera] = f"The recording has ended: {error}"
