"""Submits trials as Slurm job arrays, one for each shape of job.

A user's values reach sbatch as arguments and a job as JSON. The job script holds only quoted paths.
"""

import argparse
import getpass
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from peftbench.core.errors import InputError
from peftbench.core.flags import Json
from peftbench.core.output import writable_folder
from peftbench.core.provenance import script_path

from .folder import Folder, Trial, replace_file

LARGEST_ARRAY = 1000  # Slurm's default limit.
START_SECONDS = 120  # Of a job's time, for all but its trial.
POLL_SECONDS = 10.0


def seconds_of(text: str) -> int:
    """A time limit in any of Slurm's forms."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 30 (minutes), 2:00:00 or 1-12")
    days, _, rest = text.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def call(command: list[str], script: str = "") -> str:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not on PATH. Run this on a Slurm cluster's login node.")
    done = subprocess.run(command, input=script, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def in_queue(folder: Folder) -> set[str]:
    """The names of the trials that Slurm is running or has yet to run."""
    arrays = {path.stem: path for path in folder.path.glob("slurm/peftbench-*.json")}
    if not arrays or not shutil.which("squeue"):
        return set()
    listing = call(["squeue", "--noheader", "--array", f"--user={getpass.getuser()}", "--format=%K %j"])
    tasks = [line.partition(" ")[::2] for line in listing.splitlines()]
    trials = {
        name: json.loads(arrays[name].read_text())["trials"] for name in {name for _, name in tasks} & set(arrays)
    }
    return {trials[name][int(index)] for index, name in tasks if name in trials}


def shape_of(config: Json, per_node: int) -> tuple[int, int, bool]:
    """Nodes, ranks on each, and whether they need GPUs."""
    ranks = config["devices"]
    if ranks > per_node and ranks % per_node:
        raise InputError(f"--devices {ranks} does not fill nodes of {per_node}. Change it or --gpus-per-node.")
    return math.ceil(ranks / per_node), min(ranks, per_node), config["device"] == "cuda"


def arrays_of(trials: Sequence[Trial], own: argparse.Namespace) -> list[tuple[list[str], list[Trial]]]:
    """sbatch's options for each array, and its trials."""
    shapes: dict[tuple[int, int, bool], list[Trial]] = {}
    for trial in trials:
        shapes.setdefault(shape_of(trial.configuration.config, own.gpus_per_node), []).append(trial)
    shared = [f"--{name}={vars(own)[name]}" for name in ("partition", "qos", "account") if vars(own)[name]]
    shared.append(f"--time={math.ceil((own.time or own.timeout + START_SECONDS) / 60)}")
    found = []
    for (nodes, ranks, on_gpu), alike in shapes.items():
        shape = [f"--nodes={nodes}", "--ntasks-per-node=1", f"--cpus-per-task={ranks * own.cpus_per_rank}"]
        shape += [f"--gres=gpu:{ranks}"] * on_gpu
        for start in range(0, len(alike), LARGEST_ARRAY):
            some = alike[start : start + LARGEST_ARRAY]
            array = f"--array=0-{len(some) - 1}" + f"%{own.max_jobs}" * bool(own.max_jobs)
            found.append(([array, *shape, *shared, *own.sbatch], some))
    return found


def job_script(array_file: Path) -> str:
    command = shlex.join([sys.executable, "-m", f"{__package__}.slurm_job", str(array_file)])
    home = shlex.quote(str(script_path().parent))  # For a checkout that is not installed.
    return f"#!/bin/sh\ncd {home} && exec {command}\n"


def submit(folder: Folder, trials: Sequence[Trial], own: argparse.Namespace) -> list[str]:
    """Returns the arrays' job ids. Under a cap each array waits for those before it, so that the cap holds for all."""
    home, arrays = writable_folder(folder.path / "slurm", "--out").resolve(), arrays_of(trials, own)
    if "\\" in str(home):
        raise InputError(f"Slurm cannot write logs to {home}, which has a backslash. Change --out.")
    for options, _ in arrays:
        call(["sbatch", "--test-only", *options], "#!/bin/sh\n")
    numbers: list[str] = []
    for options, some in arrays:
        array_file = home / f"peftbench-{uuid.uuid4().hex[:12]}.json"
        settings = {"timeout": own.timeout, "cold_caches": own.cold_caches, "folder": str(folder.path)}
        replace_file(array_file, settings | {"cwd": os.getcwd(), "trials": [trial.name for trial in some]})
        ours = [f"--job-name={array_file.stem}", f"--output={str(home).replace('%', '%%')}/%A_%a.log", "--parsable"]
        ours += [f"--dependency=afterany:{numbers[-1]}"] if own.max_jobs and numbers else []
        numbers.append(call(["sbatch", *options, *ours], job_script(array_file)).strip().partition(";")[0])
        logger.info(f"Submitted {len(some)} trial(s) as job {numbers[-1]}")
    return numbers


def wait(folder: Folder) -> None:
    """A controller that is busy for a while does not end the wait."""
    before, faults = None, 0
    while True:
        try:
            left, faults = len(in_queue(folder)), 0
        except InputError:
            if (faults := faults + 1) > 30:
                raise
        else:
            if not left:
                return
            if left != before:
                logger.info(f"{(before := left)} trial(s) are queued or running. Ctrl-C leaves them so.")
        time.sleep(POLL_SECONDS)
