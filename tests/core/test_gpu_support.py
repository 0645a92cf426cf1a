"""Old cards, and cards that torch cannot use, with stand-ins for CUDA and for nvidia-smi."""

import os

import pytest
import torch
from harness import codes

from peftbench.core.command_line import read_options
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.gpu_support import warn_about_emulation
from peftbench.core.resolve import resolve_options

V100, T4, A100, L40S = (7, 0), (7, 5), (8, 0), (8, 9)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def resolved(flags=""):
    return resolve_options(read_options(f"--model tiny {flags}".split()))


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)

    return install


@pytest.mark.parametrize(
    ("capabilities", "flags", "dtype"),
    [
        ([T4], "", "float32"),
        ([T4], "--jit-backend inductor", "float32"),
        ([T4], "--packing --attn-implementation eager", "float32"),
        ([A100], "--jit-backend inductor --packing", "bfloat16"),
        ([L40S], "--fp8", "bfloat16"),
        ([(13, 0)], "", "bfloat16"),  # It is newer than torch, and runs its PTX.
        ([A100, T4], "", "bfloat16"),
        ([A100, T4], "--devices 2", "float32"),
    ],
)
def test_the_automatic_dtype_suits_the_oldest_card_in_use(capabilities, flags, dtype, cards):
    cards(*capabilities)
    options = resolved(flags)
    assert (options.device, options.dtype, options.adapter_dtype) == ("cuda", dtype, dtype)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--jit-backend inductor --dtype bfloat16", "--jit-backend inductor"),
        ("--jit-backend thunder --adapter-dtype bfloat16", "--jit-backend thunder"),
        ("--attn-implementation flex_attention --dtype bfloat16", "flex_attention"),
        ("--attn-implementation flash_attention_2", "flash_attention_2"),
        ("--kernels fused", "--kernels fused"),
        ("--kernels liger --dtype bfloat16", "--kernels liger"),
        ("--packing", "--packing"),
        ("--sdpa-backend flash", "--sdpa-backend flash"),
        ("--jit-backend thunder --thunder-executors cudnn", "--thunder-executors cudnn"),
        ("--fp8", "--fp8"),
    ],
)
def test_a_flag_that_needs_a_later_card_is_refused_by_name(flags, named, cards):
    cards(L40S)
    assert resolved(flags).device == "cuda"
    cards(T4)
    with pytest.raises(InputError, match=f"{named}.* or later GPU"):
        resolved(flags)


@pytest.mark.parametrize(("card", "wanted"), [(T4, ["bfloat16_emulated"]), (A100, [])])
def test_eager_in_emulated_bfloat16_runs_with_a_warning(card, wanted, cards):
    cards(card)
    options = resolved("--dtype bfloat16")
    report = new_report(options)
    warn_about_emulation(options, report)
    assert codes(report.result) == wanted


def test_a_card_that_torch_has_no_kernels_for_is_refused(cards):
    cards(V100)
    with pytest.raises(InputError, match=r"no kernels for this GPU, which is sm_70.*whl/cu126"):
        resolved()


@pytest.fixture
def unusable(monkeypatch, tmp_path):
    """torch sees no GPU, though it counts one through the driver, and nvidia-smi prints `listing`."""

    def fail():
        raise RuntimeError("CUDA unknown error. Please try again.")

    def install(listing, cuda="13.0"):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "init", fail)

    return install


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("listing", "cuda", "words"),
    [
        ("NVIDIA A10, 550.54.15", "13.0", r"NVIDIA A10: its CUDA 13.0 needs driver 580 .* this is 550.*whl/cu126"),
        ("NVIDIA A10, 470.82", "12.6", r"needs driver 525 .* Update the driver\. To run"),
        ("NVIDIA A10, 580.65.06", None, r"built without CUDA.*whl/cu130"),
        ("NVIDIA A10, 580.65.06", "13.0", r"CUDA unknown error\. Check"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "Reboot"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_remedy(listing, cuda, words, device, unusable):
    unusable(listing, cuda)
    with pytest.raises(InputError, match=f"{words}.*--device cpu"):
        resolved(f"--device {device}")
    assert resolved("--device cpu").device == "cpu"


@pytest.mark.parametrize(
    ("listing", "visible"), [("NVIDIA A10, 550.54", ""), ("NVIDIA A10, 550.54", "-1"), ("No devices were found", "0")]
)
def test_a_hidden_or_absent_gpu_leaves_the_cpu(listing, visible, unusable, monkeypatch):
    unusable(listing)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert resolved().device == "cpu"


def test_a_run_on_a_cpu_says_so_also_when_its_model_is_given(bench):
    result = bench("--model tiny")
    assert "This run is on a CPU." in result["stderr"]
    assert "no GPU" in result["stdout"]
