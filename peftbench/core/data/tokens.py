"""A row's token ids: from the tokenizer, or as the data set gives them."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Any

import transformers

from ..addon_loader import addon_errors, load_addon
from ..compat.transformers import skipping_byte_order_marks
from ..errors import InputError, explain_source_error
from ..flags import Json
from ..model.config import model_home
from ..options import Options
from ..result import Report
from .batches import IGNORED

FALLBACK_TOKENIZER = "openai-community/gpt2"


def read_tokenizer(name: str, options: Options) -> Any:
    no_files = InputError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
    try:
        with skipping_byte_order_marks():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    except Exception as error:  # Each tokenizer class fails in its own way.
        if Path(name).is_dir() and not any(re.search("token|vocab|[.]model$", file) for file in os.listdir(name)):
            raise no_files from error
        raise InputError(f"Cannot load the tokenizer of {name}: {explain_source_error(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # From a bare config, transformers makes an empty one.
        raise no_files
    return tokenizer


def load_tokenizer(options: Options, report: Report) -> Any:
    if options.tokenizer:
        return read_tokenizer(options.tokenizer, options)
    if options.model == "tiny" and not Path(options.model).exists():
        raise InputError("`tiny` has no tokenizer, and only 256 token ids. For text, choose a real model with --model.")
    try:
        return read_tokenizer(model_home(options), options)
    except InputError as error:
        message = f"{error} Using gpt2's, so lengths and loss are not this model's; see --tokenizer."
        report.warn("fallback_tokenizer", message)
    return read_tokenizer(FALLBACK_TOKENIZER, options)


def tokenise(values: list[Any], tokenizer: Any, where: str, limit: int) -> list[int] | None:
    """`values` holds a text, a list of messages, or a prompt and its completion."""
    text = values[0]
    if len(values) > 1 or not isinstance(text, str):
        conversations = load_addon("data_files", "A data set of conversations")
        with addon_errors(conversations.BadData):
            return conversations.encode_conversation(values, tokenizer, where, limit)
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    enough = max(32 * limit, 2**16)  # Of a very long row, the start will do, as long as it ends far beyond the cut.
    if len(text) > enough:
        ids = tokenizer(text[:enough], verbose=False)["input_ids"]
        if len(ids) > 2 * limit:
            return ids
    return tokenizer(text, verbose=False)["input_ids"]


def given_ids(ids: Any, row: Json, where: str, report: Report) -> list[int]:
    """A row's token ids, without the padding that its `attention_mask` marks, and with the targets of its `labels`."""
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise InputError(f"{where} has {ids!r:.40}, not text or token ids or messages. Check --dataset-column.")
    mask = row.get("attention_mask")
    labels = row.get("labels")
    if mask is not None:
        if not (isinstance(mask, list) and len(mask) == len(ids) and all(bit in (0, 1) for bit in mask)):
            raise InputError(f"{where} has an attention_mask that is not a 0 or 1 for each token. Correct or drop it.")
        ids = list(itertools.compress(ids, mask))
        if isinstance(labels, list) and len(labels) == len(mask):
            labels = list(itertools.compress(labels, mask))
    if min(ids, default=0) < 0:
        raise InputError(f"{where} has token id {min(ids)}, outside the model's vocabulary. Check --dataset-column.")
    if not isinstance(labels, list):
        return ids
    if len(labels) == len(ids) and all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        return [~token if label == IGNORED else token for token, label in zip(ids, labels, strict=True)]
    report.warn(
        "labels_ignored",
        "The data set's labels are not its token ids or -100. They are ignored, and every token is a target. "
        "Speed and memory hold; the loss is not that of your job.",
    )
    return ids
