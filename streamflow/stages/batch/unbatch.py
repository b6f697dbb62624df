"""`unbatch`."""

from dataclasses import dataclass

from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.steps import Operator
from streamflow.engine.stats.counters import StageCounters
from streamflow.items import split_rows


def unbatch(*, name: str | None = None) -> Pipeline:
    """Split batches into their items again: each clip with its own source, and its own row of every extra."""
    return Pipeline(Unbatching(name))


@dataclass(eq=False)
class Unbatching(Stage):
    kind = "unbatch"

    name: str | None

    def compile(self, plan: Plan) -> None:
        if not plan.batched:
            raise plan.refuse("it needs a batch() before it")
        split_batches(plan, plan.counters)


def split_batches(plan: Plan, stage: StageCounters | None) -> None:
    item, shape, count, had_holes = plan.notes["before batch"]
    plan.fill_holes()
    plan.add(_Split(stage, plan.counters))
    plan.item, plan.shape = (item, shape) if plan.item == "batch" else ("value", None)
    plan.batched, plan.has_holes = False, had_holes
    if plan.count is not None and count is not None:
        batches, size = plan.count, plan.batch_size or 1
        plan.count = lambda: min(count(), batches() * size)


class _Split(Operator):
    def __init__(self, stage: StageCounters | None, blamed: StageCounters) -> None:
        super().__init__(stage)
        self._blamed = blamed

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            if envelope.kind is not VALUE or not (members := envelope.members):
                passed.append(envelope)
                continue
            try:
                rows = split_rows(envelope.value, len(members))
            except Exception as error:
                self._blamed.errors += 1
                passed.append(envelope.fail(error, self._blamed.name))
            else:
                passed += [member.carry(row) for member, row in zip(members, rows, strict=True)]
        return passed
