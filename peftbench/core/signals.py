"""Signals."""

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
    came = []

    def stop(*_: Any) -> None:
        came.append(signal.signal(signal.SIGTERM, previous))
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if came:
            signal.raise_signal(signal.SIGTERM)
