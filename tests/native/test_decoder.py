import os
import platform
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import av
import numpy as np
import pytest

from streamflow.errors import VideoError
from streamflow.video import native
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.spans import byte_spans
from streamflow.video.index.store import load_index
from streamflow.video.pixels.convert import Converter
from streamflow.video.pixels.geometry import Scale
from streamflow.video.pixels.viewport import Viewport
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.native.reading import NATIVE, read, through_pyav
from tests.video.kinds import KINDS

unresized = pytest.mark.skipif(platform.machine() != "x86_64", reason="here swscale converts unresized colour frames")


def assert_reads_as_pyav(path, size, threads=1, quality="exact"):
    """Return the decoding path that was taken."""
    chance = random.Random(threads)
    with through_pyav(path, quality=quality) as plain:
        expected = read(plain, range(min(len(plain.index), 130)), size)
    with Reader(path, threads=threads, quality=quality) as reader:
        assert np.array_equal(read(reader, range(len(expected)), size), expected)
        for _ in range(20 if expected.nbytes < 2**23 else 2):
            start = chance.choice([reader.position % len(expected), chance.randrange(len(expected))])
            spaced = range(start, len(expected), chance.choice([1, 2, 3, 8]))[: chance.randint(1, 4)]
            numbers = chance.choice([spaced, chance.choices(range(len(expected)), k=4)])
            assert np.array_equal(read(reader, numbers, size, final=chance.random() < 0.5), expected[numbers]), numbers
        return reader.decoding_path


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_reads_as_with_pyav(name, file_of_kind):
    path = file_of_kind(name)
    assert_reads_as_pyav(path, None, threads=3)
    taken, index = assert_reads_as_pyav(path, (40, 56)), load_index(path)
    with av.open(path) as file:
        common = next(file.decode(video=0)).format.name in ("yuv420p", "yuvj420p", "yuv420p10le")
    if common and index.packets.direct and not index.losses:
        assert taken == NATIVE
    else:
        assert taken.startswith("PyAV, since ")


@pytest.mark.slow
def test_the_sample_videos_read_as_with_pyav(shared_videos):
    paths = [*shared_videos.glob("real/*"), *shared_videos.glob("awkward/*")]
    others = {path.name for path in paths if assert_reads_as_pyav(path, (224, 224)) != NATIVE}
    need_a_demuxer = {"movie-hello.mpeg", "movie-hello.ogg", "late_start.ts", "size_changes.ts"}
    assert others == {"cockatoo.mp4", "tree.avi", *need_a_demuxer}  # the first two are 4:4:4 and RGB


@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("matrix", [1, 6, 8, 9, 10, 14])
@unresized
def test_each_frames_colour_tags_are_found_where_pyav_finds_them(matrix, color_range, tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((64, 96, 3), (220, 40, 90), np.uint8)).reformat(format="yuv420p")
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", width=96, height=64, options={"qp": "0"})
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, color_range
        container.mux(stream.encode(frame) + stream.encode(None))
    with Reader(tmp_path / "a.mp4") as reader:
        assert np.array_equal(read(reader, [0])[0], Converter().convert(next(reader.pictures([0]))))
        assert reader.decoding_path == NATIVE
        assert read(reader, [0], (8, 8)).shape == (1, 8, 8, 3)


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "mpeg4"])
@unresized
def test_damaged_files_give_what_pyav_gives(codec, tmp_path):
    sound = make_video(tmp_path / "a.mp4", 40, codec=codec)
    packets, chance, given_up = load_index(sound).packets, random.Random(0), 0

    def result(reader):
        with reader:
            try:
                return frame_numbers(read(reader, range(len(reader.index)))), reader.take_warnings()
            except VideoError as error:
                return str(error)

    for _ in range(12):
        data, packet = bytearray(sound.read_bytes()), chance.randrange(2, 40)
        start = packets.offsets[packet] + chance.randrange(packets.sizes[packet])
        end = min(start + 20, packets.offsets[packet] + packets.sizes[packet])
        data[start:end] = chance.randbytes(end - start)
        reader = Reader(bytes(data))
        assert result(reader) == result(through_pyav(bytes(data)))
        given_up += reader.decoding_path == "PyAV, since the file is damaged"
    assert given_up or codec == "libvpx-vp9"  # whose decoder takes nearly any bytes


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@unresized
def test_a_decoder_passed_from_file_to_file_keeps_no_frame_of_the_last(codec, tmp_path):
    paths = {start: make_video(tmp_path / f"{start}.mp4", start=start, codec=codec) for start in (0, 100)}
    for number in range(29):
        for (start, path), wanted in zip(paths.items(), (number, number + 1), strict=True):
            with Reader(path) as reader:
                assert frame_numbers(read(reader, [wanted], final=True)) == [start + wanted]
                assert reader.decoding_path == NATIVE


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Some seconds of decoding."""
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    with av.open(make_video(path.with_name("a.mp4"), 20, size=(720, 1280))) as source, av.open(path, "w") as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(each), each.pts, each.dts, each.is_keyframe) for each in source.demux() if each.size]
        for lap in range(1000):
            for data, pts, dts, key in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, source.streams.video[0].time_base, key
                packet.pts, packet.dts = (stamp + lap * source.streams.video[0].duration for stamp in (pts, dts))
                file.mux(packet)
    return path


@pytest.mark.parametrize("how", ["check_stop", "Ctrl-C"])
@unresized
def test_a_long_call_can_be_interrupted_and_lets_other_threads_run(how, long_video):
    def stop():
        raise KeyboardInterrupt

    with Reader(long_video) as reader:
        viewport, count = Viewport.whole(720, 1280).then(Scale((24, 40), "area")), len(reader.index)
        rows = np.zeros((count, 24, 40, 1), np.uint8)
        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))  # it needs the GIL to fire
        with pytest.raises(KeyboardInterrupt):
            options = {"check_stop": stop} if how == "check_stop" else timer.start() or {}
            reader.read_into([Output(np.arange(count), viewport, "gray", rows)], **options)
        assert not rows[-1].any()
        assert frame_numbers(read(reader, [25])) == [5]
        assert reader.decoding_path == NATIVE


@unresized
def test_a_call_that_converts_one_frame_again_and_again_can_be_interrupted(long_video):
    def stop():
        raise KeyboardInterrupt

    rows = np.zeros((100_000, 24, 40, 1), np.uint8)
    viewport = Viewport.whole(720, 1280).then(Scale((24, 40), "area"))
    with Reader(long_video) as reader, pytest.raises(KeyboardInterrupt):
        reader.read_into([Output(np.full(len(rows), 3), viewport, "gray", rows)], check_stop=stop)
    assert rows.any(axis=(1, 2, 3)).sum() < len(rows)


def test_an_error_of_the_disk_is_not_called_damage(tmp_path):
    with Reader(make_video(tmp_path / "a.mp4")) as reader:
        descriptor = reader.storage.descriptor
        sound, unreadable = os.dup(descriptor), os.open(tmp_path / "a.mp4", os.O_WRONLY)
        os.dup2(unreadable, descriptor)
        with pytest.raises(VideoError, match="can't be read: Bad file descriptor"):
            read(reader, [3], (32, 48))
        os.dup2(sound, descriptor)
        assert frame_numbers(read(reader, [3], (32, 48))) == [3]
        assert (reader.decoding_path, reader.take_warnings()) == (NATIVE, [])
    os.close(sound)
    os.close(unreadable)


@pytest.mark.parametrize("field", range(4))
def test_a_wrong_offset_in_a_frame_is_found_when_the_core_loads(field):
    right = native._FRAME_OFFSETS[av.library_versions["libavutil"][0]]
    wrong = tuple(offset + 8 * (at == field) for at, offset in enumerate(right))
    try:
        assert "misreads" in native.core.load(av.codec.context.__file__, wrong)
    finally:
        assert native.core.load(av.codec.context.__file__, right) is None


@unresized
def test_a_failing_read_raises_its_own_error(tmp_path):
    with make_video(tmp_path / "a.mp4").open("rb") as file, Reader(file) as reader:
        assert frame_numbers(read(reader, [3])) == [3]
        assert reader.decoding_path == NATIVE
        reader.storage.read = lambda offset, count: 1 / 0
        with pytest.raises(ZeroDivisionError):
            read(reader, [28])


@pytest.mark.parametrize("name", ["h264.mp4", "open_gop.mp4", "mpeg4.avi"])
@unresized
def test_only_the_bytes_of_the_spans_are_read(name, file_of_kind):
    for numbers in ([3], [1, 2, 28], [13, 14], [29]):
        with Reader(file_of_kind(name).read_bytes()) as reader:
            asked, plain = [], reader.storage.read
            reader.storage.read = lambda *span: asked.append(span) or plain(*span)  # noqa: B023
            read(reader, numbers, final=True)
            spans = byte_spans(reader.index, np.array(numbers))
        assert asked
        assert all(any(0 <= at - start <= length - count for start, length in spans) for at, count in asked)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@unresized
def test_fast_quality_is_close_and_the_same_from_anywhere(codec, tmp_path):
    path = make_video(tmp_path / "a.mp4", codec=codec, options={"crf": "30"})
    assert assert_reads_as_pyav(path, None, quality="fast") == NATIVE
    with Reader(path) as exact, Reader(path, quality="fast") as fast:
        error = read(exact, range(30)).astype(int) - read(fast, range(30))
    assert 0 < np.abs(error).mean() < 3
    with Video(path) as video, through_pyav(path) as plain:  # the fast decoder is not passed on to it
        assert np.array_equal(video.read(range(30)), read(plain, range(30)))


READ_AND_TELL = """
import sys, av
if sys.argv[2] == "unknown FFmpeg":
    av.library_versions["libavcodec"] = (99, 0, 0)
import streamflow as sf, streamflow.video.native as native
print(native.describe(), int(sf.Video(sys.argv[1]).read([7]).sum()))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("no compiler", "PyAV, since the native core was not built"),
        ("compiler error", "PyAV, since building the native core failed: Python.h is missing"),
        ("broken library", "PyAV, since the native core was built, but can't be loaded"),
        ("unknown FFmpeg", "kernels, since the native core doesn't know libavcodec 99"),
    ],
)
def test_without_the_native_core_pyav_reads_and_says_why(case, said, tmp_path):
    package, path = Path(native.__file__).parents[2], make_video(tmp_path / "a.mp4")
    left_out = shutil.ignore_patterns("__pycache__", "*.failed", *["*.so"] * (case != "unknown FFmpeg"))
    shutil.copytree(package, tmp_path / "streamflow", ignore=left_out)
    if left := {"compiler error": "_core.failed", "broken library": "_core.abi3.so"}.get(case):
        (tmp_path / "streamflow/video/native" / left).write_text("Python.h is missing\n")
    with Video(path) as video:
        expected = video.read([7]).sum()
    done = subprocess.run(
        [sys.executable, "-c", READ_AND_TELL, path, case], cwd=tmp_path, capture_output=True, text=True
    )
    assert said in done.stdout, done.stderr
    assert done.stdout.split()[-1] == str(expected)
