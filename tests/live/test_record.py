"""`record`, with files as cameras. With a server, it is in `test_record_rtsp.py`."""

import os
import shutil
import subprocess
import sys
import threading

import av
import numpy as np
import pytest

import streamflow as sf
from streamflow.video.live.recording.files import PacketFile
from tests.footage import make_video
from tests.live.sounding import make_sounding, numbers_in, packets_in, tone_in
from tests.live.watching import PATIENCE_S, number_of, read, read_all, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]

X265 = "log-level=none:pools=none:frame-threads=1:scenecut=0:open-gop="


def record(videos, target, **options):
    cameras = sf.live(videos, realtime=False)
    with cameras.record(target, **options) as recording:
        assert recording.wait(PATIENCE_S)
    return recording.files, cameras.status()


@pytest.fixture
def target(tmp_path):
    return tmp_path / "kept/{camera}/{time}.mp4"


@pytest.mark.parametrize(
    ("name", "ending", "options"),
    [
        ("a.mp4", ".mp4", {}),
        ("a.ts", ".mp4", {"options": {"x264-params": "open-gop=1"}}),
        ("a.mkv", ".mov", {"codec": "libx265", "options": {"x265-params": X265 + "1"}}),
        ("a.ts", ".mkv", {"codec": "libx265", "options": {"x265-params": X265 + "0"}}),
        ("a.avi", ".mp4", {"codec": "mjpeg"}),
    ],
)
def test_the_files_join_with_no_gap_and_no_overlap(tmp_path, target, name, ending, options):
    if av.library_versions["libavformat"] < (62, 12) and "open-gop=1" in str(options):
        pytest.skip("this FFmpeg can't hide the keyframe that two files share")
    video = make_video(tmp_path / name, 130, gop=10, **options)
    files, status = record({"door": video}, target.with_suffix(ending), segment_s=1.6)
    assert files == sorted((tmp_path / "kept/door").iterdir()) and len(files) in (3, 4)
    assert numbers_in(*files) == list(range(130))
    for file in files:
        with sf.Video(file) as played:
            assert np.diff(played.times) == pytest.approx(0.04, abs=1e-3) and len(played[:]) == len(numbers_in(file))
    door = status["door"]
    assert (door.frames, door.received, door.recorded_frames, door.lost_frames) == (0, 130, 130, 0)


def test_video_and_sound_are_the_cameras_own_packets(tmp_path, target):
    video = make_sounding(tmp_path / "a.mp4", 100, gop=10)
    files, _ = record(video, target, segment_s=1.2)
    assert len(files) == 4 and packets_in("video", *files) == packets_in("video", video)
    assert packets_in("audio", *files)[-30:] == packets_in("audio", video)[-30:]
    for file in files:
        with av.open(file) as played:
            picture, sound = played.streams
            assert abs(picture.start_time * picture.time_base - sound.start_time * sound.time_base) < 0.3


@pytest.mark.parametrize(("ending", "codec"), [(".mp4", "aac"), (".mov", "pcm_mulaw")])
def test_the_sound_of_a_telephone_is_kept_too(tmp_path, target, ending, codec):
    [file], _ = record(make_sounding(tmp_path / "a.mov", 50, sound="pcm_mulaw"), target.with_suffix(ending))
    pitch, seconds = tone_in(file)
    assert pitch == pytest.approx(440, abs=2) and seconds == pytest.approx(2, abs=0.25)
    with av.open(file) as played:
        assert played.streams.audio[0].codec_context.name == codec


def test_an_event_clip_has_sound(tmp_path):
    cameras = sf.live({"a": make_sounding(tmp_path / "a.mp4", 50, gop=10)}, realtime=False)
    for clip in cameras:
        if clip.indices[0] == 0:
            saving = cameras.save("a", tmp_path / "event.mp4", after_s=100)
    [file] = saving.result(PATIENCE_S)
    assert tone_in(file)[0] == pytest.approx(440, abs=2) and numbers_in(file) == list(range(50))


def test_a_replay_is_recorded_and_analysed_whole(short, target):
    cameras = sf.live(short, realtime=False)
    with cameras.record(target) as recording:
        assert [number_of(clip) for clip in cameras | sf.decode()] == list(range(40))
    assert numbers_in(*recording.files) == list(range(40))


async def test_cameras_are_started_and_stopped_one_by_one_and_a_looping_file_makes_one_recording(short, small, target):
    cameras = sf.live({"a": short, "b": small}, loop=True)
    async with cameras.record(target, camera="b") as recording:
        await until(lambda: cameras.status()["b"].received > 90)
        assert [(each.state, each.recording) for each in cameras.status().values()] == [
            ("stopped", False),
            ("live", True),
        ]
        received = cameras.status()["b"].received
    [file] = recording.files
    numbers = numbers_in(file)
    assert numbers[:received] == [1000 + number % 40 for number in range(received)] and file.parent.name == "b"
    assert (cameras.status()["b"].state, cameras.status()["b"].recording) == ("stopped", False)


async def test_cameras_that_come_later_are_recorded_until_they_are_removed(short, target):
    cameras = sf.live(loop=True)
    async with cameras.record(target) as recording:
        assert not recording.wait(0)
        cameras.add("../a", short)
        await until(lambda: cameras.status()["../a"].received > 5)
        cameras.remove("../a")
        await until(lambda: recording.files)
    assert numbers_in(*recording.files)[:5] == list(range(5)) and recording.files[0].parents[1] == target.parents[1]


@pytest.mark.slow
async def test_a_pipeline_that_joins_begins_at_the_last_keyframe_and_when_stuck_costs_the_recording_nothing(
    tmp_path, target, monkeypatch
):
    monkeypatch.setattr("streamflow.video.live.stream._MOST_BEHIND", 30)
    cameras = sf.live({"a": make_video(tmp_path / "a.mp4", 240, rate=200, gop=20)}, when_full="block", buffer=1)
    pipeline = (cameras | sf.decode()).configure(prefetch=1)
    async with cameras.record(target) as recording:
        await until(lambda: cameras.status()["a"].received)
        async with pipeline.open() as clips:
            await until(lambda: recording.wait(0))
            seen = await read_all(clips)
    assert numbers_in(*recording.files) == list(range(240))
    assert [number_of(clip) for clip in seen] == [clip.indices[0] for clip in seen]
    assert all(clip.indices[0] % 20 == 0 for clip in seen if clip.first)
    assert not seen or seen[0].indices[0] + len(seen) + cameras.status()["a"].drops == 240


def test_only_its_own_old_files_are_deleted_and_only_when_asked(tmp_path):
    video, target = make_video(tmp_path / "a.mp4", 100, gop=10), tmp_path / "[kept]/{time:%Y/%m}/{camera}-{time}.mp4"
    old, _ = record({"door": video, "door-2": video}, target, segment_s=1.2)
    own = [file for file in old if file.name.startswith("door-20")]
    copy, foreign = own[0].with_stem(own[0].stem + " copy"), own[0].with_name("door-2001.mp4")
    shutil.copy(own[0], copy), shutil.copy(video, foreign)
    for file in (*old, copy, foreign):
        os.utime(file, (1e9, 1e9))
    recent, _ = record({"door": video}, target, segment_s=1.2)
    assert all(file.exists() for file in (*old, *recent)) and len({*old, *recent}) == 12
    record({"door": video}, target, keep_s=3600)
    assert {file for file in (*old, *recent, copy, foreign) if not file.exists()} == set(own) and len(own) == 4


@pytest.mark.parametrize("ending", [".mp4", ".mkv"])
def test_keep_bytes_leaves_the_newest_that_fit(tmp_path, target, ending):
    video = make_video(tmp_path / "a.mp4", 100, gop=10)
    files, _ = record(video, target.with_suffix(ending), segment_s=0.4, keep_bytes=(most := video.stat().st_size // 2))
    assert files == sorted(files[0].parent.iterdir()) and most / 2 < sum(file.stat().st_size for file in files) <= most
    assert numbers_in(*files) == list(range(100 - 10 * len(files), 100))


def test_a_coarse_time_overwrites_nothing(tmp_path):
    files, _ = record(make_video(tmp_path / "a.mp4", 30, gop=10), tmp_path / "{camera}{time:x}.mp4", segment_s=0.4)
    assert len(set(files)) == 3 and numbers_in(*files) == list(range(30))


@pytest.mark.slow
def test_frames_that_a_full_disk_refuses_are_counted_and_the_files_still_play(tmp_path, target):
    program = """if True:
        import resource, sys, streamflow as sf
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        cameras = sf.live({"a": sys.argv[1]}, realtime=False)
        cameras.record(sys.argv[2]).wait()
        status = cameras.status()["a"]
        print(status.recorded_frames, status.lost_frames, status.failed_recordings)"""
    command = [sys.executable, "-c", program, make_video(tmp_path / "a.mp4", 400, gop=10), target]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    recorded, lost, failures = map(int, done.stdout.split())
    held = packets_in("video", *sorted((tmp_path / "kept/a").iterdir()))
    assert recorded == len(held) == 400 - lost and lost and failures > 1
    assert "The recording of camera 'a' loses frames" in done.stderr and "too large" in done.stderr


@pytest.mark.slow
async def test_a_disk_that_stalls_loses_counted_frames_and_holds_up_nothing(short, target, monkeypatch):
    disk, add = threading.Event(), PacketFile.add
    monkeypatch.setattr(PacketFile, "add", lambda *args: (disk.wait(PATIENCE_S), add(*args)))
    cameras = sf.live({"a": short}, loop=True, history_bytes=8000)
    async with cameras.record(target) as recording, cameras.open() as frames:
        await until(lambda: cameras.status()["a"].lost_frames > 10)
        assert "slower than the camera" in cameras.status()["a"].recording_error and await read(frames, 3)
        disk.set()
        await until(lambda: len(recording.files) >= 1 and cameras.status()["a"].recorded_frames > 100)
    status = cameras.status()["a"]
    assert len(packets_in("video", *recording.files)) == status.recorded_frames and len(recording.files) > 1
    assert status.recorded_frames + status.lost_frames <= status.received and status.failed_recordings


@pytest.mark.slow
def test_a_program_that_just_ends_completes_its_files(short, tmp_path, target):
    program = """if True:
        import sys, time, streamflow as sf
        cameras = sf.live({"a": sys.argv[1]}, loop=True)
        cameras.record(sys.argv[2])
        while (received := cameras.status()["a"].received) < 30:
            time.sleep(0.01)
        print(received)"""
    done = subprocess.run([sys.executable, "-c", program, short, target], capture_output=True, timeout=100, check=True)
    assert len(numbers_in(*tmp_path.glob("kept/a/*"))) >= int(done.stdout) and not done.stderr


def test_what_can_not_be_recorded_is_refused_at_once(short, tmp_path, target):
    cameras = sf.live({"a": short})
    for path, options, message in [
        (tmp_path / "{camera}.mp4", {}, "{camera} and {time}"),
        (tmp_path / "{time}.mp4", {}, "{camera} and {time}"),
        (tmp_path / "{camera}{time}{other}.mp4", {}, "{camera} and {time}"),
        (tmp_path / "{camera}{time.mp4", {}, "{camera} and {time}"),
        (tmp_path, {}, "must end in .mp4"),
        ("rtsp://me:hunter2@127.0.0.1/{camera}{time}.mp4", {}, "local file"),
        (short / "{camera}/{time}.mp4", {}, "can't write into"),
        (target, {"camera": "b"}, "no camera named"),
        (target, {"segment_s": 0}, "segment_s"),
        (target, {"keep_s": -1}, "keep_s"),
        (target, {"keep_bytes": 0.5}, "keep_bytes"),
    ]:
        with pytest.raises(sf.UsageError, match=message):
            cameras.record(path, **options)
    assert cameras.status()["a"].state == "stopped" and not list(tmp_path.iterdir())
