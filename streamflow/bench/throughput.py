"""How fast a model runs on a loader's batches, measured by `torch.utils.ThroughputBenchmark`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.throughput_benchmark import ThroughputBenchmark

from streamflow.errors import StreamflowError, UsageError


@dataclass(frozen=True)
class ThroughputStats:
    iterations: int
    threads: int
    latency_ms: float  # the mean of one call
    batches_per_second: float  # of all threads together

    def __str__(self) -> str:
        calls = f"{self.iterations} calls from {self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.batches_per_second:.1f} batches/s, {self.latency_ms:.3f} ms a call ({calls})"


class ModelThroughput:
    """Times `model` on the first `max_batches` batches of a loader, without gradients.

    It wraps `torch.utils.ThroughputBenchmark`: `ModelThroughput(model).run(loader).batches_per_second`.

    Args:
        model: The module to time. It is in evaluation mode meanwhile.
        threads: How many call it at once.
        warmup: The calls of each thread before the clock starts.
        iterations: The timed calls of all threads together.
        max_batches: How many batches are kept as its inputs.
        transform: Turns a batch into the model's input, or into a tuple of inputs. Without it the input is a batch's
            `frames`, the first of a tuple or list, or the batch itself.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        threads: int = 1,
        warmup: int = 10,
        iterations: int = 100,
        max_batches: int = 10,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"model must be a torch module, not {type(model).__name__}")
        least = {"threads": (threads, 1), "warmup": (warmup, 0), "iterations": (iterations, 1)}
        for name, (value, lowest) in {**least, "max_batches": (max_batches, 1)}.items():
            if not isinstance(value, int) or value < lowest:
                raise UsageError(f"{name} must be a whole number, {lowest} or more, not {value!r}")
        self._model, self._transform, self._max_batches = model, transform or _model_input, max_batches
        self._threads, self._warmup, self._iterations = threads, warmup, iterations
        self._stats: ThroughputStats | None = None

    @property
    def stats(self) -> ThroughputStats:
        """The result of the last measurement."""
        if self._stats is None:
            raise UsageError("nothing is measured yet: call run(loader), or run an engine inside attach(engine)")
        return self._stats

    def run(self, loader: Iterable[Any]) -> ThroughputStats:
        """Take batches from `loader`, then time the model on them.

        Args:
            loader: A pipeline, or any iterable of batches.

        Returns:
            The figures `batches_per_second`, `latency_ms`, `iterations` and `threads`.
        """
        batches = iter(loader)
        inputs = [self._inputs(batch) for batch in itertools.islice(batches, self._max_batches)]
        if batches is not loader and hasattr(batches, "close"):
            batches.close()  # or its prefetching would compete with the model
        del batches
        return self._measure(inputs)

    @contextlib.contextmanager
    def attach(self, engine: Any) -> Iterator[Self]:
        """Inside this block, an ignite `Engine` keeps its first batches, and times the model when its run ends.

        Args:
            engine: The engine. After `with meter.attach(engine): engine.run(loader)`, the result is `meter.stats`.
        """
        from ignite.engine import Events

        inputs: list[tuple[Any, ...]] = []

        def keep(engine: Any) -> None:
            if len(inputs) < self._max_batches:
                inputs.append(self._inputs(engine.state.batch))

        def measure(engine: Any) -> None:
            if inputs:
                self._measure(inputs)
                inputs.clear()

        with (
            engine.add_event_handler(Events.ITERATION_STARTED, keep),
            engine.add_event_handler(Events.COMPLETED, measure),
        ):
            yield self
        measure(engine)  # a run that was interrupted never completes

    def _inputs(self, batch: Any) -> tuple[Any, ...]:
        made = self._transform(batch)
        return tuple(map(_own_copy, made if isinstance(made, tuple) else (made,)))

    def _measure(self, inputs: list[tuple[Any, ...]]) -> ThroughputStats:
        if not inputs:
            raise UsageError("the loader gave no batch")
        values = [*self._model.parameters(), *self._model.buffers(), *tree_leaves(inputs)]
        on_gpu = [value for value in values if isinstance(value, torch.Tensor) and value.is_cuda]
        gpus = list(dict.fromkeys(value.device for value in on_gpu))
        guarded = _Guarded(self._model, gpus)
        # A script module is called without the GIL, which is what several threads are meant to show.
        scripted = isinstance(self._model, torch.jit.ScriptModule) and not gpus
        benchmark = ThroughputBenchmark(self._model if scripted else guarded)
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()  # so that running statistics stay as they are
        try:
            with torch.no_grad():
                for arguments in inputs:
                    self._model(*arguments)  # an error in the benchmark's own threads would abort the process
                    benchmark.add_input(*arguments)
                result = benchmark.benchmark(self._threads, self._warmup, self._iterations)
        finally:
            for module, training in modes:
                module.training = training
        if guarded.error:
            raise StreamflowError(f"the model failed while it was being timed: {guarded.error!r}") from guarded.error
        self._stats = ThroughputStats(result.num_iters, self._threads, result.latency_avg_ms, result.iters_per_second)
        return self._stats


class _Guarded(torch.nn.Module):
    """Adds what the benchmark lacks: it survives an error, and waits for the GPUs that the model uses."""

    def __init__(self, model: torch.nn.Module, gpus: list[torch.device]) -> None:
        super().__init__()
        self.model, self.gpus = model, gpus
        self.error: BaseException | None = None

    def forward(self, *arguments: Any) -> None:
        try:
            if self.error is None:
                # The benchmark's threads are new, so their current device would be 0.
                with torch.no_grad(), torch.cuda.device(self.gpus[0]) if self.gpus else contextlib.nullcontext():
                    self.model(*arguments)
                for gpu in self.gpus:
                    torch.cuda.current_stream(gpu).synchronize()
        except BaseException as error:
            self.error = error


def _model_input(batch: Any) -> Any:
    if isinstance(batch, dict) and "frames" in batch:
        return batch["frames"]
    return batch[0] if isinstance(batch, tuple | list) else getattr(batch, "frames", batch)


def _own_copy(value: Any) -> Any:
    """Copy arrays, since a loader may write its next batch into the same buffer."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
