"""Runs one trial in a process of its own, and leaves a result however that ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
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
from peftbench.core.result import difference_warnings

from .. import child, stored
from ..compare import tables
from .folder import Folder, Trial, replace_file

SCRIPT = str(script_path())
GRACE_SECONDS = 10  # Between SIGTERM and SIGKILL.
SAVING_GRACE_SECONDS = 60  # The same, for a trial with --save-dir that has timed out.
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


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


def stop(process: subprocess.Popen[bytes], grace: float | None = None) -> None:
    """End the trial and all that it started. torchrun gives each rank a session of its own."""
    descendants = []
    try:
        if process.poll() is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait(grace or GRACE_SECONDS)
    except (subprocess.TimeoutExpired, psutil.NoSuchProcess):
        pass
    finally:
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def supervise(
    command: list[str], log: Path, draft: Path, conditions: Conditions, tick: Callable[[str], None], saves: bool = False
) -> int | None:
    """The exit status, or None if the time ran out before there was a result."""
    log.unlink(missing_ok=True)  # In someone else's folder, it could be a link to any file.
    with log.open("wb") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = dict(os.environ)
        if conditions.cold_caches:
            environment |= {name: f"{scratch}/{name}" for name in CACHE_VARIABLES}
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            preexec_fn=child.dying_with_parent(),
        )
        deadline = time.monotonic() + conditions.timeout
        try:
            while (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, 1))
                tick(last_line(log))
            return 0 if draft.exists() else None  # Only its exit hangs.
        except KeyboardInterrupt:
            if saves:
                logger.info("Waiting for the trial to save its step. Ctrl-C, if pressed twice, ends it at once.")
                stop(process, max(deadline - time.monotonic(), SAVING_GRACE_SECONDS))
            raise
        finally:
            stop(process, SAVING_GRACE_SECONDS if saves else None)


def failure(trial: Trial, message: str) -> Json:
    result = new_report(Options(**stored.options_of(trial.configuration.config))).result
    result["fast_extras"] = stored.extras_of_trial(trial.configuration.config, trial.configuration.given)
    return {**result, "status": "error", "error": message, "command": trial.configuration.command}


def trial_options(trial: Trial, started_before: bool) -> Json:
    """Each trial gets folders of its own for its profile and its checkpoints, and goes on from what it saved."""
    given = trial.configuration.given
    values = dict(given)
    for name in ("profile", "save_dir"):
        if name in given:
            values[name] = os.path.join(given[name], trial.name)
    if "save_dir" in given:
        has_saved = started_before and any(Path(values["save_dir"]).glob("step-*[0-9]/manifest.json"))
        if has_saved or given.get("resume") == given["save_dir"]:
            values["resume"] = values["save_dir"]
    values["device"] = trial.configuration.config["device"]  # A node whose GPU is gone must fail, not use its CPU.
    return values


def without_saving(values: Json, given: Json) -> Json:
    """The same trial from its own start, for its figures alone."""
    values = {name: value for name, value in values.items() if name not in ("save_dir", "save_every", "resume")}
    if given.get("resume") not in (None, given["save_dir"]):
        values["resume"] = given["resume"]
    return values


def resumed_too_late(result: Json | None, values: Json) -> bool:
    """Whether the trial finished its own checkpoints with no step left to time."""
    if result is None or "save_dir" not in values or values.get("resume") != values["save_dir"]:
        return False
    return result["status"] == "ok" and result["throughput"]["tokens_per_second_per_gpu"] is None


def timeout_text(result: Json | None, timeout: float, log: Path) -> str:
    """A trial that is told to stop may still write where it was."""
    where = f" ({result['error']})" if result and result["error"] else ""
    return f"No result within {timeout:g} s{where}. Raise --timeout and add --retry-failed, or see {log}."


def crash_text(code: int, log: Path) -> str:
    cause = death_text(code).partition(" Look above")[0]  # Its output is in the log, not above.
    return f"{cause} Its log, {log}, ends: {last_line(log)}"


def attempt(
    folder: Folder, trial: Trial, values: Json, conditions: Conditions, tick: Callable[[str], None]
) -> tuple[int | None, Json | None]:
    """What `supervise` returns, and the result if there is one."""
    path = folder.result_path(trial)
    draft = path.with_name(f".{path.name}")  # A result counts only once its process has ended.
    draft.unlink(missing_ok=True)
    command = [*conditions.launcher, SCRIPT, *as_flags(values | {"output": str(draft)})]
    try:
        code = supervise(command, folder.log_path(trial), draft, conditions, tick, saves="save_dir" in values)
        return code, json.loads(draft.read_bytes()) if draft.exists() else None
    finally:
        draft.unlink(missing_ok=True)


def run(folder: Folder, trial: Trial, conditions: Conditions, tick: Callable[[str], None]) -> stored.Run | None:
    """None if someone stopped the trial, which then stays missing."""
    start = time.monotonic()
    path = folder.result_path(trial)
    log = folder.log_path(trial)
    values = trial_options(trial, started_before=log.exists())
    code, result = attempt(folder, trial, values, conditions, tick)
    if resumed_too_late(result, values):
        logger.info(f"{trial.name} has saved its last step, but had none left to time. It runs again without saving.")
        code, result = attempt(folder, trial, without_saving(values, trial.configuration.given), conditions, tick)
    if code is None:
        status = "timeout"
        result = failure(trial, timeout_text(result, conditions.timeout, log))
    elif result is None:
        status = "crashed"
        result = failure(trial, crash_text(code, log))
    else:
        status = result["status"]
    if status == "interrupted":
        return None
    # It stays a repeat of its configuration. `resumed_from` says where it went on.
    result["config"]["resume"] = trial.configuration.given.get("resume")
    result["config_file"] = trial.configuration.config_file
    result["warnings"] += difference_warnings(trial.configuration.config_file)
    seconds = time.monotonic() - start
    result["trial"] = {"name": trial.name, "status": status, "seconds": seconds, "cold_caches": conditions.cold_caches}
    replace_file(path, result)
    return stored.read_run(path)


@contextlib.contextmanager
def marking_interruption(folder: Folder, trial: Trial) -> Iterator[None]:
    """A trial that was stopped leaves no result, so a mark tells it from one that never began."""
    mark = folder.interruption_mark(trial)
    mark.unlink(missing_ok=True)
    try:
        yield
    finally:
        if not folder.result_path(trial).exists():
            with contextlib.suppress(OSError):  # A full disk has its own error.
                mark.touch()


def outcome_text(found: stored.Run | None) -> str:
    if found is None:
        return "interrupted, so it is still missing"
    return f"{found.rate:,.0f} tokens/s/GPU" if found.rate else tables.status_text(found.status)


def run_all(folder: Folder, trials: Sequence[Trial], conditions: Conditions) -> None:
    warn_if_script_is_stale()
    with tqdm(trials, unit="trial", leave=False, disable=None, dynamic_ncols=True) as bar:
        for number, trial in enumerate(bar, 1):
            start = time.monotonic()
            with marking_interruption(folder, trial):
                outcome = run(folder, trial, conditions, bar.set_postfix_str)
            progress = f"{number} of {len(trials)}  " if len(trials) > 1 else ""
            logger.info(f"{progress}{trial.name}: {outcome_text(outcome)}, after {time.monotonic() - start:.0f} s")


# Released names.
PR_SET_PDEATHSIG = child.PR_SET_PDEATHSIG
dying_with_the_sweep = child.dying_with_parent
