"""The first pass over a file: list its packets, decoding at most the first few."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import av
import numpy as np

from streamflow.errors import VideoError
from streamflow.video.index.bitstream import NAL_CODECS, NalParser, PacketHead, is_from_old_x264, is_hidden
from streamflow.video.index.codecs.first_frame import FrameForm, form_by_headers, form_of_frame
from streamflow.video.index.containers import matroska, mp4
from streamflow.video.index.containers.check import StructureCheck, container_margins, container_orientation, rare_check
from streamflow.video.index.containers.mp4_samples import SampleTable, sample_table
from streamflow.video.index.containers.walk import CUT_SHORT, FileBytes, StreamNumbers
from streamflow.video.index.model import DecoderSetup, Margins, held_back
from streamflow.video.index.timing import display_order
from streamflow.video.io.container import Demuxer, Packet, pixel_format_of
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_FRAME_PIXELS, rule_out_low_memory
from streamflow.video.pixels.picture import UNSPECIFIED, Orientation

_DEFAULT_RATE = 25.0
_HEADER_BYTES = 64  # the most that a container puts between a packet's reported offset and its data
_HEAD_BYTES = 4096
_MODERN_CODECS = (*NAL_CODECS, "vp8", "vp9", "av1")  # their bitstream tells the decoder all that it needs
_MP4_INDEX_CODECS = (*NAL_CODECS, "av1", "mjpeg", "prores")  # their packets need no look inside
_DECODING_TIMES_ONLY = ("avi", "asf")  # FFmpeg guesses their display times, and for H.264 a frame late
_SHOWS_SIDE_DATA = hasattr(av.Packet, "iter_sidedata")  # from PyAV 16 on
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
    orientation: Orientation | None  # None if only a decoded frame can tell

    offsets: list[int] = field(default_factory=list)
    data_offsets: list[int] | None = field(default_factory=list)  # None once a packet is not found whole in the file
    sizes: list[int] = field(default_factory=list)
    stamps: list[float] = field(default_factory=list)  # in ticks; NaN for none
    durations: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)  # decoded but never shown, as before an edit
    heads: list[PacketHead] = field(default_factory=list)  # as far as the packets were read

    first: FrameForm | None = None
    opening: list[int] = field(default_factory=list)  # the packets of the first frames out of the decoder
    from_old_x264: bool = False
    torn: bool = False  # the demuxer met a gap within a packet
    irregular: bool = False  # a sign that packets and frames are not one to one
    losses: list[str] = field(default_factory=list)

    @property
    def tick_s(self) -> float:
        return float(self.time_base)


def list_packets(file: FileBytes) -> PacketListing:
    """List the packets of any file, and decode until its first keyframe is out."""
    rule_out_low_memory()  # FFmpeg passes over failures while it probes a file
    with closing(Demuxer(file.storage)) as demuxer:
        return _list(file, demuxer, _decode_opening)


def list_plain_file(file: FileBytes) -> PacketListing | None:
    """List a plain MP4 or Matroska file, as a rule without decoding a frame. Return None for any other."""
    head = file.storage.read(0, 8)
    if head[4:] != b"ftyp" and not head.startswith(matroska.SIGNATURE):
        return None
    with closing(Demuxer(file.storage, probe=False, format="mov" if head[4:] == b"ftyp" else "matroska")) as demuxer:
        context = demuxer.stream.codec_context
        if context.codec.canonical_name not in _MODERN_CODECS:
            return None
        found = _list(file, demuxer, _examine_first)
        if found.first is None:
            return None
        if (depth := max(held_back(context), found.first.reorder_depth)) != found.decoder.reorder_depth:
            found.decoder = replace(found.decoder, reorder_depth=depth)
        if context.color_trc != UNSPECIFIED:  # older PyAV tells it only of the decoder, not of its frames
            found.transfer, found.primaries = context.color_trc, context.color_primaries
        own_aspect = found.first.pixel_aspect or context.sample_aspect_ratio
        found.pixel_aspect = float(demuxer.stream.sample_aspect_ratio or own_aspect or 1)
    return found if found.keys[:1] == [0] and found.stamps[0] == min(found.stamps) and found.first.is_key else None


def _list(
    file: FileBytes, demuxer: Demuxer, decode: Callable[[PacketListing, av.VideoStream, Packet], bool]
) -> PacketListing:
    storage, stream = file.storage, demuxer.stream
    found = _describe(demuxer, file)
    structure = StructureCheck(file, demuxer.format, StreamNumbers(stream.index, stream.id))
    table = sample_table(file, stream.id) if found.format == "mov" and not mp4.is_fragmented(file) else None
    indexed = _has_sound_index(found, table)
    if not _SHOWS_SIDE_DATA and _may_change_settings(found, table):
        found.irregular, found.data_offsets = True, None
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
            if opened and table and indexed:
                if _list_the_rest(found, table, file.size):
                    return found
                blank = True
                demuxer.blank_the_data()
    rule_out_low_memory()  # or packets may be missing
    if not found.sizes:
        raise VideoError(storage.name, "its video stream holds no frames, so it was probably cut short.")
    if blank and table:  # FFmpeg's parsers judge keyframes by the data
        found.keys = np.flatnonzero(np.isin(found.offsets, table.offsets[table.keys])).tolist()
    if not opened:
        _decode_opening(found, stream, None)
    if loss := _loss(found, storage, demuxer, structure, table, partial):
        found.losses.append(loss)
    return found


def _list_the_rest(found: PacketListing, table: SampleTable, file_size: int) -> bool:
    """Take all packets from an MP4's tables, if those are plain and FFmpeg has read the first ones alike."""
    offsets, sizes, seen = table.offsets, table.sizes, len(found.sizes)
    if table.stamps is None or table.descriptions != 1 or found.hidden or found.irregular:
        return False
    stamps = table.stamps + (found.stamps[0] - table.stamps.item(0))
    listed = offsets.tolist(), sizes.tolist(), stamps.tolist()
    if [each[:seen] for each in listed] != [found.data_offsets, found.sizes, found.stamps]:
        return False
    if offsets.min() < 0 or sizes.min() == 0 or offsets.max() > file_size or (offsets + sizes).max() > file_size:
        return False
    found.offsets, found.sizes, found.stamps = listed
    found.data_offsets, found.durations = found.offsets, table.durations.tolist()
    found.keys = np.flatnonzero(table.keys).tolist()
    return True


def read_heads(found: PacketListing, storage: Storage, numbers: Sequence[int]) -> Iterator[PacketHead]:
    """Yield the heads of these H.264 or HEVC packets, reading those that the listing passed over."""
    assert found.nal
    storage.expect([(found.offsets[n], min(found.sizes[n], _HEAD_BYTES)) for n in numbers if n >= len(found.heads)])
    for number in numbers:
        if number < len(found.heads):
            yield found.heads[number]
            continue
        offset, size = found.offsets[number], found.sizes[number]
        head = found.nal.head(storage.read(offset, min(size, _HEAD_BYTES)))
        yield head if len(head.slice_start) > 8 or size <= _HEAD_BYTES else found.nal.head(storage.read(offset, size))


def _describe(demuxer: Demuxer, file: FileBytes) -> PacketListing:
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
            pix_fmt=pixel_format_of(context),
            bits_per_coded_sample=context.bits_per_coded_sample,
            colorspace=context.colorspace,
            color_range=context.color_range,
            reorder_depth=held_back(context),
        ),
        time_base=Fraction(stream.time_base.numerator, stream.time_base.denominator)
        if stream.time_base
        else Fraction(1),
        transfer=context.color_trc,
        primaries=context.color_primaries,
        stated_rate=float(stream.guessed_rate or stream.average_rate or _DEFAULT_RATE),
        pixel_aspect=float(stream.sample_aspect_ratio or 1),
        nal=NalParser(codec, extradata) if codec in NAL_CODECS else None,
        margins=container_margins(file, demuxer.format, stream.id),
        orientation=container_orientation(file, demuxer.format, stream.id),
    )


def _has_sound_index(found: PacketListing, table: SampleTable | None) -> bool:
    """Return whether the container's own index lists the packets, so that they need not be read."""
    if table is None or found.codec not in _MP4_INDEX_CODECS:
        return False
    return found.codec != "av1" or not table.keys[:8].all()  # else the table of keyframes is missing


def _may_change_settings(found: PacketListing, table: SampleTable | None) -> bool:
    """Return whether packets may bring the decoder a palette or new settings beside their data."""
    in_container = found.format in ("flv", "nut") or (table is not None and table.descriptions > 1)
    return in_container or found.decoder.pix_fmt == "pal8"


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
    for side_data in packet.iter_sidedata() if _SHOWS_SIDE_DATA else ():
        if side_data.data_type in _DECODER_SIDE_DATA and bytes(side_data) != found.decoder.extradata:
            found.irregular = True
            found.data_offsets = None


def _look_inside(found: PacketListing, packet: Packet, number: int) -> None:
    if found.nal:
        found.heads.append(head := found.nal.head(memoryview(packet)))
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


def _examine_first(found: PacketListing, stream: av.VideoStream, packet: Packet) -> bool:
    found.opening.append(0)
    if found.orientation and not any(found.margins or ()) and not found.irregular:
        found.first = form_by_headers(stream.codec_context, found.nal, bytes(packet))
    if found.first and found.orientation:
        found.first = found.first._replace(orientation=found.orientation)
        return True
    copy: Packet = av.Packet(packet.size)  # without the flag that hides a frame before an edit
    copy.update(bytes(packet))
    for frame in (_decode(stream, copy) or _decode(stream, None))[:1]:
        found.first = form_of_frame(frame, found.margins)
    return True


def _decode_opening(found: PacketListing, stream: av.VideoStream, packet: "Packet | None") -> bool:
    """Decode one more packet, and return whether a frame at or after the first keyframe has come out."""
    if packet is not None:
        packet.pts, packet.dts = len(found.sizes) - 1, None
    for frame in _decode(stream, packet):
        found.first = found.first or form_of_frame(frame, found.margins)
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


def _loss(
    found: PacketListing,
    storage: Storage,
    demuxer: Demuxer,
    structure: StructureCheck,
    table: SampleTable | None,
    partial: bool,
) -> str | None:
    """Return how frames may have gone missing, given an MP4's `table` and whether the last packet is `partial`."""
    structure.go_to(math.inf)
    if not structure.walks and not _is_as_long_as_stated(found, demuxer):
        structure = rare_check(storage, demuxer)
    if structure.fault:
        return structure.fault
    if demuxer.damage:
        return f"the file can't be read to its end ({demuxer.damage}); the frames before that can."
    # A last one may only mark the end.
    if table and (empty := np.count_nonzero(np.trim_zeros(table.sizes, "b") == 0)):
        return f"{empty} of the frames that it lists have no data, and are not counted."
    if partial or _ends_early(found, demuxer, table):
        return CUT_SHORT
    stamps = np.array(found.stamps)
    torn = found.torn and display_order(stamps) is not None  # else it is two files joined
    if torn or len(found.sizes) < structure.video_packets or structure.skipped_bytes(storage, found.offsets, stamps):
        return "pieces of the file are missing, so some frames may be lost or damaged."
    return None


def _is_as_long_as_stated(found: PacketListing, demuxer: Demuxer) -> bool:
    """Return whether the packets fill, at an even pace, just the time that the header states."""
    stream, steps = demuxer.stream, np.diff(np.sort(found.stamps))
    if found.format == "nut" or not stream.duration or not len(steps):  # FFmpeg would take its length from its end
        return False
    step = steps.mean()
    return bool(steps.max() < 1.5 * step and abs(len(found.sizes) * step - stream.duration) < step / 2)


def _ends_early(found: PacketListing, demuxer: Demuxer, table: SampleTable | None) -> bool:
    stream = demuxer.stream
    if found.format == "mov":
        return table is not None and bool(table.sizes[table.offsets > demuxer.size - table.sizes].any())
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
