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


def launcher(ranks: int) -> list[str]:
    """On several nodes, srun starts torchrun on each, and they meet at this one."""
    if (nodes := int(os.environ["SLURM_JOB_NUM_NODES"])) == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("", 0))
        head = f"{socket.gethostname()}:{probe.getsockname()[1]}"
    srun = ["srun", "--kill-on-bad-exit=0", f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}"]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={head}", f"--rdzv-id={os.environ['SLURM_JOB_ID']}"]
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}"]
    return [*srun, sys.executable, "-m", "torch.distributed.run", *shape, *meeting, "--"]


def main(array_file: str) -> int:
    set_up_logs(verbose=False)
    array = json.loads(Path(array_file).read_text())
    os.chdir(array["cwd"])
    folder = Folder(Path(array["folder"]))
    name, _, repeat = array["trials"][int(os.environ["SLURM_ARRAY_TASK_ID"])].rpartition(".")
    trial = Trial(next(one for one in folder.configurations.values() if one.name == name), int(repeat))
    conditions = trials.Conditions(
        array["timeout"], array["cold_caches"], launcher(trial.configuration.config["devices"])
    )
    with stopping_on_sigterm():  # A job that is cancelled or preempted leaves its trial missing.
        trials.run_all(folder, [trial], conditions)
    found = folder.outcome(trial)
    return EXIT_STATUS.get(found.status, 1) if found else 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
