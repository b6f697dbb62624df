"""Manifests that are tables: CSV and TSV with or without a header, and lists of `path label [start end]`."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter

from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    Listing,
    find_fields,
    is_field_name,
    read_segment,
)
from streamflow.sources.dataset.files import VIDEO_EXTENSIONS, is_url, is_video_name

_DELIMITERS = "\t;,|"
_SPACES = " "
_MOST_TITLE_LINES = 30
_BY_POSITION = {"path": 0, "label": 1, "start": 2, "end": 3}
_VIDEO_ENDING = rf"\.(?i:{'|'.join(sorted(VIDEO_EXTENSIONS))})(?:\?\S*)?"
_NAMES_A_VIDEO = re.compile(rf"{_VIDEO_ENDING}(?![^\s\"',;|])")
_PATH_AND_REST = re.compile(rf"""(?:"([^"]*)"|'(.*?)'|(.*{_VIDEO_ENDING})|(\S+))(?:\s+(.*))?""")
_USUAL_ROW = re.compile(r"([^\s'].*\.(?:mp4|avi|mkv|webm|mov))\s+([0-9]+)(?:\s+([0-9.]+)\s+([0-9.]+))?")
_NUMBER = re.compile(r"[-+]?[0-9.][0-9.:,eE+-]*")
_NUMBER_THEN_CELL = re.compile(r"([0-9]+)[,;]([^0-9].*)")
_WORDS = re.compile(r'"([^"]*)"|(\S+)')


@dataclass(frozen=True, slots=True)
class _Layout:
    delimiter: str
    fields: dict[str, int]
    first_line: int  # counted from 0
    header: list[str] | None = None


def read_table(listing: Listing, lines: list[str]) -> bool:
    """Add the rows in `lines` to `listing`, with labels as text. Return whether they name videos by YouTube id."""
    layout = _find_layout(listing, lines)
    fields, header = layout.fields, layout.header
    width = len(header) if header else 0
    path_at, label_at = fields.get("path", fields.get("youtube_id", 0)), fields.get("label")
    has_bounds = not fields.keys().isdisjoint(SEGMENT_FIELDS)
    pick_bounds = itemgetter(*(fields.get(name, -1) for name in SEGMENT_FIELDS))  # -1 is an empty cell, added below
    read_bounds = lru_cache(maxsize=1024)(read_segment)
    needed = max(fields.values()) + 1

    for line, cells in _rows(listing, lines, layout):
        count = len(cells)
        if count < needed:
            cells += [""] * (needed - count)
        path = cells[path_at].strip()
        if not path or path[0] == "#" or (header and path == header[path_at]):
            if not "".join(cells).strip() or _is_comment(lines[line - 1]) or [c.strip() for c in cells] == header:
                continue
            if not path:
                raise listing.error_at(line, "there is no path")
        if count > (width or 4) and "".join(cells[width or 4 :]).strip():
            expected = f"the header has {width}" if header else "path, label, start and end are 4"
            raise listing.error_at(line, f"there are {count} values, but {expected}. Quote those with a separator")
        segment = WHOLE_VIDEO
        if has_bounds:
            cells.append("")
            try:
                segment = read_bounds(*pick_bounds(cells))
            except ValueError as error:
                raise listing.error_at(line, error) from None
        listing.add(line, path, "" if label_at is None else cells[label_at].strip(), segment)
    return "path" not in fields


def _rows(listing: Listing, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the number of the line on which it starts."""
    line = layout.first_line + 1
    body = lines[layout.first_line :]
    if layout.delimiter == _SPACES:
        plain = layout.header is None or (len(layout.header) <= 4 and layout.fields.items() <= _BY_POSITION.items())
        yield from enumerate(map(_split_path_first if plain else _split_words, body), line)
        return
    reader = csv.reader((f"{text}\n" for text in body), delimiter=layout.delimiter, skipinitialspace=True)
    used = layout.fields.values()
    try:
        for cells in reader:
            end = layout.first_line + reader.line_num
            # A note may span lines. An open quote does too, and would swallow the rows below it.
            for at, cell in enumerate(cells) if end > line or end == len(lines) else ():
                if "\n" in cell.strip() and (at in used or end == len(lines) or _NAMES_A_VIDEO.search(cell)):
                    raise listing.error_at(line, "a quote is not closed on this line")
            yield line, cells
            line = end + 1
    except csv.Error as error:
        raise listing.error_at(line, f"a quote is not closed, or this is not a table ({error})") from None


def _find_layout(listing: Listing, lines: list[str]) -> _Layout:
    """Find the header, or else the first row. What stands above either is a title."""
    top: list[int] = []
    for index, text in enumerate(lines):
        if text.strip(f' "{_DELIMITERS}') and (not _is_comment(text) or _header_in(text)):
            top.append(index)
            if len(top) > _MOST_TITLE_LINES or _NAMES_A_VIDEO.search(text):
                break
    if not top:
        return _Layout(_SPACES, _BY_POSITION, 0)
    first_row = top.pop() if _NAMES_A_VIDEO.search(lines[top[-1]]) else None

    headers = [
        (sum(map(is_field_name, found[1])), index, *found) for index in top if (found := _header_in(lines[index]))
    ]
    if headers:
        _, index, delimiter, names = max(headers, key=lambda header: (header[0], header[1] == top[-1], -header[1]))
        return _layout_under(listing, index, delimiter, names, None if first_row is None else lines[first_row])

    if first_row is None:
        return _Layout(_delimiter_of(lines, top[0]), _BY_POSITION, top[0])
    delimiter = _delimiter_of(lines, first_row)
    cells = _split(lines[first_row], delimiter)
    above = _split(lines[top[-1]], delimiter) if top else []
    under_unknown_header = delimiter != _SPACES and sum(map(bool, above)) == sum(map(bool, cells)) > 1
    if not is_video_name(cells[0]) or (under_unknown_header and not _could_be_row(above)):
        cause = "the columns can't be told apart. Name them in a header: path, label, start, end"
        raise listing.error_at((top[-1] if under_unknown_header else first_row) + 1, cause)
    while top and _could_be_row(_split(lines[top[-1]], delimiter)):
        first_row = top.pop()
    return _Layout(delimiter, _BY_POSITION, first_row)


def _layout_under(listing: Listing, index: int, delimiter: str, names: list[str], row: str | None) -> _Layout:
    try:
        fields = dict(find_fields(tuple(names)))
    except ValueError as error:
        raise listing.error_at(index + 1, error) from None
    if len(names) == 1:
        delimiter = "\t"  # so that commas and spaces are part of the path
    if "path" not in fields and row is not None:
        holding_videos = [at for at, cell in enumerate(_split(row, delimiter)[: len(names)]) if is_video_name(cell)]
        if len(holding_videos) == 1:
            fields["path"] = holding_videos[0]
    if "path" not in fields and "youtube_id" not in fields:
        raise listing.error_at(index + 1, f"none of the columns {names} is named path, file, video or youtube_id")
    return _Layout(delimiter, fields, index + 1, names)


def _header_in(text: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the column names, if this line is a header."""
    text = text.lstrip("#")
    delimiter = max(_DELIMITERS, key=lambda delimiter: sum(map(is_field_name, _split(text, delimiter))))
    if any(map(is_field_name, names := _split(text, delimiter))):
        return delimiter, names
    names = _split_words(text)
    # Most words must be known, or the title "Video list" would be a header.
    return (_SPACES, names) if 2 * sum(map(is_field_name, names)) > len(names) else None


def _delimiter_of(lines: list[str], first_row: int) -> str:
    """Return what follows the path in the first row, or else a delimiter that all the first rows have."""
    row = lines[first_row]
    if (endings := list(_NAMES_A_VIDEO.finditer(row))) and (after := row[endings[-1].end() :].lstrip("\"' ")):
        return after[0] if after[0] in _DELIMITERS else _SPACES
    rows = [text for text in lines[first_row : first_row + 100] if text.strip()]
    return next((delimiter for delimiter in _DELIMITERS if all(delimiter in text for text in rows)), _SPACES)


def _could_be_row(cells: list[str]) -> bool:
    """Return whether a line above the first known video is a row too, whose file has an unusual name."""
    path = cells[0]
    numbered = len(cells) > 1 and cells[1].isdigit() and " " not in path and not path.isalpha()
    return numbered or is_url(path) or re.fullmatch(r"\S*(?:/\S+|\.[A-Za-z]\w{1,4})", path) is not None


def _is_comment(text: str) -> bool:
    text = text.lstrip()
    return text.startswith("#") and (text[1:2] in "# \t" or not _NAMES_A_VIDEO.search(text))


def _split(text: str, delimiter: str) -> list[str]:
    if delimiter == _SPACES:
        return _split_path_first(text)
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))] or [""]
    except csv.Error:
        return [text]


def _split_words(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in _WORDS.findall(text)]


def _split_path_first(text: str) -> list[str]:
    """Split `path label [start [end]]`, where the path and the label may hold spaces."""
    if '"' not in text and (usual := _USUAL_ROW.fullmatch(text)):
        return list(usual.groups(""))
    # A spreadsheet takes such a line for one cell, and may save it quoted, with empty cells after it.
    text = text.strip().rstrip(",;")
    if (
        text.count('"') == 2
        and text[0] == text[-1] == '"'
        and _NAMES_A_VIDEO.search(text)
        and not is_video_name(text[1:-1])
    ):
        text = text[1:-1]
    if not (match := _PATH_AND_REST.fullmatch(text)):
        return [""]
    path, rest = match[1] or match[2] or match[3] or match[4] or "", match[5] or ""
    if extra_cell := _NUMBER_THEN_CELL.fullmatch(rest):
        return [path, *extra_cell.groups()]
    words = _split_words(rest) if '"' in rest else rest.split()
    if len(words) > 1 and not rest.startswith('"') and not _NUMBER.fullmatch(words[0]):
        has_bounds = len(words) > 2 and all(map(_NUMBER.fullmatch, words[-2:]))
        return [path, *rest.rsplit(maxsplit=2)] if has_bounds else [path, rest]
    if len(words) > 1 and not rest.startswith('"') and not any(map(_NUMBER.fullmatch, words[1:])):
        return [path, rest]  # a name such as "3 point shot"
    return [path, *words]
