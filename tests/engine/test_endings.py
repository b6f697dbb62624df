import asyncio
import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import psutil
import pytest

import streamflow as sf
from tests.conftest import held_resources
from tests.engine import functions
from tests.engine.functions import wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")
ROOT = Path(__file__).resolve().parents[2]


def start_script(tmp_path, text):
    script = tmp_path / "script.py"
    script.write_text("import streamflow as sf\nfrom tests.engine import functions\n" + textwrap.dedent(text))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([sys.executable, script], env=os.environ | {"PYTHONPATH": str(ROOT)}, **options)


def all_gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.parametrize("executor", ["thread", "process", "inline"])
def test_an_error_arrives_as_itself_in_its_place_with_stage_item_and_traceback(executor):
    seen = []
    with pytest.raises(functions.Picky, match="I dislike 3") as caught:
        seen += sf.source(range(9)) | sf.map(functions.fail_at_three, 2, executor, name="picky") | sf.map(abs)
    text = "".join(traceback.format_exception(caught.value))
    assert seen == [0, 1, 2]
    assert "In stage 'picky', at item 3" in text
    assert "in fail_at_three" in text


@pytest.mark.anyio
async def test_an_error_is_not_wrapped_on_the_callers_loop():
    with pytest.raises(functions.Picky):
        async with (sf.source(range(9)) | sf.map(functions.fail_at_three)).open() as items:
            async for _ in items:
                pass
    with pytest.raises(KeyError):
        async with sf.source(itertools.count).open():
            raise KeyError


def test_an_error_in_the_source_follows_its_items():
    seen = []
    with pytest.raises(functions.Picky):
        seen += sf.source(lambda: map(functions.fail_at_three, range(9))) | sf.map(abs)
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("executor", ["thread", "inline"])
def test_stop_iteration_in_a_function_does_not_end_the_epoch_silently(executor):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(sf.source(range(3)) | sf.map(lambda _: next(iter(())), executor=executor))


def test_a_password_in_an_item_stays_out_of_the_error():
    with pytest.raises(TypeError) as caught:
        list(sf.source(["rtsp://ann:hunter2@127.0.0.1/a"]) | sf.map(abs))
    assert "://***@" in caught.value.__notes__[0]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_breaking_out_of_the_loop_stops_every_worker(executor):
    before = held_resources()
    pipeline = sf.source(itertools.count) | sf.map(functions.double_unevenly, 2, executor)
    for _ in pipeline:
        break
    assert held_resources() <= before
    assert next(iter(pipeline)) == 0


def test_breaking_closes_the_sources_generator():
    closed = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    next(iter(sf.source(numbers)))
    assert closed


def test_a_dropped_iterator_stops_its_workers():
    before = held_resources()
    cycle = [iter(sf.source(itertools.count) | sf.map(functions.double, 2, "process"))]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert held_resources() <= before


@pytest.mark.anyio
async def test_cancelling_the_reader_stops_every_worker():
    before, reading = held_resources(), asyncio.Event()

    async def read():
        async with (sf.source(itertools.count) | sf.map(functions.double_unevenly, 2, "process")).open() as items:
            async for _ in items:
                reading.set()

    task = asyncio.create_task(read())
    await reading.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert held_resources() <= before


def test_an_older_iteration_is_told_that_a_newer_one_took_over():
    pipeline = sf.source(range(1000))
    older = iter(pipeline)
    next(older)
    assert len(list(pipeline)) == 1000
    with pytest.raises(sf.StreamflowError, match="newer iteration"):
        next(older)


def test_a_killed_worker_ends_the_run_with_the_cause():
    with pytest.raises(sf.WorkerError, match="SIGKILL"):
        list(sf.source(range(9)) | sf.map(functions.die_at_three, 2, "process"))


def test_a_stuck_function_is_named_in_a_warning():
    stuck, release = threading.Event(), threading.Event()

    def hang(number):
        return number and (stuck.set(), release.wait(30))

    with pytest.warns(RuntimeWarning, match="hang, in stage 'map', has not returned"):
        for _ in sf.source(range(3)) | sf.map(hang):
            stuck.wait(20)
            break
    release.set()


@pytest.mark.slow
def test_a_stuck_function_does_not_block_exit(tmp_path):
    script = """
        import threading
        stuck = threading.Event()
        items = iter(sf.source(range(3)) | sf.map(lambda n: n and (stuck.set(), threading.Event().wait())))
        next(items), stuck.wait()
    """
    process = start_script(tmp_path, script)
    assert "has not returned" in process.communicate(timeout=30)[1]
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["items.close()", ""])
def test_exit_waits_for_a_model_in_mid_forward(tmp_path, ending):
    script = f"""
        import threading, time
        running = threading.Event()
        items = iter(sf.source(range(2)) | sf.model(lambda n: n and (running.set(), time.sleep(2), print("done"))))
        next(items), running.wait()
        {ending}
    """
    assert start_script(tmp_path, script).communicate(timeout=60) == ("done\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "kill", "exit"])
def test_workers_end_with_their_parent(tmp_path, ending):
    script = """
        import itertools, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
        items = iter(sf.source(itertools.count) | sf.map(functions.own_pid, 2, "process"))
        print(next(items), flush=True)
        for _ in items:
            pass
    """
    process = start_script(tmp_path, script)
    process.stdout.readline()
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, {"ctrl-c": signal.SIGINT, "kill": signal.SIGKILL, "exit": signal.SIGUSR1}[ending])
    errors = process.communicate(timeout=30)[1]
    assert workers
    assert errors.count("Traceback") == (ending == "ctrl-c")
    wait_until(lambda: all_gone(workers))


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = """
        def own(number):
            return number
        list(sf.source(range(3)) | sf.map(own, executor="process"))
    """
    assert 'if __name__ == "__main__"' in start_script(tmp_path, script).communicate(timeout=60)[1]


@pytest.mark.slow
def test_a_guarded_scripts_own_function_runs_in_processes(tmp_path):
    script = """
        def own(number):
            return -number
        if __name__ == "__main__":
            print(list(sf.source(range(3)) | sf.map(own, executor="process")))
    """
    assert start_script(tmp_path, script).communicate(timeout=60) == ("[0, -1, -2]\n", "")
