"""From the packets of one connection to pictures with their numbers and times."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import av
import xxhash

from streamflow.errors import VideoError
from streamflow.video.index.decoding import decode_packet
from streamflow.video.io.container import Packet
from streamflow.video.limits import MAX_FRAME_PIXELS, NO_FRAME_THREADS
from streamflow.video.live.connection import Connector, Tracks
from streamflow.video.live.timing import CaptureClock, Pacer, RisingTimes, is_plausible
from streamflow.video.pixels.picture import UNSPECIFIED, Picture
from streamflow.video.pixels.planes import view

_LOOK_EVERY_S = 1.0

_log = logging.getLogger("streamflow")


class LiveFrame(NamedTuple):
    picture: Picture
    number: int  # among the frames of this connection
    time_s: float
    next_s: float | None  # the time of the next frame, in a file
    arrival: float  # on the `time.monotonic` clock
    taken: float  # when the camera took it, on that clock too
    captured_at: float  # the same in Unix seconds
    decoding_s: float


class Stillness:
    """Tells a frozen picture by keyframes that are exactly alike. The frames between them vary with the encoder."""

    def __init__(self) -> None:
        self._digest, self._looked, self._changed = 0, -math.inf, 0.0

    def after(self, keyframe: LiveFrame) -> float:
        """Return for how many seconds the picture has not changed."""
        if keyframe.arrival - self._looked >= _LOOK_EVERY_S:
            rows = view(keyframe.picture.frame.planes[0])
            last, self._digest, self._looked = self._digest, xxhash.xxh3_64_intdigest(rows.tobytes()), keyframe.arrival
            if self._digest != last:
                self._changed = self._looked
        return self._looked - self._changed


class Received(NamedTuple):
    packet: "Packet | None"  # None for the end, or a gap
    skipped: int  # packets before it that are not to be decoded
    came: float
    awaited: bool  # it did not lie ready in a buffer


class _Decoded(NamedTuple):
    picture: Picture
    number: int
    time_s: float
    stamp_s: float | None
    decoding_s: float


class PictureDecoder:
    """Gives each picture to `offer` when it is due. It may outlive its connection, and run on another thread."""

    def __init__(self, connector: Connector, tracks: Tracks, pacer: Pacer, offer: Callable[[LiveFrame], None]) -> None:
        settings, video = connector.settings, tracks.video
        self.failure: VideoError | None = None
        self.packets = self.pictures = 0
        self.sets_pace = True  # while the thread that decodes is the one that reads
        self._name, self._stop, self._settings = connector.address.name, connector.stop, settings
        self._pacer, self._offer = pacer, offer
        self._recorded, self._timed, self._sender = tracks.recorded, tracks.timed, tracks.sender
        self._paced = tracks.paced and settings.realtime
        self._time_base, self._pixel_aspect = float(video.time_base or 0), video.sample_aspect_ratio
        self._timeline, self._clock = RisingTimes(tracks.interval_s), CaptureClock(tracks.interval_s)
        self._decoder = decoder = video.codec_context
        decoder.thread_count = settings.threads
        decoder.thread_type = "SLICE" if decoder.name in NO_FRAME_THREADS else "AUTO"
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._like: Picture | None = None
        self._number, self._skipped = -1, 0
        self._held: _Decoded | None = None  # a file's frame waits for the next, whose time `fps` needs
        self._fruitless_since: float | None = None
        self._doubts_sender = False

    def decode(self, received: Received) -> None:
        if (packet := received.packet) is None:
            self._show(self._drain(), received, 0.0)
            if (held := self._held) is not None:
                self._held = None
                self._play(held, held.time_s + self._timeline.interval_s, received)
            self._fruitless_since = None
            return
        self.packets, self._skipped = self.packets + 1, self._skipped + received.skipped
        start = time.perf_counter()
        frames = decode_packet(self._decoder, packet) or []
        if self._settings.keyframes_only:  # or it waits for later ones, which might be shown first
            frames += self._drain()
        if frames:
            self._fruitless_since = None
            self._show(frames, received, (time.perf_counter() - start) / len(frames))
            return
        self._fruitless_since = self._fruitless_since or received.came
        self.note_no_picture(self._fruitless_since, received.came)

    def note_no_picture(self, since: float, now: float) -> None:
        if now - since > (patience_s := self._settings.connect_timeout_s + self._settings.read_timeout_s):
            self.failure = VideoError(self._name, f"data comes, but for {patience_s:g} s none of it made a picture.")

    def _drain(self) -> list[av.VideoFrame]:
        frames = decode_packet(self._decoder, None) or []
        self._decoder.flush_buffers()
        return frames

    def _show(self, frames: list[av.VideoFrame], received: Received, seconds: float) -> None:
        for frame in frames:
            like = self._like
            if like is None or (frame.height, frame.width) != (like.frame.height, like.frame.width):
                aspect = self._decoder.sample_aspect_ratio if like else self._pixel_aspect
                like = self._like = Picture.from_frame(frame, pixel_aspect=float(aspect or 1))
                picture = like
            else:  # asking each frame for its orientation would tie it in a cycle that only the garbage collector frees
                picture = Picture(frame, like.orientation, like.height, like.width, like.pixel_aspect)
            if picture.transfer == UNSPECIFIED:  # older PyAV's frames don't tell
                picture.transfer, picture.primaries = self._decoder.color_trc, self._decoder.color_primaries
            stamp_s = pts * self._time_base if self._timed and (pts := frame.pts) is not None else None
            time_s = self._timeline.place(stamp_s if self._timed else received.came, self._skipped)
            self._number, self._skipped, self.pictures = self._number + 1 + self._skipped, 0, self.pictures + 1
            decoded = _Decoded(picture, self._number, time_s, stamp_s, seconds)
            if not self._recorded or self._settings.keyframes_only:
                self._play(decoded, None, received)
                continue
            held, self._held = self._held, decoded
            if held is not None:
                self._play(held, time_s, received)

    def _play(self, decoded: _Decoded, next_s: float | None, received: Received) -> None:
        picture, number, time_s, stamp_s, seconds = decoded
        pacer, now = self._pacer, time.monotonic()
        if self._paced:
            self._stop.wait(pacer.wait_s(time_s, now))
            now = time.monotonic()
            if self.sets_pace:
                pacer.played(time_s, now)
        if self._stop.is_set():
            return
        if self._recorded:
            taken = pacer.due(time_s, now)
        else:
            taken = self._clock.place(stamp_s, now if self._paced else received.came, awaited=received.awaited)
        # Twice, since the thread may be switched out between the two clocks.
        to_unix = max(time.time() - time.monotonic(), time.time() - time.monotonic())
        captured_at = taken + to_unix
        if self._sender is not None and self._sender.start is not None and stamp_s is not None:
            captured_at = self._if_plausible(self._sender.start + stamp_s, captured_at)
        taken = min(now, captured_at - to_unix) if self._settings.realtime else now
        self._offer(LiveFrame(picture, number, time_s, next_s, now, taken, captured_at, seconds))

    def _if_plausible(self, claimed: float, estimate: float) -> float:
        if is_plausible(claimed, estimate):
            return claimed
        if not self._doubts_sender:
            self._doubts_sender = True
            message = "The clock of %s is %+.0f s from this machine's, so capture times are estimated. Set both by NTP."
            _log.warning(message, self._name, claimed - estimate)
        return estimate
