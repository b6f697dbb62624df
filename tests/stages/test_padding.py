import numpy as np
import pytest
import torch

import streamflow as sf
from tests.footage import make_video
from tests.training.numbered import make_dataset

pytestmark = pytest.mark.usefixtures("no_leaks")
SKIP = sf.decode(on_error="skip")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), [32, 3, None])


def samples(count):
    return [{"x": np.full(2, n + 1.0), "y": n + 0.5} for n in range(count)]


def form(item):
    return type(item.frames), str(item.frames.dtype), tuple(item.frames.shape), sorted(item.extras)


@pytest.mark.parametrize(("size", "second_rank", "repeats"), [(3, [[3.5, 4.5]], 0), (2, [[3.5, 4.5], [4.5]], 1)])
def test_a_short_rank_has_a_shorter_batch_and_never_an_empty_one(size, second_rank, repeats):
    first, second = (sf.source(samples(5), shard=(rank, 2)) | sf.batch(size) for rank in range(2))
    batches = list(second)
    assert len(list(first)) == len(batches) == len(second)
    assert [batch["y"].tolist() for batch in batches] == second_rank
    assert second.stats()["batch"].repeats == repeats


def test_pad_turns_the_repeat_into_the_users_own_padding():
    def ignored(item):
        item["x"][:] = -1
        return item

    loader = sf.source(samples(5), shard=(1, 2)) | sf.batch(2, collate=list, pad=ignored)
    assert [[item["x"][0] for item in batch] for batch in list(loader)] == [[4, 5], [-1]]
    assert loader.stats()["batch"].repeats == 0


@pytest.mark.parametrize("stages", [sf.map(dict), sf.batch(2) | sf.unbatch()])
@pytest.mark.parametrize("more", [{}, {"label": 3}, {"valid": True}, {"name": "a"}])
def test_with_no_batch_a_short_rank_repeats_an_item_as_it_was_whatever_it_holds(stages, more):
    seen = []
    for item in sf.source([sample | more for sample in samples(3)], shard=(1, 2)) | stages:
        seen.append((item["x"].tolist(), {key: item[key] for key in more}))
        item["x"] *= 2
    assert seen == [([3, 3], more)] * 2


@pytest.mark.parametrize("holder", [list, iter, lambda items: lambda: iter(items)])
def test_a_rank_that_resumes_after_its_last_item_still_has_one_to_repeat(holder):
    def line():
        return sf.source(holder(samples(5)), shard=(1, 2)) | sf.map(lambda item: item["y"]) | sf.batch(2)

    stopped, resumed = line(), line()
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert [batch.tolist() for batch in resumed] == [[0.5]]


def test_ranks_that_have_no_real_item_at_all_say_so():
    with pytest.raises(sf.UsageError, match="needs a real item to repeat"):
        list(sf.source(range(4), shard=(0, 2)) | sf.filter(lambda number: False))


def test_slots_of_plain_items_need_the_users_padding(dataset):
    numbers = sf.streams(dataset[:2], 2, 16) | sf.decode() | sf.map(lambda clip: clip.video_id)
    with pytest.raises(sf.UsageError, match=r"give batch\(\) pad="):
        next(iter(numbers | sf.batch()))
    assert [batch.tolist() for batch in numbers | sf.batch(pad=lambda number: -1)] == [[0, 1], [0, -1]]


@pytest.mark.parametrize("skips_rows", [False, True])
def test_every_pad_flag_of_a_padding_row_is_true(dataset, skips_rows):
    def flagged(clip):
        return clip.replace(extras={"action_is_pad": np.zeros(2, bool)})

    def fussy(batch):
        return 1 / 0 if "01.mp4" in "".join(batch.paths) else batch

    rows = [{"path": path, "state_is_pad": np.zeros(2, bool)} for path, _ in dataset[:: 1 if skips_rows else 2][:2]]
    line = sf.clips(rows, 2, sampling="spaced") | SKIP | sf.map(flagged) | sf.batch(2)
    (batch,) = line | sf.map(fussy, on_error="skip")
    assert batch.extras["action_is_pad"].tolist() == [[False, False], [True, True]]
    assert [row["state_is_pad"].tolist() for row in batch.meta] == [[False, False], [True, True]]


def test_one_rank_leaves_a_missing_plain_item_out(dataset):
    means = sf.flat_map(lambda clip: [clip.frames.mean()])
    assert len(list(sf.clips(dataset, 2, sampling="spaced") | SKIP | means)) == 2


def test_later_stages_see_a_rejected_batch_as_one_of_padding(dataset):
    rejecting = sf.batch(3) | sf.filter(lambda batch: batch.indices[0, 0] != 0)
    start = sf.clips(dataset[:1], 4, shard=(0, 2)) | sf.decode() | rejecting
    rejected, kept = start | sf.normalize() | sf.pathway("slow", 2)
    assert (rejected.frames.dtype, list(rejected.extras), len(rejected)) == (np.float32, ["slow"], 3)
    assert not rejected.valid.any() and kept.valid.all()
    clips = start | sf.unbatch()
    assert len(clips) == 4 and [clip.valid.any() for clip in clips] == [False, False, False, True]


def test_a_rank_repeats_a_batch_in_the_place_of_a_rejected_one():
    line = sf.source(range(8), shard=(0, 2)) | sf.batch(2) | sf.filter(lambda batch: batch[0] != 0)
    assert [batch.tolist() for batch in line] == [[2, 3], [2, 3]]
    assert list(line | sf.unbatch()) == [2, 2, 2, 3]


@pytest.mark.parametrize(
    "nothing_real",
    [
        lambda files: sf.clips(files, 4, sampling="spaced", shard=(1, 2)) | SKIP,
        lambda files: sf.clips(files, 4, sampling="spaced", shard=(1, 2)) | SKIP | sf.batch(2) | sf.unbatch(),
        lambda files: (
            sf.clips(files[:1], 4, shard=(1, 2))
            | SKIP
            | sf.batch(2)
            | sf.filter(lambda batch: batch.indices[0, 0] == 0)
            | sf.unbatch()
        ),
        lambda files: sf.clips(files[:2], 4, sampling="spaced", when_short="error", shard=(1, 2)) | SKIP,
        lambda files: sf.clips(files[:1], 4, shard=(1, 2)) | SKIP | sf.filter(lambda clip: clip.first),
        lambda files: sf.clips(files[:1], 4, shard=(1, 2)) | sf.filter(lambda request: request.first) | SKIP,
        lambda files: (
            sf.clips(files[:1], 4, shard=(1, 2))
            | SKIP
            | sf.batch(2)
            | sf.unbatch()
            | sf.filter(lambda clip: clip.first)
        ),
        lambda files: (
            sf.source([path for path, _ in files], shard=(1, 2)) | sf.clips(frames=4, sampling="spaced") | SKIP
        ),
        lambda files: (
            sf.source(lambda: (path for path, _ in files[::2]), shard=(1, 2))
            | sf.clips(frames=4, sampling="spaced")
            | SKIP
        ),
    ],
)
def test_a_rank_with_no_real_item_pads_in_the_form_that_later_stages_give(dataset, nothing_real):
    def halve(clip):
        assert clip.valid.any()
        return clip.replace(frames=clip.frames[:, ::2], extras={"mine": 1.0})

    clips = list(nothing_real(dataset) | sf.map(halve) | sf.to_device("cpu") | sf.normalize())
    assert clips and not any(clip.valid.any() for clip in clips)
    assert all(form(clip) == (torch.Tensor, "torch.float32", (4, 32, 96, 3), ["mine"]) for clip in clips)


def test_padding_has_the_form_of_the_spec_where_no_file_can_be_read(dataset):
    stages = SKIP | sf.resize(8, 6) | sf.batch(1) | sf.to_device("cpu") | sf.normalize(dtype=torch.float16)
    (batch,) = sf.clips(dataset[2:], 4) | stages
    assert form(batch) == (torch.Tensor, "torch.float16", (1, 4, 8, 6, 3), [])


def test_a_skipped_path_is_named_by_its_own_padding(dataset):
    paths = [path for path, _ in dataset]
    assert [clip.path for clip in sf.source(paths) | SKIP] == paths


def test_no_other_item_goes_through_the_users_function_while_the_rank_has_a_real_one():
    seen = []
    assert list(sf.source(range(3), shard=(1, 2)) | sf.map(lambda n: seen.append(n) or n)) == [2, 2]
    assert seen == [2]


def test_unbatch_loses_no_clip_that_a_function_has_moved_into_the_row_of_padding(dataset):
    def reverse(batch):
        rows = ("frames", "times", "indices", "valid", "paths", "video_ids", "labels", "first")
        return batch.replace(**{name: getattr(batch, name)[::-1] for name in rows})

    line = sf.clips(dataset, 2, sampling="spaced") | SKIP | sf.batch(3) | sf.map(reverse) | sf.unbatch()
    assert [(clip.label, bool(clip.frames.any())) for clip in line] == [(-100, False), (1, True), (0, True)]


def test_padding_that_is_all_that_is_left_of_a_batch_on_resuming_has_the_form_of_later_stages(dataset):
    def line():
        source = sf.clips(dataset[1:], 2, sampling="spaced")
        return source | SKIP | sf.batch(2) | sf.unbatch() | sf.map(lambda clip: clip.replace(extras={"mine": 1.0}))

    stopped, resumed = line(), line()
    real = next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    (padding,) = resumed
    assert form(padding) == form(real) and not padding.valid.any()


@pytest.mark.parametrize("after", [sf.map(lambda batch: batch), sf.to_device("cpu"), sf.unbatch() | sf.batch(2)])
def test_a_skipped_batch_keeps_its_rows_and_says_which_video_has_ended(after, tmp_path):
    def fussy(batch):
        return batch if len(batch) == 2 else 1 / 0

    paths = [str(make_video(tmp_path / name, count)) for name, count in (("a.mp4", 4), ("b.mp4", 2))]
    _, batch = sf.clips(paths, 2) | sf.decode() | sf.batch(2) | sf.map(fussy, on_error="skip") | after
    assert (batch.paths, batch.first.tolist(), batch.last.tolist()) == (paths[1:], [True], [True])
    assert batch.frames.shape[0] == 1 and not batch.valid.any()


def test_a_rejected_or_skipped_clip_still_ends_its_video(tmp_path):
    path = make_video(tmp_path / "a.mp4", 4)
    for stage in (sf.filter(lambda clip: clip.first), sf.map(lambda clip: [clip][clip.last], on_error="skip")):
        (batch,) = sf.clips([path] * 2, 2, shard=(0, 2), shard_by="video") | sf.decode() | stage | sf.batch(2)
        assert (batch.valid.any(1).tolist(), batch.last.tolist()) == ([True, False], [False, True])


def test_rejected_or_skipped_frames_still_end_their_video_once_they_are_clips_again(tmp_path):
    path = make_video(tmp_path / "a.mp4", 4)
    bare = sf.clips([path] * 2, 2, shard=(0, 2), shard_by="video") | sf.decode() | sf.map(lambda clip: clip.frames)
    with sf.Video(path) as video:
        first = video[:2]
    for stage in (
        sf.filter(lambda frames: np.array_equal(frames, first)),
        sf.map(lambda frames: [frames][not np.array_equal(frames, first)], on_error="skip"),
    ):
        for between in (stage, stage | sf.batch(2) | sf.unbatch()):
            (batch,) = bare | between | sf.map(sf.Clip) | sf.batch(2)
            assert (batch.valid.any(1).tolist(), batch.last.tolist()) == ([True, False], [False, True])


def test_a_rejected_batch_of_16_bit_tensors_becomes_padding():
    clips = [sf.Clip(np.full((1, 2, 2, 1), 1000 + number, np.uint16)) for number in range(4)]
    batches = sf.source(clips, shard=(0, 2)) | sf.batch(1) | sf.to_device("cpu")
    kept = batches | sf.filter(lambda batch: batch.frames.numpy().max() == 1001)
    assert [(int(batch.frames.numpy().max()), bool(batch.valid.any())) for batch in kept] == [(0, False), (1001, True)]
