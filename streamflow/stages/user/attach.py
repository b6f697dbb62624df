"""Notes what the pipeline knows about a clip before the user's code runs, and attaches it again afterwards."""

from typing import Any, NamedTuple

from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.items import BLANK_SEED, ROW_FIELDS, Array, Batch, Clip, is_array, seed_of


class SampleRow(NamedTuple):
    """The `row` of a `Sample`. For a batch, each value is a column."""

    owner: Any  # the key of the envelope that a clip was in, or the paths of a batch
    fields: dict[str, Any]  # the row's other columns, its geometry, its random numbers, and so on
    extras: dict[str, Any]  # those that stages gave it

    def moved(self, geometry: Any) -> "SampleRow":
        return self._replace(fields=self.fields | {"_geometry": geometry})


def attached(spec: Spec, step: Step, *, new_rng: bool = False) -> list[Step]:
    """Return `step`, which runs the user's code, between the steps that note and attach.

    `new_rng` is for a function that sees the item, or in another process a copy, and gives nothing back.
    """
    if not spec.decoded and not spec.extras:
        return [step]
    return [_Attach(spec.extras, new_rng=False), step, _Attach(spec.extras, new_rng=new_rng)]


def clip_of(frames: Array, row: SampleRow | None) -> Clip:
    """Return bare frames as a clip, with all that is known of their sample."""
    return Clip(frames) if row is None else Clip(frames, extras=dict(row.extras), **row.fields)


def share_out(batch: Envelope) -> None:
    """Give each member of a batch that no longer is a `Batch` its part of what was known."""
    known: SampleRow | None = batch.sample.row
    if known is None or isinstance(batch.value, Batch) or not batch.members:
        return
    count = len(known.owner)
    members = batch.members if len(batch.members) == count else batch.rows
    fields = {name: column.tolist() if is_array(column) else column for name, column in known.fields.items()}

    def part(columns: dict[str, Any], at: int) -> dict[str, Any]:
        return {name: column[at] for name, column in columns.items() if column is not None and len(column) == count}

    for at, member in enumerate(members if len(members) == count else ()):
        member.sample = member.sample._replace(row=SampleRow(member.key, part(fields, at), part(known.extras, at)))


class _Attach(Operator):
    """Gives an item what its sample knows and it lacks, and then lets the sample know what the item has."""

    def __init__(self, extras: frozenset[str], *, new_rng: bool) -> None:
        super().__init__(None)
        self._extras = sorted(extras)
        self._new_rng = new_rng

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        for envelope in chunk:
            item = envelope.value
            if envelope.kind is not VALUE or not isinstance(item, Batch if envelope.members else Clip):
                continue
            owner = list(item.paths) if isinstance(item, Batch) else envelope.key
            if changes := self._lacking(item, envelope.sample.row, owner):
                item = envelope.value = item.replace(**changes)
            fields = {name: vars(item).get(name) for name in ROW_FIELDS}
            extras = {name: item.extras[name] for name in self._extras if name in item.extras}
            envelope.sample = envelope.sample._replace(row=SampleRow(owner, fields, extras))
        return chunk

    def _lacking(self, item: Clip | Batch, known: SampleRow | None, owner: Any) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        draws, fresh_starts = item._draws, []
        if known is not None and (isinstance(item, Clip) or known.owner == owner):
            if lost := {name: value for name, value in known.extras.items() if name not in item.extras}:
                changes["extras"] = item.extras | lost
            if not draws:  # it is of the user's own making, and how far the old generator went isn't known here
                changes |= {name: value for name, value in known.fields.items() if _is_unset(vars(item).get(name))}
                draws, fresh_starts = known.fields.get("_draws"), ["anew"]
            if known.owner != owner:  # the parts of one clip would share a generator
                fresh_starts.append(owner)
        fresh_starts += ["filtered"] * self._new_rng
        if draws and (fresh_starts or (known is None and isinstance(item, Clip) and not isinstance(draws, str))):
            changes["_draws"] = _afresh(draws, fresh_starts)  # with no reason, for the windows of one clip
        return changes


def _is_unset(value: Any) -> bool:
    return not (value.any() if is_array(value) else value)


def _afresh(draws: Any, reasons: list[Any]) -> Any:
    if isinstance(draws, list):
        return [_afresh(each, reasons) for each in draws]
    seed = seed_of(draws)
    return seed if seed in ("", BLANK_SEED) else "/".join([seed, *map(str, reasons)])
