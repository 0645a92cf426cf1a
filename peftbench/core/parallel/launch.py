"""Starts the ranks of --devices under torchrun."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import psutil
import torch
from loguru import logger

from ..command_line import parse_options
from ..environment import new_report
from ..errors import death_text
from ..failures import HANDOVER, report_death
from ..flags import Json
from ..provenance import script_path, warn_if_script_is_stale
from ..publish import publish
from ..resolve import resolve_options
from ..result import Result
from ..signals import STOP, StopRequest, announce_stop, on_signal, stopping_on_sigterm

REPORTED_STATUSES = (2, 3, 4, 130)  # A rank that ends with one of these has said why.


@contextlib.contextmanager
def handover_file() -> Iterator[IO[str]]:
    """An empty file, which the ranks find through their environment."""
    with tempfile.NamedTemporaryFile("r") as file:
        os.environ[HANDOVER] = file.name
        try:
            yield file
        finally:
            del os.environ[HANDOVER]


def signal_ranks(number: int) -> bool:
    """False if none has started yet."""
    children = psutil.Process().children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(number)
    return bool(children)


@contextlib.contextmanager
def passing_signals_on(request: StopRequest, abort: BaseException) -> Iterator[None]:
    """The first signal goes to the ranks, which may take their time. A second Ctrl-C kills them, and raises `abort`."""

    def pass_on(number: int, _frame: Any) -> None:
        if request.is_second_ctrl_c(number):
            signal_ranks(signal.SIGKILL)
            raise abort
        if request.note(number):
            if not signal_ranks(number):
                raise abort
            announce_stop(number)

    with stopping_on_sigterm(), contextlib.ExitStack() as stack:
        for number in STOP.replaced:
            stack.enter_context(on_signal(number, pass_on))
        yield


def bare_result(argv: Sequence[str]) -> Result:
    """For a run in which no rank lived to say anything."""
    return new_report(resolve_options(parse_options(argv))).result


def report_stop(handed_over: Json, argv: Sequence[str]) -> None:
    """Write the result of an interrupted run, unless a rank has."""
    if handed_over and not handed_over["result"]:
        return
    result = handed_over.get("result") or bare_result(argv)
    result["status"] = "interrupted"
    result["error"] = "Interrupted, and the ranks ended before they could write a result."
    result["failed_rank"] = None
    logger.error(result["error"])
    publish(result, result["config"]["output"])


def failed_launch_status(exit_codes: dict[int, int], handed_over: Json, argv: Sequence[str]) -> int:
    """Also reports the failure, where no rank could."""
    worst_rank = min(exit_codes, key=exit_codes.__getitem__)
    if handed_over.get("result"):
        return report_death(handed_over["result"], exit_codes)
    if handed_over:
        if not handed_over["status"] and exit_codes[worst_rank] < 0:
            logger.error(f"Rank {worst_rank}, after the result was written: {death_text(exit_codes[worst_rank])}")
        return handed_over["status"] or 1
    for code in exit_codes.values():
        if code in REPORTED_STATUSES:
            return code
    if exit_codes[worst_rank] > 0:
        return 1
    result = bare_result(argv)
    result["failed_rank"] = worst_rank
    return report_death(result, exit_codes)


def launch_ranks(ranks: int, argv: Sequence[str]) -> int:
    """Run the single file under torchrun, and return the ranks' own exit status where torchrun would give 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    warn_if_script_is_stale()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher.append("--signals-to-handle=SIGQUIT")  # After a signal that it handles, it kills the ranks in 30 s.
    request = StopRequest()
    exit_codes: dict[int, int] = {}
    with handover_file() as handover, passing_signals_on(request, SignalException("Stopped", signal.SIGTERM)):
        try:
            torchrun.run(torchrun.parse_args([*launcher, "--", str(script_path()), *argv]))
        except SignalException as stop:
            request.note(stop.sigval)
        except ChildFailedError as failed:
            exit_codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        handed_over = json.loads(handover.read() or "{}")
        if request.requested:
            report_stop(handed_over, argv)
            return 128 + next(iter(request.received))
    return failed_launch_status(exit_codes, handed_over, argv) if exit_codes else 0
