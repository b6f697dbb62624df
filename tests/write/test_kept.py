"""`write` keeps what earlier stages know, and writes every frame once."""

import shutil
import threading
from fractions import Fraction

import av
import numpy as np
import pytest

import streamflow as sf
from tests.conftest import need_module
from tests.footage import make_video
from tests.samples.media import beep_time, make_talkie
from tests.write.playing import numbers_in, play

pytestmark = pytest.mark.usefixtures("no_leaks")


def whole(path, **options):
    (clip,) = sf.source([path]) | sf.decode(**options)
    return clip


@pytest.mark.slow
def test_colours_are_right_after_decoding_to_bgr_and_a_stage_of_the_users(tmp_path, video):
    list(sf.clips(video, 8) | sf.decode("bgr") | sf.map(lambda clip: clip) | sf.write(tmp_path / "a.mp4"))
    assert np.abs(whole(tmp_path / "a.mp4").frames.astype(int) - whole(video).frames).mean() < 4


@pytest.mark.parametrize(
    ("stage", "aspect"), [(sf.flip(1.0), 2), (sf.crop(32, 32), 2), (sf.resize(short_side=32), None)]
)
def test_the_picture_keeps_its_shape(tmp_path, stage, aspect):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    wide = make_video(tmp_path / "wide.mp4", 4, configure=widen)
    list(sf.clips(wide, 4) | sf.decode() | stage | sf.write(tmp_path / "a.mp4"))
    with av.open(tmp_path / "a.mp4") as file:
        assert (file.streams.video[0].sample_aspect_ratio or 1) == (aspect or 1)


@pytest.mark.parametrize(
    ("sampling", "sound"),
    [({}, {"audio": 16000}), ({"step": 3}, {"audio": 48000, "audio_channels": 2}), ({"stride": 2}, {"audio": 10000})],
)
def test_sound_is_written_in_step_with_the_frames_of_every_file(tmp_path, sampling, sound):
    clips = sf.clips(make_talkie(tmp_path / "talkie.mkv", codec="flac"), 8, **sampling) | sf.decode(**sound)
    list(clips | sf.write(tmp_path / "out/{time}.mp4", segment_s=2))
    files = sorted((tmp_path / "out").iterdir())
    assert len(files) == 2
    for file in files:
        assert play(file)[1][0] == 0
        heard = whole(file, audio=16000).extras["audio"][0]
        assert [beep_time(heard[at : at + 16000], 16000) for at in (0, 16000)] == pytest.approx([0.48] * 2, abs=0.001)


def test_sound_that_cannot_follow_new_times_is_refused_until_it_is_turned_off(tmp_path):
    clips = sf.clips(make_talkie(tmp_path / "talkie.mkv"), 50) | sf.decode(audio=8000)
    with pytest.raises(sf.UsageError, match="audio=False"):
        list(clips | sf.write(tmp_path / "a.mp4", fps=5))
    list(clips | sf.write(tmp_path / "a.mp4", fps=5, audio=False))
    with av.open(tmp_path / "a.mp4") as file:
        assert [stream.type for stream in file.streams] == ["video"]


@pytest.mark.parametrize(
    "change", [lambda sound: sound[:, ::2], lambda sound: sound.repeat(2, 1), lambda sound: (sound * 999).astype("i2")]
)
def test_sound_at_another_rate_or_scale_than_it_was_decoded_to_is_refused(tmp_path, change):
    clips = sf.clips(make_talkie(tmp_path / "talkie.mkv", seconds=1), 25) | sf.decode(audio=8000)
    changed = sf.map(lambda clip: clip.replace(extras=clip.extras | {"audio": change(clip.extras["audio"])}))
    with pytest.raises(sf.UsageError, match="Change the sound after write"):
        list(clips | changed | sf.write(tmp_path / "a.mp4"))


def test_the_sound_of_padding_does_not_outlast_the_picture(tmp_path):
    clips = sf.clips(make_talkie(tmp_path / "talkie.mkv", codec="flac", seconds=1), 64) | sf.decode(audio=16000)
    list(clips | sf.write(tmp_path / "a.mp4"))
    with av.open(tmp_path / "a.mp4") as file:
        assert [stream.duration * stream.time_base for stream in file.streams] == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("step", [8, 3])
def test_each_version_of_a_clip_goes_to_a_file_of_its_own(tmp_path, video, step):
    both = sf.flat_map(lambda clip: [clip, clip.replace(frames=255 - clip.frames)])
    list(sf.clips(video, 8, step=step) | sf.decode() | both | sf.write(tmp_path / "a.mp4"))
    assert numbers_in(tmp_path) == {"a.mp4": [*range(50)], "a_0002.mp4": [4095 - number for number in range(50)]}


@pytest.mark.parametrize("step", [8, 3])
def test_each_of_three_crops_goes_to_one_file_of_its_own(tmp_path, video, step):
    crops = sf.clips(video, 8, step=step) | sf.decode() | sf.crop(32, 32, mode="three")
    painted = sf.map(lambda clip: clip.replace(frames=np.full_like(clip.frames, 100 * clip.extras["view"])))
    list(crops | painted | sf.write(tmp_path / "a.mp4"))
    shades = [(whole(file).frames.mean((1, 2, 3)) / 100).round().tolist() for file in sorted(tmp_path.iterdir())]
    assert shades == [[0] * 50, [1] * 50, [2] * 50]


def test_random_crops_of_the_same_frames_are_all_written(tmp_path):
    clips = sf.clips(make_video(tmp_path / "short.mp4", 8), 8, sampling="random", clips_per_video=3) | sf.decode()
    list(clips | sf.crop(60, 90, mode="random") | sf.write(tmp_path / "out/a.mp4"))
    assert list(numbers_in(tmp_path / "out").values()) == [[*range(8)]] * 3


def test_a_state_is_refused_since_a_resume_would_write_frames_twice(tmp_path, video):
    clips = sf.clips(video, 4) | sf.decode()
    writing = clips | sf.write(tmp_path / "a.mp4")
    for attempt in (writing.state_dict, lambda: writing.load_state_dict(clips.state_dict())):
        with pytest.raises(sf.UsageError, match="some frames twice"):
            attempt()


@pytest.mark.slow
def test_the_rows_of_a_table_have_names_of_their_own(tmp_path):
    pyarrow, parquet = need_module("pyarrow"), need_module("pyarrow.parquet")
    cells = [make_video(tmp_path / "cell.mp4", 2, start=start).read_bytes() for start in (0, 10, 20)]
    parquet.write_table(pyarrow.table({"video": cells}), tmp_path / "d.parquet")
    for seed in range(2):
        clips = sf.clips(tmp_path / "d.parquet", 2, shuffle=bool(seed), seed=3) | sf.decode()
        list(clips | sf.write(tmp_path / f"{seed}" / "{video}.mp4"))
    assert numbers_in(tmp_path / "0") == numbers_in(tmp_path / "1")
    assert list(numbers_in(tmp_path / "0").values()) == [[0, 1], [10, 11], [20, 21]]


def test_when_the_open_file_is_deleted_a_new_one_begins_and_the_loss_is_counted(tmp_path, video, caplog):
    passed = threading.Event()

    def delete_midway(clip):
        if clip.indices[0] == 30:
            assert passed.wait(60)
            shutil.rmtree(tmp_path / "out")
        return clip

    writing = sf.clips(video, 10) | sf.decode() | sf.map(delete_midway) | sf.write(tmp_path / "out/{time}.mp4")
    for clip in writing:
        if clip.indices[0] == 20:
            passed.set()
    assert numbers_in(tmp_path / "out") == {"00-00-01.200.mp4": [*range(30, 50)]}
    assert 0 < writing.stats()["write"].tallies["unwritten_frames"] <= 15 and "has been deleted" in caplog.text
