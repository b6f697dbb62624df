"""What is asked for in seconds or at a rate follows time, also where one frame stays on screen for long."""

import shutil

import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.samples.media import beep_time, make_talkie


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    """Frame 19 stays from 0.76 s to 30.8 s, and the video ends at 31.6 s."""
    ticks = [number + 750 * (number >= 20) for number in range(40)]
    return make_video(tmp_path_factory.mktemp("screen") / "a.mp4", 40, ticks=ticks, options={"bf": "0"})


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    """Frame n is at n seconds."""
    return make_video(tmp_path_factory.mktemp("camera") / "a.mp4", 32, rate=1)


def picked(rows, *arguments, **options):
    return [clip.indices[clip.valid].tolist() for clip in sf.clips(rows, *arguments, **options) | sf.decode(workers=1)]


def test_a_segment_starts_and_ends_within_a_still(screen):
    assert picked([{"path": screen, "start": 10, "end": 14}], 8, fps=1) == [[19] * 4]
    assert picked([{"path": screen, "start": 29, "end": 31.5}], 3, fps=2) == [[19] * 3, [19, 25]]
    assert picked([{"path": screen, "start": 0.6, "end": 3}], 8, fps=1) == [[15, 19, 19]]
    assert picked([{"path": screen, "start": 10, "end": 14}], 8) == [[19]]
    with pytest.raises(sf.VideoError, match="no frame lies within"):
        picked([{"path": screen, "start": 31.6}])


def test_a_steady_video_starts_at_its_next_frame_unless_the_segment_ends_before_that(camera):
    rows = [{"path": camera, "start": 3.2, "end": end} for end in (6, 3.8)]
    assert picked(rows, 8) == [[4, 5], [3]]


def test_a_video_that_only_drops_a_frame_now_and_then_is_sampled_as_a_steady_one(tmp_path):
    ticks = [number + number // 25 * 2 for number in range(100)]
    path = make_video(tmp_path / "a.mp4", 100, ticks=ticks, rate=30, size=(32, 32), options={"bf": "0"})
    assert [clip[0] for clip in picked(path, 1, fps=5, sampling="spaced", clips_per_video=4)] == [0, 33, 66, 99]
    assert picked([{"path": path, "start": 0.81, "end": 0.95}], 8) == [[25, 26]]


def test_clips_at_a_rate_are_spread_over_time_and_not_over_frames(screen):
    assert picked(screen, 2, fps=1, sampling="spaced", clips_per_video=3) == [[0, 19], [19, 19], [19, 19]]
    starts = [clip[0] for clip in picked(screen, 2, fps=25, sampling="random", clips_per_video=40)]
    assert starts.count(19) > 32
    assert picked(screen, (4, 64), fps=2, sampling="uniform") == [[6, 18, *[19] * 59, 21, 33]]


def test_a_time_within_a_still_gives_the_frame_on_screen(screen):
    assert picked([{"path": screen, "times": [0.03, 20, 30.6, 30.79]}], sampling="given") == [[1, 19, 19, 20]]
    with sf.Video(screen) as video:
        assert frame_numbers(video.read_at([20, 30.79])) == [19, 20]


def test_a_given_time_gives_the_nearest_frame_when_its_segment_starts_between_two(camera):
    rows = [{"path": camera, "start": start, "end": 9, "times": [0]} for start in (3, 3.1, 3.4, 3.6)]
    assert picked(rows, sampling="given") == [[3], [3], [3], [4]]


def test_further_cameras_show_the_moments_that_a_still_stands_for(screen, camera):
    row = {"cameras": {"screen": screen, "room": camera}, "start": 10, "end": 13}
    (clip,) = sf.clips([row], 4, fps=1) | sf.decode()
    assert (frame_numbers(clip.frames), frame_numbers(clip.extras["room"])) == ([19] * 4, [10, 11, 12, 12])


@pytest.mark.parametrize("segment", [{"start_frame": 12, "end_frame": 18}, {"start": 11.9, "end": 17.9}])
def test_two_cameras_of_one_recording_agree_in_any_segment(segment, camera, tmp_path):
    row = {"cameras": {"left": camera, "right": shutil.copy(camera, tmp_path)}, "times": [0, 1, 5.8], **segment}
    (clip,) = sf.clips([row], sampling="given") | sf.decode()
    assert frame_numbers(clip.extras["left"]) == frame_numbers(clip.extras["right"]) == [12, 13, 17]


def test_each_camera_of_each_slot_decodes_its_frames_about_once(tmp_path):
    first = make_video(tmp_path / "0.mp4", 64, gop=999, size=(32, 32))
    rows = [{"cameras": {name: shutil.copy(first, tmp_path / f"{name}{n}.mp4") for name in "abc"}} for n in range(4)]
    loader = sf.streams(rows, 4, 4) | sf.decode(workers=1)
    assert len(list(loader)) == 64
    assert loader.stats()["decode"].tallies["frames_decoded"] < 1.2 * 12 * 64


@pytest.mark.parametrize("sampling", [{}, {"sampling": "spaced"}])
def test_sound_runs_on_through_a_still(sampling, tmp_path):
    path = make_talkie(tmp_path / "a.mkv", shown=lambda number: not 20 < number < 95)
    (clip,) = sf.clips([{"path": path, "start": 2.2, "end": 3.2}], 4, fps=4, **sampling) | sf.decode(audio=8000)
    assert clip.indices.tolist() == [20] * 4 and clip.extras["audio_valid"].all()
    assert beep_time(clip.extras["audio"][0], 8000) == pytest.approx(0.28, abs=0.001)


@pytest.mark.parametrize("absurd", [{"fps": 1e9}, {"fps": 1e-300}, {"stride": 2**70}, {"frames": 2**70}])
def test_an_absurd_rate_or_length_is_refused_at_once(absurd, camera):
    with pytest.raises(sf.UsageError):
        sf.clips(camera, **absurd)


def test_a_file_that_claims_to_last_for_years_is_refused_at_a_rate(tmp_path):
    path = make_video(tmp_path / "a.mkv", 3, ticks=[0, 1, 2 * 10**9], options={"bf": "0"})
    with pytest.raises(sf.VideoError, match="too many frames"):
        picked(path, fps=30)
    assert picked(path, 2, fps=30, sampling="random") == [[1, 1]]


@pytest.mark.filterwarnings("ignore::streamflow.VideoWarning")
def test_a_file_that_grows_during_an_epoch_gives_the_clips_that_were_planned(tmp_path):
    data = make_video(tmp_path / "whole.mkv", 600, size=(32, 32), options={"bf": "0"}).read_bytes()
    (path := tmp_path / "a.mkv").write_bytes(data[: len(data) // 2])
    numbers = []
    for clip in sf.streams(path, 1, 1, fps=25) | sf.decode(workers=1):
        numbers += clip.indices.tolist()
        with path.open("ab") as file:
            file.write(data[file.tell() :][:40])
    assert len(numbers) > 200 and np.array_equal(numbers, np.arange(len(numbers)))
