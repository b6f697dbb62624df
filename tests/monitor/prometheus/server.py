"""A real Prometheus with the shipped configuration and rules, whose durations alone are shortened."""

import json
import math
import re
import shutil
import time
from urllib.parse import urlencode

from tests.monitor.test_grafana import GRAFANA
from tests.monitor.watching import get, wait_until

_UNITS = {"s": 1, "m": 60, "h": 3600}


def shortened(seconds):
    """Keeps the order of durations. A constant factor would leave the short ones at the mercy of a busy machine."""
    return 2 + math.sqrt(seconds) / 2.5


def hurried(rules):
    rules = re.sub(
        r"(\[|for: )(\d+)([smh])\b", lambda m: f"{m[1]}{shortened(int(m[2]) * _UNITS[m[3]]) * 1000:.0f}ms", rules
    )
    return re.sub(r"\d+(?= # seconds)", lambda m: f"{shortened(int(m[0])):.3f}", rules)


def configure(folder):
    """Write the configuration, and return the flags that use it."""
    shutil.copytree(GRAFANA / "prometheus", folder, dirs_exist_ok=True)
    rules, settings = folder / "alerts.yml", folder / "prometheus.yml"
    rules.write_text(hurried(rules.read_text()))
    # Not the scrapes' own interval, or every evaluation might fall in mid-scrape, where so short a rate() is too low.
    settings.write_text(re.sub(r"evaluation_interval: \w+", "evaluation_interval: 1050ms", settings.read_text()))
    set_targets(folder, [])
    return [f"--config.file={settings}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:0"]


def set_targets(folder, instances):
    (folder / "targets.new").write_text(json.dumps([{"targets": list(instances)}]))
    (folder / "targets.new").replace(folder / "targets.yml")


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

    def fired(self):
        """Return the labels of every alert that has fired so far."""
        return [labels for labels, _ in self.query('last_over_time(ALERTS{alertstate="firing"}[1h])')]
