import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Three videos of 8, 12 and 16 frames. Frame n of video v shows 100 v + n."""
    folder = tmp_path_factory.mktemp("videos")
    return [str(make_video(folder / f"{number}.mp4", 8 + 4 * number, start=100 * number)) for number in range(3)]
