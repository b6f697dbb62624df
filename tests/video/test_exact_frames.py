import random
import shutil
import subprocess
import warnings
import zlib

import numpy as np
import pytest

from streamflow.errors import VideoWarning
from streamflow.video.decode.reader import Reader
from streamflow.video.pixels.convert import Converter
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.video.kinds import KINDS, OPEN_GOP, remux

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the ffmpeg command is absent")

SHARED_COUNTS = {
    "real/bigbuckbunny.mp4": 132,
    "real/bikes.mp4": 250,
    "real/carphone_pristine.mp4": 120,
    "real/cockatoo.mp4": 280,
    "real/Megamind.avi": 270,
    "real/tree.avi": 68,
    "real/box.mp4": 455,
    "real/phone_1080p.mp4": 41,
    "real/movie-hello.mpeg": 249,
    "real/movie-hello.ogg": 242,
    "awkward/edit_list.mp4": 82,
    "awkward/cover_art.mp4": 100,
    "awkward/size_changes.ts": 100,
    "awkward/ten_bit.mp4": 100,
}


def ffmpeg_frames(path, video, *options):
    command = ["ffmpeg", "-v", "quiet", "-i", path, "-map", "0:V:0", *options, "-fps_mode", "passthrough"]
    output = subprocess.run([*command, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"], capture_output=True, check=True)
    return np.frombuffer(output.stdout, np.uint8).reshape(-1, video.height, video.width, 3)


@pytest.mark.parametrize("name", KINDS)
def test_every_frame_comes_once_in_order_with_a_time(name, file_of_kind):
    kind = KINDS[name]
    with Video(file_of_kind(name)) as video:
        assert frame_numbers(video.read(range(len(video)))) == list(range(kind.first, kind.first + kind.count))
        assert video.times[0] == 0
        assert (np.diff(video.times) > 0).all()
        if "variable" not in name:
            assert video.times == pytest.approx(
                np.arange(kind.count) / 25, abs=0.040001 if "repeated" in name else 1e-3
            )
            assert video.duration == pytest.approx(kind.count / 25, abs=0.040001)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", KINDS)
def test_any_indices_give_the_pixels_of_reading_in_order(name, threads, file_of_kind):
    with Video(file_of_kind(name)) as video:
        in_order = video.read(range(len(video)))
    draw = random.Random(zlib.crc32(name.encode()) + threads)
    with Video(file_of_kind(name), threads=threads) as video:
        for _ in range(12):
            indices = draw.choices(range(len(video)), k=draw.randint(1, 5))
            assert np.array_equal(video.read(indices), in_order[indices]), indices
    converter = Converter()
    with Reader(file_of_kind(name), threads=threads) as reader:
        for _ in range(20):
            start = draw.choice([reader.position % len(in_order), draw.randrange(len(in_order))])
            wanted = range(start, len(in_order), draw.choice([1, 2, 3, 8]))[:4]
            pictures = reader.pictures(wanted, final=draw.random() < 0.5)
            for number in wanted[: draw.randint(1, 5)]:  # some iterators are abandoned
                assert np.array_equal(converter.convert(next(pictures)), in_order[number]), (wanted, number)
        assert reader.take_warnings() == []


@needs_ffmpeg
@pytest.mark.parametrize(
    "name",
    [
        *("h264.mp4", "hevc.mp4", "mpeg2.mpg", "vp9_odd_size.webm", "mjpeg.avi", "animation.gif", "alpha.mov"),
        *("interlaced.ts", "yuv422p.mp4", "yuv444p.mp4", "yuv420p10le.mp4", "gray.mp4", "edit_list.mp4"),
    ],
)
def test_pixels_are_those_of_the_ffmpeg_command(name, file_of_kind):
    with Video(file_of_kind(name)) as video:
        ours, theirs = video.read(range(len(video))), ffmpeg_frames(file_of_kind(name), video)
    assert ours.shape == theirs.shape
    # Versions of FFmpeg place the chroma of these differently.
    allowed = 2 if name in ("yuv420p10le.mp4", "vp9_odd_size.webm") else 0
    assert np.abs(ours.astype(int) - theirs).mean() <= allowed


def test_a_variable_rate_keeps_each_frames_own_time(tmp_path):
    ticks = [0, 1, 2, 10, 11, 30, 31, 32]
    with Video(make_video(tmp_path / "a.mp4", len(ticks), ticks=ticks)) as video:
        assert video.times == pytest.approx(np.array(ticks) / 25)
        assert video.rate == pytest.approx(7 / (32 / 25))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_the_pixel_aspect_is_found_in_the_container_or_the_stream(suffix, tmp_path):
    path = make_video(tmp_path / f"a.{suffix}", 3, options={"x264-params": "sar=4/3"})
    with Reader(path) as reader:
        assert (reader.index.width, reader.index.pixel_aspect) == (96, 4 / 3)


@pytest.mark.parametrize("options", [{}, OPEN_GOP])
def test_a_stream_that_starts_in_mid_gop_begins_at_its_first_keyframe(tmp_path, options):
    source = make_video(tmp_path / "whole.mkv", 40, options=options)
    path = remux(source, tmp_path / "a.mkv", lambda number, packet: number >= 5)
    with pytest.warns(VideoWarning, match="its first 7 frames can't be decoded"), Video(path) as video:
        assert frame_numbers(video.read([27, 0, 13])) == [39, 12, 25]
        assert len(video) == 28


@pytest.mark.parametrize("name", SHARED_COUNTS)
def test_sample_videos_have_their_true_count(name, shared_videos):
    with Reader(shared_videos / name) as reader:
        assert len(reader.index) == SHARED_COUNTS[name]


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "number"),
    [("cockatoo.mp4", 150), ("Megamind.avi", 200), ("tree.avi", 60), ("box.mp4", 260), ("movie-hello.ogg", 230)],
)
def test_a_seek_in_a_sample_video_gives_the_frame_of_the_ffmpeg_command(name, number, shared_videos):
    path = shared_videos / "real" / name
    with warnings.catch_warnings(action="ignore", category=VideoWarning), Video(path) as video:
        expected = ffmpeg_frames(path, video, "-vf", f"select=eq(n\\,{number})", "-frames:v", "1")
        assert np.array_equal(video.read([number]), expected)
