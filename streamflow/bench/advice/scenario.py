"""A pipeline as data, and the changes that a reader of the diagnosis would make to it."""

import ast
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import streamflow as sf
from streamflow.bench.advice import work
from streamflow.engine.stats.figures import StageStats
from streamflow.video.index.store import load_index
from streamflow.video.prepare.dataset import prepare_videos

_OPTIONS = r"(\w+=[\w\"]+(?: and \w+=[\w\"]+)*)"


@dataclass(frozen=True)
class StageCall:
    """`sf.<kind>(*arguments, **options)`."""

    kind: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.options.get("name", self.kind))

    def given(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)


def call(kind: str, *arguments: Any, **options: Any) -> StageCall:
    return StageCall(kind, arguments, options)


@dataclass(frozen=True)
class Scenario:
    calls: tuple[StageCall, ...]
    step: Callable[[Any], Any] = work.same  # what the consumer does with each item
    callers: int = 0  # of serve(), each of whom asks again as soon as it has its answer
    request: Any = 1
    tick_s: float = 0.0  # or all together, at each such interval
    max_pending: int = 256
    originals: tuple[str, ...] = ()  # of videos that are read from a server
    first_epoch_only: bool = False
    warm_epochs: int = 0  # read before the clock starts

    def build(self) -> sf.Pipeline:
        stages = (getattr(sf, each.kind)(*each.arguments, **each.options) for each in self.calls)
        return functools.reduce(operator.or_, stages)  # type: ignore[no-any-return]

    def changing(self, name: str, change: Callable[[StageCall], StageCall]) -> Self:
        if name not in (each.name for each in self.calls):
            raise LookupError(f"there is no stage {name!r}")
        return replace(self, calls=tuple(change(each) if each.name == name else each for each in self.calls))

    def reading(self, videos: list[str]) -> Self:
        return self.changing(self.calls[0].name, lambda source: replace(source, arguments=(videos,)))


def follow(step: str, scenario: Scenario, folder: Path, subject: StageStats | None = None) -> Scenario:
    """Return the scenario with a sentence of advice on `subject` carried out. It goes by the words alone."""
    before = scenario
    for name, options in re.findall(rf"[Gg]ive (?:'(\w+)'|batch\(\)) {_OPTIONS}", step):
        scenario = scenario.changing(name or "batch", functools.partial(StageCall.given, **_parse(options)))
    if found := re.search(r"[Mm]ake it a plain function, .*?give '(\w+)'", step):
        scenario = scenario.changing(found[1], lambda stage: replace(stage, arguments=(stage.arguments[0].plain,)))
    if found := re.search(rf"Move its work into a map\(\) with {_OPTIONS}", step):
        scenario = replace(
            scenario, calls=(*scenario.calls, call("map", scenario.step, **_parse(found[1]))), step=work.same
        )
    if found := re.search(rf"give only names, and load them in a map\(\) with {_OPTIONS}", step):
        loading = call("map", *scenario.calls[0].arguments[0].args, **_parse(found[1]))
        scenario = replace(scenario, calls=(call("source", range(10**9)), loading, *scenario.calls[1:]))
    if subject and (found := re.search(r"[Gg]ive it options=(\{.*?\})", step)):
        scenario = scenario.changing(
            subject.name, functools.partial(StageCall.given, options=ast.literal_eval(found[1]))
        )
    if subject and "a resize() before it" in step:
        at = [each.name for each in scenario.calls].index(subject.name)
        halving = call("resize", max_pixels=subject.bytes // subject.frames // 3 // 4)  # each side, of RGB frames
        scenario = replace(scenario, calls=(*scenario.calls[:at], halving, *scenario.calls[at:]))
    if "a larger max_pending" in step:
        scenario = replace(scenario, max_pending=4 * scenario.max_pending)
    if "to a local disk" in step:
        scenario = scenario.reading(list(scenario.originals))
    if "`streamflow prepare`" in step:
        copies = prepare_videos(videos := scenario.calls[0].arguments[0], folder / "prepared").outputs
        scenario = scenario.reading([copies[video] for video in videos])
    if "`streamflow probe`" in step:
        for video in scenario.calls[0].arguments[0]:
            load_index(video)
        scenario = replace(scenario)
    if "Add cache()" in step:
        at = 1 + max(at for at, each in enumerate(scenario.calls) if each.kind in ("decode", "resize"))
        calls = *scenario.calls[:at], call("cache", folder / "frames"), *scenario.calls[at:]
        scenario = replace(scenario, calls=calls, warm_epochs=1)
    if scenario is before:
        raise LookupError("it names no change that the benchmark can make")
    return scenario


def _parse(options: str) -> dict[str, Any]:
    return {key: ast.literal_eval(value) for key, value in (each.split("=") for each in options.split(" and "))}
