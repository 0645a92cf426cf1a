"""Output."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from loguru import logger
from tqdm import tqdm

from .errors import InputError
from .options import Json, under_launcher
from .summary import summary


def writable_folder(name: Any, flag: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise InputError(f"Cannot write to {flag} {name}: {error.strerror}. Choose another folder.") from error
    return Path(name)


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def publish(result: Json, output: str | None) -> bool:
    """Print the summary and write the result. If the file cannot be written, print the result and return False."""
    if result["throughput"]["tokens_per_second_per_gpu"] is not None:
        print(summary(result), file=sys.stderr if output == "-" else sys.stdout, flush=True)
    return write_json(result, output)


def write_json(result: Json, output: str | None) -> bool:
    return write_text(json.dumps(strict(result), indent=1, allow_nan=False) + "\n", output)


def write_text(text: str, output: str | None) -> bool:
    if output == "-":
        print(text, end="", flush=True)
    elif output is not None:
        path = Path(output).resolve()
        draft = path.with_name(f".{os.getpid()}.{path.name}"[:200])
        try:
            if Path(output).exists() and not path.is_file():  # A device or a pipe must not be replaced.
                Path(output).write_text(text, encoding="utf-8")
            else:
                draft.write_text(text, encoding="utf-8")
                draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            logger.error(f"Cannot write {output} ({error.strerror}), so the result goes to standard output.")
            print(text, end="", flush=True)
            return False
    return True


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what libraries print, from Python or C++, out of the summary and the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def set_up_logs(verbose: bool) -> None:
    leader = not under_launcher() or os.environ["RANK"] == "0"
    logger.remove()
    logger.add(
        lambda message: tqdm.write(message, file=sys.stderr, end=""),
        level="ERROR" if not leader else "DEBUG" if verbose else "INFO",
        format="{time:HH:mm:ss} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # It would print the values of variables, which can hold a hub token.
    )
    if not (verbose and leader):
        transformers.logging.set_verbosity_error()
