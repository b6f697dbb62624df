import pickle

import av
import numpy as np
import pytest

import streamflow as sf
from streamflow.cli import main
from streamflow.video.io.container import Container
from streamflow.video.sound import seeking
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
    ("flv", "aac", 44100),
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


@pytest.mark.parametrize(("own_rate", "rate"), [(48000, 16000), (48000, 22050), (44100, 16000), (16000, 48000)])
def test_a_resampled_stretch_is_a_slice_of_the_whole(own_rate, rate, tmp_path):
    path = make_talkie(tmp_path / "a.mp4", codec="alac", rate=own_rate)
    with sf.Sound(path) as sound:
        whole = sound.read(rate=rate).samples
        for start_s in (0.9, 1.4, 2.2):
            part = sound.read(start_s, start_s + 1, rate=rate).samples
            assert np.abs(part - whole[:, round(start_s * rate) :][:, :rate]).max() < 1e-5 < part.max()
    clips = sf.clips(path, RATE) | sf.decode(audio=rate, audio_channels=2)
    assert np.abs(np.concatenate([clip.extras["audio"] for clip in clips], axis=1) - whole).max() < 1e-5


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


@pytest.mark.parametrize("video_codec", ["libx264", "mpeg4", "mjpeg"])
def test_sound_is_in_step_in_an_avi_which_stores_no_display_times(video_codec, tmp_path):
    errors = list(misalignments(make_talkie(tmp_path / "a.avi", codec="pcm_s16le", video_codec=video_codec)))
    assert len(errors) == 4 and max(errors) < 0.001


def write_samples(path, samples, layout, rate=8000):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("pcm_f32le", rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1), "flt", layout)
        frame.sample_rate = rate
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "layout"), [("a.wav", "stereo"), ("a.wav", "5.1"), ("a.wav", "7.1"), ("a.mka", "9 channels")]
)
def test_one_channel_is_the_mean_of_any_number(name, layout, tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, (av.AudioLayout(layout).nb_channels, 800)).astype(np.float32)
    with sf.Sound(write_samples(tmp_path / name, samples, layout)) as sound:
        assert np.array_equal(sound.read().samples, samples)
        assert sound.read(channels=1).samples[0] == pytest.approx(samples.mean(axis=0), abs=1e-6)


@pytest.mark.parametrize("codec", ["ac3", "eac3"])
def test_a_range_of_a_raw_stream_lies_where_it_does_in_the_whole(codec, tmp_path):
    rate, path = 44100, tmp_path / f"a.{codec}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        noise = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 8 * rate)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
        frame.sample_rate = rate
        container.mux(stream.encode(frame) + stream.encode(None))
    with sf.Sound(path) as sound:
        whole = sound.read()
        assert whole.start_s == pytest.approx(0, abs=1e-6)
        for second in (1, 7):
            part = sound.read(second, second + 0.1).samples[0]
            assert np.correlate(whole.samples[0, second * rate - 200 :][:5000], part).argmax() == 200


def test_a_file_with_no_picture_is_read_by_time(tmp_path):
    samples = np.linspace(-1, 1, 16000, dtype=np.float32)[None]
    with (
        sf.Sound(write_samples(tmp_path / "a.wav", samples, "mono")) as first,
        pickle.loads(pickle.dumps(first)) as sound,
    ):
        assert (sound.rate, sound.channels, sound.duration, sound.header.codec) == (8000, 1, 2, "pcm_f32le")
        middle, start_s, rate = sound.read(1.25, 1.5)
        assert np.array_equal(middle, samples[:, 10000:12000]) and (start_s, rate) == (1.25, 8000)
        assert sound.read(1.5, 99, rate=4000, channels=2).samples.shape == (2, 2000)
        assert sound.read(3).samples.shape == sound.read(1, 1).samples.shape == (1, 0)
        for wrong in ({"rate": 10**9}, {"channels": 0}, {"start_s": 2, "end_s": 1}, {"start_s": np.nan}):
            with pytest.raises(sf.UsageError):
                sound.read(**wrong)
    with pytest.raises(sf.VideoError, match="no sound stream"):
        sf.Sound(make_video(tmp_path / "mute.mp4", 2))


@pytest.mark.parametrize("ending", ["mp4", "mkv", "ts", "flv"])
def test_a_videos_sound_shares_the_clock_of_its_container(ending, tmp_path):
    path = make_talkie(tmp_path / f"a.{ending}", picture_from_s=0.52, seconds=6)
    with sf.Video(path) as video, sf.Sound(path) as sound:
        flash_s = video.container_times[12 + 4 * RATE]
        assert beep_time(sound.read(flash_s - 0.3, flash_s + 0.3).samples[0], 48000) == pytest.approx(0.3, abs=0.001)
        assert ending != "mp4" or sound.read().samples.shape == (2, 6 * 48000)


@pytest.mark.parametrize(("ending", "codec"), [("mp4", "aac"), ("mp4", "libopus"), ("avi", "libmp3lame")])
def test_the_tables_of_a_file_are_parsed_once_and_earlier_clips_leave_no_trace(ending, codec, tmp_path, monkeypatch):
    path = make_talkie(tmp_path / f"a.{ending}", codec=codec)

    def sounds(*starts):
        rows = [{"path": path, "start": start} for start in starts]
        return [
            clip.extras["audio"]
            for clip in sf.clips(rows, sampling=lambda *_: range(25)) | sf.decode(audio=8000, workers=1)
        ]

    with monkeypatch.context() as plain:
        plain.setattr(seeking, "_PLAIN_CODECS", ())
        expected = sounds(2, 1, 2.8)
    sounds(3)
    monkeypatch.setattr(av, "open", None)
    assert all(map(np.array_equal, sounds(2, 1, 2.8), expected)) and expected[0].max() > 0.4


@pytest.mark.parametrize(("ending", "options"), [("flv", {}), ("mkv", {"live": "1"}), ("ts", {})])
def test_late_sound_is_found_without_reading_what_comes_before(ending, options, tmp_path, monkeypatch):
    path = make_talkie(tmp_path / f"a.{ending}", codec="aac", rate=22050, seconds=40, container_options=options)
    loader = sf.clips([{"path": path, "start": 38}], RATE, tail="drop") | sf.decode(audio=8000, workers=1)
    list(loader)
    packets, demux = [], Container.packets
    monkeypatch.setattr(Container, "packets", lambda *given: (packets.append(each) or each for each in demux(*given)))
    monkeypatch.setattr(seeking, "_sought", None)  # FFmpeg's own search would read the file
    assert [beep_time(clip.extras["audio"][0], 8000) for clip in loader] == pytest.approx([0.48] * 2, abs=0.001)
    assert 0 < len(packets) < 400  # of 860 for each clip


@pytest.mark.parametrize("late_s", [0.3, 500])
def test_a_stray_stamp_moves_no_sound(late_s, tmp_path):
    whole = make_talkie(tmp_path / "whole.mkv")
    with av.open(whole) as reading, av.open(tmp_path / "a.mkv", "w") as writing:
        streams = [writing.add_stream_from_template(stream) for stream in reading.streams]
        packets = [packet for packet in reading.demux() if packet.size]
        [packet for packet in packets if packet.stream.type == "audio"][69].pts += round(late_s * 1000)
        for packet in packets:
            packet.stream = streams[packet.stream.index]
            writing.mux(packet)
    errors = list(misalignments(tmp_path / "a.mkv"))
    assert len(errors) == 4 and max(errors) < 0.001
