"""What --fast chooses, once the machine and the model are known."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import torch
from loguru import logger

from .addon_loader import load_addon
from .command_line import build_parser, given_flags, recipe_flags, repeat_command
from .derived import why_no_graph
from .errors import InputError
from .flags import Json
from .gpu_support import is_before_ampere, smallest_card_bytes
from .model.build import build_meta_model
from .model.config import load_config
from .model.storage import quantised
from .options import FAST_EXTRAS, FAST_OVERRIDES, FUSED_RECIPE, Options, altered
from .parallel.world import World
from .result import Report
from .spare_memory import Extras, gains_by_keeping_attention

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
