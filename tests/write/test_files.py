"""`write` to MP4 files."""

import subprocess
import sys
import time
from datetime import UTC, datetime

import av
import numpy as np
import pytest

import streamflow as sf
from streamflow.video.write.target import parse_target, shown_stream
from tests.conftest import need_module
from tests.footage import draw_frame, make_video
from tests.live.watching import read_until
from tests.write.playing import COUNTED, numbers_in, play

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.slow
def test_each_video_keeps_its_frames_and_their_uneven_times_and_clips_pass_on(tmp_path, video):
    ticks = np.cumsum([0, 1, 1, 5, 1, 2, 40, 1, 1, 3, 3])
    uneven = make_video(tmp_path / "uneven.clip.mkv", len(ticks), ticks=ticks, start=100)
    source = sf.clips([video, uneven], 8) | sf.decode()
    writing = source | sf.write(tmp_path / "out" / "{video}.mp4")
    assert len(writing) == len(source)
    assert all(np.array_equal(a.frames, b.frames) for a, b in zip(writing, source, strict=True))
    assert numbers_in(tmp_path / "out") == {"uneven.clip.mp4": list(range(100, 111)), "walk.mp4": list(range(50))}
    assert play(tmp_path / "out/uneven.clip.mp4")[1] == pytest.approx(ticks / 25)
    with av.open(tmp_path / "out/walk.mp4") as file:
        assert (file.duration, file.streams.video[0].frames, file.streams.video[0].average_rate) == (
            2e6,
            50 * COUNTED,
            25,
        )


@pytest.mark.slow
def test_segments_hold_every_frame_once_and_are_named_by_their_start(tmp_path, video):
    list(sf.clips(video, 8, step=3) | sf.decode() | sf.write(tmp_path / "{time}.mp4", segment_s=0.7))
    expected = {"00-00-00.000.mp4": (0, 18), "00-00-00.720.mp4": (18, 35), "00-00-01.400.mp4": (35, 50)}
    assert numbers_in(tmp_path) == {name: list(range(*bounds)) for name, bounds in expected.items()}
    assert play(tmp_path / "00-00-00.720.mp4")[1][:2] == [0, 0.04]


def test_no_file_is_replaced_not_even_the_one_that_is_read(tmp_path, caplog):
    own = make_video(tmp_path / "a.mp4", 20)
    before = own.read_bytes()
    (tmp_path / "a_0002.mp4").symlink_to(tmp_path / "elsewhere")
    list(sf.clips(own, 4) | sf.decode() | sf.write(own, segment_s=0.4))
    (tmp_path / "a_0002.mp4").unlink()
    assert own.read_bytes() == before and not (tmp_path / "elsewhere").exists()
    assert list(numbers_in(tmp_path).items())[1:] == [("a_0003.mp4", [*range(10)]), ("a_0004.mp4", [*range(10, 20)])]
    assert len(caplog.messages) == 1 and "is written to a_0003.mp4" in caplog.text


@pytest.mark.slow
def test_shuffled_clips_and_the_slots_of_streams_lose_no_frame(tmp_path, video):
    videos = [video, make_video(tmp_path / "other.mp4", 20, start=100)]
    list(sf.clips(videos, 10, shuffle=True) | sf.decode() | sf.write(tmp_path / "mixed/{video}.mp4"))
    written = numbers_in(tmp_path / "mixed")
    assert sorted(number for numbers in written.values() for number in numbers) == [*range(50), *range(100, 120)]
    assert all((number >= 100) == name.startswith("other") for name in written for number in written[name])
    list(sf.streams(videos, 2, 8) | sf.decode() | sf.write(tmp_path / "slots/{video}.mp4") | sf.batch())
    assert numbers_in(tmp_path / "slots") == {"other.mp4": [*range(100, 120)], "walk.mp4": [*range(50)]}


@pytest.mark.parametrize("color", ["rgb", "bgr", "gray", "rgb16"])
def test_colours_come_back_and_an_odd_side_grows_by_a_pixel(tmp_path, color):
    need_module("torch")
    source = make_video(tmp_path / "in.mp4", 2, draw=lambda _, size: np.full((*size, 3), (200, 60, 20), np.uint8))
    writing = sf.write(tmp_path / "out.mp4", color="bgr" if color == "bgr" else "rgb")
    [clip] = sf.clips(source, 2) | sf.decode(color) | sf.resize(33, 47) | sf.to_device("cpu") | writing
    [back] = sf.clips(tmp_path / "out.mp4", 2) | sf.decode()
    expected = int(clip.frames[0, 0, 0, 0]) if color == "gray" else (200, 60, 20)
    assert back.frames.shape == (2, 34, 48, 3) and np.abs(back.frames.astype(int) - expected).max() <= 4


def test_frames_without_times_need_a_rate_and_a_new_size_starts_a_new_file(tmp_path):
    pictures = [draw_frame(number, (64, 96) if number < 3 else (48, 48)) for number in range(5)]
    list(sf.source(pictures) | sf.write(tmp_path / "a.mp4", fps=10))
    assert numbers_in(tmp_path) == {"a.mp4": [0, 1, 2], "a_0002.mp4": [3, 4]}
    assert play(tmp_path / "a.mp4")[1] == [0, 0.1, 0.2]
    for items in (pictures, [sf.Clip(picture[None]) for picture in pictures]):
        with pytest.raises(sf.UsageError, match="no times"):
            list(sf.source(items) | sf.write(tmp_path / "b.mp4"))


def test_leaving_the_loop_or_an_error_completes_the_file_with_all_that_was_passed_on(tmp_path, video):
    for clip in sf.clips(video, 1) | sf.decode() | sf.write(tmp_path / "left.mp4"):
        if clip.indices[0] == 5:
            break
    failing = sf.map(lambda clip: 1 // int(clip.indices[0] != 5) and clip)
    with pytest.raises(ZeroDivisionError):
        list(sf.clips(video, 1) | sf.decode() | failing | sf.write(tmp_path / "failed.mp4"))
    written = numbers_in(tmp_path)
    assert written["left.mp4"][:6] == [*range(6)] and written["failed.mp4"][:5] == [*range(5)]
    with av.open(tmp_path / "left.mp4") as file:
        assert file.streams.video[0].frames == len(written["left.mp4"]) * COUNTED


NAMES = [
    "door",
    "Front door",
    "Küche",
    "..",
    "../../up",
    "/etc/x",
    "a/b",
    "a\\b",
    "a_b",
    ".",
    "x" * 300,
    "a\0\n",
    "NUL",
]


def test_no_name_leads_out_of_its_folder_or_into_anothers(tmp_path):
    for template in ("{camera}/{time}.mp4", "{camera}{camera}/a.mp4", ".{video}/a.mp4"):
        target = parse_target(tmp_path / template)
        folders = [(tmp_path / target.fill(name, is_camera=True)).resolve().parent for name in NAMES]
        assert {folder.parent for folder in folders} == {tmp_path} and len(set(folders)) == len(NAMES)
    urls = [parse_target("rtsp://127.0.0.1/out/{camera}").fill(name, is_camera=True) for name in [*NAMES, "a?b#c@d"]]
    assert len(set(urls)) == len(urls) and urls[0] == "rtsp://127.0.0.1/out/door"
    assert all(set(url.removeprefix("rtsp://127.0.0.1/out/")).isdisjoint("/?#@% \0") and url.isascii() for url in urls)


@pytest.mark.anyio
async def test_a_cameras_files_are_named_by_capture_time_and_complete_once_it_is_removed(tmp_path, video):
    cameras = sf.live({"Front door": video, "../up": video}, when_full="block", loop=True)
    began = time.time()
    async with (cameras | sf.decode() | sf.write(tmp_path / "out/{camera}/{time}.mp4")).open() as clips:
        seen = await read_until(clips, lambda clip: clip.path == "Front door" and clip.indices[0] == 3)
        cameras.remove("Front door")
        await read_until(clips, lambda clip: list(tmp_path.glob("out/Front door/*")) and clip.path == "../up")
        cameras.remove("../up")
    [file] = tmp_path.glob("out/Front door/*")
    named = datetime.strptime(file.name, "%Y-%m-%d_%H-%M-%S.%fZ.mp4").replace(tzinfo=UTC).timestamp()
    assert named == pytest.approx(next(clip.captured_at for clip in seen if clip.path == "Front door"), abs=0.002)
    assert named > began - 1 and play(file)[0][:4] == [0, 1, 2, 3]
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and len(list(tmp_path.glob("out/*"))) == 2


PROGRAM = """
import resource, signal, sys, time
import streamflow as sf
video, folder, how = sys.argv[1:]
if how != "kill":
    sf.Video(video)[0]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(how), int(how)))
def stall(clip):
    if how == "kill" and clip.indices[0] == 46:
        time.sleep(100)
    return clip
writing = sf.write(folder + "/{time}.mp4", 1 if how == "kill" else None)
for clip in sf.clips(video, 1) | sf.decode() | sf.map(stall) | writing:
    print(clip.indices[0], flush=True)
"""


@pytest.mark.slow
def test_a_killed_process_leaves_files_that_play(tmp_path, video):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, video, tmp_path, "kill"], stdout=subprocess.PIPE) as writer:
        assert b"45\n" in iter(writer.stdout)
        writer.kill()
    whole, cut = numbers_in(tmp_path).values()
    assert whole == [*range(25)] and cut == [*range(25, 38)]
    with sf.Video(max(tmp_path.iterdir())) as back:
        assert len(back) == 13


@pytest.mark.slow
def test_a_full_disk_is_an_error_that_names_the_file_and_what_was_written_plays(tmp_path, video):
    list(sf.clips(video, 1) | sf.decode() | sf.write(whole := tmp_path / "whole.mp4"))
    command = [sys.executable, "-B", "-c", PROGRAM, video, tmp_path / "out", str(whole.stat().st_size * 2 // 3)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode and "00-00-00.000.mp4: can't be written: File too large" in done.stderr
    [numbers] = numbers_in(tmp_path / "out").values()
    assert numbers == [*range(len(numbers))]


def test_a_folder_that_cannot_be_made_is_an_error(video):
    with pytest.raises(sf.StreamflowError, match=r"walk.mp4/a.mp4: can't be written"):
        list(sf.clips(video, 4) | sf.decode() | sf.write(video / "a.mp4"))


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("out/", "ends in"),
        ("out.avi", "ends in"),
        ("me:secret@127.0.0.1/out", "ends in"),
        ("rtsp:/me:secret@127.0.0.1/out.mp4", "ends in"),
        ("s3://me:secret@bucket/a.mp4", "can't send to s3"),
        ("{name}.mp4", "may hold only"),
        ("{camera.__class__}.mp4", "may hold only"),
        ("{camera:/>9}.mp4", "may hold only"),
        ("{camera.mp4", "lone brace"),
        ("a\n.mp4", "line break"),
        ("rtsp://me:secret@127.0.0.1/{time}", "one address"),
        ("rtsp://me:secret@{camera}/out", "no field in the server"),
        ("rtsp://me:secret/more@127.0.0.1/out", "%2F"),
        ("rtsp://me:1/secret@127.0.0.1/out", "%2F"),
        (None, "a path or a URL"),
    ],
)
def test_a_wrong_target_is_refused_at_once_and_never_quoted(target, problem):
    with pytest.raises(sf.UsageError, match=problem) as raised:
        sf.write(target)
    assert "secret" not in str(raised.value)


def test_a_url_is_shown_without_its_secrets():
    target = parse_target(" RTSP://me:{se}@cret@127.0.0.1:1/{camera}?jwt=secret\n")
    assert target.fill("a", is_camera=True) == "rtsp://me:{se}@cret@127.0.0.1:1/a?jwt=secret"
    assert shown_stream(target.fill("a", is_camera=True)) == "rtsp://***@127.0.0.1:1/a?***" and "cret" not in repr(
        target
    )
    assert [shown_stream(f"rtmp://127.0.0.1{path}") for path in ("/live/key", "/key")] == [
        "rtmp://127.0.0.1/live/***",
        "rtmp://127.0.0.1/***",
    ]


def test_what_it_cannot_write_is_refused(video, tmp_path):
    source, writing = sf.clips(video, 4), sf.write(tmp_path / "a.mp4")
    for before, problem in {
        source: "decode",
        source | sf.decode() | sf.batch(2): "after unbatch",
        source | sf.decode() | sf.map(lambda clip: clip, ordered=False): "in order",
        source | sf.decode() | sf.normalize(): "before normalize",
        source | sf.decode() | sf.map(lambda clip: clip.path): "not a str",
    }.items():
        with pytest.raises(sf.UsageError, match=problem):
            list(before | writing)
    for options, problem in [({"preset": "quick"}, "can't encode"), ({"quality": 1}, "no option 'quality'")]:
        with pytest.raises(sf.UsageError, match=problem):
            sf.write("a.mp4", options=options)
    assert not list(tmp_path.iterdir())
