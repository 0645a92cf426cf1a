"""Fused LoRA training for Llama-like models: `apply(model)` on a peft model, then train as before."""

import functools
from collections import defaultdict
from typing import Any

from .. import base_of
from . import block, head, recognise, window


def apply(model: Any, loss: bool = True) -> list[str]:
    """Change the model in place, and return what was changed and what was left alone.

    Call it after peft, and before DDP or FSDP2. The model may be on the meta device. No weight is moved or copied.
    With `loss`, a training pass that is given `labels` returns its loss and no logits.
    Raises ValueError, and changes nothing, if no block can be fused.
    """
    base = base_of(model)
    known = []
    notes = defaultdict(list)  # The blocks that each is about.
    for index, layer in enumerate(getattr(base.base_model, "layers", ())):
        try:
            known.append(recognise.recognise_block(layer, base.base_model))
        except recognise.Unsupported as reason:
            notes[f"left alone, because {reason}"].append(index)
        else:
            slow = block.why_unfolded(layer)
            notes[f"fused around the linear layers, because {slow}" if slow else "fused"].append(index)
    changes = [f"{'block' if len(some) == 1 else 'blocks'} {spans(some)}: {note}" for note, some in notes.items()]
    if not known:
        reasons = "; ".join(changes) or "it has no list of layers"
        raise ValueError(f"No block of {type(base).__name__} can be fused ({reasons})")
    for one in known:
        one.block.forward = functools.partial(block.forward, one)
    if len(known) == len(base.base_model.layers) and window.install(base.config):
        changes.append("sliding window: on flash attention where it can be")
    norm = getattr(base.base_model, "norm", None)
    if type(norm) is type(known[0].block.input_layernorm) and block.is_plain(norm):
        vars(norm)["forward"] = functools.partial(block.final_norm, norm)
        changes.append("final norm: fused")
    if loss:
        try:
            recognise.require_plain_head(base)
        except recognise.Unsupported as reason:
            changes.append(f"head and loss: left alone, because {reason}")
        else:
            head.install(base)
            changes.append("head and loss: fused, in chunks")
    return changes


def suits(model: Any) -> bool:
    """Whether `apply` would take its fastest route through every block and the head. It changes nothing."""
    base = base_of(model)
    try:
        known = [recognise.recognise_block(layer, base.base_model) for layer in getattr(base.base_model, "layers", ())]
        recognise.require_plain_head(base)
    except recognise.Unsupported:
        return False
    return bool(known) and not any(block.why_unfolded(one.block) for one in known)


def spans(numbers: list[int]) -> str:
    """Such as `0-3, 7`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
