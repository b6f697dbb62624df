"""A real Prometheus, with our configuration, scrapes a pipeline, cameras and a benchmark. Then every panel is asked."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest

import streamflow as sf
from streamflow.bench.results import load_results
from tests.bench.racing import SHORT, SMALL, make_videos, write_loader
from tests.conftest import need_program
from tests.monitor.test_grafana import GRAFANA, ROOT
from tests.monitor.watching import get, wait_until

NAME = 'train"} or up{a=~".*|\'$x'
DELAY_S = 0.11
WINDOW_S = 4


class Prometheus:
    def __init__(self, log):
        listening = r'Listening on" .*address=(127\.0\.0\.1:[1-9]\d*)'
        self.url = f"http://{wait_until(lambda: re.search(listening, log.read_text()))[1]}"
        wait_until(lambda: get(f"{self.url}/-/ready")[0] == 200)

    def ask(self, path, **parameters):
        status, text = get(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression, at=None):
        found = self.ask("query", query=expression, time=at or time.time())["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]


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
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.terminate()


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


@pytest.fixture(scope="module")
def scene(video, tmp_path_factory):
    program, folder = need_program("prometheus"), tmp_path_factory.mktemp("prometheus")
    slowed = sf.map(lambda clip: time.sleep(DELAY_S) or clip, workers=4, name="slowed")
    training = (sf.clips([video] * 10, 4) | sf.decode() | sf.resize(32, 32) | slowed | sf.batch(2)).named(NAME)
    cameras = (sf.live({"door": video, "yard": video}, loop=True) | sf.decode()).named("cameras")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(sf.serve_metrics(training, cameras, port=0))
        bench, bench_url = start_benchmark(folder, stack)
        ours, benchmark = urlsplit(server.url).netloc, urlsplit(bench_url).netloc
        shutil.copytree(GRAFANA / "prometheus", folder, dirs_exist_ok=True)
        (folder / "targets.yml").write_text(json.dumps([{"targets": [ours, benchmark]}]))
        flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        stack.enter_context(running([program, *flags, "--web.listen-address=127.0.0.1:0"], folder / "log"))
        prometheus = Prometheus(folder / "log")
        consumer = stack.enter_context(contextlib.closing(Consumer(training)))
        with contextlib.closing(Consumer(cameras, step_s=0.05)):
            wait_until(lambda: len(prometheus.query("up == 1")) == 2)
            (folder / "go").touch()
            pages = {
                get(server.url)[1],
                wait_until(lambda: re.fullmatch("(?s).*_bench_.*_stage_.*", get(bench_url)[1]))[0],
            }
            bench.wait(90)
            ended = time.time()  # only its last scrape shows the result of the frame check
            enough = f'count_over_time(streamflow_running{{pipeline="cameras"}}[1m]) > {WINDOW_S + 1}'
            wait_until(lambda: time.time() > ended + 1 and prometheus.query(enough))
            at = time.time() - 1
        consumer.close()
        variables = {
            "pipeline": {"instance": ours, "pipeline": NAME},
            "live": {"instance": ours, "pipeline": "cameras"},
            "benchmark": {"instance": benchmark, "workload": "sequences (height 48, width 64)"},
        }
        yield SimpleNamespace(
            prometheus=prometheus,
            variables=variables,
            at=at,
            deliveries=consumer.deliveries,
            pages=pages,
            folder=folder,
        )


def dashboard(name):
    return json.loads((GRAFANA / "dashboards" / f"{name}.json").read_text())


def filled_in(expression, variables):
    """Do as Grafana does with the formats that the dashboards use. Any other is left, and fails as a query."""
    expression = expression.replace("$__rate_interval", f"{WINDOW_S}s").replace("$__range", "5m")
    return re.sub(
        r"\$\{(\w+):doublequote}", lambda name: '"' + variables[name[1]].replace('"', '\\"') + '"', expression
    )


def shown(scene, name, title):
    """Return what a panel's first query gives, by legend."""
    ((target, *_),) = (panel["targets"] for panel in dashboard(name)["panels"] if panel["title"] == title)
    at = scene.at + 120 * (name == "benchmark")  # its figures stay after it has ended
    found = scene.prometheus.query(filled_in(target["expr"], scene.variables[name]), at)
    return {
        re.sub(r"{{(\w+)}}", lambda m, tags=tags: tags[m[1]], target["legendFormat"]): value for tags, value in found
    }


@pytest.mark.parametrize("name", ["pipeline", "live", "benchmark"])
def test_every_query_of_every_panel_returns_data(scene, name):
    targets = [(panel["title"], target) for panel in dashboard(name)["panels"] for target in panel.get("targets", ())]
    assert len(targets) >= 6
    for title, target in targets:
        query = filled_in(target["expr"], scene.variables[name])
        found = scene.prometheus.ask("query_range", query=query, start=scene.at - 3, end=scene.at, step=1)["result"]
        assert any(math.isfinite(float(value)) for series in found for _, value in series["values"]), title
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert all(label in series["metric"] for series in found), title


@pytest.mark.parametrize("name", ["pipeline", "live", "benchmark"])
def test_every_variable_offers_what_is_running(scene, name):
    variables = scene.variables[name]
    for variable in dashboard(name)["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert variables[label] in scene.prometheus.ask(
            f"label/{label}/values", **{"match[]": filled_in(series, variables)}
        )


def test_the_rate_is_that_of_the_frames_really_delivered(scene):
    frames = sum(count for at, count in scene.deliveries if scene.at - WINDOW_S < at <= scene.at)
    assert shown(scene, "pipeline", "Frames a second") == {"": pytest.approx(frames / WINDOW_S, rel=0.2)}


def test_the_slowed_stage_shows_its_delay_and_is_named_the_bottleneck(scene):
    latency = shown(scene, "pipeline", "Latency p50")
    assert 0.1 < latency.pop("slowed") <= 0.15  # the bucket of the delay
    assert set(latency) == {"clips", "decode", "resize", "batch"}
    assert max(latency.values()) < 0.05
    assert list(shown(scene, "pipeline", "Bottleneck")) == ["slowed"]
    assert list(shown(scene, "pipeline", "Next step")) == ["Give it more workers."]
    assert shown(scene, "pipeline", "Utilisation")["slowed"] > 0.6
    assert shown(scene, "pipeline", "Consumer waits")[""] > 0.6


def test_each_cameras_frames_are_either_delivered_or_dropped(scene):
    decoded, delivered, dropped = (
        shown(scene, "live", f"{what} a second") for what in ("Decoded", "Delivered", "Dropped")
    )
    assert decoded == {"door": pytest.approx(25, rel=0.3), "yard": pytest.approx(25, rel=0.3)}
    for camera, rate in decoded.items():
        assert 0 < delivered[camera] < dropped[camera]
        assert delivered[camera] + dropped[camera] == pytest.approx(rate, abs=2)
    assert shown(scene, "live", "Cameras down") == {"": 0}


def test_the_loaders_stand_side_by_side_as_in_the_report_and_a_wrong_one_has_no_bar(scene):
    rows = load_results(scene.folder / "results.json").rows
    (reported,) = (row.rate for row in rows if row.loader == "my peer")
    bars = shown(scene, "benchmark", "Frames a second")
    assert set(bars) - {"limit"} == {"my peer", "ours"}
    assert bars["my peer"] == pytest.approx(reported, rel=0.1)
    assert shown(scene, "benchmark", "Failed") == {"limit": 0, "my peer": 0, "wrong": 1, "ours": 0}


def test_a_loader_under_test_shows_its_stages_by_name_in_the_metrics_and_the_terminal(scene):
    (page,) = (page for page in scene.pages if "streamflow_bench" in page)
    assert 'streamflow_stage_items_total{pipeline="ours",stage="decode"}' in page
    watched = (scene.folder / "bench.log").read_text()
    assert re.search(r"^my peer +[\d,]+ +\d+% ", watched, re.MULTILINE)
    assert re.search(r"^ours: .*\nstage .*\nclips .*\ndecode (.*\n)+The consumer waits", watched, re.MULTILINE)


def test_promtool_passes_the_metrics_and_prometheus_the_rules(scene):
    for page in scene.pages:
        run = subprocess.run([need_program("promtool"), "check", "metrics"], input=page.encode(), capture_output=True)
        assert (run.returncode, run.stderr.decode()) == (0, "")
    (group,) = scene.prometheus.ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    hurried = {rule["name"]: re.sub(r"\[\dm]", f"[{WINDOW_S}s]", rule["query"]) for rule in group["rules"]}
    firing = [
        (alert, labels["pipeline"])
        for alert, query in hurried.items()
        for labels, _ in scene.prometheus.query(query, scene.at)
        if labels["pipeline"] == NAME
    ]
    assert firing == [("StreamflowConsumerStarved", NAME)]
