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
from peftbench.core.output import write_json
from peftbench.core.provenance import script_path, warn_if_script_is_stale

PR_SET_PDEATHSIG = 1


def dying_with_parent() -> Callable[[], None] | None:
    """A `preexec_fn`, so that a parent that is killed leaves no run on the GPU. Only Linux can."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


def relay(process: subprocess.Popen[str]) -> bool:
    """Copy its output to `sys.stderr`, which a notebook shows, until it ends. Returns whether Ctrl-C came.

    The first Ctrl-C is passed on, so that the run can write its result. A second is raised at once.
    """
    interrupted = False
    while True:
        try:
            for line in process.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
            process.wait()
            return interrupted
        except KeyboardInterrupt:
            if interrupted:
                raise
            interrupted = True
            process.send_signal(signal.SIGINT)


def run_in_child(argv: Sequence[str], output: str | None) -> Json:
    """The result, which is also written to `output`. The child finds the same modules as this process does."""
    warn_if_script_is_stale()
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
