"""The head of a live pipeline: a mailbox for each camera, and whose turn it is."""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ROUND, Envelope
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head
from streamflow.engine.stats.counters import State
from streamflow.errors import VideoError
from streamflow.items import Clip
from streamflow.sources.live.camera import Camera, CameraLane, CameraReader, ReadingSettings
from streamflow.video.decode.clip_reader import convert_clip
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.stream import LiveFrame
from streamflow.video.request import DecodedClip

ARRIVAL = "arrival"  # the key in `extras`


class _Mail(NamedTuple):
    """A clip in a mailbox."""

    lane: CameraLane
    item: DecodedClip | Clip | Exception
    frames: int
    nbytes: int
    arrival: float
    decoding_s: float
    seconds: dict[str, float]  # that converting it took, by stage


class _Mailbox:
    reader: CameraReader

    def __init__(self) -> None:
        self.clips: deque[_Mail] = deque()
        self.last_lane: CameraLane | None = None  # of the last clip that was taken
        self.turns = itertools.count()
        self.counted_s = 0.0  # the reader's decoding time that the stage has been told of


class LiveFeed(Head):
    """On demand, clips leave their mailboxes only while the consumer waits, so they grow old in no queue."""

    def __init__(
        self,
        context: StageContext,
        settings: ReadingSettings,
        frames: FrameSettings | None,
        capacity: int,
        round_size: int,
        round_timeout_s: float | None,
        on_start: Callable[["LiveFeed"], None],
    ) -> None:
        super().__init__(context.counters, *context.fused)
        self.stopped = False
        self._counters = context.run.counters
        self._on_demand = context.output.on_demand
        self._round_size = round_size
        self._round_timeout_s = round_timeout_s
        self._settings = settings
        self._frames = frames
        self._capacity = capacity
        self._on_start = on_start
        self._wake = Signal()
        self._changed = threading.Condition(threading.RLock())  # a finalizer may stop the run from within
        self._mailboxes: dict[Camera, _Mailbox] = {}  # the least recently served first
        self._threads: dict[threading.Thread, str] = {}
        self._position = 0
        self._over = False
        self._owed = 0  # clips that the open round still lacks
        self._round_ends: float | None = None

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._wake = wake
        self._on_start(self)

    def open(self, camera: Camera) -> None:
        with self._changed:
            if self.stopped:
                return
            mailbox = self._mailboxes[camera] = _Mailbox()
            reader = mailbox.reader = CameraReader(
                camera, self._settings, lambda lane, frames: self._post(mailbox, lane, frames), self._wake.set
            )
            self._threads = {thread: label for thread, label in self._threads.items() if thread.is_alive()}
            self._threads[reader.thread] = f"reading the camera {camera.name!r}"
            reader.start()

    def close(self, camera: Camera) -> None:
        with self._changed:
            if (mailbox := self._mailboxes.pop(camera, None)) is not None:
                mailbox.reader.stop()
                mailbox.clips.clear()
                self._changed.notify_all()
        self._wake.set()

    def demand(self) -> None:
        with self._changed:
            self._owed = self._round_size
            has_work = self._next_in_turn() or self._all_have_ended()
        if has_work:  # or else the next camera to post or to end does the waking
            self._wake.set()
        else:
            self.stages[0].clock.enter(State.WORKING)

    def take(self, most: int) -> list[Envelope]:
        chunk: list[Envelope] = []
        on_demand, timeout_s = self._on_demand, self._round_timeout_s
        if self._over or (on_demand and not self._owed):
            return chunk
        with self._changed:
            most = self._owed if on_demand else most
            while len(chunk) < most and (camera := self._next_in_turn()):
                chunk.append(self._take_from(camera))
            if not on_demand:
                self._changed.notify_all()
            elif chunk or self._round_ends is not None:
                self._owed -= len(chunk)
                if self._round_ends is None and timeout_s is not None:
                    self._round_ends = min(envelope.arrival for envelope in chunk) + timeout_s
                if not self._owed or (self._round_ends is not None and self._round_ends <= time.monotonic()):
                    chunk.append(self._end_round())
            if not chunk and self._all_have_ended():
                self._over = True
                return self._failure()
        return chunk

    @property
    def ended(self) -> bool:
        return self._over

    @property
    def starved(self) -> bool:
        return self._on_demand and not self._owed  # so that only waiting for cameras counts as its own time

    @property
    def deadline(self) -> float | None:
        return self._round_ends

    def stop(self) -> None:
        with self._changed:
            self.stopped = True
            for camera in list(self._mailboxes):
                self.close(camera)

    def threads(self) -> dict[threading.Thread, str]:
        return dict(self._threads)

    def _post(self, mailbox: _Mailbox, lane: CameraLane, frames: list[LiveFrame]) -> None:
        reader, on_demand, mail = mailbox.reader, self._on_demand, self._prepare(lane, frames)
        with self._changed:
            while not on_demand and len(mailbox.clips) >= self._capacity and not reader.stopping.is_set():
                self._changed.wait()
            if reader.stopping.is_set():
                return
            mailbox.clips.append(mail)
            if len(mailbox.clips) > self._capacity:
                mailbox.clips.popleft()
                lane.camera.drops += 1
                self.stages[0].drops += 1
            awaited = self._owed or not on_demand
        if awaited:
            self._wake.set()

    def _prepare(self, lane: CameraLane, frames: list[LiveFrame]) -> _Mail:
        camera, last = lane.camera, frames[-1]
        pictures, numbers, times, _, _ = map(list, zip(*frames, strict=True))
        decoded = DecodedClip(pictures, times, numbers, camera.name, camera.number, False, {ARRIVAL: last.arrival})
        if self._frames is None:
            return _Mail(lane, decoded, len(frames), decoded.nbytes, last.arrival, last.decoding_s, {})
        began, seconds = time.perf_counter(), defaultdict[str, float](float)
        try:
            clip = convert_clip(decoded, self._frames, "", seconds, None)
        except Exception as error:
            return _Mail(lane, error, 0, 0, last.arrival, last.decoding_s, {})
        seconds[self.stages[1].name] = time.perf_counter() - began - sum(seconds.values())
        return _Mail(lane, clip, len(frames), clip.frames.nbytes, last.arrival, last.decoding_s, seconds)

    def _next_in_turn(self) -> Camera | None:
        for camera, mailbox in self._mailboxes.items():
            if mailbox.clips:
                return camera
        return None

    def _take_from(self, camera: Camera) -> Envelope:
        mailbox = self._mailboxes[camera] = self._mailboxes.pop(camera)  # to the back of the line
        lane, item, frames, nbytes, arrival, decoding_s, seconds = mailbox.clips.popleft()
        envelope = Envelope(item, self._position, arrival)
        envelope.lane, envelope.frames, envelope.nbytes, envelope.turn = lane, frames, nbytes, next(mailbox.turns)
        self._position += 1
        if isinstance(item, Exception):
            self.stages[1].errors += 1
            return envelope.fail(item, self.stages[1].name, f"a frame of {camera.name}")
        item.first, mailbox.last_lane = lane is not mailbox.last_lane, lane
        own = self.stages[0].name
        seconds[own] = mailbox.reader.decoding_s - mailbox.counted_s  # dropped frames were decoded too
        mailbox.counted_s += seconds[own]
        for stage in self.stages:
            stage.count([envelope], seconds.get(stage.name, 0.0))
        if tracer := self._counters.tracer:
            start = arrival - decoding_s
            for stage in self.stages:
                spent = decoding_s if stage.name == own else seconds.get(stage.name, 0.0)
                tracer(stage.name, f"camera {camera.number}", start, spent, envelope.start)
                start += spent
        return envelope

    def _end_round(self) -> Envelope:
        self._owed, self._round_ends = 0, None
        envelope = Envelope(None, self._position, time.monotonic())
        envelope.kind = ROUND
        return envelope

    def _all_have_ended(self) -> bool:
        """With no camera at all it waits for one to be added."""
        return bool(self._mailboxes) and all(camera.state in ("ended", "failed") for camera in self._mailboxes)

    def _failure(self) -> list[Envelope]:
        for camera in self._mailboxes:
            if camera.error is not None:
                self.stages[0].errors += 1
                error = VideoError(camera.address.name, camera.error)
                envelope = Envelope(None, self._position, time.monotonic())
                envelope.fail(error, self.stages[0].name, f"reading the camera {camera.name!r}")
                return [self._end_round(), envelope] if self._on_demand else [envelope]
        return []


def note_delivery(envelope: Envelope, now: float) -> None:
    for member in envelope.members or ():
        note_delivery(member, now)
    if not envelope.members and isinstance(lane := envelope.lane, CameraLane):
        lane.camera.delivered += 1
        lane.camera.frame_age_s = now - envelope.arrival
