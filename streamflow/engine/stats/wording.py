"""Advice in words, for the terminal, the live page and the dashboards."""

import json
from collections.abc import Sequence

from streamflow.engine.stats import evidence
from streamflow.engine.stats.advice import AT_CAMERAS, CONSUMER, HEALTHY, Action, Advice, Cause, Change
from streamflow.engine.stats.figures import PipelineFigures, duration

_NAMED_CAMERAS = 5

# Each must hold for every stage that can have that cause, since a dashboard has nothing but this text.
NEXT_STEPS = {
    Cause.CONSUMER: "The loader is fast enough.",
    Cause.ARRIVALS: "The stages keep up, so the cameras or callers set the pace.",
    Cause.FAILING: "Read its errors in the log.",
    Cause.STUCK: "Look at what it waits for: `py-spy dump --pid PID` shows that.",
    Cause.LOOP_BLOCKED: "Other code blocks the event loop: move the blocking call into asyncio.to_thread().",
    Cause.CAMERA_DOWN: "Check the camera's power, network, address and password.",
    Cause.CAMERA_FROZEN: "A camera sends one picture over and over: restart it.",
    Cause.CAMERA_SLOW: "A camera sends a fraction of its usual frames: check it and its network.",
    Cause.CONSUMER_BEHIND: "The consumer is too slow for the cameras, and its work belongs in a stage with workers.",
    Cause.IN_TURNS: "Too few frames are under way for the stages to overlap, so their times add up.",
    Cause.BURSTS: "The stages have time to spare, but input comes in bursts.",
    Cause.SOURCE: "The source is slow to give items.",
    Cause.INDEXING: "Files are being indexed for the first time. Later epochs and runs will not need that.",
    Cause.STORAGE: "Storage is slow: most of the time goes to waiting for files.",
    Cause.DECODING: "Decoding is the limit.",
    Cause.MODEL: "The model is the ceiling: it needs less to do, or a faster device.",
    Cause.EVENT_LOOP: "It holds up the event loop, one item at a time, and belongs on workers.",
    Cause.GIL: "It holds the GIL, so more threads will not help: it needs processes.",
    Cause.CORES: "The cores are busy, so more workers will not help: it needs less work, or more cores.",
    Cause.WORKERS: "It has too few workers.",
    Cause.SERIAL: "More workers will not help it: only less work on each item will.",
}

_ACTIONS = {
    Action.SET: "give {stage} {settings}",
    Action.MAKE_PLAIN: "make it a plain function, and give {stage} {settings}",
    Action.MAKE_IMPORTABLE: "define it at the top of a module, and give {stage} {settings}",
    Action.MOVE_TO_MAP: "move its work into a map() with {settings}",
    Action.LOAD_IN_MAP: "let it give only names, and load them in a map() with {settings}",
    Action.SHRINK: "put a resize() before {stage}",
    Action.PREPARE: "re-encode the videos with `streamflow prepare`",
    Action.CACHE: "add cache(), if the frames fit on disk: it helps from the second epoch",
    Action.COPY: "copy the videos to a local disk",
    Action.INDEX: "index them ahead with `streamflow probe`",
}


def describe(advice: Advice | None, stats: PipelineFigures) -> str:
    if advice is None:
        return "The pipeline has not run yet."
    if advice.cause is Cause.CONSUMER:
        return f"{_symptom(stats)[:-1]}: the consumer is the bottleneck; the loader is fast enough."
    return " ".join(filter(None, [headline(advice), details(advice, stats)]))


def headline(advice: Advice) -> str:
    """Return what is wrong, or that nothing is, in one sentence."""
    stage = "the consumer" if advice.stage == CONSUMER else repr(advice.stage)
    cameras = listed(advice.cameras)
    special = {
        Cause.FAILING: f"Stage {stage} is failing.",
        Cause.STUCK: f"Stage {stage} is stuck{f' on camera {cameras}' * bool(cameras)}.",
        Cause.LOOP_BLOCKED: "The event loop is blocked.",
        Cause.CAMERA_DOWN: f"No frames come from {cameras}.",
        Cause.CAMERA_FROZEN: f"The picture of {cameras} is frozen.",
        Cause.CAMERA_SLOW: f"The frame rate of {cameras} has fallen.",
    }
    if advice.cause in HEALTHY:
        return NEXT_STEPS[advice.cause]
    return special.get(advice.cause, f"The bottleneck is {stage}.")


def details(advice: Advice, stats: PipelineFigures) -> str:
    """Return the evidence for the headline, and what to do."""
    if advice.cause in HEALTHY:
        return _symptom(stats) if advice.cause is Cause.CONSUMER else ""
    changes = [describe_change(change) for change in advice.changes]
    changes[1:] = [f"Or {change[0].lower()}{change[1:]}" for change in changes[1:]]
    return " ".join(filter(None, [*_evidence(advice, stats), NEXT_STEPS[advice.cause], *changes]))


def describe_change(change: Change) -> str:
    settings = " and ".join(f"{name}={json.dumps(value)}" for name, value in change.settings.items())
    stage = "serve()" if "max_pending" in change.settings else repr(change.stage)
    text = _ACTIONS[change.action].format(stage=stage, settings=settings)
    return f"{text[0].upper()}{text[1:]}."


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_CAMERAS
    return ", ".join(map(repr, names[:_NAMED_CAMERAS])) + f" and {more} more" * (more > 0)


def _evidence(advice: Advice, stats: PipelineFigures) -> list[str]:
    if advice.cause in AT_CAMERAS:
        error = stats.sources[advice.cameras[0]].get("error") if len(advice.cameras) == 1 else None
        return [error[0].upper() + error[1:]] if error else []
    if advice.cause is Cause.LOOP_BLOCKED:
        return [_symptom(stats), f"The loop stood still {evidence.blocked_loop_share(stats):.0%} of the time."]
    if advice.stage == CONSUMER:
        if evidence.consumer_hangs(stats):
            return [f"It has had its last item for {duration(stats.consumer_step_s)}: look at what it waits for."]
        step_s = (stats.elapsed_s - stats.consumer_wait_s) / max(1, stats.items)
        return [_symptom(stats), f"It spends {duration(step_s)} on each item."]
    stage = stats[advice.stage]
    if advice.cause is Cause.FAILING:
        return [f"It raised {stage.last_error or 'errors'} on {stage.errors + stage.skips:,} items."]
    if advice.cause is Cause.STUCK:
        if not stage.usual_call_s or not stage.longest_call_s:
            return ["It has finished no item in this time, and may still be starting."]
        return [f"A call has lasted {duration(stage.longest_call_s)}; most take under {duration(stage.usual_call_s)}."]
    if stage.role == "arrivals":
        return [_symptom(stats)]
    return [_symptom(stats), f"It takes {duration(stage.latency.mean_s)} a call."]


def _symptom(stats: PipelineFigures) -> str:
    if stats.stages[0].role != "arrivals":
        return f"The consumer waits {stats.wait_share:.0%} of the time."
    if stats.drop_share > evidence.NEGLIGIBLE_LOSS:
        return f"{stats.drop_share:.0%} of the {'frames are dropped' if stats.sources else 'requests are refused'}."
    if stats.sources:
        return f"Frames come {duration(max(each['lag_s'] for each in stats.sources.values()))} late."
    if (late := evidence.unanswered_share(stats)) > evidence.NEGLIGIBLE_LOSS:
        return f"{late:.0%} of the requests time out."
    return f"An answer takes {duration(stats.latency.mean_s)}, of which {duration(evidence.service_s(stats))} is work."
