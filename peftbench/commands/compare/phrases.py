"""A flag and its value in a few words. A flag that is not listed here is written as it is typed."""

from collections.abc import Iterable
from typing import Any

from peftbench.core.flags import Json, as_flags
from peftbench.core.options import default_options

from .labels import is_implied

SWITCHES = {
    "load_weights": "real weights",
    "trust_remote_code": "remote code",
    "autocast": "autocast",
    "use_dora": "DoRA",
    "use_rslora": "rsLoRA",
    "forward_only": "forward only",
    "var_seq_length": "varying lengths",
    "packing": "packing",
    "assistant_only": "assistant-only loss",
    "no_hopper_matmuls": "cuBLAS",
    "cuda_graphs": "CUDA graph",
    "fp8": "FP8",
    "gradient_checkpointing": "checkpointing",
    "keep_attention": "attention kept",
    "activation_offload": "activation offload",
    "no_reshard_after_forward": "no resharding",
    "cpu_offload": "CPU offload",
    "nvtx": "NVTX",
}
CHOICES = {
    ("method", "lora"): "LoRA",
    ("method", "qlora"): "QLoRA",
    ("method", "full"): "full fine-tune",
    ("jit_backend", "eager"): "eager",
    ("jit_backend", "inductor"): "inductor",
    ("jit_backend", "thunder"): "Thunder",
    ("jit_backend", "thunder+jit"): "thunder.jit",
    ("compile_scope", "model"): "whole-model compile",
    ("kernels", "fused"): "fused",
    ("kernels", "liger"): "Liger",
    ("loss", "chunked"): "chunked loss",
    ("dtype", "bfloat16"): "bfloat16",
    ("dtype", "float32"): "float32",
    ("dtype", "float16"): "float16",
    ("optim", "adamw_8bit"): "8-bit AdamW",
    ("optim", "paged_adamw_8bit"): "paged 8-bit AdamW",
    ("lr_scheduler", "constant_with_warmup"): "constant schedule",
    ("max_grad_norm", "0"): "no clipping",
    ("weight_decay", "0"): "no weight decay",
    ("fixed_num_hidden_layers", "1"): "1 layer",
    ("checkpoint_blocks", "1"): "checkpointing of 1 block",
    ("keep_attention_blocks", "1"): "attention kept in 1 block",
    ("keep_gathered", "0"): "no block kept gathered",
    ("keep_gathered", "1"): "1 block kept gathered",
    ("keep_gathered", "auto"): "blocks kept gathered as fit",
    ("attn_implementation", "flex_attention"): "flex attention",
    ("device", "cuda"): "GPU",
    ("device", "cpu"): "CPU",
    ("devices", "1"): "1 rank",
    ("strategy", "ddp"): "DDP",
    ("strategy", "fsdp2"): "FSDP2",
}
TEMPLATES = {
    "fixed_num_hidden_layers": "{} layers",
    "attn_implementation": "attention {}",
    "routing_skew": "routing skew {}",
    "lora_rank": "LoRA rank {}",
    "lora_alpha": "alpha {}",
    "lora_dropout": "dropout {}",
    "lora_targets": "LoRA on {}",
    "adapter_dtype": "{} adapters",
    "modules_to_save": "all of {} trained",
    "lr": "LR {}",
    "lr_scheduler": "{} schedule",
    "warmup_steps": "LR warm-up {}",
    "weight_decay": "weight decay {}",
    "max_grad_norm": "clipping at {}",
    "mbs": "batch {}",
    "seq_length": "length {}",
    "grad_acc_steps": "accumulation {}",
    "dataset": "data {}",
    "dataset_column": "column {}",
    "dataset_config": "subset {}",
    "dataset_split": "split {}",
    "tokenizer": "tokenizer {}",
    "checkpoint_blocks": "checkpointing of {} blocks",
    "keep_attention_blocks": "attention kept in {} blocks",
    "kernels": "kernels {}",
    "sdpa_backend": "SDPA {}",
    "thunder_executors": "executors {}",
    "devices": "{} ranks",
    "reduce_dtype": "{} reduction",
    "shard_size": "shard groups of {}",
    "keep_gathered": "{} blocks kept gathered",
    "prefetch": "prefetch {}",
    "resume": "resumed from {}",
    "simulate_world_size": "simulating {}",
    "max_steps": "{} steps",
    "skip_iters": "{} warm-up",
    "seed": "seed {}",
}


def printable(text: str) -> str:
    """With no line break, and nothing that a terminal would obey."""
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def phrase(name: str, value: Any) -> str:
    if value is True and name in SWITCHES:
        return SWITCHES[name]
    text = value_text(value)
    if (name, text) in CHOICES:
        return CHOICES[name, text]
    if name in TEMPLATES:
        return TEMPLATES[name].format(text)
    return " ".join(as_flags({name: value}))


def phrases_of(options: Json, names: Iterable[str]) -> list[str]:
    """For those of the flags that a run would not have anyway."""
    said = [name for name in names if not is_implied(name, options)]
    for count, switch in (("checkpoint_blocks", "gradient_checkpointing"), ("keep_attention_blocks", "keep_attention")):
        if count in said and switch in said:  # The one phrase says both.
            said.remove(switch)
    return [phrase(name, options[name]) for name in said]


def shared_text(shared: Json) -> str:
    """The options that all rows have. Each row names its backend, and the kind of device says what --device was."""
    names = [name for name in shared if name not in ("model", "jit_backend", "device")]
    model = [str(shared["model"])] if "model" in shared else []
    return ", ".join(model + phrases_of(default_options() | shared, names))
