"""The results in plain sentences: the answer to each contest, and the details behind it."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from streamflow.bench.ratios import MEANINGFUL, Ratio, paired_ratio, ratio_of_turns, times
from streamflow.bench.results import Results, Row, best_rows

OTHER_RELEASE = "threads, other release"
_FAIR_SHARE = 0.85
_FAR_APART = 3.0  # nobody needs such a ratio to within a few percent
_MEASURE_MORE = "Raise --time-limit, --repeats or --seconds."


class Answer(NamedTuple):
    opening: str  # one short sentence
    reason: str
    ratio: Ratio | None = None

    def __str__(self) -> str:
        return f"{self.opening} {self.reason}"


def speed_ratio(row: Row, other: Row) -> Ratio:
    """Compare two rows turn by turn if they took turns together, and otherwise run by run."""
    shapes = [[(len(sample.turns), sample.unbroken) for sample in each.samples] for each in (row, other)]
    if row.setting != other.setting or shapes[0] != shapes[1] or not all(sample.turns for sample in row.samples):
        return paired_ratio(row.rates, other.rates)
    these, those = (np.concatenate([sample.weighted_turns for sample in each.samples]) for each in (row, other))
    batches = min(sum(sample.batches for sample in each.samples) for each in (row, other))
    return ratio_of_turns(row.rate / other.rate, these, those, batches)


def is_settled(rows: list[Row], cores: int) -> bool:
    """Whether more runs of one case would add nothing: every ratio is precise, or the machine is too busy for any."""
    racers = [row for row in rows if row.counts and row.races]
    pairs = list(itertools.combinations(racers, 2))
    pairs += [(row, racer) for row in rows if row.counts and row.role == "opt-in" for racer in racers[:1]]
    ratios = itertools.starmap(speed_ratio, pairs)
    return bool(crowding(rows, cores)) or all(
        (ratio.is_precise and ratio.judgement != "inconclusive")
        or ratio.low > _FAR_APART
        or ratio.high < 1 / _FAR_APART
        for ratio in ratios
    )


def answers(results: Results) -> dict[str, Answer]:
    """Return the verdict on each contest. Each loader is judged at its own best setting."""
    return {contest: _answer(rows, results) for contest, rows in results.contests().items()}


def details(results: Results) -> dict[str, list[str]]:
    """Return the other findings of each contest."""
    sentences: dict[str, list[str]] = {}
    for contest, rows in results.contests().items():
        best = best_rows(rows)
        racers = [row for row in best if row.races]
        subjects = _subjects(racers)
        lines = [_failure(row) for row in subjects[1:] if not row.counts]
        if not crowding(rows, int(results.machine["cores"])):
            lines += [*_standing(rows), *_opt_in(best), *_with_model(rows, racers)]
            for place, subject in enumerate(subjects):
                others = [row for row in racers if row.counts and subject.counts and row not in subjects[: place + 1]]
                lines += [_comparison(subject, other, _name(other)) for other in others]
        beside = [row for row in racers if row.loader == "dali" and row.counts and row is not subjects[0]]
        sentences[contest] = lines + [caveat for row in beside if (caveat := _without_nvdec(row, results))]
    return sentences


def best_peer(rows: list[Row]) -> Row | None:
    return next((row for row in best_rows(rows) if row.races and row.counts and not row.ours), None)


def our_default(rows: list[Row]) -> Row | None:
    return next(
        (row for row in best_rows(rows) if row.races and row.counts and row.ours and row.loader == "threads"), None
    )


def limit_for(row: Row, rows: list[Row]) -> Row | None:
    limits = [other for other in rows if other.role == "limit" and other.counts]
    return next((limit for limit in limits if limit.setting == row.setting), limits[0] if limits else None)


def model_alone_for(row: Row, rows: list[Row]) -> Row | None:
    return next(
        (other for other in rows if other.role == "model" and other.counts and other.setting == row.setting), None
    )


def crowding(rows: list[Row], cores: int) -> str:
    """Return why the figures can't be trusted, if so. The limit keeps every core busy, unless something else does."""
    limits = [sample for row in rows if row.role == "limit" and row.counts for sample in row.samples]
    seconds = sum(sample.seconds for sample in limits)
    if seconds < 1 or (used := sum(sample.cpu_s for sample in limits) / seconds) >= _FAIR_SHARE * cores:
        return ""
    return f"the machine was busy: bare decoding got only {used:.1f} of {cores} cores"


def _subjects(racers: list[Row]) -> list[Row]:
    """Return the loaders that the user asked about, the main one first."""
    if named := [row for row in racers if row.role == "named"]:
        return sorted(named, key=lambda row: (row.loader != "dali", not row.counts, not row.ours))
    dali = [row for row in racers if row.loader == "dali" and row.role == "baseline" and row.counts]
    return (dali + [row for row in racers if row.loader == "threads" and row.counts] + racers)[:1]


def _answer(rows: list[Row], results: Results) -> Answer:
    if busy := crowding(rows, int(results.machine["cores"])):
        return Answer("There is no verdict.", f"{busy.capitalize()}. Run it again when nothing else does.")
    racers = [row for row in best_rows(rows) if row.races]
    if not racers:
        return Answer("There is no verdict.", "No loader ran.")
    subject = _subjects(racers)[0]
    if not subject.counts:
        return Answer(f"There is no verdict on {_name(subject)} ({subject.status}).", f"The cause: {subject.problem}.")
    others = [row for row in racers if row.counts and row is not subject]
    caveat = f" {_caveat(subject, results)}" * (subject.loader == "dali")
    if not (rival := (subject.ours and best_peer(others)) or next(iter(others), None)):
        speed = f"{_name(subject)} runs at {subject.rate:,.0f} {subject.unit}/s."
        return Answer(speed, f"There is no other loader to compare.{caveat}")
    ratio = speed_ratio(subject, rival)
    if subject.loader == "dali":
        opening, whom = _worth_it(ratio, subject, results), "the best loader without it"
    else:
        whom = "the best peer" if subject.ours and not rival.ours else "the best other loader"
        words = {"equal": "as fast as", "inconclusive": "too close to call against"}
        opening = f"{_name(subject)} is {words.get(ratio.judgement, f'{ratio.judgement} than')} {_name(rival)}."
    more = f" {_MEASURE_MORE}" * (ratio.judgement == "inconclusive")
    return Answer(opening, f"It runs at {ratio} the speed of {whom}, {_name(rival)}.{more}{caveat}", ratio)


def _worth_it(ratio: Ratio, dali: Row, results: Results) -> str:
    verdict = {
        "faster": "DALI is worth it" if ratio.value > MEANINGFUL else "DALI is barely worth it",
        "slower": "DALI is not worth it",
        "equal": "DALI gains nothing",
        "inconclusive": "DALI is too close to call",
    }[ratio.judgement]
    if results.settings["device"] == "cpu":
        return f"Without a GPU, {verdict}."
    return f"Without its own decoder, {verdict}." if _without_nvdec(dali, results) else f"{verdict} here."


def _without_nvdec(dali: Row, results: Results) -> str:
    causes = ["No GPU was used"] * (results.settings["device"] == "cpu")
    causes += ["PyAV did DALI's decoding"] * dali.note.startswith("PyAV decodes")
    return f"{' and '.join(causes)}, so this tells nothing of DALI's GPU decoder." if causes else ""


def _caveat(dali: Row, results: Results) -> str:
    """Return the one thing that most limits a verdict on DALI."""
    if caveat := _without_nvdec(dali, results):
        return caveat
    if results.input.get("origin", "").startswith("a generated sample"):
        return "That is on a generated sample: codec and size decide, so pass your own --videos."
    if not results.settings["model"]:
        return "No model shared the GPU: --model shows what is left beside a training step."
    return "That holds for these videos, this model and this GPU."


def _name(row: Row) -> str:
    name = "DALI" if row.loader == "dali" else row.label
    return f"{name} ({row.setting})" if row.setting else name


def _failure(row: Row) -> str:
    return f"There is no verdict on {_name(row)} ({row.status}): {row.problem}."


def _comparison(row: Row, other: Row, whom: str) -> str:
    ratio = speed_ratio(row, other)
    once = ", from a single measurement" * math.isinf(ratio.high)
    return f"{_name(row)} runs at {ratio} the speed of {whom}: {ratio.judgement}{once}."


def _standing(rows: list[Row]) -> list[str]:
    racers = [row for row in best_rows(rows) if row.races and row.counts]
    if not racers:
        return []
    first, speed = racers[0], f"{racers[0].rate:,.0f} {racers[0].unit}/s"
    if level := [_name(row) for row in racers[1:] if not speed_ratio(first, row).is_beyond_noise]:
        lines = [f"{_name(first)} can't be told from {' or '.join(level)} within the interval. It runs at {speed}"]
    else:
        lines = [f"The fastest is {_name(first)}, at {speed}"]
    limit = limit_for(racers[0], rows)
    lines[0] += f", {racers[0].rate / limit.rate:.2f} of bare decoding." if limit else "."
    ours, peer = our_default(rows), best_peer(rows)
    if ours and peer and ours not in _subjects(racers):
        lines.append(_comparison(ours, peer, f"the best peer, {_name(peer)}"))
    return lines


def _opt_in(best: list[Row]) -> list[str]:
    extras = [row for row in best if row.role == "opt-in" and row.counts]
    peer, default = best_peer(best), our_default(best)
    fixed = [row for row in extras if row.numbers["workers"] and default and not default.numbers["workers"]]
    lines = []
    for row in extras:
        if row.loader.endswith("no exporter") and default:
            lines.append(f"With the exporter and its scrapes, threads runs at {speed_ratio(default, row)}.")
        elif row.loader == OTHER_RELEASE and default:
            lines.append(_comparison(default, row, "the release in the Python of --against"))
        elif row not in fixed and (other := peer or default):
            whom = f"the best peer, {_name(other)}" if peer else _name(other)
            lines.append(f"Opt-in: {_comparison(row, other, whom)} Its cost: {row.note}.")
    if fixed and default:
        ratio, count = speed_ratio(default, fixed[0]), fixed[0].numbers["workers"]
        lines.append(f'workers="auto" runs at {ratio} the speed of the best fixed count, {count}.')
    return lines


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
