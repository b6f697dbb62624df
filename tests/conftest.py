import os
from pathlib import Path

import pytest

SHARED_VIDEOS = Path(__file__).resolve().parents[2] / "shared" / "videos"


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    os.environ["STREAMFLOW_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_videos():
    if not SHARED_VIDEOS.is_dir():
        pytest.skip("the sample videos beside the checkout are absent")
    return SHARED_VIDEOS


@pytest.fixture
def anyio_backend():
    return "asyncio"
