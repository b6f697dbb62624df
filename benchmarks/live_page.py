"""What serve_metrics() and an open live page cost a loader."""

import http.client
import json
import threading
from functools import partial

import streamflow as sf
from benchmarks.kit import Bench


def look(port):
    """Ask as the page does. The asking is counted too, though a browser does that elsewhere; its drawing is not."""
    cursor = ""
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/live.json?cursor={cursor}")
        cursor = json.load(connection.getresponse())["cursor"]
        connection.close()


def loader(videos, *, watched):
    pipeline = sf.clips(videos, 16) | sf.decode() | sf.resize(224, 224) | sf.batch(4)
    if watched:
        server = sf.serve_metrics(pipeline, port=0)  # it ends with the process
        threading.Thread(target=look, args=(server.port,), daemon=True).start()
    return pipeline


def inputs(bench: Bench):
    return bench.videos(size=(454, 256), files=bench.pick(32, quick=4))


def run(bench: Bench) -> None:
    videos = inputs(bench)
    sides = {"page open": partial(loader, videos, watched=True), "no server": partial(loader, videos, watched=False)}
    bench.race("The live page", sides, unit="frames", each=64, target=0.98, by="cpu", seconds=15)
