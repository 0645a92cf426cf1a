"""Fused LoRA training for Llama-like blocks, linear attention and experts: call `apply(model)` on a peft model."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .. import base_of
from . import block, experts, head, recognise, shared_experts, sinks, window
from .compat import attention_name, has_trl_head, set_attention_name
from .layout import Recognised, find_parts
from .probing import Unsupported
from .recognise_experts import recognise_experts
from .recognise_head import TRL_HAS_THE_LOSS, recognise_head

Notes = dict[str, list[int]]  # The blocks that each is about.
FUSED_HEAD = "head and loss: fused, in chunks"


def apply(model: Any, loss: bool = True) -> list[str]:
    """Change the model in place, and return what was changed and what was left alone.

    Call it after peft, and before DDP or FSDP2: so before or after a trainer is built, and before it trains.
    The model may be on the meta device. No weight is moved or copied.
    With `loss`, a training pass that is given `labels` returns its loss and no logits.
    Raises ValueError, and changes nothing, if no block and no experts can be fused.
    """
    base = base_of(model)
    known_blocks, block_notes = survey_blocks(base)
    known_experts, expert_notes = survey_experts(base)
    changes = [*worded(block_notes), *(f"experts of {line}" for line in worded(expert_notes))]
    if not known_blocks and not known_experts:
        reasons = "; ".join(changes) or "it has no list of layers"
        message = f"No block of {type(base).__name__} can be fused ({reasons})"
        if all(weight.requires_grad for weight in base.parameters()):
            message += ". It has no adapters. If a trainer is to add them, build that first and give its `model`"
        raise ValueError(message)
    for one in known_experts:
        one.module.forward = functools.partial(experts.forward, one)
    changes += install_shared_experts(base)
    if known_blocks:
        changes += install_blocks(base, known_blocks)
    if loss:
        try:
            scale = recognise_head(base)
        except Unsupported as reason:
            changes.append(f"head and loss: left alone, because {reason}")
        else:
            head.install(base, scale)
            changes.append(FUSED_HEAD)
    base.fused_changes = tuple(changes)
    return changes


def applied(model: Any) -> list[str]:
    """What `apply` changed, less what a trainer has taken over since. Empty if it has not been called."""
    base = base_of(model)
    changes = list(getattr(base, "fused_changes", ()))
    if FUSED_HEAD in changes and has_trl_head(base):
        changes[changes.index(FUSED_HEAD)] = f"head and loss: left alone, because {TRL_HAS_THE_LOSS}"
    return changes


def suits(model: Any) -> bool:
    """Whether `apply` would take its fastest route through every block and the head. It changes nothing."""
    return not obstacles(model)


def obstacles(model: Any) -> list[str]:
    """The parts through which `apply` would not take its fastest route, each with its reason."""
    base = base_of(model)
    block_notes, expert_notes = survey_blocks(base)[1], survey_experts(base)[1]
    found = [] if block_notes else ["it has no list of layers"]
    found += worded({note: some for note, some in block_notes.items() if note != "fused"})
    found += [f"experts of {line}" for line in worded(expert_notes) if not line.endswith(": fused")]
    try:
        recognise_head(base)
    except Unsupported as reason:
        found.append(f"head and loss: left alone, because {reason}")
    return found


def spares_a_merge(model: Any) -> bool:
    """Whether `apply` would fuse the head, and experts whose adapters peft would merge in every pass."""
    base = base_of(model)
    known, notes = survey_experts(base)
    has_adapters = any(experts.unwrap(one.module)[0] for one in known)
    return has_adapters and set(notes) == {"fused"} and has_plain_head(base)


def takes_linear_attention(model: Any) -> bool:
    """Whether `apply` would run every layer of linear attention on its own kernels."""
    base = base_of(model)
    fused = [one.block for one in survey_blocks(base)[0]]
    return all(layer in fused for layer in blocks_of(base) if hasattr(layer, "linear_attn"))


def has_sinks(model: Any) -> bool:
    """For a model whose blocks can all be fused. If so, `apply` replaces whichever attention it has."""
    return all(find_parts(layer).sinks is not None for layer in blocks_of(base_of(model)))


def has_plain_head(base: Any) -> bool:
    try:
        recognise_head(base)
    except Unsupported:
        return False
    return True


def decoder_of(base: Any) -> Any:
    """The body, or the part of it that text goes through."""
    return getattr(base.base_model, "language_model", base.base_model)


def blocks_of(base: Any) -> list[Any]:
    return list(getattr(decoder_of(base), "layers", ()))


def survey_blocks(base: Any) -> tuple[list[Recognised], Notes]:
    known = []
    notes = defaultdict(list)
    for index, layer in enumerate(blocks_of(base)):
        try:
            known.append(recognise.recognise_block(layer, decoder_of(base)))
        except Unsupported as reason:
            notes[f"left alone, because {reason}"].append(index)
        else:
            slow = block.why_unfolded(layer)
            notes[f"fused around the linear layers, because {slow}" if slow else "fused"].append(index)
    return known, notes


def survey_parts(base: Any, find: Callable[[Any], list[Any]], probe: Callable[[Any], Any]) -> tuple[list[Any], Notes]:
    """Of the modules that `find` finds in each block. They are fused even in a block that is left alone."""
    known = []
    notes = defaultdict(list)
    for index, layer in enumerate(blocks_of(base)):
        for module in find(layer):
            try:
                known.append(probe(module))
            except Unsupported as reason:
                notes[f"left alone, because {reason}"].append(index)
            else:
                notes["fused"].append(index)
    return known, notes


def survey_experts(base: Any) -> tuple[list[experts.RecognisedExperts], Notes]:
    return survey_parts(base, experts.find_experts, recognise_experts)


def install_shared_experts(base: Any) -> list[str]:
    known, notes = survey_parts(base, shared_experts.find_shared_experts, shared_experts.recognise_shared_expert)
    for one in known:
        one.module.forward = functools.partial(shared_experts.forward, one)
    return [f"shared experts of {line}" for line in worded(notes)]


def install_blocks(base: Any, known: list[Recognised]) -> list[str]:
    """And what goes with them. The model's attention is replaced only if no block has code of its own around it."""
    changes = []
    config = base.config.get_text_config()
    for one in known:
        one.block.forward = functools.partial(block.forward, one)
    if len(known) == len(blocks_of(base)):
        if has_sinks(base):
            replaced = attention_name(config)
            set_attention_name(config, sinks.NAME)
            changes.append(f"attention with sinks: on flash attention where it can be, in place of {replaced}")
        elif window.install(config):
            changes.append("sliding window: on flash attention where it can be")
    norm = getattr(decoder_of(base), "norm", None)
    if type(norm) is type(known[0].block.input_layernorm) and block.is_plain(norm):
        vars(norm)["forward"] = functools.partial(block.final_norm, norm, style=known[0].style)
        changes.append("final norm: fused")
    return changes


def worded(notes: Notes) -> list[str]:
    return [f"{'block' if len(some) == 1 else 'blocks'} {spans(some)}: {note}" for note, some in notes.items()]


def spans(numbers: list[int]) -> str:
    """Such as `0-3, 7`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
