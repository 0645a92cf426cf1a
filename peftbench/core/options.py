"""Measure the speed and memory of LoRA fine-tuning on a Hugging Face causal LM.

  python benchmark_peft.py --model tiny
  python benchmark_peft.py --model meta-llama/Llama-3.1-8B --seq-length 4096 --fast --check
  python benchmark_peft.py --jit-backend thunder --output result.json
  torchrun --nproc_per_node=8 benchmark_peft.py --strategy fsdp2

Exit status: 0 done, 2 bad options or input, 3 out of memory, 4 check failed, 130 interrupted, 1 anything else.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

Json = dict[str, Any]


FAST_RECIPE = {"jit_backend": "inductor", "loss": "chunked"}  # Where the fused kernels do not suit.

FUSED_RECIPE = {"jit_backend": "eager", "loss": "stock", "kernels": "fused"}

KERNEL_ADDONS = ("fused", "liger")

EXTRAS = {"fused": "[fused]", "liger": "[liger]", "quantise": "[qlora]", "fp8": "[fp8]"}  # What an add-on needs.

FSDP2_OPTIONS = ("shard_size", "no_reshard_after_forward", "cpu_offload", "simulate_world_size")

UNSHARDED: Json = {"shard_size": None, "no_reshard_after_forward": False, "cpu_offload": False}

THUNDER_EXECUTOR_PACKAGES = {
    "cudnn": "nvidia-cudnn-frontend<1.23",
    "nvfuser": "nvfuser-cu128-torch210, with torch 2.10",
    "transformer_engine": "transformer-engine[pytorch]",
}


class Options(argparse.Namespace):
    """The flags. These defaults are for the config of a result that is older than they are."""

    cuda_graphs = no_reshard_after_forward = cpu_offload = packing = activation_offload = fp8 = nvtx = False
    profile: str | None = None
    save_dir: str | None = None
    save_every: int | None = None
    resume: str | None = None
    report_to: list[str] | None = None
    shard_size: int | None = None
    simulate_world_size: int | None = None
    prefetch, reduce_dtype, stall_timeout = 1, "float32", 600


def altered(options: Options, **changes: Any) -> Options:
    return Options(**vars(options) | changes)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\nSee --help for the options.\n")


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) < below:
                return value
        limit = f" and below {below}" if below < math.inf else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number of at least {low}{limit}")

    return parse


def name_list(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("give one or more names, separated by commas")
    return names


def build_parser() -> Parser:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flags: str, default: Any, text: str, kind: Any = str, metavar: str | None = None) -> None:
        """Add a flag to the current group. `kind` is a type or a tuple of choices; a default of False is a switch."""
        if default is False:
            group.add_argument(*flags.split(), action="store_true", help=text)
            return
        how: Json = {"type": str.lower, "choices": kind} if isinstance(kind, tuple) else {"type": kind}
        text += "" if default is None else f" (default: {default})"
        group.add_argument(*flags.split(), default=default, help=text, metavar=metavar, **how)

    count = number(int, 1)
    group = parser.add_argument_group("model")
    add("--model", None, "hub id, folder or config.json (default: meta-llama/Llama-3.2-1B; on a CPU, tiny)")
    add("--load-weights", False, "read the checkpoint; otherwise the weights are random and none are downloaded")
    add("--fixed-num-hidden-layers", None, "use this many layers", count, "N")
    add("--attn-implementation", "sdpa", "any that transformers accepts", metavar="NAME")
    add("--trust-remote-code", False, "allow code from the model's repository to run")
    add("--dtype", "auto", "auto is bfloat16 on a GPU and float32 on a CPU", ("auto", "bfloat16", "float32"))
    group = parser.add_argument_group("training")
    add("--method", "lora", "train adapters, adapters on 4-bit weights, or every weight", ("lora", "qlora", "full"))
    add("--lora-rank", 16, "rank of each adapter", count, "N")
    add("--lora-alpha", 32, "adapters are scaled by alpha / rank", number(float, 1e-6), "X")
    add("--lora-dropout", 0, "dropout on the adapters' input", number(float, 0, 1), "P")
    add("--lora-targets", "all-linear", "module names, such as q_proj,v_proj", name_list, "NAMES")
    add("--adapter-dtype", "auto", "auto follows --dtype", ("auto", "bfloat16", "float32"))
    add("--lr", 1e-5, "learning rate of fused AdamW", number(float, 0), "X")
    add("--seed", 0, "decides the random weights and tokens", number(int, 0, 2**63), "N")
    add("--forward-only", False, "no backward pass and no optimizer")
    group = parser.add_argument_group("batches")
    add("--mbs", 1, "rows in a micro-batch, on each rank", count, "N")
    add("--seq-length", 128, "tokens in a row", number(int, 2), "N")
    add("--grad-acc-steps", 1, "micro-batches in a step", count, "N")
    add("--var-seq-length", False, "micro-batches vary in length, up to --seq-length")
    add("--packing", False, "fill each row with documents that cannot see each other")
    add("--dataset", None, "file, folder, glob or hub data set (default: random tokens)", metavar="SOURCE")
    add("--dataset-column", None, "such as text, or question,answer (default: the one that fits)", metavar="NAME")
    add("--dataset-split", "train", "split of a hub data set or a folder", metavar="NAME")
    add("--tokenizer", None, "hub id or folder (default: the model's, else gpt2's)", metavar="SOURCE")
    group = parser.add_argument_group("speed and memory")
    add("--fast", False, "the best known recipe for this model and device; flags that you give win")
    backends = ("eager", "inductor", "torchjit", "thunder", "thunder+jit")
    add("--jit-backend --compile", "eager", "torchjit is another name for inductor", backends)
    add("--compile-scope", "block", "compile each block, or the whole model", ("block", "model"))
    add("--thunder-executors", None, "such as cudnn,nvfuser (default: sdpa,torchcompile)", name_list, "NAMES")
    add("--kernels", "stock", "stock, fused, liger, or package.module:function to change the model", metavar="NAME")
    add("--loss", "stock", "chunked never holds all the logits", ("stock", "chunked"))
    add("--sdpa-backend", "auto", "the attention kernel", ("auto", "flash", "cudnn", "efficient", "math"))
    add("--cuda-graphs", False, "replay each step as one graph, for steps that are bound by launches")
    add("--fp8", False, "keep and multiply the blocks' frozen weights in FP8; --check gives the error")
    add("--gradient-checkpointing", False, "recompute each block in the backward pass")
    add("--activation-offload", False, "keep what the blocks save for the backward pass in host memory")
    group = parser.add_argument_group("devices")
    add("--device", "auto", "auto is cuda where there is a GPU", ("auto", "cuda", "cpu"))
    add("--devices", None, "number of ranks; starts torchrun if need be (default: the launcher's, else 1)", count, "N")
    add("--strategy", "auto", "auto is plain on one rank and fsdp2 on more", ("auto", "ddp", "fsdp2"))
    add("--reduce-dtype", Options.reduce_dtype, "in which the ranks sum their gradients", ("float32", "bfloat16"))
    add(
        "--stall-timeout",
        Options.stall_timeout,
        "end the run when ranks wait this long",
        number(int, 1, 10**6),
        "SECONDS",
    )
    group = parser.add_argument_group("FSDP2")
    add("--shard-size", None, "shard within groups of N ranks, and replicate across them (default: all)", count, "N")
    add("--no-reshard-after-forward", False, "keep gathered weights; a frozen base is gathered only once")
    add("--cpu-offload", False, "keep shards, gradients and the optimizer in host memory")
    add("--prefetch", Options.prefetch, "blocks to gather ahead; 0 leaves it to torch", number(int, 0), "N")
    add(
        "--simulate-world-size",
        None,
        "run one rank of N on one device, with no communication",
        number(int, 2, 2**16),
        "N",
    )
    group = parser.add_argument_group("saving")
    add("--save-dir", None, "write step-N/ there at the end, outside the timing", metavar="DIR")
    add("--save-every", None, "and after every N steps", count, "N")
    add("--resume", None, "go on from the newest complete step there, up to --max-steps", metavar="DIR")
    group = parser.add_argument_group("measurement")
    add("--max-steps", 100, "optimizer steps in all", count, "N")
    add("--skip-iters", 2, "how many of them are warm-up", number(int, 0), "N")
    add("--check", False, "first compare loss and gradients with stock eager in float32")
    add("--profile", None, "trace a few more steps after the timed ones, and say where their time goes", metavar="DIR")
    add("--nvtx", False, "mark steps and phases for Nsight, and make the timed steps its capture range")
    add("--output", None, "write the result as JSON; - is standard output", metavar="FILE")
    add("--report-to", None, "tensorboard, wandb or both, after the last step", name_list, "NAMES")
    add("--verbose", False, "debug logs, and a traceback with every error")
    return parser


def as_flags(values: Json) -> list[str]:
    flags = []
    for name, value in values.items():
        flag, text = "--" + name.replace("_", "-"), ",".join(value) if isinstance(value, list) else str(value)
        flags += [flag] if value is True else [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return flags


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """Parse the flags, and refuse what is wrong on any machine."""
    parser = build_parser()
    if parser.parse_args(argv).fast:
        parser.set_defaults(**FAST_RECIPE)
        if (kernels := parser.parse_args(argv).kernels.lower()) in KERNEL_ADDONS:  # They bring a loss of their own.
            parser.set_defaults(loss="stock", jit_backend="eager" if kernels == "fused" else "inductor")
    o = Options(**vars(parser.parse_args(argv)))
    o.jit_backend = "inductor" if o.jit_backend == "torchjit" else o.jit_backend
    for name in ("attn_implementation", "kernels"):
        if re.fullmatch(r"\w+", getattr(o, name)):  # A hub id or an import path keeps its case.
            setattr(o, name, getattr(o, name).lower())
    o.report_to = o.report_to and list(dict.fromkeys(map(str.lower, o.report_to)))
    launched = int(os.environ["WORLD_SIZE"]) if under_launcher() else None
    o.devices = o.devices or launched or 1
    sharding = as_flags({name: True for name in FSDP2_OPTIONS if vars(o)[name]})
    if o.strategy == "auto" and (o.devices > 1 or sharding):
        o.strategy = "fsdp2"
    refusals = {
        f"--strategy ddp shards nothing, so drop {' and '.join(sharding)}. Or use --strategy fsdp2.": (
            o.strategy == "ddp" and sharding
        ),
        "--simulate-world-size runs one rank on one device. Drop it, or --devices and the launcher.": (
            o.simulate_world_size and o.devices > 1
        ),
        "--check compares losses, and that of --simulate-world-size means nothing. Check in a run of its own.": (
            o.simulate_world_size and o.check
        ),
        f"--shard-size {o.shard_size} does not divide the {job_size(o)} rank(s). Choose a divisor.": (
            o.shard_size and job_size(o) % o.shard_size
        ),
        f"--devices is {o.devices}, but the launcher started {launched} ranks. Drop --devices, or make them agree.": (
            launched not in (None, o.devices)
        ),
        f"--skip-iters {o.skip_iters} leaves none of --max-steps {o.max_steps} to time. Raise --max-steps.": (
            o.skip_iters >= o.max_steps
        ),
        "--gradient-checkpointing acts on the backward pass, and --forward-only has none. Drop one.": (
            o.forward_only and o.gradient_checkpointing
        ),
        "--thunder-executors needs --jit-backend thunder or thunder+jit.": (
            o.thunder_executors and "thunder" not in o.jit_backend
        ),
        "--compile-scope model cannot run under fsdp2, whose hooks cut the graph at each block. Use block.": (
            o.compile_scope == "model" and o.strategy == "fsdp2" and o.jit_backend != "eager"
        ),
        "--lora-targets takes all-linear or a list of module names, not both.": (
            len(o.lora_targets) > 1 and "all-linear" in map(str.lower, o.lora_targets)
        ),
        "--sdpa-backend needs --attn-implementation sdpa.": (
            o.sdpa_backend != "auto" and o.attn_implementation != "sdpa"
        ),
        "Thunder ignores --sdpa-backend cudnn. Use --thunder-executors cudnn.": (
            o.sdpa_backend == "cudnn" and "thunder" in o.jit_backend
        ),
        "--dataset-column, --dataset-split and --tokenizer need --dataset.": (
            o.dataset is None and (o.dataset_column or o.tokenizer or o.dataset_split != "train")
        ),
        f"--kernels {o.kernels} is unknown. Use stock, fused, liger, or package.module:function.": (
            o.kernels not in ("stock", *KERNEL_ADDONS) and not re.fullmatch(r"\w[\w.]*:\w+", o.kernels)
        ),
        "--kernels fused leaves a compiler nothing to do. Use --jit-backend eager.": (
            o.kernels == "fused" and o.jit_backend != "eager"
        ),
        "--packing fills every row, so --var-seq-length has nothing to vary. Drop one.": o.packing and o.var_seq_length,
        "--packing runs on flash attention's varlen kernel. Drop --sdpa-backend.": (
            o.packing and o.sdpa_backend not in ("auto", "flash")
        ),
        "Only sdpa, flex_attention and eager keep packed documents apart. Use sdpa, which runs flash attention.": (
            o.packing and o.attn_implementation not in ("sdpa", "flex_attention", "eager")
        ),
        "--activation-offload acts on the backward pass, and --forward-only has none. Drop one.": (
            o.forward_only and o.activation_offload
        ),
        "--activation-offload acts on each block, which --compile-scope model hides. Use block.": (
            o.activation_offload and o.compile_scope == "model" and o.jit_backend != "eager"
        ),
        "--save-every needs --save-dir.": o.save_every and not o.save_dir,
        "--save-dir and --resume need real training. Drop them, or --forward-only and --simulate-world-size.": (
            (o.save_dir or o.resume) and (o.forward_only or o.simulate_world_size)
        ),
        "--report-to takes tensorboard, wandb or both.": set(o.report_to or ()) - {"tensorboard", "wandb"},
        "--fp8 needs frozen bfloat16 weights. Drop it, or use --method lora.": o.fp8 and o.method != "lora",
        "Thunder cannot trace --fp8. Its own FP8 is --thunder-executors transformer_engine.": (
            o.fp8 and "thunder" in o.jit_backend
        ),
        f"--cuda-graphs {why_no_graph(o)}. Drop one.": o.cuda_graphs and why_no_graph(o),
        "--model, --dataset, --output, --profile, --save-dir and --resume cannot be empty. Is a variable unset?": (
            "" in (o.model, o.dataset, o.output, o.profile, o.save_dir, o.resume)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            parser.error(message)
    if o.output not in (None, "-") and (reason := why_unwritable(o)):
        parser.error(f"cannot write --output {o.output}: {reason}. Choose another file.")
    return o


def job_size(options: Options) -> int:
    """The number of ranks in the job, real or simulated."""
    return options.simulate_world_size or options.devices


def shard_count(options: Options) -> int:
    """Into how many shards each weight is cut."""
    return (options.shard_size or job_size(options)) if options.strategy == "fsdp2" else 1


def why_no_graph(o: Options) -> str | None:
    reasons = {
        "records one shape, and --var-seq-length has many": o.var_seq_length,
        "records no copies to the host, and --activation-offload makes some": o.activation_offload,
        f"records no communication, and {o.strategy} has some": o.strategy != "auto",
        f"takes two warm-up steps to record, and --skip-iters is {o.skip_iters}": o.skip_iters < 2,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def why_unwritable(options: Options) -> str | None:
    path = Path(options.output)
    try:
        if path.is_dir() or options.output.endswith(os.sep):
            return "it is a folder"
        inputs = [Path(source).resolve() for source in (options.dataset, options.model, options.tokenizer) if source]
        if path.resolve() in inputs:
            return "it is an input of this run"
        if path.is_file() and set(inputs) & set((path.parent.resolve() / path.name).parents):
            with path.open("rb") as file:
                if (start := file.read(64)) and b'"schema_version"' not in start:
                    return "it is in an input folder of this run, and is not an earlier result"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        return error.strerror
    return None


def under_launcher() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_here(options: Options) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_launcher() else options.devices


def changed_options(options: Options) -> Json:
    defaults = vars(build_parser().parse_args([])) | {"devices": 1, "adapter_dtype": options.dtype}
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def repeat_command(options: Options, per_node: int | None = None) -> str:
    """The command for this run. --fast is spelled out, so that a change of recipe does not change the run."""
    changed = changed_options(options)
    for name in ("fast", "output", "profile", "verbose", "save_dir", "save_every"):
        changed.pop(name, None)
    here = per_node or ranks_here(options)
    starter = (
        "python" if here == options.devices else f"torchrun --nnodes={options.devices // here} --nproc_per_node={here}"
    )
    return f"{starter} benchmark_peft.py {shlex.join(as_flags(changed))}"


def uses_varlen(options: Options) -> bool:
    """Other kinds of attention get their masks from transformers, which finds the documents by their positions."""
    return options.packing and options.attn_implementation == "sdpa"


def rows_per_step(options: Options) -> int:
    return options.mbs * options.grad_acc_steps * options.devices


def recipe_flags(options: Options) -> list[str]:
    return as_flags({key: value for key in (*FUSED_RECIPE, "cuda_graphs") if (value := vars(options)[key])})
