import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from tests.training import second_release
from tests.training.numbered import make_dataset, shown, summary
from tests.training.resumable import KINDS, LENGTHS, frames, resumed

VERSION_1 = Path(__file__).with_name("test_resume_version_1.jsonl")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def state_after(loader, items):
    for _ in itertools.islice(loader, items):
        pass
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_very_next_item_follows_from_every_place_in_two_epochs(videos, kind):
    loader, items, stops, ends = KINDS[kind](videos), [], [], []
    for _ in range(3):
        stops.append((len(items), loader.state_dict()))
        for item in loader:
            items.append(summary(item))
            stops.append((len(items), loader.state_dict()))
        ends.append(len(items))
    assert ends[0] >= 3
    for done, state in stops[: ends[1] + 2]:
        # After an epoch's last item comes the whole next epoch.
        epoch_end = next(end for end in ends if end > done)
        text = json.dumps(state)
        assert len(text) < 1000
        fresh = KINDS[kind](videos)
        fresh.load_state_dict(json.loads(text))
        assert fresh.state_dict() == state
        assert [summary(item) for item in fresh] == items[done:epoch_end], state


@pytest.mark.slow
def test_a_new_process_goes_on_from_the_same_place(videos):
    states, expected = {}, {}
    for kind, make in KINDS.items():
        loader, unbroken = make(videos), make(videos)
        for each in (loader, unbroken):
            each.set_epoch(3)
        states[kind] = state_after(loader, 2)
        expected[kind] = [summary(item) for _ in range(2) for item in unbroken][2:]
    command, root = [sys.executable, "-m", "tests.training.resumable"], Path(__file__).parents[2]
    done = subprocess.run(command, input=json.dumps([videos, states]), capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


@pytest.mark.parametrize("kind", ["sequential", "shuffled", "random", "sharded", "streams", "sharded streams"])
def test_what_came_before_is_not_decoded_again(videos, kind):
    rest = list(KINDS[kind](videos))[3:]
    fresh = KINDS[kind](videos)
    fresh.load_state_dict(state_after(KINDS[kind](videos), 3))
    assert len(list(fresh)) == len(rest)
    assert fresh.stats()["decode"].items == sum(batch.valid.any(1).sum() for batch in rest)


def test_streams_go_on_in_mid_video_without_first(videos):
    loader = sf.streams(videos[:2], 2, 4) | sf.decode() | sf.batch()
    loader.load_state_dict(state_after(loader, 2))
    batch = next(iter(loader))
    assert [shown(clip) for clip in batch.clips()] == [[8, 9, 10, 11], [208, 209, 210]] and not batch.first.any()


def test_a_state_holds_for_other_workers_other_ranks_and_a_moved_dataset(videos, tmp_path):
    def loader(videos, rank, **options):
        return sf.clips(videos, 4, shuffle=True, shard=(rank, 2)) | frames(2, **options)

    moved = [(shutil.copy(path, tmp_path), label) for path, label in videos]
    other = loader(moved, 1, workers=3, executor="inline")
    other.load_state_dict(state_after(loader(videos, 0), 2))
    assert [summary(batch.frames) for batch in other] == [summary(batch.frames) for batch in loader(videos, 1)][2:]


def test_set_epoch_keeps_a_position_in_that_epoch_only():
    def loader(state, epoch):
        numbers = sf.source(range(6), shuffle=True)
        numbers.load_state_dict(state)
        numbers.set_epoch(epoch)
        return numbers

    plain = sf.source(range(6), shuffle=True)
    first, second = list(plain), list(plain)
    middle, end = (state_after(sf.source(range(6), shuffle=True), done) for done in (2, 6))
    assert list(loader(middle, 0)) == first[2:] and list(loader(middle, 1)) == second
    finished = loader(end, 0)
    assert [list(finished), list(finished)] == [[], second]


@pytest.mark.anyio
@pytest.mark.parametrize(("done", "rest"), [(2, [2, 3]), (4, [0, 1, 2, 3])])
async def test_async_reading_saves_and_resumes_alike(done, rest):
    saved, restored = sf.source(range(4)), sf.source(range(4))
    async with saved.open() as numbers:
        for _ in range(done):
            await anext(numbers)
        restored.load_state_dict(saved.state_dict())
    async with restored.open() as numbers:
        assert [number async for number in numbers] == rest


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda videos: sf.clips(videos[1:], 5) | frames(3), "files of clips was 5, and is 4"),
        (lambda videos: sf.clips(videos[::-1], 5) | frames(3), "dataset of clips was"),
        (lambda videos: sf.clips([(path, 0) for path, _ in videos], 5) | frames(3), "dataset of clips was"),
        (lambda videos: sf.clips(videos, 6) | frames(3), "frames of clips was 5, and is 6"),
        (lambda videos: sf.clips(videos, 5, fps=5) | frames(3), "fps of clips was None, and is 5.0"),
        (lambda videos: sf.clips(videos, 5, seed=1) | frames(3), "seed of clips was 0, and is 1"),
        (lambda videos: sf.clips(videos, 5, shuffle=True) | frames(3), "shuffle of clips was False"),
        (lambda videos: sf.clips(videos, 5, when_short="pad") | frames(3), "when_short of clips was 'repeat'"),
        (lambda videos: sf.streams(videos, 3, 5) | frames(), "line of stages was"),
    ],
)
def test_a_state_from_another_dataset_or_configuration_is_refused_with_the_reason(videos, other, reason):
    with pytest.raises(sf.UsageError, match=reason):
        other(videos).load_state_dict(state_after(KINDS["sequential"](videos), 1))


@pytest.mark.parametrize(
    "damage",
    [
        {"version": None},
        {"version": True},
        {"epoch": -1},
        {"position": "3"},
        {"position": [1, 2]},
        {"position": [1, 1, 2]},
        {"ranks": 0},
        {"earlier": [[0, 1, 2]]},
        {"earlier": [3]},
        {"together": 0},
        {"stages": []},
        {"stages": {"source": 3}},
    ],
    ids=str,
)
def test_a_damaged_state_is_refused(damage):
    with pytest.raises(sf.UsageError, match="damaged"):
        sf.source(range(4)).load_state_dict(sf.source(range(4)).state_dict() | damage)


def test_a_newer_state_and_an_unordered_pipeline_are_refused():
    with pytest.raises(sf.UsageError, match="version 3, so a newer streamflow"):
        sf.source([1]).load_state_dict({"version": 3})
    with pytest.raises(sf.UsageError, match="'map' has ordered=False"):
        (sf.source([1]) | sf.map(abs, ordered=False)).state_dict()


def positions(items):
    """Leave out the pixels and paths, which depend on the encoder and the folder, and what fills a short clip."""
    return [
        [item["labels"], np.where(item["valid"], item["indices"], -1).tolist()] if isinstance(item, dict) else item
        for item in items
    ]


def test_states_of_version_1_load_for_ever(videos):
    """Never write this file anew: users' checkpoints hold states like these, and expect these items next."""
    saved = [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    assert len(saved) == 8
    for case in saved:
        assert positions(resumed(KINDS[case["kind"]](videos), case["state"]))[:3] == case["next"], case["kind"]


def test_a_state_of_version_1_ends_its_epoch_in_the_order_of_its_release(tmp_path):
    """Never write this file anew either."""
    videos, saved = second_release.make_videos(tmp_path), VERSION_1.with_name("test_resume_second_release.jsonl")
    cases = [json.loads(line) for line in saved.read_text().splitlines()]
    assert len(cases) == 3
    for case in cases:
        first, second = (second_release.KINDS[case["kind"]](videos) for _ in range(2))
        first.load_state_dict(case["state"])
        batches = [next(iter(first))]
        second.load_state_dict(first.state_dict())  # which is of version 2
        assert list(map(second_release.drawn, [*batches, *second])) == case["rest"], case["kind"]
