"""Starts the ranks of --devices under torchrun."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import psutil
import torch

from ..command_line import parse_options
from ..environment import new_report
from ..failures import HANDOVER, report_death
from ..flags import Json
from ..provenance import script_path, warn_if_script_is_stale
from ..resolve import resolve_options
from ..signals import on_ctrl_c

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


def pass_on_ctrl_c(presses: list[bool], stop: BaseException) -> None:
    """The first Ctrl-C lets the ranks finish their step. The second kills them, and raises `stop`."""
    presses.append(True)
    children = psutil.Process().children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(signal.SIGINT if len(presses) == 1 else signal.SIGKILL)
    if len(presses) > 1 or not children:
        raise stop
    os.write(2, b"Stopping. Ctrl-C again ends the run at once, with no result.\n")


def failed_launch_status(exit_codes: dict[int, int], handed_over: Json, interrupted: bool, argv: Sequence[str]) -> int:
    """Also reports the failure, where no rank could."""
    if handed_over:
        result = handed_over["result"]
        return report_death(result, exit_codes) if result else handed_over["status"]
    for code in exit_codes.values():
        if code in REPORTED_STATUSES:
            return code
    if interrupted:
        return 130
    if min(exit_codes.values()) > 0:
        return 1
    result = new_report(resolve_options(parse_options(argv))).result  # No rank lived to say anything.
    result["failed_rank"] = min(exit_codes, key=exit_codes.__getitem__)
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
    launcher.append("--signals-to-handle=SIGTERM,SIGHUP,SIGQUIT")  # On Ctrl-C it would kill the ranks after 30 s.
    presses: list[bool] = []
    with handover_file() as handover:
        try:
            with on_ctrl_c(lambda *_: pass_on_ctrl_c(presses, SignalException("Ctrl-C", signal.SIGTERM))):
                torchrun.run(torchrun.parse_args([*launcher, "--", str(script_path()), *argv]))
        except SignalException as stop:
            return 130 if presses else 128 + stop.sigval
        except ChildFailedError as failed:
            exit_codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
            return failed_launch_status(exit_codes, json.loads(handover.read() or "{}"), bool(presses), argv)
    return 0
