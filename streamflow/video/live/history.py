"""A camera's last packets, as they came, from which clips are saved without encoding anything."""

import threading
import time
from collections import deque
from pathlib import Path

import av

from streamflow.errors import OverloadedError
from streamflow.video.io.container import Packet
from streamflow.video.live.event_clip import EventClip, KeptPacket, StreamFormat, can_follow_a_cut

_JUMP_BACK_S, _JUMP_AHEAD_S = 2.0, 10.0  # beyond these, timestamps have started anew. B-frames go back a little
_MOST_B_FRAMES = 4
_MOST_CLIPS = 32  # each has a thread and an open file


class PacketHistory:
    """Holds whole groups of pictures, on one line of time that runs on through outages. One thread adds to it."""

    def __init__(self, name: str, keep_s: float, most_bytes: int) -> None:
        self.nbytes = 0
        self._name = name
        self._keep_s = keep_s
        self._most_bytes = most_bytes
        self._lock = threading.RLock()  # a finalizer may close it from within
        self._groups: deque[list[KeptPacket]] = deque()  # each begins with a keyframe
        self._clips: list[EventClip] = []
        self._closed = False
        self._format: StreamFormat | None = None
        self._latest_s = 0.0
        self._idle_since: float | None = None  # None while the reader is busy with a packet, and time stands still
        self._joined = False  # whether this connection has sent a keyframe
        self._offset_s: float | None = None  # from this connection's timestamps to our time
        self._group: list[KeptPacket] | None = None  # that the next packet belongs to, if it is kept

    def connect(self) -> None:
        self._joined, self._offset_s, self._group = False, None, None

    def add(self, packet: Packet, stream: av.VideoStream, stamp_s: float | None, interval_s: float) -> None:
        """Add a packet that the stream's decoder has just seen. Call `rest` before waiting for the next."""
        begins, key = not self._joined, packet.is_keyframe
        if begins and not (key and stream.codec_context.width):
            return
        if key:
            last = self._format if not begins or can_follow_a_cut(packet, stream) else None
            self._joined, self._format = True, StreamFormat.of(stream, last)
        assert self._format is not None
        self._format.reorder_depth = max(self._format.reorder_depth, stream.codec_context.reorder_depth)
        with self._lock:
            time_s = (self._now_s() if begins else self._latest_s) + interval_s
            if stamp_s is not None:
                if self._offset_s is None or not -_JUMP_BACK_S < stamp_s + self._offset_s - time_s < _JUMP_AHEAD_S:
                    # RTSP's first packet has no timestamp, and B-frames may yet come between it and this one.
                    time_s += _MOST_B_FRAMES * interval_s * bool(self._format.reorder_depth and not key)
                    self._offset_s = time_s - stamp_s
                time_s = stamp_s + self._offset_s
            self._latest_s, self._idle_since = max(self._latest_s, time_s), None
            kept = KeptPacket(bytes(packet), time_s, interval_s, key, begins, self._format)
            for clip in self._clips and self.clips():
                clip.offer(kept)
            if not self._closed:
                self._keep(kept)

    def rest(self) -> None:
        self._idle_since = self._idle_since or time.monotonic()

    def save(self, path: Path, before_s: float, after_s: float) -> EventClip:
        with self._lock:
            if len(self.clips()) >= _MOST_CLIPS:
                raise OverloadedError(f"{_MOST_CLIPS} clips of {self._name!r} are being saved: let some end first")
            now_s = self._now_s()
            groups = list(self._groups) if self._latest_s >= now_s - before_s else []
            first = max((at for at, group in enumerate(groups) if group[0].time_s <= now_s - before_s), default=0)
            if groups and max(packet.time_s for packet in groups[first]) < now_s - before_s:
                first += first + 1 < len(groups)  # the clip begins in an outage
            clip = EventClip(self._name, path, now_s + after_s, after_s, 2 * self._most_bytes)
            for group in groups[first:]:
                for packet in group:
                    clip.offer(packet)
            if not groups or groups[-1] is not self._group:
                clip.await_keyframe()
            if self._closed or not after_s:
                clip.end()
            clip.thread.start()
            self._clips.append(clip)
            return clip

    def clips(self) -> list[EventClip]:
        """Return the clips that are being written."""
        with self._lock:
            self._clips = [clip for clip in self._clips if clip.thread.is_alive()]
            return self._clips

    def close(self, *, forget: bool) -> None:
        """No more packets will come, so the clips end with what they have."""
        with self._lock:
            self._closed = True
            for clip in self._clips:
                clip.end()
            if forget:
                self._groups, self._group, self.nbytes = deque(), None, 0

    def _now_s(self) -> float:
        since = self._idle_since
        return self._latest_s + (0.0 if since is None else time.monotonic() - since)

    def _keep(self, packet: KeptPacket) -> None:
        groups = self._groups
        if packet.key:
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
