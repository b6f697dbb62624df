"""The PyAV back end: reach wanted frames with as little decoding as exactness allows."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import av
import numpy as np

from streamflow.errors import VideoError
from streamflow.video.decode.salvage import Salvager
from streamflow.video.index.bitstream import NalParser
from streamflow.video.index.decoding import decode_packet as decode_packet
from streamflow.video.index.decoding import frame_number, is_corrupt
from streamflow.video.index.decoding import primed_decoder as primed_decoder
from streamflow.video.index.model import NO_FRAME, DecoderSetup, VideoIndex
from streamflow.video.index.packets import PacketSource
from streamflow.video.index.timing import MAX_REORDER
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage
from streamflow.video.limits import rule_out_low_memory

# A new decoder faults in all its frame buffers, which takes as long as decoding two frames. So each thread keeps
# the last one that it closed, for the next file from the same encoder.
_spare = threading.local()


def quality_options(setup: DecoderSetup, quality: str) -> dict[str, str]:
    return {"skip_loop_filter": "all"} if quality == "fast" and setup.name in ("h264", "hevc") else {}


def strict_options(setup: DecoderSetup) -> dict[str, str]:
    """H.264's decoder flags the frames that it has patched up. Others would pass damage off as a frame."""
    return {} if setup.name == "h264" else {"err_detect": "explode"}


class PyAVFrames:
    """One run of a decoder over consecutive packets, started again at a keyframe when that is needed or cheaper.

    From the first sign that something is wrong, a `Salvager` gives the frames.
    """

    def __init__(self, storage: Storage, index: VideoIndex, threads: int, quality: str) -> None:
        self._name = storage.name
        self._index = index
        self._threads = threads
        self._quality = quality
        self._source = PacketSource(storage, index.packets)
        self._decoder: av.VideoCodecContext | None = None
        self._seek_cost = 1 if index.decoder.stateless and index.packets.direct else 4  # in packets decoded
        self._salvager = Salvager(self._source, index, quality_options(index.decoder, quality))
        self._salvaging = bool(index.losses)
        self._decoded = 0
        self._h264 = NalParser("h264", index.decoder.extradata) if index.decoder.name == "h264" else None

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
        return self._salvager.position if self._salvaging else max(self._passed, self._skipped_to)

    @property
    def decoded(self) -> int:
        return self._decoded + self._salvager.decoded

    @property
    def damaged(self) -> bool:
        return self._salvager.damaged

    @property
    def read_seconds(self) -> float:
        return self._source.seconds

    def frames(self, wanted: Sequence[int], final: bool) -> Iterator[av.VideoFrame]:
        try:
            given = 0
            for frame in () if self._salvaging else self._sound_frames(wanted, final):
                given += 1
                yield frame
            if given < len(wanted):
                self._salvaging = True
                self._drop_decoder()
            for number in wanted[given:]:
                if (salvaged := self._salvager.frame(number)) is None:
                    self._salvager.damaged = True
                    raise VideoError(self._name, f"frame {number} is damaged and can't be decoded.")
                yield salvaged
        except GeneratorExit:
            raise
        except BaseException as error:
            self._drop_decoder()
            self._source.close()
            if isinstance(error, av.FFmpegError):
                rule_out_low_memory(error)
                raise VideoError(self._name, f"its frames can't be decoded ({error.strerror}).") from error
            raise

    def close(self) -> None:
        setup = self._index.decoder
        if self._decoder is not None and setup.stateless and self._threads == 1:
            self._decoder.flush_buffers()
            _spare.decoders = {(setup, self._quality): self._decoder}
        self._drop_decoder()
        self._salvager.close()
        self._source.close()

    def _sound_frames(self, wanted: Sequence[int], final: bool) -> Iterator[av.VideoFrame]:
        """Yield the wanted frames, but none that damage may have touched, nor any after that."""
        index = self._index
        keys = (index.keyframes.searchsorted(wanted, "right") - 1).tolist()
        starts = index.key_packets[keys].tolist()
        packets = index.frame_packets[wanted]
        ends = np.maximum.accumulate(packets).tolist()
        # The last packet that is needed before the next seek. Draining there saves the packets that would
        # push the frame out, but ends the run.
        stop = ends[-1] if final else None
        stops: list[int | None] = []
        for at in reversed(range(len(wanted))):
            stops.append(stop if index.from_timestamps else None)
            if at and starts[at] > ends[at - 1] + self._seek_cost:
                stop = ends[at - 1]
        # A frame comes out before the later ones that it refers to, and their damage shows only when they do.
        earlier = (packets[:, None] - np.arange(MAX_REORDER + 1 if index.decoder.reorder_depth else 1)).clip(0)
        newest = np.maximum(index.packets.frames[earlier].max(axis=1), wanted).tolist()
        keep = set(wanted)
        if wanted[0] < self.position:
            self._end_run()
        for number, key, start, awaited in zip(wanted, keys, starts, newest, strict=True):
            decoded = any(each == number for each, _ in self._ready)
            if not decoded and (self._packets is None or start >= self._next_packet + self._seek_cost):
                self._seek(key)
            stop = stops.pop()
            while True:
                while self._ready and self._ready[0][0] < number:
                    self._ready.popleft()
                if self._packets is None or self._last_out >= awaited:
                    break
                if not self._feed(keep, wanted[-1], stop):
                    return
            if not self._ready or self._ready[0][0] != number:
                return
            self._passed = number + 1
            yield self._ready.popleft()[1]

    def _end_run(self) -> None:
        self._packets = None
        self._ready.clear()

    def _drop_decoder(self) -> None:
        self._end_run()
        self._decoder = None

    def _seek(self, key: int) -> None:
        self._end_run()
        setup, start = self._index.decoder, int(self._index.key_packets[key])
        if self._decoder is None and self._threads == 1:
            self._decoder = getattr(_spare, "decoders", {}).pop((setup, self._quality), None)
        if self._decoder is not None and setup.stateless:
            self._decoder.flush_buffers()
        else:
            options = quality_options(setup, self._quality) | strict_options(setup)
            self._decoder = primed_decoder(setup, self._source, start, self._threads, options)
        self._packets = self._source.starting_at(start)
        self._next_packet = start
        self._key = key
        self._unproven = key > 0 and self._index.from_timestamps
        self._passed = self._skipped_to = int(self._index.keyframes[key])
        self._last_out = self._passed - 1

    def _feed(self, keep: set[int], last: int, stop: int | None) -> bool:
        """Decode one more packet, or drain the decoder if no more are needed. Return whether all is well."""
        # The decoder is never put in a variable: a traceback would keep it, and its threads, alive.
        assert self._decoder is not None and self._packets is not None
        index, keyframe = self._index, self._index.keyframes.item(self._key)
        packet = next(self._packets, None) if stop is None or self._next_packet <= stop else None
        if packet is None:
            self._packets = None
        else:
            if index.decoder.may_skip:
                # A frame past the last wanted one is never skipped: the next call may ask for it.
                number = index.packets.frames.item(self._next_packet)
                skip = number < last and number not in keep
                if skip and self._h264:  # while it skips, that decoder says nothing of a packet that gave no frame
                    skip = self._h264.is_disposable(memoryview(packet))
                self._decoder.skip_frame = "NONREF" if skip else "DEFAULT"
                if skip and number >= self._skipped_to:
                    self._skipped_to = number + 1
            self._next_packet += 1
        frames = decode_packet(self._decoder, packet)
        if frames is None:
            # The frames just before an open GOP's keyframe are expected to fail after a seek.
            just_sought = self._key > 0 and self._last_out < keyframe
            if just_sought and packet is not None and index.packets.frames[self._next_packet - 1] < keyframe:
                return True
            # The salvager's decoder may be too forgiving to tell. With threads, the error is an earlier packet's.
            self._salvager.damaged = not just_sought or self._threads == 1
            return False
        self._decoded += len(frames)
        for frame in frames:
            number = frame_number(frame, index.packets.frames, index.frame_packets, self._last_out)
            if number < keyframe:
                continue
            if number <= self._last_out or is_corrupt(frame):
                self._salvager.damaged |= not self._unproven
                return False
            if self._unproven and (number != keyframe or not frame.key_frame):
                return False
            self._unproven = False
            self._last_out = number
            self._ready.append((number, frame))
        return True
