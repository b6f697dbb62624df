import numpy as np
import pytest

import streamflow as sf
from streamflow.cli import main
from tests.footage import make_video
from tests.samples.media import RATE, beep_time, make_talkie

KINDS = [
    ("mp4", "aac", 44100),
    ("mp4", "libmp3lame", 44100),
    ("mp4", "libopus", 48000),
    ("mkv", "aac", 48000),
    ("mkv", "flac", 44100),
    ("webm", "libopus", 48000),
    ("ts", "aac", 48000),
    ("ts", "ac3", 48000),
]


def misalignments(path, rate=16000):
    for clip in sf.clips(path, RATE, tail="drop") | sf.decode(audio=rate, workers=1):
        assert clip.extras["audio"].shape == (1, rate) and clip.extras["audio"].dtype == np.float32
        if clip.extras["audio_valid"][rate // 3 : -rate // 3].all():
            flash_s = clip.times[clip.frames.mean(axis=(1, 2, 3)).argmax()] - clip.times[0]
            yield abs(beep_time(clip.extras["audio"][0], rate) - flash_s)


@pytest.mark.parametrize(("picture_from_s", "sound_from_s"), [(0, 0), (0.52, 0), (10, 10.2)])
@pytest.mark.parametrize(("ending", "codec", "rate"), KINDS)
def test_a_beep_falls_within_a_millisecond_of_its_flash(ending, codec, rate, picture_from_s, sound_from_s, tmp_path):
    starts = {"picture_from_s": picture_from_s, "sound_from_s": sound_from_s}
    errors = list(misalignments(make_talkie(tmp_path / f"a.{ending}", codec=codec, rate=rate, **starts)))
    assert len(errors) >= 3 and max(errors) < 0.001


def test_a_file_that_shows_its_video_stream_only_after_its_sound_is_read(tmp_path):
    path = make_talkie(tmp_path / "a.flv", video_codec="flv", codec="libmp3lame", rate=44100, picture_from_s=0.52)
    with sf.Video(path) as video:
        assert video.codec.startswith("flv") and video.start_time == pytest.approx(0.52, abs=0.03)
    assert len(list(misalignments(path))) == 3


def test_a_file_without_sound_gives_silence_that_is_not_valid_and_lengths_are_padded(tmp_path):
    files = [make_talkie(tmp_path / "a.mp4"), make_video(tmp_path / "b.mp4", size=(32, 48), rate=20), tmp_path / "c"]
    files[2].write_bytes(b"no video")
    decode = sf.decode(audio=8000, audio_channels=2, on_error="skip")
    (batch,) = sf.clips(files, 10, sampling="spaced") | decode | sf.resize(16, 16) | sf.batch(3)
    assert batch.extras["audio"].shape == (3, 2, 4000)
    assert batch.extras["audio_valid"].sum(axis=1).tolist() == [3200, 0, 0]
    assert not batch.extras["audio"][1:].any()


def test_sound_ends_with_its_segment_and_is_the_same_in_a_process_and_from_the_cache(tmp_path):
    rows = sf.source([{"path": make_talkie(tmp_path / "a.mkv"), "start": 1.2, "end": 1.8}])
    ways = [sf.decode(audio=8000), sf.decode(audio=8000, executor="process", workers=1)]
    ways += [sf.decode(audio=8000) | sf.cache(tmp_path / "cache")] * 2
    first, *others = (clip.extras for way in ways for clip in rows | sf.clips(frames=25, sampling="spaced") | way)
    assert first["audio_valid"].tolist() == [True] * 4800 + [False] * 3200
    assert 0.5 < first["audio"].max() < 0.65  # the mean of the channels
    assert all(np.array_equal(first["audio"], other["audio"]) for other in others)


@pytest.mark.parametrize("starts", [{"sound_from_s": 1.3}, {"picture_from_s": 1.52}])
def test_the_prepare_command_adds_no_sound_and_loses_none(starts, tmp_path):
    files = [make_talkie(tmp_path / "a.mkv", codec="flac", **starts), make_video(tmp_path / "mute.mp4")]
    assert main(["prepare", *map(str, files), str(tmp_path / "out")]) == 0
    copies = [video.path for video in sf.clips(tmp_path / "out").videos]
    talkie, _, copy, mute = (clip.extras for clip in sf.source(files + copies) | sf.decode(audio=48000))
    assert not mute["audio_valid"].any() and not talkie["audio_valid"].all()
    assert copy["audio_valid"][talkie["audio_valid"]].all()
    assert copy["audio_valid"].sum() - talkie["audio_valid"].sum() <= 2048
    errors = list(misalignments(copies[0]))
    assert len(errors) >= 2 and max(errors) < 0.001


def test_prepare_keeps_the_sound_in_step(tmp_path):
    source, copy = make_talkie(tmp_path / "a.ts", picture_from_s=0.52, seconds=10), tmp_path / "out" / "a.mp4"
    assert main(["prepare", str(source), str(copy.parent)]) == 0
    errors = list(misalignments(copy))
    assert len(errors) == 9 and max(errors) < 0.001  # the sound ends before the tenth flash
