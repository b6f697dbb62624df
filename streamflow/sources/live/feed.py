"""The head of a live pipeline: a mailbox for each camera, and whose turn it is."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ROUND, Envelope
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head
from streamflow.errors import VideoError
from streamflow.sources.live.camera import Camera, CameraLane, CameraReader, ReadingSettings
from streamflow.video.live.stream import LiveFrame
from streamflow.video.request import DecodedClip

ARRIVAL = "arrival"  # the key in `extras`


class _Mailbox:
    reader: CameraReader

    def __init__(self) -> None:
        self.clips: deque[tuple[CameraLane, list[LiveFrame]]] = deque()
        self.last_lane: CameraLane | None = None  # of the last clip that was taken
        self.turns = itertools.count()
        self.counted_s = 0.0  # the reader's decoding time that the stage has been told of


class LiveFeed(Head):
    """On demand, clips leave their mailboxes only while the consumer waits, so they grow old in no queue."""

    def __init__(
        self,
        context: StageContext,
        settings: ReadingSettings,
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
        self._wake.set()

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
        reader, on_demand = mailbox.reader, self._on_demand
        with self._changed:
            while not on_demand and len(mailbox.clips) >= self._capacity and not reader.stopping.is_set():
                self._changed.wait()
            if reader.stopping.is_set():
                return
            mailbox.clips.append((lane, frames))
            if len(mailbox.clips) > self._capacity:
                mailbox.clips.popleft()
                lane.camera.drops += 1
                self.stages[0].drops += 1
            awaited = self._owed or not on_demand
        if awaited:
            self._wake.set()

    def _next_in_turn(self) -> Camera | None:
        return next((camera for camera, mailbox in self._mailboxes.items() if mailbox.clips), None)

    def _take_from(self, camera: Camera) -> Envelope:
        mailbox = self._mailboxes[camera] = self._mailboxes.pop(camera)  # to the back of the line
        lane, frames = mailbox.clips.popleft()
        first, mailbox.last_lane = lane is not mailbox.last_lane, lane
        pictures, numbers, times, arrivals, _ = map(list, zip(*frames, strict=True))
        clip = DecodedClip(pictures, times, numbers, camera.name, camera.number, first, {ARRIVAL: arrivals[-1]})
        envelope = Envelope(clip, self._position, arrivals[-1])
        envelope.lane, envelope.frames, envelope.nbytes = lane, len(frames), clip.nbytes
        envelope.turn = next(mailbox.turns)
        self._position += 1
        seconds = mailbox.reader.decoding_s - mailbox.counted_s  # dropped frames were decoded too
        mailbox.counted_s += seconds
        for stage in self.stages:
            stage.count([envelope], seconds if stage is self.stages[0] else 0.0)
        if tracer := self._counters.tracer:
            own_s = frames[-1].decoding_s
            tracer(self.stages[0].name, f"camera {camera.number}", arrivals[-1] - own_s, own_s, envelope.start)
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
