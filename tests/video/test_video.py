import io
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest

import streamflow as sf
from streamflow.errors import UsageError, VideoError, VideoWarning
from streamflow.video import limits
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import describe, identity
from streamflow.video.limits import check_clip_size
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.video.kinds import turned


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    return make_video(folder / "a.mp4", rate=30000 / 1001, container_options={"movflags": "faststart"})


def write_sound(container):
    stream = container.add_stream("aac", rate=8000)
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
    silence.sample_rate = 8000
    return stream.encode(silence) + stream.encode(None)


def test_a_video_describes_itself(path):
    with Video(path) as video:
        assert (len(video), video.height, video.width) == (30, 64, 96)
        assert video.rate == 30000 / 1001
        assert video.duration == pytest.approx(1.001)
        assert not video.times.flags.writeable


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "late_start.ts", "variable_rate.mp4", "wrapping.ts"])
def test_a_frames_own_time_gives_that_frame_on_either_clock(name, file_of_kind):
    with Video(file_of_kind(name)) as video, av.open(file_of_kind(name)) as container:
        stamps, numbers = [frame.pts for frame in container.decode(video=0)], list(range(len(video)))
        assert video.ticks.tolist() == stamps and video.keyframes.tolist() == [0, 12, 24, 36]
        assert video.container_times.tolist() == [float(stamp * video.time_base) for stamp in stamps]
        assert video.index_at(video.container_times, container_clock=True).tolist() == numbers
        assert video.index_at(video.times.round(2)).tolist() == numbers
        assert video.index_at(video.times + video.durations - 1e-6).tolist() == numbers
        assert video.index_at(0.05) == 1
        for outside in (-1e-6, video.duration, [0, 1e300]):
            with pytest.raises(IndexError, match="no frame at"):
                video.index_at(outside)


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_the_header_is_reported_as_it_stands(rotation, tmp_path):
    options = {"x264-params": "transfer=arib-std-b67:colorprim=bt2020:colormatrix=bt2020nc:sar=4/3"}
    path = turned(make_video(tmp_path / "a.mp4", 5, options=options), rotation)
    with Video(path) as video:
        header = video.header
        assert video.rotation == rotation and video.file_header == sf.read_header(path)
    assert (header.codec, header.frames, header.rate, header.duration) == ("h264", 5, 25, 0.2)
    assert (header.width, header.height, header.pixel_format, header.pixel_aspect * 3) == (96, 64, "yuv420p", 4)
    assert (header.color_space, header.color_primaries, header.color_transfer) == ("bt2020nc", "bt2020", "arib-std-b67")


def test_indices_come_in_any_order_with_repeats(path):
    with Video(path) as video:
        assert frame_numbers(video.read(np.array([29, 3, 3, -2, 0]))) == [29, 3, 3, 28, 0]
        assert video.read([]).shape == (0, 64, 96, 3)
        with pytest.raises(IndexError, match="has 30 frames"):
            video.read([30])
        with pytest.raises(TypeError):
            video.read([1.5])


def test_bytes_and_file_objects_are_videos_too(path):
    reading_end, writing_end = os.pipe()
    os.write(writing_end, path.read_bytes())
    os.close(writing_end)
    with path.open("rb") as file, open(reading_end, "rb") as pipe:
        for source in (str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), file, pipe):
            with Video(source) as video:
                assert frame_numbers(video.read([20, 1])) == [20, 1]
        assert not file.closed
    with path.open() as text, pytest.raises(UsageError, match="binary file object"):
        Video(text)


def test_a_video_can_be_pickled_and_shared_by_threads(path):
    with Video(path) as video, pickle.loads(pickle.dumps(video)) as copy, ThreadPoolExecutor(4) as pool:
        assert frame_numbers(np.concatenate(list(pool.map(copy.read, [[n] for n in range(30)])))) == list(range(30))


@pytest.mark.parametrize(
    "name", ["a b.mp4", "é[1].MP4", "-i.mp4", "http:a.mp4", "concat:a|b.mp4", "%03d.mp4", "no extension", "wrong.jpg"]
)
def test_file_names_are_just_names(name, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(path.read_bytes() + name.encode()[:4])
    with Video(name) as video:
        assert frame_numbers(video.read([13])) == [13]


def test_a_title_that_is_not_utf_8_is_no_obstacle(path, tmp_path):
    with av.open(path) as source, av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        container.metadata["title"] = stream.metadata["title"] = "caf#e#"
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    with Video((tmp_path / "a.mkv").read_bytes().replace(b"#e#", b"\xe9\xff\xfe")) as video:
        assert frame_numbers(video.read([13])) == [13]


def test_cover_art_and_sound_are_passed_over(path, tmp_path):
    with av.open(path) as source, av.open(tmp_path / "a.mp4", "w") as container:
        cover = container.add_stream("png", width=32, height=32, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic.value
        stream = container.add_stream_from_template(source.streams.video[0])
        container.mux(write_sound(container) + cover.encode(av.VideoFrame(32, 32, "rgb24")) + cover.encode(None))
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    with Video(tmp_path / "a.mp4") as video:
        assert frame_numbers(video.read(range(len(video)))) == list(range(30))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"\0\0\0\x14ftypisom\0\0\2\0isom\0\0\x10\0mdat" + bytes(500), "moov atom"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (bytes(range(256)) * 8, "FFmpeg knows|moov atom"),
    ],
    ids=["empty", "page", "no index", "pointer", "noise"],
)
def test_a_broken_file_is_named_with_its_cause(content, cause, tmp_path):
    (tmp_path / "a.mp4").write_bytes(content)
    descriptors = psutil.Process().num_fds()
    with pytest.raises(VideoError, match=cause) as caught:
        Video(tmp_path / "a.mp4")
    assert caught.value.path == str(tmp_path / "a.mp4")
    assert psutil.Process().num_fds() <= descriptors


def test_what_is_not_a_video_file_is_refused(tmp_path):
    with av.open(tmp_path / "sound.mp4", "w") as container:
        container.mux(write_sound(container))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "notes.txt").write_text("words\n" * 2000)
    causes = {"sound.mp4": "only audio", "absent": "no such file", ".": "folder", "pipe": "pipe", "notes.txt": "video"}
    for name, cause in causes.items():
        with pytest.raises(VideoError, match=cause):
            Video(tmp_path / name)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "avi"])
def test_a_cut_file_warns_once_and_gives_the_frames_that_are_there(suffix, tmp_path):
    options = {"movflags": "faststart"} if suffix == "mp4" else None
    path = make_video(tmp_path / f"a.{suffix}", 60, options={"bf": "0"}, container_options=options)
    os.truncate(path, load_index(path).packets.offsets[36] + 20)
    with pytest.warns(VideoWarning, match="cut short") as caught, Video(path) as video:
        assert len(video) in (36, 37)  # a decoder may make something of the half packet
        assert frame_numbers(video.read(range(36))) == list(range(36))
    assert len(caught) == 1


def test_concealed_damage_warns_once(tmp_path):
    path = make_video(tmp_path / "a.mp4", size=(128, 192))
    packets = load_index(path).packets
    with path.open("r+b") as file:
        file.seek(packets.offsets[12] + packets.sizes[12] // 2)
        file.write(b"\xff" * (packets.sizes[12] // 3))
    with Video(path) as video:
        assert frame_numbers(video.read([3])) == [3]
        with pytest.warns(VideoWarning, match=r"a\.mp4: the video is damaged"):
            after_a_seek = video.read([13])
        assert np.array_equal(video.read(range(30))[13:14], after_a_seek)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"),
        ("a.mp4", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"),
        ("a.ffconcat", "ffconcat version 1.0\nfile '{url}'\n"),
        ("a.mp4", "ffconcat version 1.0\nfile beside.ts\n"),
    ],
)
def test_a_playlist_reaches_neither_the_network_nor_another_file(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_video(tmp_path / "beside.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / name).write_text(text.format(url=f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"))
        with pytest.raises(VideoError, match="playlist"):
            Video(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_sizes_past_the_limits_are_refused(path, tmp_path, monkeypatch):
    check_clip_size("a", (64, 4320, 7680, 3))
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 Ip C420\nFRAME\n" + bytes(100))
    with pytest.raises(VideoError, match="past the limit"):
        Video(tmp_path / "huge.y4m")
    monkeypatch.setattr(limits, "MAX_CLIP_BYTES", 64 * 96 * 3 * 10)
    with Video(path) as video, pytest.raises(VideoError, match="11 frames of 96×64"):
        video.read([0] * 11)


def test_names_hide_passwords_and_identities_follow_content(tmp_path):
    assert describe("https://me:secret@localhost/a.mp4") == "https://***@localhost/a.mp4"
    assert identity(b"one") == identity(io.BytesIO(b"one")) != identity(b"two")
    path = tmp_path / "a"
    path.write_bytes(b"one")
    before = identity(path)
    assert identity(str(path)) == before
    path.write_bytes(b"three")
    assert identity(path) != before


@pytest.mark.slow
def test_reading_loads_neither_opencv_nor_torch(path):
    code = f"""
import sys, streamflow
streamflow.Video({str(path)!r}).read([0])
assert not {{"cv2", "torch", "fsspec"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)
