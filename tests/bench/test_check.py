import av
import numpy as np
import pytest

from streamflow.bench.run.check import Reference, frame_fault
from streamflow.bench.workloads.videos import Encoding, gather
from streamflow.video.video import Video
from tests.conftest import need_module

cv2 = need_module("cv2")


def swscale(**options):
    def scale(picture):
        planes = av.VideoFrame.from_ndarray(picture).reformat(format="yuv420p")
        return np.atleast_3d(planes.reformat(224, 224, **{"format": "rgb24", **options}).to_ndarray())

    return scale


SCALERS = {
    "bilinear": lambda picture: cv2.resize(picture, (224, 224)),
    "nearest": lambda picture: cv2.resize(picture, (224, 224), interpolation=cv2.INTER_NEAREST),
    "enlarging": lambda picture: cv2.resize(picture, (800, 500), interpolation=cv2.INTER_NEAREST),
    "fast bilinear": swscale(interpolation="FAST_BILINEAR"),
    "another matrix": swscale(src_colorspace="ITU709"),
    "gray": swscale(format="gray"),
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    sources, _ = gather([], Encoding(length=0.5, scale=(480, 270)), 1, tmp_path_factory.mktemp("scratch"))
    with Video(sources[0].path) as video:
        return sources[0].path, video.read(range(len(video))), Reference()


@pytest.mark.parametrize("scaler", SCALERS)
def test_there_is_room_for_another_scaler_and_none_for_the_next_frame(sample, scaler):
    path, pictures, reference = sample
    for index, picture in enumerate(pictures[:-1]):
        assert frame_fault(SCALERS[scaler](picture), path, index, reference) is None
        assert frame_fault(SCALERS[scaler](picture), path, index + 1, reference) == f"frame {index}"


@pytest.mark.slow
def test_a_scaler_that_squeezes_the_picture_by_a_pixel_is_not_taken_for_the_next_frame(shared_videos):
    path, reference = str(shared_videos / "real/cockatoo.mp4"), Reference()
    squeeze = np.array([[1 - 1.2 / 224, 0, -0.2], [0, 1, 0.45]])  # as FFmpeg 5's fast_bilinear does
    small = cv2.resize(reference.video(path).read([210])[0], (224, 224))
    squeezed = cv2.warpAffine(small, squeeze, (224, 224), borderMode=cv2.BORDER_REPLICATE)
    assert frame_fault(squeezed, path, 210, reference) is None


def test_both_kinds_of_gray_pass_on_saturated_video_and_the_next_frame_does_not(tmp_path):
    path, graph = str(tmp_path / "saturated.mp4"), av.filter.Graph()
    graph.threads = 1  # a graph lives until it is collected, and a forked child that frees its threads hangs
    filters = [("testsrc2", "size=320x240:rate=10"), ("hue", "h=45"), ("format", "yuv420p"), ("buffersink", None)]
    graph.link_nodes(*(graph.add(*each) for each in filters)).configure()
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10, width=320, height=240)
        for _ in range(8):
            file.mux(stream.encode(graph.pull()))
        file.mux(stream.encode(None))
    with av.open(path) as file:
        frames, reference = list(file.decode(video=0)), Reference()
    for index, frame in enumerate(frames[:-1]):
        for gray in (
            frame.to_ndarray(format="gray"),
            cv2.cvtColor(frame.to_ndarray(format="rgb24"), cv2.COLOR_RGB2GRAY),
        ):
            assert frame_fault(gray[..., None], path, index, reference) is None
            assert frame_fault(gray[..., None], path, index + 1, reference)


def test_swapped_channels_and_black_frames_are_wrong(sample):
    path, pictures, reference = sample
    assert frame_fault(pictures[3][..., ::-1], path, 3, reference)
    assert frame_fault(pictures[3] * 0, path, 3, reference) == "another picture"


@pytest.mark.parametrize("scaler", SCALERS)
def test_a_scalers_shift_in_a_slow_real_pan_is_not_taken_for_another_frame(shared_videos, scaler):
    path, reference = str(shared_videos / "real/bikes.mp4"), Reference()
    for index, picture in enumerate(reference.video(path).read(range(213, 219)), 213):
        assert frame_fault(SCALERS[scaler](picture), path, index, reference) is None
