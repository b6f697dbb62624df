"""What is read from a container's own structure: frames that are lost, and its crop."""

import random
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest

from streamflow.errors import VideoError, VideoWarning
from streamflow.video.index.containers.check import structure_fault
from streamflow.video.index.containers.chunked import _ogg_checksum
from streamflow.video.index.store import load_index
from streamflow.video.video import Video
from tests.footage import draw_frame, frame_numbers, make_video
from tests.video.kinds import BEFORE_FFMPEG_8, FRAMES, KINDS, encoded, remux, turned

CONTAINERS = {
    **{name: KINDS[name] for name in ("h264.mkv", "h264.avi", "h264.ts", "h264.flv", "sorenson.flv", "mpeg4.avi")},
    **{name: KINDS[name] for name in ("vp8.webm", "no_index.webm", "vp8.ogg", "mjpeg.avi", "fragmented.mp4")},
    "faststart.mp4": encoded(container_options={"movflags": "faststart"}),
    "h264.m2ts": encoded(),
    "h264.nut": encoded(),
    "wmv2.wmv": encoded(codec="wmv2"),
    "mpeg2.mxf": encoded(codec="mpeg2video"),
    "mpeg2.vob": encoded(codec="mpeg2video"),
    "vp8.ivf": encoded(codec="libvpx"),
    "raw.y4m": encoded(codec="rawvideo"),
}
SPOIL = {
    "zeros": lambda data, at, draw: data[:at] + bytes(512)[: len(data) - at] + data[at + 512 :],
    "noise": lambda data, at, draw: data[:at] + draw.randbytes(512)[: len(data) - at] + data[at + 512 :],
    "cut": lambda data, at, draw: data[:at],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_lost_frames_always_bring_a_warning(name, tmp_path):
    whole = CONTAINERS[name].make(tmp_path / name).read_bytes()
    assert (len(load_index(whole)), load_index(whole).losses) == (FRAMES, ())
    draw, shortened = random.Random(0), 0
    for how in [*SPOIL] * 8:
        at = draw.randrange(len(whole))
        try:
            index = load_index(SPOIL[how](whole, at, draw))
        except VideoError:
            continue
        shortened += len(index) != FRAMES
        assert len(index) == FRAMES or index.losses, (how, at)
    assert shortened


@pytest.mark.parametrize("name", ["h264.h264", "animation.gif", "mpeg2.mpg"])
def test_zeros_in_a_format_with_little_structure_bring_a_warning(name, file_of_kind):
    whole = file_of_kind(name).read_bytes()
    with pytest.warns(VideoWarning, match="damaged"):
        Video(SPOIL["zeros"](whole, len(whole) // 2 - 100, None)).close()


def test_a_disc_that_loses_whole_groups_of_frames_brings_a_warning(tmp_path):
    """Each group starts a sector, so the demuxer and the decoder meet nothing wrong. Only the walk tells."""
    with av.open(str(path := tmp_path / "a.vob"), "w", format="dvd") as container:
        stream = container.add_stream("mpeg2video", rate=25, width=96, height=64)
        for number in range(80):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_frame(number), format="rgb24")))
        container.mux(stream.encode(None))
    whole = path.read_bytes()
    assert load_index(whole).losses == ()
    for at in range(2 * 2048, len(whole) - 2048, 2048):
        assert (
            load_index(whole[: at + 1000]).losses and load_index(whole[:at] + bytes(4096) + whole[at + 4096 :]).losses
        )


@pytest.mark.parametrize("name", ["h264.flv", "h264.avi", "vp8.webm", "fragmented.mp4"])
def test_a_cut_exactly_between_two_frames_brings_a_warning(name, file_of_kind):
    packets = load_index(file_of_kind(name)).packets
    end = packets.offsets[20] + packets.sizes[20] + 4 * name.endswith("flv")  # a tag ends with its size
    assert "cut short" in load_index(file_of_kind(name).read_bytes()[:end]).losses[0]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.avi", "vp8.webm", "vp8.ogg"])
def test_bytes_after_the_end_are_no_damage(name, file_of_kind):
    index = load_index(file_of_kind(name).read_bytes() + bytes(700))
    assert (len(index), index.losses) == (FRAMES, ())


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("ivf", "libvpx", {}),
        ("nut", "libx264", {"write_index": "0"}),
        *((format, "libx264", {}) for format in ("nut", "avi", "flv", "matroska", "mpegts")),
        *((format, "mpeg2video", {}) for format in ("mxf", "asf", "vob")),
    ],
)
def test_a_whole_file_that_was_written_to_a_pipe_has_lost_nothing(format, codec, options, tmp_path):
    piped = []
    pipe = SimpleNamespace(write=lambda data: piped.append(bytes(data)) or len(data))
    with av.open(pipe, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=25, width=96, height=64)
        for number in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_frame(number), format="rgb24")))
        container.mux(stream.encode(None))
    index = load_index(b"".join(piped))
    assert (len(index), index.losses) == (FRAMES, ())


@pytest.mark.parametrize("name", ["mpeg2.mxf", "vp8.ivf"])
def test_a_rare_container_that_is_as_long_as_it_states_is_walked_only_to_probe_it(name, tmp_path):
    whole = CONTAINERS[name].make(tmp_path / name).read_bytes()
    spoilt = whole[:-30] if name.endswith("mxf") else whole + bytes(5)
    assert load_index(spoilt).losses == () and structure_fault(whole) is None
    assert "cut short" in structure_fault(spoilt)


def test_frames_that_an_mp4_lists_with_no_data_bring_a_warning(file_of_kind):
    data = bytearray(file_of_kind("h264.mp4").read_bytes())
    sizes = data.rindex(b"stsz") + 16
    data[sizes + 4 * 30 : sizes + 4 * 33] = bytes(12)
    assert "3 of the frames that it lists have no data" in load_index(bytes(data)).losses[0]


def ogg_pages(data):
    while data:
        size = 27 + data[26] + sum(data[27 : 27 + data[26]])
        yield data[:size]
        data = data[size:]


def test_packets_of_another_stream_that_the_demuxer_refuses_do_not_end_the_video(tmp_path):
    source = make_video(tmp_path / "a.webm", FRAMES, codec="libvpx")
    with av.open(source) as reading, av.open(tmp_path / "a.ogg", "w", options={"page_duration": "100000"}) as writing:
        video = writing.add_stream_from_template(reading.streams.video[0])
        sound = writing.add_stream("libopus", rate=48000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 96000), np.float32), format="flt", layout="mono")
        silence.sample_rate, silence.pts = 48000, 0
        writing.mux(sound.encode(silence) + sound.encode(None))
        for packet in reading.demux():
            if packet.size:
                packet.stream = video
                writing.mux(packet)
    pages = list(ogg_pages((tmp_path / "a.ogg").read_bytes()))
    for number, page in enumerate(pages):
        if page[14:18] == pages[1][14:18] and page[18] > 2:  # an empty packet goes first on each page of sound
            page = page[:22] + bytes([0, 0, 0, 0, page[26] + 1, 0]) + page[27:]
            pages[number] = page[:22] + _ogg_checksum(page) + page[26:]
    data = b"".join(pages)
    (tmp_path / "b.ogg").write_bytes(data)
    with av.open(tmp_path / "b.ogg") as container, pytest.raises(av.InvalidDataError):
        list(container.demux(video=0))
    with Video(data) as video:
        assert len(video) == FRAMES
        assert frame_numbers(video.read([39, 2, 25])) == [39, 2, 25]


def with_clean_aperture(data, width, height, across=0, down=0):
    """Add a `clap` box to an MP4 whose tables come last."""
    data, moov = bytearray(data), data.rindex(b"moov")
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, across, 1, down, 1)
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(kind, moov) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(box)).to_bytes(4)
    at = data.index(b"avcC", moov) - 4
    return bytes(data[:at] + box + data[at:])


@pytest.mark.parametrize(
    ("aperture", "rows", "columns"),
    [
        ((48, 32), slice(16, 48), slice(24, 72)),
        ((48, 32, -20, 6), slice(22, 54), slice(4, 52)),
        ((47, 31, 1, 1), slice(16, 46), slice(24, 70)),  # whole chroma samples
        ((96, 64), slice(None), slice(None)),
        pytest.param((200, 32), slice(None), slice(None), marks=pytest.mark.skipif(BEFORE_FFMPEG_8, reason="refused")),
    ],
)
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_containers_crop_is_applied(aperture, rows, columns, suffix, tmp_path):
    colors = {"x264-params": "colormatrix=bt709:fullrange=on"}
    whole, path = make_video(tmp_path / "whole.mp4", 14, options=colors), tmp_path / "a.mp4"
    path.write_bytes(with_clean_aperture(whole.read_bytes(), *aperture))
    if suffix == "mkv":  # FFmpeg reads the one container's crop, and writes it as the other's
        path = remux(path, tmp_path / "a.mkv")
    with Video(whole) as uncropped, Video(path) as video:
        expected = uncropped.read([13, 2])[:, rows, columns]
        assert (video.height, video.width) == expected.shape[1:3]
        assert np.array_equal(video.read([13, 2]), expected)


def test_a_crop_comes_before_the_rotation(tmp_path):
    whole = turned(make_video(tmp_path / "a.mp4", 2), 90)
    with Video(whole) as uncropped, Video(with_clean_aperture(whole.read_bytes(), 48, 32, -20, 6)) as video:
        assert np.array_equal(
            video.read([1]), np.rot90(np.rot90(uncropped.read([1]), -1, (1, 2))[:, 22:54, 4:52], 1, (1, 2))
        )
