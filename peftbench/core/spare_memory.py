"""What --fast adds to the fused kernels where memory is spare: gathered blocks, and attention's output."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .derived import could_keep_gathered, keeping_attention, shard_count
from .model.config import Config, head_size_of
from .model.experts import active_experts
from .model.structure import weight_groups
from .options import LONG_ROW, LONG_ROW_IN_A_GRAPH, Options, altered
from .parallel.shards import kept_bytes, tensor_bytes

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
