"""The report as one HTML page that needs no other file and runs no script, and its main plot as an SVG file."""

from collections.abc import Sequence

import jinja2

from streamflow.bench.report import plots
from streamflow.bench.report.tables import contest_tables, facts, summaries
from streamflow.bench.report.verdict import answers, details
from streamflow.bench.results import Results, Row
from streamflow.bench.workloads.cases import TUNABLE

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)


def as_html(results: Results, changes: Sequence[str] = ()) -> str:
    verdicts, findings = answers(results), details(results)
    contests = [
        {
            "name": name,
            "answer": verdicts[name],
            "interval": plots.interval(verdicts[name]),
            "plots": _plots(name, rows),
            "findings": findings[name],
            "tables": contest_tables(name, rows),
        }
        for name, rows in results.contests().items()
    ]
    parts = {"contests": contests, "summaries": summaries(results), "changes": changes, "facts": facts(results)}
    return _TEMPLATES.get_template("page.html").render(results=results, **parts).strip() + "\n"


def as_svg(results: Results) -> str:
    return _TEMPLATES.get_template("plot.jinja").render(plot=plots.throughput_figure(results)).strip() + "\n"


def _plots(contest: str, rows: list[Row]) -> list[plots.Plot]:
    racers = [row for row in rows if row.races and row.counts]
    if not racers:
        return []
    drawn = [plots.throughput(contest, rows), plots.wait_distribution(rows)]
    if any(row.mean("step_s") for row in racers):
        drawn.append(plots.wait_against_step(rows))
    swept = [name for name in TUNABLE if len({row.numbers.get(name) for row in racers}) > 1]
    return drawn + [plots.sweep_curve(name, rows) for name in swept]
