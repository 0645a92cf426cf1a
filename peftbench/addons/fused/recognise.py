"""Decides whether a block computes what the fused code computes.

Names are not enough: Granite has Llama's parts and scales its residuals, and SmolLM3 skips the rotary embedding in
some layers. So a copy of the module, with cheap stand-ins for its matrices, runs its own code on a few random tokens.
"""

import copy
import itertools
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..linear_attention import CONVOLUTION, DELTA_RULE, families_of, replacing
from .activation import GEGLU, SWIGLU, Activation
from .block import NOT_FOR_ATTENTION
from .compat import parameters_of, set_attention_name
from .delta_net import PROJECTIONS, own_weights
from .delta_scan import WIDEST_HEAD
from .layout import Layout, Recognised, Style, find_parts
from .plain import llama_block, mix, plain_convolution, plain_delta_rule, plain_gated, plain_norm
from .probing import TOKENS, StandIn, StandInExperts, StandInMixture, StandInRouter, Unsupported, agree, draw
from .reading import is_plain
from .recognise_head import recognise_head

PROBE = "peftbench_probe"
GIVEN_AT_EACH_CALL = ("position_ids", "use_cache", *NOT_FOR_ATTENTION)


def recognise_block(block: Any, body: Any) -> Recognised:
    try:
        layout = find_parts(block)
        eager = sys.modules[type(layout.attention).__module__].eager_attention_forward
        layout.fixed_weights()
    except AttributeError as error:
        raise Unsupported(f"it has no {error.name}") from error
    if layout.is_linear:
        require_known_delta_net(layout.attention)
    require_known_parts(layout, body)
    try:
        style, options = find_style(layout, None if layout.is_linear else rotary_width(layout, body))
    except Unsupported:
        raise
    except Exception as error:  # Another architecture can fail on these inputs in any way.
        raise Unsupported(f"it does not run as a Llama block does ({type(error).__name__})") from error
    dropout = None if layout.is_linear else getattr(layout.attention, "attention_dropout", "absent")
    if options is None or options.pop("dropout", None) != dropout:
        raise Unsupported("it does not compute what a Llama block does")
    return Recognised(block, layout.bypassed(), eager, options, style)


def require_known_parts(layout: Layout, body: Any) -> None:
    known = {module for part in (*layout.all_norms(), *layout.called()) for module in part.modules()}
    read = [layout.sinks, layout.output_scale, *layout.fixed_weights()]
    for name, module in layout.block.named_modules():
        tensors = [*parameters_of(module).values(), *module.buffers(recurse=False)]
        has_tensors = any(all(tensor is not one for one in read) for tensor in tensors if tensor is not None)
        drops_out = bool(getattr(module, "p", None))
        if module not in known and (has_tensors or drops_out):
            raise Unsupported(f"{name or 'the block'} has weights or dropout of its own")
    if "forward" in vars(layout.block) or not all(map(is_plain, layout.bypassed())):
        raise Unsupported("it is already fused, patched or hooked")
    if any(
        getattr(layer.self_attn, "is_kv_shared_layer", False) for layer in body.layers if hasattr(layer, "self_attn")
    ):
        raise Unsupported("blocks share their keys and values")
    norms = layout.all_norms()
    has_epsilons = all(hasattr(norm, "variance_epsilon") or hasattr(norm, "eps") for norm in norms)
    if not has_epsilons or not all(
        hasattr(norm, "weight") for norm in (*layout.norms[:2], *layout.output_norms, *layout.side_norms)
    ):
        raise Unsupported("its norms are not Llama's")
    if any(parameter.requires_grad for norm in norms for parameter in norm.parameters()):
        raise Unsupported("its norms are trainable")


def require_known_delta_net(module: Any) -> None:
    if not families_of([module]) or type(module.conv1d) is not nn.Conv1d:
        raise Unsupported("its linear attention is not Qwen3.5's, or its convolution is adapted")
    if module.conv1d.bias is not None or any(
        getattr(getattr(module, name), "bias", None) is not None for name in PROJECTIONS
    ):
        raise Unsupported("its linear attention has biases")
    if any(weight.requires_grad for weight in own_weights(module)):
        raise Unsupported("its convolution or its decays are trainable")
    if max(module.head_k_dim, module.head_v_dim) > WIDEST_HEAD:
        raise Unsupported(f"its linear attention has heads wider than {WIDEST_HEAD}")


def rotary_width(layout: Layout, body: Any) -> int:
    """How much of a head is rotated."""
    rotary = getattr(body, "rotary_emb", None)
    of_layer_type = getattr(rotary, f"{getattr(layout.attention, 'layer_type', '')}_inv_freq", ())
    width = 2 * len(getattr(rotary, "inv_freq", of_layer_type))
    if not 0 < width <= getattr(layout.attention, "head_dim", 0):
        raise Unsupported("the model has no rotary embedding that fits its heads")
    return width


def twin_of(layout: Layout, random: torch.Generator, returns_pair: bool = False) -> Layout:
    """A copy on the CPU that has the block's code and none of its weights."""
    swaps: dict[int, Any] = {id(layer): StandIn(layer, random) for layer in layout.linears()}
    swaps |= {id(weight): nn.Parameter(draw(random, *weight.shape)) for weight in layout.fixed_weights()}
    swaps |= dict(zip(map(id, layout.side_experts), (StandInRouter(), StandInExperts()), strict=False))
    if layout.is_mixture:
        swaps[id(layout.block.mlp)] = StandInMixture(returns_pair)
    if layout.output_scale is not None:
        swaps[id(layout.output_scale)] = draw(random, 1)
    parts = {name: value for name, value in vars(layout).items() if name != "style"}
    twin = Layout(**copy.deepcopy(parts, swaps), style=layout.style)
    twin.block.train()
    return twin


def find_activation(mlp: Any, layers: list[Any], x: Tensor) -> Activation:
    """Of an MLP whose `layers` are stand-ins. Large tokens show a clamp."""
    for activation in (SWIGLU, GEGLU):
        if all(agree(mlp(tokens), plain_gated(layers, activation, tokens)) for tokens in (x, 1000 * x)):
            return activation
    raise Unsupported("its MLP is neither SwiGLU nor GeGLU")


@torch.no_grad()
def find_style(layout: Layout, rotated: int | None) -> tuple[Style, dict[str, Any] | None]:
    """The style that the norms and the MLP show, and what `probe_block` then says of the whole block."""
    random = torch.Generator().manual_seed(0)
    twin = twin_of(layout, random)
    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) / 4  # Activations differ most near zero.
    norm = twin.norms[0]
    gain_offset = 1.0 if agree(norm(x), plain_norm(norm, x, 1.0)) else 0.0
    activation = SWIGLU if layout.is_mixture else find_activation(twin.block.mlp, [*twin.gate_up, twin.down], x)
    style = Style(activation, gain_offset, norms_widen=norm(x.bfloat16()).dtype == torch.float32)

    failures = []
    for half_angles, returns_pair in itertools.product((False, True), repeat=2):
        candidate = replace(style, half_angles=half_angles)
        try:
            return candidate, probe_block(replace(layout, style=candidate), returns_pair, rotated)
        except (RuntimeError, ValueError, TypeError) as error:  # Angles of the wrong size, or a wrong kind of result.
            failures.append(error)
    raise failures[0]


@torch.no_grad()
def probe_linear_block(layout: Layout, returns_pair: bool) -> dict[str, Any] | None:
    """No options, or None if the block differs from `llama_block`. Its kernels may need a GPU, and are not called."""
    random = torch.Generator().manual_seed(0)
    twin = twin_of(layout, random, returns_pair)
    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) + 1
    with (
        replacing([twin.attention], CONVOLUTION, lambda _: plain_convolution),
        replacing([twin.attention], DELTA_RULE, lambda _: plain_delta_rule),
    ):
        found = twin.block.forward(x, position_embeddings=None)
    return {} if agree(found, llama_block(twin, x, None, None)) else None


@torch.no_grad()
def probe_block(layout: Layout, returns_pair: bool = False, rotated: int | None = None) -> dict[str, Any] | None:
    """The options that the block hands to attention, or None if it differs from `llama_block`."""
    if layout.is_linear:
        return probe_linear_block(layout, returns_pair)
    random = torch.Generator().manual_seed(0)
    calls = []
    twin = twin_of(layout, random, returns_pair)
    set_attention_name(twin.attention.config, PROBE)

    def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        calls.append((mask, options))
        return mix(*(x.transpose(1, 2) for x in (query, key, value))), None

    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) + 1
    repeats = 2 if layout.style.half_angles else 1
    cos, sin = draw(random, 2, 1, TOKENS, (rotated or layout.attention.head_dim) // repeats)
    mask = draw(random, 1, 1, TOKENS, TOKENS)
    inputs = {"position_ids": torch.arange(TOKENS, device="cpu")[None] * 2**20, "position_embeddings": (cos, sin)}
    ALL_ATTENTION_FUNCTIONS[PROBE] = attention
    try:
        found = twin.block.forward(x, attention_mask=mask, shared_kv_states={}, **inputs)
    finally:
        del ALL_ATTENTION_FUNCTIONS[PROBE]
    [(seen_mask, options)] = calls
    passed_on = seen_mask is mask and options.pop("s_aux", None) is twin.sinks
    options = {name: value for name, value in options.items() if name not in GIVEN_AT_EACH_CALL}
    constant = not any(isinstance(value, Tensor) for value in options.values())
    wanted = llama_block(twin, x, cos.repeat(1, 1, repeats), sin.repeat(1, 1, repeats))
    return options if passed_on and constant and agree(found, wanted) else None


# Released names.


def require_plain_head(model: Any) -> None:
    """Also refuses a scale, which `head.install` applies only if it is given it."""
    if recognise_head(model) != 1:
        raise Unsupported("the loss is not plain cross-entropy of the head's output")
