import os
import shutil
import time

import numpy as np
import pytest

import streamflow as sf
from streamflow.sources.dataset import extents
from streamflow.video.index import store
from streamflow.video.io import kept
from streamflow.video.io.kept import KeptFile
from tests.footage import frame_numbers, make_video
from tests.sources.test_stores import parquet, write_tar


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def write_dataset(kind, folder, lengths):
    videos = [make_video(folder / f"{n}.mp4", length, start=100 * n).read_bytes() for n, length in enumerate(lengths)]
    if kind == "tar":
        return write_tar(folder / "a.tar", {f"{number}.mp4": video for number, video in enumerate(videos)})
    return parquet([{"video": video} for video in videos], folder) if kind == "parquet" else str(folder)


def numbers_of(source):
    return [number for clip in source | sf.decode() for number in frame_numbers(clip.frames)]


@pytest.mark.parametrize("kind", ["files", "tar", "parquet"])
def test_a_new_version_takes_the_place_of_the_old(kind, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(extents, "LEAST_KEPT", 1)
    counts = []
    for lengths in ([2, 4], [6, 2], [4, 4]):
        source = sf.clips(write_dataset(kind, tmp_path / "set", lengths), 2)
        assert len(source) == sum(lengths) // 2
        assert numbers_of(source) == [*range(lengths[0]), *range(100, 100 + lengths[1])]
        counts.append((len(files_in(cache)), sum(path.stat().st_size for path in files_in(cache / "lengths"))))
    assert len(set(counts)) == 1 and counts[0][1]


def flip_bits(path):
    data = np.frombuffer(path.read_bytes(), np.uint8).copy()
    data[:-100:50] ^= 1
    data[9] ^= 2
    path.write_bytes(data.tobytes())


@pytest.mark.parametrize("spoil", [os.unlink, flip_bits, lambda path: os.truncate(path, path.stat().st_size // 2)])
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_what_is_damaged_or_gone_is_made_again_even_between_epochs(kind, spoil, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(extents, "LEAST_KEPT", 1)
    videos = write_dataset(kind, tmp_path / "set", [4, 2])
    source = sf.clips(videos, 2)
    assert len(source) == 3
    for again in (lambda: source, lambda: sf.clips(videos, 2)):
        for path in files_in(cache):
            spoil(path)
        store._memory.clear()
        assert numbers_of(again()) == [0, 1, 2, 3, 100, 101] and len(again()) == 3


def test_beyond_its_bound_the_folder_loses_what_was_unused_longest_and_nothing_else(cache, monkeypatch):
    monkeypatch.setenv("STREAMFLOW_CACHE_MAX_BYTES", "35000")
    old = [KeptFile("tables", name, 1) for name in "abc"]
    for age, file in zip((5, 4, 3), old, strict=True):
        file.write([bytes(10_000)])
        os.utime(file.path, (time.time() - age * kept.IN_USE_S,) * 2)
    (users := cache / "tables" / "mine.csv").write_bytes(bytes(10**5))
    os.utime(users, (0, 0))
    assert old[0].read()
    KeptFile("index", "d", 1).write([bytes(10_000)])
    assert [file.read() is not None for file in old] == [True, False, True] and users.exists()
    KeptFile("index", "e", 1).write([bytes(10_000)])
    assert len(files_in(cache)) == 5  # all are in use


def test_a_bound_that_is_no_number_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMFLOW_CACHE_MAX_BYTES", "10GB")
    with pytest.raises(sf.UsageError, match="STREAMFLOW_CACHE_MAX_BYTES must be a number"):
        sf.Video(make_video(tmp_path / "a.mp4", 2))


def test_a_tables_videos_need_a_folder_with_room(tmp_path, cache):
    videos = write_dataset("parquet", tmp_path / "set", [2])
    shutil.rmtree(cache, ignore_errors=True)
    cache.write_text("a file in the folder's place")
    with pytest.raises(sf.UsageError, match="Set STREAMFLOW_CACHE_DIR"):
        sf.clips(videos)
