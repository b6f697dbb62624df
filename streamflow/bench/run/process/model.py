"""The real step of `--model`: forward, backward and an update on each batch."""

import inspect
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from streamflow.bench.inside.importing import import_place
from streamflow.bench.inside.workload import Workload
from streamflow.bench.throughput import ModelThroughput
from streamflow.items import arrange


def small_video_net(workload: Workload) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(workload.frame_shape[2], 16, (1, 4, 4), stride=(1, 4, 4)),
        nn.ReLU(),
        nn.Conv3d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv3d(32, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


class Trainer:
    """Calls the user's own step, or trains a module on float clips [B, C, T, H, W]."""

    def __init__(self, model: str, workload: Workload, scratch: Path) -> None:
        file, _, function = model.rpartition(":")
        make = getattr(import_place(file, scratch, "benchmarked_model"), function) if file else small_video_net
        self.workload = workload
        self.model = make(workload) if inspect.signature(make).parameters else make()  # type: ignore[call-arg]
        if not callable(self.model):
            raise TypeError(f"{function}() must return a torch module or a step function, not {self.model!r}")
        self.optimizer = None
        if isinstance(self.model, nn.Module):
            self.model.to(workload.device)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-5)
        self.batch = next(one_batch_forever(workload))
        for _ in range(2):  # the first steps allocate memory and choose kernels
            self(self.batch)

    def __call__(self, frames: Any) -> None:
        if self.optimizer is None:
            self.model(torch.as_tensor(frames))
        else:
            self.optimizer.zero_grad()
            self.model(self._as_input(frames)).float().square().mean().backward()
            self.optimizer.step()
        if self.workload.device != "cpu":
            torch.cuda.current_stream(self.workload.device).synchronize()  # or the step would be counted as waiting

    def _as_input(self, frames: Any) -> torch.Tensor:
        clips: torch.Tensor = arrange(torch.as_tensor(frames), self.workload.layout, "BCTHW")
        return clips.float().div_(255)

    def inference_rate(self, seconds: float) -> float:
        """Return the batches a second of the module's forward pass, or 0 for a step function."""
        if not isinstance(self.model, nn.Module):
            return 0.0
        self.model.eval()
        start = time.perf_counter()
        with torch.no_grad():
            self.model(self._as_input(self.batch))
        iterations = min(1000, max(3, int(seconds / (time.perf_counter() - start))))
        meter = ModelThroughput(self.model, warmup=1, iterations=iterations, transform=self._as_input)
        return meter.run([self.batch]).batches_per_second


def one_batch_forever(workload: Workload) -> Iterator[torch.Tensor]:
    return itertools.repeat(torch.randint(256, workload.shape, dtype=torch.uint8, device=workload.device))
