"""Keeps what the pipeline knows about a clip, such as its geometry and its row, safe from the user's functions."""

from typing import Any

import numpy as np

from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.items import BLANK_SEED, Batch, Clip, seed_of

SAMPLE = "sample fields"  # the fact that holds `_FIELDS` of a decoded clip. Most other facts are extras
ENDS_VIDEO = "ends its video"  # among the facts of a hole whose blank is not a clip, and so can't say that

_FIELDS = ("meta", "last", "captured_at", "_draws", "_geometry")
_ROWS = "rows"  # among the facts of a batch: the paths that the others are of
_KEY = "key"  # of the envelope that the sample's fields were noted in


def keep_facts(spec: Spec, *, new_rng: bool = False, fields: bool = True) -> list[Step]:
    """Return the steps, if any are needed, that go before and after whatever may lose an item's extras or fields.

    `new_rng` is for after a function that saw the item, or in another process a copy, and gave nothing back.
    """
    names, fields = spec.facts - {SAMPLE}, fields and SAMPLE in spec.facts
    return [*[_KeepFacts(names)] * bool(names), *[_KeepFields(new_rng)] * fields]


def extras_among(facts: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (facts or {}).items() if name not in (SAMPLE, ENDS_VIDEO, _KEY)}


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
                known = {name: known[name] for name in (SAMPLE, _KEY) if name in known} | {_ROWS: list(item.paths)}
            if lost := {name: known[name] for name in self._names if name in known and name not in item.extras}:
                envelope.value = item.replace(extras=item.extras | lost)
            envelope.facts = known | {name: item.extras[name] for name in self._names if name in item.extras}
        return chunk


class _KeepFields(Operator):
    """The same for the fields that a clip or a batch of the user's own making lacks."""

    def __init__(self, new_rng: bool) -> None:
        super().__init__(None)
        self._new_rng = new_rng

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        for envelope in chunk:
            if envelope.kind is not VALUE:
                continue
            if isinstance(envelope.value, Batch) and envelope.members:
                self._keep_of_batch(envelope, envelope.value, envelope.members)
            elif isinstance(envelope.value, Clip):
                self._keep_of_clip(envelope, envelope.value)
        return chunk

    def _keep_of_clip(self, envelope: Envelope, clip: Clip) -> None:
        facts = envelope.facts or {}
        known, changes = facts.get(SAMPLE), {}
        if not (seed := seed_of(clip._draws)):
            if known is None:
                return
            # How far the function drew from the old generator isn't known here, if it ran in another process.
            changes = {name: known[name] for name in _FIELDS if not vars(clip).get(name)}
            seed = changes["_draws"] = _next(seed_of(known["_draws"]), "anew")
        if known is None and not isinstance(clip._draws, str):  # windows of one clip would share a generator
            changes["_draws"] = seed
        elif known is not None and facts[_KEY] != envelope.key:  # and so would the parts of one
            seed = changes["_draws"] = _next(seed, envelope.key)
        if self._new_rng:
            changes["_draws"] = _next(seed, "filtered")
        if changes:
            clip = envelope.value = clip.replace(**changes)
        envelope.facts = facts | {SAMPLE: {name: vars(clip).get(name) for name in _FIELDS}, _KEY: envelope.key}

    def _keep_of_batch(self, envelope: Envelope, batch: Batch, members: list[Envelope]) -> None:
        facts = envelope.facts or {}
        known = facts.get(SAMPLE)
        if batch._draws is None and known is not None and facts[_KEY] == batch.paths:
            lost = known | {"_draws": [_next(seed_of(each), "anew") for each in known["_draws"]]}
            if own_meta := vars(batch).get("meta"):
                lost["meta"] = own_meta
            if batch.captured_at is not None:
                lost["captured_at"] = batch.captured_at
            batch = envelope.value = batch.replace(**lost)
        if batch._draws is None:
            return
        if self._new_rng:
            batch = envelope.value = batch.replace(_draws=[_next(seed_of(each), "filtered") for each in batch._draws])
        fields = {name: vars(batch).get(name) for name in _FIELDS}
        envelope.facts = facts | {SAMPLE: fields, _KEY: list(batch.paths)}
        if known is None and len(members) == len(batch) and isinstance(batch.last, np.ndarray):
            for row, member in enumerate(members):  # for the clips that are made of its rows after `unbatch`
                own = {name: None if column is None else column[row] for name, column in fields.items()}
                member.facts = (member.facts or {}) | {SAMPLE: own | {"last": bool(own["last"])}, _KEY: member.key}


def _next(seed: str, reason: object) -> str:
    return seed if seed == BLANK_SEED else f"{seed}/{reason}"
