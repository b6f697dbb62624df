"""`model`: a torch module, run on frames without gradients."""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import Batch, Clip, as_tensor, convert_arrays, copy_arrays, is_array, split_rows
from streamflow.stages.checks import need_decoded
from streamflow.stages.device import deliver_from_gpu, move_arrays
from streamflow.stages.user.advice import offer_model_advice
from streamflow.stages.user.functions import is_async
from streamflow.stages.user.rows import take_rows
from streamflow.stages.user.skipping import OnError, SkippingStep, SkippingWork, check_on_error, describe_skips
from streamflow.video.cuda.ordering import on_default_stream


def model(
    module: Callable[[Any], Any],
    *,
    key: str = "result",
    when: Callable[[Any], Any] | None = None,
    on_error: OnError = "raise",
    name: str | None = None,
) -> Pipeline:
    """Run a torch module on the frames, without gradients and on a thread, and put what it gives in `extras[key]`.

    The frames are moved to the module's device. An item that is not a `Batch` or a `Clip` is replaced by the result.
    Results are ordinary tensors with memory of their own: you may change them in place or train a head on them, and
    a compiled model that reuses its output can't overwrite those that wait in a queue.

    Args:
        module: A torch module, which is switched to `eval()`, or any function of a tensor.
        key: Where in `extras` the result goes.
        when: Runs the module only on the clips for which `when(clip)` is true. The result of the others is None, and
            that of a batch is a list.
        on_error: With "skip", a clip on which the module raises is left out, as in `map`.
        name: The stage's name in stats and errors.
    """
    import torch

    if not callable(module):
        raise UsageError(f"model() takes a torch module or a function, not a {type(module).__name__}")
    if when is not None and (not callable(when) or is_async(when)):
        raise UsageError(f"when must be a plain function of a clip, not {when!r}")
    if isinstance(module, torch.nn.Module):
        module.eval()
    return Pipeline(Model(module, key, when, check_on_error(on_error), name=name))


@dataclass(frozen=True, eq=False)
class Model(Stage):
    kind = "model"

    module: Callable[[Any], Any]
    key: str
    when: Callable[[Any], Any] | None = None
    skips: bool = False

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        return describe_skips(spec, self.title) if self.skips else spec

    def build(self, context: StageContext) -> list[Step]:
        offer_model_advice(context)
        deliver_from_gpu(context)
        work = _Infer(self)
        return [SkippingStep(context, SkippingWork(work, context.input) if self.skips else work, jobs_per_worker=2)]


class _Infer(Work):
    always_returns = True

    def __init__(self, stage: Model) -> None:
        self.label = f"the model {type(stage.module).__qualname__}"
        self._module, self._key, self._when = stage.module, stage.key, stage.when

    def run(self, task: Task) -> Any:
        item = task.value
        count = len(item) if isinstance(item, Batch) else task.rows
        if self._when is None:
            result = self._infer(item)
        elif count is None:
            result = self._infer(item) if self._when(item) else None
        else:
            result = self._infer_rows(item, count, self._when)
        return item.replace(extras=item.extras | {self._key: result}) if isinstance(item, Batch | Clip) else result

    def _infer_rows(self, batch: Any, count: int, when: Callable[[Any], Any]) -> list[Any]:
        chosen = [at for at, row in enumerate(split_rows(batch, count)) if not _is_padding(row) and when(row)]
        if not chosen:
            return [None] * count
        results = self._infer(batch if len(chosen) == count else take_rows(batch, chosen, count))
        by_row = dict(zip(chosen, split_rows(results, len(chosen)), strict=True))
        return [by_row.get(row) for row in range(count)]

    def _infer(self, item: Any) -> Any:
        import torch

        module = self._module
        inputs = convert_arrays(item.frames if isinstance(item, Batch | Clip) else item, as_tensor)
        weights = itertools.chain(module.parameters(), module.buffers()) if isinstance(module, torch.nn.Module) else ()
        placed = next(iter(weights), None)
        device = placed.device if placed is not None else getattr(inputs, "device", torch.device("cpu"))
        # Waiting makes the kernels count as this stage's time, and keeps it from queueing stale work.
        with torch.no_grad(), on_default_stream(device, wait=True):
            return _owned(module(inputs if placed is None else move_arrays(inputs, device)))


def _owned(result: Any) -> Any:
    """Return `result` with copies of its arrays, in containers of the same classes."""
    from torch.utils._pytree import tree_map  # knows the classes that models return, such as those of transformers

    def own(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return copy_arrays(leaf) if is_array(leaf) else leaf
        twin = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(twin, field.name, _owned(getattr(leaf, field.name)))
        return twin

    return tree_map(own, result)


def _is_padding(row: Any) -> bool:
    return isinstance(row, Clip) and not row.valid.any()
