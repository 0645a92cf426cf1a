"""The flags that a plan tries. It leaves alone those that the user has fixed."""

from collections.abc import Collection, Iterator
from typing import Any

from peftbench.core.command_line import fast_defaults
from peftbench.core.derived import ampere_flags, usual_adapter_dtype, why_no_graph
from peftbench.core.fast import choose_lean
from peftbench.core.flags import Json, as_flags
from peftbench.core.hardware import Gpu
from peftbench.core.options import FAST_CHOICES, FAST_OVERRIDES, FLAGS, FSDP2_OPTIONS, Options, altered
from peftbench.core.spare_memory import blocks_to_keep_attention, has_long_rows
from peftbench.core.validation import flag_conflicts

from ..strategies import variant

LARGEST_MICRO_BATCH = 2**15  # Tokens. A larger one gains little, and is a large batch to train with.
FORMS = ("dtype", "method", "fp8")  # They change the numbers.
TRIED = (
    *FORMS, "jit_backend", "kernels", "loss", "cuda_graphs", "packing", "var_seq_length", "mbs",
    "grad_acc_steps", "gradient_checkpointing", "keep_attention", "keep_attention_blocks", "activation_offload",
    "devices", "strategy", "shard_size", "keep_gathered",
)  # fmt: skip
WITHOUT_BEARING = (  # On a step's time or memory, though they affect something.
    "fast", "seed", "lr", "lr_scheduler", "warmup_steps", "weight_decay", "lora_alpha", "use_rslora", "max_steps",
    "skip_iters", "resume", "load_weights", "routing_skew", "trust_remote_code", "dataset", "tokenizer",
)  # fmt: skip
Fixed = Collection[str]  # The names of the flags that the command line or --config gives.


def differences(job: Options, other: Options) -> list[str]:
    """The flags that tell one way from another."""
    names = [name for name, declared in FLAGS.items() if declared.affects and name not in WITHOUT_BEARING]
    return [name for name in names if getattr(job, name) != getattr(other, name)]


def changed(job: Options, fixed: Fixed, **changes: object) -> Options:
    return altered(job, **{name: value for name, value in changes.items() if name not in fixed})


def in_dtype(job: Options, fixed: Fixed, dtype: str) -> Options:
    job = changed(job, fixed, dtype=dtype)
    return changed(job, fixed, adapter_dtype=usual_adapter_dtype(job.dtype))


def forms_of_weights(job: Options, fixed: Fixed, gpu: Gpu) -> dict[str | None, Options]:
    """The job as a run would take it on this card, under None. Then, by name, the forms that change its numbers."""
    job = in_dtype(job, fixed, "float32" if gpu.is_before_ampere else "bfloat16")
    forms: dict[str | None, Options] = {None: job}
    if gpu.is_before_ampere and "dtype" not in fixed:
        job = forms["float16"] = in_dtype(job, fixed, "float16")
    if job.method == "lora" and not job.fp8:
        if "method" not in fixed:
            forms["QLoRA"] = altered(job, method="qlora")
        if "fp8" not in fixed and gpu.has_fp8 and job.dtype == "bfloat16" and not job.use_dora:
            forms["FP8"] = altered(job, fp8=True)
    return forms


def why_not_on(gpu: Gpu, job: Options) -> str | None:
    """Why that card cannot run the job. It completes "the card"."""
    if job.fp8 and not gpu.has_fp8:
        return "has no FP8. Drop --fp8"
    if gpu.is_amd and job.kernels == "fused":
        return "does not run the fused kernels. Use --kernels stock"
    if gpu.is_before_ampere:
        if job.dtype == "bfloat16":
            return "has no bfloat16. Use --dtype float16"
        if too_new := ampere_flags(job):
            flag, remedy = next(iter(too_new.items()))
            return f"is older than Ampere, which {flag} needs. {remedy}"
    return None


def with_best_kernels(job: Options, fixed: Fixed, gpu: Gpu, layers: int) -> Options:
    """What --fast would choose on that card. Before Ampere it is eager, since Triton has dropped those cards.

    The first `layers` blocks must hold every kind that the model has. `fast` says whether --fast alone gives it.
    """
    job = altered(job, fast=not gpu.is_before_ampere and {*FAST_OVERRIDES, *FAST_CHOICES}.isdisjoint(fixed))
    job = changed(job, fixed, kernels="stock", cuda_graphs=False)
    job = changed(job, fixed, **fast_defaults(job.kernels))
    if job.keep_attention or gpu.is_before_ampere:
        job = changed(job, fixed, jit_backend="eager")
    if gpu.is_before_ampere or gpu.is_amd:
        return job
    overrides = as_flags({name: getattr(job, name) for name in FAST_OVERRIDES if name in fixed})
    best, _ = choose_lean(altered(job, fixed_num_hidden_layers=layers), overrides, any_gpu=True)
    best = altered(best, fixed_num_hidden_layers=job.fixed_num_hidden_layers)
    return altered(best, cuda_graphs=job.cuda_graphs) if "cuda_graphs" in fixed else best


def forms_of_rows(job: Options, fixed: Fixed, gpu: Gpu, is_plain: bool) -> list[Options]:
    """For rows that leave room, best first. `is_plain` says that packed documents are known to stay apart."""
    if job.packing or job.var_seq_length:
        return [job]
    has_varlen = not (gpu.is_before_ampere or gpu.is_amd) and job.dtype != "float32"
    forms = [changed(job, fixed, packing=True)] if is_plain and has_varlen else []
    forms.append(changed(job, fixed, var_seq_length=True))
    return [*(form for form in forms if form != job), job]


def memory_savers(job: Options, fixed: Fixed, model: Any) -> Iterator[Options]:
    """From the fastest to the one that needs least, but with attention kept in some blocks after none and all."""
    yield job
    checkpointed = job if job.forward_only else changed(job, fixed, gradient_checkpointing=True)
    keeping = changed(checkpointed, fixed, keep_attention=True)
    is_worth_keeping = checkpointed.gradient_checkpointing and job.kernels == "fused" and has_long_rows(job)
    tries_keeping = is_worth_keeping and keeping != checkpointed
    if tries_keeping:
        yield keeping
    if checkpointed != job:
        yield checkpointed
    if tries_keeping and (blocks := blocks_to_keep_attention(model, keeping)):
        yield altered(keeping, keep_attention_blocks=blocks)
    offloaded = changed(checkpointed, fixed, activation_offload=True)
    if offloaded != checkpointed:
        yield offloaded


def layouts_on(job: Options, fixed: Fixed, gpus: int, gpus_per_node: int) -> list[Options]:
    """Unless the user has chosen a strategy, by name or by one of its flags."""
    is_chosen = "strategy" in fixed or any(getattr(job, name) for name in FSDP2_OPTIONS)
    is_sharded = is_chosen and job.strategy == "fsdp2"
    layouts = []
    if not is_sharded:
        layouts.append(variant(job, gpus, "auto" if gpus == 1 else "ddp"))
    if is_sharded or (gpus > 1 and not is_chosen):
        layouts.append(variant(job, gpus, "fsdp2", job.shard_size))
        if gpus > gpus_per_node and not job.shard_size:
            layouts.append(variant(job, gpus, "fsdp2", gpus_per_node))
    kept: Json = {name: getattr(job, name) for name in ("cuda_graphs", "compile_scope") if name in fixed}
    layouts = [altered(layout, **kept) for layout in layouts]
    layouts = [changed(layout, fixed, cuda_graphs=False) if why_no_graph(layout) else layout for layout in layouts]
    return [layout for layout in layouts if not flag_conflicts(layout)]


def batch_sizes(job: Options, fixed: Fixed) -> list[int]:
    if "mbs" in fixed:
        return [job.mbs]
    most = max(1, LARGEST_MICRO_BATCH // job.seq_length)
    return [2**power for power in range(most.bit_length())]
