"""Which flags to try for a part of the step that stands out."""

from typing import Any

from peftbench.core.text import those_that_apply

# For each part, the share of the step above which it gets a hint, and what the hint calls it.
STANDS_OUT = {
    "data": (0.05, "Waiting for batches"),
    "optimizer": (0.15, "The optimizer"),
    "communication_exposed": (0.15, "Communication that nothing hides"),
    "idle": (0.2, "Waiting for Python"),
    "other": (0.25, "Work other than matmuls and attention"),
    "attention": (0.3, "Attention"),
    "matmul": (0.65, "Matrix multiplication"),
}


def remedies(o: Any, can_record: bool) -> dict[str, dict[str, Any]]:
    """For each part, what might help, and whether this run could take it."""
    on_gpu = o.device == "cuda"
    trains = not o.forward_only
    reshards = o.strategy == "fsdp2" and not o.no_reshard_after_forward
    could_keep = reshards and not (o.method == "full" or o.cpu_offload)
    offloads_shards = o.cpu_offload and on_gpu
    compiled = o.jit_backend != "eager"
    stock_kernels = o.kernels == "stock"
    quantisable = on_gpu and o.method == "lora" and o.dtype == "bfloat16" and "thunder" not in o.jit_backend
    return {
        "data": {"more CPU cores for each rank": True},
        "optimizer": {"dropping --cpu-offload": offloads_shards, "more --grad-acc-steps": True},
        "communication_exposed": {
            "--keep-gathered auto": could_keep and o.keep_gathered is None,
            "--no-reshard-after-forward": reshards and not (o.keep_gathered or o.cuda_graphs),
            "a smaller --shard-size": reshards and (o.shard_size or o.devices) > 2,
            "a larger --mbs": True,
            "more --grad-acc-steps": trains and not reshards,
        },
        "idle": {"--cuda-graphs": on_gpu and can_record and not o.cuda_graphs, "a larger --mbs": True},
        "other": {
            "dropping --activation-offload": o.activation_offload,
            "dropping --cpu-offload": offloads_shards,
            "--attn-implementation sdpa": o.attn_implementation == "eager",
            "--fast": not compiled and stock_kernels,
            "--loss chunked": compiled and stock_kernels and o.loss == "stock",
            "--lora-dropout 0": o.lora_dropout and trains and o.method != "full",
        },
        "attention": {
            "--sdpa-backend auto": o.sdpa_backend != "auto",
            "--packing, if the documents are shorter than a row": not o.packing and not o.var_seq_length,
            "a shorter --seq-length with a larger --mbs": not o.packing,
        },
        "matmul": {
            "--dtype bfloat16": on_gpu and o.dtype == "float32",
            "dropping --gradient-checkpointing": o.gradient_checkpointing,
            "--fp8, which changes the numbers": quantisable and not o.fp8,
        },
    }


def shares_of_step(split: dict[str, Any], data_wait: float) -> dict[str, float]:
    """The profiler slows the host. What it adds is taken off the idle time, and off the wait for batches."""
    parts = split["device"] | (split["phases"] or {})
    seconds = {key.removesuffix("_seconds"): value for key, value in parts.items()}
    seconds["data"] = min(seconds.get("data", 0), data_wait)
    step = split["step_seconds"]
    shares = {part: value / step for part, value in seconds.items()}
    slowdown = max(step - split["unprofiled_step_seconds"], 0)
    added_idle = min(slowdown, seconds["idle"])
    shares["idle"] = (seconds["idle"] - added_idle) / (step - added_idle)
    return shares


def hints(split: dict[str, Any], options: Any, can_record: bool, data_wait: float) -> list[dict[str, str]]:
    shares = shares_of_step(split, data_wait)
    advice = []
    for part, choices in remedies(options, can_record).items():
        limit, subject = STANDS_OUT[part]
        usable = those_that_apply(choices)
        if shares.get(part, 0) > limit and usable:
            advice.append({"part": part, "message": f"{subject} stands out. Try {', then '.join(usable)}."})
    return advice
