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

    DALI runs on a thread of its own. Both forms are tested against DALI 2.4 on the CPU, and have never run on a GPU.

    **As a stage**, it goes after `batch`, and gives each batch's output at once, so it suits `live` and `serve`. The
    function is called once an epoch with a node of layout `FHWC`, and returns a node, a tuple or a dict of nodes. The
    output "frames" replaces the batch's frames and must keep their number. Others go to `extras`, as a tensor or, if
    the samples differ in shape, a list. One that holds frames is a pathway, which `normalize` treats like `frames`.
    Frames come back in the layout given to `batch`; with the default the graph decides, and `crop_mirror_normalize`
    gives `FCHW` unless told otherwise. Draws follow the source's seed and the epoch, but start anew after a resume.
    Plain arrays work in place of a `Batch`, as `FHWC` or `HWC`. DALI 2.4 ignores the step of a slice on the CPU, so a
    step along the first axis becomes `fn.sequence_rearrange`, and one along the second or third is refused.

    **As a source**, it yields dicts of tensors, and an epoch is one pass of its reader. The last batch is partial, with
    no repeats. With `num_shards`, every shard gives `len(loader)` batches, of which the last may be empty. With no
    reader, the epoch ends when an external source does, and there is no `len`. DALI can't rewind, so after a `break`,
    an error or `close()` the function is called again, and a pipeline object is copied with a new seed, unless it has
    an external source, which is refused. `set_epoch` doesn't choose DALI's shuffle, and there is no `state_dict`.

    Args:
        pipeline: A DALI pipeline, or a function of no arguments that builds one, for a source. A function of one
            node, for a stage.
        outputs: A name for each output, in order; "frames" by default. None among them leaves one out, and so does a
            key of a returned dict that is not named.
        reader_name: For a source with several readers, the one whose pass is an epoch.
        drop_last: For a source, leave out a last batch that isn't full.
        threads: For a stage, DALI's CPU threads. By default, one for each core.
        name: What stats, metrics and errors call it.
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
