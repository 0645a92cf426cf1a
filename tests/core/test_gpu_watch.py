"""The warnings about a shared or throttled GPU, against a stand-in for nvidia-smi."""

import functools
import os
import signal
import time
from types import SimpleNamespace

import forked
import psutil
import pytest
import torch
from harness import codes, options_for

from peftbench.core.environment import new_report
from peftbench.core.gpu_watch import watch_gpu
from peftbench.core.parallel.world import World


@pytest.mark.parametrize(
    ("processes", "reasons", "foreign_gib", "wanted"),
    [
        ("11", "0x0000000000000004", 0, []),
        ("11\\n12", "0x0000000000000000", 0, ["gpu_shared"]),
        ("", "0x0000000000000001", 10, ["gpu_shared"]),
        ("11", "0x0000000000000024", 0, ["gpu_throttled"]),
        ("11", "[N/A]", 0, ["gpu_unwatched"]),
        (None, None, 0, ["gpu_unwatched"]),
    ],
)
def test_warnings_follow_what_nvidia_smi_says(processes, reasons, foreign_gib, wanted, tmp_path, monkeypatch):
    if processes is not None:
        program = tmp_path / "nvidia-smi"
        program.write_text(f'#!/bin/sh\ncase "$*" in *apps*) printf "{processes}\\n";; *) echo "{reasons}";; esac\n')
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0"))
    report = new_report(options_for(""))
    with watch_gpu(World(0, 1, torch.device("cuda", 0)), foreign_gib * 2**30, report):
        pass
    assert codes(report.result) == wanted


def die_while_watching(folder):
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="0")
    with watch_gpu(World(0, 1, torch.device("cuda", 0)), 0, new_report(options_for(""))):
        signal.raise_signal(signal.SIGKILL)


def test_the_sampler_does_not_outlive_a_killed_rank(tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\ncase "$*" in *loop*) echo $$ > {tmp_path}/pid; echo 0x0; exec sleep 100;; esac\n')
    program.chmod(0o755)
    processes, _store = forked.start(1, tmp_path, functools.partial(die_while_watching, tmp_path))
    assert forked.finish(processes, tmp_path)["exits"] == [-9]
    sampler, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 20
    while psutil.pid_exists(sampler) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not psutil.pid_exists(sampler)
