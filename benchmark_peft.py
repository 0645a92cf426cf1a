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
  python benchmark_peft.py --config sft.yaml --mbs 4 --no-gradient-checkpointing
  torchrun --nproc_per_node=8 benchmark_peft.py --strategy fsdp2

Exit status: 0 done, 2 bad options or input, 3 out of memory, 4 check failed, 130 interrupted, 1 anything else.
"""

# Generated from peftbench/core/ by scripts/bundle. Edit the modules there, and not this file.
#
# Contents. A banner with its path begins each module.
#   run.py                      A run, stage by stage. Start reading here; steps.py has the timed region.
#   errors.py                   The errors of a run, and the wording of those that libraries raise.
#   redact.py                   Keeps the passwords and tokens of URLs out of logs, results and trackers.
#   flags.py                    How a flag is declared and parsed. The flags themselves are in options.py.
#   options.py                  Every flag of a run, declared once.
#   derived.py                  What follows from the options and the launcher's environment alone.
#   addon_loader.py             Add-ons and the user's own kernels, which are imported only when a flag asks for them.
#   model/shapes.py             The built-in shapes: configs that need no network, token or licence.
#   file_flags.py               The flags that --config stands for. An add-on reads the file.
#   inputs.py                   The files that a run reads, none of which --output may replace.
#   limits.py                   The sizes past which a job is refused. They are well above real use, and catch a slip before it eats the machine.
#   validation.py               Refuses the options that are wrong on any machine.
#   command_line.py             From a command line to options, and back.
#   startup.py                  The start of a run as a program: the options are read before the libraries are.
#   result.py                   The result of a run, as --output writes it. docs/reference defines each key.
#   text.py                     Sizes, recipes and parts of a result in words, for summaries and messages.
#   advice.py                   Warnings about a run's flags and steps, and what to try when it fails.
#   compat/pytorch.py           What a run needs of torch, and torch offers under no public name or under several.
#   signals.py                  Ctrl-C, SIGTERM and SIGHUP in one process. The first of them asks it to stop and keep its work.
#   parallel/nodes.py           What the nodes of a job settle before any collective: their kind of device, and gloo's network interface.
#   parallel/world.py           The ranks of a job, and how they meet.
#   data/batches.py             The rows of each step, collated into micro-batches.
#   parallel/shards.py          Tensors that FSDP2 may have cut into a shard of rows for each rank.
#   memory.py                   Free memory, peaks, and whether the weights can fit at all.
#   compat/transformers.py      Work-arounds for transformers 5.17 to 5.27, and what is read off its private attributes.
#   model/config_faults.py      The values in a config.json that no model can have.
#   model/quantisation.py       A config's `quantization_config`: which schemes load, and which a job keeps.
#   model/config.py             The model's config: built in, from a folder or from the hub.
#   compat/peft.py              Work-arounds for peft 0.21 and 0.22, and the layers on which its all-linear would put a useless adapter.
#   compat/conversions.py       From a checkpoint's keys to a model's, by the machinery inside `from_pretrained` of transformers 5.17 to 5.27.
#   model/structure.py          What is read off a model: its blocks, its vision and audio towers, and the names of its tensors.
#   model/pretrained.py         --load-weights: finds each of the model's tensors in a checkpoint's files, and reads only what is asked for.
#   model/storage.py            Ways to store a frozen weight in fewer bits. Each is an add-on that follows one protocol.
#   compat/linear_attention.py  Work-arounds for flash-linear-attention 0.6, and for how transformers 5.17 to 5.27 call such packages.
#   model/linear_attention.py   Linear attention by the gated delta rule: whose kernels will run it, and its packed rows.
#   model/experts.py            The routed experts of a mixture, and their routers.
#   model/targets.py            From --lora-targets to the modules and parameters that peft is asked to adapt.
#   model/lora.py               LoRA adapters: where they go, and their first values.
#   compat/varlen.py            Causal attention inside each document of a packed row, as one operator that every backend can trace.
#   model/packed_attention.py   Attention for --packing: transformers' blocks call the varlen operator, and need no mask.
#   model/build.py              From a config to a model on the meta device, with its adapters and kernels.
#   model/skew.py               The hook of --routing-skew, which acts on random weights as they are drawn.
#   model/weights.py            Gives the meta model its memory and its values, random or loaded, after it is sharded.
#   compat/dynamo.py            dynamo's settings, counters and errors, all of which are private.
#   compat/thunder.py           Work-arounds for lightning-thunder 0.2.7, and what is read off its internals.
#   data/packing.py             Which documents share a row under --packing. The order is part of the checkpoint format.
#   data/subsets.py             What to say when --dataset-config is missing or wrong.
#   data/rows.py                The rows of --dataset as they are stored.
#   data/columns.py             Which columns of a row to train on, and which others hold content that would go unread.
#   data/faults.py              Warnings about single rows: one for each cause, with the first row that has it and a count.
#   data/token_ids.py           Rows that the data set gives as token ids, with the masks and the boundaries that come with them.
#   data/tokens.py              The tokenizer, and the token ids of a text.
#   data/reader.py              From one row of --dataset to its documents, whichever kind of row it is.
#   data/documents.py           Reads as many documents of --dataset as the run needs, and no more.
#   data/load.py                A run's data: the documents, the widths that they are padded to, and their packing.
#   compile.py                  Compilation by inductor or Thunder, with an account of what really ran; and gradient checkpointing.
#   loss.py                     The root module that turns a batch into its mean loss: the model's own, or one that never holds all the logits.
#   parallel/averaging.py       DDP in a CUDA graph: the ranks average their gradients after the backward pass, with no wrapper around the model.
#   parallel/sharding.py        FSDP2 and DDP.
#   trainer.py                  From a plan to a model that can train: meta model, kernels, compilation, sharding, and only then weights.
#   hook_pass.py                A forward pass for the sake of hooks on the model, outside the steps.
#   model/flops.py              Model FLOPs of a token, for MFU.
#   row_probes.py               Probes of whether a document is computed as it would be alone, whatever its row's width and its place in it.
#   clock.py                    Moments on the device's clock, which can be taken without waiting for it.
#   steps.py                    The timed region, and one step inside it.
#   warmup.py                   The passes before the steps: the probe of packing, compilation, and a first pass at each length.
#   check/outcomes.py           The first step's loss and gradients, from the chosen recipe and from the stock model.
#   check/bounds.py             How far two outcomes are apart, and how far they may be.
#   check/size.py               The job that the check runs: as many of the run's layers as fit in float32, and no dropout.
#   check/verdict.py            Runs --check, on models of its own that are gone before the timing.
#   provenance.py               Which of our code runs: where the single file is, and the hashes that a result records.
#   environment.py              The machine and the software that a result records.
#   expert_load.py              How unevenly the routers of a mixture spread their tokens, from one pass before the steps.
#   output.py                   Files, logs and standard output.
#   stats.py                    The 95% interval of one run's speed.
#   summary.py                  The summary that a run prints. It reads only the result, so a stored one can be summarised too.
#   publish.py                  Hands a result over: the summary, --output and --report-to.
#   failures.py                 Turns an exception into a message, a result and an exit status, on one rank only.
#   gpu_watch.py                Watches the GPU while it is timed: whether it is shared or throttled, and the energy that it takes.
#   gpu_support.py              Whether torch can use this machine's GPUs, and whether they can run the job.
#   spare_memory.py             What --fast adds to the fused kernels where memory is spare: gathered blocks, and attention's output.
#   fast.py                     What --fast chooses, once the machine and the model are known.
#   hardware.py                 The GPUs that MFU and `peftbench plan` know.
#   saving.py                   --save-dir and --resume: where the checkpoint add-on joins a run.
#   measure.py                  Runs the warm-up steps and the timed steps, in stretches with the saves between them.
#   parallel/traffic.py         The collectives of a step, counted from the weights' shapes. A test holds this to what FSDP2 and DDP send.
#   parallel/link_advice.py     Says when the links limit a run, and which flags would help and fit.
#   file_account.py             What of --config takes the model or the data to decide: its targets, and where the run differs from its job.
#   model/weight_form.py        What a result says of quantised weights: how they are kept and multiplied, and where that is not the config's way.
#   model/describe.py           What a result says of the model, all of it read off the meta device.
#   parallel/replicas.py        Ranks on different kinds of device, which draw different numbers from one seed.
#   prepare.py                  Reads and tests every input before any weight takes memory, and then makes the trainer ready.
#   pricing.py                  What a job takes at the measured speed: an epoch's hours and cost, and the energy of a token.
#   figures.py                  From a measurement to the result's figures.
#   keep_gathered.py            --keep-gathered auto: how many blocks the spare memory holds, from a step with none.
#   model/attention_choice.py   The attention of a model that has no SDPA, where --attn-implementation does not name one.
#   resolve.py                  The choices that depend on the machine: `auto`, the default model and its attention. fast.py has those of --fast.
#   parallel/launch.py          Starts the ranks of --devices under torchrun.
#   parallel/links.py           Measures the links between the ranks, before the model is built.
#   parallel/watchdog.py        Ends every rank, with one report, when any rank fails, dies or stalls.
#   profile.py                  --profile: a few more steps under torch's profiler, after the figures are made.
#   released.py                 Names of earlier releases, for the programs that take them from benchmark_peft.py. Nothing of ours uses them.

from __future__ import annotations
import argparse
import ast
import atexit
import bisect
import contextlib
import copy
import ctypes
import datetime
import enum
import errno
import functools
import gc
import glob
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import ipaddress
import itertools
import json
import logging
import math
import operator
import os
import platform
import re
import select
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import types
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, IO, NamedTuple, NoReturn, Protocol, TextIO, TypedDict, cast
from unittest.mock import patch


# ---- run.py ----------------------------------------------------------------------------------------------------------
# A run, stage by stage. Start reading here; steps.py has the timed region.


def run(options: Options, world: World, report: Report, started: float) -> None:
    """One run, from resolved options to a filled-in report."""
    agree_on_attention(options, world, report)
    require_same_flags(options, world)  # Which collectives follow depends on them.
    result = report.result
    result["environment"]["device_name"] = device_names(world)
    foreign_bytes = foreign_gpu_bytes(world)

    with holding_save_dir(options, world, report):
        # Read and test every input, while the model is still on the meta device.
        job = prepare_job(options, world, report)
        require_one_job(options, result["model"], world)
        if job.data.first_step == options.max_steps:  # A requeued job that was done.
            return
        if options.keep_gathered == "auto":
            keep_what_fits(job, world, report)
        study_links(job.weight_groups, options, world, report)
        if options.check and not passes_check(job.plan, job.data, world, report):
            return
        build_and_measure(job, world, report, started, foreign_bytes)


def build_and_measure(job: Job, world: World, report: Report, started: float, foreign_bytes: int) -> None:
    options = job.plan.options
    result = report.result

    # Apply the kernels, shard, give the weights their values, and compile.
    compiling = "" if options.jit_backend == "eager" else f" and compiling with {options.jit_backend}"
    logger.info(f"Building {options.model}{compiling}")
    with ready_trainer(job, world, report) as trainer:
        if world.on_gpu and not job.data.widths:
            result["timing"]["length_warmup_seconds"] = warm_lengths(trainer, job.data, world)
        probe_rows(trainer, job.data, world, report)
        record_expert_load(trainer, job.data, world, report)
        release_memory()

        # The warm-up steps and the timed steps. From here on there is work to keep, so a signal has to wait.
        with STOP.held():
            with watch_gpu(world, foreign_bytes, report):
                result["timing"]["setup_seconds"] = time.perf_counter() - started
                measurement = take_steps(trainer, job.data, world, report)
            result["compile"].update(trainer.compiler.describe())
            warn_about_executors(report, options)
            record_figures(measurement, job, world, report)

        if options.profile and measurement.ran_to_the_end and timed_steps(measurement.steps):
            profile_run(trainer, job.data, world, report)
    if measurement.failed_save:
        raise measurement.failed_save


def run_and_publish(options: Options, argv: Sequence[str], started: float) -> int:
    """Join or start the ranks, run, and write a result however that ends. Returns the exit status."""
    report = new_report(options)
    world = None
    watchdog = None
    with stdout_to_stderr(), STOP.held(), contextlib.ExitStack() as until_published:
        with contextlib.ExitStack() as until_run_ends:
            try:
                with STOP.at_once(), naming_the_file(options.config):
                    options = resolve_options(options)
                    if options.devices > 1 and not under_launcher():
                        with real_stdout(), STOP.held():
                            return launch_ranks(options.devices, argv)
                    report = new_report(options)
                    if options.fast:
                        given = options
                        options = choose_fast(given, argv)
                        report = new_report(options)
                        announce_fast(given, options, report)
                    world = join_world(options)
                    if world.size > 1:
                        until_published.enter_context(stopping_on_sigterm(is_rank=True))
                        watchdog = until_run_ends.enter_context(Watchdog(world, report))
                    run(options, world, report, started)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if watchdog is None:
                    leave_world(world)
                else:
                    watchdog.leaving.set()
                return report_failure(error, report, world)
        return finish(options, report.result, world)


def finish(options: Options, result: Result, world: World) -> int:
    """Rank 0 publishes the result of a run that raised nothing."""
    status = EXIT_STATUS[result["status"]]
    if world.rank == 0:
        if result["error"]:
            logger.error(result["error"])
        if would_replace_figures(result, options.output):
            logger.info(f"{options.output} has the figures of the run that saved that step, and stays as it is.")
        elif not publish(result, options.output):
            status = 1
        hand_over(status)
    if world.store is not None:
        world.synchronize()  # No rank may exit before the result is written.
    leave_world(world)
    if world.rank == 0 and not report_to_trackers(options, result):
        return status or 1
    return status


def main(argv: Sequence[str] | None = None, started: float | None = None) -> int:
    """Run the benchmark with these flags, and return the exit status."""
    started = started or time.perf_counter()
    argv = sys.argv[1:] if argv is None else argv
    options = parse_options(argv)
    set_up_logs(options.verbose)
    is_rank = under_launcher() and options.devices > 1  # While it waits to join the others, no handler could run.
    with contextlib.nullcontext() if is_rank else stopping_on_sigterm():
        try:
            return run_and_publish(options, argv, started)
        except KeyboardInterrupt:  # A second Ctrl-C, while the result was handed over.
            return EXIT_STATUS["interrupted"]
        finally:
            if options.output == "-":
                end_stdout_at_exit()


# ---- errors.py -------------------------------------------------------------------------------------------------------
# The errors of a run, and the wording of those that libraries raise.


class InputError(Exception):
    """The options or the input cannot be used. The message gives the cause and the remedy."""


class CompileError(RuntimeError):
    """The backend did not compile all that it should have. The message gives the cause and the remedy."""


class RankFailure(RuntimeError):
    """What the watchdog found. The rank is None if no single one is to blame."""

    def __init__(self, rank: int | None, message: str, died: bool = False) -> None:
        super().__init__(message)
        self.rank = rank
        self.died = died


def first_line(error: BaseException) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if first.rstrip().endswith((":", "(")):  # The sentence goes on.
        first = " ".join(" ".join([first, *rest]).split())
    return first.rstrip(". ")[:400]


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def explain_source_error(error: BaseException) -> str:
    """The cause and the remedy, when a model, tokenizer or data set cannot be read."""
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


def death_text(code: int | None) -> str:
    """How a process ended, from its exit code if that is known."""
    if code is None:
        return "Killed or crashed, which the launcher's log may explain. SIGKILL often means no host memory is left."
    if code >= 0:
        return f"Exited with status {code} before the run was over. Look above for its output."
    if -code == signal.SIGKILL:
        return "Killed by SIGKILL. That often means no host memory is left; see dmesg."
    names = {int(known): known.name for known in signal.Signals}
    return f"Killed by {names.get(-code, f'signal {-code}')}. Look above for why."


# Where peftbench is installed, its commands raise these too. One `except` must catch both theirs and this file's.
with contextlib.suppress(ImportError):
    from peftbench.core.errors import CompileError, InputError


# ---- redact.py -------------------------------------------------------------------------------------------------------
# Keeps the passwords and tokens of URLs out of logs, results and trackers.


HIDDEN = "***"
URL_SECRETS = [
    # user:password@, up to the last @, since people leave / and @ unescaped. Path() makes one slash of the two.
    re.compile(r"(?<=\w)(://?[^\s/:@]*:)(?!\d+/)\S+(?=@)"),
    re.compile(r"(?<=\w)(://)[^\s/:@]+(?=@)"),  # A token in the user's place.
    re.compile(r"(?i)([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)[^\s&'\"]+"),
]


def redacted(value: Any) -> Any:
    """A text, or a copy of some nested dicts and lists."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, str):
        for pattern in URL_SECRETS:
            value = pattern.sub(rf"\g<1>{HIDDEN}", value)
    return value


# ---- flags.py --------------------------------------------------------------------------------------------------------
# How a flag is declared and parsed. The flags themselves are in options.py.


Json = dict[str, Any]
ANY_VALUE = ...  # In a flag's `addons`, for the add-on that every value but None turns on.


class UsageError(InputError):
    """The flags are wrong on any machine."""


class Affects(enum.Flag):
    """What a flag changes. The commands and checkpoints derive their lists of flags from this."""

    NOTHING = 0  # Runs that differ only in such flags are repeats.
    STEPS = enum.auto()  # The timed steps, in a way that none of the others names.
    SHAPE = enum.auto()  # Which base model it is.
    MODEL = enum.auto()  # How the model is built. A sweep tries each such model before it starts.
    DATA = enum.auto()  # The rows. A sweep reads each such data set first, and a resumed run warns of a change.
    WORK = enum.auto()  # What a token costs, so that speeds on either side of it are not of one job.
    UPDATE = enum.auto()  # What a step does to the weights. A resumed run warns of a change.
    LAYOUT = enum.auto()  # How the job is spread over the ranks.


@dataclass
class Flag:
    """A field of `Options`. Read from options that lack it, such as an older result's, it gives its default."""

    default: Any  # False makes it a switch.
    help: str
    affects: Affects
    kind: Callable[[str], Any] | tuple[str, ...] = str  # A parser of its value, or its choices.
    metavar: str | None = None
    alias: str | None = None
    release: int = 1  # The first that has it. An abbreviation keeps the meaning that it had in an earlier one.
    addons: dict[Any, str] = field(default_factory=dict)  # By its value, the add-on that then runs in the steps.
    per_node: bool = False  # Whether the nodes of a job may each give their own value.
    in_command: bool = True  # Whether the command that repeats a run has it.
    in_graphs: bool = True  # Whether `peftbench graphs` takes it.
    in_peers: bool = False  # Whether every contender of `peftbench peers` can follow it.

    def __get__(self, _options: object, _owner: type) -> Any:
        if isinstance(self.default, str) and callable(self.kind):
            return self.kind(self.default)
        return self.default

    def argparse_settings(self) -> Json:
        if self.default is False:
            return {"action": "store_true"}
        if isinstance(self.kind, tuple):
            return {"default": self.default, "type": str.lower, "choices": self.kind}
        return {"default": self.default, "type": self.kind, "metavar": self.metavar}

    def help_with_default(self) -> str:
        return self.help if self.default is None or self.default is False else f"{self.help} (default: {self.default})"


class Heading(str):
    """In `Options`, the title under which --help lists the flags that follow."""


class NotGiven(str):
    """A default that can be told from the same text on a command line, until the options are resolved."""


def as_it_is(text: str) -> str:
    """A parser that lets a `NotGiven` through, where `str` would make plain text of it."""
    return text


def declare(*arguments: Any, **settings: Any) -> Any:
    """A `Flag`, typed so that it can stand for a field of any type."""
    return Flag(*arguments, **settings)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    """A parser of an int or a float in that range."""
    wanted = "a whole number" if kind is int else "a number"
    limits = f"at least {low} and below {below}" if below < math.inf else f"at least {low}"

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value < below:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} of {limits}")

    return parse


def name_list(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("give one or more names, separated by commas")
    return names


def as_flags(values: Json) -> list[str]:
    """The words of a command line that gives these values."""
    words = []
    for name, value in values.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        if value is True:
            words.append(flag_name(name))
        elif value is False:
            words.append(flag_name(f"no_{name}"))
        elif text.startswith("-"):  # As a word of its own, it would be read as a flag.
            words.append(f"{flag_name(name)}={text}")
        else:
            words += [flag_name(name), text]
    return words


def exit_with_usage_error(message: str) -> NoReturn:
    print(f"Error: {redacted(message)}\nSee --help for the options.", file=sys.stderr)
    sys.exit(2)


@contextlib.contextmanager
def exiting_on_usage_errors() -> Iterator[None]:
    """For a command line. Code that is called from Python lets the error through."""
    try:
        yield
    except UsageError as error:
        exit_with_usage_error(str(error))


class Parser(argparse.ArgumentParser):
    """Ends the program on bad flags, with two lines and status 2."""

    def error(self, message: str) -> NoReturn:
        exit_with_usage_error(message)


class RaisingParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


# ---- options.py ------------------------------------------------------------------------------------------------------
# Every flag of a run, declared once.


FAST_RECIPE = {"jit_backend": "inductor", "loss": "chunked"}  # Where the fused kernels do not suit.
FUSED_RECIPE = {"jit_backend": "eager", "loss": "stock", "kernels": "fused"}
FAST_CHOICES = (*FUSED_RECIPE, "cuda_graphs")  # What --fast may set.
# What it may add to the fused kernels, where memory is spare.
FAST_EXTRAS = ("keep_attention", "keep_attention_blocks", "keep_gathered")
LONG_ROW = 8192  # Tokens. From there on, attention is worth keeping under a checkpoint.
LONG_ROW_IN_A_GRAPH = 4096  # The same under a CUDA graph, where keeping it costs the host nothing.
FAST_OVERRIDES = (*FUSED_RECIPE, "compile_scope")  # Giving one of these, even its default, changes what --fast does.
KERNEL_ADDONS = ("fused", "liger")
FSDP2_OPTIONS = ("shard_size", "no_reshard_after_forward", "keep_gathered", "cpu_offload", "simulate_world_size")
UNSHARDED: Json = {"shard_size": None, "no_reshard_after_forward": False, "keep_gathered": None, "cpu_offload": False}

COUNT = number(int, 1)
DTYPES = ("auto", "bfloat16", "float32")
SCHEDULES_TO_AN_END = ("linear", "cosine", "cosine_with_restarts", "polynomial")  # They depend on --max-steps.
SCHEDULERS = ("constant", "constant_with_warmup", *SCHEDULES_TO_AN_END, "inverse_sqrt")
POLYNOMIAL_END = 1e-7  # The learning rate at which transformers ends that schedule.
EIGHT_BIT_OPTIMIZERS = ("adamw_8bit", "paged_adamw_8bit")


def count_or_auto(text: str) -> int | str:
    return "auto" if text.lower() == "auto" else number(int, 0)(text)


class Options(argparse.Namespace):
    """The flags. `model` and `devices` are None only until the options are resolved."""

    # fmt: off
    _job = Heading("job")
    config: str | None = declare(
        None, "take the flags from a peft, TRL, Axolotl or LlamaFactory file; flags that you give win",
        Affects.NOTHING, metavar="FILE", per_node=True, in_command=False, release=2)

    _model = Heading("model")
    model: str = declare(
        None, "hub id, folder or config.json (default: meta-llama/Llama-3.2-1B; on a CPU, tiny)",
        Affects.SHAPE | Affects.MODEL | Affects.WORK, per_node=True, in_peers=True)
    load_weights: bool = declare(
        False, "read the checkpoint; otherwise the weights are random and none are downloaded",
        Affects.MODEL, in_peers=True)
    fixed_num_hidden_layers: int | None = declare(
        None, "use this many layers",
        Affects.SHAPE | Affects.MODEL | Affects.WORK, COUNT, "N", in_peers=True)
    attn_implementation: str = declare(
        NotGiven("sdpa"), "any that transformers accepts; if not given, a model with no SDPA gets the best that it has",
        Affects.MODEL, as_it_is, "NAME")
    trust_remote_code: bool = declare(
        False, "allow code from the model's repository to run",
        Affects.MODEL)
    routing_skew: float | None = declare(
        None, "make random routers give their busiest expert about X times the mean number of tokens",
        Affects.MODEL | Affects.WORK, number(float, 1), "X", in_peers=True, release=2,
        addons={ANY_VALUE: "routing_skew"})
    dtype: str = declare(
        "auto", "auto is bfloat16 on an Ampere or later GPU, and otherwise float32; float16 scales the loss",
        Affects.MODEL | Affects.UPDATE, (*DTYPES, "float16"), in_peers=True, addons={"float16": "update"})
    autocast: bool = declare(
        False, "run a bfloat16 model under autocast, as trainers do, so float32 adapters multiply in bfloat16",
        Affects.UPDATE, release=2, in_graphs=False)

    _training = Heading("training")
    method: str = declare(
        "lora", "train adapters, adapters on 4-bit weights, or every weight",
        Affects.MODEL | Affects.WORK, ("lora", "qlora", "full"), addons={"qlora": "quantise"}, in_peers=True)
    lora_rank: int = declare(
        16, "rank of each adapter",
        Affects.WORK, COUNT, "N", in_peers=True)
    lora_alpha: float = declare(
        32, "adapters are scaled by alpha / rank",
        Affects.STEPS, number(float, 1e-6), "X", in_peers=True)
    lora_dropout: float = declare(
        0, "dropout on the adapters' input",
        Affects.MODEL | Affects.UPDATE, number(float, 0, 1), "P", in_peers=True)
    lora_targets: list[str] = declare(
        "all-linear", "names such as q_proj,v_proj; also experts, and dense-linear for all but experts and routers",
        Affects.MODEL | Affects.WORK, name_list, "NAMES", in_peers=True)
    use_dora: bool = declare(
        False, "adapters also train the magnitude of each weight's rows",
        Affects.MODEL | Affects.WORK, release=2, addons={True: "adapters"})
    use_rslora: bool = declare(
        False, "adapters are scaled by alpha / sqrt(rank)",
        Affects.UPDATE, release=2)
    modules_to_save: list[str] | None = declare(
        None, "modules to train whole beside the adapters, such as lm_head,embed_tokens",
        Affects.MODEL | Affects.WORK, name_list, "NAMES", release=2, addons={ANY_VALUE: "adapters"})
    adapter_dtype: str = declare(
        "auto", "auto follows --dtype, and is float32 with float16",
        Affects.UPDATE, DTYPES)
    lr: float = declare(
        1e-5, "learning rate of AdamW; with a schedule, its peak",
        Affects.UPDATE, number(float, 0), "X", in_peers=True)
    lr_scheduler: str = declare(
        "constant", "how the learning rate changes until --max-steps, by transformers' name",
        Affects.UPDATE, SCHEDULERS, release=2, addons=dict.fromkeys(SCHEDULERS[1:], "update"))
    warmup_steps: int = declare(
        0, "steps over which the learning rate rises from zero, with any schedule but constant",
        Affects.UPDATE, number(int, 0), "N", release=2)
    optim: str = declare(
        "adamw", "adamw is torch's fused one, and the 8-bit ones are bitsandbytes'",
        Affects.UPDATE, ("adamw", *EIGHT_BIT_OPTIMIZERS), release=2,
        addons=dict.fromkeys(EIGHT_BIT_OPTIMIZERS, "adam_8bit"))
    weight_decay: float = declare(
        0.01, "of AdamW, on every trainable tensor",
        Affects.UPDATE, number(float, 0), "X", release=2)
    max_grad_norm: float | None = declare(
        None, "clip the norm of all gradients together to this (default, or 0: no clipping)",
        Affects.UPDATE, number(float, 0), "X", release=2, addons={ANY_VALUE: "update"})
    seed: int = declare(
        0, "decides the random weights and tokens",
        Affects.STEPS, number(int, 0, 2**63), "N", in_peers=True)
    forward_only: bool = declare(
        False, "no backward pass and no optimizer",
        Affects.WORK)

    _batches = Heading("batches")
    mbs: int = declare(
        1, "rows in a micro-batch, on each rank",
        Affects.STEPS, COUNT, "N", in_peers=True)
    seq_length: int = declare(
        128, "tokens in a row",
        Affects.MODEL | Affects.DATA | Affects.WORK, number(int, 2), "N", in_peers=True)
    grad_acc_steps: int = declare(
        1, "micro-batches in a step",
        Affects.STEPS, COUNT, "N")
    var_seq_length: bool = declare(
        False, "micro-batches vary in length, up to --seq-length",
        Affects.DATA)
    packing: bool = declare(
        False, "fill each row with documents that cannot see each other",
        Affects.MODEL | Affects.DATA, in_peers=True)
    dataset: str | None = declare(
        None, "file, folder, glob or hub data set (default: random tokens)",
        Affects.DATA | Affects.WORK, metavar="SOURCE", per_node=True)
    dataset_column: str | None = declare(
        None, "such as text, or question,answer (default: the one that fits)",
        Affects.DATA | Affects.WORK, metavar="NAME")
    dataset_config: str | None = declare(
        None, "subset of a hub data set",
        Affects.DATA | Affects.WORK, metavar="NAME", release=2)
    dataset_split: str = declare(
        "train", "split of a hub data set or a folder",
        Affects.DATA | Affects.WORK, metavar="NAME")
    assistant_only: bool = declare(
        False, "in a chat, only the assistant's turns are targets",
        Affects.DATA, release=2)
    tokenizer: str | None = declare(
        None, "hub id or folder (default: the model's, else gpt2's)",
        Affects.DATA | Affects.WORK, metavar="SOURCE", per_node=True)

    _speed = Heading("speed and memory")
    fast: bool = declare(
        False, "the best known recipe for this model and device, which may use spare memory; flags that you give win",
        Affects.STEPS, in_command=False, in_graphs=False)
    jit_backend: str = declare(
        "eager", "torchjit is another name for inductor",
        Affects.STEPS, ("eager", "inductor", "torchjit", "thunder", "thunder+jit"), alias="--compile")
    compile_scope: str = declare(
        "block", "compile each block, or the whole model",
        Affects.STEPS, ("block", "model"))
    thunder_executors: list[str] | None = declare(
        None, "such as cudnn,nvfuser (default: sdpa,torchcompile)",
        Affects.STEPS, name_list, "NAMES")
    kernels: str = declare(
        "stock", "stock, fused, liger, or package.module:function to change the model",
        Affects.STEPS, metavar="NAME", addons={name: name for name in KERNEL_ADDONS})
    loss: str = declare(
        "stock", "chunked never holds all the logits",
        Affects.STEPS, ("stock", "chunked"))
    sdpa_backend: str = declare(
        "auto", "the attention kernel",
        Affects.STEPS, ("auto", "flash", "cudnn", "efficient", "math"))
    no_hopper_matmuls: bool = declare(
        False, "leave the fused kernels' frozen matmuls to cuBLAS on Hopper too",
        Affects.STEPS, release=2, in_graphs=False)
    cuda_graphs: bool = declare(
        False, "replay each step as one graph, for steps that are bound by launches",
        Affects.STEPS, addons={True: "cuda_graph"}, in_graphs=False)
    fp8: bool = declare(
        False, "keep and multiply the blocks' frozen weights in FP8; --check gives the error",
        Affects.MODEL | Affects.UPDATE, addons={True: "fp8"}, in_graphs=False)
    gradient_checkpointing: bool = declare(
        False, "recompute each block in the backward pass",
        Affects.STEPS, in_peers=True)
    checkpoint_blocks: int | None = declare(
        None, "with --gradient-checkpointing, recompute only the first N blocks (default: all)",
        Affects.STEPS, COUNT, "N", release=2)
    keep_attention: bool = declare(
        False, "keep attention's output under checkpointing, with no compiler; --no-keep-attention overrules --fast",
        Affects.STEPS, release=2, addons={True: "keep_attention"}, in_graphs=False)
    keep_attention_blocks: int | None = declare(
        None, "as --keep-attention, in only the last N of the checkpointed blocks",
        Affects.STEPS, COUNT, "N", release=2, in_graphs=False)
    activation_offload: bool = declare(
        False, "keep what the blocks save for the backward pass in host memory",
        Affects.STEPS, addons={True: "activation_offload"})

    _devices = Heading("devices")
    device: str = declare(
        "auto", "auto is cuda where there is a GPU",
        Affects.STEPS, ("auto", "cuda", "cpu"), in_peers=True)
    devices: int = declare(
        None, "number of ranks; starts torchrun if need be (default: the launcher's, else 1)",
        Affects.LAYOUT, COUNT, "N")
    strategy: str = declare(
        "auto", "auto is plain on one rank and fsdp2 on more",
        Affects.LAYOUT, ("auto", "ddp", "fsdp2"))
    reduce_dtype: str = declare(
        "float32", "in which the ranks sum their gradients",
        Affects.LAYOUT, ("float32", "bfloat16"))
    stall_timeout: int = declare(
        600, "end the run when ranks wait this long",
        Affects.NOTHING, number(int, 1, 10**6), "SECONDS", per_node=True)

    _fsdp2 = Heading("FSDP2")
    shard_size: int | None = declare(
        None, "shard within groups of N ranks, and replicate across them (default: all)",
        Affects.LAYOUT, COUNT, "N")
    no_reshard_after_forward: bool = declare(
        False, "keep gathered weights; a frozen base is gathered only once",
        Affects.LAYOUT)
    keep_gathered: int | str | None = declare(
        None, "keep the frozen weights of N blocks whole on every rank; auto keeps as many as the memory holds",
        Affects.LAYOUT, count_or_auto, "N", release=2)
    cpu_offload: bool = declare(
        False, "keep shards, gradients and the optimizer in host memory",
        Affects.LAYOUT)
    prefetch: int = declare(
        1, "blocks to gather ahead; 0 leaves it to torch",
        Affects.LAYOUT, number(int, 0), "N")
    simulate_world_size: int | None = declare(
        None, "run one rank of N on one device, with no communication",
        Affects.LAYOUT, number(int, 2, 2**16), "N")

    _saving = Heading("saving")
    save_dir: str | None = declare(
        None, "write step-N/ there at the end, outside the timing",
        Affects.NOTHING, metavar="DIR", in_command=False, in_graphs=False)
    save_every: int | None = declare(
        None, "and after every N steps",
        Affects.NOTHING, COUNT, "N", in_command=False)
    resume: str | None = declare(
        None, "go on from the newest complete step there, up to --max-steps",
        Affects.STEPS, metavar="DIR", in_graphs=False)

    _measurement = Heading("measurement")
    max_steps: int = declare(
        100, "optimizer steps in all",
        Affects.STEPS, COUNT, "N", in_peers=True)
    skip_iters: int = declare(
        2, "how many of them are warm-up",
        Affects.STEPS, number(int, 0), "N", in_peers=True)
    check: bool = declare(
        False, "first compare loss and gradients with stock eager in float32",
        Affects.NOTHING, in_graphs=False)
    profile: str | None = declare(
        None, "trace a few more steps after the timed ones, and say where their time goes",
        Affects.NOTHING, metavar="DIR", in_command=False, in_graphs=False)
    nvtx: bool = declare(
        False, "mark steps and phases for Nsight, and make the timed steps its capture range",
        Affects.STEPS, in_graphs=False)
    output: str | None = declare(
        None, "write the result as JSON; - is standard output",
        Affects.NOTHING, metavar="FILE", per_node=True, in_command=False)
    report_to: list[str] | None = declare(
        None, "tensorboard, wandb or both, after the last step",
        Affects.NOTHING, name_list, "NAMES", per_node=True, in_graphs=False)
    verbose: bool = declare(
        False, "debug logs, and a traceback with every error",
        Affects.NOTHING, per_node=True, in_command=False)

    _cost = Heading("time and cost")
    price: float | None = declare(
        None, "of one GPU for an hour, in any currency; adds the cost of tokens, and of an epoch of --dataset",
        Affects.NOTHING, number(float, 1e-9), "X", per_node=True, in_graphs=False, release=2)
    epochs: float | None = declare(
        None, "also give the hours and cost of this many passes over --dataset; the run still ends at --max-steps",
        Affects.NOTHING, number(float, 1e-9), "N", per_node=True, in_graphs=False, release=2)
    peak_tflops: float | None = declare(
        None, "one device's dense TFLOP/s in --dtype, for MFU (default: its datasheet's, if that is known)",
        Affects.NOTHING, number(float, 1e-9), "X", per_node=True, in_graphs=False, release=2)
    # fmt: on


FLAGS = {name: declared for name, declared in vars(Options).items() if isinstance(declared, Flag)}


def flags_affecting(part: Affects) -> tuple[str, ...]:
    """Their names. With `Affects.NOTHING`, those of the flags that affect nothing."""
    return tuple(name for name, declared in FLAGS.items() if declared.affects & part or declared.affects == part)


def default_options() -> Json:
    return {name: getattr(Options, name) for name in FLAGS}


def altered(options: Options, **changes: Any) -> Options:
    return Options(**vars(options) | changes)


# ---- derived.py ------------------------------------------------------------------------------------------------------
# What follows from the options and the launcher's environment alone.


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


# ---- addon_loader.py -------------------------------------------------------------------------------------------------
# Add-ons and the user's own kernels, which are imported only when a flag asks for them.


EXTRAS = {"fused": "[fused]", "liger": "[liger]", "quantise": "[qlora]", "fp8": "[fp8]"}  # What an add-on needs.
EXTRAS["adam_8bit"] = "[qlora]"


def load_addon(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(f"peftbench.addons.{name}")
    except ImportError as error:
        extra = EXTRAS.get(name.partition(".")[0], "")
        remedy = f"In peftbench's folder, run: {shlex.quote(sys.executable)} -m pip install '.{extra}'"
        raise InputError(f"{flag} needs an add-on: {error}. {remedy}") from error


def addons_in_use(options: Options) -> dict[str, str]:
    """The add-ons that run in this job's steps, each with the flag that asks for it."""
    found = {}
    for name, declared in FLAGS.items():
        value = getattr(options, name)
        if not declared.addons or not value:
            continue
        choice = ANY_VALUE if isinstance(value, list) else value
        if addon := declared.addons.get(choice) or declared.addons.get(ANY_VALUE):
            found[addon] = " ".join(as_flags({name: value}))
    return found


@contextlib.contextmanager
def addon_errors(kind: type[Exception]) -> Iterator[None]:
    """An add-on has an exception of its own for bad input, whose message is ready for the user."""
    try:
        yield
    except kind as error:
        raise InputError(str(error)) from error


@contextlib.contextmanager
def importing_from_working_folder() -> Iterator[None]:
    before = sys.path
    sys.path = [*before, os.getcwd()]
    try:
        yield
    finally:
        sys.path = before


def find_kernels(spec: str, load: bool = True) -> Any:
    """The --kernels function. Without `load`, only look for its package, whose import may already patch classes."""
    if spec == "stock":
        return None
    if spec in KERNEL_ADDONS:
        return load_addon(spec, f"--kernels {spec}").apply
    module, _, function = spec.partition(":")
    try:
        with importing_from_working_folder():
            if not load and importlib.util.find_spec(module.partition(".")[0]):
                return None
            found = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        remedy = "Drop the .py" if module.endswith(".py") else "Install it, or put it on PYTHONPATH"
        raise InputError(f"Cannot load --kernels {spec}: {error}. {remedy}.") from error
    if not callable(found):
        raise InputError(f"--kernels {spec} is a {type(found).__name__}. Name a function that takes the model.")
    return found


# ---- model/shapes.py -------------------------------------------------------------------------------------------------
# The built-in shapes: configs that need no network, token or licence.


SHAPE_KEYS = (
    "model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "vocab_size", "max_position_embeddings", "tie_word_embeddings", "sliding_window",
)  # fmt: skip
SHAPES: dict[str, tuple[Any, ...]] = {  # Those that SHAPE_KEYS describes in full.
    "tiny": ("llama", 64, 128, 2, 4, 2, 256, 131072, False),
    "meta-llama/Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 128256, 131072, True),
    "microsoft/Phi-3-mini-4k-instruct": ("phi3", 3072, 8192, 32, 32, 32, 32064, 4096, False, 2047),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": ("qwen2", 3584, 18944, 28, 28, 4, 152064, 131072, False),
    "meta-llama/Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128256, 131072, False),
    "lmsys/vicuna-13b-v1.5": ("llama", 5120, 13824, 40, 40, 40, 32000, 4096, False),
    "meta-llama/CodeLlama-34b-Instruct-hf": ("llama", 8192, 22016, 48, 64, 8, 32000, 16384, False),
    "meta-llama/Llama-2-70b-hf": ("llama", 8192, 28672, 80, 64, 8, 32000, 4096, False),
    "meta-llama/Llama-3.3-70B-Instruct": ("llama", 8192, 28672, 80, 64, 8, 128256, 131072, False),
}

# fmt: off
QWEN3: Json = {
    "vocab_size": 151936, "max_position_embeddings": 40960, "num_attention_heads": 32, "head_dim": 128,
    "rope_theta": 1e6,
}
QWEN3_5: Json = {
    "vocab_size": 248320, "max_position_embeddings": 262144, "head_dim": 256, "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
GEMMA4: Json = {
    "model_type": "gemma4_text", "vocab_size": 262144, "max_position_embeddings": 262144, "head_dim": 256,
    "global_head_dim": 512, "sliding_window": 1024, "attention_k_eq_v": True, "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision",
}
DETAILED_SHAPES: dict[str, Json] = {  # Those that need more settings. What is left out has the family's default.
    "Qwen/Qwen3-8B": QWEN3 | {
        "model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "Qwen/Qwen3-30B-A3B": QWEN3 | {
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen/Qwen3.5-9B": QWEN3_5 | {
        "model_type": "qwen3_5_text", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4, "linear_num_value_heads": 32,
    },
    "Qwen/Qwen3.5-27B": QWEN3_5 | {
        "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
    },
    "Qwen/Qwen3.5-35B-A3B": QWEN3_5 | {
        "model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
        "num_key_value_heads": 2, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 201088,
        "max_position_embeddings": 131072, "sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4,
        "router_aux_loss_coef": 0.9, "quantization_config": {"quant_method": "mxfp4"},
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "original_max_position_embeddings": 4096, "truncate": False,
        },
    },
    "google/gemma-3-4b-it": {
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208,
        "sliding_window": 1024,
    },
    "google/gemma-4-26B-A4B": GEMMA4 | {
        "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30, "num_attention_heads": 16,
        "num_key_value_heads": 8, "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128,
        "top_k_experts": 8, "moe_intermediate_size": 704,
    },
    "google/gemma-4-31B-it": GEMMA4 | {
        "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4,
    },
}
# fmt: on


def built_in_shapes() -> dict[str, Json]:
    """The arguments of `AutoConfig.for_model` by the model's name. They are copies, since a config edits its own."""
    plain = {name: dict(zip(SHAPE_KEYS, values, strict=False)) for name, values in SHAPES.items()}
    return copy.deepcopy(DETAILED_SHAPES) | plain


# ---- file_flags.py ---------------------------------------------------------------------------------------------------
# The flags that --config stands for. An add-on reads the file.


class ConfigPath(str):
    """The value of --config, which carries the add-on's `Translation` of that file through a run."""

    translation: Any


def negations() -> dict[str, str]:
    """By flag, the name of the one that turns it off again, for those that are off unless they are given."""
    off = [name for name, declared in FLAGS.items() if is_off_by_default(declared) and name not in ("model", "devices")]
    return {name: name.removeprefix("no_") if name.startswith("no_") else f"no_{name}" for name in off}


def is_off_by_default(declared: Flag) -> bool:
    return declared.in_command and (declared.default is None or declared.default is False)


def read_config_file(given: Json) -> ConfigPath:
    """`given` holds the flags of the command line, --config among them. Raises UsageError."""
    path = ConfigPath(given["config"])
    try:
        addon = load_addon("config_file", "--config")
    except InputError as error:
        raise UsageError(str(error)) from error
    try:
        path.translation = addon.read(given["config"], given, launched_ranks(), built_in_shapes())
    except addon.BadConfig as error:
        raise UsageError(str(error)) from error
    return path


def flags_of_file(path: str | None) -> Json:
    """Those that the command line leaves to it."""
    return path.translation.flags if isinstance(path, ConfigPath) else {}


def origin_note(name: str, value: Any, path: str) -> str:
    remedy = f"Give another {flag_name(name)}"
    if name in negations():
        remedy = f"{flag_name(negations()[name])} turns it off"
    if name == "dataset":
        remedy = "Give another --dataset, or --no-dataset for random tokens"
    return f"{shlex.join(as_flags({name: value}))} comes from {path}. {remedy}."


@contextlib.contextmanager
def naming_the_file(path: str | None) -> Iterator[None]:
    """An error about a flag that the user never typed says where it is from."""
    try:
        yield
    except InputError as error:
        notes = [
            origin_note(name, value, str(path))
            for name, value in flags_of_file(path).items()
            if value and re.search(rf"{flag_name(name)}(?![\w-])", str(error))
        ]
        error.args = (" ".join([str(error), *notes]),) if notes else error.args
        raise


# ---- inputs.py -------------------------------------------------------------------------------------------------------
# The files that a run reads, none of which --output may replace.


def input_paths(options: Options) -> set[Path]:
    """Files and folders, resolved. A --dataset stands for all that its reader would find by it."""
    sources = [options.dataset, options.model, options.tokenizer, options.config and os.path.expanduser(options.config)]
    for folder in filter(None, (options.resume, options.save_dir)):  # Only its steps, since it may hold other files.
        is_step = Path(folder).name.startswith("step-")
        sources += [folder] if is_step else glob.glob(os.path.join(glob.escape(folder), "step-*"))
    if options.dataset:
        dataset = os.path.expanduser(options.dataset)
        matches = [dataset] if os.path.exists(dataset) else glob.iglob(dataset, recursive=True)
        sources += [match for match in matches if match == dataset or os.path.isfile(match)]
    return {Path(source).resolve() for source in sources if source}


# ---- limits.py -------------------------------------------------------------------------------------------------------
# The sizes past which a job is refused. They are well above real use, and catch a slip before it eats the machine.


MOST_LAYERS = 2**10
MOST_RANKS = 2**14
MOST_STEPS = 10**12
MOST_ROWS_IN_STEP = 2**20  # Of one rank. A step's batches are all collated before it begins.
MOST_TOKENS_IN_STEP = 2**26
FLAG_LIMITS = {
    "fixed_num_hidden_layers": MOST_LAYERS,
    "lora_rank": 2**16,
    "seq_length": 2**22,
    "devices": MOST_RANKS,
    "simulate_world_size": MOST_RANKS,
    "prefetch": MOST_LAYERS,
    "max_steps": MOST_STEPS,
    "save_every": MOST_STEPS,
}


def limit_faults(options: Options) -> Iterator[str]:
    for name, limit in FLAG_LIMITS.items():
        value = getattr(options, name)
        if value is not None and value > limit:
            yield f"{flag_name(name)} {value} is past the limit of {limit:,}. Lower it."
    rows = options.mbs * options.grad_acc_steps
    tokens = rows * options.seq_length
    if rows > MOST_ROWS_IN_STEP:
        yield (
            f"--mbs {options.mbs} and --grad-acc-steps {options.grad_acc_steps} give a rank's step more rows than "
            f"the limit of {MOST_ROWS_IN_STEP:,}. Lower one."
        )
    elif tokens > MOST_TOKENS_IN_STEP:
        yield (
            f"a rank's step has {tokens:,} tokens, past the limit of {MOST_TOKENS_IN_STEP:,}. "
            "Lower --mbs, --grad-acc-steps or --seq-length."
        )


# ---- validation.py ---------------------------------------------------------------------------------------------------
# Refuses the options that are wrong on any machine.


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


# ---- command_line.py -------------------------------------------------------------------------------------------------
# From a command line to options, and back.


def spellings(name: str, declared: Flag) -> list[str]:
    return [flag_name(name), declared.alias] if declared.alias else [flag_name(name)]


def kept_abbreviations(flags: dict[str, Flag]) -> dict[str, list[str]]:
    """For each flag, the abbreviations that a later release's flags would make ambiguous."""
    owners: dict[str, list[str]] = {}  # By each start of a spelling, the flags that have it.
    for name, declared in flags.items():
        for spelling in spellings(name, declared):
            for length in range(len("--") + 1, len(spelling) + 1):
                owners.setdefault(spelling[:length], []).append(name)
    whole = {spelling for name, declared in flags.items() for spelling in spellings(name, declared)}
    kept: dict[str, list[str]] = {}
    for prefix, names in owners.items():
        if len(names) > 1 and prefix not in whole:
            oldest, second, *_ = sorted(names, key=lambda name: flags[name].release)
            if flags[oldest].release < flags[second].release:
                kept.setdefault(oldest, []).append(prefix)
    return kept


def build_parser(kind: type[Parser] = Parser) -> Parser:
    parser = kind(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, declared in vars(Options).items():
        if isinstance(declared, Heading):
            group = parser.add_argument_group(declared)
        elif isinstance(declared, Flag):
            settings = declared.argparse_settings()
            group.add_argument(*spellings(name, declared), help=declared.help_with_default(), **settings)
    opposites = {}
    for name, opposite in negations().items():
        off = FLAGS[name].default
        hidden = {"dest": name, "const": off, "default": off, "help": argparse.SUPPRESS}
        parser.add_argument(flag_name(opposite), action="store_const", **hidden)
        opposites[opposite] = Flag(
            False, "", Affects.NOTHING, release=max(FLAGS[name].release, FLAGS["config"].release)
        )
    for name, abbreviations in kept_abbreviations(FLAGS | opposites).items():
        if name in FLAGS:
            parser.add_argument(*abbreviations, dest=name, help=argparse.SUPPRESS, **FLAGS[name].argparse_settings())
    return parser


def with_implied(given: Json) -> Json:
    """--keep-attention-blocks turns on --keep-attention, unless that is given as off."""
    return {"keep_attention": True} | given if given.get("keep_attention_blocks") else given


def given_flags(parser: Parser, argv: Sequence[str] | None) -> Json:
    """Those that the command line gives, even as their defaults."""
    absent = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(FLAGS, absent)))
    return with_implied({name: value for name, value in vars(parsed).items() if value is not absent})


def parse_flags(argv: Sequence[str] | None) -> Options:
    """The command line, over what --fast stands for, over the flags of --config."""
    parser = build_parser(RaisingParser)
    given = given_flags(parser, argv)
    config = read_config_file(given) if "config" in given else None
    parser.set_defaults(**flags_of_file(config))
    if given.get("fast"):
        parser.set_defaults(**fast_defaults(given.get("kernels", "stock").lower()))
        if given.get("keep_attention"):  # No compiler takes it.
            parser.set_defaults(jit_backend="eager")
    options = Options(**vars(parser.parse_args(argv)) | {"config": config})
    options.keep_attention = given.get("keep_attention", options.keep_attention)
    if not options.keep_attention:
        options.keep_attention_blocks = None
    return options


def fast_defaults(kernels: str) -> Json:
    """What --fast stands for until `choose_fast` has seen the machine and the model."""
    if kernels not in KERNEL_ADDONS:
        return FAST_RECIPE
    return {"jit_backend": "eager" if kernels == "fused" else "inductor", "loss": "stock"}  # They bring their own loss.


def normalise(options: Options) -> None:
    """Give each choice one spelling, and fill in the ranks and the strategy."""
    if options.jit_backend == "torchjit":
        options.jit_backend = "inductor"
    for name in ("attn_implementation", "kernels"):
        value = getattr(options, name)
        if re.fullmatch(r"\w+", value) and not value.islower():  # A hub id or an import path keeps its case.
            setattr(options, name, value.lower())
    if options.report_to:
        options.report_to = list(dict.fromkeys(map(str.lower, options.report_to)))
    options.devices = options.devices or launched_ranks() or 1
    if options.strategy == "auto" and (options.devices > 1 or sharding_flags(options)):
        options.strategy = "fsdp2"


def read_options(argv: Sequence[str] | None = None) -> Options:
    """Parse the flags. Raises UsageError for what is wrong on any machine."""
    options = parse_flags(argv)
    normalise(options)
    with naming_the_file(options.config):
        validate(options)
    return options


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """The same for a command line, where bad flags end the program."""
    with exiting_on_usage_errors():
        options = read_options(argv)
        require_supported_system()
    return options


def changed_options(options: Options) -> Json:
    defaults = default_options() | {"devices": 1, "adapter_dtype": usual_adapter_dtype(options.dtype)}
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def repeat_command(options: Options, per_node: int | None = None) -> str:
    """The command for this run. --fast is spelled out, so that a change of recipe does not change the run."""
    changed = {name: value for name, value in changed_options(options).items() if FLAGS[name].in_command}
    per_node = per_node or ranks_here(options)
    starter = "python"
    if per_node != options.devices:
        starter = f"torchrun --nnodes={options.devices // per_node} --nproc_per_node={per_node}"
        starter += " --rdzv-backend=c10d --rdzv-endpoint=$HEAD_NODE"
    return f"{starter} benchmark_peft.py {shlex.join(as_flags(changed))}"


def recipe_flags(options: Options) -> list[str]:
    """The flags that --fast chooses or goes by, with their values in these options."""
    values = {name: getattr(options, name) for name in (*FAST_CHOICES, *FAST_EXTRAS, "no_hopper_matmuls")}
    return as_flags({name: value for name, value in values.items() if value})


# ---- startup.py ------------------------------------------------------------------------------------------------------
# The start of a run as a program: the options are read before the libraries are.


STARTED = time.perf_counter()


def reopen_closed_streams() -> None:
    """Or the next file to be opened would take a closed one's descriptor, and get what is printed."""
    for descriptor, name, access in ((1, "stdout", os.O_RDONLY), (2, "stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, access), descriptor)  # Standard output still refuses every write.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


@contextlib.contextmanager
def importing_libraries(as_program: bool) -> Iterator[None]:
    """Goes around the imports of torch and the rest, which take several seconds."""
    if not as_program:
        yield
        return
    reopen_closed_streams()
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
    from packaging.version import Version
    from torch import Tensor, nn
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint
    from tqdm import tqdm
    from transformers import conversion_mapping, core_model_loading
    from transformers.modeling_outputs import BaseModelOutputWithPast
    from transformers.pytorch_utils import Conv1D


# ---- result.py -------------------------------------------------------------------------------------------------------
# The result of a run, as --output writes it. docs/reference defines each key.
#
# A section that is not `total` has keys that a failed run, or a result of an earlier release, may lack.


EXIT_STATUS = {"ok": 0, "error": 1, "oom": 3, "check_failed": 4, "interrupted": 130}


class ModelSection(TypedDict, total=False):
    architecture: str
    layers: int
    vocabulary: int
    config_source: str
    parameters_base: int | None
    parameters_trainable: int | None
    parameters_fp8: int
    parameters_quantised: int
    expert_parameters_quantised: int
    four_bit_type: str
    weight_form: str | None
    flops_per_token: int | None
    adapted_layers: dict[str, int]
    adapter_ranks: dict[str, int]
    unadapted_parameters: dict[str, int]
    idle_parameters: dict[str, int]
    kernel_changes: list[str]


class ExpertLoadSection(TypedDict):
    """The tokens of a layer's busiest expert, over the mean of its experts."""

    median: float
    worst: float
    by_layer: list[float]


class DataSection(TypedDict):
    column: str
    tokenizer: str | None
    rows: int
    rows_skipped: int
    rows_truncated: int
    fingerprint: str


class StepRecord(TypedDict):
    """One step of all ranks together."""

    step: int
    warmup: bool
    seconds: float
    slots: int
    tokens: int
    targets: int
    loss: float
    grad_norm: float | None


class ThroughputSection(TypedDict, total=False):
    tokens_per_second_per_gpu: float | None
    ci95_low: float | None
    ci95_high: float | None
    tokens_per_second_total: float | None
    step_median_seconds: float
    step_p90_seconds: float
    model_flops_per_second_per_gpu: float | None
    mfu: float | None
    mfu_reason: str | None


class EpochSection(TypedDict, total=False):
    """One pass over the whole data set. Where that could not be counted, it ends at `reason`."""

    rows: int | None
    tokens: int | None
    estimated: bool | None
    hours: float | None
    cost: float | None
    reason: str | None
    slots: int
    sampled_rows: int | None
    sampled_from_start: bool
    timed_length_ratio: float
    total_hours: float  # Of --epochs.
    total_cost: float | None


class EnergySection(TypedDict):
    """Of all cards together."""

    joules_per_token: float | None
    mean_watts: float | None
    cards: int | None
    reason: str | None


class MemorySection(TypedDict, total=False):
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    setup_peak_bytes: int | None
    host_peak_bytes: int | None
    offloaded_bytes: int | None
    by_component: dict[str, int | None]


class CompileSection(TypedDict, total=False):
    seconds: float | None
    graphs: int | None
    recompiles_while_timed: int | None
    cache_hits: int
    executors: list[str]
    fallbacks: list[str]


class TimingSection(TypedDict, total=False):
    setup_seconds: float | None
    timed_wall_seconds: float | None
    data_wait_seconds: float
    length_warmup_seconds: float
    save_seconds: float
    profile_seconds: float


class CheckSection(TypedDict):
    passed: bool
    loss_error: float
    loss_bound: float
    nf4: Json | None  # What the way of storing the frozen weights itself costs, as its add-on words it.
    fp8: Json | None
    gradient_error: float | None
    gradient_bound: float | None
    output_error: float | None
    output_bound: float | None
    worst_tensor: str
    layers: int
    seconds: float
    compile_seconds: float


class CollectiveRecord(TypedDict, total=False):
    ranks: int
    model_bytes: int
    probe_bytes: int
    seconds: float
    bus_bytes_per_second: float
    bytes_per_step: int


class LinkSection(TypedDict):
    nodes: int
    interconnect: str | None
    peer_access: bool | None
    collectives: dict[str, CollectiveRecord]
    bytes_per_step: int
    seconds_per_step: float
    share_of_step: float | None
    ranks: list[dict[str, float]]
    spread: dict[str, float] | None
    probe_seconds: float


class SimulationSection(TypedDict):
    world_size: int
    bytes_per_step: int
    communication_included: bool
    loss_meaningful: bool


class WarningRecord(TypedDict):
    code: str
    message: str


class DifferenceRecord(TypedDict):
    keys: list[str]
    reason: str


class ConfigFileSection(TypedDict):
    """What became of each key of --config."""

    path: str
    tool: str
    differs: bool
    used: list[str]
    no_bearing: list[str]
    not_reproduced: list[DifferenceRecord]
    overridden: list[str]  # Names in `Options`.


class Result(TypedDict):
    schema_version: int
    status: str  # A key of EXIT_STATUS.
    error: str | None
    failed_rank: int | None
    command: str
    config: Json  # The fields of `Options`.
    fast_extras: list[str]  # Those of FAST_EXTRAS that --fast chose, and the user did not.
    config_file: ConfigFileSection | None
    environment: Json  # Its keys depend on the add-ons that ran.
    model: ModelSection
    expert_load: ExpertLoadSection | None
    data: DataSection | None
    steps: list[StepRecord]
    throughput: ThroughputSection
    epoch: EpochSection | None
    energy: EnergySection | None
    memory: MemorySection
    compile: CompileSection
    timing: TimingSection
    check: CheckSection | None
    link: LinkSection | None
    simulation: SimulationSection | None
    profile: Json | None  # Most of its keys are the add-on's.
    resumed_from: str | None
    saved: list[str]
    warnings: list[WarningRecord]


def empty_result(options: Options, environment: Json) -> Result:
    """Every section, with null for all that is not known yet."""
    return {
        "schema_version": 1,
        "status": "ok",
        "error": None,
        "failed_rank": None,
        "command": repeat_command(options),
        "config": vars(options),
        "fast_extras": [],
        "config_file": None,
        "environment": environment,
        "model": {"parameters_base": None, "parameters_trainable": None, "flops_per_token": None},
        "expert_load": None,
        "data": None,
        "steps": [],
        "throughput": {
            "tokens_per_second_per_gpu": None,
            "ci95_low": None,
            "ci95_high": None,
            "tokens_per_second_total": None,
            "mfu": None,
        },
        "epoch": None,
        "energy": None,
        "memory": {
            "peak_allocated_bytes": None,
            "peak_reserved_bytes": None,
            "host_peak_bytes": None,
            "by_component": {},
        },
        "compile": {"seconds": None, "graphs": None, "recompiles_while_timed": None, "executors": [], "fallbacks": []},
        "timing": {"setup_seconds": None, "timed_wall_seconds": None},
        "check": None,
        "link": None,
        "simulation": None,
        "profile": None,
        "resumed_from": None,
        "saved": [],
        "warnings": [],
    }


def difference_warnings(account: ConfigFileSection | None) -> list[WarningRecord]:
    warnings = []
    for difference in account["not_reproduced"] if account else []:
        message = f"The job differs from the config file in {', '.join(difference['keys'])}: {difference['reason']}."
        warnings.append(WarningRecord(code="job_differs", message=message))
    return warnings


def timed_steps(steps: list[StepRecord]) -> list[StepRecord]:
    return [step for step in steps if not step["warmup"]]


@dataclass
class Report:
    """The result so far, which is written however the run ends, and the phase that the run is in."""

    result: Result
    phase: str = "set-up"
    passes: int = 0  # Of the steps on several ranks, for the watchdog.
    job: Json = field(default_factory=dict)  # What its checkpoints say of it.
    quiet: bool = False  # Whether warnings are only recorded.

    @property
    def options(self) -> Options:
        return Options(**self.result["config"])

    def warn(self, code: str, message: str) -> None:
        warning = WarningRecord(code=code, message=message)
        if warning in self.result["warnings"]:
            return
        self.result["warnings"].append(warning)
        if not self.quiet and not self.result["steps"]:  # Later ones are followed at once by the summary's list.
            logger.warning(message)

    def enter(self, phase: str) -> None:
        self.phase = phase
        logger.debug(f"Starting {phase}")

    def end(self, status: str, error: str) -> None:
        """Record that the run did not end well."""
        self.result["status"] = status
        self.result["error"] = error


# ---- text.py ---------------------------------------------------------------------------------------------------------
# Sizes, recipes and parts of a result in words, for summaries and messages.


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


# ---- advice.py -------------------------------------------------------------------------------------------------------
# Warnings about a run's flags and steps, and what to try when it fails.


UNSTEADY_SPREAD = 0.1
MOSTLY_PADDING = 0.5
EXECUTOR_MODULES = {"cudnn": ("cudnn",), "nvfuser": ("nvfuser_direct", "nvfuser")}  # Those that Thunder looks for.


def has_no_attention_kernel(o: Options) -> bool:
    """Attention is then matmuls and a softmax, which a checkpoint cannot tell from others."""
    return o.kernels != "fused" and (o.attn_implementation == "eager" or o.sdpa_backend == "math")


def warn_about_idle_flags(o: Options, report: Report) -> None:
    """A warning and not a refusal, so that one command line can serve a comparison of methods or backends."""
    changed = changed_options(o)
    data = report.result["data"]
    for when, applies, names in (
        ("with --method full", o.method == "full", "lora_rank lora_alpha lora_dropout lora_targets adapter_dtype"),
        ("with --method full", o.method == "full", "use_dora use_rslora modules_to_save"),
        ("with --forward-only", o.forward_only, "lr lora_dropout"),
        ("with --forward-only", o.forward_only, "lr_scheduler warmup_steps optim weight_decay max_grad_norm"),
        ("in float32", o.dtype == "float32" and not o.config, "autocast"),
        ("with eager or math attention", has_no_attention_kernel(o), "keep_attention keep_attention_blocks"),
        ("without a compiler", o.jit_backend == "eager", "compile_scope"),
        ("without FSDP2", o.strategy != "fsdp2", "prefetch"),
        ("with no gradients to reduce", o.strategy == "auto" or o.forward_only, "reduce_dtype"),
        ("on one rank", o.devices == 1, "stall_timeout"),
        ("on a CPU", o.device == "cpu", "cpu_offload"),
        ("on token ids", data is None or data["tokenizer"] is None, "tokenizer"),
    ):
        for name in names.split():
            if applies and name in changed:
                report.warn("flag_unused", f"{flag_name(name)} has no effect {when}. Drop it.")
    if o.warmup_steps and o.lr_scheduler == "constant" and not o.forward_only:
        report.warn(
            "flag_unused",
            "--warmup-steps has no effect with --lr-scheduler constant, as in transformers. Use constant_with_warmup. "
            "To leave steps out of the timing, use --skip-iters.",
        )
    if o.keep_attention_blocks:
        checkpointed = checkpointed_count(o, report.result["model"]["layers"])
        if o.keep_attention_blocks > checkpointed:
            message = f"--keep-attention-blocks is {o.keep_attention_blocks}, but only {checkpointed} are checkpointed."
            report.warn("flag_unused", f"{message} All of them keep it, as with --keep-attention.")
    if o.kernels == "fused" and o.lora_dropout and o.check:
        report.warn(
            "masks_unchecked",
            "--check runs the fused dropout kernels at a rate of 0, so it does not cover their masks. "
            "To test those on this GPU, run: scripts/test tests/addons/test_fused_recipes.py",
        )
    if o.kernels == "fused" and o.adapter_dtype != o.dtype and not o.autocast:
        report.warn(
            "adapters_cast",
            f"The adapters are kept in {o.adapter_dtype}, but the fused route computes them in {o.dtype}. "
            "Drop --adapter-dtype or --kernels fused.",
        )


def warn_about_executors(report: Report, options: Options) -> None:
    ran = report.result["compile"]["executors"]
    excused = {"torch"}
    if options.device == "cpu" or options.packing or options.attn_implementation != "sdpa" or "cudnn" in ran:
        excused.add("sdpa")
    for name in options.thunder_executors or ():
        if name not in ran and name not in excused:
            report.warn(
                "executor_unused",
                f"Thunder's {name} executor took no operation, so the figures say nothing about it. "
                "Check --dtype, and its place in --thunder-executors.",
            )
    if left_out := executors_left_out(options):
        report.warn(
            "executor_not_chosen",
            f"Thunder could run {' and '.join(left_out)} here, and by itself it would, as in its own "
            f"benchmark_peft.py. This run does not. To measure that, add {','.join(left_out)} to --thunder-executors.",
        )


def executors_left_out(options: Options) -> list[str]:
    """Those of Thunder's own defaults that are installed and could take part of this job, and that it does not name."""
    if "thunder" not in options.jit_backend or options.device != "cuda":
        return []
    suits_cudnn = options.attn_implementation == "sdpa" and options.dtype != "float32" and not options.packing
    names = ["cudnn", "nvfuser"] if suits_cudnn else ["nvfuser"]
    unnamed = [name for name in names if name not in (options.thunder_executors or ())]
    return [name for name in unnamed if any(map(importlib.util.find_spec, EXECUTOR_MODULES[name]))]


def step_time_spread(timed: list[StepRecord]) -> float:
    """The standard deviation as a share of the mean, after allowing for the steps' lengths."""
    seconds = np.array([step["seconds"] for step in timed])
    slots = np.array([step["slots"] for step in timed])
    expected = np.polyval(np.polyfit(slots, seconds, 1), slots) if np.ptp(slots) else seconds.mean()
    return np.std(seconds - expected) / seconds.mean()


def warn_about_skipped_updates(overflowed: list[StepRecord], report: Report) -> None:
    skipped = [step for step in overflowed if not math.isfinite(step["grad_norm"] or 0)]
    if timed := timed_steps(skipped):
        report.warn(
            "updates_skipped",
            f"float16 overflowed in {len(timed)} timed step(s), the last of them step {timed[-1]['step']}. Each halved "
            "the loss scale and made no update, so it took less time. If they are the first, raise --skip-iters; "
            "otherwise use --dtype bfloat16.",
        )


def warn_about_steps(report: Report, options: Options) -> None:
    result = report.result
    timed = timed_steps(result["steps"])
    spread = step_time_spread(timed)
    if spread > UNSTEADY_SPREAD:
        slowest = max(timed, key=lambda step: step["seconds"])
        report.warn(
            "unsteady_steps",
            f"Step times vary by {spread:.0%} (slowest: step {slowest['step']}). If the first steps "
            "are the slow ones, raise --skip-iters; otherwise stop other work on this machine, or raise --max-steps.",
        )
    if recompiles := result["compile"]["recompiles_while_timed"]:
        report.warn(
            "recompiled_while_timed",
            f"{recompiles} graph(s) were compiled during the timed steps, so the speed is understated. "
            "Raise --skip-iters; TORCH_LOGS=recompiles shows the cause.",
        )
    padding = 1 - sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
    if padding > MOSTLY_PADDING:
        remedy = "Lower --mbs" if options.var_seq_length else "Use --packing or --var-seq-length"
        report.warn(
            "mostly_padding",
            f"{padding:.0%} of the slots are padding, which is timed but not counted. {remedy}, or lower --seq-length.",
        )
    not_finite = [step for step in result["steps"] if not math.isfinite(step["loss"] + (step["grad_norm"] or 0))]
    if options.dtype == "float16":
        warn_about_skipped_updates(not_finite, report)
        not_finite = [step for step in not_finite if not math.isfinite(step["loss"])]
    if not_finite:
        report.warn(
            "loss_not_finite",
            f"The loss or gradient is not finite from step {not_finite[0]['step']}, and such values run at another "
            "speed. Lower --lr, or run --check.",
        )
    wall = result["timing"]["timed_wall_seconds"] or 0
    summed = sum(step["seconds"] for step in timed)
    if result["status"] == "ok" and abs(wall - summed) > 0.02 * wall + 0.02:
        report.warn(
            "clocks_disagree",
            f"The steps add up to {summed:.3f} s, but the wall clock says {wall:.3f} s. Distrust this run; "
            "repeat it on an idle machine.",
        )


def failed_check_advice(check: CheckSection, options: Options, warnings: Sequence[WarningRecord] = ()) -> str:
    advice = "Put --kernels, --loss and --jit-backend back to their defaults one at a time to find the cause."
    if options.packing:
        advice += " Then drop --packing."
    if options.fp8:
        advice += " Then drop --fp8, whose rounding can send a router's tokens to other experts."
    for warning in warnings:
        if warning["code"] == "loss_depends_on_padding":
            advice = warning["message"]
    return f"The check failed: {check_text(check)}, worst in {check['worst_tensor']}. {advice}"


def holds_whole_logits(options: Options, model: ModelSection) -> bool:
    fused_loss = any(text.startswith("head and loss: fused") for text in model.get("kernel_changes", []))
    liger_loss = options.kernels == "liger" and not options.forward_only
    return not (options.loss == "chunked" or fused_loss or liger_loss)


def could_take(options: Options, **changes: Any) -> bool:
    """Whether these values are new to the job, and its other flags allow them."""
    is_new = any(getattr(options, name) != value for name, value in changes.items())
    return is_new and not would_be_refused(options, changes)


def could_take_sdpa(options: Options) -> bool:
    """In place of eager attention. For packed rows on a GPU it needs bfloat16."""
    packs_float32 = options.packing and options.device == "cuda" and options.dtype == "float32"
    return options.attn_implementation == "eager" and not packs_float32


def memory_remedies(options: Options, model: ModelSection, phase: str) -> str:
    """What to try after running out of memory in that phase."""
    running = phase not in ("set-up", "building the model")
    training = running and not options.forward_only
    whole_logits = running and holds_whole_logits(options, model)
    on_gpu = options.device == "cuda"
    sharded = options.strategy == "fsdp2"
    only_on_ampere = on_gpu and ampere_flags(altered(options, dtype="bfloat16")) != ampere_flags(options)
    bfloat16 = "--dtype bfloat16 if the GPU is Ampere or later" if only_on_ampere else "--dtype bfloat16"
    interpreted = options.kernels == "fused" and not on_gpu  # Triton's interpreter takes only float32.
    remedies = {
        "dropping --check": phase == "the check's reference",
        "a smaller --keep-gathered": options.keep_gathered not in (None, 0, "auto"),
        "--keep-gathered 0, which needs no such step": options.keep_gathered == "auto" and running,
        "a smaller --keep-attention-blocks": training and (options.keep_attention_blocks or 0) > 1,
        "--no-keep-attention": training and options.keep_attention,
        "--attn-implementation sdpa if the model has it": running and could_take_sdpa(options),
        "--loss chunked": whole_logits,
        "--gradient-checkpointing": training and could_take(options, gradient_checkpointing=True),
        "--activation-offload": training and on_gpu and could_take(options, activation_offload=True),
        "a smaller --mbs with more --grad-acc-steps": running and options.mbs > 1,
        "a shorter --seq-length": running,
        bfloat16: options.dtype == "float32" and not interpreted,
        "--method lora": running and options.method == "full",
        "--method qlora": options.method == "lora" and could_take(options, method="qlora"),
        "dropping --no-reshard-after-forward": options.no_reshard_after_forward,
        "a larger --shard-size": sharded and shard_count(options) < job_size(options),
        "a larger --simulate-world-size": options.simulate_world_size,
        "--strategy fsdp2 on more GPUs": could_take(options, strategy="fsdp2", devices=2 * options.devices),
        "--cpu-offload": sharded and on_gpu and could_take(options, cpu_offload=True),
        "--fixed-num-hidden-layers": not running,
    }
    advice = f"Try {', then '.join(those_that_apply(remedies))}."
    if not whole_logits:
        return advice
    logits = size_text(4 * options.mbs * options.seq_length * model["vocabulary"])
    return f"One float32 copy of the logits takes {logits} at {options.mbs} x {options.seq_length} tokens. {advice}"


# ---- compat/pytorch.py -----------------------------------------------------------------------------------------------
# What a run needs of torch, and torch offers under no public name or under several.


def defined_operator(name: str) -> Any:
    """What `torch.library.custom_op` last made under that name, or None."""
    return torch._library.custom_ops.OPDEFS.get(name)


def custom_op_once(name: str) -> Callable[[Callable[..., Any]], Any]:
    """A process can hold both the single file and the package. Defining an operator again would break the first's."""
    return lambda function: defined_operator(name) or torch.library.custom_op(name, function, mutates_args=())


def init_fake_process_group(world_size: int) -> None:
    """Rank 0 of a group whose collectives do nothing. Up to 2.14, torch keeps it among its test tools."""
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=world_size)


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    """The groups of a device mesh get torch's default, and not that of the group that they are made from."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


def collective_function(kind: str) -> Callable[..., Any]:
    """all_gather or reduce_scatter on flat tensors, which torch 2.13 renamed; or all_reduce."""
    older_names = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, older_names.get(kind, kind))


def norm_of_all(tensors: list[Tensor]) -> Tensor:
    """Their joint L2 norm in float32, in a few launches. torch's get_total_norm would sum in their own dtype."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).norm()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few launches, which a CUDA graph can record. Each list must have one dtype."""
    torch._foreach_copy_(targets, sources)


def uses_tf32() -> bool:
    """For float32 matmuls on a GPU. The older getters raise once torch's two ways of setting this have been mixed."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 is torch's default for convolutions, and with TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 for matmuls too.

    Only the older setters keep both of torch's records of it in agreement.
    """
    matmuls = "high" if uses_tf32() else "highest"
    with contextlib.suppress(RuntimeError):
        matmuls = torch.get_float32_matmul_precision()
    convolutions = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmuls)
        torch.backends.cudnn.allow_tf32 = convolutions


def replace_own_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """As `module.to` does, but by any function, and not in its children."""
    module._apply(change, False)


@contextlib.contextmanager
def recording_allocations(file: Path) -> Iterator[None]:
    """Write a snapshot for torch's memory viewer."""
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        yield
        torch.cuda.memory._dump_snapshot(str(file))
    finally:
        torch.cuda.memory._record_memory_history(None)


def main_thread_place() -> str:
    """The file and line that the main thread has reached, for another thread to ask."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


# ---- signals.py ------------------------------------------------------------------------------------------------------
# Ctrl-C, SIGTERM and SIGHUP in one process. The first of them asks it to stop and keep its work.


STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
SAME_PRESS_SECONDS = 0.5  # `timeout` and its like send one signal twice: to the process, and to its group.


class StopRequest:
    """Whether a signal has asked this process to stop, and whether the request must wait for now.

    Only a second Ctrl-C cuts the wait short. Schedulers and launchers each send their own SIGTERM, and then SIGKILL.
    """

    def __init__(self) -> None:
        self.replaced: dict[int, Any] = {}  # The handlers from before, while the signals are taken.
        self.received: dict[int, float] = {}  # When each kind first came.
        self.holding = False
        self.is_rank = False  # One of several, which never stops alone in a step.

    @property
    def requested(self) -> bool:
        return bool(self.received)

    def is_second_ctrl_c(self, number: int) -> bool:
        if number != signal.SIGINT or number not in self.received:
            return False
        return time.monotonic() - self.received[number] > SAME_PRESS_SECONDS

    def note(self, number: int) -> bool:
        """Returns whether this is the first request."""
        first = not self.requested
        self.received.setdefault(number, time.monotonic())
        return first

    def receive(self, number: int, _frame: Any) -> None:
        if self.replaced.get(number) == signal.SIG_IGN and number == signal.SIGINT and not self.holding:
            return  # A shell's background job.
        insists = self.is_second_ctrl_c(number) and not self.is_rank
        first = self.note(number)
        if insists or (first and not self.holding):
            self.interrupt()
        elif first and not self.is_rank:
            announce_stop(number)

    def interrupt(self) -> None:
        """Do what Ctrl-C does in this program, which as a rule is to raise KeyboardInterrupt."""
        handler = signal.getsignal(signal.SIGINT)
        if handler == self.receive:
            handler = self.replaced[signal.SIGINT]
        if not callable(handler):
            handler = signal.default_int_handler
        handler(signal.SIGINT, None)

    def take_signals(self) -> None:
        for number in STOP_SIGNALS:
            before = signal.getsignal(number)
            if number.name != "SIGHUP" or before == signal.SIG_DFL:  # nohup ignores it, and a server has its own use.
                self.replaced[number] = before or signal.SIG_DFL
                signal.signal(number, self.receive)

    def restore_signals(self) -> None:
        for number, handler in self.replaced.items():
            signal.signal(number, handler)
        self.replaced = {}
        self.received = {}

    @contextlib.contextmanager
    def held(self, holding: bool = True) -> Iterator[None]:
        """In this block a request is only noted, for the code to act on where it can."""
        before = self.holding
        self.holding = holding
        try:
            yield
        finally:
            self.holding = before

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """This block has nothing to keep, so a request raises KeyboardInterrupt. So does one that was held."""
        with self.held(False):
            if self.requested:
                raise KeyboardInterrupt
            yield


STOP = StopRequest()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=STOP.restore_signals)  # A forked worker must end when it is told to.


def announce_stop(number: int) -> None:
    """Not through the logger, whose lock the interrupted code may hold."""
    at_once = "Ctrl-C again" if number == signal.SIGINT else "SIGKILL"
    with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
        os.write(2, f"Stopping. {at_once} ends the run at once, and loses what is not saved.\n".encode())


@contextlib.contextmanager
def stopping_on_sigterm(is_rank: bool = False) -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C, and end the process after the block. A rank leaves that to its launcher.

    Inside another such block, and outside the main thread, it does nothing.
    """
    if STOP.replaced or threading.current_thread() is not threading.main_thread():
        yield
        return
    STOP.is_rank = is_rank
    STOP.take_signals()
    try:
        yield
    finally:
        fatal = [number for number in STOP.received if number != signal.SIGINT]
        STOP.restore_signals()
        if fatal and not is_rank:
            signal.raise_signal(fatal[0])


@contextlib.contextmanager
def on_signal(number: int, handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def on_ctrl_c(handler: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    return on_signal(signal.SIGINT, handler)


# ---- parallel/nodes.py -----------------------------------------------------------------------------------------------
# What the nodes of a job settle before any collective: their kind of device, and gloo's network interface.


GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class Introduction(NamedTuple):
    """What a rank tells the others through the store."""

    device: str
    address: str | None  # From which it reaches the head node. None on that node, if its name is loopback there.


def address_towards(host: str) -> str | None:
    """This node's address on its route to the host, unless that is loopback. No packet is sent."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, int(os.environ["MASTER_PORT"])))
            address = probe.getsockname()[0].partition("%")[0]
            return None if ipaddress.ip_address(address).is_loopback else address
    return None


def interface_with(address: str | None) -> str | None:
    """gloo takes an interface's first address, so one that also has a loopback address does not count."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = {entry.address.partition("%")[0] for entry in entries}
        if address in addresses and addresses.isdisjoint({"127.0.0.1", "::1"}):
            return name
    return None


def introduce_ranks(store: dist.Store, rank: int, size: int, device: str) -> list[Introduction]:
    """Every rank's, on every rank."""
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    own = Introduction(device, None if one_node else address_towards(os.environ["MASTER_ADDR"]))
    store.set(f"introduction {rank}", json.dumps(own))
    keys = [f"introduction {other}" for other in range(size)]
    store.wait(keys)
    return [Introduction(*json.loads(text)) for text in store.multi_get(keys)]


def choose_gloo_interface(ranks: list[Introduction], rank: int) -> None:
    """By itself gloo binds to what the hostname resolves to, which on Debian and Ubuntu is loopback."""
    known = [other.address for other in ranks if other.address]
    if os.environ.get(GLOO_INTERFACE) or not known:  # With none known, all ranks are on one host.
        return
    address = ranks[rank].address or address_towards(known[0])
    if interface := interface_with(address):
        os.environ[GLOO_INTERFACE] = interface
        logger.debug(f"gloo uses {interface}, at {address}")
    else:
        logger.warning(f"No interface is known to reach the other nodes. If they cannot join, set {GLOO_INTERFACE}.")


# ---- parallel/world.py -----------------------------------------------------------------------------------------------
# The ranks of a job, and how they meet.


class StoppedBetweenSteps(KeyboardInterrupt):
    """Every rank raises it after the same step, so the weights can be saved."""


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None
    hosts: Any = None  # A gloo group: the ranks talk through it without waiting for their GPUs.
    patience: timedelta = timedelta(minutes=30)  # torch's own time-outs, which come after the watchdog's.
    meshes: dict[int, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def mesh(self, shards: int) -> Any:
        """The ranks as replicas by shards. Neighbours share a replica, so its gathers can stay inside a node."""
        if shards not in self.meshes:
            replicas = dist.get_world_size() // shards
            shape = {"replica": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
            mesh = dist.device_mesh.init_device_mesh(
                self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
            )
            self.meshes[shards] = mesh
            if replicas > 1 and self.hosts:
                for group in mesh.get_all_groups():
                    set_group_timeout(group, self.patience)
        return self.meshes[shards]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def synchronize(self) -> None:
        """Wait until every rank's device is idle."""
        if self.on_gpu:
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
        init_fake_process_group(options.simulate_world_size)
        return World(0, 1, device, dist.HashStore())
    patience = timedelta(seconds=options.stall_timeout + 60)
    if under_launcher():
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    else:
        store, rank, size = dist.HashStore(), 0, 1
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # It outlives a restart.
    devices = {device.type}
    if size > 1:
        ranks = introduce_ranks(store, rank, size, device.type)
        choose_gloo_interface(ranks, rank)
        devices = {other.device for other in ranks}  # If they differ, gloo lets the ranks meet and say so.
    backend: Json = {"backend": "nccl", "device_id": device} if devices == {"cuda"} else {"backend": "gloo"}
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=patience, **backend)
    hosts = dist.new_group(backend="gloo", timeout=patience) if size > 1 else None
    return World(rank, size, device, store, hosts, patience)


def leave_world(world: World | None) -> None:
    if world is not None and world.store is not None and dist.is_initialized():
        dist.destroy_process_group()


def asked_to_stop(world: World) -> bool:
    """Whether a signal has reached any rank. It waits for them all."""
    return any(world.gather(STOP.requested))


@contextlib.contextmanager
def interrupt_together(world: World, whole_steps: bool = False) -> Iterator[Callable[[], None]]:
    """A rank that stopped mid-step would hang the others, so a signal is held until `poll` raises on all of them.

    A single rank holds it only with `whole_steps`.
    """
    if world.size == 1 and not whole_steps:
        with STOP.at_once():
            yield lambda: None
        return
    votes = []

    def poll_alone() -> None:
        if STOP.requested:
            raise StoppedBetweenSteps

    def poll_ranks() -> None:
        vote = torch.tensor([int(STOP.requested)])
        votes.append((vote, dist.all_reduce(vote, group=world.hosts, async_op=True)))
        if len(votes) > 1:
            vote, work = votes.pop(0)  # The vote of the step before, which has long arrived.
            work.wait()
            if vote:
                raise StoppedBetweenSteps

    poll = poll_alone if world.size == 1 else poll_ranks
    with stopping_on_sigterm(is_rank=world.size > 1), STOP.held():
        yield poll
        poll()  # One to send the last step's vote,
        poll()  # and one to read it.


# ---- data/batches.py -------------------------------------------------------------------------------------------------
# The rows of each step, collated into micro-batches.


IGNORED = -100  # The label of a token that is not a target, and of padding.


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
        if device.type != "cuda":
            return self

        def move(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True)

        return replace(
            self,
            input_ids=move(self.input_ids),
            labels=move(self.labels),
            mask=None if self.mask is None else move(self.mask),
            packing={name: move(tensor) for name, tensor in self.packing.items()},
        )


def count_targets(document: Any) -> int:
    return int((document[1:] >= 0).sum())


def fill_row(documents: list[Any], ids: Any, labels: Any, mask: Any, positions: Any) -> list[int]:
    """Write the documents into a row of each array. Returns where each begins, and then where the padding does."""
    tokens = np.concatenate(documents)
    end = len(tokens)
    edges = np.cumsum([0, *map(len, documents)])
    ids[:end] = np.maximum(tokens, ~tokens)
    labels[:end] = np.where(tokens < 0, IGNORED, tokens)
    labels[end:] = IGNORED
    labels[edges[1:-1]] = IGNORED  # No document predicts the first token of the next.
    mask[:end] = 1
    width = len(positions)
    positions[:] = np.arange(width) - np.repeat(edges, np.diff([*edges, width]))
    return edges.tolist()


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
    resumed_from: Path | None = None  # The checkpoint that those two are from.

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
        """The documents of a row."""
        return self.packs[row % len(self.packs)] if self.packs else [row]

    def rows(self, step: int, steps: int = 1) -> range:
        """Those of all ranks, in `steps` steps from that one."""
        per_step = rows_per_step(self.options)
        start = self.first_row + (step - self.first_step) * per_step
        return range(start, start + steps * per_step)

    def micro_batch_rows(self, rows: range, world: World) -> Iterator[range]:
        """The rows of each micro-batch that falls to this rank."""
        mbs = self.options.mbs
        for start in rows[world.rank * mbs :: world.size * mbs]:
            yield range(start, start + mbs)

    def step(self, step: int, world: World, unpacked: bool = False) -> Iterator[Batch]:
        """This rank's micro-batches. `unpacked` gives each document a pass of its own, with no padding.

        Rows of one length have none anyway, and a router loss needs its documents in one pass, as masked rows.
        """
        step_targets = sum(self.targets(document) for row in self.rows(step) for document in self.members(row))
        for rows in self.micro_batch_rows(self.rows(step), world):
            packs = [list(map(self.tokens, self.members(row))) for row in rows]
            documents = list(itertools.chain(*packs))
            if unpacked:
                plain = replace(self, packs=(), widths=[])
                are_alike = not self.packs and len(set(map(len, documents))) == 1
                groups = [documents] if self.masked or are_alike else [[document] for document in documents]
                yield from (plain.collate(group, step_targets, world.device) for group in groups)
            else:
                yield self.collate(packs if self.packs else documents, step_targets, world.device)

    def warmup_batch(self, width: int, device: torch.device) -> Batch:
        """A full micro-batch that belongs to no step."""
        document = np.arange(width) % self.vocabulary
        row = [document] if self.packs else document
        return self.collate([row] * self.options.mbs, width * self.options.mbs, device)

    def collate(self, rows: list[Any], step_targets: int, device: torch.device) -> Batch:
        """Each row is a document or, with --packing, a list of them. Labels are not shifted: the loss does that."""
        packs = rows if self.packs else [[row] for row in rows]
        filled = [sum(map(len, documents)) for documents in packs]
        width = next((width for width in self.widths if width >= max(filled)), max(filled))
        planes = torch.zeros((4, len(rows), width), dtype=torch.long)
        starts = []  # Through all the rows. A row's padding is a document too.
        for index, documents in enumerate(packs):
            edges = fill_row(documents, *planes.numpy()[:, index])
            starts += [index * width + edge for edge in edges]
        ids, labels, mask, positions = planes
        packing = {}
        if self.packs:
            packing["position_ids"] = positions
            if uses_varlen(self.options) or self.options.kernels == "fused":  # Those have attention with sinks.
                packing["cu_seq_lens_q"] = self.closed_starts(starts, len(rows), width)
        documents = list(itertools.chain(*packs))
        targets = sum(map(count_targets, documents))
        lengths = list(map(len, documents))
        batch = Batch(
            ids, labels, mask if self.masked else None, lengths, targets / step_targets, packing, filled, targets
        )
        return batch.to(device)

    def closed_starts(self, starts: list[int], rows: int, width: int) -> Tensor:
        """With the end of the last row. Where shapes must not change, empty documents there make up a fixed number."""
        ends = 1
        if self.options.jit_backend != "eager" or self.options.cuda_graphs:
            ends = max(1, rows * (self.most_documents + 1) + 1 - len(starts))
        return torch.tensor(starts + [rows * width] * ends, dtype=torch.int32)


@contextlib.contextmanager
def prefetching(data: Data, world: World) -> Iterator[Callable[[int], list[Batch]]]:
    """Gives a step's batches, while a thread collates the next step's. It leaves CUDA alone, for a graph's sake."""
    host = replace(world, device=torch.device("cpu"))
    ahead: dict[int, Future[list[Batch]]] = {}

    def collate(step: int) -> list[Batch]:
        return list(data.step(step, host))

    def fetch(step: int) -> list[Batch]:
        batches = ahead.pop(step).result() if step in ahead else collate(step)
        moved = [batch.to(world.device) for batch in batches]
        ahead[step + 1] = pool.submit(collate, step + 1)
        return moved

    with ThreadPoolExecutor(1) as pool:
        yield fetch


# ---- parallel/shards.py ----------------------------------------------------------------------------------------------
# Tensors that FSDP2 may have cut into a shard of rows for each rank.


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


def tensor_bytes(tensors: Any) -> int:
    """Of this rank's shards."""
    return sum(local(tensor).nbytes for tensor in tensors)


def padded_bytes(weights: list[Tensor], shards: int, width: int | None = None) -> int:
    """Their whole size, with rows added until the shards are equal. `width` is that of an element, if not their own."""
    total = 0
    for weight in weights:
        height, *others = weight.shape
        rows = shards * math.ceil(height / shards)
        total += rows * math.prod(others) * (width or weight.element_size())
    return total


def kept_whole(groups: list[list[Tensor]], options: Options) -> set[Tensor]:
    """Of `weight_groups`. With any block go the weights outside the blocks, which are gathered all step anyway."""
    rest, *blocks = groups
    kept = [blocks[index] for index in kept_blocks(options, len(blocks))]
    if kept:
        kept.append(rest)
    return {weight for group in kept for weight in group if weight.ndim > 1 and not weight.requires_grad}


def kept_bytes(groups: list[list[Tensor]], options: Options) -> int:
    """What --keep-gathered adds to a rank's shards."""
    whole = tensor_bytes(kept_whole(groups, options))
    return whole - whole // shard_count(options)


def most_blocks_kept(groups: list[list[Tensor]], options: Options, room: float) -> int:
    """The largest --keep-gathered that takes at most `room` bytes more than these options do."""
    limit = kept_bytes(groups, options) + room
    counts = range(len(groups))
    return max((n for n in counts if kept_bytes(groups, altered(options, keep_gathered=n)) <= limit), default=0)


# ---- memory.py -------------------------------------------------------------------------------------------------------
# Free memory, peaks, and whether the weights can fit at all.


GAP_SHARE = 0.05  # Of a peak: what the allocator is taken to need beside it, at least.
RANK_BYTES = 2**28  # A process has at least that much of its own, once it has imported the libraries.


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_host_bytes() -> int:
    """This rank's share of its node's free memory."""
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_bytes(world: World) -> int:
    """On the device of the rank that has least."""
    release_memory()
    world.synchronize()
    free = torch.cuda.mem_get_info(world.device)[0] if world.on_gpu else free_host_bytes()
    return min(world.gather(free))


def spare_bytes(world: World) -> int:
    """By how much this rank's peak could grow."""
    if not world.on_gpu:
        return free_host_bytes()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()


def gap_bytes(world: World) -> int:
    """What the allocator holds beyond this rank's peak. A CUDA graph's pool cannot give that back."""
    if not world.on_gpu:
        return 0
    peak = torch.cuda.max_memory_allocated()
    return max(torch.cuda.memory_reserved() - peak, round(GAP_SHARE * peak))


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


def worst_memory(ranks: list[MemorySection]) -> MemorySection:
    """Each peak from the rank where it is highest, and the split from the rank that allocated most."""
    sections = cast(list[Json], ranks)
    worst = max(sections, key=lambda section: section["peak_allocated_bytes"] or 0)
    peaks = [key for key, value in worst.items() if isinstance(value, int)]
    return cast(MemorySection, worst | {key: max(section[key] for section in sections) for key in peaks})


def offloaded_bytes(weights: list[Tensor], shards: int) -> int:
    """A rank's host memory under --cpu-offload."""
    total = 0
    for weight in weights:
        size = padded_bytes([weight], shards) // shards
        pinned = 2 ** (size - 1).bit_length()  # torch rounds each pinned tensor up to a power of two.
        total += pinned
        if weight.requires_grad:
            total += pinned + 2 * size  # Its gradient, and Adam's two moments.
    return total


def require_room_for_ranks(ranks: int) -> None:
    """Before they are started on this machine's CPUs."""
    free = free_host_bytes()
    if ranks > 1 and ranks * RANK_BYTES > free:
        raise InputError(
            f"--devices {ranks} starts as many processes, each of over {size_text(RANK_BYTES)}, and {size_text(free)} "
            "are free. Use fewer, or --simulate-world-size."
        )


def require_room(weights: list[Tensor], options: Options, world: World, kept_bytes: int = 0) -> None:
    whole = tensor_bytes(weights)
    offloaded = options.cpu_offload and world.on_gpu
    needed = 0 if offloaded else whole // shard_count(options) + kept_bytes
    if options.no_reshard_after_forward:
        needed += whole
    free = free_bytes(world)
    if needed > free:
        raise MemoryError(f"the weights take {size_text(needed)} a rank, and {size_text(free)} are free")
    if offloaded:
        needed = offloaded_bytes(weights, shard_count(options))
        free = min(world.gather(free_host_bytes()))
        if needed > free:
            raise MemoryError(f"--cpu-offload takes {size_text(needed)} a rank, and the host has {size_text(free)}")


# ---- compat/transformers.py ------------------------------------------------------------------------------------------
# Work-arounds for transformers 5.17 to 5.27, and what is read off its private attributes.


def unsplit_module_names(model: Any) -> Collection[str]:
    """The class names of the modules that transformers never spreads over devices."""
    return model._no_split_modules or ()


def takes_attention_functions(model: Any) -> bool:
    """Whether the model calls a registered attention function, and can do without a mask there."""
    return model._supports_flash_attn and model._can_set_attn_implementation()


def takes_experts_functions(module: nn.Module) -> bool:
    """Whether it is fused experts that run on a registered function, which by default is a grouped matmul."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def can_compile_float32_experts() -> bool:
    """They then run on transformers' own operator. In 5.17 its backward pass reads values, which no tracer has."""
    importlib.import_module("transformers.integrations.moe")
    return hasattr(torch.ops.transformers, "grouped_mm_fallback_backward")


def set_attention_function(model: Any, name: str, function: Callable[..., Any]) -> None:
    """For the text decoder alone. The public setter would refuse a name that has no mask function."""
    transformers.AttentionInterface.register(name, function)
    model.config.get_text_config()._attn_implementation = name


def set_initialised(modules: Iterable[Any], initialised: bool) -> None:
    """`initialize_weights` passes over the modules that are marked so."""
    for module in modules:
        module._is_hf_initialized = initialised


def find_model_file(home: str, name: str, download: bool = True) -> str | None:
    """Its path, downloaded if need be, or None if the folder or repository has no such file."""
    return transformers.utils.cached_file(
        home, name, local_files_only=not download, _raise_exceptions_for_missing_entries=False
    )


def skipping_byte_order_marks() -> contextlib.AbstractContextManager[Any]:
    """Windows editors begin a file with one. transformers reads config.json in several places, each as plain UTF-8."""
    loads = json.loads

    def tolerant_loads(text: str | bytes, **settings: Any) -> Any:
        return loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, **settings)

    return patch.object(json, "loads", tolerant_loads)


def without_router_loss(model: Any) -> contextlib.AbstractContextManager[Any]:
    return patch.object(model.config.get_text_config(), "output_router_logits", False, create=True)


def calls_shared_loss(base: Any) -> bool:
    """Whether a meta model hands its logits to transformers' `loss_function`, which shifts the labels.

    A stand-in takes the decoder's place. False also if the model cannot run on that.
    """
    calls = []
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")

    def decoder(*_: Any, **__: Any) -> Any:
        weight = base.get_output_embeddings().weight
        return BaseModelOutputWithPast(last_hidden_state=weight.new_empty(*ids.shape, weight.shape[1]))

    def loss_function(*_: Any, **__: Any) -> None:
        calls.append(True)

    with (
        patch.object(base.base_model, "forward", decoder),
        patch.object(type(base), "loss_function", loss_function, create=True),
        contextlib.suppress(Exception),  # Each family asks other things of its decoder.
    ):
        base(input_ids=ids, labels=ids, use_cache=False)
    return bool(calls)


def windows_of_masks(base: Any, blocks: list[nn.Module]) -> list[int | None] | None:
    """The sliding window of the mask that a meta model hands to each block. Stand-ins take the blocks' places.

    None if the model cannot run on those, or does not take its masks from transformers.
    """
    probe = "peftbench_mask_probe"
    made: dict[Tensor, int | None] = {}
    handed: list[int | None] = []

    def make_mask(*_: Any, local_size: int | None = None, **__: Any) -> Tensor:
        mask = torch.empty(1, 1, 2, 2, device="meta")
        made[mask] = local_size
        return mask

    def block_forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        handed.extend(made[value] for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value in made)
        return hidden_states

    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(transformers.AttentionMaskInterface._global_mapping, {probe: make_mask}))
        stack.enter_context(patch.dict(vars(base.config.get_text_config()), _attn_implementation_internal=probe))
        for block in blocks:
            stack.enter_context(patch.object(block, "forward", block_forward))
        with contextlib.suppress(Exception):  # Each family asks other things of its blocks.
            base.get_decoder()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return handed if len(handed) == len(blocks) else None


def keep_attention_maskless(stack: contextlib.ExitStack) -> None:
    """When traced or recorded, transformers 5.17 to 5.27 assume packed rows and build a dense mask.

    That turns flash attention off. Each of our rows is one document, so eager's answers are known beforehand.
    """
    masks = importlib.import_module("transformers.masking_utils")
    is_tracing = masks.is_tracing
    stack.enter_context(patch.object(masks, "find_packed_sequence_indices", lambda position_ids: None))
    stack.enter_context(patch.object(masks, "is_torchdynamo_exporting", lambda: False, create=True))
    stack.enter_context(patch.object(masks, "is_tracing", lambda mask=None: mask is not None and is_tracing(mask)))


def skip_hub_kernel_routing(model: nn.Module) -> None:
    """kernels 0.19 sets a global in each attention call, which neither thunder.jit nor a compiled checkpoint can trace.

    The global routes calls to hub kernels, so a module that has none can do without it.
    """
    for module in model.modules():
        slots = vars(module).get("_kernel_funcs", {})
        forward = type(module).forward
        is_routed = slots and "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names
        if is_routed and not any("forward" in vars(owner) for owner in (module, *slots.values())):
            module.forward = forward.__wrapped__.__get__(module)  # type: ignore[attr-defined]


# ---- model/config_faults.py ------------------------------------------------------------------------------------------
# The values in a config.json that no model can have.


HUGE_SIZE = 2**24
# Every family that has these takes them in one sense. Other sizes may use 0 or -1 for "none".
LEAST_VALUES = {
    "vocab_size": 1, "hidden_size": 1, "num_hidden_layers": 1, "sliding_window": -1, "num_experts_per_tok": 0,
}  # fmt: skip
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


def numbers_in(settings: Json) -> Iterator[tuple[str, Any]]:
    """Each number with its key, also from the configs inside, such as `text_config`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from numbers_in(value)
        elif type(value) in (int, float):
            yield key, value


def depth_faults(settings: Json) -> Iterator[str]:
    """For the file as it is read, since a config's class makes lists with an entry for each layer."""
    for key, value in numbers_in(settings if isinstance(settings, dict) else {}):
        if key in LAYER_COUNTS and value > MOST_LAYERS:
            yield f"its {key} is {value}, past the limit of {MOST_LAYERS:,}. Correct the config"


def value_faults(text: Any) -> Iterator[str]:
    """Those with which transformers builds a model, which then fails or computes nonsense."""
    settings = vars(text)
    for name, least in LEAST_VALUES.items():
        key = text.attribute_map.get(name, name)
        if isinstance(settings.get(key), int) and settings[key] < least:
            yield f"its {key} is {settings[key]}, and must be at least {least}. Correct the config"
    for key, value in settings.items():
        if key.endswith(("dropout", "pdrop")) and type(value) in (int, float) and not 0 <= value <= 1:
            yield f"its {key} is {value}, and must be from 0 to 1. Correct the config"


def warn_about_empty_window(windows: list[int | None], report: Report) -> None:
    """A config may write -1 for no window. `windows` are those that the model applies."""
    if -1 in windows:
        report.warn(
            "empty_window",
            "transformers takes this family's sliding_window of -1 as a window that holds no token, so the loss and "
            "the FLOPs are not those of full attention. For no window, set it to null in the config.",
        )


def likely_faults(settings: Json) -> list[str]:
    """Some families have such values and ignore them, so they count only against a model that fails to build."""
    faults = []
    for key, value in numbers_in(settings):
        is_size = isinstance(value, int) and key.endswith(("_size", "_dim", "_heads", "_experts", "_rank"))
        is_out_of_range = isinstance(value, int) and not -1 <= value < HUGE_SIZE and "theta" not in key
        if is_out_of_range or (is_size and value < 0) or (key.endswith("_heads") and value == 0):
            faults.append(f"{key} is {value}")
    numbers = dict(numbers_in(settings))
    padding = numbers.get("pad_token_id")
    vocabulary = numbers.get("vocab_size")
    if isinstance(padding, int) and isinstance(vocabulary, int) and padding >= vocabulary:
        faults.append(f"pad_token_id {padding} is outside the vocabulary of {vocabulary}")
    return faults


def require_likely_values(config: Any, name: str, failure: Exception) -> None:
    """Put a failure to build the model down to its config, if that has a likely cause."""
    if faults := likely_faults(config.to_dict()):
        cause = textwrap.shorten(first_line(failure), 100, placeholder=" ...")
        remedy = f"In its config, {' and '.join(faults)}. Correct that."
        raise InputError(f"Cannot build {name} ({cause}). {remedy}") from failure


# ---- model/quantisation.py -------------------------------------------------------------------------------------------
# A config's `quantization_config`: which schemes load, and which a job keeps.


BITSANDBYTES_4_BIT = "bitsandbytes 4-bit"
MXFP4 = "MXFP4"
BLOCK_FP8 = "block-scaled FP8"
FOUR_BIT_SCHEMES = (BITSANDBYTES_4_BIT, MXFP4)
LOADABLE_SCHEMES = (*FOUR_BIT_SCHEMES, BLOCK_FP8)
# In a saved step's job, if its model has 4-bit experts or follows a quantization_config. The first release did neither.
FOUR_BIT_LABEL = "4-bit weights"


def quantisation_of(config: Any) -> Json:
    """Empty for a float model."""
    settings = getattr(config.get_text_config(), "quantization_config", None)
    return settings if isinstance(settings, dict) else {}


def pass_quantisation_to_text(config: Any) -> None:
    """Of some checkpoints with a vision tower, transformers builds only the text decoder, from its own config."""
    if settings := getattr(config, "quantization_config", None):
        config.get_text_config().quantization_config = settings


def forget_quantisation(config: Any) -> None:
    """For a model whose weights are floats. If it were saved with that entry, transformers would misread it."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def scheme_of(config: Any) -> str | None:
    """Its name, or None for a float model. Old configs of bitsandbytes name no method."""
    settings = quantisation_of(config)
    if not settings:
        return None
    method = settings.get("quant_method")
    if method in ("bitsandbytes", None) and settings.get("load_in_4bit"):
        return BITSANDBYTES_4_BIT
    if method == "bitsandbytes" or settings.get("load_in_8bit"):
        return "bitsandbytes 8-bit"
    if method == "fp8":
        return BLOCK_FP8 if settings.get("weight_block_size", True) else "FP8 with a scale for each tensor"
    return MXFP4 if method == "mxfp4" else str(method or "a scheme with no quant_method")


def require_loadable_scheme(config: Any, name: str) -> None:
    scheme = scheme_of(config)
    if scheme not in (None, *LOADABLE_SCHEMES):
        raise InputError(
            f"{name} is quantised with {scheme}. --load-weights reads floats, {', '.join(LOADABLE_SCHEMES)}. "
            "Use the model's float checkpoint, with --method qlora for four bits."
        )


def resumes_plain_step(options: Options) -> bool:
    """Whether --resume finds a step without FOUR_BIT_LABEL. The run then keeps its weights as that one did."""
    if options.resume:
        checkpoints = load_addon("checkpoint", "--resume")
        with contextlib.suppress(checkpoints.CheckpointError):  # The run starts afresh, or reports this later.
            return FOUR_BIT_LABEL not in checkpoints.newest(Path(options.resume)).job
    return False


def follows_config(config: Any, options: Options) -> bool:
    """Whether --method qlora keeps the weights as a 4-bit quantization_config has them, and not all in NF4."""
    if options.method != "qlora" or scheme_of(config) not in FOUR_BIT_SCHEMES:
        return False
    return options.load_weights or not resumes_plain_step(options)


def keeps_own_codes(config: Any, options: Options) -> bool:
    """If so, the run rounds nothing."""
    return options.load_weights and follows_config(config, options)


def four_bit_label(config: Any, options: Options, model: ModelSection) -> Json:
    """For the job of a saved step."""
    if not (model.get("expert_parameters_quantised") or follows_config(config, options)):
        return {}
    return {FOUR_BIT_LABEL: f"{model['parameters_quantised']:,} in {model['four_bit_type']}"}


# ---- model/config.py -------------------------------------------------------------------------------------------------
# The model's config: built in, from a folder or from the hub.


Config = transformers.PreTrainedConfig

UNSHIFTED_FAMILIES = ("cpmant", "trocr", "xlnet")  # They do not shift their labels, and their configs do not show it.


def config_source(options: Options) -> str:
    """Where the config comes from: built-in, local or hub."""
    name = options.model
    path = Path(name)
    if path.is_file() or (path / "config.json").is_file():
        return "local"
    if name == "tiny" and options.load_weights:
        raise InputError(
            "`tiny` is a shape and has no weights. Drop --load-weights, or name a checkpoint with --model."
        )
    if name in built_in_shapes() and not options.load_weights:
        return "built-in"
    if (path / "adapter_config.json").is_file():
        raise InputError(f"--model {name} is an adapter. Name its base model, and give a saved step to --resume.")
    if path.exists() or name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"No config.json at --model {name}. Give a model folder, a config.json or a hub id.")
    return "hub"


def read_config(name: str, trust_remote_code: bool) -> Config:
    try:
        with skipping_byte_order_marks():
            settings, _ = Config.get_config_dict(name)
            fault = next(depth_faults(settings), None)
            if fault is None:
                return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub client and the config validators raise many kinds.
        raise InputError(f"Cannot read the config of {name}: {explain_source_error(error)}") from error
    raise InputError(f"Cannot measure {name}: {fault}.")


def load_config(options: Options) -> tuple[Config, str]:
    """The model's config, and where it came from."""
    name = options.model
    source = config_source(options)
    if source == "built-in":
        config = transformers.AutoConfig.for_model(**built_in_shapes()[name])
    else:
        config = read_config(name, options.trust_remote_code)
    if reason := why_unusable(config):
        raise InputError(f"Cannot measure {name}: {reason}.")
    config.get_text_config().use_cache = False
    pass_quantisation_to_text(config)
    return with_layers(config, options.fixed_num_hidden_layers), source


def why_unusable(config: Config) -> str | None:
    """transformers builds some models as causal LMs that do not predict the next token from the earlier ones."""
    text = config.get_text_config()
    if getattr(type(config), "is_encoder_decoder", False):
        return f"{config.model_type} is an encoder-decoder family. Choose a decoder-only model"
    if config.model_type in UNSHIFTED_FAMILIES:
        return f"{config.model_type} does not shift its labels, so its loss is not next-token loss. Choose another"
    may_be_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation"
    is_causal = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    if may_be_encoder and not is_causal:
        return "it is an encoder, whose tokens see those that follow. Choose a decoder-only model"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or vars(text).get("is_causal") is False:
        return "its config lets tokens see those that follow. Choose a causal model"
    heads = vars(text).get("num_attention_heads")
    groups = vars(text).get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
        return f"its {heads} attention heads are no multiple of its {groups} key-value heads. Correct the config"
    return next(value_faults(text), None)


def model_home(options: Options) -> str:
    """The folder or hub id that holds the model's weights and tokenizer."""
    return str(Path(options.model).parent) if Path(options.model).is_file() else options.model


def layer_count(config: Config) -> int:
    return config.get_text_config().num_hidden_layers


def head_size_of(layer: Config) -> int:
    """From one of a config's `per_layer_config`."""
    return getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads


def with_layers(config: Config, layers: int | None) -> Config:
    """A copy with that many layers. Per-layer lists such as `layer_types` are cut or repeated to match."""
    config = copy.deepcopy(config)
    if layers is None:
        return config
    text = config.get_text_config()
    overrides = layer_overrides(text)
    kinds = getattr(text, "layer_types", None)
    for key, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == text.num_hidden_layers and re.search("layer|block", key):
            setattr(text, key, list(itertools.islice(itertools.cycle(value), layers)))
    text.num_hidden_layers = layers
    if any(overrides):
        repeat_overrides(text, overrides, kinds)
    return config


def layer_overrides(text: Config) -> list[Json]:
    """For each layer, its values of the settings that differ between layers, such as Gemma 4's head size."""
    names = text.per_layer_attributes
    if not names:
        return []
    return [{name: getattr(layer, name) for name in names} for layer in text.per_layer_config]


def repeat_overrides(text: Config, overrides: list[Json], kinds: list[str] | None) -> None:
    """Spread the overrides of the original layers, which were of those kinds, over the config's new depth."""
    sources = [index % len(overrides) for index in range(text.num_hidden_layers)]
    text.per_layer_config = None
    if kinds:
        # The config's class has the last word on the kinds. Gemma 4's always ends with full attention.
        text.layer_types = type(text).from_dict(text.to_dict()).layer_types
        for index, kind in enumerate(text.layer_types):
            if kinds[sources[index]] != kind:
                sources[index] = kinds.index(kind)
    text.per_layer_config = {index: overrides[source] for index, source in enumerate(sources)}


def without_dropout(config: Config) -> Config:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, float) and re.search("drop|jitter", key):
            setattr(text, key, 0.0)
    return config


# ---- compat/peft.py --------------------------------------------------------------------------------------------------
# Work-arounds for peft 0.21 and 0.22, and the layers on which its all-linear would put a useless adapter.


def import_bitsandbytes_offline() -> None:
    """peft imports it wherever it is installed, and on some CPUs 0.50 then asks the hub for an inference kernel."""
    if "bitsandbytes" in sys.modules or not all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        return
    with patch("kernels.get_kernel", return_value=argparse.Namespace(gemm_4bit_forward=None)), torch.device("cpu"):
        importlib.import_module("bitsandbytes")


@contextlib.contextmanager
def without_pattern_warnings() -> Iterator[None]:
    """peft warns of patterns that it wrote itself, or that we did. The user's names are tested before it sees them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following (rank|alpha)_pattern keys did not match")
        warnings.filterwarnings("ignore", "You have passed exclude_modules=")
        warnings.filterwarnings("ignore", "target_(modules|parameters)=.* were set but no")
        yield


def fused_name(model: Any, name: str) -> str | None:
    """The parameter for which peft takes a target such as `w1`, in the families whose experts were once layers."""
    conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type)
    parent, dot, leaf = name.rpartition(".")
    fused = conversion._MOE_TARGET_MODULE_MAPPING.get(family, {}).get(leaf)
    return parent + dot + fused if fused else None


def forward_with_merged_weights(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """What a nest of peft's ParamWrappers computes: the module inside, with each adapter added to its weight."""
    merged = {}
    layer = wrapper
    while isinstance(layer, peft.tuners.lora.ParamWrapper):
        merged[layer.parameter_name] = layer.get_param() + layer.get_delta_weight("default")
        layer = layer.base_layer
    return torch.func.functional_call(layer, merged, args, kwargs, tie_weights=False)


def make_parameter_adapters_traceable(model: nn.Module) -> None:
    """peft 0.21 and 0.22 give an adapted module a new class in each pass, so dynamo compiles it anew each time."""
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.ParamWrapper) and "forward" not in vars(module):
            vars(module)["forward"] = types.MethodType(forward_with_merged_weights, module)


@functools.cache
def code_of(kind: type) -> str:
    """The source of a module's methods, less torch's and those that initialise."""
    found = ""
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if "init" not in name and not function.__module__.startswith("torch."):
            with contextlib.suppress(OSError):
                found += inspect.getsource(function)
    return found


def is_bypassed(parent: Any, name: str) -> bool:
    """Whether the parent hands its layer's weight to a kernel, and so never calls the adapter.

    This reads the source, since no probe can tell: such a branch runs only on a GPU that has the kernel's package.
    """
    code = code_of(parent.__class__)
    if not re.search(rf"self\.{name}\.weight\b(?!\.(dtype|device|shape|size|is_))", code):
        return False
    never_called = f"self.{name}(" not in code
    in_state_space_kernel = hasattr(parent, "conv1d")
    read_in_training = re.search(rf"if self\.training\b.*:\n.*self\.{name}\.weight", code)
    return bool(never_called or in_state_space_kernel or read_in_training)


def only_multiplies(layer: Any) -> bool:
    """Routers and grouped layers are subclasses of nn.Linear that do more."""
    if type(layer) in (nn.Linear, Conv1D):
        return True
    in_features = layer.weight.shape[1 if isinstance(layer, nn.Linear) else 0]
    out_features = layer.weight.numel() // in_features
    return layer(layer.weight.new_empty(2, 3, in_features)).shape == (2, 3, out_features)


def takes_no_adapter(model: Any, path: str) -> bool:
    """Whether an adapter on this linear layer would be bypassed, get no gradient, or break the model."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, name)
        if not only_multiplies(model.get_submodule(path)):
            return True
    except (ValueError, RuntimeError, AttributeError, TypeError):
        return True
    picks_positions = "Indexer" in type(parent).__name__
    return picks_positions or is_bypassed(parent, name)


# ---- compat/conversions.py -------------------------------------------------------------------------------------------
# From a checkpoint's keys to a model's, by the machinery inside `from_pretrained` of transformers 5.17 to 5.27.


ReadTensor = Callable[[str, str], Any]  # From a file and a key to a tensor, or to a lazy slice of one.
TensorSource = Callable[[ReadTensor], Any]  # Makes one of the model's tensors from those that it reads.
StoredTensors = dict[str, tuple[str, Tensor]]  # By key: its file, and a meta tensor of its shape.


class Conversions:
    """The renamings and mergers that transformers has for a model, applied to the keys of one checkpoint."""

    def __init__(self, plain: Any, stored: StoredTensors) -> None:
        self.plain = plain
        self.stored = stored
        rules = conversion_mapping.get_model_conversion_mapping(plain)
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        self.converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self.parts: dict[str, list[tuple[str, Any]]] = {}  # By the model's name: its keys, each with its pattern.
        wanted = plain.state_dict()
        for key in sorted(stored, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, plain.base_model_prefix, wanted
            )
            if name in wanted:
                self.parts.setdefault(name, []).append((key, pattern))
            elif key in wanted:
                self.parts.setdefault(key, []).append((key, None))

    def convert(self, name: str, read: ReadTensor) -> Json:
        """The tensor of that name, and any others that are made along with it."""
        key, pattern = self.parts[name][0]
        if pattern is None:
            return {name: read(self.stored[key][0], key)}
        converter = copy.deepcopy(self.converters[pattern])
        for key, pattern in self.parts[name]:
            converter.add_tensor(name, key, pattern, read(self.stored[key][0], key)[...])
        made = converter.convert(name, model=self.plain, config=self.plain.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def source(self, name: str, target: str) -> TensorSource:
        return lambda read: self.convert(name, read)[target]


def follow_conversions(plain: Any, stored: StoredTensors) -> dict[str, tuple[TensorSource, Tensor]]:
    """For each of the model's names, its source and a meta tensor of the shape that it will have."""
    conversions = Conversions(plain, stored)
    found: dict[str, tuple[TensorSource, Tensor]] = {}
    for name in conversions.parts:
        try:
            shapes = conversions.convert(name, lambda _file, key: stored[key][1])
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"The checkpoint's parts of {name} are missing or misshapen ({first_line(error)}). Fetch it again."
            ) from error
        found |= {target: (conversions.source(name, target), meta) for target, meta in shapes.items()}
    return found


# ---- model/structure.py ----------------------------------------------------------------------------------------------
# What is read off a model: its blocks, its vision and audio towers, and the names of its tensors.


SOFTMAX_KINDS = ("full_attention", "sliding_attention")  # Of a config's `layer_types`.


def base_of(model: Any) -> Any:
    """The transformers model inside a peft model, or the model itself."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def unwrapped(module: nn.Module) -> nn.Module:
    """The layer inside peft's wrappers, or the module itself."""
    return module.get_base_layer() if isinstance(module, peft.tuners.lora.LoraLayer) else module


def trained_copy(module: Any) -> Any:
    """What runs in place of one of --modules-to-save, or the module itself."""
    is_saved = isinstance(module, peft.utils.ModulesToSaveWrapper)
    return module.modules_to_save[module.active_adapters[0]] if is_saved else module


def is_saved_copy(name: str) -> bool:
    return ".modules_to_save." in name


def is_adapter(name: str) -> bool:
    """Whether peft added this tensor."""
    return ".lora_" in name or is_saved_copy(name)


def base_name(name: str) -> str:
    """A tensor's name in the model without peft."""
    return re.sub(
        r"\.(base_layer|original_module|modules_to_save\.default)\b", "", name.removeprefix("base_model.model.")
    )


def in_block(path: str) -> str:
    """The end of a path that names its like in every block."""
    return re.sub(r"^.*?\.\d+\.", "", path)


def short_name(name: str) -> str:
    """A weight's name inside its block, without the numbers of experts."""
    inside_block = in_block(name.removesuffix(".weight"))
    return re.sub(r"\.\d+\b", "", inside_block)


def has_attention(module: nn.Module) -> bool:
    return any(re.search("Attention|MLA$", type(part).__name__) for part in module.modules())


def delta_rule_layers(module: nn.Module) -> list[nn.Module]:
    """Its layers of linear attention by the gated delta rule, as in Qwen3.5."""
    return [part for part in module.modules() if type(part).__name__.endswith("GatedDeltaNet")]


def idle_towers(model: Any) -> dict[str, nn.Module]:
    """The vision and audio towers, which text does not train: the parts beside the decoder, and models inside it."""
    base = base_of(model)
    text = base.config.get_text_config()
    sub_configs = [getattr(base.config, key, None) for key in base.config.sub_configs]
    tower_configs = [config for config in sub_configs if config and config is not text]
    if text is base.config and not tower_configs:
        return {}
    decoder = base if text is base.config else base.get_decoder()
    used = {decoder, base.get_input_embeddings(), base.get_output_embeddings()}
    towers = {}

    def is_tower(module: nn.Module) -> bool:
        return isinstance(module, transformers.PreTrainedModel) and any(module.config is one for one in tower_configs)

    def search(module: nn.Module, path: str, in_decoder: bool) -> None:
        for name, child in module.named_children():
            if not used.isdisjoint(child.modules()):
                search(child, f"{path}{name}.", in_decoder or child is decoder)
            elif list(child.parameters()) and (not in_decoder or any(map(is_tower, child.modules()))):
                towers[path + name] = child

    search(base, "", base is decoder)
    return towers


def idle_modules(model: Any) -> set[nn.Module]:
    """Those that never run: the towers, and the originals of --modules-to-save."""
    originals = [part.original_module for part in model.modules() if isinstance(part, peft.utils.ModulesToSaveWrapper)]
    return {module for idle in (*idle_towers(model).values(), *originals) for module in idle.modules()}


def find_blocks(model: Any) -> list[nn.Module]:
    """The repeated layers: the unit of checkpointing, compilation, sharding and initialisation."""
    base = base_of(model)
    layers = layer_count(base.config)
    block_names = unsplit_module_names(base)
    idle = idle_modules(model)

    def holds_blocks(modules: nn.ModuleList) -> bool:
        names = {type(module).__name__.removeprefix("FSDP") for module in modules}  # Sharding renames a class.
        return len(modules) == layers or not names.isdisjoint(block_names)

    def search(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList) and holds_blocks(module):
            return list(module)
        return [block for child in module.children() if child not in idle for block in search(child)]

    blocks = search(base)
    if not blocks:
        raise InputError(
            f"{type(base).__name__} has no list of repeated layers to shard or compile. Try another model."
        )
    return blocks


def weight_groups(model: Any) -> list[list[Tensor]]:
    """The weights outside the blocks, then those of each block."""
    blocks: list[list[Tensor]] = [list(block.parameters()) for block in find_blocks(model)]
    in_blocks = set(itertools.chain(*blocks))
    return [[parameter for parameter in model.parameters() if parameter not in in_blocks], *blocks]


def layer_kinds(text: Any) -> list[str]:
    """By the config. Without `layer_types`, a window that it names is for every layer."""
    return getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers


def configured_windows(text: Any) -> list[int | None]:
    layers = zip(layer_kinds(text), text.per_layer_config, strict=False)
    return [getattr(layer, "sliding_window", None) if kind == "sliding_attention" else None for kind, layer in layers]


def observe_windows(base: Any) -> None:
    """Note on a meta model which windows it really applies. Llama, for one, ignores a window in its config."""
    if any(configured_windows(base.config.get_text_config())):
        base.observed_windows = windows_of_masks(base, find_blocks(base))


def layer_windows(model: Any) -> list[int | None]:
    """Each layer's sliding window: as observed, or by the config where the model could not be observed."""
    return getattr(base_of(model), "observed_windows", None) or configured_windows(model.config.get_text_config())


def attention_windows(model: Any) -> list[int | None] | None:
    """Each layer's sliding window, if the config gives every layer plain or sliding attention."""
    if not set(layer_kinds(model.config.get_text_config())) <= set(SOFTMAX_KINDS):
        return None
    return layer_windows(model)


# ---- model/pretrained.py ---------------------------------------------------------------------------------------------
# --load-weights: finds each of the model's tensors in a checkpoint's files, and reads only what is asked for.


WEIGHT_FILES = (
    "model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin",
)  # fmt: skip
# safetensors' names for the dtypes that hold a quantised weight's codes.
CODE_DTYPES = {"U8": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def read_pickled(file: str) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # A cut-off pickle can fail in any way.
        cause = "holds more than tensors" if "GLOBAL" in str(error) else f"is damaged ({first_line(error)})"
        raise InputError(f"{file} {cause}. Fetch it again, or convert it to safetensors.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} is not a plain state dict. Save the model with save_pretrained.")
    return tensors


def weight_files(home: str, download: bool = True) -> list[str]:
    """The paths of the checkpoint's files, which are downloaded if need be."""
    for name in WEIGHT_FILES:
        path = find_model_file(home, name, download)
        if path and name.endswith(".index.json"):
            shards = set(json.loads(Path(path).read_text())["weight_map"].values())
            fetch = functools.partial(transformers.utils.cached_file, home, local_files_only=not download)
            return [str(fetch(shard)) for shard in sorted(shards)]
        if path:
            return [path]
    raise InputError(f"Cannot read safetensors or .bin weights: {home} has none. Drop --load-weights.")


def has_weights_at_hand(options: Options) -> bool:
    """Whether --load-weights would download nothing."""
    with contextlib.suppress(InputError, OSError, ValueError, KeyError, TypeError):  # Loading reports these.
        return options.load_weights and bool(weight_files(model_home(options), download=False))
    return False


def fetch_own_codes(options: Options) -> None:
    """A 4-bit checkpoint's files say which layers are in four bits, so a run needs them before its meta model."""
    if options.load_weights and options.method == "qlora" and keeps_own_codes(load_config(options)[0], options):
        list_stored(options)


def meta_tensors_in(file: str) -> dict[str, Tensor]:
    """They have the default dtype, unless theirs is one for codes."""
    if file.endswith(".safetensors"):
        with safetensors.safe_open(file, "pt") as reader:
            slices = {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118
            kinds = {key: (lazy.get_shape(), CODE_DTYPES.get(lazy.get_dtype())) for key, lazy in slices.items()}
    else:
        kinds = {
            key: (tensor.shape, tensor.dtype if tensor.dtype in CODE_DTYPES.values() else None)
            for key, tensor in read_pickled(file).items()
        }
    return {key: torch.empty(shape, dtype=dtype, device="meta") for key, (shape, dtype) in kinds.items()}


def list_stored(options: Options) -> StoredTensors:
    """Each key of the checkpoint. No values are read."""
    stored: StoredTensors = {}
    try:
        for file in weight_files(model_home(options)):
            stored |= {key: (file, meta) for key, meta in meta_tensors_in(file).items()}
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = explain_source_error(error)
        raise InputError(f"Cannot read safetensors or .bin weights of {options.model}: {cause}") from error
    return stored


def new_reader(pickled: Callable[[str], dict[str, Tensor]]) -> ReadTensor:
    """It opens each file of safetensors once. The pages that it reads stay mapped until it is dropped."""
    opened = functools.cache(lambda file: safetensors.safe_open(file, "pt"))
    return lambda file, key: opened(file).get_slice(key) if file.endswith(".safetensors") else pickled(file)[key]


def stored_weights(found: dict[str, TensorSource]) -> Iterator[tuple[str, Any]]:
    """Lazy slices, unless converted. Safetensors are mapped anew for each, so that the pages read do not pile up."""
    pickled = functools.lru_cache(1)(read_pickled)
    return ((name, source(new_reader(pickled))) for name, source in found.items())


def require_equal(tied: dict[str, TensorSource]) -> None:
    first, *others = (whole[...] for _, whole in stored_weights(tied))
    if not all(torch.equal(first, other) for other in others):
        raise InputError(
            f"The config ties {' and '.join(tied)}, but they differ in the checkpoint. "
            "Set tie_word_embeddings to false in its config.json."
        )


def offered_tensors(plain: Any, options: Options) -> dict[str, tuple[TensorSource, Tensor]]:
    """For each of the model's names that the checkpoint has, its source and a meta tensor of its shape."""
    scheme = scheme_of(plain.config)
    if scheme is None:
        return follow_conversions(plain, list_stored(options))
    require_loadable_scheme(plain.config, options.model)  # Before anything is downloaded.
    addon = load_addon("prequantised", f"A checkpoint in {scheme}")
    read = new_reader(functools.lru_cache(1)(read_pickled))
    dtype = getattr(torch, options.dtype)
    checkpoint = addon.Checkpoint(list_stored(options), quantisation_of(plain.config), dtype, read)
    transposed = {f"{path}.weight" for path, module in plain.named_modules() if isinstance(module, Conv1D)}
    return checkpoint.sources(functools.partial(follow_conversions, plain), transposed)


def stored_four_bit_kinds(model: Any, options: Options) -> dict[str, str]:
    """By name, the kind of each weight whose 4-bit codes the checkpoint offers."""
    kinds = {name: getattr(source, "four_bit_kind", None) for name, source in find_checkpoint(model, options).items()}
    return {name: kind for name, kind in kinds.items() if kind}


def find_checkpoint(model: Any, options: Options) -> dict[str, TensorSource]:
    """A source for each tensor that the model saves. A tied one goes by its first name."""
    with torch.device("meta"):
        plain = type(base_of(model))(copy.deepcopy(model.config))
    offered = offered_tensors(plain, options)
    names_of: dict[Tensor, list[str]] = {}
    for name, tensor in plain.state_dict(keep_vars=True).items():
        names_of.setdefault(tensor, []).append(name)
    found = {}
    for tensor, names in names_of.items():
        present = [name for name in names if name in offered]
        if not present:
            raise InputError(
                f"The checkpoint has no {names[0]}. It is incomplete, or has fewer layers than this run. "
                "Without --load-weights, the weights are random."
            )
        source, meta = offered[present[0]]
        if meta.shape != tensor.shape:
            raise InputError(
                f"The model needs {names[0]} {list(tensor.shape)}, and the checkpoint has {list(meta.shape)}. "
                "Check the config, or drop --load-weights."
            )
        if len(present) > 1:
            require_equal({name: offered[name][0] for name in present})
        found[names[0]] = source
    return found


# ---- model/storage.py ------------------------------------------------------------------------------------------------
# Ways to store a frozen weight in fewer bits. Each is an add-on that follows one protocol.


STORAGE_ADDONS = ("quantise", "fp8")  # Each has a module `storage`, with a STORAGE.


class Storage(Protocol):
    """Its tensors are parameters with a row for each of the weight's, so FSDP2 shards them and they count as bytes."""

    name: str  # The key of its cost in a result's `check`.
    rounds_activations: bool  # If not, a float model with the same rounded weights is an exact reference.
    checked_layers: int | None  # Over more layers, its own rounding would hide a fault from the check.

    def convert(self, model: Any, blocks: list[nn.Module]) -> None:
        """Replace frozen layers of a meta model that has its adapters. Raises InputError if it does not suit."""

    def is_converted(self, layer: nn.Module) -> bool: ...

    def encode(self, layer: Any, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        """Those rows of each of the layer's tensors, by name. `whole` is the float weight, or a lazy slice of it."""

    def count(self, model: nn.Module) -> Json:
        """For the result's `model`: how many weights are stored this way."""

    def teach_thunder(self) -> None:
        """Register its operators with Thunder. Raises InputError if Thunder cannot trace it."""

    def round_reference(self, model: Any) -> None:
        """Give the check's float model the values that it should be compared at."""

    def widen(self, loss_bound: float, bounds: dict[str, float]) -> tuple[float, dict[str, float]]:
        """The check's bounds, from those of a float model."""

    def cost(self, loss_error: float, errors: list[float], layers: int, warn: Callable[[str, str], None]) -> Json:
        """What its rounding does, for the result. With a `loss_bound`, the check fails beyond that."""


def method_for_config(options: Options) -> str:
    """LoRA on a model that bitsandbytes keeps in four bits is QLoRA. Without the add-on, the run warns instead."""
    if options.method != "lora" or options.fp8:
        return options.method
    with contextlib.suppress(InputError):  # The run meets a bad config again, and reports it once all ranks can hear.
        config, _ = load_config(options)
        if scheme_of(config) == BITSANDBYTES_4_BIT and importlib.util.find_spec("bitsandbytes"):
            qlora = altered(options, method="qlora")
            storage_for(qlora)  # A lone copy of the file has none.
            return "qlora" if follows_config(config, qlora) else "lora"
    return "lora"


def four_bit_storage(addon: Any, options: Options, config: Config | None) -> Storage:
    if config is None or not follows_config(config, options):
        return addon.Nf4Storage(with_experts=not resumes_plain_step(options))
    if has_weights_at_hand(options):  # `plan` downloads none.
        return addon.Nf4Storage(stored_kinds=functools.partial(stored_four_bit_kinds, options=options))
    return addon.Nf4Storage(settings=quantisation_of(config))


def storage_for(options: Options, config: Config | None = None) -> Storage | None:
    """To convert or round a model, it needs that model's `config`."""
    for name, flag in addons_in_use(options).items():
        if name in STORAGE_ADDONS:
            import_bitsandbytes_offline()
            addon = load_addon(f"{name}.storage", flag)
            return four_bit_storage(addon, options, config) if name == "quantise" else addon.STORAGE
    return None


def quantised(model: Any, options: Options) -> Any:
    """Convert the meta model's frozen layers, if the job asks for that and they are not converted yet.

    `materialise` fills them, so no float copy of the model ever exists.
    """
    storage = storage_for(options, model.config)
    if storage and not any(map(storage.is_converted, model.modules())):
        storage.convert(model, find_blocks(model))
    return model


# ---- compat/linear_attention.py --------------------------------------------------------------------------------------
# Work-arounds for flash-linear-attention 0.6, and for how transformers 5.17 to 5.27 call such packages.


HOPPER = 9


def fla_refuses_backward(device: int) -> bool:
    """Its gated backward pass. With tilelang it has other kernels."""
    if torch.cuda.get_device_capability(device)[0] != HOPPER or importlib.util.find_spec("tilelang"):
        return False
    return Version("3.4") <= Version(importlib.metadata.version("triton")) < Version("3.7.1")


def without_optional_kernels() -> contextlib.AbstractContextManager[Any]:
    """transformers then runs its own torch code where it would call an installed package, as it does in an export."""
    hub_kernels = importlib.import_module("transformers.integrations.hub_kernels")
    return patch.object(hub_kernels, "is_torchdynamo_exporting", lambda: True)


def keep_delta_rule_from_exporting(stack: contextlib.ExitStack) -> None:
    """torch 2.11's dynamo tells traced code that it is an export.

    transformers then passes over flash-linear-attention, and inverts each chunk in a loop that Thunder cannot take.
    """
    for name, module in list(sys.modules.items()):
        is_family = name.startswith("transformers.models.") and "torch_chunk_gated_delta_rule" in vars(module)
        if is_family or name == "transformers.integrations.hub_kernels":
            stack.enter_context(patch.object(module, "is_torchdynamo_exporting", lambda: False, create=True))


# ---- model/linear_attention.py ---------------------------------------------------------------------------------------
# Linear attention by the gated delta rule: whose kernels will run it, and its packed rows.


PACKING = "--packing of linear attention"
LASTING_A_LOG = -4.0  # A state then lasts some 40 tokens.


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def runs_stock_delta_rule(model: Any, options: Options) -> bool:
    """Whether the model has linear attention that is left to transformers, and so to flash-linear-attention."""
    if not delta_rule_layers(model):
        return False
    return options.kernels != "fused" or not load_addon("fused", "--kernels fused").takes_linear_attention(model)


def warn_about_linear_attention(model: Any, options: Options, report: Report) -> None:
    """flash-linear-attention runs only on a GPU, so on a CPU nothing is lost without it."""
    if options.device == "cuda" and not has_fla() and runs_stock_delta_rule(model, options):
        own_kernels = "" if options.fast or options.kernels == "fused" else " (or, for Qwen3.5, use --fast)"
        report.warn(
            "slow_linear_attention",
            f"flash-linear-attention is not installed, so transformers runs {len(delta_rule_layers(model))} layer(s) "
            "of linear attention as a Python loop in float32. That is far slower than a kernel. "
            f"Run: pip install flash-linear-attention{own_kernels}",
        )


def require_usable_fla(model: Any, options: Options) -> None:
    """For a run on this machine. The package itself would refuse only in the first backward pass."""
    trains_on_fla = options.device == "cuda" and not options.forward_only and has_fla()
    if trains_on_fla and runs_stock_delta_rule(model, options) and fla_refuses_backward(local_rank()):
        raise InputError(
            "flash-linear-attention refuses to train on a Hopper GPU with Triton 3.4 to 3.7.0, which gets its "
            "gradients wrong. Use --fast, or install tilelang, or a torch that comes with Triton 3.7.1 or later."
        )


def without_fla(model: Any) -> contextlib.AbstractContextManager[Any]:
    """For a check's reference, which must not share that package's faults."""
    return without_optional_kernels() if delta_rule_layers(model) else contextlib.nullcontext()


@torch.no_grad()
def slow_decays(model: Any) -> None:
    """For a check on random weights, whose state is gone after a token.

    That would hide a wrong state, and leave the decays a gradient that is mostly rounding.
    """
    for layer in delta_rule_layers(model):
        for name, weight in layer.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(LASTING_A_LOG)


def pack_linear_attention(model: Any) -> None:
    if layers := delta_rule_layers(model):
        load_addon("linear_attention", PACKING).keep_documents_apart(base_of(model).get_decoder(), layers)


def with_constant_decays(model: Any) -> contextlib.AbstractContextManager[None]:
    """Goes around a pass whose gradients must be exactly zero for an earlier document."""
    if layers := delta_rule_layers(model):
        return load_addon("linear_attention", PACKING).with_constant_decays(layers)
    return contextlib.nullcontext()


# ---- model/experts.py ------------------------------------------------------------------------------------------------
# The routed experts of a mixture, and their routers.


def routed_experts(model: Any) -> dict[str, nn.Module]:
    """By path, the module that holds each layer's experts. A shared expert is an ordinary MLP, and is not one."""
    idle = idle_modules(model)
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        holds_stack = "Experts" in type(module).__name__ and any(weight.ndim == 3 for weight in module.parameters())
        is_inside_found = path.startswith(tuple(f"{outer}." for outer in found))
        if (path.endswith(".experts") or holds_stack) and module not in idle and not is_inside_found:
            found[path] = module
    return found


def expert_routers(model: Any) -> dict[str, nn.Module]:
    """By path. A router stands beside the experts that it chooses from."""
    found = {}
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in routed_experts(model)):
        for name, child in model.get_submodule(parent).named_children():
            if name in ("gate", "router") or re.search("Router|Gating", type(child).__name__):
                found[f"{parent}.{name}"] = child
    return found


def expert_count(experts: nn.Module) -> int | None:
    """In one of `routed_experts`. None if its weights do not tell."""
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        return len(experts)
    return next((len(weight) for weight in experts.parameters() if weight.ndim == 3), None)


def expert_counts(model: Any) -> set[int | None]:
    """Those that its layers have."""
    return {expert_count(experts) for experts in routed_experts(model).values()}


def active_experts(text: Any) -> int | None:
    """How many a token goes to, by the config."""
    active = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    return active if isinstance(active, int) else None


def require_enough_experts(model: Any, name: str) -> None:
    """transformers builds such a mixture, and it fails only when it runs."""
    stacks = routed_experts(model).values()
    if any(not weight.numel() for experts in stacks for weight in experts.parameters()):
        raise InputError(f"Cannot measure {name}: the number or the size of its experts is 0. Correct the config.")
    text = model.config.get_text_config()
    active = 0 if vars(text).get("num_experts_per_tok") == 0 else active_experts(text)
    counts = [count for count in map(expert_count, stacks) if count]
    if counts and active is not None and not 1 <= active <= max(counts):
        raise InputError(
            f"Cannot measure {name}: it sends a token to {active} of {max(counts)} experts. Correct the config."
        )


def router_weights(model: Any) -> dict[str, Tensor]:
    """By name, the routers' matrices that have a row for each expert."""
    counts = expert_counts(model)
    found: dict[str, Tensor] = {}
    for path, router in expert_routers(model).items():
        for name, weight in router.named_parameters(prefix=path):
            if weight.ndim == 2 and len(weight) in counts and not is_adapter(name):
                found[name] = weight
    return found


# ---- model/targets.py ------------------------------------------------------------------------------------------------
# From --lora-targets to the modules and parameters that peft is asked to adapt.


@dataclass
class Targets:
    """In the terms of peft's config."""

    modules: str | list[str]
    parameters: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)  # Patterns of the modules to leave out.
    promised: list[str] = field(default_factory=list)  # Paths of layers that must come out with an adapter.


def paths_named(name: str, paths: list[str]) -> list[str]:
    """peft takes a name for the end of a path."""
    return [path for path in paths if f".{path}".endswith(f".{name}")]


def layers_to_spare(model: Any, linears: list[str]) -> list[str]:
    """Patterns for the layers that all-linear must leave out, in whichever block they are."""
    unfit = [re.escape(path) for path in linears if takes_no_adapter(model, path)]
    return [re.sub(r"\b\d+\b", r"\\d+", path) for path in unfit]


class Adaptable:
    """The paths in a model that a target can name. Idle towers have none."""

    def __init__(self, model: Any) -> None:
        idle = idle_modules(model)
        modules = {path: module for path, module in model.named_modules() if module not in idle}
        self.model = model
        self.modules = list(modules)
        self.linears = [path for path, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))]
        self.experts = tuple(f"{path}." for path in routed_experts(model))  # Prefixes.
        self.weights = []
        self.stacks = []  # The fused experts' weights.
        for path, module in modules.items():
            for name, weight in module.named_parameters(prefix=path, recurse=False):
                if weight.ndim in (2, 3):
                    self.weights.append(name)
                if weight.ndim == 3 and name.startswith(self.experts):
                    self.stacks.append(name)

    def dense_linears(self) -> list[str]:
        routed = (*self.experts, *(f"{path}." for path in expert_routers(self.model)))
        head = self.model.get_output_embeddings()
        dense = [path for path in self.linears if not f"{path}.".startswith(routed)]
        inner = [path for path in dense if self.model.get_submodule(path) is not head]
        return [path for path in inner if not takes_no_adapter(self.model, path)]

    def expert_linears(self) -> list[str]:
        """Those of a model that keeps each expert as a module."""
        return [path for path in self.linears if path.startswith(self.experts)]

    def fused_weights(self, name: str) -> list[str]:
        """Those that peft adapts for the name that a layer had before transformers fused the experts."""
        fused = fused_name(self.model, name)
        return paths_named(fused, self.weights) if fused else []

    def require_matches(self, names: list[str]) -> None:
        paths = self.modules + self.weights
        unmatched = [name for name in names if not paths_named(name, paths) and not self.fused_weights(name)]
        if not unmatched:
            return
        known = sorted({path.rpartition(".")[2] for path in self.linears})
        hint = " For its experts, give the target `experts`." if self.stacks else ""
        raise InputError(f"--lora-targets {','.join(unmatched)} matches nothing. This model has {known}.{hint}")


def find_targets(model: Any, names: list[str]) -> Targets:
    """Raises InputError for a name that would adapt nothing."""
    adaptable = Adaptable(model)
    spared = [re.escape(path) + r"(\..*)?" for path in idle_towers(model)]
    if [name.lower() for name in names] == ["all-linear"]:
        return Targets("all-linear", spared=spared + layers_to_spare(model, adaptable.linears))
    groups = {name.lower() for name in names} & {"dense-linear", "experts"}
    names = [name for name in names if name.lower() not in groups]
    adaptable.require_matches(names)
    modules = []
    parameters: list[str] = []
    promised = adaptable.dense_linears() if "dense-linear" in groups else []
    if "experts" in groups:
        if not adaptable.stacks and not adaptable.expert_linears():
            raise InputError(
                "--lora-targets experts matches nothing: this model has no routed experts that peft can adapt. Drop it."
            )
        parameters += map(in_block, adaptable.stacks)
        promised += adaptable.expert_linears()
    for name in names:
        layers = paths_named(name, adaptable.modules)
        fused = adaptable.fused_weights(name)
        if "experts" in groups and set(fused) & set(adaptable.stacks):
            promised += layers  # By the name alone, peft would also take the experts, and double their rank.
        elif layers or fused:
            modules.append(name)
        else:
            parameters.append(name)
    modules += map(in_block, promised)
    return Targets(sorted(set(modules)), sorted(set(parameters)), spared, promised)


# ---- model/lora.py ---------------------------------------------------------------------------------------------------
# LoRA adapters: where they go, and their first values.


def lora_config(model: Any, targets: Targets, options: Options) -> Any:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=options.lora_dropout,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        modules_to_save=list(options.modules_to_save) if options.modules_to_save else None,
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        exclude_modules="|".join(dict.fromkeys(targets.spared)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def why_peft_refused(error: ValueError) -> str:
    """With the remedy."""
    cause = first_line(error).rstrip(".")
    if unknown_module := re.match(r"Target module (\w+)\(", cause):
        return f"it has no adapter for a {unknown_module[1]}. Name linear layers in --lora-targets."
    if "lora_dropout" in cause:
        return "its adapters on fused experts have no dropout. Drop --lora-dropout, or use --lora-targets dense-linear."
    if "use_dora" in cause or "DoRA" in cause:
        return "its adapters on fused experts have no DoRA. Drop --use-dora, or use --lora-targets dense-linear."
    if "modules_to_save" in cause:
        return "--modules-to-save leaves none of --lora-targets to adapt. Name each layer in only one of them."
    if "are fused" in cause:
        return f"{cause}. Name both in --lora-targets, or use the target `experts`."
    return f"{cause}. Name linear layers in --lora-targets."


def require_adapted(base: Any, paths: list[str]) -> None:
    """peft 0.21 takes a dense layer that is named like an expert's projection for the fused experts."""
    for path in paths:
        if not isinstance(base.get_submodule(path), peft.tuners.lora.LoraLayer):
            raise InputError(
                f"peft {peft.__version__} takes {path} for the fused experts, and puts no adapter on it. "
                "Install peft 0.22, or name other layers in --lora-targets."
            )


def add_lora(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    targets = find_targets(model, options.lora_targets)
    if options.modules_to_save:
        adapters = load_addon("adapters", "--modules-to-save")
        adapters.require_savable(model, options.modules_to_save, find_blocks(model), idle_modules(model))
    try:
        with without_pattern_warnings():
            if options.modules_to_save:  # The result has a warning of its own about a broken tie.
                warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
            model = peft.get_peft_model(model, lora_config(model, targets, options), autocast_adapter_dtype=False)
    except ValueError as error:
        raise InputError(f"peft cannot adapt this model: {why_peft_refused(error)}") from error
    except TypeError as error:
        if "modules_to_save" not in str(error):
            raise
        raise InputError(
            "--modules-to-save names a router or experts that --lora-targets adapts too. Use --lora-targets "
            "dense-linear, or name other modules."
        ) from error
    if options.modules_to_save:
        adapters.share_configs(model)
    saved = [f".{name}." for name in options.modules_to_save or ()]  # peft puts no adapter inside these.
    promised = [path for path in targets.promised if not any(name in f".{path}." for name in saved)]
    require_adapted(model.get_base_model(), promised)
    model.peft_config["default"].base_model_name_or_path = model_home(options)
    for name, parameter in model.named_parameters():
        if is_adapter(name) and not is_saved_copy(name):
            parameter.data = parameter.data.to(getattr(torch, options.adapter_dtype))
    return model


def adapter_weight(name: str, like: Tensor, seed: int, nonzero: bool, device: torch.device | None = None) -> Tensor:
    """peft's initial values. `nonzero` also fills the half that starts at zero and hides the other's gradient."""
    if is_saved_copy(name):  # `start_from_base_weights` fills it.
        return torch.zeros((), device=device or like.device).expand(like.shape)
    whole = torch.zeros(like.shape, device=device or like.device)
    generator = torch.Generator(whole.device).manual_seed(seed_for(seed, name))
    if ".lora_A" in name:
        return nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
    if ".lora_embedding_B" in name:
        return whole.normal_(generator=generator)
    return whole.normal_(std=0.02, generator=generator) if nonzero else whole


@torch.no_grad()
def start_from_base_weights(root: nn.Module, options: Options) -> None:
    """After `materialise`: the first values of what peft derives from the frozen weights."""
    if options.modules_to_save:
        load_addon("adapters", "--modules-to-save").copy_originals(root)
    if options.use_dora:
        for magnitude, whole in load_addon("adapters", "--use-dora").first_magnitudes(root):
            fill(magnitude, whole)


# ---- compat/varlen.py ------------------------------------------------------------------------------------------------
# Causal attention inside each document of a packed row, as one operator that every backend can trace.
#
# It calls flash attention's aten operators, since torch 2.10 has no public function with windows and grouped heads.
# Tensors are tokens x heads x head size. `starts` holds where each document begins, and a `window` of 0 means none.


VARLEN_FORWARD = "peftbench::varlen"
VARLEN_BACKWARD = "peftbench::varlen_backward"


def by_document(starts: Tensor, window: int, *tensors: Tensor) -> Iterator[tuple[list[Tensor], Json]]:
    """For a CPU, which has no varlen kernel: each document's part of the tensors as a batch of one, and its mask."""
    for start, end in itertools.pairwise(starts.unique_consecutive().tolist()):
        length = end - start
        mask = None
        if 0 < window < length:
            mask = tensors[0].new_full((length, length), -math.inf).tril(-window)
        yield [tensor[None, start:end].transpose(1, 2) for tensor in tensors], {"attn_mask": mask}


def flash_window(window: int) -> Json:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@custom_op_once(VARLEN_FORWARD)
def varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp."""
    if q.is_cuda:
        out, sums, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, longest, longest, dropout_p=0.0, is_causal=True, return_debug_mask=False,
            scale=scale, **flash_window(window),
        )  # fmt: skip
        return out.contiguous(), sums.contiguous()
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    documents = by_document(starts, window, q, k, v)
    parts = [attend(*tensors, dropout_p=0.0, is_causal=True, scale=scale, **mask) for tensors, mask in documents]
    out, sums = (torch.cat(column, 2)[0] for column in zip(*parts, strict=True))
    return out.transpose(0, 1).contiguous(), sums.contiguous()


@custom_op_once(VARLEN_BACKWARD)
def varlen_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, starts: Tensor, longest: int,
    scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = (d_out.contiguous(), q, k, v, out)
    if q.is_cuda:
        no_dropout_state = q.new_empty(2, dtype=torch.uint64)
        gradients = torch.ops.aten._flash_attention_backward(
            *inputs, sums, starts, starts, longest, longest, 0.0, True, no_dropout_state, no_dropout_state[0],
            scale=scale, **flash_window(window),
        )  # fmt: skip
    else:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        documents = by_document(starts, window, *inputs, sums.T)
        parts = [backward(*tensors, dropout_p=0.0, is_causal=True, scale=scale, **mask) for tensors, mask in documents]
        gradients = [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True)]
    return tuple(gradient.contiguous() for gradient in gradients)


@varlen.register_fake
def varlen_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(heads, tokens, dtype=torch.float32)


@varlen_backward.register_fake
def varlen_backward_shapes(_d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v))


def keep_for_varlen(ctx: Any, inputs: Any, output: Any) -> None:
    q, k, v, starts, *ctx.numbers = inputs
    ctx.save_for_backward(q, k, v, *output, starts)


def varlen_gradients(ctx: Any, d_out: Tensor, _d_sums: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_v = varlen_backward(d_out, *ctx.saved_tensors, *ctx.numbers)
    return d_q, d_k, d_v, None, None, None, None


varlen.register_autograd(varlen_gradients, setup_context=keep_for_varlen)


def attend_by_document(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> Tensor:
    """Through `torch.ops`, which is where Thunder knows the operator."""
    return torch.ops.peftbench.varlen(q, k, v, starts, longest, scale, window)[0]


# ---- model/packed_attention.py ---------------------------------------------------------------------------------------
# Attention for --packing: transformers' blocks call the varlen operator, and need no mask.


VARLEN = "peftbench_varlen"
DENSE_REMEDY = "Use --attn-implementation flex_attention or eager, or drop --packing."
WIDEST_HEAD = 256
BEYOND_VARLEN = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}


def masked_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, window: int) -> Tensor:
    """For heads that are too wide for flash attention. It costs what a row of one document does."""
    rows, heads, length, _ = q.shape
    tokens = torch.arange(rows * length, device=q.device).view(rows, 1, length, 1)
    documents = (tokens >= starts).sum(3, keepdim=True)
    distance = tokens - tokens.transpose(2, 3)
    mask = (documents == documents.transpose(2, 3)) & (distance >= 0) & (distance < (window or length))
    k, v = [tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v)]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


def varlen_attention(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers. The documents' starts count through all the rows.

    A fused block gives a kernel of its own as `varlen_kernel`, where one suits.
    """
    for name, feature in BEYOND_VARLEN.items():
        if settings.get(name) is not None:
            raise InputError(
                f"This model's attention has {feature}, and the kernel of --packing has not. {DENSE_REMEDY}"
            )
    if settings.get("dropout"):
        raise InputError("The kernel of --packing has no attention dropout. Use --attn-implementation eager.")
    if torch.is_autocast_enabled(q.device.type):  # It casts the inputs of torch's own attention, and not of this one.
        q, k, v = [tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v)]
    rows, heads, length, head_size = q.shape
    starts = settings.get("cu_seq_lens_q")
    if starts is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
    scale = settings.get("scaling") or head_size**-0.5
    window = settings.get("sliding_window") or 0
    if kernel := settings.get("varlen_kernel"):
        return kernel(q, k, v, starts, scale, window), None
    if head_size > WIDEST_HEAD:
        return masked_attention(q, k, v, starts, scale, window), None
    value_size = v.shape[3]
    if value_size < head_size:
        v = F.pad(v, (0, head_size - value_size))
    q, k, v = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v)]
    out = attend_by_document(q, k, v, starts, length, scale, window)
    return out.view(rows, length, heads, head_size)[..., :value_size], None


def use_varlen_attention(model: Any, options: Options) -> None:
    base = base_of(model)
    if not has_attention(base) and not delta_rule_layers(base):
        raise InputError(f"{type(base).__name__} is recurrent, so it cannot keep documents apart. Drop --packing.")
    if options.device == "cuda" and options.dtype == "float32":
        raise InputError(f"On a GPU, the kernel of --packing needs --dtype bfloat16. {DENSE_REMEDY}")
    if not takes_attention_functions(base):
        raise InputError(f"{type(base).__name__} cannot use the kernel of --packing. {DENSE_REMEDY}")
    set_attention_function(base, VARLEN, varlen_attention)


def warn_about_wide_heads(model: Any, options: Options, report: Report) -> None:
    if not uses_varlen(options) or options.kernels == "fused":
        return
    sizes = [getattr(module, "head_dim", None) for module in set(model.modules()) - idle_modules(model)]
    widest = max((size for size in sizes if isinstance(size, int)), default=0)
    if widest > WIDEST_HEAD:
        report.warn(
            "packed_with_mask",
            f"Heads of {widest} are too wide for the kernel of --packing, so those layers compute every pair of a "
            "row's tokens under a mask. --fast has a quicker way for Gemma 4.",
        )


def needs_window(model: Any, options: Options) -> bool:
    """Whether the varlen kernel would compute something else if it were not told of a sliding window."""
    if not uses_varlen(options):
        return False
    return any(window and window < options.seq_length for window in attention_windows(model) or ())


@contextlib.contextmanager
def requiring_window(model: Any, options: Options) -> Iterator[None]:
    """Goes around a forward pass, in which a model whose window matters at this length must pass it to attention."""
    if not needs_window(model, options):
        yield
        return
    passed = []

    def watched(*args: Any, **settings: Any) -> tuple[Tensor, None]:
        passed.append(settings.get("sliding_window"))
        return varlen_attention(*args, **settings)

    transformers.AttentionInterface.register(VARLEN, watched)
    try:
        yield
    finally:
        transformers.AttentionInterface.register(VARLEN, varlen_attention)
    if passed and not any(passed):
        raise InputError(f"{type(base_of(model)).__name__} gives its sliding window only as a mask. {DENSE_REMEDY}")


# ---- model/build.py --------------------------------------------------------------------------------------------------
# From a config to a model on the meta device, with its adapters and kernels.


BUILD_ERRORS = (ValueError, ImportError, KeyError)
SIZE_ERRORS = (RuntimeError, AssertionError, ArithmeticError, TypeError)  # What torch makes of an impossible size.


def construct(config: Config, options: Options) -> Any:
    """The plain transformers model, on the current device."""

    def build(attention: str) -> Any:
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            attn_implementation=attention,
            dtype=getattr(torch, options.dtype),
            trust_remote_code=options.trust_remote_code,
        )

    try:
        return build(options.attn_implementation)
    except BUILD_ERRORS as error:
        with contextlib.suppress(*BUILD_ERRORS):
            model = build("eager")
            if not has_attention(model):  # Then the choice makes no difference.
                return model
            raise InputError(
                f"Cannot build {options.model} with --attn-implementation {options.attn_implementation}: "
                f"{first_line(error)}. Use --attn-implementation eager."
            ) from error
        require_likely_values(config, options.model, error)
        raise InputError(f"Cannot build {options.model} as a causal LM: {explain_source_error(error)}") from error
    except SIZE_ERRORS as error:
        require_likely_values(config, options.model, error)
        raise


def build_meta_model(config: Config, options: Options) -> Any:
    """The model with its adapters. Its frozen layers are still floats, and its kernels stock."""
    if options.optim != "adamw":
        import_bitsandbytes_offline()
    with torch.device("meta"):
        model = construct(config, options).to("meta")  # Some factories, such as torch.normal, ignore the context.
        observe_windows(model.eval())
        for tower in idle_towers(model).values():
            tower.requires_grad_(False)
        if options.method != "full":
            model = add_lora(model, options)
    if options.dtype == "float16" and not options.forward_only:
        train_in_float32(model)
    return model.train(not options.forward_only)


def train_in_float32(model: Any) -> None:
    """In float16, Adam's second moment and most updates would round to zero."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def run_kernels_function(model: Any, options: Options) -> list[str]:
    kernels = find_kernels(options.kernels)
    if kernels is None:
        return []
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
    return [str(change) for change in changes]


def apply_kernels(model: Any, options: Options) -> list[str]:
    """Let quantisation, --packing and --kernels change the meta model. Returns what --kernels says it changed."""
    quantised(model, options)
    if uses_varlen(options):
        use_varlen_attention(model, options)
    if options.packing:
        pack_linear_attention(model)
    changes = run_kernels_function(model, options)
    strays = [name for name, weight in model.named_parameters() if weight.requires_grad and not is_adapter(name)]
    if strays and options.method != "full":
        raise InputError(f"{strays[0]} is trainable, but is not an adapter. Freeze it, or use --method full.")
    return changes


# ---- model/skew.py ---------------------------------------------------------------------------------------------------
# The hook of --routing-skew, which acts on random weights as they are drawn.


def require_skew_in_reach(model: Any, options: Options) -> None:
    """For the meta model."""
    routers = router_weights(base_of(model))
    active = active_experts(model.config.get_text_config())
    if not routers or not active:
        raise InputError(f"--routing-skew finds no router with a row for each expert in {options.model}. Drop it.")
    addon = load_addon("routing_skew", "--routing-skew")
    with addon_errors(addon.SkewError):
        for weight in routers.values():
            addon.scales_for(options.routing_skew, len(weight), active)


def with_skewed_routers(
    weights: Iterator[tuple[str, Tensor]], plain: Any, options: Options
) -> Iterator[tuple[str, Tensor]]:
    """`weights` are the named weights of `plain`, a model without adapters."""
    seeds = {name: seed_for(options.seed, f"skew {name}") for name in router_weights(plain)}
    active = active_experts(plain.config.get_text_config())
    addon = load_addon("routing_skew", "--routing-skew")
    distinct = addon.with_distinct_tokens(weights, untied_embedding_name(plain))
    return addon.skewed(distinct, seeds, active, options.routing_skew)


def untied_embedding_name(plain: Any) -> str | None:
    """None if the head shares it, since a larger one would then enlarge the logits too."""
    if getattr(plain.config.get_text_config(), "tie_word_embeddings", False):
        return None
    embedding = plain.get_input_embeddings()
    return next(f"{path}.weight" for path, module in plain.named_modules() if module is embedding)


# ---- model/weights.py ------------------------------------------------------------------------------------------------
# Gives the meta model its memory and its values, random or loaded, after it is sharded.


@dataclass(frozen=True)
class Plan:
    """Everything that a model is built from."""

    options: Options
    config: Config
    checkpoint: dict[str, TensorSource] | None
    draws_on_rank_0: bool = False  # Whether the other ranks take its random values, since their own would differ.


def from_rank_0(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().contiguous()
    dist.broadcast(tensor, 0)
    return tensor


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

    def with_memory(tensor: Tensor) -> Tensor:
        return torch.full_like(tensor, math.nan, device=device) if tensor.is_meta else tensor.to(device)

    def without_memory(tensor: Tensor) -> Tensor:
        return tensor.to("meta") if isinstance(tensor, nn.Parameter) else tensor

    blocks = [list(block.modules()) for block in find_blocks(plain)]
    in_blocks = set(itertools.chain(*blocks))
    rest = [module for module in plain.modules() if module not in in_blocks]
    idle = idle_modules(plain)
    prefixes = {module: f"{path}." if path else "" for path, module in plain.named_modules()}
    set_initialised(in_blocks, True)
    for index, unit in enumerate([rest, *blocks]):
        for module in unit:
            replace_own_tensors(module, with_memory)
        set_initialised([*unit, *rest], False)  # A module's initialiser may also reach into the blocks below it.
        torch.manual_seed(seed_for(seed, f"unit {index}"))
        plain.initialize_weights()
        for module in unit:
            for leaf, tensor in module.named_parameters(recurse=False):
                name = prefixes[module] + leaf
                if module in idle:
                    tensor.nan_to_num_()
                elif tensor.isnan().any():
                    raise InputError(f"This model's initialiser leaves {name} unset. Use --load-weights.")
                yield name, tensor
            replace_own_tensors(module, without_memory)


def allocate_parameters(model: Any, device: torch.device) -> dict[str, Tensor]:
    """Returns those that were on the meta device, by name. They hold no values yet."""
    allocated: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)  # That keeps the object, and with it any tie.
            allocated[name] = parameter
    return allocated


def take_buffers(model: Any, plain: Any, device: torch.device) -> dict[str, Tensor]:
    """Give the model the skeleton's buffers. Returns them by their names without peft."""
    offered = dict(plain.named_buffers(remove_duplicate=False))
    taken = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if buffer.is_meta and base_name(name) not in offered:
            refuse_unfilled(name)
        value = offered[base_name(name)] if buffer.is_meta else buffer
        taken[base_name(name)] = value.to(device)
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, taken[base_name(name)])
    return taken


def refuse_unfilled(name: str) -> NoReturn:
    raise InputError(f"Nothing gives {name} a value. If --kernels adds it, do so in its after_load.")


def converted_layers(model: Any, storage: Storage) -> dict[str, nn.Module]:
    """By their paths. That is the name of a stack of experts, and the name of another weight without `.weight`."""
    return {base_name(path): layer for path, layer in model.named_modules() if storage.is_converted(layer)}


def fill_converted(layer: nn.Module, whole: Any, storage: Storage, device: torch.device) -> list[str]:
    """Encode this rank's rows of a float weight. Returns the names of the layer's tensors that now have values."""
    first = next(layer.parameters())
    rows = own_rows(first) if isinstance(first, DTensor) else slice(None)
    encoded = storage.encode(layer, whole, rows, device)
    for leaf, part in encoded.items():
        if isinstance(first, DTensor):
            local(getattr(layer, leaf)).copy_(part)
        else:  # Where a matrix is kept gathered, its vector of scales is still sharded.
            fill(getattr(layer, leaf), part)
    return list(encoded)


@torch.no_grad()
def materialise(model: Any, plan: Plan, device: torch.device, nonzero_adapters: bool) -> None:
    """Give every meta tensor memory and its value. One that nothing fills is an error."""
    options = plan.options
    plain = skeleton(plan.config, options)
    offloaded = options.cpu_offload and any(isinstance(parameter, DTensor) for parameter in model.parameters())
    unfilled = {}
    for name, parameter in allocate_parameters(model, torch.device("cpu") if offloaded else device).items():
        if is_adapter(name):
            drawn = adapter_weight(name, parameter, options.seed, nonzero_adapters, device)
            fill(parameter, from_rank_0(drawn) if plan.draws_on_rank_0 else drawn)
        else:
            unfilled[base_name(name)] = parameter
    buffers = take_buffers(model, plain, device)
    storage = storage_for(options)
    converted = converted_layers(model, storage) if storage else {}
    weights = stored_weights(plan.checkpoint) if plan.checkpoint else random_weights(plain, options.seed, device)
    if options.routing_skew:
        weights = with_skewed_routers(weights, plain, options)
    if plan.draws_on_rank_0 and not plan.checkpoint:
        weights = ((name, from_rank_0(whole)) for name, whole in weights)
    for name, whole in weights:
        if storage and (path := name.removesuffix(".weight")) in converted:
            for leaf in fill_converted(converted[path], whole, storage, device):
                del unfilled[f"{path}.{leaf}"]
        elif name in unfilled:
            fill(unfilled.pop(name), whole)
        elif name in buffers:
            fill(buffers[name], whole)
    if unfilled:
        refuse_unfilled(next(iter(unfilled)))
    if options.method == "full":  # Only then is the model saved, with its config.
        forget_quantisation(model.config)
    if not offloaded:
        model.to(device)  # FSDP2 pads its shards again here, or else in its first pass.


# ---- compat/dynamo.py ------------------------------------------------------------------------------------------------
# dynamo's settings, counters and errors, all of which are private.


@contextlib.contextmanager
def fresh_dynamo(recompile_limit: int, for_thunder: bool) -> Iterator[None]:
    """With empty caches and counters, and with every fallback to eager turned into an error."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    settings = {
        "recompile_limit": recompile_limit,
        "fail_on_recompile_limit_hit": True,  # Otherwise the remaining blocks run in eager.
        "suppress_errors": False,
        "optimize_ddp": False,  # It would cut graphs at DDP's buckets.
        "use_lazy_graph_module": not for_thunder,  # Thunder trips on them from torch 2.13.
    }
    with torch._dynamo.config.patch(settings):
        yield


def recompile_limit_error() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit


def declined_graph_error() -> type[Exception]:
    """By this a backend has dynamo run a frame in eager, as inductor does for bfloat16 before Ampere."""
    return torch._dynamo.exc.SkipFrame


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def dynamo_graph_count() -> int:
    """Of the whole process, so it also counts the graphs that a Thunder executor gives to torch.compile."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def inductor_cache_hits() -> int:
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


def graph_break_reasons() -> list[str]:
    return [text.strip().splitlines()[0] for text in torch._dynamo.utils.counters["graph_break"]]


# ---- compat/thunder.py -----------------------------------------------------------------------------------------------
# Work-arounds for lightning-thunder 0.2.7, and what is read off its internals.


THUNDER_EXECUTOR_PACKAGES = {
    "cudnn": "nvidia-cudnn-frontend<1.23",
    "nvfuser": "nvfuser-cu128-torch210, with torch 2.10",
    "transformer_engine": "transformer-engine[pytorch]",
}


OUT_OF_PLACE: dict[Any, Any] = {  # Targets of fx nodes.
    operator.iadd: operator.add, operator.isub: operator.sub, operator.imul: operator.mul,
    operator.itruediv: operator.truediv, "add_": "add", "sub_": "sub", "mul_": "mul", "div_": "div",
}  # fmt: skip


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
            if not hasattr(torch.autograd.Function.apply, "__func__"):  # torch 2.14 has it in C++.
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

    registered = sdpa.cudnn_ex.register_operator("cudnn_sdpa_bwd", meta=sdpa._cudnn_sdpa_bwd_meta, fn=backward)
    vars(sdpa)["cudnn_sdpa_bwd"] = registered


def teach_thunder_varlen() -> None:
    """Thunder's own rule for a custom op's gradient would lose the arguments that are numbers."""
    thunder = import_thunder()
    if torch.ops.peftbench.varlen in thunder.torch._torch_to_thunder_function_map:  # It has been taught.
        return
    rules = thunder.core.transforms
    register = importlib.import_module("thunder.torch.custom_op")._register_custom_op
    forward = register(defined_operator(VARLEN_FORWARD))
    backward = register(defined_operator(VARLEN_BACKWARD))

    def keep(q: Any, k: Any, v: Any, *rest: Any) -> Any:
        output = forward(q, k, v, *rest)
        return rules.VJPDual(output, (q, k, v, *output, *rest))

    def gradients(*arguments: Any) -> Any:
        *kept, d_out, _d_sums = arguments
        return *backward(d_out, *kept), None

    rules.register_augmented_forward(forward.id)(keep)
    rules.register_backward(forward.id)(gradients)


def keep_attention_in_thunder(stack: contextlib.ExitStack) -> None:
    """The SDPA of lightning-thunder 0.2.7 takes no `enable_gqa`, so have transformers repeat the KV heads.

    Its splitter tries each operation on the default executors, not on ours. If cuDNN's is installed and fails there,
    attention goes to inductor.
    """
    stack.enter_context(patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False))
    extend = import_thunder().extend
    others = [executor for executor in extend.get_default_executors() if executor.name != "cudnn"]
    stack.enter_context(patch.object(extend, "_default_executors", others))


def with_item(tensor: Tensor, index: Any, value: Any) -> Tensor:
    """`tensor[index] = value`, on a copy."""
    updated = tensor.clone()
    updated[index] = value
    return updated


def teach_thunder_with_item() -> None:
    """Thunder has this operation, but no torch function leads to it. Its splitter and interpreter each keep a map."""
    operations = import_thunder().torch
    operations.register_function(with_item, operations.setitem)
    interpreter = importlib.import_module("thunder.core.jit_ext")
    lookaside = interpreter.ensure_recursive_proxies(interpreter.interpreter_needs_wrap(operations.setitem))
    interpreter._general_jit_lookaside_map[with_item] = lookaside


def assign_out_of_place(node: torch.fx.Node, updated: torch.fx.Node) -> torch.fx.Node:
    """lightning-thunder 0.2.7 cannot fuse the backward pass of a tensor that is assigned to and then viewed.

    It adds up gradients for all the views, also those that nothing computes. The delta rule's `out[:, :, i] = chunk`
    is such an assignment.
    """
    teach_thunder_with_item()
    node.target = with_item
    node.meta["example_value"] = updated.meta["example_value"]
    return node


def compute_out_of_place(node: torch.fx.Node) -> torch.fx.Node:
    """lightning-thunder 0.2.7 gives wrong gradients for an update in place at the edge of a graph that it has split.

    A router's `weights /= total` and the experts' `out.add_(bias)` are such.
    """
    node.target = OUT_OF_PLACE[node.target]
    dtype = node.meta["example_value"].dtype  # An update in place never widens it.
    with node.graph.inserting_after(node):
        cast = node.graph.call_method("to", (node, dtype))
    cast.meta = dict(node.meta)
    return cast


def make_updates_out_of_place(graph: torch.fx.GraphModule) -> None:
    """A tensor that is an input, or that shares its memory with another, is left as it is."""
    users_of_memory: Counter[Any] = Counter()
    for node in list(graph.graph.nodes):
        assigns = node.target is operator.setitem
        value = (node.args[0] if assigns else node).meta.get("example_value")
        if not isinstance(value, Tensor):
            continue
        memory = StorageWeakRef(value.untyped_storage())
        is_update = assigns or node.target in OUT_OF_PLACE
        if not is_update or users_of_memory[memory] != 1 or node.args[0].op in ("placeholder", "get_attr"):
            users_of_memory[memory] += 1
            continue
        updated = node.args[0]
        result = assign_out_of_place(node, updated) if assigns else compute_out_of_place(node)
        for user in [*node.users, *updated.users]:
            if user > result:
                user.replace_input_with(node, result)
                user.replace_input_with(updated, result)
    graph.recompile()


def without_fused_pads(executor: Any) -> Any:
    """On a GPU, torch 2.11's inductor gets the delta rule's gradient wrong in a region that holds its pads.

    A copy of the torchcompile executor leaves them to torch, and the scan that they feed. Other executors stay.
    """
    if executor.name != "torchcompile":
        return executor
    mended = copy.copy(executor)
    mended._implmap = {
        operation: implementation
        for operation, implementation in executor.implmap.items()
        if str(operation).lower().rpartition(".")[2] not in ("pad", "flip", "cumsum")
    }
    return mended


def thunder_backend(settings: Json) -> Any:
    """A dynamo backend with its own copies of the settings' lists."""
    return import_thunder().dynamo.ThunderCompiler(**{key: list(value) for key, value in settings.items()})


def thunder_jit(function: Callable[..., Any], settings: Json) -> Any:
    """With one autograd node, as under dynamo.

    By default thunder.jit 0.2.7 makes two, joined by a meta tensor, so its backward pass runs on the CPU's autograd
    thread. The GPU's thread can then reach FSDP2's reduction before the block's gradients are there.
    """
    return import_thunder().jit(function, thunderfx_disable_split_autograd=True, **settings)


def split_reason_text(reason: Any) -> str:
    """Why Thunder's splitter gave an operation to inductor."""
    text = re.sub(r" at 0x\w+|, see exception field", "", reason.info)
    return f"{text} ({str(reason.exception).strip().splitlines()[0]})" if reason.exception else text


def thunder_cache(function: Any) -> list[Any]:
    """An entry for each time that a function from thunder.jit was compiled."""
    return function._lc_cs.interpreter_cache


def thunder_executors_of(entry: Any) -> set[str]:
    """Those that run some operation of a cache entry, in either pass."""
    final_traces = [traces[-1] for traces in (entry.computation_traces, entry.backward_traces) if traces]
    symbols = [bound.sym for trace in final_traces for bound in trace.bound_symbols]
    return {str(symbol.executor.name) for symbol in symbols if symbol.executor} - {"python"}


# ---- data/packing.py -------------------------------------------------------------------------------------------------
# Which documents share a row under --packing. The order is part of the checkpoint format.


OPEN_ROWS = 8  # How many rows are filled at a time.


def pack(lengths: Sequence[int], width: int) -> Iterator[list[int]]:
    """Endless rows of whole documents. Each goes to the fullest of a few open rows that has room for it."""
    rooms = [width] * OPEN_ROWS
    rows: list[list[int]] = [[] for _ in range(OPEN_ROWS)]
    for document, length in enumerate(itertools.cycle(lengths)):
        fitting = [index for index, room in enumerate(rooms) if room >= length]
        fullest = min(fitting or range(OPEN_ROWS), key=rooms.__getitem__)
        if not fitting:
            yield rows[fullest]
            rows[fullest] = []
            rooms[fullest] = width
        rooms[fullest] -= length
        rows[fullest].append(document)


class PackedRows(Sequence[list[int]]):
    """The first `count` rows of `pack`. Those that are not packed ahead are packed when they are asked for."""

    def __init__(self, lengths: Sequence[int], width: int, count: int) -> None:
        self.size = min(count, sys.maxsize)
        self.source = pack(lengths, width)
        self.packed: list[list[int]] = []
        self.lock = threading.Lock()  # A thread collates the next step.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: Any) -> Any:
        rows = range(self.size)[row]
        if isinstance(rows, range):
            return [self[one] for one in rows]
        self.pack_through(rows)
        return self.packed[rows]

    def pack_through(self, row: int) -> None:
        with self.lock:
            missing = max(0, row + 1 - len(self.packed))
            self.packed += itertools.islice(self.source, missing)

    def pack_ahead(self, documents: int) -> bool:
        """Up to that many documents. Returns whether all the rows are then packed."""
        for row in self:
            documents -= len(row)
            if documents < 0:
                break
        return len(self.packed) == self.size


# ---- data/subsets.py -------------------------------------------------------------------------------------------------
# What to say when --dataset-config is missing or wrong.


MOST_SUBSETS = 50  # That a message lists.


def explain_subset_error(error: BaseException, subset: str | None) -> str | None:
    """The cause and the remedy, if `datasets` raised that for want of the right subset. Its message lists them."""
    listing = re.search(r"(?:available configs|BuilderConfig .* not found\. Available): \[(.*)\]", str(error))
    if listing is None:
        return None
    names = re.findall(r"'([^']*)'", listing[1])
    if len(names) > MOST_SUBSETS:
        names[MOST_SUBSETS:] = [f"and {len(names) - MOST_SUBSETS:,} more"]
    cause = f"has no subset {subset}" if subset else "has several subsets"
    return f"{cause}. Give --dataset-config one of: {', '.join(names)}."


# ---- data/rows.py ----------------------------------------------------------------------------------------------------
# The rows of --dataset as they are stored.


FILE_FORMATS = {
    ".txt": "text", ".text": "text", ".md": "text", "": "text",
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet",
}  # fmt: skip
FILE_SUFFIXES = {*FILE_FORMATS, ".csv", ".tsv", ".arrow", ".gz"} - {""}  # Such a name is not a hub id.


def local_readers(name: str) -> Any:
    """The add-on for local data. None for a hub data set, and for what `datasets` can read without the add-on."""
    path = Path(name)
    is_glob = not path.exists() and re.search(r"[*?[]", name) and "://" not in name
    if not (path.exists() or is_glob):
        if path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/")):
            fault = (
                "is a URL, which is not read. Download the file" if "://" in name else "does not exist. Check the path"
            )
            raise InputError(f"--dataset {name} {fault}.")
        return None
    try:
        return load_addon("data_files", f"--dataset {name}")
    except InputError:
        saved_to_disk = any((path / file).is_file() for file in ("state.json", "dataset_dict.json"))
        other_format = path.is_file() and path.suffix.lower() not in FILE_FORMATS
        if is_glob or saved_to_disk or other_format:
            raise
    return None


def stream_rows(options: Options, report: Report) -> Iterator[tuple[str, Json]]:
    """Each row, and where it is. The add-on reads files as people save them; a lone script reads clean ones."""
    name = str(options.dataset)
    if readers := local_readers(name):
        with addon_errors(readers.BadData):
            split = options.dataset_split
            yield from readers.records(name, split, options.dataset_column, report.warn, options.dataset_config)
    else:
        for count, row in enumerate(stream_clean(options), 1):
            yield f"Row {count} of {name}", row


def stream_clean(options: Options) -> Iterator[Json]:
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise InputError(f"--dataset needs a package: {error}. Run: pip install datasets") from error
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file must not touch the network.
    datasets.logging.set_verbosity(logging.DEBUG if options.verbose else logging.CRITICAL)
    name = str(options.dataset)
    path = Path(name)
    source: Json = {"path": name, "name": options.dataset_config}
    if path.is_file():
        if options.dataset_config:
            raise InputError(f"--dataset {name} is a file, which has no subsets. Leave out --dataset-config.")
        if not path.stat().st_size:
            raise InputError(f"--dataset {name} is empty. Check the file.")
        source = {"path": FILE_FORMATS[path.suffix.lower()], "data_files": glob.escape(str(path.absolute()))}
        if source["path"] == "text":
            source["encoding"] = "utf-8-sig"
    try:
        yield from datasets.load_dataset(**source, split=options.dataset_split, streaming=True)
    except UnicodeError as error:
        raise InputError(f"--dataset {name} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except Exception as error:  # datasets passes on whatever its readers raise.
        if fault := explain_subset_error(error, options.dataset_config):
            raise InputError(f"--dataset {name} {fault}") from error
        raise InputError(f"Cannot read --dataset {name}: {explain_source_error(error)}") from error


# ---- data/columns.py -------------------------------------------------------------------------------------------------
# Which columns of a row to train on, and which others hold content that would go unread.


ALPACA_COLUMNS = "instruction,input,output"
USUAL_COLUMNS = ("input_ids", "text", "messages", "conversations", "prompt,completion", ALPACA_COLUMNS)
SAMPLED_ROWS = 100  # Where a row has no usual column, these show what the data set holds.

CHAT_COLUMNS = {"system", "tools", "chat_template_kwargs"}  # They reach the chat template beside the messages.
PROMPT_COLUMNS = {*CHAT_COLUMNS, "input", "context", "history"}  # They belong with whichever columns are read.
CONTENT_COLUMNS = {
    *PROMPT_COLUMNS, "text", "prompt", "completion", "instruction", "output", "question", "answer", "response",
    "reasoning", "chosen", "rejected", "documents", "image", "images", "audio", "audios", "video", "videos",
}  # fmt: skip
PROSE_CHARACTERS = 80  # A longer text looks like content under any name.
MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})


def is_blank(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, list | dict) and not value)
        or (isinstance(value, str) and not value.strip())
    )


def column_named(name: str, row: Json) -> str | None:
    """The column of that name, or else the only one that differs from it in no more than case and spaces."""
    if name in row:
        return name
    alike = [column for column in row if column.strip().lower() == name.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def cell_named(name: str, row: Json) -> Any:
    column = column_named(name, row)
    return None if column is None else row[column]


def layouts_in(row: Json, asked: str | None) -> Iterator[list[str]]:
    """Each set of columns that could be read from the row, the best first. Of three or more, the middle is optional."""
    choices = [[asked], asked.split(",", 1), asked.split(",")] if asked else [one.split(",") for one in USUAL_COLUMNS]
    for names in choices:
        columns = [column_named(name, row) for name in names]
        required = columns if asked else [columns[0], columns[-1]]
        if None not in required:
            yield [column or name for column, name in zip(columns, names, strict=True)]


def known_layout(row: Json, asked: str | None) -> list[str] | None:
    """The first whose last column the row fills, or else the first that it has."""
    first = None
    for columns in layouts_in(row, asked):
        if not is_blank(row[columns[-1]]):
            return columns
        first = first or columns
    return first


def may_be_text(value: Any) -> bool:
    """Every cell of a CSV file is a string, so those that spell a number or a date are set aside."""
    return isinstance(value, list) or (isinstance(value, str) and not re.fullmatch(r"[-+\d.,: ]*", value))


def pick_columns(row: Json, options: Options, report: Report) -> list[str]:
    """One column of text, token ids or messages, or those of a prompt and its completion.

    If the row has none that is usual or asked for, the first rows of the data set decide.
    """
    asked = options.dataset_column
    if columns := known_layout(row, asked):
        return columns
    layouts = []
    others = []  # The rows that have none of them.
    for _, sampled in itertools.islice(stream_rows(options, report), SAMPLED_ROWS):
        if columns := known_layout(sampled, asked):
            layouts.append(columns)
        elif sampled:
            others.append(sampled)
    names = dict.fromkeys(column for other in [row, *others] for column in other)
    with_text = {column for other in others for column, value in other.items() if may_be_text(value)}
    candidates = list(names if len(names) == 1 else with_text)
    is_only_text = len(candidates) == 1 and not any(candidates[0] in columns for columns in layouts)
    if is_only_text and not asked and len(others) >= len(layouts):
        return candidates
    if layouts:
        return layouts[0]
    cause = f"no column {asked}" if asked else "no one column that is plainly its text"
    raise InputError(
        f"--dataset has {cause}. Give --dataset-column one of: {', '.join(names)}. "
        "Of several, with commas, the last is the completion and the others are its prompt."
    )


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(keys <= value.keys() for keys in MESSAGE_KEYS)


def messages_in_cell(value: Any, column: str, where: str) -> list[Any] | None:
    """Those that a cell holds as JSON text, or as one message alone. Under `text` they stay text."""
    if is_message(value):
        return [value]
    name = column.strip().lower()
    must_be_messages = name in ("messages", "conversations")
    if must_be_messages and value == "[]":
        return []
    if name == "text" or not (isinstance(value, str) and re.match(r"\s*\[\s*\{", value)):
        return None
    try:
        items = json.loads(value)
    except (ValueError, RecursionError) as error:
        if not must_be_messages:
            return None
        raise InputError(
            f"{where} has {value!r:.40} under {column}, which is not a JSON list ({error}). Write it with json.dumps."
        ) from None
    return items if must_be_messages or all(map(is_message, items)) else None


def values_to_read(row: Json, columns: list[str], where: str) -> list[Any]:
    """Messages that are stored as JSON text are parsed, unless they are the completion of a prompt that is text."""
    values = [row.get(column) for column in columns]
    found = [messages_in_cell(value, column, where) for value, column in zip(values, columns, strict=True)]
    parsed = [value if messages is None else messages for value, messages in zip(values, found, strict=True)]
    return parsed if all(isinstance(value, list) for value in parsed) else values


def texts_in(value: Any) -> Iterator[str]:
    """Without the names of roles and the types of parts."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict):
        yield from texts_in([item for key, item in value.items() if key not in ("role", "from", "type")])


def looks_like_content(name: str, value: Any) -> bool:
    if name in CONTENT_COLUMNS:
        return value != "[]" and (may_be_text(value) or not isinstance(value, str | int | float))
    if isinstance(value, str):
        return len(value) >= PROSE_CHARACTERS and (" " in value or not value.isascii())
    return is_message(value[0] if isinstance(value, list) else value)


def unread_columns(row: Json, read: set[str], values: list[Any], asked: str | None) -> list[str]:
    """Those that look like content, and whose text is not also in `values`. `read` holds names in lower case.

    A user who names the columns has chosen among the contents, and hears only of what belongs with the prompt.
    """
    unread = []
    for column, value in row.items():
        name = column.strip().lower()
        if name in read or is_blank(value) or (asked and name not in PROMPT_COLUMNS):
            continue
        if looks_like_content(name, value):
            text_read = "\n".join(texts_in(values))
            texts = list(texts_in(value))  # An image has none.
            if not texts or not all(text in text_read for text in texts):
                unread.append(column)
    return unread


# ---- data/faults.py --------------------------------------------------------------------------------------------------
# Warnings about single rows: one for each cause, with the first row that has it and a count.


MOST_CAUSES = 5  # That are shown for one code.


@dataclass
class RowFault:
    first_row: str
    last_row: str
    rows: int = 1


@dataclass
class RowFaults:
    found: dict[str, dict[str, RowFault]] = field(default_factory=dict)  # By code, and then by cause.

    def note(self, where: str, code: str, cause: str) -> None:
        """`cause` goes on from the row's place, as in "has no answer. Add one."."""
        fault = self.found.setdefault(code, {}).setdefault(cause, RowFault(where, where))
        if fault.last_row != where:
            fault.last_row = where
            fault.rows += 1

    def messages(self, code: str) -> list[str]:
        messages = []
        for cause, fault in self.found.get(code, {}).items():
            count = f" This holds for {fault.rows:,} of the rows that were read." if fault.rows > 1 else ""
            messages.append(f"{fault.first_row} {cause}{count}")
        if len(messages) > MOST_CAUSES:
            messages[MOST_CAUSES:] = [f"{len(messages) - MOST_CAUSES:,} more causes of {code} are not shown."]
        return messages

    def warn(self, report: Report) -> None:
        for code in self.found:
            for message in self.messages(code):
                report.warn(code, message)


# ---- data/token_ids.py -----------------------------------------------------------------------------------------------
# Rows that the data set gives as token ids, with the masks and the boundaries that come with them.


TARGET_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")  # A 0 marks what is no target.


def mask_named(name: str, row: Json, length: int, where: str) -> list[int] | None:
    mask = cell_named(name, row)
    if mask is not None and not (isinstance(mask, list) and len(mask) == length and all(bit in (0, 1) for bit in mask)):
        raise InputError(f"{where} has a column {name} that is not a 0 or 1 for each token. Correct or drop it.")
    return mask


def without_padding(values: list[Any], mask: list[int] | None) -> list[Any]:
    return values if mask is None else list(itertools.compress(values, mask))


def targets_by_labels(ids: list[int], labels: Any, mask: list[int] | None, report: Report) -> list[bool] | None:
    """`ids` have lost the padding that `mask` marks."""
    if not isinstance(labels, list):
        return None
    if mask is not None and len(labels) == len(mask):
        labels = without_padding(labels, mask)
    if len(labels) == len(ids) and all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        return [label != IGNORED for label in labels]
    report.warn(
        "labels_ignored",
        "The data set's labels are not its token ids or -100. They are ignored, so only masks limit the targets. "
        "Speed and memory hold; the loss is not that of your job.",
    )
    return None


def given_ids(ids: Any, row: Json, where: str, report: Report) -> list[int]:
    """Without the padding that `attention_mask` marks. The targets are those of `labels`, or else of every mask."""
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise InputError(f"{where} has {ids!r:.40}, not text or token ids or messages. Check --dataset-column.")
    stored_length = len(ids)
    attention_mask = mask_named("attention_mask", row, stored_length, where)
    ids = without_padding(ids, attention_mask)
    if min(ids, default=0) < 0:
        raise InputError(f"{where} has token id {min(ids)}, outside the model's vocabulary. Check --dataset-column.")
    targets = targets_by_labels(ids, cell_named("labels", row), attention_mask, report)
    if targets is None:
        masks = [mask for name in TARGET_MASKS if (mask := mask_named(name, row, stored_length, where))]
        if not masks:
            return ids
        targets = without_padding(list(map(all, zip(*masks, strict=True))), attention_mask)
    return [token if is_target else ~token for token, is_target in zip(ids, targets, strict=True)]


def is_list_of_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def stored_starts(row: Json, length: int, where: str) -> list[int]:
    """Where the documents of a packed row start, by `seq_lengths`, or else where `position_ids` are 0.

    `length` is that of the row without its padding.
    """
    if (lengths := cell_named("seq_lengths", row)) is not None:
        if not is_list_of_counts(lengths) or sum(lengths) != length:
            raise InputError(f"{where} has seq_lengths that do not add up to its {length} tokens. Correct them.")
        return list(itertools.accumulate(lengths[:-1], initial=0))
    if (positions := cell_named("position_ids", row)) is None:
        return [0]
    mask = cell_named("attention_mask", row)
    if not is_list_of_counts(positions) or len(positions) != (length if mask is None else len(mask)):
        raise InputError(f"{where} has position_ids that are not a position for each token. Correct or drop them.")
    return [index for index, position in enumerate(without_padding(positions, mask)) if not (index and position)]


def given_documents(ids: Any, row: Json, where: str, report: Report) -> list[list[int]]:
    tokens = given_ids(ids, row, where, report)
    edges = [*stored_starts(row, len(tokens), where), len(tokens)]
    return [tokens[start:end] for start, end in itertools.pairwise(edges)]


# ---- data/tokens.py --------------------------------------------------------------------------------------------------
# The tokenizer, and the token ids of a text.


FALLBACK_TOKENIZER = "openai-community/gpt2"


def read_tokenizer(name: str, options: Options) -> Any:
    no_files = InputError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer.")
    try:
        with skipping_byte_order_marks():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    except Exception as error:  # Each tokenizer class fails in its own way.
        if Path(name).is_dir() and not any(re.search("token|vocab|[.]model$", file) for file in os.listdir(name)):
            raise no_files from error
        raise InputError(f"Cannot load the tokenizer of {name}: {explain_source_error(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # From a bare config, transformers makes an empty one.
        raise no_files
    return tokenizer


def load_tokenizer(options: Options, report: Report) -> Any:
    if options.tokenizer:
        return read_tokenizer(options.tokenizer, options)
    if options.model == "tiny" and not Path(options.model).exists():
        raise InputError("`tiny` has no tokenizer, and only 256 token ids. For text, choose a real model with --model.")
    try:
        return read_tokenizer(model_home(options), options)
    except InputError as error:
        message = f"{error} Using gpt2's, so lengths and loss are not this model's; see --tokenizer."
        report.warn("fallback_tokenizer", message)
    return read_tokenizer(FALLBACK_TOKENIZER, options)


def text_ids(text: str, tokenizer: Any) -> list[int]:
    """A text that has its own BOS does not get the tokenizer's too."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    bos = tokenizer.bos_token_id
    if ids[:2] == [bos, bos] and tokenizer("")["input_ids"][:1] == [bos]:
        return ids[1:]
    return ids


def tokenise(values: list[Any], tokenizer: Any, where: str, limit: int) -> list[int] | None:
    """`values` holds a text, a list of messages, or a prompt and its completion."""
    text = values[0]
    if len(values) > 1 or not isinstance(text, str):
        conversations = load_addon("data_files", "A data set of conversations")
        with addon_errors(conversations.BadData):
            return conversations.encode_conversation(values, tokenizer, where, limit)
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    enough = max(32 * limit, 2**16)  # Of a very long row, the start will do, as long as it ends far beyond the cut.
    if len(text) > enough:
        ids = text_ids(text[:enough], tokenizer)
        if len(ids) > 2 * limit:
            return ids
    return text_ids(text, tokenizer)


# ---- data/reader.py --------------------------------------------------------------------------------------------------
# From one row of --dataset to its documents, whichever kind of row it is.


@dataclass
class RowReader:
    """Each row is read by the columns that it has, so a data set may mix kinds."""

    options: Options
    report: Report
    faults: RowFaults = field(default_factory=RowFaults)
    columns: list[str] = field(default_factory=list)  # Those that are read from the latest row.
    fallback: list[str] = field(default_factory=list)  # For a row that has none of the usual or named columns.
    layouts: dict[str, None] = field(default_factory=dict)  # The names of all that were read, in order.
    reads_conversations: bool = False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Loaded when a row needs it."""
        return load_tokenizer(self.options, self.report)

    @property
    def tokenizer_name(self) -> str | None:
        return self.tokenizer.name_or_path if "tokenizer" in vars(self) else None

    def documents(self, row: Json, where: str) -> list[list[int]]:
        """Several for token ids that come packed, and none for a row that is skipped."""
        if all(map(is_blank, row.values())):
            return []
        layout = known_layout(row, self.options.dataset_column)
        if not (layout or self.fallback):
            self.fallback = pick_columns(row, self.options, self.report)
        self.columns = layout or self.fallback
        values = values_to_read(row, self.columns, where)
        if is_blank(values[-1]) or all(map(is_blank, values[:-1] or values)):
            self.note_missing(row, values, where)
            return []
        self.layouts[",".join(column for column in self.columns if column in row)] = None
        last = values[-1]
        if len(values) > 1 or (isinstance(last, list) and isinstance(last[0], dict)):
            ids = self.conversation_ids(row, values, where)
            return [ids] if ids else []
        if isinstance(last, str) and self.columns[0].lower() != "input_ids":
            self.note_unread(row, values, set(), where)
            documents = [tokenise(values, self.tokenizer, where, self.options.seq_length) or []]
        else:
            documents = given_documents(last, row, where, self.report)
        if self.options.assistant_only and all(token >= 0 for ids in documents for token in ids):
            cause = "is no chat and has no mask, so all its tokens are targets. Give chats, or drop --assistant-only."
            self.faults.note(where, "assistant_only_ignored", cause)
        return documents

    def conversation_ids(self, row: Json, values: list[Any], where: str) -> list[int] | None:
        self.reads_conversations = True
        addon = load_addon("data_files", "A data set of conversations")
        names: set[str] = set()
        if addon.is_chat(values, self.tokenizer):
            names = {*CHAT_COLUMNS, "history"} if len(values) > 2 else set(CHAT_COLUMNS)
            names -= {column.strip().lower() for column in self.columns}
        self.note_unread(row, values, names, where)
        with addon_errors(addon.BadData):
            return addon.encode_conversation(
                values,
                self.tokenizer,
                where,
                self.options.seq_length,
                columns={name: cell_named(name, row) for name in names},
                assistant_only=self.options.assistant_only,
                note=functools.partial(self.faults.note, where),
            )

    def note_missing(self, row: Json, values: list[Any], where: str) -> None:
        """A row is skipped without a word only if no content goes with it."""
        if all(map(is_blank, values)) and not unread_columns(row, set(), [], None):
            return
        missing = self.columns[-1] if is_blank(values[-1]) else self.columns[0]
        filled = ", ".join(column for column, value in row.items() if not is_blank(value))
        cause = f"is skipped, since it has nothing under {missing}, only under {filled}. Fill it in, or remove the row."
        self.faults.note(where, "rows_skipped", cause)

    def note_unread(self, row: Json, values: list[Any], also_read: set[str], where: str) -> None:
        read = also_read | {column.strip().lower() for column in self.columns}
        if unread := unread_columns(row, read, values, self.options.dataset_column):
            cause = (
                f"has content under {', '.join(unread)}, which is not read: the run trains on "
                f"{','.join(self.columns)}. If your job uses it, move it there, or see --dataset-column."
            )
            self.faults.note(where, "columns_not_read", cause)


# ---- data/documents.py -----------------------------------------------------------------------------------------------
# Reads as many documents of --dataset as the run needs, and no more.


PADDED_SHARE = 0.02  # Of the tokens. More repeats than this at the ends of rows look like padding.


def require_in_vocabulary(ids: list[int], vocabulary: int, where: str) -> None:
    highest = max(max(ids), ~min(ids))
    if highest >= vocabulary:
        raise InputError(
            f"{where} has token id {highest}, outside the model's vocabulary of {vocabulary}. "
            "Use a tokenizer that belongs to the model (--tokenizer)."
        )


def repeats_at_an_end(document: Any) -> int:
    """How often its first or its last token is repeated, whichever is more."""
    changes = np.flatnonzero(np.diff(document))
    if not len(changes):
        return len(document) - 1
    return max(changes[0], len(document) - changes[-1] - 2)


def warn_about_padding(documents: list[Any], report: Report) -> None:
    filler = sum(repeats for repeats in map(repeats_at_an_end, documents) if repeats > 2)
    share = filler / sum(map(len, documents))
    if share > PADDED_SHARE:
        report.warn(
            "data_looks_padded",
            f"{share:.0%} of the tokens repeat one id at an end of their row. If that is padding, it is counted as "
            "tokens and overstates the speed. Remove it, or mark it in an attention_mask column.",
        )


def fingerprint_of(documents: list[Any]) -> str:
    """Of their tokens, targets and order, whatever file and tokenizer they came from."""
    digest = hashlib.sha256()
    for document in documents:
        digest.update(len(document).to_bytes(4, "little"))
        digest.update(document.astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def cut_to_width(documents: list[list[int]], options: Options) -> list[list[int]]:
    """Those of one row. They share --seq-length, unless --packing gives them new rows."""
    room = options.seq_length
    cut = []
    for ids in documents:
        cut.append(ids[:room])
        if not options.packing:
            room -= len(cut[-1])
    return cut


def has_target(ids: list[int]) -> bool:
    return max(ids[1:], default=-1) >= 0


def read_rows(options: Options, needed: int, vocabulary: int, report: Report) -> list[list[Any]]:
    """The documents of the first usable rows, in order and cut to --seq-length, until they fill `needed` rows."""
    reader = RowReader(options, report)
    width = options.seq_length
    rows: list[list[Any]] = []
    skipped = truncated = tokens = 0
    for where, row in stream_rows(options, report):
        whole = reader.documents(row, where)
        cut = cut_to_width(whole, options)
        usable = list(filter(has_target, cut))
        if not usable:
            skipped += 1
            if any(len(ids) > 1 for ids in whole):
                remedy = "Raise --seq-length" if any(map(has_target, whole)) else "Check its labels and masks"
                cause = f"is skipped, since it has no target in its first {width} tokens. {remedy}."
                reader.faults.note(where, "rows_skipped", cause)
            continue
        if sum(map(len, cut)) < sum(map(len, whole)):
            truncated += 1
        for ids in usable:
            require_in_vocabulary(ids, vocabulary, where)
            tokens += len(ids)
        rows.append([np.array(ids, dtype=np.int32) for ids in usable])
        enough = tokens >= (needed + OPEN_ROWS) * width if options.packing else len(rows) == needed
        if enough:
            break
    reader.faults.warn(report)
    if not rows:
        causes = reader.faults.messages("rows_skipped") or ["Check the file and the column, or raise --seq-length."]
        raise InputError(
            f"--dataset {options.dataset} has no row of two tokens or more with a target in its first "
            f"{width}. {causes[0]}"
        )
    record_data(rows, reader, skipped, truncated, report)
    return rows


def record_data(rows: list[list[Any]], reader: RowReader, skipped: int, truncated: int, report: Report) -> None:
    width = reader.options.seq_length
    documents = list(itertools.chain.from_iterable(rows))
    if reader.reads_conversations and truncated > len(rows) / 2:
        report.warn(
            "answers_cut",
            f"{truncated:,} of {len(rows):,} conversations are cut at {width} tokens, so the loss may miss "
            "their answers. Raise --seq-length.",
        )
    report.result["data"] = {
        "column": " or ".join(reader.layouts),
        "tokenizer": reader.tokenizer_name,
        "rows": len(rows),
        "rows_skipped": skipped,
        "rows_truncated": truncated,
        "fingerprint": fingerprint_of(documents),
    }
    warn_about_padding(documents, report)


def read_documents(options: Options, needed: int, vocabulary: int, report: Report) -> list[Any]:
    """The released form of `read_rows`: its documents in one list."""
    return list(itertools.chain.from_iterable(read_rows(options, needed, vocabulary, report)))


# ---- data/load.py ----------------------------------------------------------------------------------------------------
# A run's data: the documents, the widths that they are padded to, and their packing.


BUCKETS = 4  # With --var-seq-length, a compiled backend sees at most this many lengths.
MOST_RANDOM_LENGTHS = 2**20  # Then they repeat.
DOCUMENTS_PACKED_AHEAD = 2**18  # At least. A longer run packs the rest as it goes.
EPOCHS_PACKED_AHEAD = 8  # Of a data set. That takes less time than tokenising it.


def random_lengths(options: Options, rows: int) -> list[int]:
    """Those of random documents. Where they vary, they go from an eighth of --seq-length to all of it."""
    longest = options.seq_length
    if not (options.var_seq_length or options.packing):
        return [longest]
    count = 8 * (rows + OPEN_ROWS) if options.packing else rows
    random = np.random.default_rng([options.seed, 1])
    return random.integers(max(2, longest // 8), longest + 1, min(count, MOST_RANDOM_LENGTHS)).tolist()


def padded_widths(options: Options, lengths: list[int]) -> list[int]:
    """Empty where each micro-batch is as wide as its longest row."""
    if not options.var_seq_length:
        return [options.seq_length]
    if options.jit_backend == "eager":
        return []
    stride = 8 * math.ceil(max(lengths) / BUCKETS / 8)
    return sorted({min(options.seq_length, stride * math.ceil(length / stride)) for length in set(lengths)})


def packed_rows(options: Options, lengths: list[int], rows: int, first_row: int) -> tuple[Sequence[list[int]], int]:
    """The documents of each row, and the most that a row has. For a very long run, a bound on that."""
    packs = PackedRows(lengths, options.seq_length, rows)
    of_data_set = EPOCHS_PACKED_AHEAD * len(lengths) if options.dataset else 0
    is_whole = packs.pack_ahead(max(DOCUMENTS_PACKED_AHEAD, of_data_set))
    most = max([2, *map(len, packs.packed)])
    if is_whole:
        return packs.packed, most
    packs.pack_through(first_row)  # Catching up with a checkpoint belongs to no step.
    return packs, max(2, min(2 * most, options.seq_length // min(lengths)))


def warn_about_repeats(packs: Sequence[list[int]], rows: int, documents: int, report: Report) -> None:
    known = packs.packed if isinstance(packs, PackedRows) else packs
    taken = max(map(max, known)) + 1 if known else rows
    amount = str(taken) if known is packs else f"over {taken}"
    if taken > documents:
        report.warn(
            "data_repeats",
            f"The run takes {amount} rows and the data set has {documents}, so it repeats, which lowers the loss. "
            "Give more data or fewer --max-steps.",
        )


def packs_as_stored(stored: list[list[Any]], options: Options, masked: bool, report: Report) -> list[list[int]]:
    """Rows that come packed stay as they are without --packing. transformers masks their documents by position."""
    if all(len(documents) == 1 for documents in stored):
        return []
    cause = f"--dataset {options.dataset} has several documents in a row, by its seq_lengths or position_ids."
    remedy = "Use --packing instead of --var-seq-length" if options.var_seq_length else "Add --packing"
    is_stock = options.jit_backend == "eager" and options.kernels == "stock" and not options.cuda_graphs
    if masked or not is_stock or options.attn_implementation not in ("sdpa", "eager"):
        raise InputError(f"{cause} With this model and these flags they would see each other. {remedy}.")
    report.warn(
        "packed_with_mask",
        f"{cause} They are kept apart by a mask over every pair of a row's tokens. {remedy} for the varlen kernel.",
    )
    edges = itertools.accumulate(map(len, stored), initial=0)
    return [list(range(start, end)) for start, end in itertools.pairwise(edges)]


def load_data(config: Config, options: Options, report: Report, first_step: int = 0, first_row: int = 0) -> Data:
    text = config.get_text_config()
    rows = first_row + (options.max_steps - first_step) * rows_per_step(options)
    masked = bool(getattr(text, "output_router_logits", False))
    stored = read_rows(options, rows, text.vocab_size, report) if options.dataset else []
    documents = list(itertools.chain.from_iterable(stored)) or None
    lengths = [len(document) for document in documents] if documents else random_lengths(options, rows)
    packs, most_documents = packed_rows(options, lengths, rows, first_row) if options.packing else ([], 2)
    if documents:
        warn_about_repeats(packs, rows, len(documents if options.packing else stored), report)
    if not options.packing:
        packs = packs_as_stored(stored, options, masked, report)
    return Data(
        options,
        text.vocab_size,
        lengths,
        documents,
        widths=padded_widths(options, lengths),
        masked=masked,
        packs=packs,
        most_documents=most_documents,
        first_step=first_step,
        first_row=first_row,
    )


# ---- compile.py ------------------------------------------------------------------------------------------------------
# Compilation by inductor or Thunder, with an account of what really ran; and gradient checkpointing.


GRAPHS_PER_SHAPE = 8  # dynamo's own limit, here granted for each length.


def thunder_settings(options: Options) -> Json:
    """The arguments of Thunder's entry points. Raises InputError for an executor that is not there."""
    thunder = import_thunder()
    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    names = options.thunder_executors or []
    for name in names:
        if name in THUNDER_EXECUTOR_PACKAGES and (name not in known or options.device != "cuda"):
            raise InputError(
                f"Thunder's {name} executor needs a GPU and the package {THUNDER_EXECUTOR_PACKAGES[name]}."
            )
        if name not in known:
            raise InputError(f"Thunder has no executor {name}. Here it has {', '.join(sorted(known))}.")
    settings: Json = {"executors": [known[name] for name in names]}
    if "cudnn" in names:
        mend_thunder_cudnn()
    if "transformer_engine" in names:
        settings["transforms"] = [thunder.executors.transformer_engineex.TransformerEngineTransform()]
    storage = storage_for(options)
    if storage:
        storage.teach_thunder()
    if uses_varlen(options):
        teach_thunder_varlen()
    if storage or uses_varlen(options):
        settings["executors"].insert(0, thunder.extend.get_executor("custom_op"))
    return settings


def require_traceable(model: Any, options: Options) -> None:
    """Refuse the stock layers on which the backend is known to fail."""
    if options.jit_backend == "eager" or options.kernels != "stock":
        return
    experts = [module for module in routed_experts(model).values() if takes_experts_functions(unwrapped(module))]
    if options.jit_backend == "thunder+jit":  # It must trace a whole block, and can leave no part to inductor.
        untraceable = {"the grouped matmuls of fused experts": experts, "linear attention": delta_rule_layers(model)}
        for part in those_that_apply(untraceable):
            raise InputError(f"--jit-backend thunder+jit cannot trace {part}. Use --jit-backend thunder or inductor.")
    trains_in_float32 = experts and options.dtype == "float32" and not options.forward_only
    if trains_in_float32 and not can_compile_float32_experts():
        is_adapted = any(module is not unwrapped(module) for module in experts)
        if is_adapted or options.jit_backend == "thunder":
            raise InputError(
                f"--jit-backend {options.jit_backend} cannot trace the backward pass of float32 experts in this "
                "version of transformers. Use --dtype bfloat16, or install transformers 5.27."
            )


@contextlib.contextmanager
def compiler_settings(options: Options) -> Iterator[None]:
    """The process-wide settings that a backend needs, for as long as its model is in use."""
    compiled = options.jit_backend != "eager"
    thunder = "thunder" in options.jit_backend
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_tf32())
        if options.sdpa_backend != "auto":
            name = "MATH" if options.sdpa_backend == "math" else f"{options.sdpa_backend.upper()}_ATTENTION"
            stack.enter_context(sdpa_kernel(getattr(SDPBackend, name)))
        if options.no_hopper_matmuls:
            stack.enter_context(load_addon("fused.hopper", "--no-hopper-matmuls").turned_off())
        if compiled:
            shapes = BUCKETS if options.var_seq_length else 1
            stack.enter_context(fresh_dynamo(GRAPHS_PER_SHAPE * shapes, for_thunder=thunder))
            keep_delta_rule_from_exporting(stack)
        if (compiled or options.cuda_graphs) and not options.packing:
            keep_attention_maskless(stack)
        if thunder:
            keep_attention_in_thunder(stack)
        yield


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


class Compiler:
    """Compiles functions with one backend, and keeps account of what really ran."""

    def __init__(self, options: Options) -> None:
        self.backend = options.jit_backend
        self.settings = thunder_settings(options) if "thunder" in self.backend else {}
        self.active = False  # Until `compile_ahead`, compiled functions run in eager.
        self.dynamo_graphs = 0
        self.declined: list[str] = []  # Why the backend left a graph, and with it a whole frame, to eager.
        self.jitted: list[Any] = []  # Every function that went through thunder.jit.
        self.fallbacks: list[str] = []
        self.takes_graphs: Callable[..., Any] | None = None  # A dynamo backend that stands in for ours.

    def compile(self, function: Callable[..., Any], through: Callable[..., Any] = call) -> Callable[..., Any]:
        """Returns a compiled `through(function, ...)`. Under dynamo, like blocks share their graphs."""
        plain = functools.partial(through, function)
        if self.backend == "thunder+jit":
            compiled = thunder_jit(lambda *args, **kwargs: function(*args, **kwargs), self.settings)
            self.jitted.append(compiled)
        else:
            compiled = functools.partial(torch.compile(through, backend=self.compile_graph, dynamic=False), function)
        return lambda *args, **kwargs: (compiled if self.active else plain)(*args, **kwargs)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """The backend that dynamo calls. A graph counts once it is compiled, since a backend may leave it to eager."""
        try:
            compiled = self.run_backend(graph, inputs)
        except declined_graph_error() as error:
            self.declined.append(first_line(error))
            raise
        self.dynamo_graphs += 1
        return compiled

    def run_backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if self.takes_graphs:
            return self.takes_graphs(graph, inputs)
        if self.backend == "inductor":
            return compile_with_inductor(graph, inputs)
        make_updates_out_of_place(graph)
        backend = thunder_backend(self.settings)
        # Thunder's splitter computes with the real inputs; a checkpoint around the block must not record that.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            compiled = backend(graph, inputs)
        split = backend.subgraph_infos[0]
        self.jitted += split.thunder_compiled_fns
        self.fallbacks += [f"to inductor: {split_reason_text(reason)}" for reason in split.split_reasons]
        return compiled

    def thunder_entries(self) -> list[Any]:
        return [entry for function in self.jitted for entry in thunder_cache(function)]

    def graphs_compiled(self) -> int:
        """By the chosen backend itself."""
        return len(self.thunder_entries()) if "thunder" in self.backend else self.dynamo_graphs

    def compilations(self) -> int:
        """A count that grows with every compilation, also one inside a Thunder executor."""
        return dynamo_graph_count() + len(self.thunder_entries())

    def describe(self) -> CompileSection:
        if self.backend == "eager":
            return {"graphs": 0, "cache_hits": 0, "executors": ["eager"], "fallbacks": []}
        entries = self.thunder_entries()
        executors = {name for entry in entries for name in thunder_executors_of(entry)}
        by_inductor = self.backend == "inductor" and self.dynamo_graphs
        if by_inductor or any(text.startswith("to inductor") for text in self.fallbacks):
            executors.add("inductor")
        declined = [f"to eager: {reason}" for reason in self.declined]
        breaks = [f"graph break: {reason}" for reason in graph_break_reasons()]
        return {
            "graphs": len(entries) if self.backend == "thunder+jit" else self.dynamo_graphs,
            "cache_hits": inductor_cache_hits(),
            "executors": sorted(executors),
            "fallbacks": list(dict.fromkeys(self.fallbacks + declined + breaks)),
        }


def wrap_block(forward: Callable[..., Any], compiler: Compiler | None, checkpointed: bool) -> Callable[..., Any]:
    if compiler and compiler.backend == "inductor":
        # Inside the graph, inductor leaves out of the recomputation what the backward pass does not need.
        return compiler.compile(forward, call_checkpointed if checkpointed else call)
    if compiler:
        forward = compiler.compile(forward)
    return functools.partial(call_checkpointed, forward) if checkpointed else forward


def checkpoint_and_compile(model: Any, compiler: Compiler, options: Options) -> None:
    """Both replace `forward` on the instance: parameters keep their names, and FSDP2's hooks stay outside the graph."""
    scope = None if options.jit_backend == "eager" else options.compile_scope
    if scope:
        skip_hub_kernel_routing(model)
        make_parameter_adapters_traceable(model)
    if compiler.settings and delta_rule_layers(model):
        compiler.settings["executors"] = list(map(without_fused_pads, compiler.settings["executors"]))
    if scope == "model" and options.jit_backend == "thunder+jit":
        scope = "block"
        compiler.fallbacks.append("to one graph a block: thunder.jit cannot trace a whole transformers model")
    blocks = find_blocks(model)
    recomputed = blocks[: checkpointed_count(options, len(blocks))]
    keeping = keeping_attention(recomputed, options) if options.keep_attention else []
    for block in blocks:  # The last ones keep their activations, which the backward pass frees first.
        block.forward = wrap_block(block.forward, compiler if scope == "block" else None, block in recomputed)
        if block in keeping:
            contexts = load_addon("keep_attention", "--keep-attention").contexts
            block.forward = functools.partial(block.forward, context_fn=contexts)
    if scope == "model":
        base = base_of(model)
        base.forward = compiler.compile(base.forward)


# ---- loss.py ---------------------------------------------------------------------------------------------------------
# The root module that turns a batch into its mean loss: the model's own, or one that never holds all the logits.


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
        matrix = weight.to(hidden.dtype)  # Under autocast, a trained head is in float32.
        chunks = max(2, math.ceil(len(hidden) / CHUNK_TOKENS))
        size = math.ceil(len(hidden) / chunks)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            loss, d_logits = loss_of(F.linear(hidden[rows], matrix, bias), targets[rows])
            total += loss
            if d_hidden is not None:
                torch.mm(d_logits, matrix, out=d_hidden[rows])
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del d_logits
        ctx.save_for_backward(d_hidden, None if d_weight is None else d_weight.to(weight.dtype), d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * incoming[0] for saved in ctx.saved_tensors)
        return *gradients, None, None, None


def has_plain_head(model: Any) -> bool:
    head = trained_copy(model.get_output_embeddings())
    return type(head) is nn.Linear and "forward" not in vars(head)


class ChunkedLoss(nn.Module):
    """The same loss without the full logits: the model runs with a stand-in head, which hands over its input."""

    def __init__(self, model: Any, compiler: Compiler) -> None:
        super().__init__()
        head = trained_copy(model.get_output_embeddings())
        if not has_plain_head(model):
            self.refuse("its head is not a plain linear layer")
        self.model = model
        self.aux_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        self.scale: float = 1.0
        self.cap: float | None = None
        self.hidden: Tensor | None = None  # What the head was last given.
        self.planted: Tensor | None = None  # The logits that it returns in a probe.
        self.chunk_loss: Any = chunk_loss if compiler.backend == "eager" else compiler.compile(chunk_loss)
        vars(head)["forward"] = self.stand_in_head

    @staticmethod
    def refuse(reason: str) -> NoReturn:
        raise InputError(f"--loss chunked cannot match this model's own loss: {reason}. Use --loss stock.")

    def stand_in_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        if self.planted is not None:
            return self.planted.clone()
        return hidden.new_zeros(len(hidden), 1, self.model.get_output_embeddings().out_features)

    def take_hidden(self) -> Tensor | None:
        hidden = self.hidden
        self.hidden = None
        return hidden

    def aux_loss(self, output: Any) -> Tensor | float:
        return 0.0 if getattr(output, "aux_loss", None) is None else self.aux_weight * output.aux_loss

    def forward(
        self, input_ids: Tensor, labels: Tensor, mask: Tensor | None, probe: bool = False, **packing: Tensor
    ) -> Tensor:
        if probe:  # Through `forward`, so that FSDP2 gathers the weights.
            return self.probe(input_ids)
        output = self.model(input_ids=input_ids, attention_mask=mask, use_cache=False, **packing)
        hidden = self.take_hidden()
        assert hidden is not None
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        head = self.model.get_output_embeddings()
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        loss_of = functools.partial(self.chunk_loss, scale=self.scale, cap=self.cap)
        total = HeadAndLoss.apply(
            hidden.flatten(0, 1), head.weight, head.bias, targets, loss_of, torch.is_grad_enabled()
        )
        return total / (targets != IGNORED).sum() + self.aux_loss(output)

    def probe(self, ids: Tensor) -> Tensor:
        """Plant known logits, read the scale and soft cap off what the model makes of them, and compare the losses."""
        shape = (*ids.shape, self.model.get_output_embeddings().out_features)
        planted = 20 * torch.arange(math.prod(shape), device=ids.device).float().sin().view(shape)
        small = 2.0**-10  # Only scaled.
        huge = 2.0**40  # Beyond any cap.
        planted[0, -1, 0] = small  # The last position has no target.
        planted[0, -1, 1] = huge
        self.planted = planted
        output = self.model(input_ids=ids, labels=ids, use_cache=False)
        self.planted = None
        hidden = self.take_hidden()
        if hidden is None or hidden.shape[:-1] != ids.shape or output.logits.shape != shape:
            self.refuse("its logits are not one call of its head")
        at_small, at_huge = output.logits[0, -1, :2].tolist()
        self.scale = float(f"{at_small / small:.7g}")
        self.cap = at_huge if at_huge < self.scale * huge / 2 else None
        if not torch.allclose(output.logits.float(), shape_logits(planted, self.scale, self.cap), rtol=1e-5, atol=1e-5):
            self.refuse("it does more to its logits than scale and cap them")
        summed, _ = chunk_loss(planted[0, :-1], ids[0, 1:], self.scale, self.cap)
        ours = summed / (ids.shape[1] - 1) + self.aux_loss(output)
        if not torch.allclose(output.loss.float(), ours, rtol=1e-5):
            self.refuse("its loss is more than next-token cross-entropy and a router loss")
        return output.loss


# ---- parallel/averaging.py -------------------------------------------------------------------------------------------
# DDP in a CUDA graph: the ranks average their gradients after the backward pass, with no wrapper around the model.
#
# torch's DistributedDataParallel rebuilds its buckets, and takes 11 steps before it can be recorded.


SLICE_BYTES = 256 * 2**20  # Of one all-reduce. Most adapters fit in one, and a full fine-tune needs no second copy.


def in_slices(gradients: list[Tensor], most_elements: int) -> Iterator[list[Tensor]]:
    """Views of them all, in order, in lists of one dtype and a limited size. A large one is cut between its rows."""
    views: list[Tensor] = []
    elements = 0
    for gradient in map(torch.atleast_1d, gradients):
        rows = max(1, most_elements * len(gradient) // max(1, gradient.numel()))
        for view in gradient.split(rows):
            if views and (elements + view.numel() > most_elements or view.dtype != views[0].dtype):
                yield views
                views = []
                elements = 0
            views.append(view)
            elements += view.numel()
    if views:
        yield views


def average_slice(views: list[Tensor], dtype: torch.dtype) -> None:
    sizes = [view.numel() for view in views]
    flat = views[0].new_empty(sum(sizes), dtype=dtype)
    places = [place.view_as(view) for place, view in zip(flat.split(sizes), views, strict=True)]
    copy_each(places, views)
    flat.div_(dist.get_world_size())
    dist.all_reduce(flat)
    copy_each(views, places)


@torch.no_grad()
def average_gradients(root: nn.Module, dtype: torch.dtype) -> None:
    """In place, and summed in `dtype`. A missing gradient is refused later, but all ranks must send as much."""
    trained = [weight for weight in root.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained]
    gradients.sort(key=lambda gradient: str(gradient.dtype))
    for views in in_slices(gradients, SLICE_BYTES // dtype.itemsize):
        average_slice(views, dtype)


@contextlib.contextmanager
def averaging_afterwards(root: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    yield
    average_gradients(root, dtype)


# ---- parallel/sharding.py --------------------------------------------------------------------------------------------
# FSDP2 and DDP.


DDP_BUCKET_BYTES = 25 * 2**20


class FakeCollectives:
    """Stands in for FSDP2's all-gather and reduce-scatter on a simulated rank.

    Every other rank's shard is taken to equal this one's. The fake group alone may leave zeros or NaNs in the
    gathered weights, and those run at another speed.
    """

    def allocate(self, size: Sequence[int], **settings: Any) -> Tensor:
        return torch.empty(*size, **settings)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        is_reduce_scatter = len(output_tensor) < len(input_tensor)
        if is_reduce_scatter:
            output_tensor.copy_(input_tensor[: len(output_tensor)])
            return
        if not hasattr(output_tensor, "stand_in_copies"):  # A gather in place comes back, and slicing costs host time.
            vars(output_tensor)["stand_in_copies"] = doubling_copies(output_tensor.data, len(input_tensor))
        own_place, copies = vars(output_tensor)["stand_in_copies"]
        own_place.copy_(input_tensor)  # In FSDP2's own buffer it is there already, and torch copies nothing.
        for target, source in copies:
            target.copy_(source)


def doubling_copies(whole: Tensor, done: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Its first `done` elements, and the targets and sources that spread them. Contiguous copies are the cheapest."""
    first = whole[:done]
    copies = []
    while more := min(done, len(whole) - done):
        copies.append((whole[done : done + more], whole[:more]))
        done += more
    return first, copies


def use_collectives(root: nn.Module, collectives: Any) -> None:
    """In place of the process group's, in every group of FSDP2."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(collectives)
            module.set_custom_reduce_scatter(collectives)


def fsdp_settings(options: Options, world: World) -> Json:
    settings: Json = {
        "mesh": world.mesh(shard_count(options)),
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=getattr(torch, options.reduce_dtype)),
    }
    if options.cpu_offload:
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=world.on_gpu)
    if options.no_reshard_after_forward:
        settings["reshard_after_forward"] = False
    return settings


def shard(root: Any, blocks: list[Any], world: World, options: Options | None = None) -> None:
    """One group for each block, and one for the rest, so that a tied embedding and head share theirs.

    Where the frozen base stays gathered, the adapters are a group apart, which each step gathers anew.
    """
    options = options or Options(strategy="fsdp2", devices=world.size)
    settings = fsdp_settings(options, world)
    weights = [weight for block in blocks for weight in block.parameters()]
    if len(set(weights)) < len(weights):
        raise InputError("This model's blocks share weights, which FSDP2 cannot put in two groups. Use --strategy ddp.")
    in_blocks = set(weights)
    rest = [weight for weight in root.parameters() if weight not in in_blocks]
    kept: set[Any] = kept_whole([rest, *(list(block.parameters()) for block in blocks)], options)
    groups = list(blocks)
    adapters = set()
    if keeps_base(options):
        groups.append(root.model)
        adapters = {weight for weight in root.parameters() if weight.requires_grad}
        owners = [module for module in root.modules() if adapters.intersection(module.parameters(recurse=False))]
        root.adapters = nn.ModuleList(owners)
    for module in groups:
        fully_shard(module, ignored_params=kept | adapters, **settings)
        module.set_reshard_after_backward(not keeps_base(options), recurse=False)
    fully_shard(root, ignored_params=kept, **settings)
    set_prefetching(blocks, options)
    if options.simulate_world_size:
        use_collectives(root, FakeCollectives())
    if gathers_in_place(options) and shard_count(options) > 1:
        load_addon("fused.gathering", "--kernels fused").gather_in_place(root)


def set_prefetching(blocks: list[Any], options: Options) -> None:
    """--prefetch counts the sharded blocks. Kept ones on the way to them have little more than adapters to gather."""
    kept = {blocks[index] for index in kept_blocks(options, len(blocks))}

    def first_of(coming: list[Any]) -> list[Any]:
        ends = [end for end, block in enumerate(coming, 1) if block not in kept]
        return coming[: max(ends[: options.prefetch], default=options.prefetch)]

    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(first_of(blocks[index + 1 :]))
        block.set_modules_to_backward_prefetch(first_of(blocks[:index][::-1]))


def reduce_in_slices(dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """A DDP hook that takes the mean of a bucket in another dtype than its gradients', beside the backward pass.

    The first step has every gradient in one bucket, so a whole copy would take as much memory as Adam's state.
    """
    backend = torch.get_device_module(device)
    stream = backend.Stream()
    slice_length = DDP_BUCKET_BYTES // dtype.itemsize

    def hook(_state: None, bucket: Any) -> Any:
        stream.wait_stream(backend.current_stream())
        with backend.stream(stream):
            for part in bucket.buffer().split(slice_length):
                share = part.to(dtype).div_(dist.get_world_size())
                dist.all_reduce(share)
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
    if options.devices > 1 and any(weight.dtype != dtype for weight in root.parameters() if weight.requires_grad):
        ddp.register_comm_hook(None, reduce_in_slices(dtype, world.device))
    return ddp


def reducing_gradients(root: Any, last: bool, options: Options) -> contextlib.AbstractContextManager[Any]:
    """Goes around a micro-batch's passes, so that the ranks reduce their gradients only in the step's last."""
    if isinstance(root, FSDPModule):
        # Holding back a full fine-tune's gradients would leave them unsharded.
        root.set_requires_gradient_sync(last or options.method == "full")
        if shard_count(options) < job_size(options):
            root.set_requires_all_reduce(last)
        if options.no_reshard_after_forward:
            root.set_reshard_after_backward(last, recurse=not keeps_base(options))
    if isinstance(root, DistributedDataParallel) and not last:
        return root.no_sync()
    if averages_after_backward(options) and last and options.devices > 1:
        return averaging_afterwards(root, getattr(torch, options.reduce_dtype))
    return contextlib.nullcontext()


# ---- trainer.py ------------------------------------------------------------------------------------------------------
# From a plan to a model that can train: meta model, kernels, compilation, sharding, and only then weights.


@dataclass(frozen=True)
class Trainer:
    model: Any
    root: Any  # Takes a batch's tensors and returns its mean loss.
    compiler: Compiler
    kernel_changes: list[str]
    offloader: Any = None
    span: Callable[[str], Any] = contextlib.nullcontext  # Marks a step or a phase for a profiler.
    update_rule: Any = None  # Clips, schedules and scales the loss, if the job does any of these.

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def reshard(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def build_trainer(plan: Plan, world: World, nonzero_adapters: bool = False) -> Trainer:
    """Build and use it inside `compiler_settings`, as `ready_trainer` does."""
    options = plan.options
    model = build_meta_model(plan.config, options)
    has_own_loss = not calls_shared_loss(base_of(model))
    trainer = assemble(model, apply_kernels(model, options), options, world)
    materialise(model, plan, world.device, nonzero_adapters)
    start_from_base_weights(trainer.root, options)
    if after_load := getattr(find_kernels(options.kernels), "after_load", None):
        after_load(model)
    if options.loss == "chunked":
        calibrate_chunked_loss(trainer, options, world.device)
    elif has_own_loss:
        model.eval()
        require_next_token_loss(trainer, world.device)
        model.train(not options.forward_only)
    if needs_window(model, options):
        require_window(trainer, options, world.device)
    if options.strategy == "ddp" and not (options.forward_only or averages_after_backward(options)):
        return replace(trainer, root=replicate(trainer.root, options, world))
    return trainer


def autocast_for(options: Options, device: torch.device) -> torch.autocast:
    """It keeps no cast weight, since a CUDA graph must redo the casts."""
    return torch.autocast(device.type, getattr(torch, options.dtype), cache_enabled=False)


def assemble(model: Any, changes: list[str], options: Options, world: World) -> Trainer:
    """All that is done to a model after its kernels, and before its weights have values."""
    compiler = Compiler(options)
    checkpoint_and_compile(model, compiler, options)
    offloader = None
    if options.activation_offload:
        offloader = load_addon("activation_offload", "--activation-offload").Offloader(find_blocks(model))
    root = ChunkedLoss(model, compiler) if options.loss == "chunked" else StockLoss(model)
    if under_autocast(options):
        vars(root)["forward"] = autocast_for(options, world.device)(root.forward)
    if mixes_dtypes_in_a_group(model, options):
        raise InputError(
            f"FSDP2 cannot train --modules-to-save in {options.dtype} in one group with adapters in "
            f"{options.adapter_dtype}. Drop --adapter-dtype, or use --strategy ddp."
        )
    if options.strategy == "fsdp2":
        shard(root, find_blocks(model), world, options)
    return Trainer(model, root, compiler, changes, offloader, update_rule=update_rule_for(options, world))


def update_rule_for(options: Options, world: World) -> Any:
    flag = addons_in_use(options).get("update")
    if flag is None or options.forward_only:
        return None
    return load_addon("update", flag).UpdateRule(options, world.device)


def mixes_dtypes_in_a_group(model: Any, options: Options) -> bool:
    """The gradients of one of FSDP2's groups share a buffer. Only --modules-to-save can differ from the adapters."""
    if options.strategy != "fsdp2" or not options.modules_to_save:
        return False
    groups = [list(model.parameters())] if keeps_base(options) else weight_groups(model)
    return any(len({weight.dtype for weight in group if weight.requires_grad}) > 1 for group in groups)


@torch.no_grad()
def calibrate_chunked_loss(trainer: Trainer, options: Options, device: torch.device) -> None:
    ids = torch.arange(min(8, options.seq_length), device=device)[None]
    trainer.root(ids, ids, None, probe=True)
    trainer.reshard()


@torch.no_grad()
def require_next_token_loss(trainer: Trainer, device: torch.device) -> None:
    """For a model with a loss of its own making: the first label of a row must count for nothing."""
    ids = torch.tensor([[3, 4]], device=device)
    with_first = trainer.root(ids, ids.clone(), None)
    without_first = trainer.root(ids, torch.tensor([[IGNORED, 4]], device=device), None)
    trainer.reshard()
    if not torch.allclose(with_first, without_first, rtol=1e-4):
        raise InputError("This model does not shift its labels, so its loss is not next-token loss. Choose another.")


@torch.no_grad()
def require_window(trainer: Trainer, options: Options, device: torch.device) -> None:
    ids = torch.tensor([[3, 4]], device=device)
    with requiring_window(trainer.model, options):
        trainer.root(ids, ids.clone(), None)
    trainer.reshard()


def require_gradients(trainer: Trainer) -> None:
    idle = [name for name, parameter in trainer.trainable().items() if parameter.grad is None]
    if idle:
        raise InputError(
            f"{len(idle)} trainable tensor(s) got no gradient, first {base_name(idle[0])}. The model does not call "
            "that layer, or --kernels cuts the graph. Choose --lora-targets among the layers that run."
        )


# ---- hook_pass.py ----------------------------------------------------------------------------------------------------
# A forward pass for the sake of hooks on the model, outside the steps.


@torch.no_grad()
def pass_for_hooks(trainer: Trainer, batch: Batch, chunked: bool) -> None:
    """In eager, and without the logits."""
    compiler = trainer.compiler
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, compiler, "active", compiler.active)
        compiler.active = False  # A hook would make it compile again.
        labels: Tensor | None = batch.labels
        if not chunked:  # A kernel's own loss may hold all the logits where there are no gradients.
            head = trainer.model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _head, inputs: inputs[0][..., :1, :]))
            labels = None
        trainer.root(batch.input_ids, labels, None, **batch.packing)
    trainer.reshard()


# ---- model/flops.py --------------------------------------------------------------------------------------------------
# Model FLOPs of a token, for MFU.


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
    windows: list[int | None]  # For each layer that has softmax attention.
    attention_by_layer: list[int] | None = None  # In place of `attention`, where those layers differ in their heads.
    recurrence: int = 0  # Of all layers of linear attention, at any length.

    def per_token(self, length: int) -> float:
        total = self.matmuls + self.recurrence
        for cost, window in zip(self.layer_costs(), self.windows, strict=True):
            beyond_window = max(0, length - (window or length))
            total += cost * (length - beyond_window**2 / length)
        return total

    def layer_costs(self) -> list[int]:
        return self.attention_by_layer or [self.attention] * len(self.windows)


def flops_per_weight(weight: Tensor, forward_only: bool) -> int:
    """Two for each product that the weight takes part in: the output, the input's gradient and its own gradient."""
    if forward_only:
        return 2
    return 6 if weight.requires_grad else 4


def second_dora_product(module: Any, forward_only: bool) -> int:
    """With dropout, DoRA multiplies the frozen weight by the dropped input too."""
    if not isinstance(module, peft.tuners.lora.Linear) or not module.training:
        return 0
    if all(isinstance(module.lora_dropout[name], nn.Identity) for name in module.lora_magnitude_vector):
        return 0
    layer: Any = module
    return layer.in_features * layer.out_features * (2 if forward_only else 4)


def active_expert_share(text: Any, experts: int | None = None) -> float | None:
    """Of that many experts, or else of as many as the config names."""
    experts = experts or getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
    active = active_experts(text)
    return active / experts if isinstance(experts, int) and active else None


def matmul_flops(model: Any, forward_only: bool) -> float | str:
    """Those of the products with weights, or the reason why they are not known.

    An adapter on experts counts as two thin products on the routed tokens, however it is computed.
    """
    idle = idle_modules(model)
    convolutions = {
        part for layer in delta_rule_layers(model) for part in layer.modules() if isinstance(part, nn.Conv1d)
    }
    counts = expert_counts(model)
    active = active_expert_share(model.config.get_text_config(), counts.pop() if len(counts) == 1 else None)
    total = 0.0
    for path, module in model.named_modules():
        if module in idle or isinstance(module, nn.Embedding):
            continue
        in_experts = "experts" in path.split(".")
        total += second_dora_product(module, forward_only) * (active if in_experts and active else 1)
        kind = type(module).__name__
        multiplies = isinstance(module, (nn.Linear, Conv1D)) or module in convolutions or re.search("Router|Gate", kind)
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or "lora_magnitude_vector" in path:
                continue
            share = 1.0
            if in_experts:
                if active is None:
                    return "the config does not say how many experts are active"
                share = 0 if name.endswith("bias") else active
            elif not multiplies:
                return f"{base_name(path)}.{name} is not a matmul weight with a known cost"
            total += share * weight.numel() * flops_per_weight(weight, forward_only)
    return total


def attention_modules(block: nn.Module) -> list[nn.Module]:
    return [part for part in block.modules() if re.search("(Attention|MLA)$", type(part).__name__)]


def attention_flops(layer: Any, block: nn.Module, forward_only: bool) -> int:
    """For one position of context, by that layer's config. A `head_dim` that shapes none of its weights is ignored."""
    width = layer.num_attention_heads * head_size_of(layer)
    weights = nn.ModuleList(attention_modules(block) or [block]).named_parameters()
    if not any(width in weight.shape for name, weight in weights if weight.ndim > 1 and not is_adapter(name)):
        width = layer.hidden_size
    return (2 if forward_only else 6) * width


def counted_windows(model: Any) -> list[int | None]:
    """Where the masks could not be observed, a window counts only if the config's class knows of one."""
    windows = layer_windows(model)
    if not any(windows) or getattr(base_of(model), "observed_windows", None):
        return windows
    text = model.config.get_text_config()
    settings = {key: value for key, value in text.to_dict().items() if key != "sliding_window"}
    return windows if hasattr(type(text).from_dict(settings), "sliding_window") else [None] * len(windows)


def delta_rule_flops(layer: Any, forward_only: bool) -> int:
    """A token makes three products with each head's state: it reads by its key, writes, and reads by its query."""
    state_size = layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
    return 3 * (2 if forward_only else 6) * state_size


def count_flops(model: Any, forward_only: bool) -> Flops | str:
    """The FLOPs of a float model, or the reason why they are not known."""
    matmuls = matmul_flops(model, forward_only)
    if isinstance(matmuls, str):
        return matmuls
    unknown = "not every layer has plain causal, sliding-window or gated delta attention, run once"
    text = model.config.get_text_config()
    blocks = find_blocks(model)
    kinds = layer_kinds(text)
    if not len(kinds) == len(blocks) == text.num_hidden_layers:
        return unknown
    costs = []
    windows = []
    recurrence = 0
    for block, kind, layer, window in zip(blocks, kinds, text.per_layer_config, counted_windows(model), strict=True):
        if linear := delta_rule_layers(block):
            recurrence += sum(delta_rule_flops(part, forward_only) for part in linear)
            continue
        if (
            kind not in SOFTMAX_KINDS
            or not has_attention(block)
            or any(getattr(layer, key, None) for key in OTHER_ATTENTION)
        ):
            return unknown
        costs.append(attention_flops(layer, block, forward_only))
        windows.append(window)
    by_layer = costs if len(set(costs)) > 1 else None
    return Flops(matmuls, max(costs, default=0), windows, by_layer, recurrence)


# ---- row_probes.py ---------------------------------------------------------------------------------------------------
# Probes of whether a document is computed as it would be alone, whatever its row's width and its place in it.


FEWEST_PROBED = 8  # Tokens. In a shorter document, positions hardly matter.
MOST_PROBED = 32
MOST_ROWS = 16  # A recurrent layer pads each short row to a whole chunk.
COPY_LENGTH = 15  # Odd, so that copies lie across the edges of chunks and tiles.

Visit = Callable[[nn.Module, Tensor], None]


def probe_tolerance(options: Options, whole_blocks: bool) -> float:
    """A few times what rounding does in one block, or in its attention alone."""
    if options.fp8:
        return 0.1
    if options.dtype == options.adapter_dtype == "float32":
        return 1e-3
    return 0.03 if whole_blocks else 0.01


def attention_layers(model: Any, options: Options) -> list[nn.Module]:
    """They show a change before the residual dilutes it. But a hook there would send a fused block to stock code."""
    if options.kernels not in ("stock", "liger"):
        return []
    return [part for block in find_blocks(model) for part in attention_modules(block) if part is not block]


def visit_layers(
    trainer: Trainer, layers: list[nn.Module], batch: Batch, options: Options, on_input: Visit, on_output: Visit
) -> None:
    """A pass without dropout, which shows the first row's hidden states before and after each layer."""

    def show(visit: Visit, layer: nn.Module, hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.ndim > 2 and hidden.shape[:2] == batch.input_ids.shape:
            visit(layer, hidden[0])

    def before(layer: nn.Module, args: Any, kwargs: Json) -> None:
        show(on_input, layer, args[0] if args else kwargs.get("hidden_states"))

    def after(layer: nn.Module, _args: Any, output: Any) -> None:
        show(on_output, layer, output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as stack:
        stack.callback(trainer.model.train, trainer.model.training)
        trainer.model.eval()
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after))
        pass_for_hooks(trainer, batch, options.loss == "chunked")


def copy_errors(copies: Tensor, wanted: Tensor) -> list[float]:
    """The relative error of each copy's median token. Rounding alone can send a few tokens to other experts."""
    wanted = wanted.flatten(1).float()
    distances = (copies.flatten(2).float() - wanted).norm(dim=-1)
    errors = (distances / wanted.norm(dim=-1)).nan_to_num(nan=0.0)
    return errors.median(dim=-1).values.tolist()


def probe_tokens(length: int, data: Data, seed: int) -> Any:
    """A longer document begins with the shorter."""
    return (3 + 41 * seed + np.arange(length)) % data.vocabulary


def errors_from_place(trainer: Trainer, data: Data, world: World, layers: list[nn.Module], seed: int) -> list[float]:
    """Fill a packed row with copies of one document, and hold each to the first.

    Each layer gets the first copy's input for all of them, so rounding cannot build up from layer to layer.
    """
    width = data.options.seq_length
    length = max(2, min(COPY_LENGTH, width // 2))
    count = width // length
    errors = [0.0]

    def copies(hidden: Tensor) -> Tensor:
        return hidden[: count * length].unflatten(0, (count, length))

    def make_alike(_layer: nn.Module, hidden: Tensor) -> None:
        copies(hidden)[1:] = hidden[:length].clone()

    def compare(_layer: nn.Module, hidden: Tensor) -> None:
        errors.extend(copy_errors(copies(hidden), hidden[:length]))

    batch = data.collate([[probe_tokens(length, data, seed)] * count], 1, world.device)
    visit_layers(trainer, layers, batch, data.options, make_alike, compare)
    return errors


def errors_from_width(trainer: Trainer, data: Data, world: World, length: int, width: int, seed: int) -> list[float]:
    """Hold the first tokens of a row of `width` to those of a row of `length`.

    The short row is repeated, so that its matmuls round more alike. Each layer gets the same input in
    both passes.
    """
    compared = min(length, MOST_PROBED)
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    repeated = set()  # A layer that runs twice in a pass has no one input.
    errors = [0.0]

    def keep(kept: dict[nn.Module, Tensor], layer: nn.Module, hidden: Tensor) -> None:
        if layer in kept:
            repeated.add(layer)
        kept[layer] = hidden[:compared].clone()

    def make_alike(layer: nn.Module, hidden: Tensor) -> None:
        if layer in inputs and layer not in repeated:
            hidden[:compared] = inputs[layer]

    def compare(layer: nn.Module, hidden: Tensor) -> None:
        if layer in inputs and layer in outputs and layer not in repeated:
            errors.extend(copy_errors(hidden[None, :compared], outputs[layer]))

    def rows_of(size: int) -> Batch:
        document = probe_tokens(size, data, seed)
        row = [document] if data.packs else document
        rows = [row] * min(width // size, MOST_ROWS)
        return replace(data, widths=[], most_documents=1).collate(rows, 1, world.device)

    layers = [*find_blocks(trainer.model), *attention_layers(trainer.model, data.options)]
    keep_input = functools.partial(keep, inputs)
    keep_output = functools.partial(keep, outputs)
    visit_layers(trainer, layers, rows_of(length), data.options, keep_input, keep_output)
    visit_layers(trainer, layers, rows_of(width), data.options, make_alike, compare)
    return errors


def finds_fault(probe: Callable[[int], list[float]], tolerance: float, world: World) -> bool:
    """Whether, on any rank, two documents go wrong at the same spot. One may by chance, where attention is sharp."""
    first = probe(0)
    if max(world.gather(max(first))) <= tolerance:
        return False
    in_both = max(map(min, first, probe(1)))
    return max(world.gather(in_both)) > tolerance


def widest_gaps(data: Data) -> list[tuple[int, int]]:
    """The lengths of the documents that are farthest from what surrounds them, each with the length of that."""
    lengths = sorted(set(data.lengths))
    if data.packs:  # Positions start anew, so the longest document sets the highest.
        gaps = [(lengths[0], lengths[-1])]
    elif data.options.mbs > 1:
        gaps = [(lengths[0], max(data.widths or lengths))]
    else:
        narrower = [0, *data.widths]
        shortest = [lengths[min(bisect.bisect(lengths, edge), len(lengths) - 1)] for edge in narrower]
        gaps = list(zip(shortest, data.widths, strict=False))
    probed = [(max(length, FEWEST_PROBED), width) for length, width in gaps]
    return [(length, width) for length, width in probed if length < width]


def probe_rows(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """Refuses packing where a document's place matters, and warns where its row's width does."""
    options = data.options
    if options.simulate_world_size:  # Its loss means nothing.
        return
    name = type(base_of(trainer.model)).__name__
    attention = attention_layers(trainer.model, options)
    by_place = functools.partial(errors_from_place, trainer, data, world, attention or find_blocks(trainer.model))
    if data.packs and finds_fault(by_place, probe_tolerance(options, whole_blocks=not attention), world):
        raise InputError(
            f"{name} computes a document differently by its place in a packed row, as happens where attention's "
            "temperature follows that place. Use --var-seq-length instead of --packing."
        )
    gaps, *_ = world.gather(widest_gaps(data))  # A pass may communicate, so every rank makes the same ones.
    for length, width in gaps:
        by_width = functools.partial(errors_from_width, trainer, data, world, length, width)
        if finds_fault(by_width, probe_tolerance(options, whole_blocks=True), world):
            beside = f"packed with one of {width}" if data.packs else f"padded to {width}"
            report.warn(
                "loss_depends_on_padding",
                f"{name} computes a document of {length} tokens differently when it is {beside}, as happens where "
                "rotary factors follow the length. Speed and memory hold. For the loss of each document alone, run "
                "eager with --var-seq-length and --mbs 1, or shorten --seq-length.",
            )
            return


# ---- clock.py --------------------------------------------------------------------------------------------------------
# Moments on the device's clock, which can be taken without waiting for it.


def mark(device: torch.device) -> Any:
    """The moment at which the work queued so far is done. On a GPU this does not wait for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Between two marks. On a GPU, call it after a sync."""
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


# ---- steps.py --------------------------------------------------------------------------------------------------------
# The timed region, and one step inside it.


def run_steps(
    step_once: Callable[[int], Step], numbers: range, world: World, whole_steps: bool = False
) -> tuple[list[Step], Any, float, bool]:
    """The timed region: steps between two syncs, with none between them.

    Returns this rank's steps, their starting mark, the wall-clock seconds, and whether a signal ended them.
    """
    steps = []
    interrupted = False
    world.synchronize()
    wall_start = time.perf_counter()
    start = mark(world.device)
    try:
        with interrupt_together(world, whole_steps) as poll:
            for step_number in numbers:
                steps.append(step_once(step_number))
                poll()
    except StoppedBetweenSteps:
        interrupted = True
    except KeyboardInterrupt:
        if whole_steps:  # A second Ctrl-C. The weights may be half updated, and must not be saved.
            raise
        interrupted = True
    world.synchronize()
    return steps, start, time.perf_counter() - wall_start, interrupted


@dataclass(frozen=True)
class Step:
    """One rank's part of a step. On a GPU the values are not ready until the next sync."""

    slots: int
    lengths: list[int]
    loss: Tensor | float
    grad_norm: Tensor | float
    end: Any  # A mark.
    targets: int = 0
    data_seconds: float = 0.0


@dataclass(frozen=True)
class Loop:
    """A trainer with its optimizer, and with the CUDA graph of its step if there is one."""

    trainer: Trainer
    data: Data
    world: World
    optimizer: Any
    graph: Any = None

    @classmethod
    def start(cls, trainer: Trainer, data: Data, world: World) -> Loop:
        optimizer = new_optimizer(trainer, data.options)
        graph = graphed_update(trainer, optimizer, data.options) if data.options.cuda_graphs else None
        return cls(trainer, data, world, optimizer, graph)

    def step(self, step: int, fetch: Callable[[int], list[Batch]] | None = None) -> Step:
        """Without `fetch`, the batches are collated here."""
        with self.trainer.span(f"step {step}"):
            asked = time.perf_counter()
            with self.trainer.span("data"):
                batches = fetch(step) if fetch else list(self.data.step(step, self.world))
            waited = time.perf_counter() - asked
            if self.graph is None:
                first = step == self.data.first_step
                loss, grad_norm = update(self.trainer, self.optimizer, self.data.options, batches, first)
            else:
                loss, grad_norm = self.graph([graph_inputs(batch, self.world.device) for batch in batches])
        return Step(
            slots=sum(batch.input_ids.numel() for batch in batches),
            lengths=[length for batch in batches for length in batch.lengths],
            loss=loss,
            grad_norm=grad_norm,
            end=mark(self.world.device),
            targets=sum(batch.targets for batch in batches),
            data_seconds=waited,
        )


def update(trainer: Trainer, optimizer: Any, options: Options, batches: list[Batch], first: bool) -> Any:
    """The work of one step. Returns its loss and its gradient norm."""
    losses = []
    for count, batch in enumerate(batches, 1):
        losses.append(forward_backward(trainer, batch, count == options.grad_acc_steps, options))
    grad_norm: Tensor | float = 0.0
    if optimizer is not None:
        if first:
            require_gradients(trainer)
        with trainer.span("optimizer"), torch.no_grad():
            grad_norm = norm_of_all([local(weight.grad) for weight in optimizer.param_groups[0]["params"]])
            if trainer.update_rule is None:
                optimizer.step()
            else:
                grad_norm = trainer.update_rule.step(optimizer, grad_norm)
            optimizer.zero_grad()
    return sum(losses[1:], start=losses[0]), grad_norm


def forward_backward(trainer: Trainer, batch: Batch, last: bool, options: Options) -> Tensor:
    """Accumulate one micro-batch's gradients. Returns its part of the step's loss."""
    with reducing_gradients(trainer.root, last, options), torch.set_grad_enabled(not options.forward_only):
        with trainer.span("forward"):
            loss = trainer.root(batch.input_ids, batch.labels, batch.mask, **batch.packing).float() * batch.share
        if not options.forward_only:
            with trainer.span("backward"):
                objective = loss * options.devices  # DDP and FSDP2 divide by the number of ranks.
                if trainer.update_rule is not None:
                    objective = trainer.update_rule.scaled(objective)
                objective.backward()
    return loss.detach()


def new_optimizer(trainer: Trainer, options: Options) -> Any:
    if options.forward_only:
        return None
    if options.optim != "adamw":
        return load_addon("adam_8bit", f"--optim {options.optim}").AdamW8bit(trainer.model, options)
    weights = trainer.trainable().values()
    return torch.optim.AdamW(
        weights, options.lr, weight_decay=options.weight_decay, fused=True, capturable=options.cuda_graphs
    )


def graph_inputs(batch: Batch, device: torch.device) -> tuple[Any, ...]:
    """All that changes from one replay to the next must be a tensor."""
    share = torch.full((), float(batch.share), device=device)
    return batch.input_ids, batch.labels, batch.mask, share, batch.packing


def graphed_update(trainer: Trainer, optimizer: Any, options: Options) -> Any:
    """`update` as a CUDA graph, which takes the `graph_inputs` of each micro-batch."""

    def on_tensors(inputs: list[Any]) -> Any:
        batches = [Batch(ids, labels, mask, [], *share_and_packing) for ids, labels, mask, *share_and_packing in inputs]
        return update(trainer, optimizer, options, batches, first=True)

    return load_addon("cuda_graph", "--cuda-graphs").Graphed(on_tensors)


# ---- warmup.py -------------------------------------------------------------------------------------------------------
# The passes before the steps: the probe of packing, compilation, and a first pass at each length.


MOST_ROWS_SEARCHED = 2**21


def require_separate_documents(trainer: Trainer, data: Data, world: World) -> None:
    """The second document of a row must start as it would alone, and send no gradient at all to the first."""
    model = trainer.model
    size = max(2, min(4, data.options.seq_length // 2))
    first = np.arange(3, 3 + size) % data.vocabulary
    second = np.arange(11, 11 + size) % data.vocabulary
    narrow = replace(data, widths=[2 * size])
    packed = narrow.collate([[~first, second]], size, world.device)  # Only the second has targets.
    alone = narrow.collate([[second]], size, world.device)
    embedded: list[Tensor] = []

    def keep_input(_block: nn.Module, args: Any, kwargs: Json) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden.requires_grad_().retain_grad()
        embedded.append(hidden)

    hook = find_blocks(model)[0].register_forward_pre_hook(keep_input, with_kwargs=True, prepend=True)
    # A router's loss joins all tokens.
    with hook, without_router_loss(model), with_constant_decays(model), torch.enable_grad():
        model.eval()
        try:
            trainer.root(packed.input_ids, packed.labels, packed.mask, **packed.packing).backward()
        except ValueError as error:
            raise InputError(f"This model cannot run packed rows: {first_line(error)}. Drop --packing.") from error
        with torch.no_grad():
            trainer.root(alone.input_ids, alone.labels, alone.mask)
    trainer.reshard()  # The gradients are on the shards.
    model.train(not data.options.forward_only)
    model.zero_grad()
    in_pack, by_itself = embedded[0], embedded[-1]
    if in_pack.grad is None or in_pack.grad[0, :size].any():
        raise InputError(
            f"{type(base_of(model)).__name__} lets a document see the one before it, as recurrent and convolution "
            "layers do, and attention that ignores position ids. Use --var-seq-length instead of --packing."
        )
    if not torch.allclose(in_pack[0, size:], by_itself[0, :size], rtol=0.01, atol=1e-5):
        raise InputError("This model's positions do not start anew with each document. Drop --packing.")


def discard_gradients(trainer: Trainer, options: Options) -> None:
    """After a pass that belongs to no step, in which every trainable tensor must have got one."""
    if not options.forward_only:
        require_gradients(trainer)
    trainer.model.zero_grad()


def time_compiled_pass(trainer: Trainer, batch: Batch, options: Options, world: World) -> float:
    compiler = trainer.compiler
    graphs_in_model = []  # Counted before a chunked loss adds graphs of its own.
    world.synchronize()
    start = time.perf_counter()
    try:
        with trainer.model.register_forward_hook(lambda *_: graphs_in_model.append(compiler.graphs_compiled())):
            forward_backward(trainer, batch, True, options)
    except recompile_limit_error() as error:
        raise CompileError(
            f"dynamo reached its recompile limit after {compiler.dynamo_graphs} graphs, so some blocks would run "
            "in eager. TORCH_LOGS=recompiles shows how they differ. Try --compile-scope model."
        ) from error
    world.synchronize()
    seconds = time.perf_counter() - start
    if compiler.declined:
        raise CompileError(
            f"{options.jit_backend} declined {len(compiler.declined)} graph(s) ({compiler.declined[0]}), so they would "
            "run in eager under its name. Use --dtype float32, or --jit-backend eager."
        )
    if options.jit_backend != "eager" and not graphs_in_model[0]:
        raise CompileError(
            f"--jit-backend {options.jit_backend} compiled nothing, so this run would be eager under another name. "
            "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE; TORCH_LOGS=graph_breaks shows other causes."
        )
    discard_gradients(trainer, options)
    return seconds


def compile_ahead(trainer: Trainer, data: Data, world: World) -> float:
    """Compile for every width that the run will meet. Returns the seconds by which first passes outlast repeats."""
    options = data.options
    if data.packs:
        require_separate_documents(trainer, data, world)
    uses_triton = options.kernels in KERNEL_ADDONS or options.fp8
    if options.jit_backend == "eager" and not uses_triton:
        return 0.0
    trainer.compiler.active = True
    seconds = 0.0
    for width in reversed(data.widths):
        first = time_compiled_pass(trainer, data.warmup_batch(width, world.device), options, world)
        repeat = time_compiled_pass(trainer, data.warmup_batch(width, world.device), options, world)
        seconds += first - repeat
    return max(seconds, 0.0)


def warm_lengths(trainer: Trainer, data: Data, world: World) -> float:
    """One pass at each unpadded length that the timed steps will meet. Returns the seconds taken.

    cuDNN builds an attention plan for every new length, which can take longer than the step.
    """
    options = data.options
    start = time.perf_counter()
    first_timed = data.first_step + options.skip_iters
    timed_rows = data.rows(first_timed, options.max_steps - first_timed)
    if timed_rows[MOST_ROWS_SEARCHED:]:  # So long a run meets about every length.
        widths = set(data.lengths)
    else:
        batches = data.micro_batch_rows(timed_rows, world)
        widths = {max(sum(map(data.length, data.members(row))) for row in rows) for rows in batches}
    passes = max(world.gather(len(widths)))  # A pass may communicate, so every rank makes as many.
    logger.info(f"Warming up {passes} length(s)")
    for width in itertools.islice(itertools.cycle(sorted(widths, reverse=True)), passes):
        forward_backward(trainer, data.warmup_batch(width, world.device), True, options)
        discard_gradients(trainer, options)
    world.synchronize()
    return time.perf_counter() - start


# ---- check/outcomes.py -----------------------------------------------------------------------------------------------
# The first step's loss and gradients, from the chosen recipe and from the stock model.


LAST_OUTPUT = "the last block's output"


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
        seen[LAST_OUTPUT] = (output[0] if isinstance(output, tuple) else output).clone()

    if options.forward_only:
        find_blocks(model)[-1].register_forward_hook(keep)
    return seen


def real_tokens(seen: dict[str, Tensor], batch: Batch) -> list[Tensor]:
    """The rows of what `watch_last_block` saw, without their padding."""
    return [row[:count] for output in seen.values() for row, count in zip(output, batch.filled, strict=True)]


def silence_dropout(model: nn.Module) -> None:
    """The modules stay, since the fused kernels choose their route by them."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()


def pin_routing_for_fused(model: Any, options: Options) -> None:
    """Only the fused kernels are known to call the model's own routers, and to do so outside any compiler."""
    counts = expert_counts(model)
    if options.kernels == "fused" and len(counts) == 1 and None not in counts:
        addon = load_addon("fused.pinned_routing", "--kernels fused")
        addon.pin_routing(model.get_input_embeddings(), expert_routers(model).values(), *counts)


def without_loss_scale(run_passes: Callable[[], dict[str, Tensor]], update_rule: Any) -> dict[str, Tensor]:
    """In float16, the passes are repeated until the loss scale has come down to where a run would first update."""
    if update_rule is None or update_rule.loss_scale is None:
        return run_passes()
    return update_rule.loss_scale.first_finite(run_passes)


def chosen_outcome(plan: Plan, data: Data, world: World, report: Report | None = None) -> Outcome:
    """With a `report`, the rows are probed first, so that a failure can be put down to their padding."""
    options = plan.options
    losses: list[float] = []

    def run_passes() -> dict[str, Tensor]:
        losses.clear()
        trainer.model.zero_grad()
        outputs = []
        for batch in batches:
            losses.append(forward_backward(trainer, batch, batch is batches[-1], options).item())
            outputs += real_tokens(seen, batch)
        if options.forward_only:
            return {LAST_OUTPUT: torch.cat(outputs)}
        require_gradients(trainer)
        return {name: unsharded(cast(Tensor, weight.grad)) for name, weight in trainer.trainable().items()}

    with compiler_settings(options):
        trainer = build_trainer(plan, world, nonzero_adapters=True)
        seen = watch_last_block(trainer.model, options)
        pin_routing_for_fused(trainer.model, options)
        if not plan.checkpoint:
            slow_decays(trainer.model)
        compile_seconds = compile_ahead(trainer, data, world)
        if report:
            probe_rows(trainer, data, world, report)
        if options.lora_dropout:
            silence_dropout(trainer.model)
        batches = list(data.step(0, world))
        tensors = without_loss_scale(run_passes, trainer.update_rule)
    return Outcome(sum(world.gather(sum(losses))), tensors, compile_seconds=max(world.gather(compile_seconds)))


def stock_model(plan: Plan, world: World, in_float32: bool, rounded: bool) -> Any:
    """In eager, unsharded and in floats. It recomputes its blocks, which changes no value, to fit."""
    if plan.options.attn_implementation not in ("eager", "sdpa"):  # None is transformers' own choice of those two.
        plan = replace(plan, options=altered(plan.options, attn_implementation=None))
    model = build_meta_model(plan.config, plan.options)
    materialise(model, plan, world.device, nonzero_adapters=True)
    if rounded and (storage := storage_for(plan.options, plan.config)):
        storage.round_reference(model)
    start_from_base_weights(model, plan.options)
    if in_float32:
        model.float()
    pin_routing_for_fused(model, plan.options)
    if not plan.checkpoint:
        slow_decays(model)
    for block in find_blocks(model):
        block.forward = functools.partial(call_checkpointed, block.forward)
    return model


def losses_by_token(logits: Tensor, batch: Batch) -> list[Tensor]:
    """For each row of an unpacked batch."""
    rows = zip(logits, batch.labels, batch.lengths, strict=True)
    return [F.cross_entropy(row[: end - 1].float(), labels[1:end], reduction="none") for row, labels, end in rows]


@without_tf32()
def stock_outcome(plan: Plan, data: Data, world: World, in_float32: bool, rounded: bool = True) -> Outcome:
    """`rounded` gives the model the values that quantised weights are checked at."""
    release_memory()
    model = stock_model(plan, world, in_float32, rounded)
    training = not plan.options.forward_only
    seen = watch_last_block(model, plan.options)
    in_float16 = plan.options.dtype == "float16" and not in_float32
    rule = update_rule_for(plan.options, world) if in_float16 else None
    precision: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if under_autocast(plan.options) and not in_float32:
        precision = autocast_for(plan.options, world.device)
    losses: list[float] = []
    token_losses: list[Tensor] = []

    def run_passes() -> dict[str, Tensor]:
        losses.clear()
        token_losses.clear()
        model.zero_grad()
        outputs = []
        for batch in data.step(0, world, unpacked=True):
            with torch.set_grad_enabled(training), precision:
                output = model(
                    input_ids=batch.input_ids, labels=batch.labels, attention_mask=batch.mask, use_cache=False
                )
            token_losses.extend(losses_by_token(output.logits.detach(), batch))
            outputs += real_tokens(seen, batch)
            part = output.loss.float() * batch.share
            del output  # Its logits.
            if training:
                (part if rule is None else rule.scaled(part)).backward()
            losses.append(part.item())
        if not training:
            return {LAST_OUTPUT: torch.cat(outputs)}
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        if world.size > 1:
            for gradient in gradients.values():
                dist.all_reduce(gradient)
        return gradients

    with without_fla(model):
        tensors = without_loss_scale(run_passes, rule)
    return Outcome(sum(world.gather(sum(losses))), tensors, torch.cat(world.gather(torch.cat(token_losses).cpu())))


# ---- check/bounds.py -------------------------------------------------------------------------------------------------
# How far two outcomes are apart, and how far they may be.


FLOAT32_TOLERANCE = 1e-4
LOOSE_BOUND = 0.5


def loss_error(found: Outcome, reference: Outcome) -> float:
    return abs(found.loss - reference.loss) / abs(reference.loss)


def tensor_errors(found: Outcome, reference: Outcome) -> dict[str, float]:
    """Relative L2 errors. A gradient that is only rounding noise is measured against 1/1000 of the median one."""
    norms = {name: tensor.float().norm().item() for name, tensor in reference.tensors.items()}
    floor = max(1e-3 * statistics.median(norms.values()), sys.float_info.min)
    errors = {}
    for name, tensor in reference.tensors.items():
        distance = (found.tensors[name].float() - tensor).norm().item() if name in found.tensors else math.inf
        errors[name] = distance / max(norms[name], floor) if math.isfinite(distance) else math.inf
    return errors


def bfloat16_bounds(stock: Outcome, reference: Outcome) -> tuple[float, dict[str, float]]:
    """Twice stock's own errors, also in float16. That of its mean loss can cancel, so the tokens' losses count too."""
    assert stock.token_losses is not None and reference.token_losses is not None
    spread = ((stock.token_losses - reference.token_losses).norm() / reference.token_losses.norm()).item()
    loss_bound = max(2 * spread, 2 * loss_error(stock, reference), FLOAT32_TOLERANCE)
    bounds = {name: max(2 * error, FLOAT32_TOLERANCE) for name, error in tensor_errors(stock, reference).items()}
    return loss_bound, bounds


def find_bounds(
    plan: Plan, data: Data, world: World, reference: Outcome, report: Report
) -> tuple[float, dict[str, float]]:
    """For the loss, and for each tensor."""
    options = plan.options
    if {options.dtype, options.adapter_dtype} != {"float32"}:
        loss_bound, bounds = bfloat16_bounds(stock_outcome(plan, data, world, in_float32=False), reference)
    else:
        loss_bound, bounds = FLOAT32_TOLERANCE, dict.fromkeys(reference.tensors, FLOAT32_TOLERANCE)
    if loose := [name for name, bound in bounds.items() if bound > LOOSE_BOUND]:
        dtype = "float16" if options.dtype == "float16" else "bfloat16"
        report.warn(
            "check_loose",
            f"Stock {dtype} is itself over 25% off in {len(loose)} tensor(s), first {base_name(loose[0])}, so the "
            "check says little about them. Check with --dtype float32 too.",
        )
    storage = storage_for(options)
    return storage.widen(loss_bound, bounds) if storage else (loss_bound, bounds)


def storage_cost(storage: Storage, rounded: Outcome, unrounded: Outcome, layers: int, report: Report) -> Json:
    """What quantising itself costs, which the bounds leave out."""
    errors = list(tensor_errors(rounded, unrounded).values())
    return storage.cost(loss_error(rounded, unrounded), errors, layers, report.warn)


# ---- check/size.py ---------------------------------------------------------------------------------------------------
# The job that the check runs: as many of the run's layers as fit in float32, and no dropout.


USABLE_SHARE = 0.85  # Of the free memory.


def layers_that_fit(plan: Plan, free: int) -> int:
    """How many layers the float32 reference can have, by a generous estimate."""
    options = plan.options
    model = build_meta_model(plan.config, options)
    text = plan.config.get_text_config()

    def floats(module: nn.Module) -> int:  # The three outcomes each hold a gradient.
        return sum(weight.numel() * (4 if weight.requires_grad else 1) for weight in module.parameters())

    blocks = [floats(block) for block in find_blocks(model)]
    tokens = options.mbs * options.seq_length
    scores = getattr(text, "num_attention_heads", 0) * options.seq_length
    transient = tokens * (4 * max(text.vocab_size, scores) + 64 * text.hidden_size)
    fixed = floats(model) - sum(blocks) + transient
    per_layer = max(blocks) + tokens * text.hidden_size
    fitting = (USABLE_SHARE * free / torch.float32.itemsize - fixed) // per_layer
    return int(min(max(fitting, 1), text.num_hidden_layers))


def plan_for_check(plan: Plan, world: World, report: Report) -> Plan:
    layers = layers_that_fit(plan, free_bytes(world))
    if layers < layer_count(plan.config):
        report.warn(
            "check_fewer_layers",
            f"The float32 reference does not fit, so the check covers {layers} of {layer_count(plan.config)} layers. "
            "A smaller --mbs or --seq-length leaves room for more.",
        )
    options = altered(plan.options, lora_dropout=0.0, grad_acc_steps=min(2, plan.options.grad_acc_steps))
    return replace(plan, options=options, config=without_dropout(with_layers(plan.config, layers)))


def with_at_most(layers: int | None, plan: Plan) -> Plan:
    """The plan itself, unless it has more layers."""
    if layers is None or layer_count(plan.config) <= layers:
        return plan
    return replace(plan, config=with_layers(plan.config, layers))


# ---- check/verdict.py ------------------------------------------------------------------------------------------------
# Runs --check, on models of its own that are gone before the timing.


def passes_check(plan: Plan, data: Data, world: World, report: Report) -> bool:
    logger.info("Checking against stock eager in float32")
    check = run_check(plan, data, world, report)
    report.result["check"] = check
    if check["passed"]:
        forget_peaks(world.device)
    else:
        report.end("check_failed", failed_check_advice(check, plan.options, report.result["warnings"]))
    return check["passed"]


def run_check(plan: Plan, data: Data, world: World, report: Report) -> CheckSection:
    """Compare the chosen recipe with stock eager in float32. If any rank fails, every rank returns its failure."""
    start = time.perf_counter()
    storage = None if keeps_own_codes(plan.config, plan.options) else storage_for(plan.options)
    deep = plan_for_check(plan, world, report)
    checked = with_at_most(storage.checked_layers if storage else None, deep)
    data = replace(data, options=deep.options, first_step=0, first_row=0)

    def run_chosen(job: Plan) -> Outcome:
        release_memory()
        if job.options.kernels == "fused":  # Dropout chooses their route, so it stays, and `chosen_outcome` idles it.
            job = replace(job, options=altered(job.options, lora_dropout=plan.options.lora_dropout))
        return chosen_outcome(job, data, world, report)

    report.enter("the check's reference")  # It comes first, because --kernels may patch transformers' classes.
    if storage:
        unrounded = stock_outcome(deep, data, world, in_float32=not storage.rounds_activations, rounded=False)
    reference = stock_outcome(checked, data, world, in_float32=True)
    loss_bound, bounds = find_bounds(checked, data, world, reference, report)

    report.enter("the check")
    chosen = run_chosen(checked)
    check = judge(chosen, reference, loss_bound, bounds, checked)
    if storage:
        rounded = reference
        if storage.rounds_activations:  # Then no float model computes what it does.
            rounded = chosen if checked is deep else run_chosen(deep)
        add_cost(check, storage, storage_cost(storage, rounded, unrounded, layer_count(deep.config), report))
    torch.compiler.reset()
    check["seconds"] = time.perf_counter() - start
    return min(world.gather(check), key=lambda of_rank: of_rank["passed"])


def judge(chosen: Outcome, reference: Outcome, loss_bound: float, bounds: dict[str, float], plan: Plan) -> CheckSection:
    errors = tensor_errors(chosen, reference)
    worst = max(errors, key=lambda name: errors[name] / bounds[name])
    pairs = [(loss_error(chosen, reference), loss_bound), *((errors[name], bounds[name]) for name in errors)]
    training = not plan.options.forward_only
    return {
        "passed": all(error <= bound < math.inf for error, bound in pairs),
        "loss_error": loss_error(chosen, reference),
        "loss_bound": loss_bound,
        "nf4": None,
        "fp8": None,
        "gradient_error": errors[worst] if training else None,
        "gradient_bound": bounds[worst] if training else None,
        "output_error": None if training else errors[worst],
        "output_bound": None if training else bounds[worst],
        "worst_tensor": base_name(worst),
        "layers": layer_count(plan.config),
        "seconds": 0.0,
        "compile_seconds": chosen.compile_seconds,
    }


def add_cost(check: CheckSection, storage: Storage, cost: Json) -> None:
    check.update(cast(CheckSection, {storage.name: cost}))
    if "loss_bound" in cost and not cost["loss_error"] <= cost["loss_bound"]:
        check["passed"] = False


# ---- provenance.py ---------------------------------------------------------------------------------------------------
# Which of our code runs: where the single file is, and the hashes that a result records.


def in_package() -> bool:
    """Whether this code runs as peftbench.core, and not as the single file."""
    return __package__ == "peftbench.core"


def script_path() -> Path:
    """The single file. It is installed beside the package."""
    here = Path(__file__).absolute()
    return here.parents[2] / "benchmark_peft.py" if in_package() else here


def source_hash(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def script_hash() -> str:
    """The hash of the single file. The package gives that of the file that it builds, so the same code has one hash."""
    if not in_package():
        return source_hash([script_path()])
    text = importlib.import_module("peftbench.bundle").build()
    return hashlib.sha256(text.encode()).hexdigest()


def warn_if_script_is_stale() -> None:
    """Ranks and trials are processes of the single file, also when the package starts them."""
    if source_hash([script_path()]) != script_hash():
        logger.warning(f"{script_path()} will run, and it is not what peftbench/core/ builds. Run scripts/bundle.")


def source_files(module: str) -> list[Path]:
    """Those of a module or a package, which is not imported. Empty if it is not installed."""
    with contextlib.suppress(ImportError, ValueError):
        if found := importlib.util.find_spec(module):
            inside = [file for folder in found.submodule_search_locations or () for file in Path(folder).rglob("*.py")]
            return sorted(inside) or [Path(str(found.origin))]
    return []


def own_kernels_files(spec: str) -> list[Path]:
    """Those of the module or package that --kernels names."""
    if ":" not in spec:
        return []
    package = spec.partition(":")[0].partition(".")[0]
    with importing_from_working_folder():
        return [file for file in source_files(package) if file.is_file()]


def own_kernels_hash(spec: str) -> dict[str, str]:
    """So that runs before and after an edit are no repeats."""
    with contextlib.suppress(OSError):
        if files := own_kernels_files(spec):
            return {"kernels_sha256": source_hash(files)}
    return {}  # It has no source file.


def imported_modules(file: Path) -> Iterator[str]:
    """The whole names of what its import statements take. None for a file that is not Python's source."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def addons_of_own_kernels(spec: str) -> list[str]:
    """Those that they import, as to call `fp8.apply`. No flag names these."""
    modules = [name for file in own_kernels_files(spec) for name in imported_modules(file)]
    return sorted({name.split(".")[2] for name in modules if name.startswith("peftbench.addons.")})


def addon_hashes(options: Options) -> dict[str, str]:
    """One for each add-on that shapes the timed steps. Each also covers the code that the add-ons share."""
    names = [*addons_in_use(options), *addons_of_own_kernels(options.kernels)]
    if options.dataset:
        names.append("data_files")
    return hashes_of_addons(names)


def hashes_of_addons(names: list[str]) -> dict[str, str]:
    found = {}
    for name in names:
        if files := source_files(f"peftbench.addons.{name}"):
            shared = [source_files("peftbench.addons")[0], *source_files("peftbench.addons.compat")]
            found[f"{name}_sha256"] = source_hash([*shared, *files])
    return found


def extension_hashes(options: Options) -> dict[str, str]:
    """Of all that runs in the steps and is neither the single file nor a library."""
    return addon_hashes(options) | own_kernels_hash(options.kernels)


# ---- environment.py --------------------------------------------------------------------------------------------------
# The machine and the software that a result records.


PACKAGES = [
    "torch", "transformers", "peft", "datasets", "lightning-thunder", "triton", "liger-kernel", "bitsandbytes",
    "cuda-bindings", "peftbench",
]  # fmt: skip


def versions() -> Json:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{platform.machine()} CPU"


def device_names(world: World) -> str:
    """Each kind of device among the ranks."""
    return " + ".join(sorted(set(world.gather(device_name(world.device)))))


def new_report(options: Options, quiet: bool = False) -> Report:
    environment = {
        "device_name": None,
        "world_size": options.devices,
        "cpu_threads": torch.get_num_threads(),
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "versions": versions(),
        "script_sha256": script_hash(),
    }
    return Report(empty_result(options, environment), quiet=quiet)


# ---- expert_load.py --------------------------------------------------------------------------------------------------
# How unevenly the routers of a mixture spread their tokens, from one pass before the steps.


COLLAPSED_SHARE = 0.75  # Of the tokens, at one expert.


def routing_choices(trainer: Trainer, batch: Batch, chunked: bool) -> dict[str, Tensor]:
    """The experts that each token goes to, by the path of the module that holds them and their router.

    A kernel may call only the router, and some routers return only logits. So both modules are watched.
    """
    choices: dict[str, Tensor] = {}

    def watch(parent: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for value in (*inputs, *(output if isinstance(output, tuple) else ())):
            if isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point():
                choices[parent] = value

    with contextlib.ExitStack() as stack:
        for path, module in (expert_routers(trainer.model) | routed_experts(trainer.model)).items():
            hook = functools.partial(watch, path.rpartition(".")[0])
            stack.enter_context(module.register_forward_hook(hook))
        pass_for_hooks(trainer, batch, chunked)
    return choices


def measure_expert_load(trainer: Trainer, data: Data, world: World) -> ExpertLoadSection | None:
    """On the first micro-batch, and for each layer on its worst rank. None if no module shows a choice of experts."""
    counts = {path.rpartition(".")[0]: expert_count(module) for path, module in routed_experts(trainer.model).items()}
    if not counts:
        return None
    loads = []
    batch = next(data.step(data.first_step, world))
    for parent, chosen in routing_choices(trainer, batch, data.options.loss == "chunked").items():
        if experts := counts[parent]:
            tokens = chosen.flatten().bincount(minlength=experts)[:experts].float()
            loads.append(float(tokens.max() / tokens.mean()))
    by_layer = np.max(world.gather(loads), axis=0).tolist()
    if not by_layer:
        return None
    return {"median": statistics.median(by_layer), "worst": max(by_layer), "by_layer": by_layer}


def record_expert_load(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    load = measure_expert_load(trainer, data, world)
    report.result["expert_load"] = load
    active = active_experts(trainer.model.config.get_text_config())
    if load is None or not active or data.options.load_weights:
        return
    experts = max(count or 0 for count in expert_counts(trainer.model))
    share = load["median"] * active / experts
    if share > COLLAPSED_SHARE and experts >= 4 * active:  # With fewer, chance alone comes close.
        report.warn(
            "routing_collapsed",
            f"Random weights send {share:.0%} of the tokens to one expert in the median layer, so few experts work and "
            "the speed may be flattered. Give --routing-skew, such as 1 for an even load, or --load-weights.",
        )


# ---- output.py -------------------------------------------------------------------------------------------------------
# Files, logs and standard output.


KEPT_STDOUTS: list[tuple[TextIO, int]] = []  # The stream and the descriptor from before each `stdout_to_stderr`.


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def json_text(content: Mapping[str, Any], keep_secrets: bool = False) -> str:
    shown = strict(content) if keep_secrets else redacted(strict(content))
    return json.dumps(shown, indent=1, allow_nan=False) + "\n"


def write_whole(file: Path, text: str) -> None:
    """Replace the file whole, or leave it as it was and raise OSError."""
    path = file.resolve()
    if file.exists() and not path.is_file():  # A device or a pipe must not be replaced.
        file.write_text(text, encoding="utf-8")
        return
    draft = path.with_name(f".{os.getpid()}.{path.name}"[:200])
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def discard_buffer(stream: TextIO) -> None:
    """Or Python would try to flush it again as it exits, and turn the exit status into 120."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        descriptor = stream.fileno()
        broken = os.dup(descriptor)
        os.dup2(nowhere.fileno(), descriptor)
        stream.flush()
        os.dup2(broken, descriptor)  # So that the next write fails too, and is not lost in silence.
        os.close(broken)


def try_to_print(text: str, stream: TextIO) -> bool:
    """False if the stream is closed or full, or its terminal is gone."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        discard_buffer(stream)
        logger.warning(f"Cannot write to standard {'error' if stream is sys.stderr else 'output'}: {error.strerror}.")
        return False
    return True


def print_somewhere(text: str) -> bool:
    """To standard output. If that fails, to standard error, and return False."""
    if try_to_print(text, sys.stdout):
        return True
    try_to_print(text, sys.stderr)
    return False


def write_text(text: str, output: str | None) -> bool:
    """Write to --output, if it is given. If the file cannot be written, print the text and return False."""
    if output == "-":
        return print_somewhere(text)
    if output is not None:
        try:
            write_whole(Path(output), text)
        except OSError as error:
            logger.error(f"Cannot write {output} ({error.strerror}), so the result goes to standard output.")
            print_somewhere(text)
            return False
    return True


def write_json(result: Mapping[str, Any], output: str | None) -> bool:
    return write_text(json_text(result), output)


def print_beside(text: str, output: str | None) -> None:
    """Print text for people: to standard output, unless --output has taken that. A failure must not lose --output."""
    if output is None:
        print(redacted(text), flush=True)
    else:
        try_to_print(redacted(text) + "\n", sys.stderr if output == "-" else sys.stdout)


def writable_folder(name: Any, flag: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=name, buffering=0) as probe:
            probe.write(b"\0")  # A full disk still takes an empty file.
    except OSError as error:
        raise InputError(f"Cannot write to {flag} {name}: {error.strerror}. Choose another folder.") from error
    return Path(name)


def flush_stdout() -> None:
    """Python's buffer and C's. What NCCL prints to a pipe waits in the latter."""
    try:
        sys.stdout.flush()
    except OSError:
        discard_buffer(sys.stdout)
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def stdout_to(stream: TextIO, descriptor: int) -> Iterator[tuple[TextIO, int]]:
    """Yields the stream and the descriptor that it replaces."""
    flush_stdout()
    before = (sys.stdout, os.dup(1))
    os.dup2(descriptor, 1)
    try:
        with contextlib.redirect_stdout(stream):
            yield before
    finally:
        flush_stdout()  # While the descriptor is still the one that it was printed for.
        os.dup2(before[1], 1)
        os.close(before[1])


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what libraries print, from Python or C++, out of the summary and the JSON."""
    with stdout_to(sys.stderr, 2) as before:
        KEPT_STDOUTS.append(before)
        try:
            yield
        finally:
            KEPT_STDOUTS.pop()


def real_stdout() -> contextlib.AbstractContextManager[Any]:
    """Undoes `stdout_to_stderr` for a block."""
    return stdout_to(*KEPT_STDOUTS[0]) if KEPT_STDOUTS else contextlib.nullcontext()


def end_stdout() -> None:
    """For what libraries print as the process exits."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        os.dup2(2, 1)


def end_stdout_at_exit() -> None:
    """Before any exit handler that is registered so far."""
    atexit.unregister(end_stdout)
    atexit.register(end_stdout)


def set_up_logs(verbose: bool) -> None:
    """Only rank 0 logs more than errors. A command that needs transformers imports it first: that resets its level."""
    leader = not under_launcher() or os.environ["RANK"] == "0"
    level = "DEBUG" if verbose else "INFO"
    logger.remove()
    logger.add(
        lambda message: tqdm.write(redacted(message), file=sys.stderr, end=""),
        level=level if leader else "ERROR",
        format="{time:HH:mm:ss} {level: <7} {message}",
        backtrace=False,
        diagnose=False,  # It would print the values of variables, which can hold a hub token.
    )
    if not (verbose and leader):
        logging.getLogger("transformers").setLevel(logging.ERROR)


# ---- stats.py --------------------------------------------------------------------------------------------------------
# The 95% interval of one run's speed.


# The only values of Student's t that a run needs, by degrees of freedom. The single file has no scipy to ask.
STUDENT_T_975 = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
STEPS_FOR_INTERVAL = 8


def interval_waves(steps: int) -> int:
    """The degrees of freedom of `rate_interval`."""
    waves = int(0.4 * steps ** (2 / 3))
    return min(max(waves, min(STUDENT_T_975)), max(STUDENT_T_975))


def interval_factor(steps: int) -> float:
    """How many standard errors `rate_interval` reaches on either side."""
    return STUDENT_T_975[interval_waves(steps)]


def rate_interval(tokens: Sequence[float], seconds: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for sum(tokens) / sum(seconds), or None from too few steps.

    The variance comes from the slowest cosine waves in the residuals (the equal-weighted cosine estimator of
    Lazarus, Lewis, Stock and Watson, 2018), so steps that are like their neighbours widen the interval.
    """
    steps = len(seconds)
    if steps < STEPS_FOR_INTERVAL:
        return None
    rate = sum(tokens) / sum(seconds)
    residuals = np.asarray(tokens) - rate * np.asarray(seconds)
    frequencies = np.arange(1, interval_waves(steps) + 1)
    cosines = np.cos(np.pi * np.outer(frequencies, np.arange(steps) + 0.5) / steps)
    standard_error = math.sqrt(2 * np.mean((cosines @ residuals) ** 2)) / sum(seconds)
    margin = interval_factor(steps) * standard_error
    return max(rate - margin, 0.0), rate + margin


# ---- summary.py ------------------------------------------------------------------------------------------------------
# The summary that a run prints. It reads only the result, so a stored one can be summarised too.


DATA_TEXT = "{rows:,} rows of column {column}, {rows_truncated:,} truncated, {rows_skipped:,} skipped"
UNLIKE_LENGTHS = 1.25  # By this factor, the timed documents are no longer like those of the epoch.


def summary(result: Result) -> str:
    options = Options(**result["config"])
    rows = [
        *config_file_rows(result.get("config_file")),
        *job_rows(result, options),
        *model_rows(result["model"]),
        *speed_rows(result, options),
        *memory_rows(result["memory"]),
        *spare_memory_rows(result, options),
    ]
    rows += cost_rows(result, options)
    if link := result["link"]:
        rows += link_rows(link, overlaps=not averages_after_backward(options))
    rows += compile_rows(result, options)
    rows += training_rows(result, options)
    if profile := result.get("profile"):
        rows += profile_rows(profile)
    if result["error"]:
        rows.append(("status", result["error"]))
    rows += [("warning", warning["message"]) for warning in result["warnings"]]
    return labelled(rows)


def config_file_rows(account: ConfigFileSection | None) -> list[tuple[str, str]]:
    if account is None:
        return []
    keys = dict.fromkeys(key for difference in account["not_reproduced"] for key in difference["keys"])
    rows = [
        ("config file", f"{account['path']} ({account['tool']}), of which {len(account['used'])} key(s) are used"),
        ("  no bearing", ", ".join(account["no_bearing"])),
        ("  overridden", ", ".join(map(flag_name, account["overridden"]))),
        ("  DIFFERS", f"the job differs from the file's in {', '.join(keys)}; the warnings say how" if keys else ""),
    ]
    return [(label, text) for label, text in rows if text]


def layout_text(result: Result, options: Options) -> str:
    layout = {
        "no GPU": options.device == "cpu",
        options.strategy: options.strategy != "auto",
        f"one SIMULATED rank of {options.simulate_world_size}": result.get("simulation"),
        f"shards of {options.shard_size}": options.shard_size,
        "no resharding": options.no_reshard_after_forward,
        f"{options.keep_gathered} block(s) kept gathered": options.keep_gathered,
        "CPU offload": options.cpu_offload,
    }
    return ", ".join([f"{options.devices} x {result['environment']['device_name']}", *those_that_apply(layout)])


def job_rows(result: Result, options: Options) -> Rows:
    model = result["model"]
    weights = "loaded weights" if options.load_weights else "random weights"
    length = f"up to {options.seq_length}" if options.var_seq_length else options.seq_length
    yield "model", f"{options.model} ({model['layers']} layers, {model['config_source']} config, {weights})"
    yield "recipe", recipe_text(options)
    yield "devices", layout_text(result, options)
    yield "step", f"{options.grad_acc_steps} x {options.mbs} row(s) of {length} tokens a rank"
    if options.packing:
        timed = timed_steps(result["steps"])
        filled = sum(step["tokens"] for step in timed) / sum(step["slots"] for step in timed)
        yield "", f"packed: {filled:.1%} of the slots are tokens"
    yield "data", DATA_TEXT.format(**result["data"]) if result["data"] else "random tokens"
    if load := result.get("expert_load"):
        spread = f"{load['median']:.1f} x the mean in the median layer, and {load['worst']:.1f} x in the worst"
        yield "expert load", f"the busiest expert gets {spread}"


def adapters_text(model: ModelSection) -> str:
    """The adapted layers, by their rank. A result of an earlier release has no ranks."""
    by_rank: dict[int | None, list[str]] = {}
    for name, count in model.get("adapted_layers", {}).items():
        rank = model.get("adapter_ranks", {}).get(name)
        by_rank.setdefault(rank, []).append(f"{count} x {name}")
    return "; ".join(", ".join(layers) + (f" at rank {rank}" if rank else "") for rank, layers in by_rank.items())


def model_rows(model: ModelSection) -> list[tuple[str, str]]:
    base = model["parameters_base"] or 1

    def shares(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} ({count / base:.0%})" for name, count in counts.items())

    counts = f"{base:,} base, {model['parameters_trainable']:,} trainable"
    if model.get("parameters_quantised"):
        counts += f", {model['parameters_quantised']:,} in {model.get('four_bit_type', 'NF4')}"
    rows = [
        ("LoRA on", adapters_text(model)),
        ("not on", shares(model.get("unadapted_parameters", {}))),
        ("idle towers", shares(model.get("idle_parameters", {}))),
        ("weights", model.get("weight_form")),
        ("parameters", counts + "\n"),  # The figures follow, after an empty line.
    ]
    return [(label, text) for label, text in rows if text]


def speed_rows(result: Result, options: Options) -> Rows:
    speed = result["throughput"]
    interval = f"no interval from fewer than {STEPS_FOR_INTERVAL} timed steps"
    if speed["ci95_low"] is not None:
        interval = f"95% interval {speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}"
    if result.get("simulation"):
        interval += "; communication is left out"
    yield "tokens/s/GPU", f"{speed['tokens_per_second_per_gpu']:,.0f} ({interval})"
    if options.devices > 1:
        yield "tokens/s", f"{speed['tokens_per_second_total']:,.0f} on all ranks together"
    median_ms = speed["step_median_seconds"] * 1e3
    p90_ms = speed["step_p90_seconds"] * 1e3
    yield "step time", f"median {median_ms:,.1f} ms, p90 {p90_ms:,.1f} ms"
    if waited := result["timing"].get("data_wait_seconds"):
        waited_ms = waited / len(timed_steps(result["steps"])) * 1e3
        yield "", f"{waited_ms:.2f} ms a step on the host, waiting for batches"
    yield "MFU", mfu_text(result, options)


def mfu_text(result: Result, options: Options) -> str:
    speed = result["throughput"]
    if speed["mfu"] is None:
        lacks_rate = options.device == "cuda" and str(speed["mfu_reason"]).startswith("no datasheet rate")
        remedy = "; give --peak-tflops" if lacks_rate and result["command"] else ""  # A trainer has no flags.
        return f"unknown: {speed['mfu_reason']}{remedy}"
    peak = f" of the {options.peak_tflops:g} TFLOP/s that were given" if options.peak_tflops else ""
    return f"{speed['mfu']:.1%}{peak}"


def cost_rows(result: Result, options: Options) -> Rows:
    if epoch := result.get("epoch"):
        yield from epoch_rows(epoch, options)
    if options.price:
        tokens_per_hour = 3600 * (result["throughput"]["tokens_per_second_per_gpu"] or 0)
        cost = cost_text(options.price * 1e6 / tokens_per_hour)
        yield "cost", f"{cost} for a million of the timed tokens, at {options.price:g} a GPU-hour"
    if energy := result.get("energy"):
        is_shared = any(warning["code"] == "gpu_shared" for warning in result["warnings"])
        yield "energy", energy_text(energy, is_shared)


def cost_text(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 0.1 else f"{cost:.2g}"


def time_and_cost_text(hours: float, cost: float | None) -> str:
    span = f"{hours:,.1f} hours"
    if hours < 1:
        span = f"{hours * 60:.1f} minutes" if hours >= 1 / 60 else f"{hours * 3600:.1f} s"
    return span if cost is None else f"{span}, at a cost of {cost_text(cost)}"


def epoch_rows(epoch: EpochSection, options: Options) -> Rows:
    if epoch["hours"] is None:
        yield "epoch", f"unknown: {epoch['reason']}"
        return
    size = f"{epoch['tokens']:,} tokens in {epoch['rows']:,} rows"
    if epoch["estimated"]:
        source = "of its first rows" if epoch["sampled_from_start"] else "rows"
        size = f"about {size}, by a sample of {epoch['sampled_rows']:,} {source}"
    yield "epoch", size
    devices = f"on {job_size(options)} device(s)"
    if options.simulate_world_size:
        devices += ", AT LEAST, since communication is left out"
    yield "", f"{time_and_cost_text(epoch['hours'], epoch['cost'])}, {devices}"
    if options.epochs not in (None, 1):
        yield "", f"{options.epochs:g} epochs: {time_and_cost_text(epoch['total_hours'], epoch['total_cost'])}"
    ratio = epoch["timed_length_ratio"]
    if (options.packing or options.var_seq_length) and max(ratio, 1 / ratio) > UNLIKE_LENGTHS:
        cause = f"the timed documents are {ratio:.2f} x as long as the epoch's"
        yield "", f"that is rough, since {cause}; shuffle the rows, or raise --max-steps"


def energy_text(energy: EnergySection, is_shared: bool) -> str:
    if energy["mean_watts"] is None:
        return f"unknown: {energy['reason']}"
    others = ", with all that shared them" if is_shared else ""
    power = f"a mean of {energy['mean_watts']:,.0f} W on {energy['cards']} card(s){others}"
    return f"{energy['joules_per_token']:.3g} J a token, at {power}"


def memory_rows(memory: MemorySection) -> Rows:
    peaks = f"host {size_text(memory['host_peak_bytes'] or 0)}"
    if memory["peak_allocated_bytes"] is not None:
        allocated = size_text(memory["peak_allocated_bytes"])
        reserved = size_text(memory["peak_reserved_bytes"] or 0)
        peaks = f"{allocated} allocated, {reserved} reserved; {peaks}"
    yield "peak memory", peaks
    parts = {key.removesuffix("_bytes"): size for key, size in memory["by_component"].items() if size is not None}
    yield "", ", ".join(f"{name} {size_text(size)}" for name, size in parts.items())
    if offloaded := memory.get("offloaded_bytes"):
        yield "", f"{size_text(offloaded)} of activations a micro-batch go to the host"


def spare_memory_rows(result: Result, options: Options) -> Rows:
    """Where the peak is not the least that the job needs."""
    if options.keep_gathered and shard_count(options) > 1:
        layers = result["model"]["layers"]
        kept = f"{len(kept_blocks(options, layers))} of {layers} blocks kept gathered"
        yield "", f"that includes {kept}; --keep-gathered 0 gives the lean run"
    if "keep_attention" in result.get("fast_extras", ()):
        yield "", "that includes attention's output, which --fast kept; --no-keep-attention gives the lean run"


def link_rows(link: LinkSection, overlaps: bool = True) -> list[tuple[str, str]]:
    spread = link["spread"] or {}
    slowest = min(link["ranks"], key=lambda rank: rank["matmul_flops_per_second"])["rank"]
    sent = f"each rank sends {size_text(link['bytes_per_step'])} a step, in {link['seconds_per_step'] * 1e3:,.1f} ms"
    hidden = "some" if overlaps else "none"
    spreads = f"time {spread['seconds']:.1%}, tokens {spread['tokens']:.1%}"
    return [
        ("links", wiring_text(link)),
        ("", f"{sent}: {link['share_of_step']:.0%} of the step, {hidden} of it behind compute"),
        ("rank spread", f"{spreads}, matmul rate {spread['matmul_flops_per_second']:.1%} (lowest on rank {slowest})"),
    ]


def compile_text(result: Result, options: Options) -> str:
    compiled = result["compile"]
    if options.jit_backend != "eager":
        text = f"{compiled['seconds']:.1f} s"
        if compiled["cache_hits"]:
            text += f" with {compiled['cache_hits']} cache hit(s)"
        if result["check"]:
            text += f" (first {result['check']['compile_seconds']:.1f} s, in the check)"
        return f"{text}, {compiled['graphs']} graph(s), run by {', '.join(compiled['executors'])}"
    if warmup := result["timing"].get("length_warmup_seconds"):
        return f"{warmup:.1f} s for a first pass at each length, which a real job also pays"
    if compiled["seconds"] and options.device == "cuda":
        return f"{compiled['seconds']:.1f} s, by Triton"
    return "none"


def compile_rows(result: Result, options: Options) -> Rows:
    if options.kernels == "fused":
        for change in result["model"].get("kernel_changes", []):
            yield "kernels", change
    yield "compile", compile_text(result, options)
    for fallback in result["compile"]["fallbacks"]:
        yield "fell back", fallback


def training_rows(result: Result, options: Options) -> Rows:
    timed = timed_steps(result["steps"])
    timing = result["timing"]
    yield "steps", f"{len(timed)} timed, {options.skip_iters} warm-up, after {timing['setup_seconds']:.1f} s of set-up"
    if resumed := result.get("resumed_from"):
        yield "resumed", resumed
    if saved := result.get("saved"):
        yield "saved", f"{saved[-1]} ({len(saved)} in all, in {timing['save_seconds']:.1f} s outside the timing)"
    if result.get("simulation"):
        yield "loss", "means nothing in a simulation"
    else:
        yield "loss", f"{result['steps'][0]['loss']:.4f} at the first step, {timed[-1]['loss']:.4f} at the last"
    if result["check"]:
        yield "check", f"passed: {check_text(result['check'])}"
    if options.fp8:
        yield "FP8", fp8_text(result)


def fp8_text(result: Result) -> str:
    share = result["model"]["parameters_fp8"] / (result["model"]["parameters_base"] or 1)
    cost = result["check"]["fp8"] if result["check"] else None
    if cost is None:
        return f"{share:.0%} of the base weights; add --check for the error against bfloat16"
    return (
        f"{share:.0%} of the base weights; over {cost['layers']} layers against stock bfloat16, the loss is "
        f"{cost['loss_error']:.2%} off, the median tensor {cost['median_tensor_error']:.1%} and the worst "
        f"{cost['worst_tensor_error']:.1%}"
    )


def profile_rows(profile: Json) -> list[tuple[str, str]]:
    rows = [("profile", f"{profile['steps']} more steps, in {profile['folder']}")]
    if "step_seconds" not in profile:
        return rows
    step = profile["step_seconds"]

    def shares(parts: Json) -> str:
        named = {key.removesuffix("_seconds").replace("_", " "): seconds for key, seconds in parts.items()}
        return ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in named.items())

    rows += [
        ("", f"{step * 1e3:,.1f} ms each, against {profile['unprofiled_step_seconds'] * 1e3:,.1f} ms unprofiled"),
        ("  by phase", shares(profile["phases"]) if profile["phases"] else "unknown: a CUDA graph is one launch"),
        ("  by work", shares(profile["device"])),
    ]
    if hidden := profile["communication_hidden_seconds"]:
        rows.append(("", f"communication hidden behind that work: {hidden / step:.1%}"))
    return rows + [("  hint", hint["message"]) for hint in profile["hints"]]


# ---- publish.py ------------------------------------------------------------------------------------------------------
# Hands a result over: the summary, --output and --report-to.


def thunder_lines(result: Result) -> list[str]:
    """The three lines that scripts read from Thunder's benchmark_peft.py. As there, a GB is 2**30 bytes."""
    milliseconds = 1000 * statistics.fmean(step["seconds"] for step in timed_steps(result["steps"]))
    memory = result["memory"]
    if memory["peak_allocated_bytes"] is None:
        peak = f"{(memory['host_peak_bytes'] or 0) / 2**30:.2f} GB (resident in host memory: this run has no GPU)"
    else:
        peak = f"{memory['peak_allocated_bytes'] / 2**30:.2f} GB"
    return [
        f"Average iteration time (after {result['config']['skip_iters']} warmup): {milliseconds:.2f} ms",
        f"Throughput (after warmup): {result['throughput']['tokens_per_second_total']:.2f} tokens/second",
        f"Maximum allocated memory: {peak}",
    ]


def set_figures_aside(result: Result, output: str | None) -> None:
    """A requeued job may end with no figures, and its --output may be all that holds those of an earlier start."""
    lacks_figures = result["throughput"]["tokens_per_second_per_gpu"] is None
    if not (lacks_figures and result["config"].get("resume") and output and Path(output).is_file()):
        return
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is no such result.
        earlier = Path(output).read_text(encoding="utf-8")
        if json.loads(earlier)["throughput"]["tokens_per_second_per_gpu"]:
            write_whole(Path(f"{output}.previous"), earlier)
            logger.warning(f"This run has no figures. The earlier ones are now in {output}.previous.")


def publish(result: Result, output: str | None) -> bool:
    """Write the result, and only then print the summary. False if the figures did not get where they were to go."""
    with real_stdout():
        set_figures_aside(result, output)
        delivered = write_json(result, output)
        if result["throughput"]["tokens_per_second_per_gpu"] is None:
            return delivered
        for line in thunder_lines(result):
            logger.opt(raw=True).info(f"{line}\n")
        if output is None:
            return print_somewhere(redacted(summary(result)) + "\n")
        print_beside(summary(result), output)
    return delivered


def would_replace_figures(result: Result, output: str | None) -> bool:
    """Whether this run found its job done, and --output is the result of the run that did the last of it."""
    found_job_done = result["status"] == "ok" and result["resumed_from"] and not result["steps"]
    if not found_job_done or output is None or not Path(output).is_file():
        return False
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is no such result.
        return result["resumed_from"] in json.loads(Path(output).read_bytes())["saved"]
    return False


def report_to_trackers(options: Options, result: Result) -> bool:
    """After the result is safe. Returns False if a tracker failed."""
    folder = Path(options.save_dir) if options.save_dir else None
    all_reported = True
    for name in options.report_to or ():
        try:
            with stdout_to_stderr():
                place = load_addon("trackers", "--report-to").report(name, redacted(strict(result)), folder)
            logger.info(f"Reported to {place}")
        except Exception as error:  # Their clients raise many kinds.
            all_reported = False
            logger.error(f"Cannot report to {name}: {first_line(error)}. The result above and --output are whole.")
    return all_reported


# ---- failures.py -----------------------------------------------------------------------------------------------------
# Turns an exception into a message, a result and an exit status, on one rank only.


HANDOVER = "PEFTBENCH_HANDOVER"  # Names the file in which a run tells `launch_ranks` how it ended.
KNOCK_ON_SECONDS = 3.0  # A lost connection or a SIGTERM may only follow from another rank's end, which reports first.
OUT_OF_MEMORY = (
    r"can't allocate memory|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|Cuda failure.*out of memory|Failed to CUDA (c|m)alloc"  # NCCL's.
)
LOST_CONNECTION = r"gloo/transport|Connection (closed|reset)|remote process exited"


def stems_from(error: BaseException, kinds: tuple[type[BaseException], ...], pattern: str) -> bool:
    return any(isinstance(cause, kinds) or re.search(pattern, str(cause)) for cause in causes(error))


def is_out_of_memory(error: BaseException) -> bool:
    return stems_from(error, (torch.OutOfMemoryError, MemoryError), OUT_OF_MEMORY)


def memory_advice(error: BaseException, report: Report) -> str:
    options = report.options
    detail = first_line(error)
    if options.device == "cuda" and not isinstance(error, MemoryError):
        total = torch.cuda.get_device_properties().total_memory
        detail = f"this run held {size_text(torch.cuda.max_memory_allocated())} of {size_text(total)}"
    remedies = memory_remedies(options, report.result["model"], report.phase)
    return f"Out of memory in {report.phase} ({detail}). {remedies}"


def with_known_remedy(error: BaseException, options: Options) -> BaseException:
    """An InputError in place of a library's or an add-on's error that the user can cure."""
    if any("InvalidCxxCompiler" in f"{type(cause)} {cause}" for cause in causes(error)):
        return InputError("No C++ compiler was found. Install g++ or set CXX, or use --jit-backend eager.")
    if type(error).__name__ == "CaptureError" and not is_out_of_memory(error):
        *_, root_cause = causes(error)
        remedy = "Spell out --fast, without --cuda-graphs" if options.fast else "Drop --cuda-graphs"
        return InputError(f"{error}: {first_line(root_cause)}. {remedy}.")
    return error


def record_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Put a failure into the result, and return its exit status."""
    error = with_known_remedy(error, report.options)
    if isinstance(error, KeyboardInterrupt):
        status, message = "interrupted", f"Interrupted in {report.phase}."
    elif is_out_of_memory(error):
        status, message = "oom", memory_advice(error, report)
    elif isinstance(error, (InputError, CompileError, RankFailure)):
        status, message = "error", str(error)
    else:
        status, message = "error", f"{type(error).__name__} in {report.phase}: {first_line(error)}."
    if world is not None and world.size > 1 and status != "interrupted":
        rank = error.rank if isinstance(error, RankFailure) else world.rank
        report.result["failed_rank"] = rank
        if rank is not None:
            message = f"Rank {rank}: {message}"
    report.end(status, message)
    report.result["memory"]["host_peak_bytes"] = host_peak_bytes()
    return 2 if status == "error" and isinstance(error, InputError) else EXIT_STATUS[status]


def log_failure(error: BaseException, status: int, report: Report) -> None:
    """With a traceback if nothing foresaw it, or with --verbose. The watchdog's findings have none to show."""
    unforeseen = status == 1 and not isinstance(error, CompileError)
    with_traceback = (unforeseen or report.options.verbose) and not isinstance(error, RankFailure)
    logger.opt(exception=error if with_traceback else None).error(report.result["error"])


@contextlib.contextmanager
def first_to_fail(world: World | None, witness: bool = False) -> Iterator[bool]:
    """True on one rank, which reports. The others wait for it, since torchrun kills every rank when one exits."""
    if world is None or world.store is None or world.size == 1:
        yield True
        return
    first = witness  # If the store is gone, it falls to the one witness.
    deadline = time.monotonic() + 20
    with contextlib.suppress(dist.DistError):
        first = world.store.add("failures", 1) == 1
        while not first and not world.store.check(["reported"]) and time.monotonic() < deadline:
            time.sleep(0.05)
    yield first
    if first:
        with contextlib.suppress(dist.DistError):
            world.store.set("reported", "yes")


def seconds_to_yield(error: BaseException, world: World | None) -> float:
    """How long this rank leaves the report to another, which may know the true cause."""
    if world is None or world.size == 1 or isinstance(error, RankFailure):
        return 0
    if isinstance(error, KeyboardInterrupt):  # If all ranks have the signal, the result belongs on rank 0's node.
        return KNOCK_ON_SECONDS if world.rank else KNOCK_ON_SECONDS / 6
    return KNOCK_ON_SECONDS if stems_from(error, (dist.DistError,), LOST_CONNECTION) else 0


def hand_over(status: int, unpublished: Result | None = None) -> None:
    """Tell `launch_ranks`, if it started this rank, how the run ended."""
    if file := os.environ.get(HANDOVER):
        Path(file).write_text(json.dumps({"status": status, "result": unpublished}))


def report_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Log a failure and write its result, unless another rank or thread came first. Returns the exit status."""
    from_watchdog = isinstance(error, RankFailure)
    time.sleep(seconds_to_yield(error, world))
    report = replace(report, result=report.result.copy())  # Two threads may be here at once.
    status = record_failure(error, report, world)
    with first_to_fail(world, witness=from_watchdog) as first:
        if not first:
            return status
        if HANDOVER in os.environ and isinstance(error, RankFailure) and error.died:
            hand_over(status, report.result)  # Only the launcher knows of what it died.
        else:
            log_failure(error, status, report)
            publish(report.result, report.options.output)
            hand_over(status)
    return status


def report_death(result: Result, exit_codes: dict[int, int]) -> int:
    """The launcher's report of a rank that died."""
    rank = result["failed_rank"] or 0
    result["status"] = "error"
    result["error"] = f"Rank {rank}: {death_text(exit_codes.get(rank))}"
    logger.error(result["error"])
    publish(result, result["config"]["output"])
    return 1


# ---- gpu_watch.py ----------------------------------------------------------------------------------------------------
# Watches the GPU while it is timed: whether it is shared or throttled, and the energy that it takes.


# nvidia-smi's bits for a clock held down by a fault. The power cap is absent: it is normal under full load.
THROTTLE_BITS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}
SHARED_BYTES = 2 * 2**30  # A container may hide other processes, but not their memory.


def nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it does not run."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def card_uuid(world: World) -> str | None:
    """How the driver knows this rank's GPU, whatever CUDA_VISIBLE_DEVICES says. None on a CPU."""
    return f"GPU-{torch.cuda.get_device_properties(world.device).uuid}" if world.on_gpu else None


@contextlib.contextmanager
def energy_meter(world: World) -> Iterator[Any]:
    """That of this rank's GPU. None on a CPU, and without the add-on, which the result then names."""
    meter = None
    if card := card_uuid(world):
        with contextlib.suppress(InputError):
            meter = load_addon("energy", "Measuring energy").Meter(card)
    with meter.connected() if meter else contextlib.nullcontext():
        yield meter


def foreign_gpu_bytes(world: World) -> int:
    """What others hold of the GPU, before the run takes any. With several ranks, NCCL's buffers would count."""
    if not world.on_gpu or world.size > 1:
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@contextlib.contextmanager
def sampling_throttle(card: list[str]) -> Iterator[list[int]]:
    """Yields a list, which holds the card's throttle bits of every half second once the block has ended."""
    samples: list[int] = []
    query = shlex.join(["nvidia-smi", *card, "--query-gpu=clocks_throttle_reasons.active", "--loop-ms=500"])
    script = f"trap '' INT; {query} & read line; kill $!; wait"  # It ends with its input, even if this rank is killed.
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=log, stderr=log):
            deadline = time.monotonic() + 2  # Keep its start-up out of the steps.
            while not os.fstat(log.fileno()).st_size and time.monotonic() < deadline:
                time.sleep(0.02)
            yield samples
        log.seek(0)
        samples += [int(text, 16) for text in re.findall(r"^0x[0-9a-fA-F]+$", log.read(), re.MULTILINE)]


def gpu_warnings(rank: int, shared: bool, samples: list[int]) -> Iterator[tuple[str, str]]:
    name = f"the GPU of rank {rank}"
    reasons = sorted({text for bit, text in THROTTLE_BITS.items() if any(bit & sample for sample in samples)})
    if shared:
        yield "gpu_shared", f"Another process uses {name}, which slows it. Pick a free one with CUDA_VISIBLE_DEVICES."
    if reasons:
        yield "gpu_throttled", f"Throttling ({', '.join(reasons)}) slowed {name}. Check its cooling and power supply."
    if not samples:
        yield "gpu_unwatched", "nvidia-smi gave no reading, so throttling would go unseen. Check that it runs."


@contextlib.contextmanager
def watch_gpu(world: World, foreign_bytes: int, report: Report) -> Iterator[None]:
    """Sample this rank's GPU through nvidia-smi while the block runs."""
    if world.device.type != "cuda":
        yield
        return
    card = [f"--id={card_uuid(world)}", "--format=csv,noheader,nounits"]
    processes = re.findall(r"^\d+$", nvidia_smi(*card, "--query-compute-apps=pid"), re.MULTILINE)
    with sampling_throttle(card) as samples:
        yield
    shared = len(processes) > 1 or foreign_bytes > SHARED_BYTES
    of_each_rank = world.gather(list(gpu_warnings(world.rank, shared, samples)))
    for code, message in itertools.chain(*of_each_rank):
        report.warn(code, message)


# ---- gpu_support.py --------------------------------------------------------------------------------------------------
# Whether torch can use this machine's GPUs, and whether they can run the job.


ADA = (8, 9)
OLDEST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
REINSTALL = "pip install --force-reinstall 'torch=={version}' --index-url https://download.pytorch.org/whl/{build}"


def reinstall_command(build: str) -> str:
    return REINSTALL.format(version=torch.__version__.partition("+")[0], build=build)


def gpus_are_hidden() -> bool:
    """On purpose, as by an empty CUDA_VISIBLE_DEVICES or by -1."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)


def cuda_start_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return first_line(error).partition(". Please")[0]
    return "torch gives no reason"


def why_gpu_is_unusable() -> str | None:
    """For a torch that sees no GPU: the cause and the remedy, or None if the driver shows none either."""
    if gpus_are_hidden():
        return None
    listing = nvidia_smi("--query-gpu=name,driver_version", "--format=csv,noheader")
    if "version mismatch" in listing:
        return "The NVIDIA driver that is loaded is not the one that is installed, so no GPU can be used. Reboot"
    gpu = re.search(r"^(.+), (\d+)[\d.]*$", listing, re.MULTILINE)
    if gpu is None:
        return None
    name, driver = gpu.groups()
    fault = f"torch {torch.__version__} cannot use this machine's {name}"
    if torch.version.cuda is None:
        build = "cu130" if int(driver) >= OLDEST_DRIVERS["13"] else "cu126"
        return f"{fault}: it is built without CUDA. Run `{reinstall_command(build)}`"
    needed = OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver) >= needed:
        return f"{fault}: {cuda_start_error()}. Check CUDA_VISIBLE_DEVICES and the driver"
    remedy = "Update the driver"
    if int(driver) >= OLDEST_DRIVERS["12"]:
        remedy += f", or run `{reinstall_command('cu126')}`"
    return f"{fault}: its CUDA {torch.version.cuda} needs driver {needed} or later, and this is {driver}. {remedy}"


def has_usable_gpu() -> bool:
    """Raises InputError for a GPU that torch cannot use, lest a CPU take its place unasked."""
    if torch.cuda.is_available():
        return True
    if reason := why_gpu_is_unusable():
        raise InputError(f"{reason}. To run on the CPU, give --device cpu.")
    return False


def require_gpu_count(options: Options) -> None:
    needed = ranks_here(options)
    seen = torch.cuda.device_count() if has_usable_gpu() else 0  # The count alone comes from the driver.
    if needed > seen:
        raise InputError(f"This run needs {needed} GPU(s) here, and torch sees {seen}. Use fewer, or --device cpu.")


def oldest_capability(options: Options) -> tuple[int, int]:
    """Among this node's ranks, so that they all choose alike."""
    return min(torch.cuda.get_device_capability(index) for index in range(ranks_here(options)))


def smallest_card_bytes(options: Options) -> int:
    """Among this node's ranks."""
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(ranks_here(options)))


def is_before_ampere(options: Options) -> bool:
    """Then there is no arithmetic in bfloat16, and no flash attention. AMD's cards are numbered in another way."""
    return not torch.version.hip and oldest_capability(options) < AMPERE


def is_built_for(capability: tuple[int, int]) -> bool:
    """A card runs machine code of its own major version, and PTX of its own version or any earlier one."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in builds:
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return not builds


def require_capable_gpus(options: Options) -> None:
    """For options whose dtypes are resolved."""
    capability = oldest_capability(options)
    card = "sm_{}{}".format(*capability)
    if not is_built_for(capability):
        command = reinstall_command("cu126" if capability < AMPERE else "cu130")
        raise InputError(f"torch {torch.__version__} has no kernels for this GPU, which is {card}. Run `{command}`.")
    if options.fp8 and capability < ADA:
        raise InputError("--fp8 needs an Ada, Hopper or later GPU. Drop it.")
    if is_before_ampere(options):
        for flag, remedy in ampere_flags(options).items():
            raise InputError(f"{flag} needs an Ampere or later GPU (sm_80), and this one is {card}. {remedy}.")


def warn_about_emulation(options: Options, report: Report) -> None:
    if options.device == "cuda" and "bfloat16" in (options.dtype, options.adapter_dtype) and is_before_ampere(options):
        report.warn(
            "bfloat16_emulated",
            "This GPU has no arithmetic in bfloat16, so torch emulates it. That saves memory, and may be slower than "
            "--dtype float32.",
        )


# ---- spare_memory.py -------------------------------------------------------------------------------------------------
# What --fast adds to the fused kernels where memory is spare: gathered blocks, and attention's output.


SURE_SHARE = 0.85  # Of a card's memory. The rest is for the allocator's gaps and a CUDA graph's own pool,
SURE_RESERVE_BYTES = 2 * 2**30  # as this is for CUDA and NCCL.
# Generous counts of the tensors that exist at once in a block's backward pass, by their width.
STREAM_TENSORS = 16
MLP_TENSORS = 6
ROUTED_TENSORS = 4  # As wide as the stream, for each expert of a token.
STATE_BYTES = 16  # For a trained element: its gradient, Adam's moments and a copy to reduce, all as if in float32.
DECODED_BLOCKS = 4  # A 4-bit block, once it is decoded.
HEAD_BYTES = 2**31  # The logits of one chunk.
# Whoever checkpoints wants a low peak. So attention's output may raise it by a share of what the weights and the
# blocks' inputs take, or by a small amount if that is more.
ATTENTION_SHARE = 0.2
SMALL_BYTES = 3 * 2**30


def held_bytes(groups: list[list[Tensor]], options: Options) -> int:
    """A bound on all that a rank holds at any length of row. `groups` are those of `weight_groups`."""
    weights = list(itertools.chain(*groups))
    rest, *blocks = map(tensor_bytes, groups)
    total = tensor_bytes(weights) // shard_count(options) + kept_bytes(groups, options) + HEAD_BYTES
    total += STATE_BYTES * sum(weight.numel() for weight in weights if weight.requires_grad)
    if options.method == "qlora" or options.fp8:
        total += DECODED_BLOCKS * max(blocks)
    if options.no_reshard_after_forward:
        total += tensor_bytes(weights)
    if shard_count(options) > 1:
        total += 2 * rest + (options.prefetch + 2) * max(blocks)
    return total


def attention_bytes(text: Config) -> list[int]:
    """For each block, what it keeps of a token's softmax attention: a bfloat16 output and float32 log sums."""
    sizes = [layer.num_attention_heads * (2 * head_size_of(layer) + 4) for layer in text.per_layer_config]
    kinds = getattr(text, "layer_types", None) or [None] * len(sizes)
    return [0 if kind == "linear_attention" else size for size, kind in zip(sizes, kinds, strict=True)]


def bytes_a_token(text: Config) -> int:
    """A bound on the activations in bfloat16, where each block keeps only its input."""
    kept = 0
    working = 0
    for layer in text.per_layer_config:
        attention_width = layer.num_attention_heads * head_size_of(layer)
        kept += layer.hidden_size
        dense_width = getattr(layer, "intermediate_size", 0) + getattr(layer, "shared_expert_intermediate_size", 0)
        expert_width = getattr(layer, "moe_intermediate_size", None) or dense_width
        an_expert = MLP_TENSORS * expert_width + ROUTED_TENSORS * layer.hidden_size
        stream = STREAM_TENSORS * max(layer.hidden_size, attention_width)
        working = max(working, stream + MLP_TENSORS * dense_width + (active_experts(text) or 0) * an_expert)
    return 2 * (kept + working)


def most_bytes_keeping_attention(model: Any, options: Options) -> int:
    """A bound on the peak of a checkpointed, fused step with --keep-attention. `model` may be on the meta device."""
    text = model.config.get_text_config()
    kept = sum(keeping_attention(attention_bytes(text), options))
    activations = options.mbs * options.seq_length * (bytes_a_token(text) + kept)
    return held_bytes(weight_groups(model), options) + activations


def blocks_to_keep_attention(model: Any, options: Options) -> int | None:
    """None for all. It goes by the unsharded model and by no card, so that a job does the same work on any GPUs."""
    text = model.config.get_text_config()
    tokens = options.mbs * options.seq_length
    inputs = tokens * sum(2 * layer.hidden_size for layer in text.per_layer_config)
    weights = sum(map(tensor_bytes, weight_groups(model)))
    budget = max(ATTENTION_SHARE * (weights + inputs), SMALL_BYTES)
    *earlier, _ = attention_bytes(text)  # The last block's is there at the peak anyway.
    affordable = sum(tokens * total <= budget for total in itertools.accumulate(reversed(earlier)))
    return None if affordable == len(earlier) else affordable + 1


def has_long_rows(options: Options) -> bool:
    """Long enough that attention is worth keeping under a checkpoint."""
    return options.seq_length >= (LONG_ROW_IN_A_GRAPH if options.cuda_graphs else LONG_ROW)


def gains_by_keeping_attention(options: Options) -> bool:
    """With offloading, or a number of blocks to checkpoint, the user has already decided what the memory is for."""
    is_decided = options.activation_offload or options.cpu_offload or options.checkpoint_blocks
    return options.gradient_checkpointing and has_long_rows(options) and not is_decided


@dataclass(frozen=True)
class Extras:
    """Those of FAST_EXTRAS that are left to --fast. Which it takes depends on the layout, the batch and the card."""

    names: tuple[str, ...] = ()
    model: Any = None  # On the meta device.

    def taken_from(self, options: Options) -> Options:
        """The lean job."""
        return altered(options, **{name: getattr(Options, name) for name in self.names})

    def added_to(self, options: Options, card_bytes: float) -> Options:
        options = self.taken_from(options)
        if "keep_attention" in self.names and gains_by_keeping_attention(options):
            room = SURE_SHARE * card_bytes - SURE_RESERVE_BYTES
            blocks = blocks_to_keep_attention(self.model, options)
            keeping = altered(options, keep_attention=True, keep_attention_blocks=blocks)
            if most_bytes_keeping_attention(self.model, keeping) <= room:
                options = keeping
        if "keep_gathered" in self.names and could_keep_gathered(options):
            options.keep_gathered = "auto"
        return options


# ---- fast.py ---------------------------------------------------------------------------------------------------------
# What --fast chooses, once the machine and the model are known.


UNSHARED_CARD = 0.9  # The share of its memory that is free, at the least.
EXTRA_NOTES = {
    "keep_attention": "--fast keeps attention's output, since the rows are long and it fits. "
    "--no-keep-attention saves that memory.",
    "keep_attention_blocks": "It does so in only some blocks, to leave checkpointing most of its saving. "
    "--keep-attention keeps it in all, which is faster.",
    "keep_gathered": "--fast keeps as many blocks gathered as fit, which a trial step shows first. "
    "--keep-gathered 0 saves that memory.",
}


def recipe_given(argv: Sequence[str]) -> dict[str, str]:
    """Those of --fast's choices that the command line makes itself, even if it gives a default."""
    given = given_flags(build_parser(), argv)
    return {name: given[name].lower() for name in FAST_OVERRIDES if given.get(name)}


def why_not_fused(options: Options, any_gpu: bool) -> str | None:
    """As far as the flags and the card can tell."""
    if options.device != "cuda":
        return "they need a GPU"
    if options.method == "full" or options.forward_only:
        return "they are for training adapters"
    if options.dtype != "bfloat16":
        return f"they are tuned for bfloat16, and this job is in {options.dtype}"
    if not any_gpu and (torch.version.hip or is_before_ampere(options)):
        return "they need an Ampere or later NVIDIA GPU"
    return None


def as_given(options: Options) -> tuple[Options, Extras]:
    """Less a flag that only the fused kernels would read."""
    return altered(options, no_hopper_matmuls=options.no_hopper_matmuls and options.kernels == "fused"), Extras()


def without_fused_kernels(options: Options, reason: str) -> tuple[Options, Extras]:
    logger.info(f"--fast takes no fused kernels: {reason}.")
    return as_given(options)


def has_usual_attention(model: Any, options: Options) -> bool:
    """For a model that the fused kernels suit."""
    known_attention = options.attn_implementation == "sdpa" or load_addon("fused", "--fast").has_sinks(model)
    return known_attention and options.sdpa_backend == "auto"


def suits_cuda_graph(model: Any, options: Options) -> bool:
    """For a model that the fused kernels suit."""
    if not has_usual_attention(model, options) or why_no_graph(options):
        return False
    return load_addon("cuda_graph", "--cuda-graphs").is_known_to_record(model, options.seq_length)


def has_linear_memory(model: Any, options: Options) -> bool:
    """Whether no tensor holds every pair of tokens, as the mask that goes with a router loss does."""
    has_router_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    return has_usual_attention(model, options) and not has_router_loss


def extras_left(given: Json, model: Any, can_bound_memory: bool) -> Extras:
    """Those that the command line neither gives nor turns off."""
    possible = FAST_EXTRAS if can_bound_memory else ("keep_gathered",)
    return Extras(tuple(name for name in possible if name not in given), model)


def choose_lean(options: Options, argv: Sequence[str], any_gpu: bool = False) -> tuple[Options, Extras]:
    """The fused kernels where they are installed and suit, and no given flag chooses otherwise; and what may follow."""
    if recipe_given(argv) not in ({}, {"kernels": "fused"}):
        return as_given(options)
    if reason := why_not_fused(options, any_gpu):
        return without_fused_kernels(options, reason)
    try:
        fused = load_addon("fused", "The fastest recipe")
    except InputError as error:
        logger.info(str(error))
        return as_given(options)
    config, _ = load_config(options)
    model = quantised(build_meta_model(config, options), options)
    obstacles = "; ".join(fused.obstacles(model))
    given = given_flags(build_parser(), argv)
    if not obstacles:
        chooses_graph = "cuda_graphs" not in given and suits_cuda_graph(model, options)
        lean = altered(options, **FUSED_RECIPE, cuda_graphs=options.cuda_graphs or chooses_graph)
        return lean, extras_left(given, model, can_bound_memory=has_linear_memory(model, options))
    if fused.spares_a_merge(model):
        logger.info(f"--fast takes the fused kernels for the experts' sake, and no CUDA graph: {obstacles}.")
        return altered(options, **FUSED_RECIPE), extras_left(given, model, can_bound_memory=False)
    return without_fused_kernels(options, obstacles)


def choose_fast(options: Options, argv: Sequence[str], any_gpu: bool = False) -> Options:
    """Spell --fast out. With `any_gpu` the card's memory is unknown, so attention's output is not kept."""
    lean, extras = choose_lean(options, argv, any_gpu)
    card_matters = "keep_attention" in extras.names and gains_by_keeping_attention(lean)
    return extras.added_to(lean, smallest_card_bytes(lean) if card_matters and not any_gpu else 0)


def announce_fast(given: Options, chosen: Options, report: Report) -> None:
    extras = [name for name in FAST_EXTRAS if getattr(chosen, name) != getattr(given, name)]
    report.result["fast_extras"] = extras
    logger.info(f"--fast expands to: {shlex.join(recipe_flags(chosen))}")
    for name in extras:
        logger.info(EXTRA_NOTES[name])


def shares_its_card(world: World) -> bool:
    if not world.on_gpu:
        return False
    free, total = torch.cuda.mem_get_info(world.device)
    return free < UNSHARED_CARD * total


def agree_on_attention(options: Options, world: World, report: Report) -> None:
    """Each node has chosen by its own cards. Every rank calls this, whatever its flags."""
    all_keep_it = all(world.gather(options.keep_attention and not shares_its_card(world)))
    if "keep_attention" in report.result["fast_extras"] and not all_keep_it:
        logger.info(
            "--fast drops --keep-attention, since a card is too small for it, or another process holds memory there."
        )
        for name in {"keep_attention", "keep_attention_blocks"}.intersection(report.result["fast_extras"]):
            setattr(options, name, getattr(Options, name))
            report.result["fast_extras"].remove(name)
        report.result["command"] = repeat_command(options)


# ---- hardware.py -----------------------------------------------------------------------------------------------------
# The GPUs that MFU and `peftbench plan` know.


PCIE3, PCIE4, PCIE5 = 13, 26, 53  # GB/s one way, on 16 lanes. The last was measured, and each doubles the one before.


@dataclass(frozen=True)
class Gpu:
    device_name: str  # As CUDA gives it.
    memory_gib: float  # What a process can have, which is less than the name says.
    link_speed: float  # GB/s: an assumed bus bandwidth inside a node, about 80% of NVLink's one way or 60% of PCIe's.
    bfloat16_tflops: float = 0  # Dense and summed in float32, from the datasheet. Before Ampere, that of float16.
    float32_tflops: float = 0  # Without TF32.
    same_rates: tuple[str, ...] = ()  # The names of other cards that have these two rates.
    memory_speed: float = 0  # GB/s, from the datasheet.
    host_speed: float = PCIE4

    @property
    def is_before_ampere(self) -> bool:
        return self.device_name.startswith("Tesla")

    @property
    def is_amd(self) -> bool:
        return self.device_name.startswith("AMD")

    @property
    def has_fp8(self) -> bool:
        """In the format that --fp8 uses, which the MI300X lacks."""
        is_ampere = re.search(r" A\d|3090", self.device_name)
        return not (is_ampere or self.is_before_ampere or self.is_amd)

    def rate(self, dtype: str) -> float | None:
        """Dense FLOP/s, or None where the card only emulates that dtype."""
        if dtype == "bfloat16" and self.is_before_ampere:
            return None
        return (self.float32_tflops if dtype == "float32" else self.bfloat16_tflops) * 1e12


OTHER_GH200 = ("NVIDIA GH200 120GB", "NVIDIA GH200 144G HBM3e")
GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 79.2, 360, 989.4, 66.9, ("NVIDIA H100",), 3350, PCIE5),
    # A bridge joins only pairs of these.
    "h100-nvl": Gpu("NVIDIA H100 NVL", 93.1, 40, 835.5, 60.0, ("NVIDIA H200 NVL",), 3900, PCIE5),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 79.2, 40, 756.0, 51.2, ("NVIDIA H800 PCIe",), 2000, PCIE5),
    "h200": Gpu("NVIDIA H200", 139.7, 360, 989.4, 66.9, (), 4800, PCIE5),
    "h800": Gpu("NVIDIA H800", 79.1, 160, 989.4, 66.9, (), 3350, PCIE5),
    "h20": Gpu("NVIDIA H20", 95.0, 360, 148.0, 44.0, (), 4000, PCIE5),
    "gh200": Gpu("NVIDIA GH200 480GB", 94.5, 40, 989.4, 66.9, OTHER_GH200, 4000, PCIE5),
    "b200": Gpu("NVIDIA B200", 178.3, 720, 2250.0, 75.0, (), 7700, PCIE5),
    "b300": Gpu("NVIDIA B300 SXM6 AC", 267.7, 720, 2250.0, 75.0, ("NVIDIA B300",), 8000, PCIE5),
    "gb200": Gpu("NVIDIA GB200", 184.0, 720, 2500.0, 80.0, (), 8000, PCIE5),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 79.2, 240, 312.0, 19.5, (), 2039),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 39.4, 240, 312.0, 19.5, (), 1555),
    "a100-pcie": Gpu("NVIDIA A100 80GB PCIe", 79.2, 20, 312.0, 19.5, ("NVIDIA A100-PCIE-40GB",), 1935),
    "a800": Gpu("NVIDIA A800-SXM4-80GB", 79.2, 160, 312.0, 19.5, ("NVIDIA A800 80GB PCIe",), 2039),
    "l40s": Gpu("NVIDIA L40S", 44.4, 20, 362.05, 91.6, (), 864),
    "l40": Gpu("NVIDIA L40", 44.4, 20, 181.05, 90.5, (), 864),
    "l4": Gpu("NVIDIA L4", 22.0, 20, 121.0, 30.3, (), 300),
    "a40": Gpu("NVIDIA A40", 44.3, 20, 149.7, 37.4, (), 696),
    "a10": Gpu("NVIDIA A10", 22.0, 20, 125.0, 31.2, (), 600),
    "a10g": Gpu("NVIDIA A10G", 22.0, 20, 70.0, 35.0, (), 600),
    "a6000": Gpu("NVIDIA RTX A6000", 47.4, 20, 154.8, 38.7, (), 768),
    "rtx6000-ada": Gpu("NVIDIA RTX 6000 Ada Generation", 47.4, 20, 364.2, 91.1, (), 960),
    "rtx-pro-6000": Gpu("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 95.0, 40, 503.8, 126.0, (), 1792, PCIE5),
    "v100": Gpu("Tesla V100-SXM2-32GB", 31.7, 120, 125.0, 15.7, ("Tesla V100-SXM2-16GB",), 900, PCIE3),
    "t4": Gpu("Tesla T4", 14.6, 10, 65.0, 8.1, (), 320, PCIE3),
    "mi300x": Gpu("AMD Instinct MI300X", 191.5, 300, 1307.4, 163.4, (), 5300, PCIE5),
    # These have no peer access, so data goes through host memory.
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", 31.4, 16, 209.5, 104.8, (), 1792, PCIE5),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 23.5, 8, 165.2, 82.6, (), 1008),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 23.6, 8, 71.0, 35.6, (), 936),
}


def kind_of(device_name: str) -> str | None:
    """The key of the GPU that has this device's rates. Hyphens in its name count as spaces."""
    for kind, gpu in GPUS.items():
        names = [name.replace("-", " ") for name in (gpu.device_name, *gpu.same_rates)]
        if device_name.replace("-", " ") in names:
            return kind
    return None


def datasheet_rate(device_name: str, dtype: str) -> float | None:
    """Dense FLOP/s, or None for a device that is not in the table or only emulates that dtype."""
    kind = kind_of(device_name)
    return GPUS[kind].rate(dtype) if kind else None


# ---- saving.py -------------------------------------------------------------------------------------------------------
# --save-dir and --resume: where the checkpoint add-on joins a run.


@contextlib.contextmanager
def holding_save_dir(options: Options, world: World, report: Report) -> Iterator[None]:
    """Keeps other runs out of --save-dir. No rank looks into it before rank 0 has the lock."""
    with contextlib.ExitStack() as stack:
        if options.save_dir:
            checkpoints = load_addon("checkpoint", "--save-dir")
            if world.rank == 0:
                with addon_errors(checkpoints.CheckpointError):
                    stack.enter_context(checkpoints.locked(Path(options.save_dir), report.warn))
            world.synchronize()
        yield


def resumed_data(plan: Plan, world: World, report: Report) -> Data:
    """The data from where --resume left off, if it is given. Refuses what cannot be resumed or saved."""
    options = plan.options
    checkpoints = load_addon("checkpoint", "--save-dir" if options.save_dir else "--resume")
    sources = plan.checkpoint or {}
    sampled = stored_weights({name: sources[name] for name in checkpoints.one_of_each(sources)})
    settings = plan.config.get_text_config().to_dict()
    report.job = checkpoints.identify_job(options, report.result, settings, (whole for _, whole in sampled))
    report.job |= four_bit_label(plan.config, options, report.result["model"])
    if plan.draws_on_rank_0 and not options.load_weights and options.method != "full":
        report.job["random weights drawn on"] = world.gather(device_name(world.device))[0]
    with addon_errors(checkpoints.CheckpointError):
        resumes = options.resume and not checkpoints.starts_afresh(options)
        saved = checkpoints.find_start(options, report.job, report.warn) if resumes else None
        first_step = saved.step if saved else 0
        first_row = saved.position["rows"] if saved else 0
        if len(set(world.gather(first_step))) > 1:
            raise InputError(
                f"The nodes find different steps in --resume {options.resume}. Use a folder that all share."
            )
        if options.save_dir:
            checkpoints.require_writable(Path(options.save_dir), first_step)
    data = load_data(plan.config, options, report, first_step, first_row)
    if saved:
        data = replace(data, resumed_from=saved.path)
        report.result["resumed_from"] = str(saved.path)
        report.result["command"] = repeat_command(altered(options, resume=str(saved.path)))
        checkpoints.compare_position(saved, checkpoints.position(options, first_row, data.tokens(0)), report.warn)
    elif options.resume:
        logger.info(f"{options.resume} holds no step yet, so this run starts afresh.")
        report.result["command"] = repeat_command(altered(options, resume=None))
    if options.save_dir:
        warn_about_saving_random(options, report)
    return data


def warn_about_saving_random(options: Options, report: Report) -> None:
    if not options.dataset:
        report.warn("saving_random", "The tokens are random, so what is saved serves only --resume. Add --dataset.")
    elif not options.load_weights and options.method != "full":
        message = "The weights are random, so what is saved serves only --resume. Add --load-weights."
        report.warn("saving_random", message)


def state_of_rule(trainer: Trainer) -> dict[str, Tensor]:
    return {} if trainer.update_rule is None else trainer.update_rule.state()


def resume_training(path: Path, trainer: Trainer, optimizer: Any, world: World) -> None:
    checkpoints = load_addon("checkpoint", "--resume")
    trainer.reshard()
    with addon_errors(checkpoints.CheckpointError):
        saved = checkpoints.newest(path)
        exact = checkpoints.load(saved, trainer.model, optimizer, world.device, world.hosts, state_of_rule(trainer))
    if not exact:
        logger.info("The ranks or devices are not those that saved, so any dropout draws other masks.")


def save(trainer: Trainer, optimizer: Any, data: Data, step: int, world: World, report: Report) -> InputError | None:
    """Write a checkpoint, and leave neither its memory nor a gather of the base to the steps that follow.

    A failure is returned, so that the run can still give the figures of the steps so far.
    """
    report.enter("saving")
    options = data.options
    start = time.perf_counter()
    checkpoints = load_addon("checkpoint", "--save-dir")
    folder = Path(str(options.save_dir))
    position = checkpoints.position(options, data.rows(step).start, data.tokens(0))
    trainer.reshard()
    try:
        path = checkpoints.save(
            folder,
            step,
            trainer.model,
            optimizer,
            report.job,
            position,
            world.device,
            world.hosts,
            state_of_rule(trainer),
        )
    except checkpoints.CheckpointError as error:  # Every rank has it.
        return InputError(str(error))
    report.result["saved"].append(str(path))
    if keeps_base(options):
        for module in (*find_blocks(trainer.model), trainer.model):
            cast(FSDPModule, module).unshard()
    forget_peaks(world.device, release=False)
    timing = report.result["timing"]
    timing["save_seconds"] = timing.get("save_seconds", 0) + time.perf_counter() - start
    return None


# ---- measure.py ------------------------------------------------------------------------------------------------------
# Runs the warm-up steps and the timed steps, in stretches with the saves between them.


class Stretch(NamedTuple):
    """Steps that run with no sync between them."""

    numbers: range
    timed: bool
    then_save: bool


@dataclass
class Measurement:
    """What the steps showed. All but `steps` is this rank's own, and is about the timed steps."""

    steps: list[StepRecord] = field(default_factory=list)  # Of all ranks, warm-up included.
    interrupted: bool = False
    failed_save: InputError | None = None
    device_seconds: float = 0.0
    wall_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    tokens: int = 0
    memories: list[MemorySection] = field(default_factory=list)  # After each timed stretch.
    spare_bytes: int = 0
    setup_peak_bytes: int | None = None
    forgotten_peaks: Counter[str] = field(default_factory=Counter)  # By saves during the warm-up.
    recompiles: int = 0
    meter: Any = None  # Of energy.

    @property
    def ran_to_the_end(self) -> bool:
        return not self.interrupted and self.failed_save is None

    def add_timed(self, steps: list[Step], start: Any, wall_seconds: float, loop: Loop) -> None:
        self.device_seconds += seconds_between(start, steps[-1].end)
        self.wall_seconds += wall_seconds
        self.data_wait_seconds += sum(step.data_seconds for step in steps)
        self.tokens += sum(sum(step.lengths) for step in steps)
        on_gpu = loop.world.on_gpu
        self.memories.append(memory_figures(loop.trainer, loop.optimizer, on_gpu, self.setup_peak_bytes, loop.graph))
        self.spare_bytes = spare_bytes(loop.world)

    def keep_peaks(self, device: torch.device) -> None:
        self.forgotten_peaks |= Counter(setup_peak_bytes=take_peak(device) or 0, host_peak_bytes=host_peak_bytes())


def stretches(options: Options, first_step: int) -> Iterator[Stretch]:
    """One at a time, since a long run may save after every step."""
    first_timed = first_step + options.skip_iters
    save_every = options.save_every or options.max_steps
    begin = first_step
    while begin < options.max_steps:
        next_save = min((begin // save_every + 1) * save_every, options.max_steps)
        timed = begin >= first_timed
        end = next_save if timed else min(next_save, first_timed)
        yield Stretch(range(begin, end), timed, then_save=bool(options.save_dir) and end == next_save)
        begin = end


def start_training(trainer: Trainer, data: Data, world: World, report: Report) -> Loop:
    options = data.options
    if options.nvtx:
        trainer = replace(trainer, span=torch.cuda.nvtx.range)
    loop = Loop.start(trainer, data, world)
    if world.size > 1:
        trainer.model.register_forward_hook(lambda *_: setattr(report, "passes", report.passes + 1))
    purpose = f"dropout {world.rank} from {data.first_step}" if data.resumed_from else f"dropout {world.rank}"
    torch.manual_seed(seed_for(options.seed, purpose))
    if data.resumed_from:
        report.enter("resuming")
        resume_training(data.resumed_from, trainer, loop.optimizer, world)
    return loop


def take_steps(trainer: Trainer, data: Data, world: World, report: Report) -> Measurement:
    """The steps go into the result stretch by stretch, so that a later failure leaves them there."""
    options = data.options
    with STOP.at_once():
        loop = start_training(trainer, data, world, report)
    measurement = Measurement()
    report.result["steps"] = measurement.steps
    compilations = None  # When the timed steps began.
    bar = tqdm(initial=data.first_step, total=options.max_steps, unit="step", disable=True if world.rank else None)

    def step_once(step_number: int) -> Step:
        step = loop.step(step_number, fetch)
        bar.update()
        return step

    with (
        bar,
        prefetching(data, world) as fetch,
        energy_meter(world) as measurement.meter,
        contextlib.ExitStack() as nsight_range,
    ):
        for stretch in stretches(options, data.first_step):
            report.enter("the timed steps" if stretch.timed else "the warm-up steps")
            if stretch.timed and compilations is None:
                compilations = trainer.compiler.compilations()
                measurement.setup_peak_bytes = take_peak(world.device)
                if options.nvtx:
                    nsight_range.enter_context(torch.cuda.profiler.profile())
            run_stretch(stretch, step_once, loop, measurement, report)
            if not measurement.ran_to_the_end:
                break
    if compilations is not None:
        measurement.recompiles = trainer.compiler.compilations() - compilations
    has_work_left = data.first_step + len(measurement.steps) < options.max_steps or options.profile
    if measurement.interrupted and (has_work_left or not options.save_dir):  # A requeue would find a saved job done.
        report.end("interrupted", f"Interrupted after {len(measurement.steps)} steps.")
    return measurement


def run_stretch(
    stretch: Stretch, step_once: Callable[[int], Step], loop: Loop, measurement: Measurement, report: Report
) -> None:
    """Its steps, then their figures, then its save. With --save-dir, an interrupted stretch is saved too."""
    options = loop.data.options
    world = loop.world
    begin = stretch.numbers.start
    saving = bool(options.save_dir)
    meter = measurement.meter if stretch.timed else None
    if stretch.timed and world.on_gpu:
        world.synchronize()  # No card's energy may include a wait for another rank.
    if meter:
        meter.begin_stretch()
    steps, start, wall_seconds, interrupted = run_steps(step_once, stretch.numbers, world, whole_steps=saving)
    if meter:
        meter.end_stretch(wall_seconds)
    measurement.steps += merge_ranks(steps, start, begin, world, options, loop.data.first_step)
    measurement.interrupted = interrupted or asked_to_stop(world)
    if not steps:
        return
    if stretch.timed:
        measurement.add_timed(steps, start, wall_seconds, loop)
    elif stretch.then_save:
        measurement.keep_peaks(world.device)
    if stretch.then_save or (saving and measurement.interrupted):
        measurement.failed_save = save(loop.trainer, loop.optimizer, loop.data, begin + len(steps), world, report)
        measurement.interrupted |= asked_to_stop(world)


def merge_ranks(
    steps: list[Step], start: Any, first: int, world: World, options: Options, resumed_at: int = 0
) -> list[StepRecord]:
    """The result's steps, from every rank's. A step ends when its slowest rank does."""
    on_host = [
        replace(step, loss=float(step.loss), grad_norm=float(step.grad_norm), end=seconds_between(start, step.end))
        for step in steps
    ]
    records: list[StepRecord] = []
    previous_end = 0.0
    for step_number, parts in enumerate(zip(*world.gather(on_host), strict=True), first):
        end = max(part.end for part in parts)
        one_replica = parts[: shard_count(options)]
        records.append({
            "step": step_number,
            "warmup": step_number < resumed_at + options.skip_iters,
            "seconds": end - previous_end,
            "slots": sum(part.slots for part in parts),
            "tokens": sum(sum(part.lengths) for part in parts),
            "targets": sum(part.targets for part in parts),
            "loss": sum(part.loss for part in parts),
            "grad_norm": None if options.forward_only else math.hypot(*(part.grad_norm for part in one_replica)),
        })  # fmt: skip
        previous_end = end
    return records


def memory_figures(
    trainer: Trainer, optimizer: Any, on_gpu: bool, setup_peak: int | None, graph: Any = None
) -> MemorySection:
    """This rank's peaks since the timed steps began, and what they consist of."""

    def on_device(tensors: Iterable[Tensor]) -> int:
        return tensor_bytes(tensor for tensor in tensors if local(tensor).is_cuda or not on_gpu)

    def whole_bytes() -> int:
        return tensor_bytes(weight for weight in trainer.model.parameters() if not isinstance(weight, DTensor))

    before_resharding = whole_bytes()
    trainer.reshard()
    gathered = before_resharding - whole_bytes()  # What FSDP2 keeps whole between steps, beside the shards.
    weights = on_device([*trainer.model.parameters(), *trainer.model.buffers()]) + gathered
    gradients = states = paged = 0
    if optimizer is not None:
        gradients = on_device(trainer.trainable().values())
        tensors = {id(tensor): tensor for state in optimizer.state.values() for tensor in state.values()}.values()
        # bitsandbytes' paged state is on the GPU while there is room. torch takes it for host memory.
        paged = tensor_bytes(tensor for tensor in tensors if getattr(tensor, "is_paged", False))
        states = on_device(tensor for tensor in tensors if not getattr(tensor, "is_paged", False)) + paged
    peak = torch.cuda.max_memory_allocated() + paged if on_gpu else None
    if graph is not None:
        peak = max(peak or 0, graph.peak_bytes)
        setup_peak = max(setup_peak or 0, graph.peak_before_bytes)
    return {
        "peak_allocated_bytes": peak,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved() + paged if on_gpu else None,
        "setup_peak_bytes": setup_peak,
        "host_peak_bytes": host_peak_bytes(),
        "offloaded_bytes": trainer.offloader.most_bytes if trainer.offloader else None,
        "by_component": {
            "weights_bytes": weights,
            "gradients_bytes": gradients,
            "optimizer_bytes": states,
            "activations_bytes": None if peak is None else peak - weights - gradients - states,
        },
    }


# ---- parallel/traffic.py ---------------------------------------------------------------------------------------------
# The collectives of a step, counted from the weights' shapes. A test holds this to what FSDP2 and DDP send.


@dataclass(frozen=True)
class Collective:
    kind: str  # all_gather, reduce_scatter or all_reduce.
    ranks: int
    size: float  # The bytes of the whole, unsharded buffer.
    count: int = 1  # In a step.

    @property
    def sent(self) -> float:
        """The bytes that each rank sends, and receives, around a ring."""
        laps = 2 if self.kind == "all_reduce" else 1
        return self.count * self.size * (self.ranks - 1) / self.ranks * laps


def gathers_per_step(options: Options, is_block: bool) -> int:
    """A block is gathered for each forward and each backward pass. The rest stay until a backward pass ends."""
    backward_passes = 0 if options.forward_only else 1
    if options.no_reshard_after_forward:
        return backward_passes
    return options.grad_acc_steps * (backward_passes + (1 if is_block else 0))


def count_traffic(groups: list[list[Tensor]], o: Options) -> list[Collective]:
    """The collectives of a step after the first. `groups` are those of `weight_groups`."""
    shards = shard_count(o)
    replicas = job_size(o) // shards
    gradient_width = getattr(torch, o.reduce_dtype).itemsize
    bucket_bytes = SLICE_BYTES if averages_after_backward(o) else DDP_BUCKET_BYTES
    kept = kept_whole(groups, o)
    groups = [[weight for weight in group if weight not in kept] for group in groups]
    if o.strategy != "fsdp2" or keeps_base(o):  # Only the trainable weights move, as one group.
        groups = [[weight for group in groups for weight in group if weight.requires_grad]]
    traffic = []
    for index, group in enumerate(groups):
        trainable = [weight for weight in group if weight.requires_grad]
        gradients = 0 if o.forward_only else padded_bytes(trainable, shards, gradient_width)
        buckets = max(1, math.ceil(gradients / bucket_bytes)) if o.strategy == "ddp" else 1
        traffic += [
            Collective("all_gather", shards, padded_bytes(group, shards), gathers_per_step(o, is_block=index > 0)),
            Collective("reduce_scatter", shards, gradients, o.grad_acc_steps if o.method == "full" else 1),
            Collective("all_reduce", replicas, gradients / shards / buckets, buckets),
        ]
    return [collective for collective in traffic if collective.sent]


def bytes_sent(traffic: list[Collective]) -> int:
    return round(sum(collective.sent for collective in traffic))


def describe_simulation(groups: list[list[Tensor]], options: Options, report: Report) -> SimulationSection:
    ranks = job_size(options)
    sent = bytes_sent(count_traffic(groups, options))
    report.warn(
        "simulated",
        f"This is one simulated rank of {ranks}. Communication ({size_text(sent)} a step) and NCCL's own memory are "
        "left out; a local copy stands in. The loss means nothing. `peftbench plan` estimates what a link allows.",
    )
    return {"world_size": ranks, "bytes_per_step": sent, "communication_included": False, "loss_meaningful": False}


# ---- parallel/link_advice.py -----------------------------------------------------------------------------------------
# Says when the links limit a run, and which flags would help and fit.


LINK_BOUND_SHARE = 0.5  # Of a step.
MAY_BE_HIDDEN_SHARE = 0.8  # Below this, a GPU may do all of its communication behind compute.
WORTH_TRYING_SHARE = 0.8  # Of the bytes that a token takes now.
UNUSABLE_SHARE = 0.05  # Of a device's memory, which the allocator cannot hand out.


def link_remedies(groups: list[list[Tensor]], o: Options, result: Result) -> dict[str, bool]:
    """The changes that would move fewer bytes for each token, and whether each should fit."""
    link = result["link"]
    assert link is not None
    memory = result["memory"]
    held = sum(memory["by_component"][f"{part}_bytes"] or 0 for part in ("weights", "gradients", "optimizer"))
    peak = memory["peak_allocated_bytes"] or memory["host_peak_bytes"] or 0
    spare = min(rank["spare_bytes"] for rank in link["ranks"])
    room = spare - UNUSABLE_SHARE * (peak + spare)
    adapts = "keep_gathered" in result["fast_extras"]  # --fast would keep fewer blocks, to make room for a change.
    yielding = kept_bytes(groups, o) if adapts else 0
    weights = tensor_bytes(itertools.chain(*groups))
    trainable = tensor_bytes(weight for group in groups for weight in group if weight.requires_grad)
    unsharded_state = weights if o.forward_only else weights + 3 * trainable  # With gradients and Adam's moments.
    has_buckets = o.strategy == "ddp" and not o.cuda_graphs
    accumulated = 0 if has_buckets or o.grad_acc_steps > 1 else 2 * trainable  # Perhaps in float32.
    if o.method == "full":
        accumulated //= shard_count(o)
    remedies = {}
    per_node = o.devices // link["nodes"]
    if 1 < per_node < shard_count(o):
        more_state = unsharded_state * (1 / per_node - 1 / shard_count(o))
        remedies[f"--shard-size {per_node} (gathers stay inside a node)"] = more_state <= room + yielding
    candidates: list[tuple[str, Json, float]] = [  # The flags, what they change, and the memory that they add.
        ("--strategy ddp", UNSHARDED | {"strategy": "ddp"}, unsharded_state - held),
        ("--no-reshard-after-forward", {"no_reshard_after_forward": True}, weights),
        (f"--grad-acc-steps {4 * o.grad_acc_steps}", {"grad_acc_steps": 4 * o.grad_acc_steps}, accumulated),
        (f"--mbs {2 * o.mbs}", {"mbs": 2 * o.mbs}, peak - held),
    ]
    if could_keep_gathered(o):
        blocks = most_blocks_kept(groups, o, room)
        candidates.append((f"--keep-gathered {blocks}", {"keep_gathered": blocks}, 0))
    if o.keep_gathered:
        candidates = [candidate for candidate in candidates if not candidate[1].get("no_reshard_after_forward")]
    for flags, changes, added in candidates:
        other = altered(o, **changes)
        available = max(room, 0)
        if yielding and other.keep_gathered and added > available:
            other.keep_gathered = most_blocks_kept(groups, o, available - added)
            available += yielding
        share = bytes_sent(count_traffic(groups, other)) / link["bytes_per_step"]
        share *= rows_per_step(o) / rows_per_step(other)
        if share < WORTH_TRYING_SHARE:
            remedies[f"{flags} ({share:.1%} of the bytes a token)"] = added <= available
    return remedies


def spread_of(values: list[float]) -> float:
    return 1 - min(values) / max(values)


def judge_links(groups: list[list[Tensor]], options: Options, report: Report) -> None:
    link = report.result["link"]
    if link is None:
        return
    step = report.result["throughput"]["step_median_seconds"]
    share = link["seconds_per_step"] / step
    link["share_of_step"] = share
    keys = ("seconds", "tokens", "matmul_flops_per_second")
    link["spread"] = {key: spread_of([rank[key] for rank in link["ranks"]]) for key in keys}
    if share <= LINK_BOUND_SHARE:
        return
    may_be_hidden = options.device == "cuda" and share < MAY_BE_HIDDEN_SHARE and not averages_after_backward(options)
    remedies = link_remedies(groups, options, report.result)
    fitting = those_that_apply(remedies)
    too_large = [flags for flags in remedies if flags not in fitting]
    sentences = [
        "The links limit this run, or come close to it." if may_be_hidden else "The links limit this run.",
        f"Each rank sends {size_text(link['bytes_per_step'])} a step ({wiring_text(link)}), which takes "
        f"{link['seconds_per_step']:.3g} s, or {share:.0%} of the {step:.3g} s step.",
        f"These should help and fit: {', '.join(fitting)}." if fitting else "No flag that would help fits.",
    ]
    if too_large:
        sentences.append(f"Too large for the memory: {', '.join(too_large)}.")
    report.warn("link_bound", " ".join(sentences))


# ---- file_account.py -------------------------------------------------------------------------------------------------
# What of --config takes the model or the data to decide: its targets, and where the run differs from its job.


def targets_by_name(options: Options) -> list[str]:
    """A file may give its targets by a rule. With their names, the run's command needs neither file nor rule."""
    addon = load_addon("config_file", "--config")
    config, _ = load_config(options)
    with torch.device("meta"):
        adaptable = Adaptable(construct(config, options))
    by_family = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    defaults = by_family.get(config.model_type) or by_family.get(config.get_text_config().model_type, ())
    linears = adaptable.dense_linears() + adaptable.expert_linears()
    with addon_errors(addon.BadConfig):
        names = addon.named_targets(options.lora_targets, adaptable.modules, linears, defaults)
    is_every_layer = set(names) == {path.rpartition(".")[2] for path in linears} and not adaptable.experts
    return ["all-linear"] if is_every_layer else names


def has_four_bit_experts(options: Options) -> bool:
    storage = storage_for(options)
    if storage is None:
        return False
    config, _ = load_config(options)
    model = quantised(build_meta_model(config, options), options)
    return bool(storage.count(model).get("expert_parameters_quantised"))


def leaves_out_router_loss(config: Config) -> bool:
    text = config.get_text_config()
    return bool(getattr(text, "router_aux_loss_coef", 0)) and not getattr(text, "output_router_logits", True)


def account_of_file(options: Options, rows_are_cut: bool) -> ConfigFileSection | None:
    if not isinstance(options.config, ConfigPath):
        return None
    translation = options.config.translation
    config, _ = load_config(options)
    facts = {
        "on_gpu": options.device == "cuda",
        "rows_are_cut": rows_are_cut,
        "model_has_code": getattr(config, "auto_map", None),
        "router_loss_is_off": leaves_out_router_loss(config),
        "experts_in_four_bits": translation.depends_on("experts_in_four_bits") and has_four_bit_experts(options),
    }
    return translation.account(those_that_apply(facts))


def record_config_file(options: Options, report: Report) -> None:
    """After the data are read, if they are to be."""
    data = report.result["data"]
    account = account_of_file(options, rows_are_cut=data is None or data["rows_truncated"] > 0)
    report.result["config_file"] = account
    for warning in difference_warnings(account):
        report.warn(warning["code"], warning["message"])


# ---- model/weight_form.py --------------------------------------------------------------------------------------------
# What a result says of quantised weights: how they are kept and multiplied, and where that is not the config's way.


def weight_form(config: Config, options: Options, model: ModelSection, has_experts: bool) -> str | None:
    """In what form the frozen weights are kept and multiplied. None for a float model that stays as it is."""
    scheme = scheme_of(config)
    origin = f"the checkpoint's {scheme} is decoded once, then " if scheme and options.load_weights else ""
    if options.fp8:
        return f"{origin}linear layers are kept and multiplied in FP8, with a scale for each row"
    if not model.get("parameters_quantised"):
        return f"{origin}kept and multiplied in {options.dtype}" if scheme else None
    kept = f"{origin}quantised to {model['four_bit_type']}"
    if keeps_own_codes(config, options):
        kept = f"the checkpoint's own {model['four_bit_type']} codes"
    elif follows_config(config, options):
        kept += ", as the config says"
    in_experts = model["expert_parameters_quantised"]
    if in_experts == model["parameters_quantised"]:
        kept += ", for the experts only"
    elif has_experts:
        kept += ", with the experts" if in_experts else ", without the fused experts"
    return f"{kept}; decoded for each matmul, which is in {options.dtype}"


def warn_about_quantisation(config: Config, options: Options, model: ModelSection, report: Report) -> None:
    """Where the figures are not those of the model that the config describes."""
    scheme = scheme_of(config)
    if scheme is None:
        return
    if follows_config(config, options):
        if scheme == BITSANDBYTES_4_BIT and model["expert_parameters_quantised"] and not has_weights_at_hand(options):
            report.warn(
                "experts_taken_as_4_bit",
                "The config does not say whether its checkpoint's experts are in four bits, and they are taken to be. "
                "transformers 5 leaves them in floats when it quantises. A run with --load-weights follows the files.",
            )
        return
    figures = f"the float model's, in {options.dtype}"
    remedy = "--fp8 keeps a model in eight bits, and --method qlora in four."
    if options.method == "qlora" or options.fp8:
        figures = f"the float model's under {'--fp8' if options.fp8 else '--method qlora'}"
        remedy = "Its own codes and kernels would give other figures."
    if scheme in FOUR_BIT_SCHEMES:
        remedy = "A new run with --method qlora keeps its four bits."
    report.warn(
        "quantization_config_not_kept",
        f"{options.model} is quantised with {scheme} by its quantization_config, and the figures are {figures}. "
        f"{remedy}",
    )


def record_weight_form(model: Any, config: Config, options: Options, report: Report) -> None:
    """For a meta model with its frozen layers as they will be stored, once the result has its counts."""
    if options.load_weights:  # A plan reads no weights, and would promise a run that is refused.
        require_loadable_scheme(config, options.model)
    section = report.result["model"]
    has_fused_experts = any(not isinstance(experts, nn.ModuleList) for experts in routed_experts(model).values())
    section["weight_form"] = weight_form(config, options, section, has_fused_experts)
    warn_about_quantisation(config, options, section, report)


# ---- model/describe.py -----------------------------------------------------------------------------------------------
# What a result says of the model, all of it read off the meta device.


@dataclass(frozen=True)
class Blueprint:
    """A job's model, before any weight takes memory."""

    config: Config
    model: Any  # On the meta device, with its frozen layers as they will be stored.
    section: ModelSection
    flops: Flops | str  # Of a token in a step, or why they are unknown.
    forward_flops: Flops | str


def draw_blueprint(options: Options, report: Report) -> Blueprint:
    """Raises InputError for a model that this job cannot run."""
    config, source = load_config(options)
    model = build_meta_model(config, options)
    require_enough_experts(model, options.model)
    flops = count_flops(model, options.forward_only)
    forward_flops = count_flops(model, forward_only=True)
    section = model_section(model, flops, options)
    section.update({"config_source": source, "vocabulary": config.get_text_config().vocab_size})
    report.result["model"] = section
    check_length(model, options.seq_length, report)
    warn_about_linear_attention(model, options, report)
    warn_about_wide_heads(model, options, report)
    if options.save_dir:
        warn_about_saved_names(model, config, report)
    if options.routing_skew:
        require_skew_in_reach(model, options)
    if storage := storage_for(options):
        section.update(cast(ModelSection, storage.count(quantised(model, options))))
    if options.modules_to_save:
        check_saved_modules(model, report)
    record_weight_form(model, config, options, report)
    warn_about_empty_window(layer_windows(model), report)
    return Blueprint(config, model, section, flops, forward_flops)


def model_section(model: Any, flops: Flops | str, options: Options) -> ModelSection:
    """For a float model."""
    weights = dict(model.named_parameters())
    return {
        "architecture": type(base_of(model)).__name__,
        "layers": layer_count(model.config),
        "parameters_base": sum(weight.numel() for name, weight in weights.items() if not is_adapter(name)),
        "parameters_trainable": sum(weight.numel() for weight in weights.values() if weight.requires_grad),
        "parameters_fp8": 0,
        "flops_per_token": None if isinstance(flops, str) else round(flops.per_token(options.seq_length)),
        **lora_reach(model),
    }


def lora_reach(model: Any) -> ModelSection:
    """By name, how many layers have an adapter and of which rank, and the weights without that hold 1% of the model."""
    ranks = {}
    adapted: Counter[str] = Counter()
    accounted_for = {model.get_input_embeddings().weight}
    for path, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            name = getattr(module, "parameter_name", "weight")
            accounted_for.add(getattr(module.get_base_layer(), name, None))
            layer = short_name(f"{base_name(path)}.{name}")
            adapted[layer] += 1
            ranks[layer] = max(module.r.values())
    idle = idle_modules(model)
    unadapted: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim > 1 and not (weight.requires_grad or weight in accounted_for or owner in idle):
            unadapted[short_name(base_name(name))] += weight.numel()
    total = parameter_count(model)
    return {
        "adapted_layers": dict(adapted),
        "adapter_ranks": ranks,
        "unadapted_parameters": {name: count for name, count in unadapted.most_common() if count >= total / 100},
        "idle_parameters": {path: parameter_count(tower) for path, tower in idle_towers(model).items()},
    }


def parameter_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def check_length(model: Any, length: int, report: Report) -> None:
    """Beyond its positions, a model with a table of them fails, and one with rotary embeddings gets a warning."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or not 0 < limit < length:
        return
    words = model.get_input_embeddings().weight
    embeddings = [module for module in set(model.modules()) - idle_modules(model) if isinstance(module, nn.Embedding)]
    tables = [embedding.weight for embedding in embeddings if embedding.weight is not words]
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


def check_saved_modules(model: Any, report: Report) -> None:
    """For a model whose frozen layers are as they will be stored."""
    adapters = load_addon("adapters", "--modules-to-save")
    adapters.require_float_originals(model)
    if untied := adapters.untied_modules(model):
        report.warn(
            "weights_untied",
            f"This model ties the weight of {' and '.join(untied)}. As in peft, each of --modules-to-save trains a "
            "copy of its own, so the tie is gone. Set tie_word_embeddings to false before you merge the adapter.",
        )


def warn_about_saved_names(model: Any, config: Config, report: Report) -> None:
    """transformers builds only the text decoder of some checkpoints with a vision tower, under other tensor names."""
    base = base_of(model)
    if type(base.config) is not type(config):
        own_class = (config.architectures or ["the whole model"])[0]
        report.warn(
            "saved_for_text_model",
            f"What is saved fits {type(base).__name__}. On {own_class} its names match nothing, so an adapter would "
            "have no effect there. Load the base model with AutoModelForCausalLM.",
        )


# ---- parallel/replicas.py --------------------------------------------------------------------------------------------
# Ranks on different kinds of device, which draw different numbers from one seed.


PROBE_DRAWS = 2**22  # A GPU deals the numbers out to its threads. Cards differ only once all of those are busy.


def draws_fingerprint(device: torch.device) -> str:
    generator = torch.Generator(device).manual_seed(0)
    draws = torch.empty(PROBE_DRAWS, device=device).normal_(generator=generator)
    return hashlib.sha256(draws.cpu().numpy().tobytes()).hexdigest()


def ranks_draw_alike(world: World, report: Report) -> bool:
    """Also warns of mixed devices. Those of one name can still differ, by their share of a card or by their torch."""
    if world.size == 1:
        return True
    names = world.gather(device_name(world.device))
    kinds = [f"{name} (first on rank {names.index(name)})" for name in dict.fromkeys(names)]
    if len(kinds) > 1:
        report.warn(
            "mixed_devices",
            f"The ranks run on {' and '.join(kinds)}. The slowest sets the pace, so the speed is no figure for any "
            "one of them. Use devices of one kind; on GPUs, CUDA_VISIBLE_DEVICES picks them.",
        )
    return len(kinds) == 1 and len(set(world.gather(draws_fingerprint(world.device)))) == 1


# ---- prepare.py ------------------------------------------------------------------------------------------------------
# Reads and tests every input before any weight takes memory, and then makes the trainer ready.


@dataclass(frozen=True)
class Job:
    """A run's inputs, all of them found usable."""

    plan: Plan
    data: Data
    flops: Flops | str  # Or why they are unknown.
    weight_groups: list[list[Tensor]]  # On the meta device.


def prepare_job(options: Options, world: World, report: Report) -> Job:
    report.result["environment"] |= extension_hashes(options)
    require_tools(options, world)
    fetch_own_codes(options)
    blueprint = draw_blueprint(options, report)
    require_traceable(blueprint.model, options)
    require_usable_fla(blueprint.model, options)
    if delta_rule_layers(blueprint.model) and (options.packing or options.kernels == "fused"):
        report.result["environment"] |= hashes_of_addons(["linear_attention"])
    for name, flag in addons_in_use(options).items():
        load_addon(name, flag)
    checkpoint = find_checkpoint(blueprint.model, options) if options.load_weights else None
    plan = Plan(options, blueprint.config, checkpoint, draws_on_rank_0=not ranks_draw_alike(world, report))
    if options.save_dir or options.resume:
        data = resumed_data(plan, world, report)
    else:
        data = load_data(plan.config, options, report)
    record_config_file(options, report)
    warn_about_idle_flags(options, report)
    groups = weight_groups(blueprint.model)
    require_room(list(blueprint.model.parameters()), options, world, kept_bytes(groups, options))
    return Job(plan, data, blueprint.flops, groups)


def require_tools(options: Options, world: World) -> None:
    """Refuse now what would otherwise fail after the model is built, or after the steps."""
    find_kernels(options.kernels, load=not options.check)
    if options.profile:
        writable_folder(options.profile, "--profile")
    if options.report_to and world.rank == 0:
        with addon_errors(ValueError):
            load_addon("trackers", "--report-to").require(options.report_to)
    if "thunder" in options.jit_backend:
        thunder_settings(options)


def require_same_flags(options: Options, world: World) -> None:
    """Each node has a command line of its own, and only its paths and logs may differ."""
    shared: Json = {"device": options.device}  # First, since other flags follow from it.
    shared |= {name: getattr(options, name) for name, declared in FLAGS.items() if not declared.per_node}
    shared["dataset"] = bool(options.dataset)
    shared["profile"] = bool(options.profile)
    require_same_on_all_ranks(shared, world)


def require_one_job(options: Options, model: ModelSection, world: World) -> None:
    """A model's path may differ between the nodes, so it goes by its size."""
    require_same_flags(options, world)
    require_same_on_all_ranks({"model": f"of {model['parameters_base']:,} parameters"}, world)


def require_same_on_all_ranks(shared: Json, world: World) -> None:
    first, *others = world.gather(shared)
    for rank, other in enumerate(others, 1):
        for name in shared:
            if other.get(name) != first.get(name):
                raise InputError(
                    f"{flag_name(name)} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}. "
                    "Give every node the same flags."
                )


@contextlib.contextmanager
def ready_trainer(
    job: Job, world: World, report: Report, nonzero_adapters: bool = False, backend: Callable[..., Any] | None = None
) -> Iterator[Trainer]:
    """A trainer that is built and compiled, inside the settings that it needs.

    With a dynamo `backend`, nothing is compiled ahead, and the caller's first pass gives that backend the graphs.
    """
    with compiler_settings(job.plan.options):
        report.enter("building the model")
        trainer = build_trainer(job.plan, world, nonzero_adapters)
        report.result["model"]["kernel_changes"] = trainer.kernel_changes
        report.enter("compilation and the first pass")
        if backend is None:
            report.result["compile"]["seconds"] = max(world.gather(compile_ahead(trainer, job.data, world)))
        else:
            if job.plan.options.packing:
                require_separate_documents(trainer, job.data, world)
            trainer.compiler.takes_graphs = backend
            trainer.compiler.active = True
        yield trainer


@contextlib.contextmanager
def ready_to_train(
    options: Options,
    world: World | None = None,
    report: Report | None = None,
    nonzero_adapters: bool = False,
    backend: Callable[..., Any] | None = None,
) -> Iterator[tuple[Trainer, Data, World]]:
    """From resolved options to a ready trainer and its data, for code that takes steps of its own.

    Without a `world`, it joins one and leaves it again.
    """
    report = report or new_report(options)
    with contextlib.ExitStack() as stack:
        if world is None:
            world = join_world(options)
            stack.callback(leave_world, world)
        job = prepare_job(options, world, report)
        with ready_trainer(job, world, report, nonzero_adapters, backend) as trainer:
            yield trainer, job.data, world


# ---- pricing.py ------------------------------------------------------------------------------------------------------
# What a job takes at the measured speed: an epoch's hours and cost, and the energy of a token.


COUNTING_SECONDS = 5  # For a data set that must be read from end to end.
PATIENT_COUNTING_SECONDS = 60  # With --price or --epochs.
INTERRUPTED_COUNT = "the run was interrupted before the data set was counted"


def count_or_reason(options: Options) -> Any:
    """The add-on's count of the whole data set, whose rows are read and cut as the run's are."""
    try:
        addon = load_addon("epoch", "counting the data set")
    except InputError as error:
        return str(error)
    unheard = Report(empty_result(options, {}), quiet=True)  # The run's warnings are about the rows that it took.
    reader = RowReader(options, unheard)
    seconds = PATIENT_COUNTING_SECONDS if options.price or options.epochs else COUNTING_SECONDS
    if options.devices > 1:  # The other ranks wait.
        seconds = min(seconds, options.stall_timeout // 2)
    deadline = time.monotonic() + seconds

    def lengths_of(row: Json, where: str) -> list[int]:
        if STOP.requested:
            raise addon.Uncounted
        return [len(ids) for ids in cut_to_width(reader.documents(row, where), options) if has_target(ids)]

    def in_time() -> bool:
        return time.monotonic() < deadline and not STOP.requested

    try:
        is_local = local_readers(str(options.dataset)) is not None
        return addon.count_data(options, stream_rows(options, unheard), lengths_of, in_time, is_local)
    except (addon.Uncounted, InputError) as error:
        return INTERRUPTED_COUNT if STOP.requested else str(error)


def unknown_epoch(reason: str) -> EpochSection:
    return {"rows": None, "tokens": None, "estimated": None, "hours": None, "cost": None, "reason": reason}


def epoch_figures(timed: list[StepRecord], data: Data) -> EpochSection:
    """Padding takes time too, and the first rows may have more or less of it than the rest. So hours go by slots."""
    options = data.options
    count = count_or_reason(options)
    if isinstance(count, str):
        return unknown_epoch(count)
    lengths = list(itertools.chain.from_iterable(count.lengths))
    slots = load_addon("epoch", "--dataset").epoch_slots(count, options, padded_widths(options, lengths))
    timed_gpu_seconds = options.devices * sum(step["seconds"] for step in timed)
    gpu_hours = slots / sum(step["slots"] for step in timed) * timed_gpu_seconds / 3600
    hours = gpu_hours / job_size(options)
    cost = gpu_hours * options.price if options.price else None
    epochs = options.epochs or 1
    timed_rows = data.rows(timed[0]["step"], len(timed))
    timed_length = statistics.fmean(data.length(document) for row in timed_rows for document in data.members(row))
    return {
        "rows": count.rows,
        "tokens": count.tokens,
        "estimated": count.sampled_rows is not None,
        "hours": hours,
        "cost": cost,
        "reason": None,
        "slots": slots,
        "sampled_rows": count.sampled_rows,
        "sampled_from_start": count.from_start,
        "timed_length_ratio": timed_length / statistics.fmean(lengths),
        "total_hours": hours * epochs,
        "total_cost": None if cost is None else cost * epochs,
    }


def unknown_energy(reason: str) -> EnergySection:
    return {"joules_per_token": None, "mean_watts": None, "cards": None, "reason": reason}


def energy_figures(timed: list[StepRecord], meter: Any, world: World) -> EnergySection:
    of_ranks = world.gather(meter.usage if meter else None)
    if None in of_ranks:
        return unknown_energy("it needs an add-on. In peftbench's folder, run: pip install '.[energy]'")
    watts = load_addon("energy", "Measuring energy").watts_or_reason(of_ranks)
    if isinstance(watts, str):
        return unknown_energy(watts)
    joules = watts * sum(step["seconds"] for step in timed)  # The meter may also have seen part of an interrupted step.
    return {
        "joules_per_token": joules / sum(step["tokens"] for step in timed),
        "mean_watts": watts,
        "cards": len({usage.card for usage in of_ranks}),
        "reason": None,
    }


# ---- figures.py ------------------------------------------------------------------------------------------------------
# From a measurement to the result's figures.


def record_figures(measurement: Measurement, job: Job, world: World, report: Report) -> None:
    """With the warnings about them. A run that ended in its warm-up has none."""
    timed = timed_steps(measurement.steps)
    if not timed:
        return
    options = job.plan.options
    report.result["environment"]["tf32"] = world.on_gpu and uses_tf32()  # Only --kernels can have turned it on.
    record_rank_figures(measurement, world, report.result)
    report.result["throughput"] = throughput_figures(timed, job.flops, job.data, device_names(world))
    warn_about_steps(report, options)
    warn_about_emulation(options, report)
    judge_links(job.weight_groups, options, report)
    record_costs(measurement, job.data, world, report)


def record_costs(measurement: Measurement, data: Data, world: World, report: Report) -> None:
    """The data set is counted after the steps, so it slows neither them nor the set-up."""
    options = data.options
    timed = timed_steps(measurement.steps)
    if world.on_gpu or measurement.meter:
        report.result["energy"] = energy_figures(timed, measurement.meter, world)
    if options.epochs and not options.dataset:
        report.warn("flag_unused", "--epochs has no effect without --dataset. Drop it.")
    if options.dataset and measurement.interrupted:
        report.result["epoch"] = unknown_epoch(INTERRUPTED_COUNT)
    elif options.dataset and world.rank == 0:
        report.result["epoch"] = epoch_figures(timed, data)


def record_rank_figures(measurement: Measurement, world: World, result: Result) -> None:
    """Those that each rank took for itself. The result has the worst."""
    result["compile"]["recompiles_while_timed"] = max(world.gather(measurement.recompiles))
    result["timing"]["timed_wall_seconds"] = measurement.wall_seconds
    result["timing"]["data_wait_seconds"] = max(world.gather(measurement.data_wait_seconds))
    in_warmup = cast(MemorySection, {**measurement.memories[0], **measurement.forgotten_peaks})
    result["memory"] = worst_memory(world.gather(worst_memory([*measurement.memories, in_warmup])))
    if link := result["link"]:
        own = {
            "seconds": measurement.device_seconds,
            "tokens": measurement.tokens,
            "spare_bytes": measurement.spare_bytes,
        }
        for rank, figures in zip(link["ranks"], world.gather(own), strict=True):
            rank.update(figures)


def model_flops(timed: list[StepRecord], flops: Flops, data: Data) -> float:
    """Of all ranks in those steps. A document attends only to itself, so its own length sets its cost."""
    per_token = functools.cache(flops.per_token)
    rows = data.rows(timed[0]["step"], len(timed))
    lengths = (data.length(document) for row in rows for document in data.members(row))
    return sum(length * per_token(length) for length in lengths)


def mfu_or_reason(flops_per_second: float, options: Options, device_name: str) -> float | str:
    if options.fp8:
        return "--fp8 runs some of the matmuls in FP8"
    if "transformer_engine" in (options.thunder_executors or ()):
        return "Transformer Engine runs some of the matmuls in FP8"
    if options.dtype == "float32" and options.device == "cuda" and uses_tf32():
        return "--kernels turned TF32 on"
    peak = options.peak_tflops * 1e12 if options.peak_tflops else datasheet_rate(device_name, options.dtype)
    return flops_per_second / peak if peak else f"no datasheet rate for {device_name}"


def throughput_figures(timed: list[StepRecord], flops: Flops | str, data: Data, device_name: str) -> ThroughputSection:
    work = flops if isinstance(flops, str) else model_flops(timed, flops, data)
    return speed_figures(timed, work, data.options, device_name)


def speed_figures(timed: list[StepRecord], work: float | str, options: Options, device_name: str) -> ThroughputSection:
    """`work` is the model FLOPs of all ranks in those steps, or why they are unknown."""
    seconds = [step["seconds"] for step in timed]
    tokens_per_gpu = [step["tokens"] / options.devices for step in timed]
    rate = sum(tokens_per_gpu) / sum(seconds)
    low, high = rate_interval(tokens_per_gpu, seconds) or (None, None)
    flops_per_second = None
    mfu: float | str
    if isinstance(work, str):
        mfu = work
    else:
        flops_per_second = work / sum(seconds) / options.devices
        mfu = mfu_or_reason(flops_per_second, options, device_name)
    return {
        "tokens_per_second_per_gpu": rate,
        "ci95_low": low,
        "ci95_high": high,
        "tokens_per_second_total": rate * options.devices,
        "step_median_seconds": statistics.median(seconds),
        "step_p90_seconds": float(np.percentile(seconds, 90)),
        "model_flops_per_second_per_gpu": flops_per_second,
        "mfu": None if isinstance(mfu, str) else mfu,
        "mfu_reason": mfu if isinstance(mfu, str) else None,
    }


# ---- keep_gathered.py ------------------------------------------------------------------------------------------------
# --keep-gathered auto: how many blocks the spare memory holds, from a step with none.


USED_SHARE = 0.8  # Of the spare memory. The rest is for a CUDA graph's own pool and for rows unlike the trial's,
RESERVE_BYTES = 2 * 2**30  # as this is for NCCL and for saving.
DRAWN_GROUPS = 8  # Random weights are drawn a group at a time, whole and in floats, also where 4 bits are kept.


def needs_real_weights(job: Job, world: World) -> bool:
    """Reading a checkpoint takes long, so the trial draws its weights wherever that is sure to work."""
    options = job.plan.options
    if not options.load_weights:
        return False
    sizes = [tensor_bytes(group) for group in job.weight_groups]
    has_room_to_draw = sum(sizes) / shard_count(options) + DRAWN_GROUPS * max(sizes) <= free_bytes(world)
    return keeps_own_codes(job.plan.config, options) or options.trust_remote_code or not has_room_to_draw


def largest_batch(data: Data, world: World) -> Batch:
    """As wide as any of the run's. Where a model gets a mask, padding makes that dense, so it has some too."""
    widest = data.options.seq_length if data.packs else max(data.widths or data.lengths)
    pads = min(data.lengths) < widest and (data.widths or data.options.mbs > 1)
    filled = widest - 1 if data.masked and pads and not data.packs else widest
    return replace(data, widths=[widest]).warmup_batch(filled, world.device)


def spare_after_a_step(job: Job, world: World) -> int:
    """On the rank that has least."""
    loads = needs_real_weights(job, world)
    passes = min(2, job.plan.options.grad_acc_steps)  # Each micro-batch after the second holds what the second does.
    options = altered(job.plan.options, keep_gathered=None, load_weights=loads, cuda_graphs=False)
    options.grad_acc_steps = passes
    sharded = replace(job, plan=replace(job.plan, options=options, checkpoint=job.plan.checkpoint if loads else None))
    with ready_trainer(sharded, world, new_report(options, quiet=True)) as trainer:
        optimizer = new_optimizer(trainer, options)
        batches = [largest_batch(job.data, world)] * passes
        release_memory()  # What the allocator holds from here on is the steps' own.
        for _ in range(2):  # The second has the optimizer's state beside its activations.
            update(trainer, optimizer, options, batches, first=True)
        return max(0, min(world.gather(spare_bytes(world) - gap_bytes(world))))


def keep_what_fits(job: Job, world: World, report: Report) -> None:
    """Put the number into the job's options, and into the command that repeats the run."""
    report.enter("the step that --keep-gathered auto measures")
    options = job.plan.options
    spare = spare_after_a_step(job, world)
    forget_peaks(world.device)
    room = USED_SHARE * spare - RESERVE_BYTES
    options.keep_gathered = most_blocks_kept(job.weight_groups, options, room)
    report.result["command"] = repeat_command(altered(options, resume=report.result["resumed_from"]))
    blocks = len(job.weight_groups) - 1
    logger.info(f"With {size_text(spare)} to spare, {options.keep_gathered} of {blocks} blocks stay gathered.")


# ---- model/attention_choice.py ---------------------------------------------------------------------------------------
# The attention of a model that has no SDPA, where --attn-implementation does not name one.


FLEX_HEAD_SIZES = range(16, 256 + 1)  # Triton's products need 16, and torch has tuned no tiles beyond 256.


def builds_with(attention: str, config: Config, options: Options) -> bool:
    try:
        with torch.device("meta"):
            construct(config, altered(options, attn_implementation=attention))
    except InputError:
        return False
    return True


def why_not_flex(config: Config, options: Options) -> str | None:
    """Why flex_attention cannot run this job. It completes "flex_attention"."""
    text = config.get_text_config()
    if options.device != "cuda":
        return "trains only on a GPU"
    if not builds_with("flex_attention", config, options):
        return "does not support this model"
    if importlib.util.find_spec("triton") is None:
        return "needs Triton"
    if "thunder" in options.jit_backend:
        return "cannot be traced by Thunder"
    if options.cuda_graphs:
        return "builds masks that --cuda-graphs is not known to record"
    if getattr(text, "attention_dropout", 0) and not options.forward_only:
        return "has no dropout"
    for head_size in map(head_size_of, text.per_layer_config):
        if head_size not in FLEX_HEAD_SIZES:
            return f"does not suit heads of size {head_size}"
    return None


def choose_attention(options: Options) -> str:
    """SDPA if the model has it, or else the fastest that is right for the job."""
    if options.sdpa_backend != "auto":  # That asks for SDPA.
        return "sdpa"
    try:
        config, _ = load_config(options)
    except InputError:  # The run meets this again and reports it, once all its ranks can hear.
        return "sdpa"
    if builds_with("sdpa", config, options) or not builds_with("eager", config, options):
        return "sdpa"
    reason = why_not_flex(config, options)
    attention = "eager" if reason else "flex_attention"
    causes = f"has no SDPA, and flex_attention {reason}" if reason else "has no SDPA"
    logger.info(f"Taking --attn-implementation {attention}: {options.model} {causes}.")
    return attention


# ---- resolve.py ------------------------------------------------------------------------------------------------------
# The choices that depend on the machine: `auto`, the default model and its attention. fast.py has those of --fast.


def resolve_options(options: Options, any_gpu: bool = False) -> Options:
    """Fill in the choices that depend on the machine. `any_gpu` takes it to have the recent GPUs that the run needs."""
    options = altered(options)
    if not any_gpu:
        require_supported_system()
    if options.device == "auto":
        options.device = "cuda" if any_gpu or has_usable_gpu() else "cpu"
    on_gpu = options.device == "cuda"
    on_own_gpu = on_gpu and not any_gpu
    if on_own_gpu:
        require_gpu_count(options)
    if options.dtype == "auto":
        has_bfloat16 = not is_before_ampere(options) if on_own_gpu else on_gpu
        options.dtype = "bfloat16" if has_bfloat16 else "float32"
    if options.adapter_dtype == "auto":
        options.adapter_dtype = usual_adapter_dtype(options.dtype)
    if not on_gpu and (under_launcher() or options.devices == 1):
        consequence = ", so the model is `tiny`. Choose another with --model" if options.model is None else ""
        logger.info(f"This run is on a CPU{consequence}.")
    if options.model is None:
        options.model = "meta-llama/Llama-3.2-1B" if on_gpu else "tiny"
    options.method = method_for_config(options)
    if "thunder" in options.jit_backend:
        options.thunder_executors = with_default_executors(options.thunder_executors or [])
    if on_own_gpu:
        require_capable_gpus(options)
    if options.fp8 and options.dtype != "bfloat16":
        raise InputError("--fp8 runs between bfloat16 activations. Add --dtype bfloat16.")
    if not on_gpu:
        require_possible_on_cpu(options)
    if not (on_gpu or any_gpu or under_launcher()):
        require_room_for_ranks(options.devices)
    if isinstance(options.attn_implementation, NotGiven):
        options.attn_implementation = choose_attention(options)
    if any(target.startswith("rule:") for target in options.lora_targets):
        options.lora_targets = targets_by_name(options)
    return options


def with_default_executors(asked: list[str]) -> list[str]:
    """Without the two defaults, Thunder spells attention out in matmuls and fuses nothing. `torch` closes the list."""
    names = [name.lower() for name in asked]
    if "torch" not in names:
        names += ["sdpa"] if "nvfuser" in names else ["sdpa", "torchcompile"]
    return list(dict.fromkeys(names))


def require_possible_on_cpu(options: Options) -> None:
    if options.sdpa_backend in ("cudnn", "efficient"):
        raise InputError(f"--sdpa-backend {options.sdpa_backend} needs a GPU. On a CPU use flash or math.")
    interpreted = options.kernels == "fused" and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and options.dtype != "float32":
        raise InputError("Triton's interpreter computes bfloat16 wrongly. Unset TRITON_INTERPRET, or use float32.")
    gpu_only = {
        "--cuda-graphs": options.cuda_graphs,
        "--nvtx": options.nvtx,
        "--optim paged_adamw_8bit": options.optim == "paged_adamw_8bit",
        f"--kernels {options.kernels}": options.kernels in KERNEL_ADDONS and not interpreted,
    }
    for flag in those_that_apply(gpu_only):
        raise InputError(f"{flag} needs a GPU. On a CPU, drop it.")
    if options.attn_implementation == "flex_attention" and not options.forward_only:
        raise InputError("flex_attention has no backward pass on a CPU. Use sdpa, or --forward-only.")


# ---- parallel/launch.py ----------------------------------------------------------------------------------------------
# Starts the ranks of --devices under torchrun.


REPORTED_STATUSES = (2, 3, 4, 130)  # A rank that ends with one of these has said why.


@contextlib.contextmanager
def handover_file() -> Iterator[IO[str]]:
    """An empty file, which the ranks find through their environment."""
    with tempfile.NamedTemporaryFile("r") as file:
        os.environ[HANDOVER] = file.name
        try:
            yield file
        finally:
            del os.environ[HANDOVER]


def signal_ranks(number: int) -> bool:
    """False if none has started yet."""
    children = psutil.Process().children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(number)
    return bool(children)


@contextlib.contextmanager
def passing_signals_on(request: StopRequest, abort: BaseException) -> Iterator[None]:
    """The first signal goes to the ranks, which may take their time. A second Ctrl-C kills them, and raises `abort`."""

    def pass_on(number: int, _frame: Any) -> None:
        if request.is_second_ctrl_c(number):
            signal_ranks(signal.SIGKILL)
            raise abort
        if request.note(number):
            if not signal_ranks(number):
                raise abort
            announce_stop(number)

    with stopping_on_sigterm(), contextlib.ExitStack() as stack:
        for number in STOP.replaced:
            stack.enter_context(on_signal(number, pass_on))
        yield


def bare_result(argv: Sequence[str]) -> Result:
    """For a run in which no rank lived to say anything."""
    return new_report(resolve_options(parse_options(argv))).result


def report_stop(handed_over: Json, argv: Sequence[str]) -> None:
    """Write the result of an interrupted run, unless a rank has."""
    if handed_over and not handed_over["result"]:
        return
    result = handed_over.get("result") or bare_result(argv)
    result["status"] = "interrupted"
    result["error"] = "Interrupted, and the ranks ended before they could write a result."
    result["failed_rank"] = None
    logger.error(result["error"])
    publish(result, result["config"]["output"])


def failed_launch_status(exit_codes: dict[int, int], handed_over: Json, argv: Sequence[str]) -> int:
    """Also reports the failure, where no rank could."""
    worst_rank = min(exit_codes, key=exit_codes.__getitem__)
    if handed_over.get("result"):
        return report_death(handed_over["result"], exit_codes)
    if handed_over:
        if not handed_over["status"] and exit_codes[worst_rank] < 0:
            logger.error(f"Rank {worst_rank}, after the result was written: {death_text(exit_codes[worst_rank])}")
        return handed_over["status"] or 1
    for code in exit_codes.values():
        if code in REPORTED_STATUSES:
            return code
    if exit_codes[worst_rank] > 0:
        return 1
    result = bare_result(argv)
    result["failed_rank"] = worst_rank
    return report_death(result, exit_codes)


def launch_ranks(ranks: int, argv: Sequence[str]) -> int:
    """Run the single file under torchrun, and return the ranks' own exit status where torchrun would give 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    warn_if_script_is_stale()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher.append("--signals-to-handle=SIGQUIT")  # After a signal that it handles, it kills the ranks in 30 s.
    request = StopRequest()
    exit_codes: dict[int, int] = {}
    with handover_file() as handover, passing_signals_on(request, SignalException("Stopped", signal.SIGTERM)):
        try:
            torchrun.run(torchrun.parse_args([*launcher, "--", str(script_path()), *argv]))
        except SignalException as stop:
            request.note(stop.sigval)
        except ChildFailedError as failed:
            exit_codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        handed_over = json.loads(handover.read() or "{}")
        if request.requested:
            report_stop(handed_over, argv)
            return 128 + next(iter(request.received))
    return failed_launch_status(exit_codes, handed_over, argv) if exit_codes else 0


# ---- parallel/links.py -----------------------------------------------------------------------------------------------
# Measures the links between the ranks, before the model is built.


PROBE_SECONDS = 0.1  # A collective that would outlast this at the model's size is timed at a smaller one.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")  # In the matrix of `nvidia-smi topo`.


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


def time_collective(wanted: Collective, group: Any, dtype: torch.dtype, world: World) -> CollectiveRecord:
    """Grow from 1 MiB to the wanted size, for as long as the link is quick enough."""
    function = collective_function(wanted.kind)
    size = min(wanted.size, 2**20)
    while True:
        part = torch.zeros(math.ceil(size / (wanted.ranks * dtype.itemsize)), dtype=dtype, device=world.device)
        whole = part.repeat(wanted.ranks)
        tensors = {"all_gather": (whole, part), "reduce_scatter": (part, whole), "all_reduce": (whole,)}[wanted.kind]
        seconds = max(world.gather(time_call(functools.partial(function, *tensors, group=group), world)))
        if size >= wanted.size or seconds > PROBE_SECONDS / 3:
            break
        size = min(wanted.size, size * min(64, PROBE_SECONDS / seconds))
    return {
        "ranks": wanted.ranks,
        "model_bytes": round(wanted.size),
        "probe_bytes": whole.nbytes,
        "seconds": seconds,
        "bus_bytes_per_second": Collective(wanted.kind, wanted.ranks, whole.nbytes).sent / seconds,
    }


def time_collectives(groups: list[list[Tensor]], options: Options, world: World) -> dict[str, CollectiveRecord]:
    """Each kind, at the size that carries most of its bytes."""
    strategy_with = {"all_gather": "fsdp2", "all_reduce": "ddp"}  # Where a step has none, it is timed as these use it.

    def of_kind(kind: str, job: Options) -> list[Collective]:
        return [collective for collective in count_traffic(groups, job) if collective.kind == kind]

    records = {}
    for kind in ("all_gather", "reduce_scatter", "all_reduce"):
        used = of_kind(kind, options)
        typical = used
        if not used and kind in strategy_with:
            typical = of_kind(kind, altered(options, **UNSHARDED, forward_only=False, strategy=strategy_with[kind]))
        if not typical:
            continue
        _, _, largest = max((one.sent * typical.count(one), one.size, index) for index, one in enumerate(typical))
        group = None
        if typical[largest].ranks != world.size:
            group = world.mesh(shard_count(options)).get_group("replica" if kind == "all_reduce" else "shard")
        dtype = getattr(torch, options.dtype if kind == "all_gather" else options.reduce_dtype)
        records[kind] = time_collective(typical[largest], group, dtype, world)
        records[kind]["bytes_per_step"] = bytes_sent(used)
    return records


def matmul_rate(options: Options, world: World) -> float:
    """FLOP/s of this rank's device, which shows a slow card among the others."""
    side, repeats = (4096, 32) if world.on_gpu else (256, 1)
    matrix = torch.randn(side, side, dtype=getattr(torch, options.dtype), device=world.device)
    product = torch.empty_like(matrix)

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)

    return 2 * side**3 * repeats / time_call(multiply, world)


def describe_wiring(count: int) -> Json:
    """How the first `count` GPUs of this node reach each other. What is not known is None."""
    pairs = list(itertools.permutations(range(count), 2))
    wiring: Json = {"interconnect": None, "peer_access": None}
    if not pairs:
        return wiring
    wiring["peer_access"] = all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
    listed = nvidia_smi("--query-gpu=uuid,index", "--format=csv,noheader")  # Its order is not CUDA's.
    index_of = {uuid: int(index) for uuid, index in re.findall(r"GPU-([\w-]+), (\d+)", listed)}
    rows = re.findall(r"^GPU(\d+)\s(.*)", nvidia_smi("topo", "-m"), re.MULTILINE)
    matrix = {int(index): row.split() for index, row in rows}
    names = {"NV": "NVLink"} | dict.fromkeys(PCIE_PATHS, "PCIe")
    with contextlib.suppress(LookupError):
        ours = [index_of[str(torch.cuda.get_device_properties(index).uuid)] for index in range(count)]
        paths = [re.sub(r"\d+", "", matrix[ours[one]][ours[other]]) for one, other in pairs]
        wiring["interconnect"] = " and ".join(sorted({names[path] for path in paths}))
    return wiring


def wiring_of_nodes(options: Options, world: World) -> list[Json]:
    wiring = None
    if local_rank() == 0:
        wiring = describe_wiring(ranks_here(options) if world.on_gpu else 0)
    return [node for node in world.gather(wiring) if node]


def probe_links(groups: list[list[Tensor]], options: Options, world: World) -> LinkSection:
    """Time the collectives, and price a step's traffic with them."""
    start = time.perf_counter()
    collectives = time_collectives(groups, options, world)
    rates = world.gather(matmul_rate(options, world))
    nodes = wiring_of_nodes(options, world)
    worst = min(nodes, key=lambda node: (node["peer_access"] is not False, node["interconnect"] == "NVLink"))
    return {
        "nodes": len(nodes),
        "interconnect": worst["interconnect"],
        "peer_access": worst["peer_access"],
        "collectives": collectives,
        "bytes_per_step": bytes_sent(count_traffic(groups, options)),
        "seconds_per_step": sum(one["bytes_per_step"] / one["bus_bytes_per_second"] for one in collectives.values()),
        "share_of_step": None,
        "ranks": [{"rank": rank, "matmul_flops_per_second": rate} for rank, rate in enumerate(rates)],
        "spread": None,
        "probe_seconds": time.perf_counter() - start,
    }


def study_links(groups: list[list[Tensor]], options: Options, world: World, report: Report) -> None:
    """Record what the ranks' links can do, or what a simulated rank leaves out. One rank has nothing to record."""
    if options.simulate_world_size:
        report.result["simulation"] = describe_simulation(groups, options, report)
    elif world.size > 1:
        report.enter("the link probe")
        report.result["link"] = probe_links(groups, options, world)
        forget_peaks(world.device)


# ---- parallel/watchdog.py --------------------------------------------------------------------------------------------
# Ends every rank, with one report, when any rank fails, dies or stalls.


TICK_SECONDS = 0.5
REPORT_SECONDS = 30  # No report of a failure takes longer.
WATCHED_PHASES = ("the link probe", "the warm-up steps", "the timed steps")  # In others, all may be busy for long.


class Watchdog:
    """Each rank has one. It works in threads, since the main one may be stuck in a collective."""

    def __init__(self, world: World, report: Report) -> None:
        store: Any = world.store
        self.store = store.clone()  # NCCL can block the first connection.
        self.world = replace(world, store=self.store)
        self.report = report
        self.timeout = report.options.stall_timeout
        self.leaving = threading.Event()  # Set once the main thread is free, and can end the rank itself.
        self.left = threading.Event()
        self.ticks_unanswered = 0
        self.taken_signals = contextlib.ExitStack()
        self.signals, self.wakeup = os.pipe()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.listen, self.patrol, self.guard)]

    @property
    def previous_rank(self) -> int:
        return (self.world.rank - 1) % self.world.size

    def __enter__(self) -> Watchdog:
        os.set_blocking(self.wakeup, False)
        self.old_wakeup = signal.set_wakeup_fd(self.wakeup)  # A handler alone would wait for the main thread.
        self.taken_signals.enter_context(stopping_on_sigterm(is_rank=True))
        self.goodbye: Any = dist.irecv(torch.zeros(1), self.previous_rank, self.world.hosts)
        os.register_at_fork(after_in_child=lambda: None if self.leaving.is_set() else self.restore_signals())
        self.post()
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.leaving.set()
        self.left.set()
        self.say_goodbye()
        self.restore_signals()
        for thread in self.threads:
            thread.join(20)
        for descriptor in (self.signals, self.wakeup):
            os.close(descriptor)

    def restore_signals(self) -> None:
        self.taken_signals.close()
        signal.set_wakeup_fd(self.old_wakeup)

    def say_goodbye(self) -> None:
        with contextlib.suppress(RuntimeError):
            sent: Any = dist.isend(torch.zeros(1), (self.world.rank + 1) % self.world.size, self.world.hosts)
            sent.wait(timedelta(seconds=10))

    def end(self, failure: RankFailure | KeyboardInterrupt | None) -> None:
        """Report the failure, if this rank has one, and end the process unless the main thread will."""
        if failure is not None:
            report_failure(failure, self.report, self.world)
        if not self.leaving.is_set():
            self.say_goodbye()
            os._exit(1)

    def listen(self) -> None:
        """Each rank waits for the goodbye of the one before it. A process that dies closes its sockets instead."""
        try:
            self.goodbye.wait(timedelta(days=365))
        except RuntimeError:
            self.end(RankFailure(self.previous_rank, death_text(None), died=True))

    def patrol(self) -> None:
        try:
            self.end(self.wait_for_trouble())
        except dist.DistError:
            if self.world.rank > 0:  # It leaves the report to rank 0.
                if not self.leaving.wait(KNOCK_ON_SECONDS):
                    self.end(None)
            elif not self.leaving.is_set():
                self.end(RankFailure(None, "The launcher is gone. Its log may say why."))

    def wait_for_trouble(self) -> RankFailure | KeyboardInterrupt | None:
        """A stall, or a signal that the main thread cannot hear. None once the run is over or reported."""
        last_progress = None
        unchanged_since = time.monotonic()
        while not self.leaving.is_set() and not self.store.check(["reported"]):
            progress = self.post()
            if progress != last_progress:
                last_progress = progress
                unchanged_since = time.monotonic()
            elif time.monotonic() - unchanged_since > self.timeout and (stall := self.find_stall(progress)):
                return stall
            if self.has_unheard_signal():
                return KeyboardInterrupt()
        return None

    def has_unheard_signal(self) -> bool:
        """Waits a tick for one. While signals are held there is work to keep, and the main thread ends the run."""
        signalled, _, _ = select.select([self.signals], [], [], TICK_SECONDS)
        if not signalled or set(os.read(self.signals, 64)).isdisjoint(STOP_SIGNALS) or STOP.holding:
            return False
        return not self.leaving.wait(KNOCK_ON_SECONDS / 2) and not STOP.holding

    def guard(self) -> None:
        """A frozen store blocks every thread that calls it. Then the first rank of each node reports alone."""
        leads_node = local_rank() == 0
        limit = max(self.timeout, REPORT_SECONDS) + (0 if leads_node else KNOCK_ON_SECONDS)
        message = "The head node is frozen or cut off: its store does not answer, and --stall-timeout ran out."
        while not self.left.wait(TICK_SECONDS):
            self.ticks_unanswered += 1  # Ticks, and not the clock: a held GIL stops all threads alike.
            if self.ticks_unanswered * TICK_SECONDS > limit:
                self.world = replace(self.world, store=None)
                self.leaving.clear()
                self.end(RankFailure(None, message) if leads_node else None)

    def post(self) -> tuple[int, str, int]:
        """Tell the others where this rank is. Returns its progress: collectives begun, phase and passes."""
        groups: set[Any] = {dist.group.WORLD, self.world.hosts}
        for mesh in list(self.world.meshes.values()):
            groups.update(mesh.get_all_groups())
        begun = sum(map(collectives_begun, groups))
        phase = self.report.phase
        state = [begun, f"{phase}, at {main_thread_place()}", time.monotonic()]
        self.store.set(f"state {self.world.rank}", json.dumps(state))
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
        begun, places, _ = zip(*map(json.loads, after), strict=True)
        laggard = begun.index(min(begun))
        own_begun, own_phase, _ = progress
        if begun[laggard] == own_begun and own_phase not in WATCHED_PHASES:  # This rank waits for no other.
            return None
        remedy = f"--stall-timeout {self.timeout} s ran out; raise it if the work is only slow."
        silent = [rank for rank, state in enumerate(before) if state == after[rank]]
        if silent:
            return RankFailure(silent[0], f"Stalled and silent, as a stopped or cut-off process is. {remedy}")
        if begun[laggard] < own_begun:
            return RankFailure(laggard, f"Stalled in {places[laggard]}, while other ranks waited. {remedy}")
        if len(set(begun)) == 1:
            hint = "On GPUs, NCCL_DEBUG=INFO may show why."
            return RankFailure(None, f"All ranks stalled in {places[laggard]}. {hint} {remedy}")
        return None


# ---- profile.py ------------------------------------------------------------------------------------------------------
# --profile: a few more steps under torch's profiler, after the figures are made.


PROFILED_STEPS = 3  # The trace has one more before them, in which the profiler starts and the host gets ahead.
UNTRACED_STEPS = 2  # Before the trace. Recording each allocation's stack is slow, so it has these to itself.


@contextlib.contextmanager
def writing_profile(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "The figures are whole. Make room, or choose another folder."
        raise InputError(f"Cannot write to --profile {folder}: {error.strerror}. {remedy}") from error


def export_trace(profiler: torch.profiler.profile, file: Path) -> None:
    """Raises OSError. torch only leaves no file or the start of one, so a write after its own must tell."""
    draft = file.with_name(f"{file.name}.tmp")  # Where torch writes first.
    profiler.export_chrome_trace(str(file))
    try:
        with (file if file.exists() else draft).open("ab") as written:
            size = written.tell()
            written.write(bytes(2**16))
            written.flush()
            written.truncate(size)
        if not file.exists():
            raise OSError(errno.EIO, f"torch wrote no {file.name}")
    except OSError:
        for unfinished in filter(Path.is_file, (draft, file)):
            os.truncate(unfinished, 0)  # --output may need the room, and torch still has the file open.
            unfinished.unlink()
        raise


def trace_steps(trainer: Trainer, data: Data, world: World, numbers: Sequence[int]) -> dict[str, Path]:
    """Run some of the timed steps again, and write this rank's files."""
    folder = writable_folder(data.options.profile, "--profile")
    files = {
        "trace": folder / f"rank-{world.rank}.trace.json",
        "operators": folder / f"rank-{world.rank}.operators.txt",
    }
    activities = [torch.profiler.ProfilerActivity.CPU]
    if world.on_gpu:
        files["memory"] = folder / f"rank-{world.rank}.memory.pickle"
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    marked = replace(trainer, span=lambda name: torch.profiler.record_function(f"peftbench {name}"))
    loop = Loop.start(marked, data, world)
    step_numbers = itertools.cycle(numbers)

    def run_more(count: int) -> None:
        for step_number in itertools.islice(step_numbers, count):
            loop.step(step_number, fetch)
        world.synchronize()

    with writing_profile(folder), prefetching(data, world) as fetch:
        files["trace"].unlink(missing_ok=True)
        with recording_allocations(files["memory"]) if world.on_gpu else contextlib.nullcontext():
            run_more(UNTRACED_STEPS)
        with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
            run_more(1 + PROFILED_STEPS)
        export_trace(profiler, files["trace"])
        order = "self_device_time_total" if world.on_gpu else "self_cpu_time_total"
        files["operators"].write_text(profiler.key_averages().table(order, row_limit=-1, max_name_column_width=100))
    return files


def split_trace(trace: Path, world: World) -> tuple[Json, str | None]:
    """This rank's step by phase and by kind of work; or nothing, and why."""
    try:
        return load_addon("trace_summary", "Splitting the profile").split(trace, world.on_gpu), None
    except (InputError, ValueError) as error:
        return {}, str(error)


def summarise_splits(ranks: list[Json], timed: list[StepRecord], data_wait_seconds: float, options: Options) -> Json:
    """Their mean, beside the time that the same steps took without the profiler."""
    profiled = itertools.islice(itertools.cycle(timed), UNTRACED_STEPS + 1, UNTRACED_STEPS + 1 + PROFILED_STEPS)
    unprofiled_seconds = statistics.mean(step["seconds"] for step in profiled)
    traces = load_addon("trace_summary", "Splitting the profile")
    can_record = why_no_graph(options) is None
    return traces.summarise(ranks, unprofiled_seconds, options, can_record, data_wait_seconds / len(timed))


def profile_run(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """It comes last, so that neither the profiler nor a failure here can touch the figures."""
    report.enter("profiling")
    release_memory()
    options = data.options
    timing = report.result["timing"]
    start = time.perf_counter()
    timed = timed_steps(report.result["steps"])
    with STOP.at_once():
        files = trace_steps(trainer, data, world, [step["step"] for step in timed])
    split, problem = split_trace(files["trace"], world)
    ranks = world.gather({"rank": world.rank, "files": {kind: str(path) for kind, path in files.items()}, **split})
    profile = {"folder": options.profile, "steps": PROFILED_STEPS, "ranks": ranks}
    report.result["profile"] = profile
    problems = [message for message in world.gather(problem) if message]
    for message in problems:
        report.warn("profile_not_split", message)
    if not problems:
        profile |= summarise_splits(ranks, timed, timing["data_wait_seconds"], options)
    leftover = files["trace"].with_name(f"rank-{world.size}.trace.json")
    if world.rank == 0 and leftover.exists():
        logger.warning(f"{leftover} and the files of higher ranks are from another run.")
    timing["profile_seconds"] = time.perf_counter() - start


# ---- released.py -----------------------------------------------------------------------------------------------------
# Names of earlier releases, for the programs that take them from benchmark_peft.py. Nothing of ours uses them.


Echo = FakeCollectives
Recipe = TensorSource
ECHO_SECONDS = KNOCK_ON_SECONDS
PEAK_TFLOPS = {
    re.escape(name): (gpu.bfloat16_tflops, gpu.float32_tflops)
    for gpu in GPUS.values()
    for name in (gpu.device_name, *gpu.same_rates)
}
Data.rehearsal = Data.warmup_batch  # type: ignore[attr-defined]

# The check takes these from the add-ons, which a lone copy cannot import.
NF4_LOSS_TOLERANCE = 0.25
FP8_LEEWAY = 16
FP8_TOLERANCE = 0.75
FP8_LAYERS = 2


def meta_model(config: Config, options: Options) -> Any:
    """The model with its adapters, on the meta device. It is converted for --fp8, and not yet for qlora."""
    model = build_meta_model(config, options)
    return quantised(model, options) if options.fp8 else model


def is_original(name: str) -> bool:
    """Whether the model had this tensor before LoRA and --fp8."""
    return not is_adapter(name) and not name.endswith(".weight_scale")


def describe_model(model: Any, flops: Flops | str, options: Options) -> ModelSection:
    weights = dict(model.named_parameters())
    section = model_section(model, flops, options)
    section["parameters_base"] = sum(weight.numel() for name, weight in weights.items() if is_original(name))
    section["parameters_fp8"] = sum(weight.numel() for weight in weights.values() if weight.element_size() == 1)
    return section


def prepare(options: Options, world: World, report: Report) -> tuple[Plan, Data, Flops | str]:
    job = prepare_job(options, world, report)
    return job.plan, job.data, job.flops


def train_step(
    trainer: Trainer, optimizer: Any, data: Data, world: World, bar: Any, step: int, graph: Any = None,
    fetch: Callable[[int], list[Batch]] | None = None,
) -> Step:  # fmt: skip
    done = Loop(trainer, data, world, optimizer, graph).step(step, fetch)
    bar.update()
    return done


def measure(trainer: Trainer, data: Data, world: World, report: Report) -> InputError | None:
    """Run and record the warm-up steps and the timed steps. A failed save is returned."""
    if resumed := report.result.get("resumed_from"):
        data = replace(data, resumed_from=Path(resumed))
    earlier_steps = report.result["steps"]
    measurement = take_steps(trainer, data, world, report)
    report.result["steps"] = earlier_steps + measurement.steps
    if timed_steps(measurement.steps):
        record_rank_figures(measurement, world, report.result)
    return measurement.failed_save


def restore(trainer: Trainer, optimizer: Any, world: World, report: Report) -> None:
    report.enter("resuming")
    resume_training(Path(str(report.result["resumed_from"])), trainer, optimizer, world)


def rounding_errors(plan: Plan, data: Data, world: World, rounded: Outcome) -> Json:
    """What NF4 itself costs."""
    unrounded = stock_outcome(plan, data, world, in_float32=True, rounded=False)
    storage = load_addon("quantise.storage", "--method qlora").STORAGE
    return storage_cost(storage, rounded, unrounded, layer_count(plan.config), new_report(plan.options))


def fp8_errors(chosen: Outcome, stock: Outcome, layers: int, report: Report) -> Json:
    """What FP8 itself costs, against stock bfloat16."""
    return storage_cost(load_addon("fp8.storage", "--fp8").STORAGE, chosen, stock, layers, report)


if __name__ == "__main__":
    sys.exit(main(started=STARTED))
