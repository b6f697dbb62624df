import pytest

from tests.footage import make_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Three videos of different sizes. Frame n of video v shows 1000 v + n."""
    folder = tmp_path_factory.mktemp("videos")
    for number, (frames, size) in enumerate([(30, (64, 96)), (45, (96, 64)), (200, (72, 128))]):
        make_video(folder / f"class{number % 2}" / f"{number}.mp4", frames, size=size, start=1000 * number)
    return [str(path) for path in sorted(folder.glob("*/*.mp4"), key=lambda path: path.name)]
