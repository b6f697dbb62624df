import os
import zlib

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.workers.process.shared_memory import MappedRange, SharedBuffers, SharedFile, window_around
from tests.conftest import need_module
from tests.forks.children import Child, in_child, needs_fork
from tests.video.http_server import serving

pytestmark = [needs_fork, pytest.mark.usefixtures("no_leaks")]


def loader_of(videos, *, cache=None, **options):
    pipeline = sf.clips(videos, 4, shuffle=True) | sf.decode(workers=2, **options) | sf.resize(64, 64)
    return (pipeline | sf.cache(cache) if cache else pipeline) | sf.batch(4)


def epoch(loader, number):
    loader.set_epoch(number)
    return [zlib.crc32(batch.frames) for batch in loader]


def epoch_and_close(loader, number):
    with loader:
        return epoch(loader, number), loader.stats().items


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thread", "process", "opencv", "cache", "URL"])
@pytest.mark.parametrize("moment", ["between epochs", "in an epoch"])
def test_children_read_a_used_pipeline_with_workers_of_their_own(kind, moment, videos, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    backend = {"backend": "opencv"} if kind == "opencv" else {}
    options = {"process": {"executor": "process"}, "cache": {"cache": tmp_path}}.get(kind, backend)
    names = [videos[0]] * 3 if kind == "URL" else videos
    with loader_of(names, **backend) as plain:
        right = [epoch(plain, number) for number in range(3)]
    with (
        serving(videos[0].read_bytes()) as server,
        loader_of([server.url] * 3 if kind == "URL" else names, **options) as loader,
    ):
        batches = iter(loader)
        own = [zlib.crc32(next(batches).frames)]
        if moment == "between epochs":
            own += [zlib.crc32(batch.frames) for batch in batches]
        children = [Child(epoch_and_close, loader, number) for number in (1, 2)]
        own += [zlib.crc32(batch.frames) for batch in batches]
        assert own == right[0]
        assert [child.result() for child in children] == [(right[1], 9), (right[2], 9)]
        assert epoch(loader, 1) == right[1]


def test_an_iteration_that_the_parent_began_refuses_at_once(videos):
    with loader_of(videos) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(sf.UsageError, match="forked"):
            in_child(next, batches)
        assert len(list(batches)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["between epochs", "in an epoch"])
def test_a_batch_that_a_child_holds_never_changes(moment, videos):
    reading, writing = os.pipe()

    def look_later():
        os.read(reading, 1)
        sums = [zlib.crc32(batch.frames) for batch in held]
        held[0].frames[:] = 1
        return sums

    with loader_of(videos) as plain:
        right = epoch(plain, 0)
    with loader_of(videos, executor="process") as loader:
        batches = iter(loader)
        held = list(batches) if moment == "between epochs" else [next(batches) for _ in range(3)]
        count, child = len(held), Child(look_later)
        held[1].frames[:] = 0
        del held[1:]
        assert [zlib.crc32(batch.frames) for batch in batches] == right[count:]
        epoch(loader, 1)
        assert epoch(loader, 0) == right  # from buffers that have been private
    os.write(writing, b"!")
    assert child.result() == right[:count]
    assert zlib.crc32(held[0].frames) == right[0]
    os.close(reading), os.close(writing)


def test_a_buffer_is_shared_again_when_a_worker_needs_it_after_a_fork():
    buffers = SharedBuffers()
    ours = np.asarray(lease := buffers.lease(100_000))
    size, offset = ours.size, lease.block.offset
    theirs = (
        MappedRange(SharedFile(os.dup(buffers.file.descriptor)), *window_around(offset, size))
        .block(offset, size)
        .memory
    )
    ours[:] = 7
    in_child(int)
    ours[0] = 8
    loan = buffers.lend(lease)
    assert theirs[:2].tolist() == [8, 7]
    in_child(ours.fill, 0)
    theirs[1] = 9
    assert np.asarray(loan.lease)[:3].tolist() == [8, 9, 7]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader")
def test_a_data_loader_forks_a_pipeline_that_has_run(videos):
    data = need_module("torch.utils.data")
    with loader_of(videos, executor="process") as loader:

        class Epochs(data.Dataset):
            def __getitem__(self, number):
                return epoch(loader, number)

        right = [epoch(loader, number) for number in range(2)]
        forking = data.DataLoader(Epochs(), None, sampler=[0, 1], num_workers=2, multiprocessing_context="fork")
        assert list(forking) == right
