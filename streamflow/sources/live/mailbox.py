"""Where one camera's frames wait for one branch."""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from streamflow.engine.envelope import Lane
from streamflow.engine.stats.counters import StageCounters
from streamflow.items import Clip
from streamflow.sources.live.branch import Branch
from streamflow.sources.live.camera import CameraReader
from streamflow.sources.live.converting import LaneConverter, decoded_clip
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.pictures import LiveFrame
from streamflow.video.live.timing import Thinner
from streamflow.video.request import DecodedClip

_NOTABLE_HOLD_S = 2.0

_log = logging.getLogger("streamflow")


class ClipMaking(NamedTuple):
    """What a camera's thread does to its frames for a branch."""

    window: int
    step: int
    frames: FrameSettings | None  # if it converts them too


class Mail(NamedTuple):
    lane: Lane  # frames of one connection, and of one size
    item: DecodedClip | Clip | Exception
    frames: int
    nbytes: int
    arrival: float
    taken: float
    decoding_s: float
    played_s: float  # since the camera began, through all plays of a file
    seconds: dict[str, float]  # that converting it took, by stage


class Mailbox:
    """The camera's thread thins frames, makes clips of them and posts those. All else needs `lock`."""

    def __init__(
        self,
        reader: CameraReader,
        branch: Branch,
        making: ClipMaking,
        stages: list[StageCounters],
        lock: AbstractContextManager[Any],
        room: threading.Condition,
        on_change: Callable[["Mailbox"], None],
    ) -> None:
        self.camera = reader.camera
        self.blocks, self.keeps_latest = not branch.drops, branch.keeps_latest
        self.counts = branch.counts(self.camera)
        self.clips: deque[Mail] = deque()
        self.open_lane: Lane | None = None  # that clips have been taken of, and whose end has not been told
        self.turns = itertools.count()
        self.decoding_s = 0.0  # that the stage has not been told of. Dropped frames were decoded too
        self.fps = self.camera.fps.get(branch.number, branch.fps)
        self.last_sent = math.inf  # when the clip that was last taken from here was captured
        self.reached_s = -math.inf  # in a replay, every clip that is still to be posted has a later `played_s`
        self._reader = reader
        self._capacity = branch.capacity
        self._replays = not branch.realtime
        self._earlier_plays_s = self._play_s = 0.0
        self._making = making
        self._stages = stages
        self._lock, self._room = lock, room
        self._on_change = on_change
        self._closed = self._has_warned = False
        self._thread_s: float | None = None
        self._unposted_s = 0.0
        self._recent: deque[LiveFrame] = deque(maxlen=making.window)
        self._lane: Lane | None = None  # that is being filled
        self._size, self._to_go = (0, 0), 0
        self._converter: LaneConverter | None = None
        self._begin_anew()

    def offer(self, frame: LiveFrame) -> None:
        self._unposted_s += frame.decoding_s
        if self._thinner is None or self._thinner.keeps(frame.time_s, frame.next_s):
            size = frame.picture.height, frame.picture.width
            if (lane := self._lane) is None or size != self._size:  # a tracker's old coordinates mean nothing now
                lane = self._lane = Lane(self.camera.name, self.camera.name)
                self._size, self._to_go = size, self._making.window
                if self._making.frames is not None:
                    self._converter = LaneConverter(self.camera, self._making.frames, self._stages[1].name)
            self._recent.append(frame)
            self._to_go -= 1
            if not self._to_go:
                self._to_go = self._making.step
                self._post(self._make_mail(lane, frame))
        if self._replays:
            with self._lock:
                self.reached_s, self._play_s = self._played_s(frame), frame.next_s or frame.time_s + 1
                if not self._closed and not self.clips:
                    self._on_change(self)

    def miss(self) -> None:
        with self._lock:
            self.counts.offered += 1
            self._count_drops(1)

    def interrupt(self) -> None:
        with self._lock:
            self._begin_anew()
            if not self._closed:
                self._on_change(self)

    def seal(self) -> None:
        """Take no more frames, and keep those that wait."""
        self._reader.leave(self)
        self._closed = True
        self._room.notify_all()

    def close(self) -> None:
        self.seal()
        self._count_drops(0 if self.blocks else len(self.clips))
        self.clips.clear()

    def _count_drops(self, count: int) -> None:
        self.counts.drops += count
        self._stages[0].drops += count

    def settle(self) -> Lane | None:
        """Follow any change. Return the lane that has ended by it, if one has."""
        clips, lane = self.clips, self.open_lane
        if lane is None or (clips[0].lane is lane if clips else lane is self._lane and not self._closed):
            return None
        self.open_lane = None
        return lane

    def _played_s(self, frame: LiveFrame) -> float:
        return round(self._earlier_plays_s + frame.time_s, 6)  # so that frames of one moment tie

    def _begin_anew(self) -> None:
        self._thinner = Thinner(self.fps) if self.fps else None
        self._earlier_plays_s, self._play_s = self._earlier_plays_s + self._play_s, 0.0
        self._lane = None
        self._recent.clear()

    def _make_mail(self, lane: Lane, last: LiveFrame) -> Mail:
        timing = last.arrival, last.taken, last.decoding_s, self._played_s(last) if self._replays else 0.0
        if self._converter is None:
            decoded = decoded_clip(self.camera, self._recent)
            return Mail(lane, decoded, len(self._recent), decoded.nbytes, *timing, {})
        try:
            clip, seconds = self._converter.convert(last, f"{self.camera.number}/{self.counts.offered}")
        except Exception as error:
            return Mail(lane, error, 0, 0, *timing, {})
        return Mail(lane, clip, 1, clip.frames.nbytes, *timing, seconds)

    def _post(self, mail: Mail) -> None:
        thread_s = time.thread_time()
        with self._lock:
            if self.blocks and len(self.clips) >= self._capacity:
                self._wait_for_room()
            if self._closed:
                return
            self._stages[0].cpu_s += thread_s - (self._thread_s or thread_s)
            self.decoding_s += self._unposted_s
            self._thread_s, self._unposted_s = thread_s, 0.0
            self.counts.offered += 1
            self.clips.append(mail)
            if len(self.clips) > self._capacity:
                self.clips.popleft()
                self._count_drops(1)
            self._on_change(self)
        if self.blocks and not self._has_warned and not self._replays:
            self._warn_of_holding(mail)

    def _wait_for_room(self) -> None:
        since = self.counts.held_since = time.monotonic()
        self._room.wait_for(lambda: len(self.clips) < self._capacity or self._closed)
        self.counts.held_since = None
        self.counts.held_s += time.monotonic() - since

    def _warn_of_holding(self, mail: Mail) -> None:
        behind = self.counts.held_s > _NOTABLE_HOLD_S and time.monotonic() - mail.taken > _NOTABLE_HOLD_S
        if behind and len(self._reader.listeners) > 1:
            self._has_warned = True
            _log.warning(
                'A branch with when_full="block" is too slow, and holds up camera %r for the other branches too. '
                'Speed it up, or give it "drop_oldest".',
                self.camera.name,
            )
