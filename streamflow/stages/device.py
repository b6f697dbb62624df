"""`to_device`, and what other stages need to put items on a device."""

import functools
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.buffers import Buffers, Bytes, Lease
from streamflow.engine.runtime.steps import Apply, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.scope import Scope
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import as_tensor, convert_arrays, move
from streamflow.stages.checks import need_decoded
from streamflow.video.cuda.ordering import copy_to_gpu, hand_to_consumer, on_default_stream


def to_device(device: Any = "auto", *, name: str | None = None) -> Pipeline:
    """Turn every array into a torch tensor on `device`.

    For a GPU, frames are decoded into pinned memory, and the copy overlaps your training step. Put pixel stages before
    this one. Every later stage runs with that GPU current, on its default stream, so your functions need no
    synchronisation. `times` become float32 on Apple's MPS, which has no float64.

    Args:
        device: A torch device or its name. "auto" is the current CUDA device, or the CPU if there is none.
        name: The stage's name in stats and errors.
    """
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


def scope_of(device: Any) -> Scope | None:
    """Return what makes later stages keep to the rule for work on a GPU."""
    return functools.partial(on_default_stream, device) if device.type == "cuda" else None


def deliver_from_gpu(context: StageContext, device: Any = None) -> None:
    """Let a consumer on any stream read the items, if they turn out to hold CUDA tensors."""
    context.run.on_delivery.append(functools.partial(hand_to_consumer, device))


@dataclass(frozen=True, eq=False)
class ToDevice(Stage):
    kind = "to_device"

    device: Any

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        device = resolve_device(self.device)
        return spec.but(scope=scope_of(device))

    def build(self, context: StageContext) -> list[Step]:
        device = resolve_device(self.device)
        if device.type == "cpu":
            return [Apply(context.counters, lambda item: convert_arrays(item, lambda array: as_tensor(array).cpu()))]
        if device.type == "cuda":
            deliver_from_gpu(context, device)
        # One job at a time, since what waits here takes device memory.
        return [WorkerStep(context, _Copy(device), jobs_per_worker=1)]

    @property
    def pins_memory(self) -> bool:
        return bool(resolve_device(self.device, current=False).type == "cuda")

    def host_buffers(self) -> Buffers:
        return PinnedBuffers(resolve_device(self.device))


class PinnedBuffers(Buffers):
    """Torch rounds each pinned block up to a power of two. Asking for that size makes the pool count all of it."""

    def __init__(self, device: Any) -> None:
        super().__init__(lambda size: _pinned(size, device))

    def lease(self, nbytes: int) -> Lease:
        return super().lease(1 << max(0, nbytes - 1).bit_length())


def _pinned(size: int, device: Any) -> Bytes:
    import torch

    with torch.cuda.device(device):  # or this thread would set up a context on device 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class _Copy(Work):
    label = "the copy to the device"
    always_returns = True

    def __init__(self, device: Any) -> None:
        self._device = device

    def run(self, task: Task) -> Any:
        return move_arrays(task.value, self._device)


def move_arrays(value: Any, device: Any) -> Any:
    if device.type == "cuda":
        return copy_to_gpu(value, device)
    return convert_arrays(value, lambda array: move(array, device))
