"""Reads as many documents of --dataset as the run needs, and no more."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import InputError
from ..flags import Json
from ..options import Options
from ..result import Report
from .packing import OPEN_ROWS
from .rows import pick_columns, stream_rows
from .tokens import given_ids, load_tokenizer, tokenise

PADDED_SHARE = 0.02  # Of the tokens. More repeats than this at the ends of rows look like padding.


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


@dataclass
class RowReader:
    """Turns rows into token ids. The first row that is not blank decides the columns."""

    options: Options
    report: Report
    columns: list[str] = field(default_factory=list)
    tokenizer: Any = None  # Loaded when a row needs it.
    reads_conversations: bool = False

    def token_ids(self, row: Json, where: str) -> list[int] | None:
        """None for a row that has nothing in its last column."""
        if not self.columns and not all(map(is_blank, row.values())):
            self.columns = pick_columns(row, self.options, self.report)
        values = [row.get(column) for column in self.columns]
        if not values or is_blank(values[-1]):
            return None
        last = values[-1]
        self.reads_conversations = len(values) > 1 or (isinstance(last, list) and isinstance(last[0], dict))
        is_text = isinstance(last, str) and self.columns[0].lower() != "input_ids"
        if not (self.reads_conversations or is_text):
            return given_ids(last, row, where, self.report)
        if self.tokenizer is None:
            self.tokenizer = load_tokenizer(self.options, self.report)
        return tokenise(values, self.tokenizer, where, self.options.seq_length)


def require_in_vocabulary(ids: list[int], vocabulary: int, where: str) -> None:
    highest = max(max(ids), ~min(ids))
    if highest >= vocabulary:
        raise InputError(
            f"{where} has token id {highest}, outside the model's vocabulary of {vocabulary}. "
            "Use a tokenizer that belongs to the model (--tokenizer)."
        )


def repeats_at_an_end(document: Any) -> int:
    """How often its first or its last token is repeated, whichever is more."""
    changes = np.flatnonzero(np.diff(document))
    if not len(changes):
        return len(document) - 1
    return max(changes[0], len(document) - changes[-1] - 2)


def warn_about_padding(documents: list[Any], report: Report) -> None:
    filler = sum(repeats for repeats in map(repeats_at_an_end, documents) if repeats > 2)
    share = filler / sum(map(len, documents))
    if share > PADDED_SHARE:
        report.warn(
            "data_looks_padded",
            f"{share:.0%} of the tokens repeat one id at an end of their row. If that is padding, it is counted as "
            "tokens and overstates the speed. Remove it, or mark it in an attention_mask column.",
        )


def fingerprint_of(documents: list[Any]) -> str:
    """Of their tokens, targets and order, whatever file and tokenizer they came from."""
    digest = hashlib.sha256()
    for document in documents:
        digest.update(len(document).to_bytes(4, "little"))
        digest.update(document.astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def read_documents(options: Options, needed: int, vocabulary: int, report: Report) -> list[Any]:
    """The first usable documents that fill `needed` rows, in order, each cut to --seq-length."""
    reader = RowReader(options, report)
    width = options.seq_length
    documents: list[Any] = []
    skipped = truncated = tokens = 0
    for where, row in stream_rows(options, report):
        ids = reader.token_ids(row, where)
        if ids is None or max(ids[1:width], default=-1) < 0:  # It has nothing to predict.
            skipped += 1
            continue
        if len(ids) > width:
            truncated += 1
            ids = ids[:width]
        require_in_vocabulary(ids, vocabulary, where)
        documents.append(np.array(ids, dtype=np.int32))
        tokens += len(ids)
        enough = tokens >= (needed + OPEN_ROWS) * width if options.packing else len(documents) == needed
        if enough:
            break
    if not documents:
        raise InputError(
            f"--dataset {options.dataset} has no row of two tokens or more with a target in its first "
            f"{width}. Check the file and the column, or raise --seq-length."
        )
    if reader.reads_conversations and truncated > len(documents) / 2:
        report.warn(
            "answers_cut",
            f"{truncated:,} of {len(documents):,} conversations are cut at {width} tokens, so the loss may miss "
            "their answers. Raise --seq-length.",
        )
    report.result["data"] = {
        "column": ",".join(reader.columns),
        "tokenizer": getattr(reader.tokenizer, "name_or_path", None),
        "rows": len(documents),
        "rows_skipped": skipped,
        "rows_truncated": truncated,
        "fingerprint": fingerprint_of(documents),
    }
    warn_about_padding(documents, report)
    return documents
