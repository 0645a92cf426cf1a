"""A folder's sweep.json can name code to run. It runs only if this user has asked for that code in that folder.

What they asked for is recorded outside the folder, since anyone can write a sweep.json, and a copy is the copier's.
"""

import argparse
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from loguru import logger

from peftbench.core.command_line import build_parser
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, RaisingParser, as_flags
from peftbench.core.redact import redacted

from ..compare.tables import printable

CODE_FLAGS = ("trust_remote_code", "model", "tokenizer", "kernels", "attn_implementation")


@functools.cache
def run_parser() -> Parser:
    return build_parser(RaisingParser)


def code_in(given: Json) -> list[str]:
    """What a trial with these options would run, other than peftbench and its packages."""
    options = run_parser().parse_args(as_flags({name: given[name] for name in CODE_FLAGS if given.get(name)}))
    code = []
    if options.trust_remote_code:
        sources = [options.model or "the default model", options.tokenizer]
        code += [f"the code of {source} (--trust-remote-code)" for source in sources if source]
    if ":" in options.kernels:
        code.append(f"--kernels {options.kernels}")
    if "/" in options.attn_implementation:  # A kernel from the hub.
        code.append(f"--attn-implementation {options.attn_implementation}")
    return code


def code_of(configurations: Iterable[Json], sbatch_options: Sequence[str] = ()) -> list[str]:
    """sbatch's options count too: --wrap and --export can make a job run anything."""
    code = [name for given in configurations for name in code_in(given)]
    code += [f"--sbatch={option}" for option in sbatch_options]
    return list(dict.fromkeys(code))


def record_path(folder: Path, code: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    home = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"))
    digest = hashlib.sha256(json.dumps([str(folder.resolve()), code]).encode()).hexdigest()
    return home / "peftbench" / "trusted" / digest


def remember(folder: Path, code: Iterable[str]) -> None:
    try:
        for name in code:
            record = record_path(folder, name)
            record.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            record.touch()
    except OSError as error:
        cause = f"Cannot record that this sweep is yours in {error.filename}: {error.strerror}."
        logger.warning(f"{cause} To go on with it later, give its grid again or --trust-folder, or set XDG_STATE_HOME.")


def agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def require_consent(folder: Path, code: Sequence[str], own: argparse.Namespace) -> None:
    """Ask about what this user has not asked for before. A yes joins `own.trusted`."""
    unknown = [name for name in code if name not in own.trusted and not os.path.exists(record_path(folder, name))]
    if unknown and not own.trust_folder:
        listing = "".join(f"\n  {printable(redacted(name))}" for name in unknown)
        finding = f"The sweep in {folder} would run code that you have not asked for there:{listing}"
        if not (sys.stdin and sys.stdin.isatty() and agrees(f"{finding}\nRun it?")):
            raise InputError(f"{finding}\nNone of it ran. Read it, and then add --trust-folder.")
    own.trusted += unknown
