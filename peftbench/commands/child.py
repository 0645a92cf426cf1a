"""A run in a child process of its own."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from peftbench.core.errors import InputError, death_text
from peftbench.core.flags import Json
from peftbench.core.output import try_to_print, write_json
from peftbench.core.provenance import script_path, warn_if_script_is_stale
from peftbench.core.signals import STOP, stopping_on_sigterm

PR_SET_PDEATHSIG = 1


def dying_with_parent() -> Callable[[], None] | None:
    """A `preexec_fn`, so that a parent that is killed leaves no run on the GPU. Only Linux can."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


def relay(process: subprocess.Popen[str]) -> bool:
    """Copy its output to `sys.stderr`, which a notebook shows, until it ends. Returns whether a signal came.

    The first is passed on, so that the run can save and write its result. A second Ctrl-C is raised at once.
    """
    interrupted = False
    while True:
        try:
            for line in process.stdout or ():
                try_to_print(line, sys.stderr)
            process.wait()
            return interrupted
        except KeyboardInterrupt:
            if interrupted:
                raise
            interrupted = True
            process.send_signal(next(iter(STOP.received), signal.SIGINT))


def run_in_child(argv: Sequence[str], output: str | None) -> Json:
    """The result, which is also written to `output`. The child finds the same modules as this process does."""
    warn_if_script_is_stale()
    with stopping_on_sigterm():  # If this process ended first, it would take the child along in the midst of a save.
        return result_of_child(argv, output)


def result_of_child(argv: Sequence[str], output: str | None) -> Json:
    with tempfile.TemporaryDirectory(prefix="peftbench-") as folder:
        file = Path(folder, "result.json")
        with subprocess.Popen(
            [sys.executable, script_path(), *argv, f"--output={file}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Or a terminal's Ctrl-C would reach it twice.
            preexec_fn=dying_with_parent(),
        ) as process:
            try:
                interrupted = relay(process)
            finally:
                process.kill()
        result = json.loads(file.read_bytes()) if file.exists() else None
    if result is not None:
        result["config"]["output"] = output
        write_json(result, output)
    if interrupted:
        raise KeyboardInterrupt
    if result is None:
        raise RuntimeError(f"The run left no result. {death_text(process.returncode)}")
    if process.returncode == 2:
        raise InputError(result["error"])
    return result
