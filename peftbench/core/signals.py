"""Ctrl-C and SIGTERM in one process."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def on_ctrl_c(handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C, and ends the process once the result is safe. A second ends it at once."""
    terminated = False

    def stop(*_: Any) -> None:
        nonlocal terminated
        terminated = True
        signal.signal(signal.SIGTERM, previous)
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler):
            handler = signal.default_int_handler
        handler(signal.SIGINT, None)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
