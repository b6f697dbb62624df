"""Packets and their formats, in a form that outlives the connection, which PyAV's own don't."""

import re
from typing import Any, NamedTuple

import av

from streamflow.video.index.decoding import decode_packet
from streamflow.video.limits import MAX_FRAME_PIXELS

_IDR_SLICE = {"h264": re.compile(b"\0\0\1[\x25\x45\x65]"), "hevc": re.compile(b"\0\0\1[\x26\x28]")}
_SEQUENCE_HEADER = {
    "h264": re.compile(b"\0\0\1[\x27\x47\x67](.*?)\0\0[\0\1]", re.DOTALL),
    "hevc": re.compile(b"\0\0\1\x42(.*?)\0\0[\0\1]", re.DOTALL),
}
_HEADERS_BYTES = 4096  # of a keyframe, within which they lie
_PACKET_OVERHEAD = 200  # bytes of Python's objects


def copy_of(stream: Any) -> Any:
    """Return a stream with the same parameters, and a decoder of its own."""
    return av.open("-", "w", format="null").add_stream_from_template(stream, opaque=True)


def _depth(decoder: av.VideoCodecContext) -> int:
    """Return how many frames it holds back. Older PyAV tells only whether there are any."""
    return getattr(decoder, "reorder_depth", 2 * decoder.has_b_frames)


class StreamFormat:
    """What a muxer must know of a camera's video and sound. Packets of one format can go into one file."""

    def __init__(self, video: av.VideoStream, sound: av.AudioStream | None) -> None:
        self.video: av.VideoStream = copy_of(video)
        self.sound: av.AudioStream | None = sound and copy_of(sound)
        known = self.video.codec_context
        self.codec, self.size, self.reorder_depth = known.name, (known.width, known.height), _depth(known)
        self._has_start_codes = not (known.extradata or b"").startswith(b"\1")
        self._header: bytes | None = None

    def at_keyframe(self, data: bytes) -> "StreamFormat":
        """Return the format from this keyframe on. It is decoded only if its header is new, to learn its size."""
        pattern = _SEQUENCE_HEADER.get(self.codec) if self._has_start_codes else None
        found = pattern and pattern.search(data, 0, _HEADERS_BYTES)
        if self.size[0] and (not found or found[1] == self._header):
            return self
        decoder = copy_of(self.video).codec_context
        decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_FRAME_PIXELS)}
        decode_packet(decoder, av.Packet(data))
        format = self
        if decoder.width and (decoder.width, decoder.height) != self.size:
            format = StreamFormat(self.video, self.sound)
            format.size = decoder.width, decoder.height
        format._header = found[1] if found else None
        format.reorder_depth = max(format.reorder_depth, _depth(decoder))
        return format

    def goes_on_from(self, last: "StreamFormat", keyframe: bytes) -> bool:
        """Return whether a new connection, which begins with `keyframe`, can go on in the file of the last one."""
        # The keyframe of an open group of pictures goes on counting frames, which puts them out of order after a cut.
        idr_slice = _IDR_SLICE.get(self.codec) if self._has_start_codes else None
        return self._identity() == last._identity() and (idr_slice is None or bool(idr_slice.search(keyframe)))

    def _identity(self) -> tuple[Any, ...]:
        sound = self.sound and self.sound.codec_context
        of_sound = sound and (sound.name, sound.sample_rate, sound.channels, sound.extradata)
        return self.codec, self.size, self.video.codec_context.extradata, of_sound


class KeptPacket(NamedTuple):
    data: bytes
    time_s: float  # when it is shown or heard
    length_s: float  # for a frame, the usual time between frames
    format: StreamFormat
    is_sound: bool = False
    key: bool = False  # a keyframe, and never sound
    begins: bool = False  # a connection
    taken: float = 0.0  # on the `time.monotonic` clock, for a frame

    @property
    def nbytes(self) -> int:
        return len(self.data) + _PACKET_OVERHEAD
