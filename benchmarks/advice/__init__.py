"""Plants a bottleneck, does what `stats()` advises, and measures again."""

import pickle
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.advice import work
from benchmarks.advice.scenario import Call, Scenario, call
from benchmarks.kit import Bench
from benchmarks.kit.slow_server import serve_slowly
from streamflow.bench.workloads.videos import repeat_packets
from streamflow.engine.stats.advice import Advice, Cause, Change, give
from streamflow.engine.stats.wording import describe_change
from streamflow.system import usable_cores

PUBLISHED = False  # it takes minutes
_BATCH, _DECODING = call("batch", size=4), (call("decode"), call("resize", 64, 64))
_BEYOND_WORKERS = (Cause.GIL, Cause.CORES, Cause.SERIAL)


def inputs(bench: Bench) -> list[str]:
    """Return a small video, one with few keyframes, and a large one."""
    return [bench.long_video(*each) for each in (((160, 120), 4, 4), ((454, 256), 4, 120), ((1280, 720), 1, 8))]


def run(bench: Bench) -> None:
    small, sparse, large = inputs(bench)
    with serve_slowly([small] * 400, 0.15) as urls:
        cases = _training(bench, small, sparse, large, urls) | _live(small, large, bench.scratch) | _serving(sparse)
        names = bench.pick(list(cases), ["A map waits", "The consumer loses frames", "An async map blocks"])
        cells = [line for name in names for line in _try_case(bench, name, *cases[name])]
    bench.table("Clips, frames or answers a second", ["", "Planted", "Named", "Rate", "Advice", "Gain"], cells)


def _try_case(bench: Bench, name: str, planted: str, scenario: Scenario) -> list[list[str]]:
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    before = bench.rate(partial(scenario.read, folder / "advice"))
    if not (folder / "advice").exists():
        return [[name, planted, "nothing yet", f"{before:,.0f}", "", ""]]
    advice: Advice = pickle.loads((folder / "advice").read_bytes())
    changes: dict[str, Change] = {describe_change(change): change for change in advice.changes}
    if advice.cause in _BEYOND_WORKERS and advice.stage in ("slow", "stateful"):  # that is held to its word too
        changes["Against its word, more threads."] = give(advice.stage, workers=2 * usable_cores())
    gains = [
        [words, f"{bench.rate(partial(scenario.following(change, folder).read, folder / 'after')) / before:.1f}×"]
        for words, change in changes.items()
    ]
    return [[name, planted, advice.cause, f"{before:,.0f}", *gain] for gain in gains or [["", ""]]]


def _slow(function: Any, *arguments: Any, **options: Any) -> Call:
    return call("map", partial(function, *arguments), name="slow", **options)


def _tracker(seconds: float) -> Call:
    return call("stateful", partial(work.same, partial(_python, seconds)))


_python, _compiled = partial(work.compute, holds_gil=True), partial(work.compute, holds_gil=False)


def _training(bench: Bench, small: str, sparse: str, large: str, urls: list[str]) -> dict[str, tuple[str, Scenario]]:
    def clips(videos: list[str], *stages: Call, each: int = 1, workers: Any = "auto", **more: Any) -> Scenario:
        source = call("clips", videos, frames=4, sampling="random", clips_per_video=each, shuffle=True)
        return Scenario((source, call("decode", workers=workers), _DECODING[1], *stages, _BATCH), **more)

    def copies(video: Any, count: int) -> list[str]:
        return [shutil.copy(video, f"{bench.scratch}/{n}-{count}{Path(video).suffix}") for n in range(count)]

    repeat_packets(small, unindexed := bench.scratch / "long.ts", 8)  # which must be read whole to be indexed
    in_order = call("clips", copies(unindexed, bench.pick(600, 2)), frames=4, step=1000)
    cheap, slow_load = partial(clips, [small], each=10**4), partial(work.wait, 0.01)
    return {
        "A map waits": ("workers", cheap(_slow(work.wait, 0.02))),
        "A map computes": ("workers", cheap(_slow(_compiled, 0.02))),
        "A map computes in Python": ("gil", cheap(_slow(_python, 0.02, workers=2))),
        "A map waits on the event loop": ("event_loop", cheap(_slow(work.wait, 0.02, executor="inline"))),
        "A map computes on every core": ("cores", cheap(_slow(_compiled, 0.02, workers=usable_cores()))),
        "An iterator waits": ("source", Scenario((call("source", partial(work.loaded, slow_load)), _BATCH))),
        "A dataset waits": ("workers", Scenario((call("source", work.SlowRows(slow_load), workers=1), _BATCH))),
        "One decoder, few keyframes": ("decoding", clips(copies(sparse, 16), workers=1)),
        "720p, for 64×64": ("decoding", clips(copies(large, 8))),
        "A slow server": ("storage", clips(urls, originals=(small,) * len(urls))),
        "New MPEG-TS files": ("indexing", Scenario((in_order, *_DECODING, _BATCH))),
        "A tracker in Python": (
            "gil",
            Scenario((call("streams", [small] * 64, 4, 2), *_DECODING, _tracker(0.02), call("batch"))),
        ),
        "A slow training step": ("consumer", cheap(step=partial(work.wait, 0.03))),
    }


def _live(small: str, large: str, folder: Path) -> dict[str, tuple[str, Scenario]]:
    def live(count: int, *stages: Call, step: Any = work.same, **options: Any) -> Scenario:
        cameras = {f"camera_{number}": small for number in range(count)}
        return Scenario((call("live", cameras, loop=True, **options), *_DECODING, *stages), step)

    recording = (
        call("live", dict.fromkeys("abc", large), loop=True),
        call("decode"),
        call("write", f"{folder}/{{camera}}.mp4"),
    )
    return {
        "Cameras, and a map that waits": ("workers", live(2, _BATCH, _slow(work.wait, 0.3))),
        "Cameras that block": ("workers", live(2, _slow(work.wait, 0.05), when_full="block")),
        "Cameras, and trackers in Python": ("gil", live(4, _tracker(0.025))),
        "One camera, and its tracker": ("serial", live(1, _tracker(0.08))),
        "The consumer loses frames": ("consumer_behind", live(4, step=partial(work.wait, 0.12))),
        "Cameras, and a model": ("model", live(4, call("batch", size=2), call("model", partial(work.wait, 0.06)))),
        "Encoding three 720p cameras": ("serial", Scenario(recording)),
        "Cameras, and time to spare": ("arrivals", live(1, _slow(work.wait, 0.026))),
    }


def _serving(upload: str) -> dict[str, tuple[str, Scenario]]:
    uploads = call("clips", frames=4, sampling="uniform"), call("decode", workers=1), _DECODING[1]
    model = call("batch", size=2), call("model", partial(work.wait, 0.02))
    return {
        "An async map awaits": ("workers", Scenario((_slow(work.awaiting, 0.02),), callers=16)),
        "An async map blocks": (
            "event_loop",
            Scenario((_slow(work.never_awaiting, partial(work.wait, 0.01)),), callers=16),
        ),
        "Uploads, and one decoder": ("decoding", Scenario(uploads, callers=8, request=upload)),
        "Requests, and a model": ("model", Scenario(model, callers=32)),
        "Requests in bursts": ("bursts", Scenario((_slow(work.wait, 0.001),), callers=64, tick_s=0.2, max_pending=16)),
        "One caller": ("arrivals", Scenario((_slow(work.wait, 0.02),), callers=1)),
    }
