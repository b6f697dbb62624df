"""`decode(device="cuda")` gives the very clips that the CPU gives. Without a GPU, a software decoder stands in."""

import asyncio
import warnings

import av
import numpy as np
import pytest
import torch

import streamflow as sf
from streamflow.video import native
from streamflow.video.cuda import nvdec
from tests.footage import frame_numbers, make_video
from tests.video.kinds import HEVC_OPEN_GOP, KINDS, encoded, remux

pytestmark = pytest.mark.usefixtures("pool", "no_leaks")

HAS_GPU = torch.cuda.is_available()
LARGE = (160, 192)  # NVDEC refuses HEVC and VP9 that are much smaller
MOST_DIFFERENCE = 0 if native.support().kernels else 24  # without our kernels, the CPU resizes with swscale


def changing_parameters(path):
    """An MP4 whose second half brings parameter sets of its own, in place of the container's."""
    first = make_video(path.with_name("first.mp4"), 24, options={"bf": "0"})
    settings = {"bf": "0", "crf": "30", "x264-params": "cabac=0:repeat-headers=1"}
    second = make_video(path.with_name("second.mp4"), 24, start=24, options=settings)
    with av.open(first) as one, av.open(second) as other, av.open(path, "w") as joined:
        stream = joined.add_stream_from_template(one.streams.video[0])
        packets = [packet for part in (one, other) for packet in part.demux(video=0) if packet.size]
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            joined.mux(packet)
    return path


MAKERS = {name: kind.make for name, kind in KINDS.items()} | {
    "large_hevc.mp4": encoded(codec="libx265", size=LARGE, options=HEVC_OPEN_GOP).make,
    "large_hevc.ts": encoded(codec="libx265", size=LARGE, options=HEVC_OPEN_GOP).make,
    "large_vp9.webm": encoded(codec="libvpx-vp9", size=LARGE).make,
    "changing_parameters.mp4": changing_parameters,
}
FOR_NVDEC = {"h264.mp4", "h264.ts", "open_gop.mp4", "edit_list.mp4", "vp8.webm", *MAKERS.keys() - KINDS.keys()}
FOR_THE_CPU = {"mpeg4.avi", "yuv444p.mp4", "vp9_odd_size.webm", "size_changes.ts"}


def decoded_by(pipeline):
    tallies = pipeline.stats()["decode"].tallies
    return {name.removeprefix("decoded by ") for name in tallies if name.startswith("decoded by ")}


def assert_same(source, *stages, color="rgb", fuse=True, **options):
    """Read an epoch in both ways, and return what decoded it for the GPU."""
    plain, fast = source | sf.decode(color, **options), source | sf.decode(color, device="cuda", **options)
    for stage in stages:
        plain, fast = plain | stage, fast | stage
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is decoded on the CPU")
        pairs = list(zip(fast.configure(fuse=fuse), plain, strict=True))
    assert pairs
    for one, expected in pairs:
        assert (one.frames.dtype, one.frames.is_cuda, one.frames.is_contiguous()) == (torch.uint8, HAS_GPU, True)
        assert one.frames.shape == expected.frames.shape
        assert np.abs(one.frames.cpu().numpy().astype(int) - expected.frames).max() <= MOST_DIFFERENCE
        for field in ("indices", "times", "valid"):
            assert np.array_equal(getattr(one, field), getattr(expected, field))
        assert repr(one.extras) == repr(expected.extras)
    return decoded_by(fast)


@pytest.mark.parametrize("name", MAKERS if HAS_GPU else sorted(FOR_NVDEC | FOR_THE_CPU))
def test_every_kind_of_file_gives_the_same_frames_in_order_and_at_random(name, tmp_path):
    path = MAKERS[name](tmp_path / name)
    used = assert_same(sf.clips(path, 7), workers=1)
    used |= assert_same(sf.clips([path] * 8, 3, 2, sampling="random", group_size=1), workers=1)
    if name in FOR_NVDEC:
        assert used == {"NVDEC"}
    if name in FOR_THE_CPU:
        assert any(each.startswith("the CPU, since ") for each in used)


@pytest.mark.filterwarnings("ignore::streamflow.errors.VideoWarning")
def test_real_footage_gives_the_same_frames(gpu, shared_videos):
    used = {}
    for path in sorted([*shared_videos.glob("real/*"), *shared_videos.glob("awkward/*")]):
        used[path.name] = assert_same(sf.clips([path] * 3, 4, sampling="random", group_size=1), workers=1)
        assert_same(sf.clips(path, 4, 5), sf.resize(short_side=112), sf.crop(99, 101, "random"), sf.flip(), workers=1)
    for name in ("bigbuckbunny.mp4", "bikes.mp4", "phone_1080p.mp4", "rotated_90.mp4", "full_range_709.mp4"):
        assert used[name] == {"NVDEC"}


PIXEL_STAGES = {
    "crop and flip": [sf.crop(61, 77, "random"), sf.flip()],
    "shrink": [sf.resize(96, 128)],
    "narrow": [sf.resize(33, 47, "bilinear")],
    "enlarge": [sf.resize(200, 330)],
    "random resized crop": [sf.flip(), sf.crop(128, 128, "random_resized")],
    "short side, then three crops": [sf.resize(short_side=130), sf.crop(127, 127, "three")],
    "pad and flip": [sf.resize(140, 140, fit="pad"), sf.flip(1)],
    "only the bar": [sf.resize(1000, 20, fit="pad"), sf.crop(10, 10, "random")],
    "two scalings": [
        sf.resize(short_side=96),
        sf.crop(64, 64, "random_resized"),
        sf.flip(),
        sf.resize(50, 70, fit="pad"),
    ],
    "second scaling on the host": [sf.resize(96, 128), sf.resize(40, 40, "bicubic")],
}


@pytest.mark.parametrize("color", ["rgb", "bgr", "gray"] if HAS_GPU else ["rgb"])
@pytest.mark.parametrize("stages", PIXEL_STAGES)
def test_pixel_stages_give_the_same_pixels(videos, stages, color):
    source = sf.clips(videos, 3, sampling="random", clips_per_video=2)
    assert assert_same(source, *PIXEL_STAGES[stages], color=color) == {"NVDEC"}


@pytest.mark.parametrize("color", ["bgr", "gray"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, True)])
def test_turned_video_of_another_matrix_and_range_gives_the_same_pixels(tmp_path, degrees, mirrored, color):
    def configure(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = make_video(tmp_path / "turned.mp4", 6, size=LARGE, configure=configure)
    for stages in ([sf.crop(61, 77, "random")], [sf.crop(130, 140, "random_resized"), sf.flip()]):
        assert assert_same(sf.clips(path, 2), *stages, color=color) == {"NVDEC"}


def test_ten_bits_are_for_nvdec_only_when_resized(tmp_path):
    source = sf.clips(make_video(tmp_path / "ten.mp4", 8, size=LARGE, codec="libx265", pix_fmt="yuv420p10le"), 4)
    assert assert_same(source, sf.resize(100, 130)) == {"NVDEC"}
    assert assert_same(source) == {"the CPU, since the GPU takes 10-bit video only if it is resized"}


@pytest.mark.parametrize(("layout", "fuse"), [("BTHWC", True), ("TBCHW", True), ("BCTHW", False)])
@pytest.mark.parametrize(
    "source",
    [
        lambda videos: sf.clips(videos, 8, shuffle=True),
        lambda videos: sf.clips(videos, 50, sampling="random", when_short="loop"),
        lambda videos: sf.clips(videos, 40, shard=(1, 4)),
        lambda videos: sf.clips(videos, 4, sampling="random", shard=(3, 4)),
        lambda videos: sf.streams(videos, 3, 8),
    ],
    ids=["in order", "looped", "a shard", "an empty shard", "streams"],
)
def test_batches_shards_and_padding_are_the_same(videos, source, layout, fuse):
    assert_same(source(videos), sf.crop(32, 32, "random"), sf.resize(24, 24), sf.batch(3, layout), fuse=fuse, workers=3)


def test_a_state_resumes_on_either_device(videos):
    def make(device):
        return sf.clips(videos, 8, shuffle=True) | sf.decode(device=device) | sf.crop(32, 32, "random") | sf.batch(4)

    first, second = make(None), make("cuda")
    saved = [(batch.frames, first.state_dict()) for batch in first]
    second.load_state_dict(saved[1][1])
    for batch, (frames, _) in zip(second, saved[2:], strict=True):
        assert np.array_equal(batch.frames.cpu(), frames)
    assert "writes into the batch" in second.explain()


@pytest.mark.filterwarnings("ignore::streamflow.errors.VideoWarning")
def test_a_bad_file_is_named_or_skipped_and_the_cpu_sees_to_damage(videos, tmp_path):
    (empty := tmp_path / "empty.mp4").touch()
    with pytest.raises(sf.VideoError, match=r"empty\.mp4"):
        list(sf.clips([empty], 4, sampling="random") | sf.decode(device="cuda"))

    def spoil(number, packet):
        if number == 14:
            packet.update(b"\xff" * packet.size)

    damaged = remux(videos[0], tmp_path / "damaged.mp4", spoil)
    source = sf.clips([empty, damaged, videos[0]], 4, sampling="spaced", clips_per_video=7)
    used = assert_same(source, sf.resize(32, 32), sf.batch(4), on_error="skip")
    assert "NVDEC" in used and len(used) == 2


def test_decoding_on_the_cpu_is_warned_of_once_and_counted(videos, tmp_path):
    paths = [make_video(tmp_path / f"{name}.avi", 8, codec="mpeg4") for name in "ab"]
    pipeline = sf.clips([*paths, videos[0]], 8) | sf.decode(device="cuda", workers=1)
    with pytest.warns(UserWarning, match=r"a\.avi is decoded on the CPU, since its codec") as caught:
        list(pipeline)
    assert len(caught) == 1
    assert "% decoded by the CPU, since its codec" in str(pipeline.stats())


def test_decoders_are_kept_and_a_full_gpu_leaves_new_formats_to_the_cpu(videos, pool, monkeypatch, tmp_path):
    assert_same(sf.clips(videos[0], 8), workers=1)
    opened, real_open = [], nvdec.NvdecDecoder.open
    monkeypatch.setattr(nvdec.NvdecDecoder, "open", lambda self: opened.append(real_open(self)))
    monkeypatch.setattr(pool, "most_bytes", sum(decoder.nbytes for decoder in pool._all))
    assert assert_same(sf.clips([videos[0]] * 3, 8), workers=1) == {"NVDEC"}
    monkeypatch.setattr(nvdec, "_UNUSED_S", 1e9)
    other = sf.clips(make_video(tmp_path / "other.mp4", 8, size=(66, 98)), 8)
    assert assert_same(other) == {"the CPU, since the GPU holds as many decoders as it has room for"}
    assert not opened
    monkeypatch.setattr(nvdec, "_UNUSED_S", 0)
    assert assert_same(other) == {"NVDEC"}


@pytest.mark.anyio
async def test_served_bytes_and_given_frames_arrive_on_the_device(videos):
    with open(videos[1], "rb") as file:
        requests = [file.read(), np.zeros((2, 40, 40, 3), np.uint8)]
    async with (sf.decode(device="cuda") | sf.resize(64, 64)).serve() as decode:
        whole, given = await asyncio.gather(*map(decode, requests))
    assert whole.frames.is_cuda == given.frames.is_cuda == HAS_GPU
    assert frame_numbers(whole.frames.cpu()) == list(range(1000, 1045))


@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_are_right_behind_slow_kernels(gpu, videos, own_stream):
    def late_sum(batch):
        torch.cuda._sleep(10_000_000)
        return batch.frames.sum()

    stages = sf.crop(128, 128) | sf.batch(2)
    expected = [batch.frames.sum() for batch in sf.clips(videos * 4, 8) | sf.decode() | stages]
    batches = sf.clips(videos * 4, 8) | sf.decode(device="cuda", workers=2) | stages
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for sums in (map(late_sum, batches), batches | sf.map(late_sum), map(late_sum, batches | sf.to_device())):
            assert torch.stack(list(sums)).tolist() == expected


def test_clips_arrive_while_the_consumers_kernel_still_runs(gpu, videos):
    pipeline = sf.clips(videos[0], 8) | sf.decode(device="cuda", executor="inline") | sf.resize(64, 64) | sf.batch(2)
    list(pipeline)  # so that there is a decoder, the allocator has its memory, and the kernels are loaded
    torch.cuda._sleep(2_000_000_000)
    step_over = torch.cuda.Event()
    step_over.record()
    assert len(list(pipeline)) == 2
    assert not step_over.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: sf.decode(device="cuda", executor="process"), "executor"),
        (lambda: sf.decode(device="cuda", executor="ray"), "executor"),
        (lambda: sf.decode(device="cuda", backend="opencv"), "opencv"),
        (lambda: sf.decode(device="cuda", quality="fast"), "fast"),
        (lambda: sf.decode(device="cuda") | sf.cache("unused"), "on the host"),
        (lambda: sf.decode(device="cuda") | sf.resize(8, 8, keep_original=True), "on the host"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(videos, make, problem, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sf.UsageError, match=problem):
        (sf.clips(videos) | make()).explain()


def test_a_live_source_is_refused(videos):
    with pytest.raises(sf.UsageError, match="live source"):
        (sf.live(videos[0]) | sf.decode(device="cuda")).explain()
