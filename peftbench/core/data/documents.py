"""Documents."""

from __future__ import annotations

import glob
import itertools
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ..addon_loader import addon_errors, load_addon
from ..compile import BUCKETS
from ..errors import InputError, explain_source_error
from ..loss import IGNORED
from ..model.config import Config, model_home
from ..options import Json, Options, rows_per_step
from ..result import Report
from .batches import OPEN_ROWS, Data, pack

FILE_FORMATS = {".txt": "text", ".text": "text", ".md": "text", "": "text", ".jsonl": "json", ".ndjson": "json"}

FILE_FORMATS |= {".json": "json", ".parquet": "parquet"}

FILE_SUFFIXES = {*FILE_FORMATS, ".csv", ".tsv", ".arrow", ".gz"} - {""}  # Such a name is not a hub id.

USUAL_COLUMNS = ("input_ids", "text", "messages", "conversations", "prompt,completion")

SAMPLED_ROWS = 100  # Of a data set with no usual column, these show which ones hold text.


def load_data(config: Config, options: Options, report: Report, first_step: int = 0, first_row: int = 0) -> Data:
    text, longest = config.get_text_config(), options.seq_length
    needed = first_row + (options.max_steps - first_step) * rows_per_step(options)
    documents, lengths = None, [longest]
    if options.dataset:
        documents = read_documents(options, needed, text.vocab_size, report)
        lengths = [len(document) for document in documents]
    elif options.var_seq_length or options.packing:
        count = min(8 * (needed + OPEN_ROWS) if options.packing else needed, 2**20)
        lengths = np.random.default_rng([options.seed, 1]).integers(max(2, longest // 8), longest + 1, count).tolist()
    widths = [] if options.var_seq_length else [longest]
    if options.var_seq_length and options.jit_backend != "eager":
        stride = 8 * math.ceil(max(lengths) / BUCKETS / 8)
        widths = sorted({min(longest, stride * math.ceil(length / stride)) for length in set(lengths)})
    packs = list(itertools.islice(pack(lengths, longest), needed if options.packing else 0))
    if documents and (taken := max(map(max, packs), default=needed - 1) + 1) > len(documents):
        message = f"The run takes {taken} rows and the data set has {len(documents)}, so it repeats"
        report.warn("data_repeats", f"{message}, which lowers the loss. Give more data or fewer --max-steps.")
    masked, most = bool(getattr(text, "output_router_logits", False)), max([2, *map(len, packs)])
    return Data(options, text.vocab_size, lengths, documents, widths, masked, packs, most, first_step, first_row)


def stream_rows(options: Options, report: Report) -> Iterator[tuple[str, Json]]:
    """Each row, and where it is. The add-on reads files as people save them; a lone script reads clean ones."""
    name, path, readers = options.dataset, Path(options.dataset), None
    is_glob = not path.exists() and re.search(r"[*?[]", name) and "://" not in name
    if not (path.exists() or is_glob) and (path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/"))):
        raise InputError(f"--dataset {name} does not exist. Check the path.")
    if path.exists() or is_glob:
        try:
            readers = load_addon("data_files", f"--dataset {name}")
        except InputError:
            saved = any((path / file).is_file() for file in ("state.json", "dataset_dict.json"))
            if is_glob or saved or (path.is_file() and path.suffix.lower() not in FILE_FORMATS):
                raise
    if readers:
        with addon_errors(readers.BadData):
            yield from readers.records(name, options.dataset_split, options.dataset_column, report.warn)
    else:
        yield from ((f"Row {number} of {name}", row) for number, row in enumerate(stream_clean(options), 1))


def stream_clean(options: Options) -> Iterator[Json]:
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise InputError(f"--dataset needs a package: {error}. Run: pip install datasets") from error
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file must not touch the network.
    datasets.logging.set_verbosity(logging.DEBUG if options.verbose else logging.CRITICAL)
    name, path = options.dataset, Path(options.dataset)
    source: Json = {"path": name}
    if path.is_file():
        if not path.stat().st_size:
            raise InputError(f"--dataset {name} is empty. Check the file.")
        source = {"path": FILE_FORMATS[path.suffix.lower()], "data_files": glob.escape(str(path.absolute()))}
        source |= {"encoding": "utf-8-sig"} if source["path"] == "text" else {}
    try:
        yield from datasets.load_dataset(**source, split=options.dataset_split, streaming=True)
    except UnicodeError as error:
        raise InputError(f"--dataset {name} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever its readers raise.
        raise InputError(f"Cannot read --dataset {name}: {explain_source_error(error)}") from error


def load_tokenizer(options: Options, report: Report) -> Any:
    def load(name: str) -> Any:
        bare = InputError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
        except Exception as error:  # Each tokenizer class fails in its own way.
            if Path(name).is_dir() and not any(re.search("token|vocab|[.]model$", f) for f in os.listdir(name)):
                raise bare from error
            raise InputError(f"Cannot load the tokenizer of {name}: {explain_source_error(error)}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # From a bare config, transformers makes an empty one.
            raise bare
        return tokenizer

    if options.tokenizer:
        return load(options.tokenizer)
    if options.model == "tiny" and not Path(options.model).exists():
        raise InputError("`tiny` has no tokenizer, and only 256 token ids. For text, choose a real model with --model.")
    try:
        return load(model_home(options))
    except InputError as error:
        message = f"{error} Using gpt2's, so lengths and loss are not this model's; see --tokenizer."
        report.warn("fallback_tokenizer", message)
    return load("openai-community/gpt2")


def pick_columns(row: Json, options: Options, report: Report) -> list[str]:
    """One column of text, token ids or messages, or those of a prompt and its completion."""
    asked = options.dataset_column
    choices = [[asked], asked.split(",", 1)] if asked else [names.split(",") for names in USUAL_COLUMNS]
    for names in choices:
        found = [[n] if n in row else [key for key in row if key.strip().lower() == n.strip().lower()] for n in names]
        if all(len(keys) == 1 for keys in found):
            return [keys[0] for keys in found]
    if not asked and len(row) == 1:
        return list(row)
    numeric, fitting = re.compile(r"[-+\d.,: ]*").fullmatch, set[str]()  # Every cell of a CSV file is text.
    for _, one in itertools.islice(stream_rows(options, report), 0 if asked else SAMPLED_ROWS):
        fitting |= {k for k, v in one.items() if isinstance(v, list) or (isinstance(v, str) and not numeric(v))}
    if len(fitting) == 1:
        return list(fitting)
    cause = f"no column {asked}" if asked else "no one column that is plainly its text"
    raise InputError(
        f"--dataset has {cause}. Give --dataset-column one of: {', '.join(row)}. "
        "Two, with a comma, are a prompt and its completion; more cannot be joined."
    )


def tokenise(values: list[Any], tokenizer: Any, where: str, limit: int) -> list[int] | None:
    if len(values) > 1 or not isinstance(text := values[0], str):
        conversations = load_addon("data_files", "A data set of conversations")
        with addon_errors(conversations.BadData):
            return conversations.encode_conversation(values, tokenizer, where)
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    enough = max(32 * limit, 2**16)  # Of a very long row, the start will do, as long as it ends far beyond the cut.
    if len(text) > enough and len(ids := tokenizer(text[:enough], verbose=False)["input_ids"]) > 2 * limit:
        return ids
    return tokenizer(text, verbose=False)["input_ids"]


def given_ids(ids: Any, row: Json, where: str, report: Report) -> list[int]:
    """A row's token ids, without the padding that its `attention_mask` marks, and with the targets of its `labels`."""
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise InputError(f"{where} has {ids!r:.40}, not text or token ids or messages. Check --dataset-column.")
    mask, labels = row.get("attention_mask"), row.get("labels")
    if mask is not None:
        if not (isinstance(mask, list) and len(mask) == len(ids) and all(flag in (0, 1) for flag in mask)):
            raise InputError(f"{where} has an attention_mask that is not a 0 or 1 for each token. Correct or drop it.")
        ids = list(itertools.compress(ids, mask))
        if isinstance(labels, list) and len(labels) == len(mask):
            labels = list(itertools.compress(labels, mask))
    if min(ids, default=0) < 0:
        raise InputError(f"{where} has token id {min(ids)}, outside the model's vocabulary. Check --dataset-column.")
    if not isinstance(labels, list):
        return ids
    marked = [~token if label == IGNORED else token for token, label in zip(ids, labels, strict=False)]
    if len(labels) == len(ids) and all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        return marked
    message = "The data set's labels are not its token ids or -100. They are ignored, and every token is a target."
    report.warn("labels_ignored", f"{message} Speed and memory hold; the loss is not that of your job.")
    return ids


def warn_about_padding(documents: list[Any], report: Report) -> None:
    filler = 0
    for document in documents:
        changes = np.flatnonzero(np.diff(document))
        repeats = max(changes[0], len(document) - changes[-1] - 2) if len(changes) else len(document) - 1
        filler += repeats if repeats > 2 else 0
    if (share := filler / sum(map(len, documents))) > 0.02:
        report.warn(
            "data_looks_padded",
            f"{share:.0%} of the tokens repeat one id at an end of their row. If that is padding, it is counted as "
            "tokens and overstates the speed. Remove it, or mark it in an attention_mask column.",
        )


def read_documents(options: Options, needed: int, vocabulary: int, report: Report) -> list[Any]:
    """The first usable documents that fill `needed` rows, in order, each cut to --seq-length."""
    documents: list[Any] = []
    columns, tokenizer, skipped, truncated, held = list[str](), None, 0, 0, 0

    def is_blank(value: Any) -> bool:
        return value is None or value == [] or (isinstance(value, str) and not value.strip())

    for where, row in stream_rows(options, report):
        columns = columns or ([] if all(map(is_blank, row.values())) else pick_columns(row, options, report))
        values, ids = [row.get(column) for column in columns], None
        if values and not is_blank(value := values[-1]):
            spoken = isinstance(value, list) and isinstance(value[0], dict)
            if len(values) > 1 or spoken or (isinstance(value, str) and columns[0].lower() != "input_ids"):
                tokenizer = load_tokenizer(options, report) if tokenizer is None else tokenizer
                ids = tokenise(values, tokenizer, where, options.seq_length)
            else:
                ids = given_ids(value, row, where, report)
        if ids is None or max(ids[1 : options.seq_length], default=-1) < 0:  # It has nothing to predict.
            skipped += 1
            continue
        truncated += len(ids) > options.seq_length
        ids = ids[: options.seq_length]
        if (highest := max(max(ids), ~min(ids))) >= vocabulary:
            raise InputError(
                f"{where} has token id {highest}, outside the model's vocabulary of {vocabulary}. "
                "Use a tokenizer that belongs to the model (--tokenizer)."
            )
        documents.append(np.array(ids, dtype=np.int32))
        held += len(ids)
        if held >= (needed + OPEN_ROWS) * options.seq_length if options.packing else len(documents) == needed:
            break
    if not documents:
        raise InputError(
            f"--dataset {options.dataset} has no row of two tokens or more with a target in its first "
            f"{options.seq_length}. Check the file and the column, or raise --seq-length."
        )
    if (len(columns) > 1 or spoken) and truncated > len(documents) / 2:
        message = f"{truncated:,} of {len(documents):,} conversations are cut at {options.seq_length} tokens"
        report.warn("answers_cut", f"{message}, so the loss may miss their answers. Raise --seq-length.")
    counts = {"rows": len(documents), "rows_skipped": skipped, "rows_truncated": truncated}
    source = {"column": ",".join(columns), "tokenizer": getattr(tokenizer, "name_or_path", None)}
    report.result["data"] = source | counts
    warn_about_padding(documents, report)
    return documents
