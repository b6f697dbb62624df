from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from streamflow.video import Video, load_index
from streamflow.video.index import store as index_store
from streamflow.video.index.scan import build_index
from streamflow.video.index.timing import display_order, frame_times, reorder_depth
from streamflow.video.io.storage import LocalFile
from tests.footage import frame_numbers, make_video
from tests.video.kinds import PADDED

NAN = float("nan")


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """The files that were scanned, starting from empty caches."""
    names = []
    monkeypatch.setenv("STREAMFLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(index_store, "_memory", index_store._Memory())
    monkeypatch.setattr(index_store, "build_index", lambda storage: names.append(storage.name) or build_index(storage))
    return names


def as_a_new_process():
    index_store._memory = index_store._Memory()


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


def test_a_changed_file_gets_a_new_index(tmp_path, scans):
    assert len(load_index(make_video(tmp_path / "a.mp4", 10))) == 10
    assert len(load_index(make_video(tmp_path / "a.mp4", 20))) == 20


def test_a_cache_folder_that_cannot_be_written_costs_only_a_scan(tmp_path, scans):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert len(load_index(make_video(tmp_path / "a.mp4"))) == 30


def test_memory_is_bounded_and_bytes_leave_nothing_on_disk(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(index_store, "MEMORY_BYTES", 1)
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


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([5, 6, 9], [0, 1, 4]),
        ([NAN, NAN, NAN], [0, 1, 2]),
        ([NAN, 4, NAN, 8, NAN], [0, 1, 3, 5, 6]),
        ([0, 0, 2, 2], [0, 1, 2, 3]),
        ([0, 3, 1, 2], [0, 1, 2, 3]),
        ([7, 8, 9, 7, 8], [0, 1, 2, 3, 4]),
        ([0, 1, 500, 501], [0, 1, 2, 3]),
    ],
)
def test_times_are_mended(stamps, times):
    assert frame_times(np.array(stamps, float), step_s=1, max_gap_s=10).tolist() == times


def test_reorder_depth_is_that_of_the_gop():
    depths = [reorder_depth(display_order(np.array(each, float))) for each in ([0, 1], [0, 3, 1, 2], [0, 4, 2, 1, 3])]
    assert depths == [0, 1, 2]
