"""The `bench` command, from flags to reports."""

import argparse
import contextlib
import datetime
import hashlib
import logging
import os
import shlex
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamflow.bench.inside.spec import Loader
from streamflow.bench.machine import describe_machine, describe_python, has_nvidia_card, installed_versions
from streamflow.bench.options import REPORTS, parse_options
from streamflow.bench.report.compare import compare
from streamflow.bench.report.page import as_html, as_svg
from streamflow.bench.report.tables import as_csv, as_markdown, as_text, facts
from streamflow.bench.report.verdict import OTHER_RELEASE
from streamflow.bench.results import Results, load_joined, load_results, write_whole
from streamflow.bench.run.heat import Timing
from streamflow.bench.run.loaders import ITEM_LOADERS, LIMIT, MODEL_ALONE, find_loaders, packaged
from streamflow.bench.run.opt_in import opt_in_entries
from streamflow.bench.run.process.launcher import Launcher, Launchers
from streamflow.bench.run.race import FEWEST_RUNS, Contestant, Race, enter, log
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.bench.workloads.cases import Case, sweep
from streamflow.bench.workloads.videos import BenchVideo, Encoding, gather
from streamflow.errors import StreamflowError, UsageError, VideoWarning, redact
from streamflow.system import cache_folder
from streamflow.video import native

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_SETTINGS = ("seconds", "warmup", "turn", "seed", "model", "warm_indexes")


def run(argv: Sequence[str] | None, prog: str | None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        options = parse_options(arguments, prog)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        old = load_results(options.compare) if options.compare else None
        _check_writable([path for name in REPORTS if (path := getattr(options, name))])
        with _logging_to(options.log):
            if options.load:
                _show_facts(results := load_joined(options.load))
            else:
                results = _benchmark(options, redact(f"{prog or 'python bench.py'} {shlex.join(arguments)}").strip())
            return _report(results, old, options)
    except (StreamflowError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _benchmark(options: argparse.Namespace, command: str) -> Results:
    loaders = find_loaders(options.files, baselines=not options.no_baselines, pythons=dict(options.python))
    with_video = options.workload != ["items"]
    if with_video and not loaders:
        raise UsageError("--no-baselines leaves nothing to run: name a file")
    if not with_video and (options.files or options.model or options.videos):
        raise UsageError(
            "the items workload has no video and its own loaders, so it takes no FILE, --videos or --model"
        )
    if options.model and (options.against or any(loader.python for loader in loaders)):
        raise UsageError("--model trains in the command's own Python, so no loader can have another")
    if not hasattr(os, "fork"):
        raise UsageError("the benchmark needs fork(): run it on Linux, macOS or WSL")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_terminate_as_interrupt())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("default", VideoWarning)
        warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True)))
        on_reading = None
        if options.metrics_port is not None or options.watch or "exporter" in options.opt_in:
            from streamflow.bench.run.metrics import LiveView

            on_reading = stack.enter_context(LiveView(options.metrics_port, options.metrics_host, options.watch)).update
        launchers = stack.enter_context(contextlib.closing(Launchers(scratch)))
        for python in [None, options.against, *(loader.python for loader in loaders)]:
            launchers.of(python)  # each loads torch while the videos are made
        cases = sweep(options.workload, vars(options))
        videos, about = _videos(options, cases, scratch)
        settings = {name: getattr(options, name) for name in _SETTINGS} | {"repeats": options.repeats or FEWEST_RUNS}
        settings["device"], gpus = _device(options.device, launchers.of(None))
        settings["own_memory"] = True  # results without this count Python and torch too
        settings |= {"decoding": native.describe()} if videos else {}
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        results = Results(command, started, describe_machine(gpus), _versions(loaders, launchers), settings, about)
        _show_facts(results)
        inputs = [videos.get(encoding_for(case, options), []) for case in cases]
        fields = [_field(options, *pair, loaders, results, scratch) for pair in zip(cases, inputs, strict=True)]
        everyone = [contestant for field in fields for contestant in field]
        results.rows = [contestant.row for contestant in everyone]
        if options.opt_in and not any(row.role == "opt-in" for row in results.rows):
            raise UsageError(
                "--opt-in gives no row here: keyframe, prepare and cache need --workload clips, fast needs streams or"
                " sequences, cuda needs a GPU, and fixed needs no --workers"
            )
        journal = _journal(results, loaders, sum(videos.values(), [])) if len(fields) > 1 else None  # noqa: RUF017
        if journal and journal.exists() and not options.fresh:
            _resume(results, journal)

        def save() -> None:
            if journal:
                write_whole(journal, results.to_json())

        race = Race(
            launchers,
            scratch,
            Timing(
                options.seconds, options.warmup, options.turn, options.gil_seconds, options.timeout, options.peers_gil
            ),
            options.repeats,
            options.time_limit,
            options.model,
            options.warm_indexes,
            save,
            on_reading,
        )
        try:
            race.run(fields, show_progress=not options.watch)
        except KeyboardInterrupt:
            print("\nInterrupted." + " The same command goes on from here." * bool(journal), file=sys.stderr)
            return results
        results.complete = True
        if not options.warm_indexes:
            _note_repeated_files(results)
        if journal:
            journal.unlink(missing_ok=True)
        return results


def _versions(loaders: Sequence[Loader], launchers: Launchers) -> dict[str, str]:
    apart = {
        each.name: describe_python(launchers.of(each.python).versions, each.name) for each in loaders if each.python
    }
    return {name: version for name, version in installed_versions().items() if name.lower() not in apart} | apart


def encoding_for(case: Case, options: argparse.Namespace) -> Encoding:
    """Return how a case's videos are made: as it says itself, and otherwise as the flags do."""
    size, codec = case.video_size or options.scale, case.numbers.get("video_codec", options.codec)
    if seconds := case.numbers.get("video_seconds"):
        return Encoding(None, options.length or seconds, size, codec, options.keyframes, joined=True)
    return Encoding(options.trim, options.length, size, codec, options.keyframes)


def _videos(
    options: argparse.Namespace, cases: Sequence[Case], scratch: Path
) -> tuple[dict[Encoding, list[BenchVideo]], dict[str, Any]]:
    """Return the videos in each encoding that a case asks for, and the facts about them."""
    videos, about = {}, []
    for encoding in dict.fromkeys(encoding_for(case, options) for case in cases if case.workload != "items"):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        videos[encoding], found = gather(options.videos or [], encoding, options.copies * (not encoding.joined), folder)
        about.append(found)
    return videos, {**about[0], "others": about[1:]} if len(about) > 1 else next(iter(about), {})


def _field(
    options: argparse.Namespace,
    case: Case,
    videos: list[BenchVideo],
    loaders: list[Loader],
    results: Results,
    scratch: Path,
) -> list[Contestant]:
    """Return all that run in one case."""
    builder = WorkloadBuilder(case, videos, results.settings["device"], options.seed)
    if case.workload == "items":
        return [enter(loader, builder) for loader in ITEM_LOADERS]
    short = len(videos) - len(builder.usable())
    note = f"Videos too short for one clip of {case.contest} were left out of it: {short}."
    if short and note not in results.notes:
        results.notes.append(note)
    # Copies would only make the limit open files, which is no part of bare decoding.
    bare = replace(builder, sources=[video._replace(path=video.origin) for video in videos])
    if options.against:
        loaders = [
            *loaders,
            replace(packaged("threads"), name=OTHER_RELEASE, role="opt-in", ours=False, python=options.against),
        ]
    if case.workload == "upload":
        loaders = [replace(loader, function="read_upload") for loader in loaders if loader.reads_uploads]
    elif case.never_seen:
        originals = [video for video in videos if video.path == video.origin]
        builder = replace(builder, sources=originals, copies_folder=Path(tempfile.mkdtemp(dir=scratch)))
    field = [enter(LIMIT, bare), *(enter(loader, builder) for loader in loaders)]
    field += [enter(MODEL_ALONE, builder)] * bool(options.model)
    return field + opt_in_entries(options.opt_in, builder, scratch)


def _note_repeated_files(results: Results) -> None:
    clips = [
        sample.delivered_batches * row.numbers["batch_size"] // row.numbers["clips_per_video"]
        for row in results.rows
        if row.races and "clips_per_video" in row.numbers and "unopened" not in row.numbers
        for sample in row.samples
    ]
    if clips and max(clips) > results.input["files"]:
        results.notes.append(
            f"A run of random clips came back to files that it had opened: --copies {max(clips)} keeps it in one epoch."
        )


def _journal(results: Results, loaders: list[Loader], sources: list[BenchVideo]) -> Path:
    """Return the file that keeps a sweep's runs. Its name changes with anything that would change them."""
    files = [*(loader.place for loader in loaders), *(source.origin for source in sources)]
    stamps = [(file, os.stat(file).st_mtime_ns) for file in files]
    same = [results.machine, results.versions, results.settings, results.input, [r.key for r in results.rows], stamps]
    return cache_folder() / "bench" / "sweeps" / f"{hashlib.sha256(ascii(same).encode()).hexdigest()[:16]}.json"


def _resume(results: Results, journal: Path) -> None:
    with contextlib.suppress(UsageError):  # a journal that can't be read costs only its runs
        earlier = load_results(journal)
        for row, done in zip(results.rows, earlier.rows, strict=True):
            if done.counts:  # a loader that failed gets another try
                row.samples, row.note, row.problem = done.samples, done.note, done.problem
        runs = sum(len(row.samples) for row in results.rows)
        results.notes.append(f"{runs} of the runs come from an interrupted sweep that started at {earlier.started}.")
        print(f"Going on after {runs} runs of an interrupted sweep. --fresh starts it again.", file=sys.stderr)


def _report(results: Results, old: Results | None, options: argparse.Namespace) -> int:
    changes = compare(old, results) if old else None
    lines = changes.lines if changes else []
    text = as_text(results) + "".join(f"\nNote: {note}\n" for note in results.notes)
    text += "".join(f"{line}\n" for line in ["", f"Changes since {options.compare}", *lines]) if changes else ""
    log.info("%s", text)
    writers = {
        "json": results.to_json,
        "csv": lambda: as_csv(results),
        "markdown": lambda: as_markdown(results, lines),
        "html": lambda: as_html(results, lines),
        "svg": lambda: as_svg(results),
    }
    try:
        for name, write in writers.items():
            if path := getattr(options, name):
                write_whole(path, write())
        if not options.load:
            text += _keep(results, options, writers)
    finally:
        print(text, end="", flush=True)
    if not results.complete and not options.load:
        return INTERRUPTED
    # A folder means the loaders in it that are installed.
    harmless = {"listed": ("ok", "not installed", "not supported"), "named": ("ok", "not supported")}
    failed = any(
        row.status not in harmless.get(row.role, ("ok",))
        for row in results.rows
        if row.role not in ("baseline", "limit")
    )
    failed |= not any(row.counts and row.races for row in results.rows)
    return FAILED if failed or (changes and (changes.regressed or not changes.compared)) else 0


def _keep(results: Results, options: argparse.Namespace, writers: Mapping[str, Callable[[], str]]) -> str:
    """Save the results and the page, unless flags have, and return lines that say where they are."""
    folder = cache_folder() / "bench" / "results" / f"{results.started[:19].replace(':', '-')}-{os.getpid()}"
    lines = "\n"
    for name, title in (("json", "Results:"), ("html", "Report:")):
        path = getattr(options, name) or folder / f"bench.{name}"
        try:
            if not getattr(options, name):
                write_whole(path, writers[name]())
            lines += f"{title:<10}{path}\n"
        except OSError as error:
            lines += f"{title:<10}not saved in {folder}: {error.strerror}. Name a place with --out\n"
    return lines


def _show_facts(results: Results) -> None:
    text = "".join(f"{name + ':':<9} {line}\n" for name, line in facts(results).items() if name != "Notes")
    log.info("%s", text)
    print(text, end="", flush=True)


def _device(asked: str, launcher: Launcher) -> tuple[str, list[str]]:
    """Return the device, and what to say of the machine's GPUs."""
    number = int(asked.partition(":")[2] or 0)
    if asked == "cpu":  # a faulty driver is then no obstacle, and isn't even asked
        return "cpu", ["not used"] * has_nvidia_card()
    gpus, problem = launcher.find_gpus(number)
    if problem:
        raise UsageError(
            f"this machine has an NVIDIA GPU, but it can't be used: {problem}. Install a torch that suits the driver"
            " (see nvidia-smi), or pass --device cpu to race without it"
        )
    if asked == "auto" and not gpus:
        return "cpu", gpus
    if number >= len(gpus):
        raise UsageError(f"--device {asked}: torch sees {len(gpus) or 'no'} CUDA device{'s' * (len(gpus) > 1)} here")
    return f"cuda:{number}", gpus


def _check_writable(paths: Sequence[Path]) -> None:
    """Refuse now what would otherwise fail after the whole benchmark."""
    for path in paths:
        existing = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
        if existing.is_dir() == path.exists() or not os.access(existing, os.W_OK):
            raise UsageError(f"{path}: a report can't be written there")


@contextlib.contextmanager
def _logging_to(path: Path | None) -> Iterator[None]:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    handlers[0].setLevel(logging.WARNING)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(path, encoding="utf-8", errors="replace"))
        handlers[1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.setLevel(logging.INFO)
    with contextlib.ExitStack() as stack:
        for handler in handlers:
            log.addHandler(stack.enter_context(contextlib.closing(handler)))
            stack.callback(log.removeHandler, handler)
        yield


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Let a scheduler's SIGTERM keep the results and clean up, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
