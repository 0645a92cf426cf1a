"""A run's data: the documents, the widths that they are padded to, and their packing."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..derived import rows_per_step
from ..model.config import Config
from ..options import Options
from ..result import Report
from .batches import Data
from .documents import read_documents
from .packing import OPEN_ROWS, pack

BUCKETS = 4  # With --var-seq-length, a compiled backend sees at most this many lengths.
MOST_RANDOM_LENGTHS = 2**20  # Then they repeat.


def random_lengths(options: Options, rows: int) -> list[int]:
    """Those of random documents. Where they vary, they go from an eighth of --seq-length to all of it."""
    longest = options.seq_length
    if not (options.var_seq_length or options.packing):
        return [longest]
    count = 8 * (rows + OPEN_ROWS) if options.packing else rows
    random = np.random.default_rng([options.seed, 1])
    return random.integers(max(2, longest // 8), longest + 1, min(count, MOST_RANDOM_LENGTHS)).tolist()


def padded_widths(options: Options, lengths: list[int]) -> list[int]:
    """Empty where each micro-batch is as wide as its longest row."""
    if not options.var_seq_length:
        return [options.seq_length]
    if options.jit_backend == "eager":
        return []
    stride = 8 * math.ceil(max(lengths) / BUCKETS / 8)
    return sorted({min(options.seq_length, stride * math.ceil(length / stride)) for length in set(lengths)})


def load_data(config: Config, options: Options, report: Report, first_step: int = 0, first_row: int = 0) -> Data:
    text = config.get_text_config()
    rows = first_row + (options.max_steps - first_step) * rows_per_step(options)
    documents = read_documents(options, rows, text.vocab_size, report) if options.dataset else None
    lengths = [len(document) for document in documents] if documents else random_lengths(options, rows)
    packs = list(itertools.islice(pack(lengths, options.seq_length), rows)) if options.packing else []
    taken = max(map(max, packs)) + 1 if packs else rows
    if documents and taken > len(documents):
        report.warn(
            "data_repeats",
            f"The run takes {taken} rows and the data set has {len(documents)}, so it repeats, which lowers the loss. "
            "Give more data or fewer --max-steps.",
        )
    return Data(
        options,
        text.vocab_size,
        lengths,
        documents,
        widths=padded_widths(options, lengths),
        masked=bool(getattr(text, "output_router_logits", False)),
        packs=packs,
        most_documents=max([2, *map(len, packs)]),
        first_step=first_step,
        first_row=first_row,
    )
