"""How much of its capacity serve() still answers in time when twice as many requests come."""

import asyncio
import contextlib
import random
import time

import streamflow as sf
from benchmarks.kit import Bench

DEADLINE_S = 1.0
OVERLOAD = 2
TARGET = 0.9


def wait(seconds, item):
    time.sleep(seconds)
    return item


SERVICES = {
    "one worker": lambda: sf.map(lambda item: wait(0.04, item)),
    "four workers, uneven calls": lambda: sf.map(lambda item: wait(random.expovariate(1 / 0.06), item), workers=4),
    "batches of 8": lambda: sf.batch(8) | sf.map(lambda rows: wait(0.06 + 0.005 * len(rows), rows)),
}


async def capacity(stages, seconds):
    """Return the answers a second to callers who each ask again at once."""
    answered = []

    async def caller():
        while True:
            await infer(1)
            answered.append(time.monotonic())

    async with stages.serve() as infer:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(24))), seconds)
    later = [at for at in answered if at > answered[0] + 0.02]  # the rest of the first batch came with it
    return len(later) / (later[-1] - answered[0]) if later else 1.0


async def overloaded(stages, rate, seconds, timeout_s):
    """Return the answers in time, the refusals and the time-outs, each a second, once the overload has set in."""
    outcomes, chance = [], random.Random(0)

    async def ask():
        try:
            await (infer(1) if timeout_s else asyncio.wait_for(infer(1), DEADLINE_S))
            outcomes.append((time.monotonic(), None))
        except (sf.OverloadedError, TimeoutError) as error:
            outcomes.append((time.monotonic(), type(error)))

    async with stages.serve(timeout_s=timeout_s) as infer, asyncio.TaskGroup() as tasks:
        due = time.monotonic()
        start = due + min(3 * DEADLINE_S, seconds)
        while due < start + seconds:
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(ask())
            due += chance.expovariate(rate)
    counted = [kind for at, kind in outcomes if start <= at < start + seconds]
    return [counted.count(kind) / seconds for kind in (None, sf.OverloadedError, TimeoutError)]


async def trial(name, make, seconds):
    most, rows = await capacity(make(), seconds), []
    for deadline, timeout_s in {"timeout_s=": DEADLINE_S, "the caller's own": None}.items():
        rates = await overloaded(make(), OVERLOAD * most, seconds, timeout_s)
        met = "met" if rates[0] >= TARGET * most else "missed"
        rows.append([name, deadline, f"{most:,.0f}", *(f"{rate / most:.0%}" for rate in rates), met])
    return rows


def run(bench: Bench) -> None:
    async def trials():  # side by side, since their stages only wait
        return await asyncio.gather(*(trial(*service, bench.pick(6.0, quick=0.4)) for service in SERVICES.items()))

    bench.table(
        f"serve() at {OVERLOAD}× its capacity, with a deadline of {DEADLINE_S:g} s",
        [
            "Service",
            "Deadline",
            "Capacity, a second",
            "In time",
            "Refused at once",
            "Timed out",
            f"Target {TARGET:.0%}",
        ],
        [row for rows in asyncio.run(trials()) for row in rows],
        ["Shares are of the capacity. Requests come at random times, and the stages wait, as for a device."],
    )
