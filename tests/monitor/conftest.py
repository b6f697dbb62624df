import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    return str(make_video(tmp_path_factory.mktemp("videos") / "holiday.mp4", 40))
