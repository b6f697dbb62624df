"""`unbatch`."""

from dataclasses import dataclass

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, PADDING, VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.items import Batch, Clip, split_rows
from streamflow.stages.user.attach import share_out

_FIRST_NUMBER = 1001  # in cursors. Saved states count flat_maps from 1


def unbatch(*, name: str | None = None) -> Pipeline:
    """Split batches into their items again: each clip with its own source, and its own row of every extra.

    Args:
        name: The name in stats and errors.
    """
    return Pipeline(Unbatching(name=name))


@dataclass(frozen=True, eq=False)
class Unbatching(Stage):
    kind = "unbatch"

    def describe(self, spec: Spec) -> Spec:
        if spec.batch is None:
            raise self.refuse("it needs a batch() before it")
        return describe_rows(spec)

    def build(self, context: StageContext) -> list[Step]:
        return [SplitBatches(context, counted=True)]


def describe_rows(spec: Spec) -> Spec:
    """Return the spec of the rows of these batches."""
    assert spec.batch is not None
    members, size, batches, items = spec.batch.members, spec.batch.size, spec.count, spec.batch.members.count
    rows = spec.but(item=members.item, shape=members.shape) if spec.item is Batch else spec.without_form()
    return rows.but(
        batch=members.batch,
        count=(lambda: min(items(), batches() * size)) if items and batches else None,
        holes=members.holes or spec.holes or spec.ranks > 1,
        splits=(*spec.splits, _FIRST_NUMBER + sum(number >= _FIRST_NUMBER for number in spec.splits)),
    )


class SplitBatches(Operator):
    def __init__(self, context: StageContext, *, counted: bool) -> None:
        super().__init__(context.counters if counted else None)
        assert context.input.batch is not None
        self._blamed = context.counters
        self._timed = context.input.batch.timed
        self._number = context.output.splits[-1]
        self._to_skip = context.run.outputs_to_skip.get(self._number, 0)  # of the first batch, on resuming
        self._keeps_holes = context.output.holes or context.output.serving

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            if envelope.kind not in (VALUE, HOLE) or not (members := envelope.members):
                passed.append(envelope)
                continue
            try:
                _hand_back(envelope, members)
            except Exception as error:
                self._blamed.errors += 1
                passed.append(envelope.fail(error, self._blamed.name))
                continue
            if not self._timed:
                self._point_into_batch(envelope, members)
            passed += [each for each in members[self._to_skip :] if self._keeps_holes or each.kind is not HOLE]
            self._to_skip = 0
        return passed

    def _point_into_batch(self, batch: Envelope, members: list[Envelope]) -> None:
        """A row may depend on its whole batch, so a run that resumes between two rows must make that batch again."""
        for row, member in enumerate(members):
            member.sample = member.sample._replace(number=member.key)
            member.start = [batch.start, self._number, row] if row else batch.start
            member.end = [batch.start, self._number, row + 1]
        members[-1].end = batch.end


def _hand_back(batch: Envelope, members: list[Envelope]) -> None:
    """Give each member of a batch its row."""
    share_out(batch)
    owners = batch.rows
    if batch.kind is HOLE:
        blanks = list(batch.value.clips()) if isinstance(batch.value, Batch) else []
        for at, member in enumerate(owners):
            member.empty(blanks[at] if len(blanks) == len(owners) else member.value)
        return
    padded = any(member.kind is PADDING for member in owners)
    for member, row in zip(owners, split_rows(batch.value, len(owners)), strict=True):
        if padded and isinstance(row, Clip):  # a stage may have moved the rows
            member.carry(row).kind = VALUE if row.valid.any() else HOLE
        elif member.kind is PADDING:
            member.empty(member.value)
        else:
            member.carry(row)
