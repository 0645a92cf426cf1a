"""The choices that depend on the machine: `auto`, the default model and its attention. fast.py has those of --fast."""

from __future__ import annotations

import os

from loguru import logger

from .derived import under_launcher, usual_adapter_dtype
from .errors import InputError
from .file_account import targets_by_name
from .flags import NotGiven
from .gpu_support import has_usable_gpu, is_before_ampere, require_capable_gpus, require_gpu_count
from .memory import require_room_for_ranks
from .model.attention_choice import choose_attention
from .model.storage import method_for_config
from .options import KERNEL_ADDONS, Options, altered
from .text import those_that_apply
from .validation import require_supported_system


def resolve_options(options: Options, any_gpu: bool = False) -> Options:
    """Fill in the choices that depend on the machine. `any_gpu` takes it to have the recent GPUs that the run needs."""
    options = altered(options)
    if not any_gpu:
        require_supported_system()
    if options.device == "auto":
        options.device = "cuda" if any_gpu or has_usable_gpu() else "cpu"
    on_gpu = options.device == "cuda"
    on_own_gpu = on_gpu and not any_gpu
    if on_own_gpu:
        require_gpu_count(options)
    if options.dtype == "auto":
        has_bfloat16 = not is_before_ampere(options) if on_own_gpu else on_gpu
        options.dtype = "bfloat16" if has_bfloat16 else "float32"
    if options.adapter_dtype == "auto":
        options.adapter_dtype = usual_adapter_dtype(options.dtype)
    if not on_gpu and (under_launcher() or options.devices == 1):
        consequence = ", so the model is `tiny`. Choose another with --model" if options.model is None else ""
        logger.info(f"This run is on a CPU{consequence}.")
    if options.model is None:
        options.model = "meta-llama/Llama-3.2-1B" if on_gpu else "tiny"
    options.method = method_for_config(options)
    if "thunder" in options.jit_backend:
        options.thunder_executors = with_default_executors(options.thunder_executors or [])
    if on_own_gpu:
        require_capable_gpus(options)
    if options.fp8 and options.dtype != "bfloat16":
        raise InputError("--fp8 runs between bfloat16 activations. Add --dtype bfloat16.")
    if not on_gpu:
        require_possible_on_cpu(options)
    if not (on_gpu or any_gpu or under_launcher()):
        require_room_for_ranks(options.devices)
    if isinstance(options.attn_implementation, NotGiven):
        options.attn_implementation = choose_attention(options)
    if any(target.startswith("rule:") for target in options.lora_targets):
        options.lora_targets = targets_by_name(options)
    return options


def with_default_executors(asked: list[str]) -> list[str]:
    """Without the two defaults, Thunder spells attention out in matmuls and fuses nothing. `torch` closes the list."""
    names = [name.lower() for name in asked]
    if "torch" not in names:
        names += ["sdpa"] if "nvfuser" in names else ["sdpa", "torchcompile"]
    return list(dict.fromkeys(names))


def require_possible_on_cpu(options: Options) -> None:
    if options.sdpa_backend in ("cudnn", "efficient"):
        raise InputError(f"--sdpa-backend {options.sdpa_backend} needs a GPU. On a CPU use flash or math.")
    interpreted = options.kernels == "fused" and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and options.dtype != "float32":
        raise InputError("Triton's interpreter computes bfloat16 wrongly. Unset TRITON_INTERPRET, or use float32.")
    gpu_only = {
        "--cuda-graphs": options.cuda_graphs,
        "--nvtx": options.nvtx,
        "--optim paged_adamw_8bit": options.optim == "paged_adamw_8bit",
        f"--kernels {options.kernels}": options.kernels in KERNEL_ADDONS and not interpreted,
    }
    for flag in those_that_apply(gpu_only):
        raise InputError(f"{flag} needs a GPU. On a CPU, drop it.")
    if options.attn_implementation == "flex_attention" and not options.forward_only:
        raise InputError("flex_attention has no backward pass on a CPU. Use sdpa, or --forward-only.")
