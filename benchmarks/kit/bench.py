"""What a benchmark is given: its inputs, the stopwatch, and a place for its figures."""

import contextlib
import hashlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from benchmarks.kit.timing import run_together
from streamflow.bench.inside.spec import Loader, RunSpec
from streamflow.bench.ratios import Ratio, ratio_of_turns
from streamflow.bench.report.tables import Table
from streamflow.bench.report.verdict import speed_ratio
from streamflow.bench.results import Row
from streamflow.bench.run.heat import Heat, Timing
from streamflow.bench.run.process.launcher import Launchers
from streamflow.bench.run.process.loader_process import RunEndedError
from streamflow.bench.run.stopwatch import Stopwatch
from streamflow.bench.workloads.videos import Encoding, gather, probe, with_copies
from streamflow.system import cache_folder
from streamflow.video.index.store import load_index

T = TypeVar("T")
Side = Callable[[], Any]

CHECKOUT = Path(__file__).resolve().parents[2]
_ENDLESS = 20_000_000  # items
_TIMEOUT_S = 120.0
_FEWEST_FRAMES = 64  # a shorter video would give padding, which costs nothing
_QUICK_LONGEST_S, _QUICK_LARGEST = 4.0, (320, 180)


class CannotRunError(Exception):
    """Something that a benchmark needs is absent."""


class FailedSideError(Exception):
    """A side crashed, hung or gave other items than the first."""


class PeerSide(NamedTuple):
    side: Side


class FirstItem(NamedTuple):
    seconds: float
    cpu_s: float
    memory_bytes: int


@dataclass
class Bench:
    launchers: Launchers
    scratch: Path
    footage: Sequence[str] = ()  # none means a generated sample
    peer_python: str | None = None
    seconds: float = 2.0
    quick: bool = False
    tables: list[Table] = field(default_factory=list)

    def anew(self, peer_python: str | None) -> "Bench":
        """Return the same with no tables, and an empty scratch folder."""
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        return replace(self, scratch=scratch, tables=[], peer_python=peer_python or self.peer_python)

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def need(self, condition: object, reason: str) -> None:
        if not condition:
            raise CannotRunError(reason)

    def peer(self, side: Side) -> PeerSide:
        """Have a side run by `--peer-python`, if one is given."""
        return PeerSide(side)

    def videos(
        self,
        size: tuple[int, int] = (454, 256),
        codec: str | None = None,
        seconds: float | None = None,
        keyframes: int | None = None,
        files: int = 0,
    ) -> list[str]:
        """Return indexed videos of this width and height: all the footage, or copies of it that make `files`."""
        encoding = Encoding(None, seconds, size, None if codec == "h264" else codec, keyframes)
        originals = gather(self.footage, encoding, 0, self.scratch)[0]
        originals = [video for video in originals if seconds or len(video.times) >= _FEWEST_FRAMES]
        copies = self.made(f"copies {_digest([video.path for video in originals])}", Path.mkdir)
        paths = [video.path for video in with_copies(originals, files, copies)][: files or None]
        for path in paths:
            load_index(path)
        return paths

    def long_video(
        self, size: tuple[int, int] = (1280, 720), seconds: float = 300.0, keyframes: int | None = None
    ) -> str:
        """Return one indexed MP4 of H.264 at 30 frames a second. With `--quick` it is small and short."""
        if self.quick:
            size, seconds = min(size, _QUICK_LARGEST), min(seconds, _QUICK_LONGEST_S)
        encoding = Encoding(None, float(seconds), size, None, keyframes, joined=True)
        return probe(gather(self.footage, encoding, 0, self.scratch)[0][0].path).path

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the file or folder that `write(path)` makes, and call that only the first time."""
        folder = cache_folder() / "bench" / "made" / _digest([self.footage, self.quick]) / name
        if not (folder / ".done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write(folder / name)
            (folder / ".done").touch()
        return folder / name

    def table(
        self, title: str, header: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()
    ) -> None:
        self.tables.append(table := Table(title, list(header), [list(map(str, row)) for row in rows], list(notes)))
        print("", *table.text(), sep="\n", flush=True)

    def race(
        self,
        title: str,
        sides: Mapping[str, Side | PeerSide],
        *,
        unit: str = "items",
        each: int = 1,
        target: float | None = None,
        by: Literal["time", "cpu"] = "time",
        together: bool = False,
        waits: bool = False,
        same: Callable[[Any, Any], object] | None = None,
        skip: int = 0,
        slow_calls: bool = False,
        seconds: float | None = None,
    ) -> dict[str, Row]:
        """Time the sides, and report the first one's speed as a ratio to each of the others.

        Args:
            title: The name of the table.
            sides: Functions of no arguments that can be pickled. Each returns an iterable, which is read again when
                it ends. If that is an iterator, the function is called again.
            unit: What is counted.
            each: The units in one item.
            target: The ratio that the first side should reach against the best of the others.
            by: With "cpu", speed is in units for a second of CPU time, and all sides run at once.
            together: The same as `by="cpu"`, for sides that can't be stopped, such as those that read cameras.
            waits: The sides wait for a server, which goes on during a stop. So their turns are long and unbroken.
            same: Says whether the first side's first item and another side's are the same work.
            skip: The items that each side gives before the clock starts, such as a first epoch.
            slow_calls: Each item takes seconds of computing, and none is made ahead. Only a few are then timed.
            seconds: For how long each side is timed, in place of `--seconds`.
        """
        by_cpu, seconds = together or by == "cpu", self.seconds if self.quick or not seconds else seconds
        timing = Timing(seconds, 0 if self.quick else 1.0 if together else 0.3, 0.04, 0, _TIMEOUT_S)
        kept = Path(tempfile.mkdtemp(dir=self.scratch))
        specs = [self._spec(*pair, each, skip, same and kept / str(at)) for at, pair in enumerate(sides.items())]
        specs = [replace(spec, one_at_a_time=slow_calls) for spec in specs]
        for unbroken in (waits, True):
            rows = [Row(name, "side", False, title, title, "", {}) for name in sides]
            with Heat(self.launchers, self.scratch, timing, None) as heat:
                watches = list(map(heat.start if by_cpu else heat.enter, specs, rows))
                slices = run_together(heat, watches, timing.warmup_s, seconds) if by_cpu else []
                if by_cpu or heat.take_turns(unbroken=unbroken or not heat.can_be_stopped()):
                    heat.finish()
                    for row, watch in zip(rows, watches, strict=True):
                        row.status, row.problem = _outcome(watch)
                        row.samples = [sample] if (sample := heat.samples.get(watch)) else []
                    break
        self.need(rows[0].counts, f"{rows[0].loader}: {rows[0].problem}")
        for at, row in enumerate(rows):
            if at and same and row.counts and not same(*(pickle.loads((kept / str(n)).read_bytes()) for n in (0, at))):
                raise FailedSideError(f"{title}: {row.loader} gives other items than {rows[0].loader}")

        def ratio_to(at: int) -> Ratio:
            if not by_cpu:
                return speed_ratio(rows[0], rows[at])
            batches = min(rows[0].mean("batches"), rows[at].mean("batches"))
            return ratio_of_turns(_cpu_ms(rows[at]) / _cpu_ms(rows[0]), slices[0], slices[at] + [0, 1e-9], batches)

        ratios = {at: ratio_to(at) for at in range(1, len(rows)) if rows[at].counts}
        header, cells = _figures(rows, ratios, unit, by_cpu)
        if slow_calls:  # a call's short peak falls between two readings of memory
            for line in (header, *cells):
                del line[3]
        notes = []
        if target and ratios:
            notes.append(f"The target of {target:.3g}× is {against_target(min(ratios.values()), target)}.")
        self.table(title, header, cells, notes)
        return {row.loader: row for row in rows}

    def rate(self, side: Side) -> float:
        """Return the items a second of one side that is never stopped, and report nothing."""
        with Heat(self.launchers, self.scratch, Timing(self.seconds, 0, 0, 0, _TIMEOUT_S), None) as heat:
            watch = heat.start(self._spec("the side", side, 1, 0, None), Row("", "side", False, "", "", "", {}))
            run_together(heat, [watch], self.pick(1.0, 0.5), self.seconds)
            heat.finish()
            self.need(_outcome(watch)[0] == "ok", "the side is not installed")
            sample = heat.samples[watch]
            assert sample
            return sample.rate

    def first_item(self, side: Side) -> FirstItem:
        """Return what a new process takes from the call of `side` to its first item. Imports are not part of that."""
        with Heat(self.launchers, self.scratch, Timing(0, 0, 0, 0, _TIMEOUT_S), None) as heat:
            watch = heat.start(self._spec("the side", side, 1, 0, None), Row("", "side", False, "", "", "", {}))
            with contextlib.suppress(RunEndedError):
                watch.process.wait_until(lambda: watch.log.count)
            watch.process.pause()
            self.need(watch.log.count or _outcome(watch)[0] != "not installed", "the side is not installed")
            watch.read_memory()
            return FirstItem(watch.first_batch_s, watch.process.family.cpu_seconds(), watch.memory_bytes)

    def _spec(self, name: str, side: Side | PeerSide, each: int, skip: int, first_item: Any) -> RunSpec:
        python, side = (self.peer_python, side.side) if isinstance(side, PeerSide) else (None, side)
        job = {"side": pickle.dumps(side), "skip": skip, "first_item": first_item, "checkout": str(CHECKOUT)}
        loader = Loader(name, str(CHECKOUT / "benchmarks/kit/side.py"), role="side", python=python)
        return RunSpec(loader, job, _ENDLESS, each, warm_cache=str(cache_folder()))


@contextlib.contextmanager
def open_bench(**settings: Any) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True) as scratch:
        os.mkdir(own := Path(scratch, "own"))
        with contextlib.closing(Launchers(Path(scratch))) as launchers:
            yield Bench(launchers, own, **settings)


def _outcome(watch: Stopwatch) -> tuple[str, str]:
    status, problem = watch.process.outcome()
    if status not in ("ok", "not installed"):
        raise FailedSideError(f"{watch.spec.loader.name} {status}: {problem}\n{watch.process.printed()[-3000:]}")
    return status, problem


def _figures(rows: list[Row], ratios: dict[int, Ratio], unit: str, by_cpu: bool) -> tuple[list[str], list[list[Any]]]:
    header = ["", f"{unit}/s", "CPU ms each", "peak MiB", f"{rows[0].loader} to it{', by CPU time' * by_cpu}"]
    return header, [
        [
            row.loader,
            _figure(row.rate),
            _figure(_cpu_ms(row)),
            f"{row.mean('memory_bytes') / 2**20:,.0f}",
            ratios.get(at, ""),
        ]
        if row.counts
        else [row.loader, row.status, "", "", ""]
        for at, row in enumerate(rows)
    ]


def against_target(ratio: Ratio, target: float) -> str:
    return "met" if ratio.low >= target else "missed" if ratio.high < target else "within the interval"


def _cpu_ms(row: Row) -> float:
    return 1000 * row.mean("cpu_s") / row.mean("units")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
