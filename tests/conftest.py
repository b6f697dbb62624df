import contextlib
import gc
import importlib.util
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
SHARED_VIDEOS = SHARED / "videos"
_IN_REAL_TIME = ("live", "prometheus")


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


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
def pytest_sessionstart():
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a script's background job. Some tests press Ctrl-C
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests that take seconds each, too")


def pytest_configure(config):
    """With `-n`, hand out whole groups, in order. These are not flags, since the tests also run without xdist."""
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
    elif getattr(config.option, "dist", None) == "load":
        config.option.dist, config.option.loadscopereorder = "loadgroup", False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests unless asked, and keep a file's on one worker, so that its fixtures are made once."""
    if not config.getoption("slow") and not any("::" in name for name in config.args):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if hasattr(config, "workerinput"):
        for item in items:
            if not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
        # The slowest goes first. Those that follow real time go last, when CI's other jobs have ended.
        items.sort(key=lambda item: (item.path.name != "test_isolated.py", item.path.parent.name in _IN_REAL_TIME))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # `no_leaks` collects around each test, and would walk all that torch and its like have imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where everything is meant to run and `../shared` is there, a test on real footage may skip only for a GPU."""
    report = yield
    insists = os.environ.get("STREAMFLOW_TEST_ALL") and SHARED.is_dir() and "shared_videos" in item.fixturenames
    if insists and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "GPU" not in reason and "CUDA" not in reason:
            report.outcome, report.longrepr = "failed", f"STREAMFLOW_TEST_ALL is set, but this test can't run. {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    os.environ["STREAMFLOW_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module", autouse=True)
def no_garbage_of_other_files():
    """A forked child hangs if it collects something of FFmpeg's that has threads, whichever test left it."""
    gc.collect()


@pytest.fixture(scope="session")
def shared_videos():
    if not SHARED_VIDEOS.is_dir():
        pytest.skip("the sample videos beside the checkout are absent")
    return SHARED_VIDEOS


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def no_leaks():
    """Fail a test that leaves a thread, a process or a descriptor behind."""
    gc.collect()
    before = held_resources()
    yield
    deadline = time.monotonic() + 5
    while (left := held_resources() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not left


def held_resources():
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("streamflow")}
    children = {child.pid for child in psutil.Process().children()}
    files = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            files.add(os.readlink(descriptor))
    return threads | children | {file for file in files if "streamflow" in file or file.endswith((".mp4", ".frames"))}
