import gc
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from streamflow.video.index import file_format, listing
from streamflow.video.index import store as index_store
from streamflow.video.index.scan import build_index
from streamflow.video.index.store import load_index
from streamflow.video.index.timing import display_order, mended_stamps, reorder_depth
from streamflow.video.io.inputs import identity
from streamflow.video.io.storage import LocalFile
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.video.kinds import BEFORE_FFMPEG_8, PADDED, X265, turned

NAN = float("nan")


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """The files that were scanned, starting from empty caches."""
    names = []
    monkeypatch.setenv("STREAMFLOW_CACHE_DIR", str(tmp_path / "cache"))
    as_a_new_process()
    monkeypatch.setattr(
        index_store, "build_index", lambda file, **more: names.append(file.name) or build_index(file, **more)
    )
    return names


def as_a_new_process():
    index_store._memory.clear()


def entries(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_a_file_is_scanned_once_across_threads_and_processes(suffix, tmp_path, scans):
    path = make_video(tmp_path / "data" / f"a.{suffix}")
    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(load_index, [path] * 8)
    as_a_new_process()
    again = load_index(path)
    assert (again.decoder, again.orientation, repr(again)) == (first.decoder, first.orientation, repr(first))
    assert all(map(np.array_equal, again.arrays(), first.arrays()))
    with Video(path) as video:
        assert frame_numbers(video.read([25])) == [25]
    assert len(scans) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: data.replace(b"index %d" % index_store.FORMAT_VERSION, b"index 0", 1),
    ],
    ids=["empty", "cut", "flipped bit", "other version"],
)
def test_a_spoilt_entry_is_rebuilt(spoil, tmp_path, scans):
    path = make_video(tmp_path / "a.mp4")
    load_index(path)
    (entry,) = entries(tmp_path)
    entry.write_bytes(spoil(entry.read_bytes()))
    for _ in range(2):
        as_a_new_process()
        assert len(load_index(path)) == 30
    assert len(scans) == 2


def store(path, index, version):
    data = file_format.to_bytes(index, identity(path))
    data = data.replace(b"index %d" % file_format.FORMAT_VERSION, b"index %d" % version, 1)
    with closing(LocalFile(str(path))) as file:
        index_store.kept_index(file).write([data])
    as_a_new_process()


def with_packets(index, **changes):
    return replace(index, packets=replace(index.packets, **changes))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda index: with_packets(index, offsets=index.packets.offsets + 10**6),
        lambda index: with_packets(index, sizes=-index.packets.sizes),
        lambda index: with_packets(index, sizes=index.packets.sizes.astype(np.int32)),
        lambda index: with_packets(index, keys=index.packets.keys[:5]),
        lambda index: with_packets(index, frames=index.packets.frames[::-1]),
        lambda index: replace(index, frame_packets=index.frame_packets + 1),
        lambda index: replace(index, keyframes=index.keyframes + 1),
        lambda index: replace(index, times=index.times[::-1]),
        lambda index: replace(index, width=2**31),
        lambda index: replace(index, duration=1e308),
        lambda index: replace(index, decoder=replace(index.decoder, name="aac")),
    ],
)
def test_an_entry_with_a_true_checksum_but_impossible_contents_is_rebuilt(spoil, tmp_path, scans):
    path = make_video(tmp_path / "a.mp4")
    store(path, spoil(load_index(path)), file_format.FORMAT_VERSION)
    with Video(path) as video:
        assert frame_numbers(video.read([29, 13])) == [29, 13]
    assert len(scans) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_an_entry_of_an_older_version_is_made_again_in_its_place(version, tmp_path, scans):
    path = make_video(tmp_path / "a.mp4")
    store(path, replace(load_index(path), width=8), version)
    for _ in range(2):
        assert load_index(path).width == 96
        as_a_new_process()
    assert len(scans) == 2 and len(entries(tmp_path)) == 1


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_ctrl_c_inside_the_demuxer_is_never_dropped_or_taken_for_damage(suffix, tmp_path, scans):
    data = make_video(tmp_path / f"a.{suffix}", 6).read_bytes()

    def interrupt(frame, event, _):  # Python may raise it wherever a function is entered or resumed
        nonlocal left
        ours = all(each.f_code.co_filename.endswith("container.py") for each in (frame, frame.f_back))
        if ours and frame.f_back.f_code.co_name != "close" and not (left := left - 1):
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    for moment in range(1, 2000):
        left = moment
        gc.disable()  # a generator that is collected counts as resumed
        sys.settrace(interrupt)
        try:
            index = load_index(data)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
            gc.enable()
    assert moment > 20 and left > 0
    assert (len(index), index.losses) == (6, ())


def test_ctrl_c_ends_the_scan_of_a_file_and_nothing_is_stored(tmp_path, scans):
    class Interrupting(LocalFile):
        reads = 0

        def read(self, offset, count):
            self.reads += 1
            if self.reads == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.02)
            return super().read(offset, count)

    path = make_video(tmp_path / "a.mkv", 300, options=PADDED)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with closing(Interrupting(str(path))) as storage, pytest.raises(KeyboardInterrupt):
            index_store.index_of(storage)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert storage.reads < 100
    assert not (tmp_path / "cache").exists()
    assert len(load_index(path)) == 300


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_low_memory_is_neither_taken_for_damage_nor_stored(tmp_path, scans):
    path = make_video(tmp_path / "a.avi", 10, size=(720, 1280))
    code = """
import os, resource, sys, warnings
import streamflow as sf
from streamflow.video import limits
warnings.simplefilter("error", sf.VideoWarning)
limits._SPARE_BYTES = 2**22  # so that scans get as far as the decoder
for spare in range(8, 150, 6):
    os.utime(sys.argv[1], ns=(spare, spare))
    if not (child := os.fork()):
        cap = int(open("/proc/self/statm").read().split()[0]) * 4096 + spare * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            print(len(sf.Video(sys.argv[1])), flush=True)
        except BaseException as error:
            print(type(error).__name__, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""
    root = Path(__file__).parents[2]
    ran = subprocess.run([sys.executable, "-c", code, path], cwd=root, capture_output=True, text=True, timeout=100)
    outcomes = ran.stdout.split()
    assert set(outcomes) == {"MemoryError", "10"}, ran.stderr
    assert len(entries(tmp_path)) <= outcomes.count("10")


def test_a_changed_file_gets_a_new_index(tmp_path, scans):
    assert len(load_index(make_video(tmp_path / "a.mp4", 10))) == 10
    assert len(load_index(make_video(tmp_path / "a.mp4", 20))) == 20


def test_a_cache_folder_that_cannot_be_written_costs_only_a_scan(tmp_path, scans):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert len(load_index(make_video(tmp_path / "a.mp4"))) == 30


def test_memory_is_bounded_and_bytes_leave_nothing_on_disk(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(index_store._memory, "_most", 1)
    first, second = (make_video(tmp_path / "a.mp4", frames).read_bytes() for frames in (5, 6))
    for source in (first, first, second, first):
        load_index(source)
    assert len(scans) == 3
    assert entries(tmp_path) == []


def test_an_mp4_is_indexed_from_its_own_tables(tmp_path):
    class Counting(LocalFile):
        total = 0

        def read(self, offset, count):
            self.total += count
            return super().read(offset, count)

    path = make_video(tmp_path / "a.mp4", 300, gop=100, options=PADDED)
    with closing(Counting(str(path))) as storage:
        assert build_index(storage).keyframes.tolist() == [0, 100, 200]
        assert storage.total < storage.size / 3


PLAIN = ["h264.mp4", "h264.mkv", "hevc.mp4", "av1.mp4", "vp8.webm", "vp9.webm", "open_gop.mp4", "yuv420p10le.mp4"]
PLAIN += ["variable_rate.mp4", "edit_list.mp4", "intra_refresh.mp4", "all_keyframes.mp4"]
TAGGED = {
    "hlg": {"options": {"x264-params": "transfer=arib-std-b67:colorprim=bt2020:sar=5/7:fullrange=on:cqm=jvt"}},
    "buffered": {"options": {"crf": "-1", "x264-params": "bitrate=90:nal-hrd=vbr:vbv-maxrate=99:vbv-bufsize=99"}},
    "cropped": {"size": (50, 100), "container_options": {"movflags": "negative_cts_offsets"}},
    "pq": {"codec": "libx265", "options": {"x265-params": X265 + "transfer=smpte2084:sar=2"}},
}


@pytest.mark.parametrize("name", [*PLAIN, *TAGGED])
def test_a_plain_file_is_indexed_without_decoding_as_it_would_be_with(name, file_of_kind, tmp_path, monkeypatch):
    if BEFORE_FFMPEG_8 and name in ("av1.mp4", "variable_rate.mp4"):
        pytest.skip("this FFmpeg reads no size from AV1's header, and guesses how long a last frame is")
    path = turned(make_video(tmp_path / "a.mp4", 9, **TAGGED[name]), 90) if name in TAGGED else file_of_kind(name)
    with closing(LocalFile(str(path))) as storage:
        with monkeypatch.context() as patch:
            patch.setattr(listing, "_decode", None)
            quick = build_index(storage)
        monkeypatch.setattr(listing, "form_by_headers", lambda *_: None)
        monkeypatch.setattr(listing, "sample_table", lambda *_: None)
        assert file_format.to_bytes(quick, "") == file_format.to_bytes(build_index(storage), "")


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([5, 6, 9], [0, 1, 4]),
        ([NAN, NAN, NAN], [0, 1, 2]),
        ([NAN, 4, NAN, 8, NAN], [0, 1, 3, 5, 6]),
        ([0, 0, 2, 2], [0, 1, 2, 3]),
        ([0, 1, 4.25, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([0, 1, 3.25, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([0, 1, 3, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([0, 1, 2, 2, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([0, 1, 9e9, 3, 7, 8], [0, 1, 2, 3, 7, 8]),
        ([0, 1, 500, 501, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([0, 1, 500, -300, 4, 5], [0, 1, 2, 3, 4, 5]),
        ([1.25, 1, 2, 3, 7], [0, 1, 2, 3, 7]),
        ([0, -5, 2, 3, 4, 5, 9], [0, 1, 2, 3, 4, 5, 9]),
        ([*range(20), *range(70)], list(range(90))),
        ([7, 8, 9, 7, 8], [0, 1, 2, 3, 4]),
        ([0, 1, 500, 501], [0, 1, 2, 3]),
    ],
)
def test_times_are_mended(stamps, times):
    mended = mended_stamps(np.array(stamps, float), step=1, max_gap=10)
    assert (mended - mended[0]).tolist() == times


def test_reorder_depth_is_that_of_the_gop():
    depths = [reorder_depth(display_order(np.array(each, float))) for each in ([0, 1], [0, 3, 1, 2], [0, 4, 2, 1, 3])]
    assert depths == [0, 1, 2]
