"""A JSON array or JSON Lines, one value at a time. The content says which it is, whatever the suffix."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .common import MAX_ROW, BadData, Note, Rows, too_large
from .text import CHUNK, pieces

NOT_SPACE = re.compile(r"[^\s\ufeff]|\Z")
NEAR_END = 16  # An error within this many characters of the end may be a token that the chunk cut in two.
REMEDY = "Give one whole object a line, or one array of objects, with no comment or trailing comma."


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


DECODER = json.JSONDecoder(object_pairs_hook=unique)


class Cursor:
    """A place in a text, of which it holds only the value being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks = chunks
        self.text = ""
        self.at = 0  # The place, as an index into `text`.
        self.line = 1  # Its line in the file.

    def read_more(self) -> bool:
        """Drop what has been passed, and read on. Returns False at the end of the file."""
        rest = self.text[self.at :]
        chunk_count = 1 + len(rest) // CHUNK  # Doubling keeps a long row linear.
        more = "".join(itertools.islice(self.chunks, chunk_count))
        self.text = rest + more
        self.at = 0
        return bool(more)

    def line_of(self, index: int) -> int:
        return self.line + self.text.count("\n", self.at, index)

    def move(self, to: int) -> None:
        self.line = self.line_of(to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            match = next(NOT_SPACE.finditer(self.text, self.at))  # It matches the end too.
            self.move(match.start())
            if match[0] or not self.read_more():
                return match[0]

    def take(self, mark: str) -> bool:
        """Pass the next character, if it is `mark`."""
        if self.peek() != mark:
            return False
        self.at += 1
        return True

    def decode(self, where: str, kind: str) -> tuple[Any, int]:
        """The value that starts here, and the index of its end. Reads on until it is whole."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                if "\\ud" in self.text[self.at : end].lower():  # No tokenizer takes half of a surrogate pair.
                    json.dumps(value, ensure_ascii=False).encode()
                return value, end
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - NEAR_END
                if unfinished and len(self.text) - self.at > MAX_ROW:
                    raise too_large(where, "Give shorter rows, and no object around the array of rows.") from None
                line = self.line_of(error.pos)  # Reading on shifts the indices.
                if unfinished and self.read_more():
                    continue
                cause = f"{error.msg.removesuffix(' at')} on line {line}"
                raise BadData(f"{where} is not valid {kind} ({cause}). {REMEDY}") from None
            except (ValueError, RecursionError) as error:
                raise BadData(f"{where} is not valid {kind} ({error}). Correct or remove the row.") from None

    def row(self, where: str, kind: str) -> dict[str, Any]:
        """Pass the next value, and give it as a row. A string is a row's text, and null is a blank row."""
        value, end = self.decode(where, kind)
        if end - self.at > MAX_ROW:
            raise too_large(where)
        if not isinstance(value, dict | str | None):
            raise BadData(f"{where} is {value!r:.40}, not an object. {REMEDY}")
        self.move(end)
        if isinstance(value, str):
            return {"text": value}
        return value or {}


def json_lines_rows(cursor: Cursor, path: str) -> Rows:
    last_line = 0
    while cursor.peek():
        for blank_line in range(last_line + 1, cursor.line):
            yield f"Line {blank_line} of {path}", {}
        where = f"Line {cursor.line} of {path}"
        yield where, cursor.row(where, "JSON Lines")
        last_line = cursor.line


def array_rows(cursor: Cursor, path: str) -> Rows:
    """The cursor has passed the opening bracket."""
    for number in itertools.count(1):
        if cursor.peek() in ("]", ""):
            break
        where = f"Row {number} (line {cursor.line}) of {path}"
        yield where, cursor.row(where, "JSON")
        if not cursor.take(","):
            break
    if not cursor.take("]"):
        raise BadData(f"Line {cursor.line} of {path} lacks a comma or the closing ]. Add it, or copy the file again.")
    if cursor.peek():
        raise BadData(f"Line {cursor.line} of {path} goes on after the end of the array. {REMEDY}")


def json_rows(path: str, column: str | None, note: Note) -> Rows:
    cursor = Cursor(pieces(path, note, by_line=False))
    if cursor.take("["):
        yield from array_rows(cursor, path)
    else:
        yield from json_lines_rows(cursor, path)
