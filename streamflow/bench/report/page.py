"""The report as one HTML page that needs no other file and runs no script."""

from collections.abc import Iterable, Sequence
from html import escape

from streamflow.bench.report import plots
from streamflow.bench.report.tables import NAME_COLUMNS, Table, contest_tables, facts, summaries
from streamflow.bench.report.verdict import answers, details
from streamflow.bench.results import Results, Row
from streamflow.bench.workloads.cases import TUNABLE

_LONGEST_OPEN_TABLE = 16
_STYLE = """
body { margin: 0; background: #f5f6f8; color: #1c2330; font: 15px/1.5 system-ui, sans-serif }
main { max-width: 1200px; margin: auto; padding: 24px 16px 48px }
section { background: #fff; border: 1px solid #e4e7ec; border-radius: 8px; margin-top: 20px; padding: 4px 20px 16px }
h1 { font-size: 26px; margin: 0 } h2 { font-size: 19px } h3, summary { font-size: 14px; font-weight: 600 }
summary { cursor: pointer; margin: 14px 0 } header p, .notes, dt, th { color: #5b6575 } header p { margin: 4px 0 0 }
ul { padding-left: 20px } li, dd { overflow-wrap: anywhere } .notes { font-size: 13px; margin: 8px 0 }
.answer { font-size: 17px; overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 520px)); gap: 8px 24px }
.plots svg { width: 100%; height: auto }
.scroll { overflow-x: auto } table { border-collapse: collapse; min-width: 60%; font-size: 13px }
td, th { padding: 5px 10px; border-bottom: 1px solid #e4e7ec; text-align: right; font-variant-numeric: tabular-nums }
td { white-space: nowrap } th { font-weight: 500 } .name { text-align: left } tbody tr:hover { background: #f5f6f8 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 6px 16px; font-size: 13px } dd { margin: 0 }
td:first-child, th:first-child { position: sticky; left: 0; background: #fff }
@media (max-width: 600px) {
  main { padding: 16px 6px } section { padding: 2px 10px 12px } h1 { font-size: 22px } .answer { font-size: 16px }
  dl { grid-template-columns: 1fr; gap: 2px } dt { margin-top: 8px } td, th { padding: 5px 6px }
}
"""


def as_html(results: Results, changes: Sequence[str] = ()) -> str:
    several = len(results.contests()) > 1
    verdicts = "".join(
        f'<p class="answer">{f"<b>{escape(contest)}.</b> " * several}{escape(answer)}</p>'
        for contest, answer in answers(results).items()
    )
    sections = [_section("Verdict", verdicts)]
    if tables := "".join(map(_table, summaries(results))):
        sections.append(_section("Overview", tables))
    if changes:
        sections.append(_section("Changes", _list(changes, "")))
    findings = details(results)
    for contest, rows in results.contests().items():
        figures = "".join(plot.svg() for plot in _plots(contest, rows))
        tables = "".join(map(_table, contest_tables(contest, rows)))
        sections.append(_section(contest, f'<div class="plots">{figures}</div>{_list(findings[contest], "")}{tables}'))
    about = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in facts(results).items())
    sections.append(_section("How it was measured", f"<dl>{about}</dl>"))
    machine = results.machine
    subtitle = f"{machine['CPU']}, {machine['cores']} cores, GPU: {machine['GPU']}. {results.started[:10]}."
    subtitle += " Error bars are one deviation." + " Interrupted." * (not results.complete)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<title>Video loader benchmark</title><link rel="icon" href="data:,"><style>{_STYLE}</style><main>'
        f"<header><h1>Video loader benchmark</h1><p>{escape(subtitle)}</p></header>\n"
        f"{''.join(sections)}</main></html>\n"
    )


def _plots(contest: str, rows: list[Row]) -> list[plots.Plot]:
    racers = [row for row in rows if row.races and row.counts]
    if not racers:
        return []
    drawn = [plots.throughput(contest, rows), plots.wait_distribution(rows)]
    if any(row.mean("step_s") for row in racers):
        drawn.append(plots.wait_against_step(rows))
    swept = [name for name in TUNABLE if len({row.numbers.get(name) for row in racers}) > 1]
    return drawn + [plots.sweep_curve(name, rows) for name in swept]


def _section(title: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{body}</section>\n"


def _list(lines: Iterable[str], style: str) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<ul class="{style}">{items}</ul>' if items else ""


def _table(table: Table) -> str:
    styles = [' class="name"' if name in NAME_COLUMNS else "" for name in table.header]

    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}{s}>{escape(cell)}</{tag}>' for s, cell in zip(styles, cells, strict=True))}</tr>"

    body = "".join(line("td", cells) for cells in table.cells)
    html = f'<div class="scroll"><table><thead>{line("th", table.header)}</thead><tbody>{body}</tbody></table></div>'
    if len(table.cells) > _LONGEST_OPEN_TABLE:
        html = f"<details><summary>{escape(table.title)} ({len(table.cells)} rows)</summary>{html}</details>"
    else:
        html = f"<h3>{escape(table.title)}</h3>{html}"
    return html + _list(table.notes, "notes")
