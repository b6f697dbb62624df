"""Runs one case, and checks that it delivered each item once and in order, or named the cause."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import streamflow as sf
from tests.footage import make_video
from tests.forks.children import Child
from tests.soak import faults, pipelines
from tests.soak.cases import FILE_FAULTS, INTERRUPTIONS, LENGTHS, PARENT_FAULTS
from tests.soak.reading import Consumer, delay_s, later, press_ctrl_c

# What an error must say, for the faults that may cause one.
_CAUSES = {
    "killed worker": ("was killed by SIG",),
    "failing stage": ("planned failure", "In stage 'failing'"),
    "few open files": ("Too many open files",),
    "close from a thread": ("the pipeline was closed",),
    "ctrl-c": ("KeyboardInterrupt",),
}


def make_footage(folder):
    for number, length in enumerate(LENGTHS):
        make_video(folder / "videos" / f"{number}.mp4", length, start=100 * number)
        make_video(folder / "others" / f"{number}.mp4", length + 7 * (number % 2), start=1000 + 100 * number)


class Trial:
    def __init__(self, case, footage, scratch):
        self.case = case
        self._scratch = scratch
        self._cache = scratch / "cache"
        self._cache.mkdir()
        self._videos = shutil.copytree(footage / "videos", scratch / "videos", copy_function=os.symlink)
        self._victim = self._videos / f"{case.choice % len(LENGTHS)}.mp4"
        if case.fault in FILE_FAULTS:
            faults.replace_file(self._victim, self._victim)  # a copy of its own
        self._other = footage / "others" / self._victim.name
        self._expected = pipelines.expected(case, self._videos)
        self._strike_at = int(case.moment**3 * len(self._expected))
        self._skipped = {}
        real = [row for row in _flat(self._expected) if row.indices]
        self._fatal_row = real[int(case.moment * len(real))] if real else None

    def run(self):
        """Return how the case ended. Raise AssertionError if it broke a promise."""
        if self.case.fault in PARENT_FAULTS:
            return self._end_the_parent()
        error = None
        with ThreadPoolExecutor(2) as self._futures:
            self._pipeline = self._build()
            try:
                with self._fault() as strike:
                    self._consumer = Consumer(self.case, self._strike_at, strike)
                    self._read()
            except AssertionError:
                raise
            except BaseException as caught:
                error = "".join(traceback.format_exception(caught))
            if self._pipeline is not None:
                self._skipped |= self._pipeline.stats().skipped
                if self.case.choice % 3:  # otherwise it is left to the garbage collector
                    self._pipeline.close()
            self._pipeline = None
        self._check_error(error)
        self._check_items(error)
        assert self._consumer.kept_items_are_intact(), "an item changed while the consumer held it"
        return "error" if error else "skips" if self._skipped else "whole" if self._consumer.complete else "stopped"

    def _build(self):
        return pipelines.build(
            self.case, self._videos, cache=self._cache, futures=self._futures, fatal_row=self._fatal_row
        )

    def _read(self):
        case, consumer = self.case, self._consumer
        stop_at = None if case.stop == "end" else 1 + int(case.stop_moment * len(self._expected))
        consumer.read(self._pipeline, stop_at)
        if len(consumer.items) != stop_at or case.fault in INTERRUPTIONS:
            return
        self._skipped |= self._pipeline.stats().skipped
        if case.stop == "drop":
            self._pipeline = None
        elif case.stop == "resume" and case.ordered:
            state = json.loads(json.dumps(self._pipeline.state_dict()))
            if case.choice % 2:
                self._pipeline = self._build()
            self._pipeline.load_state_dict(state)
            self._pipeline.set_epoch(0)
            consumer.read(self._pipeline)

    @contextlib.contextmanager
    def _fault(self):
        """Set the fault up, and give the function that makes it strike."""
        case = self.case
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            match case.fault:
                case "killed worker":
                    yield enter(
                        later(case, lambda: faults.kill_a_worker(case.choice, on_ray=case.head.executor == "ray"))
                    )
                case "fork":
                    yield lambda: enter(self._forked_child())
                case "ctrl-c":
                    yield enter(later(case, press_ctrl_c))
                case "close from a thread":
                    yield enter(later(case, self._pipeline.close))
                case "few open files":
                    yield lambda: enter(faults.few_open_files(case.choice % 12 - 3))
                case "vanishing file":
                    yield enter(later(case, self._victim.unlink))
                case "replaced file":
                    yield enter(later(case, lambda: faults.replace_file(self._victim, self._other)))
                case "overwritten file":
                    yield enter(later(case, lambda: faults.overwrite_file(self._victim, self._other)))
                case _:
                    self._prepare_surroundings(enter)
                    yield lambda: None

    @contextlib.contextmanager
    def _forked_child(self):
        """The child reads an epoch of the same pipeline, and after the parent has ended looks at what it holds."""
        case, (reading, writing) = self.case, os.pipe()
        executors = {step.executor for step in (case.head, *case.steps) if step.kind not in ("async map", "stateful")}

        def live():
            self._pipeline.set_epoch(0)
            try:
                with self._pipeline:
                    items = [pipelines.rows_of(item) for item in self._pipeline]
            except sf.UsageError as error:
                assert "forked" in str(error) and executors & {"ray", "futures"}, f"the child was refused: {error}"
            else:
                same = (
                    items == self._expected if case.ordered else sorted(_flat(items)) == sorted(_flat(self._expected))
                )
                assert same, "the child's items are wrong"
            os.read(reading, 1)
            assert self._consumer.kept_items_are_intact(), "an item changed while the child held it"

        child = Child(live)
        try:
            yield
        finally:
            self._consumer.let_go()
            os.write(writing, b"!")
            os.close(reading), os.close(writing)
            child.result()

    def _prepare_surroundings(self, enter):
        match self.case.fault:
            case "deadly file":
                enter(mock.patch.dict(os.environ, faults.deadly_environment(self._victim.name, self._scratch)))
            case "full /dev/shm":
                enter(faults.small_disk("/dev/shm", 0))
            case "full cache disk":
                enter(faults.small_disk(self._cache, int(self.case.moment**3 * 2**20)))
                enter(mock.patch.dict(os.environ, STREAMFLOW_CACHE_DIR=str(self._cache)))

    def _check_error(self, error):
        case = self.case
        if error is None:
            fails = case.fault == "failing stage" and self._consumer.complete and self._fatal_row
            assert not fails, "the failing stage's error was lost"
            assert self._consumer.complete or case.stop != "end" or case.fault == "cancellation", "it ended early"
            return
        causes = _CAUSES.get(case.fault)
        if case.fault in FILE_FAULTS and not case.skip:
            causes = ("VideoError", str(self._victim))
        assert causes and all(cause in error for cause in causes), f"the error does not name the cause:\n{error}"

    def _check_items(self, error):
        case, complete = self.case, self._consumer.complete
        got, wanted = self._consumer.items, self._expected
        may_skip = {str(self._victim)} if case.fault in FILE_FAULTS else set()
        assert set(self._skipped) <= may_skip, f"sound files were skipped: {self._skipped}"
        if case.fault in FILE_FAULTS:
            got, wanted = self._without_victim(_flat(got), _flat(wanted))
        elif not case.ordered:
            got, wanted = _flat(got), _flat(wanted)
        if case.ordered and (case.fault not in FILE_FAULTS[:3] or case.keeps_places):
            wrong = next((at for at, item in enumerate(got) if wanted[at : at + 1] != [item]), None)
            assert wrong is None, f"item {wrong} is {got[wrong]}, not {wanted[wrong : wrong + 1]}"
        else:
            assert not (extra := Counter(got) - Counter(wanted)), f"these came wrong, or twice: {extra}"
        assert not complete or len(got) == len(wanted), f"{len(got)} of {len(wanted)} came, and no error"

    def _without_victim(self, got, wanted):
        """Check that each clip of the victim is wholly of its old or its new content, and return the others."""
        name, case = self._victim.name, self.case
        own, old = ([row for row in rows if row.name == name] for rows in (got, wanted))
        new = []
        if case.fault in ("replaced file", "overwritten file"):
            new = [row for row in _flat(pipelines.expected(case, self._videos)) if row.name == name]
        assert set(own) <= {*old, *new}, f"clips of {name} are neither old nor new: {set(own) - {*old, *new}}"
        if case.fault == "deadly file":
            assert not own, "the deadly file was read"
        if self._consumer.complete and not self._skipped and not case.steps:
            assert len(own) in (len(old), len(new) or None), f"{len(own)} clips of {name} came, and no warning"
        return ([row for row in rows if row.name not in (name, "")] for rows in (got, wanted))

    def _end_the_parent(self):
        case, pipe = self.case, subprocess.PIPE
        command = [sys.executable, "-m", "tests.soak.parent"]
        root = Path(sf.__file__).parents[1]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=root, process_group=0) as parent:
            try:
                parent.stdin.write(pickle.dumps((case, self._videos, self._cache, self._strike_at)))
                parent.stdin.flush()
                status = 0
                if parent.stdout.readline():
                    time.sleep(10 * delay_s(case))
                    status = -(signal.SIGKILL if case.fault == "killed parent" else signal.SIGINT)
                    os.killpg(parent.pid, -status)
                # Its workers hold the same pipes, so these close only when the last of them has gone.
                output = parent.communicate()[1].decode()
            finally:
                parent.kill()
        assert parent.returncode == status, f"the parent ended with status {parent.returncode}:\n{output}"
        if status == -signal.SIGINT:
            assert output.rstrip().endswith("KeyboardInterrupt"), f"Ctrl-C left more than its traceback:\n{output}"
        else:
            assert not output, f"the parent's end left a message:\n{output}"
        return "stopped"


def _flat(items):
    return [row for rows in items for row in rows]
