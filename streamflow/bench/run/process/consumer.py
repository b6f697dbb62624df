"""Inside a run's process: build the loader, and take its batches until told to finish. The command does the timing."""

import contextlib
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamflow.bench.results import Sample
from streamflow.bench.run.loaders import Loader, import_place
from streamflow.bench.run.process.delivery import FrameReceiver, ItemReceiver, Receiver, WrongBatchError
from streamflow.bench.run.process.delivery_log import BUILD_AT, DELIVERED, FINISH, HEADER, STEPPING, DeliveryLog
from streamflow.bench.workloads.workload import ItemWorkload, Workload
from streamflow.errors import redact
from streamflow.video import load_index


@dataclass(frozen=True)
class RunSpec:
    loader: Loader
    workload: Workload | ItemWorkload
    batches: int
    batch_units: int
    step_s: float = 0.0
    model: str | None = None
    inference_s: float = 0.0  # for how long to time the model's forward pass, at the end
    export: bool = False
    period: int = 1  # a loader may deliver this many batches in one burst, so timing starts and ends between them
    warm_cache: Path | None = None  # a cache folder that the runs share, in place of an empty one each


@dataclass
class RunResult:
    status: str = "ok"
    problem: str = ""
    note: str = ""
    sample: Sample | None = None
    ran_out: bool = False  # the list of clips was too short
    inference_rate: float | None = None


def consume(folder: Path) -> None:
    """Do the run that `folder` specifies, and leave its result there. The clean-up may then hang without harm."""
    spec: RunSpec = pickle.loads((folder / "spec").read_bytes())
    result = RunResult()
    with contextlib.ExitStack() as clean_up:
        try:
            _run(spec, folder, result, clean_up)
        except WrongBatchError as error:
            result.status, result.problem = "wrong frames", str(error)
        except BaseException as error:
            traceback.print_exc()
            absent = isinstance(error, ModuleNotFoundError)
            result.status = "not installed" if absent else "crashed"
            lines = redact(str(error)).strip().splitlines()
            relayed = any("Traceback (most recent call last)" in line for line in lines)  # from a worker process
            result.problem = (lines[-1] if relayed else ": ".join([type(error).__name__, *lines[:1]]))[:300]
        (folder / "result.new").write_bytes(pickle.dumps(result))
        os.replace(folder / "result.new", folder / "result")


def _run(spec: RunSpec, folder: Path, result: RunResult, clean_up: contextlib.ExitStack) -> None:
    workload, loader, log = spec.workload, spec.loader, DeliveryLog(folder, spec.batches)
    os.environ["STREAMFLOW_CACHE_DIR"] = str(spec.warm_cache or folder / "cache")
    if spec.warm_cache and isinstance(workload, Workload):
        for path in workload.videos:
            load_index(path)
    if workload.device != "cpu":
        import torch

        torch.cuda.set_device(workload.device)
        torch.cuda.synchronize()  # the CUDA context starts off the clock
    module = import_place(loader.place, folder)
    build = getattr(module, loader.function, None)
    if not callable(build):
        raise TypeError("the file defines no build(workload)")
    step, trainer = (lambda _: time.sleep(spec.step_s)) if spec.step_s else None, None
    if spec.model and isinstance(workload, Workload):
        from streamflow.bench.run.process.model import Trainer

        step = trainer = Trainer(spec.model, workload, folder)
    describe = getattr(module, "describe", None)
    if callable(describe):
        result.note = str(describe(workload))

    log.values[BUILD_AT] = time.monotonic()
    source = build(workload)
    if spec.export:
        from streamflow.bench.run.metrics import export_from_run

        source = export_from_run(source, loader.name, folder)
    batches = iter(source)
    for closable in (source, batches):
        clean_up.callback(getattr(closable, "close", lambda: None))
    _take_batches(batches, spec.batches, _receiver(spec, folder), step, log)
    result.ran_out = not log.values[FINISH]
    if trainer and spec.inference_s:
        result.inference_rate = trainer.inference_rate(spec.inference_s) * spec.batch_units


def _take_batches(
    batches: Iterator[Any], most: int, receiver: Receiver, step: Callable[[Any], None] | None, log: DeliveryLog
) -> None:
    values, now, next_to_inspect = log.values, time.monotonic, 0
    for number in range(most):
        values[HEADER + 2 * number] = now()
        try:
            frames = receiver.receive(next(batches))
        except StopIteration:
            raise WrongBatchError(f"it stopped after {number} of the workload's {most} batches") from None
        values[HEADER + 2 * number + 1] = now()
        values[DELIVERED] = number + 1
        if number == next_to_inspect:
            next_to_inspect = receiver.inspect(number)
        if values[FINISH]:
            break
        if step is not None and values[STEPPING]:
            step(frames)
    receiver.inspect(log.count - 1, last=True)


def _receiver(spec: RunSpec, folder: Path) -> Receiver:
    if spec.loader.role in ("limit", "model"):
        return Receiver()
    if isinstance(spec.workload, ItemWorkload):
        return ItemReceiver(spec.workload)
    return FrameReceiver(spec.workload, folder / "evidence")
