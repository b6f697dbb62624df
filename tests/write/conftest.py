import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    """50 frames in two seconds."""
    return make_video(tmp_path_factory.mktemp("videos") / "walk.mp4", 50)
