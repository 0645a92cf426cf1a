"""What follows from the options and the launcher's environment alone."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any

from .flags import flag_name
from .options import FSDP2_OPTIONS, Options

AMPERE = (8, 0)


def under_launcher() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launched_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if under_launcher() else None


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_here(options: Options) -> int:
    """The number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_launcher() else options.devices


def job_size(options: Options) -> int:
    """The number of ranks in the job, real or simulated."""
    return options.simulate_world_size or options.devices


def shard_count(options: Options) -> int:
    """Into how many shards each weight is cut."""
    if options.strategy != "fsdp2":
        return 1
    return options.shard_size or job_size(options)


def sharding_flags(options: Options) -> list[str]:
    """Those given that only FSDP2 takes."""
    return [flag_name(name) for name in FSDP2_OPTIONS if getattr(options, name)]


def keeps_base(options: Options) -> bool:
    """Whether the frozen weights stay gathered from one step to the next."""
    return options.no_reshard_after_forward and options.method != "full"


def gathers_in_place(options: Options) -> bool:
    """Whether the fused step has FSDP2 gather each frozen matrix where it is read."""
    return options.kernels == "fused" and options.strategy == "fsdp2" and not options.cpu_offload


def averages_after_backward(options: Options) -> bool:
    """Whether the step itself averages the ranks' gradients, in place of torch's DDP."""
    return options.strategy == "ddp" and options.cuda_graphs and not options.forward_only


def could_keep_gathered(options: Options) -> bool:
    """Whether --keep-gathered would save gathers, and the other flags allow it."""
    is_ruled_out = options.method == "full" or options.cpu_offload or options.no_reshard_after_forward
    return shard_count(options) > 1 and not is_ruled_out


def checkpointed_count(options: Options, blocks: int) -> int:
    return min(options.checkpoint_blocks or blocks, blocks) if options.gradient_checkpointing else 0


def keeping_attention(blocks: list[Any], options: Options) -> list[Any]:
    """Those of the checkpointed blocks on which --keep-attention acts. The backward pass frees the last ones first."""
    count = options.keep_attention_blocks or len(blocks)
    return blocks[-count:]


def kept_blocks(options: Options, blocks: int) -> list[int]:
    """Those whose frozen matrices are not sharded. They are spread out, so that gathers can hide behind them."""
    count = options.keep_gathered if isinstance(options.keep_gathered, int) else 0
    if gathers_in_place(options) and shard_count(options) == 1:  # A shard is whole, and already in place.
        count = blocks
    return [index for index in range(blocks) if index * count % blocks < count]


def under_autocast(options: Options) -> bool:
    """To the model's own dtype."""
    return options.dtype == "float16" or (options.autocast and options.dtype == "bfloat16")


def rows_per_step(options: Options) -> int:
    return options.mbs * options.grad_acc_steps * options.devices


def usual_adapter_dtype(dtype: str) -> str:
    """What --adapter-dtype auto stands for."""
    return "float32" if dtype == "float16" else dtype


def uses_varlen(options: Options) -> bool:
    """Other kinds of attention get their masks from transformers, which finds the documents by their positions."""
    return options.packing and options.attn_implementation == "sdpa"


def why_no_graph(o: Options) -> str | None:
    """Why a CUDA graph cannot record this job's step. It completes "--cuda-graphs"."""
    if o.var_seq_length:
        return "records one shape, and --var-seq-length has many"
    if o.activation_offload:
        return "records no copies to the host, and --activation-offload makes some"
    if o.cpu_offload:
        return "records no copies from the host, and --cpu-offload makes some"
    if o.no_reshard_after_forward:
        return "needs weights that stay in place, as they do with --keep-gathered and not --no-reshard-after-forward"
    if o.optim != "adamw" and not o.forward_only:
        return f"records no wait for the GPU, and --optim {o.optim} waits after each tensor"
    if o.skip_iters < 2:
        return f"takes two warm-up steps to record, and --skip-iters is {o.skip_iters}"
    return None


def ampere_flags(o: Options) -> dict[str, str]:
    """Those of these resolved options that need an Ampere or later GPU, each with what to do on an older one."""
    flags = {}
    if o.kernels == "fused":
        flags["--kernels fused"] = "Use --kernels stock"
    if uses_varlen(o):
        flags["--packing on flash attention"] = "Add --attn-implementation eager, or use --var-seq-length instead"
    if o.sdpa_backend in ("flash", "cudnn"):
        flags[f"--sdpa-backend {o.sdpa_backend}"] = "Use --sdpa-backend auto"
    if re.search("flash.att", o.attn_implementation):
        flags[f"--attn-implementation {o.attn_implementation}"] = "Use --attn-implementation sdpa"
    for name in o.thunder_executors or ():
        if name in ("cudnn", "transformer_engine"):
            flags[f"--thunder-executors {name}"] = "Drop it"
    if "bfloat16" not in (o.dtype, o.adapter_dtype):
        return flags
    only_in_float32 = {
        f"--jit-backend {o.jit_backend}": o.jit_backend != "eager",  # inductor skips such graphs, also Thunder's.
        "--attn-implementation flex_attention": o.attn_implementation == "flex_attention",  # It runs on inductor.
        "--kernels liger": o.kernels == "liger",
        "--sdpa-backend efficient": o.sdpa_backend == "efficient",
    }
    return flags | {f"In bfloat16, {flag}": "Use float32" for flag, applies in only_in_float32.items() if applies}


def seed_for(seed: int, purpose: str) -> int:
    """A seed of its own for each use of --seed."""
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:7], "big")
