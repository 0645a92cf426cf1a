"""Refuses the options that are wrong on any machine."""

from __future__ import annotations

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .derived import job_size, launched_ranks, sharding_flags, why_no_graph
from .flags import Json, UsageError
from .inputs import input_paths
from .limits import limit_faults
from .options import KERNEL_ADDONS, POLYNOMIAL_END, Options, altered


def validate(options: Options) -> None:
    """Raises UsageError, a kind of InputError, for the first fault."""
    for find_faults in (
        limit_faults,
        rank_faults,
        launcher_faults,
        training_faults,
        recipe_faults,
        kernel_faults,
        data_faults,
        file_faults,
    ):
        for message in find_faults(options):
            raise UsageError(message)


def require_supported_system() -> None:
    """For what takes real steps. It needs POSIX signals, and `resource` for the host's memory."""
    if platform.system() not in ("Linux", "Darwin"):
        raise UsageError(
            f"a run needs Linux, or macOS for a run on the CPU, and this is {platform.system()}. On Windows, use WSL 2."
        )


def flag_conflicts(options: Options) -> set[str]:
    """The faults that the flags have among themselves, whatever the files and the launcher."""
    finders = (limit_faults, rank_faults, training_faults, recipe_faults, kernel_faults, data_faults)
    return {message for find_faults in finders for message in find_faults(options)}


def would_be_refused(options: Options, changes: Json) -> bool:
    """Whether advice to change these options would end in a refusal."""
    if options.fast:  # It records a graph only where the other flags allow one.
        options = altered(options, cuda_graphs=False)
    if options.fast and options.keep_gathered == "auto":  # Likewise.
        options = altered(options, keep_gathered=None)
    return not flag_conflicts(altered(options, **changes)) <= flag_conflicts(options)


def rank_faults(options: Options) -> Iterator[str]:
    sharding = sharding_flags(options)
    if options.strategy == "ddp" and sharding:
        yield f"--strategy ddp shards nothing, so drop {' and '.join(sharding)}. Or use --strategy fsdp2."
    if options.keep_gathered and options.method == "full":
        yield "--keep-gathered is for frozen weights, and --method full has none. Use --no-reshard-after-forward."
    if options.keep_gathered and options.no_reshard_after_forward:
        yield "--no-reshard-after-forward keeps every block gathered, and --keep-gathered some. Drop one."
    if options.keep_gathered and options.cpu_offload:
        yield "--keep-gathered keeps weights on the GPU, and --cpu-offload off it. Drop one."
    if options.simulate_world_size and options.devices > 1:
        yield "--simulate-world-size runs one rank on one device. Drop it, or --devices and the launcher."
    if options.simulate_world_size and options.check:
        yield "--check compares losses, and that of --simulate-world-size means nothing. Check in a run of its own."
    if options.shard_size and job_size(options) % options.shard_size:
        yield f"--shard-size {options.shard_size} does not divide the {job_size(options)} rank(s). Choose a divisor."


def launcher_faults(options: Options) -> Iterator[str]:
    launched = launched_ranks()
    if launched not in (None, options.devices):
        yield (
            f"--devices is {options.devices}, but the launcher started {launched} ranks. "
            "Drop --devices, or make them agree."
        )


def training_faults(options: Options) -> Iterator[str]:
    if options.skip_iters >= options.max_steps:
        yield (
            f"--skip-iters {options.skip_iters} leaves none of --max-steps {options.max_steps} to time. "
            "Raise --max-steps."
        )
    if options.forward_only and options.gradient_checkpointing:
        yield "--gradient-checkpointing acts on the backward pass, and --forward-only has none. Drop one."
    if (options.checkpoint_blocks or options.keep_attention) and not options.gradient_checkpointing:
        yield "--checkpoint-blocks and --keep-attention need --gradient-checkpointing."
    if options.keep_attention and options.jit_backend != "eager":
        yield "--keep-attention acts on eager and the fused kernels. Drop it, or use --jit-backend eager."
    if options.forward_only and options.activation_offload:
        yield "--activation-offload acts on the backward pass, and --forward-only has none. Drop one."
    if len(options.lora_targets) > 1 and "all-linear" in map(str.lower, options.lora_targets):
        yield "--lora-targets takes all-linear or a list of module names, not both. In a list, use dense-linear."
    if options.routing_skew and options.load_weights:
        yield "--routing-skew is for random weights, and a checkpoint's routers have their own. Drop one."
    if options.fp8 and options.method != "lora":
        yield "--fp8 needs frozen bfloat16 weights. Drop it, or use --method lora."


def recipe_faults(options: Options) -> Iterator[str]:
    if options.optim != "adamw" and options.strategy == "fsdp2" and not options.forward_only:
        yield f"--optim {options.optim} cannot update FSDP2's sharded tensors. Use --strategy ddp, or --optim adamw."
    if options.lr_scheduler == "polynomial" and options.lr <= POLYNOMIAL_END:
        yield f"--lr-scheduler polynomial falls to {POLYNOMIAL_END}, and --lr is {options.lr}. Raise --lr."
    if options.use_dora and options.fp8:
        yield "--use-dora reads the frozen weights, and would miss the scales of --fp8. Drop one."
    if options.use_dora and "thunder" in options.jit_backend and options.method != "full":
        yield "Thunder cannot trace --use-dora, which calls torch.eye. Use --jit-backend inductor."
    if options.dtype == "float16" and options.adapter_dtype == "bfloat16":
        yield "--dtype float16 trains its adapters in float32. Drop --adapter-dtype."
    if options.dtype == "float16" and options.kernels == "fused":
        yield "--kernels fused does not run in float16. Use --dtype bfloat16, or --kernels stock."


def kernel_faults(options: Options) -> Iterator[str]:
    thunder = "thunder" in options.jit_backend
    whole_model = options.compile_scope == "model" and options.jit_backend != "eager"
    if options.thunder_executors and not thunder:
        yield "--thunder-executors needs --jit-backend thunder or thunder+jit."
    if whole_model and options.strategy == "fsdp2":
        yield "--compile-scope model cannot run under fsdp2, whose hooks cut the graph at each block. Use block."
    if whole_model and options.activation_offload:
        yield "--activation-offload acts on each block, which --compile-scope model hides. Use block."
    if options.sdpa_backend != "auto" and options.attn_implementation != "sdpa":
        yield "--sdpa-backend needs --attn-implementation sdpa."
    if options.sdpa_backend == "cudnn" and thunder:
        yield "Thunder ignores --sdpa-backend cudnn. Use --thunder-executors cudnn."
    if options.kernels not in ("stock", *KERNEL_ADDONS) and not re.fullmatch(r"\w[\w.]*:\w+", options.kernels):
        yield f"--kernels {options.kernels} is unknown. Use stock, fused, liger, or package.module:function."
    if options.kernels == "fused" and options.jit_backend != "eager":
        yield "--kernels fused leaves a compiler nothing to do. Use --jit-backend eager."
    if options.no_hopper_matmuls and options.kernels != "fused" and not options.fast:
        yield "--no-hopper-matmuls acts on the fused kernels. Drop it, or add --kernels fused or --fast."
    if options.fp8 and thunder:
        yield "Thunder cannot trace --fp8. Its own FP8 is --thunder-executors transformer_engine."
    if options.cuda_graphs and (reason := why_no_graph(options)):
        yield f"--cuda-graphs {reason}. Drop one."


def data_faults(options: Options) -> Iterator[str]:
    describes_data = options.dataset_column or options.tokenizer or options.dataset_split != "train"
    if options.dataset is None and describes_data:
        yield "--dataset-column, --dataset-split and --tokenizer need --dataset."
    if options.dataset is None and (options.dataset_config or options.assistant_only):
        yield "--dataset-config and --assistant-only need --dataset."
    if options.packing and options.var_seq_length:
        yield "--packing fills every row, so --var-seq-length has nothing to vary. Drop one."
    if options.packing and options.sdpa_backend not in ("auto", "flash"):
        yield "--packing runs on flash attention's varlen kernel. Drop --sdpa-backend."
    if options.packing and options.attn_implementation not in ("sdpa", "flex_attention", "eager"):
        yield "Only sdpa, flex_attention and eager keep packed documents apart. Use sdpa, which runs flash attention."


def file_faults(options: Options) -> Iterator[str]:
    if options.save_every and not options.save_dir:
        yield "--save-every needs --save-dir."
    if (options.save_dir or options.resume) and (options.forward_only or options.simulate_world_size):
        yield "--save-dir and --resume need real training. Drop them, or --forward-only and --simulate-world-size."
    if set(options.report_to or ()) - {"tensorboard", "wandb"}:
        yield "--report-to takes tensorboard, wandb or both."
    if "" in (options.model, options.dataset, options.output, options.profile, options.save_dir, options.resume):
        yield "--model, --dataset, --output, --profile, --save-dir and --resume cannot be empty. Is a variable unset?"
    if options.output not in (None, "-") and (reason := why_unwritable(options)):
        yield f"cannot write --output {options.output}: {reason}. Choose another file."


def why_unwritable(options: Options) -> str | None:
    """Why --output cannot be written, or must not be."""
    output = str(options.output)
    path = Path(output)
    try:
        if path.is_dir() or output.endswith(os.sep):
            return "it is a folder"
        inputs = input_paths(options)
        if path.resolve() in inputs:
            return "it is an input of this run"
        folders = (path.parent.resolve() / path.name).parents
        if path.is_file() and inputs.intersection(folders) and not is_result_or_empty(path):
            return "it is in an input folder of this run, and is not an earlier result"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        return error.strerror
    return None


def is_result_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return not start or b'"schema_version"' in start
