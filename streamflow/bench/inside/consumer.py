"""Inside a run's process: build the loader, and take its batches until told to finish. The command does the timing."""

import contextlib
import itertools
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .delivery import FrameReceiver, ItemReceiver, Receiver, WrongBatchError
from .delivery_log import BUILD_AT, DELIVERED, FINISH, HEADER, STEPPING, DeliveryLog
from .importing import import_place
from .spec import RunResult, RunSpec, read_pickle
from .workload import ItemWorkload, Workload

_TO_INSTALL = {"cv2": "opencv-python-headless", "decord": "decord2", "nvidia": "nvidia-dali-cuda120"}
_TO_INSTALL |= {name: name for name in ("kohakuclip", "spdl", "torchcodec", "webdataset")}


def consume(folder: Path) -> None:
    """Do the run that `folder` specifies, and leave its result there. The clean-up may then hang without harm."""
    spec: RunSpec = read_pickle(folder / "spec")
    result = RunResult()
    with contextlib.ExitStack() as clean_up:
        try:
            _run(spec, folder, result, clean_up)
        except WrongBatchError as error:
            result.status, result.problem = "wrong frames", str(error)
        except BaseException as error:
            traceback.print_exc()
            result.status, result.problem = _failure(error)
        (folder / "result.new").write_bytes(pickle.dumps(result))
        os.replace(folder / "result.new", folder / "result")


def _failure(error: BaseException) -> tuple[str, str]:
    lines = str(error).strip().splitlines()
    relayed = any("Traceback (most recent call last)" in line for line in lines)  # from a worker process
    problem = lines[-1] if relayed else ": ".join([type(error).__name__, *lines[:1]])
    if isinstance(error, ModuleNotFoundError):
        package = _TO_INSTALL.get((error.name or "").partition(".")[0])
        return "not installed", f"it needs `pip install {package}`" if package else problem
    if isinstance(error, NotImplementedError) and lines and lines[0].startswith("it "):
        return "not supported", lines[0]
    return "crashed", problem


def _run(spec: RunSpec, folder: Path, result: RunResult, clean_up: contextlib.ExitStack) -> None:
    workload, loader, log = spec.workload, spec.loader, DeliveryLog(folder, spec.batches)
    os.environ["STREAMFLOW_CACHE_DIR"] = spec.warm_cache or str(folder / "cache")
    if spec.device != "cpu":
        import torch

        torch.cuda.set_device(spec.device)
        torch.cuda.synchronize()  # the CUDA context starts off the clock
    module = import_place(loader.place, folder, helpers=spec.helpers)
    build = getattr(module, loader.function, None)
    if not callable(build):
        raise TypeError("the file defines no build(workload)")
    if spec.warm_cache and isinstance(workload, Workload) and "streamflow" in sys.modules:
        from streamflow.video.index.store import load_index

        for path in workload.videos:
            load_index(path)
    step, trainer = (lambda _: time.sleep(spec.step_s)) if spec.step_s else None, None
    if spec.model and isinstance(workload, Workload):
        from streamflow.bench.run.process.model import Trainer

        step = trainer = Trainer(spec.model, workload, folder)
    describe = getattr(module, "describe", None)
    if callable(describe):
        result.note = str(describe(workload))

    log.values[BUILD_AT] = time.monotonic()
    source = uploads(build, workload) if loader.function == "read_upload" else build(workload)
    if spec.export:
        from streamflow.bench.run.metrics import export_from_run

        source = export_from_run(source, loader.name, folder)
    batches, result.made_ahead = iter(source), isinstance(source, list | tuple)
    for closable in (source, batches):
        clean_up.callback(getattr(closable, "close", lambda: None))
    _take_batches(batches, spec.batches, _receiver(spec, folder), step, log, to_the_end=result.made_ahead)
    result.ran_out = not log.values[FINISH]
    if trainer and spec.inference_s:
        result.inference_rate = trainer.inference_rate(spec.inference_s) * spec.batch_units


def uploads(read: Callable[..., Any], workload: Workload) -> Iterator[Any]:
    """Hand `read` one MP4 after another, as a service gets them. A box that players skip makes each a new file."""
    contents = {path: Path(path).read_bytes() for path in workload.videos}
    for size, clip in zip(itertools.count(8), workload.clips):
        content = b"".join([contents[clip.path], size.to_bytes(4), b"free", os.urandom(size - 8)])
        yield read(content, clip.indices, workload)[None]


def _take_batches(
    batches: Iterator[Any],
    most: int,
    receiver: Receiver,
    step: Callable[[Any], None] | None,
    log: DeliveryLog,
    *,
    to_the_end: bool,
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
        if values[FINISH] and not to_the_end:
            break
        if step is not None and values[STEPPING]:
            step(frames)
    receiver.inspect(log.count - 1, last=True)


def _receiver(spec: RunSpec, folder: Path) -> Receiver:
    if spec.loader.role in ("limit", "model", "side"):
        return Receiver()
    if isinstance(spec.workload, ItemWorkload):
        return ItemReceiver(spec.workload)
    return FrameReceiver(spec.workload, folder / "evidence", spec.loader.channels_first)
