"""The fused forward pass of one block.

It looks up the block's modules and weights at every call, so it follows FSDP2 and peft's changes of adapter.
Where the linear layers are plain LoRA, it does their work itself ("folded"). Otherwise it calls them, and fuses
only what lies between them.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import DryRun
from ..fp8 import Fp8Linear
from ..fp8.kernels import FP8
from . import functions, nf4
from .compat import attention_name, children_of, has_hooks, parameters_of
from .layers import Linear, as_arguments, has_dropout
from .low_rank import MAX_RANK
from .masks import Dropout
from .mlp import mlp
from .pointwise import INTERPRETED


@dataclass(frozen=True)
class Layout:
    """A block's parts, by their jobs."""

    block: Any
    attention: Any
    norms: list[Any]  # Before attention and before the MLP; then those of the query and key heads, if any.
    qkv: list[Any]  # Three layers, or one that does the work of all.
    out: Any
    gate_up: list[Any]  # Two layers, or one.
    down: Any

    def linears(self) -> list[Any]:
        return [*self.qkv, self.out, *self.gate_up, self.down]

    def bypassed(self) -> list[Any]:
        """The modules that the fused code never calls."""
        linears = self.linears()
        parents = (self.block, self.attention, self.block.mlp)
        return [child for parent in parents for child in children_of(parent).values() if child not in linears]


@dataclass(frozen=True)
class Recognised:
    """A block as it was when it was found to be a Llama block."""

    block: Any
    bypassed: list[Any]
    eager_attention: Any  # Its family's own function for attention without a kernel.
    attention_options: dict[str, Any]  # What its own code hands to attention, dropout aside.


def find_parts(block: Any) -> Layout:
    attention = block.self_attn
    norms = [block.input_layernorm, block.post_attention_layernorm]
    if "q_norm" in children_of(attention):
        norms += [attention.q_norm, attention.k_norm]
    if "qkv_proj" in children_of(attention):
        qkv = [attention.qkv_proj]
    else:
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    if "gate_up_proj" in children_of(block.mlp):
        gate_up = [block.mlp.gate_up_proj]
    else:
        gate_up = [block.mlp.gate_proj, block.mlp.up_proj]
    return Layout(block, attention, norms, qkv, attention.o_proj, gate_up, block.mlp.down_proj)


def is_plain(module: Any) -> bool:
    """Whether calling the module runs its class's code and nothing else."""
    return "forward" not in vars(module) and not has_hooks(module)


def is_frozen_linear(module: Any, kinds: tuple[type, ...] = (nn.Linear,)) -> bool:
    return (
        type(module) in kinds
        and is_plain(module)
        and not any(tensor.requires_grad for tensor in parameters_of(module).values() if tensor is not None)
    )


def read_frozen(module: Any) -> Linear | str:
    """A layer without its adapter."""
    if is_frozen_linear(module, (nn.Linear, Fp8Linear)):
        return Linear(module.weight, module.bias, None, None, 0.0, parameters_of(module).get("weight_scale"))
    quantise = sys.modules.get("peftbench.addons.quantise")  # Importing it would need bitsandbytes.
    if quantise is None or not is_frozen_linear(module, (quantise.Nf4Linear,)):
        return "one is not a frozen nn.Linear without hooks"
    if module.in_features % nf4.BLOCK:
        return f"the inputs of a 4-bit one are no multiple of {nf4.BLOCK}"
    return Linear(module.codes, module.bias, None, None, 0.0, module.scales)


def read_linear(module: Any) -> Linear | str:
    """The tensors of a layer and its adapter, or the reason why they are not all there is to it."""
    adapted = type(module) is lora.Linear and is_plain(module)
    base = read_frozen(module.base_layer if adapted else module)
    if not adapted or isinstance(base, str):
        return base
    if module.merged and module.disable_adapters:
        return "an adapter is both merged and disabled"
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.merged or module.disable_adapters or not active:
        return base
    name = active[0]
    a = module.lora_A[name]
    b = module.lora_B[name]
    dropout = module.lora_dropout[name]
    if len(active) > 1 or name in module.lora_variant or b.bias is not None or not all(map(is_plain, (a, b, dropout))):
        return "one has more than a single plain LoRA adapter"
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "p", 0) == 1:
        return "an adapter's dropout is not plain"
    if a.out_features > MAX_RANK:
        return f"the rank is above {MAX_RANK}"
    rate = dropout_rate(dropout)
    scale = float(module.scaling[name]) / (1 - (rate or 0))
    unseeded = None if rate is None else Dropout(None, rate)
    return Linear(base.weight, base.bias, a.weight, b.weight, scale, base.row_scales, unseeded)


def dropout_rate(module: Any) -> float | None:
    """None where its kernels are not needed. An idle one keeps them if there are gradients, so a check covers them."""
    if not getattr(module, "p", 0) or not (module.training or torch.is_grad_enabled()):
        return None
    return module.p if module.training else 0.0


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
    if not alike or any(module.weight.dtype != x.dtype for module in layout.norms):
        return None
    return with_seeds(layers, x.device)


def can_launch_on(x: Tensor) -> bool:
    return x.is_cuda or INTERPRETED or DryRun.active


def norm_arguments(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon


def norm(module: Any, x: Tensor) -> Tensor:
    return functions.Norm.apply(x, *norm_arguments(module))


def final_norm(module: Any, x: Tensor) -> Tensor:
    if module.weight.requires_grad or not can_launch_on(x):  # Only generation gets this far on a CPU.
        return type(module).forward(module, x)
    with torch.cuda.device_of(x):
        return norm(module, x)


def split_heads(layout: Layout, outs: list[Tensor], rows: int, length: int) -> list[Tensor]:
    """Query, key and value, each as rows x length x heads x head size."""
    heads = [out.view(rows, length, -1, layout.attention.head_dim) for out in outs]
    if len(heads) == 3:
        return heads
    groups = layout.attention.num_key_value_groups
    shared = heads[0].shape[2] // (groups + 2)
    return list(heads[0].split_with_sizes([groups * shared, shared, shared], 2))


def attend(
    known: Recognised, layout: Layout, heads: list[Tensor], angles: Any, mask: Any, cache: Any, more: dict[str, Any]
) -> Tensor:
    module = layout.attention
    query, key, value = heads
    cos, sin = (angle.contiguous() for angle in angles)
    if len(layout.norms) == 4:
        query = norm(layout.norms[2], query)
        key = norm(layout.norms[3], key)
    query = functions.Rotate.apply(query, cos, sin).transpose(1, 2)
    key = functions.Rotate.apply(key, cos, sin).transpose(1, 2)
    value = value.transpose(1, 2)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    attention = ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module.config), known.eager_attention)
    options = {"dropout": module.attention_dropout if module.training else 0.0} | known.attention_options | more
    mixed = attention(module, query, key, value, mask, **options)[0]
    return mixed.reshape(len(query) * query.shape[2], -1)


def run_folded(layout: Layout, layers: list[Linear], x: Tensor, mix: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """`x` has a row for each token. `mix` is attention, from the projections' outputs."""
    count = len(layout.qkv)
    x, *outs = functions.NormAndProject.apply(x, *norm_arguments(layout.norms[0]), *as_arguments(layers[:count]))
    x = functions.ProjectAndAdd.apply(mix(outs), x, *layers[count])
    return mlp(x, *norm_arguments(layout.norms[1]), layers[count + 1 :])


def run_around_linears(layout: Layout, x: Tensor, mix: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """`x` is rows x length x width."""
    rows, length, _ = x.shape
    normed = norm(layout.norms[0], x)
    x = x + layout.out(mix([layer(normed) for layer in layout.qkv]).view(rows, length, -1))
    normed = norm(layout.norms[1], x)
    hidden = functions.SwiGlu.apply(*(layer(normed).flatten(0, 1) for layer in layout.gate_up))
    return x + layout.down(hidden.view(rows, length, -1))


def forward(known: Recognised, hidden_states: Tensor, **inputs: Any) -> Tensor:
    layout = find_parts(known.block)
    cache_name = next((name for name, value in inputs.items() if isinstance(value, Cache)), None)  # It varies.
    if cache_name and not layout.block.training:  # Generation is not what these kernels are for.
        return type(layout.block).forward(layout.block, hidden_states, **inputs)
    unchanged = layout.bypassed() == known.bypassed and all(map(is_plain, known.bypassed))
    if not unchanged or any(module.weight.requires_grad for module in layout.norms) or inputs.get("output_attentions"):
        reasons = "hooks, replaced parts, a trainable norm or output_attentions"
        warnings.warn(f"A fused block runs its stock code, because it has {reasons}.", stacklevel=2)
        return type(layout.block).forward(layout.block, hidden_states, **inputs)
    if not can_launch_on(hidden_states):
        raise RuntimeError(f"The fused kernels need a CUDA device, and the model is on {hidden_states.device}.")
    angles = inputs.pop("position_embeddings")
    mask = inputs.pop("attention_mask", None)
    cache = inputs.pop(cache_name) if cache_name else None
    rows, length, width = hidden_states.shape

    def mix(outs: list[Tensor]) -> Tensor:
        heads = split_heads(layout, outs, rows, length)
        return attend(known, layout, heads, angles, mask, cache, inputs)

    with torch.cuda.device_of(hidden_states):  # Triton launches on the current device.
        if layers := folded_layers(layout, hidden_states):
            return run_folded(layout, layers, hidden_states.contiguous().view(-1, width), mix).view(rows, length, width)
        return run_around_linears(layout, hidden_states, mix)
