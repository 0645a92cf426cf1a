"""The fused forward pass of one block.

It looks up the block's modules and weights at every call, so it follows FSDP2 and peft's changes of adapter.
Where the linear layers are plain LoRA, it does their work itself ("folded"). Otherwise it calls them, and fuses
only what lies between them.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..fp8.kernels import FP8
from . import functions
from .compat import attention_name
from .layers import Linear, as_arguments, has_dropout
from .layout import LLAMA, Layout, Recognised, Style, epsilon_of, find_parts
from .masks import Dropout
from .mlp import mlp
from .norms import AddNorm, Norm, SkipAndNorm
from .pointwise import can_launch_on
from .reading import is_frozen_linear, is_plain, read_linear  # noqa: F401  The first is a released name here.

NOT_FOR_ATTENTION = ("per_layer_input", "shared_kv_states")  # Gemma 4's. A block that uses them is not recognised.


def with_seeds(layers: list[Linear], device: torch.device) -> list[Linear]:
    """The seeds come from torch's generator, so they repeat under a checkpoint and after a resume."""
    if not has_dropout(layers):
        return layers
    rates = [layer.dropout.rate if layer.dropout else 0.0 for layer in layers]
    seeds = torch.zeros(len(layers), dtype=torch.long, device=device)
    if any(rates):  # Idle dropout draws nothing, as in stock.
        seeds.random_()
    return [
        layer if layer.a is None else layer._replace(dropout=Dropout(seed, rate))
        for layer, seed, rate in zip(layers, seeds, rates, strict=True)
    ]


def why_unfolded(block: Any) -> str | None:
    layers = map(read_linear, find_parts(block).linears())
    return next((reason for reason in layers if isinstance(reason, str)), None)


def folded_layers(layout: Layout, x: Tensor) -> list[Linear] | None:
    """The block's linear layers in the dtype of `x`, or None if they must be called."""
    autocast = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype
    if autocast or torch.are_deterministic_algorithms_enabled():  # The MLP's backward pass adds in no fixed order.
        return None
    layers = []
    for layer in map(read_linear, layout.linears()):
        if isinstance(layer, str):
            return None
        if layer.a is not None:
            layer = layer._replace(a=layer.a.to(x.dtype).contiguous(), b=layer.b.to(x.dtype).contiguous())
        layers.append(layer)
    dtypes = {layer.row_scales.dtype if layer.is_nf4 else layer.weight.dtype for layer in layers}  # Of the matmuls.
    alike = dtypes in ({x.dtype}, {FP8})
    if not alike or any(gain.dtype != x.dtype for gain in layout.gains()):
        return None
    return with_seeds(layers, x.device)


def norm_arguments(module: Any, style: Style = LLAMA) -> tuple[Tensor, float]:
    """Its gain and its epsilon. In bfloat16, adding the offset would round the weight."""
    gain = module.weight.float() + style.gain_offset if style.gain_offset else module.weight
    return gain, epsilon_of(module)


def norm(module: Any, x: Tensor, style: Style = LLAMA) -> Tensor:
    if not hasattr(module, "weight"):
        return Norm.apply(x, x.new_ones(x.shape[-1]), epsilon_of(module))
    dtype = torch.promote_types(x.dtype, module.weight.dtype) if style.norms_widen else x.dtype
    return Norm.apply(x, *norm_arguments(module, style), dtype)


def final_norm(module: Any, x: Tensor, style: Style = LLAMA) -> Tensor:
    if module.weight.requires_grad or not can_launch_on(x):  # Only generation gets this far on a CPU.
        return type(module).forward(module, x)
    with torch.cuda.device_of(x):
        return norm(module, x, style)


def split_heads(layout: Layout, outs: list[Tensor], rows: int, length: int) -> list[Tensor]:
    """Query, key and value, each as rows x length x heads x head size."""
    heads = [out.view(rows, length, -1, layout.attention.head_dim) for out in outs]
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
    query, key, value = *normed, *heads[len(normed) :]
    cos, sin = (angle.repeat(1, 1, 2) if layout.style.half_angles else angle.contiguous() for angle in angles)
    query = functions.Rotate.apply(query, cos, sin).transpose(1, 2)
    key = functions.Rotate.apply(key, cos, sin).transpose(1, 2)
    value = value.transpose(1, 2)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    attention = ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module.config), known.eager_attention)
    options = {"dropout": module.attention_dropout if module.training else 0.0} | known.attention_options | more
    if layout.sinks is not None:
        options["s_aux"] = layout.sinks
    mixed = attention(module, query, key, value, mask, **options)[0]
    return mixed.reshape(len(query) * query.shape[2], -1)


def call_mixture(layout: Layout, normed: Tensor) -> Tensor:
    """The family's own code routes the tokens. gpt-oss's also returns the router's weights."""
    out = layout.block.mlp(normed)
    return out[0] if isinstance(out, tuple) else out


def run_folded(layout: Layout, layers: list[Linear], x: Tensor, mix: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """`x` is rows x length x width. `mix` is attention, from the projections' outputs."""
    shape = x.shape
    count = len(layout.qkv)
    before_attention, before_mlp = (norm_arguments(module, layout.style) for module in layout.norms[:2])
    after_attention, after_mlp = [norm_arguments(module, layout.style) for module in layout.output_norms] or (
        None,
        None,
    )

    x = x.contiguous().view(-1, shape[-1])
    x, *outs = functions.NormAndProject.apply(x, *before_attention, *as_arguments(layers[:count]))
    if after_attention:
        x = AddNorm.apply(x, functions.ProjectAndAdd.apply(mix(outs), None, *layers[count]), *after_attention)
    else:
        x = functions.ProjectAndAdd.apply(mix(outs), x, *layers[count])
    if not layout.is_mixture:
        return mlp(x, *before_mlp, layers[count + 1 :], layout.style.activation, after_mlp).view(shape)
    x, normed = SkipAndNorm.apply(x, *before_mlp)
    out = call_mixture(layout, normed.view(shape)).reshape(x.shape)
    return (AddNorm.apply(x, out.contiguous(), *after_mlp) if after_mlp else x + out).view(shape)


def run_around_linears(layout: Layout, x: Tensor, mix: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """Takes what `run_folded` does."""
    rows, length, _ = x.shape
    style = layout.style

    def output_norm(index: int, out: Tensor) -> Tensor:
        return norm(layout.output_norms[index], out, style) if layout.output_norms else out

    normed = norm(layout.norms[0], x, style)
    x = x + output_norm(0, layout.out(mix([layer(normed) for layer in layout.qkv]).view(rows, length, -1)))
    normed = norm(layout.norms[1], x, style)
    if layout.is_mixture:
        return x + output_norm(1, call_mixture(layout, normed.clone()))  # Mixtral's jitter writes to its input.
    hidden = functions.Gated.apply(style.activation, *(layer(normed).flatten(0, 1) for layer in layout.gate_up))
    return x + output_norm(1, layout.down(hidden.view(rows, length, -1)))


def forward(known: Recognised, hidden_states: Tensor, *positional: Any, **inputs: Any) -> Tensor:
    """Gemma 4 gives its blocks one more positional input, which is None for those that are recognised."""
    layout = find_parts(known.block, known.style)
    cache_name = next((name for name, value in inputs.items() if isinstance(value, Cache)), None)  # It varies.
    if cache_name and not layout.block.training:  # Generation is not what these kernels are for.
        return type(layout.block).forward(layout.block, hidden_states, *positional, **inputs)
    unchanged = layout.bypassed() == known.bypassed and all(map(is_plain, known.bypassed))
    usual_call = not inputs.get("output_attentions") and all(value is None for value in positional)
    rotates = inputs.get("position_embeddings") is not None
    if not (unchanged and usual_call and rotates) or any(gain.requires_grad for gain in layout.gains()):
        reasons = "hooks, replaced parts, a trainable norm, no rotary angles, positional inputs or output_attentions"
        warnings.warn(f"A fused block runs its stock code, because it has {reasons}.", stacklevel=2)
        return type(layout.block).forward(layout.block, hidden_states, *positional, **inputs)
    if not can_launch_on(hidden_states):
        raise RuntimeError(f"The fused kernels need a CUDA device, and the model is on {hidden_states.device}.")
    angles = inputs.pop("position_embeddings")
    mask = inputs.pop("attention_mask", None)
    cache = inputs.pop(cache_name) if cache_name else None
    more = {name: value for name, value in inputs.items() if name not in NOT_FOR_ATTENTION}
    rows, length, _ = hidden_states.shape

    def mix(outs: list[Tensor]) -> Tensor:
        heads = split_heads(layout, outs, rows, length)
        return attend(known, layout, heads, angles, mask, cache, more)

    with torch.cuda.device_of(hidden_states):  # Triton launches on the current device.
        if layers := folded_layers(layout, hidden_states):
            out = run_folded(layout, layers, hidden_states, mix)
        else:
            out = run_around_linears(layout, hidden_states, mix)
    return out if layout.output_scale is None else out * layout.output_scale.to(out.dtype)
