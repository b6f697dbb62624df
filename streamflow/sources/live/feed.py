"""The head of a live pipeline: a mailbox for each camera, whose turn it is, and how many frames may be under way."""

import functools
import math
import threading
import time
from collections import deque
from typing import NamedTuple

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import LANE_END, ROUND, VALUE, Envelope, Kind, Lane, Sample
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head
from streamflow.engine.stats.counters import State
from streamflow.errors import VideoError
from streamflow.sources.live.branch import Branch, BranchCounts
from streamflow.sources.live.camera import Camera, CameraReader
from streamflow.sources.live.camera_set import CameraSet
from streamflow.sources.live.mailbox import ClipMaking, Mailbox

_OVER = ("ended", "failed")
_WITH_ITS_TRACKER = 4  # the most frames of a camera in stages such as `stateful`, except for "latest", which has one


class Places(NamedTuple):
    """For a branch that drops. A place holds a round: one clip, or the clips of one batch."""

    number: int
    size: int
    timeout_s: float | None  # after which a round goes on that is not full


class _Receipt:
    """Counts a clip once, whatever the stages make of it."""

    counted = False

    def __init__(self, counts: BranchCounts, taken: float) -> None:
        self.counts = counts
        self.taken = taken


class LiveFeed(Head):
    """A branch that blocks sends all its clips. One that drops has a fixed number of places for rounds under way.

    A mark follows each round through the stages. When the consumer comes to it, the place is free for the next.
    """

    def __init__(
        self, context: StageContext, cameras: CameraSet, branch: Branch, making: ClipMaking, places: Places
    ) -> None:
        super().__init__(context.counters, *context.fused)
        self._counters = context.run.counters
        self._busy_lanes = context.run.busy_lanes
        self._most_busy = 1 if branch.keeps_latest else _WITH_ITS_TRACKER
        self._cameras = cameras
        self._branch = branch
        self._making = making
        self._places = places
        self._wake = Signal()
        self._lock = cameras.lock
        self._room = threading.Condition(cameras.lock)
        self._mailboxes: dict[Camera, Mailbox] = {}  # the least recently served first
        self._ended_lanes: list[Lane] = []
        self._position = 0
        self._over = self._stopped = self._winds_down = False
        self._has_asked = self._consumer_waits = self._may_end = False
        self._under_way: deque[list[_Receipt]] = deque()
        self._owed = 0  # clips that the last of those rounds still lacks
        self._deadline: float | None = None  # for that round's end

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._wake = wake
        with self._lock:
            if not self._stopped:
                self._cameras.connect(self._branch, self)

    def wind_down(self) -> None:
        with self._lock:
            self._winds_down, self._deadline = True, None
            for mailbox in self._mailboxes.values():
                mailbox.seal()
        self._wake.set()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._cameras.disconnect(self._branch, self)

    def threads(self) -> dict[threading.Thread, str]:
        return self._cameras.ending_threads()

    def open(self, reader: CameraReader) -> None:
        mailbox = Mailbox(reader, self._branch, self._making, self.stages, self._lock, self._room, self._on_change)
        self._mailboxes[reader.camera] = mailbox
        self._may_end |= reader.camera.state in _OVER
        mailbox.counts.oldest_frame = functools.partial(self._oldest_frame, mailbox)
        if not self._winds_down:
            reader.listen(mailbox)

    def close(self, reader: CameraReader) -> None:
        if (mailbox := self._mailboxes.pop(reader.camera, None)) is not None:
            mailbox.close()
            mailbox.counts.oldest_frame = None
            self._on_change(mailbox)

    def demand(self) -> Envelope | None:
        with self._lock:
            was_waiting, self._has_asked, self._consumer_waits = self._consumer_waits, True, True
            if self.straight_to is not None and (mailbox := self._next_in_turn()):
                self._consumer_waits = False
                self.stages[0].clock.enter(State.STARVED)
                return self._take_from(mailbox)
            if not was_waiting:
                self._follow_consumer()
            return None

    def hand_over(self, envelope: Envelope) -> bool:
        with self._lock:
            if envelope.kind is not ROUND:
                self._consumer_waits = False
                return True
            self._under_way.popleft()
            self._follow_consumer()
            return False

    def take(self, most: int) -> list[Envelope]:
        if self._over:
            return []
        with self._lock:
            if self.straight_to is not None:
                chunk = []
            elif self._branch.drops and not self._winds_down:
                chunk = self._take_round()
            else:
                chunk = self._take_clips(most)
                self._room.notify_all()
            if not chunk and self._is_over():
                self._over, self._deadline = True, None
                return [] if self._winds_down else self._failure()
        return chunk

    @property
    def ended(self) -> bool:
        return self._over

    @property
    def starved(self) -> bool:
        """So that only waiting for cameras counts as its own time."""
        return self._branch.drops and not self._has_room()

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def _has_room(self) -> bool:
        if self.straight_to is not None:
            return self._consumer_waits
        return bool(self._owed) or (self._has_asked and len(self._under_way) < self._places.number)

    def _on_change(self, mailbox: Mailbox) -> None:
        self._may_end |= mailbox.camera.state in _OVER
        lane = mailbox.settle()
        if self.straight_to is not None and mailbox.clips:
            if self._consumer_waits:
                self.straight_to.readable.set()
            return
        if lane is not None and self.straight_to is None:
            self._ended_lanes.append(lane)
        if lane or not mailbox.clips or not self._branch.drops or self._has_room():
            self._wake.set()

    def _follow_consumer(self) -> None:
        has_room = self._has_room()
        if (has_room and self.straight_to is None and self._next_in_turn()) or (self._may_end and self._is_over()):
            self._wake.set()
        elif has_room:  # the next camera to post or to end does the waking
            self.stages[0].clock.enter(State.WORKING)

    def _take_round(self) -> list[Envelope]:
        if not self._owed:
            if not self._has_room() or (first := self._next_in_turn()) is None:
                return self._take_clips(0)
            _, self._owed, timeout_s = self._places
            self._under_way.append([])
            self._deadline = None if timeout_s is None else first.clips[0].arrival + timeout_s
        chunk, receipts = self._take_clips(self._owed), self._under_way[-1]
        clips = [envelope for envelope in chunk if envelope.kind is not LANE_END]
        receipts += (receipt for clip in clips for receipt in clip.sample.receipts)
        self._owed -= len(clips)
        if not self._owed or (self._deadline is not None and self._deadline <= time.monotonic()):
            chunk.append(self._end_round())
        return chunk

    def _end_round(self) -> Envelope:
        self._owed, self._deadline = 0, None
        return self._mark(ROUND)

    def _take_clips(self, most: int) -> list[Envelope]:
        """Return up to `most` clips, with the ends of their lanes among them."""
        chunk = [self._mark(LANE_END, lane) for lane in self._ended_lanes]
        self._ended_lanes.clear()
        while most and (mailbox := self._next_in_turn()):
            chunk.append(self._take_from(mailbox))
            most -= 1
            if lane := mailbox.settle():
                chunk.append(self._mark(LANE_END, lane))
        return chunk

    def _next_in_turn(self) -> Mailbox | None:
        """A camera whose tracker is still busy keeps its frames, where they hold up no other camera's."""
        if not self._branch.realtime:
            return self._next_in_time()
        for camera, mailbox in self._mailboxes.items():
            if mailbox.clips and self._busy_lanes.get(camera.name, 0) < self._most_busy:
                return mailbox
        return None

    def _next_in_time(self) -> Mailbox | None:
        """A replay goes by the frames' times, and then by the cameras' numbers, whichever thread is quicker."""
        boxes = self._mailboxes.values()
        ready = [box for box in boxes if box.clips]
        first = min(ready, key=lambda box: (box.clips[0].played_s, box.camera.number), default=None)
        if first is None:
            return None
        played_s = first.clips[0].played_s
        is_next = all(box.clips or box.reached_s >= played_s or _has_ended(box) for box in boxes)
        return first if is_next or self._winds_down else None

    def _take_from(self, mailbox: Mailbox) -> Envelope:
        camera, stages = mailbox.camera, self.stages
        self._mailboxes[camera] = self._mailboxes.pop(camera)  # to the back of the line
        lane, item, frames, nbytes, arrival, taken, decoding_s, _, seconds = mailbox.clips.popleft()
        sample = Sample(lane=lane, turn=next(mailbox.turns), receipts=(_Receipt(mailbox.counts, taken),))
        envelope = Envelope(item, self._position, taken, sample)
        envelope.frames, envelope.nbytes, mailbox.last_sent = frames, nbytes, taken
        self._position += 1
        if isinstance(item, Exception):
            stages[1].errors += 1
            return envelope.fail(item, stages[1].name, f"a frame of {camera.name}")
        item.first, mailbox.open_lane = lane is not mailbox.open_lane, lane
        own, chunk = stages[0].name, [envelope]
        seconds[own], mailbox.decoding_s = mailbox.decoding_s, 0.0
        for stage in stages:
            stage.count(chunk, seconds.get(stage.name, 0.0))
        if tracer := self._counters.tracer:
            start = arrival - decoding_s
            for stage in stages:
                spent = decoding_s if stage.name == own else seconds.get(stage.name, 0.0)
                tracer(stage.name, f"camera {camera.number}", start, spent, envelope.start)
                start += spent
        return envelope

    def _mark(self, kind: Kind, lane: Lane | None = None) -> Envelope:
        envelope = Envelope(None, self._position, time.monotonic(), Sample(lane=lane))
        envelope.kind = kind
        return envelope

    def _oldest_frame(self, mailbox: Mailbox) -> float:
        """Return when the oldest of a camera's frames that wait or are under way was taken."""
        with self._lock:
            times = [each.taken for round in self._under_way for each in round if each.counts is mailbox.counts]
            times += [mailbox.last_sent] * bool(self._busy_lanes.get(mailbox.camera.name))
            return min([*times, mailbox.clips[0].taken if mailbox.clips else math.inf])

    def _is_over(self) -> bool:
        """With no camera at all it waits for one to be added, and a consumer that is away may add one yet."""
        if self._winds_down:
            return not any(mailbox.clips for mailbox in self._mailboxes.values())
        if not self._mailboxes or (self._branch.drops and not self._consumer_waits):
            return False
        return all(map(_has_ended, self._mailboxes.values()))

    def _failure(self) -> list[Envelope]:
        for camera in self._mailboxes:
            if camera.error is not None:
                self.stages[0].errors += 1
                error = VideoError(camera.address.name, camera.error)
                envelope = self._mark(VALUE).fail(error, self.stages[0].name, f"reading the camera {camera.name!r}")
                return [self._end_round(), envelope] if self._owed else [envelope]
        return []


def _has_ended(mailbox: Mailbox) -> bool:
    return mailbox.camera.state in _OVER and not mailbox.clips


def note_delivery(envelope: Envelope, now: float) -> None:
    for receipt in envelope.sample.receipts:
        counts = receipt.counts
        counts.delivered += not receipt.counted
        counts.frame_age_s, receipt.counted = now - receipt.taken, True
