"""DALI operators on our batches, which reach them through `fn.external_source`."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.forks import ForkGuard
from streamflow.items import Array, Batch, arrange, as_tensor, is_array
from streamflow.stages.batch.collate import ROW_MAJOR
from streamflow.stages.dali.slicing import exact_frame_steps
from streamflow.stages.device import deliver_from_gpu, resolve_device
from streamflow.system import usable_cores
from streamflow.video.cuda.ordering import on_default_stream

_FRAMES = "frames"
_INPUT = "streamflow_input"
_SAMPLE_LAYOUTS = {5: "FHWC", 4: "HWC"}  # by the axes of a batch


@dataclass(frozen=True, eq=False)
class DaliGraph(Stage):
    kind = "dali"

    graph: Callable[[Any], Any]
    outputs: tuple[str | None, ...] | None
    threads: int | None

    def describe(self, spec: Spec) -> Spec:
        if spec.batch is None and spec.item is not object:
            raise self.refuse("DALI works on whole batches, so it goes after batch()")
        return spec

    def build(self, context: StageContext) -> list[Step]:
        deliver_from_gpu(context)
        size = context.input.batch.size if context.input.batch else 1
        return [WorkerStep(context, _RunGraph(self, size, resolve_device("auto")), jobs_per_worker=2)]


class _GraphOutput(NamedTuple):
    data: Any  # a tensor, or a list of them if the samples differ in shape
    layout: str | None  # in our letters, if it holds frames


class _Built(NamedTuple):
    pipeline: Any
    names: list[str]
    accepts: tuple[Any, ...]


class _RunGraph(Work):
    label = "the DALI graph"
    random = True

    def __init__(self, stage: DaliGraph, batch_size: int, device: Any) -> None:
        self._stage = stage
        self._batch_size = batch_size
        self._device = device
        self._built: _Built | None = None

    def run(self, task: Task) -> Any:
        item = task.value
        if isinstance(item, Batch):
            frames = arrange(item.frames, item.layout, ROW_MAJOR)
            # The videos make the seed differ from rank to rank.
            return _merge(item, self._compute(frames, f"{task.seed}/{item.video_ids.tolist()}"))
        if not is_array(item) or not item.ndim:
            raise UsageError(f"dali() takes a Batch or an array, not a {type(item).__name__}")
        results = {name: output.data for name, output in self._compute(item, task.seed).items()}
        return results[_FRAMES] if self._stage.outputs is None and list(results) == [_FRAMES] else results

    def close(self) -> None:
        self._built = None

    def _compute(self, array: Array, seed: str) -> dict[str, _GraphOutput]:
        frames = as_tensor(array)
        device = frames.device if frames.is_cuda else self._device
        # An error leaves a DALI pipeline unusable, so it is kept only after a good run.
        built, self._built = self._built, None
        self._batch_size = max(self._batch_size, len(frames))
        accepts = self._batch_size, frames.device, frames.dtype, frames.ndim
        if built is None or built.accepts != accepts:
            built = _Built(*self._build(frames, device, seed), accepts)
        _guard = ForkGuard(built.pipeline)
        with on_default_stream(device, wait=True):
            frames = frames.contiguous()
        # DALI reads on streams of its own, so the input must be complete by now.
        with on_default_stream(device, wait=True):
            *results, _ = built.pipeline.run(**{_INPUT: frames if frames.is_cuda else frames.numpy()})
            outputs = {name: _to_torch(result, frames) for name, result in zip(built.names, results, strict=True)}
        self._built = built
        return outputs

    def _build(self, frames: Any, device: Any, seed: str) -> tuple[Any, list[str]]:
        from nvidia.dali import Pipeline, fn

        # At a depth of 1 each input gives its own output at once. Our queues do the prefetching.
        pipeline = Pipeline(
            batch_size=self._batch_size,
            num_threads=self._stage.threads or usable_cores(),
            device_id=device.index if device.type == "cuda" else None,
            seed=int(random.Random(seed).random() * 2**31),
            prefetch_queue_depth=1,
        )
        _guard = ForkGuard(pipeline)
        with pipeline:
            place, layout = "gpu" if frames.is_cuda else "cpu", _SAMPLE_LAYOUTS.get(frames.ndim)
            node = fn.external_source(name=_INPUT, device=place, layout=layout, no_copy=True)
            with exact_frame_steps(node):
                nodes = _name_nodes(self._stage.graph(node), self._stage.outputs)
            # The last output keeps DALI from pruning an input that the graph doesn't use, and then refusing its data.
            pipeline.set_outputs(*nodes.values(), node.shape())
        pipeline.build()
        return pipeline, list(nodes)


def _lay_out(output: _GraphOutput, layout: str) -> Any:
    return arrange(output.data, output.layout or ROW_MAJOR, layout).contiguous()


def _name_nodes(returned: Any, names: tuple[str | None, ...] | None) -> dict[str, Any]:
    from nvidia.dali.data_node import DataNode

    if isinstance(returned, Mapping):
        if missing := [name for name in names or () if name is not None and name not in returned]:
            raise UsageError(f"the graph returns {list(returned)}, so there is no output {missing[0]!r}")
        nodes = {name: returned[name] for name in names or returned if name is not None}
    else:
        parts = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(parts) != len(names or [_FRAMES]):
            raise UsageError(f"the graph returns {len(parts)} nodes, so outputs must be {len(parts)} names or None")
        nodes = {name: node for name, node in zip(names or [_FRAMES], parts, strict=True) if name is not None}
    if not nodes or not all(isinstance(node, DataNode) for node in nodes.values()):
        raise UsageError(f"the graph must return a DALI node, or a tuple or dict of them, not {returned!r}")
    return nodes


def _to_torch(samples: Any, source: Any) -> _GraphOutput:
    import torch
    from torch.utils.dlpack import from_dlpack

    def own(tensor: Any) -> Any:
        shared = from_dlpack(tensor)
        # DALI would reuse its GPU memory without waiting for the consumer's stream, and we would reuse the input's.
        borrowed = shared.is_cuda or 0 <= shared.data_ptr() - source.data_ptr() < source.nbytes
        return shared.clone() if borrowed else shared

    if len(set(samples.shape())) > 1:
        return _GraphOutput([own(sample) for sample in samples], None)
    data = own(samples.as_tensor()) if samples.is_dense_tensor() else torch.stack([own(sample) for sample in samples])
    layout = "B" + samples.layout().replace("F", "T")
    return _GraphOutput(data, layout if sorted(layout) == sorted(ROW_MAJOR) else None)


def _merge(batch: Batch, outputs: dict[str, _GraphOutput]) -> Batch:
    """Return `batch` with the outputs in it. A layout that `batch()` was given holds; otherwise the graph's does."""
    frames, layout = batch.frames, batch.layout
    if (main := outputs.pop(_FRAMES, None)) is not None:
        _check_frames(main, batch.valid.shape[1])
        layout = (main.layout or layout) if layout == ROW_MAJOR else layout
        frames = _lay_out(main, layout)
    kept = {key: batch.extras[key] for key in batch.pathways if key not in outputs}
    for key, pathway in kept.items():
        absent = "T" * (pathway.ndim == 4)  # in a still
        kept[key] = arrange(pathway, batch.layout.replace(absent, ""), layout.replace(absent, ""))
    made = {key: _lay_out(output, layout) for key, output in outputs.items() if output.layout}
    extras = batch.extras | {key: output.data for key, output in outputs.items()} | kept | made
    return batch.replace(frames=frames, extras=extras, layout=layout, pathways=(*kept, *made))


def _check_frames(output: _GraphOutput, count: int) -> None:
    if isinstance(output.data, list):
        raise UsageError('the clips of the output "frames" differ in size: end the graph with a crop or a fixed resize')
    if output.data.ndim != len(ROW_MAJOR) or output.data.shape[(output.layout or ROW_MAJOR).index("T")] != count:
        raise UsageError(
            f'the output "frames" must hold the {count} frames of each clip that `times` and `valid` describe, but is '
            f"{list(output.data.shape)}. Give it another name in outputs, and it goes to `extras`"
        )
