"""The parts of a block as autograd functions. Activations are matrices with a row for each token.

Frozen matmuls go to cuBLAS. An adapter's term is never a matrix of its own: it is written where the matmul then
accumulates, or added in a pass that is made anyway.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..fp8 import matmuls as fp8
from . import low_rank, pointwise
from .low_rank import Term


class Linear(NamedTuple):
    """A frozen layer and its adapter. With no adapter, `a` and `b` are None. Only an FP8 weight has `row_scales`."""

    weight: Tensor
    bias: Tensor | None
    a: Any
    b: Any
    scale: float
    row_scales: Any = None


def as_arguments(layers: Iterable[Linear]) -> list[Any]:
    """Autograd sees only the tensors that are arguments of their own."""
    return list(itertools.chain(*layers))


def from_arguments(arguments: Sequence[Any]) -> list[Linear]:
    size = len(Linear._fields)
    return [Linear(*arguments[start : start + size]) for start in range(0, len(arguments), size)]


def save(ctx: Any, tensors: Sequence[Tensor | None], layers: list[Linear]) -> None:
    ctx.scales = [layer.scale for layer in layers]
    ctx.save_for_backward(*(tensor for layer in layers for tensor in (*layer[:4], layer.row_scales)), *tensors)


def restore(ctx: Any) -> tuple[list[Any], list[Linear]]:
    saved = iter(ctx.saved_tensors)
    layers = [Linear(next(saved), next(saved), next(saved), next(saved), scale, next(saved)) for scale in ctx.scales]
    return list(saved), layers


def layer_gradients(d_as: Sequence[Any], d_bs: Sequence[Any]) -> list[Any]:
    return [value for d_a, d_b in zip(d_as, d_bs, strict=True) for value in (None, None, d_a, d_b, None, None)]


def shrink(x: Tensor, layers: list[Linear]) -> tuple[Any, Any]:
    """The layers' `a` matrices stacked, and `x` through all of them in one pass."""
    found = [layer.a for layer in layers if layer.a is not None]
    if not found:
        return None, None
    stacked = torch.cat(found) if len(found) > 1 else found[0]
    return stacked, x @ stacked.T


def by_layer(joined: Any, layers: list[Linear], dim: int) -> list[Any]:
    """Each layer's part of a matrix that `shrink` made, or of its gradient."""
    ranks = [0 if layer.a is None else len(layer.a) for layer in layers]
    if joined is None:
        return [None] * len(layers)
    return [part if rank else None for part, rank in zip(joined.split_with_sizes(ranks, dim), ranks, strict=True)]


def frozen(x: Tensor, layers: list[Linear]) -> list[Tensor]:
    """`x` through each layer without its adapter."""
    if layers[0].row_scales is not None:
        return fp8.linears(x, [(layer.weight, layer.row_scales, layer.bias) for layer in layers])
    return [F.linear(x, layer.weight, layer.bias) for layer in layers]


def term_of(layer: Linear, low: Tensor | None) -> Term | None:
    return None if low is None else Term(low, layer.b, layer.scale)


def project(x: Tensor, layer: Linear, low: Tensor | None, skip: Tensor) -> Tensor:
    """The matmul comes first: a small term that is added to the residual alone is rounded away."""
    return low_rank.expand(frozen(x, [layer])[0], term_of(layer, low), None, skip, add=True)


def project_each(x: Tensor, layers: list[Linear], low: Any) -> list[Tensor]:
    terms = list(map(term_of, layers, by_layer(low, layers, 1)))
    if layers[0].row_scales is not None:  # An FP8 matmul cannot accumulate.
        pairs = zip(frozen(x, layers), terms, strict=True)
        return [out if term is None else low_rank.expand(out, term, None, None, add=True) for out, term in pairs]
    return [
        F.linear(x, layer.weight, layer.bias)
        if term is None
        else low_rank.expand(x.new_empty(len(x), len(layer.weight)), term, layer.bias, None).addmm_(x, layer.weight.T)
        for layer, term in zip(layers, terms, strict=True)
    ]


def adapter_backward(d_out: Tensor, layer: Linear, low: Any, d_low: Any) -> Tensor | None:
    """Fill `d_low`, and return the gradient of `b`."""
    if low is None:
        return None
    d_low.addmm_(d_out, layer.b, beta=0, alpha=layer.scale)
    return torch.empty_like(layer.b).addmm_(d_out.T, low, beta=0, alpha=layer.scale)


def input_gradient(d_outs: Sequence[Tensor], layers: list[Linear], d_low: Any, stacked: Any) -> Tensor:
    if layers[0].row_scales is not None:
        d_x = fp8.input_gradient(d_outs, [layer.weight for layer in layers], [layer.row_scales for layer in layers])
        return d_x if d_low is None else d_x.addmm_(d_low, stacked)
    total = None if d_low is None else d_low @ stacked
    for d_out, layer in zip(d_outs, layers, strict=True):
        total = d_out @ layer.weight if total is None else total.addmm_(d_out, layer.weight)
    assert total is not None
    return total


def through_norm(
    ctx: Any, x: Tensor, gain: Tensor, d_skip: Tensor, d_outs: Sequence[Tensor], layers: list[Linear], d_low: Any,
    stacked: Any,
) -> tuple[Tensor | None, list[Any]]:  # fmt: skip
    """The gradients of `x` and of each `a`, for layers that read the norm of `x`. That norm is redone, not kept."""
    if ctx.needs_input_grad[0]:
        normed = None if d_low is None else torch.empty_like(x)
        d_normed = input_gradient(d_outs, layers, d_low, stacked)
        d_x = pointwise.norm_backward(x, gain, ctx.eps, d_normed, d_skip.contiguous(), normed)
    else:
        d_x, normed = None, pointwise.norm(x, gain, ctx.eps)
    return d_x, by_layer(None if d_low is None else d_low.T @ normed, layers, 0)


class NormAndProject(torch.autograd.Function):
    """`x` again, then each layer applied to its norm. The residual's gradient comes back through the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> tuple[Tensor, ...]:
        layers, normed, ctx.eps = from_arguments(arguments), pointwise.norm(x, gain, eps), eps
        stacked, low = shrink(normed, layers)
        save(ctx, (x, gain, stacked, low), layers)
        return x.view_as(x), *project_each(normed, layers, low)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skip: Tensor, *d_outs: Tensor) -> tuple[Any, ...]:
        (x, gain, stacked, low), layers = restore(ctx)
        d_low = None if low is None else torch.empty_like(low)
        d_bs = list(map(adapter_backward, d_outs, layers, by_layer(low, layers, 1), by_layer(d_low, layers, 1)))
        d_x, d_as = through_norm(ctx, x, gain, d_skip, d_outs, layers, d_low, stacked)
        return d_x, None, None, *layer_gradients(d_as, d_bs)


class ProjectAndAdd(torch.autograd.Function):
    """`skip + layer(x)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor, *arguments: Any) -> Tensor:
        layers = from_arguments(arguments)
        _, low = shrink(x, layers)
        save(ctx, (None if low is None else x, low), layers)
        return project(x, layers[0], low, skip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        (x, low), layers = restore(ctx)
        d_low = None if low is None else torch.empty_like(low)
        d_b = adapter_backward(d_out, layers[0], low, d_low)
        d_a = None if d_low is None else d_low.T @ x
        d_x = input_gradient([d_out], layers, d_low, layers[0].a) if ctx.needs_input_grad[0] else None
        return d_x, d_out, *layer_gradients([d_a], [d_b])


def halves(tensors: Sequence[Any], dim: int) -> Sequence[Any]:
    """The gate's and the up projection's, whether they are two layers or, as in Phi-3, one."""
    if len(tensors) == 2:
        return tensors
    return (None, None) if tensors[0] is None else tensors[0].chunk(2, dim)


def gate_and_up_terms(layers: list[Linear], low: Any) -> list[Term | None]:
    lows, bs = by_layer(low, layers, 1), halves([layer.b for layer in layers], 0)
    return [None if bs[side] is None else Term(lows[side], bs[side], layers[side].scale) for side in (0, -1)]


class Mlp(torch.autograd.Function):
    """`x + down(silu(gate(norm(x))) * up(norm(x)))`. Only `x` and the frozen parts of gate and up are kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *arguments: Any) -> Tensor:
        *layers, down = from_arguments(arguments)
        normed, ctx.eps = pointwise.norm(x, gain, eps), eps
        stacked, low = shrink(normed, layers)
        outs = frozen(normed, layers)
        (gate, up), (gate_term, up_term) = halves(outs, 1), gate_and_up_terms(layers, low)
        hidden, down_low = low_rank.swiglu(gate, up, gate_term, up_term, down.a)
        save(ctx, (x, gain, stacked, low, down_low, *outs), [*layers, down])
        return project(hidden, down, down_low, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        (x, gain, stacked, low, down_low, *outs), (*layers, down) = restore(ctx)
        d_down_low = None if down_low is None else torch.empty_like(down_low)
        d_down_b = adapter_backward(d_out, down, down_low, d_down_low)
        summed = [low, down.a, *(layer.b for layer in layers)]
        sizes = [0 if tensor is None else tensor.numel() for tensor in summed]
        room = x.new_zeros(sum(sizes), dtype=torch.float32)  # One buffer takes one launch to clear, and one to cast.

        def shaped(buffer: Tensor) -> list[Any]:
            parts = zip(buffer.split_with_sizes(sizes), summed, strict=True)
            return [None if like is None else part.view_as(like) for part, like in parts]

        d_low, d_down_a, *d_bs = shaped(room)
        d_lows, (d_gate_b, d_up_b) = by_layer(d_low, layers, 1), halves(d_bs, 0)
        d_outs = [torch.empty_like(out) for out in outs]
        (gate, up), (d_gate, d_up) = halves(outs, 1), halves(d_outs, 1)
        gate_term, up_term = gate_and_up_terms(layers, low)
        sums = low_rank.Sums(d_lows[0], d_gate_b, d_lows[-1], d_up_b, d_down_a)
        d_hidden = input_gradient([d_out], [down], None, None)
        low_rank.swiglu_backward(gate, up, d_gate, d_up, d_hidden, gate_term, up_term, down.a, d_down_low, sums)
        del d_hidden
        d_low, d_down_a, *d_bs = shaped(room.to(x.dtype))
        d_x, d_as = through_norm(ctx, x, gain, d_out, d_outs, layers, d_low, stacked)
        return d_x, None, None, *layer_gradients([*d_as, d_down_a], [*d_bs, d_down_b])


class Norm(torch.autograd.Function):
    """An RMS norm with a frozen gain, over the last dimension of any shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        rows, ctx.eps = x.contiguous().view(-1, x.shape[-1]), eps
        ctx.save_for_backward(rows, gain)
        return pointwise.norm(rows, gain, eps).view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        rows, gain = ctx.saved_tensors
        return pointwise.norm_backward(rows, gain, ctx.eps, d_out.contiguous()).view(d_out.shape), None, None


class Rotate(torch.autograd.Function):
    """The rotary embedding of a tensor that is rows x length x heads x head size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return pointwise.rotate(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        cos, sin = ctx.saved_tensors
        return pointwise.rotate(d_out, cos, sin, backward=True), None, None


class SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`, from two matrices or from the halves of one."""

    @staticmethod
    def forward(ctx: Any, *outs: Tensor) -> Tensor:
        outs = tuple(out.contiguous() for out in outs)
        ctx.save_for_backward(*outs)
        return low_rank.swiglu(*halves(outs, 1))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
        outs = ctx.saved_tensors
        d_outs = tuple(torch.empty_like(out) for out in outs)
        (gate, up), (d_gate, d_up) = halves(outs, 1), halves(d_outs, 1)
        low_rank.swiglu_backward(gate, up, d_gate, d_up, d_hidden.contiguous())
        return d_outs
