import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    return [make_video(folder / f"{number}.mp4", 48, start=100 * number) for number in range(3)]
