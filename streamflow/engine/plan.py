"""From a line of stages to the steps of a run, in three passes: describe, fuse, build."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from streamflow.engine.context import RunContext, Settings, StageContext
from streamflow.engine.runtime.steps import Operator, ScopedOperator, Step
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import CONSUMER
from streamflow.engine.stats.counters import StageCounters
from streamflow.errors import UsageError, refusal


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    """A frozen description. It knows nothing of other stages: only the spec of its input."""

    is_source: ClassVar[bool] = False
    offers: ClassVar[tuple[str, ...]] = ()  # attributes of a source that its pipelines show too

    name: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    @abstractmethod
    def kind(self) -> str:
        """The name of the function that makes it. A plain class attribute will do."""

    @property
    def title(self) -> str:
        """The name that stats and errors show. In a plan, no two stages have the same."""
        return self.name or self.kind

    @abstractmethod
    def describe(self, spec: Spec) -> Spec:
        """Return the spec of the output, given that of the input, or raise `self.refuse(…)`."""

    @abstractmethod
    def build(self, context: StageContext) -> Sequence[Step]:
        """Return the steps that do the work. Start nothing: `explain` builds them too."""

    def identity(self, output: Spec) -> dict[str, Any] | None:
        """Return the settings that a saved state must agree with. One that is costly to work out may be a function."""
        return None

    def read_sources(self) -> dict[str, dict[str, Any]]:
        """Return the figures of each of a source's cameras, which may be connected while no pipeline runs."""
        return {}

    def refuse(self, problem: str) -> UsageError:
        return refusal(self.title, problem)


@dataclass(frozen=True)
class Node:
    """A stage in its place in the line."""

    stage: Stage
    input: Spec
    output: Spec
    fused: tuple[str, ...] = ()  # the titles of the stages whose work it does too


def describe(stages: Sequence[Stage], spec: Spec) -> list[Node]:
    nodes = []
    for stage in stages:
        nodes.append(Node(stage, spec, spec := stage.describe(spec)))
    return nodes


Rule = Callable[[list[Node], Settings], list[Node]]

_RULES: list[Rule] = []


def fuse_rule(rule: Rule) -> Rule:
    """Declare a pure function from a line to a better one. Each plan goes through all, in the order of declaration."""
    _RULES.append(rule)
    return rule


class Plan:
    """One epoch of a line of stages: described and fused, and ready to be built."""

    def __init__(self, stages: Sequence[Stage], settings: Settings, *, epoch: int, serving: bool) -> None:
        self._written = describe(_with_unique_names(stages), Spec(epoch, f"0/{epoch}", serving=serving))
        self._nodes = self._written
        for rule in _RULES:
            self._nodes = rule(self._nodes, settings)
        self.spec = self._nodes[-1].output  # of what the consumer gets

    def identity(self) -> dict[str, dict[str, Any]]:
        """Return what a saved state must agree with, by stage."""
        identity, seen = {}, Counter[str]()
        for node in self._written:
            if (settings := node.stage.identity(node.output)) is not None:
                seen[kind := node.stage.kind] += 1
                identity[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = settings
        return identity

    def build(self, run: RunContext) -> list[Step]:
        counters = {node.stage.name: run.counters.stage(node.stage.title, node.stage.kind) for node in self._written}
        written = [node.stage for node in self._written]
        steps: list[Step] = []
        for node in self._nodes:
            # A stage that fusing has added has no name, and no row in the stats.
            own = counters.get(node.stage.name) or StageCounters(node.stage.title, node.stage.kind)
            fused = tuple(counters[title] for title in node.fused)
            scope = node.input.scope
            earlier = tuple(itertools.takewhile(lambda stage: stage.name != node.stage.name, written))  # noqa: B023
            for step in node.stage.build(StageContext(run, node.input, node.output, own, fused, earlier)):
                steps.append(ScopedOperator(step, scope) if scope and isinstance(step, Operator) else step)
        return steps


def _with_unique_names(stages: Sequence[Stage]) -> list[Stage]:
    given = Counter([CONSUMER, *(stage.name for stage in stages if stage.name)])
    if twice := [name for name, uses in given.items() if uses > 1]:
        raise UsageError(f"the stage name {twice[0]!r} is taken: give each stage a name of its own")
    taken, named = set(given), []
    for stage in stages:
        name, number = stage.title, 1
        while not stage.name and name in taken:
            number += 1
            name = f"{stage.kind}_{number}"
        taken.add(name)
        named.append(dataclasses.replace(stage, name=name))
    return named
