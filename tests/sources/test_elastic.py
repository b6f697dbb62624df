"""Resuming in mid-epoch on other ranks, with another batch size, or on files that have changed."""

import itertools
import json
import os
import shutil
import tarfile
import zlib
from collections import Counter

import pytest

import streamflow as sf
from tests.footage import make_video
from tests.training.numbered import all_shown, every_frame, make_dataset, rows
from tests.training.resumable import Squares, SquaresTogether

LENGTHS = [30, 11, None, 3, 22, 17, 9]
PIXELS = sf.decode(on_error="skip") | sf.crop(32, 32, mode="random") | sf.flip()
SOURCES = {
    "sequential": {},
    "shuffled": {"shuffle": True, "group_size": 3},
    "weighted": {"sampling": "random", "clips_per_video": 3, "shuffle": True, "weights": [3, 1, 1, 0, 2, 1, 1]},
    "lengths": {"frames": 16, "lengths": [3, 9, 17], "sampling": "random", "clips_per_video": 4, "shuffle": True},
}
JOBS = [
    [(3, 2, 1), (2, 2, 1), (2, 3, None)],
    [(1, 3, 2), (5, 2, 0), (2, 2, 1), (1, 4, None)],
    [(2, 2, 2), (2, 3, None)],
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def batches_of(make, job):
    """Each stretch of a job has its ranks, batch size and steps, and starts from the state of the last one's rank 0."""
    batches, state = [], None
    for ranks, size, steps in job:
        loaders = [make((rank, ranks), size) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            loader.set_epoch(0)
        taken = [list(itertools.islice(loader, steps)) for loader in loaders]
        assert len(set(map(len, taken))) == 1
        batches += itertools.chain(*taken)
        state = json.loads(json.dumps(loaders[0].state_dict()))
    assert state["epoch"] == 1 and "earlier" not in state
    return batches


@pytest.mark.parametrize("job", JOBS, ids=["losing nodes", "gaining nodes", "batch size"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_clip_comes_once_with_its_own_crop_and_flip(videos, source, job):
    def make(shard, size):
        return sf.clips(videos, **{"frames": 3} | SOURCES[source], shard=shard) | PIXELS | sf.batch(size)

    def real(batches):
        clips = [clip for clip in rows(batches) if clip.valid.any()]
        return Counter((clip.path, zlib.crc32(clip.frames.tobytes()), clip.rng.random()) for clip in clips)

    assert real(batches_of(make, job)) == real(make(False, 2))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("items", [[n**2 for n in range(14)], Squares(), SquaresTogether(), None], ids=type)
def test_every_item_of_a_source_comes_once(items, job):
    def make(shard, size):
        source = sf.source(items or (lambda: (n**2 for n in range(14))), shuffle=items is not None, shard=shard)
        return source | sf.batch(size, pad=lambda item: -1)

    got = [item for batch in batches_of(make, job) for item in batch.tolist() if item >= 0]
    assert sorted(got) == [n**2 for n in range(14)]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda videos, shard: sf.streams(videos, 2, 4, shard=shard), "in the middle of a video"),
        (lambda videos, shard: sf.clips(videos, 4, shard=shard, shard_by="video"), "has given each video"),
        (lambda videos, shard: sf.source(range(20), shard=shard) | sf.batch(4) | sf.unbatch(), "two parts of one item"),
    ],
)
def test_what_cannot_be_dealt_anew_is_refused_but_between_epochs(videos, make, reason):
    saved = make(videos, (0, 2))
    next(iter(saved))
    with pytest.raises(sf.UsageError, match=rf"number of ranks was 2, and is 3.*{reason}.*set_epoch\(1\)"):
        make(videos, (0, 3)).load_state_dict(saved.state_dict())
    list(saved)
    make(videos, (0, 3)).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2), (2, 1)])
@pytest.mark.parametrize(
    "make",
    [
        lambda videos, shard: sf.streams(videos, 2, 4, shuffle=True, shard=shard),
        lambda videos, shard: sf.clips(videos, 4, shuffle=True, shard=shard, shard_by="video"),
        lambda videos, shard: sf.clips(videos, 4, sampling="random", shard=shard, shard_by="video"),
    ],
)
def test_a_state_from_after_the_last_batch_goes_on_with_any_ranks(videos, make, before, after):
    """Trainers count their steps, and so save without having asked for more."""

    def loader(ranks):
        return make(videos, (0, ranks)) | sf.decode(on_error="skip") | sf.batch(2)

    saved, resumed, unbroken = loader(before), loader(after), loader(after)
    list(itertools.islice(saved, len(loader(before))))
    resumed.load_state_dict(state := saved.state_dict())
    assert state["epoch"] == 0 and resumed.state_dict() == state
    unbroken.set_epoch(1)
    assert all_shown(resumed) == all_shown(unbroken) and "ended" not in resumed.state_dict()


LAZY = {
    "clips": lambda *videos, **shard: sf.clips(*videos, 4, **shard),
    "streams": lambda *videos, **shard: sf.streams(*videos, 1, 4, **shard),
}


@pytest.mark.parametrize("source", LAZY)
def test_a_resume_names_a_file_that_would_shift_its_position(tmp_path, source):
    videos = make_dataset(tmp_path, [12, 12, 12])

    def resumed():
        loader = LAZY[source](videos) | sf.decode(on_error="skip") | sf.batch(1)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        return all_shown(loader)

    first = LAZY[source](videos) | sf.decode(on_error="skip") | sf.batch(1)
    list(itertools.islice(first, 4))
    state = first.state_dict()
    os.rename(videos[0][0], tmp_path / "away")
    with pytest.raises(sf.UsageError, match=r"dataset has changed.*00\.mp4 can't be read.*set_epoch\(1\)"):
        resumed()
    make_video(videos[0][0], 20)
    with pytest.raises(sf.UsageError, match=r"00\.mp4 has another length"):
        resumed()
    os.replace(tmp_path / "away", videos[0][0])
    os.remove(videos[2][0])  # nothing before the position rests on this one
    assert resumed() == every_frame([12, 12])[16:]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("source", LAZY)
def test_a_file_that_is_replaced_between_epochs_is_read_anew(tmp_path, source, ranks):
    videos = make_dataset(tmp_path, [12, 8])
    loaders = [LAZY[source](videos, shard=(rank, ranks)) | sf.decode() | sf.batch(1) for rank in range(ranks)]
    for length in (12, 20, 5):
        os.replace(make_video(tmp_path / "new.mp4", length), videos[0][0])
        counts, epochs = list(map(len, loaders)), list(map(list, loaders))
        assert counts == list(map(len, epochs))
        assert sorted(all_shown(itertools.chain(*epochs))) == every_frame([length, 8])


def test_max_skips_counts_each_video_of_a_lost_shard(tmp_path, videos):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for number in range(4):
            shard.add(videos[3][0], f"{number}.mp4")
    loader = sf.clips(tmp_path / "shard.tar", 2, sampling="random") | sf.decode(on_error="skip", max_skips=3)
    shutil.move(tmp_path / "shard.tar", tmp_path / "away")
    with pytest.raises(sf.VideoError, match="max_skips=3"):
        list(loader)
