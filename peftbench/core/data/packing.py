"""Which documents share a row under --packing. The order is part of the checkpoint format."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

OPEN_ROWS = 8  # How many rows are filled at a time.


def pack(lengths: Sequence[int], width: int) -> Iterator[list[int]]:
    """Endless rows of whole documents. Each goes to the fullest of a few open rows that has room for it."""
    rooms = [width] * OPEN_ROWS
    rows: list[list[int]] = [[] for _ in range(OPEN_ROWS)]
    for document, length in enumerate(itertools.cycle(lengths)):
        fitting = [index for index, room in enumerate(rooms) if room >= length]
        fullest = min(fitting or range(OPEN_ROWS), key=rooms.__getitem__)
        if not fitting:
            yield rows[fullest]
            rows[fullest] = []
            rooms[fullest] = width
        rooms[fullest] -= length
        rows[fullest].append(document)


class PackedRows(Sequence[list[int]]):
    """The first `count` rows of `pack`. Those that are not packed ahead are packed when they are asked for."""

    def __init__(self, lengths: Sequence[int], width: int, count: int) -> None:
        self.size = min(count, sys.maxsize)
        self.source = pack(lengths, width)
        self.packed: list[list[int]] = []
        self.lock = threading.Lock()  # A thread collates the next step.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: Any) -> Any:
        rows = range(self.size)[row]
        if isinstance(rows, range):
            return [self[one] for one in rows]
        self.pack_through(rows)
        return self.packed[rows]

    def pack_through(self, row: int) -> None:
        with self.lock:
            missing = max(0, row + 1 - len(self.packed))
            self.packed += itertools.islice(self.source, missing)

    def pack_ahead(self, documents: int) -> bool:
        """Up to that many documents. Returns whether all the rows are then packed."""
        for row in self:
            documents -= len(row)
            if documents < 0:
                break
        return len(self.packed) == self.size
