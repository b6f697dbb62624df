"""Reading a camera's packets: all go into its history, and those that are wanted to its decoder."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from streamflow.errors import VideoError
from streamflow.video.io.container import Packet
from streamflow.video.live.connection import Connector, Tracks
from streamflow.video.live.pictures import LiveFrame, PictureDecoder, Received
from streamflow.video.live.recording.history import PacketHistory
from streamflow.video.live.timing import CaptureClock, Pacer, RisingTimes

_FASTEST_RECORDING, _FASTEST_PLAYLIST = 2.0, 1.25  # times real time. A playlist is late at many a segment
_AWAITED_S = 0.005  # a packet that takes longer to read was not in a buffer
_MOST_BEHIND, _MOST_BEHIND_LATEST = 500, 50  # packets that may wait to be decoded
_REORDERED_S = 1.0
_NAP_S = 0.2  # packets that nobody waits for cost less when several are read at once


class Audience(Protocol):
    wants_pictures: bool
    wants_only_latest: bool

    def note_packet(self, now: float, *, missed: bool) -> None:
        """A frame has come. One that is `missed` won't be decoded, since decoding is too far behind."""

    def offer(self, frame: LiveFrame) -> None: ...

    def interrupt(self) -> None:
        """The next picture does not go on from the last."""


class _Backlog:
    """Runs calls in order: at once, or from `detach` on in a thread of its own."""

    def __init__(self, name: str) -> None:
        self.thread: threading.Thread | None = None
        self.calls: deque[Callable[[], None] | None] = deque()
        self.failure: Exception | None = None
        self._name = name
        self._waiting = threading.Semaphore(0)

    def detach(self) -> None:
        thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        thread.start()
        self.thread = thread

    def submit(self, call: Callable[[], None] | None) -> None:
        if self.thread is not None:
            self.calls.append(call)
            self._waiting.release()
        elif call is not None:
            call()

    def _run(self) -> None:
        while self._waiting.acquire() and (call := self.calls.popleft()) is not None:
            try:
                call()
            except Exception as error:
                self.failure = error


class _Choice:
    """Which packets can be decoded. While nobody wants them, it keeps those that the next picture is built on."""

    def __init__(self, *, keyframes_only: bool, reorders: bool) -> None:
        self.waiting: deque[Received] = deque()
        self.counting_to: int | None = None  # the timestamp of a keyframe that must wait until its number is known
        self.until_keyframe = 0  # packets, if this group is as long as the last
        self._keyframes_only, self._reorders = keyframes_only, reorders
        self._is_whole = True  # none has been skipped since the keyframe
        self._skipped = self._since_keyframe = 0

    def takes(self, packet: Packet, key: bool, now: float, *, awaited: bool, has_room: bool) -> bool:
        waiting = self.waiting
        if key:
            self.until_keyframe, self._since_keyframe = self._since_keyframe, 0
        self.until_keyframe, self._since_keyframe = self.until_keyframe - 1, self._since_keyframe + 1
        # In an open group of pictures, frames that follow a keyframe are shown before it, and built on skipped ones.
        if self.counting_to is not None and not key and (packet.pts or 0) < self.counting_to:
            waiting[-1] = waiting[-1]._replace(skipped=waiting[-1].skipped + 1)
            return False
        if waiting and (key or len(waiting) >= _MOST_BEHIND) and self.counting_to is None:
            self._skipped += sum(1 + each.skipped for each in waiting)
            waiting.clear()
            self._is_whole = False
        self._is_whole = has_room and (key or (self._is_whole and not self._keyframes_only))
        self.counting_to = packet.pts if self._is_whole and self._skipped and self._reorders else None
        if self._is_whole:
            waiting.append(Received(packet, self._skipped, now, awaited))
        self._skipped = 0 if self._is_whole else self._skipped + 1
        return self._is_whole


class _PacketClock:
    """Tells when each packet was taken, and holds back those that come before they are due."""

    def __init__(self, tracks: Tracks, pacer: Pacer, connector: Connector) -> None:
        self.length_s = 0.0
        self._pacer = pacer if tracks.paced else None
        self._stop = connector.stop if connector.settings.realtime else None
        self._timeline, self._clock = RisingTimes(tracks.interval_s), CaptureClock(tracks.interval_s)
        self._newest_s, self._time_s = -math.inf, 0.0

    def place(self, stamp_s: float | None, now: float, *, awaited: bool, waits: bool) -> float:
        if (pacer := self._pacer) is None:
            return self._clock.place(stamp_s, now, awaited=awaited)
        if stamp_s is None or not -_REORDERED_S < stamp_s - self._newest_s <= 0:
            self._time_s = self._timeline.place(stamp_s)
            self._newest_s = -math.inf if stamp_s is None else stamp_s
            self.length_s = self._time_s + self._timeline.interval_s
        if waits and self._stop is not None:
            self._stop.wait(pacer.wait_s(self._time_s, now))
            pacer.played(self._time_s, time.monotonic())
        return pacer.due(self._time_s, now)


class LiveStream:
    """Connections to one address, one after the other, until the connector's `stop` is set.

    One thread reads and decodes, which costs least. Once the camera is recorded, decoding gets a thread of its own,
    so that neither busy cores nor a full pipeline can hold up the reading.
    """

    def __init__(self, connector: Connector, history: PacketHistory, audience: Audience, thread_name: str) -> None:
        self._connector = connector
        self._history = history
        self._audience = audience
        self._backlog = _Backlog(thread_name)
        self._replay: Pacer | None = None  # of a recording that has played to its end
        self._was_growing = False

    @property
    def decodes_as_it_reads(self) -> bool:
        return self._backlog.thread is None

    def read(self) -> None:
        """Return when a recording ends or `stop` is set. All else ends in a `VideoError`."""
        connector, backlog = self._connector, self._backlog
        with connector.connect() as tracks:
            was_growing, self._was_growing = self._was_growing, tracks.paced and not tracks.recorded
            if was_growing and tracks.recorded:
                return  # the playlist that was followed has been closed, and its frames are not played twice
            pacer = self._replay or Pacer(_FASTEST_RECORDING if tracks.recorded else _FASTEST_PLAYLIST)
            decoder = PictureDecoder(connector, tracks, pacer, self._audience.offer)
            clock, self._replay = _PacketClock(tracks, pacer, connector), None
            self._history.connect(tracks.video, tracks.sound, tracks.interval_s)
            try:
                has_begun = self._read_packets(tracks, decoder, clock)
            finally:
                self._cut(decoder)
                self._history.rest()
            if connector.stop.is_set():
                return
            if not has_begun or (backlog.thread is None and decoder.packets and not decoder.pictures):
                raise VideoError(connector.address.name, "it holds no frame that can be decoded.")
            if not tracks.recorded:
                raise VideoError(connector.address.name, "the stream has ended.")
            if connector.settings.realtime:
                connector.stop.wait(pacer.wait_s(clock.length_s, time.monotonic()))
            self._replay = pacer.after(clock.length_s)

    def finish(self) -> None:
        """Wait until every picture has been offered, or passed over after a stop."""
        self._backlog.submit(None)
        if self._backlog.thread is not None:
            self._backlog.thread.join()

    def _read_packets(self, tracks: Tracks, decoder: PictureDecoder, clock: _PacketClock) -> bool:
        """Return whether a keyframe came."""
        history, audience, backlog = self._history, self._audience, self._backlog
        settings, stop, sender = self._connector.settings, self._connector.stop, tracks.sender
        index, time_base = tracks.video.index, float(tracks.video.time_base or 0)
        choice = _Choice(keyframes_only=settings.keyframes_only, reorders=tracks.video.codec_context.has_b_frames)
        has_begun = False
        packets_in_nap = _NAP_S / tracks.interval_s
        began = asked = time.monotonic()
        for packet in tracks.packets:
            if stop.is_set():
                break
            if packet.stream_index != index:
                history.add_sound(packet)
                continue
            now, key, watched = time.monotonic(), packet.is_keyframe, audience.wants_pictures
            if sender is not None:
                sender.read(packet)
            # Before the first keyframe, some decoders paint what changed onto gray.
            if not (has_begun := has_begun or key or tracks.recorded):
                decoder.note_no_picture(began, now)
            else:
                if watched and history.recorders and settings.realtime and backlog.thread is None:
                    backlog.detach()
                inline, awaited = backlog.thread is None, now - asked > _AWAITED_S
                most_behind = _MOST_BEHIND_LATEST if audience.wants_only_latest else _MOST_BEHIND
                is_taken = choice.takes(packet, key, now, awaited=awaited, has_room=len(backlog.calls) < most_behind)
                stamp = packet.dts if (pts := packet.pts) is None else pts
                stamp_s = now if not tracks.timed else None if stamp is None else stamp * time_base
                waits = not (is_taken and watched and inline)  # or its picture does
                history.add(packet, stamp_s, clock.place(stamp_s, now, awaited=awaited, waits=waits))
                audience.note_packet(now, missed=watched and not is_taken and not settings.keyframes_only)
                if watched and choice.counting_to is None:
                    self._decode_all(decoder, choice.waiting)
                history.rest()
                is_idle = not watched or (settings.keyframes_only and choice.until_keyframe > packets_in_nap)
                if is_idle and awaited and tracks.can_wait:
                    time.sleep(_NAP_S)
            if (failure := decoder.failure or backlog.failure) is not None:
                backlog.failure = None
                raise failure
            asked = time.monotonic()
        if audience.wants_pictures:
            self._decode_all(decoder, choice.waiting)
        return has_begun

    def _decode_all(self, decoder: PictureDecoder, waiting: deque[Received]) -> None:
        while waiting:
            if waiting[0].skipped and not self._connector.settings.keyframes_only:
                self._cut(decoder)
            self._decode(decoder, waiting.popleft())

    def _decode(self, decoder: PictureDecoder, received: Received) -> None:
        if self._backlog.thread is None:
            decoder.decode(received)
        else:
            stop, decoder.sets_pace = self._connector.stop, False
            self._backlog.submit(lambda: None if stop.is_set() else decoder.decode(received))

    def _cut(self, decoder: PictureDecoder) -> None:
        self._decode(decoder, Received(None, 0, time.monotonic(), False))
        self._backlog.submit(self._audience.interrupt)
