"""Stages with a known cost, and ways to read what the monitor says of them."""

import contextlib
import hashlib
import http.client
import json
import threading
import time
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from streamflow import StreamflowError

DELAY_S = 0.02
ENDLESS = range(10**9)
_BLOCK = bytes(16 * 2**20)


def sleep(item):
    time.sleep(DELAY_S)
    return item


def keep_the_gil(item):
    end = time.thread_time() + DELAY_S
    while time.thread_time() < end:
        sum(range(2000))
    return item


def compute_without_the_gil(item):
    hashlib.sha256(_BLOCK).digest()
    return item


def same(item):
    return item


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def get(url):
    """Return the status and the text. Unlike `urllib`, this never goes through a proxy."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=30)
    try:
        connection.request("GET", f"{parts.path}?{parts.query}")
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def select(self, name, **labels):
        return [s for s in self.samples if s.name == f"streamflow_{name}" and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        (sample,) = self.select(name, **labels)
        return sample.value

    def labels(self, name, label, *, value=None, **labels):
        return [sample.labels[label] for sample in self.select(name, **labels) if value in (None, sample.value)]


def scrape(server):
    status, text = get(server.url)
    assert status == 200
    return Scrape(text)


def on_the_page(server, query=""):
    """Return what the live page is told."""
    status, text = get(f"{server.page_url}live.json?{query}")
    assert status == 200
    return json.loads(text)


@contextlib.contextmanager
def reading(pipeline, *gates):
    """Read it on a thread. At the end, set the `gates` that its stages may wait at."""

    def read():
        with contextlib.suppress(StreamflowError):  # it was closed
            for _ in pipeline:
                pass

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    wait_until(lambda: pipeline.stats().stages)
    try:
        yield pipeline
    finally:
        for gate in gates:
            gate.set()
        while thread.is_alive():
            pipeline.close()
            thread.join(0.1)
