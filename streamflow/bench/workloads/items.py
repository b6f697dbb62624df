"""Loaders of plain items, with no video, so that only their own overhead is left to measure."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import streamflow as sf
from streamflow.bench.inside.workload import ItemWorkload

COLLATES: dict[str, Callable[[Any], Any]] = {"sum": sum, "concatenate": np.concatenate}
_DISTINCT = 1009  # a prime, so that no batch size makes every batch alike
_MEGABYTE = bytes(1 << 20)


class InMemory:
    def __init__(self, workload: ItemWorkload) -> None:
        self.count = workload.count
        self.values = [number if workload.collate == "sum" else np.full(16, number) for number in range(_DISTINCT)]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.values[index % _DISTINCT]


class ManyAtOnce(InMemory):
    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self.values[index % _DISTINCT] for index in indices]


class Hashing(InMemory):
    def __getitem__(self, index: int) -> Any:
        hashlib.sha256(_MEGABYTE)  # releases the GIL
        return self.values[index % _DISTINCT]


class PurePython(InMemory):
    def __getitem__(self, index: int) -> Any:
        sum(number * number for number in range(10_000))  # holds the GIL
        return self.values[index % _DISTINCT]


DATASETS = {"memory": InMemory, "getitems": ManyAtOnce, "sha256": Hashing, "python": PurePython}


def expected_batch(workload: ItemWorkload, number: int) -> Any:
    items, first = InMemory(workload), number * workload.batch_size
    return COLLATES[workload.collate]([items[index] for index in range(first, first + workload.batch_size)])


def inline(workload: ItemWorkload) -> Iterable[Any]:
    return _ours(workload, executor="inline", workers=1)


def threads(workload: ItemWorkload) -> Iterable[Any]:
    return _ours(workload, executor="thread", workers=workload.workers)


def processes(workload: ItemWorkload) -> Iterable[Any]:
    return _ours(workload, executor="process", workers=workload.workers)


def _ours(workload: ItemWorkload, **options: Any) -> Iterable[Any]:
    dataset = DATASETS[workload.item](workload)
    if isinstance(dataset, ManyAtOnce):
        items = sf.source(dataset, **options)
    else:
        items = sf.source(range(workload.count)) | sf.map(dataset.__getitem__, **options)
    batches: Iterable[Any] = items | sf.batch(workload.batch_size, collate=COLLATES[workload.collate])
    return batches


def data_loader_inline(workload: ItemWorkload) -> Iterable[Any]:
    return data_loader(workload, in_workers=False)


def data_loader(workload: ItemWorkload, in_workers: bool = True) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    dataset: Any = DATASETS[workload.item](workload)
    workers = workload.workers if in_workers else 0
    return DataLoader(dataset, workload.batch_size, num_workers=workers, collate_fn=COLLATES[workload.collate])


def spdl_threads(workload: ItemWorkload) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    dataset = DATASETS[workload.item](workload)
    builder: Any = PipelineBuilder()
    builder = builder.add_source(range(workload.count))
    in_order: dict[str, Any] = {"concurrency": workload.workers, "output_order": "input"}
    if isinstance(dataset, ManyAtOnce):
        builder = builder.aggregate(workload.batch_size).pipe(dataset.__getitems__, **in_order)
    else:
        builder = builder.pipe(dataset.__getitem__, **in_order).aggregate(workload.batch_size)
    collate = COLLATES[workload.collate]
    pipeline = builder.pipe(lambda items: collate(items)).add_sink(2).build(num_threads=workload.workers)
    with pipeline.auto_stop():
        yield from pipeline
