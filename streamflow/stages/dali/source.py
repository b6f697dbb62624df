"""The user's own DALI pipeline as a source, read through `DALIGenericIterator` on a thread of ours."""

import itertools
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.feeds import ThreadFeed
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Advice, Cause
from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.stages.device import deliver_from_gpu
from streamflow.video.cuda.ordering import current_gpu, hand_over, on_side_stream

Tensors = dict[str, Any]


class ReaderEpochs(NamedTuple):
    """How the endless flow of samples from a DALI reader divides into epochs."""

    samples: int  # of all shards
    shards: int
    first_shard: int
    sticks_to_shard: bool
    pads: bool
    batch_size: int

    def batches(self, *, drop_last: bool) -> int:
        """Return the batches in an epoch, which is the same number for every shard."""
        if drop_last:
            return self.samples // self.shards // self.batch_size
        return -(-self.samples // (self.shards * self.batch_size))

    def sizes(self, passes: int) -> tuple[int, int]:
        """Return the real samples, and all samples, that the reader gives after so many `passes`."""
        shard = (self.first_shard + (0 if self.sticks_to_shard else passes)) % self.shards
        real = self.samples * (shard + 1) // self.shards - self.samples * shard // self.shards
        return real, self.batches(drop_last=False) * self.batch_size if self.pads else real


class Supply(ProcessBound):
    """Gives DALI pipelines that stand at their start, since one that was left in mid-epoch can't be rewound."""

    def __init__(self, given: Any, reader_name: str | None) -> None:
        self._given = given
        self._reader_name = reader_name
        self._unread: Any = None
        self._epochs: ReaderEpochs | None = None
        self._looked = False
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        # A pipeline has threads from the time it is built, and only a function can make another.
        self.inherited = getattr(self, "_looked", False) and not callable(self._given)
        self._unread, self._lock = None, threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        if not callable(self._given):
            raise UsageError("a DALI pipeline can't be pickled or copied: give dali() a function that builds it")
        return type(self), (self._given, self._reader_name)

    def epochs(self) -> ReaderEpochs | None:
        """Return None for a pipeline with no reader, whose epoch ends when its external source does."""
        with self._lock:
            if not self._looked:
                self._unread = self._make() if callable(self._given) else self._given
                self._epochs, self._looked = _reader_epochs(self._unread, self._reader_name), True
            return self._epochs

    def take(self, epoch: int) -> Any:
        with self._lock:
            if self.inherited:
                raise UsageError(
                    "this DALI pipeline was built before the process was forked. Give dali() a function that builds it"
                )
            self.epochs()
            unread, self._unread = self._unread, None
            if unread is not None:
                return unread
            return self._make() if callable(self._given) else _copy(self._given, epoch)

    def _make(self) -> Any:
        import nvidia.dali

        if not isinstance(made := self._given(), nvidia.dali.Pipeline):
            raise UsageError(f"a function with no arguments must return a DALI pipeline, not a {type(made).__name__}")
        return made


def _reader_epochs(pipeline: Any, name: str | None) -> ReaderEpochs | None:
    readers = pipeline.reader_meta()
    if name is None and not readers:
        return None
    if name not in readers and (name is not None or len(readers) > 1):
        raise UsageError(
            f"reader_name must say which reader counts the epoch: one of {sorted(readers)}, not {name!r}. "
            "A reader gets its name from its name= argument"
        )
    meta = readers[name or next(iter(readers))]
    keys = "epoch_size", "number_of_shards", "shard_id", "stick_to_shard", "pad_last_batch"
    return ReaderEpochs._make([*(meta[key] for key in keys), pipeline.max_batch_size])


def _copy(pipeline: Any, epoch: int) -> Any:
    import nvidia.dali

    # Its own seed would repeat the first epoch's shuffle after every `break`.
    seed = int(random.Random(f"{pipeline.seed}/{epoch}").random() * 2**31)
    settings = "num_threads", "device_id", "prefetch_queue_depth", "exec_pipelined", "exec_async", "exec_dynamic"
    if b"ExternalSource" in (recipe := pipeline.serialize()):  # the copy would have nothing to feed it
        raise UsageError(
            "this DALI pipeline has been read before, and one with an external source can't be started again. "
            "Give dali() a function that builds the pipeline"
        )
    options = {key: getattr(pipeline, key) for key in settings}
    return nvidia.dali.Pipeline.deserialize(recipe, batch_size=pipeline.max_batch_size, seed=seed, **options)


@dataclass(frozen=True, eq=False)
class DaliSource(Stage):
    kind = "dali"
    is_source = True

    supply: Supply
    outputs: tuple[str | None, ...]
    drop_last: bool

    def describe(self, spec: Spec) -> Spec:
        reason = "the position of your own DALI pipeline is DALI's. Use clips() with dali() after batch()"
        return spec.but(count=self._count, unresumable=reason)

    def build(self, context: StageContext) -> list[Step]:
        deliver_from_gpu(context)
        context.counters.advice = lambda stage, _: Advice(Cause.SOURCE, stage.name)
        device = current_gpu()
        return [ThreadFeed(context, lambda: self._envelopes(context, device), "the DALI pipeline")]

    def _count(self) -> int:
        if (epochs := self.supply.epochs()) is None:
            raise TypeError("this pipeline has no length: its DALI pipeline has no reader")
        return epochs.batches(drop_last=self.drop_last)

    def _envelopes(self, context: StageContext, device: int | None) -> Iterator[Envelope | None]:
        if device is not None:  # a pipeline with no device_id takes the current one, which in a new thread is 0
            import torch

            torch.cuda.set_device(device)
        # It is put back only at the end of an epoch, so the next run never finds one that is half read.
        between_epochs: list[_Flow] = context.run.resources.keep("DALI iterator", list)
        flow = between_epochs.pop() if between_epochs else _Flow(self.supply.take(context.output.epoch), self.outputs)
        epochs, positions = self.supply.epochs(), itertools.count()
        for batch in flow.read_pass(epochs, self.drop_last) if epochs else flow.read_to_end(self.drop_last):
            yield None if batch is None else Envelope(None, next(positions), time.monotonic()).carry(batch)
        between_epochs.append(flow)


class _Flow(ProcessBound):
    """The samples of a DALI pipeline, cut into batches here.

    The iterator's own epochs fill the last batch with repeats, or start shifted unless the reader pads.
    """

    def __init__(self, pipeline: Any, outputs: tuple[str | None, ...]) -> None:
        import torch
        from nvidia.dali.plugin.pytorch import DALIGenericIterator

        self._pipeline = pipeline  # before anything can fail, so that a forked child never frees it
        pipeline.build()
        self._batch_size = pipeline.max_batch_size
        self._outputs = outputs
        self._device = torch.device("cpu") if pipeline.device_id is None else torch.device("cuda", pipeline.device_id)
        if pipeline.num_outputs not in (None, len(outputs)):
            raise UsageError(f"the DALI pipeline has {pipeline.num_outputs} outputs, but outputs is {list(outputs)}")
        self._iterator = DALIGenericIterator(pipeline, list(range(len(outputs))), prepare_first_batch=False)
        self._rest: Tensors = {}
        self._passes = 0

    def read_pass(self, epochs: ReaderEpochs, drop_last: bool) -> Iterator[Tensors | None]:
        real, left = epochs.sizes(self._passes)
        for number in range(epochs.batches(drop_last=drop_last)):
            size = min(self._batch_size, real - number * self._batch_size)
            left -= size
            yield self._take(size)
        while left:
            self._take(size := min(left, self._batch_size))
            left -= size
            yield None
        self._passes += 1

    def read_to_end(self, drop_last: bool) -> Iterator[Tensors | None]:
        while batch := self._next():
            yield None if drop_last and _length(batch) < self._batch_size else batch
        self._iterator.reset()

    def _take(self, count: int) -> Tensors:
        import torch

        held = self._rest
        while not held or _length(held) < count:
            if not (more := self._next()):
                raise UsageError("an external source of the DALI pipeline ended before its reader's epoch did")
            held = {name: torch.cat([held[name], more[name]]) for name in more} if held else more
        self._rest = {name: tensor[count:] for name, tensor in held.items()} if _length(held) > count else {}
        return {name: tensor[:count] for name, tensor in held.items()}

    def _next(self) -> Tensors:
        with on_side_stream(self._device, "DALI"):
            (tensors,) = next(self._iterator, [None])
            named = {name: tensors[at] for at, name in enumerate(self._outputs) if tensors and name is not None}
            # DALI would reuse its GPU memory without waiting for the consumer's stream. Torch's allocator waits.
            owned: Tensors = {name: tensor.clone() if tensor.is_cuda else tensor for name, tensor in named.items()}
            return hand_over(owned)  # type: ignore[no-any-return]


def _length(batch: Tensors) -> int:
    return len(next(iter(batch.values())))
