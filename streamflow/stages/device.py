"""`to_device`, and how every stage that computes on a GPU hands its results over."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.buffers import Buffers, Bytes
from streamflow.engine.runtime.steps import Apply, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import Array, as_tensor, convert_arrays
from streamflow.stages.checks import need_decoded


def to_device(device: Any = "auto", *, name: str | None = None) -> Pipeline:
    """Turn every array into a torch tensor on `device`. "auto" is the current CUDA device, or else the CPU."""
    resolve_device(device, current=False)
    return Pipeline(ToDevice(device, name=name))


def resolve_device(device: Any, *, current: bool = True) -> Any:
    """Return a `torch.device`. A CUDA device with no number is the calling thread's `current` one."""
    import torch

    try:
        found = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device that torch can use here: {error}") from None
    if found.type != "cuda":
        return found
    if (found.index or 0) >= torch.cuda.device_count():
        raise UsageError(f'torch sees {torch.cuda.device_count()} CUDA devices, so not {device!r}. "auto" always works')
    return torch.device("cuda", torch.cuda.current_device()) if current and found.index is None else found


class SideStream:
    """A CUDA stream of a stage's own, so that its work overlaps the consumer's."""

    def __init__(self, context: StageContext) -> None:
        self._resources, self._stage = context.run.resources, context.name
        if _mark_as_used not in context.run.on_delivery:
            context.run.on_delivery.append(_mark_as_used)

    @contextlib.contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Queue the block's work on this stream, and wait for it, so that any stream may read the results."""
        import torch

        if device.type != "cuda":
            yield
            return
        stream = self._resources.keep(f"stream of {self._stage} on {device}", lambda: torch.cuda.Stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            try:
                yield
            finally:
                # The inputs, pinned buffers among them, are free for reuse only once this event has fired.
                done = torch.cuda.Event(blocking=True)
                done.record(stream)
                done.synchronize()


def _mark_as_used(item: Any) -> None:
    """Keep the allocator from handing a result's memory to a side stream while the consumer's still reads it."""
    torch: Any = sys.modules.get("torch")

    def mark(array: Array) -> Array:
        if getattr(array, "is_cuda", False):
            array.record_stream(torch.cuda.current_stream(array.device))
        return array

    if hasattr(torch, "cuda") and torch.cuda.is_initialized():
        convert_arrays(item, mark)


@dataclass(frozen=True, eq=False)
class ToDevice(Stage):
    kind = "to_device"

    device: Any

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        device = resolve_device(self.device)
        return spec.converted_by(lambda blank: blank.to(device))

    def build(self, context: StageContext) -> list[Step]:
        device = resolve_device(self.device)
        if device.type == "cpu":
            return [Apply(context.counters, lambda item: convert_arrays(item, lambda array: as_tensor(array).cpu()))]
        # One job at a time, since what waits here takes device memory.
        return [WorkerStep(context, _Copy(device, SideStream(context)), jobs_per_worker=1)]

    @property
    def pins_memory(self) -> bool:
        return bool(resolve_device(self.device, current=False).type == "cuda")

    def host_buffers(self) -> Buffers:
        device = resolve_device(self.device)
        return Buffers(lambda size: _pinned(size, device))


def _pinned(size: int, device: Any) -> Bytes:
    import torch

    with torch.cuda.device(device):  # or this thread would set up a context on device 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


class _Copy(Work):
    label = "the copy to the device"

    def __init__(self, device: Any, stream: SideStream) -> None:
        self._device = device
        self._stream = stream

    def run(self, task: Task) -> Any:
        with self._stream.on(self._device):
            return convert_arrays(task.value, self._move)

    def _move(self, array: Array) -> Any:
        tensor, to_cuda = as_tensor(array), self._device.type == "cuda"
        if to_cuda and tensor.is_cpu and not tensor.is_pinned():
            tensor = tensor.contiguous().pin_memory()
        return tensor.to(self._device, non_blocking=to_cuda)
