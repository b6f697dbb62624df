"""Programs with real faults, and healthy ones that look like them: `python programs.py NAME FOLDER`.

Each prints its ports as a line of JSON. One that has an end meets it when a line comes on its standard input.
"""

import asyncio
import contextlib
import itertools
import json
import socket
import sys
import threading
import time

import streamflow as sf

ODD_NAME = 'yard"} or up{a=~".*|\'$x`'
PASSWORD = "hunter2"
NEVER, TOLD = threading.Event(), threading.Event()


def announce(**servers):
    print(json.dumps({name: server.port for name, server in servers.items()}), flush=True)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def read(pipeline, step_s=0.0):
    for _ in pipeline:
        time.sleep(step_s)


def hang_after(pipeline, count):
    batches = iter(pipeline)
    for _ in range(count):
        next(batches)
    NEVER.wait()


def survive(pipeline):
    with contextlib.suppress(ZeroDivisionError):
        read(pipeline, 0.1)


def slow(item):
    time.sleep(0.3)
    return item


def once_in(count, fault):
    calls = itertools.count(1)
    return lambda item: item if next(calls) % count else fault()


def fail():
    return 1 / 0


def fail_when_told(item):
    return fail() if TOLD.is_set() else item


def loader(name, *stages, count=10**9):
    pipeline = sf.source(range(count))
    for stage in stages:
        pipeline |= stage
    return (pipeline | sf.batch(2)).configure(prefetch=2).named(name)


def call(stages, at_once):
    async def caller(infer):
        while True:
            with contextlib.suppress(sf.OverloadedError):
                await infer(1)
            await asyncio.sleep(0.2)

    async def main():
        async with stages.serve(max_pending=2) as infer:
            await infer(1)
            await asyncio.gather(asyncio.Event().wait(), *(caller(infer) for _ in range(at_once)))

    asyncio.run(main())


def serve(*readers):
    """Start each `(function, pipeline, argument…)`, and serve the pipelines as one instance."""
    for reader in readers:
        in_background(*reader)
    return sf.serve_metrics(*(reader[1] for reader in readers), port=0)


def lasting(folder):
    """Whatever needs no process of its own."""
    video = f"{folder}/camera.mp4"
    refusing = socket.socket()  # ours, and never listening
    refusing.bind(("127.0.0.1", 0))
    nowhere = f"rtsp://admin:{PASSWORD}@127.0.0.1:{refusing.getsockname()[1]}/stream"

    def watch(name, *stages, **options):
        pipeline = sf.live({"door": video}, loop=True, **options) | sf.decode()
        for stage in stages:
            pipeline |= stage
        return pipeline.named(name)

    site = sf.live({"door": video, "gate": nowhere}, loop=True, fps=1)
    partly_over = sf.live({"over": f"{folder}/short.mp4"}, fps=1)
    partly_over.add("door", video, loop=True)
    converting = sf.clips([video] * 3, 2) | sf.decode() | sf.map(slow)
    announce(
        site=serve(
            (read, (site | sf.decode()).named("detector")),
            (read, (site.branch(fps=2, when_full="drop_oldest") | sf.decode()).named("recorder")),
            (read, (site.branch() | sf.decode()).named(ODD_NAME), 1),
        ),
        faults=serve(
            (read, watch("behind", when_full="block", buffer=2), 1),
            (hang_after, watch("hung live"), 3),
            (read, watch("stuck live", sf.map(once_in(4, NEVER.wait)))),
            (read, watch("unwritten", sf.write(nowhere), fps=2)),
            (read, watch("skipping", sf.map(once_in(2, fail), on_error="skip"), when_full="drop_oldest")),
            (read, loader("stuck loader", sf.map(once_in(5, NEVER.wait)))),
            (read, loader("starved", sf.map(slow))),
            (survive, loader("caught", sf.map(fail_when_told))),
            (call, sf.map(slow).named("overloaded"), 6),
        ),
        healthy=serve(
            (read, watch("thinned", fps=1), 0.3),
            (read, watch("nothing moves", sf.filter(lambda clip: False), fps=1)),
            (read, (partly_over | sf.decode()).named("partly over")),
            (read, sf.live().named("no cameras yet")),
            (read, loader("fast"), 0.3),
            (read, (converting | sf.write(f"{folder}/written/{{video}}.mp4")).named("converting")),
            (call, sf.map(slow).named("called"), 1),
            (call, sf.map(slow).named("uncalled"), 0),
        ),
        # Each of these must be the only training in its process.
        resting=serve(
            (hang_after, loader("hung loader"), 3),
            (read, loader("between epochs", count=6)),
            (hang_after, loader("at its last batch", count=6), 3),
        ),
        validating=serve((hang_after, loader("train"), 3), (read, loader("validation"), 0.3)),
        twice=(first := serve((read, training := loader("train"), 0.3))),
    )
    input()
    TOLD.set()
    first.close()
    again(first.port, training)
    NEVER.wait()


def again(port, *pipelines):
    for _ in range(300):
        with contextlib.suppress(sf.StreamflowError):  # the port may be some connection's for a moment
            return sf.serve_metrics(*pipelines, port=port)
        time.sleep(0.1)
    raise TimeoutError


def train(*stages, at_the_end=lambda: False):
    """Read until a line has come and `at_the_end()` is true."""
    in_background(lambda: (input(), TOLD.set()))
    announce(main=sf.serve_metrics(port=0))
    for _ in loader("train", *stages):
        time.sleep(0.2)
        if TOLD.is_set() and at_the_end():
            break


def own_registry(folder):
    import prometheus_client

    prometheus_client.REGISTRY.register(sf.metrics_collector())
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    print(json.dumps({"main": server.server_port}), flush=True)
    read(sf.live({"door": f"{folder}/camera.mp4"}, loop=True, fps=1))


def successor(_):
    print("{}", flush=True)
    again(int(input()))
    NEVER.wait()


PROGRAMS = {
    "lasting": lasting,
    "finished": lambda _: train(at_the_end=lambda: True),
    "loop raised": lambda _: train(at_the_end=fail),
    "stage raised": lambda _: train(sf.map(fail_when_told)),
    "killed": lambda _: train(),
    "restarted": lambda _: train(),
    "killed app": own_registry,
    "successor": successor,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](sys.argv[2])
