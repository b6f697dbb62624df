"""Our look-alike beside the real TorchCodec."""

import io
import json
from pathlib import Path

import pytest

from streamflow.compat import torchcodec as ours
from tests.compat.beside import assert_alike
from tests.compat.conftest import KINDS
from tests.conftest import need_module

pytestmark = pytest.mark.hosts


def names_in(library):
    return vars(library.decoders) | vars(library.samplers) | vars(library.transforms) | vars(library)


@pytest.fixture(scope="module")
def check(files):
    libraries = names_in(need_module("torchcodec")), names_in(ours)
    common = {"v2": need_module("torchvision.transforms.v2"), "io": io, "Path": Path, "files": files}
    return lambda program, **names: assert_alike(program, *libraries, **common, **names)


READS = """
    len(d), d.stream_index, bool(d.cpu_fallback), str(d.cpu_fallback)
    d.metadata
    d[0], d[-1], d[np.int64(17)], d[3:30:7], d[:], d[35:99]
    d.get_frame_at(13), tuple(d.get_frame_at(-2)), repr(d.get_frame_at(1))
    d.get_frames_at([30, 2, 2, -1]), d.get_frames_at(torch.tensor([5, 4])), d.get_frames_at(np.arange(3))
    d.get_frames_in_range(4, 20), d.get_frames_in_range(-10, 99, 3), d.get_frames_in_range(5, 5)
    list(d.get_frames_at([1, 2])), d.get_frames_at([1, 2, 3])[1:], len(d.get_frames_at([1]))
    [d.get_frame_played_at(float(time)) for time in d.get_all_frames().pts_seconds]
    d.get_frames_played_at(d.get_all_frames().pts_seconds + 0.001), d.get_frames_played_at([t0 + 1.0, t0])
    d.get_frames_played_in_range(t0 + 0.05, t0 + 0.61), d.get_frames_played_in_range(t0 + 0.1, t0 + 0.1)
    d.get_frames_played_in_range(*d.get_frames_at([3, 9]).pts_seconds.tolist())
    [d.get_frames_played_in_range(t0 + 0.053, t0 + 0.9, fps=fps) for fps in (0.1, 3, 7, 60)]
    d.get_all_frames(), d.get_all_frames(fps=7)
    clips_at_random_indices(d, num_clips=3, num_frames_per_clip=4, num_indices_between_frames=3)
    clips_at_regular_indices(d, num_clips=4, num_frames_per_clip=2, sampling_range_start=-30, sampling_range_end=-3)
    clips_at_random_timestamps(d, num_clips=3, num_frames_per_clip=4)
    clips_at_regular_timestamps(d, seconds_between_clip_starts=.313, num_frames_per_clip=3, seconds_between_frames=.107)
""".strip().splitlines()


@pytest.mark.parametrize("name", KINDS)
def test_every_way_to_read_gives_the_same(check, files, name):
    for read in READS:
        check(f"[({read}) for d in [VideoDecoder(path)] for t0 in [d.metadata.begin_stream_seconds]]", path=files[name])


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        "dimension_order='NHWC', num_ffmpeg_threads=0, device='cpu'",
        "output_dtype=torch.float32",
        "output_dtype='auto'",
        "transforms=[Resize((30, 50))]",
        "transforms=[Resize((100, 130)), CenterCrop((51, 41))]",
        "transforms=[RandomCrop((51, 41)), Resize((20, 30))]",
        "transforms=[v2.RandomCrop(60), v2.Resize((40, 40)), v2.CenterCrop(33)]",
        "transforms=[Resize((30, 50))], output_dtype=torch.float32",
    ],
)
def test_every_option_gives_the_same(check, files, name, options):
    check(f"VideoDecoder(path, {options}).get_frames_at([20, 3])", path=files[name])


@pytest.mark.parametrize(
    "source",
    [
        "Path(path)",
        "Path(path).read_bytes()",
        "io.BytesIO(Path(path).read_bytes())",
        "torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)",
        "type('Bare', (), {'read': (f := io.BytesIO(Path(path).read_bytes())).read, 'seek': f.seek})()",
    ],
)
def test_every_kind_of_source_reads(check, files, source):
    check(f"VideoDecoder({source})[12], AudioDecoder({source}).get_all_samples()", path=files["talkie.mp4"])


@pytest.mark.parametrize("policy", ["repeat_last", "wrap", "error"])
def test_clips_past_the_end_follow_the_policy(check, files, policy):
    for sampler in (
        "clips_at_regular_indices(d, num_clips=5, num_indices_between_frames=4, sampling_range_end=99, **more)",
        "clips_at_random_indices(d, num_indices_between_frames=20, **more)",
        "clips_at_regular_timestamps(d, seconds_between_clip_starts=0.7, sampling_range_end=9, **more)",
        "clips_at_random_timestamps(d, num_clips=9, seconds_between_frames=0.3, sampling_range_end=9, **more)",
    ):
        more = {"num_frames_per_clip": 6, "policy": policy}
        check(f"[{sampler} for d in [VideoDecoder(files['plain.mp4'])]]", more=more)


MISTAKES = """
    VideoDecoder(files['gone'])
    VideoDecoder(files['page'])
    VideoDecoder(b'nothing')
    VideoDecoder(3)
    VideoDecoder(io.StringIO())
    VideoDecoder(files['talkie.mp4'], stream_index=1)
    VideoDecoder(path, stream_index=4)
    VideoDecoder(path, dimension_order='CHW')
    VideoDecoder(path, seek_mode='fast')
    VideoDecoder(path, num_ffmpeg_threads=None)
    VideoDecoder(path, output_dtype=torch.int8)
    VideoDecoder(path, custom_frame_mappings='{')
    VideoDecoder(path, custom_frame_mappings='{}', seek_mode='approximate')
    VideoDecoder(path, transforms=[Resize((3,))])
    VideoDecoder(path, transforms=[Resize((0, 9))])
    VideoDecoder(path, transforms=[CenterCrop((999, 9))])
    VideoDecoder(path, transforms=[RandomCrop((999, 9))])
    VideoDecoder(path, transforms=[v2.Resize(32)])
    VideoDecoder(path, transforms=[v2.Resize((9, 9), antialias=False)])
    VideoDecoder(path, transforms=[v2.Resize((9, 9), interpolation=v2.InterpolationMode.NEAREST)])
    VideoDecoder(path, transforms=[v2.RandomCrop(9, padding=1)])
    VideoDecoder(path, transforms=[v2.Grayscale()])
    VideoDecoder(path)[40]
    VideoDecoder(path)[-41]
    VideoDecoder(path)[[1]]
    VideoDecoder(path).get_frames_at([1, 40])
    VideoDecoder(path).get_frames_at([1.0])
    VideoDecoder(path).get_frame_played_at(1.6)
    VideoDecoder(path).get_frames_played_at([0, -0.1])
    VideoDecoder(path).get_frames_played_in_range(1, 0.5)
    VideoDecoder(path).get_frames_played_in_range(1, 9)
    VideoDecoder(path).get_frames_played_in_range(-1, 1)
    VideoDecoder(path).get_all_frames(fps=0)
    clips_at_random_indices(VideoDecoder(path), num_clips=0)
    clips_at_random_indices(VideoDecoder(path), sampling_range_start=40)
    clips_at_regular_indices(VideoDecoder(path), policy='pad')
    clips_at_random_timestamps(VideoDecoder(path), sampling_range_start=-1)
    clips_at_random_timestamps(VideoDecoder(path), num_frames_per_clip=99)
    clips_at_regular_timestamps(VideoDecoder(path), seconds_between_clip_starts=0)
    Frame(torch.zeros(2), 0, 0)
    FrameBatch(torch.zeros(2, 3, 4, 4), torch.zeros(3), torch.zeros(3))
    AudioDecoder(path)
    AudioDecoder(files['page'])
    AudioDecoder(files['talkie.mp4'], stream_index=0)
    AudioDecoder(files['talkie.mp4']).get_samples_played_in_range(2, 1)
    AudioDecoder(files['talkie.mp4']).get_samples_played_in_range(50, 60)
""".strip().splitlines()


@pytest.mark.parametrize("mistake", [line.strip() for line in MISTAKES])
def test_a_mistake_raises_the_same_type(check, files, mistake):
    check(f"({mistake}, never_reached)", path=files["plain.mp4"])


def test_true_frame_mappings_are_taken(check, files):
    frames = [{"pts": 512 * number, "duration": 512, "key_frame": int(number % 12 == 0)} for number in range(40)]
    check("VideoDecoder(files['plain.mp4'], custom_frame_mappings=text)[25]", text=json.dumps({"frames": frames}))


@pytest.mark.parametrize("name", ["talkie.mp4", "talkie.mkv"])
@pytest.mark.parametrize(
    ("options", "within"), [("", 1e-6), ("sample_rate=16000", 1e-3), ("num_channels=1", 1e-6), ("stream_index=1", 1e-6)]
)
def test_sound_is_the_same(check, files, name, options, within):
    for read in (
        "metadata",
        "get_all_samples()",
        "get_samples_played_in_range(1.4, 2.6)",
        "get_samples_played_in_range(3)",
    ):
        check(f"AudioDecoder(path, {options}).{read}", path=files[name], within=within)
