"""Encoded frames, and the sound that goes with each, into a container of any format."""

from fractions import Fraction
from typing import Any

import av

from streamflow.video.write.encoder import CLOCK, USUAL_RATE, EncodedFrame
from streamflow.video.write.sound import SoundTrack

_TICK = Fraction(1, CLOCK)


class Muxer:
    """The first frame says which streams there are, and is at time 0."""

    def __init__(self, container: av.container.OutputContainer, first: EncodedFrame) -> None:
        self._container = container
        self._stream: Any = container.add_mux_stream("h264", height=first.size[0], width=first.size[1])
        self._stream.time_base = _TICK
        self._sound = first.sound and SoundTrack(container, first.sound.rate, len(first.sound.samples))
        self._first_tick = self._last_tick = first.tick

    def add(self, frame: EncodedFrame) -> None:
        packet = av.Packet(frame.data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, _TICK, frame.is_keyframe
        packet.pts = packet.dts = tick = frame.tick - self._first_tick
        packet.duration = frame.tick - self._last_tick or CLOCK // USUAL_RATE  # only the next frame would tell
        self._last_tick = frame.tick
        self._container.mux(packet)
        if self._sound and frame.sound:
            self._sound.add(frame.sound.samples, round(tick * frame.sound.rate / CLOCK))

    def close(self) -> None:
        try:
            if self._sound:
                self._sound.close()
        finally:
            self._container.close()
