"""`dali`: NVIDIA DALI as a source, or as a stage after `batch`. DALI is imported only when this is called."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError, check_count
from streamflow.stages.dali.graph import DaliGraph
from streamflow.stages.dali.source import DaliSource, Supply


def dali(
    pipeline: Any,
    outputs: str | Sequence[str | None] | None = None,
    *,
    reader_name: str | None = None,
    drop_last: bool = False,
    threads: int | None = None,
    name: str | None = None,
) -> Pipeline:
    """A source from a DALI pipeline, or from a function that builds one; or a stage from a function of one DALI node.

    `outputs` names the outputs in their order, and None among them leaves one out. The source yields dicts of tensors;
    an epoch is one pass of its reader. The stage goes after `batch`: the output "frames" replaces the batch's frames,
    and the others go to `extras`.
    """
    try:
        import nvidia.dali
    except ImportError as error:
        raise UsageError(f'dali() needs NVIDIA DALI, which the "dali" extra installs on Linux: {error}') from error
    names = None if outputs is None else _check_names(outputs)
    if not isinstance(pipeline, nvidia.dali.Pipeline) and not callable(pipeline):
        raise UsageError(f"dali() takes a DALI pipeline or a function, not a {type(pipeline).__name__}")
    if callable(pipeline) and _takes_a_node(pipeline):
        if reader_name is not None or drop_last:
            raise UsageError("reader_name and drop_last are for dali() as a source, but this function takes an input")
        return Pipeline(
            DaliGraph(pipeline, names, None if threads is None else check_count("threads", threads), name=name)
        )
    if threads is not None:
        raise UsageError("a DALI pipeline of your own has its own num_threads, so it takes no threads")
    return Pipeline(DaliSource(Supply(pipeline, reader_name), names or ("frames",), bool(drop_last), name=name))


def _check_names(outputs: str | Sequence[str | None]) -> tuple[str | None, ...]:
    names = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
    kept = [name for name in names if name is not None]
    if not kept or not all(isinstance(name, str) for name in kept) or len(set(kept)) < len(kept):
        raise UsageError(f"outputs must be a name, or a list of different names, not {outputs!r}")
    return names


def _takes_a_node(function: Callable[..., Any]) -> bool:
    return any(
        each.kind is each.VAR_POSITIONAL
        or (each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) and each.default is each.empty)
        for each in inspect.signature(function).parameters.values()
    )
