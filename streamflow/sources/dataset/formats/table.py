"""Manifests that are tables: CSV and TSV with or without a header, and lists of `path label [start end]`."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamflow.errors import UsageError
from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    Columns,
    Segment,
    find_fields,
    is_field_name,
    no_path_column,
    other_columns,
    path_field,
    segment_of,
)
from streamflow.sources.dataset.files import VIDEO_EXTENSIONS, is_url, is_video_name
from streamflow.sources.dataset.labels import Several
from streamflow.sources.dataset.listing import Listing, parsed
from streamflow.sources.dataset.locate import first_camera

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
class Layout:
    delimiter: str
    fields: dict[str, int]
    first_line: int  # counted from 0
    header: list[str] | None = None
    given: tuple[str, ...] = ()  # the names in `columns=`

    @property
    def names(self) -> Sequence[str]:
        return self.given or self.header or list(_BY_POSITION)

    @property
    def path_first(self) -> bool:
        """Whether a row is `path label [start [end]]`, in which spaces need no quotes."""
        return self.delimiter == _SPACES and len(self.names) <= 4 and self.fields.items() <= _BY_POSITION.items()

    def cells(self, text: str) -> list[str]:
        """Split one row."""
        if self.delimiter != _SPACES:
            return _split(text, self.delimiter)
        if self.path_first and not self.given:
            return _split_path_first(text)
        if self.given and path_field(self.fields) == 0 and (match := _PATH_AND_REST.fullmatch(text.strip())):
            if self.path_first and len(cells := _split_path_first(text)) == len(self.given) and not self.has_rest:
                return cells
            return [match[1] or match[2] or match[3] or match[4] or "", *_split_words(match[5] or "")]
        return _split_words(text)

    @property
    def has_rest(self) -> bool:
        return bool(self.given) and self.given[-1].startswith("*")


class RowReader:
    """Makes the parts of a row from its cells."""

    def __init__(self, layout: Layout) -> None:
        self.names, self.fields = [name.removeprefix("*") for name in layout.names], layout.fields
        self.path_at, self.label_at = path_field(self.fields), self.fields.get("label")
        self.others = other_columns(self.names, self.fields) if layout.header or layout.given else []
        self.has_bounds = not self.fields.keys().isdisjoint(SEGMENT_FIELDS)
        self.from_end = layout.header is None  # as in DALI's lists. Under a header, -1 may as well mean unknown

    def segment(self, cells: Sequence[Any]) -> Segment:
        return segment_of(cells, self.names, self.fields, self.from_end) if self.has_bounds else WHOLE_VIDEO

    def meta(self, cells: Sequence[Any]) -> dict[str, Any]:
        return {name: cells[at] for name, at in self.others}


def read_table(listing: Listing, lines: list[str], layout: Layout) -> None:
    """Add the rows in `lines` to `listing`, with labels as text."""
    reader, header, width, has_rest = RowReader(layout), layout.header, len(layout.names), layout.has_rest
    path_at, label_at, by_position = reader.path_at, reader.label_at, not header and not layout.given
    listing.by_id = "path" not in layout.fields and path_at is not None
    listing.label_column = "label" if label_at is None else reader.names[label_at]

    for line, written in _rows(listing, lines, layout):
        count = len(written)
        cells: list[Any] = [cell.strip() for cell in written] + [""] * (width - count)
        path = _first_camera(reader.meta(cells)) if path_at is None else cells[path_at]
        if not path or path[0] == "#" or (header and path == header[path_at or 0]):
            if not any(cells) or _is_comment(lines[line - 1]) or cells[:count] == header:
                continue
            if not path:
                raise listing.error_at(line, "there is no path")
        try:
            if has_rest:
                cells[width - 1 :] = [Several(filter(None, cells[width - 1 :]))]
            elif count > width and any(cells[width:]):
                expected = "columns= names" if layout.given else "the header has"
                expected = "path, label, start and end are" if by_position else expected
                raise ValueError(f"there are {count} values, but {expected} {width}. Quote those with a separator")
            segment = reader.segment(cells)
        except ValueError as error:
            raise listing.error_at(line, f"{error}. {_other_readings(cells)}" if by_position else error) from None
        listing.add(
            line, path, "" if label_at is None else cells[label_at], segment, reader.others and reader.meta(cells)
        )
    if by_position:
        _refuse_whole_numbers(listing)


def _first_camera(meta: dict[str, Any]) -> str:
    return first_camera(parsed(meta["cameras"])) or ""


def _other_readings(cells: list[str]) -> str:
    cells = [cell for cell in cells if cell]
    if len(cells) == 8 and all(re.fullmatch(r"[01]\.[0-9]*|[01]", cell) for cell in cells[2:6]):
        return (
            'If these are boxes, as in AVA, pass columns=["path", "times", "x1", "y1", "x2", "y2", "label", "person"]'
        )
    counted, several = 'columns=["path", "frames", "label"]', 'columns=["path", "*label"]'
    if len(cells) == 3:
        return f"If they are a frame count and a label, pass {counted}; if several labels, {several}"
    return f"If they are several labels, pass {several}; if something else, name each in such a list"


def _refuse_whole_numbers(listing: Listing) -> None:
    """Other tools' lists have a frame count or more labels where DALI's have bounds, and then all are whole."""
    row = next((row for row, segment in enumerate(listing.segments) if segment != WHOLE_VIDEO), None)
    if row is None or not all(label.isdecimal() for label in listing.labels):
        return
    bounds = {segment[:2] for segment in listing.segments}
    if not all(bound is None or (bound >= 0 and bound.is_integer()) for pair in bounds for bound in pair):
        return
    if all(end is not None for _, end in bounds) and is_video_name(listing.paths[0]):
        return
    cells = [""] if any(end is not None for _, end in bounds) else ["path", "count", "label"]
    bounded = 'if a label and seconds, as in DALI, columns=["path", "label", "start", "end"]'
    raise listing.error_in_row(row, f"the numbers can mean several things. {_other_readings(cells)}; {bounded}")


def _rows(listing: Listing, lines: list[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the number of the line on which it starts."""
    line = layout.first_line + 1
    body = lines[layout.first_line :]
    if layout.delimiter == _SPACES:
        yield from enumerate(
            map(_split_path_first if layout.path_first and not layout.given else layout.cells, body), line
        )
        return
    reader = csv.reader((f"{text}\n" for text in body), delimiter=layout.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            end = layout.first_line + reader.line_num
            if end > line and has_open_quote(lines[line - 1 : end], layout):
                raise listing.error_at(line, "a quote is not closed on this line")
            yield line, cells
            line = end + 1
    except csv.Error as error:
        raise listing.error_at(line, f"a quote is not closed, or this is not a table ({error})") from None


def has_open_quote(lines: list[str], layout: Layout) -> bool:
    """A caption may span lines. An open quote does too, and would swallow the rows below it."""
    at = path_field(layout.fields) or 0
    for text in lines[1:]:
        cells = text.split(layout.delimiter)
        is_row = len(cells) > max(at, len(layout.names) - 1) and is_video_name(cells[at].strip(' "'))
        if is_row and '"' not in "".join(cells[:at]):  # after a quote it is the path of the cell's own row
            return True
    try:
        texts = (re.sub('" +', '"', text) + "\n" for text in lines)
        next(csv.reader(texts, delimiter=layout.delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return any(text.strip() for text in lines[1:])
    return False


def find_layout(listing: Listing, lines: list[str], columns: Columns) -> Layout:
    """Find the header, or else the first row. What stands above either is a title."""
    layout = _find_layout(listing, lines, columns)
    if columns.names:
        try:
            fields = find_fields(columns.names)
        except ValueError as error:
            raise UsageError(f"columns=: {error}") from None
        if path_field(fields) is None:
            raise UsageError('one of the names in columns= must be "path"')
        return replace(layout, fields=fields, given=columns.names)
    if columns.chosen and layout.header is None:
        cause = 'there is no header with the names in columns=. Name each column in a list, such as ["path", "label"]'
        raise listing.error_at(layout.first_line + 1, cause)
    return layout


def _find_layout(listing: Listing, lines: list[str], columns: Columns) -> Layout:
    chosen = {column.casefold() for _, column in columns.chosen if column} | {"cameras"}

    def is_name(name: str) -> bool:
        return is_field_name(name) or name.casefold() in chosen

    top: list[int] = []
    for index, text in enumerate(lines):
        if text.strip(f' "{_DELIMITERS}') and (not _is_comment(text) or _header_in(text, is_name)):
            top.append(index)
            if len(top) > _MOST_TITLE_LINES or _NAMES_A_VIDEO.search(text):
                break
    if not top:
        return Layout(_SPACES, _BY_POSITION, 0)
    first_row = top.pop() if _NAMES_A_VIDEO.search(lines[top[-1]]) else None

    headers = [
        (sum(map(is_name, found[1])), index, *found) for index in top if (found := _header_in(lines[index], is_name))
    ]
    if headers:
        _, index, delimiter, names = max(headers, key=lambda header: (header[0], header[1] == top[-1], -header[1]))
        if columns.names:
            return Layout(delimiter, {}, index + 1, names)
        row = None if first_row is None else lines[first_row]
        return _layout_under(listing, index, delimiter, names, row, columns)

    if first_row is None:
        return Layout(_delimiter_of(lines, top[0]), _BY_POSITION, top[0])
    delimiter = _delimiter_of(lines, first_row)
    cells = _split(lines[first_row], delimiter)
    above = _split(lines[top[-1]], delimiter) if top else []
    under_unknown_header = delimiter != _SPACES and sum(map(bool, above)) == sum(map(bool, cells)) > 1
    if not columns.names and (not is_video_name(cells[0]) or (under_unknown_header and not _could_be_row(above))):
        cause = 'the columns can\'t be told apart. Name them in a header, or as in columns=["label", "path"]'
        raise listing.error_at((top[-1] if under_unknown_header else first_row) + 1, cause)
    while top and _could_be_row(_split(lines[top[-1]], delimiter)):
        first_row = top.pop()
    return Layout(delimiter, _BY_POSITION, first_row)


def _layout_under(
    listing: Listing, index: int, delimiter: str, names: list[str], row: str | None, columns: Columns
) -> Layout:
    try:
        fields = dict(find_fields(tuple(names), columns.chosen))
    except ValueError as error:
        raise listing.error_at(index + 1, error) from None
    if len(names) == 1:
        delimiter = "\t"  # so that commas and spaces are part of the path
    if "path" not in fields and row is not None:
        holding_videos = [at for at, cell in enumerate(_split(row, delimiter)[: len(names)]) if is_video_name(cell)]
        if len(holding_videos) == 1:
            fields["path"] = holding_videos[0]
    if path_field(fields) is None and "cameras" not in names:
        raise listing.error_at(index + 1, no_path_column(names))
    return Layout(delimiter, fields, index + 1, names)


def _header_in(text: str, is_name: Callable[[str], bool]) -> tuple[str, list[str]] | None:
    """Return the delimiter and the column names, if this line is a header."""
    text = text.lstrip("#")
    delimiter = max(_DELIMITERS, key=lambda delimiter: sum(map(is_name, _split(text, delimiter))))
    if any(map(is_name, names := _split(text, delimiter))):
        return delimiter, names
    names = _split_words(text)
    # Most words must be known, or the title "Video list" would be a header.
    return (_SPACES, names) if 2 * sum(map(is_name, names)) > len(names) else None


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
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows, [])] or [""]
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
