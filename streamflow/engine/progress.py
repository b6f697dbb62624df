"""Where a pipeline stands, and the saved form of that."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamflow.engine.envelope import Cursor
from streamflow.engine.plan import Plan
from streamflow.errors import UsageError

STATE_VERSION = 1

_NUMBERING = "numbering"
_DAMAGED = "this is not a state from Pipeline.state_dict(), or it is damaged"


@dataclass(frozen=True)
class Renamed:
    """A setting of a stage's identity that an earlier release saved in another form. Both are worked out on demand."""

    now: Callable[[], Any]
    formerly: Callable[[], Any]

    def __call__(self) -> Any:
        return self.now()


class Progress:
    def __init__(self) -> None:
        self.epoch = 0
        self.cursor: Cursor = 0
        self.begun = False  # an iteration has claimed this epoch, so the next one takes the next
        self.epoch_was_set = False
        self.saved_ranks: int | None = None
        self.by_rank_in: int | None = None  # the epoch of a restored state that numbered each rank's items from 0

    @property
    def next_epoch(self) -> int:
        return self.epoch + self.begun

    @property
    def may_roll_over(self) -> bool:
        """Whether a restored position that turns out to be the end of its epoch leads straight into the next."""
        return not self.begun and self.cursor != 0 and not self.epoch_was_set

    def begin(self, plan: Plan) -> None:
        if not self.begun and self.cursor != 0 and self.saved_ranks not in (None, plan.spec.ranks):
            raise _other_ranks(self.saved_ranks, plan.spec.ranks, self.epoch)
        if self.begun:
            self.cursor = 0
        self.epoch, self.begun, self.epoch_was_set, self.saved_ranks = plan.spec.epoch, True, False, None

    def finish(self) -> None:
        self.epoch, self.cursor, self.begun = self.epoch + 1, 0, False

    def at_epoch(self, epoch: int) -> "Progress":
        moved = Progress()
        moved.epoch, moved.epoch_was_set, moved.by_rank_in = epoch, True, self.by_rank_in
        if not self.begun and epoch == self.epoch:
            moved.cursor, moved.saved_ranks = self.cursor, self.saved_ranks
        return moved

    def save(self, plan: Plan) -> dict[str, Any]:
        _check_resumable(plan)
        ranks = self.saved_ranks or plan.spec.ranks
        numbering = {_NUMBERING: "global"} if ranks > 1 and self.by_rank_in != self.epoch else {}
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "position": self.cursor,
            "ranks": ranks,
            **numbering,
            "stages": _identity(plan),
        }

    @classmethod
    def restore(cls, state: Mapping[str, Any], plan: Plan) -> "Progress":
        _check_resumable(plan)
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise UsageError(f"the state has format version {version}, so a newer streamflow saved it: upgrade")
        if version != STATE_VERSION or not _is_whole(state):
            raise UsageError(_DAMAGED)
        _compare(state["stages"], plan)
        if not set(_splits(state["position"])) <= set(plan.spec.splits):
            raise UsageError(_DAMAGED)
        # One rank may only mean that torch.distributed is not set up yet, so `begin` checks again.
        if plan.spec.ranks > 1 and state["position"] != 0 and state["ranks"] != plan.spec.ranks:
            raise _other_ranks(state["ranks"], plan.spec.ranks, state["epoch"])
        progress = cls()
        progress.epoch, progress.cursor, progress.saved_ranks = state["epoch"], state["position"], state["ranks"]
        progress.by_rank_in = state["epoch"] if state["ranks"] > 1 and _NUMBERING not in state else None
        return progress


def _identity(plan: Plan) -> dict[str, Any]:
    """Return the stages' settings as they would come back from JSON, so that they compare equal after that trip."""
    return json.loads(json.dumps(plan.identity(), default=lambda setting: setting()))  # type: ignore[no-any-return]


def _splits(cursor: Cursor) -> list[int]:
    return [*_splits(cursor[0]), cursor[1]] if isinstance(cursor, list) else []


def _check_resumable(plan: Plan) -> None:
    if plan.spec.unresumable:
        raise UsageError(f"this pipeline has no position to save or restore: {plan.spec.unresumable}")


def _is_whole(state: Mapping[str, Any]) -> bool:
    numbers, cursor = [state.get(key) for key in ("version", "epoch", "ranks")], state.get("position")
    while isinstance(cursor, list) and len(cursor) == 3:
        cursor, *rest = cursor
        numbers += rest
    stages = state.get("stages")
    if not isinstance(stages, Mapping) or not all(isinstance(settings, Mapping) for settings in stages.values()):
        return False
    return all(type(number) is int and number >= 0 for number in [*numbers, cursor]) and state["ranks"] > 0


def _compare(saved: Mapping[str, Any], plan: Plan) -> None:
    own = _identity(plan)
    if set(saved) != set(own):
        raise _mismatch("the line of stages", list(saved), list(own))
    for stage, settings in own.items():
        # Settings that an older release did not save are not compared, so that its states still load.
        for key, value in saved[stage].items():
            if settings.get(key) == value:
                continue
            if not isinstance(setting := plan.identity()[stage].get(key), Renamed) or setting.formerly() != value:
                raise _mismatch(f"{key} of {stage}", value, settings.get(key))


def _other_ranks(saved: Any, own: int, epoch: int) -> UsageError:
    cure = f". To go on with the next epoch, leave the state out and call set_epoch({epoch + 1})"
    return _mismatch("the number of ranks", saved, own, cure)


def _mismatch(what: str, saved: Any, own: Any, cure: str = "") -> UsageError:
    change = f"{what} was {saved!r}, and is {own!r} now"
    return UsageError(f"the state is from another dataset or configuration: {change}{cure}")
