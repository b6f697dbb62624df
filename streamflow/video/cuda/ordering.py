"""The one rule for a GPU: once an item is on a device, all work on it is queued on that device's default stream.

One stream runs its kernels in order, so each sees its whole input, and torch's allocator reuses no memory too early.
Only what brings items to the device uses side streams, to overlap the consumer's work. It is waited for on the host,
and its results go through `hand_over`. A consumer on a stream of its own is joined up by `hand_to_consumer`.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from streamflow.items import Array, as_tensor, convert_arrays


def current_gpu() -> int | None:
    """Return the calling thread's CUDA device, or None if the program has not started CUDA. This doesn't start it."""
    torch: Any = sys.modules.get("torch")
    return torch.cuda.current_device() if hasattr(torch, "cuda") and torch.cuda.is_initialized() else None


@contextlib.contextmanager
def on_default_stream(device: Any, *, wait: bool = False) -> Iterator[None]:
    """Queue the block's work by the rule. With `wait`, the block ends only once that work is done."""
    import torch

    with _on(torch.cuda.default_stream(device), wait) if device.type == "cuda" else contextlib.nullcontext():
        yield


def on_side_stream(device: Any, purpose: str) -> contextlib.AbstractContextManager[None]:
    """Queue the block's work beside the default stream's, and wait for it. It may read nothing that is queued there."""
    return _on(side_stream(device, purpose), wait=True) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def side_stream(device: Any, purpose: str) -> Any:
    import torch

    # Torch keeps a pool of memory for each stream, so there are few. Their short kernels go ahead of the consumer's.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _on(stream: Any, wait: bool) -> Iterator[None]:
    import torch

    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            yield
        finally:
            if wait:  # also after an error: the inputs, pinned buffers among them, are about to be reused
                done = torch.cuda.Event(blocking=True)
                done.record(stream)
                done.synchronize()


def hand_over(value: Any) -> Any:
    """Return what a side stream has made, marked so that its memory is not reused while the default stream reads it."""
    import torch

    for tensor in _cuda_tensors(value):
        tensor.record_stream(torch.cuda.default_stream(tensor.device))
    return value


def hand_to_consumer(device: Any, item: Any) -> None:
    """Order the calling thread's current stream after the work on `item`, which may hide tensors on `device`."""
    if current_gpu() is None:
        return
    import torch

    tensors = _cuda_tensors(item)
    for each in {tensor.device for tensor in tensors} | ({device} - {None}):
        current, default = torch.cuda.current_stream(each), torch.cuda.default_stream(each)
        if current != default:
            current.wait_stream(default)
            for tensor in tensors:
                if tensor.device == each:
                    tensor.record_stream(current)


def copy_to_gpu(value: Any, device: Any) -> Any:
    """Return `value` with each of its arrays as a tensor on the CUDA `device`."""

    def from_host(array: Array) -> Any:
        if not (tensor := as_tensor(array)).is_cpu:
            return tensor
        pinned = tensor if tensor.is_pinned() else tensor.contiguous().pin_memory()
        return hand_over(pinned.to(device, non_blocking=True))

    with on_side_stream(device, "copying"):
        value = convert_arrays(value, from_host)
    with on_default_stream(device):
        return convert_arrays(value, lambda tensor: tensor.to(device))


def _cuda_tensors(value: Any) -> list[Any]:
    arrays: list[Array] = []
    convert_arrays(value, lambda array: arrays.append(array) or array)  # type: ignore[func-returns-value]
    return [array for array in arrays if getattr(array, "is_cuda", False)]
