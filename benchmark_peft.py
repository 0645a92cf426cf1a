#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "torch>=2.10,<2.15",
#   "transformers>=5.17,<5.28",
#   "peft>=0.21,<0.23",
#   "datasets>=4.8.5,<5.3",
#   "lightning-thunder==0.2.7.dev20260201",
#   "looseversion>=1.3,<2",
#   "loguru>=0.7.3,<0.9",
#   "tqdm>=4.66,<5",
# ]
# ///
"""Measure the speed and memory of LoRA fine-tuning on a Hugging Face causal LM.

  python benchmark_peft.py --model tiny
  python benchmark_peft.py --model meta-llama/Llama-3.1-8B --seq-length 4096 --fast --check
  python benchmark_peft.py --jit-backend thunder --output result.json
  torchrun --nproc_per_node=8 benchmark_peft.py --strategy fsdp2

Exit status: 0 done, 2 bad options or input, 3 out of memory, 4 check failed, 130 interrupted, 1 anything else.
"""

# Generated from peftbench/core/ by scripts/bundle. Edit the modules there, and not this file.
#
# Contents. A banner with its path begins each module.
#   run.py                    Run.
#   options.py                Measure the speed and memory of LoRA fine-tuning on a Hugging Face causal LM.
#   startup.py                The start of a run as a program: the options are read before the libraries are.
#   result.py                 Result.
#   advice.py                 Advice.
#   errors.py                 Errors.
#   addon_loader.py           Addon loader.
#   model/structure.py        Structure.
#   data/packed_attention.py  Packed attention.
#   model/config.py           Config.
#   model/build.py            Build.
#   compile.py                Compile.
#   loss.py                   Loss.
#   parallel/world.py         World.
#   data/batches.py           Batches.
#   parallel/sharding.py      Sharding.
#   model/weights.py          Weights.
#   model/kernels.py          Kernels.
#   trainer.py                Trainer.
#   warmup.py                 Warmup.
#   check.py                  Check.
#   provenance.py             Provenance.
#   environment.py            Environment.
#   memory.py                 Memory.
#   stats.py                  Stats.
#   summary.py                Summary.
#   output.py                 Output.
#   failures.py               Failures.
#   hardware.py               Hardware.
#   model/flops.py            Flops.
#   clock.py                  Clock.
#   parallel/links.py         Links.
#   figures.py                Figures.
#   gpu_watch.py              Gpu watch.
#   data/documents.py         Documents.
#   saving.py                 Saving.
#   signals.py                Signals.
#   steps.py                  Steps.
#   measure.py                Measure.
#   resolve.py                Resolve.
#   parallel/launch.py        Launch.
#   parallel/watchdog.py      Watchdog.
#   prepare.py                Prepare.
#   profile.py                Profile.

from __future__ import annotations
import argparse
import atexit
import contextlib
import copy
import functools
import gc
import glob
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import logging
import math
import os
import platform
import re
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch


# ---- run.py ----------------------------------------------------------------------------------------------------------
# Run.


def run(options: Options, world: World, report: Report, started: float) -> None:
    """One run, from resolved options to a filled-in report."""
    result, foreign_bytes = report.result, 0
    result["environment"]["device_name"] = " + ".join(sorted(set(world.gather(device_name(world.device)))))
    if world.device.type == "cuda" and world.size == 1:  # With more ranks, NCCL's buffers would count as foreign.
        free, total = torch.cuda.mem_get_info()
        foreign_bytes = total - free - torch.cuda.memory_reserved()
    plan, data, flops = prepare(options, world, report)
    require_one_job(options, result["model"], world)
    groups = weight_groups(quantised(meta_model(plan.config, options), options)) if job_size(options) > 1 else []
    if options.simulate_world_size:
        result["simulation"] = describe_simulation(groups, options, report)
    elif world.size > 1:
        report.enter("the link probe")
        result["link"] = probe_links(groups, options, world)
        forget_peaks(world.device)
    if options.check:
        logger.info("Checking against stock eager in float32")
        check = result["check"] = run_check(plan, data, world, report)
        if not check["passed"]:
            found = f"{check_text(check)}, worst in {check['worst_tensor']}"
            advice = "Put --kernels, --loss and --jit-backend back to their defaults one at a time to find the cause."
            advice += " Then drop --fp8, whose rounding can send a router's tokens to other experts." * options.fp8
            result.update(status="check_failed", error=f"The check failed: {found}. {advice}")
            return
        forget_peaks(world.device)
    with compiler_settings(options):
        logger.info(
            f"Building {options.model}"
            + f" and compiling with {options.jit_backend}" * (options.jit_backend != "eager")
        )
        report.enter("building the model")
        trainer = build_trainer(plan, world)
        result["model"]["kernel_changes"] = trainer.kernel_changes
        report.enter("compilation and the first pass")
        result["compile"]["seconds"] = max(world.gather(compile_ahead(trainer, data, world)))
        if options.device == "cuda" and not data.widths:
            result["timing"]["length_warmup_seconds"] = warm_lengths(trainer, data, world)
        release_memory()
        with watch_gpu(world, foreign_bytes, report):
            result["timing"]["setup_seconds"] = time.perf_counter() - started
            failed_save = measure(trainer, data, world, report)
        result["compile"].update(trainer.compiler.describe())
        warn_about_executors(report, options)
        if timed := [step for step in result["steps"] if not step["warmup"]]:
            result["throughput"] = throughput_figures(timed, flops, data, result["environment"]["device_name"])
            warn_about_steps(report, options)
            if result["link"]:
                judge_links(groups, options, report)
            if options.profile and result["status"] == "ok" and not failed_save:
                profile_run(trainer, data, world, report)
    if failed_save:
        raise failed_save


def run_and_publish(options: Options, argv: Sequence[str], started: float) -> int:
    report, world, watchdog = new_report(options), None, None
    with contextlib.ExitStack() as stack:
        try:
            with stdout_to_stderr():
                options = resolve_options(options)
            if options.devices > 1 and not under_launcher():
                return launch_ranks(options.devices, argv)
            report = new_report(options)
            with stdout_to_stderr():
                if options.fast:
                    report = new_report(options := choose_fast(options, argv))
                    logger.info(f"--fast expands to: {shlex.join(recipe_flags(options))}")
                world = join_world(options)
            if world.size > 1:
                watchdog = stack.enter_context(Watchdog(world, report))
            with stdout_to_stderr():
                run(options, world, report, started)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if watchdog is not None:
                watchdog.leaving.set()
            elif dist.is_initialized() and world is not None and world.store is not None:
                dist.destroy_process_group()
            return report_failure(error, report, world)
    status = EXIT_STATUS[report.result["status"]]
    if world.rank == 0:
        if report.result["error"]:
            logger.error(report.result["error"])
        status = status if publish(report.result, options.output) else 1
    if world.store is not None:
        world.synchronize()  # No rank may exit before the result is written.
        dist.destroy_process_group()
    return status if world.rank or report_to_trackers(options, report.result) else status or 1


def main(argv: Sequence[str] | None = None, started: float | None = None) -> int:
    """Run the benchmark with these flags, and return the exit status."""
    started = started or time.perf_counter()
    argv = sys.argv[1:] if argv is None else argv
    options = parse_options(argv)
    set_up_logs(options.verbose)
    alone = options.devices == 1 and threading.current_thread() is threading.main_thread()
    with stopping_on_sigterm() if alone else contextlib.nullcontext():  # Several ranks have the watchdog.
        return run_and_publish(options, argv, started)


# ---- options.py ------------------------------------------------------------------------------------------------------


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


# ---- startup.py ------------------------------------------------------------------------------------------------------
# The start of a run as a program: the options are read before the libraries are.


STARTED = time.perf_counter()


@contextlib.contextmanager
def importing_libraries(as_program: bool) -> Iterator[None]:
    """Goes around the imports of torch and the rest, which take several seconds."""
    if not as_program:
        yield
        return
    parse_options()  # --help and bad options answer now.
    gc.disable()  # The imports leave little garbage, and looking for it slows them.
    try:
        yield
    except ModuleNotFoundError as missing:
        print(f"Error: {missing}. Run: pip install -r requirements.txt", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Nor need later collections search the modules.
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton reports what is never collected as leaks.


with importing_libraries(as_program=__name__ == "__main__"):
    import numpy as np
    import peft
    import psutil
    import safetensors
    import torch
    import torch.distributed as dist
    import torch.nn.functional as F
    import transformers
    from loguru import logger
    from torch import Tensor, nn
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint
    from tqdm import tqdm
    from transformers import conversion_mapping, core_model_loading
    from transformers.pytorch_utils import Conv1D


# ---- result.py -------------------------------------------------------------------------------------------------------
# Result.


@dataclass
class Report:
    """The result so far, which is written however the run ends, and the phase that the run is in."""

    result: Json
    phase: str = "set-up"
    passes: int = 0  # Of the steps on several ranks, for the watchdog.
    job: Json = field(default_factory=dict)  # What its checkpoints say of it.

    def warn(self, code: str, message: str) -> None:
        if {"code": code, "message": message} not in self.result["warnings"]:
            self.result["warnings"].append({"code": code, "message": message})
            if not self.result["steps"]:  # Later ones are followed at once by the summary, which lists them all.
                logger.warning(message)

    def enter(self, phase: str) -> None:
        self.phase = phase
        logger.debug(f"Starting {phase}")


EXIT_STATUS = {"ok": 0, "error": 1, "oom": 3, "check_failed": 4, "interrupted": 130}


# ---- advice.py -------------------------------------------------------------------------------------------------------
# Advice.


def warn_about_executors(report: Report, options: Options) -> None:
    ran = report.result["compile"]["executors"]
    no_use_for_sdpa = (
        options.device == "cpu" or options.packing or options.attn_implementation != "sdpa" or "cudnn" in ran
    )
    for name in options.thunder_executors or ():
        if name not in (*ran, "torch") and not (name == "sdpa" and no_use_for_sdpa):
            message = f"Thunder's {name} executor took no operation, so the figures say nothing about it."
            report.warn("executor_unused", f"{message} Check --dtype, and its place in --thunder-executors.")


def warn_about_steps(report: Report, options: Options) -> None:
    result = report.result
    timed = [step for step in result["steps"] if not step["warmup"]]
    seconds, slots = np.array([step["seconds"] for step in timed]), np.array([step["slots"] for step in timed])
    expected = np.polyval(np.polyfit(slots, seconds, 1), slots) if np.ptp(slots) else seconds.mean()
    if (spread := np.std(seconds - expected) / seconds.mean()) > 0.1:
        report.warn(
            "unsteady_steps",
            f"Step times vary by {spread:.0%} (slowest: step {timed[seconds.argmax()]['step']}). If the first steps "
            "are the slow ones, raise --skip-iters; otherwise stop other work on this machine, or raise --max-steps.",
        )
    if recompiles := result["compile"]["recompiles_while_timed"]:
        report.warn(
            "recompiled_while_timed",
            f"{recompiles} graph(s) were compiled during the timed steps, so the speed is understated. "
            "Raise --skip-iters; TORCH_LOGS=recompiles shows the cause.",
        )
    if (padding := 1 - sum(step["tokens"] for step in timed) / slots.sum()) > 0.5:
        remedy = "Lower --mbs" if options.var_seq_length else "Use --packing or --var-seq-length"
        report.warn(
            "mostly_padding",
            f"{padding:.0%} of the slots are padding, which is timed but not counted. {remedy}, or lower --seq-length.",
        )
    if bad := [s["step"] for s in result["steps"] if not math.isfinite(s["loss"] + (s["grad_norm"] or 0))]:
        report.warn(
            "loss_not_finite",
            f"The loss or gradient is not finite from step {bad[0]}, and such values run at another speed. "
            "Lower --lr, or run --check.",
        )
    wall = result["timing"]["timed_wall_seconds"]
    if result["status"] == "ok" and abs(wall - seconds.sum()) > 0.02 * wall + 0.02:
        report.warn(
            "clocks_disagree",
            f"The steps add up to {seconds.sum():.3f} s, but the wall clock says {wall:.3f} s. Distrust this run; "
            "repeat it on an idle machine.",
        )


def warn_about_idle_flags(o: Options, report: Report) -> None:
    """A warning and not a refusal, so that one command line can serve a comparison of methods or backends."""
    changed, tokenizer = changed_options(o), (report.result["data"] or {}).get("tokenizer")
    for when, applies, names in (
        ("with --method full", o.method == "full", "lora_rank lora_alpha lora_dropout lora_targets adapter_dtype"),
        ("with --forward-only", o.forward_only, "lr lora_dropout"),
        ("without a compiler", o.jit_backend == "eager", "compile_scope"),
        ("without FSDP2", o.strategy != "fsdp2", "prefetch"),
        ("with no gradients to reduce", o.strategy == "auto" or o.forward_only, "reduce_dtype"),
        ("on one rank", o.devices == 1, "stall_timeout"),
        ("on a CPU", o.device == "cpu", "cpu_offload"),
        ("on token ids", tokenizer is None, "tokenizer"),
    ):
        for name in names.split():
            if applies and name in changed:
                report.warn("flag_unused", f"--{name.replace('_', '-')} has no effect {when}. Drop it.")
    if o.kernels == "fused" and o.adapter_dtype != o.dtype:
        message = f"The adapters are kept in {o.adapter_dtype}, but the fused route computes them in {o.dtype}."
        report.warn("adapters_cast", f"{message} Drop --adapter-dtype or --kernels fused.")


# ---- errors.py -------------------------------------------------------------------------------------------------------
# Errors.


class InputError(Exception):
    """The options or the input cannot be used. The message gives the cause and the remedy."""


class CompileError(RuntimeError):
    """The backend did not compile all that it should have. The message gives the cause and the remedy."""


def first_line(error: BaseException) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if first.rstrip().endswith((":", "(")):  # The sentence goes on.
        first = " ".join(" ".join([first, *rest]).split())
    return first.rstrip(". ")[:400]


def explain_source_error(error: BaseException) -> str:
    kinds = " ".join(kind.__name__ for cause in causes(error) for kind in type(cause).__mro__)
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. Read that code, then pass --trust-remote-code."
    if re.search("JSON parse error|JSON document stream", str(error)):
        return "it is not valid JSON Lines. Each line must be one whole object, with no comment or trailing comma."
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its licence on the hub, and log in with `hf auth login`."
    if re.search("RepositoryNotFoundError|DatasetNotFoundError", kinds):
        return "it is neither a local path nor on the hub. Check the spelling; if it is private, run `hf auth login`."
    if re.search("LocalEntryNotFoundError|ConnectError|ConnectionError|OfflineMode|Timeout", kinds):
        return "it is not cached, and the hub cannot be reached. Check the network and HF_HUB_OFFLINE, or give a path."
    return f"{first_line(error)}. Check the name and the files."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


# Where peftbench is installed, its commands raise these too. One `except` must catch both theirs and this file's.
with contextlib.suppress(ImportError):
    from peftbench.core.errors import CompileError, InputError


# ---- addon_loader.py -------------------------------------------------------------------------------------------------
# Addon loader.


def load_addon(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(f"peftbench.addons.{name}")
    except ImportError as error:
        extra = EXTRAS.get(name, "")
        raise InputError(
            f"{flag} needs an add-on: {error}. In peftbench's folder, run: pip install '.{extra}'"
        ) from error


@contextlib.contextmanager
def addon_errors(kind: type[Exception]) -> Iterator[None]:
    """An add-on has an exception of its own for bad input, whose message is ready for the user."""
    try:
        yield
    except kind as error:
        raise InputError(str(error)) from error


# ---- model/structure.py ----------------------------------------------------------------------------------------------
# Structure.


def has_attention(module: nn.Module) -> bool:
    return any(re.search("Attention|MLA$", type(part).__name__) for part in module.modules())


def idle_towers(model: Any) -> dict[str, nn.Module]:
    """The parts of a multimodal model that text does not train: those beside its decoder, and models inside it."""
    base, found = base_of(model), {}
    text = base.config.get_text_config()
    others = [part for key in base.config.sub_configs if (part := getattr(base.config, key, None)) and part is not text]
    if text is base.config and not others:
        return {}
    decoder = base if text is base.config else base.get_decoder()
    used = {decoder, base.get_input_embeddings(), base.get_output_embeddings()}

    def is_other(module: nn.Module) -> bool:
        return isinstance(module, transformers.PreTrainedModel) and any(module.config is part for part in others)

    def search(module: nn.Module, path: str, inside: bool) -> None:
        for name, child in module.named_children():
            if not used.isdisjoint(child.modules()):
                search(child, f"{path}{name}.", inside or child is decoder)
            elif list(child.parameters()) and (not inside or any(map(is_other, child.modules()))):
                found[path + name] = child

    search(base, "", base is decoder)
    return found


def idle_modules(model: Any) -> set[nn.Module]:
    return {module for tower in idle_towers(model).values() for module in tower.modules()}


@functools.cache
def code_of(kind: type) -> str:
    """The source of a module's methods, less torch's and those that initialise."""
    found = ""
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if "init" not in name and not function.__module__.startswith("torch."):
            with contextlib.suppress(OSError):
                found += inspect.getsource(function)
    return found


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def is_original(name: str) -> bool:
    """Whether the model had this tensor before LoRA and --fp8."""
    return not is_adapter(name) and not name.endswith(".weight_scale")


def base_name(name: str) -> str:
    """A tensor's name in the model without peft."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def find_blocks(model: Any) -> list[nn.Module]:
    """The repeated layers: the unit of checkpointing, compilation, sharding and initialisation."""
    base = base_of(model)
    layers, whole = base.config.get_text_config().num_hidden_layers, base._no_split_modules or ()
    idle = idle_modules(model)

    def search(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList) and (
            len(module) == layers or any(type(m).__name__ in whole for m in module)
        ):
            return list(module)
        return [block for child in module.children() if child not in idle for block in search(child)]

    if not (blocks := search(base)):
        raise InputError(
            f"{type(base).__name__} has no list of repeated layers to shard or compile. Try another model."
        )
    return blocks


def attention_windows(model: Any) -> list[int | None] | None:
    """Each layer's sliding window, if the config gives every layer plain or sliding attention."""
    text = model.config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": getattr(text, "sliding_window", None)}
    return None if set(kinds) - set(windows) else [windows[kind] for kind in kinds]


def check_length(model: Any, length: int, report: Report) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or not 0 < limit < length:
        return
    words = model.get_input_embeddings().weight
    modules = set(model.modules()) - idle_modules(model)
    tables = [m.weight for m in modules if isinstance(m, nn.Embedding) and m.weight is not words]
    tables += [buffer for buffer in model.buffers() if buffer.ndim > 1]
    if any(limit <= len(table) <= limit + 2 for table in tables):  # Some tables begin with two spare rows.
        raise InputError(
            f"--seq-length {length} is beyond this model's table of {limit} positions. Use {limit} or less."
        )
    report.warn(
        "beyond_trained_length",
        f"--seq-length {length} is beyond the {limit} positions that this model was made for. Speed and memory hold; "
        f"for a loss that means something, use {limit} or less.",
    )


# ---- data/packed_attention.py ----------------------------------------------------------------------------------------
# Packed attention.


VARLEN = "peftbench_varlen"

DENSE_REMEDY = "Use --attn-implementation flex_attention or eager, or drop --packing."


def by_document(starts: Tensor, window: int, *tensors: Tensor) -> Iterator[tuple[list[Tensor], Json]]:
    """For a CPU, which has no varlen kernel: each document's part of the tensors as a batch of one, and its mask."""
    for start, end in itertools.pairwise(starts.unique_consecutive().tolist()):
        mask = tensors[0].new_full([end - start] * 2, -math.inf).tril(-window) if 0 < window < end - start else None
        yield [x[None, start:end].transpose(1, 2) for x in tensors], {"attn_mask": mask}


def flash_window(window: int) -> Json:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@torch.library.custom_op("peftbench::varlen", mutates_args=())
def varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Causal attention inside each document, and its log-sum-exp. Tensors are tokens x heads x head size."""
    if q.is_cuda:
        how = (starts, starts, longest, longest, 0.0, True, False)
        out, sums, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *how, scale=scale, **flash_window(window))
        return out.contiguous(), sums.contiguous()
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    parts = [attend(*xs, 0.0, True, scale=scale, **mask) for xs, mask in by_document(starts, window, q, k, v)]
    out, sums = (torch.cat(column, 2)[0] for column in zip(*parts, strict=True))
    return out.transpose(0, 1).contiguous(), sums.contiguous()


@torch.library.custom_op("peftbench::varlen_backward", mutates_args=())
def varlen_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, starts: Tensor, longest: int,
    scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    tensors = (d_out.contiguous(), q, k, v, out)
    if q.is_cuda:
        idle = q.new_empty(2, dtype=torch.uint64)  # For dropout's state.
        how = (sums, starts, starts, longest, longest, 0.0, True, idle, idle[0])
        found = torch.ops.aten._flash_attention_backward(*tensors, *how, scale=scale, **flash_window(window))
    else:
        back = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        documents = by_document(starts, window, *tensors, sums.T)
        parts = [back(*xs, 0.0, True, scale=scale, **mask) for xs, mask in documents]
        found = [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True)]
    return tuple(gradient.contiguous() for gradient in found)


def keep_for_varlen(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.numbers = inputs[4:]


varlen.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)))

varlen_backward.register_fake(lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)))

varlen.register_autograd(
    lambda ctx, d_out, _: (*varlen_backward(d_out, *ctx.saved_tensors, *ctx.numbers), *[None] * 4),
    setup_context=keep_for_varlen,
)


def varlen_attention(_module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **how: Any) -> tuple[Tensor, None]:
    """An attention function for transformers. The documents' starts count through all the rows."""
    for name, feature in {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}.items():
        if how.get(name) is not None:
            raise InputError(
                f"This model's attention has {feature}, and the kernel of --packing has not. {DENSE_REMEDY}"
            )
    if how.get("dropout"):
        raise InputError("The kernel of --packing has no attention dropout. Use --attn-implementation eager.")
    (rows, heads, length, size), width, starts = q.shape, v.shape[3], how.get("cu_seq_lens_q")
    if starts is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
    flat = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, F.pad(v, (0, size - width)) if width < size else v)]
    numbers = (length, how.get("scaling") or size**-0.5, how.get("sliding_window") or 0)
    out = torch.ops.peftbench.varlen(*flat, starts, *numbers)[0]
    return out.view(rows, length, heads, size)[..., :width], None


def use_varlen_attention(model: Any, options: Options) -> None:
    base = base_of(model)
    if not has_attention(base):
        raise InputError(f"{type(base).__name__} is recurrent, so it cannot keep documents apart. Drop --packing.")
    if options.device == "cuda" and options.dtype == "float32":
        raise InputError(f"On a GPU, the kernel of --packing needs --dtype bfloat16. {DENSE_REMEDY}")
    if not (base._supports_flash_attn and base._can_set_attn_implementation()):  # Then it may need its mask.
        raise InputError(f"{type(base).__name__} cannot use the kernel of --packing. {DENSE_REMEDY}")
    window = min(filter(None, attention_windows(base) or ()), default=math.inf)
    kinds: set[Any] = {type(part) for block in find_blocks(base) for part in block.modules()}
    if window < options.seq_length and not any("sliding_window" in code_of(kind) for kind in kinds):
        raise InputError(f"{type(base).__name__} gives its sliding window only as a mask. {DENSE_REMEDY}")
    transformers.AttentionInterface.register(VARLEN, varlen_attention)
    base.config.get_text_config()._attn_implementation = VARLEN


# ---- model/config.py -------------------------------------------------------------------------------------------------
# Config.


Config = transformers.PreTrainedConfig


SHAPE_KEYS = (
    "model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "vocab_size", "max_position_embeddings", "tie_word_embeddings", "sliding_window",
)  # fmt: skip

SHAPES: dict[str, tuple[Any, ...]] = {
    "tiny": ("llama", 64, 128, 2, 4, 2, 256, 131072, False),
    "meta-llama/Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 128256, 131072, True),
    "microsoft/Phi-3-mini-4k-instruct": ("phi3", 3072, 8192, 32, 32, 32, 32064, 4096, False, 2047),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, 131072, False),
    "meta-llama/Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128256, 131072, False),
    "lmsys/vicuna-13b-v1.5": ("llama", 5120, 13824, 40, 40, 40, 32000, 4096, False),
    "meta-llama/CodeLlama-34b-Instruct-hf": ("llama", 8192, 22016, 48, 64, 8, 32000, 16384, False),
    "meta-llama/Llama-2-70b-hf": ("llama", 8192, 28672, 80, 64, 8, 32000, 4096, False),
}


def load_config(options: Options) -> tuple[Config, str]:
    """The model's config, and where it came from: built-in, local or hub."""
    name, path = options.model, Path(options.model)
    if path.is_file() or (path / "config.json").is_file():
        source = "local"
    elif name == "tiny" and options.load_weights:
        raise InputError(
            "`tiny` is a shape and has no weights. Drop --load-weights, or name a checkpoint with --model."
        )
    elif name in SHAPES and not options.load_weights:
        source = "built-in"
    elif (path / "adapter_config.json").is_file():
        raise InputError(f"--model {name} is an adapter. Name its base model, and give a saved step to --resume.")
    elif path.exists() or name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"No config.json at --model {name}. Give a model folder, a config.json or a hub id.")
    else:
        source = "hub"
    if source == "built-in":
        config = transformers.AutoConfig.for_model(**dict(zip(SHAPE_KEYS, SHAPES[name], strict=False)))
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options.trust_remote_code)
        except Exception as error:  # The hub client and the config validators raise many kinds.
            raise InputError(f"Cannot read the config of {name}: {explain_source_error(error)}") from error
    if reason := why_unusable(config):
        raise InputError(f"Cannot measure {name}: {reason}.")
    config.get_text_config().use_cache = False
    return with_layers(config, options.fixed_num_hidden_layers), source


def why_unusable(config: Config) -> str | None:
    """transformers builds some models as causal LMs that do not predict the next token from the earlier ones."""
    text, kind = config.get_text_config(), type(config)
    if getattr(kind, "is_encoder_decoder", False):
        return f"{config.model_type} is an encoder-decoder family. Choose a decoder-only model"
    if config.model_type in ("cpmant", "trocr", "xlnet"):  # Nothing in their configs shows it.
        return f"{config.model_type} does not shift its labels, so its loss is not next-token loss. Choose another"
    one_way = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    if (kind in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation") and not one_way:
        return "it is an encoder, whose tokens see those that follow. Choose a decoder-only model"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or vars(text).get("is_causal") is False:
        return "its config lets tokens see those that follow. Choose a causal model"
    heads, groups = (vars(text).get(key) for key in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
        return f"its {heads} attention heads are no multiple of its {groups} key-value heads. Correct the config"
    return None


def model_home(options: Options) -> str:
    """The folder or hub id that holds the model's weights and tokenizer."""
    return str(Path(options.model).parent) if Path(options.model).is_file() else options.model


def with_layers(config: Config, layers: int | None) -> Config:
    """A copy with that many layers. Per-layer lists such as `layer_types` are cut or repeated to match."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if layers is not None:
        for key, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == text.num_hidden_layers and re.search("layer|block", key):
                setattr(text, key, list(itertools.islice(itertools.cycle(value), layers)))
        text.num_hidden_layers = layers
    return config


# ---- model/build.py --------------------------------------------------------------------------------------------------
# Build.


def construct(config: Config, options: Options) -> Any:
    def build(attention: str) -> Any:
        how = {"dtype": getattr(torch, options.dtype), "trust_remote_code": options.trust_remote_code}
        auto = transformers.AutoModelForCausalLM
        return auto.from_config(copy.deepcopy(config), attn_implementation=attention, **how)

    try:
        return build(options.attn_implementation)
    except (ValueError, ImportError, KeyError) as error:
        with contextlib.suppress(ValueError, ImportError, KeyError):
            if not has_attention(model := build("eager")):
                return model
            remedy = "Use --attn-implementation eager."
            raise InputError(
                f"Cannot build {options.model} with --attn-implementation {options.attn_implementation}: "
                f"{first_line(error)}. {remedy}"
            ) from error
        raise InputError(f"Cannot build {options.model} as a causal LM: {explain_source_error(error)}") from error


def meta_model(config: Config, options: Options) -> Any:
    """The model with its adapters, on the meta device."""
    with torch.device("meta"):
        model = construct(config, options).to("meta")  # Some factories, such as torch.normal, ignore the context.
        for tower in idle_towers(model).values():
            tower.requires_grad_(False)
        if options.method != "full":
            model = add_lora(model, options)
    if options.fp8:
        try:
            load_addon("fp8", "--fp8").apply(find_blocks(model))
        except ValueError as error:
            raise InputError(f"--fp8 does not suit. {error}. Drop it.") from error
    return model.train(not options.forward_only)


def takes_no_adapter(model: Any, path: str) -> bool:
    """Whether an adapter on this linear layer would be bypassed, get no gradient, or break the model."""
    (above, _, leaf), layer = path.rpartition("."), model.get_submodule(path)
    parent = model.get_submodule(above)
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, leaf)
        if type(layer) not in (nn.Linear, Conv1D):  # Routers and grouped layers do more than multiply.
            x = layer.weight.new_empty(2, 3, layer.weight.shape[isinstance(layer, nn.Linear)])
            if layer(x).shape != (2, 3, layer.weight.numel() // x.shape[2]):
                return True
    except (ValueError, RuntimeError, AttributeError, TypeError):
        return True
    code = code_of(parent.__class__)
    reads_weight = re.search(rf"self\.{leaf}\.weight\b(?!\.(dtype|device|shape|size|is_))", code)
    bypassed = f"self.{leaf}(" not in code or hasattr(parent, "conv1d")  # A state-space kernel takes the weights.
    bypassed = bypassed or bool(re.search(rf"if self\.training\b.*:\n.*self\.{leaf}\.weight", code))
    return bool(reads_weight and bypassed) or "Indexer" in type(parent).__name__  # That only picks positions.


def import_bitsandbytes_offline() -> None:
    """peft imports it wherever it is installed, and on some CPUs 0.50 then asks the hub for an inference kernel."""
    if "bitsandbytes" not in sys.modules and all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        with patch("kernels.get_kernel", return_value=argparse.Namespace(gemm_4bit_forward=None)), torch.device("cpu"):
            importlib.import_module("bitsandbytes")


def add_lora(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    targets: Any = options.lora_targets
    idle = idle_modules(model)
    modules = {path: module for path, module in model.named_modules() if module not in idle}
    linears = [path for path, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))]
    spared = [re.escape(path) + r"(\..*)?" for path in idle_towers(model)]
    if [name.lower() for name in targets] == ["all-linear"]:
        targets = "all-linear"
        spared += [re.sub(r"\b\d+\b", r"\\d+", re.escape(path)) for path in linears if takes_no_adapter(model, path)]
    elif unmatched := [t for t in targets if not any(f".{path}".endswith(f".{t}") for path in modules)]:
        names = sorted({path.rpartition(".")[2] for path in linears})
        raise InputError(f"--lora-targets {','.join(unmatched)} matches nothing. This model has {names}.")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        exclude_modules="|".join(dict.fromkeys(spared)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    except ValueError as error:
        whole = re.match(r"Target module (\w+)\(", str(error))
        cause = f"it has no adapter for a {whole[1]}" if whole else first_line(error)
        raise InputError(f"peft cannot adapt this model: {cause}. Name linear layers in --lora-targets.") from error
    model.peft_config["default"].base_model_name_or_path = model_home(options)
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.to(getattr(torch, options.adapter_dtype))
    return model


def quantised(model: Any, options: Options) -> Any:
    """Under qlora, give the meta model 4-bit layers. `materialise` fills them, so no float copy of it ever exists."""
    if options.method == "qlora":
        load_addon("quantise", "--method qlora").convert(model)
    return model


# ---- compile.py ------------------------------------------------------------------------------------------------------
# Compile.


@functools.cache
def teach_thunder_varlen() -> None:
    """Thunder's own rule for a custom op's gradient would lose the arguments that are numbers."""
    thunder, register = import_thunder(), importlib.import_module("thunder.torch.custom_op")._register_custom_op
    forward, backward, rules = register(varlen), register(varlen_backward), thunder.core.transforms

    def keep(*inputs: Any) -> Any:
        return rules.VJPDual(output := forward(*inputs), (*inputs[:3], *output, *inputs[3:]))

    rules.register_augmented_forward(forward.id)(keep)
    rules.register_backward(forward.id)(lambda *kept: (*backward(kept[-2], *kept[:-2]), None))


BUCKETS = 4  # With --var-seq-length, a compiled backend sees at most this many lengths.

GRAPHS_PER_SHAPE = 8  # dynamo's own limit, here granted for each length.


def import_thunder() -> Any:
    """Import Thunder, with stand-ins for what lightning-thunder 0.2.7 looks up and newer torch lacks."""
    try:
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of each optional executor that is absent.
            for name in ("align_as", "align_to", "has_names", "refine_names", "rename"):
                if not hasattr(Tensor, name):  # torch 2.13 dropped named tensors.
                    stand_in = functools.partial(NotImplementedError, name)
                    stand_in.__dict__.update(__name__=name, __qualname__=f"Tensor.{name}", __module__="torch")
                    stack.enter_context(patch.object(Tensor, name, stand_in, create=True))
            apply = torch.autograd.Function.apply
            if not hasattr(apply, "__func__"):  # torch 2.14 has it in C++.
                stack.enter_context(patch.object(torch.autograd.Function, "apply", classmethod(lambda *_: None)))
            importlib.import_module("thunder.dynamo")
            return importlib.import_module("thunder")
    except Exception as error:  # A torch that Thunder does not know can break its import in any way.
        raise InputError(
            f"Thunder does not load on torch {torch.__version__} ({first_line(error)}). Run: pip install "
            "'torch>=2.10,<2.15' lightning-thunder==0.2.7.dev20260201 looseversion. Or use --jit-backend inductor."
        ) from error


@functools.cache
def mend_thunder_cudnn() -> None:
    """lightning-thunder 0.2.7 tells cuDNN that attention's output gradient is contiguous. Ours is transposed."""
    sdpa = importlib.import_module("thunder.executors.cudnn_sdpa")
    if not hasattr(sdpa.cudnn.pygraph, "scaled_dot_product_flash_attention"):
        raise InputError(
            f"Thunder's cudnn executor calls a method that nvidia-cudnn-frontend {sdpa.cudnn.__version__} lacks. "
            f"Run: pip install '{THUNDER_EXECUTOR_PACKAGES['cudnn']}'"
        )

    def backward(gradient: Tensor, *args: Any, **kwargs: Any) -> Any:
        return sdpa._cudnn_sdpa_bwd_impl(gradient.contiguous(), *args, **kwargs)

    operator = sdpa.cudnn_ex.register_operator("cudnn_sdpa_bwd", meta=sdpa._cudnn_sdpa_bwd_meta, fn=backward)
    vars(sdpa)["cudnn_sdpa_bwd"] = operator


def thunder_settings(options: Options) -> Json:
    thunder = import_thunder()
    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    for name in options.thunder_executors:
        if name in THUNDER_EXECUTOR_PACKAGES and (name not in known or options.device != "cuda"):
            raise InputError(
                f"Thunder's {name} executor needs a GPU and the package {THUNDER_EXECUTOR_PACKAGES[name]}."
            )
        if name not in known:
            raise InputError(f"Thunder has no executor {name}. Here it has {', '.join(sorted(known))}.")
    settings: Json = {"executors": [known[name] for name in options.thunder_executors]}
    if "cudnn" in options.thunder_executors:
        mend_thunder_cudnn()
    if uses_varlen(options):
        teach_thunder_varlen()
    if options.method == "qlora":
        import_bitsandbytes_offline()
        load_addon("quantise", "--method qlora").teach_thunder()
    if uses_varlen(options) or options.method == "qlora":
        settings["executors"].insert(0, thunder.extend.get_executor("custom_op"))
    if "transformer_engine" in options.thunder_executors:
        settings["transforms"] = [thunder.executors.transformer_engineex.TransformerEngineTransform()]
    return settings


@contextlib.contextmanager
def compiler_settings(options: Options) -> Iterator[None]:
    """The process-wide settings that a backend needs, for as long as its model is in use."""
    with contextlib.ExitStack() as stack:
        if options.sdpa_backend != "auto":
            name = options.sdpa_backend.upper()
            stack.enter_context(sdpa_kernel(getattr(SDPBackend, name if name == "MATH" else f"{name}_ATTENTION")))
        if options.jit_backend != "eager":
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            dynamo = {
                "recompile_limit": GRAPHS_PER_SHAPE * (BUCKETS if options.var_seq_length else 1),
                "fail_on_recompile_limit_hit": True,  # Otherwise the remaining blocks run in eager.
                "suppress_errors": False,
                "optimize_ddp": False,  # It would cut graphs at DDP's buckets.
                "use_lazy_graph_module": "thunder" not in options.jit_backend,  # Thunder trips on them from torch 2.13.
            }
            stack.enter_context(torch._dynamo.config.patch(dynamo))
        if (options.jit_backend != "eager" or options.cuda_graphs) and not options.packing:
            keep_attention_maskless(stack)
        if "thunder" in options.jit_backend:
            keep_attention_in_thunder(stack)
        yield


def keep_attention_maskless(stack: contextlib.ExitStack) -> None:
    """When traced or recorded, transformers 5.17 to 5.27 assume packed rows and build a dense mask.

    That turns flash attention off. Each of our rows is one document, so eager's answers are known beforehand.
    """
    masks = importlib.import_module("transformers.masking_utils")
    stack.enter_context(patch.object(masks, "find_packed_sequence_indices", lambda position_ids: None))
    stack.enter_context(patch.object(masks, "is_torchdynamo_exporting", lambda: False, create=True))
    is_tracing = masks.is_tracing
    stack.enter_context(patch.object(masks, "is_tracing", lambda mask=None: mask is not None and is_tracing(mask)))


def keep_attention_in_thunder(stack: contextlib.ExitStack) -> None:
    """The SDPA of lightning-thunder 0.2.7 takes no `enable_gqa`, so have transformers repeat the KV heads.

    Its splitter tries each operation on the default executors, not on ours. If cuDNN's is installed and fails there,
    attention goes to inductor.
    """
    stack.enter_context(patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False))
    extend = import_thunder().extend
    others = [executor for executor in extend.get_default_executors() if executor.name != "cudnn"]
    stack.enter_context(patch.object(extend, "_default_executors", others))


def skip_hub_kernel_routing(model: nn.Module) -> None:
    """kernels 0.19 sets a global in each attention call, which neither thunder.jit nor a compiled checkpoint can trace.

    The global routes calls to hub kernels, so a module that has none can do without it.
    """
    for module in model.modules():
        slots, forward = vars(module).get("_kernel_funcs", {}), type(module).forward
        routed = slots and "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names
        if routed and not any("forward" in vars(owner) for owner in (module, *slots.values())):
            module.forward = forward.__wrapped__.__get__(module)  # type: ignore[attr-defined]


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def thunder_backend(settings: Json) -> Any:
    """A dynamo backend with its own copies of the settings' lists."""
    return import_thunder().dynamo.ThunderCompiler(**{key: list(value) for key, value in settings.items()})


def split_reason_text(reason: Any) -> str:
    """Why Thunder's splitter gave an operation to inductor."""
    text = re.sub(r" at 0x\w+|, see exception field", "", reason.info)
    return f"{text} ({str(reason.exception).strip().splitlines()[0]})" if reason.exception else text


class Compiler:
    """Compiles functions with one backend, and keeps account of what really ran."""

    def __init__(self, options: Options) -> None:
        self.backend = options.jit_backend
        self.settings = thunder_settings(options) if "thunder" in self.backend else {}
        self.active = False  # Until `compile_ahead`, compiled functions run in eager.
        self.dynamo_graphs = 0
        self.jitted: list[Any] = []  # Every function that went through thunder.jit.
        self.fallbacks: list[str] = []
        self.takes_graphs: Callable[..., Any] | None = None  # A dynamo backend that stands in for ours.

    def compile(self, function: Callable[..., Any], through: Callable[..., Any] = call) -> Callable[..., Any]:
        """Returns a compiled `through(function, ...)`. Under dynamo, like blocks share their graphs."""
        plain = functools.partial(through, function)
        if self.backend == "thunder+jit":
            compiled = import_thunder().jit(lambda *args, **kwargs: function(*args, **kwargs), **self.settings)
            self.jitted.append(compiled)
        else:
            compiled = functools.partial(torch.compile(through, backend=self.compile_graph, dynamic=False), function)
        return lambda *args, **kwargs: (compiled if self.active else plain)(*args, **kwargs)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.dynamo_graphs += 1
        if self.takes_graphs:
            return self.takes_graphs(graph, inputs)
        if self.backend == "inductor":
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)
        backend = thunder_backend(self.settings)
        # Thunder's splitter computes with the real inputs; a checkpoint around the block must not record that.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            compiled = backend(graph, inputs)
        self.jitted += backend.subgraph_infos[0].thunder_compiled_fns
        self.fallbacks += [f"to inductor: {split_reason_text(r)}" for r in backend.subgraph_infos[0].split_reasons]
        return compiled

    def thunder_entries(self) -> list[Any]:
        return [entry for function in self.jitted for entry in function._lc_cs.interpreter_cache]

    def compilations(self) -> int:
        """A count that grows with every compilation, also one inside a Thunder executor."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] + len(self.thunder_entries())

    def describe(self) -> Json:
        if self.backend == "eager":
            return {"graphs": 0, "cache_hits": 0, "executors": ["eager"], "fallbacks": []}
        counters, entries = torch._dynamo.utils.counters, self.thunder_entries()
        traces = [t[-1] for entry in entries for t in (entry.computation_traces, entry.backward_traces) if t]
        ran = {str(line.sym.executor.name) for trace in traces for line in trace.bound_symbols if line.sym.executor}
        if self.backend == "inductor" or any(text.startswith("to inductor") for text in self.fallbacks):
            ran.add("inductor")
        breaks = [f"graph break: {text.strip().splitlines()[0]}" for text in counters["graph_break"]]
        return {
            "graphs": len(entries) if self.backend == "thunder+jit" else self.dynamo_graphs,
            "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
            "executors": sorted(ran - {"python"}),
            "fallbacks": list(dict.fromkeys(self.fallbacks + breaks)),
        }


def checkpoint_and_compile(model: Any, compiler: Compiler, options: Options) -> None:
    """Both replace `forward` on the instance: parameters keep their names, and FSDP2's hooks stay outside the graph."""
    if options.jit_backend != "eager":
        skip_hub_kernel_routing(model)
    whole = options.compile_scope == "model" and options.jit_backend != "eager"
    if whole and options.jit_backend == "thunder+jit":
        whole = False
        compiler.fallbacks.append("to one graph a block: thunder.jit cannot trace a whole transformers model")
    for block in find_blocks(model):
        forward = block.forward
        if options.jit_backend == "inductor" and not whole:
            # Inside the graph, inductor leaves out of the recomputation what the backward pass does not need.
            forward = compiler.compile(forward, call_checkpointed if options.gradient_checkpointing else call)
        else:
            if options.jit_backend != "eager" and not whole:
                forward = compiler.compile(forward)
            if options.gradient_checkpointing:
                forward = functools.partial(call_checkpointed, forward)
        block.forward = forward
    if whole:
        base_of(model).forward = compiler.compile(base_of(model).forward)


# ---- loss.py ---------------------------------------------------------------------------------------------------------
# Loss.


IGNORED = -100  # The label of padding.

CHUNK_TOKENS = 1024


class StockLoss(nn.Module):
    """The model's own mean loss. This is the root for DDP and FSDP2, so the head is gathered while the loss runs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, labels: Tensor, mask: Tensor | None, **packing: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, labels=labels, attention_mask=mask, use_cache=False, **packing).loss


def shape_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float() if scale == 1 else logits.float() * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def chunk_loss(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of some rows of logits, and its gradient."""
    shaped = shape_logits(logits, scale, cap)
    log_p = torch.log_softmax(shaped, dim=1)
    counted = (targets != IGNORED).float()[:, None]
    loss = -(log_p.gather(1, targets.clamp(min=0)[:, None]) * counted).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (log_p.exp() - is_target.float()) * (counted * scale)
    if cap is not None:
        gradient = gradient * (1 - (shaped / cap) ** 2)
    return loss, gradient.to(logits.dtype)


class HeadAndLoss(torch.autograd.Function):
    """The head and the summed loss, a chunk at a time. Gradients are made at once, so no logits are kept or redone."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, loss_of: Any, train: bool
    ) -> Tensor:
        for_hidden, for_weight, for_bias = (train and needed for needed in ctx.needs_input_grad[:3])
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if for_hidden else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if for_weight else None
        d_bias = total.new_zeros(len(weight)) if for_bias else None
        size = math.ceil(len(hidden) / max(2, math.ceil(len(hidden) / CHUNK_TOKENS)))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            loss, d_logits = loss_of(F.linear(hidden[rows], weight, bias), targets[rows])
            total += loss
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[rows])
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del d_logits
        ctx.save_for_backward(d_hidden, None if d_weight is None else d_weight.to(weight.dtype), d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * incoming[0] for saved in ctx.saved_tensors), None, None, None


class ChunkedLoss(nn.Module):
    """The same loss without the full logits: the model runs with a stand-in head, which hands over its input."""

    def __init__(self, model: Any, compiler: Compiler) -> None:
        super().__init__()
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear or "forward" in vars(head):
            self.refuse("its head is not a plain linear layer")
        self.model = model
        self.aux_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        self.scale: float = 1.0
        self.cap: float | None = None
        self.hidden: Tensor | None = None
        self.planted: Tensor | None = None
        self.chunk_loss: Any = chunk_loss if compiler.backend == "eager" else compiler.compile(chunk_loss)
        vars(head)["forward"] = self.stand_in_head

    @staticmethod
    def refuse(reason: str) -> NoReturn:
        raise InputError(f"--loss chunked cannot match this model's own loss: {reason}. Use --loss stock.")

    def stand_in_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        vocabulary = self.model.get_output_embeddings().out_features
        return hidden.new_zeros(len(hidden), 1, vocabulary) if self.planted is None else self.planted.clone()

    def aux_loss(self, output: Any) -> Tensor | float:
        return 0.0 if getattr(output, "aux_loss", None) is None else self.aux_weight * output.aux_loss

    def forward(
        self, input_ids: Tensor, labels: Tensor, mask: Tensor | None, probe: bool = False, **packing: Tensor
    ) -> Tensor:
        if probe:
            return self.probe(input_ids)
        output = self.model(input_ids=input_ids, attention_mask=mask, use_cache=False, **packing)
        hidden, self.hidden, head = self.hidden, None, self.model.get_output_embeddings()
        assert hidden is not None
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        loss_of = functools.partial(self.chunk_loss, scale=self.scale, cap=self.cap)
        total = HeadAndLoss.apply(
            hidden.flatten(0, 1), head.weight, head.bias, targets, loss_of, torch.is_grad_enabled()
        )
        return total / (targets != IGNORED).sum() + self.aux_loss(output)

    def probe(self, ids: Tensor) -> Tensor:
        """Plant known logits, read the scale and soft cap off what the model makes of them, and compare the losses."""
        shape = (*ids.shape, self.model.get_output_embeddings().out_features)
        self.planted = planted = 20 * torch.arange(math.prod(shape), device=ids.device).float().sin().view(shape)
        small, huge = 2.0**-10, 2.0**40
        planted[0, -1, 0], planted[0, -1, 1] = small, huge  # The last position has no target.
        output = self.model(input_ids=ids, labels=ids, use_cache=False)
        hidden, self.hidden, self.planted = self.hidden, None, None
        if hidden is None or hidden.shape[:-1] != ids.shape or output.logits.shape != shape:
            self.refuse("its logits are not one call of its head")
        at_small, at_huge = output.logits[0, -1, :2].tolist()
        self.scale = float(f"{at_small / small:.7g}")
        self.cap = at_huge if at_huge < self.scale * huge / 2 else None
        if not torch.allclose(output.logits.float(), shape_logits(planted, self.scale, self.cap), rtol=1e-5, atol=1e-5):
            self.refuse("it does more to its logits than scale and cap them")
        ours = chunk_loss(planted[0, :-1], ids[0, 1:], self.scale, self.cap)[0] / (ids.shape[1] - 1)
        if not torch.allclose(output.loss.float(), ours + self.aux_loss(output), rtol=1e-5):
            self.refuse("its loss is more than next-token cross-entropy and a router loss")
        return output.loss


# ---- parallel/world.py -----------------------------------------------------------------------------------------------
# World.


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    hosts: Any = None  # A gloo group: the ranks talk through it without waiting for their GPUs.
    patience: timedelta = timedelta(minutes=30)  # torch's own time-outs, which come after the watchdog's.
    meshes: dict[int, Any] = field(default_factory=dict)

    def mesh(self, shards: int) -> Any:
        """The ranks as replicas by shards. Neighbours share a replica, so its gathers can stay inside a node."""
        if shards not in self.meshes:
            replicas = dist.get_world_size() // shards
            shape = {"replica": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
            self.meshes[shards] = dist.device_mesh.init_device_mesh(
                self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
            )
            for group in self.meshes[shards].get_all_groups() if replicas > 1 and self.hosts else ():
                dist.distributed_c10d._set_pg_timeout(self.patience, group)  # A new group has torch's default.
        return self.meshes[shards]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def synchronize(self) -> None:
        """Wait until every rank's device is idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        if self.size > 1:
            dist.barrier(group=self.hosts)


def join_world(options: Options) -> World:
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", local_rank())
        torch.cuda.set_device(device)
    if options.strategy == "auto":
        return World(0, 1, device)
    if options.simulate_world_size:
        fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
        dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=options.simulate_world_size)
        return World(0, 1, device, dist.HashStore())
    wait = timedelta(seconds=options.stall_timeout + 60)
    store, rank, size = next(dist.rendezvous("env://", timeout=wait)) if under_launcher() else (dist.HashStore(), 0, 1)
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # It outlives a restart.
    backend: Json = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=wait, **backend)
    return World(rank, size, device, store, dist.new_group(backend="gloo", timeout=wait) if size > 1 else None, wait)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_host_bytes() -> int:
    """This rank's share of its node's free memory."""
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_bytes(world: World) -> int:
    release_memory()
    world.synchronize()
    if world.device.type == "cuda":
        return min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
    return min(world.gather(free_host_bytes()))


# ---- data/batches.py -------------------------------------------------------------------------------------------------
# Batches.


OPEN_ROWS = 8  # How many rows --packing fills at a time.


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor
    labels: Tensor
    mask: Tensor | None
    lengths: list[int]  # Of its documents.
    share: float | Tensor  # Its targets, over those of the whole step on all ranks.
    packing: dict[str, Tensor] = field(default_factory=dict)  # What tells the model where each document starts.
    filled: Sequence[int] = ()  # The tokens of each row.
    targets: int = 0

    def to(self, device: torch.device) -> Batch:
        def move(tensor: Any) -> Any:
            return tensor if tensor is None else tensor.pin_memory().to(device, non_blocking=True)

        if device.type != "cuda":
            return self
        tensors = {name: move(vars(self)[name]) for name in ("input_ids", "labels", "mask")}
        return replace(self, **tensors, packing={name: move(tensor) for name, tensor in self.packing.items()})


@dataclass(frozen=True)
class Data:
    """One endless sequence of rows, of which each step takes the next global batch, whatever the number of ranks.

    A document is an array of token ids, in which `~id` stands for a token that is not a target.
    """

    options: Options
    vocabulary: int
    lengths: list[int]  # Of the documents. They repeat when they run out.
    documents: list[Any] | None  # None means random tokens.
    widths: list[int]  # A micro-batch is padded to the first that holds it; with none, to its longest row.
    masked: bool  # Padding comes last, where a causal model cannot see it. Only a router loss needs the mask.
    packs: Sequence[list[int]] = ()  # With --packing, the documents of each row.
    most_documents: int = 2  # In a packed row.
    first_step: int = 0  # Where a resumed run goes on.
    first_row: int = 0

    def length(self, document: int) -> int:
        return self.lengths[document % len(self.lengths)]

    def tokens(self, document: int) -> Any:
        if self.documents is not None:
            return self.documents[document % len(self.documents)]
        random = np.random.default_rng([self.options.seed, 0, document])
        return random.integers(self.vocabulary, size=self.length(document))

    def targets(self, document: int) -> int:
        return self.length(document) - 1 if self.documents is None else count_targets(self.tokens(document))

    def members(self, row: int) -> list[int]:
        return self.packs[row % len(self.packs)] if self.packs else [row]

    def rows(self, step: int, steps: int = 1) -> range:
        per_step = rows_per_step(self.options)
        start = self.first_row + (step - self.first_step) * per_step
        return range(start, start + steps * per_step)

    def step(self, step: int, world: World, unpacked: bool = False) -> Iterator[Batch]:
        """This rank's micro-batches. `unpacked` gives each packed document a pass, or for a router loss a row."""
        mbs, rows = self.options.mbs, self.rows(step)
        targets = sum(self.targets(document) for row in rows for document in self.members(row))
        for start in rows[world.rank * mbs :: world.size * mbs]:
            packs = [list(map(self.tokens, self.members(row))) for row in range(start, start + mbs)]
            documents = list(itertools.chain(*packs))
            if self.packs and unpacked:
                for group in [documents] if self.masked else [[document] for document in documents]:
                    yield replace(self, packs=(), widths=[]).collate(group, targets, world.device)
            else:
                yield self.collate(packs if self.packs else documents, targets, world.device)

    def rehearsal(self, width: int, device: torch.device) -> Batch:
        """A full micro-batch that belongs to no step."""
        row = np.arange(width) % self.vocabulary
        return self.collate([[row] if self.packs else row] * self.options.mbs, width * self.options.mbs, device)

    def collate(self, rows: list[Any], step_targets: int, device: torch.device) -> Batch:
        """Each row is a document or, with --packing, a list of them. Labels are not shifted: the loss does that."""
        packs = rows if self.packs else [[row] for row in rows]
        filled, documents = [sum(map(len, pack)) for pack in packs], list(itertools.chain(*packs))
        width = next((width for width in self.widths if width >= max(filled)), max(filled))
        host = torch.zeros((4, len(rows), width), dtype=torch.long)
        (ids, labels, mask, positions), starts = host.numpy(), []
        labels.fill(IGNORED)
        for index, pack in enumerate(packs):
            row, edges = np.concatenate(pack), np.cumsum([0, *map(len, pack)])
            ids[index, : len(row)], labels[index, : len(row)] = np.maximum(row, ~row), np.where(row < 0, IGNORED, row)
            labels[index, edges[1:-1]], mask[index, : len(row)] = IGNORED, 1
            positions[index] = np.arange(width) - np.repeat(edges, np.diff([*edges, width]))
            starts += (index * width + edges).tolist()  # The padding is a document too.
        packing = {"position_ids": host[3]} if self.packs else {}
        if self.packs and uses_varlen(self.options):
            fixed = self.options.jit_backend != "eager" or self.options.cuda_graphs  # Empty documents fix the shapes.
            starts += [len(rows) * width] * max(1, fixed * (len(rows) * (self.most_documents + 1) + 1 - len(starts)))
            packing["cu_seq_lens_q"] = torch.tensor(starts, dtype=torch.int32)
        lengths, targets = list(map(len, documents)), sum(map(count_targets, documents))
        tensors = (host[0], host[1], host[2] if self.masked else None)
        return Batch(*tensors, lengths, targets / step_targets, packing, filled, targets).to(device)


@contextlib.contextmanager
def prefetching(data: Data, world: World) -> Iterator[Callable[[int], list[Batch]]]:
    """Gives a step's batches, while a thread collates the next step's. It leaves CUDA alone, for a graph's sake."""
    host, ahead = replace(world, device=torch.device("cpu")), dict[int, Any]()

    def fetch(step: int) -> list[Batch]:
        batches = ahead.pop(step).result() if step in ahead else data.step(step, host)
        moved = [batch.to(world.device) for batch in batches]
        ahead[step + 1] = pool.submit(lambda: list(data.step(step + 1, host)))
        return moved

    with ThreadPoolExecutor(1) as pool:
        yield fetch


def count_targets(document: Any) -> int:
    return int((document[1:] >= 0).sum())


def pack(lengths: Sequence[int], width: int) -> Iterator[list[int]]:
    """Endless rows of whole documents. Each goes to the fullest of a few open rows that has room for it."""
    rooms, rows = [width] * OPEN_ROWS, [list[int]() for _ in range(OPEN_ROWS)]
    for document, length in enumerate(itertools.cycle(lengths)):
        room, best = min([(room, index) for index, room in enumerate(rooms) if room >= length] or [(0, -1)])
        if best < 0:
            room, best = width, rooms.index(min(rooms))
            yield rows[best]
            rows[best] = []
        rooms[best] = room - length
        rows[best].append(document)


# ---- parallel/sharding.py --------------------------------------------------------------------------------------------
# Sharding.


DDP_BUCKET_BYTES = 25 * 2**20


class Echo:
    """Stands in for FSDP2's collectives on a simulated rank.

    Every other rank's shard is taken to equal this one's. The fake group alone may leave zeros or NaNs in the
    gathered weights, and those run at another speed.
    """

    def allocate(self, size: Sequence[int], **how: Any) -> Tensor:
        return torch.empty(*size, **how)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if len(output_tensor) < len(input_tensor):
            output_tensor.copy_(input_tensor[: len(output_tensor)])
            return
        done = len(input_tensor)  # Rank 0's input is the start of its output.
        while more := min(done, len(output_tensor) - done):  # Contiguous copies are the cheapest.
            output_tensor[done : done + more] = output_tensor[:more]
            done += more


def keeps_base(options: Options) -> bool:
    return options.no_reshard_after_forward and options.method != "full"


def shard(root: Any, blocks: list[Any], world: World, options: Options | None = None) -> None:
    """One group for each block, and one for the rest, so that a tied embedding and head share theirs.

    Where the frozen base stays gathered, the adapters are a group apart, which each step gathers anew.
    """
    o = options or Options(strategy="fsdp2", devices=world.size)
    how: Json = {"mesh": world.mesh(shard_count(o))}
    how["mp_policy"] = MixedPrecisionPolicy(reduce_dtype=getattr(torch, o.reduce_dtype))
    if o.cpu_offload:
        how["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    if o.no_reshard_after_forward:
        how["reshard_after_forward"] = False
    weights = [weight for block in blocks for weight in block.parameters()]
    if len(set(weights)) < len(weights):
        raise InputError("This model's blocks share weights, which FSDP2 cannot put in two groups. Use --strategy ddp.")
    groups, adapters = list(blocks), None
    if keeps_base(o):
        groups, adapters = [*blocks, root.model], {p for p in root.parameters() if p.requires_grad}
        root.adapters = nn.ModuleList(m for m in root.modules() if adapters.intersection(m.parameters(recurse=False)))
    for module in groups:
        fully_shard(module, ignored_params=adapters, **how)
        module.set_reshard_after_backward(not keeps_base(o), recurse=False)
    fully_shard(root, **how)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][: o.prefetch])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][: o.prefetch])
    for module in (*groups, root) if o.simulate_world_size else ():
        module.set_custom_all_gather(Echo())
        module.set_custom_reduce_scatter(Echo())


def reduce_in_slices(dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """A DDP hook that takes the mean of a bucket in another dtype than its gradients', beside the backward pass.

    The first step has every gradient in one bucket, so a whole copy would take as much memory as Adam's state.
    """
    devices, length = torch.get_device_module(device), DDP_BUCKET_BYTES // dtype.itemsize
    stream = devices.Stream()

    def hook(_state: None, bucket: Any) -> Any:
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            for part in bucket.buffer().split(length):
                dist.all_reduce(share := part.to(dtype).div_(dist.get_world_size()))
                part.copy_(share)
            done: Any = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
            done.set_result(bucket.buffer())  # DDP's stream waits for this one's work up to here.
        return done

    hook.__annotations__.clear()  # DDP compares them with classes, and here they are text.
    return hook


def replicate(root: nn.Module, options: Options, world: World) -> Any:
    ddp = DistributedDataParallel(root, init_sync=False, gradient_as_bucket_view=True)  # The ranks' weights are alike.
    ddp.broadcast_buffers = False  # The argument's name depends on the torch version.
    dtype = getattr(torch, options.reduce_dtype)
    if options.devices > 1 and any(p.dtype != dtype for p in root.parameters() if p.requires_grad):
        ddp.register_comm_hook(None, reduce_in_slices(dtype, world.device))
    return ddp


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: DTensor) -> slice:
    mesh = tensor.device_mesh
    start = math.ceil(len(tensor) / mesh.size(-1)) * mesh.get_local_rank(mesh.ndim - 1)
    return slice(start, start + len(tensor.to_local()))


def fill(target: Tensor, whole: Any) -> None:
    """Copy this rank's rows of `whole`, which is a tensor or a lazy slice of a file."""
    if not isinstance(target, DTensor):
        target.copy_(whole[...])
    elif len(target.to_local()):
        target.to_local().copy_(whole[own_rows(target)])


def unsharded(tensor: Tensor) -> Tensor:
    """Not `full_tensor`: gloo's worker threads race after its coalesced gather, and now and then corrupt the heap."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
    whole[own_rows(tensor)] = tensor.to_local()
    dist.all_reduce(whole, group=mesh.get_group(mesh.ndim - 1))
    return whole


# ---- model/weights.py ------------------------------------------------------------------------------------------------
# Weights.


Recipe = Callable[[Callable[[str, str], Any]], Any]  # Makes a tensor, given a way to read a key from a file.


@dataclass(frozen=True)
class Plan:
    """Everything that a model is built from."""

    options: Options
    config: Config
    checkpoint: dict[str, Recipe] | None


def seed_for(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:7], "big")


def skeleton(config: Config, options: Options) -> Any:
    """A plain copy of the model with only its matrices on the meta device.

    Its buffers and vectors, rotary frequencies among them, are real and as the model's own code leaves them.
    """

    def matrices_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta")) if parameter.ndim > 1 and not parameter.is_meta else None

    torch.manual_seed(seed_for(options.seed, "skeleton"))
    with nn.modules.module.register_module_parameter_registration_hook(matrices_to_meta):
        return construct(config, options)


def random_weights(plain: Any, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Run the model's own initialiser on a skeleton, a block at a time, and yield whole tensors.

    Every rank draws the same values and keeps its rows, so the weights do not depend on the sharding.
    """
    units = [list(block.modules()) for block in find_blocks(plain)]
    in_blocks = set(itertools.chain(*units))
    rest = [module for module in plain.modules() if module not in in_blocks]
    idle = idle_modules(plain)
    paths = {module: f"{path}." if path else "" for path, module in plain.named_modules()}
    for module in in_blocks:
        module._is_hf_initialized = True  # type: ignore[assignment]
    for index, unit in enumerate([rest, *units]):
        for module in unit:
            module._apply(lambda t: torch.full_like(t, math.nan, device=device) if t.is_meta else t.to(device), False)
        for module in (*unit, *rest):  # A module's initialiser may also reach into the blocks below it.
            module._is_hf_initialized = False
        torch.manual_seed(seed_for(seed, f"unit {index}"))
        plain.initialize_weights()
        for module in unit:
            for name, tensor in module.named_parameters(recurse=False):
                if module in idle:
                    tensor.nan_to_num_()
                elif tensor.isnan().any():
                    raise InputError(
                        f"This model's initialiser leaves {paths[module]}{name} unset. Use --load-weights."
                    )
                yield paths[module] + name, tensor
            module._apply(lambda t: t.to("meta") if isinstance(t, nn.Parameter) else t, False)


def read_pickled(file: str) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # A cut-off pickle can fail in any way.
        cause = "holds more than tensors" if "GLOBAL" in str(error) else f"is damaged ({first_line(error)})"
        raise InputError(f"{file} {cause}. Fetch it again, or convert it to safetensors.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} is not a plain state dict. Save the model with save_pretrained.")
    return tensors


def list_stored(options: Options) -> dict[str, tuple[str, Tensor]]:
    """Each key of the checkpoint, with its file and a meta tensor of its shape. No values are read."""
    home, stored = model_home(options), {}
    fetch = functools.partial(transformers.utils.cached_file, home)
    try:
        for name in itertools.product(("model.safetensors", "pytorch_model.bin"), (".index.json", "")):
            if first := fetch("".join(name), _raise_exceptions_for_missing_entries=False):
                break
        else:
            raise InputError(f"Cannot read safetensors or .bin weights: {home} has none. Drop --load-weights.")
        names = set(json.loads(Path(first).read_text())["weight_map"].values()) if name[1] else {name[0]}
        for file in [str(fetch(name)) for name in sorted(names)]:
            if file.endswith(".safetensors"):
                with safetensors.safe_open(file, "pt") as reader:
                    shapes = {key: reader.get_slice(key).get_shape() for key in reader.keys()}  # noqa: SIM118
            else:
                shapes = {key: tensor.shape for key, tensor in read_pickled(file).items()}
            stored.update({key: (file, torch.empty(shape, device="meta")) for key, shape in shapes.items()})
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = explain_source_error(error)
        raise InputError(f"Cannot read safetensors or .bin weights of {options.model}: {cause}") from error
    return stored


def follow_conversions(plain: Any, stored: dict[str, tuple[str, Tensor]]) -> dict[str, tuple[Recipe, Tensor]]:
    """For each of the model's names, its recipe and a meta tensor, by the renamings and mergers of transformers."""
    loading, rules = core_model_loading, conversion_mapping.get_model_conversion_mapping(plain)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix, sources = plain.state_dict(), plain.base_model_prefix, dict[str, list[tuple[str, Any]]]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        name, pattern = (key, None) if name not in wanted and key in wanted else (name, pattern)
        if name in wanted:
            sources.setdefault(name, []).append((key, pattern))

    def convert(name: str, read: Any) -> Json:
        key, pattern = sources[name][0]
        if pattern is None:
            return {name: read(stored[key][0], key)}
        converter = copy.deepcopy(converter_of[pattern])
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, read(stored[key][0], key)[...])
        made = converter.convert(name, model=plain, config=plain.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    found: Json = {}
    for name in sources:
        try:
            for target, meta in convert(name, lambda _, key: stored[key][1]).items():
                found[target] = (lambda read, name=name, target=target: convert(name, read)[target], meta)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"The checkpoint's parts of {name} are missing or misshapen ({first_line(error)}). Fetch it again."
            ) from error
    return found


def find_checkpoint(model: Any, options: Options) -> dict[str, Recipe]:
    """A recipe for each tensor that the model saves."""
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"{options.model} is quantised. --load-weights needs a checkpoint in a float format.")
    with torch.device("meta"):
        plain = type(base_of(model))(copy.deepcopy(model.config))
    offered, aliases, found = follow_conversions(plain, list_stored(options)), dict[Tensor, list[str]](), {}
    for name, tensor in plain.state_dict(keep_vars=True).items():
        aliases.setdefault(tensor, []).append(name)
    for tensor, tied in aliases.items():
        if not (recipes := {name: offered[name][0] for name in tied if name in offered}):
            raise InputError(
                f"The checkpoint has no {tied[0]}. It is incomplete, or has fewer layers than this run. "
                "Without --load-weights, the weights are random."
            )
        if (shape := offered[next(iter(recipes))][1].shape) != tensor.shape:
            raise InputError(
                f"The model needs {tied[0]} {list(tensor.shape)}, and the checkpoint has {list(shape)}. "
                "Check the config, or drop --load-weights."
            )
        if len(recipes) > 1:
            one, *others = (whole[...] for _, whole in stored_weights(recipes))
            if not all(torch.equal(one, other) for other in others):
                raise InputError(
                    f"The config ties {' and '.join(recipes)}, but they differ in the checkpoint. "
                    "Set tie_word_embeddings to false in its config.json."
                )
        found[tied[0]] = next(iter(recipes.values()))
    return found


def stored_weights(found: dict[str, Recipe]) -> Iterator[tuple[str, Any]]:
    """Lazy slices, unless converted. Safetensors are mapped anew for each, so that the pages read do not pile up."""
    pickled = functools.lru_cache(1)(read_pickled)

    def read(file: str, key: str) -> Any:
        return safetensors.safe_open(file, "pt").get_slice(key) if file.endswith(".safetensors") else pickled(file)[key]

    return ((name, recipe(read)) for name, recipe in found.items())


def adapter_weight(name: str, like: Tensor, seed: int, nonzero: bool, device: torch.device | None = None) -> Tensor:
    """peft's initial values. `nonzero` also fills the half that starts at zero and hides the other's gradient."""
    whole = torch.zeros(like.shape, device=device or like.device)
    generator = torch.Generator(whole.device).manual_seed(seed_for(seed, name))
    if ".lora_A" in name:
        return nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
    if ".lora_embedding_B" in name:
        return whole.normal_(generator=generator)
    return whole.normal_(std=0.02, generator=generator) if nonzero else whole


@torch.no_grad()
def materialise(model: Any, plan: Plan, device: torch.device, nonzero_adapters: bool) -> None:
    """Give every meta tensor memory and its value. One that nothing fills is an error."""
    options, plain, empty = plan.options, skeleton(plan.config, plan.options), {}
    offloaded = options.cpu_offload and any(isinstance(parameter, DTensor) for parameter in model.parameters())
    for name, parameter in model.named_parameters():
        if parameter.is_meta:  # Swapping keeps the object, and with it any tie.
            home = "cpu" if offloaded else device
            real = nn.Parameter(torch.empty_like(parameter, device=home), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
            if is_adapter(name):
                fill(parameter, adapter_weight(name, parameter, options.seed, nonzero_adapters, device))
            else:
                empty[base_name(name)] = parameter
    buffers, saved = dict(plain.named_buffers(remove_duplicate=False)), {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, leaf = name.rpartition(".")
        if buffer.is_meta and base_name(name) not in buffers:
            empty[name] = buffer
            continue
        saved[base_name(name)] = (buffers[base_name(name)] if buffer.is_meta else buffer).to(device)
        setattr(model.get_submodule(path), leaf, saved[base_name(name)])
    weights = stored_weights(plan.checkpoint) if plan.checkpoint else random_weights(plain, options.seed, device)
    if options.fp8:
        weights = load_addon("fp8", "--fp8").quantised(weights, set(empty), device)
    four_bit = {f"{base_name(path)}.weight": m for path, m in model.named_modules() if hasattr(m, "to_nf4")}
    for name, whole in weights:
        if layer := four_bit.get(name):
            rows = own_rows(layer.codes) if isinstance(layer.codes, DTensor) else slice(None)
            for leaf, part in layer.to_nf4(whole, rows, device).items():
                local(empty.pop(name.removesuffix("weight") + leaf)).copy_(part)
        elif (target := empty.pop(name, saved.get(name))) is not None:
            fill(target, whole)
    if empty:
        raise InputError(f"Nothing gives {next(iter(empty))} a value. If --kernels adds it, do so in its after_load.")
    if not offloaded:
        model.to(device)  # FSDP2 pads its shards again here, or else in its first pass.


# ---- model/kernels.py ------------------------------------------------------------------------------------------------
# Kernels.


def find_kernels(spec: str, load: bool = True) -> Any:
    """The --kernels function. Without `load`, only look for its package, whose import may already patch classes."""
    if spec == "stock":
        return None
    if spec in KERNEL_ADDONS:
        return load_addon(spec, f"--kernels {spec}").apply
    module, _, function = spec.partition(":")
    try:
        with patch.object(sys, "path", [*sys.path, os.getcwd()]):
            if not load and importlib.util.find_spec(module.partition(".")[0]):
                return None
            found = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        remedy = "Drop the .py" if module.endswith(".py") else "Install it, or put it on PYTHONPATH"
        raise InputError(f"Cannot load --kernels {spec}: {error}. {remedy}.") from error
    if not callable(found):
        raise InputError(f"--kernels {spec} is a {type(found).__name__}. Name a function that takes the model.")
    return found


def apply_kernels(model: Any, options: Options) -> list[str]:
    """Let qlora, --packing and --kernels change the meta model. Returns what --kernels says it changed."""
    changes = []
    quantised(model, options)
    if uses_varlen(options):
        use_varlen_attention(model, options)
    if kernels := find_kernels(options.kernels):
        loss_is_idle = options.kernels == "fused" and (options.forward_only or options.loss == "chunked")
        try:
            changes = kernels(model, loss=False) if loss_is_idle else kernels(model)
        except ValueError as error:
            if options.kernels not in KERNEL_ADDONS:
                raise
            raise InputError(f"--kernels {options.kernels} does not suit. {error}. Use --kernels stock.") from error
        if not isinstance(changes, list) or not changes:
            raise InputError(
                f"--kernels {options.kernels} returned {changes!r:.60}, so this run would be stock under another name. "
                "It must change the model in place, and return a list of what it changed."
            )
    strays = [name for name, p in model.named_parameters() if p.requires_grad and not is_adapter(name)]
    if options.method != "full" and strays:
        raise InputError(f"{strays[0]} is trainable, but is not an adapter. Freeze it, or use --method full.")
    return [str(change) for change in changes]


# ---- trainer.py ------------------------------------------------------------------------------------------------------
# Trainer.


@dataclass(frozen=True)
class Trainer:
    model: Any
    root: Any  # Takes a batch's tensors and returns its mean loss.
    compiler: Compiler
    kernel_changes: list[str]
    offloader: Any = None
    span: Callable[[str], Any] = contextlib.nullcontext  # Marks a step or a phase for a profiler.

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def reshard(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def assemble(model: Any, changes: list[str], options: Options, world: World) -> Trainer:
    """All that is done to a model after its kernels, and before its weights have values."""
    compiler, offloader = Compiler(options), None
    checkpoint_and_compile(model, compiler, options)
    if options.activation_offload:
        offloader = load_addon("activation_offload", "--activation-offload").Offloader(find_blocks(model))
    root: Any = ChunkedLoss(model, compiler) if options.loss == "chunked" else StockLoss(model)
    if options.strategy == "fsdp2":
        shard(root, find_blocks(model), world, options)
    return Trainer(model, root, compiler, changes, offloader)


@torch.no_grad()
def require_next_token_loss(trainer: Trainer, device: torch.device) -> None:
    """For a model with a loss of its own making: the first label of a row must count for nothing."""
    ids = torch.arange(3, 5, device=device)[None]
    losses = [trainer.root(ids, torch.tensor([[first, 4]], device=device), None) for first in (3, IGNORED)]
    trainer.reshard()
    if not torch.allclose(losses[0], losses[1], rtol=1e-4):
        raise InputError("This model does not shift its labels, so its loss is not next-token loss. Choose another.")


def build_trainer(plan: Plan, world: World, nonzero_adapters: bool = False) -> Trainer:
    """From a config to a model that is ready to train. Build and use it inside `compiler_settings`."""
    options, model = plan.options, meta_model(plan.config, plan.options)
    trainer = assemble(model, apply_kernels(model, options), options, world)
    materialise(model, plan, world.device, nonzero_adapters)
    if after_load := getattr(find_kernels(options.kernels), "after_load", None):
        after_load(model)
    if options.loss == "chunked":
        ids = torch.arange(min(8, options.seq_length), device=world.device)[None]
        with torch.no_grad():
            trainer.root(ids, ids, None, probe=True)
        trainer.reshard()
    elif "self.loss_function" not in code_of(base_of(model).__class__):
        model.eval()
        require_next_token_loss(trainer, world.device)
        model.train(not options.forward_only)
    if options.strategy == "ddp" and not options.forward_only:
        return replace(trainer, root=replicate(trainer.root, options, world))
    return trainer


def forward_backward(trainer: Trainer, batch: Batch, last: bool, options: Options) -> Tensor:
    """Accumulate one micro-batch's gradients. Returns its part of the step's loss."""
    root = trainer.root
    if isinstance(root, FSDPModule):  # Holding back a full fine-tune's gradients would leave them unsharded.
        root.set_requires_gradient_sync(last or options.method == "full")
        if shard_count(options) < job_size(options):
            root.set_requires_all_reduce(last)
        if options.no_reshard_after_forward:
            root.set_reshard_after_backward(last, recurse=not keeps_base(options))
    hold_back = root.no_sync() if isinstance(root, DistributedDataParallel) and not last else contextlib.nullcontext()
    with hold_back, torch.set_grad_enabled(not options.forward_only):
        with trainer.span("forward"):
            loss = root(batch.input_ids, batch.labels, batch.mask, **batch.packing).float() * batch.share
        if not options.forward_only:
            with trainer.span("backward"):
                (loss * options.devices).backward()  # DDP and FSDP2 divide by the number of ranks.
    return loss.detach()


def require_gradients(trainer: Trainer) -> None:
    if idle := [name for name, parameter in trainer.trainable().items() if parameter.grad is None]:
        raise InputError(
            f"{len(idle)} trainable tensor(s) got no gradient, first {base_name(idle[0])}. The model does not call "
            "that layer, or --kernels cuts the graph. Choose --lora-targets among the layers that run."
        )


# ---- warmup.py -------------------------------------------------------------------------------------------------------
# Warmup.


def require_separate_documents(trainer: Trainer, data: Data, world: World) -> None:
    """The second document of a row must start as it would alone, and send no gradient at all to the first."""
    model, text, seen = trainer.model, trainer.model.config.get_text_config(), list[Tensor]()
    size = max(2, min(4, data.options.seq_length // 2))
    first, second = (np.arange(start, start + size) % data.vocabulary for start in (3, 11))
    probe = replace(data, widths=[2 * size])
    packed, alone = (probe.collate([row], size, world.device) for row in ([~first, second], [second]))

    def keep(_block: nn.Module, inputs: Any, named: Json) -> None:
        seen.append(inputs[0] if inputs else named["hidden_states"])
        seen[-1].requires_grad_().retain_grad()

    hook = find_blocks(model)[0].register_forward_pre_hook(keep, with_kwargs=True, prepend=True)
    routers = patch.object(text, "output_router_logits", False, create=True)  # Their loss joins all tokens.
    with hook, routers, torch.enable_grad():
        model.eval()
        try:
            trainer.root(packed.input_ids, packed.labels, packed.mask, **packed.packing).backward()
        except ValueError as error:
            raise InputError(f"This model cannot run packed rows: {first_line(error)}. Drop --packing.") from error
        with torch.no_grad():
            trainer.root(alone.input_ids, alone.labels, alone.mask)
    trainer.reshard()  # The gradients are on the shards.
    model.train(not data.options.forward_only).zero_grad()
    beside, apart = seen[0][0], seen[-1][0]
    if seen[0].grad is None or seen[0].grad[0, :size].any():
        raise InputError(
            f"{type(base_of(model)).__name__} lets a document see the one before it, as recurrent and convolution "
            "layers do, and attention that ignores position ids. Use --var-seq-length instead of --packing."
        )
    if not torch.allclose(beside[size:], apart[:size], rtol=0.01, atol=1e-5):
        raise InputError("This model's positions do not start anew with each document. Drop --packing.")


def compile_ahead(trainer: Trainer, data: Data, world: World) -> float:
    """Compile for every width that the run will meet. Returns the seconds by which first passes outlast repeats."""
    options, compiler, seconds = data.options, trainer.compiler, 0.0
    if options.packing:
        require_separate_documents(trainer, data, world)
    if options.jit_backend == "eager" and options.kernels not in KERNEL_ADDONS and not options.fp8:  # These use Triton.
        return seconds
    compiler.active, progress = True, []

    def note_progress(*_: Any) -> None:
        progress.append(len(compiler.thunder_entries()) if compiler.settings else compiler.dynamo_graphs)

    for width, sign in itertools.product(reversed(data.widths), (1, -1)):
        batch = data.rehearsal(width, world.device)
        world.synchronize()
        start = time.perf_counter()
        try:
            with trainer.model.register_forward_hook(note_progress):  # Before a chunked loss adds graphs of its own.
                forward_backward(trainer, batch, True, options)
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise CompileError(
                f"dynamo reached its recompile limit after {compiler.dynamo_graphs} graphs, so some blocks would run "
                "in eager. TORCH_LOGS=recompiles shows how they differ. Try --compile-scope model."
            ) from error
        world.synchronize()
        seconds += sign * (time.perf_counter() - start)
        if options.jit_backend != "eager" and not progress[0]:
            raise CompileError(
                f"--jit-backend {options.jit_backend} compiled nothing, so this run would be eager under another name. "
                "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE; TORCH_LOGS=graph_breaks shows other causes."
            )
        if not options.forward_only:
            require_gradients(trainer)
        trainer.model.zero_grad()
    return max(seconds, 0.0)


def warm_lengths(trainer: Trainer, data: Data, world: World) -> float:
    """One pass at each unpadded length that the timed steps will meet. Returns the seconds taken.

    cuDNN builds an attention plan for every new length, which can take longer than the step.
    """
    o, start = data.options, time.perf_counter()
    rows = data.rows(data.first_step, o.max_steps - data.first_step)[o.skip_iters * rows_per_step(o) :]
    firsts = rows[world.rank * o.mbs :: world.size * o.mbs]
    widths = sorted({max(map(data.length, range(first, first + o.mbs))) for first in firsts}, reverse=True)
    passes = max(world.gather(len(widths)))  # A pass may communicate, so every rank makes as many.
    logger.info(f"Warming up {passes} length(s)")
    for width in itertools.islice(itertools.cycle(widths), passes):
        forward_backward(trainer, data.rehearsal(width, world.device), True, o)
        if not o.forward_only:
            require_gradients(trainer)
        trainer.model.zero_grad()
    world.synchronize()
    return time.perf_counter() - start


# ---- check.py --------------------------------------------------------------------------------------------------------
# Check.


FLOAT32_TOLERANCE = 1e-4

NF4_LOSS_TOLERANCE = 0.25  # Against the weights before they were rounded to four bits.

FP8_LEEWAY = 16  # Times the bounds of bfloat16, which has four more bits.

FP8_TOLERANCE = 0.75  # The most that it may come to. A gradient that is missing has an error of 1.

FP8_LAYERS = 2  # That are held to those bounds. Over many, FP8's own rounding grows until it would hide a fault.


@dataclass(frozen=True)
class Outcome:
    """The first step's loss, and its whole gradients or, with no backward pass, the last block's output."""

    loss: float
    tensors: dict[str, Tensor]
    token_losses: Tensor | None = None
    compile_seconds: float = 0.0


def watch_last_block(model: Any, options: Options) -> dict[str, Tensor]:
    """Errors cancel in a mean loss, so a check with no gradients needs something more to compare."""
    seen = {}

    def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
        seen["the last block's output"] = (output[0] if isinstance(output, tuple) else output).clone()

    if options.forward_only:
        find_blocks(model)[-1].register_forward_hook(keep)
    return seen


def real_tokens(seen: dict[str, Tensor], batch: Batch) -> list[Tensor]:
    """The rows of what `watch_last_block` saw, without their padding."""
    return [row[:count] for output in seen.values() for row, count in zip(output, batch.filled, strict=True)]


def chosen_outcome(plan: Plan, data: Data, world: World) -> Outcome:
    options = plan.options
    with compiler_settings(options):
        trainer = build_trainer(plan, world, nonzero_adapters=True)
        for module in trainer.model.modules() if options.lora_dropout else ():
            if isinstance(module, nn.Dropout):
                vars(module)["forward"] = lambda x: x
        tensors = watch_last_block(trainer.model, options)
        seconds = compile_ahead(trainer, data, world)
        batches, loss, outputs = list(data.step(0, world)), 0.0, []
        for batch in batches:
            loss += forward_backward(trainer, batch, batch is batches[-1], options).item()
            outputs += real_tokens(tensors, batch)
        tensors = {name: torch.cat(outputs) for name in tensors}
    if not options.forward_only:
        require_gradients(trainer)
        found: Json = {name: parameter.grad for name, parameter in trainer.trainable().items()}
        tensors = {name: unsharded(gradient) for name, gradient in found.items()}
    return Outcome(sum(world.gather(loss)), tensors, compile_seconds=max(world.gather(seconds)))


def stock_outcome(plan: Plan, data: Data, world: World, in_float32: bool) -> Outcome:
    """The same from the stock model in eager, unsharded. It recomputes blocks, which changes no value, to fit."""
    release_memory()
    plan = replace(plan, options=altered(plan.options, fp8=False))
    if plan.options.attn_implementation not in ("eager", "sdpa"):  # None is transformers' own choice of those two.
        plan = replace(plan, options=altered(plan.options, attn_implementation=None))
    model, train = meta_model(plan.config, plan.options), not plan.options.forward_only
    materialise(model, plan, world.device, nonzero_adapters=True)
    if plan.options.method == "qlora":
        load_addon("quantise", "--method qlora").round_weights(model)
    if in_float32:
        model.float()
    for block in find_blocks(model):
        block.forward = functools.partial(call_checkpointed, block.forward)
    loss, token_losses, outputs, seen = 0.0, [], [], watch_last_block(model, plan.options)
    for batch in data.step(0, world, unpacked=True):
        with torch.set_grad_enabled(train):
            output = model(input_ids=batch.input_ids, labels=batch.labels, attention_mask=batch.mask, use_cache=False)
        for logits, labels, length in zip(output.logits.detach(), batch.labels, batch.lengths, strict=True):
            token_losses.append(F.cross_entropy(logits[: length - 1].float(), labels[1:length], reduction="none"))
        outputs += real_tokens(seen, batch)
        part = output.loss.float() * batch.share
        del output, logits
        if train:
            part.backward()
        loss += part.item()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    for gradient in gradients.values() if world.size > 1 else ():
        dist.all_reduce(gradient)
    tensors = gradients | {name: torch.cat(outputs) for name in seen}
    return Outcome(sum(world.gather(loss)), tensors, torch.cat(world.gather(torch.cat(token_losses).cpu())))


def tensor_errors(found: Outcome, reference: Outcome) -> dict[str, float]:
    """Relative L2 errors. A gradient that is only rounding noise is measured against 1/1000 of the median one."""
    norms = {name: tensor.float().norm().item() for name, tensor in reference.tensors.items()}
    floor = max(1e-3 * statistics.median(norms.values()), sys.float_info.min)
    errors = {}
    for name, tensor in reference.tensors.items():
        distance = (found.tensors[name].float() - tensor).norm().item() if name in found.tensors else math.inf
        errors[name] = distance / max(norms[name], floor) if math.isfinite(distance) else math.inf
    return errors


def layers_that_fit(plan: Plan, free: int) -> int:
    """How many layers the float32 reference can have, by a generous estimate."""
    model, options, text = meta_model(plan.config, plan.options), plan.options, plan.config.get_text_config()

    def floats(module: nn.Module) -> int:  # The three outcomes each hold a gradient.
        return sum(parameter.numel() * (4 if parameter.requires_grad else 1) for parameter in module.parameters())

    blocks, tokens = [floats(block) for block in find_blocks(model)], options.mbs * options.seq_length
    scores = getattr(text, "num_attention_heads", 0) * options.seq_length
    fixed = floats(model) - sum(blocks) + tokens * (max(4 * text.vocab_size, 4 * scores) + 64 * text.hidden_size)
    fitting = (0.85 * free / 4 - fixed) // (max(blocks) + tokens * text.hidden_size)
    return int(min(max(fitting, 1), text.num_hidden_layers))


def without_dropout(config: Config) -> Config:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, float) and re.search("drop|jitter", key):
            setattr(text, key, 0.0)
    return config


def bfloat16_bounds(stock: Outcome, reference: Outcome) -> tuple[float, dict[str, float]]:
    """Twice stock's own errors. That of its mean loss can cancel by luck, so the tokens' losses count too."""
    assert stock.token_losses is not None and reference.token_losses is not None
    spread = ((stock.token_losses - reference.token_losses).norm() / reference.token_losses.norm()).item()
    bounds = {name: max(2 * error, FLOAT32_TOLERANCE) for name, error in tensor_errors(stock, reference).items()}
    return max(2 * spread, 2 * abs(stock.loss / reference.loss - 1), FLOAT32_TOLERANCE), bounds


def rounding_errors(plan: Plan, data: Data, world: World, rounded: Outcome) -> Json:
    """What NF4 itself costs. The rest of the check holds the run to a reference that has the same rounded weights."""
    exact = stock_outcome(replace(plan, options=altered(plan.options, method="lora")), data, world, in_float32=True)
    median = statistics.median(tensor_errors(rounded, exact).values())
    return {"loss_error": abs(rounded.loss / exact.loss - 1), "loss_bound": NF4_LOSS_TOLERANCE, "median_error": median}


def fp8_errors(chosen: Outcome, stock: Outcome, layers: int, report: Report) -> Json:
    """What FP8 itself costs, against stock bfloat16."""
    errors = tensor_errors(chosen, stock).values()
    if (median := statistics.median(errors)) > 0.25:
        report.warn(
            "fp8_far_off",
            f"Over {layers} layers, --fp8 puts the median tensor {median:.0%} off. Before you train with it, compare "
            "loss curves with and without it, on the real weights and data.",
        )
    found = {"median_tensor_error": median, "worst_tensor_error": max(errors), "layers": layers}
    return {"loss_error": abs(chosen.loss / stock.loss - 1), **found}


def run_check(plan: Plan, data: Data, world: World, report: Report) -> Json:
    """Compare the chosen path with stock eager in float32, on models of their own that are gone before the timing."""
    start, layers, dropout = time.perf_counter(), layers_that_fit(plan, free_bytes(world)), plan.options.lora_dropout
    options = altered(plan.options, lora_dropout=0.0, grad_acc_steps=min(2, plan.options.grad_acc_steps))
    if layers < (all_layers := plan.config.get_text_config().num_hidden_layers):
        report.warn(
            "check_fewer_layers",
            f"The float32 reference does not fit, so the check covers {layers} of {all_layers} layers. "
            "A smaller --mbs or --seq-length leaves room for more.",
        )
    plan = Plan(options, without_dropout(with_layers(plan.config, layers)), plan.checkpoint)
    data = replace(data, options=options, first_step=0, first_row=0)
    report.enter("the check's reference")  # It comes first, because --kernels may patch transformers' classes.
    deep_config, depth = plan.config, layers
    if options.fp8:
        deep_stock, layers = stock_outcome(plan, data, world, in_float32=False), min(layers, FP8_LAYERS)
        plan = replace(plan, config=with_layers(plan.config, layers))
    reference = stock_outcome(plan, data, world, in_float32=True)
    loss_bound, bounds = FLOAT32_TOLERANCE, dict.fromkeys(reference.tensors, FLOAT32_TOLERANCE)
    if "bfloat16" in (options.dtype, options.adapter_dtype):
        loss_bound, bounds = bfloat16_bounds(stock_outcome(plan, data, world, in_float32=False), reference)
    rounding = rounding_errors(plan, data, world, reference) if options.method == "qlora" else None
    if loose := [name for name, bound in bounds.items() if bound > 0.5]:
        report.warn(
            "check_loose",
            f"Stock bfloat16 is itself over 25% off in {len(loose)} tensor(s), first {base_name(loose[0])}, so the "
            "check says little about them. Check with --dtype float32 too.",
        )
    if options.fp8:
        loss_bound *= FP8_LEEWAY
        bounds = {name: min(FP8_LEEWAY * bound, FP8_TOLERANCE) for name, bound in bounds.items()}
    release_memory()
    report.enter("the check")
    if options.kernels == "fused":  # Dropout chooses their route, so it stays, and `chosen_outcome` makes it idle.
        plan = replace(plan, options=altered(options, lora_dropout=dropout))
    chosen = chosen_outcome(plan, data, world)
    fp8 = None
    if options.fp8:
        release_memory()
        deep = chosen_outcome(replace(plan, config=deep_config), data, world) if depth > layers else chosen
        fp8 = fp8_errors(deep, deep_stock, depth, report)
    torch.compiler.reset()
    errors, loss_error = tensor_errors(chosen, reference), abs(chosen.loss - reference.loss) / abs(reference.loss)
    worst = max(errors, key=lambda name: errors[name] / bounds[name])
    kind = "output" if options.forward_only else "gradient"
    passed = loss_error <= loss_bound < math.inf and all(errors[name] <= bounds[name] < math.inf for name in errors)
    passed = passed and (rounding is None or rounding["loss_error"] <= rounding["loss_bound"])
    check: Json = {"passed": passed, "loss_error": loss_error, "loss_bound": loss_bound, "nf4": rounding, "fp8": fp8}
    check |= dict.fromkeys(["gradient_error", "gradient_bound", "output_error", "output_bound"])
    check |= {f"{kind}_error": errors[worst], f"{kind}_bound": bounds[worst], "worst_tensor": base_name(worst)}
    check |= {"layers": layers, "seconds": time.perf_counter() - start, "compile_seconds": chosen.compile_seconds}
    return min(world.gather(check), key=lambda check: check["passed"])


# ---- provenance.py ---------------------------------------------------------------------------------------------------
# Provenance.


def source_hash(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def own_kernels_hash(spec: str) -> dict[str, str]:
    """Of the module or package that --kernels names, so that runs before and after an edit are no repeats."""
    with patch.object(sys, "path", [*sys.path, os.getcwd()]), contextlib.suppress(ValueError, OSError):
        if ":" in spec and (found := importlib.util.find_spec(spec.partition(":")[0].partition(".")[0])):
            inside = [file for home in found.submodule_search_locations or () for file in Path(home).rglob("*.py")]
            return {"kernels_sha256": source_hash(sorted(inside) or [Path(str(found.origin))])}
    return {}  # It has no source file.


PACKAGES = "torch transformers peft datasets lightning-thunder triton liger-kernel bitsandbytes peftbench".split()  # noqa: SIM905


def versions() -> Json:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def in_package() -> bool:
    """Whether this code runs as peftbench.core, and not as the single file."""
    return __package__ == "peftbench.core"


def script_path() -> Path:
    """The single file, which is what ranks and trials start. It is installed beside the package."""
    here = Path(__file__).absolute()
    return here.parents[2] / "benchmark_peft.py" if in_package() else here


def script_hash() -> str:
    """The hash of the single file. The package gives that of the file that it builds, so the same code has one hash."""
    if in_package():
        return hashlib.sha256(importlib.import_module("peftbench.bundle").build().encode()).hexdigest()
    return source_hash([script_path()])


# ---- environment.py --------------------------------------------------------------------------------------------------
# Environment.


def new_report(options: Options) -> Report:
    def unknown(keys: str) -> Json:
        return dict.fromkeys(keys.split())

    environment = {"device_name": None, "world_size": options.devices, "cpu_threads": torch.get_num_threads()}
    environment |= {"versions": versions(), "script_sha256": script_hash()}
    return Report(
        {
            "schema_version": 1,
            "status": "ok",
            "error": None,
            "failed_rank": None,
            "command": repeat_command(options),
            "config": vars(options),
            "environment": environment,
            "model": unknown("parameters_base parameters_trainable flops_per_token"),
            "data": None,
            "steps": [],
            "throughput": unknown("tokens_per_second_per_gpu ci95_low ci95_high tokens_per_second_total mfu"),
            "memory": unknown("peak_allocated_bytes peak_reserved_bytes host_peak_bytes") | {"by_component": {}},
            "compile": unknown("seconds graphs recompiles_while_timed") | {"executors": [], "fallbacks": []},
            "timing": unknown("setup_seconds timed_wall_seconds"),
            "check": None,
            "link": None,
            "simulation": None,
            "profile": None,
            "resumed_from": None,
            "saved": [],
            "warnings": [],
        }
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{platform.machine()} CPU"


# ---- memory.py -------------------------------------------------------------------------------------------------------
# Memory.


def tensor_bytes(tensors: Any) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)


def host_peak_bytes() -> int:
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def take_peak(device: torch.device) -> int | None:
    """The GPU's peak allocation so far. Its peaks then start afresh."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def forget_peaks(device: torch.device, release: bool = True) -> None:
    if release:
        release_memory()
    take_peak(device)
    with contextlib.suppress(OSError):  # Only Linux can forget the host's peak.
        Path("/proc/self/clear_refs").write_text("5")


def spare_bytes(world: World) -> int:
    """By how much this rank's peak could grow."""
    if world.device.type != "cuda":
        return free_host_bytes()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()


def memory_figures(trainer: Trainer, optimizer: Any, on_gpu: bool, setup_peak: int | None, graph: Any = None) -> Json:
    def on_device(tensors: Any) -> int:
        return tensor_bytes(tensor for tensor in tensors if local(tensor).is_cuda or not on_gpu)

    sharded = isinstance(trainer.root, FSDPModule)
    gathered = [p for p in trainer.model.parameters() if sharded and not isinstance(p, DTensor)]  # Between steps.
    gathered_bytes = tensor_bytes(gathered)
    trainer.reshard()
    states = [] if optimizer is None else [value for state in optimizer.state.values() for value in state.values()]
    parts = {
        "weights_bytes": on_device([*trainer.model.parameters(), *trainer.model.buffers()]) + gathered_bytes,
        "gradients_bytes": 0 if optimizer is None else on_device(trainer.trainable().values()),
        "optimizer_bytes": on_device(states),
    }
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    if graph is not None:
        peak, setup_peak = max(peak or 0, graph.peak_bytes), max(setup_peak or 0, graph.peak_before_bytes)
    return {
        "peak_allocated_bytes": peak,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
        "setup_peak_bytes": setup_peak,
        "host_peak_bytes": host_peak_bytes(),
        "offloaded_bytes": trainer.offloader and trainer.offloader.most_bytes,
        "by_component": {**parts, "activations_bytes": None if peak is None else peak - sum(parts.values())},
    }


def worst_memory(ranks: list[Json]) -> Json:
    """Each peak from the rank where it is highest, and the split from the rank that allocated most."""
    worst = max(ranks, key=lambda rank: rank["peak_allocated_bytes"] or 0)
    return worst | {key: max(rank[key] for rank in ranks) for key, value in worst.items() if isinstance(value, int)}


# ---- stats.py --------------------------------------------------------------------------------------------------------
# Stats.


STUDENT_T_975 = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}

STEPS_FOR_INTERVAL = 8


def interval_waves(steps: int) -> int:
    """The degrees of freedom of `rate_interval`."""
    return min(max(int(0.4 * steps ** (2 / 3)), min(STUDENT_T_975)), max(STUDENT_T_975))


def rate_interval(tokens: Sequence[float], seconds: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for sum(tokens) / sum(seconds), or None from too few steps.

    The variance comes from the slowest cosine waves in the residuals (the equal-weighted cosine estimator of
    Lazarus, Lewis, Stock and Watson, 2018), so steps that are like their neighbours widen the interval.
    """
    count, rate = len(seconds), sum(tokens) / sum(seconds)
    if count < STEPS_FOR_INTERVAL:
        return None
    waves = interval_waves(count)
    residuals = np.asarray(tokens) - rate * np.asarray(seconds)
    cosines = np.cos(np.pi * np.outer(np.arange(1, waves + 1), np.arange(count) + 0.5) / count)
    margin = STUDENT_T_975[waves] * math.sqrt(2 * np.mean((cosines @ residuals) ** 2)) / sum(seconds)
    return max(rate - margin, 0.0), rate + margin


# ---- summary.py ------------------------------------------------------------------------------------------------------
# Summary.


def size_text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:.2f} MiB"


def wiring_text(link: Json) -> str:
    parts = [link["interconnect"], {True: "peer access", False: "no peer access", None: None}[link["peer_access"]]]
    parts += [f"{link['nodes']} nodes"] * (link["nodes"] > 1)
    for kind, one in link["collectives"].items():
        parts.append(f"{kind.replace('_', '-')} {one['bus_bytes_per_second'] / 1e9:.3g} GB/s")
    return ", ".join(filter(None, parts))


def check_text(check: Json) -> str:
    kinds = [kind for kind in ("loss", "gradient", "output") if check[f"{kind}_error"] is not None]
    text = ", ".join(f"{k} error {check[f'{k}_error']:.1e} (bound {check[f'{k}_bound']:.1e})" for k in kinds)
    cost = (
        "NF4 itself moves the loss by {loss_error:.2%} (bound {loss_bound:.0%}), the median {0} by {median_error:.0%}"
    )
    return text + (f"; {cost.format(kinds[-1], **check['nf4'])}" if check.get("nf4") else "")


def recipe_text(o: Options) -> str:
    work = [{"lora": "LoRA", "qlora": "QLoRA (NF4)"}.get(o.method, "full fine-tune"), o.dtype, o.jit_backend]
    work[0] += f" rank {o.lora_rank}" * (o.method != "full")
    work += ["forward only"] * o.forward_only + ["checkpointing"] * o.gradient_checkpointing
    work += ["chunked loss"] * (o.loss == "chunked") + [f"kernels {o.kernels}"] * (o.kernels != "stock")
    work += ["CUDA graph"] * o.cuda_graphs + ["activation offload"] * o.activation_offload
    work += ["frozen matmuls in FP8"] * o.fp8
    return ", ".join(work)


def fp8_text(result: Json) -> str:
    text = f"{result['model']['parameters_fp8'] / result['model']['parameters_base']:.0%} of the base weights; "
    if not result["check"]:
        return text + "add --check for the error against bfloat16"
    return text + (
        "over {layers} layers against stock bfloat16, the loss is {loss_error:.2%} off, the median tensor "
        "{median_tensor_error:.1%} and the worst {worst_tensor_error:.1%}"
    ).format(**result["check"]["fp8"])


def link_rows(link: Json) -> list[tuple[str, str]]:
    spread, slowest = link["spread"], min(link["ranks"], key=lambda rank: rank["matmul_flops_per_second"])["rank"]
    sent = f"each rank sends {size_text(link['bytes_per_step'])} a step, in {link['seconds_per_step'] * 1e3:,.1f} ms"
    spreads = f"time {spread['seconds']:.1%}, tokens {spread['tokens']:.1%}, matmul rate"
    return [
        ("links", wiring_text(link)),
        (" ", f"{sent}: {link['share_of_step']:.0%} of the step, some of it behind compute"),
        ("rank spread", f"{spreads} {spread['matmul_flops_per_second']:.1%} (lowest on rank {slowest})"),
    ]


def profile_rows(profile: Json) -> list[tuple[str, Any]]:
    rows: list[tuple[str, Any]] = [("profile", f"{profile['steps']} more steps, in {profile['folder']}")]
    if "step_seconds" not in profile:
        return rows
    step, hidden = profile["step_seconds"], profile["communication_hidden_seconds"]

    def shares(parts: Json) -> str:
        names = (key.removesuffix("_seconds").replace("_", " ") for key in parts)
        return ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in zip(names, parts.values(), strict=True))

    return [
        *rows,
        (" ", f"{step * 1e3:,.1f} ms each, against {profile['unprofiled_step_seconds'] * 1e3:,.1f} ms unprofiled"),
        ("  by phase", shares(profile["phases"]) if profile["phases"] else "unknown: a CUDA graph is one launch"),
        ("  by work", shares(profile["device"])),
        (" ", hidden and f"communication hidden behind that work: {hidden / step:.1%}"),
        *(("  hint", hint["message"]) for hint in profile["hints"]),
    ]


def model_rows(model: Json) -> list[tuple[str, Any]]:
    def shares(key: str) -> str:
        return ", ".join(f"{name} ({n / model['parameters_base']:.0%})" for name, n in model.get(key, {}).items())

    counts = f"{model['parameters_base']:,} base, {model['parameters_trainable']:,} trainable"
    counts += f", {model['parameters_quantised']:,} in NF4" if model.get("parameters_quantised") else ""
    return [
        ("LoRA on", ", ".join(f"{count} x {name}" for name, count in model.get("adapted_layers", {}).items())),
        ("not on", shares("unadapted_parameters")),
        ("idle towers", shares("idle_parameters")),
        ("parameters", counts + "\n"),
    ]


DATA_TEXT = "{rows:,} rows of column {column}, {rows_truncated:,} truncated, {rows_skipped:,} skipped"


def summary(result: Json) -> str:
    o, model, speed, memory = Options(**result["config"]), result["model"], result["throughput"], result["memory"]
    timed, compiled = [step for step in result["steps"] if not step["warmup"]], result["compile"]
    weights = "loaded weights" if o.load_weights else "random weights"
    interval = f"no interval from fewer than {STEPS_FOR_INTERVAL} timed steps"
    if speed["ci95_low"] is not None:
        interval = f"95% interval {speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}"
    peak = f"host {size_text(memory['host_peak_bytes'])}"
    if memory["peak_allocated_bytes"] is not None:
        allocated, reserved = size_text(memory["peak_allocated_bytes"]), size_text(memory["peak_reserved_bytes"])
        peak = f"{allocated} allocated, {reserved} reserved; {peak}"
    parts = {key.removesuffix("_bytes"): size for key, size in memory["by_component"].items() if size is not None}
    compilation = f"{compiled['seconds']:.1f} s, by Triton" if compiled["seconds"] and o.device == "cuda" else "none"
    if warmup := result["timing"].get("length_warmup_seconds"):
        compilation = f"{warmup:.1f} s for a first pass at each length, which a real job also pays"
    if o.jit_backend != "eager":
        hits = compiled["cache_hits"]
        compilation = f"{compiled['seconds']:.1f} s" + (f" with {hits} cache hit(s)" if hits else "")
        compilation += f" (first {result['check']['compile_seconds']:.1f} s, in the check)" if result["check"] else ""
        compilation += f", {compiled['graphs']} graph(s), run by {', '.join(compiled['executors'])}"
    data, link, simulated = result["data"], result["link"], result.get("simulation")
    layout = [f"{o.devices} x {result['environment']['device_name']}", *[o.strategy] * (o.strategy != "auto")]
    layout += [f"one SIMULATED rank of {o.simulate_world_size}"] * bool(simulated)
    layout += [f"shards of {o.shard_size}"] * bool(o.shard_size) + ["no resharding"] * o.no_reshard_after_forward
    layout += ["CPU offload"] * o.cpu_offload
    interval += "; communication is left out" * bool(simulated)
    loss = f"{result['steps'][0]['loss']:.4f} at the first step, {timed[-1]['loss']:.4f} at the last"
    filled = sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
    timing, offloaded, saved = result["timing"], memory.get("offloaded_bytes"), result.get("saved")
    waited = timing.get("data_wait_seconds")
    rows = [
        ("model", f"{o.model} ({model['layers']} layers, {model['config_source']} config, {weights})"),
        ("recipe", recipe_text(o)),
        ("devices", ", ".join(layout)),
        ("step", f"{o.grad_acc_steps} x {o.mbs} row(s) of {'up to ' * o.var_seq_length}{o.seq_length} tokens a rank"),
        (" ", o.packing and f"packed: {filled:.1%} of the slots are tokens"),
        ("data", DATA_TEXT.format(**data) if data else "random tokens"),
        *model_rows(model),
        ("tokens/s/GPU", f"{speed['tokens_per_second_per_gpu']:,.0f} ({interval})"),
        ("tokens/s", o.devices > 1 and f"{speed['tokens_per_second_total']:,.0f} on all ranks together"),
        (
            "step time",
            f"median {speed['step_median_seconds'] * 1e3:,.1f} ms, p90 {speed['step_p90_seconds'] * 1e3:,.1f} ms",
        ),
        (" ", waited and f"{waited / len(timed) * 1e3:.2f} ms a step on the host, waiting for batches"),
        ("MFU", f"unknown: {speed['mfu_reason']}" if speed["mfu"] is None else f"{speed['mfu']:.1%}"),
        ("peak memory", peak),
        (" ", ", ".join(f"{name} {size_text(size)}" for name, size in parts.items())),
        (" ", offloaded and f"{size_text(offloaded)} of activations a micro-batch go to the host"),
        *(link_rows(link) if link else ()),
        *(("kernels", text) for text in model.get("kernel_changes", []) if o.kernels == "fused"),
        ("compile", compilation),
        *(("fell back", text) for text in compiled["fallbacks"]),
        ("steps", f"{len(timed)} timed, {o.skip_iters} warm-up, after {timing['setup_seconds']:.1f} s of set-up"),
        ("resumed", result.get("resumed_from")),
        ("saved", saved and f"{saved[-1]} ({len(saved)} in all, in {timing['save_seconds']:.1f} s outside the timing)"),
        ("loss", "means nothing in a simulation" if simulated else loss),
        ("check", result["check"] and f"passed: {check_text(result['check'])}"),
        ("FP8", o.fp8 and fp8_text(result)),
        *(profile_rows(result["profile"]) if result.get("profile") else ()),
        ("status", result["error"]),
        *(("warning", warning["message"]) for warning in result["warnings"]),
    ]
    return "\n".join(f"{label:<14}{text}" for label, text in rows if text)


# ---- output.py -------------------------------------------------------------------------------------------------------
# Output.


def writable_folder(name: Any, flag: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise InputError(f"Cannot write to {flag} {name}: {error.strerror}. Choose another folder.") from error
    return Path(name)


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def publish(result: Json, output: str | None) -> bool:
    """Print the summary and write the result. If the file cannot be written, print the result and return False."""
    if result["throughput"]["tokens_per_second_per_gpu"] is not None:
        print(summary(result), file=sys.stderr if output == "-" else sys.stdout, flush=True)
    return write_json(result, output)


def write_json(result: Json, output: str | None) -> bool:
    return write_text(json.dumps(strict(result), indent=1, allow_nan=False) + "\n", output)


def write_text(text: str, output: str | None) -> bool:
    if output == "-":
        print(text, end="", flush=True)
    elif output is not None:
        path = Path(output).resolve()
        draft = path.with_name(f".{os.getpid()}.{path.name}"[:200])
        try:
            if Path(output).exists() and not path.is_file():  # A device or a pipe must not be replaced.
                Path(output).write_text(text, encoding="utf-8")
            else:
                draft.write_text(text, encoding="utf-8")
                draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            logger.error(f"Cannot write {output} ({error.strerror}), so the result goes to standard output.")
            print(text, end="", flush=True)
            return False
    return True


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what libraries print, from Python or C++, out of the summary and the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def set_up_logs(verbose: bool) -> None:
    leader = not under_launcher() or os.environ["RANK"] == "0"
    logger.remove()
    logger.add(
        lambda message: tqdm.write(message, file=sys.stderr, end=""),
        level="ERROR" if not leader else "DEBUG" if verbose else "INFO",
        format="{time:HH:mm:ss} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # It would print the values of variables, which can hold a hub token.
    )
    if not (verbose and leader):
        transformers.logging.set_verbosity_error()


# ---- failures.py -----------------------------------------------------------------------------------------------------
# Failures.


HANDOVER = "PEFTBENCH_HANDOVER"  # Names the file in which a failed run tells `launch_ranks` how it ended.


ECHO_SECONDS = 3.0  # A lost connection or a SIGTERM may only echo another rank's end, which is to be reported first.

TICK_SECONDS = 0.5

REPORT_SECONDS = 30  # No report of a failure takes longer.

WATCHED_PHASES = ("the link probe", "the warm-up steps", "the timed steps")  # In others, all may be busy for long.


class RankFailure(RuntimeError):
    """What the watchdog found. The rank is None if no single one is to blame."""

    def __init__(self, rank: int | None, message: str, died: bool = False) -> None:
        super().__init__(message)
        self.rank, self.died = rank, died


def is_out_of_memory(error: BaseException) -> bool:
    words = r"can't allocate memory|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    words += r"|Cuda failure.*out of memory|Failed to CUDA (c|m)alloc"  # NCCL's.
    return any(isinstance(e, (torch.OutOfMemoryError, MemoryError)) or re.search(words, str(e)) for e in causes(error))


def memory_advice(error: BaseException, report: Report) -> str:
    o, model = Options(**report.result["config"]), report.result["model"]
    text = f"Out of memory in {report.phase}"
    if o.device == "cuda" and not isinstance(error, MemoryError):
        total = torch.cuda.get_device_properties().total_memory
        text += f" (this run held {size_text(torch.cuda.max_memory_allocated())} of {size_text(total)})."
    else:
        text += f" ({first_line(error)})."
    building = report.phase in ("set-up", "building the model")
    fused_loss = any(text.startswith("head and loss: fused") for text in model.get("kernel_changes", []))
    whole_logits = not (building or o.loss == "chunked" or fused_loss or (o.kernels == "liger" and not o.forward_only))
    if whole_logits:
        logits = size_text(4 * o.mbs * o.seq_length * model["vocabulary"])
        text += f" One float32 copy of the logits takes {logits} at {o.mbs} x {o.seq_length} tokens."
    remedies = {
        "dropping --check": report.phase == "the check's reference",
        "--attn-implementation sdpa": not building and o.attn_implementation == "eager",
        "--loss chunked": whole_logits,
        "--gradient-checkpointing": not (building or o.gradient_checkpointing or o.forward_only),
        "--activation-offload": not (building or o.activation_offload or o.forward_only) and o.device == "cuda",
        "a smaller --mbs with more --grad-acc-steps": not building and o.mbs > 1,
        "a shorter --seq-length": not building,
        "--dtype bfloat16": o.dtype == "float32",
        "--method lora": o.method == "full" and not building,
        "--method qlora": o.method == "lora",
        "dropping --no-reshard-after-forward": o.no_reshard_after_forward,
        "a larger --shard-size": o.strategy == "fsdp2" and shard_count(o) < job_size(o),
        "a larger --simulate-world-size" if o.simulate_world_size else "--strategy fsdp2 on more GPUs": True,
        "--cpu-offload": o.strategy == "fsdp2" and o.device == "cuda" and not o.cpu_offload,
        "--fixed-num-hidden-layers": building,
    }
    return f"{text} Try {', then '.join(remedy for remedy, helps in remedies.items() if helps)}."


def record_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Put a failure into the result, and return its exit status."""
    if "InvalidCxxCompiler" in "".join(f"{type(cause)} {cause}" for cause in causes(error)):
        error = InputError("No C++ compiler was found. Install g++ or set CXX, or use --jit-backend eager.")
    if type(error).__name__ == "CaptureError" and not is_out_of_memory(error):
        remedy = "Spell out --fast, without --cuda-graphs" if report.result["config"]["fast"] else "Drop --cuda-graphs"
        error = InputError(f"{error}: {first_line(list(causes(error))[-1])}. {remedy}.")
    if isinstance(error, KeyboardInterrupt):
        status, message = "interrupted", f"Interrupted in {report.phase}."
    elif is_out_of_memory(error):
        status, message = "oom", memory_advice(error, report)
    elif isinstance(error, (InputError, CompileError, RankFailure)):
        status, message = "error", str(error)
    else:
        status, message = "error", f"{type(error).__name__} in {report.phase}: {first_line(error)}."
    if world is not None and world.size > 1 and status != "interrupted":
        rank = report.result["failed_rank"] = error.rank if isinstance(error, RankFailure) else world.rank
        message = message if rank is None else f"Rank {rank}: {message}"
    report.result.update(status=status, error=message)
    report.result["memory"]["host_peak_bytes"] = host_peak_bytes()
    return 2 if status == "error" and isinstance(error, InputError) else EXIT_STATUS[status]


@contextlib.contextmanager
def first_to_fail(world: World | None, witness: bool = False) -> Iterator[bool]:
    """True on one rank, which reports. The others wait for it, since torchrun kills every rank when one exits."""
    if world is None or world.store is None or world.size == 1:
        yield True
        return
    first, deadline = witness, time.monotonic() + 20  # If the store is gone, it falls to the one witness.
    with contextlib.suppress(dist.DistError):
        first = world.store.add("failures", 1) == 1
        while not first and not world.store.check(["reported"]) and time.monotonic() < deadline:
            time.sleep(0.05)
    yield first
    with contextlib.suppress(dist.DistError):
        if first:
            world.store.set("reported", "yes")


def report_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Log a failure and write its result, unless another rank or thread came first. Returns the exit status."""
    words = r"gloo/transport|Connection (closed|reset)|remote process exited"
    echo = any(isinstance(e, dist.DistError) or re.search(words, str(e)) for e in causes(error))
    found = isinstance(error, RankFailure)
    if echo and not found and world is not None and world.size > 1:
        time.sleep(ECHO_SECONDS)
    report = replace(report, result=dict(report.result))  # Two threads may be here at once.
    status, config = record_failure(error, report, world), report.result["config"]
    with first_to_fail(world, witness=found) as first:
        handover = os.environ.get(HANDOVER) if first else None
        unpublished = handover and getattr(error, "died", False)  # Only the launcher knows of what it died.
        if first and not unpublished:
            unforeseen = status == 1 and not isinstance(error, (CompileError, RankFailure))
            shown = error if unforeseen or (config["verbose"] and not found) else None
            logger.opt(exception=shown).error(report.result["error"])
            publish(report.result, config["output"])
        if handover:
            Path(handover).write_text(json.dumps({"status": status, "result": report.result if unpublished else None}))
    return status


def death_text(code: int | None) -> str:
    if code is None:
        return "Killed or crashed, which the launcher's log may explain. SIGKILL often means no host memory is left."
    if code >= 0:
        return f"Exited with status {code} before the run was over. Look above for its output."
    advice = "That often means no host memory is left; see dmesg" if -code == signal.SIGKILL else "Look above for why"
    return f"Killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}. {advice}."


def report_death(result: Json, exit_codes: dict[int, int]) -> int:
    """The launcher's report of a rank that died."""
    rank = result["failed_rank"]
    result.update(status="error", error=f"Rank {rank}: {death_text(exit_codes.get(rank))}")
    logger.error(result["error"])
    publish(result, result["config"]["output"])
    return 1


# ---- hardware.py -----------------------------------------------------------------------------------------------------
# Hardware.


# Dense datasheet TFLOP/s in bfloat16 and in float32 (without TF32), by a pattern for the whole device name.
PEAK_TFLOPS = {
    r"NVIDIA (H100 80GB HBM3|H200)": (989.4, 66.9),
    r"NVIDIA H[12]00 NVL": (835.5, 60.0),
    r"NVIDIA H100 PCIe": (756.0, 51.2),
    r"NVIDIA A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": (312.0, 19.5),
    r"NVIDIA B200": (2250.0, 75.0),
    r"NVIDIA L40S": (362.05, 91.6),
    r"NVIDIA L4": (121.0, 30.3),
    r"NVIDIA A40": (149.7, 37.4),
    r"NVIDIA A10": (125.0, 31.2),
    r"NVIDIA RTX A6000": (154.8, 38.7),
    r"NVIDIA GeForce RTX 4090": (165.2, 82.6),
    r"NVIDIA GeForce RTX 3090": (71.0, 35.6),
}


def datasheet_rate(device_name: str, dtype: str) -> float | None:
    peaks = next((peaks for name, peaks in PEAK_TFLOPS.items() if re.fullmatch(name, device_name)), None)
    return peaks[dtype == "float32"] * 1e12 if peaks else None


# ---- model/flops.py --------------------------------------------------------------------------------------------------
# Flops.


# Config keys of layers whose cost the formula does not describe. Their attention is latent, local, chunked, sparse,
# differential, across to images, or uneven in its heads; or they run more than once, or on several streams.
OTHER_ATTENTION = (
    "kv_lora_rank", "window_size", "attention_chunk_size", "attention_window", "index_topk", "num_random_blocks",
    "lambda_std_dev", "cross_attention_layers", "num_attention_heads_per_layer", "n_recurrent_loops",
    "altup_num_inputs",
)  # fmt: skip


@dataclass(frozen=True)
class Flops:
    """Model FLOPs of a token. Recomputation is not counted."""

    matmuls: float
    attention: int  # For one layer and one position of context.
    windows: list[int | None]  # For each layer.

    def per_token(self, length: int) -> float:
        spans = (length - max(0, length - (window or length)) ** 2 / length for window in self.windows)
        return self.matmuls + self.attention * sum(spans)


def count_flops(model: Any, forward_only: bool) -> Flops | str:
    """The FLOPs of a LoRA model, or the reason why they are not known."""
    text, matmuls, idle = model.config.get_text_config(), 0.0, idle_modules(model)
    for path, module in model.named_modules():
        if module in idle:
            continue
        if type(module).__name__ == "ParamWrapper":
            return "adapters on fused expert weights have no FLOP formula here"
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or isinstance(module, nn.Embedding):
                continue
            active = 1.0
            if "experts" in path.split("."):
                experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
                if not (isinstance(experts, int) and isinstance(getattr(text, "num_experts_per_tok", None), int)):
                    return "the config does not say how many experts are active"
                active = 0 if name.endswith("bias") else text.num_experts_per_tok / experts
            elif not (isinstance(module, (nn.Linear, Conv1D)) or re.search("Router|Gate", type(module).__name__)):
                return f"{base_name(path)}.{name} is not a matmul weight with a known cost"
            matmuls += active * weight.numel() * (2 if forward_only else 6 if weight.requires_grad else 4)
    windows, blocks = attention_windows(model), find_blocks(model)
    if (
        windows is None
        or any(getattr(text, key, None) for key in OTHER_ATTENTION)
        or not len(windows) == len(blocks) == text.num_hidden_layers
        or not all(map(has_attention, blocks))
    ):
        return "not every layer has plain causal or sliding-window attention, run once"
    heads = text.num_attention_heads
    width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    return Flops(matmuls, (2 if forward_only else 6) * width, windows)


def lora_reach(model: Any) -> Json:
    """How many layers of each name have an adapter, and the weights of those without that hold 1% of the model."""
    words, idle, towers = model.get_input_embeddings().weight, idle_modules(model), idle_towers(model)
    adapted, missed, total = Counter[str](), Counter[str](), sum(weight.numel() for weight in model.parameters())
    covered = set()
    for path, module in model.named_modules():
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            name = getattr(module, "parameter_name", "weight")
            covered.add(getattr(module.get_base_layer(), name, None))
            adapted[short_name(f"{base_name(path)}.{name}")] += 1
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim > 1 and not (weight.requires_grad or weight in covered or weight is words or owner in idle):
            missed[short_name(base_name(name))] += weight.numel()
    large = {name: count for name, count in missed.most_common() if count >= total / 100}
    sizes = {path: sum(weight.numel() for weight in tower.parameters()) for path, tower in towers.items()}
    return {"adapted_layers": dict(adapted), "unadapted_parameters": large, "idle_parameters": sizes}


def short_name(name: str) -> str:
    """A weight's name inside its block."""
    return re.sub(r"\.\d+\b", "", re.sub(r"^.*?\.\d+\.", "", name.removesuffix(".weight")))


def describe_model(model: Any, flops: Flops | str, options: Options) -> Json:
    named = list(model.named_parameters())
    return {
        "architecture": type(base_of(model)).__name__,
        "layers": model.config.get_text_config().num_hidden_layers,
        "parameters_base": sum(parameter.numel() for name, parameter in named if is_original(name)),
        "parameters_trainable": sum(parameter.numel() for _, parameter in named if parameter.requires_grad),
        "parameters_fp8": sum(parameter.numel() for _, parameter in named if parameter.element_size() == 1),
        "flops_per_token": None if isinstance(flops, str) else round(flops.per_token(options.seq_length)),
        **lora_reach(model),
    }


# ---- clock.py --------------------------------------------------------------------------------------------------------
# Clock.


def mark(device: torch.device) -> Any:
    """The moment at which the work queued so far is done. On a GPU this does not wait for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


# ---- parallel/links.py -----------------------------------------------------------------------------------------------
# Links.


PROBE_SECONDS = 0.1  # A collective that would outlast this at the model's size is timed at a smaller one.

LINK_BOUND_SHARE = 0.5


@dataclass(frozen=True)
class Collective:
    kind: str  # all_gather, reduce_scatter or all_reduce.
    ranks: int
    size: float  # The bytes of the whole, unsharded buffer.
    count: int = 1  # In a step.

    @property
    def sent(self) -> float:
        """The bytes that each rank sends, and receives, around a ring."""
        return self.count * self.size * (self.ranks - 1) / self.ranks * (2 if self.kind == "all_reduce" else 1)


def weight_groups(model: Any) -> list[list[Tensor]]:
    """The weights outside the blocks, then those of each block."""
    blocks = [list(block.parameters()) for block in find_blocks(model)]
    in_blocks = set(itertools.chain(*blocks))
    return [[parameter for parameter in model.parameters() if parameter not in in_blocks], *blocks]


def padded_bytes(weights: list[Tensor], shards: int, width: int | None = None) -> int:
    """Their whole size, with rows added until the shards are equal. `width` is that of an element, if not their own."""
    return sum((len(w) + -len(w) % shards) * math.prod(w.shape[1:]) * (width or w.element_size()) for w in weights)


def count_traffic(groups: list[list[Tensor]], o: Options) -> list[Collective]:
    """The collectives of a step after the first."""
    shards, passes, train = shard_count(o), o.grad_acc_steps, not o.forward_only
    replicas, width, found = job_size(o) // shards, getattr(torch, o.reduce_dtype).itemsize, []
    if o.strategy != "fsdp2" or keeps_base(o):
        groups = [[weight for group in groups for weight in group if weight.requires_grad]]
    for index, group in enumerate(groups):
        weights = padded_bytes(group, shards)
        gradients = padded_bytes([weight for weight in group if weight.requires_grad], shards, width) * train
        # A block is gathered for each forward and each backward pass. The rest stay until a backward pass ends.
        gathers = train if o.no_reshard_after_forward else passes * (train + (index > 0))
        buckets = max(1, math.ceil(gradients / DDP_BUCKET_BYTES)) if o.strategy == "ddp" else 1
        found += [
            Collective("all_gather", shards, weights, int(gathers)),
            Collective("reduce_scatter", shards, gradients, passes if o.method == "full" else 1),
            Collective("all_reduce", replicas, gradients / shards / buckets, buckets),
        ]
    return [collective for collective in found if collective.sent]


def bytes_sent(traffic: list[Collective]) -> int:
    return round(sum(collective.sent for collective in traffic))


def time_call(function: Callable[[], Any], world: World) -> float:
    """The median of three calls after a first one, which all ranks start together."""
    function()
    world.synchronize()
    marks = [mark(world.device)]
    for _ in range(3):
        function()
        marks.append(mark(world.device))
    world.synchronize()
    return statistics.median(itertools.starmap(seconds_between, itertools.pairwise(marks)))


def time_collective(wanted: Collective, group: Any, dtype: torch.dtype, world: World) -> Json:
    """Grow from 1 MiB to the wanted size, for as long as the link is quick enough."""
    kind, unit, size = wanted.kind, wanted.ranks * dtype.itemsize, min(wanted.size, 2**20)
    older_name = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}.get(kind, kind)
    function = getattr(dist, f"{kind}_single", None) or getattr(dist, older_name)  # torch 2.13 renamed two.
    while True:
        part = torch.zeros(math.ceil(size / unit), dtype=dtype, device=world.device)
        whole = part.repeat(wanted.ranks)
        tensors = {"all_gather": (whole, part), "reduce_scatter": (part, whole), "all_reduce": (whole,)}[kind]
        seconds = max(world.gather(time_call(functools.partial(function, *tensors, group=group), world)))
        if size >= wanted.size or seconds > PROBE_SECONDS / 3:
            break
        size = min(wanted.size, size * min(64, PROBE_SECONDS / seconds))
    rate = Collective(kind, wanted.ranks, whole.nbytes).sent / seconds
    sizes = {"model_bytes": round(wanted.size), "probe_bytes": whole.nbytes}
    return {"ranks": wanted.ranks, **sizes, "seconds": seconds, "bus_bytes_per_second": rate}


def nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it does not run."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def describe_wiring(count: int) -> Json:
    """How the first `count` GPUs of this node reach each other. What is not known is None."""
    pairs = list(itertools.permutations(range(count), 2))
    found: Json = {"interconnect": None, "peer_access": None}
    if pairs:
        found["peer_access"] = all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        listed = nvidia_smi("--query-gpu=uuid,index", "--format=csv,noheader")  # Its order is not CUDA's.
        numbers = {uuid: int(index) for uuid, index in re.findall(r"GPU-([\w-]+), (\d+)", listed)}
        matrix = {int(n): row.split() for n, row in re.findall(r"^GPU(\d+)\s(.*)", nvidia_smi("topo", "-m"), re.M)}
        with contextlib.suppress(LookupError):
            ours = [numbers[str(torch.cuda.get_device_properties(index).uuid)] for index in range(count)]
            paths = [re.sub(r"\d+", "", matrix[ours[one]][ours[other]]) for one, other in pairs]
            names = {"NV": "NVLink"} | dict.fromkeys(["PIX", "PXB", "PHB", "NODE", "SYS"], "PCIe")
            found["interconnect"] = " and ".join(sorted({names[path] for path in paths}))
    return found


def probe_links(groups: list[list[Tensor]], options: Options, world: World) -> Json:
    """Time each kind of collective at the size that carries most of its bytes, and price a step's traffic with it."""
    start, on_gpu, traffic = time.perf_counter(), world.device.type == "cuda", count_traffic(groups, options)
    plain = altered(options, **UNSHARDED, forward_only=False)
    spare = {"all_gather": "fsdp2", "all_reduce": "ddp"}  # Where a step has none, it is timed as these would use it.
    collectives = {}
    for kind in ("all_gather", "reduce_scatter", "all_reduce"):
        used = like = [one for one in traffic if one.kind == kind]
        if not used and kind in spare:
            like = [one for one in count_traffic(groups, altered(plain, strategy=spare[kind])) if one.kind == kind]
        if like:
            main = max(set(like), key=lambda one: (one.sent * like.count(one), one.size))
            axis = "replica" if kind == "all_reduce" else "shard"
            group = None if main.ranks == world.size else world.mesh(shard_count(options)).get_group(axis)
            dtype = getattr(torch, options.dtype if kind == "all_gather" else options.reduce_dtype)
            collectives[kind] = time_collective(main, group, dtype, world) | {"bytes_per_step": bytes_sent(used)}
    side, repeats = (4096, 32) if on_gpu else (256, 1)
    matrix = torch.randn(side, side, dtype=getattr(torch, options.dtype), device=world.device)
    multiply = functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    rates = world.gather(2 * side**3 * repeats / time_call(lambda: [multiply() for _ in range(repeats)], world))
    leads_node = local_rank() == 0
    nodes = [n for n in world.gather(leads_node and describe_wiring(ranks_here(options) * on_gpu)) if n]
    return {
        "nodes": len(nodes),
        **min(nodes, key=lambda node: (node["peer_access"] is not False, node["interconnect"] == "NVLink")),
        "collectives": collectives,
        "bytes_per_step": bytes_sent(traffic),
        "seconds_per_step": sum(one["bytes_per_step"] / one["bus_bytes_per_second"] for one in collectives.values()),
        "share_of_step": None,
        "ranks": [{"rank": rank, "matmul_flops_per_second": rate} for rank, rate in enumerate(rates)],
        "spread": None,
        "probe_seconds": time.perf_counter() - start,
    }


# ---- figures.py ------------------------------------------------------------------------------------------------------
# Figures.


def throughput_figures(timed: list[Json], flops: Flops | str, data: Data, device_name: str) -> Json:
    options, seconds = data.options, [step["seconds"] for step in timed]
    per_gpu = [step["tokens"] / options.devices for step in timed]
    rate, (low, high) = sum(per_gpu) / sum(seconds), rate_interval(per_gpu, seconds) or (None, None)
    flops_rate, mfu, reason = None, None, flops if isinstance(flops, str) else f"no datasheet rate for {device_name}"
    if isinstance(flops, Flops):
        per_token, rows = functools.cache(flops.per_token), data.rows(timed[0]["step"], len(timed))
        lengths = map(data.length, itertools.chain(*map(data.members, rows)))
        flops_rate = sum(length * per_token(length) for length in lengths) / sum(seconds) / options.devices
        if options.fp8 or "transformer_engine" in (options.thunder_executors or ()):
            reason = f"{'--fp8' if options.fp8 else 'Transformer Engine'} runs some of the matmuls in FP8"
        elif peak := datasheet_rate(device_name, options.dtype):
            mfu = flops_rate / peak
    return {
        "tokens_per_second_per_gpu": rate,
        "ci95_low": low,
        "ci95_high": high,
        "tokens_per_second_total": rate * options.devices,
        "step_median_seconds": statistics.median(seconds),
        "step_p90_seconds": float(np.percentile(seconds, 90)),
        "model_flops_per_second_per_gpu": flops_rate,
        "mfu": mfu,
        "mfu_reason": reason if mfu is None else None,
    }


def link_remedies(groups: list[list[Tensor]], o: Options, result: Json) -> dict[str, bool]:
    """The changes that would move fewer bytes for each token, and whether each should fit."""
    link, memory, whole = result["link"], result["memory"], tensor_bytes(itertools.chain(*groups))
    held = sum(memory["by_component"][f"{part}_bytes"] for part in ("weights", "gradients", "optimizer"))
    peak = memory["peak_allocated_bytes"] or memory["host_peak_bytes"]
    spare = min(rank["spare_bytes"] for rank in link["ranks"])
    room = spare - 0.05 * (peak + spare)  # The allocator cannot use every byte.
    trainable = tensor_bytes(weight for group in groups for weight in group if weight.requires_grad)
    state, here = whole + 3 * trainable * (not o.forward_only), o.devices // link["nodes"]
    accumulated = 0 if o.strategy == "ddp" or o.grad_acc_steps > 1 else 2 * trainable  # Perhaps in float32.
    accumulated //= shard_count(o) if o.method == "full" else 1
    candidates: list[tuple[str, Json, float]] = [
        ("--strategy ddp", UNSHARDED | {"strategy": "ddp"}, state - held),
        ("--no-reshard-after-forward", {"no_reshard_after_forward": True}, whole),
        (f"--grad-acc-steps {4 * o.grad_acc_steps}", {"grad_acc_steps": 4 * o.grad_acc_steps}, accumulated),
        (f"--mbs {2 * o.mbs}", {"mbs": 2 * o.mbs}, peak - held),
    ]
    found = {}
    if 1 < here < shard_count(o):
        extra = state * (1 / here - 1 / shard_count(o))
        found[f"--shard-size {here} (gathers stay inside a node)"] = extra <= room
    for flags, changes, extra in candidates:
        other = altered(o, **changes)
        share = bytes_sent(count_traffic(groups, other)) / link["bytes_per_step"]
        share *= rows_per_step(o) / rows_per_step(other)
        if share < 0.8:
            found[f"{flags} ({share:.1%} of the bytes a token)"] = extra <= max(room, 0)
    return found


def judge_links(groups: list[list[Tensor]], options: Options, report: Report) -> None:
    link, step = report.result["link"], report.result["throughput"]["step_median_seconds"]
    link["share_of_step"] = share = link["seconds_per_step"] / step
    columns = {key: [rank[key] for rank in link["ranks"]] for key in ("seconds", "tokens", "matmul_flops_per_second")}
    link["spread"] = {key: 1 - min(values) / max(values) for key, values in columns.items()}
    if share > LINK_BOUND_SHARE:
        hidden = options.device == "cuda" and share < 0.8  # It may all be behind compute.
        verdict = "The links limit this run, or come close to it" if hidden else "The links limit this run"
        remedies = link_remedies(groups, options, report.result)
        fit, too_large = (", ".join(flags for flags in remedies if remedies[flags] == fits) for fits in (True, False))
        report.warn(
            "link_bound",
            f"{verdict}. Each rank sends {size_text(link['bytes_per_step'])} a step "
            f"({wiring_text(link)}), which takes {link['seconds_per_step']:.3g} s, or {share:.0%} of the {step:.3g} s "
            "step. "
            + (f"These should help and fit: {fit}." if fit else "No flag that would help fits.")
            + f" Too large for the memory: {too_large}." * bool(too_large),
        )


# ---- gpu_watch.py ----------------------------------------------------------------------------------------------------
# Gpu watch.


# nvidia-smi's bits for a clock held down by a fault. The power cap is absent: it is normal under full load.
THROTTLE_BITS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


@contextlib.contextmanager
def watch_gpu(world: World, foreign_bytes: int, report: Report) -> Iterator[None]:
    """Sample this rank's GPU through nvidia-smi while the block runs, and warn if it was shared or throttled."""
    if world.device.type != "cuda":
        yield
        return
    uuid, name = torch.cuda.get_device_properties(world.device).uuid, f"the GPU of rank {world.rank}"
    card = [f"--id=GPU-{uuid}", "--format=csv,noheader,nounits"]
    processes = re.findall(r"^\d+$", nvidia_smi(*card, "--query-compute-apps=pid"), re.MULTILINE)
    query = shlex.join(["nvidia-smi", *card, "--query-gpu=clocks_throttle_reasons.active", "--loop-ms=500"])
    script = f"trap '' INT; {query} & read line; kill $!; wait"  # It ends with its input, even if this rank is killed.
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=log, stderr=log):
            deadline = time.monotonic() + 2  # Keep its start-up out of the steps.
            while not os.fstat(log.fileno()).st_size and time.monotonic() < deadline:
                time.sleep(0.02)
            yield
        log.seek(0)
        samples = [int(text, 16) for text in re.findall(r"^0x[0-9a-fA-F]+$", log.read(), re.MULTILINE)]
    found = {}
    if len(processes) > 1 or foreign_bytes > 2 * 2**30:  # A container may hide the processes, but not their memory.
        found["gpu_shared"] = f"Another process uses {name}, which slows it. Pick a free one with CUDA_VISIBLE_DEVICES."
    if reasons := sorted({text for bit, text in THROTTLE_BITS.items() if any(bit & sample for sample in samples)}):
        found["gpu_throttled"] = f"Throttling ({', '.join(reasons)}) slowed {name}. Check its cooling and power supply."
    if not samples:
        found["gpu_unwatched"] = "nvidia-smi gave no reading, so throttling would go unseen. Check that it runs."
    for code, message in itertools.chain(*world.gather(list(found.items()))):
        report.warn(code, message)


# ---- data/documents.py -----------------------------------------------------------------------------------------------
# Documents.


FILE_FORMATS = {".txt": "text", ".text": "text", ".md": "text", "": "text", ".jsonl": "json", ".ndjson": "json"}

FILE_FORMATS |= {".json": "json", ".parquet": "parquet"}

FILE_SUFFIXES = {*FILE_FORMATS, ".csv", ".tsv", ".arrow", ".gz"} - {""}  # Such a name is not a hub id.

USUAL_COLUMNS = ("input_ids", "text", "messages", "conversations", "prompt,completion")

SAMPLED_ROWS = 100  # Of a data set with no usual column, these show which ones hold text.


def load_data(config: Config, options: Options, report: Report, first_step: int = 0, first_row: int = 0) -> Data:
    text, longest = config.get_text_config(), options.seq_length
    needed = first_row + (options.max_steps - first_step) * rows_per_step(options)
    documents, lengths = None, [longest]
    if options.dataset:
        documents = read_documents(options, needed, text.vocab_size, report)
        lengths = [len(document) for document in documents]
    elif options.var_seq_length or options.packing:
        count = min(8 * (needed + OPEN_ROWS) if options.packing else needed, 2**20)
        lengths = np.random.default_rng([options.seed, 1]).integers(max(2, longest // 8), longest + 1, count).tolist()
    widths = [] if options.var_seq_length else [longest]
    if options.var_seq_length and options.jit_backend != "eager":
        stride = 8 * math.ceil(max(lengths) / BUCKETS / 8)
        widths = sorted({min(longest, stride * math.ceil(length / stride)) for length in set(lengths)})
    packs = list(itertools.islice(pack(lengths, longest), needed if options.packing else 0))
    if documents and (taken := max(map(max, packs), default=needed - 1) + 1) > len(documents):
        message = f"The run takes {taken} rows and the data set has {len(documents)}, so it repeats"
        report.warn("data_repeats", f"{message}, which lowers the loss. Give more data or fewer --max-steps.")
    masked, most = bool(getattr(text, "output_router_logits", False)), max([2, *map(len, packs)])
    return Data(options, text.vocab_size, lengths, documents, widths, masked, packs, most, first_step, first_row)


def stream_rows(options: Options, report: Report) -> Iterator[tuple[str, Json]]:
    """Each row, and where it is. The add-on reads files as people save them; a lone script reads clean ones."""
    name, path, readers = options.dataset, Path(options.dataset), None
    is_glob = not path.exists() and re.search(r"[*?[]", name) and "://" not in name
    if not (path.exists() or is_glob) and (path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/"))):
        raise InputError(f"--dataset {name} does not exist. Check the path.")
    if path.exists() or is_glob:
        try:
            readers = load_addon("data_files", f"--dataset {name}")
        except InputError:
            saved = any((path / file).is_file() for file in ("state.json", "dataset_dict.json"))
            if is_glob or saved or (path.is_file() and path.suffix.lower() not in FILE_FORMATS):
                raise
    if readers:
        with addon_errors(readers.BadData):
            yield from readers.records(name, options.dataset_split, options.dataset_column, report.warn)
    else:
        yield from ((f"Row {number} of {name}", row) for number, row in enumerate(stream_clean(options), 1))


def stream_clean(options: Options) -> Iterator[Json]:
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise InputError(f"--dataset needs a package: {error}. Run: pip install datasets") from error
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file must not touch the network.
    datasets.logging.set_verbosity(logging.DEBUG if options.verbose else logging.CRITICAL)
    name, path = options.dataset, Path(options.dataset)
    source: Json = {"path": name}
    if path.is_file():
        if not path.stat().st_size:
            raise InputError(f"--dataset {name} is empty. Check the file.")
        source = {"path": FILE_FORMATS[path.suffix.lower()], "data_files": glob.escape(str(path.absolute()))}
        source |= {"encoding": "utf-8-sig"} if source["path"] == "text" else {}
    try:
        yield from datasets.load_dataset(**source, split=options.dataset_split, streaming=True)
    except UnicodeError as error:
        raise InputError(f"--dataset {name} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever its readers raise.
        raise InputError(f"Cannot read --dataset {name}: {explain_source_error(error)}") from error


def load_tokenizer(options: Options, report: Report) -> Any:
    def load(name: str) -> Any:
        bare = InputError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
        except Exception as error:  # Each tokenizer class fails in its own way.
            if Path(name).is_dir() and not any(re.search("token|vocab|[.]model$", f) for f in os.listdir(name)):
                raise bare from error
            raise InputError(f"Cannot load the tokenizer of {name}: {explain_source_error(error)}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # From a bare config, transformers makes an empty one.
            raise bare
        return tokenizer

    if options.tokenizer:
        return load(options.tokenizer)
    if options.model == "tiny" and not Path(options.model).exists():
        raise InputError("`tiny` has no tokenizer, and only 256 token ids. For text, choose a real model with --model.")
    try:
        return load(model_home(options))
    except InputError as error:
        message = f"{error} Using gpt2's, so lengths and loss are not this model's; see --tokenizer."
        report.warn("fallback_tokenizer", message)
    return load("openai-community/gpt2")


def pick_columns(row: Json, options: Options, report: Report) -> list[str]:
    """One column of text, token ids or messages, or those of a prompt and its completion."""
    asked = options.dataset_column
    choices = [[asked], asked.split(",", 1)] if asked else [names.split(",") for names in USUAL_COLUMNS]
    for names in choices:
        found = [[n] if n in row else [key for key in row if key.strip().lower() == n.strip().lower()] for n in names]
        if all(len(keys) == 1 for keys in found):
            return [keys[0] for keys in found]
    if not asked and len(row) == 1:
        return list(row)
    numeric, fitting = re.compile(r"[-+\d.,: ]*").fullmatch, set[str]()  # Every cell of a CSV file is text.
    for _, one in itertools.islice(stream_rows(options, report), 0 if asked else SAMPLED_ROWS):
        fitting |= {k for k, v in one.items() if isinstance(v, list) or (isinstance(v, str) and not numeric(v))}
    if len(fitting) == 1:
        return list(fitting)
    cause = f"no column {asked}" if asked else "no one column that is plainly its text"
    raise InputError(
        f"--dataset has {cause}. Give --dataset-column one of: {', '.join(row)}. "
        "Two, with a comma, are a prompt and its completion; more cannot be joined."
    )


def tokenise(values: list[Any], tokenizer: Any, where: str, limit: int) -> list[int] | None:
    if len(values) > 1 or not isinstance(text := values[0], str):
        conversations = load_addon("data_files", "A data set of conversations")
        with addon_errors(conversations.BadData):
            return conversations.encode_conversation(values, tokenizer, where)
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    enough = max(32 * limit, 2**16)  # Of a very long row, the start will do, as long as it ends far beyond the cut.
    if len(text) > enough and len(ids := tokenizer(text[:enough], verbose=False)["input_ids"]) > 2 * limit:
        return ids
    return tokenizer(text, verbose=False)["input_ids"]


def given_ids(ids: Any, row: Json, where: str, report: Report) -> list[int]:
    """A row's token ids, without the padding that its `attention_mask` marks, and with the targets of its `labels`."""
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise InputError(f"{where} has {ids!r:.40}, not text or token ids or messages. Check --dataset-column.")
    mask, labels = row.get("attention_mask"), row.get("labels")
    if mask is not None:
        if not (isinstance(mask, list) and len(mask) == len(ids) and all(flag in (0, 1) for flag in mask)):
            raise InputError(f"{where} has an attention_mask that is not a 0 or 1 for each token. Correct or drop it.")
        ids = list(itertools.compress(ids, mask))
        if isinstance(labels, list) and len(labels) == len(mask):
            labels = list(itertools.compress(labels, mask))
    if min(ids, default=0) < 0:
        raise InputError(f"{where} has token id {min(ids)}, outside the model's vocabulary. Check --dataset-column.")
    if not isinstance(labels, list):
        return ids
    marked = [~token if label == IGNORED else token for token, label in zip(ids, labels, strict=False)]
    if len(labels) == len(ids) and all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        return marked
    message = "The data set's labels are not its token ids or -100. They are ignored, and every token is a target."
    report.warn("labels_ignored", f"{message} Speed and memory hold; the loss is not that of your job.")
    return ids


def warn_about_padding(documents: list[Any], report: Report) -> None:
    filler = 0
    for document in documents:
        changes = np.flatnonzero(np.diff(document))
        repeats = max(changes[0], len(document) - changes[-1] - 2) if len(changes) else len(document) - 1
        filler += repeats if repeats > 2 else 0
    if (share := filler / sum(map(len, documents))) > 0.02:
        report.warn(
            "data_looks_padded",
            f"{share:.0%} of the tokens repeat one id at an end of their row. If that is padding, it is counted as "
            "tokens and overstates the speed. Remove it, or mark it in an attention_mask column.",
        )


def read_documents(options: Options, needed: int, vocabulary: int, report: Report) -> list[Any]:
    """The first usable documents that fill `needed` rows, in order, each cut to --seq-length."""
    documents: list[Any] = []
    columns, tokenizer, skipped, truncated, held = list[str](), None, 0, 0, 0

    def is_blank(value: Any) -> bool:
        return value is None or value == [] or (isinstance(value, str) and not value.strip())

    for where, row in stream_rows(options, report):
        columns = columns or ([] if all(map(is_blank, row.values())) else pick_columns(row, options, report))
        values, ids = [row.get(column) for column in columns], None
        if values and not is_blank(value := values[-1]):
            spoken = isinstance(value, list) and isinstance(value[0], dict)
            if len(values) > 1 or spoken or (isinstance(value, str) and columns[0].lower() != "input_ids"):
                tokenizer = load_tokenizer(options, report) if tokenizer is None else tokenizer
                ids = tokenise(values, tokenizer, where, options.seq_length)
            else:
                ids = given_ids(value, row, where, report)
        if ids is None or max(ids[1 : options.seq_length], default=-1) < 0:  # It has nothing to predict.
            skipped += 1
            continue
        truncated += len(ids) > options.seq_length
        ids = ids[: options.seq_length]
        if (highest := max(max(ids), ~min(ids))) >= vocabulary:
            raise InputError(
                f"{where} has token id {highest}, outside the model's vocabulary of {vocabulary}. "
                "Use a tokenizer that belongs to the model (--tokenizer)."
            )
        documents.append(np.array(ids, dtype=np.int32))
        held += len(ids)
        if held >= (needed + OPEN_ROWS) * options.seq_length if options.packing else len(documents) == needed:
            break
    if not documents:
        raise InputError(
            f"--dataset {options.dataset} has no row of two tokens or more with a target in its first "
            f"{options.seq_length}. Check the file and the column, or raise --seq-length."
        )
    if (len(columns) > 1 or spoken) and truncated > len(documents) / 2:
        message = f"{truncated:,} of {len(documents):,} conversations are cut at {options.seq_length} tokens"
        report.warn("answers_cut", f"{message}, so the loss may miss their answers. Raise --seq-length.")
    counts = {"rows": len(documents), "rows_skipped": skipped, "rows_truncated": truncated}
    source = {"column": ",".join(columns), "tokenizer": getattr(tokenizer, "name_or_path", None)}
    report.result["data"] = source | counts
    warn_about_padding(documents, report)
    return documents


# ---- saving.py -------------------------------------------------------------------------------------------------------
# Saving.


def resumed_data(plan: Plan, world: World, report: Report) -> Data:
    """The data from where --resume left off, if it is given. Refuses what cannot be resumed or saved."""
    o, stored = plan.options, plan.checkpoint or {}
    checkpoints = load_addon("checkpoint", "--save-dir" if o.save_dir else "--resume")
    few = (whole for _, whole in stored_weights({name: stored[name] for name in checkpoints.one_of_each(stored)}))
    report.job = checkpoints.identify_job(o, report.result, plan.config.get_text_config().to_dict(), few)
    with addon_errors(checkpoints.CheckpointError):
        saved = o.resume and checkpoints.find_start(o, report.job, report.warn)
        step, row = (saved.step, saved.position["rows"]) if saved else (0, 0)
        if len(set(world.gather(step))) > 1:
            raise InputError(f"The nodes find different steps in --resume {o.resume}. Use a folder that all share.")
        if o.save_dir:
            checkpoints.require_writable(Path(o.save_dir), step)
    data = load_data(plan.config, o, report, step, row)
    if saved:
        report.result.update(resumed_from=str(saved.path), command=repeat_command(altered(o, resume=str(saved.path))))
        checkpoints.compare_position(saved, checkpoints.position(o, row, data.tokens(0)), report.warn)
    if o.save_dir and not (o.dataset and (o.load_weights or o.method == "full")):
        what, flag = ("weights", "--load-weights") if o.dataset else ("tokens", "--dataset")
        report.warn("saving_random", f"The {what} are random, so what is saved serves only --resume. Add {flag}.")
    return data


def restore(trainer: Trainer, optimizer: Any, world: World, report: Report) -> None:
    report.enter("resuming")
    checkpoints = load_addon("checkpoint", "--resume")
    trainer.reshard()
    with addon_errors(checkpoints.CheckpointError):
        saved = checkpoints.newest(Path(report.result["resumed_from"]))
        if not checkpoints.load(saved, trainer.model, optimizer, world.device, world.hosts):
            logger.info("The ranks or devices are not those that saved, so any dropout draws other masks.")


def save(trainer: Trainer, optimizer: Any, data: Data, step: int, world: World, report: Report) -> InputError | None:
    """Write a checkpoint, and leave neither its memory nor a gather of the base to the steps that follow."""
    report.enter("saving")
    o, timing, start = data.options, report.result["timing"], time.perf_counter()
    checkpoints = load_addon("checkpoint", "--save-dir")
    position = checkpoints.position(o, data.rows(step).start, data.tokens(0))
    trainer.reshard()
    try:
        state = (trainer.model, optimizer, report.job, position)
        path = checkpoints.save(Path(str(o.save_dir)), step, *state, world.device, world.hosts)
    except checkpoints.CheckpointError as error:  # Every rank has it.
        return InputError(str(error))
    report.result["saved"].append(str(path))
    for module in (*find_blocks(trainer.model), trainer.model) if keeps_base(o) else ():
        module.unshard()  # type: ignore[operator]
    forget_peaks(world.device, release=False)
    timing["save_seconds"] = timing.get("save_seconds", 0) + time.perf_counter() - start
    return None


def report_to_trackers(options: Options, result: Json) -> bool:
    """After the result is safe. Returns False if a tracker failed."""
    failed, folder = False, Path(options.save_dir) if options.save_dir else None
    for name in options.report_to or ():
        try:
            with stdout_to_stderr():
                logger.info(f"Reported to {load_addon('trackers', '--report-to').report(name, strict(result), folder)}")
        except Exception as error:  # Their clients raise many kinds.
            failed = True
            logger.error(f"Cannot report to {name}: {first_line(error)}. The result above and --output are whole.")
    return not failed


# ---- signals.py ------------------------------------------------------------------------------------------------------
# Signals.


@contextlib.contextmanager
def on_ctrl_c(handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C, and ends the process once the result is safe. A second ends it at once."""
    came = []

    def stop(*_: Any) -> None:
        came.append(signal.signal(signal.SIGTERM, previous))
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if came:
            signal.raise_signal(signal.SIGTERM)


# ---- steps.py --------------------------------------------------------------------------------------------------------
# Steps.


@dataclass(frozen=True)
class Step:
    """One rank's part of a step. On a GPU the values are not ready until the next sync."""

    slots: int
    lengths: list[int]
    loss: Tensor | float
    grad_norm: Tensor | float
    end: Any
    targets: int = 0
    data_seconds: float = 0.0


def update(trainer: Trainer, optimizer: Any, options: Options, batches: list[Batch], first: bool) -> Any:
    """The work of one step. Returns its loss and its gradient norm."""
    losses = [forward_backward(trainer, b, n == options.grad_acc_steps, options) for n, b in enumerate(batches, 1)]
    grad_norm: Tensor | float = 0.0
    if optimizer is not None:
        if first:
            require_gradients(trainer)
        with trainer.span("optimizer"), torch.no_grad():
            gradients = [local(parameter.grad) for parameter in optimizer.param_groups[0]["params"]]
            grad_norm = torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
            optimizer.step()
            optimizer.zero_grad()
    return sum(losses[1:], losses[0]), grad_norm


def graphed_update(trainer: Trainer, optimizer: Any, options: Options) -> Any:
    def on_tensors(inputs: list[Any]) -> Any:
        batches = [Batch(ids, labels, mask, [], *rest) for ids, labels, mask, *rest in inputs]
        return update(trainer, optimizer, options, batches, True)

    return load_addon("cuda_graph", "--cuda-graphs").Graphed(on_tensors)


def train_step(
    trainer: Trainer, optimizer: Any, data: Data, world: World, bar: Any, step: int, graph: Any = None,
    fetch: Callable[[int], list[Batch]] | None = None,
) -> Step:  # fmt: skip
    with trainer.span(f"step {step}"):
        asked = time.perf_counter()
        with trainer.span("data"):
            batches = fetch(step) if fetch else list(data.step(step, world))
        waited = time.perf_counter() - asked
        if graph is None:
            loss, grad_norm = update(trainer, optimizer, data.options, batches, step == data.first_step)
        else:
            share = functools.partial(torch.full, (), device=world.device)
            inputs = [(b.input_ids, b.labels, b.mask, share(float(b.share)), b.packing) for b in batches]
            loss, grad_norm = graph(inputs)
    bar.update()
    slots, lengths = sum(b.input_ids.numel() for b in batches), [length for b in batches for length in b.lengths]
    return Step(slots, lengths, loss, grad_norm, mark(world.device), sum(b.targets for b in batches), waited)


def new_optimizer(trainer: Trainer, options: Options) -> Any:
    if options.forward_only:
        return None
    return torch.optim.AdamW(trainer.trainable().values(), options.lr, fused=True, capturable=options.cuda_graphs)


def run_steps(
    step_once: Callable[[int], Step], numbers: range, world: World, whole_steps: bool = False
) -> tuple[list[Step], Any, float, bool]:
    """The timed region. Returns this rank's steps, their starting mark, the wall-clock seconds, and if Ctrl-C came."""
    steps, stopped = [], False
    world.synchronize()
    wall, start = time.perf_counter(), mark(world.device)
    try:
        with interrupt_together(world, whole_steps) as poll:
            for number in numbers:
                steps.append(step_once(number))
                poll()
    except KeyboardInterrupt:
        stopped = True
    world.synchronize()
    return steps, start, time.perf_counter() - wall, stopped


@contextlib.contextmanager
def interrupt_together(world: World, whole_steps: bool = False) -> Iterator[Callable[[], None]]:
    """A rank that stopped mid-step would hang the others, so Ctrl-C is held until `poll` raises it on all of them."""
    pressed: list[bool] = []
    votes = []

    def poll() -> None:
        if world.size == 1:
            return signal.default_int_handler(signal.SIGINT, None) if pressed else None
        vote = torch.tensor([len(pressed)])
        votes.append((vote, dist.all_reduce(vote, group=world.hosts, async_op=True)))
        if len(votes) > 1:
            vote, work = votes.pop(0)  # The vote of the step before, which has long arrived.
            work.wait()
            if vote:
                raise KeyboardInterrupt

    if world.size == 1 and not whole_steps:
        yield lambda: None
        return
    with on_ctrl_c(lambda *_: pressed.append(True)):
        yield poll
        poll()
        poll()


def merge_ranks(
    steps: list[Step], start: Any, first: int, world: World, options: Options, resumed_at: int = 0
) -> list[Json]:
    """The result's steps, from every rank's. A step ends when its slowest rank does."""
    mine = [
        replace(s, loss=float(s.loss), grad_norm=float(s.grad_norm), end=seconds_between(start, s.end)) for s in steps
    ]
    merged, previous_end = [], 0.0
    for number, parts in enumerate(zip(*world.gather(mine), strict=True), first):
        end, lengths = max(part.end for part in parts), [length for part in parts for length in part.lengths]
        norms = [part.grad_norm for part in parts[: shard_count(options)]]  # Those of one replica.
        merged.append({
            "step": number,
            "warmup": number < resumed_at + options.skip_iters,
            "seconds": end - previous_end,
            "slots": sum(part.slots for part in parts),
            "tokens": sum(lengths),
            "targets": sum(part.targets for part in parts),
            "loss": sum(part.loss for part in parts),
            "grad_norm": None if options.forward_only else math.hypot(*norms),
        })  # fmt: skip
        previous_end = end
    return merged


# ---- measure.py ------------------------------------------------------------------------------------------------------
# Measure.


def measure(trainer: Trainer, data: Data, world: World, report: Report) -> InputError | None:
    """Run and record the warm-up steps and the timed steps. Saves come between stretches; a failed one is returned."""
    o, result, on_gpu = data.options, report.result, world.device.type == "cuda"
    trainer = replace(trainer, span=torch.cuda.nvtx.range) if o.nvtx else trainer
    optimizer = new_optimizer(trainer, o)
    graph = graphed_update(trainer, optimizer, o) if o.cuda_graphs else None
    if world.size > 1:
        trainer.model.register_forward_hook(lambda *_: setattr(report, "passes", report.passes + 1))
    torch.manual_seed(seed_for(o.seed, f"dropout {world.rank}" + f" from {data.first_step}" * bool(o.resume)))
    if o.resume:
        restore(trainer, optimizer, world, report)
    warm = min(data.first_step + o.skip_iters, o.max_steps)
    saves = {*range(0, o.max_steps, o.save_every or o.max_steps), o.max_steps} if o.save_dir else set()
    edges = sorted(edge for edge in {data.first_step, warm, o.max_steps, *saves} if edge >= data.first_step)
    own: Any = Counter()
    early_peaks, memories, failure = Counter[str](), [], None
    bar = tqdm(initial=data.first_step, total=o.max_steps, unit="step", disable=world.rank > 0 or None)
    with bar, prefetching(data, world) as fetch, contextlib.ExitStack() as capture:
        step_once = functools.partial(train_step, trainer, optimizer, data, world, bar, graph=graph, fetch=fetch)
        for begin, end in itertools.pairwise(edges):
            report.enter("the warm-up steps" if begin < warm else "the timed steps")
            if begin == warm:
                compilations, setup_peak = trainer.compiler.compilations(), take_peak(world.device)
                capture.enter_context(torch.cuda.profiler.profile() if o.nvtx else contextlib.nullcontext())
            steps, start, wall, stopped = run_steps(step_once, range(begin, end), world, bool(o.save_dir))
            result["steps"] += merge_ranks(steps, start, begin, world, o, data.first_step)
            if begin >= warm and steps:
                own.update(seconds=seconds_between(start, steps[-1].end), tokens=sum(sum(s.lengths) for s in steps))
                own.update(wall=wall, waited=sum(step.data_seconds for step in steps))
                memories.append(memory_figures(trainer, optimizer, on_gpu, setup_peak, graph))
                spare = spare_bytes(world)
            elif end in saves:  # The save forgets them.
                early_peaks |= Counter(setup_peak_bytes=take_peak(world.device) or 0, host_peak_bytes=host_peak_bytes())
            if steps and (end in saves or (saves and stopped)):
                failure = save(trainer, optimizer, data, begin + len(steps), world, report)
            if stopped:
                result.update(status="interrupted", error=f"Interrupted after {len(result['steps'])} steps.")
            if stopped or failure:
                break
    if memories:
        result["compile"]["recompiles_while_timed"] = max(world.gather(trainer.compiler.compilations() - compilations))
        result["timing"].update(timed_wall_seconds=own["wall"], data_wait_seconds=max(world.gather(own["waited"])))
        result["memory"] = worst_memory(world.gather(worst_memory([*memories, memories[0] | early_peaks])))
        mine = {"seconds": own["seconds"], "tokens": own["tokens"], "spare_bytes": spare}
        for rank, figures in zip(result["link"]["ranks"], world.gather(mine), strict=True) if result["link"] else ():
            rank.update(figures)
    return failure


# ---- resolve.py ------------------------------------------------------------------------------------------------------
# Resolve.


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


# ---- parallel/launch.py ----------------------------------------------------------------------------------------------
# Launch.


def launch_ranks(ranks: int, argv: Sequence[str]) -> int:
    """Run this script under torchrun, and return the ranks' own exit status where torchrun would give 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher.append("--signals-to-handle=SIGTERM,SIGHUP,SIGQUIT")  # On Ctrl-C it would kill the ranks after 30 s.
    pressed: list[bool] = []

    def pass_on(*_: Any) -> None:
        pressed.append(True)
        for child in (children := psutil.Process().children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGINT if len(pressed) == 1 else signal.SIGKILL)
        if len(pressed) > 1 or not children:
            raise SignalException("Ctrl-C", signal.SIGTERM)
        os.write(2, b"Stopping. Ctrl-C again ends the run at once, with no result.\n")

    with tempfile.NamedTemporaryFile("r") as handover, patch.dict(os.environ, {HANDOVER: handover.name}):
        try:
            with on_ctrl_c(pass_on):
                torchrun.run(torchrun.parse_args([*launcher, "--", str(script_path()), *argv]))
        except SignalException as stop:
            return 130 if pressed else 128 + stop.sigval
        except ChildFailedError as failed:
            codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
            if found := json.loads(handover.read() or "{}"):
                return report_death(found["result"], codes) if found["result"] else found["status"]
            known = [code for code in codes.values() if code in (2, 3, 4, 130)] + [130] * len(pressed)
            if known or min(codes.values()) > 0:
                return known[0] if known else 1
            result = new_report(resolve_options(parse_options(argv))).result  # No rank lived to say anything.
            return report_death(result | {"failed_rank": min(codes, key=codes.__getitem__)}, codes)
    return 0


# ---- parallel/watchdog.py --------------------------------------------------------------------------------------------
# Watchdog.


class Watchdog:
    """Ends this rank when any rank fails, dies or stalls. It has threads, since the main one may be in a collective."""

    def __init__(self, world: World, report: Report) -> None:
        store: Any = world.store
        self.store = store.clone()  # NCCL can block the first connection.
        self.world, self.report = replace(world, store=self.store), report
        self.timeout = Options(**report.result["config"]).stall_timeout
        self.leaving = threading.Event()  # Set once the main thread is free, and can end the rank itself.
        self.left, self.ticks_unanswered = threading.Event(), 0
        self.stdout, self.stdout_fd = sys.stdout, os.dup(1)
        self.signals, self.wakeup = os.pipe()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.listen, self.patrol, self.guard)]

    def __enter__(self) -> Watchdog:
        os.set_blocking(self.wakeup, False)
        self.old_wakeup = signal.set_wakeup_fd(self.wakeup)  # A handler alone would wait for the main thread.
        self.old_handler = signal.signal(signal.SIGTERM, lambda *_: None)
        self.goodbye: Any = dist.irecv(torch.zeros(1), (self.world.rank - 1) % self.world.size, self.world.hosts)
        os.register_at_fork(after_in_child=lambda: None if self.leaving.is_set() else self.restore_signals())
        self.post()
        for thread in self.threads:
            thread.start()
        return self

    def restore_signals(self) -> None:
        signal.signal(signal.SIGTERM, self.old_handler)
        signal.set_wakeup_fd(self.old_wakeup)

    def __exit__(self, *_: Any) -> None:
        self.leaving.set()
        self.left.set()
        self.say_goodbye()
        self.restore_signals()
        for thread in self.threads:
            thread.join(20)
        for descriptor in (self.signals, self.wakeup, self.stdout_fd):
            os.close(descriptor)

    def say_goodbye(self) -> None:
        with contextlib.suppress(RuntimeError):
            sent: Any = dist.isend(torch.zeros(1), (self.world.rank + 1) % self.world.size, self.world.hosts)
            sent.wait(timedelta(seconds=10))

    def end(self, failure: RankFailure | None) -> None:
        if failure is not None:
            os.dup2(self.stdout_fd, 1)
            sys.stdout = self.stdout
            report_failure(failure, self.report, self.world)
        if not self.leaving.is_set():
            self.say_goodbye()
            os._exit(1)

    def listen(self) -> None:
        """Each rank waits for the goodbye of the one before it. A process that dies closes its sockets instead."""
        try:
            self.goodbye.wait(timedelta(days=365))
        except RuntimeError:
            self.end(RankFailure((self.world.rank - 1) % self.world.size, death_text(None), died=True))

    def patrol(self) -> None:
        last, since, rank = None, time.monotonic(), self.world.rank
        try:
            while not self.leaving.is_set() and not self.store.check(["reported"]):
                if (progress := self.post()) != last:
                    last, since = progress, time.monotonic()
                elif time.monotonic() - since > self.timeout and (stall := self.find_stall(progress)):
                    return self.end(stall)
                signalled = select.select([self.signals], [], [], TICK_SECONDS)[0]
                if signalled and signal.SIGTERM in os.read(self.signals, 64):
                    self.leaving.wait(ECHO_SECONDS / 2)
                    return self.end(RankFailure(rank, f"Killed by SIGTERM in {self.report.phase}."))
        except dist.DistError:
            if self.leaving.wait(ECHO_SECONDS * (rank > 0)):
                return None
            return self.end(RankFailure(None, "The launcher is gone. Its log may say why.") if rank == 0 else None)
        return self.end(None)

    def guard(self) -> None:
        """A frozen store blocks every thread that calls it. Then the first rank of each node reports alone."""
        leads = os.environ.get("LOCAL_RANK", "0") == "0"
        while not self.left.wait(TICK_SECONDS):
            self.ticks_unanswered += 1  # Ticks, and not the clock: a held GIL stops all threads alike.
            if self.ticks_unanswered * TICK_SECONDS > max(self.timeout, REPORT_SECONDS) + ECHO_SECONDS * (not leads):
                self.world = replace(self.world, store=None)
                self.leaving.clear()
                message = "The head node is frozen or cut off: its store does not answer, and --stall-timeout ran out."
                self.end(RankFailure(None, message) if leads else None)

    def post(self) -> tuple[int, str, int]:
        """Tell the others where this rank is. Returns its progress: collectives begun, phase and passes."""
        meshes = list(self.world.meshes.values())
        groups: set[Any] = {dist.group.WORLD, self.world.hosts, *(g for mesh in meshes for g in mesh.get_all_groups())}
        begun, phase = sum(group._get_sequence_number_for_group() for group in groups), self.report.phase
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = f"{phase}, at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        self.store.set(f"state {self.world.rank}", json.dumps([begun, where, time.monotonic()]))
        self.ticks_unanswered = 0
        return begun, phase, self.report.passes

    def find_stall(self, progress: tuple[int, str, int]) -> RankFailure | None:
        """Blame the rank that has begun the fewest collectives, or one that no longer posts."""
        keys = [f"state {rank}" for rank in range(self.world.size)]
        before = self.store.multi_get(keys)
        for _ in range(4):
            if self.leaving.wait(TICK_SECONDS) or self.post() != progress:
                return None
        after = self.store.multi_get(keys)
        begun, rank, where = min((state[0], rank, state[1]) for rank, state in enumerate(map(json.loads, after)))
        limit = f"--stall-timeout {self.timeout} s ran out; raise it if the work is only slow."
        if begun == progress[0] and progress[1] not in WATCHED_PHASES:  # This rank waits for no other.
            return None
        if silent := [rank for rank, state in enumerate(before) if state == after[rank]]:
            return RankFailure(silent[0], f"Stalled and silent, as a stopped or cut-off process is. {limit}")
        if begun < progress[0]:
            return RankFailure(rank, f"Stalled in {where}, while other ranks waited. {limit}")
        if all(json.loads(state)[0] == begun for state in after):
            return RankFailure(None, f"All ranks stalled in {where}. On GPUs, NCCL_DEBUG=INFO may show why. {limit}")
        return None


# ---- prepare.py ------------------------------------------------------------------------------------------------------
# Prepare.


def offloaded_bytes(weights: list[Tensor], shards: int) -> int:
    """A rank's host memory under --cpu-offload. torch rounds each pinned tensor up to a power of two."""
    sizes = [(padded_bytes([weight], shards) // shards, weight.requires_grad) for weight in weights]
    return sum(2 ** (size - 1).bit_length() * (1 + trained) + 2 * size * trained for size, trained in sizes)


def require_room(weights: list[Tensor], options: Options, world: World) -> None:
    whole, offloaded = tensor_bytes(weights), options.cpu_offload and world.device.type == "cuda"
    needed = whole // shard_count(options) * (not offloaded) + whole * options.no_reshard_after_forward
    if needed > (free := free_bytes(world)):
        raise MemoryError(f"the weights take {size_text(needed)} a rank, and {size_text(free)} are free")
    if offloaded:
        needed = offloaded_bytes(weights, shard_count(options))
        if needed > (free := min(world.gather(free_host_bytes()))):
            raise MemoryError(f"--cpu-offload takes {size_text(needed)} a rank, and the host has {size_text(free)}")


def require_one_job(options: Options, model: Json, world: World) -> None:
    """Each node has a command line of its own, and only its paths and logs may differ."""
    own = {"model", "dataset", "tokenizer", "output", "verbose", "stall_timeout", "report_to"}
    job = {name: value for name, value in vars(options).items() if name not in own}
    job |= {"model": f"of {model['parameters_base']:,} parameters", "dataset": bool(options.dataset)}
    job["profile"] = bool(options.profile)
    first, *others = world.gather(job)
    for (rank, other), name in itertools.product(enumerate(others, 1), job):
        if other.get(name) != first.get(name):
            raise InputError(
                f"--{name.replace('_', '-')} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}. "
                "Give every node the same flags."
            )


def describe_simulation(groups: list[list[Tensor]], options: Options, report: Report) -> Json:
    ranks, sent = options.simulate_world_size, bytes_sent(count_traffic(groups, options))
    report.warn(
        "simulated",
        f"This is one simulated rank of {ranks}. Communication ({size_text(sent)} a step) and NCCL's own memory are "
        "left out; a local copy stands in. The loss means nothing. `peftbench plan` estimates what a link allows.",
    )
    return {"world_size": ranks, "bytes_per_step": sent, "communication_included": False, "loss_meaningful": False}


def prepare(options: Options, world: World, report: Report) -> tuple[Plan, Data, Flops | str]:
    """Read and test every input, before any weight takes memory."""
    find_kernels(options.kernels, load=not options.check)
    if options.kernels == "fused":
        folders = [Path(load_addon(name, "--kernels fused").__file__).parent for name in ("fused", "fp8")]
        files = [file for folder in folders[: 1 + options.fp8] for file in sorted(folder.glob("*.py"))]
        report.result["environment"]["fused_sha256"] = source_hash(files)
    report.result["environment"] |= own_kernels_hash(options.kernels)
    if options.cuda_graphs:
        load_addon("cuda_graph", "--cuda-graphs")
    if options.profile:
        writable_folder(options.profile, "--profile")
    if options.report_to and world.rank == 0:
        with addon_errors(ValueError):
            load_addon("trackers", "--report-to").require(options.report_to)
    if "thunder" in options.jit_backend:
        thunder_settings(options)
    config, source = load_config(options)
    model = meta_model(config, options)
    flops = count_flops(model, options.forward_only)
    result = report.result
    result["model"] = describe_model(model, flops, options)
    result["model"].update(config_source=source, vocabulary=config.get_text_config().vocab_size)
    check_length(model, options.seq_length, report)
    plan = Plan(options, config, find_checkpoint(model, options) if options.load_weights else None)
    saving = options.save_dir or options.resume
    data = resumed_data(plan, world, report) if saving else load_data(config, options, report)
    warn_about_idle_flags(options, report)
    require_room(list(quantised(model, options).parameters()), options, world)
    if options.method == "qlora":
        result["model"]["parameters_quantised"] = load_addon("quantise", "--method qlora").count(model)
    return plan, data, flops


# ---- profile.py ------------------------------------------------------------------------------------------------------
# Profile.


PROFILED_STEPS = 3  # The trace has one more before them, in which the profiler starts and the host gets ahead.


def trace_steps(trainer: Trainer, data: Data, world: World, numbers: Sequence[int]) -> dict[str, Path]:
    """Run some of the timed steps again, and write this rank's files."""
    o, on_gpu = data.options, world.device.type == "cuda"
    endings = {"trace": "json", "operators": "txt"} | ({"memory": "pickle"} if on_gpu else {})
    folder = writable_folder(o.profile, "--profile")
    files = {kind: folder / f"rank-{world.rank}.{kind}.{ending}" for kind, ending in endings.items()}
    files["trace"].unlink(missing_ok=True)  # torch only logs a failure to write it.
    trainer = replace(trainer, span=lambda name: torch.profiler.record_function(f"peftbench {name}"))
    optimizer, turns = new_optimizer(trainer, o), itertools.cycle(numbers)
    graph = graphed_update(trainer, optimizer, o) if o.cuda_graphs else None
    kinds = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * on_gpu
    with prefetching(data, world) as fetch:

        def run_more(count: int) -> None:
            for number in itertools.islice(turns, count):
                train_step(trainer, optimizer, data, world, tqdm(disable=True), number, graph, fetch)
            world.synchronize()

        if on_gpu:  # Recording each allocation's stack is slow, so it has steps of its own.
            torch.cuda.memory._record_memory_history(stacks="python")
        run_more(2)
        if on_gpu:
            torch.cuda.memory._dump_snapshot(str(files["memory"]))
            torch.cuda.memory._record_memory_history(None)
        with torch.profiler.profile(activities=kinds, record_shapes=True, acc_events=True) as profiler:
            run_more(1 + PROFILED_STEPS)
    profiler.export_chrome_trace(str(files["trace"]))
    order = f"self_{'device' if on_gpu else 'cpu'}_time_total"
    files["operators"].write_text(profiler.key_averages().table(order, row_limit=-1, max_name_column_width=100))
    if not files["trace"].exists():
        raise InputError(f"torch could not write {files['trace']}. Check that the disk has room.")
    return files


def profile_run(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """After the figures are made, so that neither the profiler nor a failure here can touch them."""
    report.enter("profiling")
    release_memory()
    o, start = data.options, time.perf_counter()
    timed = [step for step in report.result["steps"] if not step["warmup"]]
    files = trace_steps(trainer, data, world, [step["step"] for step in timed])
    mine: Json = {"rank": world.rank, "files": {kind: str(path) for kind, path in files.items()}}
    traces, problem = None, None
    try:
        traces = load_addon("trace_summary", "Splitting the profile")
        mine |= traces.split(files["trace"], world.device.type == "cuda")
    except (InputError, ValueError) as error:
        problem = str(error)
    profile = report.result["profile"] = {"folder": o.profile, "steps": PROFILED_STEPS, "ranks": world.gather(mine)}
    for message in (problems := list(filter(None, world.gather(problem)))):
        report.warn("profile_not_split", message)
    if traces and not problems:
        unprofiled = statistics.mean(timed[n % len(timed)]["seconds"] for n in range(3, 3 + PROFILED_STEPS))
        waited = report.result["timing"]["data_wait_seconds"] / len(timed)
        profile |= traces.summarise(profile["ranks"], unprofiled, o, not why_no_graph(o), waited)
    if world.rank == 0 and (older := files["trace"].with_name(f"rank-{world.size}.trace.json")).exists():
        logger.warning(f"{older} and the files of higher ranks are from another run.")
    report.result["timing"]["profile_seconds"] = time.perf_counter() - start


if __name__ == "__main__":
    sys.exit(main(started=STARTED))
