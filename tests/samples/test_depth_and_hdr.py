import subprocess
from fractions import Fraction

import numpy as np
import pytest

import streamflow as sf
from tests.conftest import need_program
from tests.footage import draw_frame, frame_numbers, make_video
from tests.samples.media import make_lossless

DEPTHS = (np.arange(3 * 32 * 48).reshape(3, 32, 48) * 13).astype(np.uint16)


@pytest.mark.parametrize(("format", "values"), [("gray16le", DEPTHS), ("gray12le", DEPTHS % 4096)])
def test_gray16_gives_a_depth_videos_own_values(format, values, tmp_path):
    path = make_lossless(tmp_path / "depth.mkv", values, format=format)
    clips = sf.clips(path, 3) | sf.decode("gray16")
    assert np.array_equal(next(iter(clips)).frames[..., 0], values)
    (batch,) = clips | sf.resize(16, 24, "nearest") | sf.flip(1) | sf.batch(1)
    assert np.array_equal(batch.frames[0, ..., 0], values[:, 1::2, 1::2][..., ::-1])
    (batch,) = clips | sf.map(lambda clip: clip) | sf.resize(16, 24, "area") | sf.batch(1) | sf.normalize()
    means = values.reshape(3, 16, 2, 24, 2).mean(axis=(2, 4))
    assert np.abs(batch.frames[0, ..., 0] * 65535 - means).max() < 2


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip), sf.map(lambda clip: clip.frames)])
@pytest.mark.parametrize(
    "scale",
    [sf.resize(7, 9), sf.resize(short_side=50), sf.crop(9, 9, "random_resized", area=(0.9, 1)) | sf.resize(5, 5)],
)
def test_resizing_depth_invents_no_depth(scale, between, tmp_path):
    depths = np.full((2, 32, 32), 1000, np.uint16)
    depths[..., 15:] = 4000
    (clip,) = sf.clips(make_lossless(tmp_path / "depth.mkv", depths), 2) | sf.decode("gray16") | between | scale
    assert np.unique(getattr(clip, "frames", clip)).tolist() == [1000, 4000]


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip)])
def test_a_clip_knows_the_shape_of_its_pixels_until_it_is_resized(between, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clips = sf.clips(make_video(tmp_path / "a.mp4", 2, configure=widen), 2) | sf.decode() | between
    (cut,), (resized,) = clips | sf.crop(32, 32), clips | sf.resize(short_side=32)
    assert (cut.geometry.pixel_aspect, resized.geometry.pixel_aspect) == (2, 1)
    assert resized.frames.shape[1:3] == (32, 96)


def test_reducing_depth_to_8_bits_warns(tmp_path):
    with pytest.warns(sf.VideoWarning, match="gray16"):
        list(sf.clips(make_lossless(tmp_path / "depth.mkv", DEPTHS), 3) | sf.decode("gray"))


def test_rgb16_keeps_each_of_10_bits(tmp_path):
    ramp = np.broadcast_to(np.arange(1024, dtype=np.uint16)[:, None], (2, 16, 1024, 3)).copy()
    with sf.Video(make_lossless(tmp_path / "a.mkv", ramp, format="gbrp10le")) as video:
        assert np.array_equal(np.rint(video.read([1], color="rgb16") / 65535 * 1023), ramp[1:])


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_tone_mapping_agrees_with_the_ffmpeg_command(transfer, tmp_path):
    def ffmpeg(arguments):
        return subprocess.run(
            [need_program("ffmpeg"), "-v", "error", *arguments.split()], capture_output=True, check=True, cwd=tmp_path
        ).stdout

    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc -color_range tv"
    (tmp_path / "in").write_bytes((draw_frame(0x5A5) * 0.8).astype(np.uint8).tobytes())
    ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s 96x64 -i in -pix_fmt yuv444p10le {tags} -c:v ffv1 a.mkv")
    filters = "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,zscale=t=bt709,format=gbrp"
    wanted = np.frombuffer(ffmpeg(f"-i a.mkv -vf {filters} -pix_fmt rgb24 -f rawvideo -"), np.uint8).reshape(64, 96, 3)
    mapped, kept = (next(iter(sf.clips(tmp_path / "a.mkv", 1) | sf.decode(hdr=hdr))) for hdr in ("tonemap", "keep"))
    assert np.abs(mapped.frames[0] - wanted.astype(int)).mean() < 1
    assert np.abs(kept.frames[0] - wanted.astype(int)).mean() > 5


def make_hdr(path, transfer=16, **settings):
    def tag(stream):
        tags = stream.codec_context
        tags.color_trc, tags.color_primaries, tags.colorspace = transfer, 9, 9

    return make_video(path, 4, pix_fmt="yuv420p10le", configure=tag, **settings)


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx265"), ("a.ts", "libx264"), ("a.mkv", "ffv1")])
def test_hdr_is_tone_mapped_by_default_for_8_bits_and_kept_for_16(name, codec, transfer, tmp_path):
    path = make_hdr(tmp_path / name, transfer, codec=codec)

    def frames(color="rgb", **options):
        return next(iter(sf.clips(path, 4) | sf.decode(color, **options))).frames

    assert np.array_equal(frames(), frames(hdr="tonemap"))
    assert np.abs(frames().astype(int) - frames(hdr="keep")).mean() > 5
    assert np.abs(frames() - frames("rgb16", hdr="tonemap") / 257).mean() < 2
    assert np.array_equal(frames("rgb16"), frames("rgb16", hdr="keep"))


def test_a_camera_is_tone_mapped_as_its_file_is(tmp_path):
    path = make_hdr(tmp_path / "a.mp4")
    live = [clip.frames[0] for clip in sf.live(str(path), when_full="block") | sf.decode()]
    assert np.array_equal(live, next(iter(sf.clips(path, 4) | sf.decode())).frames)


def test_frames_cached_as_they_were_serve_the_default_unless_they_are_hdr(tmp_path):
    for path, hits in [(make_video(tmp_path / "plain.mp4", 4), 4), (make_hdr(tmp_path / "hdr.mp4"), 0)]:
        for hdr in ("keep", "auto"):
            with sf.clips(path, 4) | sf.decode(hdr=hdr) | sf.cache(tmp_path / "cache") as loader:
                list(loader)
        assert loader.stats()["decode"].tallies["cache_hits"] == hits


@pytest.fixture
def two_streams(tmp_path):
    first, second = (
        [draw_frame(n, size)[..., 0].copy() for n in numbers]
        for numbers, size in [(range(9), (32, 32)), (range(50, 56), (48, 64))]
    )
    return make_lossless(tmp_path / "two.mkv", first, second, format="gray")


def test_a_video_opens_the_stream_that_is_asked_for(two_streams):
    with sf.Video(two_streams) as first, sf.Video(two_streams, stream=1, hdr="tonemap") as second:
        assert (frame_numbers(first[:]), frame_numbers(second[:])) == (list(range(9)), list(range(50, 56)))
    with pytest.raises(sf.VideoError, match="stream"):
        sf.Video(two_streams, stream=2)


def test_an_epoch_is_planned_by_the_stream_that_is_decoded(two_streams):
    clips = sf.clips(two_streams, 2) | sf.decode(stream=1)
    assert len(clips) == 3 and [frame_numbers(clip.frames) for clip in clips] == [[50, 51], [52, 53], [54, 55]]


def test_cached_16_bit_frames_are_those_of_their_own_interpolation_and_tone_mapping(tmp_path):
    depth, hdr = (
        sf.clips(path, 3) for path in (make_lossless(tmp_path / "a.mkv", DEPTHS), make_hdr(tmp_path / "a.mp4"))
    )
    lines = [depth | sf.decode("gray16") | sf.resize(8, 8, interpolation) for interpolation in (None, "area")]
    lines += [hdr | sf.decode("rgb16", hdr=choice) for choice in ("auto", "tonemap")]
    for line in lines * 2:
        with line | sf.cache(tmp_path / "cache") as cached:
            assert np.array_equal([clip.frames for clip in cached], [clip.frames for clip in line])


def test_a_live_source_refuses_16_bits(two_streams):
    with pytest.raises(sf.UsageError, match="live source"):
        (sf.live(str(two_streams)) | sf.decode("rgb16")).explain()


@pytest.mark.parametrize("interpolation", ["area", "bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("size", [(64, 50), (64, 130), (40, 96), (100, 96), (100, 130)])
def test_16_bit_colour_is_right_whichever_sides_are_resized(size, interpolation, tmp_path):
    path = make_video(tmp_path / "a.mp4", 1, draw=lambda _, size: np.full((*size, 3), (90, 110, 150), np.uint8))
    (clip,) = sf.clips(path, 1) | sf.decode("rgb16") | sf.resize(*size, interpolation)
    assert np.abs(clip.frames / 257 - (90, 110, 150)).max() < 4
