"""A camera's last packets, as they came, and those who write them to files."""

import threading
import time
from collections import deque
from pathlib import Path

import av

from streamflow.errors import OverloadedError
from streamflow.video.io.container import Packet
from streamflow.video.live.recording.event_clip import EventClip
from streamflow.video.live.recording.folder import RecordingFolder
from streamflow.video.live.recording.packets import KeptPacket, StreamFormat
from streamflow.video.live.recording.recorder import Recorder
from streamflow.video.live.recording.writer import PacketWriter, WritingCounts

_JUMP_BACK_S, _JUMP_AHEAD_S = 2.0, 10.0  # beyond these, timestamps have started anew. B-frames go back a little
_MOST_B_FRAMES = 4
_MOST_CLIPS = 32  # each has a thread and an open file


class PacketHistory:
    """Holds whole groups of pictures, on one line of time that runs on through outages. One thread adds to it.

    With `realtime` off, no time passes between packets, and a slow disk holds that thread up.
    """

    def __init__(
        self, name: str, keep_s: float, most_bytes: int, counts: WritingCounts | None = None, *, realtime: bool = True
    ) -> None:
        self.nbytes = 0
        self.writers: tuple[PacketWriter, ...] = ()
        self.recorders: tuple[Recorder, ...] = ()  # those of the writers
        self._name, self._keep_s, self._most_bytes, self._realtime = name, keep_s, most_bytes, realtime
        self._counts = counts or WritingCounts()
        self._lock = threading.RLock()  # a finalizer may close it from within
        self._groups: deque[list[KeptPacket]] = deque()  # each begins with a keyframe
        self._closed = False
        self._format: StreamFormat | None = None
        self._latest_s = 0.0
        self._idle_since: float | None = None  # None while the reader is busy with a packet, and time stands still
        self._group: list[KeptPacket] | None = None  # that the next packet belongs to, if it is kept

    def connect(self, video: av.VideoStream, sound: av.AudioStream | None, interval_s: float) -> None:
        self._declared = StreamFormat(video, sound)
        self._interval_s, self._sound_tick_s = interval_s, float((sound and sound.time_base) or 0)
        self._joined = False  # whether this connection has sent a keyframe
        self._offset_s: float | None = None  # from this connection's timestamps to our time
        self._sound_shift_s = 0.0  # for sound whose timestamps have nothing to do with the video's
        self._group = None

    def add(self, packet: Packet, stamp_s: float | None, taken: float) -> None:
        """Add a frame. Call `rest` before waiting for the next."""
        begins, key, interval_s, data = not self._joined, packet.is_keyframe, self._interval_s, bytes(packet)
        if key:
            self._declared = format = self._declared.at_keyframe(data)
            if begins and self._format is not None and format.goes_on_from(self._format, data):
                self._declared = self._format
            self._joined, self._format = bool(format.size[0]), self._declared
        if not self._joined:
            return
        with self._lock:
            time_s = (self._now_s() if begins else self._latest_s) + interval_s
            if stamp_s is not None:
                if self._offset_s is None or not -_JUMP_BACK_S < stamp_s + self._offset_s - time_s < _JUMP_AHEAD_S:
                    # RTSP's first packet has no timestamp, and B-frames may yet come between it and this one.
                    time_s += _MOST_B_FRAMES * interval_s * bool(self._declared.reorder_depth and not key)
                    self._offset_s = time_s - stamp_s
                time_s = stamp_s + self._offset_s
            self._latest_s, self._idle_since = max(self._latest_s, time_s), None
            self._pass_on(KeptPacket(data, time_s, interval_s, self._declared, False, key, begins, taken))

    def add_sound(self, packet: Packet) -> None:
        if self._offset_s is None or (stamp := packet.pts) is None:
            return
        with self._lock:
            time_s = stamp * self._sound_tick_s + self._offset_s
            if abs(time_s + self._sound_shift_s - self._now_s()) > _JUMP_AHEAD_S:
                self._sound_shift_s = self._now_s() - time_s
            length_s = (packet.duration or 0) * self._sound_tick_s
            self._pass_on(KeptPacket(bytes(packet), time_s + self._sound_shift_s, length_s, self._declared, True))

    def rest(self) -> None:
        if self._realtime and self._idle_since is None:
            self._idle_since = time.monotonic()

    def note_outage(self) -> None:
        for recorder in self.recorders:
            recorder.break_off()

    def save(self, path: Path, before_s: float, after_s: float) -> EventClip:
        with self._lock:
            if sum(isinstance(each, EventClip) for each in self._living_writers()) >= _MOST_CLIPS:
                raise OverloadedError(f"{_MOST_CLIPS} clips of {self._name!r} are being saved: let some end first")
            now_s, room = self._now_s(), 2 * self._most_bytes
            groups = list(self._groups) if self._latest_s >= now_s - before_s else []
            first = max((at for at, group in enumerate(groups) if group[0].time_s <= now_s - before_s), default=0)
            if groups and max(packet.time_s for packet in groups[first]) < now_s - before_s:
                first += first + 1 < len(groups)  # the clip begins in an outage
            clip = EventClip(self._name, path, now_s + after_s, after_s, self._counts, room, not self._realtime)
            self._start(clip, groups[first:], ends=not after_s)
            return clip

    def record(self, folder: RecordingFolder, segment_s: float, *, is_live: bool) -> Recorder:
        """Begin at the last keyframe, so that no frame from now on is missing."""
        with self._lock:
            recorder = Recorder(self._name, folder, segment_s, self._counts, 2 * self._most_bytes, not self._realtime)
            self._start(recorder, [self._group] if is_live and self._group else [], ends=False)
            return recorder

    def close(self, *, forget: bool) -> None:
        """No more packets will come, so the writers end with what they have."""
        self._closed = True
        for writer in self.writers:  # first, since one may be holding up the thread that has the lock
            writer.end()
        with self._lock:
            for writer in self.writers:
                writer.end()
            if forget:
                self._groups, self._group, self.nbytes = deque(), None, 0

    def _start(self, writer: PacketWriter, groups: list[list[KeptPacket]], *, ends: bool) -> None:
        for group in groups:
            for packet in group:
                writer.offer(packet)
        if not groups or groups[-1] is not self._group:
            writer.await_keyframe()
        if self._closed or ends:
            writer.end()
        writer.thread.start()
        self.writers += (writer,)
        self._living_writers()

    def _living_writers(self) -> tuple[PacketWriter, ...]:
        self.writers = tuple(writer for writer in self.writers if writer.thread.is_alive())
        self.recorders = tuple(each for each in self.writers if isinstance(each, Recorder) and not each.has_ended)
        return self.writers

    def _now_s(self) -> float:
        since = self._idle_since
        return self._latest_s + (0.0 if since is None else time.monotonic() - since)

    def _pass_on(self, packet: KeptPacket) -> None:
        for writer in self._living_writers() if packet.key and self.writers else self.writers:
            if not writer.has_ended:
                writer.offer(packet)
        groups = self._groups
        if packet.key and not self._closed:
            groups.append([])
            self._group = groups[-1]
        if self._group is None:
            return
        self._group.append(packet)
        self.nbytes += packet.nbytes
        oldest_s = self._latest_s - self._keep_s
        while self.nbytes > self._most_bytes or (len(groups) > 1 and groups[1][0].time_s <= oldest_s):
            self.nbytes -= sum(each.nbytes for each in groups.popleft())
        if not groups:
            self._group = None
