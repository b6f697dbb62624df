import pytest
import torch

from tests.footage import make_video


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Three videos of different sizes. Frame n of video v shows 1000 v + n."""
    folder = tmp_path_factory.mktemp("videos")
    sizes = [(30, (160, 192)), (45, (192, 160)), (100, (180, 320))]
    return [
        str(make_video(folder / f"{number}.mp4", frames, size=size, start=1000 * number))
        for number, (frames, size) in enumerate(sizes)
    ]
