"""Sizes, recipes and parts of a result in words, for summaries and messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .options import Options
from .result import CheckSection, LinkSection

Rows = Iterable[tuple[str, str]]  # A label and its text. An empty label goes on from the row above.


def size_text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:.2f} MiB"


def those_that_apply(phrases: Mapping[str, object]) -> list[str]:
    """The phrases whose conditions are true, in order."""
    return [phrase for phrase, applies in phrases.items() if applies]


def labelled(rows: Rows) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in rows)


def training_phrases(o: Options) -> list[str]:
    """For the settings of the adapters and the update that are not the defaults, and that take effect."""
    adapters = {
        "DoRA": o.use_dora,
        "rsLoRA": o.use_rslora,
        f"all of {' and '.join(o.modules_to_save or ())}": o.modules_to_save,
    }
    warmup = f" with {o.warmup_steps} step(s) of warm-up" if o.warmup_steps else ""
    update = {
        "autocast": o.autocast and o.dtype == "bfloat16",
        "loss scaling": o.dtype == "float16",
        o.optim: o.optim != Options.optim,
        f"{o.lr_scheduler.removesuffix('_with_warmup')} schedule{warmup}": o.lr_scheduler != Options.lr_scheduler,
        f"weight decay {o.weight_decay:g}": o.weight_decay != Options.weight_decay,
        f"clipping at {o.max_grad_norm or 0:g}": o.max_grad_norm,
    }
    phrases = [] if o.method == "full" else those_that_apply(adapters)
    return phrases if o.forward_only else phrases + those_that_apply(update)


def recipe_text(o: Options) -> str:
    methods = {"lora": f"LoRA rank {o.lora_rank}", "qlora": f"QLoRA rank {o.lora_rank}", "full": "full fine-tune"}
    some_blocks = f" in the last {o.keep_attention_blocks} block(s)" if o.keep_attention_blocks else ""
    extras = {
        "forward only": o.forward_only,
        f"attention by {o.attn_implementation}": o.attn_implementation != "sdpa" and o.kernels != "fused",
        "checkpointing": o.gradient_checkpointing,
        f"of the first {o.checkpoint_blocks} block(s)": o.checkpoint_blocks,
        f"attention's output kept{some_blocks}": o.keep_attention,
        "chunked loss": o.loss == "chunked",
        f"kernels {o.kernels}": o.kernels != "stock",
        "matmuls by cuBLAS": o.no_hopper_matmuls,
        "CUDA graph": o.cuda_graphs,
        "activation offload": o.activation_offload,
        "frozen matmuls in FP8": o.fp8,
    }
    return ", ".join([methods[o.method], o.dtype, o.jit_backend, *those_that_apply(extras), *training_phrases(o)])


def check_text(check: CheckSection) -> str:
    errors = {
        "loss": (check["loss_error"], check["loss_bound"]),
        "gradient": (check["gradient_error"], check["gradient_bound"]),
        "output": (check["output_error"], check["output_bound"]),
    }
    known = [(kind, error, bound) for kind, (error, bound) in errors.items() if error is not None]
    text = ", ".join(f"{kind} error {error:.1e} (bound {bound:.1e})" for kind, error, bound in known)
    if cost := check.get("nf4"):
        tensor_kind = "gradient" if check["output_error"] is None else "output"
        text += f"; rounding to 4 bits moves the loss by {cost['loss_error']:.2%} (bound {cost['loss_bound']:.0%})"
        text += f", the median {tensor_kind} by {cost['median_error']:.0%}"
    return text


def wiring_text(link: LinkSection) -> str:
    wiring = {
        str(link["interconnect"]): link["interconnect"],
        "peer access": link["peer_access"] is True,
        "no peer access": link["peer_access"] is False,
        f"{link['nodes']} nodes": link["nodes"] > 1,
    }
    parts = those_that_apply(wiring)
    for kind, collective in link["collectives"].items():
        parts.append(f"{kind.replace('_', '-')} {collective['bus_bytes_per_second'] / 1e9:.3g} GB/s")
    return ", ".join(parts)
