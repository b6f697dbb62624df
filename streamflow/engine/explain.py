"""A plan as text."""

from streamflow.engine.context import RunContext, Settings
from streamflow.engine.dealing import Past
from streamflow.engine.plan import Plan
from streamflow.engine.resources import Resources
from streamflow.engine.runtime.segment import Segment, cut_into_segments
from streamflow.engine.stats.counters import PipelineCounters


class Explanation(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(plan: Plan, settings: Settings) -> Explanation:
    unused = RunContext(settings, PipelineCounters(), Resources(), 0, Past())  # none of the pipeline's own
    lines = []
    for number, segment in enumerate(cut_into_segments(plan.build(unused), unused), 1):
        lines.append(f"{number}. {_describe(segment)}")
        queue = segment.output
        small = f" ({queue.light_capacity} if tiny)" if queue.light_capacity > queue.capacity else ""
        lines.append(f"     queue: {queue.capacity} items{small}, {queue.max_bytes / 2**20:,.0f} MiB")
    lines.append("consumer, whose demand drives every stage" if plan.spec.on_demand else "consumer")
    return Explanation("\n".join(lines))


def _describe(segment: Segment) -> str:
    head, parts = segment.head, []
    if head.stages:
        parts.append(f"{' + '.join(stage.name for stage in head.stages)} [{'; '.join(head.facts())}]")
    parts += [f"{step.stage.name} [inline]" for step in segment.operators if step.stage]
    return " -> ".join(parts)
