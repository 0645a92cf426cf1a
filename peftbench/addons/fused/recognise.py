"""Decides whether a block or a head computes what the fused code computes.

Names are not enough: Granite has Llama's parts and scales its residuals, and SmolLM3 skips the rotary embedding in
some layers. So a copy of the module, with cheap stand-ins for its matrices, runs its own code on a few random tokens.
"""

import copy
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .block import Layout, Recognised, find_parts, is_frozen_linear, is_plain, split_heads
from .compat import parameters_of, set_attention_name

TOKENS = 4
PROBE = "peftbench_probe"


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
    known = {module for part in (*layout.norms, *layout.linears()) for module in part.modules()}
    for name, module in block.named_modules():
        has_tensors = bool(parameters_of(module) or list(module.buffers(recurse=False)))
        drops_out = bool(getattr(module, "p", None))
        if module not in known and (has_tensors or drops_out):
            raise Unsupported(f"{name or 'the block'} has weights or dropout of its own")
    if "forward" in vars(block) or not all(map(is_plain, layout.bypassed())):
        raise Unsupported("it is already fused, patched or hooked")
    if not all(hasattr(norm, "variance_epsilon") and hasattr(norm, "weight") for norm in layout.norms):
        raise Unsupported("its norms are not Llama's")
    if any(parameter.requires_grad for norm in layout.norms for parameter in norm.parameters()):
        raise Unsupported("its norms are trainable")
    frequencies = getattr(getattr(body, "rotary_emb", None), "inv_freq", ())
    if 2 * len(frequencies) != getattr(layout.attention, "head_dim", None):
        raise Unsupported("no one rotary embedding covers its whole heads")
    try:
        options = probe_block(layout)
    except Exception as error:  # Another architecture can fail on these inputs in any way.
        raise Unsupported(f"it does not run as a Llama block does ({type(error).__name__})") from error
    if options is None or options.pop("dropout", None) != getattr(layout.attention, "attention_dropout", "absent"):
        raise Unsupported("it does not compute what a Llama block does")
    return Recognised(block, layout.bypassed(), eager, options)


def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In place of attention: smooth, and sensitive to every input. Each is rows x length x heads x head size."""
    return query + (key + value / 2).repeat_interleave(query.shape[2] // key.shape[2], 2)


def llama_block(layout: Layout, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def norm(index: int, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], layout.norms[index].weight, layout.norms[index].variance_epsilon)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

    query, key, value = split_heads(layout, [layer(norm(0, x)) for layer in layout.qkv], 1, TOKENS)
    if len(layout.norms) == 4:
        query = norm(2, query)
        key = norm(3, key)
    x = x + layout.out(mix(rotate(query), rotate(key), value).flatten(2))
    gate, up = torch.cat([layer(norm(1, x)) for layer in layout.gate_up], -1).chunk(2, -1)
    return x + layout.down(F.silu(gate) * up)


@torch.no_grad()
def probe_block(layout: Layout) -> dict[str, Any] | None:
    """The options that the block hands to attention, or None if it differs from `llama_block`."""
    random = torch.Generator().manual_seed(0)
    calls = []
    swaps: dict[int, Any] = {id(layer): StandIn(layer, random) for layer in layout.linears()}
    swaps |= {id(norm.weight): nn.Parameter(draw(random, *norm.weight.shape)) for norm in layout.norms}
    twin = find_parts(copy.deepcopy(layout.block, swaps).train())
    set_attention_name(twin.attention.config, PROBE)

    def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        calls.append((mask, options))
        return mix(*(x.transpose(1, 2) for x in (query, key, value))), None

    x = draw(random, 1, TOKENS, layout.qkv[0].in_features) + 1
    cos, sin = draw(random, 2, 1, TOKENS, layout.attention.head_dim)
    mask = draw(random, 1, 1, TOKENS, TOKENS)
    positions = torch.arange(TOKENS, device="cpu")[None] * 2**20
    ALL_ATTENTION_FUNCTIONS[PROBE] = attention
    try:
        found = twin.block.forward(x, attention_mask=mask, position_ids=positions, position_embeddings=(cos, sin))
    finally:
        del ALL_ATTENTION_FUNCTIONS[PROBE]
    [(seen_mask, options)] = calls
    options = {name: value for name, value in options.items() if name not in ("position_ids", "use_cache")}
    constant = not any(isinstance(value, Tensor) for value in options.values())
    return options if seen_mask is mask and constant and agree(found, llama_block(twin, x, cos, sin)) else None


@torch.no_grad()
def require_plain_head(model: Any) -> None:
    """The model must add nothing to its body but one frozen matmul and next-token cross-entropy."""
    head = model.get_output_embeddings()
    random = torch.Generator().manual_seed(0)
    if not is_frozen_linear(head) or "forward" in vars(model):
        raise Unsupported("the head is trainable, adapted or patched")
    if model.loss_function is not ForCausalLMLoss:
        raise Unsupported("the model has a loss function of its own")
    hidden: Any = draw(random, 1, TOKENS, head.in_features)
    stand_in = StandIn(head, random)
    body = nn.Module()
    body.forward = lambda *_, **__: BaseModelOutputWithPast(last_hidden_state=hidden)
    ids = torch.randint(head.out_features, (1, TOKENS), generator=random, device="cpu")
    if {id(child) for child in model.children()} != {id(model.base_model), id(head)}:
        raise Unsupported("the model has more parts than a body and a head")
    try:
        twin = copy.deepcopy(model, {id(model.base_model): body, id(head): stand_in}).train()
        found = twin.forward(input_ids=ids, labels=ids).loss
    except Exception as error:  # Such as a router loss, which asks more of the body.
        raise Unsupported(f"the loss needs more than the logits ({type(error).__name__})") from error
    if not agree(found, F.cross_entropy(stand_in(hidden)[0, :-1], ids[0, 1:])):
        raise Unsupported("the loss is not plain cross-entropy of the head's output")
