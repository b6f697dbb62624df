"""Keeps what the pipeline knows about a clip, such as its view and its scale, safe from the user's functions."""

from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.items import Batch, Clip

_ROWS = "rows"  # among the facts of a batch: the paths that the others are of


def keep_facts(spec: Spec) -> list[Step]:
    """Return the steps, if any are needed, that go before and after whatever may lose an item's extras."""
    return [_KeepFacts(spec.facts)] if spec.facts else []


class _KeepFacts(Operator):
    """Notes in the envelope the facts that the item has in its extras, and gives it back those that it lacks."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(None)
        self._names = sorted(names)

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        for envelope in chunk:
            item, known = envelope.value, envelope.facts or {}
            if envelope.kind is not VALUE or not isinstance(item, Batch if envelope.members else Clip):
                continue
            if isinstance(item, Batch) and known.get(_ROWS) != item.paths:
                known = {_ROWS: list(item.paths)}
            if lost := {name: known[name] for name in self._names if name in known and name not in item.extras}:
                envelope.value = item.replace(extras=item.extras | lost)
            envelope.facts = known | {name: item.extras[name] for name in self._names if name in item.extras}
        return chunk
