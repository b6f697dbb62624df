import importlib.util
import os
import shutil
from pathlib import Path

import pytest

SHARED_VIDEOS = Path(__file__).resolve().parents[2] / "shared" / "videos"


def missing(what):
    """Skip the test, or fail it where everything is meant to be installed."""
    if os.environ.get("STREAMFLOW_TEST_ALL"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed", allow_module_level=True)


def need_program(name):
    return shutil.which(name) or missing(name)


def need_module(name):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        missing(name)
    return importlib.import_module(name)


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
