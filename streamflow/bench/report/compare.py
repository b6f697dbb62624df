"""What changed between two results."""

from typing import NamedTuple

from streamflow.bench.ratios import ratio_of
from streamflow.bench.results import Results


class Changes(NamedTuple):
    lines: list[str]
    regressed: bool
    compared: int


def compare(old: Results, new: Results) -> Changes:
    """Return the rows that changed by over 10% and beyond the noise, or that worked before and fail now."""
    lines = [
        f"The {part} differs from the old run's, which may explain a change: {', '.join(changed)}."
        for part, before, now in (
            ("machine", old.machine, new.machine),
            ("input", old.input, new.input),
            ("set of versions", old.versions, new.versions),
        )
        if (changed := [f"{key} was {before.get(key)}" for key in now if before.get(key) != now[key]])
    ]
    earlier = {row.key: row for row in old.rows if row.counts and old.settings["model"] == new.settings["model"]}
    pairs = [(earlier[row.key], row) for rows in new.contests().values() for row in rows if row.key in earlier]
    regressed, steady = False, 0
    for before_row, row in pairs:
        name = ", ".join(filter(None, [row.contest, row.setting, row.loader]))
        if not row.counts:
            lines.append(f"Regression: {name} worked, and now has this status: {row.status}.")
            regressed = True
        elif (ratio := ratio_of(row.rates, before_row.rates)).is_meaningful:
            # These two rows hold no loader, so a change in them is the machine's.
            word = "Change" if row.role in ("limit", "model") else "Regression" if ratio.value < 1 else "Improvement"
            lines.append(f"{word}: {name} went from {before_row.rate:,.0f} to {row.rate:,.0f} {row.unit}/s, {ratio}.")
            regressed |= word == "Regression"
        else:
            steady += 1
    if not pairs:
        lines.append("No row has the same loader, workload and settings in both results, so nothing was compared.")
    elif steady:
        lines.append(f"{steady} of {len(pairs)} rows did not change by more than 10% and beyond the noise.")
    return Changes(lines, regressed, len(pairs))
