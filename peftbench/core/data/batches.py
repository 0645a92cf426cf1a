"""The rows of each step, collated into micro-batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..derived import rows_per_step, uses_varlen
from ..options import Options
from ..parallel.world import World

IGNORED = -100  # The label of a token that is not a target, and of padding.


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
        if device.type != "cuda":
            return self

        def move(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True)

        return replace(
            self,
            input_ids=move(self.input_ids),
            labels=move(self.labels),
            mask=None if self.mask is None else move(self.mask),
            packing={name: move(tensor) for name, tensor in self.packing.items()},
        )


def count_targets(document: Any) -> int:
    return int((document[1:] >= 0).sum())


def fill_row(documents: list[Any], ids: Any, labels: Any, mask: Any, positions: Any) -> list[int]:
    """Write the documents into a row of each array. Returns where each begins, and then where the padding does."""
    tokens = np.concatenate(documents)
    end = len(tokens)
    edges = np.cumsum([0, *map(len, documents)])
    ids[:end] = np.maximum(tokens, ~tokens)
    labels[:end] = np.where(tokens < 0, IGNORED, tokens)
    labels[end:] = IGNORED
    labels[edges[1:-1]] = IGNORED  # No document predicts the first token of the next.
    mask[:end] = 1
    width = len(positions)
    positions[:] = np.arange(width) - np.repeat(edges, np.diff([*edges, width]))
    return edges.tolist()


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
    resumed_from: Path | None = None  # The checkpoint that those two are from.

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
        """The documents of a row."""
        return self.packs[row % len(self.packs)] if self.packs else [row]

    def rows(self, step: int, steps: int = 1) -> range:
        """Those of all ranks, in `steps` steps from that one."""
        per_step = rows_per_step(self.options)
        start = self.first_row + (step - self.first_step) * per_step
        return range(start, start + steps * per_step)

    def micro_batch_rows(self, rows: range, world: World) -> Iterator[range]:
        """The rows of each micro-batch that falls to this rank."""
        mbs = self.options.mbs
        for start in rows[world.rank * mbs :: world.size * mbs]:
            yield range(start, start + mbs)

    def step(self, step: int, world: World, unpacked: bool = False) -> Iterator[Batch]:
        """This rank's micro-batches. `unpacked` gives each document a pass of its own, with no padding.

        Rows of one length have none anyway, and a router loss needs its documents in one pass, as masked rows.
        """
        step_targets = sum(self.targets(document) for row in self.rows(step) for document in self.members(row))
        for rows in self.micro_batch_rows(self.rows(step), world):
            packs = [list(map(self.tokens, self.members(row))) for row in rows]
            documents = list(itertools.chain(*packs))
            if unpacked:
                plain = replace(self, packs=(), widths=[])
                are_alike = not self.packs and len(set(map(len, documents))) == 1
                groups = [documents] if self.masked or are_alike else [[document] for document in documents]
                yield from (plain.collate(group, step_targets, world.device) for group in groups)
            else:
                yield self.collate(packs if self.packs else documents, step_targets, world.device)

    def warmup_batch(self, width: int, device: torch.device) -> Batch:
        """A full micro-batch that belongs to no step."""
        document = np.arange(width) % self.vocabulary
        row = [document] if self.packs else document
        return self.collate([row] * self.options.mbs, width * self.options.mbs, device)

    def collate(self, rows: list[Any], step_targets: int, device: torch.device) -> Batch:
        """Each row is a document or, with --packing, a list of them. Labels are not shifted: the loss does that."""
        packs = rows if self.packs else [[row] for row in rows]
        filled = [sum(map(len, documents)) for documents in packs]
        width = next((width for width in self.widths if width >= max(filled)), max(filled))
        planes = torch.zeros((4, len(rows), width), dtype=torch.long)
        starts = []  # Through all the rows. A row's padding is a document too.
        for index, documents in enumerate(packs):
            edges = fill_row(documents, *planes.numpy()[:, index])
            starts += [index * width + edge for edge in edges]
        ids, labels, mask, positions = planes
        packing = {}
        if self.packs:
            packing["position_ids"] = positions
            if uses_varlen(self.options) or self.options.kernels == "fused":  # Those have attention with sinks.
                packing["cu_seq_lens_q"] = self.closed_starts(starts, len(rows), width)
        documents = list(itertools.chain(*packs))
        targets = sum(map(count_targets, documents))
        lengths = list(map(len, documents))
        batch = Batch(
            ids, labels, mask if self.masked else None, lengths, targets / step_targets, packing, filled, targets
        )
        return batch.to(device)

    def closed_starts(self, starts: list[int], rows: int, width: int) -> Tensor:
        """With the end of the last row. Where shapes must not change, empty documents there make up a fixed number."""
        ends = 1
        if self.options.jit_backend != "eager" or self.options.cuda_graphs:
            ends = max(1, rows * (self.most_documents + 1) + 1 - len(starts))
        return torch.tensor(starts + [rows * width] * ends, dtype=torch.int32)


@contextlib.contextmanager
def prefetching(data: Data, world: World) -> Iterator[Callable[[int], list[Batch]]]:
    """Gives a step's batches, while a thread collates the next step's. It leaves CUDA alone, for a graph's sake."""
    host = replace(world, device=torch.device("cpu"))
    ahead: dict[int, Future[list[Batch]]] = {}

    def collate(step: int) -> list[Batch]:
        return list(data.step(step, host))

    def fetch(step: int) -> list[Batch]:
        batches = ahead.pop(step).result() if step in ahead else collate(step)
        moved = [batch.to(world.device) for batch in batches]
        ahead[step + 1] = pool.submit(collate, step + 1)
        return moved

    with ThreadPoolExecutor(1) as pool:
        yield fetch
