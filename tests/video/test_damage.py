"""What a file with damage inside its packets gives."""

import random
import subprocess
import sys
import tracemalloc
import warnings
import zlib

import pytest

import streamflow as sf
from streamflow.video import limits
from streamflow.video.decode import native, splitting
from streamflow.video.index.store import load_index
from tests.conftest import need_module
from tests.footage import make_video
from tests.samples.media import make_talkie


def damaged_copies(path, folder, count):
    whole, packets = path.read_bytes(), load_index(path).packets
    for seed in range(count):
        draw = random.Random(seed)
        packet = draw.randrange(1, 36)
        at, size = int(packets.offsets[packet]) + draw.randrange(packets.sizes[packet]), draw.choice([4, 30, 200])
        copy = folder / f"{seed}{path.suffix}"
        copy.write_bytes(whole[:at] + (bytes(size) if seed % 2 else draw.randbytes(size)) + whole[at + size :])
        yield copy


def checksums(video, numbers):
    try:
        return [zlib.crc32(frame) for frame in video.read(numbers)]
    except sf.VideoError:
        return None


@pytest.mark.filterwarnings("ignore::streamflow.errors.VideoWarning")
@pytest.mark.parametrize("through", ["native", "pyav"])
@pytest.mark.parametrize("name", ["h264.mp4", "open_gop.mp4", "hevc.mp4", "mpeg4.mp4", "vp9.webm"])
def test_a_frame_does_not_depend_on_threads_or_on_what_else_is_read(name, through, file_of_kind, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "LEAST_PIXELS", 1)
    if through == "pyav":
        monkeypatch.setattr(native, "_refusal", lambda index: "the test says so")
    draw, met = random.Random(0), 0
    for path in damaged_copies(file_of_kind(name), tmp_path, 8):
        with sf.Video(path) as video:
            in_order = [checksums(video, [number]) for number in range(len(video))]
            met += video._warned
        for threads in (1, 1, 1, 3, 3):
            numbers = range(draw.randrange(len(in_order)), len(in_order), draw.choice([1, 3, 5]))[:3]
            expected = [in_order[number] for number in numbers]
            with sf.Video(path, threads=threads) as video:
                assert checksums(video, numbers) == ([each[0] for each in expected] if all(expected) else None), (
                    path,
                    numbers,
                )
    assert met >= 4


THREADED_READS = {
    "native": "sf.Video(path, threads=2).read(range(start, 40))",
    "pyav": "sf.Video(path, threads=2).read(range(start, 40), color='rgb16')",
    "opencv": "list(sf.streams(path, 1, 5) | sf.decode(backend='opencv', workers=2))",
    "live": "list(sf.live(path, threads=2, when_full='block') | sf.decode())",
}


@pytest.mark.slow
@pytest.mark.parametrize("through", THREADED_READS)
def test_damaged_hevc_does_not_lock_up_the_decoders_threads(through, file_of_kind, tmp_path):
    if through == "opencv":
        need_module("cv2")
    whole = file_of_kind("hevc.mp4").read_bytes()
    picture_settings = bytes.fromhex("4401c073c089")
    assert whole.count(picture_settings) == 1
    (path := tmp_path / "a.mp4").write_bytes(whole.replace(picture_settings, bytes.fromhex("4401c073c08b")))
    program = f"""
import contextlib, sys, streamflow as sf
path = sys.argv[1]
for start in range(0, 40, 6):
    with contextlib.suppress(sf.VideoError):
        {THREADED_READS[through]}
"""
    subprocess.run([sys.executable, "-c", program, path], check=True, timeout=30)


def epoch(source, *stages, workers=1):
    loader = source | sf.decode(workers=workers, on_error="skip")
    for stage in stages:
        loader |= stage
    with warnings.catch_warnings(record=True, action="always") as told, loader:
        clips = [zlib.crc32(clip.frames) if clip.valid.any() else None for clip in loader]
    return clips, bool(told) or None in clips


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4"])
def test_clips_and_warnings_depend_on_neither_workers_nor_the_cache(name, file_of_kind, tmp_path):
    told = 0
    for path in damaged_copies(file_of_kind(name), tmp_path, 4):
        plain = epoch(sf.streams(path, 1, 5))
        told += plain[1]
        assert epoch(sf.streams(path, 1, 5), workers=8) == plain
        for _ in range(2):
            assert epoch(sf.streams(path, 1, 5), sf.cache(tmp_path / "in order")) == plain
        options = {"stride": 2, "sampling": "random", "clips_per_video": 6}
        clips, _ = epoch(sf.clips(path, 3, **options))
        for _ in range(2):
            assert epoch(sf.clips(path, 3, **options), sf.cache(tmp_path / "random"))[0] == clips
    assert told >= 2


def test_what_looks_like_damage_while_memory_is_short_is_not_skipped(file_of_kind, tmp_path, monkeypatch):
    packets = load_index(whole := file_of_kind("h264.mp4")).packets
    data = bytearray(whole.read_bytes())
    data[packets.offsets[13] : packets.offsets[14]] = b"\xff" * packets.sizes[13]
    (path := tmp_path / "a.mp4").write_bytes(data)
    assert None in epoch(sf.clips(path, 20))[0]
    monkeypatch.setattr(limits, "_SPARE_BYTES", 2**60)  # more than can be had
    with pytest.raises(MemoryError, match="too little memory"):
        epoch(sf.clips(path, 20))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(("frames", "size"), [(10**10, 1), (10**7, 2000)])
def test_a_clip_past_the_limits_is_refused_before_it_or_its_padding_is_allocated(frames, size, on_error, tmp_path):
    load_index(path := make_video(tmp_path / "a.mp4"))
    source = sf.clips(path, frames)
    loader = source | sf.decode(on_error=on_error) | sf.resize(size, size) | sf.batch(2)
    tracemalloc.start()
    try:
        with pytest.raises(sf.VideoError, match=r"a\.mp4: .* past the limit"), loader:
            next(iter(loader))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def claim_samples(path, count):
    """Make the last track say that it has `count` samples of 2 bytes."""
    data = bytearray(path.read_bytes())
    at = data.rindex(b"stsz") + 8
    data[at : at + 8] = (2).to_bytes(4) + count.to_bytes(4)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("read", [sf.Video, lambda path: list(sf.live(path) | sf.decode())])
@pytest.mark.parametrize("make", [make_video, make_talkie])
def test_an_absurd_count_of_packets_is_refused_before_ffmpeg_makes_tables_for_them(make, read, tmp_path):
    with pytest.raises(sf.VideoError, match=r"a\.mp4: its index is damaged: it lists 100,000,000 packets"):
        read(claim_samples(make(tmp_path / "a.mp4"), 10**8))


def test_raw_sound_may_count_far_more_samples_than_are_there(tmp_path):
    with sf.Video(path := make_talkie(tmp_path / "a.mov", codec="pcm_s16le")) as video:
        frames = video[:]
    with sf.Video(claim_samples(path, 10**8)) as video:
        assert (video[:] == frames).all()
