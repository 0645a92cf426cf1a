"""Files, logs and standard output."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import json
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from loguru import logger
from tqdm import tqdm

from .derived import under_launcher
from .errors import InputError
from .redact import redacted

KEPT_STDOUTS: list[tuple[TextIO, int]] = []  # The stream and the descriptor from before each `stdout_to_stderr`.


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def json_text(content: Mapping[str, Any], keep_secrets: bool = False) -> str:
    shown = strict(content) if keep_secrets else redacted(strict(content))
    return json.dumps(shown, indent=1, allow_nan=False) + "\n"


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


def discard_buffer(stream: TextIO) -> None:
    """Or Python would try to flush it again as it exits, and turn the exit status into 120."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        descriptor = stream.fileno()
        broken = os.dup(descriptor)
        os.dup2(nowhere.fileno(), descriptor)
        stream.flush()
        os.dup2(broken, descriptor)  # So that the next write fails too, and is not lost in silence.
        os.close(broken)


def try_to_print(text: str, stream: TextIO) -> bool:
    """False if the stream is closed or full, or its terminal is gone."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        discard_buffer(stream)
        logger.warning(f"Cannot write to standard {'error' if stream is sys.stderr else 'output'}: {error.strerror}.")
        return False
    return True


def print_somewhere(text: str) -> bool:
    """To standard output. If that fails, to standard error, and return False."""
    if try_to_print(text, sys.stdout):
        return True
    try_to_print(text, sys.stderr)
    return False


def write_text(text: str, output: str | None) -> bool:
    """Write to --output, if it is given. If the file cannot be written, print the text and return False."""
    if output == "-":
        return print_somewhere(text)
    if output is not None:
        try:
            write_whole(Path(output), text)
        except OSError as error:
            logger.error(f"Cannot write {output} ({error.strerror}), so the result goes to standard output.")
            print_somewhere(text)
            return False
    return True


def write_json(result: Mapping[str, Any], output: str | None) -> bool:
    return write_text(json_text(result), output)


def print_beside(text: str, output: str | None) -> None:
    """Print text for people: to standard output, unless --output has taken that. A failure must not lose --output."""
    if output is None:
        print(redacted(text), flush=True)
    else:
        try_to_print(redacted(text) + "\n", sys.stderr if output == "-" else sys.stdout)


def writable_folder(name: Any, flag: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=name, buffering=0) as probe:
            probe.write(b"\0")  # A full disk still takes an empty file.
    except OSError as error:
        raise InputError(f"Cannot write to {flag} {name}: {error.strerror}. Choose another folder.") from error
    return Path(name)


def flush_stdout() -> None:
    """Python's buffer and C's. What NCCL prints to a pipe waits in the latter."""
    try:
        sys.stdout.flush()
    except OSError:
        discard_buffer(sys.stdout)
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def stdout_to(stream: TextIO, descriptor: int) -> Iterator[tuple[TextIO, int]]:
    """Yields the stream and the descriptor that it replaces."""
    flush_stdout()
    before = (sys.stdout, os.dup(1))
    os.dup2(descriptor, 1)
    try:
        with contextlib.redirect_stdout(stream):
            yield before
    finally:
        flush_stdout()  # While the descriptor is still the one that it was printed for.
        os.dup2(before[1], 1)
        os.close(before[1])


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what libraries print, from Python or C++, out of the summary and the JSON."""
    with stdout_to(sys.stderr, 2) as before:
        KEPT_STDOUTS.append(before)
        try:
            yield
        finally:
            KEPT_STDOUTS.pop()


def real_stdout() -> contextlib.AbstractContextManager[Any]:
    """Undoes `stdout_to_stderr` for a block."""
    return stdout_to(*KEPT_STDOUTS[0]) if KEPT_STDOUTS else contextlib.nullcontext()


def end_stdout() -> None:
    """For what libraries print as the process exits."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        os.dup2(2, 1)


def end_stdout_at_exit() -> None:
    """Before any exit handler that is registered so far."""
    atexit.unregister(end_stdout)
    atexit.register(end_stdout)


def set_up_logs(verbose: bool) -> None:
    """Only rank 0 logs more than errors. A command that needs transformers imports it first: that resets its level."""
    leader = not under_launcher() or os.environ["RANK"] == "0"
    level = "DEBUG" if verbose else "INFO"
    logger.remove()
    logger.add(
        lambda message: tqdm.write(redacted(message), file=sys.stderr, end=""),
        level=level if leader else "ERROR",
        format="{time:HH:mm:ss} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # It would print the values of variables, which can hold a hub token.
    )
    if not (verbose and leader):
        logging.getLogger("transformers").setLevel(logging.ERROR)
