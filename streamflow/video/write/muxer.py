"""Encoded frames, and the sound that goes with each, into a container of any format."""

import io
from fractions import Fraction
from typing import Any

import av

from streamflow.video.write.encoder import CLOCK, USUAL_RATE, EncodedFrame
from streamflow.video.write.sound import SoundTrack

_TICK = Fraction(1, CLOCK)


def _add_video(container: av.container.OutputContainer, first: EncodedFrame) -> Any:
    if hasattr(container, "add_mux_stream"):
        return container.add_mux_stream("h264", height=first.size[0], width=first.size[1])
    with av.open(io.BytesIO(first.data), "r", format="h264") as alone:  # before 17, PyAV can only copy a stream
        stream = container.add_stream_from_template(alone.streams.video[0], opaque=True)
    stream.codec_context.thread_count = 1
    return stream


class Muxer:
    """The first frame says which streams there are, and is at time 0."""

    def __init__(self, container: av.container.OutputContainer, first: EncodedFrame) -> None:
        self._container = container
        self._stream = _add_video(container, first)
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
