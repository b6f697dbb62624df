"""`unbatch`."""

from dataclasses import dataclass

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.items import Batch, Clip, split_rows

_FIRST_NUMBER = 1001  # in cursors. Saved states count flat_maps from 1


def unbatch(*, name: str | None = None) -> Pipeline:
    """Split batches into their items again: each clip with its own source, and its own row of every extra."""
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
        self._spare: list[Envelope] = []  # a real row that was skipped, for as long as only padding has followed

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
            if envelope.stand_in:
                real = next((member for member in members if member.kind is VALUE), members[0])
                real.stand_in = True
                passed.append(real)
                continue
            if not self._timed:
                self._point_into_batch(envelope, members)
            passed += members[self._to_skip :]
            if self._to_skip:
                self._spare = [member for member in members[: self._to_skip] if member.kind is VALUE][:1]
                self._to_skip = 0
        if self._spare and any(envelope.kind is VALUE for envelope in passed):
            self._spare = []
        return passed

    def flush(self) -> list[Envelope]:
        spare, self._spare = self._spare, []
        for envelope in spare:
            envelope.stand_in = True
        return spare

    def _point_into_batch(self, batch: Envelope, members: list[Envelope]) -> None:
        """A row may depend on its whole batch, so a run that resumes between two rows must make that batch again."""
        for row, member in enumerate(members):
            member.number = member.key
            member.start = [batch.start, self._number, row] if row else batch.start
            member.end = [batch.start, self._number, row + 1]
        members[-1].end = batch.end


def _hand_back(batch: Envelope, members: list[Envelope]) -> None:
    """Give each member of a batch its row."""
    if batch.kind is HOLE:
        rows = list(batch.value.clips()) if isinstance(batch.value, Batch) else []
        for at, member in enumerate(members):
            member.kind, member.value = HOLE, rows[at] if len(rows) == len(members) else member.value
        return
    with_rows = [member for member in members if not member.rowless]
    padded = any(member.kind is HOLE for member in with_rows)
    for member, row in zip(with_rows, split_rows(batch.value, len(with_rows)), strict=True):
        if padded and isinstance(row, Clip):  # a stage may have moved the rows
            member.kind = VALUE if row.valid.any() else HOLE
        member.carry(row)
    for member in members:
        member.rowless = False
