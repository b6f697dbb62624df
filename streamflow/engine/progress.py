"""Where a pipeline stands, and the saved form of that."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamflow.engine.dealing import STATE_VERSION, Deal, Past
from streamflow.engine.envelope import Cursor
from streamflow.engine.plan import Plan
from streamflow.errors import UsageError

DAMAGED = "this is not a state from Pipeline.state_dict(), or it is damaged"
_PAST_ANY_END = 2**48


@dataclass(frozen=True)
class Renamed:
    """A setting of a stage's identity that version 1 saved in another form. It may be a function, if it is costly."""

    now: Any
    accepts: Callable[[Any], bool]  # a value that version 1 saved

    def __call__(self) -> Any:
        return self.now


@dataclass(frozen=True)
class Regrouping:
    """A setting that only groups items. It may change, unless the position lies within one of those groups."""

    now: Any

    def __call__(self) -> Any:
        return self.now


class Progress:
    def __init__(self) -> None:
        self.epoch = 0
        self.cursor: Cursor = 0
        self.begun = False  # an iteration has claimed this epoch, so the next one takes the next
        self.epoch_was_set = False
        self._past = Past()
        self._dealt: tuple[int, int] | None = None  # the ranks, and the items dealt together, that `cursor` counts by
        self._first_cursor: Cursor = 0  # for which the restored basis stands
        self._ended = False  # that cursor is the end of its epoch

    @property
    def next_epoch(self) -> int:
        return self.epoch + self.begun

    @property
    def may_roll_over(self) -> bool:
        """Whether a restored position that turns out to be the end of its epoch leads straight into the next."""
        return not self.begun and self._is_under_way and not self.epoch_was_set

    @property
    def _is_under_way(self) -> bool:
        return self.cursor != 0 or bool(self._past.deals)

    def start_of(self, plan: Plan) -> tuple[Cursor, Past]:
        """Return where a run of the next epoch starts. On other ranks, it starts a new deal of what is left."""
        if self.begun:
            return 0, Past()
        if self.cursor == 0 or self._dealt is None or self._dealt == _dealt(plan):
            return self.cursor, self._past
        if self._ended:
            return _PAST_ANY_END, self._past
        (ranks, together), dealing = self._dealt, plan.spec.dealing
        reason = dealing.fixed
        if together > 1 and dealing.together == 1:
            reason = "batches of one were never sorted into buckets"
        if isinstance(self.cursor, list):
            reason = "the state was saved between two parts of one item"
        if reason:
            is_ranks = ranks != plan.spec.ranks
            change = ("the number of ranks", ranks, plan.spec.ranks) if is_ranks else ("the batch size", together, 1)
            raise _mismatch(*change, f", and {reason}. {next_epoch_hint(self.epoch)}")
        assert isinstance(self.cursor, int)
        return 0, replace(self._past, deals=(*self._past.deals, Deal(ranks, together, self.cursor)))

    def begin(self, plan: Plan) -> None:
        self.cursor, self._past = self.start_of(plan)
        self._ended &= not self.begun
        self.epoch, self.begun, self.epoch_was_set = plan.spec.epoch, True, False
        self._dealt, self._first_cursor = _dealt(plan), self.cursor

    def finish(self) -> None:
        self.epoch, self.cursor, self.begun = self.epoch + 1, 0, False
        self._past, self._dealt, self._first_cursor, self._ended = Past(), None, 0, False

    def at_epoch(self, epoch: int) -> "Progress":
        moved = Progress()
        if not self.begun and epoch == self.epoch:
            vars(moved).update(vars(self))
        elif epoch == self.epoch:  # from its start, but with the same draws
            moved._past = replace(self._past, deals=(), basis=None)
        moved.epoch, moved.epoch_was_set = epoch, True
        return moved

    def save(self, plan: Plan) -> dict[str, Any]:
        """`plan` is that of `self.epoch`."""
        _check_resumable(plan)
        past, (ranks, together) = self._past, self._dealt or _dealt(plan)
        basis, ended, dealing = past.basis, self._ended, plan.spec.dealing
        if self.cursor != self._first_cursor:
            reached = _position(self.cursor) + isinstance(self.cursor, list)
            basis = dealing.basis(None if ranks > 1 or past.deals else reached) if dealing.basis else basis
            ended = isinstance(self.cursor, int) and bool(dealing.ends_at and dealing.ends_at(self.cursor))
        unusual = {
            "together": together > 1 and together,
            "earlier": [list(deal) for deal in past.deals],
            "basis": basis,
            "ended": ended,
            "begun_in_version": past.version < STATE_VERSION and past.version,
            "numbers_by_rank": past.numbers_by_rank,
        }
        usual = {"version": STATE_VERSION, "epoch": self.epoch, "position": self.cursor, "ranks": ranks}
        return usual | {key: value for key, value in unusual.items() if value} | {"stages": _identity(plan)}

    @classmethod
    def restore(cls, state: Mapping[str, Any], plan: Plan) -> "Progress":
        _check_resumable(plan)
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise UsageError(f"the state has format version {version}, so a newer streamflow saved it: upgrade")
        if version not in (1, STATE_VERSION) or not _is_whole(state):
            raise UsageError(DAMAGED)
        _compare(state, plan)
        if not set(_splits(state["position"])) <= set(plan.spec.splits):
            raise UsageError(DAMAGED)
        if version == 1:
            state = _from_version_1(state, plan)
        progress = cls()
        progress.epoch, progress._dealt = state["epoch"], (state["ranks"], state.get("together", 1))
        progress.cursor = progress._first_cursor = state["position"]
        progress._ended = state.get("ended") is True
        progress._past = Past(
            tuple(Deal(*deal) for deal in state.get("earlier", ())),
            state.get("basis"),
            state.get("begun_in_version", STATE_VERSION),
            bool(state.get("numbers_by_rank")),
        )
        if plan.spec.ranks > 1:  # one rank may only mean that torch.distributed is not set up yet
            progress.start_of(plan)
        return progress


def next_epoch_hint(epoch: int) -> str:
    return f"To go on with the next epoch, leave the state out and call set_epoch({epoch + 1})"


def _from_version_1(state: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    size = state["stages"].get("batch", {}).get("size", 1)
    return {
        **state,
        "together": size if plan.spec.dealing.together > 1 else 1,
        "begun_in_version": 1,
        "numbers_by_rank": state["ranks"] > 1 and "numbering" not in state,
    }


def _dealt(plan: Plan) -> tuple[int, int]:
    return plan.spec.ranks, plan.spec.dealing.together


def _identity(plan: Plan) -> dict[str, Any]:
    """Return the stages' settings as they would come back from JSON, so that they compare equal after that trip."""
    return json.loads(json.dumps(plan.identity(), default=lambda setting: setting()))  # type: ignore[no-any-return]


def _position(cursor: Cursor) -> int:
    return _position(cursor[0]) if isinstance(cursor, list) else cursor


def _splits(cursor: Cursor) -> list[int]:
    return [*_splits(cursor[0]), cursor[1]] if isinstance(cursor, list) else []


def _check_resumable(plan: Plan) -> None:
    if plan.spec.unresumable:
        raise UsageError(f"this pipeline has no position to save or restore: {plan.spec.unresumable}")


def _is_whole(state: Mapping[str, Any]) -> bool:
    numbers, cursor = [state.get("epoch")], state.get("position")
    counts = [state.get("version"), state.get("ranks"), state.get("together", 1), state.get("begun_in_version", 1)]
    while isinstance(cursor, list) and len(cursor) == 3:
        cursor, *rest = cursor
        numbers += rest
    stages, deals = state.get("stages"), state.get("earlier", [])
    if not isinstance(stages, Mapping) or not all(isinstance(settings, Mapping) for settings in stages.values()):
        return False
    if not isinstance(deals, list) or not all(isinstance(deal, list) and len(deal) == 3 for deal in deals):
        return False
    counts += [number for deal in deals for number in deal]
    return all(type(number) is int and number >= 0 for number in [*numbers, cursor, *counts]) and all(counts)


def _compare(state: Mapping[str, Any], plan: Plan) -> None:
    """Version 1 saved fewer stages and settings, and what it left out is not compared."""
    saved, own, written, is_old = state["stages"], _identity(plan), plan.identity(), state["version"] == 1
    if not (saved.keys() <= own.keys() if is_old else saved.keys() == own.keys()):
        raise _mismatch("the line of stages", list(saved), list(own))
    for stage, settings in saved.items():
        for key in settings if is_old else {**own[stage], **settings}:
            before, now, setting = settings.get(key), own[stage].get(key), written[stage].get(key)
            if before == now or (isinstance(setting, Regrouping) and not isinstance(state["position"], list)):
                continue
            if not (is_old and isinstance(setting, Renamed) and setting.accepts(before)):
                raise _mismatch(f"{key} of {stage}", before, now)


def _mismatch(what: str, saved: Any, own: Any, more: str = "") -> UsageError:
    change = f"{what} was {saved!r}, and is {own!r} now"
    return UsageError(f"the state is from another dataset or configuration: {change}{more}")
