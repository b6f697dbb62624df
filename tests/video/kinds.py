"""One small file of each kind that loaders misread. Frame n of each shows the number `first + n`."""

import math
import struct
from typing import NamedTuple

import av

from tests.footage import make_video

FRAMES = 40
BEFORE_FFMPEG_8 = av.library_versions["libavformat"][0] < 62
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:"
OPEN_GOP = {"x264-params": "open-gop=1:min-keyint=12"}
REFRESH = {"x264-params": "intra-refresh=1"}
HEVC_OPEN_GOP = {"x265-params": X265 + "open-gop=1:bframes=4:b-adapt=0"}
PADDED = {"crf": "-1", "x264-params": "bitrate=500:vbv-maxrate=500:vbv-bufsize=25:filler=1"}  # 2.5 kB a frame
B_FRAMES = {"bf": "2", "qmax": "4"}


class Kind(NamedTuple):
    make: object
    first: int = 0
    count: int = FRAMES


def encoded(**settings):
    return Kind(lambda path: make_video(path, FRAMES, **settings))


def remux(source, path, change=lambda number, packet: None, **settings):
    """Copy the packets of `source`, after `change` has seen each. It returns False to leave one out."""
    with av.open(source) as reading, av.open(path, "w", **settings) as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0])
        for number, packet in enumerate(reading.demux(video=0)):
            if packet.size and change(number, packet) is not False:
                packet.stream = stream
                writing.mux(packet)
    return path


def turned(path, degrees, mirrored=False):
    """Write a rotation into an MP4's track header, which older PyAV can't."""
    cos, sin = (round(65536 * part(math.radians(degrees))) for part in (math.cos, math.sin))
    data, across = bytearray(path.read_bytes()), -1 if mirrored else 1
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, across * cos, -sin, 0, across * sin, cos)
    path.write_bytes(data)
    return path


def changed(change, *, source="source.mp4", first=0, count=FRAMES, **settings):
    def make(path):
        return remux(make_video(path.with_name(source), FRAMES, **settings), path, change)

    return Kind(make, first, count)


def shifted(seconds):
    def change(number, packet):
        shift = round(seconds / packet.time_base)
        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift

    return change


def in_pairs(number, packet):
    packet.pts = packet.dts = number // 2 * 2 * packet.duration


def in_decoding_order(number, packet):
    packet.pts = packet.dts = number * packet.duration


def joined(second_size):
    def make(path):
        half = FRAMES // 2
        first = make_video(path.with_name("first.ts"), half)
        second = make_video(path.with_name("second.ts"), half, start=half, size=second_size)
        path.write_bytes(first.read_bytes() + second.read_bytes())
        return path

    return Kind(make)


def without_keyframe_table(**settings):
    def make(path):
        path.write_bytes(make_video(path, FRAMES, **settings).read_bytes().replace(b"stss", b"free"))
        return path

    return Kind(make)


KINDS = {
    **{f"h264.{suffix}": encoded() for suffix in ("mp4", "mov", "mkv", "avi", "ts", "flv", "mpg", "h264")},
    **{f"open_gop.{suffix}": encoded(options=OPEN_GOP) for suffix in ("mp4", "ts")},
    **{f"intra_refresh.{suffix}": encoded(options=REFRESH) for suffix in ("mp4", "mkv")},
    **{f"hevc.{suffix}": encoded(codec="libx265", options=HEVC_OPEN_GOP) for suffix in ("mp4", "ts", "hevc")},
    **{f"mpeg2.{suffix}": encoded(codec="mpeg2video", options=B_FRAMES) for suffix in ("mpg", "ts", "mkv")},
    **{f"mpeg4.{suffix}": encoded(codec="mpeg4", options=B_FRAMES) for suffix in ("avi", "mp4")},
    "hevc_layers.mp4": encoded(codec="libx265", options={"x265-params": X265 + "temporal-layers=3"}),
    "vp8.webm": encoded(codec="libvpx"),
    "vp8.ogg": encoded(codec="libvpx"),
    "vp9.webm": encoded(codec="libvpx-vp9"),
    "vp9_odd_size.webm": encoded(codec="libvpx-vp9", size=(63, 97)),
    "av1.mp4": encoded(codec="libsvtav1"),
    "mjpeg.avi": encoded(codec="mjpeg"),
    "sorenson.flv": encoded(codec="flv"),
    "animation.gif": encoded(codec="gif"),
    "alpha.mov": encoded(codec="png", pix_fmt="rgba"),
    "interlaced.ts": encoded(options={"flags": "+ildct+ilme"}),
    **{f"{name}.mp4": encoded(pix_fmt=name) for name in ("yuv422p", "yuv444p", "yuv420p10le", "gray")},
    "all_keyframes.mp4": encoded(gop=1),
    "variable_rate.mp4": encoded(ticks=[number + number // 3 * 4 for number in range(FRAMES)]),
    "fragmented.mp4": encoded(container_options={"movflags": "frag_keyframe"}),
    "no_index.webm": encoded(codec="libvpx", container_options={"live": "1"}),
    "no_keyframe_table.mp4": without_keyframe_table(),
    "no_keyframe_table_av1.mp4": without_keyframe_table(codec="libsvtav1"),
    "edit_list.mp4": changed(shifted(-15 / 25), first=15, count=FRAMES - 15),
    "late_start.ts": changed(shifted(600)),
    "wrapping.ts": changed(shifted(2**33 / 90000 - 1)),
    "repeated_stamps.mkv": changed(in_pairs, options={"bf": "0"}),
    "stamps_in_decoding_order.mp4": changed(in_decoding_order),
    "joined.ts": joined((64, 96)),
    "size_changes.ts": joined((96, 128)),
}
