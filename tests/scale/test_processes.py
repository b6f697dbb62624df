import shutil
import subprocess

import psutil
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.soak import faults

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture
def videos(tmp_path, monkeypatch):
    """Three files. A worker process crashes on opening the second."""
    for name, value in faults.deadly_environment("b.mp4", tmp_path).items():
        monkeypatch.setenv(name, value)
    return [make_video(tmp_path / f"{name}.mp4", 8, start=100 * at) for at, name in enumerate("abc")]


@pytest.mark.slow
def test_a_file_that_kills_a_worker_costs_that_file_alone(videos):
    sf.Video(videos[1]).close()  # with no index it would kill its indexer, and count as one clip like any broken file
    with sf.clips(videos, 4) | sf.decode(executor="process", on_error="skip") | sf.resize(48, 64) | sf.batch(6) as one:
        (batch,) = one
    assert batch.valid.all(axis=1).tolist() == [True, True, False, False, True, True]
    assert frame_numbers(batch.frames[batch.valid]) == [*range(8), *range(200, 208)]
    assert list(one.stats().skipped) == [str(videos[1])]
    assert "SIGSEGV" in one.stats().skipped[str(videos[1])]


@pytest.mark.slow
def test_without_skipping_the_error_names_that_file_and_the_signal(videos):
    with pytest.raises(sf.WorkerError, match=r"(?s)SIGSEGV.*b\.mp4"):
        list(sf.clips(videos, 4) | sf.decode(executor="process"))


@pytest.mark.parametrize(("python", "cause"), [(shutil.which("false"), "as it started"), ("absent", "can't start")])
def test_a_worker_that_cannot_start_costs_no_file(python, cause, videos, monkeypatch):
    monkeypatch.setattr("sys.executable", python)
    pipeline = sf.clips(videos[0], 4) | sf.decode(executor="process", on_error="skip")
    with pytest.raises(sf.WorkerError, match=cause):
        list(pipeline)
    assert not pipeline.stats().skipped


@pytest.mark.slow
def test_ctrl_c_while_workers_are_being_stopped_leaves_none(monkeypatch):
    others = set(psutil.Process().children())
    pipeline = sf.source(range(20)) | sf.map(abs, 2, "process")
    list(pipeline)
    workers, wait = set(psutil.Process().children()) - others, subprocess.Popen.wait

    def interrupted_wait(*_):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        raise KeyboardInterrupt

    for worker in workers:
        worker.suspend()
    monkeypatch.setattr(subprocess.Popen, "wait", interrupted_wait)
    with pytest.raises(KeyboardInterrupt):
        pipeline.close()
    assert workers
    assert not any(worker.is_running() for worker in workers)
