"""The ways back through an MLP's activation: from the gradient of down's output to those of gate and up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import hopper, low_rank
from .activation import Activation
from .layers import (
    Linear,
    adapter_backward,
    by_layer,
    input_gradient,
    shrink_backward,
    through_layers,
)
from .low_rank import Term


def halves(tensors: Sequence[Any], dim: int) -> Sequence[Any]:
    """The gate's and the up projection's, whether they are two layers or, as in Phi-3, one."""
    if len(tensors) == 2:
        return tensors
    return (None, None) if tensors[0] is None else tensors[0].chunk(2, dim)


def gate_and_up_terms(layers: list[Linear], low: Any) -> list[Term | None]:
    lows = by_layer(low, layers, 1)
    bs = halves([layer.b for layer in layers], 0)
    return [None if bs[side] is None else Term(lows[side], bs[side], layers[side].scale) for side in (0, -1)]


def views_like(buffer: Tensor, tensors: Sequence[Tensor | None]) -> list[Any]:
    """Consecutive parts of a flat buffer, in the shapes of the tensors that are not None."""
    parts = buffer.split_with_sizes([0 if tensor is None else tensor.numel() for tensor in tensors])
    return [None if tensor is None else part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def hopper_adapters(layers: list[Linear], low: Any, down: Linear) -> hopper.Adapters:
    gate_b, up_b = halves([layer.b for layer in layers], 0)
    return hopper.Adapters(low, gate_b, up_b, layers[0].scale, down.a, down.dropout)


def new_sums(layers: list[Linear], low: Any, down: Linear, like: Tensor) -> tuple[low_rank.Sums, Callable[[], Any]]:
    """Float32 zeros for a kernel to add to. The function casts them: `low`'s, down's `a`'s and each layer's `b`'s."""
    summed = [low, down.a, *(layer.b for layer in layers)]
    size = sum(tensor.numel() for tensor in summed if tensor is not None)
    buffer = like.new_zeros(size, dtype=torch.float32)  # One buffer takes one launch to clear, and one to cast.
    d_low, d_down_a, *d_bs = views_like(buffer, summed)
    d_lows = by_layer(d_low, layers, 1)
    d_gate_b, d_up_b = halves(d_bs, 0)
    sums = low_rank.Sums(d_lows[0], d_gate_b, d_lows[-1], d_up_b, d_down_a)
    return sums, lambda: views_like(buffer.to(like.dtype), summed)


def adapters_gradients(d_outs: list[Tensor], layers: list[Linear], low: Any, d_down_a: Any) -> list[Any]:
    """What `new_sums` holds, by matmuls of their own."""
    d_low = None if low is None else torch.empty_like(low)
    d_bs = map(adapter_backward, d_outs, layers, by_layer(low, layers, 1), by_layer(d_low, layers, 1))
    return [d_low, d_down_a, *d_bs]


def with_terms_inside(
    outs: list[Tensor], d_outs: list[Tensor], layers: list[Linear], low: Any, down: Linear, d_out: Tensor,
    d_down_low: Any, activation: Activation,
) -> list[Any]:  # fmt: skip
    """From down's output back to those of gate and up. Fills `d_outs`.

    Returns the gradients of `low`, of down's `a` and of each layer's `b`.
    """
    sums, cast_sums = new_sums(layers, low, down, d_out)
    gate, up = halves(outs, 1)
    d_gate, d_up = halves(d_outs, 1)
    gate_term, up_term = gate_and_up_terms(layers, low)
    d_hidden = input_gradient([d_out], [down], None, None)
    low_rank.swiglu_backward(
        gate, up, d_gate, d_up, d_hidden, gate_term, up_term, down.a, d_down_low, sums, down.dropout, activation
    )
    return cast_sums()


def in_an_epilogue(
    outs: list[Tensor], d_outs: list[Tensor], layers: list[Linear], low: Any, down: Linear, d_out: Tensor,
    d_down_low: Any, activation: Activation,
) -> list[Any]:  # fmt: skip
    """The same on Hopper, where `outs` include the adapters' terms."""
    adapters = hopper_adapters(layers, low, down)
    arguments = d_out.contiguous(), down.matrix(), halves(outs, 1), halves(d_outs, 1), adapters, d_down_low
    if adapters.rank <= hopper.MAX_BACKWARD_RANK:
        sums, cast_sums = new_sums(layers, low, down, d_out)
        hopper.gate_and_up_backward(*arguments, sums, activation)
        return cast_sums()
    hidden = hopper.gate_and_up_backward(*arguments, None, activation)
    [d_down_a] = shrink_backward(hidden, [down], d_down_low)
    return adapters_gradients(d_outs, layers, low, d_down_a)


def with_terms_apart(
    outs: list[Tensor], d_outs: list[Tensor], layers: list[Linear], low: Any, down: Linear, d_out: Tensor,
    d_down_low: Any, activation: Activation,
) -> list[Any]:  # fmt: skip
    """The same, where `outs` include the adapters' terms."""
    gate, up = halves(outs, 1)
    d_gate, d_up = halves(d_outs, 1)
    hidden = None if down.a is None else low_rank.swiglu(gate, up, activation=activation)[0]
    d_hidden, [d_down_a] = through_layers(hidden, [d_out], [down], d_down_low, down.a, needs_d_x=True)
    low_rank.swiglu_backward(gate, up, d_gate, d_up, d_hidden, activation=activation)
    return adapters_gradients(d_outs, layers, low, d_down_a)
