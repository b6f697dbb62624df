"""Pipelines with a planted bottleneck, and healthy ones. A case knows its cause, and no cure."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from streamflow.bench.advice import work
from streamflow.bench.advice.inputs import CaseInputs
from streamflow.bench.advice.scenario import Scenario, StageCall, call
from streamflow.bench.advice.work import Awaiting, Compiled, Interpreted, NeverAwaiting, Wait
from streamflow.system import usable_cores


class PlantedCase(NamedTuple):
    bottleneck: str
    cause: str
    make: Callable[[CaseInputs], Scenario]
    length: float = 1.0  # times the usual, for slow items


def _slow(fn: Callable[[Any], Any], **options: Any) -> StageCall:
    return call("map", fn, **{"name": "slow"} | options)


def _decoding(**options: Any) -> tuple[StageCall, ...]:
    return call("decode", **options), call("resize", 64, 64)


def _random_clips(videos: list[str], count: int, **options: Any) -> tuple[StageCall, ...]:
    source = call("clips", videos, frames=4, sampling="random", clips_per_video=count, shuffle=True)
    return source, *_decoding(**options)


def _training(*stages: StageCall, **more: Any) -> Callable[[CaseInputs], Scenario]:
    return lambda inputs: Scenario((*_random_clips([inputs.small], 10**4), *stages, call("batch", size=4)), **more)


def _reading(video: str, files: int, clips: int, **options: Any) -> Callable[[CaseInputs], Scenario]:
    def make(inputs: CaseInputs) -> Scenario:
        videos = inputs.dataset(getattr(inputs, video), files)
        return Scenario((*_random_clips(videos, clips, **options), call("batch", size=4)))

    return make


def _streaming(slots: int, fn: Callable[[Any], Any]) -> Callable[[CaseInputs], Scenario]:
    def make(inputs: CaseInputs) -> Scenario:
        source = call("streams", [inputs.small] * 64, slots, 2)
        return Scenario((source, *_decoding(), _tracker(fn), call("batch")))

    return make


def _tracker(fn: Callable[[Any], Any]) -> StageCall:
    return call("stateful", functools.partial(work.same, fn))


def _live(count: int, *stages: StageCall, step: Any = work.same, **options: Any) -> Callable[[CaseInputs], Scenario]:
    def make(inputs: CaseInputs) -> Scenario:
        return Scenario((call("live", inputs.cameras(count), loop=True, **options), *_decoding(), *stages), step)

    return make


def _serving(callers: int, *stages: StageCall, **more: Any) -> Callable[[CaseInputs], Scenario]:
    return lambda inputs: Scenario(stages, callers=callers, **more)


def _numbers(*stages: StageCall, items: Any = range(10**9), **options: Any) -> Callable[[CaseInputs], Scenario]:
    return lambda inputs: Scenario((call("source", items, **options), *stages))


def _remote(inputs: CaseInputs) -> Scenario:
    urls = inputs.on_a_server(400, 0.15)
    return Scenario((*_random_clips(urls, 1), call("batch", size=4)), originals=(inputs.small,) * len(urls))


def _unindexed(inputs: CaseInputs) -> Scenario:
    source = call("clips", inputs.never_indexed(200), frames=4, step=1000)
    return Scenario((source, *_decoding(), call("batch", size=4)), first_epoch_only=True)


def _uploads(inputs: CaseInputs) -> Scenario:
    stages = call("clips", frames=4, sampling="uniform"), *_decoding(workers=1)
    return Scenario(stages, callers=8, request=inputs.few_keyframes)


def _one_camera(video: str, step: Any = work.same, **options: Any) -> Callable[[CaseInputs], Scenario]:
    return lambda inputs: Scenario((call("live", getattr(inputs, video), loop=True, **options), *_decoding()), step)


def _with_a_dead_camera(inputs: CaseInputs) -> Scenario:
    return Scenario((call("live", inputs.cameras(1) | {"dead": inputs.broken}, loop=True), *_decoding()))


def _recording(inputs: CaseInputs) -> Scenario:
    source = call("live", dict.fromkeys(("door", "gate", "yard"), inputs.large), loop=True)
    return Scenario((source, call("decode"), call("write", inputs.output("{camera}.mp4"))))


def _hanging(around: Callable[[StageCall], Callable[[CaseInputs], Scenario]]) -> Callable[[CaseInputs], Scenario]:
    return lambda inputs: around(_slow(work.Hanging()))(inputs)


_BATCH = call("batch", size=4)
_TWO = _slow(Wait(0.02)), _slow(Wait(0.017), name="second")
_SLOW_ITERATOR = functools.partial(work.loaded, Wait(0.01))

CASES = {
    "train-waiting": PlantedCase("slow", "workers", _training(_slow(Wait(0.02)))),
    "train-computing": PlantedCase("slow", "workers", _training(_slow(Compiled(0.02)))),
    "train-python": PlantedCase("slow", "gil", _training(_slow(Interpreted(0.02), workers=2))),
    "train-two-slow": PlantedCase("slow", "workers", _training(*_TWO)),
    "train-inline": PlantedCase("slow", "event_loop", _training(_slow(Wait(0.02), executor="inline"))),
    "train-stragglers": PlantedCase("slow", "serial", _numbers(_slow(work.Uneven(0.002), workers=4))),
    "train-tiny-calls": PlantedCase("slow", "overhead", _numbers(_slow(abs))),
    "train-short-calls": PlantedCase("slow", "overhead", _numbers(_slow(Interpreted(30e-6)))),
    "train-full-cores": PlantedCase("slow", "cores", _training(_slow(Compiled(0.02), workers=usable_cores()))),
    "train-iterator": PlantedCase("source", "source", _numbers(_BATCH, items=_SLOW_ITERATOR)),
    "train-dataset": PlantedCase("source", "workers", _numbers(_BATCH, items=work.SlowRows(Wait(0.01)), workers=1)),
    "train-one-decoder": PlantedCase("decode", "decoding", _reading("few_keyframes", 16, 1, workers=1)),
    "train-one-file": PlantedCase("decode", "decoding", _reading("few_keyframes", 1, 256, workers=1), 2),
    "train-large-videos": PlantedCase("decode", "decoding", _reading("large", 8, 1)),
    "train-remote": PlantedCase("fetch", "storage", _remote),
    "train-unindexed": PlantedCase("clips", "source", _unindexed),
    "train-python-tracker": PlantedCase("stateful", "gil", _streaming(4, Interpreted(0.02))),
    "train-healthy": PlantedCase("consumer", "consumer", _training(step=Wait(0.03))),
    "train-healthy-busy": PlantedCase("consumer", "consumer", _training(_slow(Wait(0.005)), step=Wait(0.03))),
    "live-batches": PlantedCase("slow", "workers", _live(2, _BATCH, _slow(Wait(0.3))), 1.5),
    "live-frames": PlantedCase("slow", "workers", _live(1, _slow(Wait(0.1)))),
    "live-blocking": PlantedCase("slow", "workers", _live(2, _slow(Wait(0.05)), when_full="block")),
    "live-python-trackers": PlantedCase("stateful", "gil", _live(4, _tracker(Interpreted(0.025)))),
    "live-one-tracker": PlantedCase("stateful", "serial", _live(1, _tracker(Interpreted(0.08)))),
    "live-consumer": PlantedCase("consumer", "consumer_behind", _live(4, step=Wait(0.12))),
    "live-model": PlantedCase("model", "model", _live(4, call("batch", size=2), call("model", Wait(0.06)))),
    "live-bursts": PlantedCase("live", "bursts", _one_camera("bursty", Wait(0.008))),
    "live-decoding": PlantedCase("live", "decoding", _one_camera("too_fast", fps=500)),
    "live-recording": PlantedCase("write", "serial", _recording),
    "live-dead-camera": PlantedCase("live", "camera_down", _with_a_dead_camera, 0.5),
    "live-hung": PlantedCase("slow", "stuck", _hanging(lambda stage: _live(2, stage))),
    "live-healthy": PlantedCase("live", "arrivals", _live(4, _BATCH, _slow(Wait(0.005)))),
    "live-healthy-busy": PlantedCase("live", "arrivals", _live(1, _slow(Wait(0.026)))),
    "live-healthy-consumer": PlantedCase("live", "arrivals", _live(1, step=Wait(0.03), when_full="block")),
    "serve-waiting": PlantedCase("slow", "workers", _serving(16, _slow(Awaiting(0.02)))),
    "serve-python": PlantedCase("slow", "gil", _serving(16, _slow(Interpreted(0.01)))),
    "serve-blocking-async": PlantedCase("slow", "event_loop", _serving(16, _slow(NeverAwaiting(Wait(0.01))))),
    "serve-uploads": PlantedCase("decode", "decoding", _uploads),
    "serve-model": PlantedCase("model", "model", _serving(32, call("batch", size=2), call("model", Wait(0.02)))),
    "serve-time-out": PlantedCase(
        "batch", "batching", _serving(4, call("batch", size=32, timeout_s=0.1), _slow(Wait(0.005)))
    ),
    "serve-bursts": PlantedCase("requests", "bursts", _serving(64, _slow(Wait(0.001)), tick_s=0.2, max_pending=16)),
    "serve-hung": PlantedCase("slow", "stuck", _hanging(lambda stage: _serving(2, stage))),
    "serve-healthy": PlantedCase("requests", "arrivals", _serving(4, _BATCH, _slow(Wait(0.005)), tick_s=0.05)),
    "serve-healthy-busy": PlantedCase("requests", "arrivals", _serving(1, _slow(Wait(0.02)))),
}
