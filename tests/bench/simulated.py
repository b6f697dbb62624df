"""Loaders on a made-up clock, under the real stopwatch. What it measures then doesn't depend on the machine."""

import itertools
import math
import pickle
import signal
from types import SimpleNamespace

from streamflow.bench.inside.delivery_log import BUILD_AT, DELIVERED, FINISH, HEADER, DeliveryLog
from streamflow.bench.inside.spec import Loader, RunResult, RunSpec
from streamflow.bench.results import Row
from streamflow.bench.run import heat, stopwatch
from streamflow.bench.run.process import loader_process

FRAMES = 40  # in a batch
_BATCHES = 100_000


class SimulatedLoader:
    """`costs` yields each batch's seconds of waiting, which go on during a stop, and of computing, which don't."""

    def __init__(self, costs, folder, now):
        self.costs, self.folder, self.log = iter(costs), folder, DeliveryLog(folder, _BATCHES)
        self.leader, self.running, self.cpu_s = SimpleNamespace(pid=self), True, 0.0
        self.log.values[BUILD_AT] = now
        self._ask(now)

    def _ask(self, now):
        wait_s, self.left_s = next(self.costs)
        self.log.values[HEADER + 2 * self.log.count], self.wakes_at = now, now + wait_s

    def advance(self, now, end):
        while self.running and (now := max(now, self.wakes_at)) < end:
            spent = min(self.left_s, end - now)
            now, self.left_s, self.cpu_s = now + spent, self.left_s - spent, self.cpu_s + spent
            if self.left_s > 1e-12:
                return
            self.log.values[HEADER + 2 * self.log.count + 1] = now
            self.log.values[DELIVERED] += 1
            self._ask(now)
            if self.log.values[FINISH]:
                (self.folder / "result").write_bytes(pickle.dumps(RunResult()))
                self.wakes_at = math.inf

    def send(self, how):
        self.running = how == signal.SIGCONT

    def cpu_seconds(self):
        return self.cpu_s

    def look_for_members(self):
        return False

    def memory_bytes(self):
        return 0


class SimulatedMachine:
    """Stands for the clock and the launcher."""

    def __init__(self, monkeypatch, scratch):
        self.now, self.loaders, self.scratch, self.most_at_once = 0.0, [], scratch, 0
        for module in (heat, stopwatch, loader_process):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(loader_process, "ProcessFamily", lambda loader: loader)
        monkeypatch.setattr(heat, "end_families", lambda loaders: [each.send(signal.SIGKILL) for each in loaders])

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        working = [each for each in self.loaders if each.running and not each.log.values[FINISH]]
        self.most_at_once = max(self.most_at_once, len(working))
        for loader in self.loaders:
            loader.advance(self.now, self.now + seconds)
        self.now += seconds

    def of(self, python):
        return self

    def start(self, folder):
        self.loaders.append(SimulatedLoader(self._next_costs, folder, self.now))
        return self.loaders[-1]

    def exit_code(self, loader):
        return 0 if loader.wakes_at == math.inf else None

    def forget(self, loader):
        pass

    def race(self, costs, seconds=4.0, **spec):
        """Return each loader's row, or None if the stopwatch found that stops had helped one."""
        rows = {name: Row(name, "named", False, "streams", "streams", "", {}) for name in costs}
        with heat.Heat(self, self.scratch, heat.Timing(seconds, 0.5, 0.04, 0, 60), None) as turns:
            watches = []
            for name, self._next_costs in costs.items():
                watches.append(turns.enter(RunSpec(Loader(name, ""), None, _BATCHES, FRAMES, **spec), rows[name]))
            if not turns.take_turns(unbroken=not turns.can_be_stopped()):
                return None
            turns.finish()
            for row, watch in zip(rows.values(), watches, strict=True):
                row.samples = [turns.samples[watch]]
        return rows


def computing(seconds):
    return itertools.repeat((0, seconds))
