"""Which documents share a row under --packing. The order is part of the checkpoint format."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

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
