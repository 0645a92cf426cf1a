"""Which flags to try for a part of the step that stands out."""

from typing import Any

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
    on_gpu, sharded, trains = o.device == "cuda", o.strategy == "fsdp2", not o.forward_only
    plain = o.jit_backend == "eager" and o.kernels == "stock"
    quantisable = on_gpu and (o.method, o.dtype) == ("lora", "bfloat16") and "thunder" not in o.jit_backend
    return {
        "data": {"more CPU cores for each rank": True},
        "optimizer": {"dropping --cpu-offload": o.cpu_offload and on_gpu, "more --grad-acc-steps": True},
        "communication_exposed": {
            "--no-reshard-after-forward": sharded and not o.no_reshard_after_forward,
            "a smaller --shard-size": sharded and not o.no_reshard_after_forward and (o.shard_size or o.devices) > 2,
            "a larger --mbs": True,
            "more --grad-acc-steps": trains and (not sharded or o.no_reshard_after_forward),
        },
        "idle": {"--cuda-graphs": on_gpu and can_record and not o.cuda_graphs, "a larger --mbs": True},
        "other": {
            "dropping --activation-offload": o.activation_offload,
            "dropping --cpu-offload": o.cpu_offload and on_gpu,
            "--attn-implementation sdpa": o.attn_implementation == "eager",
            "--fast": plain,
            "--loss chunked": o.jit_backend != "eager" and o.kernels == "stock" and o.loss == "stock",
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


def hints(split: dict[str, Any], options: Any, can_record: bool, data_wait: float) -> list[dict[str, str]]:
    """The profiler slows the host. What it adds is taken off the idle time, and off the wait for batches."""
    seconds = {
        key.removesuffix("_seconds"): value for key, value in (split["device"] | (split["phases"] or {})).items()
    }
    added = min(max(split["step_seconds"] - split["unprofiled_step_seconds"], 0), seconds["idle"])
    seconds["idle"] -= added
    seconds["data"] = min(seconds.get("data", 0), data_wait)
    found = []
    for part, choices in remedies(options, can_record).items():
        (limit, subject), usable = STANDS_OUT[part], [remedy for remedy, applies in choices.items() if applies]
        share = seconds.get(part, 0) / (split["step_seconds"] - added * (part == "idle"))
        if share > limit and usable:
            found.append({"part": part, "message": f"{subject} stands out. Try {', then '.join(usable)}."})
    return found
