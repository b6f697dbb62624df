"""How fast batches reach a GPU, and what copying them costs: `python -m streamflow.bench.gpu`."""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import streamflow as sf
from streamflow.bench.machine import describe_machine, installed_versions
from streamflow.bench.workloads.videos import Encoding, gather, with_copies

_SIZES = ((454, 256), (1280, 720), (1920, 1080))
_FRAMES, _SIDE, _BATCH = 16, 224, 8
_FILES = 32
_MATRIX = 4096  # the side of the matrices whose products stand in for training
_PRODUCTS = 50  # in one step


class Pace(NamedTuple):
    frames: float  # a second
    cores: float
    steps: float  # a second, of training beside it


class Training:
    """Keeps the GPU's default stream busy, as a model that is never short of data would."""

    def __init__(self) -> None:
        self.steps = 0
        self._matrix = torch.randn(_MATRIX, _MATRIX, device="cuda", dtype=torch.float16)

    def step(self) -> None:
        for _ in range(_PRODUCTS):
            torch.mm(self._matrix, self._matrix)
        done = torch.cuda.Event(blocking=True)
        done.record()
        done.synchronize()
        self.steps += 1

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        def train() -> None:
            while not stop.is_set():
                self.step()

        stop, thread = threading.Event(), threading.Thread(target=train)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def loader(paths: list[str], entries: int, sampling: Any) -> sf.Pipeline:
    # With a group for each entry no two clips share a pass, as in a real dataset.
    videos = list(itertools.islice(itertools.cycle(paths), entries))
    source = sf.clips(videos, _FRAMES, sampling=sampling, group_size=1, seed=1)
    return source | sf.decode() | sf.resize(_SIDE, _SIDE) | sf.batch(_BATCH) | sf.to_device("cuda")


def read_epoch(pipeline: sf.Pipeline, training: Training) -> tuple[float, Pace]:
    """Return the seconds that one epoch takes, from its start, and its pace."""
    began, cpu_began, steps = time.perf_counter(), time.process_time(), training.steps
    frames = sum(batch.valid.numel() for batch in pipeline)
    seconds = time.perf_counter() - began
    return seconds, Pace(
        frames / seconds, (time.process_time() - cpu_began) / seconds, (training.steps - steps) / seconds
    )


def measure(paths: list[str], sampling: str, training: Training, options: argparse.Namespace) -> list[Pace]:
    """Return the pace of each round."""
    entries = _FILES // 2 if sampling == "sequential" else 4 * _FILES
    trial = loader(paths, entries, sampling)
    seconds = min(read_epoch(trial, training)[0] for _ in range(2))  # the first makes the indexes
    pipeline = loader(paths, max(entries, round(entries * options.seconds / seconds)), sampling)
    return [read_epoch(pipeline, training)[1] for _ in range(options.rounds)]


def milliseconds_a_step(batches: Iterable[Any], training: Training) -> float:
    ends = []
    for batch in batches:
        torch.as_tensor(batch).to("cuda")
        training.step()
        ends.append(time.perf_counter())
    return 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def print_copying(training: Training) -> None:
    batch = np.random.default_rng(0).integers(0, 256, (_BATCH, _FRAMES, _SIDE, _SIDE, 3), np.uint8)
    ways: dict[str, Iterable[Any]] = {
        "on the GPU already": [torch.from_numpy(batch).to("cuda")] * 40,
        '.to("cuda") in the loop': [batch] * 40,
        "to_device()": sf.source([batch] * 40) | sf.to_device("cuda"),
    }
    rounds = [{name: milliseconds_a_step(batches, training) for name, batches in ways.items()} for _ in range(3)]
    print(f"\nms for a training step with a batch of {batch.nbytes / 1e6:.0f} MB")
    for name in ways:
        print(f"{name:26}{statistics.median(each[name] for each in rounds):7.2f}")


def _cell(paces: list[Pace], steps_alone: float | None) -> str:
    frames, cores, steps = map(statistics.median, zip(*paces, strict=True))
    spread = (max(paces).frames - min(paces).frames) / 2 / frames
    training = f"{steps / steps_alone:.0%}" if steps_alone else ""
    return f"{frames:10,.0f}{f'±{spread:.0%}':>6}{cores:7.1f}{training:>10}"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.gpu", description=__doc__)
    parser.add_argument("videos", nargs="*", help="files or folders (default: a generated sample in three sizes)")
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long each round is")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not 0 < options.seconds < 3600:
        parser.error("--rounds must be 1 or more, and --seconds above 0 and under an hour")
    return options


def _datasets(names: list[str], scratch: Path) -> Iterator[tuple[str, list[str]]]:
    if names:
        yield "your videos", [video.path for video in gather(names, Encoding(), _FILES, scratch)[0]]
    for width, height in () if names else _SIZES:
        (folder := scratch / str(height)).mkdir()
        videos, _ = gather([], Encoding(scale=(width, height)), 0, folder)
        yield f"{width}×{height}", [video.path for video in with_copies(videos[:1], _FILES, folder)]


def _run(options: argparse.Namespace, scratch: Path) -> None:
    if not torch.cuda.is_available():
        raise sf.UsageError(f"this needs a GPU, and torch {torch.__version__} can use none here")
    facts = describe_machine([torch.cuda.get_device_name()]) | installed_versions()
    print(", ".join(f"{key}: {value}" for key, value in facts.items()))
    print(f"Clips of {_FRAMES} frames, resized to {_SIDE}×{_SIDE}, in batches of {_BATCH} on the GPU.")
    print("'training' is the speed of matrix products that run meanwhile, against theirs alone.\n")
    training = Training()
    steps_alone = 1000 / milliseconds_a_step([torch.zeros(1, device="cuda")] * 100, training)
    print(f"{'':34}{'frames/s':>10}{'':6}{'cores':>7}{'training':>10}")
    cases = (("in order", "sequential", False), ("random", "random", False), ("random, GPU busy", "random", True))
    for name, paths in _datasets(options.videos, scratch):
        for title, sampling, busy in cases:
            with training.going_on() if busy else contextlib.nullcontext():
                paces = measure(paths, sampling, training, options)
            print(f"{name:14}{title:20}{_cell(paces, steps_alone if busy else None)}", flush=True)
    print_copying(training)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _run(options, Path(scratch))
    except sf.StreamflowError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
