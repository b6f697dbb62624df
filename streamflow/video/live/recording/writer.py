"""The thread that writes for a camera, and the bounded queue before it."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from streamflow.video.live.recording.packets import KeptPacket

_TURN_S = 0.25  # waking for each packet would cost more than writing it


@dataclass
class WritingCounts:
    """Of one camera."""

    failed_saves: int = 0
    failed_recordings: int = 0
    recorded_frames: int = 0
    lost_frames: int = 0
    recording_error: str | None = None


class PacketWriter(ABC):
    """The camera's thread offers it packets, and never waits for the disk, unless it replays a file."""

    def __init__(self, label: str, most_bytes: int, *, holds_camera: bool) -> None:
        self.label = label
        self.thread = threading.Thread(target=self._run, name="streamflow-save", daemon=True)
        self.has_ended = False  # it takes no more packets
        self._most_bytes = most_bytes
        self._holds_camera = holds_camera
        self._changed = threading.Condition()
        self._packets: deque[KeptPacket | None] = deque()  # None is a break
        self._nbytes = 0
        self._joined = False  # whether the next frame can be decoded from those that it has
        self._deadline = math.inf  # at which it ends, if no packet has ended it

    @abstractmethod
    def offer(self, packet: KeptPacket) -> None: ...

    @abstractmethod
    def _run(self) -> None: ...

    def await_keyframe(self) -> None:
        self._joined = False

    def end(self) -> None:
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()

    def _put(self, packet: KeptPacket) -> bool:
        """Return False if there is no room."""
        with self._changed:
            while self._nbytes > self._most_bytes and not self.has_ended:
                self._changed.notify_all()
                if not self._holds_camera:
                    return False
                self._changed.wait()
            self._joined |= packet.key
            if self._joined and not self.has_ended:
                self._packets.append(packet)
                self._nbytes += packet.nbytes
        return True

    def _turns(self) -> Iterator[list[KeptPacket | None]]:
        """Yield what has come, if anything, a few times a second."""
        while True:
            with self._changed:
                if not self.has_ended and self._nbytes <= self._most_bytes:
                    self._changed.wait(_TURN_S)
                self.has_ended |= time.monotonic() >= self._deadline
                packets, nbytes, is_last = list(self._packets), self._nbytes, self.has_ended
                self._packets.clear()
            yield packets
            with self._changed:
                self._nbytes -= nbytes
                self._changed.notify_all()
            if is_last:
                return
