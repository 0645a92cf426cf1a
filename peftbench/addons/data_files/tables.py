"""CSV and TSV. Every cell stays text, but for the JSON lists in columns that hold lists."""

import collections
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .common import MAX_ROW, BadData, Note, Rows, named_columns, too_large
from .text import lines

LIST_COLUMNS = {"input_ids", "attention_mask", "labels", "messages", "conversations"}
USUAL_COLUMNS = {"text", "content", "input_ids", "messages", "conversations", "prompt", "completion"}
HEAD_LINES = 30  # The header is sought in these.
QUOTING = 'Put a cell that holds a separator, a line break or a quote in "quotes", and double the quotes inside it.'

Cells = tuple[int, list[str]]  # A row's first line, and its cells.


def split(text: Iterable[str], path: str, line: int = 1, **dialect: Any) -> Iterator[Cells]:
    csv.field_size_limit(MAX_ROW)
    first, reader = line, csv.reader(text, **dialect)
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW:
                raise too_large(f"Line {line} of {path}")
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise too_large(f"Line {line} of {path}", "Split it, or close its quote.") from None
        raise BadData(f"Line {line} of {path} has a stray or unclosed quote ({error}). {QUOTING}") from None


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_in(rows: list[Cells], names: set[str]) -> tuple[tuple[int, ...], Cells]:
    """How well these rows make a table, and its header: the first row with one of `names`, else of the usual width."""
    for line, cells in rows:
        if any(cell.strip().lower() in names for cell in cells):
            return (2, -line, len(cells)), (line, cells)
    width, count = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0]
    fitting = [row for row in rows if len(row[1]) == width]
    header = next((row for row in fitting if filled(row[1]) > 1 or not row[1][0].strip()), fitting[0])
    return (width > 1 and 2 * count > len(rows), count, width), header


def one_column(rows: list[Cells], header: int) -> bool:
    return not any(filled(cells[1:]) for line, cells in rows if line > header)


def find_header(head: list[str], path: str, column: str | None, note: Note) -> tuple[int, dict[str, Any]]:
    """The header's line and the csv dialect."""
    separators = "\t,;|" if re.search(r"\.tsv(\.gz)?$", path, re.IGNORECASE) else ",;\t|"
    if stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n', head[0], re.IGNORECASE):
        separators, head = stated[1], ["\n", *head[1:]]
    tried = {mark: split(head, path, delimiter=mark, skipinitialspace=mark != " ") for mark in separators}
    tables = {mark: [row for row in rows if filled(row[1])] for mark, rows in tried.items()}
    if not all(tables.values()):
        raise BadData(f"{path} has no header in its first {HEAD_LINES} lines. Start it with the columns' names.")
    found = {mark: header_in(rows, named_columns(column) or USUAL_COLUMNS) for mark, rows in tables.items()}
    best, *others = sorted(found, key=lambda mark: found[mark][0], reverse=True)
    score, (line, cells) = found[best]
    if len(cells) > 1 and others and found[others[0]][0] == score:
        message = f"Line {line} of {path} splits as well at {best!r} as at {others[0]!r}."
        raise BadData(f"{message} Name the separator on a new first line, such as sep={best}")
    if above := [row for row in tables[best] if row[0] < line]:
        if not column and above[-1][0] == line - 1 and filled(above[-1][1]) >= filled(cells):
            message = f"Line {above[0][0]} of {path} may be the header, and so may line {line}."
            raise BadData(f"{message} Name the column with --dataset-column.")
        message = f"Line {line} of {path} is read as the header, and the text above it is left out."
        note("header_guessed", f"{message} If that is wrong, name the column with --dataset-column.")
    elif not column and len(cells) == 1 and re.search(r"[\s,;|]", cells[0].strip()):
        message = f"Line {line} of {path} ({cells[0]!r:.40}) may be a header, a title or a row."
        raise BadData(f"{message} Start the file with a header such as `text`, or give --dataset-column.")
    mark = next((mark for mark in [best, *others] if one_column(tables[mark], line)), best)
    if len(cells) == 1 and mark != best:  # Where lists use semicolons, Excel does not quote a comma.
        message = f"The header on line {line} of {path} has one column, so {best!r} is read as part of the text."
        note("separator_guessed", f"{message} If there are more columns, name them in the header.")
        best = mark
    spaced = 0 < head[line - 1].count(best) == head[line - 1].count(f"{best} ")  # Otherwise a space is text.
    return line, {"delimiter": best, "skipinitialspace": spaced, "strict": True}


def value_of(cell: str, name: str, where: str) -> Any:
    if name.lower() in LIST_COLUMNS and cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            if name.lower() != "labels":  # Which may be the names of classes.
                message = f"{where} has {cell!r:.40} under {name}, which is not a JSON list."
                raise BadData(f"{message} Write it with json.dumps, or save the table as Parquet.") from None
    return cell or None


def table_rows(path: str, column: str | None, note: Note) -> Rows:
    text = lines(path, note)
    if not (head := list(itertools.islice(text, HEAD_LINES))):
        return
    start, dialect = find_header(head, path, column, note)
    rows = split(itertools.chain(head[start - 1 :], text), path, start, **dialect)
    names = [name.strip() for name in next(rows)[1]]
    while names and not names[-1]:
        names.pop()
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise BadData(f"Line {start} of {path} names the column {twice[0]!r:.40} twice. Rename one of them.")
    for line, cells in rows:
        where = f"Line {line} of {path}"
        if not filled(cells):
            yield where, {}
        elif len(cells) < len(names) or filled(cells[len(names) :]):
            message = f"{where} does not fit the header on line {start} (cells: {len(cells)}, not {len(names)})."
            raise BadData(f"{message} {QUOTING}")
        else:
            yield where, {name: value_of(cell, name, where) for name, cell in zip(names, cells, strict=False) if name}
