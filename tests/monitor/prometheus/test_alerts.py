"""Each real fault raises its alert in a real Prometheus, and nothing else raises any."""

import re

import pytest

from tests.monitor.prometheus.expected import ALERTS, LIVING, POSSIBLE
from tests.monitor.prometheus.programs import PASSWORD
from tests.monitor.prometheus.server import hurried
from tests.monitor.test_grafana import GRAFANA

pytestmark = [pytest.mark.xdist_group("prometheus"), pytest.mark.timeout(300)]


def test_each_fault_raises_its_alert(scene):
    assert ALERTS - scene.fired == set()


def test_every_rule_has_a_real_fault_and_says_what_to_do(scene):
    assert {rule["name"] for rule in scene.rules} == {f"Streamflow{alert}" for _, _, alert in ALERTS}
    for rule in scene.rules:
        assert (rule["health"], rule["name"]) == ("ok", rule["name"])
        assert rule["annotations"]["action"].endswith(".")
        for alert in rule["alerts"]:
            assert not re.search(r"error expanding|no value|  ", alert["annotations"]["summary"])


def test_the_healthy_stay_quiet_and_no_fault_raises_anothers_alert(scene):
    # On a busy machine, a process that lives on may truly fail to answer for some seconds.
    lapses = scene.prometheus.query("min_over_time(max_over_time(up[4s])[10m:1s]) == 0", scene.at)
    silent = {labels["instance"] for labels, _ in lapses}
    excused = {(name, None, "ProcessDied") for name in LIVING if scene.instances[name] in silent}
    assert scene.fired - ALERTS - POSSIBLE - excused == set()
    watched = {labels["pipeline"] for labels, _ in scene.prometheus.query("last_over_time(streamflow_info[1h])")}
    assert {"thinned", "nothing moves", "uncalled", "converting", "between epochs", "validation"} <= watched
    assert "Exception in thread" not in (scene.folder / "lasting.log").read_text()


def test_a_job_that_finished_was_running_until_its_last_scrape_and_is_gone(scene):
    assert scene.exits == {"finished": 0, "loop raised": 1, "stage raised": 1}
    job = f'{{instance="{scene.instances["finished"]}"}}'
    for query, value in {f"max_over_time(streamflow_running{job}[1h])": 1, f"up{job}": 0}.items():
        assert [found for _, found in scene.prometheus.query(query, scene.at)] == [value]


def test_a_server_that_was_closed_and_opened_again_is_no_restart(scene):
    starts = f'changes(streamflow_process_start_time_seconds{{instance="{scene.instances["twice"]}"}}[1h])'
    assert [value for _, value in scene.prometheus.query(starts)] == [1]
    assert ("twice", None, "ProcessRestarted") not in scene.fired


def test_a_crash_alerts_at_once_and_names_the_error(scene):
    assert [rule["duration"] for rule in scene.rules if rule["name"] == "StreamflowPipelineCrashed"] == [0]
    errors = [labels["error"] for labels in scene.labels if labels["alertname"] == "StreamflowPipelineCrashed"]
    assert errors == ["ZeroDivisionError"] * 2


def test_a_dead_camera_with_three_branches_alerts_once_and_shows_no_password(scene):
    assert [labels["source"] for labels in scene.labels if labels["alertname"] == "StreamflowCameraDown"] == ["gate"]
    assert PASSWORD not in str([scene.pages, scene.rules])


def test_only_durations_differ_from_the_shipped_rules():
    shipped = (GRAFANA / "prometheus/alerts.yml").read_text()
    duration = r"(?<=\[)\w+(?=])|(?<=for: )\w+|[\d.]+(?= # seconds)"
    assert re.sub(duration, "", hurried(shipped)) == re.sub(duration, "", shipped)
    assert not set(re.findall(duration, hurried(shipped))) & set(re.findall(duration, shipped))
