"""A JSON array or JSON Lines, one value at a time. The content says which it is, whatever the suffix."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .common import MAX_ROW, BadData, Note, Rows, too_large
from .text import CHUNK, pieces

NOT_SPACE = re.compile(r"[^\s\ufeff]|\Z")
REMEDY = "Give one whole object a line, or one array of objects, with no comment or trailing comma."


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=unique)


class Cursor:
    """A place in a text, of which it holds only the value being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.text, self.at, self.line = chunks, "", 0, 1

    def read_more(self) -> bool:
        rest = self.text[self.at :]
        more = "".join(itertools.islice(self.chunks, 1 + len(rest) // CHUNK))  # Doubling keeps a long row linear.
        self.text, self.at = rest + more, 0
        return bool(more)

    def move(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.move((found := next(NOT_SPACE.finditer(self.text, self.at))).start())
            if found[0] or not self.read_more():
                return found[0]

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self.at += 1
        return found

    def row(self, where: str, kind: str) -> dict[str, Any]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                if "\\ud" in self.text[self.at : end].lower():  # No tokenizer takes half of a surrogate pair.
                    json.dumps(value, ensure_ascii=False).encode()
                break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if unfinished and len(self.text) - self.at > MAX_ROW:
                    raise too_large(where, "Give shorter rows, and no object around the array of rows.") from None
                line = self.line + self.text.count("\n", self.at, error.pos)
                if not (unfinished and self.read_more()):
                    cause = f"{error.msg.removesuffix(' at')} on line {line}"
                    raise BadData(f"{where} is not valid {kind} ({cause}). {REMEDY}") from None
            except (ValueError, RecursionError) as error:
                raise BadData(f"{where} is not valid {kind} ({error}). Correct or remove the row.") from None
        if end - self.at > MAX_ROW:
            raise too_large(where)
        if not isinstance(value, dict | str | None):
            raise BadData(f"{where} is {value!r:.40}, not an object. {REMEDY}")
        self.move(end)
        return {"text": value} if isinstance(value, str) else value or {}


def json_rows(path: str, column: str | None, note: Note) -> Rows:
    cursor = Cursor(pieces(path, note, by_line=False))
    if not cursor.take("["):
        last = 0
        while cursor.peek():
            yield from ((f"Line {blank} of {path}", {}) for blank in range(last + 1, cursor.line))
            where = f"Line {cursor.line} of {path}"
            yield where, cursor.row(where, "JSON Lines")
            last = cursor.line
        return
    for number in itertools.count(1):
        if cursor.peek() in "]":
            break
        where = f"Row {number} (line {cursor.line}) of {path}"
        yield where, cursor.row(where, "JSON")
        if not cursor.take(","):
            break
    if not cursor.take("]"):
        raise BadData(f"Line {cursor.line} of {path} lacks a comma or the closing ]. Add it, or copy the file again.")
    if cursor.peek():
        raise BadData(f"Line {cursor.line} of {path} goes on after the end of the array. {REMEDY}")
