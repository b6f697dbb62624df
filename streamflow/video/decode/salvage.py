"""Reading a damaged file so that each frame depends on the file alone.

A decoder hides damage with whatever it has at hand, which depends on where it began, what it skipped, its threads, and
what lay in its buffers. So here a frame is always what a new decoder on one thread gives, from the frame's keyframe,
with nothing skipped.
"""

from collections.abc import Iterator
from itertools import chain, islice

import av

from streamflow.video.index.decoding import decode_packet, frame_number, is_corrupt, primed_decoder
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.packets import PacketSource
from streamflow.video.pixels.filters import filtered

_Run = Iterator[tuple[int, av.VideoFrame]]


class Salvager:
    def __init__(self, source: PacketSource, index: VideoIndex, options: dict[str, str]) -> None:
        self.decoded = 0
        self.damaged = False
        self.position = 0
        self._source = source
        self._index = index
        self._options = options
        self._false_keys: set[int] = set()
        self._run: _Run | None = None
        self._key = 0  # which of the keyframes `_run` began at

    def frame(self, number: int) -> av.VideoFrame | None:
        """Return None if it can't be decoded."""
        run, self._run = self._run, None  # an exception ends it
        while True:
            key = self._true_key(int(self._index.keyframes.searchsorted(number, "right")) - 1)
            if run is None or key != self._key or number < self.position:
                run = self._decode(key)
            self._key, self.position = key, number
            if (frame := self._find(number, run)) is not None:
                self._run = run
                break
            if key not in self._false_keys:
                frame = self._try_harder(number, key)
                break
        self.position = number + 1
        return frame

    def close(self) -> None:
        self._run = None

    def _true_key(self, key: int) -> int:
        while key in self._false_keys:
            key -= 1
        return key

    def _try_harder(self, number: int, key: int) -> av.VideoFrame | None:
        # Damage in a later packet may have cost it, which a reader that stops sooner would never have met.
        frame = self._find(number, self._decode(key, end=int(self._index.frame_packets[number]) + 1))
        if frame is None and key:  # or the fault is the seek's
            frame = self._find(number, self._decode(key - 1))
        return frame

    def _find(self, number: int, run: _Run) -> av.VideoFrame | None:
        return next((frame if each == number else None for each, frame in run if each >= number), None)

    def _decode(self, key: int, end: int | None = None) -> _Run:
        """Yield the frames from `position` on, decoding from a keyframe up to packet `end`."""
        index = self._index
        start, keyframe = int(index.key_packets[key]), int(index.keyframes[key])
        decoder = primed_decoder(index.decoder, self._source, start, options=self._options)
        packets = islice(self._source.starting_at(start), None if end is None else max(end - start, 0))
        last, unproven = keyframe - 1, key > 0 and index.from_timestamps
        for packet in chain(packets, [None]):
            if (frames := decode_packet(decoder, packet)) is None:
                # The frames just before an open GOP's keyframe are expected to fail after a seek.
                self.damaged |= not key or packet is None or index.packets.frames.item(packet.pts or 0) >= keyframe
                continue
            self.decoded += len(frames)
            copies = []
            while frames:
                frame = frames.pop(0)
                number = frame_number(frame, index.packets.frames, index.frame_packets, last)
                if number <= last:
                    self.damaged |= number >= keyframe  # it came out of order
                    continue
                self.damaged |= is_corrupt(frame)
                if unproven and (number != keyframe or not frame.key_frame or frame.is_corrupt):
                    self._false_keys.add(key)
                    return
                last, unproven = number, False
                if number >= self.position:
                    # Old pixels show through holes, so the decoder gets its buffers back at once, whoever reads.
                    copies.append((number, filtered(frame, "copy")))
            frame = None  # type: ignore[assignment]
            yield from copies
        if unproven and end is None:
            self._false_keys.add(key)
