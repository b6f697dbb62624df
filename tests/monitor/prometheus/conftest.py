"""One Prometheus scrapes a training loop, cameras, a benchmark and every fault, side by side. Tests ask its history."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import streamflow as sf
from tests.bench.racing import SHORT, SMALL, make_videos, write_loader
from tests.conftest import need_program
from tests.footage import make_video
from tests.monitor.prometheus import programs
from tests.monitor.prometheus.expected import ALERTS, DELAY_S, NAME, WINDOW_S
from tests.monitor.prometheus.server import Prometheus, configure, set_targets, shortened
from tests.monitor.test_grafana import ROOT
from tests.monitor.watching import get, wait_until


class Consumer:
    """Reads a pipeline on a thread, and notes when it got how many frames."""

    def __init__(self, pipeline, step_s=0.0):
        self.deliveries, self._stop = [], threading.Event()
        self._thread = threading.Thread(target=self._read, args=(pipeline, step_s))
        self._thread.start()

    def _read(self, pipeline, step_s):
        while True:
            for item in pipeline:
                self.deliveries.append((time.time(), int(item.valid.sum())))
                if self._stop.wait(step_s):
                    return

    def close(self):
        self._stop.set()
        self._thread.join()


@contextlib.contextmanager
def running(command, log):
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=ROOT, bufsize=0) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def ahead_of_other_tests():
    """A scrape that takes over a second fails, and its alerts start anew. Threads and processes inherit this."""
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, usual - 10)
    try:
        yield
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, usual)


def start_benchmark(folder, stack):
    """Its first loader waits for the file `go`, so that no run ends before Prometheus is scraping."""
    gate = f"while not os.path.exists({str(folder / 'go')!r}):\n    time.sleep(0.05)\n"
    peer = write_loader(folder, "my peer", f"{gate}yield from right(workload, pause=0.05)")
    wrong = write_loader(folder, "wrong", "return right(workload, pause=0.05, move=lambda _, indices: indices + 5)")
    ours = write_loader(folder, "ours", "from pipelines.threads import build\nreturn build(workload)")
    options = ["--workload", "sequences", "--videos", make_videos(folder / "videos"), "--no-baselines", "--watch"]
    options += [*SHORT, *SMALL, "--seconds", "2.5", "--metrics-port", "0", "--json", folder / "results.json"]
    log = folder / "bench.log"
    process = stack.enter_context(running([sys.executable, "bench.py", peer, ours, wrong, *options], log))
    return process, wait_until(lambda: re.search(r"served at (\S+)", log.read_text()))[1]


def announced(name, process, log):
    def line():
        assert process.poll() is None, log.read_text()
        return re.search(r"^\{.*\}$", log.read_text(), re.MULTILINE)

    ports = json.loads(wait_until(line)[0])
    return {name if server == "main" else server: f"127.0.0.1:{port}" for server, port in ports.items()}


def bring_about_endings(processes, instances):
    for name in ("killed", "killed app", "restarted"):
        processes[name].kill()
    for name in ("lasting", "finished", "loop raised", "stage raised"):
        processes[name].stdin.write(b"\n")
    processes["restarted"].wait(60)
    processes["successor"].stdin.write(f"{instances['restarted'].partition(':')[2]}\n".encode())


def fired(prometheus, instances):
    """Return `(instance, pipeline or None, alert)` for all that have fired, with instances by their names here."""
    names = {address: name for name, address in instances.items()}
    return {
        (names[labels["instance"]], labels.get("pipeline"), labels["alertname"].removeprefix("Streamflow"))
        for labels in prometheus.fired()
    }


def well_scraped_moment(prometheus, instances):
    """Return a second ago, if no scrape has lately timed out of those instances whose panels are read."""
    at, chosen = time.time() - 1, "|".join(instances[name] for name in ("ours", "site", "faults"))
    return (
        len(prometheus.query(f'sum_over_time(up{{instance=~"{chosen}"}}[{WINDOW_S}s]) >= {WINDOW_S}', at)) == 3 and at
    )


@pytest.fixture(scope="package")
def scene(video, tmp_path_factory):
    program, folder = need_program("prometheus"), tmp_path_factory.mktemp("prometheus")
    # So few frames a second that a busy machine keeps up with a dozen cameras.
    make_video(folder / "camera.mp4", 300, rate=5)
    make_video(folder / "short.mp4", 3, rate=5)
    slowed = sf.map(lambda clip: time.sleep(DELAY_S) or clip, workers=4, name="slowed")
    training = (sf.clips([video] * 10, 4) | sf.decode() | sf.resize(32, 32) | slowed | sf.batch(2)).named(NAME)
    cameras = (sf.live({"door": video, "yard": video}, loop=True) | sf.decode()).named("cameras")
    with contextlib.ExitStack() as lasting:
        # It takes five seconds to find its targets, in which they can start.
        with ahead_of_other_tests():
            lasting.enter_context(running([program, *configure(folder)], folder / "log"))
        with ahead_of_other_tests(), contextlib.ExitStack() as stack:
            logs = {name: folder / f"{name}.log" for name in programs.PROGRAMS}
            command = [sys.executable, "-m", programs.__name__]
            processes = {name: stack.enter_context(running([*command, name, folder], logs[name])) for name in logs}
            server = stack.enter_context(sf.serve_metrics(training, cameras, port=0, linger_s=0))
            bench, bench_url = start_benchmark(folder, stack)
            instances = {"ours": urlsplit(server.url).netloc, "benchmark": urlsplit(bench_url).netloc}
            for name, process in processes.items():
                instances |= announced(name, process, logs[name])
            set_targets(folder, instances.values())
            began = time.time()
            prometheus = Prometheus(folder / "log")
            consumer = stack.enter_context(contextlib.closing(Consumer(training)))
            stack.enter_context(contextlib.closing(Consumer(cameras, step_s=0.05)))
            wait_until(lambda: prometheus.query(f'up{{instance="{instances["benchmark"]}"}} == 1'))
            (folder / "go").touch()
            wait_until(lambda: len(prometheus.query("sum_over_time(up[1h]) >= 2")) == len(instances))
            bring_about_endings(processes, instances)
            pages = {name: get(f"http://{instances[name]}/metrics")[1] for name in ("ours", "site", "faults")}
            pages["benchmark"] = wait_until(lambda: re.fullmatch("(?s).*_bench_.*_stage_.*", get(bench_url)[1]))[0]
            exits = {name: processes[name].wait(60) for name in ("finished", "loop raised", "stage raised")}
            # Time for a false alarm too: the healthy have been idle, or gone, for as long as a fault would need.
            quiet_until = max(began + shortened(600), time.time()) + shortened(30) + 2
            bench.wait(90)
            quiet_until = max(quiet_until, time.time() + 2)  # only its last scrape has the frame check's result
            with contextlib.suppress(AssertionError):  # the tests say which is missing
                wait_until(lambda: time.time() > quiet_until and fired(prometheus, instances) >= ALERTS, 90)
            at = wait_until(lambda: well_scraped_moment(prometheus, instances))
            seen = SimpleNamespace(
                fired=fired(prometheus, instances),
                labels=prometheus.fired(),
                rules=prometheus.ask("rules")["groups"][0]["rules"],
            )
        yield SimpleNamespace(
            prometheus=prometheus,
            instances=instances,
            began=began,
            at=at,
            deliveries=consumer.deliveries,
            pages=pages,
            folder=folder,
            exits=exits,
            **vars(seen),
        )
