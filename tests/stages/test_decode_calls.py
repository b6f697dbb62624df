"""What keeps Python's share of a clip small. These count calls and buffers, and time nothing."""

import shutil
import threading

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.runtime.buffers import lease_of
from streamflow.stages.decode.work import DecodeWork
from tests.training.numbered import all_shown, every_frame, make_dataset

pytestmark = pytest.mark.usefixtures("no_leaks")
LENGTHS = [190] * 4
SOURCES = {"clips": lambda videos: sf.clips(videos, 2), "streams": lambda videos: sf.streams(videos, 4, 2)}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


@pytest.mark.parametrize("source", SOURCES)
def test_clips_that_follow_each_other_share_a_call(dataset, source, monkeypatch):
    sizes, run_many = [], DecodeWork.run_many
    monkeypatch.setattr(DecodeWork, "run_many", lambda work, tasks: sizes.append(len(tasks)) or run_many(work, tasks))
    batches = list(SOURCES[source](dataset) | sf.decode(workers=2) | sf.resize(48, 48) | sf.batch(4))
    assert sorted(all_shown(batches)) == every_frame(LENGTHS)
    assert sizes[0] == 1 and max(sizes) > 1


@pytest.mark.parametrize("source", SOURCES)
def test_a_consumer_that_lets_go_of_its_batches_gets_the_same_memory_again(dataset, source):
    loader = SOURCES[source](dataset * 3) | sf.decode(workers=1) | sf.resize(48, 48) | sf.batch(4)
    blocks = [lease_of(np.asarray(batch.frames)).block.memory for batch in loader]
    # A window has 34 batches at most, and a worker that loses its core may still hold the window before.
    assert len(set(map(id, blocks))) < len(blocks) / 3


def test_one_slow_run_lets_the_others_fill_the_room_of_the_empty_queue(dataset, tmp_path, monkeypatch):
    started, enough, run_many = [], threading.Event(), DecodeWork.run_many
    ahead = 9 + 2 * 4  # the window of two workers, and the two batches that the queue lacks

    def hold_the_first(work, tasks):
        started.append(tasks[0].value.video_id)
        if len(started) == ahead:
            enough.set()
        if tasks[0].value.video_id == 0:
            enough.wait(30)
            assert sorted(started) == list(range(ahead))
        return run_many(work, tasks)

    monkeypatch.setattr(DecodeWork, "run_many", hold_the_first)
    clips = sf.clips([shutil.copy(dataset[0][0], tmp_path / f"{n}.mp4") for n in range(32)], 190)
    assert len(list(clips | sf.decode(workers=2) | sf.resize(48, 48) | sf.batch(4))) == 8
