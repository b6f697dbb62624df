import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    """40 frames that play in 0.4 s."""
    return make_video(tmp_path_factory.mktemp("live") / "short.mp4", 40, rate=100)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The same at another size, numbered from 1000."""
    return make_video(tmp_path_factory.mktemp("live") / "small.mp4", 40, size=(48, 48), rate=100, start=1000)
