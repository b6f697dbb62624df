"""The video around an event."""

import asyncio
import logging
import math
import time
from collections.abc import Generator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from streamflow.errors import VideoError
from streamflow.video.live.recording.files import FileSeries, PacketFile, why_unwritten
from streamflow.video.live.recording.packets import KeptPacket
from streamflow.video.live.recording.writer import PacketWriter, WritingCounts

_SILENCE_S = 2.0  # for which a clip whose time is up still waits for late packets

_log = logging.getLogger("streamflow")


class SavedFiles(Future[list[Path]]):
    """A future that can be awaited too."""

    def __await__(self) -> Generator[Any, None, list[Path]]:
        return asyncio.wrap_future(self).__await__()


class EventClip(PacketWriter):
    """Takes packets up to the time `end_s`. If the camera is silent, it ends `wait_s` from now all the same."""

    def __init__(
        self, camera: str, path: Path, end_s: float, wait_s: float, counts: WritingCounts, most_bytes: int, holds: bool
    ) -> None:
        super().__init__(f"saving {path}", most_bytes, holds_camera=holds)
        self.path = path
        self.saved = SavedFiles()
        self.saved.set_running_or_notify_cancel()  # a caller who gives up waiting doesn't cancel it
        self._camera, self._end_s, self._counts = camera, end_s, counts
        self._deadline = math.inf if holds else time.monotonic() + wait_s
        self._paths: list[Path] = []
        self._overflowed = False

    def offer(self, packet: KeptPacket) -> None:
        if packet.time_s <= self._end_s:
            self._deadline = max(self._deadline, time.monotonic() + _SILENCE_S)
            if not self._put(packet):
                self._overflowed = True
                self.end()
        elif not packet.is_sound:
            self.end()

    def _run(self) -> None:
        series = FileSeries(self._new_file, lambda _: None, math.inf)
        try:
            for packets in self._turns():
                for packet in filter(None, packets):
                    series.add(packet)
            series.close()
            if not self._paths:
                raise VideoError(str(self.path), f"the camera {self._camera!r} sent no keyframe in that time.")
            if self._overflowed:
                raise VideoError(str(self.path), "the disk is slower than the camera, so the clip ends early.")
        except Exception as error:
            self.end()
            for file in series.files:
                file.abandon()
            self._counts.failed_saves += 1
            cause = why_unwritten(error)
            _log.error("The clip %s of camera %r was not saved whole: %s", self.path, self._camera, cause)
            self.saved.set_exception(VideoError(str(self.path), cause))
        else:
            self.saved.set_result(self._paths)

    def _new_file(self, first: KeptPacket) -> PacketFile:
        paths = self._paths
        paths.append(self.path.with_stem(f"{self.path.stem}.part{len(paths) + 1}") if paths else self.path)
        return PacketFile(paths[-1], first)
