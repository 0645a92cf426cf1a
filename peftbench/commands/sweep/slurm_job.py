"""What a task of a job array runs, on its first node: one trial."""

import json
import os
import socket
import sys
from pathlib import Path

from peftbench.core.output import set_up_logs
from peftbench.core.result import EXIT_STATUS
from peftbench.core.signals import stopping_on_sigterm

from . import trials
from .folder import Folder, Trial


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def launcher(ranks: int) -> list[str]:
    """On several nodes, srun starts torchrun on each, and they meet at this one."""
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    if nodes == 1:
        return [sys.executable]
    endpoint = f"{socket.gethostname()}:{free_port()}"
    srun = ["srun", "--kill-on-bad-exit=0", f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}"]
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={os.environ['SLURM_JOB_ID']}"]
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}"]
    return [*srun, sys.executable, "-m", "torch.distributed.run", *shape, *rendezvous, "--"]


def trial_named(folder: Folder, trial_name: str) -> Trial:
    name, _, repeat = trial_name.rpartition(".")
    by_name = {configuration.name: configuration for configuration in folder.configurations.values()}
    return Trial(by_name[name], int(repeat))


def main(array_file: str) -> int:
    set_up_logs(verbose=False)
    array = json.loads(Path(array_file).read_text())
    os.chdir(array["cwd"])
    folder = Folder(Path(array["folder"]))
    trial = trial_named(folder, array["trials"][int(os.environ["SLURM_ARRAY_TASK_ID"])])
    ranks = trial.configuration.config["devices"]
    conditions = trials.Conditions(array["timeout"], array["cold_caches"], launcher(ranks))
    with stopping_on_sigterm():  # A job that is cancelled or preempted leaves its trial missing.
        trials.run_all(folder, [trial], conditions)
    run = folder.outcome(trial)
    return EXIT_STATUS.get(run.status, 1) if run else 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
