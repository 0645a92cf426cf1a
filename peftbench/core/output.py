"""Files, logs and standard output."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loguru import logger
from tqdm import tqdm

from .derived import under_launcher
from .errors import InputError


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def json_text(content: Mapping[str, Any]) -> str:
    return json.dumps(strict(content), indent=1, allow_nan=False) + "\n"


def write_whole(file: Path, text: str) -> None:
    """Replace the file whole, or leave it as it was and raise OSError."""
    path = file.resolve()
    if file.exists() and not path.is_file():  # A device or a pipe must not be replaced.
        file.write_text(text, encoding="utf-8")
        return
    draft = path.with_name(f".{os.getpid()}.{path.name}"[:200])
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_text(text: str, output: str | None) -> bool:
    """Write to --output, if it is given. If the file cannot be written, print the text and return False."""
    if output == "-":
        print(text, end="", flush=True)
    elif output is not None:
        try:
            write_whole(Path(output), text)
        except OSError as error:
            logger.error(f"Cannot write {output} ({error.strerror}), so the result goes to standard output.")
            print(text, end="", flush=True)
            return False
    return True


def write_json(result: Mapping[str, Any], output: str | None) -> bool:
    return write_text(json_text(result), output)


def print_beside(text: str, output: str | None) -> None:
    """Print text for people: to standard output, unless --output has taken that."""
    print(text, file=sys.stderr if output == "-" else sys.stdout, flush=True)


def writable_folder(name: Any, flag: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise InputError(f"Cannot write to {flag} {name}: {error.strerror}. Choose another folder.") from error
    return Path(name)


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
    """Only rank 0 logs more than errors. A command that needs transformers imports it first: that resets its level."""
    leader = not under_launcher() or os.environ["RANK"] == "0"
    level = "DEBUG" if verbose else "INFO"
    logger.remove()
    logger.add(
        lambda message: tqdm.write(message, file=sys.stderr, end=""),
        level=level if leader else "ERROR",
        format="{time:HH:mm:ss} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # It would print the values of variables, which can hold a hub token.
    )
    if not (verbose and leader):
        logging.getLogger("transformers").setLevel(logging.ERROR)
