"""Bytes to text, for every format that is text, and the rows of a plain text file."""

import codecs
import contextlib
import gzip
import io
import re
from collections.abc import Iterator

from .common import MAX_ROW, BadData, Note, Rows, too_large

CHUNK = 2**16
GZIP_MAGIC = b"\x1f\x8b"
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # What surrogateescape makes of such a byte.
NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xb8-\xff]{5}")  # Undefined in Windows-1252, or another script.


def encoding_of(head: bytes, path: str, note: Note) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # In UTF-16, every other byte of a Latin text is zero.
    for encoding, high_bytes in [("utf-16-le", head[1::2]), ("utf-16-be", head[::2])]:
        if high_bytes.count(0) > len(head) / 4:
            note("encoding_guessed", f"{path} has no byte-order mark and is read as {encoding}. Save it as UTF-8.")
            return encoding
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: str, note: Note) -> Iterator[io.TextIOWrapper]:
    """Unzipped if need be. Where UTF-8 is expected, a byte that is not becomes a surrogate."""
    with open(path, "rb") as file:
        raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
        encoding = encoding_of(raw.read(1024), path, note)
        raw.seek(0)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        with io.TextIOWrapper(raw, encoding, errors) as stream:
            yield stream


class Utf8OrWestern:
    """Follows one file. Its first piece that is not ASCII tells UTF-8 from Windows-1252, and the rest must agree."""

    def __init__(self, path: str, note: Note) -> None:
        self.path = path
        self.note = note
        self.encoding: str | None = None

    def decode(self, text: str, line: int) -> str:
        """`text` was read as UTF-8, and starts on that line."""
        if text.isascii():
            return text
        stray_byte = NOT_UTF8.search(text)
        if stray_byte is None:
            if self.encoding == "cp1252":
                raise self.mixed(line)
            self.encoding = "utf-8"
            return text
        return self.decode_western(text, line + text.count("\n", 0, stray_byte.start()))

    def decode_western(self, text: str, line: int) -> str:
        """`line` is that of the first byte that is not UTF-8."""
        also_has_utf8 = not NOT_UTF8.sub("", text).isascii()
        if self.encoding == "utf-8" or also_has_utf8:
            raise self.mixed(line)
        data = text.encode(errors="surrogateescape")
        if NOT_WESTERN.search(data):
            raise BadData(f"Line {line} of {self.path} is neither UTF-8 nor Windows-1252. Save the file as UTF-8.")
        if self.encoding is None:
            message = f"Line {line} of {self.path} is not UTF-8, so the file is read as Windows-1252."
            self.note("encoding_guessed", f"{message} If it is in another encoding, save it as UTF-8.")
        self.encoding = "cp1252"
        return data.decode("cp1252")

    def mixed(self, line: int) -> BadData:
        return BadData(f"Line {line} of {self.path} mixes UTF-8 with another encoding. Save all of the file as UTF-8.")


def refuse_binary(text: str, line: int, path: str) -> None:
    """`text` starts on that line."""
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise BadData(f"Line {line} of {path} holds a NUL, as binary files do. Save it as UTF-8 text.")


def pieces(path: str, note: Note, by_line: bool) -> Iterator[str]:
    """Lines or chunks, with \\n line ends."""
    decoder = Utf8OrWestern(path, note)
    line = 1
    with open_text(path, note) as stream:
        while True:
            text = stream.readline(MAX_ROW + 1) if by_line else stream.read(CHUNK)
            if not text:
                return
            refuse_binary(text, line, path)
            yield decoder.decode(text, line)
            line += text.count("\n")


def lines(path: str, note: Note) -> Iterator[str]:
    for number, line in enumerate(pieces(path, note, by_line=True), 1):
        if len(line) > MAX_ROW and not line.endswith("\n"):
            raise too_large(f"Line {number} of {path}")
        yield line.removeprefix("\ufeff")  # Joined files keep their byte-order marks.


def text_rows(path: str, column: str | None, note: Note) -> Rows:
    for number, line in enumerate(lines(path, note), 1):
        text = line.removesuffix("\n") if line.strip() else None
        yield f"Line {number} of {path}", {"text": text}
