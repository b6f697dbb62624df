"""Readings as the live page shows them. Every sentence and verdict is made here, and the page only lays them out."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from streamflow.engine.stats import evidence, wording
from streamflow.engine.stats.advice import AT_CAMERAS, CONSUMER, HEALTHY, Advice, Cause
from streamflow.engine.stats.cameras import FLAP_WINDOW_S, FLAPS, camera_fault, saving_losses
from streamflow.engine.stats.figures import Latency, StageStats
from streamflow.engine.stats.snapshot import Stats
from streamflow.engine.stats.table import stage_losses
from streamflow.errors import redact
from streamflow.monitor.ranks import rank_and_size
from streamflow.monitor.recent import Watcher, as_label, kind_of

Json = dict[str, Any]

_FAULTS = {Cause.FAILING, Cause.STUCK, Cause.LOOP_BLOCKED, *AT_CAMERAS}
_SHORTEST_CHARTED_S = 1.0
_LONG_STEP_S = 60.0
_RECENT_CRASH_S = 600.0
_SLOWER_WAIT, _SLOWER_RATE = 0.2, 0.75


def read_process(watcher: Watcher) -> tuple[Json, Json]:
    """Return a summary of this process, and the values to chart, by the `key` of a stage or camera in it."""
    values: Json = {}
    readings = watcher.read()
    pipelines = [_pipeline(*each, values) for each in readings if each.total.stages or each.total.sources]
    running = {label for label, total, _ in readings if total.running}
    notes = [
        _note("bad", f"Pipeline {label!r} has ended with {as_label(crash.error)}.", "The log has the traceback.")
        for label, crash in watcher.crashes().items()
        if label not in running and time.monotonic() - crash.at < _RECENT_CRASH_S
    ]
    rank, ranks = rank_and_size() or (None, 1)
    name = f"{socket.gethostname()}, process {os.getpid()}"
    return {"name": name, "own": True, "rank": rank, "ranks": ranks, "notes": notes, "pipelines": pipelines}, values


def compare_ranks(processes: list[Json]) -> Json:
    """Name the rank that holds up the others. Ranks in step have one rate, and the slow one alone waits for data."""
    jobs = defaultdict(list)
    for process in processes:
        for pipeline in process["pipelines"] if process.get("rank") is not None and process["state"] == "live" else ():
            if pipeline["running"] and pipeline["kind"] in ("loader", "job"):
                jobs[pipeline["name"]].append((process, pipeline))
    for ranks in jobs.values():
        waits, rates = ([pipeline[figure] for _, pipeline in ranks] for figure in ("wait", "rate"))
        if max(waits) - min(waits) > _SLOWER_WAIT:
            process, pipeline = ranks[waits.index(max(waits))]
            why = f"It waits for data {max(waits):.0%} of the time, and the quickest rank {min(waits):.0%}."
        elif min(rates) < _SLOWER_RATE * max(rates):
            process, pipeline = ranks[rates.index(min(rates))]
            why = f"It gets {min(rates):,.0f} {pipeline['unit']} a second, and the quickest rank {max(rates):,.0f}."
        else:
            continue
        note = _note("warn", f"Rank {process['rank']} is the slowest.", f"{why} {pipeline['verdict']['headline']}")
        return {"slowest": process["name"], "notes": [note]}
    size = max((process.get("ranks", 1) for process in processes), default=1)
    if (unseen := size - sum(process["state"] != "absent" for process in processes)) > 0:
        why = "A slow one would hold this one up. `streamflow monitor URL…` shows the ranks of several hosts."
        return {"notes": [_note("idle", f"{unseen} of the {size} ranks can't be seen from here.", why)]}
    return {"notes": []}


def _pipeline(label: str, total: Stats, recent: Stats, values: Json) -> Json:
    advice, seconds = recent.advice, max(recent.elapsed_s, 1e-9)
    blamed = advice.stage if advice and advice.cause not in (Cause.ARRIVALS, Cause.LOOP_BLOCKED) else None
    unit, rate, delivered = "frames", recent.frames / seconds, total.frames
    if kind_of(total) == "serve":  # what its consumer counts is batches
        unit, rate, delivered = "requests", recent.stages[0].items / seconds, total.stages[0].items
    elif not total.frames:
        unit, rate, delivered = "items", recent.items / seconds, total.items
    stages = [_stage(stage, total[stage.name], seconds) for stage in recent.stages]
    if stages and kind_of(total) != "serve":
        figures = [rate, *_quantiles(recent.latency), 1 - recent.wait_share, None]
        stages.append({"name": CONSUMER, "runs_on": "your loop", "unit": unit, "losses": [], "values": figures})
    active = total.running or any(figures["recording"] for figures in total.sources.values())
    cameras = [_camera(name, total, recent) for name in recent.sources]
    for stage in stages:
        stage["blamed"], stage["name"] = stage["name"] == blamed, as_label(stage["name"])
    for group, parts in (("stage", stages), ("camera", cameras)):
        for number, part in enumerate(parts):
            part["key"] = f"{label}\n{part['name']}\n{number if group == 'stage' else group}"
            part["values"] = [None if value is None else float(f"{value:.4g}") for value in part["values"]]
            if active and (group == "camera" or recent.elapsed_s > _SHORTEST_CHARTED_S):
                values[part["key"]] = part["values"]
    p50_s, p99_s = _quantiles(recent.latency)
    return {
        "name": label,
        "kind": kind_of(total),
        "running": active,
        "stalled": total.running and not recent.items and bool(advice and advice.cause is Cause.STUCK),
        "elapsed_s": total.elapsed_s,
        "unit": unit,
        "rate": rate,
        "delivered": delivered,
        "wait": recent.wait_share,
        "dropped": recent.drop_share,
        "unanswered": evidence.unanswered_share(recent) if stages else 0.0,
        "p50_s": p50_s,
        "p99_s": p99_s,
        "verdict": _note("ok", "No pipeline reads these cameras.")
        if active and not total.running
        else _verdict(advice, recent),
        "notes": list(_notes(total, recent, advice, cameras)) if active else [],
        "stages": stages,
        "cameras": cameras,
    }


def _verdict(advice: Advice | None, recent: Stats) -> Json:
    if advice is None:
        return _note("idle", wording.describe(None, recent))
    tone = "ok" if advice.cause in HEALTHY else "bad" if advice.cause in _FAULTS else "warn"
    return _note(tone, wording.headline(advice), wording.details(advice, recent)) | {"cause": advice.cause}


def _notes(total: Stats, recent: Stats, advice: Advice | None, cameras: list[Json]) -> Iterator[Json]:
    """Yield what is wrong beside the verdict, which can name only one thing."""
    named = advice.cameras if advice and total.running else ()
    troubled = defaultdict(list)
    for camera in cameras:
        if camera["tone"] in ("bad", "warn") and (camera["name"] not in named or camera["state"] == "flapping"):
            troubled[camera["state"]].append(camera["name"])
    if troubled:
        states = (
            f"{wording.listed(names)} {'are' if names[1:] else 'is'} {state}" for state, names in troubled.items()
        )
        yield _note("bad", f"Camera {'; '.join(states)}.")
    if losing := [name for name, figures in total.sources.items() if saving_losses(figures)]:
        losses = "; ".join(f"{name}: {', '.join(saving_losses(total.sources[name]))}" for name in losing[:3])
        yield _note("bad", f"Video of {wording.listed(losing)} has not been saved.", f"{losses}. The log says why.")
    for stage in recent.stages:
        if stage.tallies.get("unwritten_frames"):
            yield _note("bad", f"Stage {stage.name!r} can't reach its target, and loses frames.", "The log says why.")
    if not total.sources and total.consumer_step_s > _LONG_STEP_S and evidence.consumer_hangs(total):
        held = f"The consumer has had its last item for {total.consumer_step_s:.0f} s."
        yield _note("warn", held, "Unless it validates or saves, it is stalled: `py-spy dump` shows where.")


def _stage(stage: StageStats, total: StageStats, seconds: float) -> Json:
    rate = (stage.frames if total.frames else stage.items) / seconds
    workers = "per camera" if stage.role == "arrivals" else f"×{stage.workers}"
    return {
        "name": stage.name,
        "runs_on": stage.executor if stage.executor == "inline" else f"{stage.executor} {workers}",
        "unit": "frames" if total.frames else "items",
        "capacity": stage.queue_capacity,
        "losses": stage_losses(total),
        "values": [rate, *_quantiles(stage.latency), stage.utilization, stage.queue_depth],
    }


def _camera(name: str, total: Stats, recent: Stats) -> Json:
    now, seconds = recent.sources[name], max(recent.elapsed_s, 1e-9)
    fault, error = camera_fault(now), redact(now["error"] or "")
    hung_in = [stage.name for stage in recent.stages if name in evidence.hung_cameras(stage, recent)]
    if not (total.running or now["recording"]) or now["ended"]:
        tone, state, why = "idle", "ended" if now["ended"] else "stopped", ""
    elif now["flaps"] >= FLAPS:
        why = f"It has reconnected {now['flaps']} times in {FLAP_WINDOW_S / 60:.0f} minutes. {_sentence(error)}"
        tone, state = "warn" if now["up"] else "bad", "flapping"
    elif fault is Cause.CAMERA_DOWN:
        tone, state, why = "bad", "down", _sentence(error) or "It is connecting."
    elif hung_in:
        tone, state, why = "bad", "stuck", f"Its call of stage {hung_in[0]!r} has not returned."
    elif fault is Cause.CAMERA_FROZEN:
        tone, state, why = "bad", "frozen", f"Its picture has not changed for {now['still_s']:.0f} s."
    elif fault is Cause.CAMERA_SLOW:
        tone, state, why = "warn", "slow", f"It sends {now['fps']:.1f} frames a second, of {now['usual_fps']:.0f}."
    else:
        tone, state, why = "ok", "recording" if now["recording"] else "live", ""
    why = f"{why} Its recording is failing now." if now["recording_error"] else why
    losses = [f"{loss}." for loss in saving_losses(total.sources[name])]
    return {
        "name": name,
        "tone": tone,
        "state": state,
        "why": " ".join([why, *losses]).strip(),
        "delivered": now["delivered"] / seconds,
        "dropped": min(1.0, now["drops"] / max(1, now["offered"])),
        "lag_s": now["lag_s"] if now["up"] else None,
        "values": [now["received"] / seconds if total.running and seconds > _SHORTEST_CHARTED_S else now["fps"]],
    }


def _quantiles(latency: Latency) -> list[float | None]:
    return [latency.quantile(share) if any(latency.counts) else None for share in (0.5, 0.99)]


def _note(tone: str, headline: str, details: str = "") -> Json:
    return {"tone": tone, "headline": redact(headline), "details": redact(details)}


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
