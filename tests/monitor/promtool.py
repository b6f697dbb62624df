"""Real scrapes, carried on for some minutes at the rates that they show, as the input of promtool's tests."""

import json
import subprocess

from tests.conftest import need_program
from tests.monitor.test_grafana import GRAFANA

STEP_S, STEPS = 15, 20
_AGES = ("streamflow_source_still_seconds", "streamflow_crash_age_seconds")


def carried_on(first, second, instance="here"):
    """Return series in which counters go on as they did between two scrapes, and gauges stay as in the second."""

    def by_series(scrape):
        return {(sample.name, *sorted(sample.labels.items())): sample.value for sample in scrape.samples}

    before, after = by_series(first), by_series(second)
    clock = next(key for key in after if key[0].endswith(("running_seconds_total", "measured_seconds_total")))
    seconds = after[clock] - before.get(clock, 0) or 1
    series = [{"series": f'up{{job="streamflow", instance="{instance}"}}', "values": f"1x{STEPS}"}]
    for key, value in after.items():
        name, *labels = key
        rate = (
            (value - before.get(key, 0)) / seconds
            if name.endswith(("_total", "_bucket"))
            else name in _AGES and value > 0
        )
        labels = ", ".join(f"{k}={json.dumps(v)}" for k, v in [("job", "streamflow"), ("instance", instance), *labels])
        series.append({"series": f"{name}{{{labels}}}", "values": f"{value:f}+{rate * STEP_S:f}x{STEPS}"})
    return series


def expect(series, results, folder):
    """Hold each query to its samples, given as {labels: value}, at the end of the series."""
    checks = [
        {
            "expr": query,
            "eval_time": f"{STEP_S * STEPS}s",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
        }
        for query, samples in results.items()
    ]
    test = {"interval": f"{STEP_S}s", "input_series": series, "promql_expr_test": checks}
    rules = [str(GRAFANA / "prometheus/alerts.yml")]
    (file := folder / "test.yml").write_text(
        json.dumps({"rule_files": rules, "evaluation_interval": f"{STEP_S}s", "tests": [test]})
    )
    run = subprocess.run([need_program("promtool"), "test", "rules", file], capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr


def expect_alerts(series, folder, *names):
    firing = 'group by (alertname) (ALERTS{alertstate="firing", severity!="info"})'
    expect(series, {firing: {f'{{alertname="Streamflow{name}"}}': 1 for name in names}}, folder)
