"""Runs that signal themselves at a chosen point, and functions for --kernels that let a test do so."""

import itertools
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import forked
import psutil
from sample_kernels import on_call


def signalling_in(function, number, call=1, times=1):
    """Patches a function, named by its dotted path, to raise the signal as that call of it begins."""
    real = pkgutil.resolve_name(function)
    calls = itertools.count(1)

    def signal_first(*arguments, **settings):
        if next(calls) == call:
            for _ in range(times):
                signal.raise_signal(number)
        return real(*arguments, **settings)

    return patch(function, signal_first)


def signalled_run(flags, ranks, *where):
    """For `forked.start`. Only these ranks get the signal."""
    if int(os.environ["RANK"]) not in ranks:
        return forked.script(flags)()
    with signalling_in(*where):
        return forked.script(flags)()


def preempt_whole_job():
    """As Slurm does: the process that JOB_PID names, and all that it started."""
    job = psutil.Process(int(os.environ["JOB_PID"]))
    for process in (job, *job.children(recursive=True)):
        process.terminate()


def job_is_preempted(model):
    """In the fourth pass of rank 0, if the job has a JOB_PID."""
    preempts = "JOB_PID" in os.environ and os.environ.get("RANK", "0") == "0"
    return on_call(model, 4, lambda: preempt_whole_job() if preempts else None)


def parent_is_preempted(model):
    """Only the process that started this one gets the signal. The step waits until that has passed it on."""

    def signal_parent():
        stop = sys.modules["__main__"].STOP
        Path("preempted").touch()
        os.kill(os.getppid(), signal.SIGTERM)
        while not stop.requested:
            time.sleep(0.01)

    return on_call(model, 4, lambda: None if Path("preempted").exists() else signal_parent())
