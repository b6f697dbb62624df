"""A plan as text."""

from streamflow.engine.plan import Plan
from streamflow.engine.runtime.segment import Segment, cut_into_segments
from streamflow.engine.runtime.worker_step import Call


class Explanation(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(plan: Plan) -> Explanation:
    lines = []
    limit = f"{plan.max_bytes / 2**20:,.0f} MiB"
    for number, segment in enumerate(cut_into_segments(plan), 1):
        lines.append(f"{number}. {_describe(segment, limit)}")
        queue = segment.output
        small = f" ({queue.light_capacity} if tiny)" if queue.light_capacity > queue.capacity else ""
        lines.append(f"     queue: {queue.capacity} items{small}, {limit}")
    lines.append("consumer, whose demand drives every stage" if plan.on_demand else "consumer")
    return Explanation("\n".join(lines))


def _describe(segment: Segment, limit: str) -> str:
    head, parts = segment.head, []
    if head.stages:
        facts = [head.stages[0].executor]
        if isinstance(head, Call):
            facts = [f"{facts[0]} x{head.workers}{', tuned' if head.tuned else ''}"]
            facts.append(f"{head.window_size} items and {limit} in flight")
            facts += ["fused"] * (len(head.stages) > 1) + ["writes into the batch"] * (head.reserve_row is not None)
        parts.append(f"{' + '.join(stage.name for stage in head.stages)} [{'; '.join(facts)}]")
    parts += [f"{step.stage.name} [inline]" for step in segment.operators if step.stage]
    return " -> ".join(parts)
