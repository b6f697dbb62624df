"""Stray timestamps move no other frame or time, and a rate that only varies is not taken for them."""

from fractions import Fraction

import numpy as np
import pytest

import streamflow as sf
from streamflow.video.index import scan, store
from streamflow.video.index.store import load_index
from tests.footage import frame_numbers, make_video
from tests.video.kinds import HEVC_OPEN_GOP, OPEN_GOP, remux

FRAMES = 60
CODECS = {
    "plain": {"options": {"bf": "0"}},
    "b_frames": {},
    "open_gop": {"options": OPEN_GOP},
    "hevc": {"codec": "libx265", "options": HEVC_OPEN_GOP},
    "mpeg2": {"codec": "mpeg2video", "options": {"bf": "2", "qmax": "4"}},
    "vp9": {"codec": "libvpx-vp9"},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stamps")
    return {name: make_video(folder / f"{name}.mp4", FRAMES, **settings) for name, settings in CODECS.items()}


def with_stray(source, path, frame, late_ms):
    def change(number, packet):
        shown, decoded = (round(stamp * packet.time_base * 1000) for stamp in (packet.pts, packet.dts))
        packet.time_base, packet.duration = Fraction(1, 1000), 40
        packet.pts = 5000 + shown + (late_ms if shown == frame * 40 else 0)
        packet.dts = 5000 + decoded + min(0, late_ms)  # no frame may be shown before it is decoded

    return remux(source, path, change, options={"use_editlist": "0"} if path.suffix == ".mp4" else {})


@pytest.mark.parametrize(
    ("name", "suffix"), [(name, "mkv") for name in CODECS] + [("b_frames", "mp4"), ("plain", "mp4"), ("hevc", "ts")]
)
def test_a_stray_stamp_moves_no_other_frame_or_time(name, suffix, sources, tmp_path):
    strays = [(26, 90), (27, 50), (28, 40), (29, -50), (23, 250), (24, -130), (30, 700), (31, 3_600_000), (32, -4000)]
    for frame, late_ms in [*strays, (0, 90), (59, -90)]:
        with sf.Video(with_stray(sources[name], tmp_path / f"{frame}.{suffix}", frame, late_ms)) as video:
            near = [number for number in range(frame - 3, frame + 4) if 0 <= number < FRAMES]
            assert [frame_numbers([video[number]])[0] for number in near] == near, (frame, late_ms)
            assert frame_numbers(video[:]) == list(range(FRAMES))
            assert video.times == pytest.approx(np.arange(FRAMES) / 25), (frame, late_ms)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("name", ["b_frames", "open_gop", "hevc"])
def test_a_rate_that_varies_is_indexed_from_its_stamps(name, suffix, tmp_path):
    ticks = np.random.default_rng(0).choice([1, 1, 2, 5, 40], FRAMES).cumsum()
    index = load_index(make_video(tmp_path / f"a.{suffix}", FRAMES, ticks=ticks - ticks[0], **CODECS[name]))
    assert index.from_timestamps and not index.revision
    assert index.times == pytest.approx((ticks - ticks[0]) / 25)


def test_frames_that_were_cached_in_the_order_of_stray_stamps_are_not_served(sources, tmp_path, monkeypatch):
    def cached(path):
        loader = sf.clips([{"path": path, "indices": [28]}], sampling="given") | sf.decode() | sf.cache(tmp_path / "c")
        return frame_numbers(next(iter(loader)).frames), loader.stats()["decode"].tallies["cache_hits"]

    stray = with_stray(sources["plain"], tmp_path / "a.mkv", 26, 90)
    with monkeypatch.context() as release:  # which believed every stamp
        release.setattr(scan, "order_holds", lambda *_: True)
        release.setenv("STREAMFLOW_CACHE_DIR", str(tmp_path / "indexes"))
        assert [cached(stray), cached(sources["plain"])] == [([26], 0), ([28], 0)]
    store._memory.clear()
    assert [cached(stray), cached(sources["plain"])] == [([28], 0), ([28], 1)]


def test_an_avi_keeps_the_time_of_frames_that_were_dropped(tmp_path):
    ticks = [number + 10 * (number >= 12) for number in range(24)]
    with sf.Video(make_video(tmp_path / "a.avi", 24, ticks=ticks, options={"bf": "0"})) as video:
        assert video.container_times == pytest.approx(np.array(ticks) / 25)
