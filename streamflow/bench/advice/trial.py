"""Runs one scenario for a moment, and takes its rate and its plain `stats()`."""

import asyncio
import contextlib
import threading
import time
from typing import NamedTuple

import streamflow as sf
from streamflow.bench.advice.scenario import Scenario
from streamflow.bench.advice.work import Hanging
from streamflow.engine.stats.snapshot import Stats

_START_S = 60.0
# The clock starts after so many items for each worker, since processes start late and live frames overlap by degrees.
_SETTLING_ITEMS = 4
_SETTLING_TIMES = 0.2, 3.0  # but within these multiples of the timed length


class Measurement(NamedTuple):
    rate: float  # clips, frames or answers a second
    stats: Stats


def measure(scenario: Scenario, seconds: float) -> Measurement:
    with scenario.build() as pipeline:
        reader = _RecipeReader(scenario, pipeline)
        thread = threading.Thread(target=reader.run, name="consumer", daemon=True)
        thread.start()
        try:
            if not reader.began.wait(_START_S):
                raise sf.StreamflowError(f"no item came within {_START_S:g} s")
            if not scenario.first_epoch_only:
                time.sleep(_SETTLING_TIMES[0] * seconds)
                reader.settled.wait((_SETTLING_TIMES[1] - _SETTLING_TIMES[0]) * seconds)
            start, before = time.monotonic(), reader.count
            reader.ended.wait(seconds)
            result = Measurement((reader.count - before) / (time.monotonic() - start), pipeline.stats())
        finally:
            reader.stopping = True
            for hanging in (each for stage in scenario.calls for each in stage.arguments if isinstance(each, Hanging)):
                hanging.released.set()
            thread.join(_START_S)
    if reader.error is not None:
        raise reader.error
    return result


class _RecipeReader:
    def __init__(self, scenario: Scenario, pipeline: sf.Pipeline) -> None:
        self.count = 0
        self.began, self.settled, self.ended = threading.Event(), threading.Event(), threading.Event()
        self._to_settle = _SETTLING_ITEMS * max(each.options.get("workers", 1) for each in scenario.calls)
        self.stopping = False
        self.error: Exception | None = None
        self._recipe = scenario
        self._pipeline = pipeline

    def run(self) -> None:
        try:
            if self._recipe.callers:
                asyncio.run(self._serve())
            else:
                self._iterate()
        except Exception as error:
            self.error = error
        finally:
            self.began.set()
            self.ended.set()

    def _iterate(self) -> None:
        for _ in range(self._recipe.warm_epochs):
            for _ in self._pipeline:
                pass
        while True:
            for item in self._pipeline:
                self._recipe.step(item)
                self._note(len(item) if isinstance(item, sf.Batch) else 1)
                if self.stopping:
                    return
            if self._recipe.first_epoch_only:
                return

    async def _serve(self) -> None:
        scenario = self._recipe

        async def keep_asking() -> None:
            while not self.stopping:
                with contextlib.suppress(sf.OverloadedError):
                    await infer(scenario.request)
                    self._note(1)
                await asyncio.sleep(scenario.tick_s and scenario.tick_s - time.monotonic() % scenario.tick_s)

        async with self._pipeline.serve(max_pending=scenario.max_pending) as infer:
            await asyncio.gather(*(keep_asking() for _ in range(scenario.callers)))

    def _note(self, count: int) -> None:
        if not self.count:
            self.began.set()
        self.count += count
        self._to_settle -= 1
        if not self._to_settle:
            self.settled.set()
