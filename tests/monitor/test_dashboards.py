"""Every panel's query, filled in as Grafana would, on the metrics of real pipelines. And a real Prometheus."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from prometheus_client import generate_latest

import streamflow as sf
from streamflow.bench.results import Reading
from streamflow.bench.run.metrics import LiveView
from tests.conftest import need_program
from tests.monitor.promtool import carried_on, expect
from tests.monitor.test_grafana import GRAFANA, exported_names
from tests.monitor.watching import Scrape, get, reading, same, scrape, sleep, wait_until

NAME = 'train"} or up{a=~".*|\'$x'
ONLY_IN_TROUBLE = re.compile("is down|skipped|timed out|unwritten|alertname|event clips|recordings")


def queries(name):
    """Return each query of a dashboard by its panel's title and its legend, with the instance "here" chosen."""
    formats = {
        "doublequote": lambda value: '"' + value.replace('"', '\\"') + '"',
        "regex": lambda value: re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value),
    }

    def filled_in(query):
        query = query.replace("$__rate_interval", "1m").replace("$__range", "5m")
        return re.sub(r"\$\{(\w+):(\w+)}", lambda m: formats[m[2]]("here" if m[1] == "instance" else NAME), query)

    panels = json.loads((GRAFANA / f"dashboards/{name}.json").read_text())["panels"]
    return {
        (panel["title"], target["legendFormat"]): filled_in(target["expr"])
        for panel in panels
        for target in panel.get("targets", ())
    }


def expect_data(name, first, second, folder, more=None):
    """Each query must give series with the labels of its legend, and of the chosen instance alone."""
    results = dict(more or {})
    for (_, legend), query in queries(name).items():
        labels = set(re.findall(r"{{(\w+)}}", legend))
        unlabelled = "".join(
            f' unless on ({label}) label_replace(vector(1), "{label}", "", "", "")' for label in labels
        )
        results[f"group(({query}){unlabelled})"] = {} if ONLY_IN_TROUBLE.search(legend) else {"{}": 1}
        results[f'({query}) and on (instance) up{{instance="elsewhere"}}'] = {}
    expect(carried_on(first, second) + carried_on(first, second, "elsewhere"), results, folder)


@pytest.mark.parametrize("name", ["pipeline", "live", "benchmark"])
def test_the_panels_use_only_metrics_that_exist(name):
    used = set(re.findall(r"streamflow_\w+", str(queries(name))))
    assert used and {metric.removesuffix("_bucket") for metric in used} <= exported_names()


@pytest.mark.slow
def test_the_pipeline_dashboard(video, tmp_path):
    pipeline = (sf.clips(video, 4) | sf.decode() | sf.map(sleep, name="slowed") | sf.batch(2)).named(NAME)
    with sf.serve_metrics(pipeline, port=0) as server:
        first = scrape(server)
        list(pipeline)
        second = scrape(server)
    panels, stats = queries("pipeline"), pipeline.stats()
    median = f"{panels['Latency p50', '{{stage}}']} and on (stage) label_replace(vector(1), 'stage', 'slowed', '', '')"
    as_in_stats = {
        f"group(abs({panels['Frames a second', '']} / {stats.fps} - 1) < 0.01)": {"{}": 1},
        f"group(abs(({median}) / {stats['slowed'].latency.quantile(0.5)} - 1) < 0.01)": {"{}": 1},
    }
    expect_data("pipeline", first, second, tmp_path, as_in_stats)
    checked = subprocess.run(
        [need_program("promtool"), "check", "metrics"], input=second.text.encode(), capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, b"")


@pytest.mark.slow
def test_the_live_dashboard_counts_a_camera_once_whichever_branch_is_chosen(video, tmp_path):
    cameras = sf.live({"door": video}, loop=True, when_full="block").named("first")
    branch = (cameras.branch(when_full="block") | sf.decode() | sf.map(same)).named(NAME)
    with sf.serve_metrics(cameras, branch, port=0) as server, reading(cameras), reading(branch):
        wait_until(lambda: branch.stats().items)
        first, items = scrape(server), branch.stats().items
        wait_until(lambda: branch.stats().items > items + 10)
        second = scrape(server)
    panels = queries("live")
    stages = f"count({panels['Latency p99', '{{instance}} {{pipeline}} {{stage}}']})"
    connected = f"count({panels['Connected', '{{instance}} {{source}}']})"
    expect_data("live", first, second, tmp_path, {stages: {"{}": 3}, connected: {"{}": 1}})


def test_the_benchmark_dashboard_has_no_bar_for_a_wrong_loader(tmp_path):
    view = LiveView(None, "", watch=False)
    for loader, status in {"right": "ok", "wrong": "wrong"}.items():
        row = SimpleNamespace(loader=loader, contest=NAME, setting="", status=status, unit="frames")
        view.update(row, tmp_path, Reading(900, 1.0, 2.0, 3.0, 2**20), running=False)
    bars = f"sum by (loader) ({queries('benchmark')['Frames a second', '{{loader}}']})"
    expect_data(
        "benchmark", Scrape(""), Scrape(generate_latest(view).decode()), tmp_path, {bars: {'{loader="right"}': 300}}
    )


@pytest.mark.slow
def test_prometheus_with_the_shipped_settings_scrapes_a_process_and_sees_it_finish(tmp_path):
    def ask(query):
        status, text = get(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        return status == 200 and [series["value"][1] for series in json.loads(text)["data"]["result"]]

    shutil.copytree(GRAFANA / "prometheus", tmp_path, dirs_exist_ok=True)
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    command = [need_program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    list(pipeline := sf.source(range(7)))
    with sf.serve_metrics(pipeline, port=0) as server, (tmp_path / "log").open("w") as log:
        (tmp_path / "targets.yml").write_text(f"- targets: ['127.0.0.1:{server.port}']")
        with subprocess.Popen(command, stderr=log) as prometheus:
            try:
                listening = r'Listening on" .*address=(127\.0\.0\.1:[1-9]\d*)'
                address = wait_until(lambda: re.search(listening, (tmp_path / "log").read_text()))[1]
                wait_until(lambda: ask("streamflow_delivered_items_total") == ["7"])
                assert get(f"{server.page_url}up") == (200, "")
                server.close()
                wait_until(lambda: ask("last_over_time(streamflow_process_finished[1h])") == ["1"])
            finally:
                prometheus.kill()
