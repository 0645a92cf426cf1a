"""Whether torch can use this machine's GPUs, and whether they can run the job."""

from __future__ import annotations

import os
import re

import torch

from .derived import AMPERE, ampere_flags, ranks_here
from .errors import InputError, first_line
from .gpu_watch import nvidia_smi
from .options import Options
from .result import Report

ADA = (8, 9)
OLDEST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
REINSTALL = "pip install --force-reinstall 'torch=={version}' --index-url https://download.pytorch.org/whl/{build}"


def reinstall_command(build: str) -> str:
    return REINSTALL.format(version=torch.__version__.partition("+")[0], build=build)


def gpus_are_hidden() -> bool:
    """On purpose, as by an empty CUDA_VISIBLE_DEVICES or by -1."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)


def cuda_start_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return first_line(error).partition(". Please")[0]
    return "torch gives no reason"


def why_gpu_is_unusable() -> str | None:
    """For a torch that sees no GPU: the cause and the remedy, or None if the driver shows none either."""
    if gpus_are_hidden():
        return None
    listing = nvidia_smi("--query-gpu=name,driver_version", "--format=csv,noheader")
    if "version mismatch" in listing:
        return "The NVIDIA driver that is loaded is not the one that is installed, so no GPU can be used. Reboot"
    gpu = re.search(r"^(.+), (\d+)[\d.]*$", listing, re.MULTILINE)
    if gpu is None:
        return None
    name, driver = gpu.groups()
    fault = f"torch {torch.__version__} cannot use this machine's {name}"
    if torch.version.cuda is None:
        build = "cu130" if int(driver) >= OLDEST_DRIVERS["13"] else "cu126"
        return f"{fault}: it is built without CUDA. Run `{reinstall_command(build)}`"
    needed = OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver) >= needed:
        return f"{fault}: {cuda_start_error()}. Check CUDA_VISIBLE_DEVICES and the driver"
    remedy = "Update the driver"
    if int(driver) >= OLDEST_DRIVERS["12"]:
        remedy += f", or run `{reinstall_command('cu126')}`"
    return f"{fault}: its CUDA {torch.version.cuda} needs driver {needed} or later, and this is {driver}. {remedy}"


def has_usable_gpu() -> bool:
    """Raises InputError for a GPU that torch cannot use, lest a CPU take its place unasked."""
    if torch.cuda.is_available():
        return True
    if reason := why_gpu_is_unusable():
        raise InputError(f"{reason}. To run on the CPU, give --device cpu.")
    return False


def require_gpu_count(options: Options) -> None:
    needed = ranks_here(options)
    seen = torch.cuda.device_count() if has_usable_gpu() else 0  # The count alone comes from the driver.
    if needed > seen:
        raise InputError(f"This run needs {needed} GPU(s) here, and torch sees {seen}. Use fewer, or --device cpu.")


def oldest_capability(options: Options) -> tuple[int, int]:
    """Among this node's ranks, so that they all choose alike."""
    return min(torch.cuda.get_device_capability(index) for index in range(ranks_here(options)))


def smallest_card_bytes(options: Options) -> int:
    """Among this node's ranks."""
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(ranks_here(options)))


def is_before_ampere(options: Options) -> bool:
    """Then there is no arithmetic in bfloat16, and no flash attention. AMD's cards are numbered in another way."""
    return not torch.version.hip and oldest_capability(options) < AMPERE


def is_built_for(capability: tuple[int, int]) -> bool:
    """A card runs machine code of its own major version, and PTX of its own version or any earlier one."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in builds:
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return not builds


def require_capable_gpus(options: Options) -> None:
    """For options whose dtypes are resolved."""
    capability = oldest_capability(options)
    card = "sm_{}{}".format(*capability)
    if not is_built_for(capability):
        command = reinstall_command("cu126" if capability < AMPERE else "cu130")
        raise InputError(f"torch {torch.__version__} has no kernels for this GPU, which is {card}. Run `{command}`.")
    if options.fp8 and capability < ADA:
        raise InputError("--fp8 needs an Ada, Hopper or later GPU. Drop it.")
    if is_before_ampere(options):
        for flag, remedy in ampere_flags(options).items():
            raise InputError(f"{flag} needs an Ampere or later GPU (sm_80), and this one is {card}. {remedy}.")


def warn_about_emulation(options: Options, report: Report) -> None:
    if options.device == "cuda" and "bfloat16" in (options.dtype, options.adapter_dtype) and is_before_ampere(options):
        report.warn(
            "bfloat16_emulated",
            "This GPU has no arithmetic in bfloat16, so torch emulates it. That saves memory, and may be slower than "
            "--dtype float32.",
        )
