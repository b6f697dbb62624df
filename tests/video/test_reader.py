import os
import sys

import numpy as np
import pytest

import streamflow as sf
from streamflow.errors import StreamflowError, UsageError, VideoError
from streamflow.video.decode.opencv import load_opencv
from streamflow.video.decode.reader import Reader
from streamflow.video.index import scan
from streamflow.video.index.store import load_index
from streamflow.video.pixels.convert import Converter
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.video.kinds import KINDS, turned


def numbers(pictures):
    converter = Converter()
    return frame_numbers([converter.convert(picture) for picture in pictures])


@pytest.fixture(scope="module")
def long_gops(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("reader") / "a.mp4", 120, gop=60)


@pytest.fixture
def opencv():
    need_module("cv2")


def test_consecutive_calls_decode_nothing_twice(long_gops):
    with Reader(long_gops) as reader:
        for start in range(0, 120, 10):
            assert reader.position == start
            assert numbers(reader.pictures(range(start, start + 10))) == list(range(start, start + 10))
        assert reader.decoded == 120
        assert reader.read_seconds > 0


def test_strided_calls_go_on_and_skip_frames_that_nothing_refers_to(long_gops):
    with Reader(long_gops) as reader:
        for start in range(0, 120, 20):
            wanted = list(range(start, start + 20, 5))
            assert numbers(reader.pictures(wanted)) == wanted
        assert reader.decoded < 90


def test_a_seek_decodes_from_the_keyframe_to_the_last_wanted_packet(long_gops):
    with Reader(long_gops) as reader:
        assert reader.index.keyframes.tolist() == [0, 60]
        assert numbers(reader.pictures([0, 60], final=True)) == [0, 60]
        assert reader.decoded == 2


def test_intra_refresh_points_are_not_keyframes(file_of_kind):
    assert load_index(file_of_kind("intra_refresh.mp4")).keyframes.tolist() == [0]


@pytest.mark.parametrize("name", ["open_gop.ts", "hevc.mp4", "mpeg2.mpg", "mpeg4.avi", "h264.h264", "vp8.ogg"])
def test_awkward_files_still_seek(name, file_of_kind):
    with Reader(file_of_kind(name)) as reader:
        assert numbers(reader.pictures([38])) == [38]
        assert reader.decoded < 20


def test_a_false_keyframe_that_the_index_missed_gives_no_wrong_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_seek_points", lambda found, storage: (list(range(30)), found.decoder))
    with Reader(make_video(tmp_path / "a.mp4", options={"bf": "0"})) as reader:
        assert len(reader.index.keyframes) == 30
        assert numbers(reader.pictures([5, 20, 29])) == [5, 20, 29]


def test_a_known_file_is_read_without_opening_its_container(long_gops, monkeypatch):
    load_index(long_gops)
    monkeypatch.setattr("av.open", None)
    with Reader(long_gops) as reader:
        assert numbers(reader.pictures([70])) == [70]


def test_a_decoder_passed_from_file_to_file_keeps_them_apart(tmp_path):
    paths = [make_video(tmp_path / f"{start}.mp4", start=start) for start in (0, 100)]
    for wanted in ([3, 4], [14], [0, 29]):
        for start, path in zip((0, 100), paths, strict=True):
            with Reader(path) as reader:
                assert numbers(reader.pictures(wanted)) == [start + number for number in wanted]


def test_bad_frame_numbers_are_refused(long_gops):
    with Reader(long_gops) as reader:
        with pytest.raises(UsageError, match="ascending"):
            reader.pictures([2, 2])
        with pytest.raises(VideoError, match="no frame 120"):
            reader.pictures([0, 120])
        assert list(reader.pictures([])) == []
        stale = reader.pictures([1, 2])
        reader.pictures([5])
        with pytest.raises(UsageError, match="read elsewhere"):
            next(stale)
    with pytest.raises(UsageError, match="closed"):
        reader.pictures([0])


def test_a_frame_that_cannot_be_decoded_is_an_error_and_the_reader_goes_on(tmp_path):
    path = make_video(tmp_path / "a.mp4", options={"bf": "0"})
    packets = load_index(path).packets
    with path.open("r+b") as file:
        file.seek(packets.offsets[23])
        file.write(b"\xff" * packets.sizes[23])
    with Reader(path) as reader:
        assert len(reader.index) == 30
        with pytest.raises(VideoError, match=r"a\.mp4: frame 23 is damaged"):
            list(reader.pictures([22, 23]))
        assert numbers(reader.pictures([24, 25])) == [24, 25]
        assert numbers(reader.pictures([3])) == [3]
        assert [str(path) in message for message in reader.take_warnings()] == [True]
        assert reader.take_warnings() == []


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_a_file_rewritten_under_a_reader_is_an_error(tmp_path, suffix):
    path = make_video(tmp_path / f"a.{suffix}")
    with Reader(path) as reader:
        make_video(path, 40, start=100)
        with pytest.raises(VideoError, match="changed while it was being read"):
            list(reader.pictures([20]))
    with Reader(path) as reader:
        assert numbers(reader.pictures([39])) == [139]


def test_a_reader_keeps_the_file_that_it_opened_when_the_name_moves_on(tmp_path):
    path = make_video(tmp_path / "a.mp4")
    with Reader(path) as reader:
        os.replace(make_video(tmp_path / "b.mp4", start=100), path)
        assert numbers(reader.pictures([20])) == [20]


@pytest.mark.parametrize(
    "name",
    [
        *("h264.mp4", "h264.avi", "open_gop.mp4", "intra_refresh.mp4", "hevc.ts", "mpeg2.mpg", "vp9.webm"),
        *("variable_rate.mp4", "edit_list.mp4", "late_start.ts"),
    ],
)
@pytest.mark.usefixtures("opencv")
def test_the_opencv_back_end_gives_the_same_frames(name, file_of_kind):
    converter = Converter()
    with Reader(file_of_kind(name)) as ours, Reader(file_of_kind(name), backend="opencv") as theirs:
        for wanted in ([KINDS[name].count - 1], [0, 1, 13], [5, 24]):
            for expected, picture in zip(ours.pictures(wanted), theirs.pictures(wanted), strict=True):
                assert np.abs(converter.convert(picture).astype(int) - converter.convert(expected)).mean() < 1


@pytest.mark.usefixtures("opencv")
def test_the_opencv_back_end_seeks_and_turns_pictures_upright(tmp_path):
    path = turned(make_video(tmp_path / "a.mp4", 120), 90)
    with Reader(path, backend="opencv") as reader:
        frames = [np.rot90(Converter().convert(picture), -1) for picture in reader.pictures([100, 101])]
        assert frame_numbers(frames) == [100, 101]
        assert reader.decoded < 10


def test_the_opencv_back_end_refuses_what_is_not_a_local_file(long_gops):
    with pytest.raises(VideoError, match="only local files"):
        Reader(long_gops.read_bytes(), backend="opencv")


def test_without_opencv_its_back_end_says_what_to_install(long_gops, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(StreamflowError, match="pip install opencv-python-headless"):
        sf.decode(backend="opencv")


def test_a_missing_libgl_is_named(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    with pytest.raises(StreamflowError, match="apt-get install libgl1"):
        load_opencv()
