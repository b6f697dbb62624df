"""What can be checked of grafana/ with no server. The rules meet real faults in test_faults.py."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest

import streamflow as sf
from streamflow.bench.run.metrics import LiveView
from streamflow.monitor.exporter import DEFAULT_PORT
from tests.conftest import need_module, need_program

ROOT = Path(__file__).resolve().parents[2]
GRAFANA = ROOT / "grafana"


def load(name):
    return need_module("yaml").safe_load((GRAFANA / name).read_text())


def exported_names():
    families = [*sf.metrics_collector().describe(), *LiveView(None, "", watch=False).collect()]
    return {family.name + "_total" * (family.type == "counter") for family in families}


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # the classic format is the one every Grafana reads
def test_the_dashboards_are_what_the_generator_writes():
    need_module("grafana_foundation_sdk")
    committed = {path.name: path.read_text() for path in (GRAFANA / "dashboards").iterdir()}
    assert runpy.run_path(str(GRAFANA / "generate.py"))["render"]() == committed, "run python grafana/generate.py"


def test_the_first_row_has_the_rate_the_wait_and_the_bottleneck():
    panels = json.loads((GRAFANA / "dashboards/pipeline.json").read_text())["panels"]
    first = [panel["title"] for panel in panels if panel["gridPos"]["y"] == 1]
    assert first == ["Frames a second", "Consumer waits", "Bottleneck", "Next step"]


@pytest.mark.slow
def test_promtool_passes_the_configuration_and_the_rules_own_tests():
    for *command, name in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")):
        run = subprocess.run([need_program("promtool"), *command, GRAFANA / "prometheus" / name], capture_output=True)
        assert run.returncode == 0, (run.stdout + run.stderr).decode()


def test_every_alert_is_tested_and_uses_only_metrics_that_exist():
    (group,) = load("prometheus/alerts.yml")["groups"]
    tests = load("prometheus/alerts.test.yml")["tests"]
    tested = {check["alertname"] for test in tests for check in test.get("alert_rule_test", ()) if check["exp_alerts"]}
    tested |= set(re.findall(r'alertname="(\w+)"', str([test.get("promql_expr_test") for test in tests])))
    assert {rule["alert"] for rule in group["rules"]} == tested
    assert set(re.findall(r"streamflow_\w+", str(group))) <= exported_names()


def test_the_containers_are_pinned_stay_on_loopback_and_find_each_others_files():
    services = load("compose.yaml")["services"]
    mounts = {}
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert service["network_mode"] == "host"
        mounts |= {
            volume.split(":")[1]: GRAFANA / volume.split(":")[0] for volume in service["volumes"] if volume[0] == "."
        }
    assert all(folder.is_dir() for folder in mounts.values())
    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    settings = services["grafana"]["environment"]
    for file in map(Path, (flags["--config.file"], settings["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])):
        assert (mounts[str(file.parent)] / file.name).is_file()
    (provider,) = load("provisioning/dashboards/streamflow.yml")["providers"]
    assert mounts[settings[provider["options"]["path"].removeprefix("$")]] == GRAFANA / "dashboards"
    (source,) = load("provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert settings["GF_SERVER_HTTP_ADDR"] == flags["--web.listen-address"].partition(":")[0] == "127.0.0.1"
    assert load("prometheus/targets.yml")[0]["targets"] == [f"127.0.0.1:{DEFAULT_PORT + rank}" for rank in range(8)]


def test_every_alert_says_what_to_do_and_the_guide_names_no_other():
    (group,) = load("prometheus/alerts.yml")["groups"]
    assert all(rule["annotations"]["action"].endswith(".") and rule["labels"]["severity"] for rule in group["rules"])
    named = set(re.findall(r"`(Streamflow\w+)`", (ROOT / "docs/guides/monitoring.md").read_text()))
    assert named and named <= {rule["alert"] for rule in group["rules"]}
