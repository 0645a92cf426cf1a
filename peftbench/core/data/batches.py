"""Batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..loss import IGNORED
from ..options import Options, rows_per_step, uses_varlen
from ..parallel.world import World

OPEN_ROWS = 8  # How many rows --packing fills at a time.


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor
    labels: Tensor
    mask: Tensor | None
    lengths: list[int]  # Of its documents.
    share: float | Tensor  # Its targets, over those of the whole step on all ranks.
    packing: dict[str, Tensor] = field(default_factory=dict)  # What tells the model where each document starts.
    filled: Sequence[int] = ()  # The tokens of each row.
    targets: int = 0

    def to(self, device: torch.device) -> Batch:
        def move(tensor: Any) -> Any:
            return tensor if tensor is None else tensor.pin_memory().to(device, non_blocking=True)

        if device.type != "cuda":
            return self
        tensors = {name: move(vars(self)[name]) for name in ("input_ids", "labels", "mask")}
        return replace(self, **tensors, packing={name: move(tensor) for name, tensor in self.packing.items()})


@dataclass(frozen=True)
class Data:
    """One endless sequence of rows, of which each step takes the next global batch, whatever the number of ranks.

    A document is an array of token ids, in which `~id` stands for a token that is not a target.
    """

    options: Options
    vocabulary: int
    lengths: list[int]  # Of the documents. They repeat when they run out.
    documents: list[Any] | None  # None means random tokens.
    widths: list[int]  # A micro-batch is padded to the first that holds it; with none, to its longest row.
    masked: bool  # Padding comes last, where a causal model cannot see it. Only a router loss needs the mask.
    packs: Sequence[list[int]] = ()  # With --packing, the documents of each row.
    most_documents: int = 2  # In a packed row.
    first_step: int = 0  # Where a resumed run goes on.
    first_row: int = 0

    def length(self, document: int) -> int:
        return self.lengths[document % len(self.lengths)]

    def tokens(self, document: int) -> Any:
        if self.documents is not None:
            return self.documents[document % len(self.documents)]
        random = np.random.default_rng([self.options.seed, 0, document])
        return random.integers(self.vocabulary, size=self.length(document))

    def targets(self, document: int) -> int:
        return self.length(document) - 1 if self.documents is None else count_targets(self.tokens(document))

    def members(self, row: int) -> list[int]:
        return self.packs[row % len(self.packs)] if self.packs else [row]

    def rows(self, step: int, steps: int = 1) -> range:
        per_step = rows_per_step(self.options)
        start = self.first_row + (step - self.first_step) * per_step
        return range(start, start + steps * per_step)

    def step(self, step: int, world: World, unpacked: bool = False) -> Iterator[Batch]:
        """This rank's micro-batches. `unpacked` gives each packed document a pass, or for a router loss a row."""
        mbs, rows = self.options.mbs, self.rows(step)
        targets = sum(self.targets(document) for row in rows for document in self.members(row))
        for start in rows[world.rank * mbs :: world.size * mbs]:
            packs = [list(map(self.tokens, self.members(row))) for row in range(start, start + mbs)]
            documents = list(itertools.chain(*packs))
            if self.packs and unpacked:
                for group in [documents] if self.masked else [[document] for document in documents]:
                    yield replace(self, packs=(), widths=[]).collate(group, targets, world.device)
            else:
                yield self.collate(packs if self.packs else documents, targets, world.device)

    def rehearsal(self, width: int, device: torch.device) -> Batch:
        """A full micro-batch that belongs to no step."""
        row = np.arange(width) % self.vocabulary
        return self.collate([[row] if self.packs else row] * self.options.mbs, width * self.options.mbs, device)

    def collate(self, rows: list[Any], step_targets: int, device: torch.device) -> Batch:
        """Each row is a document or, with --packing, a list of them. Labels are not shifted: the loss does that."""
        packs = rows if self.packs else [[row] for row in rows]
        filled, documents = [sum(map(len, pack)) for pack in packs], list(itertools.chain(*packs))
        width = next((width for width in self.widths if width >= max(filled)), max(filled))
        host = torch.zeros((4, len(rows), width), dtype=torch.long)
        (ids, labels, mask, positions), starts = host.numpy(), []
        labels.fill(IGNORED)
        for index, pack in enumerate(packs):
            row, edges = np.concatenate(pack), np.cumsum([0, *map(len, pack)])
            ids[index, : len(row)], labels[index, : len(row)] = np.maximum(row, ~row), np.where(row < 0, IGNORED, row)
            labels[index, edges[1:-1]], mask[index, : len(row)] = IGNORED, 1
            positions[index] = np.arange(width) - np.repeat(edges, np.diff([*edges, width]))
            starts += (index * width + edges).tolist()  # The padding is a document too.
        packing = {"position_ids": host[3]} if self.packs else {}
        if self.packs and uses_varlen(self.options):
            fixed = self.options.jit_backend != "eager" or self.options.cuda_graphs  # Empty documents fix the shapes.
            starts += [len(rows) * width] * max(1, fixed * (len(rows) * (self.most_documents + 1) + 1 - len(starts)))
            packing["cu_seq_lens_q"] = torch.tensor(starts, dtype=torch.int32)
        lengths, targets = list(map(len, documents)), sum(map(count_targets, documents))
        tensors = (host[0], host[1], host[2] if self.masked else None)
        return Batch(*tensors, lengths, targets / step_targets, packing, filled, targets).to(device)


@contextlib.contextmanager
def prefetching(data: Data, world: World) -> Iterator[Callable[[int], list[Batch]]]:
    """Gives a step's batches, while a thread collates the next step's. It leaves CUDA alone, for a graph's sake."""
    host, ahead = replace(world, device=torch.device("cpu")), dict[int, Any]()

    def fetch(step: int) -> list[Batch]:
        batches = ahead.pop(step).result() if step in ahead else data.step(step, host)
        moved = [batch.to(world.device) for batch in batches]
        ahead[step + 1] = pool.submit(lambda: list(data.step(step + 1, host)))
        return moved

    with ThreadPoolExecutor(1) as pool:
        yield fetch


def count_targets(document: Any) -> int:
    return int((document[1:] >= 0).sum())


def pack(lengths: Sequence[int], width: int) -> Iterator[list[int]]:
    """Endless rows of whole documents. Each goes to the fullest of a few open rows that has room for it."""
    rooms, rows = [width] * OPEN_ROWS, [list[int]() for _ in range(OPEN_ROWS)]
    for document, length in enumerate(itertools.cycle(lengths)):
        room, best = min([(room, index) for index, room in enumerate(rooms) if room >= length] or [(0, -1)])
        if best < 0:
            room, best = width, rooms.index(min(rooms))
            yield rows[best]
            rows[best] = []
        rooms[best] = room - length
        rows[best].append(document)
