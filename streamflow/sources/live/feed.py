"""The head of a live pipeline: a mailbox for each camera, and whose turn it is."""

import threading
import time
from typing import NamedTuple

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import LANE_END, ROUND, VALUE, Envelope, Kind, Lane
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head
from streamflow.engine.stats.counters import State
from streamflow.errors import VideoError
from streamflow.sources.live.branch import Branch
from streamflow.sources.live.camera import Camera, CameraReader
from streamflow.sources.live.camera_set import CameraSet
from streamflow.sources.live.mailbox import ClipMaking, Mailbox
from streamflow.sources.live.rounds import Rounds


class RoundSettings(NamedTuple):
    size: int
    timeout_s: float | None
    drops_results: bool  # that have grown old on their way


class _Receipt:
    """Counts a clip once, whatever the stages make of it."""

    def __init__(self, mailbox: Mailbox, taken: float, first: bool) -> None:
        self.mailbox = mailbox
        self.taken = taken
        self.counted = False
        self._first = first
        self._offered = mailbox.counts.offered

    @property
    def dispensable(self) -> bool:
        return not self._first and self.mailbox.counts.offered > self._offered


class LiveFeed(Head):
    """A branch that drops sends its clips in rounds, so that they grow old in no queue. One that blocks sends all."""

    def __init__(
        self, context: StageContext, cameras: CameraSet, branch: Branch, making: ClipMaking, rounds: RoundSettings
    ) -> None:
        super().__init__(context.counters, *context.fused)
        self._counters = context.run.counters
        self._cameras = cameras
        self._branch = branch
        self._making = making
        self._settings = rounds
        self._rounds = Rounds(lambda: context.run.read_loads())
        self._wake = Signal()
        self._room = threading.Condition(cameras.lock)
        self._mailboxes: dict[Camera, Mailbox] = {}  # the least recently served first
        self._ended_lanes: list[Lane] = []
        self._position = 0
        self._over = self._stopped = False
        self._owed = 0  # clips that the open round still lacks
        self._deadline: float | None = None  # for that round's end, or else for the next one's beginning

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._wake = wake
        with self._room:
            if not self._stopped:
                self._cameras.connect(self._branch, self)

    def stop(self) -> None:
        with self._room:
            self._stopped = True
            self._cameras.disconnect(self._branch, self)

    def threads(self) -> dict[threading.Thread, str]:
        return self._cameras.ending_threads()

    def open(self, reader: CameraReader) -> None:
        mailbox = Mailbox(reader, self._branch, self._making, self.stages, self._room, self._on_change)
        self._mailboxes[reader.camera] = mailbox
        self._rounds.lanes = len(self._mailboxes)
        reader.listen(mailbox)

    def close(self, reader: CameraReader) -> None:
        if (mailbox := self._mailboxes.pop(reader.camera, None)) is not None:
            reader.leave(mailbox)
            mailbox.close()
            self._rounds.lanes = max(1, len(self._mailboxes))
            self._on_change(mailbox)

    def demand(self) -> None:
        if not self._rounds.consumer_waits:
            with self._room:
                self._rounds.ask(now := time.monotonic())
                self._follow_consumer(now)

    def hand_over(self, envelope: Envelope) -> bool:
        with self._room:
            rounds, now, wanted = self._rounds, time.monotonic(), False
            if envelope.kind is ROUND:
                rounds.finish(now)
            elif rounds.stale and self._is_dispensable(envelope):
                for receipt in envelope.receipts:
                    receipt.mailbox.count_drop()
            else:
                rounds.take(now)
                wanted = True
            self._follow_consumer(now)
            return wanted

    def take(self, most: int) -> list[Envelope]:
        if self._over:
            return []
        with self._room:
            if self._branch.drops:
                chunk = self._take_round()
            else:
                chunk = self._take_clips(most)[0]
                self._room.notify_all()
            if not chunk and self._is_over():
                self._over, self._deadline = True, None
                return self._failure()
        return chunk

    @property
    def ended(self) -> bool:
        return self._over

    @property
    def starved(self) -> bool:
        """So that only waiting for cameras counts as its own time."""
        if not self._branch.drops or self._owed:
            return False
        with self._room:
            opens_at = self._rounds.opens_at(now := time.monotonic())
        return opens_at is None or opens_at > now

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def _on_change(self, mailbox: Mailbox) -> None:
        if lane := mailbox.settle():
            self._ended_lanes.append(lane)
        awaited = not self._branch.drops or self._owed or self._rounds.opens_at(time.monotonic()) is not None
        if awaited or lane or not mailbox.clips:
            self._wake.set()

    def _follow_consumer(self, now: float) -> None:
        opens_at = None if self._owed else self._rounds.opens_at(now)
        if (opens_at is not None and self._next_in_turn()) or self._is_over():
            self._wake.set()
        elif opens_at is not None and opens_at <= now:  # the next camera to post or to end does the waking
            self.stages[0].clock.enter(State.WORKING)

    def _is_dispensable(self, envelope: Envelope) -> bool:
        receipts = envelope.receipts if self._settings.drops_results and envelope.kind is VALUE else ()
        return bool(receipts) and all(receipt.dispensable for receipt in receipts)

    def _take_round(self) -> list[Envelope]:
        now, timeout_s, opens = time.monotonic(), self._settings.timeout_s, not self._owed
        if opens:
            opens_at = self._rounds.opens_at(now) if self._next_in_turn() else None
            if opens_at is None or opens_at > now:
                self._deadline = opens_at
                return self._take_clips(0)[0]
            self._rounds.open(now)
            self._owed = self._settings.size
        chunk, arrivals = self._take_clips(self._owed)
        self._owed -= len(arrivals)
        if opens:
            self._deadline = None if timeout_s is None else min(arrivals) + timeout_s
        if not self._owed or (self._deadline is not None and self._deadline <= now):
            chunk.append(self._end_round(now))
        return chunk

    def _end_round(self, now: float) -> Envelope:
        self._rounds.close(now)
        self._owed, self._deadline = 0, None
        return self._mark(ROUND)

    def _take_clips(self, most: int) -> tuple[list[Envelope], list[float]]:
        """Return up to `most` clips, with the ends of their lanes among them, and when each clip arrived."""
        chunk = [self._mark(LANE_END, lane) for lane in self._ended_lanes]
        self._ended_lanes.clear()
        arrivals: list[float] = []
        while len(arrivals) < most and (mailbox := self._next_in_turn()):
            arrivals.append(mailbox.clips[0].arrival)
            chunk.append(self._take_from(mailbox))
            if lane := mailbox.settle():
                chunk.append(self._mark(LANE_END, lane))
        return chunk, arrivals

    def _next_in_turn(self) -> Mailbox | None:
        for mailbox in self._mailboxes.values():
            if mailbox.clips:
                return mailbox
        return None

    def _take_from(self, mailbox: Mailbox) -> Envelope:
        camera = mailbox.camera
        self._mailboxes[camera] = self._mailboxes.pop(camera)  # to the back of the line
        lane, item, frames, nbytes, arrival, taken, decoding_s, seconds = mailbox.clips.popleft()
        envelope = Envelope(item, self._position, taken)
        envelope.lane, envelope.frames, envelope.nbytes, envelope.turn = lane, frames, nbytes, next(mailbox.turns)
        self._position += 1
        if isinstance(item, Exception):
            self.stages[1].errors += 1
            return envelope.fail(item, self.stages[1].name, f"a frame of {camera.name}")
        item.first, mailbox.open_lane = lane is not mailbox.open_lane, lane
        envelope.receipts = (_Receipt(mailbox, taken, item.first),)
        own = self.stages[0].name
        seconds[own], mailbox.decoding_s = mailbox.decoding_s, 0.0
        for stage in self.stages:
            stage.count([envelope], seconds.get(stage.name, 0.0))
        if tracer := self._counters.tracer:
            start = arrival - decoding_s
            for stage in self.stages:
                spent = decoding_s if stage.name == own else seconds.get(stage.name, 0.0)
                tracer(stage.name, f"camera {camera.number}", start, spent, envelope.start)
                start += spent
        return envelope

    def _mark(self, kind: Kind, lane: Lane | None = None) -> Envelope:
        envelope = Envelope(None, self._position, time.monotonic())
        envelope.kind, envelope.lane = kind, lane
        return envelope

    def _is_over(self) -> bool:
        """With no camera at all it waits for one to be added, and a consumer that is away may add one yet."""
        if not self._mailboxes or (self._branch.drops and not self._rounds.consumer_waits):
            return False
        return all(box.camera.state in ("ended", "failed") and not box.clips for box in self._mailboxes.values())

    def _failure(self) -> list[Envelope]:
        for camera in self._mailboxes:
            if camera.error is not None:
                self.stages[0].errors += 1
                error = VideoError(camera.address.name, camera.error)
                envelope = self._mark(VALUE).fail(error, self.stages[0].name, f"reading the camera {camera.name!r}")
                return [self._end_round(time.monotonic()), envelope] if self._owed else [envelope]
        return []


def note_delivery(envelope: Envelope, now: float) -> None:
    for receipt in envelope.receipts:
        counts = receipt.mailbox.counts
        counts.delivered += not receipt.counted
        counts.frame_age_s, receipt.counted = now - receipt.taken, True
