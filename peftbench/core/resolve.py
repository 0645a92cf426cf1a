"""Resolve."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from loguru import logger

from .addon_loader import load_addon
from .errors import InputError
from .model.build import meta_model
from .model.config import load_config
from .options import (
    FUSED_RECIPE,
    KERNEL_ADDONS,
    Options,
    altered,
    build_parser,
    local_rank,
    ranks_here,
    under_launcher,
    why_no_graph,
)


def resolve_options(options: Options, any_gpu: bool = False) -> Options:
    """Fill in the choices that depend on the machine. `any_gpu` takes it to have the recent GPUs that the run needs."""
    o = altered(options)
    if o.device == "auto":
        o.device = "cuda" if any_gpu or torch.cuda.is_available() else "cpu"
    on_gpu = o.device == "cuda"
    if on_gpu and not any_gpu and (needed := ranks_here(o)) > (gpus := torch.cuda.device_count()):
        raise InputError(f"This run needs {needed} GPU(s) here, and torch sees {gpus}. Use fewer, or --device cpu.")
    if o.dtype == "auto":
        o.dtype = "bfloat16" if on_gpu else "float32"
    if o.adapter_dtype == "auto":
        o.adapter_dtype = o.dtype
    if o.model is None:
        o.model = "meta-llama/Llama-3.2-1B" if on_gpu else "tiny"
        if not on_gpu and (under_launcher() or o.devices == 1):
            logger.info("This run is on a CPU, so the model is `tiny`. Choose another with --model.")
    if o.fp8 and o.dtype != "bfloat16":
        raise InputError("--fp8 runs between bfloat16 activations. Add --dtype bfloat16.")
    if o.fp8 and on_gpu and not any_gpu and torch.cuda.get_device_capability(local_rank()) < (8, 9):
        raise InputError("--fp8 needs an Ada, Hopper or later GPU. Drop it.")
    if not on_gpu and o.sdpa_backend in ("cudnn", "efficient"):
        raise InputError(f"--sdpa-backend {o.sdpa_backend} needs a GPU. On a CPU use flash or math.")
    interpreted = o.kernels == "fused" and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and not on_gpu and o.dtype != "float32":
        raise InputError("Triton's interpreter computes bfloat16 wrongly. Unset TRITON_INTERPRET, or use float32.")
    if not on_gpu and (o.cuda_graphs or o.nvtx or (o.kernels in KERNEL_ADDONS and not interpreted)):
        flag = "--cuda-graphs" if o.cuda_graphs else "--nvtx" if o.nvtx else f"--kernels {o.kernels}"
        raise InputError(f"{flag} needs a GPU. On a CPU, drop it.")
    if not on_gpu and o.attn_implementation == "flex_attention" and not o.forward_only:
        raise InputError("flex_attention has no backward pass on a CPU. Use sdpa, or --forward-only.")
    if "thunder" in o.jit_backend:
        asked = [name.lower() for name in o.thunder_executors or []]
        # Without these two Thunder spells attention out in matmuls and fuses nothing. `torch` closes the list.
        rest = [] if "torch" in asked else ["sdpa"] if "nvfuser" in asked else ["sdpa", "torchcompile"]
        o.thunder_executors = list(dict.fromkeys(asked + rest))
    return o


def choose_fast(options: Options, argv: Sequence[str], any_gpu: bool = False) -> Options:
    """Turn --fast into the fused kernels where they are installed and suit, and no given flag chooses otherwise."""
    parser, o = build_parser(), options
    open_choices = dict.fromkeys([*FUSED_RECIPE, "compile_scope"])
    parser.set_defaults(**open_choices)
    parsed = vars(parser.parse_args(argv))
    given = {name: parsed[name].lower() for name in open_choices if parsed[name]}
    job = (o.device, o.dtype, o.adapter_dtype, o.method, o.forward_only)
    if given not in ({}, {"kernels": "fused"}) or job != ("cuda", "bfloat16", "bfloat16", "lora", False):
        return o
    if not any_gpu and (torch.version.hip or torch.cuda.get_device_capability(local_rank()) < (8, 0)):
        return o
    try:
        fused = load_addon("fused", "The fastest recipe")
    except InputError as error:
        logger.info(str(error))
        return o
    if not fused.suits(model := meta_model(load_config(o)[0], o)):
        logger.info("The fused kernels cannot take their fastest route through this job. --kernels fused says why.")
        return o
    plain = (o.attn_implementation, o.sdpa_backend, o.gradient_checkpointing) == ("sdpa", "auto", False)
    graphs = load_addon("cuda_graph", "--cuda-graphs")
    recordable = plain and not why_no_graph(o) and graphs.is_known_to_record(model, o.seq_length)
    return altered(o, **FUSED_RECIPE, cuda_graphs=o.cuda_graphs or recordable)
