"""A pipeline as data, how it is read, and what a piece of advice changes in it."""

import asyncio
import contextlib
import functools
import operator
import os
import pickle
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import streamflow as sf
from benchmarks.advice import work
from streamflow.engine.stats.advice import Action, Change
from streamflow.video.index.store import load_index
from streamflow.video.prepare.dataset import prepare_videos


class Call(NamedTuple):
    """`sf.<kind>(*arguments, **options)`."""

    kind: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def call(kind: str, *arguments: Any, **options: Any) -> Call:
    return Call(kind, arguments, options)


@dataclass(frozen=True)
class Scenario:
    calls: tuple[Call, ...]
    step: Callable[[Any], Any] = work.same  # what the consumer does with each item
    callers: int = 0  # of serve(), each of whom asks again as soon as it has its answer
    request: Any = 1
    tick_s: float = 0.0  # or all together, at each such interval
    max_pending: int = 256
    originals: tuple[str, ...] = ()  # of videos that are read from a server

    def build(self) -> Any:
        return functools.reduce(operator.or_, (getattr(sf, kind)(*given, **named) for kind, given, named in self.calls))

    def read(self, advice_file: Path) -> Any:
        """Give an item for each clip, frame or answer, and keep the latest advice in the file."""
        pipeline = self.build()
        threading.Thread(target=_keep_advice, args=(pipeline, advice_file), daemon=True).start()
        return self._answers(pipeline) if self.callers else self._items(pipeline)

    def _items(self, pipeline: sf.Pipeline) -> Iterator[None]:
        while True:
            for item in pipeline:
                self.step(item)
                yield from [None] * (len(item) if isinstance(item, sf.Batch | list) else 1)

    async def _answers(self, pipeline: sf.Pipeline) -> AsyncIterator[Any]:
        answers = asyncio.Queue[Any]()

        async def keep_asking() -> None:
            while True:
                with contextlib.suppress(sf.OverloadedError):
                    answers.put_nowait(await infer(self.request))
                await asyncio.sleep(self.tick_s and self.tick_s - time.monotonic() % self.tick_s)

        async with pipeline.serve(max_pending=self.max_pending) as infer:
            _callers = [asyncio.create_task(keep_asking()) for _ in range(self.callers)]
            while True:
                yield await answers.get()

    def following(self, change: Change, folder: Path) -> Self:
        """Return it with the change carried out, and the one pass that the change needs made."""
        (action, stage, settings), calls = change, list(self.calls)
        if "max_pending" in settings:
            return replace(self, **settings)
        if action is Action.MOVE_TO_MAP:
            return replace(self, calls=(*calls, call("map", self.step, **settings)), step=work.same)
        source = calls[0].arguments[0] if calls[0].arguments else None
        at = {each.options.get("name", each.kind): place for place, each in enumerate(calls)}
        match action:
            case Action.SET | Action.MAKE_IMPORTABLE | Action.MAKE_PLAIN:
                kind, arguments, options = calls[at[stage]]
                plain = arguments[0].args if action is Action.MAKE_PLAIN else arguments
                calls[at[stage]] = Call(kind, plain, {**options, **settings})
            case Action.LOAD_IN_MAP:
                calls[:1] = call("source", range(10**9)), call("map", *source.args, **settings)
            case Action.SHRINK:
                calls.insert(at[stage], call("resize", short_side=360))
            case Action.COPY:
                calls[0] = calls[0]._replace(arguments=(list(self.originals),))
            case Action.PREPARE:
                copies = prepare_videos(source, folder / "prepared").outputs
                calls[0] = calls[0]._replace(arguments=([copies[video] for video in source],))
            case Action.INDEX:
                for video in source:
                    load_index(video)
            case Action.CACHE:
                calls.insert(1 + at.get("resize", at["decode"]), call("cache", folder / "frames"))
                for _ in replace(self, calls=tuple(calls)).build():
                    pass
        return replace(self, calls=tuple(calls))


def _keep_advice(pipeline: sf.Pipeline, file: Path) -> None:
    while True:
        time.sleep(0.25)
        if advice := pipeline.stats().advice:
            changes = [change._replace(settings=dict(change.settings)) for change in advice.changes]
            file.with_suffix(".new").write_bytes(pickle.dumps(advice._replace(changes=tuple(changes))))
            os.replace(file.with_suffix(".new"), file)
