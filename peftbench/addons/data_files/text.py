"""Bytes to text, for every format that is text, and the rows of a plain text file."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator

from .common import MAX_ROW, BadData, Note, Rows, too_large

CHUNK = 2**16
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # What surrogateescape makes of such a byte.
NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xb8-\xff]{5}")  # Undefined in Windows-1252, or another script.


def encoding_of(head: bytes, path: str, note: Note) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes in ("utf-16-le", head[1::2]), ("utf-16-be", head[::2]):
        if high_bytes.count(0) > len(head) / 4:
            note("encoding_guessed", f"{path} has no byte-order mark and is read as {encoding}. Save it as UTF-8.")
            return encoding
    return "utf-8-sig"


def pieces(path: str, note: Note, by_line: bool) -> Iterator[str]:
    """Lines or chunks, with \\n line ends. The first piece that is not ASCII tells UTF-8 from Windows-1252."""
    with open(path, "rb") as file:
        raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        encoding = encoding_of(raw.read(1024), path, note)
        raw.seek(0)
        line, western = 1, None
        with io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict") as stream:
            while text := stream.readline(MAX_ROW + 1) if by_line else stream.read(CHUNK):
                if (at := text.find("\0")) >= 0:
                    line += text.count("\n", 0, at)
                    raise BadData(f"Line {line} of {path} holds a NUL, as binary files do. Save it as UTF-8 text.")
                if not text.isascii():
                    bad = NOT_UTF8.search(text)
                    where = "Line {} of {}".format(line + text.count("\n", 0, bad.start() if bad else 0), path)
                    if western == (not bad) or (bad and not NOT_UTF8.sub("", text).isascii()):
                        raise BadData(f"{where} mixes UTF-8 with another encoding. Save all of the file as UTF-8.")
                    if bad:
                        if NOT_WESTERN.search(data := text.encode(errors="surrogateescape")):
                            raise BadData(f"{where} is neither UTF-8 nor Windows-1252. Save the file as UTF-8.")
                        text = data.decode("cp1252")
                    if bad and not western:
                        message = f"{where} is not UTF-8, so the file is read as Windows-1252."
                        note("encoding_guessed", f"{message} If it is in another encoding, save it as UTF-8.")
                    western = bool(bad)
                yield text
                line += text.count("\n")


def lines(path: str, note: Note) -> Iterator[str]:
    for number, line in enumerate(pieces(path, note, by_line=True), 1):
        if len(line) > MAX_ROW and not line.endswith("\n"):
            raise too_large(f"Line {number} of {path}")
        yield line.removeprefix("\ufeff")  # Joined files keep their byte-order marks.


def text_rows(path: str, column: str | None, note: Note) -> Rows:
    for number, line in enumerate(lines(path, note), 1):
        yield f"Line {number} of {path}", {"text": line.removesuffix("\n") if line.strip() else None}
