"""The first pass over a file: list its packets, decoding only the first few."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import av
import numpy as np

from streamflow.errors import VideoError
from streamflow.video.index.bitstream import NAL_CODECS, NalParser, PacketHead, is_from_old_x264, is_hidden
from streamflow.video.index.containers import matroska, mp4
from streamflow.video.index.containers.check import StructureCheck, container_margins
from streamflow.video.index.containers.walk import CUT_SHORT, FileBytes, StreamNumbers
from streamflow.video.index.model import DecoderSetup, Margins
from streamflow.video.index.timing import display_order
from streamflow.video.io.container import Demuxer, Packet
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_FRAME_PIXELS, rule_out_low_memory

_DEFAULT_RATE = 25.0
_HEADER_BYTES = 64  # the most that a container puts between a packet's reported offset and its data
_HEAD_BYTES = 4096
_MODERN_CODECS = (*NAL_CODECS, "vp8", "vp9", "av1")  # their bitstream tells the decoder all that it needs
_MP4_INDEX_CODECS = (*NAL_CODECS, "av1", "mjpeg", "prores")  # their packets need no look inside
_DECODING_TIMES_ONLY = ("avi", "asf")  # FFmpeg guesses their display times, and for H.264 a frame late
_DECODER_SIDE_DATA = ("palette", "new_extradata", "param_change")


@dataclass
class PacketListing:
    """What the container says of a video. Lists have one entry a packet."""

    format: str
    codec: str
    decoder: DecoderSetup
    time_base: Fraction
    transfer: int
    primaries: int
    stated_rate: float
    pixel_aspect: float
    nal: NalParser | None
    margins: Margins | None

    offsets: list[int] = field(default_factory=list)
    data_offsets: list[int] | None = field(default_factory=list)  # None once a packet is not found whole in the file
    sizes: list[int] = field(default_factory=list)
    stamps: list[float] = field(default_factory=list)  # in ticks; NaN for none
    durations: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)  # decoded but never shown, as before an edit
    heads: dict[int, PacketHead] = field(default_factory=dict)  # of keyframes and parameter sets only
    inspected: int = 0  # how many packets were looked into
    reordered: bool = False  # one of those is shown before an earlier one

    first_frame: av.VideoFrame | None = None
    opening: list[int] = field(default_factory=list)  # the packets of the first frames out of the decoder
    from_old_x264: bool = False
    torn: bool = False  # the demuxer met a gap within a packet
    irregular: bool = False  # a sign that packets and frames are not one to one
    losses: list[str] = field(default_factory=list)

    @property
    def tick_s(self) -> float:
        return float(self.time_base)


def list_packets(storage: Storage) -> PacketListing:
    """List the packets of any file, and decode until its first keyframe is out."""
    with closing(Demuxer(storage)) as demuxer:
        return _list(storage, demuxer, _decode_opening)


def list_plain_file(storage: Storage) -> PacketListing | None:
    """List a plain MP4 or Matroska file at the cost of one decoded frame. Return None for any other."""
    head = storage.read(0, 8)
    if head[4:] != b"ftyp" and not head.startswith(matroska.SIGNATURE):
        return None
    with closing(Demuxer(storage, probe=False)) as demuxer:
        context = demuxer.stream.codec_context
        if context.codec.canonical_name not in _MODERN_CODECS:
            return None
        found = _list(storage, demuxer, _decode_first)
        found.decoder = replace(found.decoder, reorder_depth=context.reorder_depth)
        found.pixel_aspect = float(demuxer.stream.sample_aspect_ratio or context.sample_aspect_ratio or 1)
    starts_plainly = found.keys[:1] == [0] and found.stamps[0] == min(found.stamps)
    return found if starts_plainly and found.first_frame and found.first_frame.key_frame else None


def _list(
    storage: Storage, demuxer: Demuxer, decode: Callable[[PacketListing, av.VideoStream, Packet], bool]
) -> PacketListing:
    found, stream = _describe(demuxer, storage), demuxer.stream
    structure = StructureCheck(storage, demuxer.format, StreamNumbers(stream.index, stream.id))
    listed = len(stream.index_entries)
    indexed = _has_sound_index(found, stream, storage)
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    opened = blank = partial = False
    for number, packet in enumerate(demuxer.packets()):
        partial = packet.is_corrupt
        if partial and (demuxer.format == "mov" or (demuxer.format == "flv" and found.nal)):
            break  # the decoder refuses a packet that is shorter than it says
        _list_packet(found, packet, number)
        structure.go_to(found.offsets[-1])
        if not blank:
            _look_inside(found, packet, number)
        if found.data_offsets is not None:
            _locate(found, packet, storage, search=not blank)
        if not opened:
            opened = decode(found, stream, packet)
            if opened and indexed:
                blank = True
                demuxer.blank_the_data()
    if not found.sizes:
        raise VideoError(storage.name, "its video stream holds no frames, so it was probably cut short.")
    if blank:  # FFmpeg's parsers judge keyframes by the data
        keys = {entry.pos for entry in stream.index_entries if entry.is_keyframe}
        found.keys = [number for number, offset in enumerate(found.offsets) if offset in keys]
    if not opened:
        _decode_opening(found, stream, None)
    if loss := _loss(found, demuxer, structure, listed, partial):
        rule_out_low_memory()
        found.losses.append(loss)
    return found


def read_heads(found: PacketListing, storage: Storage, numbers: Sequence[int]) -> Iterator[PacketHead]:
    """Yield the heads of these H.264 or HEVC packets, reading those that the listing passed over."""
    assert found.nal
    storage.expect([(found.offsets[n], min(found.sizes[n], _HEAD_BYTES)) for n in numbers if n not in found.heads])
    for number in numbers:
        offset, size = found.offsets[number], found.sizes[number]
        head = found.heads.get(number) or found.nal.head(storage.read(offset, min(size, _HEAD_BYTES)))
        yield head if head.has_picture or number in found.heads else found.nal.head(storage.read(offset, size))


def _describe(demuxer: Demuxer, storage: Storage) -> PacketListing:
    stream = demuxer.stream
    context = stream.codec_context
    codec, extradata = context.codec.canonical_name, context.extradata or b""
    try:
        tag = context.codec_tag
    except UnicodeDecodeError:
        tag = "\0" * 4
    return PacketListing(
        format=demuxer.format,
        codec=codec,
        decoder=DecoderSetup(
            name=context.name,
            extradata=extradata,
            tag=tag,
            width=context.width,
            height=context.height,
            pix_fmt=context.pix_fmt,
            bits_per_coded_sample=context.bits_per_coded_sample,
            colorspace=context.colorspace,
            color_range=context.color_range,
            reorder_depth=context.reorder_depth,
        ),
        time_base=stream.time_base or Fraction(1),
        transfer=context.color_trc,
        primaries=context.color_primaries,
        stated_rate=float(stream.guessed_rate or stream.average_rate or _DEFAULT_RATE),
        pixel_aspect=float(stream.sample_aspect_ratio or 1),
        nal=NalParser(codec, extradata) if codec in NAL_CODECS else None,
        margins=container_margins(storage, demuxer.format, stream.id),
    )


def _has_sound_index(found: PacketListing, stream: av.VideoStream, storage: Storage) -> bool:
    """Return whether the container's own index lists the packets, so that they need not be read."""
    if found.format != "mov" or not stream.frames or found.codec not in _MP4_INDEX_CODECS:
        return False
    if found.codec == "av1" and all(entry.is_keyframe for entry in stream.index_entries[:8]):
        return False  # the table of keyframes is missing
    return not mp4.is_fragmented(FileBytes(storage))


def _list_packet(found: PacketListing, packet: Packet, number: int) -> None:
    offset, stamp = packet.pos, packet.dts if found.format in _DECODING_TIMES_ONLY else packet.pts
    found.offsets.append(-1 if offset is None else offset)
    found.sizes.append(packet.size)
    found.stamps.append(np.nan if stamp is None else stamp)
    found.durations.append(packet.duration or 0)
    if packet.is_keyframe:
        found.keys.append(number)
    if packet.is_discard:
        found.hidden.append(number)
    if packet.is_corrupt:
        found.torn = found.irregular = True
    for side_data in packet.iter_sidedata():
        if side_data.data_type in _DECODER_SIDE_DATA and bytes(side_data) != found.decoder.extradata:
            found.irregular = True
            found.data_offsets = None


def _look_inside(found: PacketListing, packet: Packet, number: int) -> None:
    found.inspected += 1
    if found.nal:
        head = found.nal.head(memoryview(packet))
        if packet.is_keyframe or head.parameter_sets:
            found.heads[number] = head
        found.reordered |= head.reordered
        found.irregular |= not head.has_picture
        if number == 0:
            found.from_old_x264 = is_from_old_x264(bytes(packet))
    elif found.codec in ("vp8", "vp9") and is_hidden(found.codec, memoryview(packet)):
        found.hidden.append(number)


def _locate(found: PacketListing, packet: Packet, storage: Storage, *, search: bool) -> None:
    assert found.data_offsets is not None
    offset, shift = found.offsets[-1], 0
    if search and offset >= 0:
        shift = storage.read(offset, packet.size + _HEADER_BYTES).find(bytes(packet))
    if offset < 0 or shift < 0 or found.format in ("mpegts", "mpeg", "ogg"):
        found.data_offsets = None
    else:
        found.data_offsets.append(offset + shift)


def _decode_first(found: PacketListing, stream: av.VideoStream, packet: Packet) -> bool:
    copy: Packet = av.Packet(packet.size)  # without the flag that hides a frame before an edit
    copy.update(bytes(packet))
    found.first_frame = next(iter(_decode(stream, copy) or _decode(stream, None)), None)
    found.opening.append(0)
    return True


def _decode_opening(found: PacketListing, stream: av.VideoStream, packet: "Packet | None") -> bool:
    """Decode one more packet, and return whether a frame at or after the first keyframe has come out."""
    if packet is not None:
        packet.pts, packet.dts = len(found.sizes) - 1, None
    for frame in _decode(stream, packet):
        found.first_frame = found.first_frame or frame
        if frame.pts is None or not 0 <= frame.pts < len(found.sizes):
            found.irregular = True
            return True
        found.opening.append(frame.pts)
    if not found.opening or not found.keys:
        return False
    return not found.stamps[found.opening[-1]] < found.stamps[found.keys[0]]


def _decode(stream: av.VideoStream, packet: "Packet | None") -> list[av.VideoFrame]:
    try:
        return stream.decode(packet)
    except av.FFmpegError as error:
        rule_out_low_memory(error, stream.codec_context.width * stream.codec_context.height)
        return []


def _loss(found: PacketListing, demuxer: Demuxer, structure: StructureCheck, listed: int, partial: bool) -> str | None:
    """Return how frames may have gone missing, given how many the container `listed` and if the last is `partial`."""
    structure.go_to(math.inf)
    if structure.fault:
        return structure.fault
    if demuxer.damage:
        return f"the file can't be read to its end ({demuxer.damage}); the frames before that can."
    if found.format == "mov" and len(found.sizes) < listed:
        sizes = [entry.size for entry in demuxer.stream.index_entries[:listed]]
        if empty := np.count_nonzero(np.trim_zeros(np.array(sizes), "b") == 0):  # a last one may only mark the end
            return f"{empty} of the frames that it lists have no data, and are not counted."
    if partial or _ends_early(found, demuxer, listed):
        return CUT_SHORT
    stamps = np.array(found.stamps)
    torn = found.torn and display_order(stamps) is not None  # else it is two files joined
    if torn or len(found.sizes) < structure.video_packets or structure.skipped_bytes(found.offsets, stamps):
        return "pieces of the file are missing, so some frames may be lost or damaged."
    return None


def _ends_early(found: PacketListing, demuxer: Demuxer, listed: int) -> bool:
    stream = demuxer.stream
    if found.format == "mov":
        return any(entry.size for entry in stream.index_entries[len(found.sizes) : listed])
    if found.format == "yuv4mpegpipe":
        return found.offsets[-1] + found.sizes[-1] < demuxer.size
    if (
        found.format == "nut"
        and (duration := int(demuxer.container.duration or 0))
        and len(demuxer.container.streams) == 1
    ):
        return duration / av.time_base - (max(found.stamps) + max(found.durations)) * found.tick_s > 0.01
    if found.format == "matroska" and len(clock := stream.metadata.get("DURATION", "").split(":")) == 3:
        with suppress(ValueError):
            stated_s = (int(clock[0]) * 60 + int(clock[1])) * 60 + float(clock[2])
            return stated_s - (max(found.stamps) + max(found.durations)) * found.tick_s > 0.25
    return False
