"""Launch."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import tempfile
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import psutil
import torch

from ..environment import new_report
from ..failures import HANDOVER, report_death
from ..options import parse_options
from ..provenance import script_path
from ..resolve import resolve_options
from ..signals import on_ctrl_c


def launch_ranks(ranks: int, argv: Sequence[str]) -> int:
    """Run this script under torchrun, and return the ranks' own exit status where torchrun would give 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher.append("--signals-to-handle=SIGTERM,SIGHUP,SIGQUIT")  # On Ctrl-C it would kill the ranks after 30 s.
    pressed: list[bool] = []

    def pass_on(*_: Any) -> None:
        pressed.append(True)
        for child in (children := psutil.Process().children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGINT if len(pressed) == 1 else signal.SIGKILL)
        if len(pressed) > 1 or not children:
            raise SignalException("Ctrl-C", signal.SIGTERM)
        os.write(2, b"Stopping. Ctrl-C again ends the run at once, with no result.\n")

    with tempfile.NamedTemporaryFile("r") as handover, patch.dict(os.environ, {HANDOVER: handover.name}):
        try:
            with on_ctrl_c(pass_on):
                torchrun.run(torchrun.parse_args([*launcher, "--", str(script_path()), *argv]))
        except SignalException as stop:
            return 130 if pressed else 128 + stop.sigval
        except ChildFailedError as failed:
            codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
            if found := json.loads(handover.read() or "{}"):
                return report_death(found["result"], codes) if found["result"] else found["status"]
            known = [code for code in codes.values() if code in (2, 3, 4, 130)] + [130] * len(pressed)
            if known or min(codes.values()) > 0:
                return known[0] if known else 1
            result = new_report(resolve_options(parse_options(argv))).result  # No rank lived to say anything.
            return report_death(result | {"failed_rank": min(codes, key=codes.__getitem__)}, codes)
    return 0
