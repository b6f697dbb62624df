import numpy as np
import pytest

from streamflow.bench.options import PRESETS
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.bench.workloads.cases import sweep
from streamflow.bench.workloads.videos import BenchVideo
from streamflow.errors import UsageError


def source(name, frames, rate=25):
    return BenchVideo(name, name, np.arange(frames) / rate, list(range(0, frames, 50)), "h264", 64, 48, rate)


def builder(workload, sources, on_keyframes=False, **numbers):
    (case,) = sweep([workload], {name: [value] for name, value in numbers.items()})
    return WorkloadBuilder(case, sources, "cpu", on_keyframes=on_keyframes)


MANY = [source(str(number), 100 + number) for number in range(20)]


def test_a_slot_goes_on_where_it_ended_and_then_takes_the_next_file():
    workload = builder("streams", [source("a", 25), source("b", 30), source("c", 10)], batch_size=2).workload(4)
    starts = [[(clip.path, clip.indices[0]) for clip in batch] for batch in workload.batches]
    assert starts == [[("a", 0), ("b", 0)], [("a", 10), ("b", 10)], [("c", 0), ("b", 20)], [("a", 0), ("b", 0)]]
    assert [visit[:3] for visit in workload.visits[:3]] == [("a", 0, 20), ("b", 0, 30), ("c", 0, 10)]


@pytest.mark.parametrize("name", ["streams", "sequences", "clips", "slowfast"])
def test_a_longer_list_starts_with_the_shorter_one_and_each_turn_differs(name):
    made = builder(name, MANY)
    short = made.workload(5).clips
    assert made.workload(50).clips[: len(short)] == short
    assert made.workload(5, turn=1).clips != short


def test_runs_hold_the_same_frames_as_clips_and_long_files_are_cut_after_a_keyframe():
    workload = builder("sequences", [source("long", 2000)]).workload(12)
    assert [i for run in workload.runs for i in run.indices] == [i for clip in workload.clips for i in clip.indices]
    assert [run.indices[0] for run in workload.runs] == [0, 480, 976, 1472]


def test_a_slowfast_clip_spans_the_same_seconds_at_any_rate():
    clips = builder("slowfast", [source("slow", 100, 15), source("fast", 400, 60)]).workload(3).clips
    assert {clip.path: clip.indices[-1] - clip.indices[0] for clip in clips} == {"slow": 31, "fast": 124}


def test_each_group_holds_so_many_clips_of_each_of_its_files():
    workload = builder("clips", MANY, clips_per_video=8).workload(160)
    size = workload.group_size
    assert size >= 16
    for first in range(0, len(workload.clips) - size + 1, size):
        paths = [clip.path for clip in workload.clips[first : first + size]]
        assert {paths.count(path) for path in paths} == {8}


def test_any_stretch_of_random_clips_costs_about_the_same():
    copies = [source(f"{n} of {n % 3}", 257)._replace(origin=str(n % 3)) for n in range(128)]
    clips = builder("clips", copies).workload(32).clips
    assert len({clip.path for clip in clips}) == 128
    means = np.convolve([clip.indices[0] for clip in clips], np.ones(24) / 24, "valid")
    assert 88 < means.min() <= means.max() < 112  # independent draws would have a deviation of 12


def test_the_keyframe_row_starts_every_clip_on_one():
    clips = builder("clips", [source("a", 300)], on_keyframes=True).workload(20).clips
    assert {clip.indices[0] for clip in clips} == {0, 50, 100, 150, 200}


def test_videos_that_are_too_short_are_left_out_and_refused_if_all_are():
    assert builder("clips", [source("short", 56), source("enough", 57)]).workload(1).videos == ["enough"]
    with pytest.raises(UsageError, match="--length"):
        builder("clips", [source("short", 56)]).workload(1)


@pytest.mark.parametrize(("slots", "workers", "readers", "threads"), [(4, 2, 2, 1), (4, 3, 4, 1), (4, 16, 4, 4)])
def test_peers_get_every_worker_whatever_the_slots(slots, workers, readers, threads):
    workload = builder("streams", MANY, batch_size=slots, workers=workers).workload(1)
    assert (workload.readers, workload.decoder_threads) == (readers, threads)


def test_the_classic_grid_is_one_contest_of_32_settings():
    cases = sweep(PRESETS["classic"]["workload"], PRESETS["classic"])
    assert {case.contest for case in cases} == {"sequences"}
    assert len({case.setting for case in cases}) == 32


def test_numbers_that_change_the_work_make_contests_of_their_own():
    contests = [case.contest for case in sweep(["clips"], {"stride": [8, 2], "step": [0.5]})]
    assert contests == ["clips (step 0.5)", "clips (stride 2, step 0.5)"]
