"""Softmax attention in a fused block, from the outputs of its projections to the input of its last."""

from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import functions, varlen, wide_heads, window
from .compat import attention_name
from .gates import OutputGate
from .layout import Layout, Recognised
from .norms import norm

PACKED = "peftbench_varlen"  # The attention of --packing. It can be handed a kernel.


def split_heads(layout: Layout, outs: list[Tensor], rows: int, length: int) -> list[Tensor]:
    """Query, key and value, and then any output gate, each as rows x length x heads x head size."""
    heads = [out.view(rows, length, -1, layout.attention.head_dim) for out in outs]
    if layout.has_output_gate:
        query, gate = heads[0].unflatten(2, (-1, 2)).unbind(3)
        return [query, *heads[1:], gate]
    if len(heads) > 1:
        return [heads[0], heads[1], heads[-1]]
    groups = layout.attention.num_key_value_groups
    shared = heads[0].shape[2] // (groups + 2)
    return list(heads[0].split_with_sizes([groups * shared, shared, shared], 2))


def attend(
    known: Recognised, layout: Layout, heads: list[Tensor], angles: Any, mask: Any, cache: Any, more: dict[str, Any]
) -> Tensor:
    module = layout.attention
    normed = [norm(its_norm, head, layout.style) for its_norm, head in zip(layout.norms[2:], heads, strict=False)]
    query, key, value, *gates = *normed, *heads[len(normed) :]
    cos, sin = (angle.repeat(1, 1, 2) if layout.style.half_angles else angle.contiguous() for angle in angles)
    query = functions.Rotate.apply(query, cos, sin).transpose(1, 2)
    key = functions.Rotate.apply(key, cos, sin).transpose(1, 2)
    value = value.transpose(1, 2)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    options = {"dropout": module.attention_dropout if module.training else 0.0} | known.attention_options | more
    if layout.sinks is not None:
        options["s_aux"] = layout.sinks
    if attention_name(module.config) == PACKED and varlen.suits(query, key, value):
        options["varlen_kernel"] = varlen.attention
    is_packed = mask is None and more.get("cu_seq_lens_q") is not None
    if is_packed and window.needs_wide_heads(module, query, key, value, options):
        mixed = wide_heads.attention(query, key, value, options.get("scaling"), more["cu_seq_lens_q"])
    else:
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module.config), known.eager_attention)
        mixed = attention(module, query, key, value, mask, **options)[0]
    for gate in gates:
        mixed = OutputGate.apply(mixed.reshape(-1, module.head_dim), gate.flatten(0, 2), None, 0.0)
    return mixed.reshape(len(query) * query.shape[2], -1)
