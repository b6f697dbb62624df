import psutil
import pytest

from streamflow.bench.run.process.loader_process import LoaderProcess
from tests.bench.racing import SMALL, bench, write_loader

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

WRONG = {
    "late_by_one": ("return right(workload, move=lambda n, i: i + 1)", "frame 1 in place of frame 0"),
    "repeats_a_frame": ("return right(workload, move=lambda n, i: np.where(i == 5, 4, i))", "in place of frame 5"),
    "skips_frames": ("return right(workload, move=lambda n, i: i * 2)", "frame 2 in place of frame 1"),
    "repeats_a_batch": ("return itertools.repeat(next(right(workload)))", "batch 1 has"),
    "drifts_later": ("return right(workload, move=lambda n, i: i + (n > 3))", "in place of frame"),
    "swaps_slots": ("return (batch[:, ::-1] for batch in right(workload))", "another picture"),
    "other_size": ("return (batch[:, :, ::2] for batch in right(workload))", "should be uint8 [10, 4, 48, 64, 1]"),
    "floats": ("return (batch / 255 for batch in right(workload))", "float64"),
    "not_arrays": ("return itertools.repeat('a')", "not an array"),
    "stops_early": ("return itertools.islice(right(workload), 3)", "stopped after 3"),
}
BROKEN = {
    "raises": ("raise OSError('no rtsp://me:secret@camera')", "crashed", "OSError: no rtsp://***@camera"),
    "aborts": ("print('last words', flush=True); os._exit(3)", "crashed", "status 3, after printing: last words"),
    "killed": ("os.kill(os.getpid(), 9)", "crashed", "SIGKILL"),
    "exits": ("sys.exit(0)", "crashed", "SystemExit"),
    "absent": ("import absent", "not installed", "absent"),
    "needs_opencv": ("sys.modules['cv2'] = None; import cv2", "not installed", "pip install opencv-python-headless"),
    "declines": ("raise NotImplementedError('it reads no gray')", "not supported", "it reads no gray"),
    "unfinished": ("raise NotImplementedError", "crashed", "NotImplementedError"),
}
HANGS = """
    import subprocess
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    open(__file__ + ".new", "w").write(str(child.pid))
    os.rename(__file__ + ".new", __file__ + ".pid")
    time.sleep(600)
"""
FINE = {
    "chatty": "for batch in right(workload):\n    print('chatter' * 9000)\n    yield {'frames': batch}",
    "tensors": "import torch\nreturn map(torch.from_numpy, right(workload))",
    "all_at_once": "return list(right(workload))",
    "av": "return right(workload)",
}


@pytest.fixture(scope="module")
def rogues(tmp_path_factory, videos):
    folder = tmp_path_factory.mktemp("rogues")
    bodies = {**{name: case[0] for name, case in {**WRONG, **BROKEN}.items()}, **FINE}
    files = [write_loader(folder, name, body) for name, body in bodies.items()]
    (folder / "empty.py").touch()
    arguments = ["--no-baselines", "--videos", videos, *SMALL, "--log", folder / "log"]
    return folder, bench(folder, *files, folder / "empty.py", *arguments)


@pytest.mark.parametrize("name", WRONG)
def test_a_loader_that_delivers_other_frames_is_flagged_and_gets_no_verdict(rogues, name):
    _, run = rogues
    assert run.row(name).status == "wrong frames"
    assert WRONG[name][1] in run.row(name).problem
    assert f"There is no verdict on {name}" in run.printed
    assert f"speed of {name}" not in run.printed


@pytest.mark.parametrize("name", BROKEN)
def test_a_loader_that_fails_gets_a_row_that_says_why(rogues, name):
    _, run = rogues
    assert run.row(name).status == BROKEN[name][1]
    assert BROKEN[name][2] in run.row(name).problem
    assert run.status == 1


@pytest.mark.parametrize("name", FINE)
def test_the_others_go_on(rogues, name):
    _, run = rogues
    assert run.row(name).counts, run.row(name).problem


def test_a_file_without_build_is_told_so(rogues):
    assert "defines no build(workload)" in rogues[1].row("empty").problem


def test_work_done_before_the_first_batch_is_on_the_clock(rogues):
    row = rogues[1].row("all_at_once")
    assert "timed whole" in row.problem
    assert row.samples[0].seconds >= row.samples[0].first_batch_s >= 0.002 * row.samples[0].batches


def test_what_a_loader_prints_goes_to_the_log_alone_and_passwords_nowhere(rogues):
    folder, run = rogues
    log = (folder / "log").read_text()
    assert "chatter" in log
    assert "chatter" not in run.printed + run.errors
    assert "me:secret" not in log + run.printed + run.errors


def test_a_loader_that_hangs_is_stopped_with_its_processes(tmp_path, videos, monkeypatch):
    file, own_time = write_loader(tmp_path, "hangs", HANGS), LoaderProcess.now

    def leaping(process):
        """Once it hangs, its clock leaps past the time-out."""
        hangs = process.spec.loader.name == "hangs" and (tmp_path / "hangs.py.pid").exists()
        return own_time(process) + 1000 * hangs

    monkeypatch.setattr(LoaderProcess, "now", leaping)
    run = bench(tmp_path, file, "--no-baselines", "--videos", videos, "--timeout", 500, "--log", tmp_path / "log")
    assert (run.row("hangs").status, run.status) == ("hung", 1)
    assert "in build" in (tmp_path / "log").read_text()
    pid = int((tmp_path / "hangs.py.pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
