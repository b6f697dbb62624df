"""Continuous recording of one camera."""

import logging
import math
import time
from concurrent.futures import Future

from streamflow.video.live.recording.files import FileSeries, PacketFile, why_unwritten
from streamflow.video.live.recording.folder import RecordingFolder
from streamflow.video.live.recording.packets import KeptPacket
from streamflow.video.live.recording.writer import PacketWriter, WritingCounts

_SILENCE_S, _LONGEST_STOP_S = 1.0, 10.0  # for which a stop waits for frames that are still on their way
_TIDY_S = 5.0

_log = logging.getLogger("streamflow")


class Recorder(PacketWriter):
    """Whatever goes wrong, it counts the frames that are lost, and goes on in a new file at the next keyframe."""

    def __init__(
        self,
        camera: str,
        folder: RecordingFolder,
        segment_s: float,
        counts: WritingCounts,
        most_bytes: int,
        holds: bool,
    ) -> None:
        super().__init__(f"recording the camera {camera!r}", most_bytes, holds_camera=holds)
        self.done = Future[None]()
        self._camera, self._folder, self._counts = camera, folder, counts
        self._series = FileSeries(lambda first: folder.new_file(camera, first), self._on_close, segment_s)
        self._stopped_at = math.inf
        self._is_losing = False
        self._next_tidying = 0.0

    def offer(self, packet: KeptPacket) -> None:
        if packet.taken > self._stopped_at:
            return self.end()
        if self._stopped_at < math.inf and not packet.is_sound:
            self._deadline = min(time.monotonic() + _SILENCE_S, self._stopped_at + _LONGEST_STOP_S)
        if not self._put(packet) and not self._is_losing:
            self.break_off()
            self._is_losing = True
            self._fail("the disk is slower than the camera.")
        elif self._is_losing and self._joined:
            self._is_losing = False
        if self._is_losing and not packet.is_sound:
            self._counts.lost_frames += 1

    def break_off(self) -> None:
        """Complete the file, since what comes next doesn't go on from it."""
        with self._changed:
            if self._joined:
                self._packets.append(None)
            self._joined = False

    def stop(self, *, at_once: bool) -> None:
        """End with the last frame that the camera has taken by now, which may still lie in a buffer."""
        self._stopped_at = min(self._stopped_at, now := time.monotonic())
        self._deadline = now + _SILENCE_S
        if at_once or not (self._joined or self._is_losing):
            self.end()

    def _run(self) -> None:
        try:
            self._folder.find_older(self._camera)
            for packets in self._turns():
                for packet in packets:
                    self._write(packet)
                if time.monotonic() > self._next_tidying:
                    self._tidy()
            self._write(None)
            self._tidy()
        finally:
            self.end()
            self.done.set_result(None)

    def _write(self, packet: KeptPacket | None) -> None:
        series, counts, is_frame = self._series, self._counts, packet is not None and not packet.is_sound
        try:
            series.close() if packet is None else series.add(packet)
        except Exception as error:
            self._fail(why_unwritten(error))
            counts.recorded_frames += is_frame
            while series.files:
                file = series.files.pop(0)
                lost = max(0, file.frames - file.abandon())
                counts.recorded_frames, counts.lost_frames = counts.recorded_frames - lost, counts.lost_frames + lost
                self._folder.note_closed(self._camera, file)
            self._next_tidying = 0.0
            return
        if is_frame and not series.files:
            counts.lost_frames += 1
        elif is_frame:
            counts.recorded_frames += 1
            if counts.recording_error and series.files[-1].exists and not self._is_losing:
                counts.recording_error = None

    def _on_close(self, file: PacketFile) -> None:
        self._folder.note_closed(self._camera, file)
        self._next_tidying = 0.0

    def _tidy(self) -> None:
        self._folder.delete_old()
        self._next_tidying = time.monotonic() + _TIDY_S

    def _fail(self, cause: str) -> None:
        level = logging.DEBUG if cause == self._counts.recording_error else logging.ERROR
        _log.log(level, "The recording of camera %r loses frames: %s", self._camera, cause)
        self._counts.failed_recordings += 1
        self._counts.recording_error = cause
