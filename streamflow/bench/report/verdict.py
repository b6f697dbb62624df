"""The results in plain sentences."""

import math

from streamflow.bench.ratios import Ratio, paired_ratio, times
from streamflow.bench.results import Results, Row, best_rows

NO_GPU = "No GPU was used, so this is DALI's CPU path, and it tells nothing of NVDEC."
_FAIR_SHARE = 0.85


def verdict(results: Results) -> dict[str, list[str]]:
    """Return the sentences for each contest. Each loader is judged at its own best setting."""
    sentences = {}
    for contest, rows in results.contests().items():
        best = best_rows(rows)
        racers = [row for row in best if row.races]
        lines = [*_standing(rows, int(results.machine["cores"])), *_opt_in(best), *_with_model(rows, racers)]
        subjects = _subjects(racers)
        for place, subject in enumerate(subjects):
            lines += _against_each(subject, [row for row in racers if row not in subjects[:place]])
        if results.settings["device"] == "cpu" and any(row.loader == "dali" and row.counts for row in racers):
            lines.append(NO_GPU)
        sentences[contest] = lines
    return sentences


def best_peer(rows: list[Row]) -> Row | None:
    return next((row for row in best_rows(rows) if row.races and row.counts and not row.ours), None)


def limit_for(row: Row, rows: list[Row]) -> Row | None:
    limits = [other for other in rows if other.role == "limit" and other.counts]
    return next((limit for limit in limits if limit.setting == row.setting), limits[0] if limits else None)


def _subjects(racers: list[Row]) -> list[Row]:
    named = [row for row in racers if row.role == "named"]
    usual = [row for name in ("dali", "threads") for row in racers if row.loader == name and row.counts]
    return named or (usual + racers)[:1]


def _name(row: Row) -> str:
    name = "DALI" if row.loader == "dali" else row.loader
    return f"{name} ({row.setting})" if row.setting else name


def _judgement(ratio: Ratio) -> str:
    if ratio.is_meaningful:
        return f"meaningfully {'faster' if ratio.value > 1 else 'slower'}"
    if math.isinf(ratio.high):
        return "no verdict without two runs or more"
    if ratio.is_large:
        return "within the noise, so not meaningful (raise --seconds or --repeats)"
    return "no meaningful difference"


def _comparison(row: Row, other: Row, whom: str) -> str:
    ratio = paired_ratio(row.rates, other.rates)
    return f"{_name(row)} runs at {ratio} the speed of {whom}: {_judgement(ratio)}."


def _against_each(subject: Row, racers: list[Row]) -> list[str]:
    if not subject.counts:
        return [f"There is no verdict on {_name(subject)} ({subject.status}): {subject.problem}."]
    others = [row for row in racers if row is not subject and row.counts]
    return [_comparison(subject, other, _name(other)) for other in others]


def _standing(rows: list[Row], cores: int) -> list[str]:
    best = best_rows(rows)
    racers = [row for row in best if row.races and row.counts]
    if not racers:
        return []
    lines = [f"The fastest is {_name(racers[0])}, at {racers[0].rate:,.0f} {racers[0].unit}/s"]
    limit = limit_for(racers[0], rows)
    lines[0] += f", {racers[0].rate / limit.rate:.2f} of the limit." if limit else "."
    lines[0] += _crowding(rows, cores)
    ours, peer = next((row for row in racers if row.ours and row.loader == "threads"), None), best_peer(best)
    if ours and peer and ours not in _subjects(racers):
        lines.append(_comparison(ours, peer, f"the best peer, {_name(peer)}"))
    return lines


def _crowding(rows: list[Row], cores: int) -> str:
    """The limit keeps every core busy, so what it didn't get went to something else."""
    limits = [sample for row in rows if row.role == "limit" and row.counts for sample in row.samples]
    seconds = sum(sample.seconds for sample in limits)
    if seconds < 1 or (used := sum(sample.cpu_s for sample in limits) / seconds) >= _FAIR_SHARE * cores:
        return ""
    return f" Don't trust these figures: the limit got only {used:.1f} of {cores} cores, so the machine was busy."


def _opt_in(best: list[Row]) -> list[str]:
    extras, peer = [row for row in best if row.role == "opt-in" and row.counts], best_peer(best)
    default = next((row for row in best if row.races and row.ours and row.loader == "threads" and row.counts), None)
    fixed = [row for row in extras if row.numbers["workers"] and default and not default.numbers["workers"]]
    lines = []
    for row in extras:
        if row.loader.endswith("no exporter") and default:
            lines.append(
                f"With the exporter and its scrapes, threads runs at {paired_ratio(default.rates, row.rates)}."
            )
        elif row not in fixed and peer:
            lines.append(f"Opt-in: {_comparison(row, peer, f'the best peer, {_name(peer)}')} Its cost: {row.note}.")
    if fixed and default:
        ratio = paired_ratio(default.rates, fixed[0].rates)
        lines.append(
            f'workers="auto" runs at {ratio} the speed of the best fixed count, {fixed[0].numbers["workers"]}.'
        )
    return lines


def model_alone_for(row: Row, rows: list[Row]) -> Row | None:
    return next(
        (other for other in rows if other.role == "model" and other.counts and other.setting == row.setting), None
    )


def _with_model(rows: list[Row], racers: list[Row]) -> list[str]:
    lines = []
    for row in racers:
        if not (row.counts and (alone := model_alone_for(row, rows))):
            continue
        slowdown = times(row.per_batch("step_s") / alone.per_batch("step_s"))
        line = f"With {_name(row)} an iteration takes {row.per_batch('seconds') * 1000:,.1f} ms, and the step takes"
        line += f" {slowdown} its time alone."
        if (model := alone.mean("alone_rate")) and (loader := row.mean("alone_rate")):
            line += f" For inference the {'loader' if loader < model else 'model'} is the ceiling:"
            line += f" the loader gives {loader:,.0f} frames/s, and the model takes {model:,.0f}."
        lines.append(line)
    return lines
