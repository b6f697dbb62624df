"""The PyAV back end: reach wanted frames with as little decoding as exactness allows."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import av
import numpy as np

from streamflow.errors import VideoError
from streamflow.video.decode.runs import PacketRun, Place, goes_on, plan_runs
from streamflow.video.decode.salvage import Salvager
from streamflow.video.index.bitstream import NalParser
from streamflow.video.index.decoding import decode_packet, frame_number, is_corrupt, primed_decoder
from streamflow.video.index.model import NO_FRAME, DecoderSetup, VideoIndex
from streamflow.video.index.packets import PacketSource
from streamflow.video.index.timing import MAX_REORDER
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage
from streamflow.video.limits import rule_out_low_memory

_SPARE_DECODERS = 4

_per_thread = threading.local()


class SpareDecoders:
    """The last decoders that this thread's readers closed, for the next file from the same encoder.

    A new decoder faults in all its frame buffers, which takes as long as decoding two frames.
    """

    def __init__(self, kind: str, settings: Hashable) -> None:
        self._spare: deque[tuple[Hashable, Any]] = vars(_per_thread).setdefault(kind, deque(maxlen=_SPARE_DECODERS))
        self._settings = settings

    def take(self) -> Any:
        """Return one with these settings, or None. Those with others are let go."""
        while True:
            try:
                settings, decoder = self._spare.pop()
            except IndexError:
                return None
            if settings == self._settings:
                return decoder

    def put(self, decoder: Any) -> None:
        self._spare.append((self._settings, decoder))


def quality_options(setup: DecoderSetup, quality: str) -> dict[str, str]:
    return {"skip_loop_filter": "all"} if quality == "fast" and setup.name in ("h264", "hevc") else {}


def strict_options(setup: DecoderSetup) -> dict[str, str]:
    """H.264's decoder flags the frames that it has patched up. Others would pass damage off as a frame."""
    return {} if setup.name == "h264" else {"err_detect": "explode"}


class PyAVFrames:
    """One run of a decoder over consecutive packets, started again at a keyframe when that is needed or cheaper.

    From the first sign that something is wrong, a `Salvager` gives the frames.
    """

    def __init__(self, storage: Storage, index: VideoIndex, quality: str) -> None:
        self._name = storage.name
        self._index = index
        self._quality = quality
        self._source = PacketSource(storage, index.packets)
        self._decoder: av.VideoCodecContext | None = None
        self._spares = SpareDecoders("pyav", (index.decoder, quality))
        self._salvager = Salvager(self._source, index, quality_options(index.decoder, quality))
        self._salvaging = bool(index.losses)
        self._decoded = 0
        self._nal = NalParser(index.decoder.name, index.decoder.extradata)

        self._packets: Iterator[Packet] | None = None  # None when the decoder is drained
        self._next_packet = 0
        self._ready: deque[tuple[int, av.VideoFrame]] = deque()
        self._keyframe = 0  # that the run began at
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

    def frames(self, wanted: Sequence[int], final: bool, check_stop: Callable[[], None]) -> Iterator[av.VideoFrame]:
        try:
            given = 0
            for frame in () if self._salvaging else self._sound_frames(wanted, final, check_stop):
                given += 1
                yield frame
            if given < len(wanted):
                self._salvaging = True
                self._drop_decoder()
            for number in wanted[given:]:
                check_stop()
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
        if self._decoder is not None and self._index.decoder.stateless:
            self._decoder.flush_buffers()
            self._spares.put(self._decoder)
        self._drop_decoder()
        self._salvager.close()
        self._source.close()

    def _sound_frames(
        self, wanted: Sequence[int], final: bool, check_stop: Callable[[], None]
    ) -> Iterator[av.VideoFrame]:
        """Yield the wanted frames, but none that damage may have touched, nor any after that."""
        index, numbers = self._index, np.array(wanted, np.int64)
        # A frame comes out before the later ones that it refers to, and their damage shows only when they do.
        depth = np.arange(MAX_REORDER + 1 if index.decoder.reorder_depth else 1)
        earlier = (index.frame_packets[numbers, None] - depth).clip(0)
        newest = np.maximum(index.packets.frames[earlier].max(axis=1), numbers).tolist()
        keep, at = set(wanted), 0
        place = Place(self.position, self._next_packet, self._packets is None) if self._decoder else None
        for run in plan_runs(index, numbers, final=final):
            if at or not goes_on(index, place, run):
                self._seek(run)
            while at < len(wanted) and (number := wanted[at]) <= run.last:
                while True:
                    while self._ready and self._ready[0][0] < number:
                        self._ready.popleft()
                    if self._packets is None or self._last_out >= newest[at]:
                        break
                    check_stop()
                    if not self._feed(keep, wanted[-1], run):
                        return
                if not self._ready or self._ready[0][0] != number:
                    return
                self._passed, at = number + 1, at + 1
                yield self._ready.popleft()[1]

    def _drop_decoder(self) -> None:
        self._decoder = self._packets = None
        self._ready.clear()

    def _seek(self, run: PacketRun) -> None:
        self._ready.clear()
        setup, start = self._index.decoder, run.start
        if self._decoder is None:
            self._decoder = self._spares.take()
        if self._decoder is not None and setup.stateless:
            self._decoder.flush_buffers()
        else:
            options = quality_options(setup, self._quality) | strict_options(setup)
            self._decoder = primed_decoder(setup, self._source, start, options=options)
        self._packets = self._source.starting_at(start)
        self._next_packet = start
        self._unproven = run.keyframe > 0 and self._index.from_timestamps
        self._keyframe = self._passed = self._skipped_to = run.keyframe
        self._last_out = self._passed - 1

    def _is_disposable(self, packet: Packet) -> bool:
        """Return whether the decoder may leave a packet out, should it call itself no reference."""
        name, settings = self._index.decoder.name, self._index.decoder.extradata
        if name == "h264":  # while it skips, that decoder says nothing of a packet that gave no frame
            return self._nal.is_disposable(memoryview(packet))
        # In HEVC, a higher temporal layer may still refer to it.
        layers = settings[21] >> 3 & 7 if name == "hevc" and len(settings) > 21 and settings[0] == 1 else 1
        return layers == 1 or int.from_bytes(self._nal.head(memoryview(packet)).slice_start[1:2]) & 7 == layers

    def _feed(self, keep: set[int], last: int, run: PacketRun) -> bool:
        """Decode one more packet, or drain the decoder if no more are needed. Return whether all is well."""
        assert self._decoder is not None and self._packets is not None
        index, keyframe = self._index, self._keyframe
        packet = None if run.drains and self._next_packet > run.end else next(self._packets, None)
        if packet is None:
            self._packets = None
        else:
            if index.decoder.may_skip:
                # A frame past the last wanted one is never skipped: the next call may ask for it.
                number = index.packets.frames.item(self._next_packet)
                skip = number < last and number not in keep and self._is_disposable(packet)
                self._decoder.skip_frame = "NONREF" if skip else "DEFAULT"
                if skip and number >= self._skipped_to:
                    self._skipped_to = number + 1
            self._next_packet += 1
        frames = decode_packet(self._decoder, packet)
        if frames is None:
            # The frames just before an open GOP's keyframe are expected to fail after a seek.
            just_sought = keyframe > 0 and self._last_out < keyframe
            if just_sought and packet is not None and index.packets.frames[self._next_packet - 1] < keyframe:
                return True
            self._salvager.damaged = True  # its own decoder may be too forgiving to tell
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
