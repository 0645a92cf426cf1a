"""The warnings about a shared or throttled GPU, against a stand-in for nvidia-smi."""

from types import SimpleNamespace

import pytest
import torch
from harness import codes, options_for

import benchmark_peft as b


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
    report = b.new_report(options_for(""))
    with b.watch_gpu(b.World(0, 1, torch.device("cuda", 0)), foreign_gib * 2**30, report):
        pass
    assert codes(report.result) == wanted
