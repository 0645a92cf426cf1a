"""The first Ctrl-C, SIGTERM or SIGHUP keeps a run's work, in any phase and on any number of ranks."""

import functools
import json
import os
import signal
import time
from datetime import timedelta
from signal import SIGHUP, SIGINT, SIGTERM
from unittest.mock import patch

import forked
import psutil
import pytest
import torch.distributed as dist
from signalling import signalled_run, signalling_in

import peftbench
from peftbench.addons import checkpoint
from peftbench.core import signals

IN_A_STEP = "peftbench.core.steps.update"
IN_A_SAVE = "peftbench.addons.checkpoint.state.export"
BETWEEN_STRETCHES = "peftbench.core.measure.merge_ranks"
IN_THE_BUILD = "peftbench.core.prepare.build_trainer"


def saving(folder):
    return f"--max-steps 12 --save-dir {folder}/a --save-every 4"


def ended(processes, folder):
    outcome = forked.finish(processes, folder, timeout=120)
    assert outcome["stdout"], outcome
    return json.loads(outcome["stdout"]) | outcome


def assert_kept(result, steps, folder):
    assert (result["status"], len(result["steps"]), result["failed_rank"]) == ("interrupted", steps, None)
    assert (checkpoint.newest(folder / "a").step, result["saved"][-1]) == (steps, f"{folder}/a/step-{steps}")
    assert (result["throughput"]["tokens_per_second_per_gpu"] is not None) == (steps > 2)
    assert "Traceback" not in result["stderr"]


@pytest.mark.parametrize(("function", "call", "steps"), [(IN_A_SAVE, 1, 4), (BETWEEN_STRETCHES, 1, 2)])
def test_ctrl_c_outside_the_steps_keeps_the_save_and_the_figures(function, call, steps, bench, tmp_path):
    with signalling_in(function, SIGINT, call):
        result = bench(saving(tmp_path))
    assert result["exit"] == 130
    assert_kept(result, steps, tmp_path)


@pytest.mark.parametrize(
    ("function", "flags", "status"),
    [
        ("peftbench.core.run.record_figures", "", "ok"),
        (IN_A_SAVE, "--save-dir {}/a", "ok"),
        ("peftbench.core.publish.write_json", "", "ok"),
        ("peftbench.core.run.record_figures", "--profile {}", "interrupted"),
        ("peftbench.core.profile.prefetching", "--profile {}", "interrupted"),
    ],
)
def test_ctrl_c_after_the_steps_keeps_the_figures(function, flags, status, bench, tmp_path):
    with signalling_in(function, SIGINT):
        result = bench(flags.format(tmp_path))
    assert (result["status"], result["profile"]) == (status, None)
    assert result["throughput"]["tokens_per_second_per_gpu"] > 0


def test_a_second_ctrl_c_ends_a_step_at_once_and_does_not_save_it(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "SAME_PRESS_SECONDS", -1)
    with signalling_in(IN_A_STEP, SIGINT, call=6, times=2):
        result = bench(saving(tmp_path))
    assert (result["exit"], result["saved"]) == (130, [f"{tmp_path}/a/step-4"])


def test_a_run_leaves_the_handlers_as_they_were(bench):
    before = list(map(signal.getsignal, signals.STOP_SIGNALS))
    with signalling_in(IN_A_STEP, SIGINT):
        assert bench()["exit"] == 130
    assert list(map(signal.getsignal, signals.STOP_SIGNALS)) == before
    assert bench()["exit"] == 0


def test_under_nohup_a_hang_up_changes_nothing(bench):
    with signals.on_signal(SIGHUP, signal.SIG_IGN), signalling_in(IN_A_STEP, SIGHUP):
        assert bench()["status"] == "ok"


@pytest.mark.parametrize(
    ("ranks", "signalled", "where", "steps", "exits"),
    [
        (1, [0], (IN_A_STEP, SIGHUP, 6, 2), 6, [-SIGHUP]),
        (1, [0], (IN_A_SAVE, SIGTERM, 1, 2), 4, [-SIGTERM]),
        (2, [1], (IN_A_STEP, SIGTERM, 6), 7, [130, 130]),
        (2, [0], (IN_A_SAVE, SIGHUP), 4, [130, 130]),
    ],
)
def test_sigterm_and_sighup_save_the_step_even_if_they_come_twice(ranks, signalled, where, steps, exits, tmp_path):
    processes, _store = forked.start(
        ranks, tmp_path, functools.partial(signalled_run, saving(tmp_path), signalled, *where)
    )
    result = ended(processes, tmp_path)
    assert result["exits"] == exits
    assert_kept(result, steps, tmp_path)


def deaf_in_the_build():
    """Each rank waits in C++, as in a collective of NCCL, where no handler runs. Then the test signals it."""

    def wait(*_):
        os.write(2, f"deaf {os.environ['RANK']}\n".encode())
        dist.HashStore().wait(["never"], timedelta(seconds=600))

    with patch(IN_THE_BUILD, wait):
        return forked.script("")()


def test_ranks_that_cannot_hear_a_signal_in_the_set_up_still_write_a_result(tmp_path):
    processes, _store = forked.start(2, tmp_path, deaf_in_the_build)
    for rank, process in enumerate(processes):
        forked.wait_for(f"deaf {rank}", process, tmp_path)
    for process in processes:
        process.terminate()
    result = ended(processes, tmp_path)
    assert (result["status"], result["error"]) == ("interrupted", "Interrupted in building the model.")
    assert None not in result["exits"]


def as_job(function):
    os.environ["JOB_PID"] = str(os.getpid())
    return function()


def test_a_job_whose_every_process_gets_sigterm_saves_its_step(tmp_path):
    """The launcher passes its own on, so each rank gets two. torchrun would not wait for the save."""
    script = forked.script(f"--devices 2 {saving(tmp_path)} --kernels signalling:job_is_preempted")
    job = functools.partial(as_job, functools.partial(forked.as_launcher, 2, script))
    result = ended([forked.spawn({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}, tmp_path, job)], tmp_path)
    assert result["exits"] == [143]
    assert_kept(result, 4, tmp_path)


def test_the_launcher_writes_the_result_of_ranks_that_were_still_starting(tmp_path):
    launcher = forked.spawn({}, tmp_path, forked.script("--devices 2"))
    while launcher.is_alive() and len(psutil.Process(launcher.pid).children()) < 2:
        time.sleep(0.02)
    os.kill(launcher.pid, SIGHUP)
    result = ended([launcher], tmp_path)
    assert (result["exits"], result["status"]) == ([129], "interrupted")


def run_from_python(folder):
    os.chdir(folder)
    flags = {"device": "cpu", "seq_length": 8, "kernels": "signalling:parent_is_preempted"}
    peftbench.run(**flags, save_dir=folder / "a", output="-")


def test_a_program_that_is_preempted_waits_for_its_run_to_save(tmp_path):
    result = ended([forked.spawn({}, tmp_path, functools.partial(run_from_python, tmp_path))], tmp_path)
    assert result["exits"] == [-SIGTERM]
    assert_kept(result, 4, tmp_path)
