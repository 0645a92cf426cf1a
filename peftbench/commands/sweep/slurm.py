"""Submits trials as Slurm job arrays, one for each shape of job.

A user's values reach sbatch as arguments and a job as JSON. The job script holds only quoted paths.
"""

import argparse
import contextlib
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
MOST_FAULTS = 30  # Of squeue in a row, before --wait gives up.


def seconds_of(text: str) -> int:
    """A time limit in any of Slurm's forms."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 30 (minutes), 2:00:00 or 1-12")
    days, _, rest = text.rpartition("-")
    parts = list(map(int, rest.split(":")))
    starts_with_hours = days or len(parts) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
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
    indices: dict[str, list[int]] = {}
    for line in listing.splitlines():
        index, _, job_name = line.partition(" ")
        if job_name in arrays:
            indices.setdefault(job_name, []).append(int(index))
    queued = set()
    for job_name, tasks in indices.items():
        trials = json.loads(arrays[job_name].read_text())["trials"]
        queued |= {trials[index] for index in tasks}
    return queued


def shape_of(config: Json, per_node: int) -> tuple[int, int, bool]:
    """Nodes, ranks on each, and whether they need GPUs."""
    ranks = config["devices"]
    if ranks > per_node and ranks % per_node:
        raise InputError(f"--devices {ranks} does not fill nodes of {per_node}. Change it or --gpus-per-node.")
    return math.ceil(ranks / per_node), min(ranks, per_node), config["device"] == "cuda"


def shape_options(shape: tuple[int, int, bool], cpus_per_rank: int) -> list[str]:
    """A node has one task, which starts that node's ranks."""
    nodes, ranks, on_gpu = shape
    options = [f"--nodes={nodes}", "--ntasks-per-node=1", f"--cpus-per-task={ranks * cpus_per_rank}"]
    if on_gpu:
        options.append(f"--gres=gpu:{ranks}")
    return options


def shared_options(own: argparse.Namespace) -> list[str]:
    """The user's --sbatch options come after these, so that they win."""
    options = [f"--{name}={getattr(own, name)}" for name in ("partition", "qos", "account") if getattr(own, name)]
    seconds = own.time or own.timeout + START_SECONDS
    return [*options, f"--time={math.ceil(seconds / 60)}"]


def arrays_of(trials: Sequence[Trial], own: argparse.Namespace) -> list[tuple[list[str], list[Trial]]]:
    """sbatch's options for each array, and its trials."""
    by_shape: dict[tuple[int, int, bool], list[Trial]] = {}
    for trial in trials:
        by_shape.setdefault(shape_of(trial.configuration.config, own.gpus_per_node), []).append(trial)
    cap = f"%{own.max_jobs}" if own.max_jobs else ""
    arrays = []
    for shape, alike in by_shape.items():
        options = [*shape_options(shape, own.cpus_per_rank), *shared_options(own), *own.sbatch]
        for start in range(0, len(alike), LARGEST_ARRAY):
            tasks = alike[start : start + LARGEST_ARRAY]
            arrays.append(([f"--array=0-{len(tasks) - 1}{cap}", *options], tasks))
    return arrays


def job_script(array_file: Path) -> str:
    command = shlex.join([sys.executable, "-m", f"{__package__}.slurm_job", str(array_file)])
    home = shlex.quote(str(script_path().parent))  # For a checkout that is not installed.
    return f"#!/bin/sh\ncd {home} && exec {command}\n"


def write_array_file(home: Path, folder: Folder, tasks: Sequence[Trial], own: argparse.Namespace) -> Path:
    """What slurm_job.py reads. The job is named after the file, which is how `in_queue` finds it."""
    array_file = home / f"peftbench-{uuid.uuid4().hex[:12]}.json"
    content = {
        "timeout": own.timeout,
        "cold_caches": own.cold_caches,
        "folder": str(folder.path),
        "cwd": os.getcwd(),
        "trials": [trial.name for trial in tasks],
    }
    replace_file(array_file, content)
    return array_file


def submit(folder: Folder, trials: Sequence[Trial], own: argparse.Namespace) -> list[str]:
    """Returns the arrays' job ids. Under a cap each array waits for those before it, so that the cap holds for all."""
    home = writable_folder(folder.path / "slurm", "--out").resolve()
    arrays = arrays_of(trials, own)
    if "\\" in str(home):
        raise InputError(f"Slurm cannot write logs to {home}, which has a backslash. Change --out.")
    for options, _ in arrays:  # If Slurm would refuse any array, none is submitted.
        call(["sbatch", "--test-only", *options], "#!/bin/sh\n")
    log_pattern = f"{str(home).replace('%', '%%')}/%A_%a.log"
    job_ids: list[str] = []
    for options, tasks in arrays:
        array_file = write_array_file(home, folder, tasks, own)
        command = ["sbatch", *options, f"--job-name={array_file.stem}", f"--output={log_pattern}", "--parsable"]
        if own.max_jobs and job_ids:
            command.append(f"--dependency=afterany:{job_ids[-1]}")
        job_id, _, _cluster = call(command, job_script(array_file)).strip().partition(";")
        job_ids.append(job_id)
        logger.info(f"Submitted {len(tasks)} trial(s) as job {job_id}")
    return job_ids


def queue_length(folder: Folder) -> int:
    """A controller that is busy for a while is asked again."""
    for _ in range(MOST_FAULTS):
        with contextlib.suppress(InputError):
            return len(in_queue(folder))
        time.sleep(POLL_SECONDS)
    return len(in_queue(folder))


def wait(folder: Folder) -> None:
    reported = None
    while left := queue_length(folder):
        if left != reported:
            logger.info(f"{left} trial(s) are queued or running. Ctrl-C leaves them so.")
            reported = left
        time.sleep(POLL_SECONDS)
