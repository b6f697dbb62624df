"""Every panel's query, asked of a real Prometheus as Grafana would ask it."""

import json
import math
import re
import subprocess

import pytest

from streamflow.bench.results import load_results
from streamflow.engine.stats.advice import Cause
from streamflow.engine.stats.wording import NEXT_STEPS
from tests.conftest import need_program
from tests.monitor.prometheus.expected import NAME, ODD_LABEL, WINDOW_S
from tests.monitor.test_grafana import GRAFANA

pytestmark = [pytest.mark.xdist_group("prometheus"), pytest.mark.timeout(300)]

# The instances and the pipelines or workloads that a viewer has chosen.
CHOICES = {
    "pipeline": (["ours"], [NAME]),
    "live": (["ours", "site", "faults"], ["cameras", "detector", ODD_LABEL, "behind", "unwritten", "skipping"]),
    "benchmark": (["benchmark"], ["sequences (height 48, width 64)"]),
}


def dashboard(name):
    return json.loads((GRAFANA / "dashboards" / f"{name}.json").read_text())


def variables_of(scene, instances, chosen):
    return {"instance": [scene.instances[name] for name in instances], "pipeline": chosen, "workload": chosen}


def filled_in(expression, variables):
    """Do as Grafana does with the formats that the dashboards use. Any other is left, and fails as a query."""
    formats = {
        "doublequote": lambda values: ",".join('"' + value.replace('"', '\\"') + '"' for value in values),
        "regex": lambda values: "(" + "|".join(re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", v) for v in values) + ")",
    }
    expression = expression.replace("$__rate_interval", f"{WINDOW_S}s").replace("$__range", "5m")
    return re.sub(r"\$\{(\w+):(doublequote|regex)}", lambda m: formats[m[2]](variables[m[1]]), expression)


def shown(scene, name, title, *choice):
    """Return what a panel shows, by legend, with instances by their names in the scene."""
    (targets,) = (panel["targets"] for panel in dashboard(name)["panels"] if panel["title"] == title)
    at = scene.at + 120 * (name == "benchmark")  # its figures stay after it has ended
    variables = variables_of(scene, *(choice or CHOICES[name]))
    names = {address: instance for instance, address in scene.instances.items()}
    found = []
    for target in targets:
        for labels, value in scene.prometheus.query(filled_in(target["expr"], variables), at):
            labels["instance"] = names.get(labels.get("instance"))
            legend = re.sub(r"{{(\w+)}}", lambda m, labels=labels: labels.get(m[1], ""), target["legendFormat"])
            found.append((" ".join(legend.split()), value))
    assert len(dict(found)) == len(found), "two series have one legend"
    return dict(found)


def history(scene, target, variables):
    query = filled_in(target["expr"], variables)
    found = scene.prometheus.ask("query_range", query=query, start=scene.began, end=scene.at, step=1)["result"]
    return [series["metric"] for series in found if any(math.isfinite(float(value)) for _, value in series["values"])]


def targets_of(name):
    return [(panel["title"], target) for panel in dashboard(name)["panels"] for target in panel.get("targets", ())]


@pytest.mark.parametrize("name", CHOICES)
def test_every_query_of_every_panel_returns_data_of_the_chosen_instances_alone(scene, name):
    variables = variables_of(scene, *CHOICES[name])
    assert len(targets_of(name)) >= 6
    for title, target in targets_of(name):
        assert (found := history(scene, target, variables)), title
        assert {labels.get("instance") for labels in found} <= {None, *variables["instance"]}, title
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert (any if title == "Alerts" else all)(label in labels for labels in found), title


def test_the_live_dashboard_shows_several_instances_at_once(scene):
    variables = variables_of(scene, *CHOICES["live"])
    for title, target in targets_of("live"):
        # Only one instance has a dead camera, and only one loses items in stages.
        if "{{instance}}" in target["legendFormat"] and not re.search(
            "is down|skipped|unwritten", target["legendFormat"]
        ):
            assert {labels["instance"] for labels in history(scene, target, variables)} == {*variables["instance"]}, (
                title
            )
    assert all(each["multi"] and each["includeAll"] for each in dashboard("live")["templating"]["list"][1:])


@pytest.mark.parametrize("name", CHOICES)
def test_every_variable_offers_what_is_running(scene, name):
    variables = variables_of(scene, *CHOICES[name])
    for variable in dashboard(name)["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered = scene.prometheus.ask(f"label/{label}/values", **{"match[]": filled_in(series, variables)})
        assert set(variables[label]) <= set(offered)
        assert name != "live" or not {NAME, scene.instances["resting"]} & set(offered)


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
    decoded, delivered, dropped, share = (
        {legend.split()[-1]: value for legend, value in shown(scene, "live", title, ["ours"], ["cameras"]).items()}
        for title in ("Decoded a second", "Delivered a second", "Dropped a second", "Share dropped by camera")
    )
    assert decoded == {"door": pytest.approx(25, rel=0.3), "yard": pytest.approx(25, rel=0.3)}
    for camera, rate in decoded.items():
        assert 0 < delivered[camera] < dropped[camera]
        assert delivered[camera] + dropped[camera] == pytest.approx(rate, abs=2)
        assert share[camera] == pytest.approx(dropped[camera] / rate, abs=0.05)
    assert shown(scene, "live", "Cameras down", ["ours"], ["cameras"]) == {"": 0}


def test_frames_that_fps_leaves_out_are_not_shown_as_dropped(scene):
    assert shown(scene, "live", "Share dropped", ["site"], ["recorder"]) == {"": 0}
    assert shown(scene, "live", "Share dropped", ["site"], ["recorder", ODD_LABEL])[""] > 0.5


def test_the_lag_is_more_than_the_buffer_holds(scene):
    """A frame waits 2 s in it, and the consumer has been falling behind for over 15 s."""
    assert shown(scene, "live", "Lag")[""] == shown(scene, "live", "Lag by camera")["faults behind door"] > 8


@pytest.mark.parametrize("branches", [["detector", "recorder", ODD_LABEL], ["recorder"]])
def test_a_camera_counts_once_whichever_of_its_branches_are_chosen(scene, branches):
    def panel(title):
        return shown(scene, "live", title, ["site"], branches)

    assert panel("Cameras down") == {"": 1}
    assert panel("Connected") == {"site door": 1, "site gate": 0}
    assert panel("Frames a second") == {"": max(panel("Delivered a second").values())}
    assert [step for step in panel("Next step") if "is down" in step] == [
        "site: camera gate is down. The log and status() say why."
    ]


def test_the_next_step_holds_for_a_live_consumer_that_is_too_slow(scene):
    steps = shown(scene, "live", "Next step")
    assert f"ours cameras, at consumer: {NEXT_STEPS[Cause.CONSUMER_BEHIND]}" in steps
    assert not [step for step in steps if "loader" in step or "fast enough" in step]


def test_a_process_that_died_stays_on_the_live_dashboard(scene):
    (target,) = (target for title, target in targets_of("live") if title == "Alerts")
    found = history(scene, target, variables_of(scene, ["killed app"], []))
    assert [labels["alertname"] for labels in found] == ["StreamflowProcessDied"]


def test_the_loaders_stand_side_by_side_as_in_the_report_and_a_wrong_one_has_no_bar(scene):
    rows = load_results(scene.folder / "results.json").rows
    (reported,) = (row.rate for row in rows if row.loader == "my peer")
    bars = shown(scene, "benchmark", "Frames a second")
    assert set(bars) - {"limit"} == {"my peer", "ours"}
    assert bars["my peer"] == pytest.approx(reported, rel=0.1)
    assert shown(scene, "benchmark", "Failed") == {"limit": 0, "my peer": 0, "wrong": 1, "ours": 0}


def test_a_loader_under_test_shows_its_stages_by_name_in_the_metrics_and_the_terminal(scene):
    page = scene.pages["benchmark"]
    assert "streamflow_process_" not in page  # a run's process ends by design
    assert 'streamflow_stage_items_total{pipeline="ours",stage="decode"}' in page
    watched = (scene.folder / "bench.log").read_text()
    assert re.search(r"^my peer +[\d,]+ +\d+% ", watched, re.MULTILINE)
    assert re.search(r"^ours: .*\nstage .*\nclips .*\ndecode (.*\n)+The consumer waits", watched, re.MULTILINE)


def test_promtool_passes_the_metrics(scene):
    for page in scene.pages.values():
        run = subprocess.run([need_program("promtool"), "check", "metrics"], input=page.encode(), capture_output=True)
        assert (run.returncode, run.stderr.decode()) == (0, "")
