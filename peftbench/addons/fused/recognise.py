"""Decides whether a block or a head computes what the fused code computes.

Names are not enough: Granite has Llama's parts and scales its residuals, and SmolLM3 skips the rotary embedding in
some layers. So a copy of the module, with cheap stand-ins for its matrices, runs its own code on a few random tokens.
"""

import copy
import itertools
import sys
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .activation import GEGLU, SWIGLU
from .block import NOT_FOR_ATTENTION, call_mixture, split_heads
from .compat import parameters_of, set_attention_name
from .head import cap_of, has_router_loss, router_loss
from .layout import Layout, Recognised, Style, epsilon_of, find_parts
from .reading import is_frozen_linear, is_plain

TOKENS = 4
PROBE = "peftbench_probe"
GIVEN_AT_EACH_CALL = ("position_ids", "use_cache", *NOT_FOR_ATTENTION)


class Unsupported(Exception):
    """The message completes "left alone, because"."""


class StandIn(nn.Module):
    """A linear map with one random entry a row. They are large, so that any clamp or soft cap shows."""

    def __init__(self, layer: Any, random: torch.Generator) -> None:
        super().__init__()
        self.picks = torch.randint(layer.in_features, (layer.out_features,), generator=random, device="cpu")
        self.gains = 8 * draw(random, layer.out_features)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.picks] * self.gains


class StandInMixture(nn.Module):
    """It takes the tokens and nothing else. The fused block calls the real one, so any map will do."""

    def __init__(self, returns_pair: bool) -> None:
        super().__init__()
        self.returns_pair = returns_pair

    def forward(self, x: Tensor) -> Any:
        out = 8 * x.roll(1, -1)
        return (out, None) if self.returns_pair else out


def draw(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")


def agree(found: Any, wanted: Tensor) -> bool:
    comparable = isinstance(found, Tensor) and found.shape == wanted.shape
    return comparable and bool((found - wanted).norm() <= 1e-5 * wanted.norm())


def recognise_block(block: Any, body: Any) -> Recognised:
    try:
        layout = find_parts(block)
        eager = sys.modules[type(layout.attention).__module__].eager_attention_forward
    except AttributeError as error:
        raise Unsupported(f"it has no {error.name}") from error
    require_known_parts(layout, body)
    try:
        style, options = find_style(layout)
    except Unsupported:
        raise
    except Exception as error:  # Another architecture can fail on these inputs in any way.
        raise Unsupported(f"it does not run as a Llama block does ({type(error).__name__})") from error
    if options is None or options.pop("dropout", None) != getattr(layout.attention, "attention_dropout", "absent"):
        raise Unsupported("it does not compute what a Llama block does")
    return Recognised(block, layout.bypassed(), eager, options, style)


def require_known_parts(layout: Layout, body: Any) -> None:
    known = {module for part in (*layout.all_norms(), *layout.called()) for module in part.modules()}
    for name, module in layout.block.named_modules():
        tensors = [*parameters_of(module).values(), *module.buffers(recurse=False)]
        has_tensors = any(tensor is not layout.sinks and tensor is not layout.output_scale for tensor in tensors)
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
    if not has_epsilons or not all(hasattr(norm, "weight") for norm in (*layout.norms[:2], *layout.output_norms)):
        raise Unsupported("its norms are not Llama's")
    if any(parameter.requires_grad for norm in norms for parameter in norm.parameters()):
        raise Unsupported("its norms are trainable")
    rotary = getattr(body, "rotary_emb", None)
    of_layer_type = getattr(rotary, f"{getattr(layout.attention, 'layer_type', '')}_inv_freq", ())
    if 2 * len(getattr(rotary, "inv_freq", of_layer_type)) != getattr(layout.attention, "head_dim", None):
        raise Unsupported("no one rotary embedding covers its whole heads")


def twin_of(layout: Layout, random: torch.Generator, returns_pair: bool = False) -> Layout:
    """A copy on the CPU that has the block's code and none of its weights."""
    swaps: dict[int, Any] = {id(layer): StandIn(layer, random) for layer in layout.linears()}
    swaps |= {id(gain): nn.Parameter(draw(random, *gain.shape)) for gain in layout.gains()}
    if layout.is_mixture:
        swaps[id(layout.block.mlp)] = StandInMixture(returns_pair)
    if layout.output_scale is not None:
        swaps[id(layout.output_scale)] = draw(random, 1)
    parts = {name: value for name, value in vars(layout).items() if name != "style"}
    twin = Layout(**copy.deepcopy(parts, swaps), style=layout.style)
    twin.block.train()
    return twin


@torch.no_grad()
def find_style(layout: Layout) -> tuple[Style, dict[str, Any] | None]:
    """The style that the norms and the MLP show, and what `probe_block` then says of the whole block."""
    random = torch.Generator().manual_seed(0)
    twin = twin_of(layout, random)
    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) / 4  # Activations differ most near zero.
    norm = twin.norms[0]
    gain_offset = 1.0 if agree(norm(x), plain_norm(norm, x, 1.0)) else 0.0
    is_geglu = not layout.is_mixture and agree(twin.block.mlp(x), plain_mlp(replace(twin, style=Style(GEGLU)), x))
    if not (is_geglu or layout.is_mixture or agree(twin.block.mlp(x), plain_mlp(twin, x))):
        raise Unsupported("its MLP is neither SwiGLU nor GeGLU")
    style = Style(GEGLU if is_geglu else SWIGLU, gain_offset, norms_widen=norm(x.bfloat16()).dtype == torch.float32)

    failures = []
    for half_angles, returns_pair in itertools.product((False, True), repeat=2):
        candidate = replace(style, half_angles=half_angles)
        try:
            return candidate, probe_block(replace(layout, style=candidate), returns_pair)
        except (RuntimeError, ValueError, TypeError) as error:  # Angles of the wrong size, or a wrong kind of result.
            failures.append(error)
    raise failures[0]


def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In place of attention: smooth, and sensitive to every input. Each is rows x length x heads x head size."""
    return query + (key + value / 2).repeat_interleave(query.shape[2] // key.shape[2], 2)


def plain_norm(module: Any, x: Tensor, gain_offset: float) -> Tensor:
    gain = module.weight + gain_offset if hasattr(module, "weight") else None
    return F.rms_norm(x, x.shape[-1:], gain, epsilon_of(module))


def plain_mlp(layout: Layout, x: Tensor) -> Tensor:
    if layout.is_mixture:
        return call_mixture(layout, x)
    gate, up = torch.cat([layer(x) for layer in layout.gate_up], -1).chunk(2, -1)
    return layout.down(layout.style.activation(gate, up))


def llama_block(layout: Layout, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What the fused code computes for this description, in plain torch."""

    def norm(norms: list[Any], index: int, x: Tensor) -> Tensor:
        return plain_norm(norms[index], x, layout.style.gain_offset) if index < len(norms) else x

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

    heads = split_heads(layout, [layer(norm(layout.norms, 0, x)) for layer in layout.qkv], 1, TOKENS)
    query, key, value = (norm(layout.norms, index, head) for index, head in enumerate(heads, 2))
    x = x + norm(layout.output_norms, 0, layout.out(mix(rotate(query), rotate(key), value).flatten(2)))
    x = x + norm(layout.output_norms, 1, plain_mlp(layout, norm(layout.norms, 1, x)))
    return x if layout.output_scale is None else x * layout.output_scale


@torch.no_grad()
def probe_block(layout: Layout, returns_pair: bool = False) -> dict[str, Any] | None:
    """The options that the block hands to attention, or None if it differs from `llama_block`."""
    random = torch.Generator().manual_seed(0)
    calls = []
    twin = twin_of(layout, random, returns_pair)
    set_attention_name(twin.attention.config, PROBE)

    def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        calls.append((mask, options))
        return mix(*(x.transpose(1, 2) for x in (query, key, value))), None

    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) + 1
    repeats = 2 if layout.style.half_angles else 1
    cos, sin = draw(random, 2, 1, TOKENS, layout.attention.head_dim // repeats)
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


class BodyOutput(MoeModelOutputWithPast):
    shared_kv_states = None  # Gemma 4's head passes it on.


@torch.no_grad()
def require_plain_head(model: Any) -> None:
    """The model must add nothing to its body but a frozen matmul, a soft cap, cross-entropy and a router's loss."""
    head = model.get_output_embeddings()
    random = torch.Generator().manual_seed(0)
    if not is_frozen_linear(head) or "forward" in vars(model):
        raise Unsupported("the head is trainable, adapted or patched")
    if model.loss_function is not ForCausalLMLoss:
        raise Unsupported("the model has a loss function of its own")
    if {id(child) for child in model.children()} != {id(model.base_model), id(head)}:
        raise Unsupported("the model has more parts than a body and a head")
    stand_in = StandIn(head, random)
    ids = torch.randint(head.out_features, (1, TOKENS), generator=random, device="cpu")
    output = BodyOutput(last_hidden_state=draw(random, 1, TOKENS, head.in_features))
    body = nn.Module()
    body.forward = lambda *_, **__: output
    logits = stand_in(output.last_hidden_state)[0, :-1]
    cap = cap_of(model)
    wanted = F.cross_entropy(logits if cap is None else cap * torch.tanh(logits / cap), ids[0, 1:])
    try:
        twin = copy.deepcopy(model, {id(model.base_model): body, id(head): stand_in}).train()
        if has_router_loss(model):
            twin.router_aux_loss_coef = 1.0  # So that it shows.
            output.router_logits = tuple(draw(random, 2, TOKENS, model.num_experts))
            wanted += router_loss(model, output.router_logits, None)
        found = twin.forward(input_ids=ids, labels=ids, output_router_logits=has_router_loss(model)).loss
    except Exception as error:  # It asks more of the body.
        raise Unsupported(f"the loss needs more than the logits ({type(error).__name__})") from error
    if not agree(found, wanted):
        raise Unsupported("the loss is not plain cross-entropy of the head's output")
