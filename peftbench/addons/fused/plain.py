"""What the fused code computes for a description, in plain torch. The probes hold a block's own code to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear_attention import convolve
from .activation import Activation
from .attention import split_heads
from .block import call_mixture, call_side_experts
from .convolution import LENGTH_EPSILON
from .delta_net import gates_of, parts_of
from .layout import Layout, epsilon_of


def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In place of attention: smooth, and sensitive to every input. Each is rows x length x heads x head size."""
    return query + (key + value / 2).repeat_interleave(query.shape[2] // key.shape[2], 2)


def plain_norm(module: Any, x: Tensor, gain_offset: float) -> Tensor:
    gain = module.weight + gain_offset if hasattr(module, "weight") else None
    return F.rms_norm(x, x.shape[-1:], gain, epsilon_of(module))


def plain_gated(layers: list[Any], activation: Activation, x: Tensor) -> Tensor:
    *gate_up, down = layers
    gate, up = torch.cat([layer(x) for layer in gate_up], -1).chunk(2, -1)
    return down(activation(gate, up))


def plain_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Tensor:
    """With the arguments of transformers' function, as is the next."""
    return convolve(x, weight, bias, activation, x.new_zeros(len(x), x.shape[2]))


def plain_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """Token by token."""
    rows, length, heads, size = value.shape
    if use_qk_l2norm_in_kernel:
        query, key = (x * (x.square().sum(3, keepdim=True) + LENGTH_EPSILON).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(heads // x.shape[2], 2)[..., None] for x in (query * key.shape[3] ** -0.5, key))
    state = value.new_zeros(rows, heads, key.shape[3], size)
    outs = []
    for token in range(length):
        state = state * g[:, token, :, None, None].exp()
        error = value[:, token] - (key[:, token] * state).sum(2)
        state = state + key[:, token] * (beta[:, token, :, None] * error)[:, :, None]
        outs.append((query[:, token] * state).sum(2))
    return torch.stack(outs, 1), None


def plain_delta_net(module: Any, outs: list[Tensor]) -> Tensor:
    x, gate, b, a = outs
    x = plain_convolution(x.mT, module.conv1d.weight[:, 0], activation="silu").mT
    query, key, value = (
        x.narrow(2, part.start, part.heads * part.size).unflatten(2, (part.heads, -1)) for part in parts_of(module)
    )
    mixed, _ = plain_delta_rule(query, key, value, *gates_of(module, a, b), use_qk_l2norm_in_kernel=True)
    return plain_norm(module.norm, mixed, 0.0).flatten(2) * F.silu(gate)


def llama_block(layout: Layout, x: Tensor, cos: Any, sin: Any) -> Tensor:
    """Linear attention needs no angles."""

    def norm(norms: list[Any], index: int, x: Tensor) -> Tensor:
        return plain_norm(norms[index], x, layout.style.gain_offset) if index < len(norms) else x

    def rotate(x: Tensor) -> Tensor:
        part, rest = x.tensor_split([cos.shape[2]], 3)
        first, second = part.chunk(2, 3)
        return torch.cat([part * cos[:, :, None] + torch.cat([-second, first], 3) * sin[:, :, None], rest], 3)

    def attention(outs: list[Tensor]) -> Tensor:
        if layout.is_linear:
            return plain_delta_net(layout.attention, outs)
        heads = split_heads(layout, outs, *x.shape[:2])
        query, key, value = (norm(layout.norms, index, head) for index, head in enumerate(heads[:3], 2))
        mixed = mix(rotate(query), rotate(key), value)
        return (mixed * heads[3].sigmoid() if layout.has_output_gate else mixed).flatten(2)

    def mlp(x: Tensor) -> Tensor:
        normed = norm(layout.norms, 1, x)
        if layout.is_mixture:
            return call_mixture(layout, normed)
        dense = plain_gated([*layout.gate_up, layout.down], layout.style.activation, normed)
        if not layout.side_experts:
            return dense
        sparse = call_side_experts(layout, x[0], norm(layout.side_norms, 1, x[0]))
        return norm(layout.side_norms, 0, dense) + norm(layout.side_norms, 2, sparse)

    mixed = attention([layer(norm(layout.norms, 0, x)) for layer in layout.qkv])
    x = x + norm(layout.output_norms, 0, layout.out(mixed))
    x = x + norm(layout.output_norms, 1, mlp(x))
    return x if layout.output_scale is None else x * layout.output_scale
