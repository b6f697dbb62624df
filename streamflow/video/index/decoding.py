"""Decoding numbered packets with PyAV, which both a scan and a reader do."""

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.model import NO_FRAME, DecoderSetup
from streamflow.video.index.packets import PacketSource
from streamflow.video.io.container import Packet
from streamflow.video.limits import rule_out_low_memory


def decode_packet(decoder: av.VideoCodecContext, packet: "Packet | None") -> list[av.VideoFrame] | None:
    """Return the frames that come out, or None for damage, which a player would go on past."""
    try:
        return decoder.decode(packet)
    except av.FFmpegError as error:
        rule_out_low_memory(error, decoder.width * decoder.height)
        return None


def is_corrupt(frame: av.VideoFrame) -> bool:
    """Return whether the decoder had to patch a frame up because of damage."""
    if frame.is_corrupt:
        rule_out_low_memory(pixels=frame.width * frame.height)
    return frame.is_corrupt


def primed_decoder(
    setup: DecoderSetup, source: PacketSource, start: int, options: dict[str, str] | None = None
) -> av.VideoCodecContext:
    """Return a new decoder that is ready for packet number `start`."""
    first = next(source.starting_at(0)) if start and setup.needs_first_packet else None
    decoder = setup.create()
    decoder.options |= options or {}
    if first is not None:
        decode_packet(decoder, first)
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
