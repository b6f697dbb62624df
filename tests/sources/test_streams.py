from collections import defaultdict

import pytest

import streamflow as sf
from tests.footage import make_video
from tests.training.numbered import SPACING, all_shown, every_frame, make_dataset, rows, shown

LENGTHS = [40, 23, 3, 64, 16, 1]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def visits(batches):
    """Return what each stay of a slot in a video showed, as a model that trusts only `first` would see it."""
    finished, running = [], {}
    for batch in batches:
        for slot, clip in enumerate(batch.clips()):
            if clip.first:
                running[slot] = []
                finished.append(running[slot])
            if clip.valid.any():
                running[slot] += shown(clip)
    return finished


def whole(video, start=0, stop=None, stride=1):
    return [video * SPACING + frame for frame in range(LENGTHS[video])[start:stop:stride]]


@pytest.mark.parametrize(("slots", "workers"), [(1, 2), (2, 1), (4, 2), (9, 3)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_slot_goes_on_where_it_ended_and_every_frame_comes_once(videos, slots, workers, shuffle):
    loader = sf.streams(videos, slots, 10, shuffle=shuffle) | sf.decode(workers=workers) | sf.batch(layout="TBHWC")
    for _ in range(2):
        length, batches = len(loader), list(loader)
        assert len(batches) == length and batches[-1].valid.any()
        assert {batch.frames.shape for batch in batches} == {(10, slots, 64, 96, 3)}
        assert sorted(visits(batches)) == [whole(video) for video in range(6)]
        assert all(clip.label == (clip.video_id if clip.valid.any() else -100) for clip in rows(batches))


def test_a_free_slot_takes_the_next_video_and_pads_only_when_none_is_left(videos):
    batches = list(sf.streams(videos, 2, 20) | sf.decode() | sf.batch())
    assert [batch.video_ids.tolist() for batch in batches] == [[0, 1], [0, 1], [2, 3], [4, 3], [5, 3], [-1, 3]]
    assert [batch.valid.sum(1).tolist() for batch in batches] == [[20, 20], [20, 3], [3, 20], [16, 20], [1, 20], [0, 4]]


def test_shuffling_changes_the_order_of_files_with_each_epoch(videos):
    loader = sf.streams(videos, 1, 64, shuffle=True)
    assert len({tuple(request.video_id for request in loader) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"stride": 3}, (0, None, 3)),
        ({"fps": 5}, (0, None, 5)),
        ({"start_frame": 7}, (7, None, 1)),
        ({"max_frames": 10}, (0, 10, 1)),
        ({"start_frame": 2, "max_frames": 9, "stride": 2}, (2, 20, 2)),
        ({"start_frame": 2, "max_frames": 5, "fps": 5}, (2, 27, 5)),
    ],
)
def test_options_choose_the_part_of_each_video(videos, options, part):
    chosen = [0, 1, 3, 4]
    loader = sf.streams([videos[video] for video in chosen], 2, 4, **options) | sf.decode() | sf.batch()
    assert sorted(visits(loader)) == [whole(video, *part) for video in chosen]


def test_a_random_start_leaves_room_for_max_frames(videos):
    options = {"start_frame": 10, "random_start": True, "max_frames": 11}
    found = visits(sf.streams(videos[1:2] * 30, 5, 6, **options) | sf.decode() | sf.batch())
    assert {tuple(visit) for visit in found} == {tuple(whole(1, start, start + 11)) for start in (10, 11, 12)}


def test_without_max_frames_a_random_start_reads_to_the_end(videos):
    found = visits(sf.streams(videos[:1] * 4, 2, 10, random_start=True) | sf.decode() | sf.batch())
    assert len({visit[0] for visit in found}) > 1
    assert all(visit == whole(0, visit[0]) and len(visit) >= 10 for visit in found)


def test_slots_at_different_frame_rates_keep_the_same_pace(tmp_path):
    paths = [make_video(tmp_path / f"{rate}.mkv", rate, rate=rate) for rate in (15, 60)]
    found = visits(sf.streams(paths, 2, 7, fps=30) | sf.decode() | sf.batch())
    assert found == [[tick // 2 for tick in range(30)], list(range(0, 60, 2))]


def test_a_random_stage_draws_once_for_each_visit(videos):
    source = sf.streams(videos[:1] * 8, 2, 10) | sf.decode()
    mirrored = defaultdict(set)
    for plain, clip in zip(source, source | sf.flip(), strict=True):
        mirrored[clip.video_id].add(bool((plain.frames != clip.frames).any()))
    assert {tuple(draws) for draws in mirrored.values()} == {(True,), (False,)}


def test_a_skipped_file_shifts_no_other_slot(tmp_path):
    lengths = [None, 12, 7, None, 9]
    loader = sf.streams(make_dataset(tmp_path, lengths), 2, 4) | sf.decode(on_error="skip") | sf.batch()
    batches = list(loader)
    assert len(batches) == len(loader)
    assert [number for visit in sorted(visits(batches)) for number in visit] == every_frame(lengths)


def test_a_video_that_ends_before_start_frame_is_an_error_or_skipped(videos):
    source = sf.streams(videos[1:3], 2, 20, start_frame=5)
    with pytest.raises(sf.VideoError, match=r"02\.mp4: no frame lies within"):
        list(source | sf.decode())
    assert all_shown(source | sf.decode(on_error="skip") | sf.batch()) == whole(1, 5)


@pytest.mark.parametrize(
    "stage",
    [sf.batch(3), sf.batch(timeout_s=1), sf.filter(bool), sf.flat_map(list), sf.map(id, ordered=False)],
    ids=["size", "timeout", "filter", "flat_map", "unordered"],
)
def test_stages_that_would_shift_the_slots_are_refused(videos, stage):
    with pytest.raises(sf.UsageError, match="slots"):
        list(sf.streams(videos, 2, 4) | sf.decode() | stage)
