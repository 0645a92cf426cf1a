"""Prepare."""

from __future__ import annotations

import itertools
from pathlib import Path

from torch import Tensor

from .addon_loader import addon_errors, load_addon
from .advice import warn_about_idle_flags
from .compile import thunder_settings
from .data.batches import Data
from .data.documents import load_data
from .errors import InputError
from .memory import tensor_bytes
from .model.build import meta_model, quantised
from .model.config import load_config
from .model.flops import Flops, count_flops, describe_model
from .model.kernels import find_kernels
from .model.structure import check_length
from .model.weights import Plan, find_checkpoint
from .options import Json, Options, shard_count
from .output import writable_folder
from .parallel.links import bytes_sent, count_traffic, padded_bytes
from .parallel.world import World, free_bytes, free_host_bytes
from .provenance import own_kernels_hash, source_hash
from .result import Report
from .saving import resumed_data
from .summary import size_text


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
