"""Ctrl-C, SIGTERM and SIGHUP in one process. The first of them asks it to stop and keep its work."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
SAME_PRESS_SECONDS = 0.5  # `timeout` and its like send one signal twice: to the process, and to its group.


class StopRequest:
    """Whether a signal has asked this process to stop, and whether the request must wait for now.

    Only a second Ctrl-C cuts the wait short. Schedulers and launchers each send their own SIGTERM, and then SIGKILL.
    """

    def __init__(self) -> None:
        self.replaced: dict[int, Any] = {}  # The handlers from before, while the signals are taken.
        self.received: dict[int, float] = {}  # When each kind first came.
        self.holding = False
        self.is_rank = False  # One of several, which never stops alone in a step.

    @property
    def requested(self) -> bool:
        return bool(self.received)

    def is_second_ctrl_c(self, number: int) -> bool:
        if number != signal.SIGINT or number not in self.received:
            return False
        return time.monotonic() - self.received[number] > SAME_PRESS_SECONDS

    def note(self, number: int) -> bool:
        """Returns whether this is the first request."""
        first = not self.requested
        self.received.setdefault(number, time.monotonic())
        return first

    def receive(self, number: int, _frame: Any) -> None:
        if self.replaced.get(number) == signal.SIG_IGN and number == signal.SIGINT and not self.holding:
            return  # A shell's background job.
        insists = self.is_second_ctrl_c(number) and not self.is_rank
        first = self.note(number)
        if insists or (first and not self.holding):
            self.interrupt()
        elif first and not self.is_rank:
            announce_stop(number)

    def interrupt(self) -> None:
        """Do what Ctrl-C does in this program, which as a rule is to raise KeyboardInterrupt."""
        handler = signal.getsignal(signal.SIGINT)
        if handler == self.receive:
            handler = self.replaced[signal.SIGINT]
        if not callable(handler):
            handler = signal.default_int_handler
        handler(signal.SIGINT, None)

    def take_signals(self) -> None:
        for number in STOP_SIGNALS:
            before = signal.getsignal(number)
            if number.name != "SIGHUP" or before == signal.SIG_DFL:  # nohup ignores it, and a server has its own use.
                self.replaced[number] = before or signal.SIG_DFL
                signal.signal(number, self.receive)

    def restore_signals(self) -> None:
        for number, handler in self.replaced.items():
            signal.signal(number, handler)
        self.replaced = {}
        self.received = {}

    @contextlib.contextmanager
    def held(self, holding: bool = True) -> Iterator[None]:
        """In this block a request is only noted, for the code to act on where it can."""
        before = self.holding
        self.holding = holding
        try:
            yield
        finally:
            self.holding = before

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """This block has nothing to keep, so a request raises KeyboardInterrupt. So does one that was held."""
        with self.held(False):
            if self.requested:
                raise KeyboardInterrupt
            yield


STOP = StopRequest()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=STOP.restore_signals)  # A forked worker must end when it is told to.


def announce_stop(number: int) -> None:
    """Not through the logger, whose lock the interrupted code may hold."""
    at_once = "Ctrl-C again" if number == signal.SIGINT else "SIGKILL"
    with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
        os.write(2, f"Stopping. {at_once} ends the run at once, and loses what is not saved.\n".encode())


@contextlib.contextmanager
def stopping_on_sigterm(is_rank: bool = False) -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C, and end the process after the block. A rank leaves that to its launcher.

    Inside another such block, and outside the main thread, it does nothing.
    """
    if STOP.replaced or threading.current_thread() is not threading.main_thread():
        yield
        return
    STOP.is_rank = is_rank
    STOP.take_signals()
    try:
        yield
    finally:
        fatal = [number for number in STOP.received if number != signal.SIGINT]
        STOP.restore_signals()
        if fatal and not is_rank:
            signal.raise_signal(fatal[0])


@contextlib.contextmanager
def on_signal(number: int, handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def on_ctrl_c(handler: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    return on_signal(signal.SIGINT, handler)
