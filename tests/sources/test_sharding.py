import os
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import streamflow as sf
from streamflow.sources.sharding import agree
from tests.training.numbered import SPACING, all_shown, every_frame, make_dataset, rows, shown, summary

LENGTHS = [40, 5, None, 64, 16, 9, 1]
SOURCES = {
    "clips": lambda videos, **options: sf.clips(videos, 8, **options),
    "shuffled clips": lambda videos, **options: sf.clips(videos, 8, shuffle=True, group_size=3, **options),
    "streams": lambda videos, **options: sf.streams(videos, 2, 8, shuffle=True, **options),
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def read_ranks(loaders):
    """Return the batches of all ranks, once it is sure that none would wait for another."""
    lengths, epochs = [len(loader) for loader in loaders], [list(loader) for loader in loaders]
    assert [len(batches) for batches in epochs] == lengths == lengths[:1] * len(loaders)
    assert len({tuple(batch.frames.shape for batch in batches) for batches in epochs}) == 1
    return [batch for batches in epochs for batch in batches]


@pytest.mark.parametrize("world", [2, 3, 5])
@pytest.mark.parametrize("source", SOURCES)
def test_ranks_get_equal_numbers_of_batches_and_every_frame_once(videos, source, world):
    stages = sf.decode(on_error="skip") | sf.resize(48, 48) | sf.batch(2)
    loaders = [SOURCES[source](videos, shard=(rank, world)) | stages for rank in range(world)]
    for _ in range(2):
        batches = read_ranks(loaders)
        assert sorted(all_shown(batches)) == every_frame(LENGTHS)
        assert all((clip.label == -100) != clip.valid.any() for clip in rows(batches))


@pytest.mark.parametrize("sampling", ["random", "keyframe", "uniform", "spaced"])
def test_the_shards_together_hold_the_clips_of_one_unsharded_epoch(videos, sampling):
    def loader(shard):
        source = sf.clips(videos, 4, sampling=sampling, clips_per_video=2, shuffle=True, shard=shard)
        return source | sf.decode(on_error="skip") | sf.crop(32, 32, mode="three") | sf.flip() | sf.batch(4)

    def real(batches):
        return [summary(clip) for clip in rows(batches) if clip.valid.any()]

    together = real(read_ranks([loader((rank, 4)) for rank in range(4)]))
    assert together == real(loader(False))
    assert Counter(clip["video_id"] for clip in together) == dict.fromkeys([0, 1, 3, 4, 5, 6], 6)


@pytest.mark.parametrize("source", SOURCES)
def test_ranks_with_no_clip_of_their_own_get_padding_of_the_same_shape(videos, source):
    stages = sf.decode() | sf.resize(48, 48) | sf.batch(2) | sf.to_device("cpu") | sf.normalize(std=1 / 255)
    batches = read_ranks([SOURCES[source](videos[5:6], shard=(rank, 4)) | stages for rank in range(4)])
    assert sorted(all_shown(batches)) == [5 * SPACING + frame for frame in range(9)]
    assert {(batch.frames.dtype, batch.labels.dtype) for batch in batches} == {(torch.float32, torch.int64)}


@pytest.mark.parametrize("executor", ["thread", "inline"])
@pytest.mark.parametrize("source", ["clips", "shuffled clips", "random"])
def test_a_rank_with_nothing_to_read_repeats_what_the_users_stages_make(videos, source, executor):
    make = SOURCES.get(source, lambda videos, **options: sf.clips(videos, 8, sampling="random", **options))
    pairs = sf.filter(lambda clip: clip.label == 1, executor=executor) | sf.map(lambda clip: (clip.frames, clip.label))
    repeats = []
    for rank in range(3):
        loader = make(videos[1:3], shard=(rank, 3)) | sf.decode(on_error="skip") | pairs | sf.batch(2)
        ((frames, labels),) = loader
        assert frames.shape == (1, 8, 64, 96, 3) and frames.any() and labels.tolist() == [1]
        repeats.append(loader.stats()["batch"].repeats)
    assert sorted(repeats) == [0, 1, 1]


@pytest.mark.parametrize("items", [[(np.ones(2), 5)], Subset([(np.ones(2), 5)], [0]), lambda: [(np.ones(2), 5)]])
def test_a_rank_with_no_item_of_a_dataset_repeats_one(items):
    loader = sf.source(items, shard=(1, 2)) | sf.map(lambda pair: (np.tile(pair[0], 2), pair[1])) | sf.batch(2)
    assert [(samples.tolist(), labels.tolist()) for samples, labels in loader] == [([[1, 1, 1, 1]], [5])]


@pytest.mark.parametrize("executor", ["thread", "inline"])
def test_filter_leaves_padding_so_that_ranks_stay_in_step(videos, executor):
    stages = sf.decode(on_error="skip") | sf.filter(lambda clip: clip.label == 3, executor=executor) | sf.batch(2)
    batches = read_ranks([sf.clips(videos, 8, shard=(rank, 4)) | stages for rank in range(4)])
    assert all_shown(batches) == [3 * SPACING + frame for frame in range(64)]
    assert {clip.label for clip in rows(batches)} == {3, -100}


def test_drop_last_drops_the_same_step_on_every_rank(videos):
    stages = sf.decode(on_error="skip") | sf.batch(4, drop_last=True)
    batches = read_ranks([sf.clips(videos, 8, shard=(rank, 3)) | stages for rank in range(3)])
    assert [len(batch) for batch in batches] == [4, 4, 4]


def test_a_rank_gets_other_clips_in_the_next_epoch(videos):
    loader = sf.clips(videos, 8, shuffle=True, shard=(0, 2)) | sf.decode(on_error="skip")
    assert len({frozenset(tuple(shown(clip)) for clip in loader) for _ in range(3)}) == 3


@pytest.mark.parametrize("stage", [sf.flat_map(lambda clip: [clip]), sf.batch(2, timeout_s=1)])
def test_stages_that_would_put_ranks_out_of_step_are_refused(videos, stage):
    with pytest.raises(sf.UsageError, match="ranks would get different numbers"):
        list(sf.clips(videos, 8, shard=(0, 2)) | sf.decode() | stage)


@pytest.mark.parametrize("source", SOURCES)
def test_the_rank_is_read_from_torch_when_iteration_starts(videos, source):
    from torch.testing._internal.distributed.fake_pg import FakeStore  # torch's own group of absent ranks

    def epoch(**options):
        return SOURCES[source](videos, **options) | sf.decode(on_error="skip") | sf.batch(2)

    automatic, whole = epoch(), epoch(shard=False)
    torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        assert all_shown(automatic) == all_shown(epoch(shard=(1, 3)))
        assert sorted(all_shown(whole)) == every_frame(LENGTHS)
    finally:
        torch.distributed.destroy_process_group()
    assert sorted(all_shown(automatic)) == every_frame(LENGTHS)


def random_starts(items, shard):
    loader = sf.source(items, shard=shard) | sf.clips(frames=1, sampling="random") | sf.decode()
    return [int(clip.indices[0]) for clip in loader]


@pytest.mark.parametrize("wrap", [list, lambda paths: Subset(paths, range(8)), lambda paths: lambda: paths])
def test_the_ranks_of_any_source_share_the_draws_of_one_unsharded_epoch(videos, wrap):
    items = wrap([videos[3][0]] * 8)
    first, second = (random_starts(items, (rank, 2)) for rank in range(2))
    assert first != second and sorted(first + second) == sorted(random_starts(items, False))


def test_a_state_that_numbered_each_ranks_items_from_0_ends_its_epoch_with_those_draws(videos):
    paths = [videos[3][0]] * 8
    loader = sf.source(paths, shard=(1, 2)) | sf.clips(frames=1, sampling="random") | sf.decode()
    loader.load_state_dict(loader.state_dict() | {"version": 1, "position": 1})
    loader.load_state_dict(loader.state_dict())
    assert [int(clip.indices[0]) for clip in loader] == random_starts(paths, False)[1:4]
    assert "numbers_by_rank" not in loader.state_dict()


@pytest.mark.parametrize("source", SOURCES)
def test_a_file_that_one_rank_could_not_read_is_tried_again_for_the_epoch(tmp_path, source):
    videos = make_dataset(tmp_path, [8, 40, 8])
    loaders = [SOURCES[source](videos, shard=(rank, 2)) | sf.decode(on_error="skip") | sf.batch(2) for rank in range(2)]
    len(loaders[0])
    os.rename(videos[1][0], tmp_path / "away")
    assert len(loaders[1]) < len(loaders[0])
    os.rename(tmp_path / "away", videos[1][0])
    first, second = map(list, loaders)
    assert len(first) == len(second) and sorted(all_shown(first + second)) == every_frame([8, 40, 8])


@pytest.fixture
def process_group(monkeypatch):
    """A real group of one. The ranks that a test names all use its store, as the ranks of a job do."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("source", SOURCES)
def test_ranks_that_can_talk_plan_by_the_same_lengths_even_if_one_lacks_a_file(tmp_path, source, process_group):
    videos = make_dataset(tmp_path, [8, 40, 8])
    loaders = [SOURCES[source](videos, shard=(rank, 2)) | sf.decode(on_error="skip") | sf.batch(2) for rank in range(2)]
    steps = len(list(loaders[0]))
    os.remove(videos[1][0])
    assert len(loaders[1]) == len(list(loaders[1])) == steps


def test_ranks_share_out_a_set_in_an_order_that_no_hash_seed_changes():
    assert list(sf.source(set("abcdefgh"), shard=(1, 2))) == list("bdfh")


@pytest.mark.parametrize("source", SOURCES)
def test_a_rank_that_finds_other_videos_in_the_folder_says_so(tmp_path, source, process_group, monkeypatch):
    def rank(number):
        monkeypatch.setattr("streamflow.sources.sampled._times_listed", Counter())  # as in its own process
        return SOURCES[source](tmp_path, shard=(number, 2))

    videos = make_dataset(tmp_path, [8, 8, 8])
    list(rank(0))
    os.remove(videos[1][0])
    with pytest.raises(sf.UsageError, match="finds 2 videos, and another 3"):
        list(rank(1))
    assert list(SOURCES[source](tmp_path, shard=(1, 2)))  # listed anew, later in the job


@pytest.mark.parametrize("source", SOURCES)
def test_datasets_whose_files_have_the_same_names_keep_their_own_lengths(tmp_path, source, process_group):
    for name, lengths in {"left": [8, 8], "right": [24, 16]}.items():
        videos = make_dataset(tmp_path / name, lengths)
        loaders = [SOURCES[source](videos, shard=(rank, 2)) | sf.decode() | sf.batch(2) for rank in range(2)]
        assert sorted(all_shown(batch for loader in loaders for batch in loader)) == every_frame(lengths)


def test_ranks_agree_on_more_than_their_store_takes_in_one_value(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.TCPStore("127.0.0.1", 0, 1, is_master=True)
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=store)
    try:
        first = np.random.default_rng(0).bytes(9 * 2**20)
        assert agree(lambda: "lengths", first) == agree(lambda: "lengths", first[:-1] + b"another") == first
    finally:
        torch.distributed.destroy_process_group()


def test_a_launched_rank_takes_its_part_before_there_is_a_process_group(videos, monkeypatch):
    def paths(**shard):
        return [request.path for request in sf.clips(videos[:6], sampling="random", **shard)]

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert paths() == [path for path, _ in videos[2:4]] and len(paths(shard=False)) == 6
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(sf.UsageError, match="RANK='3' is no rank of WORLD_SIZE='3'"):
        paths()
