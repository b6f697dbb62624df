"""Event clips, with files as cameras. Those across a lost connection are in `test_rtsp.py`."""

import asyncio
import threading

import av
import numpy as np
import pytest

import streamflow as sf
from streamflow.video.live.recording.files import PacketFile
from streamflow.video.live.recording.history import PacketHistory
from tests.footage import frame_numbers, make_video
from tests.live.watching import PATIENCE_S, read_all, read_until, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def frames_of(path):
    with sf.Video(path) as video:
        return video[:]


async def saved(future):
    return await asyncio.wait_for(future, PATIENCE_S)


@pytest.mark.parametrize(
    ("name", "ending", "options"),
    [
        ("a.mp4", ".mp4", {}),
        ("a.ts", ".mp4", {"options": {"x264-params": "open-gop=1"}}),
        ("a.mkv", ".mov", {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none:open-gop=0"}}),
        ("a.avi", ".mkv", {"codec": "mjpeg"}),
    ],
)
async def test_a_clip_holds_the_cameras_own_frames_from_the_keyframe_before(tmp_path, name, ending, options):
    path = make_video(tmp_path / name, 60, rate=200, gop=10, **options)
    cameras = sf.live({"a": path}, when_full="block", buffer=1).configure(prefetch=1)
    async with cameras.open() as frames:
        await read_until(frames, lambda frame: frame.indices[0] == 30)
        await until(lambda: cameras.status()["a"].frames == 34)  # it is held there, so "now" is known
        future = cameras.save("a", target := tmp_path / "events" / f"one{ending}", before_s=0.052, after_s=0.052)
        await read_all(frames)
        assert await saved(future) == [target]
    numbers = frame_numbers(clip := frames_of(target))
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert 20 <= numbers[0] <= 24 and 41 <= numbers[-1] <= 48
    assert np.array_equal(clip, frames_of(path)[numbers])
    with av.open(target) as file:
        times = [frame.time for frame in file.decode(video=0)]
    assert times == pytest.approx(np.arange(len(numbers)) / 200, abs=1e-3)


async def test_a_clip_goes_on_where_a_file_starts_over_and_ends_with_the_run(short, tmp_path):
    cameras = sf.live({"a": short}, loop=True)
    async with cameras.open():
        await until(lambda: cameras.status()["a"].frames)
        future = cameras.save("a", tmp_path / "a.mp4", after_s=1000)
        with pytest.raises(sf.UsageError, match="still being written"):
            cameras.save("a", tmp_path / "a.mp4")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        await until(lambda: cameras.status()["a"].frames > 70)
        await until(lambda: (tmp_path / "a.mp4").exists() and (tmp_path / "a.mp4").stat().st_size > 3000)
        (tmp_path / "killed.mp4").write_bytes((tmp_path / "a.mp4").read_bytes())
    assert frame_numbers(frames_of((await saved(future))[0]))[:66] == [number % 40 for number in range(66)]
    with av.open(tmp_path / "killed.mp4") as file:
        assert frame_numbers([next(file.decode(video=0)).to_ndarray(format="rgb24")]) == [0]


async def test_removing_a_camera_ends_its_clips_and_their_number_is_bounded(short, tmp_path):
    cameras = sf.live({"a": short}, loop=True)
    async with cameras.open():
        await until(lambda: cameras.status()["a"].frames)
        futures = [cameras.save("a", tmp_path / f"{number}.mp4", after_s=1000) for number in range(32)]
        with pytest.raises(sf.OverloadedError, match="32 clips"):
            cameras.save("a", tmp_path / "more.mp4")
        cameras.remove("a")
        assert [len(await saved(future)) for future in futures] == [1] * 32


@pytest.mark.parametrize(("keep_s", "most_bytes"), [(0.5, 10**9), (100, 15_000), (100, 1000)])
def test_the_history_is_bounded_in_time_and_in_bytes(tmp_path, keep_s, most_bytes):
    history, sizes = PacketHistory("a", keep_s, most_bytes), []
    with av.open(make_video(tmp_path / "a.mp4", 100, gop=10, options={"bf": "0"})) as file:
        history.connect(file.streams[0], None, 0.04)
        for packet in (each for each in file.demux() if each.size):
            history.add(packet, float(packet.pts * packet.time_base), 0)
            sizes.append(history.nbytes)
    assert max(sizes) <= most_bytes
    future = history.save(tmp_path / "clip.mp4", 100, 0).saved
    if most_bytes == 1000:
        assert "no keyframe" in str(future.exception(PATIENCE_S)) and not (tmp_path / "clip.mp4").exists()
    else:
        numbers = frame_numbers(frames_of(future.result(PATIENCE_S)[0]))
        assert numbers == list(range(numbers[0], 100)) and numbers[0] in ([80] if keep_s < 1 else range(10, 100, 10))


async def test_a_disk_that_stalls_holds_up_no_camera_and_fills_no_memory(short, tmp_path, monkeypatch):
    disk, add = threading.Event(), PacketFile.add
    monkeypatch.setattr(PacketFile, "add", lambda *args: (disk.wait(PATIENCE_S), add(*args)))
    cameras = sf.live({"a": short}, loop=True, history_bytes=4000)
    async with cameras.open():
        await until(lambda: cameras.status()["a"].frames)
        future, frames = cameras.save("a", tmp_path / "a.mp4", after_s=1000), cameras.status()["a"].frames
        await until(lambda: cameras.status()["a"].frames > frames + 60)
        disk.set()
        with pytest.raises(sf.VideoError, match="slower than the camera"):
            await saved(future)
    assert 0 < len(frames_of(tmp_path / "a.mp4")) < 42


async def test_what_can_not_be_saved_is_said(short, tmp_path, caplog):
    cameras, path = sf.live({"a": short}, loop=True), tmp_path / "a.mp4"
    cameras.add("forgetful", short, history_s=0)
    cameras.add("vp8", make_video(tmp_path / "a.webm", 10, codec="libvpx"))
    with pytest.raises(sf.UsageError, match="no pipeline is reading"):
        cameras.save("a", path)
    async with cameras.open():
        await until(lambda: all(each.frames for each in cameras.status().values()))
        for name, target, options, message in [
            ("b", path, {}, "no camera named"),
            ("a", path, {"before_s": 30}, "history_s=30"),
            ("forgetful", path, {"before_s": 0}, "history_s=1"),
            ("a", path, {"after_s": float("nan")}, "after_s"),
            ("a", tmp_path / "a.txt", {}, "must end in .mp4"),
            ("a", "rtsp://127.0.0.1/a.mp4", {}, "local file"),
            ("a", short, {}, "being played"),
        ]:
            with pytest.raises(sf.UsageError, match=message):
                cameras.save(name, target, **options)
        with pytest.raises(sf.VideoError, match=r"inside\.mp4: it can't be written"):
            await saved(cameras.save("a", short / "inside.mp4", after_s=0))
        with pytest.raises(sf.VideoError, match=r"Save it as \.mkv"):
            await saved(cameras.save("vp8", path, after_s=0))
        assert len(frames_of((await saved(cameras.save("vp8", tmp_path / "a.mkv", after_s=0)))[0]))
    assert "inside.mp4 of camera 'a' was not saved" in caplog.text and not path.exists()
    assert [each.failed_saves for each in cameras.status().values()] == [1, 0, 1]


@pytest.mark.parametrize("b_frames", [0, 3])
def test_a_first_packet_without_a_timestamp_costs_no_frame_and_no_long_pause(tmp_path, b_frames):
    history = PacketHistory("a", 10, 10**6)
    with av.open(make_video(tmp_path / "a.mp4", 20, options={"bf": str(b_frames)})) as file:
        history.connect(file.streams[0], None, 0.04)
        for number, packet in enumerate(each for each in file.demux() if each.size):
            history.add(packet, 7 + float(packet.pts * packet.time_base) if number else None, 0)
    with sf.Video(history.save(tmp_path / "clip.mp4", 10, 0).saved.result(PATIENCE_S)[0]) as video:
        assert frame_numbers(video[:]) == list(range(20))
        assert np.diff(video.times) == pytest.approx([0.08 if b_frames else 0.04] + [0.04] * 18)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("open_groups", [0, 1])
def test_a_clip_is_split_where_a_decoder_could_not_go_on_after_a_reconnection(tmp_path, codec, open_groups):
    options = {f"{codec[3:]}-params": f"open-gop={open_groups}" + ":log-level=none:pools=none" * (codec == "libx265")}
    path, history = make_video(tmp_path / "a.ts", 36, codec=codec, options=options), PacketHistory("a", 10, 10**6)
    for skipped in (0, 5):
        with av.open(path) as file:
            history.connect(file.streams[0], None, 0.04)
            for packet in [each for each in file.demux() if each.size][skipped:]:
                history.add(packet, float(packet.pts * packet.time_base), 0)
    files = history.save(tmp_path / "clip.mp4", 10, 0).saved.result(PATIENCE_S)
    assert len(files) == 1 + open_groups
    assert [number for file in files for number in frame_numbers(frames_of(file))] == [*range(36), *range(12, 36)]
