import itertools
import shutil

import pytest

import streamflow as sf
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.row_names import full_names
from tests.footage import frame_numbers
from tests.training.numbered import SPACING, make_dataset, shown

LENGTHS = [12, 5, None, 9, 16]
WANTED = {n: [n * SPACING + frame for frame in range(length)] for n, length in enumerate(LENGTHS) if length}


@pytest.fixture
def videos(tmp_path):
    return make_dataset(tmp_path / "videos", LENGTHS)


def loader(videos, done=None, *stages, **options):
    line = sf.clips(videos, 4, shuffle=True, **options) | sf.decode(on_error="skip")
    for stage in (*stages, sf.whole_videos(done)):
        line |= stage
    return line


def results(whole_videos):
    return {video.label: [number for clip in video.clips for number in shown(clip)] for video in whole_videos}


@pytest.mark.parametrize(
    "stages", [[], [sf.batch(3)], [sf.batch(3), sf.unbatch()], [sf.batch(2), sf.batch(2, collate=list)]]
)
def test_each_readable_video_arrives_once_and_whole(videos, stages):
    line = loader(videos, None, *stages)
    assert results(line) == WANTED and line.stats()["whole_videos"].skips == 1


def test_a_video_that_loses_one_result_does_not_arrive(videos):
    def first_number(clip):
        (number,) = frame_numbers(clip.frames[:1])
        return number + 0 / (number - 4)

    line = loader(videos, None, sf.map(first_number, on_error="skip"), sf.batch(3), sf.map(lambda numbers: -numbers))
    assert {video.label: video.clips for video in line} == {n: [-each for each in WANTED[n][::4]] for n in (1, 3, 4)}


def test_a_restart_on_other_ranks_goes_on_with_the_videos_that_are_left(videos, tmp_path):
    done = tmp_path / "done"
    first = list(itertools.islice(loader(videos, done), 3))[:2]  # the loop never came back from the third
    with next(done.iterdir()).open("a") as notes:
        notes.write('{"version": 1, "vid')
    rest = [video for rank in range(3) for video in loader(videos[::-1], done, shard=(rank, 3))]
    assert len(first + rest) == 4 and results(first + rest) == WANTED
    assert not list(loader(videos, done))
    shutil.copy(videos[1][0], videos[2][0])  # what was skipped is not done
    assert results(loader(videos, done)) == {2: WANTED[1]}


def test_a_video_whose_later_stage_fails_is_not_done(videos, tmp_path):
    save = sf.map(lambda video: 1 / (video.label - 3), on_error="skip")
    assert len(list(loader(videos, tmp_path / "done") | save)) == 3
    assert list(results(loader(videos, tmp_path / "done"))) == [3]


def test_segments_of_one_file_are_done_apart(videos, tmp_path):
    segments = [{"path": videos[4][0], "label": n, "start_frame": 8 * n, "end_frame": 8 * n + 8} for n in range(2)]
    assert list(results(loader(segments[:1], tmp_path / "done"))) == [0]
    assert results(loader(segments, tmp_path / "done")) == {1: WANTED[4][8:]}


def test_what_would_break_the_count_of_a_videos_items_is_refused(videos):
    for line in (
        loader(videos, None, sf.filter(bool)),
        loader(videos, None, sf.flat_map(lambda clip: [clip])),
        loader(videos, weights="balanced"),
        sf.streams(videos, 1, 4) | sf.decode() | sf.whole_videos(),
    ):
        with pytest.raises(sf.UsageError, match="whole_videos"):
            line.explain()
    with pytest.raises(sf.UsageError, match="done="):
        loader(videos).state_dict()


def test_shuffled_videos_of_one_rank_are_not_mixed(videos):
    clips = sf.clips(videos, 4, shuffle=True, shard_by="video")
    assert len([video for video, _ in itertools.groupby(clips, lambda clip: clip.video_id)]) == len(LENGTHS)


def test_ranks_that_have_the_videos_in_other_folders_share_them_out(videos, tmp_path):
    copies = videos, [(shutil.copy(path, tmp_path), label) for path, label in videos]
    found = [video for rank in range(2) for video in loader(copies[rank], shard=(rank, 2))]
    assert len(found) == 4 and results(found) == WANTED


def test_files_that_share_a_name_are_shared_out_wherever_a_rank_has_them(videos, tmp_path):
    for rank, episode in itertools.product(range(2), range(12)):
        (folder := tmp_path / f"node{rank}" / f"ep{episode}").mkdir(parents=True)
        shutil.copy(videos[1][0], folder / "video.mp4")
    parts = [[video.video_id for video in loader(tmp_path / f"node{rank}", shard=(rank, 2))] for rank in range(2)]
    assert all(parts) and sorted(itertools.chain(*parts)) == list(range(12))


def test_rows_that_differ_only_in_another_column_are_done_apart(videos, tmp_path):
    rows = [{"path": videos[1][0], "question": question} for question in ("who", "what", "when")]
    first = list(itertools.islice(loader(rows, tmp_path / "done"), 2))[:1]
    rest = list(loader(rows[::-1], tmp_path / "done"))
    assert sorted(video.meta["question"] for video in first + rest) == ["what", "when", "who"]


def test_urls_are_told_apart_by_their_query_and_not_by_its_signature():
    def names(*queries):
        return full_names(find_videos([{"path": f"http://me:secret@127.0.0.1/get.mp4?{each}"} for each in queries]))

    first, second = names("id=1&X-Amz-Signature=a", "id=2&X-Amz-Signature=b")
    assert first != second and names("id=2&X-Amz-Signature=c") == [second]
    assert "secret" not in first and "id=" not in first
