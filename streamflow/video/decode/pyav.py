"""The PyAV back end: reach wanted frames with as little decoding as exactness allows."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.video.decode.packets import PacketSource
from streamflow.video.index.model import NO_FRAME, DecoderSetup, VideoIndex
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage

# A new decoder faults in all its frame buffers, which takes as long as decoding two frames. So each thread keeps
# the last one that it closed, for the next file from the same encoder.
_spare = threading.local()


def decode_packet(decoder: av.VideoCodecContext, packet: "Packet | None") -> list[av.VideoFrame] | None:
    """Return the frames that come out, or None for damage, which a player would go on past."""
    try:
        return decoder.decode(packet)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        return None


def quality_options(setup: DecoderSetup, quality: str) -> dict[str, str]:
    return {"skip_loop_filter": "all"} if quality == "fast" and setup.name in ("h264", "hevc") else {}


def primed_decoder(
    setup: DecoderSetup, source: PacketSource, start: int, threads: int = 1, quality: str = "exact"
) -> av.VideoCodecContext:
    """Return a new decoder that is ready for packet number `start`."""
    decoder = setup.create(threads)
    decoder.options |= quality_options(setup, quality)
    if start and setup.needs_first_packet:
        decode_packet(decoder, next(source.starting_at(0)))
        decode_packet(decoder, None)
        decoder.flush_buffers()
    return decoder


def frame_number(
    frame: av.VideoFrame, packet_frames: NDArray[np.int64], frame_packets: NDArray[np.int64], previous: int
) -> int:
    """Return the number of a decoded frame, given that of the one before it, or NO_FRAME if it is never shown."""
    packet = frame.pts
    if packet is None or not 0 <= packet < len(packet_frames):
        return previous + 1
    number: int = packet_frames.item(packet)
    if NO_FRAME < number <= previous < len(frame_packets) - 1 and frame_packets[previous + 1] == packet:
        return previous + 1  # one packet gave several frames
    return number


class PyAVFrames:
    """One run of a decoder over consecutive packets, started again at a keyframe when that is needed or cheaper."""

    def __init__(self, storage: Storage, index: VideoIndex, threads: int, quality: str) -> None:
        self.decoded = 0
        self.damaged: bool = False
        self._name = storage.name
        self._index = index
        self._threads = threads
        self._quality = quality
        self._source = PacketSource(storage, index.packets)
        self._decoder: av.VideoCodecContext | None = None
        self._false_keys: set[int] = set()
        self._seek_cost = 1 if index.decoder.stateless and index.packets.direct else 4  # in packets decoded

        self._packets: Iterator[Packet] | None = None  # None when the run has ended
        self._next_packet = 0
        self._ready: deque[tuple[int, av.VideoFrame]] = deque()
        self._key = 0  # which of the keyframes the run began at
        self._unproven = False  # that keyframe has yet to come out whole
        self._last_out = NO_FRAME
        self._passed = 0  # frames before this were given or dropped
        self._skipped_to = 0  # frames before this may have been skipped

    @property
    def position(self) -> int:
        return max(self._passed, self._skipped_to)

    @property
    def read_seconds(self) -> float:
        return self._source.seconds

    def frames(self, wanted: Sequence[int], final: bool) -> Iterator[av.VideoFrame]:
        index = self._index
        keys = self._keys_before(wanted)
        starts = index.key_packets[keys].tolist()
        ends = np.maximum.accumulate(index.frame_packets[wanted]).tolist()
        # The last packet that is needed before the next seek. Draining there saves the packets that would
        # push the frame out, but ends the run.
        stop = ends[-1] if final else None
        stops: list[int | None] = []
        for at in reversed(range(len(wanted))):
            stops.append(stop if index.from_timestamps else None)
            if at and starts[at] > ends[at - 1] + self._seek_cost:
                stop = ends[at - 1]
        keep = set(wanted)
        if wanted[0] < self.position:
            self._end_run()
        for number, key, start in zip(wanted, keys, starts, strict=True):
            decoded = any(each == number for each, _ in self._ready)
            if not decoded and (self._packets is None or start >= self._next_packet + self._seek_cost):
                self._seek(key)
            yield self._reach(number, keep, wanted[-1], stops.pop())

    def close(self) -> None:
        self._end_run()
        if self._decoder is not None and self._index.decoder.stateless and self._threads == 1 and not self.damaged:
            self._decoder.flush_buffers()
            _spare.decoders = {(self._index.decoder, self._quality): self._decoder}
        self._decoder = None
        self._source.close()

    def _keys_before(self, numbers: Sequence[int]) -> list[int]:
        """Return which of the keyframes to start at for each of these frames."""
        keys: list[int] = (self._index.keyframes.searchsorted(numbers, "right") - 1).tolist()
        return [self._true_key(key) for key in keys] if self._false_keys else keys

    def _true_key(self, key: int) -> int:
        while key in self._false_keys:
            key -= 1
        return key

    def _end_run(self) -> None:
        self._packets = None
        self._ready.clear()

    def _seek(self, key: int) -> None:
        key = self._true_key(key)
        self._end_run()
        setup, start = self._index.decoder, int(self._index.key_packets[key])
        if self._decoder is None and self._threads == 1:
            self._decoder = getattr(_spare, "decoders", {}).pop((setup, self._quality), None)
        if self._decoder is not None and setup.stateless:
            self._decoder.flush_buffers()
        else:
            self._decoder = primed_decoder(setup, self._source, start, self._threads, self._quality)
        self._packets = self._source.starting_at(start)
        self._next_packet = start
        self._key = key
        self._unproven = key > 0 and self._index.from_timestamps
        self._passed = self._skipped_to = int(self._index.keyframes[key])
        self._last_out = self._passed - 1

    def _reach(self, target: int, keep: set[int], last: int, stop: int | None) -> av.VideoFrame:
        ready, retried = self._ready, False
        while True:
            while ready and ready[0][0] < target:
                ready.popleft()
            if ready and ready[0][0] == target:
                self._passed = target + 1
                return ready.popleft()[1]
            if not ready and self._packets is not None:
                try:
                    self._feed(keep, last, stop)
                except BaseException:
                    self._end_run()
                    self._source.close()
                    raise
            elif self._unproven:
                self._false_keys.add(self._key)
                self._seek(self._key)
            elif self._key and not retried and self._key == self._keys_before([target])[0]:
                retried = True  # the fault may be the seek's, not the file's
                self._seek(self._key - 1)
            else:
                self._passed = target + 1
                raise VideoError(self._name, f"frame {target} is damaged and can't be decoded.")

    def _feed(self, keep: set[int], last: int, stop: int | None) -> None:
        """Decode one more packet, or drain the decoder if no more are needed."""
        index, decoder = self._index, self._decoder
        assert decoder is not None and self._packets is not None
        packet = next(self._packets, None) if stop is None or self._next_packet <= stop else None
        if packet is None:
            self._packets = None
        else:
            if index.decoder.may_skip:
                # A frame past the last wanted one is never skipped: the next call may ask for it.
                number = index.packets.frames.item(self._next_packet)
                skip = number < last and number not in keep
                decoder.skip_frame = "NONREF" if skip else "DEFAULT"
                if skip and number >= self._skipped_to:
                    self._skipped_to = number + 1
            self._next_packet += 1
        frames = decode_packet(decoder, packet)
        if frames is None:
            # The frames just before an open GOP's keyframe are expected to fail after a seek.
            self.damaged |= not self._key or self._last_out >= index.keyframes[self._key]
            return
        self.decoded += len(frames)
        for frame in frames:
            number = frame_number(frame, index.packets.frames, index.frame_packets, self._last_out)
            if number <= self._last_out:
                self.damaged |= number >= index.keyframes[self._key]  # it came out of order
                continue
            if self._unproven:
                if number != index.keyframes[self._key] or not frame.key_frame or frame.is_corrupt:
                    self._end_run()
                    return
                self._unproven = False
            self.damaged |= frame.is_corrupt
            self._last_out = number
            self._ready.append((number, frame))
