"""Runs one trial in a process of its own, and leaves a result however that ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from loguru import logger
from tqdm import tqdm

from peftbench.core.environment import new_report
from peftbench.core.errors import death_text
from peftbench.core.flags import Json, as_flags
from peftbench.core.options import Options
from peftbench.core.provenance import script_path, warn_if_script_is_stale

from .. import stored
from ..child import PR_SET_PDEATHSIG as PR_SET_PDEATHSIG
from ..child import dying_with_parent
from ..compare import tables
from .folder import Folder, Trial, replace_file

SCRIPT = str(script_path())
GRACE_SECONDS = 10  # Between SIGTERM and SIGKILL.


@dataclass(frozen=True)
class Conditions:
    timeout: float
    cold_caches: bool = False
    launcher: Sequence[str] = (sys.executable,)  # What comes before the script. The script starts one node's ranks.


def last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2000, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return tables.printable(lines[-1])[:200] if lines else ""


dying_with_the_sweep = dying_with_parent  # Its released name.


def stop(process: subprocess.Popen[bytes]) -> None:
    """End the trial and all that it started. torchrun gives each rank a session of its own."""
    family = []
    try:
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait(GRACE_SECONDS)
    except (subprocess.TimeoutExpired, psutil.NoSuchProcess):
        pass
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def supervise(
    command: list[str], log: Path, draft: Path, conditions: Conditions, tick: Callable[[str], None]
) -> int | None:
    """The exit status, or None if the time ran out before there was a result."""
    with log.open("wb") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = {name: f"{scratch}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True,
            env=os.environ | (caches if conditions.cold_caches else {}), preexec_fn=dying_with_parent(),
        )  # fmt: skip
        deadline = time.monotonic() + conditions.timeout
        try:
            while (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, 1))
                tick(last_line(log))
            return 0 if draft.exists() else None  # Only its exit hangs.
        finally:
            stop(process)


def failure(trial: Trial, message: str) -> Json:
    result = new_report(Options(**stored.options_of(trial.configuration.config))).result
    return {**result, "status": "error", "error": message, "command": trial.configuration.command}


def run(folder: Folder, trial: Trial, conditions: Conditions, tick: Callable[[str], None]) -> stored.Run | None:
    """None if someone stopped the trial, which then stays missing."""
    path, log, given = folder.result_path(trial), folder.log_path(trial), trial.configuration.given
    draft, start = path.with_name(f".{path.name}"), time.monotonic()  # It counts only once its process has ended.
    apart: Json = {name: os.path.join(given[name], trial.name) for name in ("profile", "save_dir") if name in given}
    if "resume" in given and given["resume"] == given.get("save_dir"):
        apart["resume"] = apart["save_dir"]
    draft.unlink(missing_ok=True)
    try:
        device = trial.configuration.config["device"]  # A node whose GPU is gone must fail, not use its CPU.
        flags = as_flags(given | apart | {"device": device, "output": str(draft)})
        code = supervise([*conditions.launcher, SCRIPT, *flags], log, draft, conditions, tick)
        result = json.loads(draft.read_bytes()) if draft.exists() else None
    finally:
        draft.unlink(missing_ok=True)
    if code is None:
        where = f" ({result['error']})" if result and result["error"] else ""
        remedy = f"Raise --timeout and add --retry-failed, or see {log}."
        status, result = "timeout", failure(trial, f"No result within {conditions.timeout:g} s{where}. {remedy}")
    elif result is None:
        cause = death_text(code).partition(" Look above")[0]
        status, result = "crashed", failure(trial, f"{cause} Its log, {log}, ends: {last_line(log)}")
    elif (status := result["status"]) == "interrupted":
        return None
    seconds = time.monotonic() - start
    result["trial"] = {"name": trial.name, "status": status, "seconds": seconds, "cold_caches": conditions.cold_caches}
    replace_file(path, result)
    return stored.read_run(path)


def outcome_text(found: stored.Run | None) -> str:
    if found is None:
        return "interrupted, so it is still missing"
    return f"{found.rate:,.0f} tokens/s/GPU" if found.rate else tables.status_text(found.status)


def run_all(folder: Folder, trials: Sequence[Trial], conditions: Conditions) -> None:
    warn_if_script_is_stale()
    with tqdm(trials, unit="trial", leave=False, disable=None, dynamic_ncols=True) as bar:
        for number, trial in enumerate(bar, 1):
            start, found = time.monotonic(), run(folder, trial, conditions, bar.set_postfix_str)
            count = f"{number} of {len(trials)}  " * (len(trials) > 1)
            logger.info(f"{count}{trial.name}: {outcome_text(found)}, after {time.monotonic() - start:.0f} s")
