"""The form of a video's first frame: from its headers where they are plain, else from the decoded frame."""

from contextlib import suppress
from typing import Any, NamedTuple

import av

from streamflow.video.index.bitstream import NalParser
from streamflow.video.index.codecs.parameter_sets import h264_sequences
from streamflow.video.index.model import SMALLEST_CROP, Margins
from streamflow.video.io.container import pixel_format_of
from streamflow.video.pixels.picture import UNSPECIFIED, Orientation, Picture

_FULL_RANGE = 2
_PICTURE_TIMING, _ORIENTATION, _OTHER_TRANSFER = 1, 47, 147  # messages that change what a decoder reports
_AV1_SEQUENCE, _AV1_DELIMITER = b"\x0a", b"\x12\x00"


class FrameForm(NamedTuple):
    width: int  # as stored, after the crop
    height: int
    pix_fmt: str
    transfer: int
    primaries: int
    orientation: Orientation = Orientation()
    crop: Margins | None = None
    interlaced: bool = False
    is_key: bool = True
    pixel_aspect: float | None = None  # these two are the stream's own word, where the decoder has not heard it
    reorder_depth: int = 0


def form_of_frame(frame: av.VideoFrame, margins: Margins | None) -> FrameForm:
    top, bottom, left, right = margins or (0, 0, 0, 0)
    left_over = min(frame.height - top - bottom, frame.width - left - right)
    crop = margins if margins and any(margins) and left_over >= SMALLEST_CROP else None
    shown = Picture.from_frame(crop.cut(frame) if crop else frame)
    return FrameForm(
        *(shown.frame.width, shown.frame.height, frame.format.name, shown.transfer, shown.primaries),
        *(shown.orientation, crop, frame.interlaced_frame, frame.key_frame),
    )


def form_by_headers(context: av.VideoCodecContext, nal: NalParser | None, packet: bytes) -> FrameForm | None:
    """Return what decoding the first packet would show, or None if there is any doubt of that."""
    codec, size = context.codec.canonical_name, (context.width, context.height)
    # Opening a container has FFmpeg read the parameter sets of HEVC, but not those of H.264.
    form = FrameForm(*size, pixel_format_of(context) or "", context.color_trc, context.color_primaries)
    if codec == "vp8":
        stated = (int.from_bytes(packet[at : at + 2], "little") for at in (6, 8))
        plain, form = packet[3:6] == b"\x9d\x01\x2a" and tuple(stated) == size, form._replace(pix_fmt="yuv420p")
    elif codec == "vp9":  # a keyframe of profile 0 that is shown
        sizes = int.from_bytes(packet[4:9]) >> 4
        plain = packet[:4] in (b"\x82\x49\x83\x42", b"\x83\x49\x83\x42")
        plain &= ((sizes >> 16 & 0xFFFF) + 1, (sizes & 0xFFFF) + 1) == size
        form = form._replace(pix_fmt="yuv420p")
    elif nal is None:
        return _av1_form(context, packet.removeprefix(_AV1_DELIMITER))
    else:
        head, telling = nal.head(packet), {_ORIENTATION, _OTHER_TRANSFER, *[_PICTURE_TIMING] * (codec == "hevc")}
        plain = head.starts_clean and nal.is_whole(packet) and telling.isdisjoint(nal.messages(packet))
        plain &= set(head.parameter_sets) <= set(nal.parameter_sets)
        if plain and codec == "h264":
            return _h264_form(form, nal, context.color_range == _FULL_RANGE)
    return form if plain and form.pix_fmt and min(size) > 0 else None


def _av1_form(context: av.VideoCodecContext, packet: bytes) -> FrameForm | None:
    if not packet.startswith(_AV1_SEQUENCE) or len(packet) < 2:
        return None
    parser: Any = av.CodecContext.create(context.name, "r")
    parser.extradata, parser.thread_count = packet[: 2 + packet[1]], 1  # the container's copy may be a draft
    with suppress(av.FFmpegError):
        parser.open()
    if not (format := pixel_format_of(parser)) or (parser.width, parser.height) != (context.width, context.height):
        return None
    return FrameForm(parser.width, parser.height, format, parser.color_trc, parser.color_primaries)


def _h264_form(form: FrameForm, nal: NalParser, full_range: bool) -> FrameForm | None:
    with suppress(ValueError):
        (sequence,) = h264_sequences(nal.parameter_sets)
        if sequence.may_have_fields or sequence[:3] != (form.width, form.height, 1):
            return None
        full_range = full_range if sequence.full_range is None else sequence.full_range
        primaries, transfer, _ = sequence.colors or (UNSPECIFIED,) * 3
        if pix_fmt := {8: "yuvj420p" if full_range else "yuv420p", 10: "yuv420p10le"}.get(sequence.bit_depth):
            return form._replace(
                pix_fmt=pix_fmt,
                transfer=transfer,
                primaries=primaries,
                pixel_aspect=float(sequence.pixel_aspect or 0) or None,
                reorder_depth=sequence.reorder_depth,
            )
    return None
