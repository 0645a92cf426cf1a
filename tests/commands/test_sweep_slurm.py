"""`peftbench sweep --slurm`, with stand-ins for sbatch and squeue."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from sweep_runner import HOSTILE, Sweeps

from peftbench.commands import sweep
from peftbench.commands.sweep import slurm, slurm_job


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    return Sweeps(tmp_path, capfd, monkeypatch)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Returns a function that lists the submitted jobs. The file `queue` is what squeue prints."""
    sbatch = f"""#!{sys.executable}
import json, sys
if "--partition=absent" in sys.argv:
    sys.exit("invalid partition")
if "--test-only" not in sys.argv:
    print(json.dumps([sys.argv[1:], sys.stdin.read()]), file=open("jobs", "a"), flush=True)
    print(0, next(one[11:] for one in sys.argv if one.startswith("--job-name=")), file=open("queue", "a"), flush=True)
    print(len(open("jobs").readlines()))
"""
    for name, text in {"sbatch": sbatch, "squeue": "#!/bin/sh\ncat queue", "queue": "", "jobs": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda: [json.loads(line) for line in (tmp_path / "jobs").read_text().splitlines()]


def test_slurm_gets_an_array_for_each_shape_and_nothing_twice(run, cluster, tmp_path, monkeypatch):
    flags = "--slurm --mbs 1 2 --nodes 1 2 --gpus-per-node 4 --time 1:00:00 --max-jobs 3 --account"
    assert run(f"{flags} {shlex.quote(HOSTILE)}") == 0
    (first, script), (second, _) = cluster()
    assert {"--array=0-1%3", "--nodes=1", "--cpus-per-task=16", "--time=60", f"--account={HOSTILE}"} <= set(first)
    assert {"--nodes=2", "--dependency=afterany:1"} <= set(second)
    assert any(option.startswith("--output=") and "`x`%%j/slurm/%A_%a.log" in option for option in first)
    array_file = shlex.split(script)[-1]
    for name, value in {"SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_NUM_NODES": "1"}.items():
        monkeypatch.setenv(name, value)
    assert (slurm_job.main(array_file), run.started("mbs", "devices")) == (0, [(2, 4)])
    (tmp_path / "queue").write_text(f"0 {os.path.basename(array_file)[:-5]}\n0 someone else's\n")
    assert run(f"{flags} a") == 0
    assert [job[0][:2] for job in cluster()[2:]] == [["--array=0-1%3", "--nodes=2"]]


def test_a_folder_keeps_its_slurm_flags_until_they_are_dropped(run, cluster, tmp_path):
    assert run("--slurm --mbs 1 2 3 4 --max-trials 1 --partition a --time 1:30:00 --sbatch=--mem=2G") == 0
    assert run.go_on("--max-trials 1") == run.go_on("--max-trials 1 --partition b --sbatch=--mem=3G") == 0
    options = [set(job) for job, _ in cluster()]
    assert options[1] >= {"--partition=a", "--time=90", "--mem=2G"}
    assert options[2] >= {"--partition=b", "--time=90", "--mem=3G"} and "--mem=2G" not in options[2]

    theirs = shutil.copytree(run.out, tmp_path / "theirs")
    assert (sweep.main(["--out", str(theirs)]), len(cluster())) == (2, 3)
    assert "--sbatch=--mem=3G" in run.capfd.readouterr().err

    assert (run.go_on("--no-slurm"), run.started("mbs"), len(cluster())) == (0, [(4,)], 3)


def test_a_kept_flag_that_looks_like_a_password_stays_as_it_is(run, cluster):
    image = "--container-image=docker://ann@example.org#pytorch"
    assert run(f"--slurm --mbs 1 2 --max-trials 1 --sbatch={image}") == run.go_on("--max-trials 1") == 0
    assert [image in job for job, _ in cluster()] == [True, True]


def test_a_job_script_passes_its_path_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "echo")
    done = subprocess.run(["sh"], input=slurm.job_script(tmp_path / HOSTILE), capture_output=True, text=True)
    assert done.stdout.endswith(f" {tmp_path / HOSTILE}\n")


def test_slurms_refusal_is_passed_on(run, cluster):
    assert (run("--slurm --partition absent"), "invalid partition" in run.stderr, cluster()) == (2, True, [])


def test_gpus_are_asked_for_from_a_login_node_that_has_none(capfd):
    assert sweep.main(["--slurm", "--dry-run", "--model", "tiny", "--fast", "--devices", "2"]) == 0
    assert "--gres=gpu:2" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 1800), ("5:30", 330), ("2:00:01", 7201), ("1-12", 129600), ("1-0:1", 86460)]
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert slurm.seconds_of(text) == seconds
