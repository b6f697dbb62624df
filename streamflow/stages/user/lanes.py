"""Until `write` uses `KeyedStep`."""

from typing import Any

from streamflow.engine.envelope import Envelope
from streamflow.engine.runtime.steps import Operator
from streamflow.stages.user.keyed import KeyedStep
from streamflow.stages.user.objects import KeyedWork

LaneWork = KeyedWork


class MarkLaneEnds(Operator):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(None)

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        return chunk


class LaneStep(KeyedStep):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, by_path=True, **options)
